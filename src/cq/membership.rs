//! A queue pair's standing with one of its CQs, from its creation to its destruction.

use std::sync::Arc;

use super::CqHandle;
use super::capacity::{Reservation, SrqShare};
use super::reader::{Reader, ReaderId};
use super::teardown::{GoneQp, Remains, StoppedQp};
use crate::device::NumberHold;
use crate::error::{Error, Result};
use crate::kinds::SrqId;
use crate::queue::{Budget, InFlight};

impl CqHandle {
    /// Sets `entries` aside for `what`.
    pub(crate) fn reserve(&self, entries: u64, is_raw: bool, what: &str) -> Result<Reservation> {
        if is_raw && self.0.capacity.budget.is_some() {
            return Err(Error::invalid(
                "the CQ counts posts, and cannot see those of a raw queue pair. Use another CQ",
            ));
        }
        self.0.capacity.reserve(entries, what)
    }

    /// Keeps the whole CQ for completions that can overrun it: for good, once any can have come.
    pub(crate) fn reserve_for_unsolicited_writes(&self) -> Result<Reservation> {
        let reservation = (!self.0.is_adopted).then(|| self.0.capacity.dedicate()).flatten();
        reservation.ok_or_else(|| {
            Error::invalid(
                "unsolicited writes need a CQ of their own, since they can overrun it. Make one \
                 with `create_cq`, and use it for no sends and no receives",
            )
        })
    }

    pub(crate) fn entries(&self) -> u32 {
        self.0.capacity.entries()
    }

    /// What its queues take from as they post, if it counts posts.
    pub(crate) fn budget(&self) -> Option<Arc<Budget>> {
        self.0.capacity.budget.clone()
    }

    pub(crate) fn reserve_for_srq(&self, srq: SrqId, depth: u32) -> Result<SrqShare> {
        self.0.capacity.reserve_for_srq(srq, depth)
    }

    /// Has the poller tell the waiter once the flush has ended and its completions are polled.
    pub(crate) fn drain(&self, stopped: StoppedQp) {
        self.leave(Remains::Stopped(stopped), true);
    }

    fn leave(&self, remains: Remains, wake: bool) {
        self.0.mailbox.leave(remains);
        if wake {
            self.0.notifier.wake();
        }
        self.0.finish_if_abandoned();
    }
}

pub(crate) struct CqMembership {
    cq: CqHandle,
    qp_num: u32,
    number: Arc<NumberHold>,
    /// `None` once the queue pair posts no more.
    reservation: Option<Reservation>,
    /// From INIT to RESET. A raw queue has no reader, and counts as full.
    open: Vec<(Option<ReaderId>, InFlight)>,
    /// Those from before a RESET that may still have results, oldest first.
    retired: Vec<(ReaderId, InFlight)>,
    srq_reader: Option<ReaderId>,
    is_raw: bool,
    may_leave_orphans: bool,
}

impl CqMembership {
    pub fn new(
        cq: CqHandle,
        reservation: Reservation,
        qp_num: u32,
        number: Arc<NumberHold>,
    ) -> Self {
        Self {
            cq,
            qp_num,
            number,
            reservation: Some(reservation),
            open: Vec::new(),
            retired: Vec::new(),
            srq_reader: None,
            is_raw: false,
            may_leave_orphans: false,
        }
    }

    pub fn cq(&self) -> &CqHandle {
        &self.cq
    }

    /// Notes that the queue pair may be destroyed before its last completion is polled.
    pub fn expect_orphans(&mut self) {
        self.may_leave_orphans = true;
        self.number.expect_orphans();
    }

    /// Whether a RESET has discarded requests whose results were not polled yet.
    pub fn has_unpolled_discards(&mut self) -> bool {
        self.retired.retain(|(_, left)| left.count() > 0);
        !self.retired.is_empty()
    }

    /// Before the queues of a new INIT are added.
    pub fn make_room(&mut self) -> Result<()> {
        self.reservation.as_mut().map_or(Ok(()), Reservation::renew)
    }

    pub fn add_queue(&mut self, mut reader: Reader) {
        reader.predecessors = self.retired.iter().map(|(id, _)| *id).collect();
        self.cover(Some(reader.id()), reader.in_flight().clone());
        self.cq.0.mailbox.add_reader(reader);
    }

    pub fn add_raw_queue(&mut self, depth: u32) {
        if !std::mem::replace(&mut self.is_raw, true) {
            self.cq.0.mailbox.add_raw_qp(self.qp_num);
        }
        self.cover(None, InFlight::fixed(depth));
    }

    /// An SRQ stays through every RESET.
    pub fn add_srq(&mut self, reader: Reader) {
        self.srq_reader = Some(reader.id());
        self.cq.0.mailbox.add_reader(reader);
    }

    fn cover(&mut self, reader: Option<ReaderId>, in_flight: InFlight) {
        self.reservation.iter_mut().for_each(|reservation| reservation.cover(in_flight.clone()));
        self.open.push((reader, in_flight));
    }

    /// The counts of the open queues, or `None` for raw ones, whose requests we do not see.
    pub fn in_flight(&self) -> Option<Vec<InFlight>> {
        self.open.iter().map(|(reader, in_flight)| reader.map(|_| in_flight.clone())).collect()
    }

    /// Whether all that was posted since INIT has had its result, as far as that can be known.
    pub fn is_idle(&self) -> bool {
        let is_counted = !self.is_raw && self.srq_reader.is_none();
        is_counted && self.open.iter().all(|(_, in_flight)| in_flight.count() == 0)
    }

    /// After a RESET: has the poller give back what the open queues have left.
    pub fn retire_queues(&mut self) {
        self.retire(GoneQp::default());
    }

    /// The queue pair posts no more, so the CQ keeps room only for what is in flight.
    pub fn shrink_to_in_flight(&mut self) {
        self.reservation = None;
    }

    /// After the destroy. Unless `srq_is_drained`, the CQ may still have receives of the SRQ.
    pub fn end(mut self, srq_is_drained: bool) {
        let is_needed = |id: &ReaderId| !srq_is_drained || self.was_claimed(*id);
        self.retire(GoneQp {
            srq_reader: self.srq_reader.filter(is_needed),
            raw_qp: self.is_raw.then_some(self.qp_num),
            may_leave_orphans: self.may_leave_orphans,
            ..GoneQp::default()
        });
    }

    /// If not, the reader is gone afterwards.
    fn was_claimed(&self, reader: ReaderId) -> bool {
        self.cq.0.mailbox.remove_reader(reader).is_none()
    }

    fn retire(&mut self, mut gone: GoneQp) {
        for (reader, left) in std::mem::take(&mut self.open) {
            match reader {
                None => gone.raw_shares.push(left),
                Some(reader) if left.count() > 0 => {
                    self.retired.push((reader, left.clone()));
                    gone.readers.push((reader, left));
                }
                Some(reader) if self.was_claimed(reader) => gone.readers.push((reader, left)),
                Some(_) => {}
            }
        }
        // A queue that has had all its completions can have no more, so its number is free at once.
        let may_have_completions = gone.unfinished() > 0
            || gone.srq_reader.is_some()
            || gone.raw_qp.is_some()
            || gone.may_leave_orphans;
        if may_have_completions || !gone.readers.is_empty() {
            gone.number = may_have_completions.then(|| self.number.clone());
            self.cq.leave(Remains::Gone(gone), may_have_completions);
        }
    }
}
