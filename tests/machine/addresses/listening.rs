//! The addresses that rdma_cm listens on and calls from.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};

use qpair::addresses::socket_addrs;
use qpair::cm::{Listener, Pending, Route};
use qpair::*;

use super::networks::{add_duplicate, add_vlan};
use super::{IPV6, add_ipv6};
use crate::*;
use support::*;

fn at(ip: &str, port: u16) -> SocketAddr {
    (ip.parse::<IpAddr>().unwrap(), port).into()
}

fn resolve_from(local: SocketAddr, peer: SocketAddr) -> Result<Route> {
    Route::resolve_from(local, peer, PATIENCE).and_then(Pending::wait)
}

#[test]
fn a_link_local_address_needs_a_scope_only_if_two_interfaces_have_it() {
    if !in_child(|_| ()) {
        return;
    }
    let mut rig = Rig::new();
    let ip = Ipv6Addr::from(rig.device.gids(1).unwrap()[0].gid.octets());
    let mut listener = Listener::<Rc>::bind((ip, 0).into()).unwrap();
    let SocketAddr::V6(bound) = listener.local_addr() else { panic!("it is IPv6") };
    assert_eq!(bound.scope_id().to_string(), sh("cat /sys/class/net/rxelink/ifindex").trim());
    let [(mut a, _at_a), (mut b, _at_b)] = rig.pair_through(&mut listener);
    rig.assert_delivers(&mut a, &mut b);

    let _undo = add_vlan(1500);
    eventually(|| sh("ip -6 address show vlan7").contains("fe80:"));
    let error = Listener::<Rc>::bind((ip, 0).into()).unwrap_err();
    assert_mentions(&error, &["needs a scope", "on rxelink", "on vlan7"]);
    Listener::<Rc>::bind(SocketAddrV6::new(ip, 0, 0, bound.scope_id()).into()).unwrap();
    let error = Listener::<Rc>::bind(SocketAddrV6::new(ip, 0, 0, 1).into()).unwrap_err();
    assert_mentions(&error, &["is on rxelink", &format!("scope must be {}", bound.scope_id())]);

    let _no_route = interpose::fail("rdma_resolve_addr", libc::ENETUNREACH);
    let error = Route::<Rc>::resolve(at("fe80::2", 1), PATIENCE).unwrap_err();
    assert_mentions(&error, &["no scope", "[fe80::2%2]:1"]);
}

#[test]
fn calling_another_address_than_the_listeners_is_not_blamed_on_the_server() {
    if !in_child(|_| ()) {
        return;
    }
    let _undo = Undo("ip link del vlan7; ip address del 2001:db8::1/64 dev rxelink");
    std::mem::forget((add_ipv6(), add_vlan(1500)));
    let rig = Rig::new();
    for (listens, called, family) in
        [("0.0.0.0", IPV6, "IPv6"), ("192.0.2.1", "198.51.100.1", "IPv4")]
    {
        let mut listener = Listener::<Rc>::bind(at(listens, 0)).unwrap();
        let route = Route::<Rc>::resolve(at(called, listener.local_addr().port()), PATIENCE);
        let route = route.and_then(Pending::wait).unwrap();
        let failed = route.connect(rig.init(QpConfig::default()), b"", PATIENCE).unwrap().wait();
        let words = format!("nobody listens on that {family} address");
        assert_mentions(&failed.unwrap_err(), &[&words, "another address or IP family"]);
        assert!(listener.poll().unwrap().is_none());

        let listener = Listener::<Ud>::bind(at(listens, 0)).unwrap();
        let route = Route::<Ud>::resolve(at(called, listener.local_addr().port()), PATIENCE);
        let lookup = route.and_then(Pending::wait).unwrap().lookup(b"", PATIENCE).unwrap();
        assert_mentions(&lookup.wait().unwrap_err(), &["nobody listens on"]);
    }
}

