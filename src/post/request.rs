//! Requests for the send queue, as users build them.

use std::fmt;
use std::marker::PhantomData;

use crate::backend::{Operation, Remote, SendFlags};
use crate::device::AddressHandle;
#[cfg(feature = "efa")]
use crate::kinds::Srd;
use crate::kinds::{Access, Connected, Connectionless, Rc, Reliable, RequestKind, Transport};
use crate::memory::{Exposed, Region, RegionKind, Window};
use crate::post::{Postable, Readable, Writable};
use crate::values::RemoteSlice;

/// One operation for the send queue of transport `T`, holding the memory `M`.
///
/// Each constructor exists only for the transports that have the operation. The common ones have
/// shortcuts such as [`Qp::post_send`](crate::Qp::post_send).
///
/// ```
/// # use qpair::*;
/// # let device = Device::open_default()?;
/// # let pd = device.alloc_pd()?;
/// # let cq = device.create_cq(64)?;
/// # let qp = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
/// # let peer = qp.endpoint();
/// # let mut qp = qp.into_rtr(&peer)?.into_rts()?;
/// # let region = pd.expose(Allocation::new(64)?, Access::all())?;
/// # let counter = region.remote();
/// qp.post(1, Request::fetch_add(pd.alloc(8)?, counter, 1))?;
/// qp.post(2, Request::send_with_imm(b"counted", 7).fenced().solicited())?;
/// # Ok::<(), Error>(())
/// ```
#[doc(alias = "ibv_send_wr")]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<T: Transport, M: Postable> {
    pub(super) task: Task<T>,
    pub(super) memory: M,
    pub(super) destination: Option<AddressHandle>,
}

/// The part of a request that owns nothing.
pub(super) struct Task<T> {
    pub kind: RequestKind,
    pub operation: Operation,
    pub flags: SendFlags,
    /// The range that a read, a write or an atomic must stay within.
    pub remote: RemoteSlice,
    /// The user can wait for this request's completion until a later request has one.
    pub may_be_unsignaled: bool,
    transport: PhantomData<T>,
}

#[inline(always)]
pub(super) fn start_of(slice: RemoteSlice) -> Remote {
    Remote { address: slice.address(), key: slice.key() }
}

impl<T: Transport, M: Postable> Request<T, M> {
    #[inline]
    fn new(kind: RequestKind, operation: Operation, memory: M) -> Self {
        Self::within(RemoteSlice::NOWHERE, kind, operation, memory)
    }

    #[inline]
    fn within(remote: RemoteSlice, kind: RequestKind, operation: Operation, memory: M) -> Self {
        let flags = SendFlags::empty();
        let task = Task {
            kind,
            operation,
            flags,
            remote,
            may_be_unsignaled: false,
            transport: PhantomData,
        };
        Self { task, memory, destination: None }
    }

    #[inline]
    fn new_write(memory: M, remote: RemoteSlice, imm: Option<u32>) -> Self {
        let at = start_of(remote);
        let operation = imm.map_or(Operation::Write(at), |imm| Operation::WriteWithImm(at, imm));
        Self::within(remote, RequestKind::Write, operation, memory)
    }

    #[inline]
    fn new_read(memory: M, remote: RemoteSlice) -> Self {
        Self::within(remote, RequestKind::Read, Operation::Read(start_of(remote)), memory)
    }

    #[inline]
    fn with_flag(mut self, flag: SendFlags) -> Self {
        self.task.flags |= flag;
        self
    }

    #[inline]
    fn with_destination(self, to: &AddressHandle) -> Self {
        Self { destination: Some(to.clone()), ..self }
    }

    /// Wakes a receiver that [waits for solicited messages](crate::Cq::arm_solicited) only.
    /// It has no effect on requests that use up no receive.
    #[doc(alias = "IBV_SEND_SOLICITED")]
    #[inline]
    pub fn solicited(self) -> Self {
        let is_received = self.task.kind == RequestKind::Send
            || matches!(self.task.operation, Operation::WriteWithImm(..));
        self.with_flag(if is_received { SendFlags::SOLICITED } else { SendFlags::empty() })
    }

