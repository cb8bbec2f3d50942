//! Pods and VLANs: a port with the addresses of several interfaces.

use std::fs::File;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::thread;

use qpair::*;

use super::index_of;
use crate::*;
use support::*;

/// Runs `act` on a thread in the network namespace `pod`.
fn in_pod<T: Send>(act: impl FnOnce() -> T + Send) -> T {
    let entered = || {
        let namespace = File::open("/run/netns/pod").unwrap();
        // SAFETY: it changes only this thread's namespace.
        assert_eq!(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) }, 0);
        act()
    };
    thread::scope(|scope| scope.spawn(entered).join().unwrap())
}

fn await_gid(address: &str) {
    eventually(|| index_of(&Device::open_any_state("rxe0").unwrap(), address).is_some());
}

fn source(selector: Selector) -> Result<(String, Option<String>)> {
    let entry = Device::open_with(&selector)?.source_gid()?;
    Ok((entry.gid.to_string(), entry.interface))
}

/// An interface in VLAN 7 with the address 198.51.100.1.
pub fn add_vlan(mtu: u32) -> Undo {
    sh(&format!(
        "ip link add link rxelink name vlan7 mtu {mtu} up type vlan id 7
        ip address add 198.51.100.1/24 dev vlan7"
    ));
    await_gid("198.51.100.1");
    Undo("ip link del vlan7")
}

#[test]
fn a_pod_takes_its_own_address_even_if_its_interface_has_the_index_of_the_hosts() {
    let _turn = own_the_machine();
    let _undo = Undo("ip -n pod link del net1 2>/dev/null; ip netns del pod");
    sh("ip netns add pod");
    let error = in_pod(|| source(Selector::default())).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoGid);
    assert_mentions(&error, &["192.0.2.1", "not an address of this network namespace"]);

    sh("index=$(cat /sys/class/net/rxelink/ifindex)
        for _ in $(seq 3 $index); do ip -n pod link add type dummy; done
        ip link add link rxelink name net1 netns pod type macvlan
        ip -n pod address add 192.0.2.50/24 dev net1
        ip -n pod link set net1 up
        ip -n pod link show net1 | grep -q ^$index:");
    await_gid("192.0.2.50");
    let own = ("192.0.2.50".to_string(), Some("net1".to_string()));
    in_pod(|| {
        assert_eq!(source(Selector::default()).unwrap(), own);
        assert_eq!(source(Selector::default().interface("net1")).unwrap(), own);
        assert!(source(Selector::default().interface("rxelink")).is_err());
        let hosts = Selector::default().address([192, 0, 2, 1].into());
        assert_eq!(source(hosts).unwrap(), ("192.0.2.1".into(), None));
        let endpoint = Rig::new().init::<Rc>(QpConfig::default()).endpoint();
        assert_eq!(endpoint.gid().to_string(), own.0);
    });

    // The host must not take the pod's address either, even as the only one of IPv4.
    let _restore =
        Undo("ip -n pod link del net1; sleep 0.2; ip address add 192.0.2.1/24 dev rxelink");
    sh("ip address del 192.0.2.1/24 dev rxelink");
    eventually(|| source(Selector::default()).unwrap().0.starts_with("fe80:"));
    assert!(source(Selector::default().interface("rxelink")).unwrap().0.starts_with("fe80:"));
}

