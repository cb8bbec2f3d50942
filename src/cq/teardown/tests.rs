//! The schedule against a model of a card, with every habit, and no device or clock.
//!
//! The model knows what no poller can: which completions are in the CQ, and which are yet to come.
//! Each step that the schedule takes is held against that.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::schedule::{Schedule, Subject};
use super::stage::{Flush, Step, TeardownHabits};
use super::sweeps::Polled;
use crate::device::{Hiding, OrphanedCompletion};

const PATIENCE: Duration = Duration::from_millis(20);
const QPS: usize = 4;
const DEPTH: u64 = 3;
/// Room for those queue pairs, and for one that only makes traffic.
const CAPACITY: u32 = (QPS as u32 + 1) * DEPTH as u32;
const TRAFFIC: usize = usize::MAX;

/// When the card flushes the requests of a queue pair in ERR.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Flushes {
    AtOnce,
    After(Duration),
    AtDestroy,
    Never,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Life {
    #[default]
    Live,
    Stopped(Instant),
    Destroyed,
    Leaked,
}

#[derive(Clone, Default)]
struct Qp {
    life: Life,
    /// Requests that the card has, and those that have no result.
    unflushed: u64,
    unfinished: u64,
    is_number_free: bool,
}

struct Card {
    habits: TeardownHabits,
    flushes: Flushes,
    qps: Vec<Qp>,
    /// Each completion, as the index of its queue pair.
    cq: VecDeque<usize>,
    has_traffic: bool,
    has_witness: bool,
    can_make_witness: bool,
    /// With `Hiding::Anywhere`: whether the orphans' part of the CQ has a queue pair.
    is_part_in_use: bool,
    /// Whether each queue pair's other CQ is polled, and those that wait for it.
    is_other_cq_polled: [bool; QPS],
    let_go: Vec<usize>,
    /// The queue pairs that were destroyed since the poller last looked.
    gone: Vec<usize>,
}

struct Remains {
    card: Rc<RefCell<Card>>,
    qp: usize,
    may_leave_orphans: bool,
}

impl Subject for Remains {
    fn flush(&self) -> Flush {
        if self.card.borrow().qps[self.qp].unfinished > 0 {
            Flush::Outstanding
        } else {
            Flush::Ended
        }
    }

    fn may_leave_orphans(&self) -> bool {
        self.may_leave_orphans
    }
}

impl Card {
    fn flush(&mut self, qp: usize) {
        let count = std::mem::take(&mut self.qps[qp].unflushed);
        self.cq.extend((0..count).map(|_| qp));
        assert!(self.cq.len() <= CAPACITY as usize);
    }

    fn run(&mut self, now: Instant) {
        for qp in 0..QPS {
            let Life::Stopped(since) = self.qps[qp].life else { continue };
            match self.flushes {
                Flushes::AtOnce => self.flush(qp),
                Flushes::After(delay) if now - since >= delay => self.flush(qp),
                _ => {}
            }
        }
        while self.has_traffic
            && self.cq.iter().filter(|&&qp| qp == TRAFFIC).count() < DEPTH as usize
        {
            self.cq.push_back(TRAFFIC);
        }
    }

    fn destroy(&mut self, qp: usize) {
        if self.flushes == Flushes::AtDestroy {
            self.flush(qp);
        }
        self.qps[qp].life = Life::Destroyed;
        self.qps[qp].unflushed = 0;
        self.gone.push(qp);
    }

    fn destroy_those_let_go(&mut self) {
        for qp in std::mem::take(&mut self.let_go) {
            if self.is_other_cq_polled[qp] { self.destroy(qp) } else { self.let_go.push(qp) }
        }
    }

    fn is_orphan(&self, qp: usize) -> bool {
        qp != TRAFFIC && self.qps[qp].life == Life::Destroyed
    }

    fn is_visible(&self, qp: usize) -> bool {
        let has_qp = self.has_traffic
            || self.has_witness
            || self.qps.iter().any(|qp| qp.life != Life::Destroyed);
        match self.habits.hiding {
            Hiding::Never => true,
            Hiding::BehindOtherParts => {
                !self.is_orphan(qp) || self.is_part_in_use || !self.cq.contains(&TRAFFIC)
            }
            Hiding::WithoutQueuePairs => has_qp,
            Hiding::Anywhere => !self.is_orphan(qp) || has_qp && self.is_part_in_use,
        }
    }

    /// Takes one completion, and the orphans before it.
    fn poll(&mut self) -> Polled {
        let mut orphans = 0;
        while let Some(position) = self.cq.iter().position(|&qp| self.is_visible(qp)) {
            let qp = self.cq.remove(position).unwrap();
            assert!(qp == TRAFFIC || !self.qps[qp].is_number_free, "a new QP could have taken it");
            match self.habits.orphans {
                OrphanedCompletion::FailsThePoll if self.is_orphan(qp) => orphans += 1,
                OrphanedCompletion::ReadsFreedMemory if self.is_orphan(qp) => panic!("it crashed"),
                _ => {
                    if qp != TRAFFIC {
                        let left = &mut self.qps[qp].unfinished;
                        *left = left.checked_sub(1).expect("a request has one result");
                    }
                    return Polled { completions: Some(1), orphans, has_witness: self.has_witness };
                }
            }
        }
        Polled { completions: Some(0), orphans, has_witness: self.has_witness }
    }

