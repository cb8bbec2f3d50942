//! What polls for many connections: its CQs, its SRQ, and the list of those connections.

mod batch;
mod cache;
mod lane;
mod routes;
mod srq;

use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use tokio::runtime::Handle;

pub(super) use self::batch::{Done, Run};
pub(super) use self::cache::DriverCache;
#[cfg(feature = "cm")]
pub(super) use self::cache::is_shortage;
pub(super) use self::lane::{Lane, Tenancy};
pub(super) use self::routes::Tenant;
pub(super) use self::srq::SharedReceives;
use super::{DriverSnapshot, lock};
use crate::{Error, ErrorKind, Init, Pd, Pool, Qp, QpConfig, Rc, Result, Srq};

/// Enough for hundreds of connections.
pub(super) const USUAL_CAPACITY: u32 = 16384;

/// Polls for any number of connections and streams.
///
/// Clones are the same driver. It starts with one CQ and one task, and adds another of each
/// whenever the depths of its connections have filled them. The tasks run on the runtime that it
/// was made in, until the last clone and the last connection are gone. They sleep while nothing
/// completes.
///
/// One task polls on one core at a time. For more, make several drivers on the same [`Pd`].
///
/// ```
/// # #[tokio::main] async fn main() -> qpair::Result<()> {
/// let pd = qpair::Device::open_default()?.alloc_pd()?;
/// let driver = qpair::service::Driver::new(&pd)?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Driver(Arc<DriverState>);

struct DriverState {
    pd: Pd,
    runtime: Handle,
    /// Never empty. A full CQ is not resized, which many drivers cannot do safely under traffic.
    lanes: Mutex<Vec<Lane>>,
    srq: Option<Arc<SharedReceives>>,
    roster: Arc<Roster>,
}

impl Driver {
    /// Makes a CQ on the device of `pd`, and starts its task.
    ///
    /// # Errors
    /// Outside a tokio runtime, or if the CQ cannot be made.
    pub fn new(pd: &Pd) -> Result<Self> {
        Self::with_capacity(pd, USUAL_CAPACITY)
    }

    pub(super) fn with_capacity(pd: &Pd, capacity: u32) -> Result<Self> {
        Self::start(pd, capacity, None, Arc::default())
    }

    /// Like [`new`](Self::new), and its [`Connection`](super::Connection)s all receive through
    /// `srq`, which the driver keeps filled from `pool`. An idle connection then holds no buffer.
    /// Streams keep receive queues of their own.
    ///
    /// Messages hold buffers until they are dropped, so give the pool about twice the depth of the
    /// SRQ. When it runs short, no client is allowed to stop the others:
    ///
    /// - Messages are copied into memory that each connection registers for itself, whether you keep
    ///   them or have not read them yet. It has as many copies as the pool has buffers, or
    ///   [`recv_depth`](super::Config::recv_depth) if that is more. Once you keep them all, its `recv`
    ///   waits for one to be dropped.
    /// - Further unread messages can use the pool up. All peers then go at the pace of their reader,
    ///   since an SRQ cannot hold back one alone. If that is below about ten messages a second while
    ///   there are other connections, the one with the most of the pool is disconnected. What had
    ///   arrived can still be read, or the last error of `recv` says what was dropped.
    /// - The last free buffer is never posted, so replies can come from the same pool.
    ///
    /// # Errors
    /// Also if `srq` has receives posted already, or refuses the buffers of `pool`.
    pub fn with_srq(pd: &Pd, srq: Srq, pool: &Pool) -> Result<Self> {
        let runtime = current_runtime()?;
        let roster = Arc::<Roster>::default();
        let srq = SharedReceives::start(srq, pool, &runtime, roster.clone())?;
        Self::start(pd, USUAL_CAPACITY, Some(srq), roster)
    }

    /// Opens the device that leads to `peer`, and makes a protection domain and a driver on it.
    /// `peer` is an address or a host name, with a port.
    ///
    /// # Errors
    /// As [`Route::resolve`](crate::cm::Route::resolve).
    #[cfg(feature = "cm")]
    pub async fn toward(
        peer: impl tokio::net::ToSocketAddrs,
        timeout: std::time::Duration,
    ) -> Result<Self> {
        let open =
            |route: crate::cm::Route| async move { Self::new(&route.open_device()?.alloc_pd()?) };
        super::link::cm::try_routes(peer, timeout, open).await
    }

    fn start(
        pd: &Pd,
        capacity: u32,
        srq: Option<Arc<SharedReceives>>,
        roster: Arc<Roster>,
    ) -> Result<Self> {
        let runtime = current_runtime()?;
        let lanes = Mutex::new(vec![Lane::start(pd.device(), capacity, &runtime, srq.clone())?]);
        Ok(Self(Arc::new(DriverState { pd: pd.clone(), runtime, lanes, srq, roster })))
    }

