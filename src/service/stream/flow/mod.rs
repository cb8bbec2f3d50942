//! The stream's flow control as a state machine: bytes, messages and acknowledgements in, and posts
//! out. It knows no device, no clock and no task.

use std::collections::VecDeque;
use std::ops::Deref;

use super::wire::{Hello, MessageHeader, MessageKind, RESERVE, least_credit, violation};
use crate::service::link::Farewell;
use crate::service::{Amount, Snapshot, Wait};
use crate::{Buffer, Result};

/// The memory of one message.
pub(super) trait Chunk: Deref<Target = [u8]> {
    fn capacity(&self) -> usize;

    fn clear(&mut self);

    /// Only what there is room for.
    fn append(&mut self, bytes: &[u8]);
}

impl Chunk for Buffer {
    #[inline]
    fn capacity(&self) -> usize {
        Buffer::capacity(self)
    }

    #[inline]
    fn clear(&mut self) {
        Buffer::clear(self);
    }

    #[inline]
    fn append(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes).expect("the caller has looked at the room");
    }
}

/// What to give to the device.
pub(super) enum Outbound<C> {
    Receive(C),
    Hello(C),
    Message(MessageHeader, Option<C>),
}

pub(super) struct Flow<C> {
    inflow: Inflow<C>,
    outflow: Outflow<C>,
    /// The stream was dropped, so nobody will read.
    is_abandoned: bool,
}

/// Each buffer for data is in one place: `granted`, `owed`, `unread` or `extra`.
struct Inflow<C> {
    window: u32,
    /// The data messages that the peer may still send, as far as we have told it.
    granted: u32,
    /// Credits for receives that are free again, and that the peer has not been told of.
    owed: u32,
    unread: VecDeque<C>,
    /// How much of the first of those has been read.
    offset: usize,
    /// To be posted again, before anything is sent.
    used: Vec<C>,
    /// Credits go alone only by the half window. These buffers make up the difference, so that a
    /// peer with none left need not wait for more than one buffer to be read.
    extra: Vec<C>,
    /// How many of those are in use, and have to be replaced before credits are owed again.
    borrowed: u32,
    has_ended: bool,
    received: Amount,
}

struct Outflow<C> {
    /// Ours, until it is posted.
    hello: Option<C>,
    peer: Option<Hello>,
    credits: u32,
    /// Written, and waiting for credit. Further writes fill up the last.
    queued: VecDeque<C>,
    /// The buffers that the device has.
    in_flight: u32,
    /// The messages that it has, with or without a buffer.
    unacknowledged: u32,
    spare: Vec<C>,
    end: Ending,
    sent: Amount,
}

/// How far the end of our bytes has come.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Open,
    Wanted,
    /// With how many messages, itself included, have to be acknowledged.
    Posted(u32),
    Delivered,
}

/// How many buffers a flow needs in all. The hello's receive becomes one of the extra ones.
pub(super) fn buffers_needed(window: u32, send_depth: u32) -> usize {
    let extra = least_credit(window).saturating_sub(2);
    (window + RESERVE + extra) as usize + send_depth as usize
}

impl<C: Chunk> Flow<C> {
    /// Takes as many `buffers` as are needed, and gives those to post as receives before connecting.
    pub fn new(
        ours: Hello,
        send_depth: u32,
        mut buffers: impl Iterator<Item = C>,
    ) -> (Self, Vec<C>) {
        let window = ours.window;
        let receives = Vec::from_iter(buffers.by_ref().take((window + RESERVE) as usize));
        let mut spare = Vec::from_iter(buffers.by_ref().take(send_depth as usize));
        let mut extra = Vec::with_capacity(least_credit(window) as usize);
        extra.extend(buffers);
        let hello = spare.pop().map(|mut buffer| {
            buffer.clear();
            buffer.append(&ours.encode());
            buffer
        });
        let inflow = Inflow {
            window,
            granted: window,
            owed: 0,
            unread: VecDeque::with_capacity(window as usize + extra.capacity()),
            offset: 0,
            used: Vec::with_capacity(receives.len()),
            extra,
            borrowed: 0,
            has_ended: false,
            received: Amount::default(),
        };
        let outflow = Outflow {
            hello,
            peer: None,
            credits: 0,
            queued: VecDeque::with_capacity(send_depth as usize),
            in_flight: 0,
            unacknowledged: 0,
            spare,
            end: Ending::Open,
            sent: Amount::default(),
        };
        (Self { inflow, outflow, is_abandoned: false }, receives)
    }

    pub fn has_greeted(&self) -> bool {
        self.outflow.peer.is_some()
    }

