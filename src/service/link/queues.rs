//! A link's queue pair, the count of what it has in flight, and why it ended.

use std::mem::take;

use super::keepalive::Sign;
use super::reasons;
use crate::service::wakers::Deferred;
use crate::service::{Snapshot, Wait, shielded};
use crate::{Access, Buffer, CompletionError, Error, ErrorKind, Memory, Pool, Postable};
use crate::{Qp, Rc, Refused, RemoteSlice, Request, RequestKind, Result, Rts, Window};

/// How much a reason says. A later one replaces an earlier one that says less.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(in crate::service) enum Certainty {
    /// A flush, which only follows from something else.
    Vague,
    /// A disconnect or a deadline, which something else may yet explain.
    Likely,
    /// The device has stopped the queue pair, which a failed request may yet explain.
    Observed,
    Certain,
}

/// What must not be dropped under the lock, since it may have an owner whose `Drop` then runs.
#[expect(dead_code, reason = "it is only there to be dropped")]
pub(in crate::service) enum Litter {
    Memory(Memory),
    Pool(Pool),
}

impl Litter {
    pub fn dispose(all: impl IntoIterator<Item = Self>) {
        all.into_iter().for_each(|litter| _ = shielded(|| drop(litter)));
    }
}

pub(in crate::service) struct LinkQueues {
    /// From when it is connected until the link ends.
    qp: Option<Qp<Rts>>,
    /// From then until the supervisor takes it.
    stopped: Option<Qp<Rts>>,
    tag: u64,
    send_depth: u32,
    /// The places that are taken in the send queue.
    sends: u32,
    /// How many of them a bind is charged.
    places_of_a_bind: u32,
    /// Those of an SRQ are not counted.
    receives: u32,
    /// What the peer's queue pair allows, and so what a probe can be.
    peer_access: Access,
    /// The oldest request in the send queue is the keepalive's.
    is_probing: bool,
    has_heard: bool,
    /// It is connected, and its supervisor runs until it is settled.
    has_started: bool,
    is_closing: bool,
    reason: Option<(Error, Certainty)>,
    is_settled: bool,
    has_lost_sends: bool,
    /// Somebody waits in `until_ready`.
    is_watched: bool,
    litter: Vec<Litter>,
    pub deferred: Deferred,
}

impl LinkQueues {
    pub(super) fn new(send_depth: u32) -> Self {
        Self {
            qp: None,
            stopped: None,
            tag: 0,
            send_depth,
            sends: 0,
            places_of_a_bind: 1,
            receives: 0,
            peer_access: Access::NONE,
            is_probing: false,
            has_heard: true,
            has_started: false,
            is_closing: false,
            reason: None,
            is_settled: false,
            has_lost_sends: false,
            is_watched: false,
            litter: Vec::new(),
            deferred: Deferred::default(),
        }
    }

    /// Before it is connected, with the receives that were posted by then.
    pub(super) fn prepare(&mut self, tag: u64, receives: usize) {
        self.tag = tag;
        self.receives = receives as u32;
    }

    pub(super) fn start(&mut self, qp: Qp<Rts>, peer_access: Access) {
        self.has_started = true;
        self.peer_access = peer_access;
        self.places_of_a_bind = qp.places_of_a_bind();
        *(if self.has_ended() { &mut self.stopped } else { &mut self.qp }) = Some(qp);
    }

    pub fn has_started(&self) -> bool {
        self.has_started
    }

    /// Has the supervisor look again.
    pub fn ring(&mut self) {
        self.deferred.has_changed = true;
        self.deferred.is_due = true;
    }

    pub(super) fn watch_readiness(&mut self) {
        self.is_watched = true;
    }

    /// Has the callers of `until_ready` look again.
    #[inline]
    pub fn note_readiness(&mut self) {
        if self.is_watched {
            self.is_watched = false;
            self.deferred.is_ready = true;
            self.deferred.is_due = true;
        }
    }

