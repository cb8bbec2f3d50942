//! Providers whose completions come out of order, late, or not at all.

use std::cell::RefCell;
use std::rc::Rc as Shared;

use interpose::c::*;
use qpair::*;

use crate::support::*;

/// Takes the next `count` completions out of the device, for the test to deliver as it likes.
fn intercept(rig: &mut Rig, count: usize) -> Vec<ibv_wc> {
    let held = Shared::new(RefCell::new(Vec::new()));
    let store = held.clone();
    let _hook = interpose::on_poll(move |completions| store.borrow_mut().append(completions));
    let start = std::time::Instant::now();
    while held.borrow().len() < count {
        assert!(rig.cq.poll().unwrap().is_none() && start.elapsed() < PATIENCE);
    }
    held.take()
}

/// The tags and outcomes that delivering `completions` leads to.
fn deliver(rig: &mut Rig, mut completions: Vec<ibv_wc>) -> Vec<(u64, Option<Status>)> {
    let _hook = interpose::on_poll(move |fetched| fetched.append(&mut completions));
    let results = std::iter::from_fn(|| rig.cq.poll().unwrap());
    results.map(|done| (done.tag(), done.result().err().map(|error| error.status()))).collect()
}

#[test]
fn a_completion_that_overtakes_settles_no_signaled_request() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let (mut a, _b) = rig.pair_with::<Rc>(QpConfig::default().send_depth(4), QpConfig::default());
    let region = rig.exposed(8);
    for _lap in 0..3 {
        (0..3).for_each(|tag| a.post_write(tag, rig.buffer(b"x"), region.remote()).unwrap());
        let wcs = intercept(&mut rig, 3);
        assert_eq!(deliver(&mut rig, vec![wcs[2]]), [(2, None)]);
        assert_eq!(a.pending_sends(), 2);
        let failed = ibv_wc { status: IBV_WC_GENERAL_ERR, ..wcs[0] };
        assert_eq!(
            deliver(&mut rig, vec![failed, wcs[2], wcs[1]]),
            [(0, Some(Status::General)), (1, None)]
        );
    }
}

#[test]
fn unsignaled_requests_are_settled_around_a_late_completion() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let (mut a, _b) = rig.pair_with::<Rc>(QpConfig::default().send_depth(6), QpConfig::default());
    let region = rig.exposed(8);
    for _lap in 0..3 {
        let writes = [0, 1, 2, 3, 4].map(|_| Request::write(rig.buffer(b"x"), region.remote()));
        let mut batch = a.send_batch();
        for (tag, write) in (0..).zip(writes) {
            batch.push(tag, if tag == 1 { write.signaled() } else { write }).unwrap();
        }
        batch.submit().unwrap();
        let wcs = intercept(&mut rig, 2);
        assert_eq!(deliver(&mut rig, vec![wcs[1]]), [2, 3, 4].map(|tag| (tag, None)));
        assert_eq!(deliver(&mut rig, vec![wcs[0], wcs[1], wcs[0]]), [(0, None), (1, None)]);
        assert_eq!(a.pending_sends(), 0);
    }
}

#[test]
fn a_completion_that_names_no_request_settles_none() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let ((mut a, _b), region) = (rig.pair(), rig.exposed(8));
    a.post(0, Request::write((), region.remote()).unsignaled()).unwrap();
    a.post_write(1, (), region.remote()).unwrap();
    let real = intercept(&mut rig, 1)[0];
    // With bit 40 flipped it is the true id of the request before.
    let one_bit_off = (0..64).filter(|&bit| bit != 40).map(|bit| real.wr_id ^ 1 << bit);
    for wr_id in one_bit_off.chain([0, real.wr_id + 48, u64::MAX]) {
        assert_eq!(deliver(&mut rig, vec![ibv_wc { wr_id, ..real }]), [], "{wr_id:#x}");
    }
    assert_eq!(deliver(&mut rig, vec![real]), [(0, None), (1, None)]);
}