#[test]
fn an_ipv6_address_that_is_tentative_or_a_duplicate_is_named_as_that() {
    if !in_child(|_| ()) {
        return;
    }
    let _undo = add_duplicate();
    sh("echo 1000 >/proc/sys/net/ipv6/conf/second/dad_transmits
        ip address add 2001:db8:8::1/64 dev second");
    for (ip, words) in [("2001:db8:9::1", "another host has"), ("2001:db8:8::1", "`tentative`")] {
        let as_source = resolve_from(at(ip, 0), at(IPV6, 1)).unwrap_err();
        for error in [Listener::<Rc>::bind(at(ip, 7471)).unwrap_err(), as_source] {
            assert_eq!(error.os_error(), Some(libc::EADDRNOTAVAIL));
            assert_mentions(&error, &[words, "on second"]);
        }
    }
}

#[test]
fn an_interface_is_said_to_have_no_device_only_if_it_has_none() {
    if !in_child(|_| ()) {
        return;
    }
    let _no_device = interpose::on_call(|name| {
        matches!(name, "rdma_bind_addr" | "rdma_resolve_addr").then_some(libc::ENODEV)
    });
    let here = at("192.0.2.1", 1);
    let resolving = Route::<Rc>::resolve(here, PATIENCE).unwrap_err();
    for error in [Listener::<Rc>::bind(here).unwrap_err(), resolving] {
        assert_mentions(&error, &["rxelink, which is on rxe0"]);
    }
}

#[test]
fn a_route_takes_its_source_and_a_bad_one_is_named() {
    if !in_child(|_| ()) {
        return;
    }
    let _undo = Undo("ip address del 192.0.2.9/24 dev rxelink");
    sh("ip address add 192.0.2.9/24 dev rxelink label rxelink:1");
    let rig = Rig::new();
    eventually(|| super::index_of(&rig.device, "192.0.2.9").is_some());
    let mut listener = Listener::<Rc>::bind(at("::ffff:192.0.2.1", 0)).unwrap();
    let server = listener.local_addr();

    let route = resolve_from(at("192.0.2.9", 7009), server).unwrap();
    let source = route.open_device().unwrap().source_gid().unwrap();
    assert_eq!(
        (source.gid.to_ip(), source.interface.unwrap()),
        (route.local_addr().ip(), "rxelink".into())
    );
    // The smaller MTU has the route resolved again, which must keep the source.
    let qp = rig.init(QpConfig::default().max_mtu(Mtu::B256));
    let connecting = route.connect(qp, b"", PATIENCE).unwrap();
    let client = std::thread::spawn(|| connecting.wait().unwrap());
    let incoming = listener.wait(PATIENCE).unwrap();
    assert_eq!(incoming.peer_addr(), at("192.0.2.9", 7009));
    let _server = incoming.accept(rig.init(QpConfig::default()), b"", PATIENCE).unwrap().wait();
    assert_eq!(client.join().unwrap().0.endpoint().gid(), source.gid);

    for (local, kind, words) in [
        ("192.0.2.77", ErrorKind::NoDevice, "no network interface here has that address"),
        ("127.0.0.1", ErrorKind::NoDevice, "on lo, which is on no RDMA device"),
        (IPV6, ErrorKind::InvalidArgument, "one is IPv4 and the other IPv6"),
    ] {
        let error = resolve_from(at(local, 0), server).unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
        assert_mentions(&error, &[local, words]);
    }
}

#[test]
fn a_pasted_address_leads_to_the_listener() {
    if !in_child(|_| ()) {
        return;
    }
    let rig = Rig::new();
    let link_local = rig.device.gids(1).unwrap()[0].gid;
    let mut listener = Listener::<Rc>::bind(socket_addrs(":7473").unwrap()[0]).unwrap();
    for text in [format!("[{link_local}%rxelink]:7473"), " 192.0.2.1:7473\n".into()] {
        let route = Route::<Rc>::resolve(socket_addrs(&text).unwrap()[0], PATIENCE);
        let route = route.and_then(Pending::wait).unwrap();
        let _connecting = route.connect(rig.init(QpConfig::default()), b"hi", PATIENCE).unwrap();
        assert!(listener.wait(PATIENCE).unwrap().private_data().starts_with(b"hi"));
    }
    for address in socket_addrs(":7473").unwrap() {
        let route = Route::<Rc>::resolve(address, PATIENCE).and_then(Pending::wait);
        assert_mentions(&route.unwrap_err(), &[":7473", "names no host"]);
    }
    // The guest has no route to any name server.
    let unknown = socket_addrs("storage1.invalid:7473").unwrap_err();
    assert_mentions(&unknown, &["\"storage1.invalid:7473\"", "getent hosts"]);
}