    /// Leaves it to the supervisor to drop `memory`.
    #[cold]
    pub fn discard(&mut self, memory: Memory) {
        if !matches!(memory, Memory::None) {
            self.leave(Litter::Memory(memory));
        }
    }

    pub fn leave(&mut self, litter: Litter) {
        self.litter.push(litter);
        self.ring();
    }

    pub(super) fn take_litter(&mut self) -> Vec<Litter> {
        take(&mut self.litter)
    }

    /// The same, if it has no supervisor to wait for.
    pub(super) fn take_unsupervised_litter(&mut self) -> Option<Vec<Litter>> {
        (!self.has_started || self.is_settled).then(|| self.take_litter())
    }

    /// The same, for the supervisor, which has an `empty` list to leave in its place.
    pub(super) fn swap_litter(&mut self, empty: &mut Vec<Litter>) {
        std::mem::swap(&mut self.litter, empty);
    }

    #[inline]
    pub fn is_running(&self) -> bool {
        self.qp.is_some()
    }

    #[inline]
    pub fn can_send(&self) -> bool {
        self.sends < self.send_depth && self.is_running()
    }

    pub fn can_bind(&self) -> bool {
        self.can_send()
            && (self.sends == 0 || self.send_depth - self.sends >= self.places_of_a_bind)
    }

    #[inline]
    pub fn sends(&self) -> u32 {
        self.sends
    }

    /// Not counting a probe.
    pub(super) fn has_requests(&self) -> bool {
        self.sends > u32::from(self.is_probing)
    }

    #[inline]
    pub fn receives(&self) -> u32 {
        self.receives
    }

    /// Only if it [can send](Self::can_send).
    #[inline(always)]
    pub fn post<M: Postable>(
        &mut self,
        request: Request<Rc, M>,
    ) -> Result<(), Refused<M::Returned>> {
        self.qp.as_mut().expect("the caller asked `can_send`").post(self.tag, request)?;
        self.sends += 1;
        Ok(())
    }

    /// Only if it [can bind](Self::can_bind).
    pub fn bind(&mut self, request: Request<Rc, Window>) -> Result<(), Refused<Window>> {
        self.post(request)?;
        self.sends += self.places_of_a_bind - 1;
        Ok(())
    }

    /// A refusal ends the link.
    #[inline(always)]
    pub fn post_recv(&mut self, buffer: Buffer) {
        let Some(qp) = &mut self.qp else { return self.discard(buffer.into()) };
        match qp.post_recv(self.tag, buffer) {
            Ok(()) => self.receives += 1,
            Err(refused) => self.receive_refused(refused),
        }
    }

    #[cold]
    fn receive_refused(&mut self, refused: Refused<Buffer>) {
        let (reason, buffer) = refused.into_parts();
        self.discard(buffer.into());
        self.end(reason.into(), Certainty::Vague);
    }

    /// `None` once the link has ended.
    pub fn alloc_window(&mut self) -> Option<Result<Window>> {
        self.qp.as_mut().map(Qp::alloc_window)
    }

    /// What the keepalive finds. It forgets that the peer was heard.
    pub(super) fn take_sign(&mut self, is_answered_at_once: bool) -> Sign {
        let can_probe = self.peer_access.intersects(Access::WRITE | Access::READ);
        match self.sends {
            _ if take(&mut self.has_heard) => Sign::Life,
            0 if can_probe => Sign::Silence,
            1.. if self.is_probing || is_answered_at_once => Sign::Unanswered,
            _ => Sign::Inconclusive,
        }
    }

    /// Only into an empty send queue. A request of no bytes needs no key, and uses up no receive.
    pub(super) fn probe(&mut self) -> Result<()> {
        if !self.can_send() {
            return Ok(());
        }
        let nowhere = RemoteSlice::new(0, 0, 0, self.peer_access)?;
        if self.peer_access.contains(Access::WRITE) {
            self.post(Request::write((), nowhere))?;
        } else if self.post(Request::read(Memory::None, nowhere)).is_err() {
            // The two ends have no read depth in common.
            self.peer_access = Access::NONE;
            return Ok(());
        }
        self.is_probing = true;
        Ok(())
    }

