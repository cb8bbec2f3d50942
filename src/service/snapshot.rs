//! What an operator can see.

use std::fmt;
use std::net::SocketAddr;

use crate::Error;

/// So many bytes, in so many messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Amount {
    /// Their lengths together.
    pub bytes: u64,
    /// On a stream, the messages that its bytes were cut into.
    pub messages: u64,
}

impl Amount {
    #[inline]
    pub(super) fn add(&mut self, len: usize) {
        self.bytes += len as u64;
        self.messages += 1;
    }

    pub(super) fn of(lengths: impl IntoIterator<Item = usize>) -> Self {
        let mut amount = Self::default();
        lengths.into_iter().for_each(|len| amount.add(len));
        amount
    }
}

/// What a stream or a connection waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// The peer's program to read, since a stream has written more than the peer has room for.
    Credit,
    /// The peer's device to acknowledge requests. If that lasts, the peer of a connection has no
    /// receive posted, or the network is losing packets.
    Acknowledgement,
    /// Our own program to read, since there is no room for more.
    Reader,
    /// Our own program to drop messages, or other buffers of the pool that receives.
    Buffer,
    /// The peer to end its direction of a stream that was dropped.
    PeersEnd,
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Credit => "the peer to read",
            Self::Acknowledgement => "the peer to acknowledge",
            Self::Reader => "this side to read",
            Self::Buffer => "a buffer to receive into",
            Self::PeersEnd => "the peer's end",
        })
    }
}

/// A [`Stream`](super::Stream) or a [`Connection`](super::Connection) at one moment. `Display`
/// gives one line, which is also what their `Debug` shows.
///
/// Nothing here reads a clock. One that is stuck has the same [`waits_for`](Self::waits_for) and
/// the same counts in two snapshots, and one that is idle waits for nothing.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Snapshot {
    /// The device's name.
    pub device: String,
    /// The device's port.
    pub port: u8,
    /// The number of its queue pair, as `rdma resource show qp` lists it.
    pub qp_num: u32,
    /// Our address, if rdma_cm or a TCP stream made the connection.
    pub local_addr: Option<SocketAddr>,
    /// The peer's address, likewise.
    pub peer_addr: Option<SocketAddr>,
    /// The data, sends and writes that were given to the device.
    pub sent: Amount,
    /// The data and messages that have arrived.
    pub received: Amount,
    /// A connection's reads and atomics that were given to the device.
    pub fetched: Amount,
    /// What was accepted from the program, and not yet given to the device.
    pub queued: Amount,
    /// What has arrived, and was not read yet.
    pub unread: Amount,
    /// How many requests the device has in the send queue.
    pub in_flight: u32,
    /// How many receives are posted, not counting those of an SRQ.
    pub receives_posted: u32,
    /// On a stream, how many messages we may send before the peer returns credits.
    pub credits: Option<u32>,
    /// On a stream, how many the peer may send.
    pub peers_credits: Option<u32>,
    /// How many of a connection's loans have not ended.
    pub loans: usize,
    /// What holds it up, in either direction. A reader that waits for data is idle, and not listed.
    pub waits_for: Vec<Wait>,
    /// It was closed or dropped, and finishes what it had.
    pub is_closing: bool,
    /// Why it is over.
    pub ended: Option<Error>,
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((local, peer)) = self.local_addr.zip(self.peer_addr) {
            write!(f, "{local} to {peer}, ")?;
        }
        let Self { device, qp_num, sent, received, queued, unread, .. } = self;
        write!(
            f,
            "QP {qp_num} on {device}, {} bytes sent, {} received",
            sent.bytes, received.bytes
        )?;
        for (amount, what) in [(queued, "queued"), (unread, "unread")] {
            if amount.messages > 0 {
                write!(f, ", {} {what} in {} messages", amount.bytes, amount.messages)?;
            }
        }
        if let Some(reason) = &self.ended {
            return write!(f, ", closed: {reason}");
        }
        f.write_str(if self.is_closing { ", closing" } else { ", open" })?;
        let Some((first, others)) = self.waits_for.split_first() else {
            return f.write_str(if unread.messages == 0 { ", idle" } else { "" });
        };
        write!(f, ", waits for {first}")?;
        others.iter().try_for_each(|wait| write!(f, " and for {wait}"))
    }
}

/// A [`Driver`](super::Driver) at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DriverSnapshot {
    /// The device's name.
    pub device: String,
    /// False once its runtime has shut down.
    pub is_running: bool,
    /// The capacity of each of its CQs.
    pub cqs: Vec<u32>,
    /// How many completions it has polled.
    pub completions: u64,
    /// How many receives its SRQ has posted, if it has one.
    pub srq_pending: Option<usize>,
    /// Its streams and connections, including those that a library such as hyper owns, those that
    /// still close in the background, and those that are over and were not dropped.
    pub connections: Vec<Snapshot>,
}

/// A listener at one moment.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ListenerSnapshot {
    /// How many clients have not finished connecting.
    pub connecting: usize,
    /// How many wait for `accept`.
    pub waiting: usize,
    /// How many were refused or gave up, and so never came out of `accept`.
    pub passed_over: u64,
    /// Why the last of those was.
    pub last_failure: Option<Error>,
    /// The error that has ended tonic's `serve_with_incoming`, which itself returns `Ok` then.
    pub ended: Option<Error>,
    /// The drivers that the listener has made, with their streams.
    pub drivers: Vec<DriverSnapshot>,
}
