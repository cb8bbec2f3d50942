//! Whenever a stream's bytes are thrown away, or it ends otherwise than meant, the peer is told.

use qpair::service::Wait;
use tokio::runtime::{Builder, Runtime};

use super::*;

#[tokio::test]
async fn dropping_a_stream_with_bytes_unread_resets_the_peer() {
    needs!(Rc);
    let site = Site::new();
    let (mut a, mut b) = site.streams(&without_rnr(), &without_rnr()).await;
    a.write_all(b"never read").await.unwrap();
    a.shutdown().await.unwrap();
    // More than a window, and it all still arrives.
    b.write_all(&pattern(400_000)).await.unwrap();
    drop(b);
    assert!(read_until_reset(a).await == pattern(400_000));
}

#[tokio::test]
async fn bytes_that_the_driver_has_not_polled_yet_count_as_unread() {
    needs!(Rc);
    let (stream, mut peer) = Site::new().stream_to_plain(&without_rnr()).await;
    peer.receive().await;
    until(|| stream.snapshot().in_flight == 0).await;
    // Without an await, the driver gets no turn.
    peer.qp.post(7, Request::send_with_imm(b"ab", 0x0100_0000)).unwrap();
    while peer.rig.next().tag() != 7 {}
    drop(stream);
    peer.socket.set_nonblocking(true).unwrap();
    let socket = tokio::net::UnixStream::from_std(peer.socket).unwrap();
    assert_eq!(read_all(socket).await, b"");
    assert!(peer.rig.cq.poll().unwrap().is_none(), "it has sent its end");
}

#[test]
fn a_runtime_that_is_dropped_in_mid_transfer_resets_its_peers() {
    needs!(Rc);
    let threads = || Builder::new_multi_thread().worker_threads(3).enable_all().build().unwrap();
    let readers = runtime();
    let near = readers.block_on(async { Site::new() });
    let config = without_rnr().message_size(64).send_depth(2).recv_depth(2);
    // In the last, the writers' driver outlives them.
    let senders: [(Runtime, bool); 3] = [(threads(), true), (runtime(), true), (threads(), false)];
    for (sender, has_own_driver) in senders {
        let far =
            if has_own_driver { sender.block_on(async { Site::new() }) } else { near.clone() };
        let mut accepted = tokio::task::JoinSet::new();
        let (all_flushed, mut flushed) = tokio::sync::mpsc::channel::<()>(1);
        for index in 0..4 {
            let (here, there) = tokio::io::duplex(1024);
            let driver = near.driver.clone();
            let ours = config.clone();
            let read = async move {
                read_until_reset(Stream::over(&driver, here, &ours).await.unwrap()).await
            };
            accepted.spawn_on(read, readers.handle());
            let driver = far.driver.clone();
            let theirs = config.clone();
            let all_flushed = all_flushed.clone();
            sender.spawn(async move {
                let mut stream = Stream::over(&driver, there, &theirs).await.unwrap();
                stream.write_all(b"half of it").await.unwrap();
                stream.flush().await.unwrap();
                drop(all_flushed);
                let _halves = if index % 2 == 0 { Ok(stream) } else { Err(stream.into_split()) };
                std::future::pending::<()>().await;
            });
        }
        drop(all_flushed);
        let killer = std::thread::spawn(move || sender.block_on(flushed.recv()));
        assert!(readers.block_on(accepted.join_all()).iter().all(|bytes| bytes == b"half of it"));
        killer.join().unwrap();
    }
}

#[tokio::test]
async fn a_dropped_stream_delivers_all_to_a_reader_that_starts_late() {
    needs!(Rc);
    let site = Site::new();
    let (mut a, mut b) = site.streams(&without_rnr(), &without_rnr()).await;
    a.write_all(&pattern(400_000)).await.unwrap();
    drop(a);
    until(|| b.snapshot().waits_for == [Wait::Reader]).await;
    let mut all = vec![0; 100_000];
    skip(Duration::from_secs(35)).await;
    b.read_exact(&mut all).await.unwrap();
    skip(Duration::from_secs(35)).await;
    all.extend(read_all(b).await);
    assert!(all == pattern(400_000));
}

#[tokio::test]
async fn a_linger_that_passes_resets_the_peer() {
    needs!(Rc);
    let (mut a, b) = Site::new().streams(&without_rnr().linger(BRIEFLY), &without_rnr()).await;
    a.write_all(&pattern(400_000)).await.unwrap();
    drop(a);
    until(|| b.snapshot().ended.is_some()).await;
    assert!(read_until_reset(b).await.len() < 400_000);
}

#[tokio::test]
async fn a_panic_that_drops_one_half_resets_the_peer() {
    needs!(Rc);
    let site = Site::new();
    for drops_the_writer in [true, false] {
        let (a, b) = site.streams(&without_rnr(), &without_rnr()).await;
        let (reader, mut writer) = a.into_split();
        writer.write_all(b"cut sho").await.unwrap();
        writer.flush().await.unwrap();
        let mut halves: Vec<Box<dyn Send>> = vec![Box::new(reader), Box::new(writer)];
        let half = halves.remove(drops_the_writer.into());
        let task = tokio::spawn(async move {
            let _half = half;
            panic!("in the middle of a reply");
        });
        assert!(task.await.unwrap_err().is_panic());
        assert_eq!(read_until_reset(b).await, b"cut sho");
    }
}

#[tokio::test]
async fn a_connect_that_is_given_up_leaves_no_clean_end() {
    needs!(Rc);
    let site = Site::new();
    let (socket, peer) = Plain::start(16);
    let config = without_rnr();
    let mut connecting = Box::pin(Stream::over(&site.driver, socket, &config));
    let mut peer = tokio::select! {
        peer = peer => peer.unwrap(),
        _ = &mut connecting => unreachable!("the peer has not said hello"),
    };
    tokio::select! {
        _ = peer.receive() => {}
        _ = &mut connecting => unreachable!("the peer has not said hello"),
    }
    peer.qp.post_send(0, HELLO).unwrap();
    until(|| site.driver.snapshot().connections[0].credits == Some(4)).await;
    drop(connecting);
    until(|| site.driver.snapshot().connections.is_empty()).await;
    assert_pending(peer.receive()).await;
}
