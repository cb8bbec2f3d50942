//! tonic on both kinds of listener, through the example.

use std::net::{Ipv4Addr, SocketAddr};

use qpair::service::{Config, Listener, Stream};

use crate::support::process::Process;
use crate::support::*;

fn the_client_outlives_its_server(address: SocketAddr, flag: &str, way: &str) {
    let serve = || Process::example(&format!("grpc serve {address} {flag}"));
    let answer = format!("Serving, over {way}");
    let mut client = Process::example(&format!("grpc ask http://{address} {flag}"));
    for _ in 0..3 {
        let is_last = |client: &Process, line| {
            client.log().lines().last().is_some_and(|last| last.starts_with(line))
        };
        client.until("a failure", |client| is_last(client, "no answer"));
        let mut server = serve();
        client.until("an answer", |client| is_last(client, &answer));
        server.kill();
    }
}

#[test]
fn a_channel_that_began_on_tcp_finds_a_server_that_was_killed_and_returns() {
    needs!(SecondProcess);
    let way = if has(Need::Rc) { "RDMA" } else { "TCP" };
    the_client_outlives_its_server((Ipv4Addr::LOCALHOST, free_port()).into(), "", way);
}

#[test]
fn so_does_one_through_rdma_cm() {
    needs!(Rc, Cm, SecondProcess);
    the_client_outlives_its_server((local_ip(), free_port()).into(), "--cm", "RDMA");
}

#[tokio::test]
async fn a_listener_that_fails_under_tonic_keeps_its_reason() {
    needs!(Rc, Cm);
    let too_deep = Config::default().send_depth(1 << 24);
    let mut listener = Listener::bind_with((local_ip(), 0), &too_deep).await.unwrap();
    let client = Stream::connect(listener.local_addr());
    let (_, service) = tonic_health::server::health_reporter();
    let server = tonic::transport::Server::builder().serve_with_incoming(service, &mut listener);
    let (served, connected) = super::soon(async { tokio::join!(server, client) }).await;
    assert!(served.is_ok() && connected.is_err());
    assert_mentions(&listener.snapshot().ended.unwrap(), &["16777216"]);
}
