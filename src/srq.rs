//! Shared receive queues.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use crate::backend::{Backend, ProviderSrq, Serial, check_environment};
use crate::device::{Object, Pd};
use crate::error::{Error, ErrorKind, PostError, Refused, Result, check_limit};
use crate::kinds::{SrqId, Transport, TransportKind, unique_id};
use crate::memory::{Memory, RoutingHeaders};
use crate::post::{QueueOwner, RecvBatch, RecvQueue, Writable};
use crate::queue::{MAX_DEPTH, SharedRing, no_room_for_slots};
use crate::sys;

/// How to make an [`Srq`].
#[doc(alias = "ibv_srq_init_attr")]
#[derive(Clone, Debug)]
#[must_use]
pub struct SrqConfig {
    depth: u32,
    max_sge: u32,
}

impl SrqConfig {
    /// Describes an SRQ that holds up to `depth` receives. Each CQ on which they can complete needs
    /// room for `depth` entries, however many of the SRQ's queue pairs use that CQ.
    pub fn new(depth: u32) -> Self {
        Self { depth, max_sge: 1 }
    }

    /// The most pieces that a receive's [`SgList`](crate::SgList) may have. The default is 1.
    pub fn max_sge(self, max_sge: u32) -> Self {
        Self { max_sge, ..self }
    }
}

/// A shared receive queue: one supply of receives for many queue pairs.
///
/// A server with many connections then needs buffers only for the messages that are on their way,
/// and not a full queue for each connection. A queue pair joins it through
/// [`QpConfig::srq`](crate::QpConfig::srq). A receive completes on the receive CQ of the queue pair
/// that took it, so receives do not complete in the order in which they were posted.
///
/// A queue pair that you drop may have taken receives already. It therefore goes to ERR at once,
/// and is destroyed later, while its CQ is polled, when those receives have come back. No order of
/// dropping queue pairs, CQs and the SRQ loses a buffer.
///
/// ```
/// # use qpair::*;
/// # let device = Device::open_default()?;
/// # let pd = device.alloc_pd()?;
/// # let cq = device.create_cq(1024)?;
/// let mut srq = pd.create_srq::<Rc>(SrqConfig::new(256))?;
/// let pool = pd.alloc_pool(256, 4096)?;
/// while let Some(buffer) = pool.take() {
///     srq.post_recv(0, buffer)?;
/// }
/// srq.set_low_water(32)?;
/// let qp = pd.create_qp::<Rc>(&cq, QpConfig::default().srq(&srq))?;
/// # Ok::<(), Error>(())
/// ```
#[doc(alias = "ibv_srq")]
pub struct Srq {
    queue: Box<RecvQueue>,
    pub(crate) shared: Arc<SharedSrq>,
}

/// What an SRQ's queue pairs and their pollers have of it.
pub(crate) struct SharedSrq {
    pub handle: ProviderSrq,
    pub id: SrqId,
    pub transport: TransportKind,
    pub depth: u32,
    pub ring: SharedRing,
    pub headers: Option<RoutingHeaders>,
}

/// Given to the C handle as a parent, and made nowhere else.
struct ReleaseAfterDestroy(SharedRing);

impl Drop for ReleaseAfterDestroy {
    fn drop(&mut self) {
        // SAFETY: a handle drops its parents only after a destroy that succeeded, or if the SRQ
        // was never made.
        unsafe { self.0.release() };
    }
}

impl Pd {
    /// Makes a shared receive queue for queue pairs of the transport `T`.
    #[doc(alias = "ibv_create_srq")]
    pub fn create_srq<T: Transport>(&self, config: SrqConfig) -> Result<Srq> {
        self.device.require_usable()?;
        let info = self.device.info();
        let name = self.device.name();
        if info.max_srq_wr == 0 {
            return Err(Error::new(ErrorKind::Unsupported, format!("{name} has no SRQs")));
        }
        let SrqConfig { depth, max_sge } = config;
        let header = T::KIND.header_sges();
        check_limit("the SRQ's depth", depth, 1, "max_srq_wr", info.max_srq_wr.min(MAX_DEPTH))?;
        check_limit("max_sge", max_sge, 1, "max_srq_sge", info.max_srq_sge.saturating_sub(header))?;

        let backend = self.device.backend()?;
        if backend == Backend::Mlx5 {
            check_environment()?;
        }

        let no_room = || no_room_for_slots(depth);
        let serial = Serial::new().ok_or_else(no_room)?;
        let serial_number = serial.get();
        let (producer, ring) = SharedRing::new(depth, serial).ok_or_else(no_room)?;
        let headers =
            (header > 0).then(|| RoutingHeaders::new(self, producer.slot_count())).transpose()?;
        let id = SrqId(unique_id() as usize);
        let attr = sys::ibv_srq_attr { max_wr: depth, max_sge: max_sge + header, srq_limit: 0 };
        let kept = Arc::new((ReleaseAfterDestroy(ring.clone()), headers.clone()));
        let provider = self.device.provider();
        let created = provider.create_srq(backend, &self.handle, attr, id.0, kept, serial_number);
        let (handle, writer) = created.map_err(|errno| {
            let object = Object::Srq(Object::queue_bytes(depth, attr.max_sge, 0));
            self.device.cannot_create(
                object,
                format_args!("create an SRQ of {depth} on {name}"),
                errno,
            )
        })?;

        let owner = QueueOwner { pd: self.id(), qp_id: 0 };
        let mut queue = RecvQueue::closed(owner, max_sge, PostError::QueueFull);
        // SAFETY: the writer and the ring were made for this SRQ, and its queue pairs get their
        // matchers from `handle`. An `Srq` keeps that alive, and that the headers. Setting its limit
        // takes `&mut self`, as a post does.
        unsafe { queue.open(producer, writer, headers.clone()) };
        let shared = SharedSrq { handle, id, transport: T::KIND, depth, ring, headers };
        Ok(Srq { queue: Box::new(queue), shared: Arc::new(shared) })
    }
}

