//! Completion queues.
//!
//! A [`Cq`] is the right to poll, and owns the `poller`. What queue pairs on other threads need is
//! in `Shared`: the `capacity` that they reserve, the `mailbox` where they announce their queues,
//! and the `notifier` that wakes the poller. A queue pair deals with those through its `membership`.
//!
//! The poller fetches completions from the back end's source. The `router` takes each to the
//! `reader` of its queue, which makes the result. In between, `teardown` gets its turn.

mod capacity;
mod channel;
mod completion;
mod failures;
mod mailbox;
mod membership;
mod notifier;
mod owned;
mod poller;
mod queue_table;
mod raw;
mod reader;
mod router;
mod sender;
mod sleep;
mod teardown;

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(crate) use capacity::{Reservation, SrqShare};
pub use channel::CompletionChannel;
pub use completion::{Completion, Success};
pub(crate) use membership::CqMembership;
pub(crate) use reader::Reader;
pub use sender::Sender;
pub(crate) use teardown::{AwaitsDrain, StoppedQp};

use self::capacity::Capacity;
use self::mailbox::Mailbox;
use self::notifier::{Channel, Notifier};
use self::poller::Poller;
use crate::backend::{Backend, ProviderCq, Source};
use crate::device::{Device, Object, QpNumbers};
use crate::error::{Error, ErrorKind, Result, check_limit};
use crate::kinds::{CqId, unique_id};
use crate::sys::process::Process;
use crate::sys::{self, Errno};
use crate::wait::lock;

/// How to make a [`Cq`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CqConfig {
    capacity: u32,
    channel: Option<CompletionChannel>,
    vector: u32,
    spin: Duration,
    counts_posts: bool,
}

impl CqConfig {
    /// A CQ for queues whose depths add up to at most `capacity`.
    pub fn new(capacity: u32) -> Self {
        Self { capacity, channel: None, vector: 0, spin: Duration::ZERO, counts_posts: false }
    }

    /// Counts requests as they are posted, in place of reserving each queue pair's depths. Any
    /// number of queue pairs then fit, and share the capacity.
    ///
    /// The CQ still cannot overrun, even if every queue pair flushes at once. Each receive, send
    /// and page takes an entry until its result is polled. With none left, a post is refused with
    /// [`QueueFull`](crate::PostError::QueueFull). That costs two atomic operations a request.
    ///
    /// Posted receives keep their entries while they wait, and could leave none for sends. So give
    /// queue pairs [no receives](crate::QpConfig::recv_depth), an SRQ, or another
    /// [CQ for them](crate::QpConfig::recv_cq). An SRQ's whole depth is set aside, and raw queue
    /// pairs are refused.
    ///
    /// ```
    /// # use qpair::*;
    /// # let device = Device::open_default()?;
    /// # let pd = device.alloc_pd()?;
    /// let cq = device.create_cq_with(CqConfig::new(256).count_posts())?;
    /// let config = QpConfig::default().send_depth(256).recv_depth(0);
    /// let peers = [(); 8].map(|()| pd.create_qp::<Rc>(&cq, config.clone()));
    /// assert!(peers.iter().all(Result::is_ok));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn count_posts(self) -> Self {
        Self { counts_posts: true, ..self }
    }

    /// Shares `channel`. By default the CQ has one of its own.
    pub fn channel(self, channel: &CompletionChannel) -> Self {
        Self { channel: Some(channel.clone()), ..self }
    }

    /// The interrupt vector, below [`completion_vectors`](crate::DeviceInfo::completion_vectors).
    /// The default is 0.
    #[doc(alias = "comp_vector")]
    pub fn vector(self, vector: u32) -> Self {
        Self { vector, ..self }
    }

    /// How long [`Cq::wait`] polls before it sleeps. The default is not at all.
    pub fn spin(self, spin: Duration) -> Self {
        Self { spin, ..self }
    }
}

/// A completion queue, and the one right to poll it.
///
/// Any number of queue pairs can share it. Each reserves its depths when it is made, so the CQ
/// cannot overrun. For more queue pairs than that allows, let it [grow](Self::grow) or
/// [count posts](CqConfig::count_posts). To make them on one thread while another polls, use a [`CqHandle`].
///
/// If it is dropped first, its queue pairs keep their buffers until they are dropped too.
/// Dropping those then does what its poller would have done, and drops their results.
///
/// **Dropping it can sleep.** It first finishes off the queue pairs that were dropped before it and
/// are still flushing: those on an SRQ, and on EFA and qedr those with requests in flight. That
/// takes moments, unless the device never ends the flush. Then it takes 2 seconds, or 20 ms on EFA.
/// Dropping such a queue pair after its CQ can sleep as long.
///
/// ```
/// # let device = qpair::Device::open_default()?;
/// let mut cq = device.create_cq(256)?;
/// while let Some(done) = cq.poll()? {
///     done.result()?;
/// }
/// # Ok::<(), qpair::Error>(())
/// ```
#[doc(alias = "ibv_cq")]
pub struct Cq {
    poller: Poller,
    spin: Duration,
    #[cfg(feature = "tokio")]
    reactor: crate::wait::reactor::Registration,
    handle: CqHandle,
}

