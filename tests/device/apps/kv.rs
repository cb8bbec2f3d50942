//! `kv_server` and `kv_client`, on the ports 21100 to 21199.

use std::net::SocketAddr;
use std::time::Duration;

use qpair::{ErrorKind, QpConfig, Rc, RequestKind, cm};

use crate::support::kv_server::KvServer;
use crate::support::process::Process;
use crate::support::scratch::noise;
use crate::support::{Need, PATIENCE, Rig, assert_mentions, has, local_ip, needs};

const ENDLESS: &str = "--rounds 1000000000";

fn address(port: u16) -> SocketAddr {
    (local_ip(), port).into()
}

#[test]
fn stores_values_and_explains_bad_input() {
    needs!(Rc, Srq, Cm);
    let server = KvServer::start(address(21100), "--capacity 100000");
    let put = |key: &str, value: &[u8]| {
        Process::example_with_input(&format!("kv_client {} put {key}", server.address), value)
    };
    for value in [noise(0), noise(65536)] {
        put("key", &value).succeeds();
        let mut get = server.client("get key");
        get.succeeds();
        assert!(get.output() == value, "a value of {} bytes came back wrong", value.len());
    }
    put("second", &noise(65536)).fails(&["no room"]);
    server.client("get second").fails(&["no key \"second\""]);
    put("key", &noise(65537)).fails(&["at most 65536 bytes"]);
    put(&"k".repeat(251), b"").fails(&["at most 250 bytes"]);
    Process::example(&format!("kv_client {} get key", address(21101))).fails(&["nobody listens"]);
    Process::example(&format!("kv_server {}", server.address)).fails(&["are in use"]);

    let route = cm::Route::<Rc>::resolve(server.address, PATIENCE).unwrap().wait().unwrap();
    let qp = Rig::new().init::<Rc>(QpConfig::default());
    let refused = route.connect(qp, b"hello", PATIENCE).unwrap().wait().unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Rejected);
    assert_mentions(&refused, &["this port is for kv_client"]);
    server.stop();
}

/// The client shares no code with `kv_client`, so a change of the protocol shows here.
#[test]
fn the_protocol_has_these_bytes() {
    needs!(Rc, Srq, Cm);
    let server = KvServer::start(address(21140), "--capacity 100 --keepalive 1");
    let mut rig = Rig::new();
    let value = rig.exposed(65536);
    let qp = rig.init::<Rc>(QpConfig::default());
    let route = cm::Route::<Rc>::resolve(server.address, PATIENCE).unwrap().wait().unwrap();
    let connecting = route.connect(qp, &value.remote().to_bytes(), PATIENCE).unwrap();
    let (mut qp, _connection) = connecting.wait().unwrap();
    let mut call = |command: &[u8]| {
        qp.post_recv(0, ()).unwrap();
        qp.post_send(0, command).unwrap();
        let reply = rig.succeed::<2>().into_iter().find(|done| done.kind() == RequestKind::Recv);
        reply.unwrap().result().unwrap().imm().unwrap()
    };

    value.write(0, b"blue").unwrap();
    assert_eq!(call(b"\0\0\0\x04colour"), 0xffff_fffe);
    assert_eq!(call(b"\0\0\0\x64large"), 0xffff_fffd);
    assert_eq!(call(b"\xff\xff\xff\xffshape"), 0xffff_ffff);
    // Long enough to be probed.
    std::thread::sleep(Duration::from_millis(1500));
    value.write(0, b"....").unwrap();
    assert_eq!(call(b"\xff\xff\xff\xffcolour"), 4);
    assert_eq!(value.slice(..4).unwrap().to_vec(), b"blue");
    server.stop();
}

#[test]
fn serves_256_connections_at_once() {
    needs!(Rc, Srq, Cm);
    let mut server = KvServer::start(address(21110), "--timeout 100").measured();
    let load = "load --connections 256 --rounds 1 --max-value 2000 --seed 1 --timeout 100";
    assert_mentions(&server.client(load).succeeds(), &["connected 256 ", "verified 256 values"]);
    server.assert_back_to_idle();
    server.stop();
}

/// The server's books would count a receive that the device has lost as posted. So the SRQ has
/// only one, without which nothing works.
#[test]
fn killed_clients_cost_the_server_nothing() {
    needs!(Rc, Srq, Cm);
    let mut server = KvServer::start(address(21120), "--clients 4 --receives 1").measured();
    for round in 1..=2 {
        let mut client = server.client(&format!("load --connections 4 {ENDLESS}"));
        client.until_it_says("connected");
        server.until_it_has_keys(16 * round);
        if round == 1 {
            let busy = server.usage();
            assert_eq!(busy.qps, 4);
            if has(Need::KernelDevice) {
                assert_eq!(busy.cm_ids, 5);
            }
            server.client("get key").fails(&["too many clients"]);
        }
        client.kill();
        server.assert_back_to_idle();
    }
    let mut last = server.client("load --connections 4 --rounds 4");
    assert_mentions(&last.succeeds(), &["verified 16 values"]);
    server.stop();
}

#[test]
fn a_hundred_busy_clients_are_killed_at_once() {
    needs!(Rc, Srq, Cm);
    let mut server = KvServer::start(address(21130), "--timeout 100").measured();
    let load = format!("load --connections 100 --max-value 2000 --timeout 100 {ENDLESS}");
    let mut clients = server.client(&load);
    clients.until_it_says("connected");
    server.until_it_has_keys(100);
    assert_eq!(server.usage().qps, 100);
    clients.kill();
    server.assert_back_to_idle();
    server.stop();
}
