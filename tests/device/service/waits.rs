//! With default settings, every wait ends in progress or in an error that names its cause.

use std::io::ErrorKind::TimedOut;

use qpair::service::Wait;

use super::*;

#[tokio::test]
async fn every_wait_for_a_dead_host_ends() {
    needs!(Rc);
    let site = Site::new();
    let config = Config::default().send_depth(2);
    let (mut full, first) = site.stream_to_plain(&config).await;
    let (mut idle, second) = site.stream_to_plain(&config).await;
    let (mut sending, third) = site.stream_to_plain(&config).await;
    let (mut dropped, fourth) =
        site.stream_to_plain(&config.clone().keepalive(Duration::MAX)).await;
    let (socket, fifth) = Plain::start(1);
    let connection = Connection::over(&site.driver, socket, &config).await.unwrap();
    for stream in [&mut full, &mut dropped] {
        stream.write_all(&[0; 6 * 64]).await.unwrap();
        until(|| stream.snapshot().waits_for == [Wait::Credit]).await;
    }
    drop(dropped);
    until(|| site.driver.snapshot().connections.iter().all(|it| it.in_flight == 0)).await;

    // Their sockets stay open, as when a host loses power.
    let mut peers = [first, second, third, fourth, fifth.await.unwrap()];
    peers.iter_mut().for_each(|peer| peer.qp.fail().unwrap());
    sending.write_all(b"lost").await.unwrap();
    skip(Duration::from_secs(11)).await;
    let waits = async {
        tokio::join!(full.write_u8(0), idle.read_u8(), sending.flush(), connection.recv())
    };
    let (written, read, flushed, received) = soon(waits).await;
    for error in [
        written.unwrap_err(),
        read.unwrap_err(),
        flushed.unwrap_err(),
        received.unwrap_err().into(),
    ] {
        assert_eq!(error.kind(), TimedOut, "{error}");
        assert_mentions(&error, &["`Config::attrs`", "not `Config::timeout`", "retries exceeded"]);
    }
    until(|| site.driver.snapshot().connections.len() == 4).await;
}

#[tokio::test]
async fn a_peer_that_allows_no_writes_survives_the_keepalive() {
    needs!(Rc);
    let site = Site::new();
    for access in [Access::READ, Access::NONE] {
        let strict = Config::default().attrs(Attrs::new().access(access), Attrs::new());
        let (a, b) = site.pair(&Config::default().keepalive(BRIEFLY / 20), &strict).await;
        let before = site.driver.snapshot().completions;
        assert_pending(a.closed()).await;
        until(|| access == Access::NONE || site.driver.snapshot().completions > before + 1).await;
        a.send(b"alive").await.unwrap();
        assert_eq!(&b.recv().await.unwrap()[..], b"alive");
    }
}

#[tokio::test]
async fn a_flush_goes_on_as_soon_as_one_buffer_was_read() {
    needs!(Rc);
    let site = Site::new();
    for (len, taken) in [(8200, 7), (8200, 1), (16384, 1)] {
        let (mut a, mut b) = site.streams(&without_rnr(), &without_rnr()).await;
        let frame = pattern(len);
        let mut room = vec![0; len];
        for count in 0..20 {
            for _ in 0..if count == 16 { taken } else { usize::from(count > 16) } {
                b.read_exact(&mut room).await.unwrap();
                assert!(room == frame);
            }
            a.write_all(&frame).await.unwrap();
            soon(a.flush()).await.unwrap();
        }
    }
}

#[test]
fn handshakes_that_wait_for_their_peers_take_no_thread() {
    needs!(Rc);
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.max_blocking_threads(1).enable_all().build().unwrap().block_on(async {
        let site = Site::new();
        let config = Config::default().send_depth(1).recv_depth(1).timeout(2 * PATIENCE);
        let (dialled, accepted): (Vec<_>, Vec<_>) = (0..4).map(|_| tokio::io::duplex(1024)).unzip();
        let over = |end| Connection::over(&site.driver, end, &config);
        let mut dialling =
            Box::pin(futures_util::future::try_join_all(dialled.into_iter().map(over)));
        assert_pending(&mut dialling).await;
        let accepting = async {
            let mut all = Vec::new();
            for end in accepted.into_iter().rev() {
                all.push(over(end).await?);
            }
            Ok(all)
        };
        let (clients, servers) = tokio::try_join!(dialling, accepting).unwrap();
        clients[3].send(b"last in, first out").await.unwrap();
        assert_eq!(&servers[0].recv().await.unwrap()[..], b"last in, first out");

        // Where the program itself has used up the threads, the peer is not blamed.
        let (release, released) = std::sync::mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || released.recv());
        let (here, there) = tokio::io::duplex(1024);
        let mut peer = Box::pin(over(there));
        assert_pending(&mut peer).await;
        let hasty = config.clone().timeout(PATIENCE / 15);
        let failed = tokio::select! {
            failed = Connection::over(&site.driver, here, &hasty) => failed.unwrap_err(),
            _ = peer => unreachable!("it has no thread either"),
        };
        assert_mentions(&failed, &["our own queue pair", "blocking thread"]);
        drop(release);
    });
}
