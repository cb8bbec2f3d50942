//! The QP numbers that a completion could still carry, and that a new QP must therefore not get.

use std::collections::HashSet;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::wait::lock;

/// Each CQ has its own set, unless the provider's poll looks QPs up in a table. Then all CQs of the
/// device share one, and it holds places in that table.
#[derive(Default)]
pub(crate) struct QpNumbers {
    held: Mutex<HashSet<u32>>,
    /// How many of them belong to a QP that may be destroyed before its last completion is polled.
    orphaning: AtomicUsize,
    table: Option<ProviderTable>,
}

struct ProviderTable {
    /// A number's low bits are its place. Numbers that differ only above them are as good as equal.
    mask: u32,
    lock: Mutex<()>,
}

/// Keeps a number in the set until it is dropped.
pub(crate) struct NumberHold {
    numbers: Arc<QpNumbers>,
    place: u32,
    is_orphaning: AtomicBool,
}

impl QpNumbers {
    /// For a provider whose table has a place for each of `max_qp`, as in `efa_alloc_context`.
    pub fn in_table(max_qp: u32) -> Self {
        let mask = max_qp.checked_next_power_of_two().unwrap_or(0).wrapping_sub(1);
        Self { table: Some(ProviderTable { mask, lock: Mutex::new(()) }), ..Self::default() }
    }

    fn place(&self, qp_num: u32) -> u32 {
        self.table.as_ref().map_or(qp_num, |table| qp_num & table.mask)
    }

    pub fn is_held(&self, qp_num: u32) -> bool {
        lock(&self.held).contains(&self.place(qp_num))
    }

    pub fn hold(self: &Arc<Self>, qp_num: u32) -> Arc<NumberHold> {
        let place = self.place(qp_num);
        lock(&self.held).insert(place);
        Arc::new(NumberHold { numbers: self.clone(), place, is_orphaning: false.into() })
    }

    #[inline]
    pub fn may_have_orphans(&self) -> bool {
        self.orphaning.load(Acquire) > 0
    }

    /// To be held while a QP is made or destroyed, and during a poll that may meet orphans.
    ///
    /// A QP that is offered a held place exists for a moment, and would take the orphans for its
    /// own. And `efa_destroy_qp` clears a place after the kernel has freed it, by when another
    /// thread's new QP could be there.
    pub fn lock_table(&self) -> Option<MutexGuard<'_, ()>> {
        self.table.as_ref().map(|table| lock(&table.lock))
    }

    /// Makes queue pairs until one does not have a held number, and destroys the others. An error
    /// comes with how many were passed over.
    pub fn create_unheld<Q, E>(
        &self,
        mut create: impl FnMut() -> Result<Q, E>,
        has_held_number: impl Fn(&Q) -> bool,
    ) -> Result<Q, (E, usize)> {
        let _table = self.lock_table();
        // Kept until then, so that the driver cannot offer the same numbers again.
        let mut passed_over: Vec<Q> = Vec::new();
        loop {
            let qp = create().map_err(|error| (error, passed_over.len()))?;
            if !has_held_number(&qp) {
                return Ok(qp);
            }
            passed_over.push(qp);
        }
    }
}

impl NumberHold {
    /// Notes that the QP may be destroyed before its last completion is polled.
    pub fn expect_orphans(&self) {
        if !self.is_orphaning.swap(true, Release) {
            self.numbers.orphaning.fetch_add(1, Release);
        }
    }
}

impl Drop for NumberHold {
    fn drop(&mut self) {
        lock(&self.numbers.held).remove(&self.place);
        if *self.is_orphaning.get_mut() {
            self.numbers.orphaning.fetch_sub(1, Release);
        }
    }
}
