//! What a failed completion means, for the requests of one work queue.

use std::sync::Arc;

use crate::backend::Order;
use crate::error::FailedPath;
use crate::kinds::{DISCARDED, FLUSH_REQUESTED, FLUSHED, SUCCEEDED, Status};
use crate::queue::QpSignals;

/// How a request ended.
#[derive(Clone, Copy, Default)]
pub(super) struct Outcome {
    /// The device's status, or one of the library's own.
    pub status: u32,
    pub vendor_error: u32,
    pub pages_done: u16,
}

impl Outcome {
    pub const DISCARDED: Self = Self { status: DISCARDED, vendor_error: 0, pages_done: 0 };

    #[inline]
    pub fn is_success(self) -> bool {
        self.status == SUCCEEDED
    }

    pub fn is_flush(self) -> bool {
        Status::from_code(self.status).is_flush()
    }
}

pub(super) struct Failures {
    signals: Arc<QpSignals>,
    /// False where requests complete in any order. There a failed request is not the cause of later flushes.
    errors_are_fatal: bool,
    /// One more than the length of the longest request that has succeeded, or 0.
    delivered_below: u64,
    /// The id and the outcome so far of each page list that has failed and has no result yet.
    lists: Vec<(u64, Outcome)>,
}

impl Failures {
    pub fn new(signals: Arc<QpSignals>, order: Order) -> Self {
        let errors_are_fatal = order == Order::AsPosted;
        Self { signals, errors_are_fatal, delivered_below: 0, lists: Vec::new() }
    }

    #[inline]
    pub fn note_delivery(&mut self, len: u32) {
        if u64::from(len) >= self.delivered_below {
            self.delivered_below = u64::from(len) + 1;
        }
    }

    /// Notes that the page at `index` of the request `id` has failed, which does not end that.
    pub fn note_page(&mut self, failure: (u32, u32), id: u64, index: u16) {
        let outcome = self.outcome(failure, id, index);
        self.lists.push((id, outcome));
    }

    pub fn has_noted(&self, id: u64) -> bool {
        self.lists.iter().any(|(list, _)| *list == id)
    }

    /// What `note_page` has gathered of the request `id`.
    #[inline]
    pub fn take_noted(&mut self, id: u64) -> Option<Outcome> {
        let position = self.lists.iter().position(|(list, _)| *list == id)?;
        Some(self.lists.swap_remove(position).1)
    }

    /// The outcome of the request `id`, whose work request at `index` has failed. It also tells the
    /// queue pair of the failure.
    #[inline]
    pub fn outcome(&mut self, (status, vendor_error): (u32, u32), id: u64, index: u16) -> Outcome {
        let is_flush = status == FLUSHED;
        self.signals.note_stop(!is_flush && self.errors_are_fatal);
        let is_requested = is_flush && self.signals.is_flush_requested();
        let status = if is_requested { FLUSH_REQUESTED } else { status };
        let new = Outcome { status, vendor_error, pages_done: index };
        let Some(known) = self.take_noted(id) else { return new };
        // Where pages complete in any order, a flush can come before its cause.
        let cause = if known.is_flush() && !is_flush { new } else { known };
        Outcome { pages_done: known.pages_done.min(index), ..cause }
    }

    /// The path to name for a request of `len` bytes that the peer did not answer.
    #[cold]
    pub fn unanswered_path(&self, len: u32) -> Option<Box<FailedPath>> {
        let longest_delivered = self.delivered_below.checked_sub(1).map(|longest| longest as u32);
        Some(Box::new(FailedPath { len, longest_delivered, ..self.signals.path()? }))
    }
}
