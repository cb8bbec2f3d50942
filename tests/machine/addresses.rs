//! Addresses that come and go, and links that are down.

mod devices;
#[cfg(feature = "cm")]
mod listening;
mod networks;
#[cfg(feature = "cm")]
mod rejections;
#[cfg(feature = "cm")]
mod shortages;

use std::net::IpAddr;

use qpair::*;

use crate::*;
use support::*;

const IPV6: &str = "2001:db8::1";

fn index_of(device: &Device, address: &str) -> Option<u32> {
    device
        .gids(1)
        .unwrap()
        .iter()
        .find(|entry| entry.gid.to_string() == address)
        .map(|entry| entry.index)
}

fn add_ipv6() -> Undo {
    sh("ip address add 2001:db8::1/64 dev rxelink nodad");
    eventually(|| index_of(&Device::open_default().unwrap(), IPV6).is_some());
    Undo("ip address del 2001:db8::1/64 dev rxelink")
}

#[test]
fn a_gid_that_moved_is_looked_up_again() {
    let _turn = own_the_machine();
    let mut rig = Rig::new();
    let a = rig.init::<Rc>(QpConfig::default());
    let b = rig.init::<Rc>(QpConfig::default());
    let before = index_of(&rig.device, "192.0.2.1");

    let _undo = Undo(
        "ip address flush dev rxelink scope global; sleep 0.5; ip address add 192.0.2.1/24 dev rxelink",
    );
    sh("ip address del 192.0.2.1/24 dev rxelink");
    eventually(|| index_of(&rig.device, "192.0.2.1").is_none());

    sh("ip address add 198.51.100.1/24 dev rxelink");
    eventually(|| index_of(&rig.device, "198.51.100.1") == before);

    // The advertised address is gone, and another has its index.
    let failed = a.into_rtr(&b.endpoint()).unwrap_err();
    assert_eq!(failed.kind(), ErrorKind::NoGid);
    assert_mentions(&failed, &["192.0.2.1 has left", "198.51.100.1"]);
    let AnyQp::Init(a) = failed.into_qp() else { panic!("it is still in INIT") };
    assert_eq!(a.endpoint().gid().to_string(), "198.51.100.1");

    sh("ip address add 192.0.2.1/24 dev rxelink");
    eventually(|| index_of(&rig.device, "192.0.2.1").is_some());
    assert_ne!(index_of(&rig.device, "192.0.2.1"), before);
    let (mut a, mut b) = connect(a, b);
    rig.assert_delivers(&mut a, &mut b);
    rig.assert_delivers(&mut b, &mut a);
}

#[test]
fn a_side_that_chose_no_source_matches_the_peers_family() {
    let _turn = own_the_machine();
    let _undo = add_ipv6();
    let choose = |ip: &str| {
        Device::open_with(&Selector::default().address(ip.parse::<IpAddr>().unwrap())).unwrap()
    };
    let mut free = Rig::new();
    let bound = Rig::on(choose(IPV6), 64);
    let (mut a, mut b) =
        connect(free.init::<Rc>(QpConfig::default()), bound.init(QpConfig::default()));
    assert_eq!(a.endpoint().gid().to_string(), IPV6);
    b.post_recv(1, ()).unwrap();
    a.post_send(2, ()).unwrap();
    free.succeed::<1>();

    // The other way round: a peer that lists IPv6 first, and IPv4 as its other address.
    let mut first_ipv6 = free.init::<Rc>(QpConfig::default()).endpoint().to_bytes();
    first_ipv6[28..].rotate_left(16);
    let first_ipv6 = Endpoint::from_bytes(&first_ipv6).unwrap();
    assert_eq!(first_ipv6.gid().to_string(), IPV6);
    let ipv4_only = Rig::on(choose("192.0.2.1"), 64).init::<Rc>(QpConfig::default());
    let audit = ipv4_only.into_rtr(&first_ipv6).unwrap().audit().unwrap();
    assert!(
        audit.iter().any(
            |finding| finding.attribute == "ah_attr" && finding.asked.starts_with("192.0.2.1 ")
        )
    );
}

#[test]
fn a_port_that_is_down_has_its_own_message_and_events() {
    let _turn = own_the_machine();
    // On Linux 6.12 a downed link leaves rxe's rdma_cm dead.
    let _renew = Undo("rdma link delete rxe0; rdma link add rxe0 type rxe netdev rxelink");
    let rig = Rig::new();
    let mut events = rig.device.events().unwrap();
    let undo = Undo("ip link set rxelink up");
    sh("ip link set rxelink down");
    while events.wait(PATIENCE).unwrap() != Event::PortDown(1) {}

    let error = Device::open_default().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PortDown);
    assert_mentions(&error, &["rxe0 port 1 is down", "ip link set"]);
    assert_eq!(
        Device::open_any_state("rxe0").unwrap().port_info(1).unwrap().state,
        PortState::Down
    );
    let qp = rig.pd.create_qp::<Rc>(&rig.cq, QpConfig::default()).unwrap();
    assert_eq!(qp.into_init().unwrap_err().kind(), ErrorKind::PortDown);
    drop(undo);
    while events.wait(PATIENCE).unwrap() != Event::PortActive(1) {}
}

#[cfg(feature = "cm")]
#[test]
fn rdma_cm_connects_over_ipv6() {
    if !in_child(|_| ()) {
        return;
    }
    let _undo = add_ipv6();
    let mut rig = Rig::new();
    let mut listener =
        cm::Listener::<Rc>::bind((IPV6.parse::<IpAddr>().unwrap(), 0).into()).unwrap();
    let [(mut a, connection), (mut b, _kept)] = rig.pair_through(&mut listener);
    assert_eq!(
        (connection.peer_addr().ip().to_string(), a.endpoint().gid().to_string()),
        (IPV6.into(), IPV6.into())
    );
    rig.assert_delivers(&mut a, &mut b);
}

#[cfg(feature = "cm")]
#[test]
fn rdma_cm_tells_no_route_from_no_rdma_device() {
    if !in_child(|_| ()) {
        return;
    }
    let _undo = Undo("ip link del plain");
    sh(
        "ip link add plain type dummy; ip address add 198.51.100.1/24 dev plain; ip link set plain up",
    );
    let resolve = |ip: [u8; 4]| {
        cm::Route::<Rc>::resolve((ip, 1).into(), PATIENCE).and_then(cm::Pending::wait).unwrap_err()
    };

    let no_route = resolve([203, 0, 113, 1]);
    assert_eq!(no_route.kind(), ErrorKind::NoRoute, "{no_route}");
    assert_mentions(&no_route, &["ip route get 203.0.113.1"]);
    for error in [
        resolve([198, 51, 100, 2]),
        cm::Listener::<Rc>::bind(([198, 51, 100, 1], 0).into()).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::NoDevice, "{error}");
        assert_mentions(&error, &["plain, which is on no RDMA device", "rdma link"]);
    }
}
