//! rdma_cm, with both ends in one thread.

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc as Shared;

use interpose::c::*;
use qpair::cm::*;
use qpair::*;

use crate::support::*;
use crate::waiting::is_readable;

fn listen<T: Service>() -> Listener<T> {
    Listener::bind((local_ip(), 0).into()).unwrap()
}

fn route<T: Service>(to: SocketAddr) -> Route<T> {
    Route::resolve(to, PATIENCE).unwrap().wait().unwrap()
}

fn request(rig: &Rig, to: SocketAddr, data: &[u8]) -> Connecting {
    route::<Rc>(to).connect(rig.init(QpConfig::default()), data, PATIENCE).unwrap()
}

#[test]
fn each_side_goes_to_init_once_and_reads_and_writes_both_ways() {
    needs!(Rc, Cm);
    let steps = Shared::new(RefCell::new(Vec::new()));
    let log = steps.clone();
    let _spy = interpose::on_modify(move |attr, mask, real| {
        log.borrow_mut().push((attr.qp_state, mask & IBV_QP_ACCESS_FLAGS != 0));
        real(attr, mask)
    });
    let mut listener = listen::<Rc>();
    let mut rig = Rig::on(listener.open_device().unwrap(), 256);
    let connecting = request(&rig, listener.local_addr(), b"hello");
    let incoming = listener.wait(PATIENCE).unwrap();
    assert!(incoming.private_data().starts_with(b"hello\0"));
    let accepting = incoming
        .accept(rig.init(QpConfig::default().responder_depth(2)), b"welcome", PATIENCE)
        .unwrap();
    let ((mut client, at_client), (mut server, mut at_server)) =
        (connecting.wait().unwrap(), accepting.wait().unwrap());

    let (init, rtr, rts) = ((IBV_QPS_INIT, true), (IBV_QPS_RTR, true), (IBV_QPS_RTS, false));
    assert_eq!(*steps.borrow(), [init, init, rtr, rts, rtr, rts]);
    assert!(at_client.private_data().starts_with(b"welcome\0"));
    assert_eq!(
        (at_client.peer_addr(), at_server.peer_addr()),
        (listener.local_addr(), at_client.local_addr())
    );
    let device = facts().device;
    let default_depth = device.max_qp_init_rd_atom.min(device.max_qp_rd_atom).min(16) as u8;
    assert_eq!((client.info().initiator_depth, server.info().initiator_depth), (2, default_depth));

    let region = rig.exposed(8);
    for (qp, word) in [(&mut client, b"upstream"), (&mut server, b"and down")] {
        qp.post_write(1, word, region.remote()).unwrap();
        qp.post_read(2, rig.pd.alloc(8).unwrap(), region.remote()).unwrap();
        assert_eq!(bytes(&rig.succeed::<2>()[1]), word);
    }

    assert_eq!(at_server.poll().unwrap(), None);
    client.post_recv(3, ()).unwrap();
    let _client = at_client.disconnect(client).unwrap();
    assert_eq!(status(&rig.next()), Status::FlushRequested);
    assert_eq!(at_server.wait_closed(PATIENCE).unwrap(), Closed::ByPeer);
}

#[test]
fn an_event_loop_can_drive_every_part() {
    needs!(Rc, Cm);
    fn drive<R, E: std::fmt::Debug>(mut pending: Pending<R, E>) -> R {
        loop {
            assert!(is_readable(&pending, pending.remaining()));
            match pending.poll().unwrap() {
                Progress::Done(result) => return result,
                Progress::Waiting(again) => pending = again,
            }
        }
    }
    let mut rig = Rig::new();
    let mut listener = Listener::<Rc>::bind((Ipv4Addr::UNSPECIFIED, 0).into()).unwrap();
    assert!(listener.poll().unwrap().is_none() && listener.open_device().is_err());
    let route = drive(
        Route::<Rc>::resolve((local_ip(), listener.local_addr().port()).into(), PATIENCE).unwrap(),
    );
    assert_eq!(route.device_name(), rig.device.name());
    let connecting = route.connect(rig.init(QpConfig::default()), b"", PATIENCE).unwrap();
    assert!(is_readable(&listener, PATIENCE));
    let accepting = listener
        .poll()
        .unwrap()
        .unwrap()
        .accept(rig.init(QpConfig::default()), b"", PATIENCE)
        .unwrap();
    let ((mut a, at_a), (mut b, mut at_b)) = (drive(connecting), drive(accepting));
    rig.assert_delivers(&mut a, &mut b);
    drop(at_a);
    assert!(is_readable(&at_b, PATIENCE));
    assert_eq!(at_b.poll().unwrap(), Some(Closed::ByPeer));
}

