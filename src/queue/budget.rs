//! The entries of a CQ that its queues take as they post, in place of reserving their depths.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI64, AtomicU32};

/// On a cache line of its own, since every poster writes it.
#[repr(align(64))]
pub(crate) struct Budget {
    /// Below 0 between `shrink_in_advance` and the return of those entries.
    left: AtomicI64,
    size: AtomicU32,
}

impl Budget {
    pub fn new(entries: u32) -> Self {
        Self { left: i64::from(entries).into(), size: entries.into() }
    }

    pub fn left(&self) -> u32 {
        self.left.load(Relaxed).max(0) as u32
    }

    /// What is left when nothing is in flight.
    pub fn size(&self) -> u32 {
        self.size.load(Relaxed)
    }

    pub fn grow(&self, entries: u32) {
        self.size.fetch_add(entries, Relaxed);
        self.give(entries);
    }

    /// False if fewer than `entries` are left.
    pub fn shrink(&self, entries: u32) -> bool {
        self.take(entries).then(|| self.size.fetch_sub(entries, Relaxed)).is_some()
    }

    /// The same for entries that are taken, and about to be given back.
    pub fn shrink_in_advance(&self, entries: u32) {
        self.left.fetch_sub(entries.into(), Relaxed);
        self.size.fetch_sub(entries, Relaxed);
    }

    /// Takes all of `entries`, or none.
    #[inline]
    pub fn take(&self, entries: u32) -> bool {
        let rest = |left: i64| Some(left - i64::from(entries)).filter(|&rest| rest >= 0);
        self.left.fetch_update(Acquire, Relaxed, rest).is_ok()
    }

    #[inline]
    pub fn give(&self, entries: u32) {
        self.left.fetch_add(entries.into(), Release);
    }
}
