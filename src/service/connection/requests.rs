//! The requests of a connection's send queue, from their first poll to their result.
//!
//! A request that finds the queue full leaves itself here, and the driver posts it when its turn
//! has come. So the order is strict, and a future that nobody polls holds up no other.

use std::collections::VecDeque;
use std::mem;
use std::task::{Poll, Waker};

use super::{Failed, Payload};
use crate::service::link::LinkQueues;
use crate::service::wakers::Sleeper;
use crate::service::{Amount, Snapshot};
use crate::{Access, Error, Memory, Rc, Readable, Refused, Window};
use crate::{RemoteSlice, Request};

/// A request without its memory.
pub(super) enum Errand {
    Send,
    SendWithImm(u32),
    SendWithInvalidate(RemoteSlice),
    Write(RemoteSlice),
    WriteWithImm(RemoteSlice, u32),
    Read(RemoteSlice),
    CompareSwap(RemoteSlice, u64, u64),
    FetchAdd(RemoteSlice, u64),
    /// `lend` has a clone of the range, so no owner is dropped with this.
    Bind(Memory, Access),
}

impl Errand {
    #[inline]
    fn fits(&self, queues: &LinkQueues) -> bool {
        if matches!(self, Self::Bind(..)) { queues.can_bind() } else { queues.can_send() }
    }

    /// `inline` stands in for `memory` unless it is empty.
    #[inline(always)]
    fn post(
        self,
        queues: &mut LinkQueues,
        memory: Memory,
        inline: &[u8],
    ) -> Result<(), (Error, Memory)> {
        let request = match (self, memory) {
            (Self::Bind(range, access), Memory::Window(window)) => {
                let posted = queues.bind(bind(window, range, access));
                return posted.map_err(|refused| failed(refused, Memory::Window));
            }
            (operation, _) if !inline.is_empty() => {
                let posted = queues.post(operation.outgoing(inline));
                return posted.map_err(|refused| failed(refused, |()| Memory::None));
            }
            (Self::Read(from), memory) => Request::read(memory, from),
            (Self::FetchAdd(word, add), memory) => Request::fetch_add(memory, word, add),
            (Self::CompareSwap(word, expected, new), memory) => {
                Request::compare_swap(memory, word, expected, new)
            }
            (operation, memory) => operation.outgoing(memory),
        };
        queues.post(request).map_err(|refused| failed(refused, |memory| memory))
    }

    #[inline(always)]
    fn outgoing<M: Readable>(self, memory: M) -> Request<Rc, M> {
        match self {
            Self::Send => Request::send(memory),
            Self::SendWithImm(imm) => Request::send_with_imm(memory, imm),
            Self::SendWithInvalidate(lent) => Request::send_with_invalidate(memory, lent),
            Self::Write(to) => Request::write(memory, to),
            Self::WriteWithImm(to, imm) => Request::write_with_imm(memory, to, imm),
            _ => unreachable!("the others take no inline bytes, and a bind takes a window"),
        }
    }
}

fn bind(window: Window, range: Memory, access: Access) -> Request<Rc, Window> {
    match range {
        Memory::Exposed(range) => Request::bind(window, range, access),
        Memory::ReadOnly(range) => Request::bind_any(window, range, access),
        Memory::DmaBuf(range) => Request::bind_any(window, range, access),
        _ => unreachable!("`lend` takes a region"),
    }
}

#[inline(always)]
fn byte_len(memory: &Memory) -> usize {
    match memory {
        Memory::Buffer(buffer) => buffer.len(),
        Memory::ReadOnly(region) => region.len(),
        Memory::Exposed(region) => region.len(),
        Memory::DmaBuf(region) => region.len(),
        Memory::List(pieces) => byte_len_of_list(pieces),
        _ => 0,
    }
}

fn byte_len_of_list(pieces: &[Memory]) -> usize {
    pieces.iter().map(byte_len).sum()
}

#[cold]
fn failed<T>(refused: Refused<T>, erase: impl FnOnce(T) -> Memory) -> (Error, Memory) {
    let (reason, memory) = refused.into_parts();
    (reason.into(), erase(memory))
}

