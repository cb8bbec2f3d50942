//! The C queue pair and its two work queues.
//!
//! The handle is private to this file, so every post, modify and destroy passes through here. That
//! is what lets it vouch that a writer's queue is alive, and that the device is done with a ring.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::attachments::Attachments;
use crate::backend::{Matcher, ProviderQp, RawFailure, Serial};
use crate::device::Pd;
use crate::error::{Error, ErrorKind, PostError, Refused, Result};
use crate::kinds::{Transport, unique_id};
use crate::memory::{Region, RegionKind, RoutingHeaders, Window};
use crate::post::{Limits, PageList, Postable, QueueOwner, RecvBatch, RecvQueue, Request};
use crate::post::{SendBatch, SendQueue, WorkQueue};
use crate::queue::{Budget, Consumer, Producer, QpSignals, no_room_for_slots, ring};
use crate::sys::{self, Errno, ibv_qp_attr, ibv_recv_wr, ibv_send_wr};
use crate::values::Gid;

pub(crate) struct WorkQueues {
    sends: SendQueue,
    receives: RecvQueue,
    /// `None` once it has ended. Both queues are closed then.
    handle: Option<ProviderQp>,
    attachments: Attachments,
    sizes: QueueSizes,
    pd: Pd,
    /// Requests were posted since the last RESET that was confirmed, and their queues are closed.
    is_dirty: bool,
    /// A RESET succeeded and could not be confirmed, so the writers may be ahead of the device.
    may_be_reset: bool,
}

#[derive(Clone, Copy)]
pub(super) struct QueueSizes {
    pub send_depth: u32,
    pub send_pieces: u32,
    /// 0 with an SRQ.
    pub recv_depth: u32,
    pub recv_pieces: u32,
    pub has_headers: bool,
}

/// The poller's ends of newly opened queues.
pub(super) struct Consumers {
    pub sends: Consumer,
    pub receives: Option<(Consumer, Option<RoutingHeaders>)>,
}

/// The answers to a modify, and to the query after it.
pub(in crate::qp) type Answers = (Result<(), Errno>, Result<ibv_qp_attr, Errno>);

const ENDED: Errno = Errno(libc::ENODEV);

impl WorkQueues {
    /// `handle` is of `pd`. A post is refused for `no_receives` while there is no receive queue.
    pub(super) fn new(
        handle: ProviderQp,
        pd: Pd,
        sizes: QueueSizes,
        no_receives: PostError,
    ) -> Self {
        let owner = QueueOwner { pd: pd.id(), qp_id: unique_id() };
        let sends = WorkQueue::closed(owner, sizes.send_pieces, PostError::Driver(libc::EINVAL));
        Self {
            sends: SendQueue::new(sends),
            receives: WorkQueue::closed(owner, sizes.recv_pieces, no_receives),
            handle: Some(handle),
            attachments: Attachments::default(),
            sizes,
            pd,
            is_dirty: false,
            may_be_reset: false,
        }
    }

    pub(super) fn srq_matcher(&self) -> Option<Matcher> {
        self.handle.as_ref()?.srq_matcher()
    }

    /// Gives it new, empty queues, which take from these budgets for sends and for receives.
    pub(super) fn open(&mut self, budgets: [Option<Arc<Budget>>; 2]) -> Result<Consumers> {
        self.close();
        let Some(handle) = self.handle.as_ref().filter(|_| !self.is_dirty) else {
            return Err(Error::new(ErrorKind::Busy, "its queues were used and not reset"));
        };
        let QueueSizes { send_depth, send_pieces, recv_depth, recv_pieces, has_headers } =
            self.sizes;
        let [send_budget, recv_budget] = budgets;
        let no_ring = |depth: u32| {
            let message = format!(
                "the back end cannot drive the ring that the card has for a depth of {depth}. Lower that"
            );
            Error::new(ErrorKind::LimitExceeded, message)
        };
        let new_serial = |depth| Serial::new().ok_or_else(|| no_room_for_slots(depth));

        let serial = new_serial(send_depth)?;
        // SAFETY: here and below, the queue is empty since it is not dirty, and `close` has dropped
        // its writer. A RESET drops the new one, or else bars the way back to INIT.
        let (writer, matcher) = unsafe { handle.open_sends(send_depth, send_pieces, serial.get()) }
            .ok_or_else(|| no_ring(send_depth))?;
        let (producer, sends) = ring(send_depth, serial, matcher, send_budget)
            .ok_or_else(|| no_room_for_slots(send_depth))?;
        let mut receives = None;
        if recv_depth > 0 {
            let serial = new_serial(recv_depth)?;
            let pieces = recv_pieces + u32::from(has_headers);
            // SAFETY: as above.
            let (writer, matcher) =
                unsafe { handle.open_receives(recv_depth, pieces, serial.get()) }
                    .ok_or_else(|| no_ring(recv_depth))?;
            let (producer, consumer) = ring(recv_depth, serial, matcher, recv_budget)
                .ok_or_else(|| no_room_for_slots(recv_depth))?;
            let headers = has_headers.then(|| RoutingHeaders::new(&self.pd, producer.slot_count()));
            let headers = headers.transpose()?;
            // SAFETY: the two ends were made for each other. Posts and modifies both need `&mut
            // self`, and the queue is closed before the handle goes. The queue keeps the headers
            // until it is opened again, or leaked with it.
            unsafe { self.receives.open(producer, writer, headers.clone()) };
            receives = Some((consumer, headers));
        }
        // SAFETY: as above.
        unsafe { self.sends.work_queue().open(producer, writer, None) };
        Ok(Consumers { sends, receives })
    }

