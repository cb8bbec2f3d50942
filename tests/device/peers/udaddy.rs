//! `udaddy`: the client sends its datagrams, then the server as many. Each carries the number of
//! its sender's queue pair as immediate data.

use std::net::SocketAddr;

use qpair::cm::{Listener, Route};
use qpair::*;

use crate::support::process::Process;
use crate::support::*;

/// It has no flag for another.
const PORT: u16 = 7174;
const COUNT: usize = 10;
const SIZE: usize = 100;
const GRH: usize = 40;

/// One test, since both roles need the one port.
#[test]
fn as_its_client_and_as_its_server() {
    needs!(Cm);
    let address = SocketAddr::new(local_ip(), PORT);
    as_client(address);
    as_server(address);
}

fn as_client(address: SocketAddr) {
    let mut server = udaddy("-b", address).listening_on_cm();
    let route = Route::<Ud>::resolve(address, PATIENCE).unwrap().wait().unwrap();
    let mut rig = Rig::on(route.open_device().unwrap(), 64);
    let mut qp = expecting(&rig);
    let peer = route.lookup(b"", PATIENCE).unwrap().wait().unwrap();
    let to = peer.address_handle(&qp).unwrap();

    send_all(&rig, &mut qp, &to);
    let done = rig.succeed::<{ 2 * COUNT }>();
    for answer in &done[..COUNT] {
        assert_eq!(sender(answer).qp_num(), to.qp_num());
        // It answers from the start of its receive buffer, routing header and all.
        assert_eq!(bytes(answer)[GRH..], pattern(SIZE - GRH));
    }
    assert_mentions(&server.succeeds(), &["data transfers complete"]);
}

fn as_server(address: SocketAddr) {
    let mut listener = Listener::<Ud>::bind(address).unwrap();
    let mut client = udaddy("-s", address);
    let incoming = listener.wait(PATIENCE).unwrap();
    let mut rig = Rig::on(incoming.open_device().unwrap(), 64);
    let mut qp = expecting(&rig);
    incoming.accept(&qp, b"").unwrap();

    let senders = rig.succeed::<COUNT>().map(|datagram| sender(&datagram));
    assert_eq!(senders, [senders[0]; COUNT]);
    // On InfiniBand a datagram within the subnet has no routing header.
    assert_eq!(senders[0].gid(), facts().is_roce().then(|| address.ip().into()));
    let back = qp.reply_handle(&senders[0]).unwrap();
    send_all(&rig, &mut qp, &back);
    rig.succeed::<COUNT>();
    assert_mentions(&client.succeeds(), &["data transfers complete"]);
}

fn udaddy(flag: &str, address: SocketAddr) -> Process {
    Process::start("udaddy", &format!("{flag} {} -C {COUNT} -S {SIZE}", address.ip()))
}

fn expecting(rig: &Rig) -> Qp<Rts, Ud> {
    let mut qp = rig.datagram(QpConfig::default());
    for _ in 0..COUNT {
        qp.post_recv(1, rig.pd.alloc(SIZE).unwrap()).unwrap();
    }
    qp
}

fn send_all(rig: &Rig, qp: &mut Qp<Rts, Ud>, to: &AddressHandle) {
    for _ in 0..COUNT {
        let message = rig.buffer(&pattern(SIZE));
        qp.post(2, Request::send_to_with_imm(message, to, qp.qp_num())).unwrap();
    }
}

#[track_caller]
fn sender(datagram: &Completion) -> Sender {
    let (result, sender) = (datagram.result().unwrap(), datagram.sender().unwrap());
    assert_eq!((result.byte_len(), result.imm()), (SIZE, Some(sender.qp_num())));
    sender
}