    fn act(&mut self, step: Step, qp: usize) {
        match step {
            Step::LetGo => self.let_go.push(qp),
            Step::Leak => self.qps[qp].life = Life::Leaked,
            Step::Reveal => self.has_witness |= self.can_make_witness,
            Step::Discard | Step::Finish => {
                assert_eq!(self.qps[qp].life, Life::Destroyed, "the card may still use the memory");
                self.qps[qp].unfinished = 0;
                self.qps[qp].is_number_free = step == Step::Finish;
                assert!(step == Step::Discard || !self.cq.contains(&qp), "its number is in the CQ");
            }
        }
    }
}

struct Poller {
    card: Rc<RefCell<Card>>,
    schedule: Schedule<Remains>,
    now: Instant,
    /// Which queue pairs were drained before their destroy.
    drained: [bool; QPS],
}

impl Poller {
    fn new(habits: TeardownHabits, flushes: Flushes, requests: [u64; QPS]) -> Self {
        let qp = |count| Qp { unflushed: count, unfinished: count, ..Qp::default() };
        let card = Card {
            habits,
            flushes,
            qps: requests.map(qp).into(),
            cq: VecDeque::new(),
            has_traffic: false,
            has_witness: false,
            can_make_witness: true,
            is_part_in_use: true,
            is_other_cq_polled: [true; QPS],
            let_go: Vec::new(),
            gone: Vec::new(),
        };
        let mut schedule = Schedule::new(habits);
        schedule.set_capacity(CAPACITY);
        Self { card: Rc::new(card.into()), schedule, now: Instant::now(), drained: [false; QPS] }
    }

    fn remains(&self, qp: usize) -> Remains {
        let fails = self.schedule.habits().orphans == OrphanedCompletion::FailsThePoll;
        Remains { card: self.card.clone(), qp, may_leave_orphans: fails && self.drained[qp] }
    }

    fn drop_qp(&mut self, qp: usize) {
        let Qp { life: Life::Live, unfinished, .. } = self.card.borrow().qps[qp] else { return };
        if !self.schedule.habits().must_drain(true, unfinished > 0) {
            return self.card.borrow_mut().destroy(qp);
        }
        self.card.borrow_mut().qps[qp].life = Life::Stopped(self.now);
        self.drained[qp] = true;
        self.schedule.add_stopped(self.remains(qp));
    }

    /// The card may write at any moment, and so does between the poll and the steps too.
    fn poll(&mut self) {
        let act = |step, remains: &mut Remains| remains.card.borrow_mut().act(step, remains.qp);
        let gone = std::mem::take(&mut self.card.borrow_mut().gone);
        for qp in gone {
            let unfinished = self.card.borrow().qps[qp].unfinished;
            self.schedule.add_gone(self.remains(qp), unfinished);
        }
        if self.schedule.is_look_due(self.now) {
            self.schedule.look(self.now, act);
        }
        let polled = self.card.borrow_mut().poll();
        self.schedule.note(polled);
        self.card.borrow_mut().run(self.now);
        while self.schedule.advance_swept(self.now, act).is_some() {}
        self.card.borrow_mut().destroy_those_let_go();
        self.card.borrow_mut().has_witness &= self.schedule.needs_proof();
    }

