//! How many work requests of a queue have no result yet.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::budget::Budget;
use super::primitives::AtomicU32;

/// A live count. It does not keep the requests alive.
#[derive(Clone)]
pub(crate) struct InFlight(Arc<Counters>);

struct Counters {
    posted: Counter,
    settled: Counter,
    /// Where each of these work requests has taken an entry from.
    budget: Option<Arc<Budget>>,
}

/// On a cache line of its own, since the poster writes one counter and the poller the other.
#[repr(align(64))]
struct Counter(AtomicU32);

impl Counter {
    /// For a counter with one writer, which needs no atomic addition.
    #[inline]
    fn add_alone(&self, amount: u32) {
        self.0.store(self.0.load(Relaxed).wrapping_add(amount), Release);
    }
}

impl InFlight {
    pub(super) fn new(budget: Option<Arc<Budget>>) -> Self {
        let zero = || Counter(AtomicU32::new(0));
        Self(Arc::new(Counters { posted: zero(), settled: zero(), budget }))
    }

    /// A count without a queue, which stays at `count` until `clear`.
    pub fn fixed(count: u32) -> Self {
        let in_flight = Self::new(None);
        in_flight.add(count);
        in_flight
    }

    #[inline]
    pub fn count(&self) -> u32 {
        // In this order, a racing post can only make the count too high.
        let settled = self.0.settled.0.load(Acquire);
        self.0.posted.0.load(Relaxed).wrapping_sub(settled)
    }

    /// Takes the count to 0, once nothing is posted any more.
    pub fn clear(&self) {
        self.settle_shared(self.count());
    }

    #[inline]
    pub(super) fn budget(&self) -> Option<&Budget> {
        self.0.budget.as_deref()
    }

    /// For the one poster.
    #[inline]
    pub(super) fn add(&self, count: u32) {
        self.0.posted.add_alone(count);
    }

    /// Undoes an `add`.
    pub(super) fn withdraw(&self, count: u32) {
        self.0.posted.add_alone(count.wrapping_neg());
        self.budget().inspect(|budget| budget.give(count));
    }

    /// For the one poller of a queue that has no budget.
    #[inline]
    pub(super) fn settle_alone(&self, count: u32) {
        self.0.settled.add_alone(count);
    }

    #[inline]
    pub(super) fn settle_shared(&self, count: u32) {
        self.0.settled.0.fetch_add(count, Release);
        self.budget().inspect(|budget| budget.give(count));
    }
}
