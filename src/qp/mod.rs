//! Queue pairs. `Qp` carries the types, and `Core` does the work without them.

mod addressing;
mod any;
mod config;
mod core;
mod create;
mod queues;
mod teardown;

// rustdoc lists the methods of `Qp` in the order of these modules, which is that of its life.
mod lifecycle;

mod ud;

mod posting;
mod raw;
mod srd;

mod drain;
mod stopping;

use std::fmt;
use std::marker::PhantomData;

pub use any::AnyQp;
pub use config::{QpConfig, QpInfo};
pub(crate) use create::Plan;
pub use lifecycle::ConnectionlessRtr;
pub(crate) use lifecycle::Settings;
pub use lifecycle::{Attrs, Finding, Migration, TransitionError, Verdict};
#[cfg(feature = "cm")]
pub(crate) use lifecycle::{DEFAULT_RETRIES, Link};
pub(crate) use lifecycle::{Failure, Step};
pub(crate) use teardown::OwnedCore;

pub(crate) use self::core::Core;
use crate::device::Pd;
use crate::error::Result;
use crate::kinds::{Initialized, Managed, Mode, QpState, Rc, State, Transport};
use crate::sys;
use crate::values::Endpoint;

/// A queue pair of the transport `T`, last confirmed to be in the state `S`.
///
/// Each step consumes it and gives it back in the new state, once `ibv_query_qp` has reported that
/// state. Hardware can leave a state at any time, for ERR or SQE; [`refresh`](Self::refresh) asks
/// again. Dropping it destroys it, and its CQ then gives back what it held.
///
/// | To | Call |
/// |---|---|
/// | make one | [`Pd::create_qp`], then [`into_init`](Self::into_init) |
/// | connect it | [`connect_tcp`](Self::connect_tcp) or module `cm`; or exchange [endpoints](Self::endpoint) yourself, and call [`into_rtr`](Self::into_rtr) and [`into_rts`](Self::into_rts) |
/// | use it | [`post_recv`](Self::post_recv), [`post`](Self::post), [`send_batch`](Self::send_batch) |
/// | finish | [`wait_for_sends`](Self::wait_for_sends), then drop it |
/// | use it again | [`into_error`](Self::into_error), [`wait_flushed`](Self::wait_flushed), [`into_reset`](Self::into_reset) |
///
/// ```
/// use qpair::{Device, Qp, QpConfig, Rc, Rts};
///
/// let device = Device::open_default()?;
/// let pd = device.alloc_pd()?;
/// let cq = device.create_cq(64)?;
/// let qp = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
/// let itself = qp.endpoint();
/// let qp: Qp<Rts> = qp.into_rtr(&itself)?.into_rts()?;
/// # Ok::<(), qpair::Error>(())
/// ```
#[doc(alias = "ibv_qp")]
pub struct Qp<S: State, T: Transport = Rc, M: Mode = Managed> {
    pub(crate) core: OwnedCore,
    types: PhantomData<(S, T, M)>,
}

/// # Asking about it
impl<S: State, T: Transport, M: Mode> Qp<S, T, M> {
    pub(crate) fn wrap(core: OwnedCore) -> Self {
        Self { core, types: PhantomData }
    }

    /// The number that completions and events name it by.
    pub fn qp_num(&self) -> u32 {
        self.core.qp_num()
    }

    /// The state in its type.
    pub fn state(&self) -> QpState {
        S::VALUE
    }

    /// Its protection domain.
    pub fn pd(&self) -> &Pd {
        self.core.addressing.pd()
    }

    /// Its limits.
    pub fn info(&self) -> QpInfo {
        self.core.lifecycle.agreed()
    }

    /// What a peer needs to reach it. It is new after each RESET.
    pub fn endpoint(&self) -> Endpoint
    where
        S: Initialized,
    {
        self.core.addressing.endpoint()
    }

    /// Asks the device for the state, and gives the queue pair that type. If the query fails, that
    /// is [`Unknown`](crate::Unknown).
    #[doc(alias = "ibv_query_qp")]
    pub fn refresh(mut self) -> AnyQp<T, M> {
        let _ = self.core.query();
        AnyQp::wrap(self.core)
    }

    /// Asks the device for the state, and leaves the type as it is.
    pub fn query_state(&mut self) -> Result<QpState> {
        self.core.observe()
    }

    /// Compares each attribute set since RESET with what the driver reports.
    ///
    /// Drivers report attributes unevenly, which is why only the state can fail a step.
    pub fn audit(&mut self) -> Result<Vec<Finding>> {
        self.core.audit()
    }

    /// The C handle, for what this library lacks. It stays ours: do not post to it, change its
    /// state or destroy it.
    pub fn as_raw(&self) -> *mut sys::ibv_qp {
        self.core.queues.as_raw()
    }
}

impl<S: State, T: Transport, M: Mode> fmt::Debug for Qp<S, T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Qp({}, in {})", *self.core, S::VALUE)
    }
}
