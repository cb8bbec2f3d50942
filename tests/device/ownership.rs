//! Nothing is freed early, and no completion finds the wrong request.

mod in_place;

use std::any::Any;
use std::cell::RefCell;
use std::mem::forget;
use std::ptr::NonNull;
use std::rc::Rc as Shared;
use std::sync::Arc;

use qpair::*;

use crate::support::*;

/// Memory that is freed exactly when the second value's count falls to 1.
pub fn watched(len: usize) -> (Allocation, Arc<()>) {
    let (mut words, witness) = (vec![0u64; len / 8], Arc::new(()));
    let start = NonNull::new(words.as_mut_ptr().cast()).unwrap();
    // SAFETY: the vector's bytes stay where they are, and are used through the allocation alone.
    (unsafe { Allocation::from_raw_parts(start, len, (words, witness.clone())) }, witness)
}

pub fn is_freed(witness: &Arc<()>) -> bool {
    Arc::strong_count(witness) == 1
}

pub fn orders(items: Vec<usize>) -> Vec<Vec<usize>> {
    let after =
        |first: usize| orders(items.iter().copied().filter(|&item| item != first).collect());
    let starting =
        |&first: &usize| after(first).into_iter().map(move |rest| [vec![first], rest].concat());
    if items.is_empty() { vec![vec![]] } else { items.iter().flat_map(starting).collect() }
}

