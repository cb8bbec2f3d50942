//! A queue pair's queues, and what its CQs and its SRQ know of them.

mod attachments;
mod srq_use;
mod work_queues;

use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use self::srq_use::SrqUse;
use self::work_queues::{Answers, Consumers, QueueSizes, WorkQueues};
use super::create::Plan;
use crate::backend::{ProviderQp, SendFlags};
use crate::cq::{AwaitsDrain, CqHandle, CqMembership, Reader, StoppedQp};
use crate::device::{Device, NumberHold, OrphanedCompletion};
use crate::error::{Error, ErrorKind, FailedPath, PostError, Result};
use crate::kinds::QpState;
use crate::queue::QpSignals;
use crate::sys::{self, ibv_qp_attr};

/// It derefs to the posting side, which is all that `WorkQueues` shows beyond this module.
pub(crate) struct Queues {
    work: WorkQueues,
    /// With the CQ of the sends first and that of the receives last, which may be the same one.
    memberships: Vec<CqMembership>,
    signals: Arc<QpSignals>,
    /// From INIT until a RESET that succeeded and was confirmed.
    is_open: bool,
    /// It has had a queue without slots, whose completions nobody counts. They outlast a RESET.
    may_have_uncounted: bool,
    srq_use: Option<SrqUse>,
    shape: Shape,
}

/// What is fixed when the queue pair is made.
struct Shape {
    device: Device,
    qp_num: u32,
    sizes: QueueSizes,
    /// The driver's own limit, which may be above the configured one.
    granted_send_sge: u32,
    has_srq: bool,
    is_raw: bool,
    /// Its receive CQ gets completions that stand for no request.
    unsolicited_writes: bool,
    /// False while the C object is still its former owner's.
    is_ours: bool,
}

impl Deref for Queues {
    type Target = WorkQueues;

    #[inline(always)]
    fn deref(&self) -> &WorkQueues {
        &self.work
    }
}

impl DerefMut for Queues {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut WorkQueues {
        &mut self.work
    }
}

impl Queues {
    pub(super) fn new(handle: ProviderQp, plan: Plan, granted_send_sge: u32) -> Self {
        let Plan { pd, transport, is_raw, is_ours, unsolicited_writes, info, reservations, srq } =
            plan;
        let device = pd.device.clone();
        let qp_num = handle.number();
        let own_rdma_limit = handle.own_rdma_limit();
        let sizes = QueueSizes {
            send_depth: info.send_depth,
            send_pieces: info.max_send_sge,
            recv_depth: info.recv_depth,
            recv_pieces: info.max_recv_sge,
            has_headers: transport.header_sges() > 0,
        };
        let no_receives = match info.recv_depth {
            _ if srq.is_some() => PostError::UsesSrq,
            _ if unsolicited_writes => PostError::Unsupported {
                reason: "a queue pair with `unsolicited_writes` takes no receives. Use another for sends",
            },
            0 => PostError::NoReceiveQueue,
            _ => PostError::Driver(libc::EINVAL),
        };
        let mut work = WorkQueues::new(handle, pd, sizes, no_receives);
        let limits = work.send_limits();
        limits.max_inline = info.max_inline;
        limits.atomics = device.info().atomics;
        limits.forced_flags.set(SendFlags::SIGNALED, device.quirks().refuses_unsignaled_sends);
        limits.own_rdma_limit = own_rdma_limit;
        // A writer with its own rules for reads says why it refuses one. Some drivers leave this at 0.
        limits.max_read_sge = own_rdma_limit.map_or(device.info().max_sge_rd.max(1), |_| u32::MAX);

        let mut memberships = Vec::new();
        let mut held: Option<(CqHandle, Arc<NumberHold>)> = None;
        for (cq, reservation) in reservations {
            let number = match held {
                Some((first, number)) if Arc::ptr_eq(first.qp_numbers(), cq.qp_numbers()) => number,
                _ => cq.qp_numbers().hold(qp_num),
            };
            held = Some((cq.clone(), number.clone()));
            memberships.push(CqMembership::new(cq, reservation, qp_num, number));
        }
        let signals = Arc::<QpSignals>::default();
        let has_srq = srq.is_some();
        if let (Some((srq, share)), Some(matcher), Some(receive_cq)) =
            (srq, work.srq_matcher(), memberships.last_mut())
        {
            let consumer = srq.ring.consumer(matcher);
            let headers = srq.headers.clone();
            let keep: sys::Keep = Arc::new((srq, share));
            receive_cq.add_srq(Reader::new(consumer, signals.clone(), headers, Some(keep)));
        }
        let send_cq = memberships[0].cq().clone();
        work.on_stall(move || send_cq.report_stall());
        let shape = Shape {
            device,
            qp_num,
            sizes,
            granted_send_sge,
            has_srq,
            is_raw,
            unsolicited_writes,
            is_ours,
        };
        Self {
            work,
            memberships,
            signals,
            is_open: false,
            may_have_uncounted: false,
            srq_use: None,
            shape,
        }
    }