    /// The protection domain that the memory for its connections must be registered in.
    pub fn pd(&self) -> &Pd {
        &self.0.pd
    }

    /// How many receives its SRQ has posted; 0 without one.
    pub fn srq_pending(&self) -> usize {
        self.srq().map_or(0, |srq| srq.pending())
    }

    /// Its counts, and a snapshot of each of its connections.
    pub fn snapshot(&self) -> DriverSnapshot {
        let lanes = lock(&self.0.lanes).clone();
        let connected = self.0.roster.all().into_iter().filter(|tenant| tenant.has_started());
        DriverSnapshot {
            device: self.pd().device().name().into(),
            is_running: lanes.iter().all(Lane::is_running),
            cqs: lanes.iter().map(Lane::capacity).collect(),
            completions: lanes.iter().map(Lane::completions).sum(),
            srq_pending: self.srq().map(|srq| srq.pending()),
            connections: connected.map(|tenant| tenant.snapshot()).collect(),
        }
    }

    pub(super) fn runtime(&self) -> &Handle {
        &self.0.runtime
    }

    pub(super) fn srq(&self) -> Option<&Arc<SharedReceives>> {
        self.0.srq.as_ref()
    }

    pub(super) fn enrol(&self, tenant: &Arc<dyn Tenant>) {
        self.0.roster.add(tenant);
    }

    /// For a connection's own buffers, whose failure must lead back to its settings.
    pub(super) fn alloc_pool(&self, count: usize, message_size: usize) -> Result<Pool> {
        let what = "no buffers for this `message_size` and these depths";
        self.pd().alloc_pool(count, message_size).map_err(|error| error.context(what))
    }

    /// Makes a queue pair on a CQ that has room for it.
    pub(super) fn create_qp(&self, config: QpConfig, on_srq: bool) -> Result<(Qp<Init>, Lane)> {
        let config = match self.srq() {
            Some(srq) if on_srq => srq.attach(config),
            _ => config,
        };
        let create =
            |lane: &Lane| self.pd().create_qp::<Rc>(lane.cq(), config.clone().recv_cq(lane.cq()));
        let is_full = |created: &Result<_>| {
            created.as_ref().is_err_and(|error| error.kind() == ErrorKind::CqTooSmall)
        };
        let lanes = lock(&self.0.lanes).clone();
        let mut capacity = lanes.iter().map(Lane::capacity).max().unwrap_or(1);
        // The newest is the most likely to have room.
        for lane in lanes.into_iter().rev() {
            let created = create(&lane);
            if !is_full(&created) {
                return Ok((created?.into_init()?, lane));
            }
        }

        // A CQ is locked memory, so a small driver gets its room in small steps.
        capacity = USUAL_CAPACITY.min(capacity.saturating_mul(2));
        loop {
            let lane =
                Lane::start(self.pd().device(), capacity, self.runtime(), self.0.srq.clone())
                    .map_err(|error| error.context("the `Driver`'s CQs are full"))?;
            let created = create(&lane);
            if !is_full(&created) || capacity >= self.pd().device().info().max_cqe {
                let qp = created?.into_init()?;
                lock(&self.0.lanes).push(lane.clone());
                return Ok((qp, lane));
            }
            capacity = capacity.saturating_mul(2);
        }
    }
}

pub(super) fn current_runtime() -> Result<Handle> {
    Handle::try_current().map_err(|_| {
        let message = "`qpair::service` starts tasks, so call this inside a tokio runtime";
        Error::new(ErrorKind::InvalidArgument, message)
    })
}

/// A driver's connections, from their set-up until they are dropped.
#[derive(Default)]
struct Roster(Mutex<Vec<Weak<dyn Tenant>>>);

impl Roster {
    fn add(&self, tenant: &Arc<dyn Tenant>) {
        let list = &mut *lock(&self.0);
        // Only when it is full, and with room for as many again, so that this is rare.
        if list.len() == list.capacity() {
            list.retain(|tenant| tenant.strong_count() > 0);
            list.reserve(list.len());
        }
        list.push(Arc::downgrade(tenant));
    }

    fn all(&self) -> Vec<Arc<dyn Tenant>> {
        lock(&self.0).iter().filter_map(Weak::upgrade).collect()
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let DriverSnapshot { device, is_running, connections, .. } = self.snapshot();
        let waiting = connections.iter().filter(|it| !it.waits_for.is_empty()).count();
        let state = if is_running { "running" } else { "stopped" };
        write!(f, "Driver({device}, {state}, {} connections, {waiting} held up)", connections.len())
    }
}
