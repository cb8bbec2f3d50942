//! The stages that a queue pair passes through on one CQ, after a RESET or a drop.
//!
//! The rule is that a slot, a QP's number or its memory is used again only on proof. An empty poll
//! or a timeout is proof only where [`TeardownHabits`] say so.
//!
//! ```text
//! in ERR:     Flushing ─┬──────────┬─> Draining ─> LetGo: it may be reset or destroyed
//!                       └ Overdue ─┘
//! gone:       Sweeping ─┬───────────┬────────────┬─> Finish: results come, and its number is free
//!                       └ Revealing ┴─ Guarding ─┘
//! ```

use std::time::{Duration, Instant};

use super::sweeps::{Mark, Sweeps};
use crate::device::{Hiding, OrphanedCompletion};

/// What a teardown needs to know of the driver.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TeardownHabits {
    pub orphans: OrphanedCompletion,
    pub hiding: Hiding,
    /// How long to wait for the end of a flush.
    pub patience: Duration,
}

impl TeardownHabits {
    /// Whether a dropped queue pair must be flushed and polled before it is destroyed, for the
    /// provider's sake.
    pub fn must_drain(self, is_open: bool, may_have_completions: bool) -> bool {
        match self.orphans {
            OrphanedCompletion::Harmless => false,
            OrphanedCompletion::FailsThePoll => may_have_completions,
            OrphanedCompletion::ReadsFreedMemory => is_open || may_have_completions,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    /// It is in ERR, and may still get completions. The time is taken at the first look, since
    /// thousands may start at once.
    Flushing {
        since: Option<Instant>,
    },
    /// Its flush is late, and a completion that came after the destroy would crash the poll.
    Overdue,
    /// Its flush is over, and the completions may still be in the CQ.
    Draining {
        until: Mark,
    },
    /// It was reset or destroyed, and the CQ may still have completions of it.
    Sweeping {
        until: Mark,
        proof: Mark,
    },
    /// The poll may have passed over some. A witness is on the CQ, so that it passes over none.
    Revealing {
        until: Mark,
        proof: Mark,
    },
    /// Its requests have had their results. Its number stays taken, since completions may be hiding.
    Guarding {
        proof: Mark,
    },
    Done,
}

/// What is known of a flush.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Flush {
    Ended,
    /// Some requests have had no completion.
    Outstanding,
    /// Nothing tells: the queue pair is a raw one, or the device has not announced its last receive.
    Unknown,
}

/// What the poller has seen.
#[derive(Clone, Copy)]
pub(super) struct Seen<'s> {
    pub sweeps: &'s Sweeps,
    pub flush: Flush,
    /// The user has dropped the CQ, so nobody goes on polling it.
    pub is_abandoned: bool,
}

/// What the poller is to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    /// As far as this CQ goes, the queue pair may now be reset or destroyed.
    LetGo,
    /// It must never be destroyed.
    Leak,
    /// Put a witness on the CQ.
    Reveal,
    /// Give its requests back as discarded, and keep its number.
    Discard,
    /// Give back whatever is left, and free its number.
    Finish,
}

impl Stage {
    pub fn stopped() -> Self {
        Self::Flushing { since: None }
    }

    /// For a queue pair that was just reset or destroyed. `has_orphans` if the poll would meet
    /// completions of it as orphans.
    pub fn gone(sweeps: &Sweeps, has_orphans: bool) -> Self {
        let proof = if has_orphans { sweeps.next_proof() } else { Mark::PASSED };
        Self::Sweeping { until: sweeps.next_sweep(), proof }
    }

