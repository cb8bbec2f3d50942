//! Connections and streams through rdma_cm, and the `echo` example.

use qpair::service::Listener;

use super::cancelling::{Dice, cut_short};
use super::*;
use crate::support::process::Process;

#[tokio::test]
async fn a_connection_carries_private_data_and_the_disconnect() {
    needs!(Rc, Cm);
    let mut listener = qpair::cm::Listener::bind((local_ip(), 0).into()).unwrap();
    let address = listener.local_addr();
    let config = Config::default();
    let driver = Driver::toward(address.to_string(), PATIENCE).await.unwrap();
    let mut meet = async |server: &Config| {
        let accept =
            async { Connection::accept(&driver, listener.next().await?, b"welcome", server).await };
        tokio::join!(Connection::connect(&driver, address, b"hello", &config), accept)
    };

    let (rejected, _) = meet(&Config::default().send_depth(0)).await;
    assert_mentions(&rejected.unwrap_err(), &["`send_depth` must be more than 0"]);

    let (client, server) = meet(&config).await;
    let client = client.unwrap();
    let server = server.unwrap();
    assert!(
        client.private_data().starts_with(b"welcome")
            && server.private_data().starts_with(b"hello")
    );
    assert_eq!((client.peer_addr(), client.local_addr()), (Some(address), server.peer_addr()));
    drop(started(client.send(b"last words")).await);
    client.close().await.unwrap();
    assert_eq!(soon(server.closed()).await.kind(), ErrorKind::Disconnected);
    assert_eq!(&server.recv().await.unwrap()[..], b"last words");
}

#[tokio::test]
async fn a_listener_passes_over_clients_that_are_no_streams() {
    needs!(Rc, Cm);
    let mut listener = Listener::bind("0.0.0.0:0").await.unwrap();
    let address = (local_ip(), listener.local_addr().port());
    let site = Site::new();
    let config = Config::default();
    let _silent = Connection::connect(&site.driver, address, b"", &config).await.unwrap();
    let rude = Connection::connect(&site.driver, address, b"", &config).await.unwrap();
    let _ = rude.send(b"GET /").await;
    soon(rude.closed()).await;

    // Both connect before anybody accepts.
    let mut clients = [
        soon(Stream::connect(address)).await.unwrap(),
        soon(Stream::connect_with(&site.driver, address, &config)).await.unwrap(),
    ];
    for _ in 0..2 {
        let (mut server, peer) = soon(listener.accept()).await.unwrap();
        let client = clients.iter_mut().find(|client| client.local_addr() == Some(peer)).unwrap();
        client.write_u16(peer.port()).await.unwrap();
        assert_eq!(server.read_u16().await.unwrap(), peer.port());
    }
    assert_pending(listener.accept()).await;

    drop(listener);
    assert_eq!(Stream::connect(address).await.unwrap_err().kind(), ErrorKind::NobodyListening);
    assert_mentions(&Stream::connect("192.0.2.1").await.unwrap_err(), &["it has no port"]);
}

#[tokio::test]
async fn a_dropped_listener_frees_its_port_at_once() {
    needs!(Rc, Cm);
    let listener = Listener::bind((local_ip(), 0)).await.unwrap();
    let address = listener.local_addr();
    tokio::task::yield_now().await;
    drop(listener);
    assert_eq!(qpair::cm::Listener::<Rc>::bind(address).unwrap().local_addr(), address);
}

#[tokio::test]
async fn a_streams_whole_life_can_be_dropped_at_each_of_its_waits() {
    needs!(Rc, Cm);
    let mut listener = Listener::bind((local_ip(), 0)).await.unwrap();
    let address = listener.local_addr();
    let mut dice = Dice::new();
    let server = tokio::spawn(async move {
        loop {
            let (mut reader, mut writer) = tokio::io::split(listener.accept().await.unwrap().0);
            tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
        }
    });
    let life = async || {
        let mut stream = Stream::connect(address).await.unwrap();
        let mut answer = Vec::new();
        stream.write_all(b"again").await.unwrap();
        stream.shutdown().await.unwrap();
        stream.read_to_end(&mut answer).await.unwrap();
        assert_eq!(answer, b"again");
    };
    soon(life()).await;
    for polls in 1.. {
        let has_ended = soon(cut_short(life(), polls, dice.below(2) == 0)).await.is_some();
        // The server, its listener, and that one's driver.
        until(|| tokio::runtime::Handle::current().metrics().num_alive_tasks() == 3).await;
        assert!(!server.is_finished(), "a client that left at wait {polls} ended the server");
        if has_ended {
            return assert!(polls > 3);
        }
    }
}

#[test]
fn echo_runs_both_ends_or_either() {
    needs!(Rc);
    assert_eq!(Process::example("echo").succeeds(), "hello over RDMA\n");
    Process::example("echo shout").fails(&["usage"]);
    if has(Need::Cm) {
        let address = std::net::SocketAddr::from((local_ip(), 21190));
        Process::example("echo say rdma://node1:1 hi").fails(&["it is a URL"]);
        let mut server = Process::example(&format!("echo serve :{}", address.port()));
        server.until_it_says("listening");
        assert_eq!(Process::example(&format!("echo say {address} again")).succeeds(), "again\n");
    }
}

#[tokio::test]
async fn addresses_are_taken_as_people_paste_them() {
    needs!(Rc, Cm);
    let listener = Listener::bind(":0").await.unwrap();
    Stream::connect((local_ip(), listener.local_addr().port())).await.unwrap();
    let refused = Stream::connect("rdma://127.0.0.1:1").await.unwrap_err();
    assert_mentions(&refused, &["rdma://127.0.0.1:1"]);
}
