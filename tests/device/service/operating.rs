//! Snapshots and `Debug`.

use qpair::service::{Amount, Wait};

use super::*;

fn both(amount: Amount) -> (u64, u64) {
    (amount.bytes, amount.messages)
}

#[tokio::test]
async fn a_stuck_stream_can_be_told_from_an_idle_one() {
    needs!(Rc);
    let site = Site::new();
    let config = without_rnr().message_size(100).send_depth(2).recv_depth(3);
    let (mut a, mut b) = site.streams(&config, &config).await;
    until(|| format!("{a:?}").ends_with("0 received, open, idle)")).await;

    a.write_all(&[0; 450]).await.unwrap();
    until(|| a.snapshot().waits_for == [Wait::Credit] && b.snapshot().waits_for == [Wait::Reader])
        .await;
    b.read_exact(&mut [0; 30]).await.unwrap();
    let [writer, reader] = [a.snapshot(), b.snapshot()];
    assert_eq!([writer.sent, writer.queued].map(both), [(300, 3), (150, 2)]);
    assert_eq!([reader.received, reader.unread].map(both), [(300, 3), (270, 3)]);
    assert_eq!([writer.credits, reader.peers_credits, reader.credits], [0, 0, 3].map(Some));
    let place = format!("QP {} on {}", writer.qp_num, site.pd.device().name());
    assert_mentions(&format!("{a:?}"), &[&place, "150 queued", "waits for the peer to read"]);
    assert_mentions(&format!("{b:?}"), &["270 unread", "waits for this side to read"]);
    assert_mentions(&format!("{:?}", site.driver), &["running, 2 connections, 2 held up"]);

    // The driver still shows a stream that nobody has any more.
    drop(a);
    let listed = site.driver.snapshot().connections;
    assert!(listed.iter().any(|it| it.qp_num == writer.qp_num && it.is_closing));
    b.abort();
    assert_mentions(&format!("{b:?}"), &["closed: this side aborted"]);
}

#[tokio::test]
async fn a_connection_counts_each_way_and_says_what_holds_it_up() {
    needs!(Rc);
    let site = Site::new();
    let (a, b) = site.pair(&eager().send_depth(1), &eager().recv_depth(1)).await;
    let region = site.exposed(64, Access::all());
    a.write(site.pd.alloc(20).unwrap(), region.remote()).await.unwrap();
    a.read(site.pd.alloc(7).unwrap(), region.remote()).await.unwrap();
    a.send(b"one").await.unwrap();
    let _held = [started(a.send(&b"two!"[..])).await, started(a.send(&b"three"[..])).await];
    until(|| b.snapshot().waits_for == [Wait::Reader]).await;
    let sender = a.snapshot();
    assert_eq!([sender.sent, sender.fetched, sender.queued].map(both), [(27, 3), (7, 1), (5, 1)]);
    assert_eq!((sender.in_flight, &sender.waits_for[..]), (1, &[Wait::Acknowledgement][..]));
    assert_eq!([b.snapshot().received, b.snapshot().unread].map(both), [(3, 1); 2]);

    let _kept = [soon(b.recv()).await, soon(b.recv()).await];
    assert_eq!((b.snapshot().waits_for, b.snapshot().receives_posted), (vec![Wait::Buffer], 0));
    assert!(site.driver.snapshot().completions >= 5);
}

#[tokio::test]
async fn a_tcp_stream_lends_its_addresses() {
    needs!(Rc);
    let site = Site::new();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let config = Config::default();
    let client = tokio::net::TcpStream::connect(address).await.unwrap();
    let over = |tcp| Connection::over(&site.driver, tcp, &config);
    let (a, b) = tokio::try_join!(over(client), over(listener.accept().await.unwrap().0)).unwrap();
    assert_eq!((a.peer_addr(), a.snapshot().local_addr), (Some(address), b.peer_addr()));
}
