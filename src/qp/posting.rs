//! The typed posts.

use crate::device::AddressHandle;
use crate::error::{Refused, Result};
use crate::kinds::{CanReceive, Connected, Connectionless, Is, Reliable, Rts, State, Transport};
use crate::memory::{Region, RegionKind, Window};
use crate::post::{PageList, Postable, Readable, RecvBatch, Request, SendBatch, Writable};
use crate::qp::Qp;
use crate::values::RemoteSlice;

/// # Posting
impl<S: State, T: Transport> Qp<S, T> {
    /// Posts `memory` for the next message. On UD it needs no room for the routing header.
    ///
    /// **On UD, give every receive 4,096 bytes**, the most that any datagram can have, or at least
    /// the largest MTU on your network. Anybody who can reach the port can send a datagram, and on
    /// some drivers one that is longer than its receive moves the queue pair to ERR.
    ///
    /// `tag` is yours, and comes back in the [`Completion`](crate::Completion) with the memory.
    ///
    /// # Errors
    /// A [`PostError`](crate::PostError), such as a full queue, with the memory.
    #[doc(alias = "ibv_post_recv")]
    #[inline(always)]
    pub fn post_recv<M: Writable>(
        &mut self,
        tag: u64,
        memory: M,
    ) -> Result<(), Refused<M::Returned>>
    where
        S: CanReceive,
    {
        self.core.queues.post_recv(tag, memory)
    }

    /// Posts any [`Request`] of this transport. It never blocks, and allocates nothing but for the
    /// first list on SRD.
    ///
    /// # Errors
    /// A [`PostError`](crate::PostError), such as a full queue, with the request's memory.
    #[doc(alias = "ibv_post_send")]
    #[inline(always)]
    pub fn post<M: Postable>(
        &mut self,
        tag: u64,
        request: Request<T, M>,
    ) -> Result<(), Refused<M::Returned>>
    where
        S: Is<Rts>,
    {
        self.core.queues.post(tag, request)
    }

    /// Posts [`Request::send`].
    #[inline]
    pub fn post_send<M: Readable>(
        &mut self,
        tag: u64,
        memory: M,
    ) -> Result<(), Refused<M::Returned>>
    where
        S: Is<Rts>,
        T: Connected,
    {
        self.post(tag, Request::send(memory))
    }

    /// Posts [`Request::write`].
    #[inline]
    pub fn post_write<M: Readable>(
        &mut self,
        tag: u64,
        memory: M,
        to: RemoteSlice,
    ) -> Result<(), Refused<M::Returned>>
    where
        S: Is<Rts>,
        T: Connected,
    {
        self.post(tag, Request::write(memory, to))
    }

    /// Posts [`Request::read`].
    #[inline]
    pub fn post_read<M: Writable>(
        &mut self,
        tag: u64,
        memory: M,
        from: RemoteSlice,
    ) -> Result<(), Refused<M::Returned>>
    where
        S: Is<Rts>,
        T: Reliable,
    {
        self.post(tag, Request::read(memory, from))
    }

    /// Posts a [`PageList`] as one request. It checks every page before it posts any. The first
    /// list of a new length allocates room, which the queue pair then keeps.
    ///
    /// # Errors
    /// A [`PostError`](crate::PostError), with the list's region. It is `QueueFull` while there is
    /// no room for all pages at once.
    #[inline]
    pub fn post_pages<K: RegionKind>(
        &mut self,
        tag: u64,
        list: PageList<'_, T, K>,
    ) -> Result<(), Refused<Region<K>>>
    where
        S: Is<Rts>,
    {
        self.core.queues.post_pages(tag, list)
    }

    /// Starts a batch for the send queue.
    #[inline]
    pub fn send_batch(&mut self) -> SendBatch<'_, T>
    where
        S: Is<Rts>,
    {
        self.core.queues.send_batch()
    }

    /// Starts a batch of receives.
    #[inline]
    pub fn recv_batch(&mut self) -> RecvBatch<'_>
    where
        S: CanReceive,
    {
        self.core.queues.recv_batch()
    }

    /// Makes an unbound window for this queue pair's peer.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on a device without type 2 windows.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn alloc_window(&mut self) -> Result<Window>
    where
        T: Connected,
    {
        self.core.queues.alloc_window()
    }

    /// The most places of the send queue that one [bind](Request::bind) takes. It is 1, except where
    /// an empty read must [go before it](Window#on-soft-roce).
    pub fn places_of_a_bind(&self) -> u32
    where
        T: Connected,
    {
        1 + u32::from(self.core.quirks().repeats_binds)
    }

    /// Posts [`Request::send_to`].
    #[inline]
    pub fn post_send_to<M: Readable>(
        &mut self,
        tag: u64,
        memory: M,
        to: &AddressHandle,
    ) -> Result<(), Refused<M::Returned>>
    where
        S: Is<Rts>,
        T: Connectionless,
    {
        self.post(tag, Request::send_to(memory, to))
    }
}
