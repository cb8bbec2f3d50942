//! What a connection and a stream have in common: a queue pair that the driver and many tasks
//! share under one lock, and its life.
//!
//! A link is *open*, then perhaps *closing*, and then it *ends*: nothing more is posted, and its
//! `supervisor` flushes the queue pair. Only when that is done is it *settled*, and only then do
//! waiters hear of it. By then every message that had arrived is there to be read, all memory is
//! back, and the true cause is known, which may come after flushes that it caused.
//!
//! None of the user's code runs under the lock. Wakers wait for its release (`wakers`), and memory,
//! whose owner has a `Drop`, is left to the supervisor as *litter*. While there is none, litter
//! waits for the release too.

#[cfg(feature = "cm")]
pub(super) mod cm;
mod keepalive;
mod over;
mod queues;
mod reasons;
mod setup;
mod supervisor;

use std::mem::take;
use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::task::Waker;

use tokio::sync::Notify;

pub(super) use self::over::hang_up;
pub(super) use self::queues::{Certainty, LinkQueues, Litter};
pub(super) use self::reasons::{note_failure, to_io_error};
pub(super) use self::setup::LinkSetup;
use super::driver::{Done, Run, Tenant};
use super::{Snapshot, lock, shielded};
use crate::{Buffer, Completion, Error, ErrorKind, Memory, Pool, RequestKind, Result, Success};

/// What runs on a link. All of it is called under the link's lock.
pub(super) trait Protocol: Send + 'static {
    /// A stream's peer always has a receive posted, so its sends never wait for the peer's program.
    /// And nobody awaits its close, which therefore lasts for as long as the peer reads.
    const IS_STREAM: bool;

    /// The result of the oldest request in the send queue. Like `received`, it goes on to post
    /// what can be posted after that.
    fn sent(&mut self, queues: &mut LinkQueues, memory: Memory, succeeded: bool);

    /// A receive that succeeded, with what `take_back` made of it.
    fn received(
        &mut self,
        queues: &mut LinkQueues,
        buffer: Buffer,
        success: Success,
        returned: Memory,
    );

    /// The range that this receive gives back, if it had been lent.
    fn take_back(&mut self, _: &mut LinkQueues, _: &Completion) -> Memory {
        Memory::None
    }

    /// Posts whatever can be posted now.
    fn advance(&mut self, queues: &mut LinkQueues);

    /// The last handle was dropped.
    fn abandon(&mut self, queues: &mut LinkQueues);

    /// It is closing, and has been given all that had arrived when that began.
    fn close(&mut self, _: &mut LinkQueues) {}

    fn farewell(&self) -> Farewell;

    /// Lets go of all memory that no waiter will ask for.
    fn release(&mut self, _: &mut LinkQueues) {}

    /// Wakes all waiters.
    fn settle(&mut self, queues: &mut LinkQueues);

    fn lack(&self, _: &LinkQueues) -> Option<Lack> {
        None
    }

    /// The answer to a `lack`.
    fn supply(&mut self, _: &mut LinkQueues, _: Option<Buffer>) {}

    /// How many loans this side has ended before the peer gave them back.
    fn revoked_loans(&self) -> u64 {
        0
    }

    /// See `Tenant`.
    fn held_of_srq(&self, _: &LinkQueues) -> Option<usize> {
        None
    }

    /// Gives the buffers that are free then.
    fn evacuate(&mut self, _: &LinkQueues) -> Vec<Buffer> {
        Vec::new()
    }

    fn cut_off(&mut self, _: &mut LinkQueues) {}

    /// Fills in what only it knows.
    fn describe(&self, queues: &LinkQueues, snapshot: &mut Snapshot);
}

/// How far a close has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Farewell {
    /// Disconnecting would lose something.
    Delivering,
    /// It would lose nothing, and the peer is still to close too.
    AwaitingPeer,
    Complete,
    /// Nobody has read what the peer sent, and a disconnect must tell it so.
    Reset,
}