    /// A message has arrived. After an error, give it no more.
    #[inline]
    pub fn received(&mut self, buffer: C, imm: Option<u32>) -> Result<()> {
        let Self { inflow, outflow, .. } = self;
        let Some(peer) = outflow.peer else {
            outflow.credits = outflow.peer.insert(Hello::decode(&buffer)?).window;
            inflow.extra.push(buffer);
            return Ok(());
        };

        let MessageHeader { kind, credits } = MessageHeader::decode(imm, buffer.len())?;
        if credits > peer.window - outflow.credits {
            return Err(violation("it returned more credits than were used"));
        }
        outflow.credits += credits;
        match kind {
            MessageKind::Credit if credits < least_credit(peer.window) => {
                return Err(violation("it returned less than half a window without data"));
            }
            MessageKind::Credit => inflow.used.push(buffer),
            _ if inflow.has_ended => return Err(violation("it went on after its end")),
            MessageKind::End => inflow.has_ended = true,
            MessageKind::Data if inflow.granted == 0 => {
                return Err(violation("it sent data without credit"));
            }
            MessageKind::Data => inflow.keep(buffer),
        }
        Ok(())
    }

    /// The peer's device has the oldest message that was posted.
    #[inline]
    pub fn acknowledged(&mut self, buffer: Option<C>) {
        let outflow = &mut self.outflow;
        outflow.unacknowledged -= 1;
        if let Ending::Posted(ahead) = outflow.end {
            outflow.end = if ahead > 1 { Ending::Posted(ahead - 1) } else { Ending::Delivered };
        }
        if let Some(buffer) = buffer {
            outflow.in_flight -= 1;
            outflow.spare.push(buffer);
        }
    }

    /// Call it until it gives `None`, after anything has happened.
    #[inline(always)]
    pub fn next_post(&mut self, can_send: bool) -> Option<Outbound<C>> {
        self.inflow.relieve_peer();
        // The credits that we return, and those that we use, both count on these receives.
        if let Some(buffer) = self.inflow.used.pop() {
            return Some(Outbound::Receive(buffer));
        }
        let outbound = can_send.then(|| self.next_send()).flatten()?;
        self.outflow.unacknowledged += 1;
        Some(outbound)
    }

    #[inline(always)]
    fn next_send(&mut self) -> Option<Outbound<C>> {
        let owes_reset = self.owes_reset();
        let Self { inflow, outflow, .. } = self;
        if let Some(hello) = outflow.hello.take() {
            outflow.in_flight += 1;
            return Some(Outbound::Hello(hello));
        }
        let mut data = None;
        let kind = if outflow.credits > 0 && !outflow.queued.is_empty() {
            data = outflow.queued.pop_front().inspect(|buffer| outflow.sent.add(buffer.len()));
            outflow.credits -= 1;
            outflow.in_flight += 1;
            MessageKind::Data
        } else if outflow.end == Ending::Wanted && outflow.may_end() && !owes_reset {
            outflow.end = Ending::Posted(outflow.unacknowledged + 1);
            MessageKind::End
        } else if inflow.owed >= least_credit(inflow.window) && !inflow.has_ended {
            MessageKind::Credit
        } else {
            return None;
        };
        let credits = std::mem::take(&mut inflow.owed);
        inflow.granted += credits;
        Some(Outbound::Message(MessageHeader { kind, credits }, data))
    }

    /// Gives up to `room` bytes to `put`, and tells how many.
    #[inline]
    pub fn read(&mut self, room: usize, mut put: impl FnMut(&[u8])) -> usize {
        let inflow = &mut self.inflow;
        let mut left = room;
        while let Some(first) = inflow.unread.front() {
            let bytes = &first[inflow.offset..];
            if bytes.len() > left {
                put(&bytes[..left]);
                inflow.offset += left;
                return room;
            }
            put(bytes);
            left -= bytes.len();
            inflow.offset = 0;
            inflow.unread.pop_front().into_iter().for_each(|buffer| inflow.recycle(buffer));
        }
        room - left
    }

    /// The bytes that wait to be read, in pieces.
    pub fn unread(&self) -> impl Iterator<Item = &[u8]> {
        let skipped = |index| if index == 0 { self.inflow.offset } else { 0 };
        self.inflow.unread.iter().enumerate().map(move |(index, buffer)| &buffer[skipped(index)..])
    }

    #[inline]
    pub fn peer_has_ended(&self) -> bool {
        self.inflow.has_ended
    }

    /// Whether there are bytes, or the end of them.
    #[inline]
    pub fn is_readable(&self) -> bool {
        !self.inflow.unread.is_empty() || self.inflow.has_ended
    }

