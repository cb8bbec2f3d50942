//! The memory of a request: what goes in, and how it comes back after a failure.

use std::{fmt, io};

use crate::{
    Buffer, DmaBuf, Error, ErrorKind, Exposed, Memory, ReadOnly, Readable, Region, SgList,
};

/// What the requests of a [`Connection`](super::Connection) take: a [`Buffer`], a [`Region`], an
/// [`SgList`], a [`Memory`], `()` for no bytes, or a short `&[u8]`. Sealed.
///
/// Each comes back as its [`Returned`](crate::Postable::Returned) type, which is itself. A `&[u8]`
/// is copied, up to [`max_inline`](crate::QpConfig::max_inline) bytes, and comes back as `()`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be sent",
    note = "move in a `Buffer`, a `Region` or an `SgList`, or pass a short `&[u8]` to send it inline"
)]
pub trait Payload: Readable + Send + Erase {}

/// A request that waits for its turn is posted by the driver, which knows no types.
pub trait Erase: Readable {
    #[doc(hidden)]
    fn erase<R>(self, then: impl FnOnce(Memory, &[u8]) -> R) -> R;

    #[doc(hidden)]
    fn restore(memory: Memory) -> Option<Self::Returned>;
}

macro_rules! owned {
    ($($variant:ident($type:ty)),*) => {$(
        impl Payload for $type {}

        impl Erase for $type {
            #[inline]
            fn erase<R>(self, then: impl FnOnce(Memory, &[u8]) -> R) -> R {
                then(Memory::$variant(self), &[])
            }

            #[inline]
            fn restore(memory: Memory) -> Option<Self> {
                if let Memory::$variant(value) = memory { Some(value) } else { None }
            }
        }
    )*};
}
owned!(Buffer(Buffer), List(SgList));
owned!(ReadOnly(Region<ReadOnly>), Exposed(Region<Exposed>), DmaBuf(Region<DmaBuf>));

impl Payload for Memory {}

impl Erase for Memory {
    #[inline]
    fn erase<R>(self, then: impl FnOnce(Memory, &[u8]) -> R) -> R {
        then(self, &[])
    }

    #[inline]
    fn restore(memory: Memory) -> Option<Self> {
        Some(memory)
    }
}

macro_rules! inline {
    ($([$($generics:tt)*] $type:ty = $bytes:expr;)*) => {$(
        impl<$($generics)*> Payload for $type {}

        impl<$($generics)*> Erase for $type {
            #[inline]
            fn erase<R>(self, then: impl FnOnce(Memory, &[u8]) -> R) -> R {
                then(Memory::None, $bytes(self))
            }

            #[inline]
            fn restore(_: Memory) -> Option<()> {
                Some(())
            }
        }
    )*};
}
inline! {
    [] () = |()| &[];
    [] &[u8] = std::convert::identity;
    [] &Vec<u8> = Vec::as_slice;
    [const N: usize] &[u8; N] = <[u8; N]>::as_slice;
}

/// A request that did not succeed, with the memory that it was given.
///
/// `?` turns it into an [`Error`] or an [`io::Error`], and drops the memory.
pub struct Failed<M> {
    error: Error,
    memory: Option<M>,
}

impl<M> Failed<M> {
    pub(super) fn new(error: Error, memory: Option<M>) -> Self {
        Self { error, memory }
    }

    /// Why it failed. Unless the kind is [`Post`](ErrorKind::Post) or
    /// [`InvalidArgument`](ErrorKind::InvalidArgument), which refuse this request alone, it is the reason that the connection is over.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The request's memory. It is `None` only if the device could not be made to give it back, or
    /// the runtime of the [`Driver`](crate::service::Driver) has shut down.
    pub fn into_memory(self) -> Option<M> {
        self.memory
    }

    /// The [error](Self::error) and the [memory](Self::into_memory).
    pub fn into_parts(self) -> (Error, Option<M>) {
        (self.error, self.memory)
    }

    pub(super) fn map<N>(self, convert: impl FnOnce(M) -> Option<N>) -> Failed<N> {
        Failed { error: self.error, memory: self.memory.and_then(convert) }
    }
}

impl<M> fmt::Display for Failed<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<M> fmt::Debug for Failed<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<M> std::error::Error for Failed<M> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.error.as_source())
    }
}

impl<M> From<Failed<M>> for Error {
    fn from(failed: Failed<M>) -> Self {
        failed.error
    }
}

impl<M> From<Failed<M>> for io::Error {
    fn from(failed: Failed<M>) -> Self {
        failed.error.into()
    }
}
