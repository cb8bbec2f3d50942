//! Lent windows, which stay bound for as long as the peer may use them.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use super::Messages;
use crate::service::link::{LinkQueues, LinkState, SharedLink};
use crate::{
    Completion, Error, ErrorKind, Memory, Region, RegionKind, RemoteSlice, Result, Window,
};

/// Bounds what a peer that gives nothing back can cost.
const MAX_LOANS: usize = 1024;

/// A range that the peer can reach, from [`Connection::lend`](super::Connection::lend).
///
/// **Dropping it does not end the loan.** A call that is cancelled may have told the peer already,
/// and a write to a window that is gone would fail both queue pairs. So the connection keeps the
/// window bound and the memory alive, until one of these happens:
///
/// - The peer gives it back, with
///   [`send_with_invalidate`](super::Connection::send_with_invalidate). That message has the range
///   in [`returned`](super::Message::returned).
/// - You [`revoke`](Self::revoke) it.
/// - A [`send_lending`](super::Connection::send_lending) is refused, or dropped before it was sent.
/// - The connection ends.
///
/// Until then the peer's late write can land, so do not use the range for another call.
/// [`ended`](Self::ended) waits for that moment, and so does
/// [`Connection::reclaimed`](super::Connection::reclaimed) if the `Loan` is gone.
#[must_use = "the peer needs its `remote`, and dropping it does not end the loan"]
pub struct Loan {
    pub(super) link: Arc<SharedLink<Messages>>,
    pub(super) remote: RemoteSlice,
    pub(super) id: u64,
}

impl Loan {
    /// What the peer needs to use the range.
    pub fn remote(&self) -> RemoteSlice {
        self.remote
    }

    /// Ends the loan now, unless it has ended already. Call it when the peer has said that it is
    /// done: if it uses the range after this, or gives it back, the connection fails.
    pub fn revoke(self) {
        self.end_if(|_| true);
    }

    /// Waits until the loan has ended, in any of its ways. The peer cannot reach the range then.
    pub async fn ended(&self) {
        let has_ended = |loans: &mut Loans| loans.find(self).is_none();
        self.link.until_ready(|state| has_ended(&mut state.protocol.loans).then_some(())).await;
    }

    /// False if it has ended, while its connection has not.
    pub(super) fn begin_announcing(&self) -> bool {
        let LinkState { queues, protocol } = &mut *self.link.lock();
        protocol.loans.find(self).map(|lent| lent.announcements += 1).is_some()
            || queues.has_ended()
    }

    /// Takes back so many announcements that had begun, and never went to the device.
    pub(super) fn end_unless_announced(&self, unsent: u64) {
        self.end_if(|lent| {
            lent.announcements -= unsent;
            lent.announcements == 0
        });
    }

    fn end_if(&self, is_due: impl FnOnce(&mut Lent) -> bool) {
        let mut state = self.link.lock();
        let LinkState { queues, protocol: Messages { loans, .. } } = &mut *state;
        if loans.find(self).is_some_and(is_due) {
            loans.revoked += 1;
            let range = loans.bound.remove(&self.remote.key()).map(Lent::end);
            queues.note_readiness();
            drop(state);
            drop(range);
        }
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Loan({:?})", self.remote)
    }
}

/// Which bytes of which registration a range is.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    registration: usize,
    start: u64,
    end: u64,
}

impl Extent {
    pub fn of<K: RegionKind>(range: &Region<K>) -> Self {
        let start = range.remote().address();
        Self { registration: range.as_raw().addr(), start, end: start + range.len() as u64 }
    }

    fn overlaps(self, other: Self) -> bool {
        self.registration == other.registration
            && self.start.max(other.start) < self.end.min(other.end)
    }
}

struct Lent {
    id: u64,
    window: Window,
    /// Beside the window's own clone, so that dropping the window drops no owner.
    range: Memory,
    extent: Extent,
    /// The calls of `send_lending` that may reach the peer.
    announcements: u64,
}

impl Lent {
    /// The window goes under the lock, so that nobody finds the loan gone while it is still bound.
    fn end(self) -> Memory {
        drop(self.window);
        self.range
    }
}

#[derive(Default)]
pub(super) struct Loans {
    /// By key. Keys come round again, so each loan has an id as well.
    bound: HashMap<u32, Lent>,
    /// Given back, and ready for another bind.
    spare: Vec<Window>,
    next_id: u64,
    revoked: u64,
}

impl Loans {
    pub fn count(&self) -> usize {
        self.bound.len()
    }

    pub fn revoked(&self) -> u64 {
        self.revoked
    }

    pub fn covers(&self, extent: Extent) -> bool {
        self.bound.values().any(|lent| lent.extent.overlaps(extent))
    }

    /// An unbound window; `None` once the connection has ended.
    pub fn window(&mut self, queues: &mut LinkQueues) -> Option<Result<Window>> {
        if let Err(error) = self.check_room() {
            return Some(Err(error));
        }
        self.spare.pop().map(Ok).or_else(|| queues.alloc_window())
    }

    fn check_room(&self) -> Result<()> {
        if self.bound.len() < MAX_LOANS {
            return Ok(());
        }
        let message = format!(
            "cannot lend more than {MAX_LOANS} ranges at once. Dropping a `Loan` does not end it: \
             revoke it, or have the peer give it back with `send_with_invalidate`. Announce it with \
             `send_lending` if the call can be cancelled"
        );
        Err(Error::new(ErrorKind::LimitExceeded, message))
    }

    /// Gives the loan's id. Others may have taken the room while the bind was under way.
    pub fn insert<K: RegionKind>(
        &mut self,
        key: u32,
        window: Window,
        range: &Region<K>,
    ) -> Result<u64> {
        self.check_room()?;
        self.next_id += 1;
        let extent = Extent::of(range);
        let range = K::into_memory(range.clone());
        self.bound.insert(key, Lent { id: self.next_id, window, range, extent, announcements: 0 });
        Ok(self.next_id)
    }

    fn find(&mut self, loan: &Loan) -> Option<&mut Lent> {
        self.bound.get_mut(&loan.remote.key()).filter(|lent| lent.id == loan.id)
    }

    #[cold]
    pub fn take_back(&mut self, queues: &mut LinkQueues, receive: &Completion) -> Option<Memory> {
        let key = receive.result().ok()?.invalidated_key()?;
        let Lent { mut window, range, .. } = self.bound.remove(&key)?;
        window.take_back(receive);
        self.spare.push(window);
        queues.note_readiness();
        Some(range)
    }

    pub fn release(&mut self, queues: &mut LinkQueues) {
        self.bound.drain().for_each(|(_, lent)| queues.discard(lent.end()));
        self.spare.clear();
    }
}
