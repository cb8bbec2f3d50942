//! Writing requests into a work queue, whichever back end it has.

use super::request::{RecvRequest, SendRequest};
use super::{efa, mlx5, verbs};
use crate::error::PostError;
use crate::sys::Errno;

/// Writes the requests of one work queue, from one INIT to the next RESET.
///
/// # Safety
/// The device learns of a request only through `ring`, and never of one that a failed `write`,
/// `withdraw` or a [`RingFailure`] has given up. It reaches only what the request names. `keep` is
/// called exactly if the request is written, and before the device learns of it.
pub(crate) unsafe trait Writer {
    type Request<'m>;

    /// Writes a request behind the others. If that succeeds, it calls `keep` with the counter that
    /// the request's completion will name, or with 0 if that names `id`.
    ///
    /// # Safety
    /// - The C queue is alive, and nobody modifies or queries it meanwhile.
    /// - Fewer requests than the queue's depth are written and not yet known to be complete.
    /// - What the request names stays valid until the device is done with it or it is given up.
    ///   Inline bytes and a window need last only until `ring`.
    unsafe fn write(
        &mut self,
        id: u64,
        request: Self::Request<'_>,
        keep: impl FnOnce(u16),
    ) -> Result<(), PostError>;

    /// `write` and `ring` in one, which a writer may do faster.
    ///
    /// # Safety
    /// As `write`. No other request is written and not rung.
    #[inline(always)]
    unsafe fn post(
        &mut self,
        id: u64,
        request: Self::Request<'_>,
        keep: impl FnOnce(u16),
    ) -> Result<(), PostFailure> {
        // SAFETY: passed on from the caller.
        unsafe {
            self.write(id, request, keep)?;
            self.ring().map_err(PostFailure::Unrung)
        }
    }

    /// Writes the id and the request that `make` gives for each of `items`, until one is refused.
    /// A writer may do that faster than `write`.
    ///
    /// # Safety
    /// As `write`, for each. At least one more request is written before the next `ring`.
    #[inline(always)]
    unsafe fn write_each<'m, I>(
        &mut self,
        items: &[I],
        mut make: impl FnMut(usize, &I) -> Result<(u64, Self::Request<'m>), PostError>,
    ) -> Result<(), PostError> {
        for (index, item) in items.iter().enumerate() {
            let (id, request) = make(index, item)?;
            // SAFETY: passed on from the caller.
            unsafe { self.write(id, request, |_| ()) }?;
        }
        Ok(())
    }

    /// Makes the newest request a signaled one.
    ///
    /// # Safety
    /// As `ring`.
    unsafe fn signal_newest(&mut self) {}

    /// Gives up all that was written since the last `ring`.
    ///
    /// # Safety
    /// The C queue is alive.
    unsafe fn withdraw(&mut self);

    /// Hands the device all that was written since the last `ring`.
    ///
    /// # Safety
    /// That is at least one request, which this very process wrote. The queue is as `write` asks.
    unsafe fn ring(&mut self) -> Result<(), RingFailure>;
}

#[repr(u64)]
pub(crate) enum PostFailure {
    Unwritten(PostError),
    Unrung(RingFailure),
}

impl From<PostError> for PostFailure {
    #[inline(always)]
    fn from(reason: PostError) -> Self {
        Self::Unwritten(reason)
    }
}

pub(crate) struct RingFailure {
    pub errno: Errno,
    /// How many of the requests the device has. The others are given up. `None` if the provider
    /// did not say, and may have any.
    pub taken: Option<usize>,
}

/// In which order a send queue's requests are carried out and complete.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    AsPosted,
    Any,
}

/// A plain tag takes fewer instructions to read than one in a field's spare values.
#[repr(u8)]
pub(crate) enum SendWriter {
    Mlx5(mlx5::SendWriter),
    Verbs(verbs::SendWriter),
    Efa(efa::SendWriter),
}

#[repr(u8)]
pub(crate) enum RecvWriter {
    Mlx5(mlx5::RecvWriter),
    Verbs(verbs::RecvWriter),
}

macro_rules! delegate {
    ($writer:ident, $request:ident, $($variant:ident),*) => {
        // SAFETY: each variant is a writer.
        unsafe impl Writer for $writer {
            type Request<'m> = $request<'m>;

            #[inline(always)]
            unsafe fn write(
                &mut self,
                id: u64,
                request: $request<'_>,
                keep: impl FnOnce(u16),
            ) -> Result<(), PostError> {
                // SAFETY: passed on from the caller.
                unsafe { match self { $(Self::$variant(it) => it.write(id, request, keep),)* } }
            }

            #[inline(always)]
            unsafe fn post(
                &mut self,
                id: u64,
                request: $request<'_>,
                keep: impl FnOnce(u16),
            ) -> Result<(), PostFailure> {
                // SAFETY: passed on from the caller.
                unsafe { match self { $(Self::$variant(it) => it.post(id, request, keep),)* } }
            }

            #[inline(always)]
            unsafe fn write_each<'m, I>(
                &mut self,
                items: &[I],
                make: impl FnMut(usize, &I) -> Result<(u64, Self::Request<'m>), PostError>,
            ) -> Result<(), PostError> {
                // SAFETY: passed on from the caller.
                unsafe { match self { $(Self::$variant(it) => it.write_each(items, make),)* } }
            }

            #[inline(always)]
            unsafe fn signal_newest(&mut self) {
                // SAFETY: passed on from the caller.
                unsafe { match self { $(Self::$variant(writer) => writer.signal_newest(),)* } }
            }

            unsafe fn withdraw(&mut self) {
                // SAFETY: passed on from the caller.
                unsafe { match self { $(Self::$variant(writer) => writer.withdraw(),)* } }
            }

            #[inline(always)]
            unsafe fn ring(&mut self) -> Result<(), RingFailure> {
                // SAFETY: passed on from the caller.
                unsafe { match self { $(Self::$variant(writer) => writer.ring(),)* } }
            }
        }
    };
}
delegate!(SendWriter, SendRequest, Mlx5, Verbs, Efa);
delegate!(RecvWriter, RecvRequest, Mlx5, Verbs);

impl SendWriter {
    #[inline]
    pub fn order(&self) -> Order {
        match self {
            Self::Mlx5(_) | Self::Verbs(_) => Order::AsPosted,
            Self::Efa(_) => Order::Any,
        }
    }

    /// Keeps the newest request out of the next `ring`. It goes to the queue's
    /// [`HeldRequests`](super::HeldRequests) under `id`, unless that `ring` fails. This does
    /// nothing unless the order is [`Any`](Order::Any).
    ///
    /// # Safety
    /// The request has one piece, and is not the only one that is written.
    pub unsafe fn hold_newest(&mut self, id: u64) {
        if let Self::Efa(writer) = self {
            writer.hold_newest(id);
        }
    }
}