#[derive(Default)]
pub(super) struct Requests {
    /// It grows to the most requests that there were at once.
    slots: Vec<RequestSlot>,
    free: Vec<usize>,
    /// In the order of the send queue, which is that of its completions.
    posted: VecDeque<usize>,
    /// By rising ticket.
    waiting: VecDeque<InLine>,
    next_ticket: u64,
    /// Used copies of inline bytes, kept for their capacity.
    copies: Vec<Vec<u8>>,
    sent: Amount,
    fetched: Amount,
}

struct InLine {
    ticket: u64,
    slot: usize,
    operation: Errand,
    inline: Option<Vec<u8>>,
}

#[derive(Default)]
struct RequestSlot {
    stage: RequestStage,
    /// Empty while the device has the request.
    memory: Memory,
    /// It outlasts the request: the slot freed last is taken first, mostly by the same task.
    sleeper: Sleeper,
}

#[derive(Default)]
enum RequestStage {
    /// With its ticket.
    Waiting(u64),
    #[default]
    Posted,
    /// Posted, and its future is gone.
    Cancelled,
    Succeeded,
    Refused(Error),
    /// It fails with the connection's reason, once that is settled.
    Flushed,
}

impl RequestSlot {
    /// Even a refusal takes a turn of its task, so a loop of them starves no other.
    #[cold]
    fn refuse(&mut self, queues: &mut LinkQueues, reason: Error, memory: Memory) {
        self.stage = RequestStage::Refused(reason);
        self.memory = memory;
        self.sleeper.wake(&mut queues.deferred);
    }
}

impl Requests {
    /// Posts a request or puts it in line, and gives its slot.
    #[inline]
    pub fn submit<M: Payload>(
        &mut self,
        queues: &mut LinkQueues,
        operation: impl FnOnce() -> Errand,
        memory: M,
        waker: &Waker,
    ) -> usize {
        let index = self.occupy(queues, waker);
        memory.erase(|memory, inline| {
            let operation = operation();
            if self.waiting.is_empty() && operation.fits(queues) && !queues.is_closing() {
                self.post(queues, index, operation, memory, inline);
            } else {
                self.put_in_line(queues, index, operation, memory, inline);
            }
        });
        index
    }

    #[inline(always)]
    fn post(
        &mut self,
        queues: &mut LinkQueues,
        index: usize,
        operation: Errand,
        memory: Memory,
        inline: &[u8],
    ) {
        let len = byte_len(&memory) + inline.len();
        let count = match operation {
            Errand::Bind(..) => None,
            Errand::Read(_) | Errand::CompareSwap(..) | Errand::FetchAdd(..) => {
                Some(&mut self.fetched)
            }
            _ => Some(&mut self.sent),
        };
        match operation.post(queues, memory, inline) {
            Ok(()) => {
                count.into_iter().for_each(|count| count.add(len));
                self.slots[index].stage = RequestStage::Posted;
                self.posted.push_back(index);
            }
            Err((reason, memory)) => self.slots[index].refuse(queues, reason, memory),
        }
    }

    fn put_in_line(
        &mut self,
        queues: &mut LinkQueues,
        index: usize,
        operation: Errand,
        memory: Memory,
        inline: &[u8],
    ) {
        let slot = &mut self.slots[index];
        if let Some(reason) = queues.refusal() {
            return slot.refuse(queues, reason, memory);
        }
        let ticket = self.next_ticket;
        self.next_ticket += 1;
        slot.stage = RequestStage::Waiting(ticket);
        slot.memory = memory;
        let inline = (!inline.is_empty()).then(|| {
            let mut copy = self.copies.pop().unwrap_or_default();
            inline.clone_into(&mut copy);
            copy
        });
        self.waiting.push_back(InLine { ticket, slot: index, operation, inline });
    }