    /// Takes as much as there is room for. Only after the peer's hello, and before `end`.
    #[inline]
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        let Outflow { queued, spare, peer, .. } = &mut self.outflow;
        let mut left = bytes;
        while !left.is_empty() {
            if let Some(last) = queued.back_mut().filter(|last| room(*last, *peer) > 0) {
                let (now, later) = left.split_at(room(last, *peer).min(left.len()));
                last.append(now);
                left = later;
            } else if let Some(mut buffer) = spare.pop() {
                buffer.clear();
                queued.push_back(buffer);
            } else {
                break;
            }
        }
        bytes.len() - left.len()
    }

    pub fn is_writable(&self) -> bool {
        let Outflow { queued, spare, peer, .. } = &self.outflow;
        !spare.is_empty() || queued.back().is_some_and(|last| room(last, *peer) > 0)
    }

    #[inline]
    pub fn is_flushed(&self) -> bool {
        self.outflow.is_flushed()
    }

    /// Nothing more will be written.
    pub fn end(&mut self) {
        if self.is_open() {
            self.outflow.end = Ending::Wanted;
        }
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.outflow.end == Ending::Open
    }

    pub fn has_delivered_end(&self) -> bool {
        self.outflow.end == Ending::Delivered
    }

    /// Nothing more will be read.
    pub fn abandon(&mut self) {
        self.is_abandoned = true;
    }

    /// Bytes that the peer takes for delivered will never be read, so it must not see a clean end.
    #[inline]
    fn owes_reset(&self) -> bool {
        self.is_abandoned && !self.inflow.unread.is_empty()
    }

    pub fn farewell(&self) -> Farewell {
        let Self { inflow, outflow, .. } = self;
        // What was written still goes out, unless the peer may be waiting to write before it reads.
        let is_deadlock = outflow.credits == 0 && inflow.is_full() && outflow.in_flight == 0;
        match outflow.end {
            _ if !self.has_greeted() => Farewell::Complete,
            _ if self.owes_reset() && (outflow.is_flushed() || is_deadlock) => Farewell::Reset,
            Ending::Delivered if inflow.has_ended => Farewell::Complete,
            Ending::Delivered => Farewell::AwaitingPeer,
            _ => Farewell::Delivering,
        }
    }

    pub fn describe(&self, snapshot: &mut Snapshot) {
        let Self { inflow, outflow, .. } = self;
        snapshot.sent = outflow.sent;
        snapshot.received = inflow.received;
        snapshot.queued = Amount::of(outflow.queued.iter().map(|buffer| buffer.len()));
        snapshot.unread = Amount::of(self.unread().map(<[u8]>::len));
        snapshot.credits = Some(outflow.credits);
        snapshot.peers_credits = Some(inflow.granted);
        let waits = [
            (Wait::Credit, outflow.credits == 0 && !outflow.queued.is_empty()),
            (Wait::Reader, inflow.granted == 0 && inflow.is_full() && !inflow.has_ended),
            (Wait::PeersEnd, self.is_abandoned && self.farewell() == Farewell::AwaitingPeer),
        ];
        snapshot.waits_for.extend(waits.iter().filter(|(_, holds)| *holds).map(|(wait, _)| *wait));
    }
}

/// How much more a message to `peer` can take.
#[inline]
fn room(buffer: &impl Chunk, peer: Option<Hello>) -> usize {
    buffer.capacity().min(peer.map_or(0, |peer| peer.message_size as usize)) - buffer.len()
}

impl<C: Chunk> Inflow<C> {
    /// A short message joins the one before, so that the window is one of bytes, as on TCP.
    #[inline]
    fn keep(&mut self, buffer: C) {
        self.granted -= 1;
        self.received.add(buffer.len());
        match self.unread.back_mut().filter(|last| buffer.len() <= last.capacity() - last.len()) {
            Some(last) => {
                last.append(&buffer);
                self.recycle(buffer);
            }
            None => self.unread.push_back(buffer),
        }
    }

    #[inline]
    fn recycle(&mut self, buffer: C) {
        if self.borrowed > 0 {
            self.borrowed -= 1;
            return self.extra.push(buffer);
        }
        self.used.push(buffer);
        self.owed += 1;
    }

    fn is_full(&self) -> bool {
        self.unread.len() >= self.window as usize
    }

    /// Makes a credit message due, if the peer cannot send though the window has room.
    #[inline]
    fn relieve_peer(&mut self) {
        if self.granted > 0 || self.is_full() || self.has_ended {
            return;
        }
        let missing = least_credit(self.window).saturating_sub(self.owed);
        self.used.extend(self.extra.drain(self.extra.len() - missing as usize..));
        self.borrowed += missing;
        self.owed += missing;
    }
}

impl<C> Outflow<C> {
    #[inline]
    fn is_flushed(&self) -> bool {
        self.queued.is_empty() && self.in_flight == 0
    }

    /// The peer may disconnect once it has the end. So that no acknowledgement of data can be lost
    /// by that, the end waits for them all.
    fn may_end(&self) -> bool {
        self.is_flushed() && self.peer.is_some()
    }
}

#[cfg(test)]
mod tests;