#[test]
fn a_reported_length_cannot_stretch_a_buffer() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let _liar = interpose::on_poll(|fetched| fetched.iter_mut().for_each(|wc| wc.byte_len = 9));
    b.post_recv(1, rig.pd.alloc(8).unwrap()).unwrap();
    a.post_send(2, b"x").unwrap();
    assert_eq!(bytes(&rig.succeed::<2>()[0]).len(), 8);
}

#[test]
fn an_overtaken_receive_stays_with_the_device() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let sender = Rig::new();
    let (mut a, mut b) =
        connect(sender.init::<Rc>(QpConfig::default()), rig.init(QpConfig::default()));
    for tag in 0..2 {
        b.post_recv(tag, rig.pd.alloc(8).unwrap()).unwrap();
        a.post_send(tag, b"x").unwrap();
    }
    let wcs = intercept(&mut rig, 2);
    assert_eq!(deliver(&mut rig, vec![wcs[1]]), [(1, None)]);
    assert_eq!(b.pending_receives(), 1);
    drop(b);
    assert_eq!(deliver(&mut rig, vec![]), [(0, Some(Status::Discarded))]);
}

#[test]
fn after_a_failed_poll_a_flush_does_not_vouch_for_unsignaled_requests() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let (mut a, _deaf) = rig.pair();
    a.post(0, Request::send(()).unsignaled()).unwrap();
    a.post_send(1, ()).unwrap();
    let _a = a.into_error().unwrap();
    let wcs = intercept(&mut rig, 2);
    let fault = interpose::fail("ibv_poll_cq", libc::EIO);
    rig.cq.poll().unwrap_err();
    drop(fault);
    assert_eq!(
        deliver(&mut rig, vec![wcs[1]]),
        [(0, Some(Status::Discarded)), (1, Some(Status::FlushRequested))]
    );
}

#[test]
fn a_failed_or_short_poll_is_not_taken_for_an_empty_cq() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let sender = Rig::new();
    let (mut a, mut b) =
        connect(sender.init::<Rc>(QpConfig::default()), rig.init(QpConfig::default()));
    for tag in 0..2 {
        b.post_recv(tag, ()).unwrap();
        a.post_send(tag, ()).unwrap();
    }
    let mut wcs = intercept(&mut rig, 2);
    drop(b);
    let fault = interpose::fail("ibv_poll_cq", libc::EINVAL);
    rig.cq.poll().unwrap_err();
    drop(fault);
    let _one_at_a_time =
        interpose::on_poll(move |fetched| fetched.extend((!wcs.is_empty()).then(|| wcs.remove(0))));
    rig.succeed::<2>();
}

#[test]
fn an_unknown_driver_gets_no_init_before_stale_completions_are_polled() {
    needs!(Rxe);
    let _unknown = interpose::on_device(|attr| attr.vendor_id = 0xabcd);
    let mut rig = Rig::new();
    let mut qp = rig.init::<Ud>(QpConfig::default());
    qp.post_recv(1, ()).unwrap();
    let failed = qp.into_reset().unwrap().into_init().unwrap_err();
    assert_eq!((failed.kind(), failed.state()), (ErrorKind::Busy, QpState::Reset));
    assert_eq!(rig.next().tag(), 1);
    failed.into_qp().into_reset().unwrap().into_init().unwrap();
}

#[test]
fn a_queue_pair_made_during_a_poll_is_known_before_its_completion_is_matched() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let pd = rig.pd.clone();
    let handle = rig.cq.handle();
    let region = rig.exposed(8);
    let _race = during_next_poll(move || {
        let qp = pd.create_qp::<Rc>(&handle, QpConfig::default()).unwrap().into_init().unwrap();
        let itself = qp.endpoint();
        let mut qp = ready(qp, &itself);
        qp.post_write(1, b"x", region.remote()).unwrap();
        qp
    });
    assert_eq!(rig.succeed::<1>()[0].tag(), 1);
}