/// A [`Cq`] as queue pairs need it: cloneable, and without the right to poll.
#[derive(Clone)]
pub struct CqHandle(Arc<Shared>);

struct Shared {
    handle: ProviderCq,
    id: CqId,
    capacity: Arc<Capacity>,
    mailbox: Mailbox,
    qp_numbers: Arc<QpNumbers>,
    notifier: Notifier,
    /// The poller of a dropped `Cq`, which the queue pairs that outlive it take turns to run.
    abandoned: Mutex<Option<Poller>>,
    /// Another library made it, and may have queue pairs on it that we do not know.
    is_adopted: bool,
    process: Process,
    device: Device,
}

impl Device {
    /// Makes a CQ for queues whose depths add up to at most `capacity`. A queue pair with the
    /// default [`QpConfig`](crate::QpConfig) takes 64.
    #[doc(alias = "ibv_create_cq")]
    pub fn create_cq(&self, capacity: u32) -> Result<Cq> {
        self.create_cq_with(CqConfig::new(capacity))
    }

    /// Makes a CQ as `config` says.
    pub fn create_cq_with(&self, config: CqConfig) -> Result<Cq> {
        let CqConfig { capacity, channel: shared, vector, spin, counts_posts } = config;
        check_limit("the CQ's capacity", capacity, 1, "max_cqe", self.info().max_cqe)?;
        let last_vector = self.info().completion_vectors.saturating_sub(1);
        check_limit("the CQ's vector", vector, 0, "number of completion vectors", last_vector)?;
        let what = || format!("create a CQ of {capacity} on {}", self.name());
        let object = Object::Cq(Object::queue_bytes(capacity, 0, 0));
        let failed = |errno: Errno| self.cannot_create(object, what(), errno);

        let id = CqId(unique_id() as usize);
        let channel = match &shared {
            Some(shared) => {
                self.require_same(&shared.device, "channel")?;
                shared.channel.clone()
            }
            None => Channel::new(self)?,
        };
        let backend = self.backend()?;
        let create = |channel: Option<&Arc<sys::CompChannel>>| {
            self.provider().create_cq(backend, channel, capacity as i32, vector as i32, id.0)
        };
        let (handle, channel) = match create(Some(&channel.handle)) {
            // Some EFA devices raise no events. Sleepers then look at intervals.
            Err(Errno(libc::EOPNOTSUPP)) => (create(None).map_err(failed)?, None),
            created => (created.map_err(failed)?, Some(channel)),
        };
        let notifier = Notifier::new(id, channel, shared)
            .map_err(|errno| Error::os_watching(what(), errno))?;
        let mut cq =
            Cq::new(self, handle, id, Capacity::new(capacity, counts_posts), notifier, false);
        cq.spin = spin;
        Ok(cq)
    }
}

impl Cq {
    fn new(
        device: &Device,
        (handle, source): (ProviderCq, Source),
        id: CqId,
        capacity: Arc<Capacity>,
        notifier: Notifier,
        is_adopted: bool,
    ) -> Self {
        Self {
            poller: Poller::new(source, device.teardown_habits()),
            spin: Duration::ZERO,
            #[cfg(feature = "tokio")]
            reactor: Default::default(),
            handle: CqHandle(Arc::new(Shared {
                handle,
                id,
                capacity,
                mailbox: Mailbox::default(),
                qp_numbers: device.qp_numbers_for_cq(),
                notifier,
                abandoned: Mutex::new(None),
                is_adopted,
                process: Process::current(),
                device: device.clone(),
            })),
        }
    }

    /// A CQ that another library made. `take_over` gives it the id, and gives its handle and its
    /// capacity; nothing fails after it.
    pub(crate) fn adopt(
        device: &Device,
        take_over: impl FnOnce(CqId) -> Result<(sys::Cq, u32)>,
    ) -> Result<Self> {
        let id = CqId(unique_id() as usize);
        let notifier =
            Notifier::new(id, None, None).map_err(|errno| Error::os("take over the CQ", errno))?;
        let (handle, capacity) = take_over(id)?;
        let handle = device.provider().verbs_cq(handle);
        Ok(Self::new(device, handle, id, Capacity::new(capacity, false), notifier, true))
    }

