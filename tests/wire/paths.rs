//! Paths whose two ends differ, or that carry only some packets.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use qpair::*;
use support::process::{Process, eventually};
use support::*;

use crate::stage::{SERVER_IP, Side, Stage};

const LONG: usize = 20_000;

fn stream(stage: &Stage, server: SocketAddr) -> TcpStream {
    let listener = (stage.side == Side::Server).then(|| TcpListener::bind(server).unwrap());
    stage.meet(&format!("listening on {}", server.port()));
    listener.map_or_else(|| TcpStream::connect(server).unwrap(), |at| at.accept().unwrap().0)
}

/// The server exposes `LONG` bytes, and the client gets the result of reading each of `lens`.
fn read(stage: &Stage, rig: &mut Rig, qp: &mut Qp<Rts>, lens: &[usize]) -> Result<()> {
    let topic = format!("region for MTU {}", qp.info().mtu);
    let region = rig.exposed(LONG);
    let mut outcome = Ok(());
    if stage.side == Side::Server {
        region.write(0, &pattern(LONG)).unwrap();
        stage.tell(&topic, region.remote().to_bytes());
    } else {
        let remote = RemoteSlice::from_bytes(&stage.hear(&topic)).unwrap();
        outcome = lens.iter().try_for_each(|&len| {
            qp.post_read(1, rig.pd.alloc(len)?, remote)?;
            assert_eq!(&rig.next().into_checked_buffer()?[..], pattern(len));
            Ok(())
        });
    }
    stage.meet(&format!("{topic} read"));
    outcome
}

fn await_source(ip: &str) {
    eventually(|| {
        let selector = Selector::default().address(ip.parse().unwrap());
        Device::open_with(&selector).map(drop).map_err(|error| error.to_string())
    });
}

/// The server is in the VLAN alone. The client's untagged address is its default, and leads nowhere.
pub fn vlan(stage: &Stage) {
    let ip = if stage.side == Side::Server { "198.51.100.1" } else { "198.51.100.2" };
    let untagged = |verb: &str| {
        if stage.side == Side::Server {
            Process::tool(&format!("ip address {verb} 192.0.2.1/24 dev rxelink"));
        }
    };
    Process::tool("ip link add link rxelink name vlan7 up type vlan id 7");
    Process::tool(&format!("ip address add {ip}/24 dev vlan7"));
    await_source(ip);
    untagged("del");

    let mut rig = Rig::new();
    let stream = stream(stage, ([198, 51, 100, 1], 7501).into());
    let mut qp = rig.init::<Rc>(QpConfig::default()).connect_tcp(&stream, PATIENCE).unwrap();
    assert_eq!(qp.endpoint().gid().to_string(), ip);
    read(stage, &mut rig, &mut qp, &[LONG]).unwrap();

    drop((qp, rig));
    Process::tool("ip link del vlan7");
    untagged("add");
    await_source(if stage.side == Side::Server { "192.0.2.1" } else { "192.0.2.2" });
}

/// Both ends have jumbo frames, and the link between them does not.
pub fn no_jumbo_frames(stage: &Stage) {
    // This queue drops every frame that is longer than its burst.
    Process::tool("tc qdisc add dev rxelink root tbf rate 100mbit burst 1600 limit 1000000");
    let stream = stream(stage, (SERVER_IP, 7502).into());
    let timeout = AckTimeout::at_least(Duration::from_millis(250)).unwrap();
    for mtu in [Mtu::B4096, Mtu::B1024] {
        let mut rig = Rig::new();
        let qp = rig.init::<Rc>(QpConfig::default().max_mtu(mtu));
        let to_rts = Attrs::new().timeout(timeout);
        let mut qp = qp.connect_tcp_with(&stream, PATIENCE, Attrs::new(), to_rts).unwrap();
        let outcome = read(stage, &mut rig, &mut qp, &[1000, LONG]);
        if (stage.side, mtu) == (Side::Client, Mtu::B4096) {
            let path = "from 192.0.2.2 to 192.0.2.1, with an MTU of 4096";
            assert_mentions(
                &outcome.unwrap_err(),
                &[path, "up to 1000 bytes", "MTU is the suspect"],
            );
        } else {
            outcome.unwrap();
        }
    }
    Process::tool("tc qdisc del dev rxelink root");
}

/// The interface of the `narrow` side has an MTU of 1,500, and the other side's has 4,200.
#[cfg(feature = "cm")]
pub fn unequal_mtus(stage: &Stage, narrow: Side) {
    if stage.side == narrow {
        Process::tool("ip link set rxelink mtu 1500");
    }
    let mut rig = Rig::new();
    let server = SocketAddr::from((SERVER_IP, 7503));
    let mut listener =
        (stage.side == Side::Server).then(|| cm::Listener::<Rc>::bind(server).unwrap());
    stage.meet("listening");
    let mut connect = |clients_limit: Mtu| match &mut listener {
        Some(listener) => {
            let incoming = listener.wait(PATIENCE).unwrap();
            incoming.accept(rig.init(QpConfig::default()), b"", PATIENCE)?.wait()
        }
        None => {
            let route = cm::Route::<Rc>::resolve(server, PATIENCE).unwrap().wait().unwrap();
            route
                .connect(rig.init(QpConfig::default().max_mtu(clients_limit)), b"", PATIENCE)?
                .wait()
        }
    };
    let mut outcome = connect(Mtu::B4096);
    if narrow == Side::Server {
        assert_mentions(&outcome.unwrap_err(), &["MTU", "4096", "`QpConfig::max_mtu` to 1024"]);
        outcome = connect(Mtu::B1024);
    }
    let (mut qp, _connection) = outcome.unwrap();
    assert_eq!(qp.info().mtu, Mtu::B1024);
    read(stage, &mut rig, &mut qp, &[LONG]).unwrap();
    Process::tool("ip link set rxelink mtu 4200");
}
