//! The messages that have arrived, and the refilling of receives.

use std::collections::VecDeque;
use std::fmt;
use std::mem::replace;
use std::ops::Deref;
use std::sync::Arc;

use super::receivers::Receivers;
use super::supply::Supply;
use crate::service::driver::SharedReceives;
use crate::service::link::{Lack, LinkQueues, Litter};
use crate::service::{Amount, Snapshot, Wait};
use crate::{Buffer, Error, ErrorKind, Exposed, Memory, Region, Success};

/// A message from the peer. It derefs to its bytes, and dropping it frees its buffer for another.
///
/// With the default pool, keeping more than [`recv_depth`](crate::service::Config::recv_depth)
/// messages leaves fewer receives posted, and keeping twice as many holds the peer back until one
/// is dropped. Copy what you keep for long.
pub struct Message {
    pub(super) buffer: Buffer,
    pub(super) success: Success,
    pub(super) returned: Memory,
}

impl Message {
    /// The sender's immediate data.
    #[inline]
    pub fn imm(&self) -> Option<u32> {
        self.success.imm()
    }

    /// For a [`write_with_imm`](super::Connection::write_with_imm), how many bytes it wrote. Those
    /// went to exposed memory, and the message itself is empty.
    #[inline]
    pub fn written(&self) -> Option<usize> {
        self.success.is_write().then(|| self.success.byte_len())
    }

    /// The range of the [`Loan`](super::Loan) that this message gave back, which the peer can no
    /// longer reach. For the other kinds of region, see [`returned_memory`](Self::returned_memory).
    pub fn returned(&self) -> Option<&Region<Exposed>> {
        if let Memory::Exposed(range) = &self.returned { Some(range) } else { None }
    }

    /// The same for a range of any kind.
    pub fn returned_memory(&self) -> Option<&Memory> {
        Some(&self.returned).filter(|range| !matches!(range, Memory::None))
    }

    #[cold]
    pub(super) fn discard(self, queues: &mut LinkQueues) {
        queues.discard(self.buffer.into());
        queues.discard(self.returned);
    }

    /// Its buffer, to change or to send on without a copy. It still counts as a kept message, and
    /// returns to the pool of receive buffers when it is dropped.
    #[inline]
    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.buffer
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Message({:?}, {:?})", self.buffer, self.success)
    }
}

pub(super) struct Inbox {
    /// A message stays here until the poll that returns it, so cancelling loses none.
    messages: VecDeque<Message>,
    /// How many of the first of those were copied out of an SRQ's pool.
    evacuated: usize,
    /// The most that are posted and unread together, except on an SRQ.
    depth: usize,
    supply: Supply,
    /// A refill has found no buffer. On an SRQ, a receiver has found none to copy into.
    is_starved: bool,
    /// Why messages were thrown away.
    loss: Option<Error>,
    received: Amount,
    pub receivers: Receivers,
}

/// A buffer that an SRQ can have back, once the link's lock is free.
type Spared = (Buffer, Arc<SharedReceives>);

impl Inbox {
    pub fn new(depth: u32, supply: Supply) -> Self {
        let depth = depth as usize;
        // On an SRQ nothing has checked the depth, and most connections are idle.
        let room = if matches!(supply, Supply::Srq(..)) { 0 } else { depth };
        Self {
            messages: VecDeque::with_capacity(room),
            evacuated: 0,
            depth,
            supply,
            is_starved: false,
            loss: None,
            received: Amount::default(),
            receivers: Receivers::default(),
        }
    }

