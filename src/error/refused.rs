//! An error that gives back what the call was given.

use std::fmt::{self, Debug, Display};
use std::io;

use crate::error::{Error, PostError};

/// The error of a call that takes a value, such as a buffer. It gives that value back, so that you
/// can try again.
///
/// `?` turns it into an [`Error`] or an [`io::Error`], and drops the value.
/// [`Error::post_error`] then still gives the reason. If your function returns an error type of
/// your own that converts from `Error`, write `.map_err(Error::from)?`.
///
/// ```
/// # use qpair::*;
/// # let device = Device::open_default()?;
/// # let pd = device.alloc_pd()?;
/// # let cq = device.create_cq(64)?;
/// let mut qp = pd.create_qp::<Rc>(&cq, QpConfig::default().recv_depth(1))?.into_init()?;
/// qp.post_recv(1, pd.alloc(64)?)?;
///
/// let refused = qp.post_recv(2, pd.alloc(64)?).unwrap_err();
/// assert_eq!(*refused.reason(), PostError::QueueFull);
/// let buffer: Buffer = refused.into_inner();
/// # Ok::<(), Error>(())
/// ```
pub struct Refused<T, E = PostError> {
    reason: E,
    value: T,
    /// Lets `source` work although the public impl asks no more of `E` than `Display`.
    as_source: fn(&E) -> &(dyn std::error::Error + 'static),
}

/// What a [`Refused`] can hold. With `{:#}` it prints its whole text.
pub(crate) trait Reason {
    fn source_of_refusal(&self) -> &(dyn std::error::Error + 'static);
}

impl Reason for PostError {
    fn source_of_refusal(&self) -> &(dyn std::error::Error + 'static) {
        self
    }
}

impl Reason for Error {
    fn source_of_refusal(&self) -> &(dyn std::error::Error + 'static) {
        self.as_source()
    }
}

impl<T, E> Refused<T, E> {
    #[inline]
    pub(crate) fn new(reason: E, value: T) -> Self
    where
        E: Reason,
    {
        Self { reason, value, as_source: E::source_of_refusal }
    }

    /// Why the call was refused.
    pub fn reason(&self) -> &E {
        &self.reason
    }

    /// The value that was passed in.
    pub fn into_inner(self) -> T {
        self.value
    }

    /// The reason and the value.
    pub fn into_parts(self) -> (E, T) {
        (self.reason, self.value)
    }
}

impl<T, E: Display> Display for Refused<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.reason)
    }
}

impl<T, E: Display> Debug for Refused<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.reason)
    }
}

impl<T, E: Display> std::error::Error for Refused<T, E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some((self.as_source)(&self.reason))
    }
}

impl<T, E: Into<Error>> From<Refused<T, E>> for Error {
    #[inline]
    fn from(refused: Refused<T, E>) -> Self {
        refused.reason.into()
    }
}

impl<T, E: Into<Error>> From<Refused<T, E>> for io::Error {
    fn from(refused: Refused<T, E>) -> Self {
        Error::from(refused).into()
    }
}