impl Srq {
    /// Posts a receive for whichever queue pair gets the next message.
    ///
    /// # Errors
    /// As [`Qp::post_recv`](crate::Qp::post_recv).
    #[doc(alias = "ibv_post_srq_recv")]
    #[inline(always)]
    pub fn post_recv<M: Writable>(
        &mut self,
        tag: u64,
        memory: M,
    ) -> Result<(), Refused<M::Returned>> {
        self.queue.post_recv(tag, memory)
    }

    /// Starts a batch of receives.
    #[inline]
    pub fn recv_batch(&mut self) -> RecvBatch<'_> {
        RecvBatch::new(&mut self.queue)
    }

    /// Asks for a [`SrqLowWater`](crate::Event::SrqLowWater) event when fewer than `receives` are
    /// left. The device raises it only once, so call this again after each such event.
    #[doc(alias("ibv_modify_srq", "srq_limit"))]
    pub fn set_low_water(&mut self, receives: u32) -> Result<()> {
        if receives > self.depth() {
            let depth = self.depth();
            return Err(Error::invalid(format!(
                "a low-water mark of {receives} is over the depth of {depth}"
            )));
        }
        let handle = self.shared.handle.handle();
        handle
            .usable()
            .and_then(|_| handle.set_limit(receives))
            .map_err(|e| Error::os("set the SRQ's low-water mark", e))
    }

    /// Destroys the SRQ, and gives back the tag and the memory of each receive that was never used.
    /// If you drop it instead, that memory is freed once its last queue pair is gone.
    ///
    /// # Errors
    /// [`Busy`](ErrorKind::Busy), with the SRQ, while a queue pair or a `QpConfig` still refers to
    /// it. A dropped queue pair does so until its CQ has been polled for its last receives.
    #[doc(alias = "ibv_destroy_srq")]
    pub fn close(self) -> Result<Vec<(u64, Memory)>, Refused<Self, Error>> {
        if let Err(errno) = self.shared.handle.handle().usable() {
            return Err(Refused::new(Error::os("close the SRQ", errno), self));
        }
        let Self { mut queue, shared } = self;
        let busy = || {
            let message = "cannot close the SRQ: a queue pair or a `QpConfig` still has it. Drop \
                those, and poll their CQs until the dropped queue pairs have drained";
            Error::new(ErrorKind::Busy, message)
        };
        let mut shared = match Arc::try_unwrap(shared) {
            Ok(shared) => shared,
            Err(shared) => return Err(Refused::new(busy(), Self { queue, shared })),
        };
        if let Err((errno, handle)) = shared.handle.destroy() {
            let error = errno.map_or_else(busy, |errno| Error::os("destroy the SRQ", errno));
            shared.handle = handle;
            return Err(Refused::new(error, Self { queue, shared: Arc::new(shared) }));
        }
        let unused = queue.take_producer().map(|producer| shared.ring.into_values(producer));
        Ok(unused.into_iter().flatten().map(|entry| (entry.tag, entry.memory)).collect())
    }

    /// How many receives it holds at most.
    pub fn depth(&self) -> u32 {
        self.shared.depth
    }

    /// How many receives have no result yet.
    pub fn pending(&self) -> usize {
        self.queue.pending()
    }

    /// The id by which [events](crate::Event) name it.
    pub fn id(&self) -> SrqId {
        self.shared.id
    }

    /// The C handle, for calls that this library does not offer. The library still owns it, so do
    /// not post to it or destroy it.
    pub fn as_raw(&self) -> *mut sys::ibv_srq {
        self.shared.handle.handle().as_ptr()
    }
}

impl fmt::Debug for Srq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shared.fmt(f)
    }
}

impl fmt::Debug for SharedSrq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Srq({} for {}, depth {})", self.id.0, self.transport, self.depth)
    }
}