/// What a protocol needs its supervisor to wait for.
pub(super) enum Lack {
    BufferOf(Pool),
    /// A pause, and then another try.
    Time,
}

pub(super) struct SharedLink<P> {
    state: Mutex<LinkState<P>>,
    /// Rung for the rare changes that `until` waits for.
    changed: Notify,
    /// Rung for `until_ready`, and only if somebody waits there.
    ready: Notify,
    device: String,
    port: u8,
    qp_num: u32,
    /// Ours and the peer's, if rdma_cm or a TCP stream made the connection.
    addresses: OnceLock<(SocketAddr, SocketAddr)>,
}

pub(super) struct LinkState<P> {
    pub queues: LinkQueues,
    pub protocol: P,
}

/// The lock of a link. Releasing it does what was deferred.
pub(super) struct Locked<'l, P> {
    link: &'l SharedLink<P>,
    /// Until it is dropped.
    state: Option<MutexGuard<'l, LinkState<P>>>,
}

impl<P> Deref for Locked<'_, P> {
    type Target = LinkState<P>;

    #[inline(always)]
    fn deref(&self) -> &LinkState<P> {
        self.state.as_ref().expect("it is locked")
    }
}

impl<P> DerefMut for Locked<'_, P> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut LinkState<P> {
        self.state.as_mut().expect("it is locked")
    }
}

impl<P> Drop for Locked<'_, P> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(state) = self.state.take().filter(|state| state.queues.deferred.is_due) {
            self.link.do_deferred(state);
        }
    }
}

impl<P> SharedLink<P> {
    #[inline(always)]
    pub fn lock(&self) -> Locked<'_, P> {
        Locked { link: self, state: Some(lock(&self.state)) }
    }

    #[inline(never)]
    fn do_deferred<'l>(&'l self, mut state: MutexGuard<'l, LinkState<P>>) {
        loop {
            // A few at a time, so that the list stays where it is, and nothing is allocated.
            let mut wakers: [Option<Waker>; 8] = Default::default();
            let deferred = &mut state.queues.deferred;
            wakers.iter_mut().for_each(|place| *place = deferred.wakers.pop_front());
            let has_changed = take(&mut deferred.has_changed);
            let is_ready = take(&mut deferred.is_ready);
            let has_more = !deferred.wakers.is_empty();
            deferred.is_due = has_more;
            let litter = state.queues.take_unsupervised_litter();
            drop(state);

            litter.into_iter().for_each(Litter::dispose);
            for waker in wakers.into_iter().flatten() {
                shielded(|| waker.wake());
            }
            for (is_rung, bell) in [(has_changed, &self.changed), (is_ready, &self.ready)] {
                if is_rung {
                    shielded(|| bell.notify_waiters());
                }
            }
            if !has_more {
                return;
            }
            state = lock(&self.state);
        }
    }

    /// Waits until `look` finds something.
    async fn until<T>(&self, mut look: impl FnMut(&mut LinkState<P>) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = look(&mut self.lock()) {
                return found;
            }
            changed.await;
        }
    }

    /// The same for any number of the user's tasks, and for what `note_readiness` tells of.
    pub async fn until_ready<T>(&self, mut look: impl FnMut(&mut LinkState<P>) -> Option<T>) -> T {
        loop {
            let ready = self.ready.notified();
            {
                let state = &mut *self.lock();
                if let Some(found) = look(state) {
                    return found;
                }
                state.queues.watch_readiness();
            }
            ready.await;
        }
    }

    /// Waits until it is settled, and gives the reason.
    pub async fn settled(&self) -> Error {
        self.until_ready(|state| state.queues.verdict()).await
    }

    pub fn abort(&self, why: &str) {
        self.lock().queues.end(Error::new(ErrorKind::Closed, why), Certainty::Likely);
    }

    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.addresses.get().map(|(local, _)| *local)
    }

    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.addresses.get().map(|(_, peer)| *peer)
    }
}