#[test]
fn nobody_listening_and_a_rejection_hand_the_queue_pair_back() {
    needs!(Rc, Cm);
    let rig = Rig::new();
    let failed = request(&rig, (local_ip(), 19_999).into(), b"").wait().unwrap_err();
    assert_eq!(failed.kind(), ErrorKind::NobodyListening);
    let AnyQp::Init(qp) = failed.into_qp() else { panic!("it is still in INIT") };

    let mut listener = listen::<Rc>();
    let connecting = route::<Rc>(listener.local_addr()).connect(qp, b"", PATIENCE).unwrap();
    listener.wait(PATIENCE).unwrap().reject(b"too busy").unwrap();
    let failed = connecting.wait().unwrap_err();
    assert_eq!((failed.kind(), failed.state()), (ErrorKind::Rejected, QpState::Init));
    assert!(failed.error().rejection_data().unwrap().starts_with(b"too busy\0"));
    assert_mentions(&failed, &["\"too busy\""]);
}

#[test]
fn a_peer_that_vanishes_half_way_is_named() {
    needs!(Rc, Cm);
    let (rig, mut listener) = (Rig::new(), listen::<Rc>());
    for accept_first in [false, true] {
        let mut connecting = Some(request(&rig, listener.local_addr(), b""));
        let incoming = listener.wait(PATIENCE).unwrap();
        if !accept_first {
            drop(connecting.take());
            std::thread::sleep(BRIEFLY);
        }
        let accepting = incoming.accept(rig.init(QpConfig::default()), b"", PATIENCE);
        drop(connecting);
        assert_eq!(accepting.and_then(Pending::wait).unwrap_err().kind(), ErrorKind::PeerVanished);
    }
}

#[test]
fn deadlines_and_bad_arguments() {
    needs!(Rc, Cm);
    let (rig, mut listener) = (Rig::new(), listen::<Rc>());
    let (address, qp) = (listener.local_addr(), || rig.init::<Rc>(QpConfig::default()));
    assert_eq!(listener.wait(BRIEFLY).unwrap_err().kind(), ErrorKind::TimedOut);
    let unanswered = route::<Rc>(address).connect(qp(), b"", BRIEFLY).unwrap().wait().unwrap_err();
    assert_eq!((unanswered.kind(), unanswered.state()), (ErrorKind::TimedOut, QpState::Init));
    assert_mentions(
        &route::<Rc>(address).connect(qp(), &[1; 57], PATIENCE).unwrap_err(),
        &["56", "57"],
    );
    assert_eq!(
        // A simulated card has 127.0.0.1.
        Listener::<Rc>::bind(([127, 0, 0, 9], 0).into()).unwrap_err().kind(),
        ErrorKind::NoDevice
    );
    assert_eq!(Listener::<Rc>::bind(address).unwrap_err().kind(), ErrorKind::AddressInUse);
}

#[test]
fn an_mtu_over_the_configured_one_is_refused() {
    needs!(Rc, Cm);
    let (rig, mut listener) = (Rig::new(), listen::<Rc>());
    let connecting = request(&rig, listener.local_addr(), b"");
    let narrow = rig.init(QpConfig::default().max_mtu(Mtu::B256));
    let refused = listener.wait(PATIENCE).unwrap().accept(narrow, b"", PATIENCE).unwrap_err();
    assert_eq!((refused.cause(), refused.state()), (Cause::LibraryRefused, QpState::Init));
    assert_mentions(&refused, &["`max_mtu` is 256", "interface"]);
    let rejected = connecting.wait().unwrap_err();
    assert_eq!(rejected.kind(), ErrorKind::Rejected);
    assert_mentions(&rejected, &["MTU", "`QpConfig::max_mtu` to 256"]);
}

