//! The methods that a stream shares with tokio's `TcpStream`.

use std::io::ErrorKind::{BrokenPipe, ConnectionReset, WouldBlock};
use std::sync::Arc;

use super::*;

async fn small_streams() -> (Stream, Stream) {
    let config = without_rnr().message_size(64).send_depth(2).recv_depth(2);
    Site::new().streams(&config, &config).await
}

#[tokio::test]
async fn peek_leaves_the_bytes_and_tells_of_the_end() {
    needs!(Rc);
    let (mut a, mut b) = small_streams().await;
    let mut room = [0; 200];
    assert_pending(b.peek(&mut room)).await;
    assert_eq!(b.peek(&mut []).await.unwrap(), 0);
    a.write_all(&pattern(100)).await.unwrap();
    a.shutdown().await.unwrap();
    until(|| b.snapshot().unread.bytes == 100).await;
    b.read_exact(&mut room[..10]).await.unwrap();
    assert_eq!(b.peek(&mut room[..70]).await.unwrap(), 70);
    assert_eq!(room[..70], pattern(100)[10..80]);
    assert_eq!(read_all(&mut b).await, pattern(100)[10..]);
    assert_eq!(b.peek(&mut room).await.unwrap(), 0);
    b.abort();
    assert_eq!(soon(a.peek(&mut room)).await.unwrap_err().kind(), ConnectionReset);
}

#[tokio::test]
async fn readiness_and_the_calls_that_do_not_wait_carry_a_transfer() {
    needs!(Rc);
    let (mut a, b) = small_streams().await;
    let data = pattern(5000);
    let mut room = [0; 50];
    assert_eq!(b.try_read(&mut room).unwrap_err().kind(), WouldBlock);
    assert_pending(b.readable()).await;
    let write = async {
        let mut left = &data[..];
        while !left.is_empty() {
            a.writable().await.unwrap();
            left = &left[a.try_write(left).unwrap()..];
            assert!(left.is_empty() || a.try_write(left).unwrap_err().kind() == WouldBlock);
        }
        a.shutdown().await.unwrap();
    };
    let read = async {
        let mut all = Vec::new();
        loop {
            b.readable().await.unwrap();
            match b.try_read(&mut room).unwrap() {
                0 => return all,
                len => all.extend_from_slice(&room[..len]),
            }
        }
    };
    assert!(soon(async { tokio::join!(write, read).1 }).await == data);
    soon(a.writable()).await.unwrap();
    assert_eq!(a.try_write(b"x").unwrap_err().kind(), BrokenPipe);
}

#[tokio::test]
async fn any_number_of_tasks_wait_for_readiness_and_hear_of_a_reset() {
    needs!(Rc);
    let (mut a, b) = small_streams().await;
    a.write_all(&[0; 4 * 64]).await.unwrap();
    let a = Arc::new(a);
    let mut tasks = tokio::task::JoinSet::new();
    for index in 0..6 {
        let a = a.clone();
        tasks.spawn(async move {
            if index % 2 == 0 { a.readable().await } else { a.writable().await }?;
            if index % 2 == 0 { a.try_read(&mut [0]) } else { a.try_write(b"x") }
        });
    }
    assert_pending(tasks.join_next()).await;
    b.abort();
    for outcome in soon(tasks.join_all()).await {
        assert_eq!(outcome.unwrap_err().kind(), ConnectionReset);
    }
}

#[tokio::test]
async fn dropping_the_writing_half_shuts_down_and_halves_can_be_reunited() {
    needs!(Rc);
    let (a, b) = small_streams().await;
    let (a_reader, a_writer) = a.into_split();
    let (b_reader, b_writer) = b.into_split();
    let (a_reader, b_writer) = a_reader.reunite(b_writer).unwrap_err();
    let mut b = b_reader.reunite(b_writer).unwrap();
    let mut a_writer = a_writer;
    a_writer.write_all(b"question").await.unwrap();
    drop(a_writer);
    assert_eq!(read_all(&mut b).await, b"question");
    b.write_all(b"answer").await.unwrap();
    drop(b);
    assert_eq!(read_all(a_reader).await, b"answer");
}
