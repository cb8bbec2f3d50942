//! The C queue pair and its two work queues.
//!
//! The handle is private to this file, so every post, modify and destroy passes through here. That
//! is what lets it vouch that the device is done with a queue's requests.
#![allow(unsafe_code)]

mod attachments;
mod srq_use;

use std::mem::{self, ManuallyDrop};
use std::sync::Arc;

use self::attachments::Attachments;
use self::srq_use::{Flag, SrqUse};
use super::create::Plan;
use crate::cq::{CqHandle, CqRegistration, PolledQueue};
use crate::device::{NumberHold, Pd};
use crate::error::{Error, ErrorKind, FailedPath, PostError, Refused, Result};
use crate::kinds::{QpState, Transport, unique_id};
use crate::memory::{Region, RegionKind, RoutingHeaders, Window};
use crate::post::{
    Limits, PageList, Postable, RecvBatch, RecvQueue, Request, SendBatch, SendQueue, WorkQueue,
};
use crate::queue::{Producer, QpSignals, no_room_for_slots};
use crate::sys::{self, Errno, RecvProvider, SendProvider, ibv_qp_attr};
use crate::values::Gid;

pub(crate) struct Queues {
    sends: SendQueue,
    receives: RecvQueue,
    handle: ManuallyDrop<sys::Qp>,
    /// With the CQ of the sends first and that of the receives last, which may be the same one.
    registrations: Vec<CqRegistration>,
    signals: Arc<QpSignals>,
    attachments: Attachments,
    /// From INIT until a RESET that succeeded and was confirmed.
    is_open: bool,
    srq_use: Option<SrqUse>,
    shape: Shape,
}

/// What is fixed when the queue pair is made.
struct Shape {
    pd: Pd,
    send_depth: u32,
    recv_depth: u32,
    /// The driver's own limit, which may be above the configured one.
    granted_send_sge: u32,
    has_headers: bool,
    has_srq: bool,
    is_raw: bool,
    /// False while the C object is still its former owner's.
    is_ours: bool,
}

/// The answers to a modify, and to the query after it.
pub(super) type Answers = (Result<(), Errno>, Result<ibv_qp_attr, Errno>);

impl Queues {
    pub(super) fn new(mut handle: sys::Qp, plan: Plan, granted_send_sge: u32) -> Self {
        let Plan { pd, transport, is_raw, is_ours, info, reservations, srq } = plan;
        let (qp_num, device, quirks) = (handle.number(), pd.device.info(), pd.device.quirks());
        if quirks.truncates_receive_lengths && !is_raw {
            handle.limit_receive_lengths();
        }
        let limits = Limits {
            pd: pd.id(),
            max_inline: info.max_inline,
            // Some drivers leave this at 0.
            max_read_sge: device.max_sge_rd.max(1),
            atomics: device.atomics,
            qp_id: unique_id(),
            forced_flags: if quirks.refuses_unsignaled_sends { sys::IBV_SEND_SIGNALED } else { 0 },
            refused_flags: if quirks.refuses_solicited { sys::IBV_SEND_SOLICITED } else { 0 },
            ..Limits::default()
        };
        let in_reset = PostError::Driver(libc::EINVAL);
        let no_receives = match info.recv_depth {
            _ if srq.is_some() => PostError::UsesSrq,
            0 => PostError::NoReceiveQueue,
            _ => in_reset,
        };
        let recv_sge = info.max_recv_sge + transport.header_sges();

        let (signals, mut registrations) = (Arc::<QpSignals>::default(), Vec::new());
        let mut held: Option<(CqHandle, Arc<NumberHold>)> = None;
        for (cq, reservation) in reservations {
            let number = match held {
                Some((first, number)) if Arc::ptr_eq(first.qp_numbers(), cq.qp_numbers()) => number,
                _ => cq.qp_numbers().hold(qp_num),
            };
            held = Some((cq.clone(), number.clone()));
            registrations.push(CqRegistration::new(cq, reservation, qp_num, number));
        }
        let shape = Shape {
            send_depth: info.send_depth,
            recv_depth: info.recv_depth,
            granted_send_sge,
            has_headers: transport.header_sges() > 0,
            has_srq: srq.is_some(),
            is_raw,
            is_ours,
            pd,
        };
        if let (Some((srq, share)), Some(receive_cq)) = (srq, registrations.last_mut()) {
            let (consumer, headers) = (srq.ring.consumer(qp_num), srq.headers.clone());
            let (signals, _keep) = (signals.clone(), Some(Arc::new((srq, share)) as sys::Keep));
            receive_cq.add_srq(PolledQueue { consumer, signals, headers, held: None, _keep });
        }
        let mut sends = WorkQueue::closed(info.max_send_sge, limits.clone(), in_reset);
        let send_cq = registrations[0].cq().clone();
        sends.on_stall(move || send_cq.report_stall());
        Self {
            sends: SendQueue::new(sends),
            receives: WorkQueue::closed(recv_sge, limits, no_receives),
            handle: ManuallyDrop::new(handle),
            registrations,
            signals,
            attachments: Attachments::default(),
            is_open: false,
            srq_use: None,
            shape,
        }
    }

