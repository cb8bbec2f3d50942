//! What happens on a CQ after one of its queue pairs is stopped, reset or dropped.
//!
//! The queue pair's thread cannot finish that, since another may own the CQ. So it leaves its
//! `remains` with the poller. `stage` is the state machine, `sweeps` what it goes by, and `schedule`
//! the order of work. None of those three needs a device or a clock. This file carries their steps
//! out.

mod remains;
mod schedule;
mod stage;
mod sweeps;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use self::remains::{AwaitsDrain, StoppedQp};
pub(super) use self::remains::{GoneQp, Remains};
use self::schedule::Schedule;
pub(super) use self::schedule::TICK;
use self::stage::Step;
pub(crate) use self::stage::TeardownHabits;
use self::sweeps::Polled;
use super::Shared;
use super::router::Router;
use crate::backend::{ProviderQp, Surroundings};
use crate::device::{Device, Hiding, OrphanedCompletion};
use crate::sys::{self, Errno};

impl Device {
    pub(crate) fn teardown_habits(&self) -> TeardownHabits {
        let quirks = self.quirks();
        TeardownHabits {
            orphans: quirks.orphaned_completion,
            hiding: self.hiding(),
            patience: quirks.flush_patience(),
        }
    }
}

/// A poller's teardowns. Each method needs all fetched completions to have been matched.
pub(super) struct Teardowns {
    schedule: Schedule<Remains>,
    /// A queue pair that is never used. Old versions of libefa poll a CQ only while it has one.
    witness: Option<ProviderQp>,
}

impl Teardowns {
    pub fn new(habits: TeardownHabits) -> Self {
        Self { schedule: Schedule::new(habits), witness: None }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.schedule.is_empty()
    }

    pub fn habits(&self) -> TeardownHabits {
        self.schedule.habits()
    }

    pub fn is_busy(&self) -> bool {
        self.schedule.is_busy()
    }

    pub fn is_flushing(&self) -> bool {
        self.schedule.is_flushing()
    }

    /// How soon they need another poll, which no event will ask for.
    pub fn tick(&self) -> Option<Duration> {
        self.schedule.tick()
    }

    /// Whether orphans must be counted, which takes polls of one completion each.
    pub fn counts_orphans(&self) -> bool {
        self.habits().hiding != Hiding::Never
    }

    pub fn abandon(&mut self, cq: &Shared) {
        let quirks = cq.device.quirks();
        // The caller waits for this, so it does not allow for an event that may never come.
        self.schedule.abandon(if quirks.flushes_at_once { TICK } else { quirks.flush_patience() });
    }

    /// Takes in the new ones, and looks at those that wait for time or the device.
    pub fn look(&mut self, cq: &Shared, router: &mut Router) {
        self.schedule.set_capacity(cq.capacity.entries());
        for remains in cq.mailbox.take_remains() {
            match &remains {
                Remains::Stopped(_) => self.schedule.add_stopped(remains),
                Remains::Gone(gone) => {
                    let unfinished = gone.unfinished();
                    self.schedule.add_gone(remains, unfinished);
                }
            }
        }
        let now = Instant::now();
        if self.schedule.is_look_due(now) {
            cq.device.hub().read_events();
            let witness = &mut self.witness;
            let mut has_tried = false;
            self.schedule.look(now, |step, remains| {
                if step != Step::Reveal || !std::mem::replace(&mut has_tried, true) {
                    act(step, remains, cq, router, witness);
                }
            });
            self.dismiss_witness(cq);
        }
    }

    pub fn note_poll(&mut self, fetched: Result<usize, Errno>, orphans: u64) {
        let has_witness = self.witness.is_some();
        self.schedule.note(Polled { completions: fetched.ok(), orphans, has_witness });
    }

    /// Takes the steps that the polls so far allow, until one brings results or `is_late`. False if
    /// there was none.
    pub fn advance(
        &mut self,
        cq: &Shared,
        router: &mut Router,
        is_late: impl Fn() -> bool,
    ) -> bool {
        let now = Instant::now();
        let results = router.backlog.len();
        let leaves_orphans = self.habits().orphans == OrphanedCompletion::FailsThePoll;
        let mut has_moved = false;
        while let Some(step) = self
            .schedule
            .advance_swept(now, |step, remains| act(step, remains, cq, router, &mut self.witness))
        {
            has_moved = true;
            // Orphans are polled before the next destroy, while other queue pairs keep them in sight.
            if router.backlog.len() > results
                || step == Step::LetGo && (leaves_orphans || is_late())
            {
                break;
            }
        }
        self.dismiss_witness(cq);
        has_moved
    }

    pub fn dismiss_witness(&mut self, cq: &Shared) {
        if let Some(witness) = self.witness.take_if(|_| !self.schedule.needs_proof()) {
            let _table = cq.qp_numbers.lock_table();
            drop(witness);
        }
    }

    /// For a CQ that is polled no more.
    pub fn end(&mut self, cq: &Shared) {
        let _table = cq.qp_numbers.lock_table();
        self.witness = None;
    }
}

fn act(
    step: Step,
    remains: &mut Remains,
    cq: &Shared,
    router: &mut Router,
    witness: &mut Option<ProviderQp>,
) {
    match (step, remains) {
        (Step::LetGo, Remains::Stopped(stopped)) => stopped.waiter.drained(),
        (Step::Reveal, _) if witness.is_none() => *witness = make_witness(cq).ok(),
        (Step::Discard, Remains::Gone(gone)) => {
            gone.withheld = Some(cq.capacity.withhold(gone.unfinished()));
            router.discard(gone, cq);
        }
        // Dropping the remains then frees the number.
        (Step::Finish, Remains::Gone(gone)) => router.discard(gone, cq),
        // A waiter that is dropped untold leaks its queue pair.
        _ => {}
    }
}

fn make_witness(cq: &Shared) -> Result<ProviderQp, Errno> {
    let around = Surroundings {
        pd: Arc::new(sys::Pd::alloc(cq.device.context())?),
        send_cq: cq.handle.clone(),
        recv_cq: cq.handle.clone(),
        srq: None,
    };
    let cap = sys::ibv_qp_cap {
        max_send_wr: 1,
        max_recv_wr: 1,
        max_send_sge: 1,
        max_recv_sge: 1,
        max_inline_data: 0,
    };
    let create = || ProviderQp::create(&around, sys::IBV_QPT_UD, cap).map(|(qp, _)| qp);
    cq.qp_numbers
        .create_unheld(create, |qp| cq.qp_numbers.is_held(qp.number()))
        .map_err(|(errno, _)| errno)
}