    fn take_producers(&mut self) -> impl Iterator<Item = Producer> + use<> {
        self.sends.allow_empty_write(false);
        [self.sends.work_queue().take_producer(), self.receives.take_producer()]
            .into_iter()
            .flatten()
    }

    /// Takes nothing more. Requests that are in flight are leaked.
    pub(super) fn close(&mut self) {
        self.is_dirty |= self.take_producers().any(|producer| producer.was_used());
    }

    /// Modifies, and asks for the state. After a RESET that both confirm, the queues are closed and
    /// their requests are freed, which the third value tells.
    pub(super) fn modify(&mut self, attr: ibv_qp_attr, mask: u32) -> (Answers, bool) {
        let target = (mask & sys::IBV_QP_STATE != 0).then_some(attr.qp_state);
        let is_barred = self.may_be_reset && target == Some(sys::IBV_QPS_INIT);
        let handle = self.handle.as_mut().filter(|_| !is_barred);
        let modified = handle.map_or(Err(Errno(libc::EINVAL)), |handle| handle.modify(attr, mask));
        let answers = (modified, self.query(sys::IBV_QP_STATE));
        let has_reset = modified.is_ok() && target == Some(sys::IBV_QPS_RESET);
        self.may_be_reset |= has_reset && answers.1.is_err() && self.sends.work_queue().is_open();
        let is_reset = has_reset && answers.1.is_ok_and(|attr| attr.qp_state == sys::IBV_QPS_RESET);
        if is_reset {
            // SAFETY: the RESET succeeded and was confirmed.
            self.take_producers().for_each(|producer| unsafe { producer.release() });
            self.is_dirty = false;
            self.may_be_reset = false;
        }
        (answers, is_reset)
    }

    pub fn query(&mut self, mask: u32) -> Result<ibv_qp_attr, Errno> {
        self.handle.as_mut().ok_or(ENDED)?.query(mask)
    }

    /// Destroys the queue pair, and frees its requests. If that fails, the device may go on using
    /// them, and the caller should leak `self`.
    pub(super) fn destroy(&mut self) -> Result<(), Errno> {
        let mut handle = self.handle.take().ok_or(ENDED)?;
        self.attachments.remove_all(&mut handle);
        if let Err(errno) = handle.destroy() {
            // With the writers, since the lives of the queues go on.
            let closed = WorkQueue::closed(self.receives.owner(), 0, PostError::Broken(errno.0));
            std::mem::forget(std::mem::replace(&mut self.receives, closed));
            let closed = WorkQueue::closed(self.receives.owner(), 0, PostError::Broken(errno.0));
            std::mem::forget(std::mem::replace(self.sends.work_queue(), closed));
            return Err(errno);
        }
        // SAFETY: it was destroyed.
        self.take_producers().for_each(|producer| unsafe { producer.release() });
        Ok(())
    }

    /// Gives the queue pair back to its former owner.
    pub(super) fn disown(&mut self) {
        self.close();
        self.handle.take().into_iter().for_each(ProviderQp::disown);
    }

    pub fn send_limits(&mut self) -> &mut Limits {
        self.sends.work_queue().limits_mut()
    }

