//! Streams that choose between TCP and RDMA. Each end has a thread, since hooks are a thread's.

use std::net::SocketAddr;

use qpair::service::{AnyListener, AnyStream, Connector};
use tokio::net::{TcpListener, TcpStream};

use super::*;

type Fault = fn() -> interpose::Guard;

const HEALTHY: Fault = interpose::Guard::default;
const NO_DEVICE: Fault = || interpose::fail("ibv_get_device_list", libc::ENOSYS);
const NO_MEMORY: Fault = || interpose::fail("ibv_create_qp", libc::ENOMEM);
const NO_SENDS: Fault = || interpose::fail("ibv_post_send", libc::EINVAL);

/// Echoes a megabyte, and gives why the client and the server stayed on TCP.
fn meet(client: (Fault, Config), server: Fault) -> [Option<Error>; 2] {
    let (tell, told) = std::sync::mpsc::channel::<SocketAddr>();
    let serving = std::thread::spawn(move || {
        let _fault = server();
        runtime().block_on(async {
            let mut listener = AnyListener::bind("127.0.0.1:0").await.unwrap();
            tell.send(listener.local_addr()).unwrap();
            let (stream, peer) = soon(listener.accept()).await.unwrap();
            assert_eq!(stream.peer_addr(), Some(peer));
            let why = stream.why_tcp().cloned();
            if let AnyStream::Tcp { stream, .. } = &stream {
                assert!(socket2::SockRef::from(stream).keepalive().unwrap());
            }
            let (mut reader, mut writer) = stream.into_split();
            let all = read_all(&mut reader).await;
            writer.write_all(&all).await.unwrap();
            writer.shutdown().await.unwrap();
            why
        })
    });
    let _fault = client.0();
    let why = runtime().block_on(async {
        let mut stream = Connector::new(&client.1).connect(told.recv().unwrap()).await.unwrap();
        stream.write_all(&pattern(300_000)).await.unwrap();
        stream.shutdown().await.unwrap();
        assert!(read_all(&mut stream).await == pattern(300_000));
        if let AnyStream::Rdma(stream) = &stream {
            assert_eq!(stream.snapshot().received.bytes, 300_000);
        }
        stream.why_tcp().cloned()
    });
    [why, serving.join().unwrap()]
}

#[test]
fn both_move_to_rdma_exactly_if_the_device_has_rc() {
    let has_rc = has(Need::Rc);
    for why in meet((HEALTHY, Config::default()), HEALTHY) {
        assert_eq!(why.is_none(), has_rc, "{why:?}");
    }
}

/// With these timeouts, a choice that waited for one would not end.
#[test]
fn both_stay_on_tcp_and_know_why_if_either_cannot_move() {
    needs!(Rc, Verbs);
    let patient = Config::default().timeout(Duration::MAX);
    for (fault, cause) in
        [(NO_DEVICE, "RDMA"), (NO_MEMORY, "memory"), (NO_SENDS, "does not get through")]
    {
        let [ours, theirs] = meet((fault, patient.clone()), HEALTHY).map(Option::unwrap);
        let [theirs_too, ours_too] = meet((HEALTHY, patient.clone()), fault).map(Option::unwrap);
        for (own, peers) in [(ours, theirs), (ours_too, theirs_too)] {
            assert_mentions(&own, &[cause]);
            assert_mentions(&peers, &["the peer cannot use RDMA", cause]);
        }
    }
    // The handshake itself fails.
    let unlawful = patient.attrs(Attrs::new().responder_depth(255), Attrs::new());
    for why in meet((HEALTHY, unlawful), HEALTHY) {
        assert_mentions(&why.unwrap(), &["INIT→RTR"]);
    }
}

#[tokio::test]
async fn plain_tcp_clients_are_served_and_silent_ones_hold_up_nobody() {
    let mut listener = AnyListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr();
    let mut silent = Vec::new();
    for _ in 0..100 {
        silent.push(TcpStream::connect(address).await.unwrap());
    }
    let mut plain = TcpStream::connect(address).await.unwrap();
    plain.write_all(b"GET /").await.unwrap();
    drop(plain);
    let stream = timeout(PATIENCE / 2, listener.accept()).await.unwrap().unwrap().0;
    assert_mentions(stream.why_tcp().unwrap(), &["plain TCP client"]);
    assert_eq!(read_all(stream).await, b"GET /");

    let mut unaccepted = AnyStream::connect(address).await.unwrap();
    unaccepted.write_all(b"lost").await.unwrap();
    until(|| listener.snapshot().waiting == 1).await;
    drop(listener);
    read_until_reset(unaccepted).await;
}