#[test]
fn dropping_or_forgetting_in_any_order_frees_nothing_early() {
    fn check<T: Link>() {
        const QP: usize = 0;
        let device = Device::open_default().unwrap();
        for order in orders((0..4).collect()) {
            for forgotten in [None, Some(0), Some(1), Some(2), Some(3)] {
                let mut rig = Rig::on(device.clone(), 128);
                let (memory, witness) = watched(4096);
                let pool = Pool::new(memory, 1024, &[&rig.pd]).unwrap();
                let (mut peer, mut qp) = rig.pair_of::<T>();
                (0..3).for_each(|tag| qp.post_recv(tag, pool.take().unwrap()).unwrap());
                let to = way(&peer, &qp);
                peer.post(9, to.send(b"first")).unwrap();
                let [completion, _] = rig.succeed();

                let mut parts: [Option<Box<dyn Any>>; 4] = [
                    Some(Box::new(qp)),
                    Some(Box::new(rig.cq)),
                    Some(Box::new(pool)),
                    Some(Box::new(completion)),
                ];
                drop(rig.pd);
                let mut in_flight = true;
                for &index in &order {
                    let part = parts[index].take();
                    if forgotten == Some(index) {
                        forget(part);
                    } else {
                        drop(part);
                        in_flight &= index != QP;
                    }
                    assert!(
                        !in_flight || !is_freed(&witness),
                        "{order:?}, forgetting {forgotten:?}"
                    );
                }
                // The device may still use a forgotten QP's buffers.
                if in_flight {
                    peer.post(10, to.send(b"second")).unwrap();
                }
                assert_eq!(
                    is_freed(&witness),
                    forgotten.is_none(),
                    "{order:?}, forgetting {forgotten:?}"
                );
            }
        }
    }
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn a_panic_frees_buffers_only_after_the_destroy() {
    fn check<T: Link>() {
        let rig = Rig::new();
        let (memory, witness) = watched(64);
        let mut qp = rig.init::<T>(QpConfig::default());
        qp.post_recv(1, Pool::new(memory, 64, &[&rig.pd]).unwrap().take().unwrap()).unwrap();
        let (_spy, calls) = interpose::record();
        let unwind = move || {
            let _dropped_last_to_first = (rig, qp);
            std::panic::resume_unwind(Box::new(()))
        };
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(unwind)).unwrap_err();
        let position = |name| calls.borrow().iter().position(|call| *call == name).unwrap();
        // Where the queue pair is flushed first, its completions free the buffers.
        let end = if has(Need::Discarding) { "ibv_destroy_qp" } else { "ibv_poll_cq" };
        assert!(position(end) < position("ibv_dereg_mr") && is_freed(&witness));
    }
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn a_failed_destroy_leaks_and_the_device_can_go_on_writing() {
    needs!(Discarding);
    fn check<T: Link>() {
        let mut rig = Rig::new();
        let (memory, witness) = watched(128);
        let pool = Pool::new(memory, 64, &[&rig.pd]).unwrap();
        let (mut peer, mut qp) = rig.pair_of::<T>();
        (1..3).for_each(|tag| qp.post_recv(tag, pool.take().unwrap()).unwrap());
        let to = way(&peer, &qp);
        let fault = interpose::fail("ibv_destroy_qp", libc::EBUSY);
        drop((qp, pool, fault));
        rig.assert_quiet();

        peer.post(9, to.send(b"late")).unwrap();
        assert_eq!(bytes(&rig.succeed::<2>()[0]), b"late");
        drop((peer, rig));
        assert!(!is_freed(&witness));
    }
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn a_failed_deregistration_leaks() {
    needs!(RemoteAccess);
    let (rig, (memory, witness)) = (Rig::new(), watched(64));
    let region = rig.pd.expose(memory, Access::WRITE).unwrap();
    let _fault = interpose::fail("ibv_dereg_mr", libc::EBUSY);
    drop(region.deregister().unwrap_err());
    assert!(!is_freed(&witness));
}

#[test]
fn an_unconfirmed_reset_gives_nothing_back() {
    fn check<T: Link>() {
        let mut rig = Rig::new();
        let mut qp = rig.init::<T>(QpConfig::default());
        qp.post_recv(1, rig.buffer(b"held")).unwrap();
        let silent = interpose::on_modify(|_, _, _| 0);
        let qp = qp.into_reset().unwrap_err().into_qp();
        rig.assert_quiet();
        drop((silent, qp));
        assert_eq!(rig.next().tag(), 1);
    }
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn a_stale_completion_is_never_matched_to_a_new_request() {
    fn check<T: Link>() {
        for reuse_the_qp in [true, false] {
            let mut rig = Rig::new();
            let seen = Shared::new(RefCell::new(Vec::new()));
            let log = seen.clone();
            let spy = interpose::on_poll(move |completions| {
                log.borrow_mut().extend(completions.iter().copied())
            });
            let (mut a, mut b) = rig.pair_of::<T>();
            rig.assert_delivers(&mut a, &mut b);
            drop((spy, a));

            let old = b.into_reset().unwrap();
            assert!(rig.cq.poll().unwrap().is_none());
            let mut fresh =
                if reuse_the_qp { old.into_init().unwrap() } else { rig.init(QpConfig::default()) };
            let mut other = rig.init::<T>(QpConfig::default());
            fresh.post_recv(7, rig.buffer(b"waiting")).unwrap();
            other.post_recv(8, rig.buffer(b"waiting")).unwrap();

            // Even with the numbers of the new queue pairs, as after a driver reused them.
            let renumbered = |&wc: &interpose::c::ibv_wc| {
                [fresh.qp_num(), other.qp_num()].map(|qp_num| interpose::c::ibv_wc { qp_num, ..wc })
            };
            let mut stale: Vec<_> = seen.borrow().iter().flat_map(renumbered).collect();
            let _replay = interpose::on_poll(move |completions| completions.append(&mut stale));
            rig.assert_quiet();
            assert_eq!((fresh.pending_receives(), other.pending_receives()), (1, 1));
        }
    }
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn a_number_is_not_reused_while_a_completion_could_carry_it() {
    needs!(Verbs);
    fn check<T: Link>() {
        for is_busy in [false, true] {
            let mut rig = Rig::new();
            // The poller learns of a queue at its first completion.
            let (mut peer, mut old) = rig.pair_of::<T>();
            rig.assert_delivers(&mut peer, &mut old);
            if is_busy {
                old.post_recv(1, ()).unwrap();
            }
            let number = old.qp_num();
            drop(old);
            let gets_the_number = |rig: &Rig| {
                let mut offer = Some(number);
                let _reuse =
                    interpose::on_qp_number(move |new| *new = offer.take().unwrap_or(*new));
                rig.pd.create_raw_qp::<T>(&rig.cq, QpConfig::default()).unwrap().qp_num() == number
            };
            assert_eq!(gets_the_number(&rig), !is_busy);
            process::eventually(|| {
                while rig.cq.poll().unwrap().is_some() {}
                gets_the_number(&rig).then_some(()).ok_or("the number is still held".into())
            });
        }
    }
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn handles_cross_threads() {
    fn shared<T: Send + Sync + 'static>() {}
    shared::<(Device, Pd, Cq, CqHandle, CompletionChannel, Events, Srq, Qp<Rts>, AnyQp<Ud>)>();
    shared::<(Buffer, Pool, Region<Exposed>, Memory, Completion, AddressHandle)>();
    shared::<(Error, TransitionError, Refused<Buffer>)>();
    let buffer = Rig::new().buffer(b"outlives its device");
    assert_eq!(std::thread::spawn(move || buffer.to_vec()).join().unwrap(), b"outlives its device");
}

#[test]
fn results_stay_in_order_across_a_reset() {
    fn check<T: Link>() {
        for was_polled_before in [false, true] {
            let (mut rig, far) = (Rig::new(), Rig::new());
            let peer = || far.init::<T>(QpConfig::default());
            let (mut first_peer, mut qp) = connect(peer(), rig.init::<T>(QpConfig::default()));
            if was_polled_before {
                qp.post_recv(0, ()).unwrap();
                first_peer.post(0, way(&first_peer, &qp).send(())).unwrap();
                rig.succeed::<1>();
            }
            qp.post_recv(1, ()).unwrap();
            let mut qp = qp.into_reset().unwrap().into_init().unwrap();
            qp.post_recv(2, ()).unwrap();
            let (mut peer, mut qp) = connect(peer(), qp.into_reset().unwrap().into_init().unwrap());
            qp.post_recv(3, ()).unwrap();
            peer.post(0, way(&peer, &qp).send(())).unwrap();
            peer.wait_for_sends(&mut { far.cq }, PATIENCE).unwrap();

            let results =
                [(); 3].map(|()| rig.next()).map(|done| (done.tag(), done.result().is_ok()));
            assert_eq!(results, [(1, false), (2, false), (3, true)]);
        }
    }
    // The devices without RC refuse a RESET while a request has no result.
    needs!(Rc);
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn an_exactly_sized_cq_has_room_for_init_while_another_thread_drops_queue_pairs() {
    let rig = Rig::with_capacity(128);
    let mut qp = rig.init::<Ud>(QpConfig::default());
    let (pd, cq) = (rig.pd.clone(), rig.cq.handle());
    let dropper = std::thread::spawn(move || {
        let create = || pd.create_qp::<Ud>(&cq, QpConfig::default()).unwrap().into_init().unwrap();
        (0..setting("QPAIR_RACE_ROUNDS", 40)).for_each(|_| drop(create()));
    });
    while !dropper.is_finished() {
        qp = qp.into_reset().unwrap().into_init().unwrap();
    }
    dropper.join().unwrap();

    // The same with the other thread held inside the destroy, where its share is changing hands.
    let (other, mut qp) = (rig.init::<Ud>(QpConfig::default()), Some(qp));
    let outcome = Shared::new(RefCell::new(None));
    let report = outcome.clone();
    let _meanwhile = interpose::on_call(move |name| {
        if let Some(qp) = qp.take_if(|_| name == "ibv_destroy_qp") {
            let again = std::thread::spawn(|| qp.into_reset()?.into_init());
            report.replace(Some(again.join().unwrap()));
        }
        None
    });
    drop(other);
    outcome.take().unwrap().unwrap();
}
