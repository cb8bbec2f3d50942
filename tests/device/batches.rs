//! Batches, and selective signalling.

use std::cell::RefCell;
use std::rc::Rc as Shared;

use interpose::Posting;
use interpose::c::*;
use qpair::*;

use crate::support::*;

/// For each call into the provider, which of its requests were signaled.
fn spy_on_signals() -> (interpose::Guard, Shared<RefCell<Vec<Vec<bool>>>>) {
    let calls = Shared::new(RefCell::new(Vec::new()));
    let log = calls.clone();
    let guard = interpose::on_post_send(move |list| {
        log.borrow_mut()
            .push(list.iter().map(|wr| wr.send_flags & IBV_SEND_SIGNALED != 0).collect());
        Posting::Take
    });
    (guard, calls)
}

fn refuse_once_after(taken: usize) -> impl FnMut() -> Posting {
    let mut refusal = Some(Posting::RefuseAfter(taken, libc::ENOMEM));
    move || refusal.take().unwrap_or(Posting::Take)
}

#[test]
fn a_batch_is_one_call_with_one_signal_and_a_result_for_each() {
    fn check<T: Link>() {
        const COUNT: usize = 40;
        let mut rig = Rig::new();
        let config = QpConfig::default().send_depth(64).recv_depth(64);
        let (mut a, mut b) = rig.pair_with::<T>(config.clone(), config);
        let to = way(&a, &b);
        let pool = rig.pd.alloc_pool(2 * COUNT, 8).unwrap();
        // Twice, so that the second wraps around the ring.
        for _ in 0..2 {
            let (_spy, calls) = spy_on_signals();
            let (mut receives, mut sends) = (b.recv_batch(), a.send_batch());
            for index in 0..COUNT as u64 {
                let mut message = pool.take().unwrap();
                message.set(&index.to_ne_bytes()).unwrap();
                receives.push(index, pool.take().unwrap()).unwrap();
                sends.push(100 + index, to.send(message)).unwrap();
            }
            receives.submit().unwrap();
            sends.submit().unwrap();
            // EFA, which has only UD, takes no unsignaled send.
            if T::KIND == TransportKind::Rc && has(Need::Verbs) {
                assert_eq!(*calls.borrow(), [(1..=COUNT).map(|n| n == COUNT).collect::<Vec<_>>()]);
            }
            for done in rig.succeed::<{ 2 * COUNT }>() {
                assert_eq!(bytes(&done), (done.tag() % 100).to_ne_bytes());
            }
        }
    }
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn a_batch_mixes_operations_and_survives_a_refusal() {
    needs!(Rc);
    let mut rig = Rig::new();
    let (mut a, _b) = rig.pair_with::<Rc>(QpConfig::default().send_depth(3), QpConfig::default());
    let region = rig.exposed(64);
    let (_spy, calls) = spy_on_signals();
    let mut batch = a.send_batch();
    batch.push(1, Request::write(b"12345678", region.remote()).signaled()).unwrap();
    let too_long =
        batch.push(9, Request::write(rig.pd.alloc(65).unwrap(), region.remote())).unwrap_err();
    assert!(matches!(too_long.reason(), PostError::RemoteOutOfBounds { .. }));
    batch.push(2, Request::write((), region.remote())).unwrap();
    batch.push(3, Request::read(rig.pd.alloc(8).unwrap(), region.remote())).unwrap();
    assert_eq!(*batch.push(9, Request::send(())).unwrap_err().reason(), PostError::QueueFull);
    batch.submit().unwrap();
    if has(Need::Verbs) {
        assert_eq!(*calls.borrow(), [[true, false, true]]);
    }
    assert_eq!(bytes(&rig.succeed::<3>()[2]), b"12345678");
}

#[test]
fn of_a_partly_taken_batch_the_rest_comes_back() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let region = rig.exposed(64);
    let (mut sends, mut receives) = (refuse_once_after(2), refuse_once_after(1));
    let _provider =
        interpose::on_post_send(move |_| sends()).and(interpose::on_post_recv(move |_| receives()));

    let mut batch = a.send_batch();
    for tag in 0..5 {
        batch.push(tag, Request::write(rig.buffer(&[tag as u8]), region.remote())).unwrap();
    }
    let (reason, rest) = batch.submit().unwrap_err().into_parts();
    assert_eq!(reason, PostError::Driver(libc::ENOMEM));
    assert_eq!(rig.succeed::<2>().map(|done| done.tag()), [0, 1]);
    assert_eq!(rest.iter().map(|(tag, _)| *tag).collect::<Vec<_>>(), [2, 3, 4]);
    for (tag, memory) in rest {
        a.post_write(tag, memory, region.remote()).unwrap();
    }
    assert_eq!(rig.succeed::<3>().each_ref().map(|done| bytes(done)[0]), [2, 3, 4]);

    let mut batch = b.recv_batch();
    (0..3).for_each(|tag| batch.push(tag, rig.buffer(b"room")).unwrap());
    assert_eq!(batch.submit().unwrap_err().into_inner().len(), 2);
    assert_eq!(b.pending_receives(), 1);
}