    /// Gives the QP new, empty queues, and tells its pollers. It must have none.
    pub(super) fn open(&mut self) -> Result<()> {
        self.check_no_stale_completions()?;
        self.memberships.iter_mut().try_for_each(CqMembership::make_room)?;
        // The poller keeps an SRQ's signals through a RESET, which waits for its last receive.
        if self.shape.has_srq {
            self.signals.clear();
        } else {
            self.signals = Arc::default();
        }
        let last = self.memberships.len() - 1;
        if self.shape.is_raw {
            self.memberships[0].add_raw_queue(self.shape.sizes.send_depth);
            self.memberships[last].add_raw_queue(self.shape.sizes.recv_depth);
        } else {
            let budgets = [self.send_cq().budget(), self.recv_cq().budget()];
            let Consumers { sends, receives } = self.work.open(budgets)?;
            if self.shape.has_srq {
                self.srq_use = Some(SrqUse::new(self.recv_cq(), self.shape.qp_num));
            }
            if let Some((consumer, headers)) = receives {
                let reader = Reader::new(consumer, self.signals.clone(), headers, None);
                self.memberships[last].add_queue(reader);
            }
            self.memberships[0].add_queue(Reader::new(sends, self.signals.clone(), None, None));
        }
        if self.shape.unsolicited_writes {
            // Like a raw queue's, these completions have no slots, and nobody knows how many come.
            let most = self.recv_cq().entries();
            self.memberships[last].add_raw_queue(most);
        }
        if self.shape.device.quirks().strands_late_requests {
            self.work.close_on_failure(&self.signals);
        }
        self.is_open = true;
        self.may_have_uncounted = self.shape.is_raw || self.shape.unsolicited_writes;
        Ok(())
    }

    fn check_no_stale_completions(&mut self) -> Result<()> {
        let unpolled = self.memberships.iter_mut().map(CqMembership::has_unpolled_discards);
        let has_unpolled = unpolled.filter(|&has| has).count() > 0;
        if !has_unpolled || self.shape.device.quirks().keeps_stale_completions_apart {
            return Ok(());
        }
        let message = "the requests that RESET discarded have not been polled, and this driver \
            could take their completions for new ones. Poll the CQ until it is empty, and try again";
        Err(Error::new(ErrorKind::Busy, message))
    }

    /// Modifies, and asks for the state. After a RESET that both confirm, the requests are freed.
    pub(super) fn modify(&mut self, attr: ibv_qp_attr, mask: u32) -> Answers {
        let (answers, is_reset) = self.work.modify(attr, mask);
        if is_reset {
            self.close();
        }
        answers
    }

    /// Hands the queues to the pollers. Requests that were not freed first are leaked.
    pub(super) fn close(&mut self) {
        self.work.close();
        self.memberships.iter_mut().for_each(CqMembership::retire_queues);
        self.is_open = false;
        self.srq_use = None;
    }