    /// Inside a [batch](crate::SendBatch), completes this request without waiting for the last.
    #[doc(alias = "IBV_SEND_SIGNALED")]
    #[inline]
    pub fn signaled(self) -> Self {
        self.with_flag(SendFlags::SIGNALED)
    }
}

impl<T: Transport, M: Postable<Returned = ()>> Request<T, M> {
    /// Lets an inline or empty request go without a completion from the device. Its result then
    /// comes with that of a later request, or after [`Qp::signal_sends`](crate::Qp::signal_sends).
    ///
    /// It is a hint, so it cannot jam the queue. The request is signaled all the same when half the
    /// queue is unsignaled, when it takes the last slot, when the device refuses unsignaled sends,
    /// and when nothing could close the run later: on UD, or if the peer accepts no RDMA writes.
    #[inline]
    pub fn unsignaled(mut self) -> Self {
        self.task.may_be_unsignaled = true;
        self
    }
}

impl<T: Connected, M: Readable> Request<T, M> {
    /// Sends `memory` into the peer's next receive.
    #[doc(alias = "IBV_WR_SEND")]
    #[inline]
    pub fn send(memory: M) -> Self {
        Self::new(RequestKind::Send, Operation::Send, memory)
    }

    /// A send whose receiver also gets `imm`.
    #[doc(alias = "IBV_WR_SEND_WITH_IMM")]
    #[inline]
    pub fn send_with_imm(memory: M, imm: u32) -> Self {
        Self::new(RequestKind::Send, Operation::SendWithImm(imm), memory)
    }

    /// Writes `memory` to the start of `remote`. The peer is not told.
    #[doc(alias = "IBV_WR_RDMA_WRITE")]
    #[inline]
    pub fn write(memory: M, remote: RemoteSlice) -> Self {
        Self::new_write(memory, remote, None)
    }

    /// A write that also completes the peer's next receive, with `imm`.
    #[doc(alias = "IBV_WR_RDMA_WRITE_WITH_IMM")]
    #[inline]
    pub fn write_with_imm(memory: M, remote: RemoteSlice, imm: u32) -> Self {
        Self::new_write(memory, remote, Some(imm))
    }
}

impl<T: Reliable, M: Readable> Request<T, M> {
    /// A send that also gives back `lent`, which the peer bound as a [`Window`].
    #[doc(alias = "IBV_WR_SEND_WITH_INV")]
    #[inline]
    pub fn send_with_invalidate(memory: M, lent: RemoteSlice) -> Self {
        Self::new(RequestKind::Send, Operation::SendWithInvalidate(lent.key()), memory)
    }
}

impl<T: Reliable, M: Writable> Request<T, M> {
    /// Fills the length of `memory` from the start of `remote`.
    ///
    /// A received buffer is only as long as its message: see
    /// [`Buffer::sized_for`](crate::Buffer::sized_for).
    #[doc(alias = "IBV_WR_RDMA_READ")]
    #[inline]
    pub fn read(memory: M, remote: RemoteSlice) -> Self {
        Self::new_read(memory, remote)
    }

    /// Replaces the first word of `remote` with `new` if it equals `expected`. The 8 bytes of
    /// `old` get the value that it had.
    #[doc(alias = "IBV_WR_ATOMIC_CMP_AND_SWP")]
    #[inline]
    pub fn compare_swap(old: M, remote: RemoteSlice, expected: u64, new: u64) -> Self {
        let operation = Operation::CompareSwap { word: start_of(remote), expected, new };
        Self::within(remote, RequestKind::CompareSwap, operation, old)
    }

    /// Adds to the first word of `remote`. The 8 bytes of `old` get the value that it had.
    #[doc(alias = "IBV_WR_ATOMIC_FETCH_AND_ADD")]
    #[inline]
    pub fn fetch_add(old: M, remote: RemoteSlice, add: u64) -> Self {
        let operation = Operation::FetchAdd { word: start_of(remote), add };
        Self::within(remote, RequestKind::FetchAdd, operation, old)
    }
}