#[tokio::test]
async fn a_server_that_does_not_negotiate_is_an_error() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let server = async {
        let mut tcp = listener.accept().await.unwrap().0;
        let mut offer = [0; 5];
        tcp.read_exact(&mut offer).await.unwrap();
        assert_eq!(&offer, b"\x89qpu\x01");
        tcp.write_all(b"HTTP/1.1 400 Bad Request\r\n").await.unwrap();
        tcp
    };
    let (refused, _tcp) = tokio::join!(AnyStream::connect(address), server);
    assert_mentions(&refused.unwrap_err(), &["HTTP/1.1", "`AnyListener`"]);
    // A listener that is dropped can live on in the child of another test.
    let deaf = tokio::net::TcpSocket::new_v4().unwrap();
    deaf.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let nobody = AnyStream::connect(deaf.local_addr().unwrap()).await.unwrap_err();
    assert_eq!(nobody.kind(), std::io::ErrorKind::ConnectionRefused);
}

#[tokio::test]
async fn addresses_are_taken_as_people_paste_them() {
    let listener = AnyListener::bind(":0").await.unwrap();
    let pasted = format!(" \"127.0.0.1:{}\"\r\n", listener.local_addr().port());
    soon(AnyStream::connect(pasted)).await.unwrap();
    let refused = AnyStream::connect("tcp://127.0.0.1:1").await.unwrap_err();
    assert_mentions(&refused, &["tcp://127.0.0.1:1", "it is a URL"]);
}

#[tokio::test]
async fn slow_clients_count_against_the_backlog_too() {
    let mut listener = AnyListener::bind("127.0.0.1:0").await.unwrap();
    let mut clients = Vec::new();
    for _ in 0..80 {
        clients.push(TcpStream::connect(listener.local_addr()).await.unwrap());
    }
    until(|| listener.snapshot().connecting == 80).await;
    sleep(Duration::from_millis(300)).await;
    for client in &mut clients {
        client.write_all(b"GET").await.unwrap();
    }
    until(|| listener.snapshot().waiting >= 63).await;
    sleep(BRIEFLY).await;
    assert!(listener.snapshot().waiting <= 64);
    for _ in &clients {
        soon(listener.accept()).await.unwrap();
    }
}

/// The client's requests are lost, so only a deadline or the server's need of room ends its trial.
#[test]
fn a_client_whose_room_is_needed_while_it_tries_rdma_stays_on_tcp() {
    needs!(Rc, Verbs);
    let config = Config::default().timeout(20 * PATIENCE);
    runtime().block_on(async {
        let mut listener = AnyListener::bind_with("127.0.0.1:0", &config).await.unwrap();
        let address = listener.local_addr();
        let client = std::thread::spawn(move || {
            let _lost = interpose::on_post_send(|_| interpose::Posting::Lose);
            runtime().block_on(Connector::new(&config).connect(address)).unwrap().why_tcp().cloned()
        });
        let trying = |it: &qpair::service::DriverSnapshot| !it.connections.is_empty();
        until(|| listener.snapshot().drivers.iter().any(trying)).await;
        let mut silent = Vec::new();
        for _ in 0..255 {
            silent.push(TcpStream::connect(address).await.unwrap());
        }
        // Nobody has to give way while no further client is there.
        until(|| listener.snapshot().connecting == 256).await;
        skip(Duration::from_secs(3)).await;
        assert_eq!((listener.snapshot().connecting, listener.snapshot().passed_over), (256, 0));

        silent.push(TcpStream::connect(address).await.unwrap());
        let stream = soon(listener.accept()).await.unwrap().0;
        assert_mentions(stream.why_tcp().unwrap(), &["other clients needed"]);
        assert_mentions(&client.join().unwrap().unwrap(), &["other clients needed"]);
    });
}
