//! What can be known before the call is refused there, by name.

mod conversions;

use qpair::*;

use crate::support::*;

fn config() -> QpConfig {
    QpConfig::default()
}

/// Also checks that the provider was not called. Gives back what was returned.
macro_rules! refused {
    ($post:expr, $reason:pat) => {{
        let (_spy, calls) = interpose::record();
        let (reason, returned) = $post.unwrap_err().into_parts();
        assert!(matches!(reason, $reason), "{reason:?}");
        assert!(!calls.borrow().iter().any(|call| call.starts_with("ibv_post")));
        returned
    }};
}

#[test]
fn bad_requests_come_back_and_leave_the_queue_usable() {
    needs!(Rc, Atomics);
    let _port = interpose::on_port(|port| port.max_msg_sz = 1 << 16);
    let mut rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let region = rig.exposed(64);
    let buffer = |len| rig.pd.alloc(len).unwrap();
    let remote = region.remote();

    let two = SgList::new().with(buffer(1)).with(buffer(1));
    let two = refused!(a.post_send(0, two), PostError::TooManySges { limit: 1, .. });
    assert_eq!(refused!(a.post_recv(0, two), PostError::TooManySges { limit: 1, .. }).len(), 2);
    refused!(a.post_send(0, &[0; 65]), PostError::InlineTooLong { len: 65, limit: 64, .. });
    let huge = rig.device.port_info(rig.device.port()).unwrap().max_message as usize + 1;
    assert_eq!(
        refused!(a.post_send(0, buffer(huge)), PostError::MessageTooLong { .. }).len(),
        huge
    );

    let odd = remote.slice(4..).unwrap();
    refused!(a.post(0, Request::fetch_add(buffer(8), odd, 1)), PostError::UnalignedAtomic { .. });
    refused!(
        a.post(0, Request::fetch_add(region.slice(4..12).unwrap(), remote, 1)),
        PostError::UnalignedAtomic { .. }
    );
    refused!(
        a.post(0, Request::fetch_add(buffer(16), remote, 1)),
        PostError::AtomicLength { len: 16, .. }
    );
    refused!(
        a.post_write(0, buffer(61), odd),
        PostError::RemoteOutOfBounds { len: 61, remote_len: 60, .. }
    );
    refused!(a.post_read(0, buffer(65), remote), PostError::RemoteOutOfBounds { .. });

    let frozen = rig.pd.register_read_only(Allocation::new(64).unwrap(), Access::READ).unwrap();
    refused!(
        a.post_write(0, buffer(8), frozen.remote()),
        PostError::RemoteAccessDenied { needed: Access::WRITE, .. }
    );
    refused!(
        a.post(0, Request::compare_swap(buffer(8), frozen.remote(), 0, 1)),
        PostError::RemoteAccessDenied { .. }
    );
    refused!(a.post_recv(0, SgList::new().with(frozen.clone())), PostError::ReadOnlyMemory);
    refused!(a.post_read(0, Memory::from(frozen), remote), PostError::ReadOnlyMemory);
    refused!(a.post_send(0, SgList::new().with(SgList::new())), PostError::NotData);

    let stranger = rig.device.alloc_pd().unwrap();
    let foreign =
        refused!(a.post_send(0, stranger.alloc_from(b"kept").unwrap()), PostError::ForeignPd);
    assert_eq!(&refused!(a.post_recv(0, foreign), PostError::ForeignPd)[..], b"kept");
    refused!(
        a.post_send(0, stranger.expose(Allocation::new(8).unwrap(), Access::NONE).unwrap()),
        PostError::ForeignPd
    );

    assert_eq!((a.pending_sends(), a.pending_receives()), (0, 0));
    rig.assert_delivers(&mut a, &mut b);
}

#[test]
fn reads_and_atomics_need_a_depth() {
    needs!(Rc, Atomics);
    let rig = Rig::new();
    let (mut a, _b) = rig.pair_with::<Rc>(config(), config().responder_depth(0));
    let region = rig.exposed(8);
    let buffer = refused!(
        a.post_read(0, rig.pd.alloc(8).unwrap(), region.remote()),
        PostError::ZeroReadDepth
    );
    refused!(a.post(0, Request::fetch_add(buffer, region.remote(), 1)), PostError::ZeroReadDepth);
}