    /// Gives the QP new, empty queues, and tells its pollers. It must have none.
    pub(super) fn open(&mut self) -> Result<()> {
        self.check_no_stale_completions()?;
        self.registrations.iter_mut().try_for_each(CqRegistration::make_room)?;
        // The poller keeps an SRQ's signals through a RESET, which waits for its last receive.
        if self.shape.has_srq {
            self.signals.clear();
        } else {
            self.signals = Arc::default();
        }
        let Shape { send_depth, recv_depth, has_headers, .. } = self.shape;
        let last = self.registrations.len() - 1;
        if self.shape.is_raw {
            self.registrations[0].add_raw_queue(send_depth);
            self.registrations[last].add_raw_queue(recv_depth);
        } else {
            let (producer, polled) = self.new_queue(self.send_cq(), send_depth, false)?;
            if self.shape.has_srq {
                self.srq_use = Some(SrqUse::new(self.recv_cq(), self.handle.number()));
            } else if recv_depth > 0 {
                let (producer, polled) = self.new_queue(self.recv_cq(), recv_depth, has_headers)?;
                self.receives.open(producer, polled.headers.clone());
                self.registrations[last].add_queue(polled);
            }
            self.sends.work_queue().open(producer, None);
            self.registrations[0].add_queue(polled);
        }
        if self.shape.pd.device.quirks().strands_late_requests {
            self.sends.work_queue().close_on_failure(self.signals.clone());
            self.receives.close_on_failure(self.signals.clone());
        }
        self.is_open = true;
        Ok(())
    }

    fn new_queue(
        &self,
        cq: &CqHandle,
        depth: u32,
        has_headers: bool,
    ) -> Result<(Producer, PolledQueue)> {
        let ring = Producer::with_consumer(depth, self.handle.number(), cq.budget());
        let (producer, consumer) = ring.ok_or_else(|| no_room_for_slots(depth))?;
        let headers =
            has_headers.then(|| RoutingHeaders::new(&self.shape.pd, producer.slot_count()));
        let (signals, headers) = (self.signals.clone(), headers.transpose()?);
        let held = self.handle.held_requests().cloned();
        Ok((producer, PolledQueue { consumer, signals, headers, held, _keep: None }))
    }

    fn check_no_stale_completions(&mut self) -> Result<()> {
        let unpolled = self.registrations.iter_mut().map(CqRegistration::has_unpolled_discards);
        let has_unpolled = unpolled.filter(|&has| has).count() > 0;
        if !has_unpolled || self.shape.pd.device.quirks().keeps_stale_completions_apart {
            return Ok(());
        }
        let message = "the requests that RESET discarded have not been polled, and this driver \
            could take their completions for new ones. Poll the CQ until it is empty, and try again";
        Err(Error::new(ErrorKind::Busy, message))
    }

