//! The teardowns of one CQ, kept so that a poll looks only at those that can move.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::stage::{Flush, Seen, Stage, Step, TeardownHabits};
use super::sweeps::{Polled, Sweeps};

/// How often a poller looks for the end of a flush, which wakes no sleeper.
pub(in crate::cq) const TICK: Duration = Duration::from_millis(2);

/// The same for teardowns that may wait for ever.
const SLOW_TICK: Duration = Duration::from_millis(200);

/// How many waiting teardowns one look takes.
const PER_LOOK: usize = 256;

/// What a teardown is about. Its stage says when to act, and this how.
pub(super) trait Subject {
    fn flush(&self) -> Flush;

    /// Whether the poll could meet completions of the queue pair after its destroy.
    fn may_leave_orphans(&self) -> bool;
}

struct Teardown<S> {
    stage: Stage,
    subject: S,
}

pub(super) struct Schedule<S> {
    habits: TeardownHabits,
    sweeps: Sweeps,
    is_abandoned: bool,
    /// Those that wait for time or the device, and take turns to be looked at.
    flushing: VecDeque<Teardown<S>>,
    parked: VecDeque<Teardown<S>>,
    looked_at: Option<Instant>,
    /// Those that wait for a sweep, in the order in which it will have passed them.
    draining: VecDeque<Teardown<S>>,
    sweeping: VecDeque<Teardown<S>>,
    /// How many wait for a proof.
    unproved: usize,
}

impl<S: Subject> Schedule<S> {
    pub fn new(habits: TeardownHabits) -> Self {
        Self {
            habits,
            sweeps: Sweeps::default(),
            is_abandoned: false,
            flushing: VecDeque::new(),
            parked: VecDeque::new(),
            looked_at: None,
            draining: VecDeque::new(),
            sweeping: VecDeque::new(),
            unproved: 0,
        }
    }

    pub fn habits(&self) -> TeardownHabits {
        self.habits
    }

    pub fn set_capacity(&mut self, capacity: u32) {
        self.sweeps.capacity = capacity;
    }

    /// From now on nothing waits for ever, and a flush gets only `patience`.
    pub fn abandon(&mut self, patience: Duration) {
        self.is_abandoned = true;
        self.habits.patience = patience;
        self.looked_at = None;
    }

    pub fn is_empty(&self) -> bool {
        self.tick().is_none()
    }

    /// Whether it takes more polls to finish what can be finished.
    pub fn is_busy(&self) -> bool {
        let is_overdue = |teardown: &Teardown<S>| teardown.stage == Stage::Overdue;
        self.tick() == Some(TICK) || self.parked.iter().any(is_overdue)
    }

    pub fn is_flushing(&self) -> bool {
        !self.flushing.is_empty()
    }

    pub fn needs_proof(&self) -> bool {
        self.unproved > 0
    }

    /// How soon it must be given another poll.
    pub fn tick(&self) -> Option<Duration> {
        if self.flushing.len() + self.draining.len() + self.sweeping.len() > 0 {
            return Some(TICK);
        }
        (!self.parked.is_empty()).then_some(SLOW_TICK)
    }

    /// For a queue pair in ERR.
    pub fn add_stopped(&mut self, subject: S) {
        self.file(Teardown { stage: Stage::stopped(), subject });
        self.looked_at = None;
    }

    /// For one that was reset or destroyed, with so many work requests that have had no completion.
    /// No completion may be fetched and not yet matched.
    pub fn add_gone(&mut self, subject: S, unfinished: u64) {
        if subject.may_leave_orphans() {
            self.sweeps.report_orphans(unfinished);
            self.unproved += 1;
        }
        let stage = Stage::gone(&self.sweeps, subject.may_leave_orphans() && unfinished > 0);
        self.file(Teardown { stage, subject });
    }

    pub fn note(&mut self, poll: Polled) {
        self.sweeps.note(poll, self.habits.hiding);
    }

    /// Whether `look` would do anything.
    pub fn is_look_due(&self, now: Instant) -> bool {
        let pause = if self.is_flushing() || self.is_abandoned { TICK } else { SLOW_TICK } / 2;
        self.flushing.len() + self.parked.len() > 0
            && self.looked_at.is_none_or(|at| now - at >= pause)
    }

    /// Advances some of those that wait for time or the device.
    pub fn look(&mut self, now: Instant, mut act: impl FnMut(Step, &mut S)) {
        self.looked_at = Some(now);
        for _ in 0..self.flushing.len().min(PER_LOOK) {
            let Some(teardown) = self.flushing.pop_front() else { break };
            self.advance(teardown, now, &mut act);
        }
        for _ in 0..self.parked.len().min(PER_LOOK) {
            let Some(teardown) = self.parked.pop_front() else { break };
            self.advance(teardown, now, &mut act);
        }
    }

    /// Advances one that a sweep has passed, if there is one. Those that bring results go first.
    /// No completion may be fetched and not yet matched.
    pub fn advance_swept(
        &mut self,
        now: Instant,
        mut act: impl FnMut(Step, &mut S),
    ) -> Option<Step> {
        let is_swept = |teardown: &Teardown<S>| match teardown.stage {
            Stage::Draining { until }
            | Stage::Sweeping { until, .. }
            | Stage::Revealing { until, .. } => self.sweeps.has_swept(until),
            _ => false,
        };
        let lists = [&mut self.sweeping, &mut self.draining];
        let teardown =
            lists.into_iter().find(|list| list.front().is_some_and(is_swept))?.pop_front()?;
        self.advance(teardown, now, &mut act)
    }

    fn advance(
        &mut self,
        mut teardown: Teardown<S>,
        now: Instant,
        act: &mut impl FnMut(Step, &mut S),
    ) -> Option<Step> {
        let Teardown { stage, subject } = &mut teardown;
        let seen =
            Seen { sweeps: &self.sweeps, flush: subject.flush(), is_abandoned: self.is_abandoned };
        let step = stage.advance(now, seen, self.habits);
        match step {
            Some(Step::LetGo) if subject.may_leave_orphans() => self.sweeps.expect_orphans(),
            Some(Step::Finish) if subject.may_leave_orphans() => {
                self.unproved -= 1;
                if self.unproved == 0 {
                    self.sweeps.forgive_orphans();
                }
            }
            _ => {}
        }
        step.inspect(|&step| act(step, subject));
        self.file(teardown);
        step
    }

    fn file(&mut self, teardown: Teardown<S>) {
        let list = match teardown.stage {
            Stage::Flushing { .. } => &mut self.flushing,
            Stage::Overdue | Stage::Guarding { .. } => &mut self.parked,
            Stage::Draining { .. } => &mut self.draining,
            Stage::Sweeping { .. } | Stage::Revealing { .. } => &mut self.sweeping,
            Stage::Done => return,
        };
        list.push_back(teardown);
    }
}