    fn drop_all_and_settle(&mut self) {
        self.card.borrow_mut().is_other_cq_polled = [true; QPS];
        (0..QPS).for_each(|qp| self.drop_qp(qp));
        for _ in 0..40 * CAPACITY {
            self.now += Duration::from_millis(3);
            self.poll();
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Event {
    Drop(usize),
    Poll,
    Pass(Duration),
    Traffic(bool),
    CanMakeWitness(bool),
    PartInUse(bool),
    OtherCqPolled(usize, bool),
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let event = prop_oneof![
        2 => (0..QPS).prop_map(Event::Drop),
        12 => Just(Event::Poll),
        4 => prop::sample::select(vec![1, 7, 25, 150]).prop_map(|ms| Event::Pass(Duration::from_millis(ms))),
        1 => any::<bool>().prop_map(Event::Traffic),
        1 => any::<bool>().prop_map(Event::CanMakeWitness),
        1 => any::<bool>().prop_map(Event::PartInUse),
        2 => (0..QPS, any::<bool>()).prop_map(|(qp, is)| Event::OtherCqPolled(qp, is)),
    ];
    prop::collection::vec(event, 0..120)
}

fn all_habits() -> Vec<(TeardownHabits, Flushes)> {
    use OrphanedCompletion::*;
    let drivers = [
        (Harmless, Hiding::Never),
        (ReadsFreedMemory, Hiding::Never),
        (FailsThePoll, Hiding::Never),
        (FailsThePoll, Hiding::WithoutQueuePairs),
        (FailsThePoll, Hiding::BehindOtherParts),
        (FailsThePoll, Hiding::Anywhere),
    ];
    let flushes = [
        Flushes::AtOnce,
        Flushes::After(PATIENCE / 2),
        Flushes::After(PATIENCE),
        Flushes::After(PATIENCE * 5),
        Flushes::AtDestroy,
        Flushes::Never,
    ];
    let habits =
        drivers.map(|(orphans, hiding)| TeardownHabits { orphans, hiding, patience: PATIENCE });
    habits.into_iter().flat_map(|habits| flushes.map(|flushes| (habits, flushes))).collect()
}

fn play(
    habits: TeardownHabits,
    flushes: Flushes,
    requests: [u64; QPS],
    events: &[Event],
) -> Poller {
    let mut poller = Poller::new(habits, flushes, requests);
    for &event in events {
        match event {
            Event::Drop(qp) => poller.drop_qp(qp),
            Event::Poll => poller.poll(),
            Event::Pass(time) => poller.now += time,
            Event::Traffic(is_on) => poller.card.borrow_mut().has_traffic = is_on,
            Event::CanMakeWitness(can) => poller.card.borrow_mut().can_make_witness = can,
            Event::OtherCqPolled(qp, is) => poller.card.borrow_mut().is_other_cq_polled[qp] = is,
            Event::PartInUse(is) => poller.card.borrow_mut().is_part_in_use = is,
        }
    }
    poller
}

#[test]
fn the_orphans_of_one_queue_pair_prove_nothing_about_another() {
    let orphans = OrphanedCompletion::FailsThePoll;
    let habits = TeardownHabits { orphans, hiding: Hiding::WithoutQueuePairs, patience: PATIENCE };
    let settle = [Event::Poll, Event::Pass(PATIENCE * 20)].repeat(6);
    let drops = [
        Event::OtherCqPolled(0, false),
        Event::Drop(0),
        Event::Drop(1),
        Event::Drop(2),
        Event::Drop(3),
    ];
    let mut poller =
        play(habits, Flushes::AtDestroy, [DEPTH, DEPTH, 0, 0], &[&drops[..], &settle].concat());
    assert!(poller.card.borrow().qps[1].is_number_free);
    poller.drop_all_and_settle();
    assert!(poller.card.borrow().qps[0].is_number_free);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn nothing_is_used_again_without_proof_and_all_is_given_back_with_it(
        requests in prop::array::uniform4(0..=DEPTH),
        events in events(),
    ) {
        for (habits, flushes) in all_habits() {
            let mut poller = play(habits, flushes, requests, &events);
            poller.card.borrow_mut().can_make_witness = true;
            poller.card.borrow_mut().is_part_in_use = true;
            poller.drop_all_and_settle();

            let is_flushed_in_error = !matches!(flushes, Flushes::AtDestroy | Flushes::Never);
            let can_destroy =
                is_flushed_in_error || habits.orphans != OrphanedCompletion::ReadsFreedMemory;
            // There only their count proves that all orphans are gone, and one that never came spoils it.
            let is_busy = poller.card.borrow().has_traffic;
            let can_prove = !(habits.hiding == Hiding::Anywhere || habits.hiding == Hiding::BehindOtherParts && is_busy)
                || matches!(flushes, Flushes::AtOnce | Flushes::AtDestroy);
            for (qp, requests) in poller.card.borrow().qps.iter().zip(requests) {
                let is_destroyed = can_destroy || requests == 0;
                assert_eq!(qp.life == Life::Destroyed, is_destroyed, "{habits:?} {flushes:?}");
                assert_eq!(qp.unfinished == 0, is_destroyed, "{habits:?} {flushes:?}");
                assert!(qp.is_number_free || !is_destroyed || !can_prove, "{habits:?} {flushes:?}");
            }
            if can_destroy && can_prove {
                assert!(poller.schedule.is_empty() && !poller.card.borrow().has_witness);
            }
        }
    }

    #[test]
    fn a_dropped_cq_waits_for_nothing_without_end(
        requests in prop::array::uniform4(0..=DEPTH),
        events in events(),
    ) {
        for (habits, flushes) in all_habits() {
            let mut poller = play(habits, flushes, requests, &events);
            poller.schedule.abandon(PATIENCE);
            poller.drop_all_and_settle();
            assert!(!poller.schedule.is_busy(), "{habits:?} {flushes:?}");
            for qp in &poller.card.borrow().qps {
                let may_leak = habits.orphans == OrphanedCompletion::ReadsFreedMemory;
                assert!(qp.life == Life::Destroyed && qp.unfinished == 0 || may_leak && qp.life == Life::Leaked);
            }
        }
    }
}
