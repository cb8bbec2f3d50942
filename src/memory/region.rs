//! Registered memory with many owners.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;
use std::time::Duration;
use std::{fmt, thread};

use super::MAX_PIECE;
use super::registration::{Registration, Writers};
use super::source::Source;
use crate::backend::Piece;
use crate::device::Pd;
use crate::error::{Error, ErrorKind, PostError, Refused, Result};
use crate::kinds::Access;
use crate::memory::{Allocation, Memory, MrConfig};
use crate::sys;
use crate::values::{RemoteSlice, sub_range};
use crate::wait::Deadline;

const DROP_THOSE: &str = "Drop those first, and poll the CQs of requests that have it";

/// Registered memory that many requests, threads and peers can use at once.
///
/// A region is a counted reference to a range of a registration, so cloning and
/// [slicing](Self::slice) allocate nothing. Post a clone or a slice; the memory lives until the
/// last one is gone. For a message that has one owner at a time, a [`Buffer`](crate::Buffer) is
/// simpler.
///
/// The kind `K` says who may write to the memory, and so what the CPU may do with it:
///
/// | Kind | Made by | Written by | The CPU sees it as |
/// |---|---|---|---|
/// | [`ReadOnly`](crate::ReadOnly) | [`Pd::register_read_only`] | nobody | `&[u8]` |
/// | [`Exposed`](crate::Exposed) | [`Pd::expose`] | anybody, at any time | copies, loads, stores |
/// | [`Opaque`](crate::Opaque) | [`Pd::register_dmabuf`], [`Pd::register_device_pointer`] | devices | nothing |
///
/// ```
/// use qpair::{Access, Allocation, Device};
///
/// let pd = Device::open_default()?.alloc_pd()?;
/// let region = pd.expose(Allocation::new(1 << 20)?, Access::READ | Access::WRITE)?;
/// region.write(0, b"for the peer")?;
/// let to_send: [u8; 24] = region.slice(..4096)?.remote().to_bytes();
/// # Ok::<(), qpair::Error>(())
/// ```
#[doc(alias = "ibv_mr")]
pub struct Region<K: RegionKind> {
    pub(super) registration: Arc<Registration>,
    pub(super) offset: usize,
    pub(super) len: usize,
    kind: PhantomData<K>,
}

/// Who may write to a [`Region`]: [`ReadOnly`](crate::ReadOnly), [`Exposed`](crate::Exposed) or
/// [`Opaque`](crate::Opaque). Other crates cannot implement it.
pub trait RegionKind: Sealed {}

/// # Safety
/// A region of this kind lends the CPU references only as `WRITERS` allows.
pub unsafe trait Sealed: Sized + Send + Sync + 'static {
    #[doc(hidden)]
    const WRITERS: Writers;
    #[doc(hidden)]
    const WRITABLE: bool = !matches!(Self::WRITERS, Writers::Nobody);
    #[doc(hidden)]
    const ON_DEVICE: bool = false;
    #[doc(hidden)]
    const NAME: &str;

    #[doc(hidden)]
    fn into_memory(region: Region<Self>) -> Memory
    where
        Self: RegionKind;

    #[doc(hidden)]
    fn from_memory(memory: Memory) -> Option<Region<Self>>
    where
        Self: RegionKind;
}

impl<K: RegionKind> Region<K> {
    #[inline]
    pub(super) fn from_parts(registration: Arc<Registration>, offset: usize, len: usize) -> Self {
        Self { registration, offset, len, kind: PhantomData }
    }

    pub(super) fn whole(registration: Registration) -> Self {
        let len = registration.source.len;
        Self::from_parts(registration.into(), 0, len)
    }

    pub(super) fn register(
        pd: &Pd,
        source: Source,
        config: MrConfig,
    ) -> Result<Self, Refused<Allocation, Error>> {
        source.share(|source| {
            // SAFETY: only regions of kind `K` will have the source, and they keep to `K::WRITERS`.
            unsafe { Registration::new(pd, source, K::WRITERS, config) }.map(Self::whole)
        })
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether its length is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A part of it.
    ///
    /// # Errors
    /// If `range` is out of bounds.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let widen = |bound: Bound<&usize>| bound.map(|&at| at as u64);
        let range = (widen(range.start_bound()), widen(range.end_bound()));
        let (start, len) = sub_range(range, self.len as u64, "region")?;
        Ok(Self::from_parts(self.registration.clone(), self.offset + start as usize, len as usize))
    }

    /// What a peer needs to reach this range.
    ///
    /// The key in it opens the whole registration, for every peer connected in this protection
    /// domain. To confine a peer, give it a domain of its own or lend it a [`Window`](crate::Window).
    pub fn remote(&self) -> RemoteSlice {
        let Registration { keys, config, .. } = &*self.registration;
        RemoteSlice::from_region(self.address(), self.len, keys.remote, config.access)
    }

