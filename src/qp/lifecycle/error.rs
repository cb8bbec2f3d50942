//! A failed step, with the queue pair that it leaves.

use std::fmt;

use super::transition::Failure;
use crate::error::{Error, ErrorKind};
use crate::kinds::{Cause, Managed, Mode, QpState, Rc, Transport};
use crate::qp::{AnyQp, OwnedCore};

/// A transition that was not confirmed. It has the queue pair, typed as the device reports it.
///
/// `?` turns it into an [`Error`] and drops the queue pair, whose buffers then come from its CQ.
///
/// ```
/// # use qpair::*;
/// # let device = Device::open_default()?;
/// # let pd = device.alloc_pd()?;
/// # let cq = device.create_cq(128)?;
/// # let qp = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
/// # let datagram_peer = pd.create_qp::<Ud>(&cq, QpConfig::default())?.into_init()?.endpoint();
/// let failed = qp.into_rtr(&datagram_peer).unwrap_err();
/// assert_eq!(failed.cause(), Cause::LibraryRefused);
/// let AnyQp::Init(qp) = failed.into_qp() else { panic!("nothing was modified") };
/// # Ok::<(), Error>(())
/// ```
pub struct TransitionError<T: Transport = Rc, M: Mode = Managed> {
    cause: Cause,
    error: Error,
    qp: AnyQp<T, M>,
}

impl<T: Transport, M: Mode> TransitionError<T, M> {
    pub(crate) fn new(Failure { cause, error }: Failure, core: OwnedCore) -> Self {
        Self { cause, error: error.with_cause(cause), qp: AnyQp::wrap(core) }
    }

    /// Which part of the step failed.
    pub fn cause(&self) -> Cause {
        self.cause
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The failure without the queue pair.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The state that the queue pair is in.
    pub fn state(&self) -> QpState {
        self.qp.state()
    }

    /// The queue pair.
    pub fn into_qp(self) -> AnyQp<T, M> {
        self.qp
    }

    /// The failure and the queue pair.
    pub fn into_parts(self) -> (Error, AnyQp<T, M>) {
        (self.error, self.qp)
    }
}

impl<T: Transport, M: Mode> fmt::Display for TransitionError<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. The QP is handed back in {}", self.error, self.state())
    }
}

impl<T: Transport, M: Mode> fmt::Debug for TransitionError<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} [{:?}, {:?}]", self.kind(), self.cause)
    }
}

impl<T: Transport, M: Mode> std::error::Error for TransitionError<T, M> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.error.as_source())
    }
}

impl<T: Transport, M: Mode> From<TransitionError<T, M>> for Error {
    fn from(failed: TransitionError<T, M>) -> Self {
        failed.error
    }
}
