//! A queue pair whose state is known only at run time.

use std::any::Any;
use std::time::Duration;
use std::{fmt, io, mem};

use super::{Core, OwnedCore};
use crate::cq::Cq;
use crate::error::{Error, ErrorKind, Result};
use crate::kinds::{Errored, Init, Managed, Mode, QpState, Rc, Reset, Rtr, Rts, Sqd, Sqe, State};
use crate::kinds::{Transport, Unknown};
use crate::qp::{Attrs, Qp, TransitionError};
use crate::values::Endpoint;
use crate::wait::Deadline;

const LOST: &str = "this queue pair was destroyed by a panic in the closure of `AnyQp::advance`";

macro_rules! any_qp {
    ($($state:ident),*) => {
        /// A queue pair in whichever state the device last reported. Match on it to go on.
        ///
        /// ```
        /// # use qpair::*;
        /// # let device = Device::open_default()?;
        /// # let pd = device.alloc_pd()?;
        /// # let cq = device.create_cq(64)?;
        /// # let qp = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
        /// match qp.refresh() {
        ///     AnyQp::Init(qp) => println!("still waiting for a peer at {}", qp.endpoint()),
        ///     other => drop(other.into_reset()?),
        /// }
        /// # Ok::<(), Error>(())
        /// ```
        ///
        /// # In a struct
        ///
        /// The steps of a [`Qp`] consume it, which a struct's field does not allow. So make the
        /// field an `AnyQp`. [`advance`](Self::advance), [`fail`](Self::fail) and
        /// [`recycle`](Self::recycle) change its state in place, and after an error the field still
        /// has the queue pair, in the state that the device reported.
        /// [`as_state`](Self::as_state) lends it out with its type, for posting.
        ///
        /// ```
        /// # use qpair::*;
        /// # use std::time::Duration;
        /// struct Link {
        ///     qp: AnyQp,
        ///     cq: Cq,
        /// }
        ///
        /// impl Link {
        ///     /// Gives up the present peer, if there is one. The next must be told the new endpoint.
        ///     fn start_over(&mut self) -> Result<Endpoint> {
        ///         let endpoint = self.qp.recycle([&mut self.cq], Duration::from_secs(1))?.endpoint();
        ///         // These are the results of the old connection, with its buffers.
        ///         while self.cq.poll()?.is_some() {}
        ///         Ok(endpoint)
        ///     }
        ///
        ///     fn connect(&mut self, peer: &Endpoint) -> Result<()> {
        ///         self.qp.advance(|qp: Qp<Init>| qp.into_rtr(peer)?.into_rts())?;
        ///         Ok(())
        ///     }
        ///
        ///     fn send(&mut self, message: Buffer) -> Result<()> {
        ///         Ok(self.qp.as_state::<Rts>()?.post_send(0, message)?)
        ///     }
        /// }
        /// # let device = Device::open_default()?;
        /// # let pd = device.alloc_pd()?;
        /// # let cq = device.create_cq(64)?;
        /// # let mut link = Link { qp: pd.create_qp::<Rc>(&cq, QpConfig::default())?.into(), cq };
        /// # for _ in 0..2 {
        /// #     let itself = link.start_over()?;
        /// #     link.connect(&itself)?;
        /// #     link.send(pd.alloc_from(b"hello")?)?;
        /// # }
        /// # Ok::<(), Error>(())
        /// ```
        #[non_exhaustive]
        pub enum AnyQp<T: Transport = Rc, M: Mode = Managed> {
            $(#[doc = concat!("In [`", stringify!($state), "`].")] $state(Qp<$state, T, M>),)*
            /// Stands in during a step on `&mut self`. Only a panic in that step leaves it behind.
            #[doc(hidden)]
            #[non_exhaustive]
            Lost,
        }

        impl<T: Transport, M: Mode> AnyQp<T, M> {
            fn in_state(state: QpState, core: OwnedCore) -> Self {
                match state {
                    $(QpState::$state => Self::$state(Qp::wrap(core)),)*
                }
            }

            /// The state of this variant. It does not ask the device; [`refresh`](Self::refresh) does.
            pub fn state(&self) -> QpState {
                match self {
                    $(Self::$state(_) => QpState::$state,)*
                    Self::Lost => QpState::Unknown,
                }
            }

            fn core(&self) -> &Core {
                match self {
                    $(Self::$state(qp) => &qp.core,)*
                    Self::Lost => panic!("{LOST}"),
                }
            }

            fn into_unknown(self) -> Qp<Unknown, T, M> {
                match self {
                    $(Self::$state(qp) => Qp::wrap(qp.core),)*
                    Self::Lost => panic!("{LOST}"),
                }
            }

            /// The queue pair with its type, if it was last confirmed to be in the state `S`.
            ///
            /// # Errors
            /// [`InvalidArgument`](ErrorKind::InvalidArgument), naming the state that it is in.
            #[inline]
            pub fn as_state<S: State>(&mut self) -> Result<&mut Qp<S, T, M>> {
                self.require(S::VALUE)?;
                let qp: &mut dyn Any = match self {
                    $(Self::$state(qp) => qp,)*
                    Self::Lost => unreachable!("`require` has refused it"),
                };
                Ok(qp.downcast_mut().expect("each state has one type"))
            }
        }
    };
}
any_qp!(Reset, Init, Rtr, Rts, Sqd, Sqe, Errored, Unknown);

impl<T: Transport, M: Mode> AnyQp<T, M> {
    pub(crate) fn wrap(core: OwnedCore) -> Self {
        Self::in_state(core.lifecycle.state(), core)
    }

    /// The queue pair's number.
    pub fn qp_num(&self) -> u32 {
        self.core().qp_num()
    }

    /// What a peer needs to reach it. In RESET it has no endpoint.
    pub fn endpoint(&self) -> Option<Endpoint> {
        (self.state() != QpState::Reset).then(|| self.core().addressing.endpoint())
    }

    /// Gives the queue pair its type if it is in the state `S`. Otherwise the error has it unchanged.
    pub fn downcast<S: State>(self) -> Result<Qp<S, T, M>, Self> {
        if self.state() == S::VALUE { Ok(Qp::wrap(self.into_unknown().core)) } else { Err(self) }
    }

    /// Asks the device for the state, and gives the queue pair back as that variant.
    pub fn refresh(self) -> Self {
        self.into_unknown().refresh()
    }

    /// [`refresh`](Self::refresh) in place. It gives the state that the device reported.
    pub fn update_state(&mut self) -> QpState {
        *self = std::mem::replace(self, Self::Lost).refresh();
        self.state()
    }

    /// As [`Qp::into_error`]. It fails in RESET.
    pub fn into_error(self) -> Result<Qp<Errored, T, M>, TransitionError<T, M>> {
        self.into_unknown().into_error()
    }

    /// As [`Qp::into_reset`]. In RESET it does nothing.
    pub fn into_reset(self) -> Result<Qp<Reset, T, M>, TransitionError<T, M>> {
        match self {
            // Unless only the query says so, and its requests are still to be given back.
            Self::Reset(qp) if !qp.core.queues.is_open() => Ok(qp),
            other => other.into_unknown().into_reset(),
        }
    }

    /// Takes steps in place. `steps` gets the queue pair if it is in the state `S`, and whatever
    /// comes back, in the result or in the error, is stored here again.
    ///
    /// If `steps` panics, the queue pair is dropped with it. What remains here can be dropped or
    /// replaced; its other methods then fail or panic.
    ///
    /// # Errors
    /// That of `steps`, or as [`as_state`](Self::as_state).
    pub fn advance<S: State, To: State>(
        &mut self,
        steps: impl FnOnce(Qp<S, T, M>) -> Result<Qp<To, T, M>, TransitionError<T, M>>,
    ) -> Result<&mut Qp<To, T, M>> {
        self.require(S::VALUE)?;
        self.replace_with(|qp| steps(Qp::wrap(qp.into_unknown().core)))
    }

    /// Moves it to ERR in place, which flushes its requests. In RESET, where it has none, this
    /// does nothing.
    pub fn fail(&mut self) -> Result<()> {
        if self.state() == QpState::Reset {
            return Ok(());
        }
        self.replace_with(Self::into_error).map(drop)
    }

    /// Brings it from any state to INIT in place, with a new endpoint for a new peer.
    ///
    /// It moves the queue pair to ERR, waits for the flush, resets it and calls
    /// [`into_init`](Qp::into_init). Requests that were not flushed in time are
    /// [discarded](crate::Status::Discarded). Either way their results come from the CQ as usual.
    ///
    /// The flush needs somebody to poll. In `cqs`, pass those of the queue pair's CQs that this
    /// thread has, as in `[&mut cq]`. No result is consumed from them. Pass `[]` if other threads
    /// do the polling.
    ///
    /// # Errors
    /// [`Busy`](ErrorKind::Busy) or [`CqTooSmall`](ErrorKind::CqTooSmall) if the time ran out, and
    /// the queue pair cannot go on before its results are polled. Call it again later. With a
    /// timeout of zero it never sleeps, so an event loop can use it in that way.
    pub fn recycle<'a>(
        &mut self,
        cqs: impl IntoIterator<Item = &'a mut Cq>,
        timeout: Duration,
    ) -> Result<&mut Qp<Init, T, M>> {
        self.recycle_with(cqs, timeout, Attrs::new())
    }

    /// [`recycle`](Self::recycle) with attributes for INIT, since RESET forgets the earlier ones.
    pub fn recycle_with<'a>(
        &mut self,
        cqs: impl IntoIterator<Item = &'a mut Cq>,
        timeout: Duration,
        attrs: Attrs<Reset, Init, T>,
    ) -> Result<&mut Qp<Init, T, M>> {
        self.require(self.state())?;
        let deadline = Deadline::after(timeout);
        let mut cqs = Vec::from_iter(cqs);
        cqs.iter().try_for_each(|cq| self.core().require_own(cq, true))?;

        self.fail()?;
        let core = self.core();
        for cq in &mut cqs {
            let id = cq.id();
            cq.absorb_until(deadline, || core.left_on(|cq| cq.id() == id, true) == (0, 0))?;
        }
        deadline.nap_until(|| core.left_on(|_| true, true) == (0, 0));
        self.replace_with(Self::into_reset)?;

        // INIT is refused for as long as results that RESET has discarded are in its way.
        let is_early =
            |error: &Error| matches!(error.kind(), ErrorKind::Busy | ErrorKind::CqTooSmall);
        let mut outcome = Ok(());
        deadline.nap_until(|| {
            let mut absorbed = cqs.iter_mut().map(|cq| cq.absorb_until(deadline, || true));
            outcome = absorbed.try_for_each(|absorbed| absorbed.map(drop)).and_then(|()| {
                self.advance(|qp: Qp<Reset, T, M>| qp.into_init_with(attrs.clone())).map(drop)
            });
            !outcome.as_ref().is_err_and(is_early)
        });
        outcome.and_then(|()| self.as_state())
    }

    fn replace_with<To: State>(
        &mut self,
        steps: impl FnOnce(Self) -> Result<Qp<To, T, M>, TransitionError<T, M>>,
    ) -> Result<&mut Qp<To, T, M>> {
        self.require(self.state())?;
        match steps(mem::replace(self, Self::Lost)).map_err(TransitionError::into_parts) {
            Ok(qp) => {
                *self = qp.into();
                self.as_state()
            }
            Err((error, qp)) => {
                *self = qp;
                Err(error)
            }
        }
    }

    #[inline]
    fn require(&self, needed: QpState) -> Result<()> {
        match self {
            Self::Lost => Err(Error::invalid(LOST)),
            _ if self.state() == needed => Ok(()),
            _ => Err(Error::invalid(format!(
                "this needs a queue pair in {needed}, and {} is in {}",
                self.core(),
                self.state()
            ))),
        }
    }
}

impl<T: Transport, M: Mode> From<TransitionError<T, M>> for io::Error {
    fn from(failed: TransitionError<T, M>) -> Self {
        Error::from(failed).into()
    }
}

impl<S: State, T: Transport, M: Mode> From<Qp<S, T, M>> for AnyQp<T, M> {
    fn from(qp: Qp<S, T, M>) -> Self {
        Self::in_state(S::VALUE, qp.core)
    }
}

impl<T: Transport, M: Mode> fmt::Debug for AnyQp<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lost => f.write_str("AnyQp(lost in a panic)"),
            _ => write!(f, "AnyQp({}, in {})", self.core(), self.state()),
        }
    }
}