    /// Registers the same memory in another domain, of any device, and gives this range of it.
    ///
    /// This is how one region serves several NICs. The new registration covers as much as the
    /// old one, and has the same [options](MrConfig) apart from `access`.
    ///
    /// # Errors
    /// Among others, for device memory from [`Pd::register_dmabuf`] or [`from_raw`](Self::from_raw),
    /// whose descriptor is not kept.
    pub fn register_with(&self, pd: &Pd, access: Access) -> Result<Self> {
        let Registration { source, config, .. } = &*self.registration;
        // SAFETY: as in `register`, since the new region is of the same kind.
        let registration =
            unsafe { Registration::new(pd, source, K::WRITERS, config.access(access)) }?;
        Ok(Self::from_parts(registration.into(), self.offset, self.len))
    }

    /// Deregisters the memory and gives it back, on this thread. No device can reach it afterwards.
    ///
    /// What was registered as an [`Allocation`] comes back whole, even from a slice. For all other
    /// memory the result has no bytes and holds only the owner: drop it, or call
    /// [`into_owner`](Allocation::into_owner).
    ///
    /// Merely dropping a region deregisters it too, but then the owner is dropped by whichever
    /// thread lets go last, which is often the one that polls.
    ///
    /// # Errors
    /// [`Busy`](ErrorKind::Busy) while a clone, a slice, a request, a window or another
    /// registration has the memory. [`deregister_within`](Self::deregister_within) waits for those.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn deregister(self) -> Result<Allocation, Refused<Self, Error>> {
        if let Some(user) = self.other_user() {
            let message = format!("cannot deregister: {user} still has the memory. {DROP_THOSE}");
            return Err(Refused::new(Error::new(ErrorKind::Busy, message), self));
        }
        // Nobody can add an owner now, so both `into_inner` calls succeed.
        let Self { registration, offset, len, .. } = self;
        match Arc::into_inner(registration).map(Registration::end).transpose() {
            Ok(source) => Ok(source
                .and_then(Arc::into_inner)
                .map_or_else(Allocation::empty, Source::into_allocation)),
            Err((error, kept)) => {
                Err(Refused::new(error, Self::from_parts(kept.into(), offset, len)))
            }
        }
    }

    /// Like [`deregister`](Self::deregister), but first waits until nothing else has the memory.
    ///
    /// Requests let go of it when their completions are dropped, so other threads must go on
    /// polling. With several NICs, drop the other regions and call this on the last. It blocks
    /// the thread and looks once a millisecond, which costs the posting threads nothing.
    ///
    /// # Errors
    /// [`TimedOut`](ErrorKind::TimedOut), with the region.
    pub fn deregister_within(self, timeout: Duration) -> Result<Allocation, Refused<Self, Error>> {
        let deadline = Deadline::after(timeout);
        while let Some(user) = self.other_user() {
            if deadline.passed() {
                let what = format!("cannot deregister: {user} did not let go of the memory");
                return Err(Refused::new(deadline.missed(what).and(DROP_THOSE), self));
            }
            thread::sleep(deadline.remaining().min(Duration::from_millis(1)));
        }
        self.deregister()
    }

    fn other_user(&self) -> Option<&'static str> {
        if Arc::strong_count(&self.registration) > 1 {
            return Some("a clone, a slice, a request in flight or a bound window");
        }
        // A clone may have made another registration before it was dropped.
        fence(Acquire);
        self.registration.has_siblings().then_some("another registration")
    }

    /// The C handle, for what this library lacks. It stays ours: do not deregister it.
    pub fn as_raw(&self) -> *mut sys::ibv_mr {
        self.registration.as_raw()
    }

    #[inline]
    pub(crate) fn piece(&self, pd: usize) -> Result<Piece, PostError> {
        let key = self.local_key(pd)?;
        if self.len > MAX_PIECE {
            let limit = MAX_PIECE as u32;
            return Err(PostError::MessageTooLong { len: self.len as u64, limit });
        }
        Ok(Piece { address: self.address(), len: self.len as u32, key })
    }

    #[inline]
    pub(crate) fn local_key(&self, pd: usize) -> Result<u32, PostError> {
        if self.pd_id() == pd {
            Ok(self.registration.keys.local)
        } else {
            Err(PostError::ForeignPd)
        }
    }

    pub(crate) fn pd_id(&self) -> usize {
        self.registration.keys.pd
    }

    pub(crate) fn address(&self) -> u64 {
        self.registration.keys.address + self.offset as u64
    }

    /// Its first byte, as the CPU names it.
    #[inline]
    pub(super) fn start(&self) -> *mut u8 {
        self.registration.source.start().wrapping_add(self.offset)
    }
}

impl<K: RegionKind> Clone for Region<K> {
    #[inline]
    fn clone(&self) -> Self {
        Self::from_parts(self.registration.clone(), self.offset, self.len)
    }
}

impl<K: RegionKind> fmt::Debug for Region<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region<{}>({} bytes at {:#x})", K::NAME, self.len, self.address())
    }
}