#[test]
fn what_the_device_lacks_is_refused() {
    needs!(Rc);
    let _device = interpose::on_device(|device| {
        (device.atomic_cap, device.max_sge_rd, device.device_cap_flags, device.max_srq_wr) =
            (0, 1, 0, 0);
    });
    let rig = Rig::new();
    let (mut a, _b) = rig.pair_with::<Rc>(config().max_send_sge(2), config());
    let remote = RemoteSlice::new(0, 64, 1, Access::all()).unwrap();
    let word = || rig.pd.alloc(8).unwrap();
    refused!(a.post(0, Request::fetch_add(word(), remote, 1)), PostError::NoAtomics);
    refused!(
        a.post_read(0, SgList::from_iter([word(), word()]), remote),
        PostError::TooManySges { limit: 1, .. }
    );
    assert_eq!(a.alloc_window().unwrap_err().kind(), ErrorKind::Unsupported);
    assert_eq!(
        rig.pd.create_srq::<Rc>(SrqConfig::new(1)).unwrap_err().kind(),
        ErrorKind::Unsupported
    );
}

#[test]
fn datagrams_are_checked_against_the_smaller_mtu() {
    let rig = Rig::new();
    let mut qp = rig.datagram(config());
    let narrow = rig.datagram(config().max_mtu(Mtu::B512));
    let to = qp.address_handle(&narrow.endpoint()).unwrap();
    refused!(
        qp.post_send_to(0, rig.pd.alloc(513).unwrap(), &to),
        PostError::DatagramTooLong { len: 513, mtu: 512, .. }
    );
    let foreign = Rig::new().datagram(config()).address_handle(&narrow.endpoint()).unwrap();
    refused!(qp.post_send_to(0, b"x", &foreign), PostError::ForeignPd);
}

#[test]
fn a_full_queue_is_full_at_its_configured_depth_until_polled() {
    needs!(Rc);
    let mut rig = Rig::new();
    let (mut a, _b) = rig.pair_with::<Rc>(config().send_depth(5), config());
    let region = rig.exposed(8);
    (0..5).for_each(|tag| a.post_write(tag, b"x", region.remote()).unwrap());
    std::thread::sleep(BRIEFLY);
    let buffer = refused!(a.post_write(5, rig.buffer(b"x"), region.remote()), PostError::QueueFull);
    rig.succeed::<1>();
    a.post_write(5, buffer, region.remote()).unwrap();
}

#[test]
fn a_refusal_by_the_provider_returns_the_buffer() {
    needs!(Verbs);
    fn check<T: Link>() {
        let mut rig = Rig::new();
        let (mut a, mut b) = rig.pair_of::<T>();
        let to = way(&a, &b);
        let fault = interpose::fail("ibv_post_send", libc::ENOMEM);
        let (reason, buffer) = a.post(1, to.send(rig.buffer(b"back"))).unwrap_err().into_parts();
        drop(fault);
        assert_eq!((reason, &buffer[..]), (PostError::Driver(libc::ENOMEM), &b"back"[..]));
        rig.assert_delivers(&mut a, &mut b);
        rig.assert_quiet();
    }
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn limits_are_named_at_creation() {
    #[track_caller]
    fn assert_over_limit<T: Transport>(rig: &Rig, config: QpConfig, words: [&str; 2]) {
        let error = rig.pd.create_qp::<T>(&rig.cq, config).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LimitExceeded);
        assert_mentions(&error, &words);
    }
    fn check<T: Transport>(rig: &Rig) {
        let info = rig.device.info();
        let depth = info.max_qp_wr + 1;
        let pieces = info.max_sge + 1;
        assert_over_limit::<T>(rig, config().send_depth(depth), ["send_depth", "max_qp_wr"]);
        assert_over_limit::<T>(rig, config().recv_depth(depth), ["recv_depth", "max_qp_wr"]);
        assert_over_limit::<T>(rig, config().max_send_sge(pieces), ["max_send_sge", "max_sge"]);
        assert_over_limit::<T>(rig, config().max_recv_sge(pieces), ["max_recv_sge", "max_sge"]);
        let foreign = rig.pd.create_qp::<T>(&Rig::new().cq, config()).unwrap_err();
        assert_mentions(&foreign, &["another `Device`"]);
    }
    let rig = Rig::new();
    for_each_transport!(check(&rig) of Rc, Ud);
    let info = rig.device.info();
    if has(Need::Rc) {
        let most =
            [info.max_qp_init_rd_atom, info.max_qp_rd_atom].map(|it| format!("at most {it}"));
        assert_over_limit::<Rc>(&rig, config().initiator_depth(255), ["initiator_depth", &most[0]]);
        assert_over_limit::<Rc>(&rig, config().responder_depth(255), ["responder_depth", &most[1]]);
    }
    assert_mentions(&rig.device.create_cq(info.max_cqe + 1).unwrap_err(), &["max_cqe"]);
    assert_mentions(&rig.device.create_cq(0).unwrap_err(), &["at least 1"]);
}

