//! Nothing that a dropped queue pair leaves in libefa's CQs reaches a new one.

use std::thread;
use std::time::Instant;

use qpair::*;

use crate::support::*;

const DEPTH: u32 = 4;

/// Runs `body` in a process of its own on each kind of simulated card. That has all the card's queue
/// pairs, and gives each number out again at once.
fn on_each_card(body: impl Fn()) {
    if facts().in_kernel || process::is_rerun() {
        return body();
    }
    for flush in ["destroy", "error"] {
        for numbers in ["same", "changing"] {
            let card = [("QPAIR_SIM_EFA_FLUSH", flush), ("QPAIR_SIM_EFA_QP_NUMBERS", numbers)];
            process::rerun(|test| test.envs(card).env("QPAIR_SIM_FABRIC", ""));
        }
    }
}

/// The card as it is, and as the first generation, any of whose CQs can hide completions.
fn rigs() -> [Rig; 2] {
    let plain = Rig::with_capacity(4096);
    let _first = interpose::on_device(|attr| attr.vendor_part_id = 0xefa0);
    [plain, Rig::with_capacity(4096)]
}

fn shallow() -> QpConfig {
    QpConfig::default().send_depth(DEPTH).recv_depth(DEPTH)
}

fn post_receives(qp: &mut Qp<Rts, Ud>, first_tag: u64) {
    for tag in first_tag..first_tag + u64::from(DEPTH) {
        qp.post_recv(tag, qp.pd().alloc(8).unwrap()).unwrap();
    }
}

#[track_caller]
fn assert_swept_back(cq: &mut Cq, count: u64) {
    let mut tags: Vec<u64> = (0..count)
        .map(|_| cq.wait(PATIENCE).unwrap())
        .map(|done| {
            assert!(status(&done).is_flush() && done.buffer().is_some(), "{done:?}");
            done.tag()
        })
        .collect();
    tags.sort();
    assert!(tags.into_iter().eq(0..count));
}

#[track_caller]
fn assert_room_comes_by_polling(rig: &mut Rig, count: usize) {
    let start = Instant::now();
    let mut made = Vec::new();
    while made.len() < count {
        match rig.pd.create_qp::<Ud>(&rig.cq, shallow()) {
            Ok(qp) => made.push(qp),
            Err(full) => {
                assert_mentions(&full, &["max_qp", "polled"]);
                assert!(start.elapsed() < PATIENCE, "{full}");
                rig.assert_quiet();
            }
        }
    }
}

/// `qp` has receives from the tag 100 on, and completes all its requests on `cq`.
#[track_caller]
fn assert_receives_are_live(qp: &mut Qp<Rts, Ud>, cq: &mut Cq) {
    assert!(cq.poll().unwrap().is_none());
    let itself = qp.address_handle(&qp.endpoint()).unwrap();
    for tag in 100..100 + u64::from(DEPTH) {
        qp.post_send_to(0, &tag.to_be_bytes(), &itself).unwrap();
        let received = &super::results(cq, 2)[1];
        received.result().unwrap();
        assert_eq!((received.tag(), bytes(received)), (tag, &tag.to_be_bytes()[..]));
    }
}

#[test]
fn the_successor_of_a_cqs_only_queue_pair_gets_none_of_its_completions() {
    needs!(Srd);
    on_each_card(|| {
        for mut rig in rigs() {
            for has_receives in [true, false] {
                let mut first = rig.datagram(shallow());
                post_receives(&mut first, 0);
                drop(first);
                assert_swept_back(&mut rig.cq, DEPTH.into());
                assert!(rig.cq.poll().unwrap().is_none());

                let mut next = rig.datagram(shallow());
                if !has_receives {
                    assert!(rig.cq.poll().unwrap().is_none());
                }
                post_receives(&mut next, 100);
                assert_receives_are_live(&mut next, &mut rig.cq);
            }
        }
    });
}

/// libefa has one table of queue pairs for all CQs.
#[test]
fn a_successor_on_another_cq_is_safe_when_the_first_cq_is_used_again() {
    needs!(Srd);
    on_each_card(|| {
        for mut rig in rigs() {
            let mut receive_cq = rig.device.create_cq(64).unwrap();
            let mut first = rig.datagram(shallow().recv_cq(&receive_cq));
            post_receives(&mut first, 0);
            drop(first);
            thread::scope(|scope| {
                let poller = scope.spawn(|| assert_swept_back(&mut receive_cq, DEPTH.into()));
                while !poller.is_finished() {
                    assert!(rig.cq.poll().unwrap().is_none());
                }
            });

            let mut next = rig.datagram(shallow());
            post_receives(&mut next, 100);
            let _revealing = rig.pd.create_qp::<Ud>(&receive_cq, shallow()).unwrap();
            assert!(receive_cq.poll().unwrap().is_none());
            assert_receives_are_live(&mut next, &mut rig.cq);
        }
    });
}

#[test]
fn two_hundred_busy_queue_pairs_are_dropped_and_made_again() {
    needs!(Srd);
    on_each_card(|| {
        for mut rig in rigs() {
            for _ in 0..2 {
                let mut all: Vec<_> = (0..200).map(|_| rig.datagram(shallow())).collect();
                (0..).zip(&mut all).for_each(|(n, qp)| post_receives(qp, n * u64::from(DEPTH)));
                drop(all);
                assert_swept_back(&mut rig.cq, 200 * u64::from(DEPTH));
                // Where they flush in ERR, their results come before their destruction.
                assert_room_comes_by_polling(&mut rig, 200);
            }
            let mut last = rig.datagram(shallow());
            post_receives(&mut last, 100);
            assert_receives_are_live(&mut last, &mut rig.cq);
        }
    });
}

#[test]
fn two_hundred_idle_queue_pairs_are_dropped_and_made_again_while_the_poller_sleeps() {
    needs!(Srd);
    on_each_card(|| {
        let Rig { pd, mut cq, .. } = Rig::with_capacity(4096);
        let handle = cq.handle();
        let make = |_| {
            let qp = pd.create_qp::<Ud>(&handle, shallow()).unwrap().into_init().unwrap();
            let mut qp = qp.into_rtr().unwrap().into_rts().unwrap();
            qp.post_send_to(0, b"used", &qp.address_handle(&qp.endpoint()).unwrap()).unwrap();
            qp
        };
        let poller = thread::spawn(move || (0..400).for_each(|_| drop(cq.wait(PATIENCE).unwrap())));
        let all: Vec<_> = (0..200).map(make).collect();
        let start = Instant::now();
        while all.iter().any(|qp| qp.pending_sends() > 0) {
            assert!(start.elapsed() < PATIENCE);
            thread::yield_now();
        }
        thread::sleep(BRIEFLY);
        drop(all);
        let _again: Vec<_> = (0..200).map(make).collect();
        poller.join().unwrap();
    });
}