    /// Modifies, and asks for the state. After a RESET that both confirm, the requests are freed.
    pub(super) fn modify(&mut self, attr: ibv_qp_attr, mask: u32) -> Answers {
        let answers = (self.handle.modify(attr, mask), self.query(sys::IBV_QP_STATE));
        if let (Ok(()), Ok(ibv_qp_attr { qp_state: sys::IBV_QPS_RESET, .. })) = answers {
            if mask & sys::IBV_QP_STATE != 0 && attr.qp_state == sys::IBV_QPS_RESET {
                // SAFETY: the RESET succeeded and was confirmed.
                unsafe { self.release_requests() };
                self.close();
            }
        }
        answers
    }

    pub(super) fn query(&mut self, mask: u32) -> Result<ibv_qp_attr, Errno> {
        self.handle.query(mask)
    }

    /// # Safety
    /// The QP was destroyed, or a RESET succeeded and was confirmed.
    unsafe fn release_requests(&mut self) {
        let producers = [self.sends.work_queue().take_producer(), self.receives.take_producer()];
        // SAFETY: both queues post to our handle alone. The rest is passed on from the caller.
        producers.into_iter().flatten().for_each(|producer| unsafe { producer.release() });
    }

    /// Hands the queues to the pollers. Requests that were not released first are leaked.
    pub(super) fn close(&mut self) {
        drop((self.sends.work_queue().take_producer(), self.receives.take_producer()));
        self.sends.allow_empty_write(false);
        self.registrations.iter_mut().for_each(CqRegistration::retire_queues);
        (self.is_open, self.srq_use) = (false, None);
    }

    /// Acts on a state that the device has reported.
    pub(super) fn follow(&mut self, state: QpState) {
        if state == QpState::Errored {
            // Unsignaled sends that had finished get no flush, so that of an empty write must
            // settle them. If it cannot be posted, RESET or the drop gives them back.
            let _ = self.signal_sends();
            self.signals.note_stop(false);
        }
        if let (Some(srq_use), Some(receive_cq)) = (&mut self.srq_use, self.registrations.last()) {
            srq_use.follow(state, receive_cq.cq());
        }
    }

    pub(super) fn set_peer(&mut self, accepts_writes: bool, path: Option<FailedPath>) {
        // Where the empty write would be stranded after a failure, no send stays unsignaled.
        let is_stranded = self.shape.pd.device.quirks().strands_late_requests;
        self.sends.allow_empty_write(accepts_writes && !is_stranded);
        self.signals.set_path(path);
    }

    pub(super) fn send_limits(&mut self) -> &mut Limits {
        self.sends.work_queue().limits_mut()
    }

    pub(super) fn signals(&self) -> &QpSignals {
        &self.signals
    }

    #[inline(always)]
    pub(super) fn post<T: Transport, M: Postable>(
        &mut self,
        tag: u64,
        request: Request<T, M>,
    ) -> Result<(), Refused<M::Returned>> {
        self.sends.post(&mut self.handle, tag, request)
    }

    #[inline]
    pub(super) fn post_pages<T: Transport, K: RegionKind>(
        &mut self,
        tag: u64,
        list: PageList<'_, T, K>,
    ) -> Result<(), Refused<Region<K>>> {
        self.sends.post_pages(&mut self.handle, tag, list)
    }