    #[inline(always)]
    pub fn push(&mut self, queues: &mut LinkQueues, message: Message) {
        self.received.add(message.success.byte_len());
        self.messages.push_back(message);
        self.receivers.wake_one(&mut queues.deferred);
        if self.is_starved {
            self.refill(queues);
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    #[inline]
    pub fn is_on_srq(&self) -> bool {
        matches!(self.supply, Supply::Srq(..))
    }

    /// Only if there is a message. It is taken last, and so moves straight to the caller.
    #[inline(always)]
    pub fn pop(&mut self, queues: &mut LinkQueues) -> Message {
        self.refill_beside(queues, self.messages.len() - 1);
        self.messages.pop_front().expect("the caller asked `is_empty`")
    }

    /// The first message, as a copy if the SRQ is short. `None` if that has to wait for memory.
    pub fn pop_from_srq(&mut self, queues: &mut LinkQueues) -> Option<(Message, Option<Spared>)> {
        let Supply::Srq(srq, reserve) = &mut self.supply else { return None };
        let first = self.messages.front_mut()?;
        let mut spared = None;
        if self.evacuated > 0 {
            self.evacuated -= 1;
        } else if srq.is_short() {
            if let Some(original) = reserve.exchange(srq.pool(), &mut first.buffer) {
                spared = Some((original, srq.clone()));
            } else if reserve.has_buffers() && !queues.is_settled() {
                self.is_starved = true;
                queues.ring();
                return None;
            }
        }
        // Others may have been woken for their messages, and have had to wait again.
        if replace(&mut self.is_starved, false) {
            self.receivers.wake_up_to(self.messages.len(), &mut queues.deferred);
        }
        self.messages.pop_front().map(|message| (message, spared))
    }

    /// Posts the receives that are missing.
    pub fn refill(&mut self, queues: &mut LinkQueues) {
        self.refill_beside(queues, self.messages.len());
    }

    fn has_room(&self, queues: &LinkQueues, unread: usize) -> bool {
        queues.receives() as usize + unread < self.depth && queues.is_running()
    }

    fn refill_beside(&mut self, queues: &mut LinkQueues, unread: usize) {
        while self.has_room(queues, unread) {
            let taken = match &mut self.supply {
                Supply::Own(pool) => pool.take(),
                Supply::Shared(pool, reserve) => pool
                    .take_unless_last()
                    .or_else(|| if queues.receives() == 0 { reserve.take(pool) } else { None }),
                Supply::Srq(..) | Supply::Released => return,
            };
            let Some(buffer) = taken else {
                if !replace(&mut self.is_starved, true) || queues.receives() == 0 {
                    queues.ring();
                }
                return;
            };
            queues.post_recv(buffer);
        }
        // On an SRQ it is a receiver that waits, and only waking it ends that.
        if !self.is_on_srq() {
            self.is_starved = false;
        }
    }

    pub fn lack(&self, queues: &LinkQueues) -> Option<Lack> {
        match &self.supply {
            _ if !self.is_starved => None,
            Supply::Own(pool) => Some(Lack::BufferOf(pool.clone())),
            // The next message to arrive is a reason to try again. And a place in the pool's line
            // would take the buffers that the program needs for its replies.
            Supply::Shared(..) if queues.receives() > 0 => None,
            _ => Some(Lack::Time),
        }
    }

    pub fn supply(&mut self, queues: &mut LinkQueues, buffer: Option<Buffer>) {
        match buffer {
            Some(buffer) if self.has_room(queues, self.messages.len()) => queues.post_recv(buffer),
            Some(buffer) => queues.discard(buffer.into()),
            None if self.is_on_srq() => {
                self.is_starved = false;
                return self.receivers.wake_up_to(self.messages.len(), &mut queues.deferred);
            }
            None => {}
        }
        self.refill(queues);
    }

    /// A receiver leaves the line. If it was woken for a message that is still there, the next is.
    pub fn cancel(&mut self, queues: &mut LinkQueues, ticket: u64) {
        if self.receivers.leave(ticket, &mut queues.deferred) && !self.messages.is_empty() {
            self.receivers.wake_one(&mut queues.deferred);
        }
    }

    /// Throws away all but the first `kept`.
    pub fn truncate(&mut self, queues: &mut LinkQueues, kept: usize) {
        let kept = kept.min(self.messages.len());
        self.evacuated = self.evacuated.min(kept);
        self.messages.drain(kept..).for_each(|message| message.discard(queues));
    }

    /// How many unread messages are still in the buffers that they arrived in.
    fn held(&self) -> usize {
        self.messages.len() - self.evacuated
    }

    pub fn held_of_srq(&self, queues: &LinkQueues) -> Option<usize> {
        let held = self.held();
        // One that is still connecting may be no client at all, and nobody is cut off for its sake.
        let is_live = queues.has_started() && !queues.has_ended();
        (self.is_on_srq() && (held > 0 || is_live)).then_some(held)
    }

    /// Gives the SRQ's buffers that are free then.
    pub fn evacuate(&mut self, queues: &LinkQueues) -> Vec<Buffer> {
        let held = self.held();
        let Supply::Srq(srq, reserve) = &mut self.supply else { return Vec::new() };
        if queues.has_ended() {
            // No more can come, so the last ones need no limit.
            reserve.allow(held);
        }
        let copy_out = |message: &mut Message| reserve.exchange(srq.pool(), &mut message.buffer);
        let freed = Vec::from_iter(self.messages.range_mut(self.evacuated..).map_while(copy_out));
        self.evacuated += freed.len();
        freed
    }

    pub fn too_far_ahead(&self) -> Error {
        let message = format!(
            "the peer was {} messages ahead of `recv`, and those had used up the shared receives \
             of all connections. Have it wait for replies, read sooner, keep fewer messages, or \
             enlarge the SRQ's pool",
            self.messages.len()
        );
        Error::new(ErrorKind::LimitExceeded, message)
    }

    /// The last resort, for a connection that has ended. False if it has lost nothing by that.
    pub fn give_up_held(&mut self, queues: &mut LinkQueues) -> bool {
        let why = if queues.has_started() {
            // It may have ended since the last evacuation.
            self.evacuate(queues).into_iter().for_each(|buffer| queues.discard(buffer.into()));
            "and no memory could be registered for copies. Check `ulimit -l`"
        } else {
            // Nothing stops its queue pair yet, so more would come without a limit.
            "before this side had finished connecting. Any later ones were dropped too. Have the \
             peer wait for a first reply"
        };
        if self.held() == 0 {
            return false;
        }
        let message = format!(
            "the peer's last {} messages were dropped unread. They had used up the shared receives \
             of all connections, {why}",
            self.held()
        );
        self.loss.get_or_insert(Error::new(ErrorKind::LimitExceeded, message));
        self.truncate(queues, self.evacuated);
        true
    }

    /// What `recv` says at the end. Messages can be dropped after the link has its `verdict`.
    pub fn explain(&self, verdict: Error) -> Error {
        self.loss.clone().unwrap_or(verdict)
    }

    /// Unread messages still hold buffers of an SRQ, so that stays until they are gone.
    pub fn release(&mut self, queues: &mut LinkQueues) {
        if self.is_on_srq() && !self.is_empty() {
            return;
        }
        match replace(&mut self.supply, Supply::Released) {
            Supply::Own(pool) | Supply::Shared(pool, _) => queues.leave(Litter::Pool(pool)),
            // The driver, which the supervisor still has, holds the SRQ too.
            Supply::Srq(..) | Supply::Released => {}
        }
    }

    pub fn describe(&self, queues: &LinkQueues, snapshot: &mut Snapshot) {
        snapshot.received = self.received;
        snapshot.unread = Amount::of(self.messages.iter().map(|it| it.success.byte_len()));
        let is_srq_empty = matches!(&self.supply, Supply::Srq(srq, _) if srq.pending() == 0);
        let lacks_buffer = is_srq_empty || self.is_starved && queues.receives() == 0;
        snapshot.waits_for.extend((self.messages.len() >= self.depth).then_some(Wait::Reader));
        snapshot.waits_for.extend(lacks_buffer.then_some(Wait::Buffer));
    }
}