    #[inline]
    pub(super) fn note_receive(&mut self) {
        self.receives = self.receives.saturating_sub(1);
    }

    /// True if the request was the protocol's.
    #[inline]
    pub(super) fn note_send(&mut self, kind: RequestKind) -> bool {
        let places = if kind == RequestKind::Bind { self.places_of_a_bind } else { 1 };
        self.sends = self.sends.saturating_sub(places);
        !take(&mut self.is_probing)
    }

    /// After one or more requests have succeeded.
    #[inline]
    pub(super) fn note_success(&mut self) {
        self.has_heard = true;
        if self.is_closing || self.has_ended() {
            self.ring();
        }
    }

    /// True if the request was one of the protocol's in the send queue.
    pub(super) fn note_failure(&mut self, kind: RequestKind, error: CompletionError) -> bool {
        // The read before a bind has no place of its own: the bind gives that back.
        let has_place = ![RequestKind::Recv, RequestKind::Signal].contains(&kind);
        let is_protocols = has_place && self.note_send(kind);
        if kind == RequestKind::Recv {
            self.note_receive();
        }
        self.has_lost_sends |= is_protocols;
        match error.status().is_flush() {
            true if self.has_ended() => self.ring(),
            true => self.end(error.into(), Certainty::Vague),
            _ if has_place && !is_protocols => {
                self.end(reasons::probe_failed(error), Certainty::Certain);
            }
            _ => self.end(reasons::request_failed(kind, error), Certainty::Certain),
        }
        is_protocols
    }

    pub fn begin_closing(&mut self) {
        self.is_closing = true;
        self.ring();
    }

    #[inline]
    pub fn is_closing(&self) -> bool {
        self.is_closing
    }

    #[cold]
    pub fn end(&mut self, reason: Error, certainty: Certainty) {
        // A device that goes away explains whatever else happens.
        let certainty =
            if reason.kind() == ErrorKind::DeviceGone { Certainty::Certain } else { certainty };
        if !self.is_settled && self.reason.as_ref().is_none_or(|(_, known)| *known < certainty) {
            self.reason = Some((reason, certainty));
        }
        self.stopped = self.qp.take().or(self.stopped.take());
        self.ring();
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.reason.is_some()
    }

    pub(super) fn take_stopped(&mut self) -> Option<Qp<Rts>> {
        self.stopped.take()
    }

    /// Only after the end. `is_finished` is the protocol's word.
    pub(super) fn settle(&mut self, is_finished: bool) {
        self.has_lost_sends |= !is_finished;
        self.is_settled = true;
        self.note_readiness();
    }

    #[inline]
    pub fn is_settled(&self) -> bool {
        self.is_settled
    }

    /// Why it ended, once it is settled.
    #[inline]
    pub fn verdict(&self) -> Option<Error> {
        self.reason.as_ref().filter(|_| self.is_settled).map(|(reason, _)| reason.clone())
    }

    /// Why it takes no new request.
    #[inline]
    pub fn refusal(&self) -> Option<Error> {
        self.verdict().or_else(|| self.is_closing.then(reasons::closed))
    }

    pub(super) fn has_lost_sends(&self) -> bool {
        self.has_lost_sends
    }

    pub(super) fn describe(&self, snapshot: &mut Snapshot) {
        snapshot.in_flight = self.sends;
        snapshot.receives_posted = self.receives;
        snapshot.is_closing = self.is_closing;
        snapshot.ended = self.reason.as_ref().map(|(reason, _)| reason.clone());
        snapshot.waits_for.extend(self.has_requests().then_some(Wait::Acknowledgement));
    }
}