#[test]
fn a_dropped_batch_posts_nothing() {
    fn check<T: Link>() {
        let mut rig = Rig::new();
        let (mut a, mut b) = rig.pair_of::<T>();
        let to = way(&a, &b);
        let pool = rig.pd.alloc_pool(1, 8).unwrap();
        a.send_batch().push(1, to.send(pool.take().unwrap())).unwrap();
        a.send_batch().submit().unwrap();
        assert_eq!((pool.available(), a.pending_sends()), (1, 0));
        rig.assert_delivers(&mut a, &mut b);
    }
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn a_forgotten_batch_is_never_reported_as_done() {
    fn check<T: Link>() {
        let mut rig = Rig::new();
        let (mut a, b) = rig.pair_of::<T>();
        let to = way(&a, &b);
        let mut batch = a.send_batch();
        batch.push(1, to.send(rig.buffer(b"never posted"))).unwrap();
        std::mem::forget(batch);
        assert_eq!(*a.post(2, to.send(b"x")).unwrap_err().reason(), PostError::QueueFull);
        drop(a);
        assert_eq!(status(&rig.next()), Status::Discarded);
    }
    for_each_transport!(check() of Rc, Ud);
}

/// An HCA frees a slot only when a completion at or after it is polled.
#[test]
fn unsignaled_sends_cannot_jam_a_queue_that_counts_like_an_hca() {
    needs!(Rc);
    for depth in [1, 2, 3, 8, 32] {
        let mut rig = Rig::new();
        let (mut a, _b) =
            rig.pair_with::<Rc>(QpConfig::default().send_depth(depth), QpConfig::default());
        let region = rig.exposed(8);
        let unpolled = Shared::new(RefCell::new(Vec::new()));
        let (posted, polled) = (unpolled.clone(), unpolled.clone());
        let _hca = interpose::on_post_send(move |list| {
            posted.borrow_mut().extend(list.iter().map(|wr| wr.wr_id));
            assert!(posted.borrow().len() <= depth as usize, "an HCA's queue would overflow");
            Posting::Take
        })
        .and(interpose::on_poll(move |completions| {
            for wc in completions {
                let position = polled.borrow().iter().position(|&id| id == wc.wr_id).unwrap();
                polled.borrow_mut().drain(..=position);
            }
        }));

        let mut results = Vec::new();
        for tag in 0..100 {
            while a.post(tag, Request::write(b"x", region.remote()).unsignaled()).is_err() {
                results.push(rig.succeed::<1>()[0].tag());
            }
        }
        a.wait_for_sends(&mut rig.cq, PATIENCE).unwrap();
        assert_eq!(a.pending_sends(), 0);
        results.extend(std::iter::from_fn(|| rig.cq.poll().unwrap()).map(|done| done.tag()));
        assert_eq!(results, (0..100).collect::<Vec<_>>());
    }
}

#[test]
fn most_of_a_run_of_unsignaled_sends_has_no_completion() {
    needs!(Rc, Verbs);
    let rig = Rig::new();
    let (mut a, _b) = rig.pair();
    let (region, (_spy, calls)) = (rig.exposed(8), spy_on_signals());
    (0..31)
        .for_each(|tag| a.post(tag, Request::write(b"x", region.remote()).unsignaled()).unwrap());
    assert_eq!(calls.borrow().iter().filter(|call| call[0]).count(), 1);
}

#[test]
fn sends_are_signaled_where_nothing_could_close_a_silent_run() {
    needs!(Rc);
    let mut rig = Rig::new();
    let created = rig.pd.create_qp::<Rc>(&rig.cq, QpConfig::default()).unwrap();
    let (mut a, mut b) = connect(
        rig.init(QpConfig::default()),
        created.into_init_with(Attrs::new().access(Access::NONE)).unwrap(),
    );
    let mut datagram = rig.datagram(QpConfig::default());
    b.post_recv(1, ()).unwrap();
    a.post(2, Request::send(()).unsignaled()).unwrap();
    let to = datagram.address_handle(&datagram.endpoint()).unwrap();
    datagram.post(3, Request::send_to((), &to).unsignaled()).unwrap();
    rig.succeed::<3>();
}

#[test]
fn waiting_for_sends_has_a_deadline_and_needs_the_right_cq() {
    needs!(Rc);
    let mut rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    a.post_send(1, b"early").unwrap();
    assert_eq!(a.wait_for_sends(&mut rig.cq, BRIEFLY).unwrap_err().kind(), ErrorKind::TimedOut);
    let mut other = rig.device.create_cq(1).unwrap();
    assert_eq!(
        a.wait_for_sends(&mut other, BRIEFLY).unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );
    b.post_recv(2, rig.pd.alloc(8).unwrap()).unwrap();
    a.wait_for_sends(&mut rig.cq, PATIENCE).unwrap();
    rig.succeed::<2>();
}

#[test]
fn a_batch_leaves_no_request_that_needs_another_signal() {
    needs!(Rc);
    let rig = Rig::new();
    let (mut a, _deaf) = rig.pair();
    let mut batch = a.send_batch();
    (0..3).for_each(|tag| batch.push(tag, Request::send(())).unwrap());
    batch.submit().unwrap();
    a.signal_sends().unwrap();
    assert_eq!(a.pending_sends(), 3);
}
