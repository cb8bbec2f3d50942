//! What libmlx5 would clean up for its callers: old completions, and a forked child's copies.

use std::panic::{AssertUnwindSafe, catch_unwind};

use qpair::*;

use super::{STEPPED, card, drain, looped, rig_of, with_settings};
use crate::support::*;

/// Posts `count` messages to itself, whose tags start at `first`. Each holds its receive's tag.
fn exchange(rig: &Rig, qp: &mut Qp<Rts>, first: u64, count: u64) {
    for tag in (first..).step_by(2).take(count as usize) {
        qp.post_recv(tag, rig.pd.alloc(8).unwrap()).unwrap();
        qp.post_send(tag + 1, rig.buffer(&tag.to_ne_bytes())).unwrap();
    }
}

/// The tags of the results that are ready, in order, each with whether it was carried out.
fn outcomes(rig: &mut Rig) -> Vec<(u64, bool)> {
    let outcome = |done: &Completion| {
        match done.result() {
            Ok(_) => assert_eq!(bytes(done), (done.tag() & !1).to_ne_bytes()),
            Err(error) => assert_eq!(error.status(), Status::Discarded),
        }
        (done.tag(), done.result().is_ok())
    };
    let mut all: Vec<_> = drain(&mut rig.cq).iter().map(outcome).collect();
    all.sort();
    all
}

/// Each life has the same QP number and the same counters.
#[test]
fn completions_of_earlier_lives_never_complete_a_later_request() {
    needs!(StrictMlx5);
    with_settings(STEPPED, &[""], || {
        let mut rig = rig_of(Backend::Mlx5, 64);
        let config = QpConfig::default().send_depth(4).recv_depth(4);
        let mut qp = looped::<Rc>(rig.init(config));
        // Each digit of a plan says how many of a life's two messages the card carries out. All
        // share one CQ, so that their completions lie across the end of its ring too.
        for (lives, plan) in (1..=4).flat_map(|n| (0..3u64.pow(n)).map(move |plan| (n, plan))) {
            let mut expected = Vec::new();
            for life in 0..lives {
                let done = plan / 3u64.pow(life) % 3;
                let first = 4 * u64::from(life);
                exchange(&rig, &mut qp, first, done);
                card::step();
                exchange(&rig, &mut qp, first + 2 * done, 2 - done);
                expected.extend((0..4).map(|index| (first + index, index < 2 * done)));
                qp = looped(qp.into_reset().unwrap().into_init().unwrap());
            }
            exchange(&rig, &mut qp, 100, 2);
            let later = (100..104).map(|tag| (tag, true));
            if plan % 2 == 0 {
                assert_eq!(outcomes(&mut rig), std::mem::take(&mut expected), "plan {plan}");
            }
            card::step();
            expected.extend(later);
            assert_eq!(outcomes(&mut rig), expected, "plan {plan}");
            qp = looped(qp.into_reset().unwrap().into_init().unwrap());
        }
    });
}

/// A card should write none after a RESET. If one does, it must not free a later request's memory.
#[test]
fn a_completion_between_two_lives_belongs_to_neither() {
    needs!(StrictMlx5);
    with_settings(STEPPED, &[""], || {
        let mut rig = rig_of(Backend::Mlx5, 64);
        let mut qp = looped::<Rc>(rig.init(QpConfig::default()));
        exchange(&rig, &mut qp, 0, 1);
        card::step();
        assert_eq!(outcomes(&mut rig), [(0, true), (1, true)]);
        let qp = qp.into_reset().unwrap();
        let ring = card::CqRing::of(&rig.cq);
        (0..2).for_each(|number| ring.forge(2 + number, ring.completion(number)));
        let mut qp = looped(qp.into_init().unwrap());
        exchange(&rig, &mut qp, 2, 1);
        assert_eq!(outcomes(&mut rig), []);
        assert_eq!(ring.consumer_index(), 4);
    });
}

/// libmlx5 would have made room in the CQ at each RESET.
#[test]
fn completions_of_earlier_lives_cannot_overrun_the_cq() {
    needs!(StrictMlx5);
    with_settings(STEPPED, &[""], || {
        let mut rig = rig_of(Backend::Mlx5, 24);
        let config = QpConfig::default().send_depth(4).recv_depth(4);
        let mut qp = rig.pd.create_qp::<Rc>(&rig.cq, config).unwrap();
        let mut count = 0;
        let refusal = loop {
            let mut ready = match qp.into_init() {
                Ok(qp) => looped(qp),
                Err(refusal) => break refusal,
            };
            assert!(count < 1000, "the CQ cannot hold so many");
            exchange(&rig, &mut ready, count, 4);
            card::step();
            count += 8;
            qp = ready.into_reset().unwrap();
        };
        assert_eq!(refusal.kind(), ErrorKind::CqTooSmall);
        assert_eq!(outcomes(&mut rig), Vec::from_iter((0..count).map(|tag| (tag, true))));
        refusal.into_qp().downcast::<Reset>().unwrap().into_init().unwrap();
    });
}

#[test]
fn a_forked_child_is_refused_and_its_drops_leave_the_parent_alone() {
    needs!(StrictMlx5);
    with_settings(STEPPED, &[""], || {
        let mut rig = rig_of(Backend::Mlx5, 256);
        let mut qp = looped::<Rc>(rig.init(QpConfig::default()));
        let mut srq = rig.pd.create_srq::<Rc>(SrqConfig::new(4)).unwrap();
        let mut sharing = looped::<Rc>(rig.init(QpConfig::default().srq(&srq)));
        let room = rig.buffer(&[0; 8]);
        exchange(&rig, &mut qp, 0, 2);
        card::step();
        // The other three are then fetched, and not yet given.
        let first = rig.next().tag();

        // SAFETY: this test has a process to itself, whose other threads only wait.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let outcome = catch_unwind(AssertUnwindSafe(move || {
                let forked = PostError::Forked;
                assert_eq!(*qp.post_send(9, b"child").unwrap_err().reason(), forked);
                assert_eq!(*qp.post_recv(9, ()).unwrap_err().reason(), forked);
                assert_eq!(*srq.post_recv(9, room).unwrap_err().reason(), forked);
                assert_eq!(
                    *qp.send_batch().push(9, Request::send(())).unwrap_err().reason(),
                    forked
                );
                assert_mentions(&rig.cq.poll().unwrap_err(), &["fork"]);
                assert_mentions(&rig.cq.arm().unwrap_err(), &["fork"]);
                assert_mentions(&qp.into_reset().unwrap_err(), &["fork"]);
                drop((sharing, srq, rig));

                let mut rig = rig_of(Backend::Mlx5, 64);
                let mut own = looped::<Rc>(rig.init(QpConfig::default()));
                exchange(&rig, &mut own, 0, 1);
                card::step();
                assert_eq!(outcomes(&mut rig), [(0, true), (1, true)]);
            }));
            // SAFETY: it ends the child without returning into the test harness.
            unsafe { libc::_exit(outcome.is_err().into()) };
        }
        let mut status = -1;
        // SAFETY: `status` is writable.
        assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
        assert_eq!(status, 0, "the child failed");

        exchange(&rig, &mut qp, 4, 1);
        srq.post_recv(6, room).unwrap();
        sharing.post_send(7, rig.buffer(&6u64.to_ne_bytes())).unwrap();
        card::step();
        let rest = (0..8).filter(|&tag| tag != first).map(|tag| (tag, true));
        assert_eq!(outcomes(&mut rig), Vec::from_iter(rest));
    });
}