    /// The next result, if there is one. It allocates nothing and takes no lock, except for a
    /// queue's first result and after a queue pair was reset or dropped.
    ///
    /// Each queue gives its results in posting order, except an SRQ and the queues of SRD. Those of
    /// a reset or dropped queue pair come too, as [`Discarded`](crate::Status::Discarded).
    ///
    /// # Errors
    /// If the provider's poll fails. A request that failed is a [`Completion`] like any other.
    #[doc(alias = "ibv_poll_cq")]
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        self.poller.poll(&self.handle.0)
    }

    /// A handle for making queue pairs on this CQ from other threads.
    pub fn handle(&self) -> CqHandle {
        self.handle.clone()
    }

    /// Its back end, which is also that of its queue pairs.
    pub fn backend(&self) -> Backend {
        self.handle.0.handle.backend()
    }

    /// Its name in events and on its channel.
    pub fn id(&self) -> CqId {
        self.handle.id()
    }

    /// The capacity that it was made with, or has [grown](Self::grow) to.
    pub fn capacity(&self) -> u32 {
        self.handle.0.capacity.entries()
    }

    /// Raises the capacity to `capacity`, unless it is that large already. Its queue pairs can stay
    /// busy meanwhile, and no completion is lost.
    ///
    /// # Errors
    /// [`LimitExceeded`](crate::ErrorKind::LimitExceeded) above the device's `max_cqe`, or
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on any provider but mlx4, mlx5, mthca, rxe,
    /// hfi1 and ipath: the others cannot resize a CQ, or not safely. Nor can the back end
    /// [`Mlx5`](Backend::Mlx5). The CQ is then as it was.
    #[doc(alias = "ibv_resize_cq")]
    pub fn grow(&mut self, capacity: u32) -> Result<()> {
        let Some(more @ 1..) = capacity.checked_sub(self.capacity()) else { return Ok(()) };
        let Shared { handle, device, .. } = &*self.handle.0;
        check_limit("the CQ's capacity", capacity, 1, "max_cqe", device.info().max_cqe)?;
        let what = format!("grow a CQ of {} to {capacity} on {}", self.capacity(), device.name());
        device.require_usable()?;
        if handle.backend() != Backend::Verbs {
            let backend = handle.backend();
            let message = format!(
                "cannot {what}: the back end {backend} cannot resize a CQ. Make a larger one"
            );
            return Err(
                Error::new(ErrorKind::Unsupported, message).with_errno(Errno(libc::EOPNOTSUPP))
            );
        }
        device.check_resize(capacity, &what)?;
        handle.resize(capacity as i32).map_err(|errno| {
            if errno.0 != libc::EOPNOTSUPP {
                return device.cannot_create(
                    Object::Cq(Object::queue_bytes(capacity, 0, 0)),
                    what,
                    errno,
                );
            }
            let message =
                format!("cannot {what}: the driver cannot resize a CQ. Make a larger one");
            Error::new(ErrorKind::Unsupported, message).with_errno(errno)
        })?;
        self.handle.0.capacity.grow(more);
        Ok(())
    }

    /// The C handle, for what this library lacks. It stays ours: do not poll or destroy it. A queue
    /// pair that you make on it must go to [`AnyQp::from_raw`](crate::AnyQp::from_raw) before it has requests.
    pub fn as_raw(&self) -> *mut sys::ibv_cq {
        self.handle.0.handle.as_raw()
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        let shared = &self.handle.0;
        let stand_in = Poller::new(Source::default(), self.poller.habits());
        let mut poller = std::mem::replace(&mut self.poller, stand_in);
        if shared.process.is_ancestor() {
            return std::mem::forget((poller, shared.clone()));
        }
        poller.abandon(shared);
        // Nobody else would free the slots of an SRQ that its completions name.
        if Arc::strong_count(shared) > 1 {
            let _ = poller.absorb(shared, |_| false);
        }
        poller.finish_teardowns(shared);
        *lock(&shared.abandoned) = Some(poller);
        shared.finish_if_abandoned();
    }
}

impl Shared {
    #[inline]
    fn check_process(&self) -> Result<()> {
        self.process.check().map_err(|errno| Error::os("poll the CQ", errno))
    }

    /// Ends the teardowns of a CQ that has no poller any more, unless another call is at it.
    fn finish_if_abandoned(&self) {
        while self.mailbox.has_remains() {
            // Taken out, since a teardown may come back here.
            let Some(mut poller) = lock(&self.abandoned).take() else { return };
            poller.finish_teardowns(self);
            *lock(&self.abandoned) = Some(poller);
        }
    }
}

impl CqHandle {
    pub(crate) fn id(&self) -> CqId {
        self.0.id
    }

    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn qp_numbers(&self) -> &Arc<QpNumbers> {
        &self.0.qp_numbers
    }

    pub(crate) fn provider_cq(&self) -> &ProviderCq {
        &self.0.handle
    }
}

impl AsRef<CqHandle> for Cq {
    fn as_ref(&self) -> &CqHandle {
        &self.handle
    }
}

impl AsRef<CqHandle> for CqHandle {
    fn as_ref(&self) -> &CqHandle {
        self
    }
}

impl fmt::Debug for Cq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Cq({} on {}, capacity {})",
            self.id().0,
            self.handle.device().name(),
            self.capacity()
        )
    }
}

impl fmt::Debug for CqHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CqHandle({} on {})", self.id().0, self.device().name())
    }
}