#[test]
fn the_inline_limit_is_found_and_named() {
    needs!(Rc);
    let _device =
        interpose::on_create_qp(|attr| (attr.cap.max_inline_data > 48).then_some(libc::EINVAL));
    let rig = Rig::new();
    let error = rig.pd.create_qp::<Rc>(&rig.cq, config().max_inline(1000)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::LimitExceeded);
    assert_mentions(&error, &["max_inline is 1000", "at most 48"]);
    assert_eq!(rig.init::<Rc>(config()).info().max_inline, 48);
}

#[test]
fn a_region_over_the_devices_maximum_comes_back() {
    let _device = interpose::on_device(|device| device.max_mr_size = 4096);
    let (error, memory) = Rig::new()
        .pd
        .expose(Allocation::new(4097).unwrap(), Access::NONE)
        .unwrap_err()
        .into_parts();
    assert_eq!((error.kind(), memory.len()), (ErrorKind::LimitExceeded, 4097));
    assert_mentions(&error, &["4097", "max_mr_size", "4096"]);
}

#[test]
fn a_cq_takes_no_more_queues_than_it_has_room_for() {
    needs!(Rc);
    let mut rig = Rig::with_capacity(64);
    let create = |rig: &Rig| rig.pd.create_qp::<Rc>(&rig.cq, config());
    let mut first = rig.init::<Rc>(config());
    let error = create(&rig).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::CqTooSmall);
    assert_mentions(&error, &["needs 64", "64 of its 64"]);

    // Stale completions keep their room, after a reset as after a drop.
    first.post_recv(1, ()).unwrap();
    let failed = first.into_reset().unwrap().into_init().unwrap_err();
    assert_eq!((failed.kind(), failed.state()), (ErrorKind::CqTooSmall, QpState::Reset));
    drop(failed);
    assert_eq!(create(&rig).unwrap_err().kind(), ErrorKind::CqTooSmall);
    rig.next();
    // Idle ones need no poll.
    (0..50).for_each(|_| drop(rig.init::<Rc>(config())));
}

#[test]
fn absurd_sizes_are_refused_by_name() {
    fn check<T: Transport>(rig: &Rig, absurd: u32) {
        type Setter = fn(QpConfig, u32) -> QpConfig;
        let settings: [(&str, Setter); 5] = [
            ("send_depth", QpConfig::send_depth),
            ("recv_depth", QpConfig::recv_depth),
            ("max_send_sge", QpConfig::max_send_sge),
            ("max_recv_sge", QpConfig::max_recv_sge),
            ("max_inline", QpConfig::max_inline),
        ];
        for (name, set) in settings {
            let managed = rig.pd.create_qp::<T>(&rig.cq, set(config(), absurd));
            assert_named(managed, name, absurd);
            if has(Need::Verbs) {
                assert_named(
                    rig.pd.create_raw_qp::<T>(&rig.cq, set(config(), absurd)),
                    name,
                    absurd,
                );
            }
        }
    }
    #[track_caller]
    fn assert_named<T: std::fmt::Debug>(outcome: Result<T>, name: &str, absurd: u32) {
        let error = outcome.unwrap_err();
        let kinds = [ErrorKind::LimitExceeded, ErrorKind::InvalidArgument];
        assert!(kinds.contains(&error.kind()), "{error:?}");
        assert_mentions(&error, &[name, &absurd.to_string()]);
    }
    let rig = Rig::new();
    let has_srq = has(Need::Srq);
    // Those at the edges of C's types wrap round to small numbers in a provider's arithmetic.
    for absurd in [1 << 26, i32::MAX as u32, 1 << 31, u32::MAX - 16, u32::MAX] {
        for_each_transport!(check(&rig, absurd) of Rc, Ud);
        assert_named(rig.device.create_cq(absurd), "capacity", absurd);
        assert_named(rig.device.create_cq_with(CqConfig::new(1).vector(absurd)), "vector", absurd);
        assert_named(rig.device.create_cq(1).unwrap().grow(absurd), "capacity", absurd);
        if has_srq {
            let create = |config| rig.pd.create_srq::<Ud>(config);
            assert_named(create(SrqConfig::new(absurd)), "depth", absurd);
            assert_named(create(SrqConfig::new(1).max_sge(absurd)), "max_sge", absurd);
            let mark = create(SrqConfig::new(1)).unwrap().set_low_water(absurd);
            assert_named(mark, "low-water", absurd);
        }
    }
}