    /// Acts on a state that the device has reported.
    pub(super) fn follow(&mut self, state: QpState) {
        if state == QpState::Errored {
            // Unsignaled sends that had finished get no flush, so that of an empty write must
            // settle them. If it cannot be posted, RESET or the drop gives them back.
            let _ = self.work.signal_sends();
            self.signals.note_stop(false);
        }
        if let (Some(srq_use), Some(receive_cq)) = (&mut self.srq_use, self.memberships.last()) {
            srq_use.follow(state, receive_cq.cq());
        }
    }

    pub(super) fn set_peer(&mut self, accepts_writes: bool, path: Option<FailedPath>) {
        // Where the empty write would be stranded after a failure, no send stays unsignaled.
        let is_stranded = self.shape.device.quirks().strands_late_requests;
        self.work.allow_empty_write(accepts_writes && !is_stranded);
        self.signals.set_path(path);
    }

    pub(super) fn signals(&self) -> &QpSignals {
        &self.signals
    }

    pub(super) fn ring_doorbell(&mut self) {
        self.work.ring_again(self.shape.granted_send_sge);
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_open
    }

    pub(super) fn may_have_completions(&self) -> bool {
        self.may_have_uncounted || self.pending_sends() + self.pending_receives() > 0
    }

    #[cfg(feature = "cm")]
    pub fn has_srq(&self) -> bool {
        self.shape.has_srq
    }

    pub(super) fn holds_srq_receives(&self) -> bool {
        self.srq_use.as_ref().is_some_and(SrqUse::holds_receives)
    }

    pub(super) fn send_cq(&self) -> &CqHandle {
        self.memberships[0].cq()
    }

    pub(super) fn recv_cq(&self) -> &CqHandle {
        self.memberships[self.memberships.len() - 1].cq()
    }

    /// For a queue pair in ERR that posts no more: the CQs that must be drained of it before it is
    /// destroyed, each with what to wait for.
    pub(super) fn drains(&mut self, waiter: &Arc<dyn AwaitsDrain>) -> Vec<(CqHandle, StoppedQp)> {
        let orphans = self.shape.device.quirks().orphaned_completion;
        let srq_use = self.srq_use.as_ref().filter(|srq_use| srq_use.holds_receives());
        let srq_cq = self.recv_cq().id();
        let drain_of = |membership: &mut CqMembership| {
            membership.shrink_to_in_flight();
            let last_wqe = srq_use.filter(|_| membership.cq().id() == srq_cq).map(SrqUse::last_wqe);
            let queues = match orphans {
                OrphanedCompletion::Harmless => Some(last_wqe.as_ref().map(|_| Vec::new())?),
                // That CQ can have nothing of it, and its owner no reason to poll.
                OrphanedCompletion::FailsThePoll if membership.is_idle() => return None,
                _ => membership.in_flight(),
            };
            let may_leave_orphans = orphans == OrphanedCompletion::FailsThePoll;
            if may_leave_orphans {
                membership.expect_orphans();
            }
            let stopped = StoppedQp { last_wqe, queues, may_leave_orphans, waiter: waiter.clone() };
            Some((membership.cq().clone(), stopped))
        };
        self.memberships.iter_mut().filter_map(drain_of).collect()
    }

    /// Completes taking over another library's QP, which has these capacities.
    pub(super) fn take_ownership(&mut self, granted: sys::ibv_qp_cap) {
        self.shape.is_ours = true;
        self.shape.granted_send_sge = granted.max_send_sge;
    }

    pub(super) fn header_sges(&self) -> u32 {
        (self.shape.sizes.has_headers && !self.shape.is_raw).into()
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        self.memberships.iter_mut().for_each(CqMembership::shrink_to_in_flight);
        self.shape.device.hub().unwatch(self.shape.qp_num);
        if self.shape.is_ours {
            let numbers = self.send_cq().qp_numbers().clone();
            let _table = numbers.lock_table();
            if self.work.destroy().is_err() {
                // The pollers go on taking its results.
                return mem::forget(mem::take(&mut self.memberships));
            }
        } else {
            self.work.disown();
        }
        let srq_is_drained = !self.holds_srq_receives();
        self.memberships.drain(..).for_each(|membership| membership.end(srq_is_drained));
    }
}
