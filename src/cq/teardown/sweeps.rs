//! What the polls of one CQ have shown.
//!
//! A CQ is *swept* once every completion that a poll could see at some moment has been polled. An
//! empty poll shows that. A busy CQ may never be seen empty, so as many completions as it can hold
//! show it too. Where the provider's poll passes over completions, a sweep is not yet a *proof*
//! that none is left.

use crate::device::Hiding;

/// The value of a count at which a sweep or a proof is complete.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Mark(u64);

impl Mark {
    pub const PASSED: Self = Self(0);
}

/// One poll of the device.
#[derive(Clone, Copy, Debug)]
pub(in crate::cq) struct Polled {
    /// `None` if it failed.
    pub completions: Option<usize>,
    /// How many completions of destroyed queue pairs it removed before those.
    pub orphans: u64,
    /// A queue pair had both its queues on the CQ throughout.
    pub has_witness: bool,
}

#[derive(Default)]
pub(super) struct Sweeps {
    pub capacity: u32,
    swept: u64,
    proved: u64,
    /// The most orphans that the destroyed queue pairs can have left, and how many were met.
    orphans_owed: u64,
    orphans_met: u64,
    /// Queue pairs that may be destroyed by now, and whose orphans are not in `orphans_owed` yet.
    unreported: usize,
}

impl Sweeps {
    pub fn next_sweep(&self) -> Mark {
        Mark(self.swept + u64::from(self.capacity))
    }

    pub fn next_proof(&self) -> Mark {
        Mark(self.proved + u64::from(self.capacity))
    }

    pub fn has_swept(&self, mark: Mark) -> bool {
        self.swept >= mark.0
    }

    pub fn has_proved(&self, mark: Mark) -> bool {
        self.proved >= mark.0
    }

    /// Before a queue pair that may leave orphans is let go.
    pub fn expect_orphans(&mut self) {
        self.unreported += 1;
    }

    /// After its destroy, with the number of its work requests that have had no completion.
    pub fn report_orphans(&mut self, most: u64) {
        self.unreported = self.unreported.saturating_sub(1);
        self.orphans_owed += most;
    }

    /// Once no teardown waits for a proof. Orphans that never came must not hold up later ones.
    pub fn forgive_orphans(&mut self) {
        // The rest were those of queue pairs that have yet to report.
        self.orphans_met = self.orphans_met.saturating_sub(std::mem::take(&mut self.orphans_owed));
        if self.unreported == 0 {
            self.orphans_met = 0;
        }
    }

    pub fn note(&mut self, poll: Polled, hiding: Hiding) {
        let capacity = u64::from(self.capacity);
        let progress =
            poll.completions.map(|count| if count == 0 { capacity } else { count as u64 });
        // A failure counts as one completion, so that the teardowns of a dead CQ end too.
        self.swept += progress.unwrap_or(1);
        self.proved += match hiding {
            Hiding::Never => progress.unwrap_or(1),
            Hiding::WithoutQueuePairs if poll.has_witness => progress.unwrap_or(0),
            Hiding::BehindOtherParts if poll.completions == Some(0) => capacity,
            Hiding::WithoutQueuePairs | Hiding::BehindOtherParts | Hiding::Anywhere => 0,
        };
        self.orphans_met += poll.orphans;
        if self.unreported == 0 && self.orphans_owed > 0 && self.orphans_met >= self.orphans_owed {
            self.proved += capacity;
            self.forgive_orphans();
        }
    }
}