    pub(super) fn allow_empty_write(&mut self, allowed: bool) {
        self.sends.allow_empty_write(allowed);
    }

    pub(super) fn on_stall(&mut self, report: impl Fn() + Send + Sync + 'static) {
        self.sends.work_queue().on_stall(report);
    }

    pub(super) fn close_on_failure(&mut self, signals: &Arc<QpSignals>) {
        self.sends.work_queue().close_on_failure(signals.clone());
        self.receives.close_on_failure(signals.clone());
    }

    #[inline(always)]
    pub fn post<T: Transport, M: Postable>(
        &mut self,
        tag: u64,
        request: Request<T, M>,
    ) -> Result<(), Refused<M::Returned>> {
        self.sends.post(tag, request)
    }

    #[inline(always)]
    pub fn post_recv<M: Postable>(
        &mut self,
        tag: u64,
        memory: M,
    ) -> Result<(), Refused<M::Returned>> {
        self.receives.post_recv(tag, memory)
    }

    #[inline]
    pub fn post_pages<T: Transport, K: RegionKind>(
        &mut self,
        tag: u64,
        list: PageList<'_, T, K>,
    ) -> Result<(), Refused<Region<K>>> {
        self.sends.post_pages(tag, list)
    }

    #[inline]
    pub fn send_batch<T: Transport>(&mut self) -> SendBatch<'_, T> {
        SendBatch::new(&mut self.sends)
    }

    #[inline]
    pub fn recv_batch(&mut self) -> RecvBatch<'_> {
        RecvBatch::new(&mut self.receives)
    }

    /// # Safety
    /// As [`ProviderQp::post_send_raw`].
    #[inline]
    pub unsafe fn post_send_raw(
        &mut self,
        list: *mut ibv_send_wr,
    ) -> Result<(), RawFailure<ibv_send_wr>> {
        // SAFETY: passed on from the caller.
        unsafe { self.usable(list)?.post_send_raw(list) }
    }

    /// # Safety
    /// As [`ProviderQp::post_recv_raw`].
    #[inline]
    pub unsafe fn post_recv_raw(
        &mut self,
        list: *mut ibv_recv_wr,
    ) -> Result<(), RawFailure<ibv_recv_wr>> {
        // SAFETY: passed on from the caller.
        unsafe { self.usable(list)?.post_recv_raw(list) }
    }

    #[inline]
    fn usable<W>(&mut self, first_refused: *mut W) -> Result<&mut ProviderQp, RawFailure<W>> {
        let handle = self.handle.as_mut().filter(|handle| handle.is_usable());
        handle.ok_or(RawFailure { errno: Errno::FORKED, first_refused })
    }

    pub fn signal_sends(&mut self) -> Result<()> {
        self.sends.end_unsignaled_run()
    }

    pub(super) fn ring_again(&mut self, granted_send_sge: u32) {
        self.handle.iter_mut().for_each(|handle| handle.ring_again(granted_send_sge));
    }

    pub fn pending_sends(&self) -> usize {
        self.sends.pending()
    }

    pub fn pending_receives(&self) -> usize {
        self.receives.pending()
    }

    pub fn alloc_window(&mut self) -> Result<Window> {
        let qp_num = self.handle.as_ref().map_or(0, ProviderQp::number);
        let (window, cell) = Window::alloc(&self.pd, self.receives.owner().qp_id, qp_num)?;
        self.attachments.windows.add(cell);
        Ok(window)
    }

    pub fn has_windows(&self) -> bool {
        !self.attachments.windows.is_empty()
    }

    pub fn attach(&mut self, group: Gid, lid: u16) -> Result<(), Errno> {
        self.attachments.attach(self.handle.as_mut().ok_or(ENDED)?, group, lid)
    }

    pub fn detach(&mut self, group: Gid, lid: u16) -> Result<bool, Errno> {
        self.attachments.detach(self.handle.as_mut().ok_or(ENDED)?, group, lid)
    }

    /// False in a forked child.
    pub fn is_usable(&self) -> bool {
        self.handle.as_ref().is_some_and(ProviderQp::is_usable)
    }

    pub fn as_raw(&self) -> *mut sys::ibv_qp {
        self.handle.as_ref().map_or(std::ptr::null_mut(), ProviderQp::as_raw)
    }
}

impl Drop for WorkQueues {
    fn drop(&mut self) {
        // The headers must not go before the queue pair does.
        let _ = self.destroy();
    }
}
