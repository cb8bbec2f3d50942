//! Providers with one or two habits each, imitated.

use std::time::Instant;

use interpose::{Driver, imitate};
use qpair::*;

use crate::support::*;

#[test]
fn irdma_strands_no_request_that_follows_a_polled_failure() {
    needs!(Rxe);
    let _driver = imitate(Driver::Irdma);
    let mut rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    b.post_recv(1, rig.pd.alloc(1).unwrap()).unwrap();
    a.post_send(2, b"too long").unwrap();
    assert!(rig.take::<2>().iter().all(|done| done.result().is_err()));

    let late = [a.post_recv(3, rig.pd.alloc(8).unwrap()), a.post_send(4, rig.buffer(b"late"))];
    assert_eq!(late.map(|posted| *posted.unwrap_err().reason()), [PostError::QpFailed; 2]);
    a.into_error().unwrap().wait_flushed(&mut rig.cq, PATIENCE).unwrap();
}

#[test]
fn a_request_that_irdma_stranded_comes_back_at_reset_or_drop() {
    needs!(Rxe);
    let _driver = imitate(Driver::Irdma);
    for by_reset in [true, false] {
        let mut rig = Rig::new();
        let mut peer = Rig::new();
        let (mut a, mut b) =
            connect::<Rc>(rig.init(QpConfig::default()), peer.init(QpConfig::default()));
        a.post_recv(1, rig.pd.alloc(1).unwrap()).unwrap();
        b.post_send(0, b"too long").unwrap();
        peer.next().result().unwrap_err();

        // The queue pair has failed, and no poll has told qpair yet.
        // rxe may not have finished its flush, so the loss is made certain.
        let stranded = interpose::on_post_recv(|_| interpose::Posting::Lose);
        a.post_recv(2, rig.pd.alloc(8).unwrap()).unwrap();
        drop(stranded);
        assert!(!status(&rig.next()).is_flush());
        let a = a.into_error().unwrap();
        rig.assert_quiet();
        let _kept = by_reset.then(|| a.into_reset().unwrap());
        let late = rig.next();
        assert_eq!((late.tag(), status(&late)), (2, Status::Discarded));
        assert!(late.buffer().is_some());
    }
}

#[test]
fn the_inline_size_is_what_the_driver_granted() {
    needs!(Rxe);
    for (driver, granted) in [(Driver::Hfi1, 0), (Driver::Hns, 32)] {
        let _driver = imitate(driver);
        let mut rig = Rig::new();
        let (mut a, mut b) = rig.pair();
        assert_eq!(a.info().max_inline, granted, "{driver:?}");
        let refused = a.post_send(0, &pattern(granted as usize + 1)[..]).unwrap_err();
        assert!(matches!(refused.reason(), PostError::InlineTooLong { .. }), "{refused}");
        rig.assert_delivers(&mut a, &mut b);

        let exact = rig.pd.create_qp::<Rc>(&rig.cq, QpConfig::default().max_inline(64));
        assert_eq!(exact.unwrap_err().kind(), ErrorKind::LimitExceeded);
    }
}

/// Has `sleep` wait for a flush that raises no event, as one made inside the provider's poll.
fn assert_woken_by_a_silent_flush(sleep: impl Fn(&mut Cq) -> Completion) {
    for driver in [Driver::Ionic, Driver::BnxtRe] {
        let _driver = imitate(driver);
        // An errno of 0 reports success, and leaves the CQ unarmed.
        let _no_events = interpose::fail("ibv_req_notify_cq", 0);
        let mut rig = Rig::new();
        let (mut a, _b) = rig.pair();
        a.post_recv(1, ()).unwrap();
        let start = Instant::now();
        let stopper = std::thread::spawn(move || {
            std::thread::sleep(BRIEFLY);
            a.into_error().unwrap()
        });
        assert!(status(&sleep(&mut rig.cq)).is_flush());
        assert!(start.elapsed() < PATIENCE, "on {driver:?} only the timeout woke the sleeper");
        stopper.join().unwrap();
    }
}

#[test]
fn a_sleeper_sees_flushes_made_in_software() {
    needs!(Rxe);
    assert_woken_by_a_silent_flush(|cq| cq.wait(PATIENCE).unwrap());
}

#[cfg(feature = "tokio")]
#[test]
fn a_task_sees_flushes_made_in_software() {
    needs!(Rxe);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    assert_woken_by_a_silent_flush(|cq| {
        runtime
            .block_on(async { tokio::time::timeout(PATIENCE, cq.next()).await.unwrap().unwrap() })
    });
}

#[test]
fn a_receive_that_bnxt_re_swallowed_comes_back_when_the_srq_closes() {
    needs!(Rxe);
    let _driver = imitate(Driver::BnxtRe);
    let mut rig = Rig::new();
    let mut srq = rig.pd.create_srq::<Rc>(SrqConfig::new(2)).unwrap();
    (0..2).for_each(|tag| srq.post_recv(tag, rig.pd.alloc(8).unwrap()).unwrap());
    let (mut client, server) =
        rig.pair_with::<Rc>(QpConfig::default(), QpConfig::default().srq(&srq));
    // As if the queue pair had failed while it was filling the receive.
    let server_num = server.qp_num();
    let _swallow = interpose::on_poll(move |all| all.retain(|wc| wc.qp_num != server_num));
    client.post_send(9, b"half").unwrap();
    rig.succeed::<1>();
    drop(server);

    let start = Instant::now();
    let unused = loop {
        match srq.close() {
            Ok(unused) => break unused,
            Err(busy) => srq = busy.into_inner(),
        }
        assert!(rig.cq.wait(BRIEFLY).is_err() && start.elapsed() < PATIENCE);
    };
    assert_eq!(unused.len(), 2);
}

#[test]
fn the_windows_that_bnxt_re_advertises_are_refused_by_name() {
    needs!(Rxe);
    let _driver = imitate(Driver::BnxtRe);
    let rig = Rig::new();
    let error = rig.pair().0.alloc_window().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_mentions(&error, &["memory windows", "expose a region"]);
}

#[test]
fn mlx4_s_stale_flags_make_no_immediate_data_of_a_key() {
    needs!(Rxe);
    let _driver = imitate(Driver::Mlx4);
    let mut rig = Rig::new();
    let mut recv_cq = rig.device.create_cq(32).unwrap();
    let (mut client, mut server) =
        rig.pair_with::<Rc>(QpConfig::default(), QpConfig::default().recv_cq(&recv_cq));
    let window = server.alloc_window().unwrap();
    server.post(0, Request::bind(window, rig.exposed(8), Access::READ)).unwrap();
    let Memory::Window(window) = rig.next().into_memory() else { panic!("a window was posted") };
    let lent = window.remote().unwrap();

    let mut deliver = |request| {
        server.post_recv(0, ()).unwrap();
        client.post(0, request).unwrap();
        let received = recv_cq.wait(PATIENCE).unwrap().result().unwrap();
        (received.imm(), received.invalidated_key())
    };
    assert_eq!(deliver(Request::send_with_imm((), 7)), (Some(7), None));
    assert_eq!(deliver(Request::send_with_invalidate((), lent)), (None, Some(lent.key())));
}

#[test]
fn mana_is_refused_by_name() {
    needs!(Rxe);
    let name = Device::open_default().unwrap().name().to_owned();
    let _driver = imitate(Driver::Mana);
    // Later kernels fill in Microsoft's number.
    for vendor in [0, 0x1414] {
        let _kernel = interpose::on_device(move |attr| attr.vendor_id = vendor);
        let error = Device::open(&name).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        assert_mentions(&error, &["mana"]);
    }
}
