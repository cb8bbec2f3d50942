//! A queue pair that lives in a struct's field.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;
use std::time::{Duration, Instant};

use qpair::*;

use crate::support::*;

/// Connects `field`, which is in INIT, to a new peer, and shows that a message arrives.
fn assert_usable<T: Link>(rig: &mut Rig, field: &mut AnyQp<T>) {
    let peer = rig.init::<T>(QpConfig::default());
    let (there, here) = (peer.endpoint(), field.endpoint().unwrap());
    let qp = field.advance(|qp| T::rtr(qp, &there)?.into_rts()).unwrap();
    rig.assert_delivers(qp, &mut ready(peer, &here));
}

#[test]
fn one_call_leads_from_any_state_to_init_and_every_result_comes() {
    fn check<T: Link>() {
        let mut rig = Rig::new();
        let mut field: AnyQp<T> = rig.pd.create_qp(&rig.cq, QpConfig::default()).unwrap().into();
        field.fail().unwrap();
        field.recycle([&mut rig.cq], PATIENCE).unwrap();
        for fails_first in [false, true] {
            assert_usable(&mut rig, &mut field);
            field.as_state::<Rts>().unwrap().post_recv(7, rig.buffer(b"held")).unwrap();
            if fails_first {
                field.fail().unwrap();
                assert_mentions(&field.as_state::<Rts>().unwrap_err(), &["in RTS", "is in ERR"]);
            }
            if flushes_in_error() {
                field.recycle([&mut rig.cq], PATIENCE).unwrap();
            } else {
                let busy = field.recycle([&mut rig.cq], BRIEFLY).unwrap_err();
                assert_eq!(busy.kind(), ErrorKind::Busy);
                assert_mentions(&busy, &["only when", "drop it and make another"]);
                field = rig.init::<T>(QpConfig::default()).into();
            }
            assert!(status(&rig.next()).is_flush());
        }
        assert_usable(&mut rig, &mut field);
    }
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn recycling_needs_no_spare_room_in_the_cq_and_takes_attributes() {
    let mut rig = Rig::with_capacity(8);
    let mut field = AnyQp::from(rig.init::<Ud>(QpConfig::default().send_depth(4).recv_depth(4)));
    let (qkey, start) = (QKey::new(77).unwrap(), Instant::now());
    // With no time to wait for the flush, some rounds have to be repeated.
    let receives = if flushes_in_error() { 4 } else { 0 };
    for timeout in [PATIENCE, Duration::ZERO] {
        (0..receives).for_each(|tag| field.as_state::<Init>().unwrap().post_recv(tag, ()).unwrap());
        field.advance(|qp: Qp<Init, Ud>| qp.into_rtr()?.into_rts()).unwrap();
        while let Err(early) = field.recycle_with([&mut rig.cq], timeout, Attrs::new().qkey(qkey)) {
            assert!(start.elapsed() < PATIENCE && timeout.is_zero(), "{early}");
        }
        assert_eq!(field.endpoint().unwrap().qkey(), qkey);
        (0..receives).for_each(|tag| assert_eq!(rig.next().tag(), tag));
    }
}

#[test]
fn a_queue_pair_of_an_srq_is_recycled_while_another_thread_polls() {
    needs!(Rc, Srq);
    let mut rig = Rig::new();
    let mut srq = rig.pd.create_srq::<Rc>(SrqConfig::new(1)).unwrap();
    let mut cq = rig.device.create_cq(64).unwrap();
    let server = rig.pd.create_qp::<Rc>(&cq, QpConfig::default().srq(&srq)).unwrap();
    let mut field =
        AnyQp::from(connect(rig.init(QpConfig::default()), server.into_init().unwrap()).1);
    assert_mentions(&field.recycle([&mut rig.cq], PATIENCE).unwrap_err(), &["do not complete on"]);
    assert_eq!(field.recycle([], Duration::ZERO).unwrap_err().kind(), ErrorKind::Busy);
    assert_eq!(field.state(), QpState::Errored);

    let poller = thread::spawn(move || cq.wait(PATIENCE).unwrap());
    let here = field.recycle([], PATIENCE).unwrap().endpoint();
    let mut client = ready(rig.init::<Rc>(QpConfig::default()), &here);
    field.advance(|qp: Qp<Init>| qp.into_rtr(&client.endpoint())).unwrap();
    srq.post_recv(1, rig.buffer(b"......")).unwrap();
    client.post_send(2, b"second").unwrap();
    assert_eq!(bytes(&poller.join().unwrap()), b"second");
}

#[test]
fn a_failed_step_leaves_the_queue_pair_in_the_field() {
    let mut rig = Rig::new();
    let mut field = AnyQp::from(rig.datagram(QpConfig::default()));
    let (number, fault) = (field.qp_num(), interpose::fail("ibv_modify_qp", libc::EINVAL));
    assert_eq!(field.fail().unwrap_err().transition_cause(), Some(Cause::DriverRefused));
    field.recycle([&mut rig.cq], PATIENCE).unwrap_err();
    field.advance(|qp: Qp<Init, Ud>| qp.into_rtr()).unwrap_err();
    assert_eq!((field.qp_num(), field.state()), (number, QpState::Rts));
    drop(fault);
    field.recycle([&mut rig.cq], PATIENCE).unwrap();
    assert_usable(&mut rig, &mut field);
}

#[test]
fn a_panic_in_a_step_drops_the_queue_pair_once() {
    let mut rig = Rig::new();
    let mut qp = rig.init::<Ud>(QpConfig::default());
    qp.post_recv(1, ()).unwrap();
    let mut field = AnyQp::from(qp);
    let step = || field.advance::<Init, Rtr>(|_qp| resume_unwind(Box::new(()))).map(drop);
    catch_unwind(AssertUnwindSafe(step)).unwrap_err();
    assert_eq!(rig.next().tag(), 1);
    assert_mentions(&field.recycle([], PATIENCE).unwrap_err(), &["panic"]);
}

#[test]
fn a_typed_queue_pair_fails_in_place_and_its_poster_waits_for_the_poller() {
    fn check<T: Link>() {
        let (rig, far) = (Rig::new(), Rig::new());
        let (mut qp, mut peer) =
            connect(rig.init::<T>(QpConfig::default()), far.init(QpConfig::default()));
        let to = way(&qp, &peer);
        (0..2).for_each(|tag| peer.post_recv(tag, ()).unwrap());
        (0..2).for_each(|tag| qp.post(tag, to.send(()).unsignaled()).unwrap());
        qp.post_recv(2, ()).unwrap();
        let alone = qp.wait_polled(BRIEFLY).unwrap_err();
        assert_eq!(alone.kind(), ErrorKind::TimedOut);
        assert_mentions(&alone, &["0 receives", "another thread"]);

        let mut cq = rig.cq;
        let poller = thread::spawn(move || ([(); 3].map(|()| cq.wait(PATIENCE).unwrap()), cq));
        qp.wait_polled(PATIENCE).unwrap();
        assert_eq!((qp.pending_sends(), qp.pending_receives()), (0, 1));
        qp.fail().unwrap();
        assert_eq!(qp.query_state().unwrap(), QpState::Errored);
        if flushes_in_error() {
            qp.wait_polled(PATIENCE).unwrap();
            assert_eq!(qp.pending_receives(), 0);
        } else {
            assert_mentions(&qp.wait_polled(BRIEFLY).unwrap_err(), &["1 receives", "Dropping"]);
            drop(qp);
        }
        assert_eq!(poller.join().unwrap().0.map(|done| done.result().is_ok()), [true, true, false]);
    }
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn a_field_learns_in_place_that_its_queue_pair_has_failed() {
    needs!(Rc);
    let mut rig = Rig::new();
    let (a, _b) = rig.pair();
    let (mut field, gone) = (AnyQp::from(a), rig.exposed(8).remote());
    field.as_state::<Rts>().unwrap().post_write(7, b"lost", gone).unwrap();
    let failure = rig.next().result().unwrap_err();
    assert_eq!((failure.tag(), failure.qp_num()), (7, field.qp_num()));
    crate::states::await_error_state(field.as_state::<Rts>().unwrap().as_raw());
    assert_eq!([field.state(), field.update_state()], [QpState::Rts, QpState::Errored]);
    assert!(field.as_state::<Errored>().is_ok());
}