impl<P: Protocol> LinkState<P> {
    #[inline(always)]
    fn succeed(&mut self, done: &mut Done, returned: Memory) {
        let Self { queues, protocol } = self;
        let Done { kind, success, memory } = done;
        if *kind == RequestKind::Recv {
            queues.note_receive();
            if let Some(buffer) = take(memory).into_buffer() {
                protocol.received(queues, buffer, *success, returned);
            }
        } else if queues.note_send(*kind) {
            protocol.sent(queues, take(memory), true);
        } else {
            protocol.advance(queues);
        }
    }
}

impl<P: Protocol> Tenant for SharedLink<P> {
    fn deliver(&self, mut run: Run<'_>) {
        let state = &mut *self.lock();
        while let Some(done) = run.next() {
            state.succeed(done, Memory::None);
        }
        state.queues.note_success();
    }

    fn deliver_whole(&self, done: Completion) {
        let state = &mut *self.lock();
        let kind = done.kind();
        match done.result() {
            Ok(success) => {
                let returned = state.protocol.take_back(&mut state.queues, &done);
                state.succeed(&mut Done { kind, success, memory: done.into_memory() }, returned);
                state.queues.note_success();
            }
            Err(error) if state.queues.note_failure(kind, error) => {
                state.protocol.sent(&mut state.queues, done.into_memory(), false);
            }
            Err(_) => state.queues.discard(done.into_memory()),
        }
    }

    fn fail(&self, reason: Error) {
        self.lock().queues.end(reason, Certainty::Certain);
    }

    fn has_started(&self) -> bool {
        self.lock().queues.has_started()
    }

    fn snapshot(&self) -> Snapshot {
        let mut snapshot = Snapshot {
            device: self.device.clone(),
            port: self.port,
            qp_num: self.qp_num,
            local_addr: self.local_addr(),
            peer_addr: self.peer_addr(),
            ..Snapshot::default()
        };
        let LinkState { queues, protocol } = &*self.lock();
        queues.describe(&mut snapshot);
        protocol.describe(queues, &mut snapshot);
        if snapshot.ended.is_some() {
            snapshot.waits_for.clear();
        }
        snapshot
    }

    fn held_of_srq(&self) -> Option<usize> {
        let LinkState { queues, protocol } = &*self.lock();
        protocol.held_of_srq(queues)
    }

    fn evacuate(&self) {
        let freed = {
            let LinkState { queues, protocol } = &mut *self.lock();
            protocol.evacuate(queues)
        };
        Litter::dispose(freed.into_iter().map(|buffer| Litter::Memory(buffer.into())));
    }

    fn cut_off(&self) {
        let LinkState { queues, protocol } = &mut *self.lock();
        protocol.cut_off(queues);
    }
}

/// The user's hold on a link. Dropping it closes the link, in the background.
pub(super) struct OwnedLink<P: Protocol> {
    link: Arc<SharedLink<P>>,
    pub private_data: Vec<u8>,
}

impl<P: Protocol> OwnedLink<P> {
    pub fn link(&self) -> &Arc<SharedLink<P>> {
        &self.link
    }

    /// Closes, and tells whether that lost anything.
    pub async fn close(&self) -> Result<()> {
        self.lock().queues.begin_closing();
        let reason = self.settled().await;
        if self.lock().queues.has_lost_sends() { Err(reason) } else { Ok(()) }
    }
}

impl<P: Protocol> Deref for OwnedLink<P> {
    type Target = SharedLink<P>;

    #[inline]
    fn deref(&self) -> &SharedLink<P> {
        &self.link
    }
}

impl<P: Protocol> Drop for OwnedLink<P> {
    fn drop(&mut self) {
        let litter = {
            let LinkState { queues, protocol } = &mut *self.lock();
            protocol.abandon(queues);
            queues.begin_closing();
            queues.take_litter()
        };
        Litter::dispose(litter);
        let LinkState { queues, protocol } = &mut *self.lock();
        protocol.advance(queues);
    }
}