    #[inline]
    fn occupy(&mut self, queues: &mut LinkQueues, waker: &Waker) -> usize {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(RequestSlot::default());
            self.slots.len() - 1
        });
        self.slots[index].sleeper.remember(waker, &mut queues.deferred);
        index
    }

    /// Frees the slot, and gives its memory.
    #[inline]
    pub fn vacate(&mut self, index: usize) -> Memory {
        self.free.push(index);
        mem::take(&mut self.slots[index].memory)
    }

    /// Posts those whose turn has come.
    #[inline]
    pub fn advance(&mut self, queues: &mut LinkQueues) {
        while self.waiting.front().is_some_and(|first| first.operation.fits(queues)) {
            self.post_first_in_line(queues);
        }
    }

    #[inline(never)]
    fn post_first_in_line(&mut self, queues: &mut LinkQueues) {
        let Some(InLine { slot, operation, inline, .. }) = self.waiting.pop_front() else {
            return;
        };
        let memory = mem::take(&mut self.slots[slot].memory);
        self.post(queues, slot, operation, memory, inline.as_deref().unwrap_or_default());
        // One that was refused may have any length.
        self.copies
            .extend(inline.filter(|_| matches!(self.slots[slot].stage, RequestStage::Posted)));
    }

    #[inline(always)]
    pub fn complete(&mut self, queues: &mut LinkQueues, memory: Memory, succeeded: bool) {
        let Some(index) = self.posted.pop_front() else { return queues.discard(memory) };
        let slot = &mut self.slots[index];
        if matches!(slot.stage, RequestStage::Cancelled) {
            queues.discard(memory);
            return self.free.push(index);
        }
        slot.memory = memory;
        slot.stage = if succeeded { RequestStage::Succeeded } else { RequestStage::Flushed };
        if succeeded {
            slot.sleeper.wake(&mut queues.deferred);
        }
    }

    #[inline]
    pub fn has_succeeded(&self, index: usize) -> bool {
        matches!(self.slots[index].stage, RequestStage::Succeeded)
    }

    /// For a request that has not succeeded. Once this is ready, the slot is no longer the caller's.
    pub fn poll_failure(
        &mut self,
        queues: &mut LinkQueues,
        index: usize,
        waker: &Waker,
    ) -> Poll<Failed<Memory>> {
        let slot = &mut self.slots[index];
        let error = match &slot.stage {
            RequestStage::Refused(error) => Some(error.clone()),
            _ => queues.verdict(),
        };
        let Some(error) = error else {
            slot.sleeper.remember(waker, &mut queues.deferred);
            return Poll::Pending;
        };
        let is_back = !matches!(slot.stage, RequestStage::Posted);
        Poll::Ready(Failed::new(error, Some(self.vacate(index)).filter(|_| is_back)))
    }

    /// The future in this slot was dropped. Gives whether its request never went to the device, and
    /// the memory to drop once the lock is free.
    pub fn cancel(&mut self, queues: &mut LinkQueues, index: usize) -> (bool, Memory) {
        let slot = &mut self.slots[index];
        slot.sleeper.forget(&mut queues.deferred);
        if matches!(slot.stage, RequestStage::Posted) {
            slot.stage = RequestStage::Cancelled;
            return (false, Memory::None);
        }
        let is_unsent = matches!(slot.stage, RequestStage::Waiting(_) | RequestStage::Refused(_));
        if let RequestStage::Waiting(ticket) = slot.stage {
            if let Ok(place) = self.waiting.binary_search_by_key(&ticket, |it| it.ticket) {
                self.waiting.remove(place);
            }
        }
        (is_unsent, self.vacate(index))
    }

    pub fn is_finished(&self) -> bool {
        self.waiting.is_empty() && self.posted.is_empty()
    }

    pub fn settle(&mut self, queues: &mut LinkQueues) {
        self.waiting.clear();
        self.posted.clear();
        self.slots.iter_mut().for_each(|slot| slot.sleeper.wake_once(&mut queues.deferred));
    }

    pub fn describe(&self, snapshot: &mut Snapshot) {
        let len = |it: &InLine| {
            byte_len(&self.slots[it.slot].memory) + it.inline.as_ref().map_or(0, Vec::len)
        };
        snapshot.queued = Amount::of(self.waiting.iter().map(len));
        snapshot.sent = self.sent;
        snapshot.fetched = self.fetched;
    }
}
