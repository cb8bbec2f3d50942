//! The byte stream. No test here may meet RNR.

use std::io::ErrorKind::{BrokenPipe, ConnectionReset};

use tokio::io::split;

use super::*;
use crate::heap;

#[test]
fn both_directions_at_once_with_any_two_shapes() {
    needs!(Rc);
    let shape = |size, sends, window| {
        without_rnr()
            .message_size(size)
            .send_depth(sends)
            .recv_depth(window)
            .keepalive(BRIEFLY / 50)
    };
    let shapes = [
        (shape(64, 1, 1), shape(64, 1, 1), 3_000),
        (shape(4096, 8, 2), shape(100, 1, 7), 10_000),
        (without_rnr(), without_rnr(), 1 << 20),
    ];
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(3).enable_all().build().unwrap().block_on(async {
        let site = Site::new();
        let mut tasks = tokio::task::JoinSet::new();
        for (a, b, len) in shapes {
            let data = std::sync::Arc::new(pattern(len));
            for (reader, mut writer) in <[Stream; 2]>::from(site.streams(&a, &b).await).map(split) {
                let sent = data.clone();
                let expected = data.clone();
                tasks.spawn(async move { assert!(read_all(reader).await == *expected) });
                tasks.spawn(async move {
                    writer.write_all(&sent).await.unwrap();
                    writer.shutdown().await.unwrap();
                });
            }
        }
        soon(tasks.join_all()).await;
    });
}

#[tokio::test]
async fn a_slow_reader_holds_the_writer_back_in_bounded_memory() {
    needs!(Rc);
    let site = Site::new();
    let data = pattern(100_000);
    let config = without_rnr().message_size(1000).send_depth(3).recv_depth(4);
    let (mut writer, mut reader) = site.streams(&config, &config).await;
    let mut room = [0; 1500];
    let mut written = 0;
    let mut read = 0;
    writer.flush().await.unwrap();
    assert_pending(reader.read(&mut room)).await;
    let before = heap::live_bytes();

    soon(writer.write_all(&data[..7000])).await.unwrap();
    written += 7000;
    assert_pending(writer.write(b"no room")).await;
    assert_pending(writer.flush()).await;
    while read < data.len() {
        let len = soon(reader.read(&mut room)).await.unwrap();
        assert!(room[..len] == data[read..read + len]);
        read += len;
        if let Poll::Ready(more) = poll_once(std::pin::pin!(writer.write(&data[written..]))).await {
            written += more.unwrap();
        }
        // With the one buffer that fills up a message of credit.
        assert!(written - read <= 8000);
        if written == read && read < data.len() {
            written += soon(writer.write(&data[written..])).await.unwrap();
        }
    }
    assert!(heap::live_bytes() - before < 1000);
}

#[tokio::test]
async fn small_writes_do_not_use_up_the_window() {
    needs!(Rc);
    let site = Site::new();
    let config = without_rnr().recv_depth(4);
    let (mut writer, reader) = site.streams(&config, &config).await;
    for byte in pattern(100) {
        writer.write_u8(byte).await.unwrap();
        soon(writer.flush()).await.unwrap();
    }
    drop(writer);
    assert_eq!(read_all(reader).await, pattern(100));
}

#[tokio::test]
async fn half_close_is_as_on_tcp() {
    needs!(Rc);
    let site = Site::new();
    let config = without_rnr().message_size(64).recv_depth(2);
    let (mut client, mut server) = site.streams(&config, &config).await;
    client.write_all(b"question").await.unwrap();
    client.shutdown().await.unwrap();
    client.shutdown().await.unwrap();
    assert_eq!(client.write(b"more").await.unwrap_err().kind(), BrokenPipe);
    assert_eq!(read_all(&mut server).await, b"question");
    assert_eq!(server.read(&mut [0]).await.unwrap(), 0);

    // More than a window, so the side that has ended must go on returning credits.
    let answer = async move { server.write_all(&pattern(5000)).await.unwrap() };
    assert_eq!(tokio::join!(answer, read_all(&mut client)).1, pattern(5000));
    drop(client);
    until(|| tokio::runtime::Handle::current().metrics().num_alive_tasks() == 1).await;
}

#[tokio::test]
async fn a_peer_that_leaves_without_a_shutdown_is_no_end_of_file() {
    needs!(Rc);
    let site = Site::new();
    let (mut a, mut b) = site.streams(&without_rnr(), &without_rnr()).await;
    a.write_all(b"cut sho").await.unwrap();
    a.flush().await.unwrap();
    a.abort();
    let mut all = Vec::new();
    assert_eq!(soon(b.read_to_end(&mut all)).await.unwrap_err().kind(), ConnectionReset);
    assert_eq!(all, b"cut sho");
    assert_eq!(b.write(b"x").await.unwrap_err().kind(), ConnectionReset);
    assert_eq!(b.shutdown().await.unwrap_err().kind(), ConnectionReset);
}

#[tokio::test]
async fn writing_to_a_dropped_stream_fails() {
    needs!(Rc);
    let site = Site::new();
    let (mut a, b) = site.streams(&without_rnr(), &without_rnr()).await;
    drop(b);
    assert_eq!(read_all(&mut a).await, b"");
    let endless = async { tokio::io::copy(&mut tokio::io::repeat(0), &mut a).await.unwrap_err() };
    let reason = soon(endless).await.downcast::<Error>().unwrap();
    assert!(reason.kind() == ErrorKind::Disconnected || reason.status().is_some(), "{reason}");
}

#[tokio::test]
async fn a_writer_that_panics_leaves_no_end_of_file() {
    needs!(Rc);
    let (mut a, mut b) = Site::new().streams(&without_rnr(), &without_rnr()).await;
    let writer = tokio::spawn(async move {
        a.write_all(b"cut sho").await.unwrap();
        panic!("in the middle of a reply");
    });
    assert!(writer.await.unwrap_err().is_panic());
    let error = soon(b.read_to_end(&mut Vec::new())).await.unwrap_err();
    assert_mentions(&error, &["bytes may be missing"]);
}
