//! The rejections that Linux makes by itself.

use qpair::cm::{Connecting, Connection, Listener, Pending, Route};
use qpair::*;

use crate::*;
use support::*;

fn listen() -> Listener {
    Listener::bind(([192, 0, 2, 1], 0).into()).unwrap()
}

fn request(qp: Qp<Init>, listener: &Listener) -> Connecting {
    let route = Route::<Rc>::resolve(listener.local_addr(), PATIENCE).and_then(Pending::wait);
    route.unwrap().connect(qp, b"", PATIENCE).unwrap()
}

/// To the peer's kernel, a queue pair that is reset without a disconnect is like one that a
/// restarted host has given its old number.
fn restarted(qp: Qp<Rts>) -> Qp<Init> {
    qp.into_reset().unwrap().into_init().unwrap()
}

fn await_end(connections: [Connection; 2]) {
    for mut connection in connections {
        connection.wait_closed(PATIENCE).unwrap();
    }
}

#[test]
fn a_client_with_its_old_number_is_told_to_try_again_and_that_works() {
    if !in_child(|_| ()) {
        return;
    }
    let mut rig = Rig::new();
    let mut listener = listen();
    let [(client, at_client), (_server, at_server)] = rig.pair_through(&mut listener);

    let stale = request(restarted(client), &listener).wait().unwrap_err();
    assert_eq!(stale.kind(), ErrorKind::Rejected);
    assert_mentions(&stale, &["reason 10", "has restarted", "try again"]);
    assert!(!stale.to_string().contains("MTU"));
    await_end([at_client, at_server]);

    let AnyQp::Init(client) = stale.into_qp() else { panic!("it is still in INIT") };
    let connecting = request(client, &listener);
    let incoming = listener.wait(PATIENCE).unwrap();
    let accepting = incoming.accept(rig.init(QpConfig::default()), b"", PATIENCE).unwrap();
    let (mut client, _at_client) = connecting.wait().unwrap();
    let (mut server, _at_server) = accepting.wait().unwrap();
    rig.assert_delivers(&mut client, &mut server);
}

#[test]
fn a_server_with_its_old_number_is_not_told_that_the_client_gave_up() {
    if !in_child(|_| ()) {
        return;
    }
    let rig = Rig::new();
    let mut listener = listen();
    let [(_client, _at_client), (server, _at_server)] = rig.pair_through(&mut listener);

    let _connecting = request(rig.init(QpConfig::default()), &listener);
    let accepting = listener.wait(PATIENCE).unwrap().accept(restarted(server), b"", PATIENCE);
    let stale = accepting.and_then(Pending::wait).unwrap_err();
    assert_mentions(&stale, &["rejected our answer", "reason 10", "has restarted"]);
}