#[test]
fn the_clients_mtu_and_quality_of_service_hold_in_both_directions() {
    needs!(Rc, Cm, Roce);
    let (mut rig, mut listener) = (Rig::new(), listen::<Rc>());
    let port_mtu = Mtu::new(facts().mtu() as u32).unwrap();
    let (plain, class) = (PathOptions::default(), PathOptions::default().traffic_class(104));
    let everything = class.service_level(3).flow_label(0x12345);
    for (mtu, path) in [(port_mtu, class), (Mtu::B256, plain), (Mtu::B512, everything)] {
        let (_spy, asked) = crate::addressing::record_path();
        let (qp, to_rtr) = (rig.init(QpConfig::default().max_mtu(mtu)), Attrs::new().path(path));
        let route = route::<Rc>(listener.local_addr());
        let connecting = route.connect_with(qp, b"hi", PATIENCE, to_rtr, Attrs::new()).unwrap();
        let incoming = listener.wait(PATIENCE).unwrap();
        assert!(incoming.private_data().starts_with(b"hi\0"));
        let accepting = incoming.accept(rig.init(QpConfig::default()), b"", PATIENCE).unwrap();
        let at_server = asked.get();
        let ((mut client, _a), (server, _b)) =
            (connecting.wait().unwrap(), accepting.wait().unwrap());

        assert_eq!((client.info().mtu, server.info().mtu), (mtu, mtu));
        for ibv_ah_attr { grh, sl, .. } in [at_server.ah_attr, asked.get().ah_attr] {
            assert_eq!(grh.traffic_class, if path == plain { 0 } else { 104 });
            assert_eq!((sl, grh.flow_label) == (3, 0x12345), path == everything);
        }
        let region = rig.exposed(20_000);
        region.write(0, &pattern(20_000)).unwrap();
        client.post_read(1, rig.pd.alloc(20_000).unwrap(), region.remote()).unwrap();
        assert_eq!(bytes(&rig.succeed::<1>()[0]), pattern(20_000));
    }
}

#[test]
fn a_servers_own_traffic_class_holds_for_what_it_sends() {
    needs!(Rc, Cm, Roce);
    let (rig, mut listener) = (Rig::new(), listen::<Rc>());
    let (qp, plain) = (|| rig.init::<Rc>(QpConfig::default()), PathOptions::default());
    let (_spy, asked) = crate::addressing::record_path();
    for (at_server, expected) in [(plain.traffic_class(72), 72), (plain.hop_limit(9), 104)] {
        let to_rtr = Attrs::new().path(plain.traffic_class(104));
        let route = route::<Rc>(listener.local_addr());
        let connecting = route.connect_with(qp(), b"", PATIENCE, to_rtr, Attrs::new()).unwrap();
        let (incoming, to_rtr) = (listener.wait(PATIENCE).unwrap(), Attrs::new().path(at_server));
        let accepting = incoming.accept_with(qp(), b"", PATIENCE, to_rtr, Attrs::new()).unwrap();
        assert_eq!(asked.get().ah_attr.grh.traffic_class, expected);
        let _both = (connecting.wait().unwrap(), accepting.wait().unwrap());
        assert_eq!(asked.get().ah_attr.grh.traffic_class, 104);
    }
}

#[test]
fn a_route_that_is_slow_to_resolve_again_is_left_to_the_pending() {
    needs!(Rc, Cm);
    let (rig, mut listener) = (Rig::new(), listen::<Rc>());
    let route = route::<Rc>(listener.local_addr());
    let silence = interpose::on_call(|name| (name == "rdma_get_cm_event").then_some(libc::EAGAIN));
    let connecting = route.connect(rig.init(QpConfig::default().max_mtu(Mtu::B256)), b"", PATIENCE);
    drop(silence);
    assert!(listener.poll().unwrap().is_none());
    let client = std::thread::spawn(|| connecting.unwrap().wait().unwrap());
    let incoming = listener.wait(PATIENCE).unwrap();
    let accepting = incoming.accept(rig.init(QpConfig::default()), b"", PATIENCE).unwrap();
    let _client = client.join().unwrap();
    assert_eq!(accepting.wait().unwrap().0.info().mtu, Mtu::B256);
}

#[test]
fn one_wait_gives_the_messages_and_then_the_disconnect() {
    needs!(Rc, Cm);
    let (mut rig, mut listener) = (Rig::new(), listen::<Rc>());
    let [(mut client, at_client), (mut server, mut at_server)] = rig.pair_through(&mut listener);
    assert_eq!(at_server.wait(&mut rig.cq, BRIEFLY).unwrap_err().kind(), ErrorKind::TimedOut);

    server.post_recv(1, rig.pd.alloc(8).unwrap()).unwrap();
    let peer = std::thread::spawn(move || {
        std::thread::sleep(BRIEFLY);
        client.post_send(2, b"last").unwrap();
        client.wait_polled(PATIENCE).unwrap();
        std::thread::sleep(BRIEFLY);
        at_client.disconnect(client).unwrap()
    });
    let (start, mut tags) = (std::time::Instant::now(), Vec::new());
    while let Activity::Completion(done) = at_server.wait(&mut rig.cq, 2 * PATIENCE).unwrap() {
        tags.push(done.tag());
    }
    assert!(start.elapsed() < PATIENCE, "the disconnect did not wake it");
    tags.sort();
    assert_eq!(tags, [1, 2]);

    // A result that is queued comes first, even when the end is known.
    let _server = (peer.join().unwrap(), server.post_recv(3, ()).unwrap(), server.into_error());
    assert!(is_result_then_end(&mut at_server, &mut rig.cq));
}