impl<T: Reliable, M: Postable> Request<T, M> {
    /// Starts only after the reads and atomics before it have completed.
    #[doc(alias = "IBV_SEND_FENCE")]
    #[inline]
    pub fn fenced(self) -> Self {
        self.with_flag(SendFlags::FENCED)
    }
}

impl<T: Connected> Request<T, Window> {
    /// Lends `range` to the peer. The window comes back bound, with the completion.
    #[doc(alias("IBV_WR_BIND_MW", "ibv_bind_mw"))]
    pub fn bind(window: Window, range: Region<Exposed>, access: Access) -> Self {
        Self::bind_any(window, range, access)
    }

    /// [`bind`](Self::bind) for any kind of region. [`ReadOnly`](crate::ReadOnly) memory is lent only
    /// for reading. The post refuses a dma-buf, to which the kernel lets no window be bound.
    pub fn bind_any<K: RegionKind>(mut window: Window, range: Region<K>, access: Access) -> Self {
        window.want_bound(range, access);
        Self::new(RequestKind::Bind, Operation::Bind, window)
    }

    /// Ends the loan. Once this has completed, the peer cannot reach the range.
    #[doc(alias = "IBV_WR_LOCAL_INV")]
    pub fn invalidate(window: Window) -> Self {
        Self::new(RequestKind::Invalidate, Operation::Invalidate(window.key()), window)
    }
}

impl<T: Connectionless, M: Readable> Request<T, M> {
    /// Sends `memory` as a datagram: at most one MTU on UD, and the port's largest message on SRD.
    #[inline]
    pub fn send_to(memory: M, to: &AddressHandle) -> Self {
        Self::new(RequestKind::Send, Operation::Send, memory).with_destination(to)
    }

    /// A datagram whose receiver also gets `imm`.
    #[inline]
    pub fn send_to_with_imm(memory: M, to: &AddressHandle, imm: u32) -> Self {
        Self::new(RequestKind::Send, Operation::SendWithImm(imm), memory).with_destination(to)
    }
}

#[cfg(feature = "efa")]
impl<M: Readable> Request<Srd, M> {
    /// Writes `memory`, which is one registered piece, to the start of `remote` at the peer `to`.
    /// The peer is not told, and must hold an address handle for this queue pair's device.
    #[doc(alias = "ibv_wr_rdma_write")]
    #[inline]
    pub fn write_to(memory: M, remote: RemoteSlice, to: &AddressHandle) -> Self {
        Self::new_write(memory, remote, None).with_destination(to)
    }

    /// A write that also completes one of the peer's receives, with `imm`. That tells of this
    /// write's bytes alone: earlier requests may still be on their way.
    #[doc(alias = "ibv_wr_rdma_write_imm")]
    #[inline]
    pub fn write_to_with_imm(memory: M, remote: RemoteSlice, to: &AddressHandle, imm: u32) -> Self {
        Self::new_write(memory, remote, Some(imm)).with_destination(to)
    }
}

#[cfg(feature = "efa")]
impl<M: Writable> Request<Srd, M> {
    /// Fills the length of `memory`, which is one piece, from the start of `remote` at the peer
    /// `from`. The peer must hold an address handle for this queue pair's device.
    #[doc(alias = "ibv_wr_rdma_read")]
    #[inline]
    pub fn read_from(memory: M, remote: RemoteSlice, from: &AddressHandle) -> Self {
        Self::new_read(memory, remote).with_destination(from)
    }
}

impl Request<Rc, ()> {
    /// The signaled write that ends a run of unsignaled sends. Having no bytes, it needs no key,
    /// on RC and UC alike.
    pub(super) fn empty_write() -> Self {
        Self::new(RequestKind::Signal, Operation::Write(start_of(RemoteSlice::NOWHERE)), ())
            .signaled()
    }

    /// The same as a read, for a fence to wait for.
    pub(super) fn empty_read() -> Self {
        Self::new(RequestKind::Signal, Operation::Read(start_of(RemoteSlice::NOWHERE)), ())
            .signaled()
    }
}

impl<T: Transport, M: Postable> fmt::Debug for Request<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Request({} on {})", self.task.kind, T::KIND)
    }
}