#[test]
fn a_pod_that_has_only_ipv6_takes_that_and_its_own_mtu() {
    if !in_child(|_| ()) {
        return;
    }
    let _undo = Undo("ip -n pod link del net1; ip netns del pod");
    sh("ip netns add pod
        ip link add link rxelink name net1 mtu 1500 netns pod type macvlan
        ip -n pod address add 2001:db8::50/64 dev net1 nodad
        ip -n pod link set net1 up");
    await_gid("2001:db8::50");
    in_pod(|| {
        let end = Rig::new().init::<Rc>(QpConfig::default()).endpoint();
        assert_eq!((end.gid().to_string(), end.mtu()), ("2001:db8::50".into(), Mtu::B1024));
        assert_eq!(end.to_bytes()[44..], [0; 16], "it offers the host's IPv4 address");
        #[cfg(feature = "cm")]
        {
            let listener = cm::Listener::<Rc>::bind((end.gid().to_ip(), 0).into()).unwrap();
            assert_eq!(listener.open_device().unwrap().source_gid().unwrap().gid, end.gid());
            let hosts = cm::Listener::<Rc>::bind(([192, 0, 2, 1], 0).into()).unwrap_err();
            assert_mentions(&hosts, &["no network interface here has that address"]);
        }
    });
}

/// Two macvlans that hear each other. The second gets an address that the first has already.
pub fn add_duplicate() -> Undo {
    sh("for name in first second; do
            ip link add link rxelink name $name type macvlan mode bridge
            echo 1 >/proc/sys/net/ipv6/conf/$name/accept_dad
            ip link set $name arp on multicast on up
        done
        ip address add 2001:db8:9::1/64 dev first nodad
        ip address add 2001:db8:9::1/64 dev second");
    eventually(|| sh("ip -6 address show second").contains("dadfailed"));
    sh("ip link del first");
    Undo("ip link del second")
}

#[test]
fn an_ipv6_address_that_another_host_has_is_no_default() {
    let _turn = own_the_machine();
    let _undo = add_duplicate();
    await_gid("2001:db8:9::1");
    eventually(|| source(Selector::default().interface("second")).is_ok());
    assert!(source(Selector::default().interface("second")).unwrap().0.starts_with("fe80:"));
}

#[test]
fn a_vlans_mtu_holds_for_answers_and_without_a_spare_descriptor() {
    if !in_child(|_| ()) {
        return;
    }
    let _undo = add_vlan(1500);
    let in_vlan = Rig::on(Device::open_with(&Selector::default().interface("vlan7")).unwrap(), 256);
    let mut rig = Rig::new();
    let mut qp = rig.init::<Rc>(QpConfig::default());
    let local = ([198, 51, 100, 1], 0).into();
    limits::with_spare_descriptors(0, || qp.prefer_source(local)).unwrap();
    assert_eq!(qp.endpoint().mtu(), Mtu::B1024);

    // The server's own source is untagged, and the question comes to its address in the VLAN.
    let mut server = rig.datagram(QpConfig::default());
    let mut client = in_vlan.datagram(QpConfig::default());
    let called = server.endpoint().with_gid(client.endpoint().gid(), GidType::RoceV2);
    server.post_recv(1, rig.pd.alloc(4096).unwrap()).unwrap();
    client.post_send_to(2, b"question", &client.address_handle(&called).unwrap()).unwrap();
    let back = server.reply_handle(&rig.next().sender().unwrap()).unwrap();
    assert_eq!((server.endpoint().mtu(), back.mtu()), (Mtu::B4096, Mtu::B1024));
}

#[test]
fn the_gid_from_the_mac_is_no_default_unless_the_interface_has_that_address() {
    let _turn = own_the_machine();
    let from_mac = Device::open_default().unwrap().gids(1).unwrap()[0].gid;
    let restore = format!(
        "ip address flush dev rxelink; sleep 0.2; ip address add 192.0.2.1/24 dev rxelink
        ip address add {from_mac}/64 dev rxelink"
    );
    let _undo = Undo(restore.leak());
    sh("ip address flush dev rxelink");
    eventually(|| index_of(&Device::open_any_state("rxe0").unwrap(), "192.0.2.1").is_none());
    let error = Device::open_default().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoGid);
    assert_mentions(&error, &["give the interface an IP address", "does not have that address"]);
    assert_eq!(source(Selector::default().gid_index(0)).unwrap().0, from_mac.to_string());

    sh("ip address add fe80::77/64 dev rxelink");
    await_gid("fe80::77");
    assert_eq!(source(Selector::default()).unwrap().0, "fe80::77");
}

#[test]
fn a_tcp_stream_in_a_vlan_gives_the_source_and_the_mtu() {
    let _turn = own_the_machine();
    let _undo = add_vlan(1500);
    // It listens on both families, so its end sees an IPv4 address mapped into IPv6.
    let listener = TcpListener::bind("[::]:0").unwrap();
    let left = TcpStream::connect(("198.51.100.1", listener.local_addr().unwrap().port())).unwrap();
    let right = listener.accept().unwrap().0;
    let place = |end: Endpoint| (end.gid().to_string(), end.mtu());
    let in_vlan = ("198.51.100.1".to_string(), Mtu::B1024);

    let mut rig = Rig::new();
    let a = rig.init::<Rc>(QpConfig::default());
    let b = rig.init::<Rc>(QpConfig::default());
    assert_eq!(place(a.endpoint()), ("192.0.2.1".into(), Mtu::B4096));
    let c = rig.init::<Ud>(QpConfig::default());
    let d = rig.init::<Ud>(QpConfig::default());
    let other = thread::spawn(move || {
        (b.connect_tcp(&right, PATIENCE).unwrap(), d.connect_tcp(&right, PATIENCE).unwrap().0)
    });
    let mut a = a.connect_tcp(&left, PATIENCE).unwrap();
    let (mut c, _) = c.connect_tcp(&left, PATIENCE).unwrap();
    let (mut b, mut d) = other.join().unwrap();
    for end in [a.endpoint(), b.endpoint(), c.endpoint(), d.endpoint()] {
        assert_eq!(place(end), in_vlan);
    }
    rig.assert_delivers(&mut a, &mut b);
    rig.assert_delivers(&mut c, &mut d);

    // The user's choice stands.
    let chosen = Device::open_with(&Selector::default().interface("rxelink")).unwrap();
    let mut qp = Rig::on(chosen, 64).init::<Rc>(QpConfig::default());
    qp.prefer_source(left.local_addr().unwrap()).unwrap();
    assert_eq!(qp.endpoint().gid().to_string(), "192.0.2.1");
}

#[test]
fn an_interface_that_is_down_comes_last() {
    let _turn = own_the_machine();
    let _undo = Undo("ip link del vlan7; sleep 0.2; ip address add 192.0.2.1/24 dev rxelink");
    std::mem::forget(add_vlan(1500));
    sh("ip address del 192.0.2.1/24 dev rxelink");
    eventually(|| source(Selector::default()).unwrap().0 == "198.51.100.1");
    sh("ip link set vlan7 down");
    assert_eq!(source(Selector::default()).unwrap().1.unwrap(), "rxelink");
}