    pub fn advance(
        &mut self,
        now: Instant,
        seen: Seen<'_>,
        habits: TeardownHabits,
    ) -> Option<Step> {
        let Seen { sweeps, flush, is_abandoned } = seen;
        let draining = Self::Draining { until: sweeps.next_sweep() };
        let would_crash =
            flush == Flush::Outstanding && habits.orphans == OrphanedCompletion::ReadsFreedMemory;
        let (next, step) = match *self {
            Self::Flushing { .. } if flush == Flush::Ended => (draining, None),
            Self::Flushing { since } => match since.unwrap_or(now) {
                since if now - since < habits.patience => {
                    (Self::Flushing { since: Some(since) }, None)
                }
                _ if would_crash => (Self::Overdue, None),
                // The timeout proves nothing. The destroy will, and the sweep after it. One case has
                // no proof at all: see qedr in `docs/providers.md`.
                _ => (draining, None),
            },
            Self::Overdue if !would_crash => (draining, None),
            Self::Overdue if is_abandoned => (Self::Done, Some(Step::Leak)),
            Self::Draining { until } if sweeps.has_swept(until) => (Self::Done, Some(Step::LetGo)),
            Self::Sweeping { until, proof } | Self::Revealing { until, proof }
                if sweeps.has_swept(until) =>
            {
                if sweeps.has_proved(proof) {
                    (Self::Done, Some(Step::Finish))
                } else if matches!(self, Self::Sweeping { .. }) && !is_abandoned {
                    (Self::Revealing { until: sweeps.next_sweep(), proof }, Some(Step::Reveal))
                } else {
                    (Self::Guarding { proof }, Some(Step::Discard))
                }
            }
            Self::Guarding { proof } if sweeps.has_proved(proof) => {
                (Self::Done, Some(Step::Finish))
            }
            // The last try may have found the device out of queue pairs.
            Self::Guarding { .. } if !is_abandoned => (*self, Some(Step::Reveal)),
            waiting => (waiting, None),
        };
        *self = next;
        step
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(2);

    fn advance(stage: &mut Stage, now: Instant, flush: Flush, is_abandoned: bool) -> Option<Step> {
        let orphans = OrphanedCompletion::ReadsFreedMemory;
        let habits = TeardownHabits { orphans, hiding: Hiding::Never, patience: PATIENCE };
        let mut sweeps = Sweeps::default();
        sweeps.capacity = 8;
        stage.advance(now, Seen { sweeps: &sweeps, flush, is_abandoned }, habits)
    }

    #[test]
    fn a_flush_that_nothing_announces_gets_all_of_its_patience() {
        let start = Instant::now();
        let mut stage = Stage::stopped();
        for waited in [Duration::ZERO, PATIENCE - Duration::from_nanos(1)] {
            assert_eq!(advance(&mut stage, start + waited, Flush::Unknown, false), None);
            assert_eq!(stage, Stage::Flushing { since: Some(start) });
        }
        assert_eq!(advance(&mut stage, start + PATIENCE, Flush::Unknown, false), None);
        assert!(matches!(stage, Stage::Draining { .. }));
        // No poll has swept the CQ.
        assert_eq!(advance(&mut stage, start + 9 * PATIENCE, Flush::Ended, true), None);
    }

    #[test]
    fn a_late_flush_that_would_crash_the_poll_is_waited_for_as_long_as_anybody_polls() {
        let start = Instant::now();
        let mut stage = Stage::stopped();
        for waited in [0, 1, 9].map(|times| times * PATIENCE) {
            assert_eq!(advance(&mut stage, start + waited, Flush::Outstanding, false), None);
        }
        let mut abandoned = stage;
        assert_eq!(advance(&mut abandoned, start, Flush::Outstanding, true), Some(Step::Leak));
        assert_eq!(advance(&mut stage, start, Flush::Ended, false), None);
        assert!(matches!(stage, Stage::Draining { .. }));
    }

    #[test]
    fn a_queue_pair_that_was_reset_is_drained_if_completions_may_be_left() {
        for orphans in [OrphanedCompletion::FailsThePoll, OrphanedCompletion::ReadsFreedMemory] {
            let habits = TeardownHabits { orphans, hiding: Hiding::Never, patience: PATIENCE };
            assert!(habits.must_drain(false, true) && !habits.must_drain(false, false));
        }
    }
}