fn is_result_then_end(connection: &mut Connection, cq: &mut Cq) -> bool {
    let is_result = process::eventually(|| match connection.wait(cq, PATIENCE).unwrap() {
        Activity::Completion(done) => Ok(done.tag() == 3),
        Activity::Closed(_) => Err("the flush has not come".into()),
    });
    is_result && matches!(connection.wait(cq, PATIENCE), Ok(Activity::Closed(Closed::ByPeer)))
}

#[test]
fn a_port_that_a_listener_on_all_addresses_needs_is_in_use() {
    needs!(Rc, Cm);
    let everywhere = IpAddr::from(Ipv4Addr::UNSPECIFIED);
    for (first, second) in
        [(everywhere, local_ip()), (local_ip(), everywhere), (everywhere, everywhere)]
    {
        let listener = Listener::<Rc>::bind((first, 0).into()).unwrap();
        let error =
            Listener::<Rc>::bind((second, listener.local_addr().port()).into()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AddressInUse, "{error}");
    }
}

#[test]
fn a_datagram_server_is_found_by_address() {
    needs!(Cm);
    let (mut rig, mut listener) = (Rig::new(), listen::<Ud>());
    let (mut client, mut server) =
        (rig.datagram(QpConfig::default()), rig.datagram(QpConfig::default()));
    let lookup = |to| route::<Ud>(to).lookup(b"who", PATIENCE).unwrap();
    assert_eq!(
        lookup((local_ip(), 19_999).into()).wait().unwrap_err().kind(),
        ErrorKind::NobodyListening
    );
    let refused = lookup(listener.local_addr());
    listener.wait(PATIENCE).unwrap().reject(b"no").unwrap();
    assert!(refused.wait().unwrap_err().rejection_data().unwrap().starts_with(b"no\0"));

    let pending = lookup(listener.local_addr());
    listener.wait(PATIENCE).unwrap().accept(&server, b"me").unwrap();
    let peer = pending.wait().unwrap();
    assert!(peer.private_data().starts_with(b"me\0"));
    server.post_recv(1, rig.pd.alloc(8).unwrap()).unwrap();
    client.post_send_to(2, b"found", &peer.address_handle(&client).unwrap()).unwrap();
    assert_eq!(bytes(&rig.succeed::<2>()[0]), b"found");
}

#[test]
fn members_of_a_group_get_its_datagrams_until_they_detach() {
    needs!(Cm, Multicast);
    let mut rig = Rig::new();
    assert!(join(local_ip(), local_ip(), PATIENCE).is_err());
    let member = join([239, 1, 2, 3].into(), local_ip(), PATIENCE).unwrap().wait().unwrap();
    let [mut sender, mut stays, mut leaves] = [(); 3].map(|()| rig.datagram(QpConfig::default()));
    let to = member.address_handle(&sender).unwrap();
    for (tag, qp) in [(1, &mut stays), (2, &mut leaves)] {
        member.attach(qp).unwrap();
        (0..2).for_each(|_| qp.post_recv(tag, rig.pd.alloc(8).unwrap()).unwrap());
    }
    sender.post_send_to(3, b"to all", &to).unwrap();
    let [first, second, _] = rig.succeed();
    assert_eq!(
        [&first, &second].map(|done| (done.tag(), bytes(done))),
        [(1, &b"to all"[..]), (2, b"to all")]
    );
    assert_eq!(first.sender().unwrap().qp_num(), sender.qp_num());

    member.detach(&mut leaves).unwrap();
    // Only on RoCE is a group's address its GID.
    let to = match facts().is_roce() {
        true => sender.multicast_handle("239.1.2.3".parse().unwrap(), 0).unwrap(),
        false => to,
    };
    sender.post_send_to(3, b"to one", &to).unwrap();
    assert_eq!(rig.succeed::<2>().map(|done| done.tag()), [1, 3]);
    rig.assert_quiet();
    member.leave().unwrap();
}
