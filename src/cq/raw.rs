//! The completions that have no slot, and stay in C's form: those of raw queue pairs, and EFA's
//! unsolicited writes.

use std::collections::{BTreeSet, VecDeque};

use super::completion::Completion;
use super::failures::Outcome;
use super::poller::Poller;
use super::{Cq, Shared};
use crate::backend::{Arrival, Cqe};
use crate::error::Result;
use crate::kinds::RequestKind;
use crate::memory::Memory;
use crate::sys::ibv_wc;

#[derive(Default)]
pub(super) struct RawQps {
    numbers: BTreeSet<u32>,
    backlog: VecDeque<(ibv_wc, Arrival)>,
    /// What `poll_raw` last lent out.
    lent: Vec<ibv_wc>,
    /// A CQ has either these alone, or none of them.
    are_unsolicited_writes: bool,
}

impl RawQps {
    pub fn has(&self, qp_num: u32) -> bool {
        self.numbers.contains(&qp_num)
    }

    pub fn forget(&mut self, qp_num: u32, cq: &Shared) {
        self.numbers.remove(&qp_num);
        cq.mailbox.remove_raw_qp(qp_num);
    }

    /// For a completion that no reader wants.
    pub fn keep_or_skip(&mut self, cqe: impl Cqe, cq: &Shared) {
        let qp_num = cqe.queue().qp_num();
        if !self.has(qp_num) && cq.mailbox.remove_raw_qp(qp_num) {
            self.numbers.insert(qp_num);
            self.are_unsolicited_writes = cq.capacity.is_dedicated();
        }
        if let Some(wc) = cqe.as_raw().filter(|_| self.has(qp_num) || cq.is_adopted) {
            self.backlog.push_back((*wc, cqe.arrival()));
        }
        cqe.skip();
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.backlog.len()
    }

    pub fn clear(&mut self) {
        self.backlog.clear();
    }

    /// The oldest that was kept, in the library's form.
    pub fn next_result(&mut self) -> Option<Completion> {
        let (wc, arrival) = self.backlog.pop_front()?;
        let outcome = Outcome { status: wc.status, vendor_error: wc.vendor_err, pages_done: 0 };
        let kind = if self.are_unsolicited_writes { RequestKind::Recv } else { RequestKind::Raw };
        let mut done = Completion::new(wc.wr_id, kind, Memory::None, wc.qp_num, outcome);
        done.arrival = arrival;
        Some(done)
    }
}

impl Cq {
    /// Completions of [raw](crate::Raw) queue pairs, exactly as the provider wrote them. It is
    /// empty only if the CQ has none.
    ///
    /// Results of other queue pairs on this CQ are kept for [`poll`](Self::poll), which also
    /// delivers raw completions, in the library's form.
    #[inline]
    pub fn poll_raw(&mut self) -> Result<&[ibv_wc]> {
        self.poller.poll_raw(&self.handle.0)
    }
}

impl Poller {
    #[inline]
    fn poll_raw(&mut self, cq: &Shared) -> Result<&[ibv_wc]> {
        cq.check_process()?;
        if self.source.is_empty() && self.router.raw.len() == 0 {
            self.refill(cq)?;
            // A queue is registered before it can complete anything, so this holds for the fetch.
            if !cq.mailbox.has_had_readers() {
                return Ok(self.source.take_raw());
            }
        }
        self.absorb(cq, |router| router.raw.len() > 0)?;
        let RawQps { backlog, lent, .. } = &mut self.router.raw;
        lent.clear();
        lent.extend(backlog.drain(..).map(|(wc, _)| wc));
        Ok(lent)
    }
}