    #[inline]
    pub(super) fn send_batch<T: Transport>(&mut self) -> SendBatch<'_, T> {
        SendBatch::new(&mut self.sends, &mut self.handle)
    }

    #[inline]
    pub(super) fn recv_batch(&mut self) -> RecvBatch<'_> {
        RecvBatch::new(&mut self.receives, RecvProvider::Qp(&mut self.handle))
    }

    #[inline]
    pub(super) fn send_provider(&mut self) -> SendProvider<'_> {
        SendProvider(&mut self.handle)
    }

    #[inline]
    pub(super) fn recv_provider(&mut self) -> RecvProvider<'_> {
        RecvProvider::Qp(&mut self.handle)
    }

    pub(super) fn signal_sends(&mut self) -> Result<()> {
        self.sends.end_unsignaled_run(&mut self.handle)
    }

    pub(super) fn ring_doorbell(&mut self) {
        self.handle.ring_doorbell_with_refused_request(self.shape.granted_send_sge);
    }

    pub(super) fn pending_sends(&self) -> usize {
        self.sends.pending()
    }

    pub(super) fn pending_receives(&self) -> usize {
        self.receives.pending()
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_open
    }

    pub(super) fn may_have_completions(&self) -> bool {
        (self.is_open && self.shape.is_raw) || self.pending_sends() + self.pending_receives() > 0
    }

    #[cfg(feature = "cm")]
    pub fn has_srq(&self) -> bool {
        self.shape.has_srq
    }

    pub(super) fn holds_srq_receives(&self) -> bool {
        self.srq_use.as_ref().is_some_and(SrqUse::holds_receives)
    }

    /// Set once the device has said that the QP takes no more receives from its SRQ.
    pub(super) fn last_wqe_flag(&self) -> Option<Flag> {
        self.srq_use.as_ref().filter(|srq_use| srq_use.holds_receives()).map(SrqUse::last_wqe)
    }

    pub(super) fn registrations(&self) -> &[CqRegistration] {
        &self.registrations
    }

    pub(super) fn send_cq(&self) -> &CqHandle {
        self.registrations[0].cq()
    }

    pub(super) fn recv_cq(&self) -> &CqHandle {
        self.registrations[self.registrations.len() - 1].cq()
    }

    /// Once the QP posts no more.
    pub(super) fn shrink_to_in_flight(&mut self) {
        self.registrations.iter_mut().for_each(CqRegistration::shrink_to_in_flight);
    }

    pub(super) fn alloc_window(&mut self) -> Result<Window> {
        let qp_id = self.send_limits().qp_id;
        let (window, cell) = Window::alloc(&self.shape.pd, qp_id, self.handle.number())?;
        self.attachments.windows.add(cell);
        Ok(window)
    }

    pub(super) fn has_windows(&self) -> bool {
        !self.attachments.windows.is_empty()
    }

    pub(super) fn attach(&mut self, group: Gid, lid: u16) -> Result<(), Errno> {
        self.attachments.attach(&mut self.handle, group, lid)
    }

    pub(super) fn detach(&mut self, group: Gid, lid: u16) -> Result<bool, Errno> {
        self.attachments.detach(&mut self.handle, group, lid)
    }

    /// False in a forked child.
    #[inline]
    pub(super) fn handle_is_usable(&self) -> bool {
        self.handle.usable().is_ok()
    }

    pub(super) fn as_raw(&self) -> *mut sys::ibv_qp {
        self.handle.as_ptr()
    }

    /// Completes taking over another library's QP, which has these capacities.
    pub(super) fn take_ownership(&mut self, granted: sys::ibv_qp_cap) {
        (self.shape.is_ours, self.shape.granted_send_sge) = (true, granted.max_send_sge);
    }

    pub(super) fn header_sges(&self) -> u32 {
        (self.shape.has_headers && !self.shape.is_raw).into()
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        self.shrink_to_in_flight();
        // SAFETY: the field is not used again.
        let mut handle = unsafe { ManuallyDrop::take(&mut self.handle) };
        self.attachments.remove_all(&mut handle);
        self.shape.pd.device.hub().unwatch(handle.number());
        if !self.shape.is_ours {
            handle.disown();
        } else if let Err(still_alive) = handle.destroy() {
            // The device may go on using the buffers, and the pollers go on taking its results.
            mem::forget((still_alive, mem::take(&mut self.registrations)));
            return;
        } else {
            // SAFETY: the QP was destroyed.
            unsafe { self.release_requests() };
        }
        let srq_is_drained = !self.holds_srq_receives();
        self.registrations.drain(..).for_each(|registration| registration.end(srq_is_drained));
    }
}
