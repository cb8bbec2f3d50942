//! Exclusively owned pieces of a registration, and the slab that they are cut from.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::{fmt, io, slice};

use super::registration::{Registration, Writers};
use super::source::Source;
#[cfg(feature = "tokio")]
use super::waiters::Waiters;
use crate::backend::Piece;
use crate::device::Pd;
use crate::error::{Error, ErrorKind, Refused, Result};
use crate::memory::{Allocation, MrConfig};
use crate::sys;
use crate::values::RemoteSlice;

/// Registered memory with one owner, which no peer can reach.
///
/// Posting moves it into the queue, and the completion or the refusal moves it back. Like a `Vec`
/// it has a length and a [`capacity`](Self::capacity), and derefs to its first [`len`](slice::len)
/// bytes. Unlike a `Vec` it never grows, and a new one starts at its full length.
///
/// | Request | Uses | Leaves the length |
/// |---|---|---|
/// | a send or a write | the length | as it was |
/// | a receive | the capacity | at what arrived |
/// | a read | the length, so call [`sized_for`](Self::sized_for) first | as it was |
///
/// To build a message, [`clear`](Self::clear) the buffer and append to it, with
/// [`extend_from_slice`](Self::extend_from_slice) or through [`io::Write`].
///
/// ```
/// use std::io::Write;
///
/// # let pd = qpair::Device::open_default()?.alloc_pd()?;
/// let mut buffer = pd.alloc(4096)?;
/// buffer.clear();
/// buffer.extend_from_slice(b"GET ")?;
/// write!(buffer, "key-{}", 7)?;
/// assert_eq!((&buffer[..], buffer.capacity()), (&b"GET key-7"[..], 4096));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Buffer {
    slab: Arc<Slab>,
    /// Which piece of the slab it is. No other buffer has the same while this one lives.
    index: u32,
    /// At most the size of a piece.
    len: u32,
}

/// One allocation, cut into equal pieces, and its registrations.
pub(super) struct Slab {
    memory: Arc<Source>,
    /// A piece of `size` bytes starts at every `stride`. All lie within `memory`, and apart.
    size: u32,
    stride: usize,
    count: usize,
    registrations: Vec<Registration>,
    /// Those that it was registered in.
    pub domains: Vec<Pd>,
    /// One bit for each piece that no buffer owns.
    free: Box<[AtomicU64]>,
    /// The word of `free` to try first.
    hint: AtomicUsize,
    #[cfg(feature = "tokio")]
    pub waiters: Waiters,
}

impl Slab {
    /// Cuts a piece of `size` bytes at every `stride` of `memory`, and registers it in `domains`.
    pub fn new(
        memory: Allocation,
        size: u32,
        stride: usize,
        domains: &[&Pd],
        config: MrConfig,
    ) -> Result<Arc<Self>, Refused<Allocation, Error>> {
        Source::of(memory).share(|memory| Self::cut(memory.clone(), size, stride, domains, config))
    }

    /// Nothing else will use `memory`.
    fn cut(
        memory: Arc<Source>,
        size: u32,
        stride: usize,
        domains: &[&Pd],
        config: MrConfig,
    ) -> Result<Arc<Self>> {
        let stride = stride.max(size as usize).max(1);
        let count = memory.len / stride;
        check_count(count)?;
        let mut free = Vec::new();
        free.try_reserve_exact(count.div_ceil(64)).map_err(|_| {
            let message =
                format!("there is no memory to keep track of {count} buffers; make fewer");
            Error::new(ErrorKind::OutOfResources, message)
        })?;
        // SAFETY: only a `Buffer` lends references, to its own piece, and a post moves the buffer.
        let register =
            |pd: &&Pd| unsafe { Registration::new(pd, &memory, Writers::Requests, config) };
        let registrations = domains.iter().map(register).collect::<Result<_>>()?;
        let word = |first: usize| AtomicU64::new(u64::MAX >> (64 - (count - first).min(64)));
        free.extend((0..count).step_by(64).map(word));
        Ok(Arc::new(Self {
            memory,
            size,
            stride,
            count,
            registrations,
            domains: domains.iter().copied().cloned().collect(),
            free: free.into(),
            hint: AtomicUsize::new(0),
            #[cfg(feature = "tokio")]
            waiters: Waiters::default(),
        }))
    }

    /// Ends the registrations. After a failure, the slab has those that are left.
    pub fn deregister(mut self: Arc<Self>) -> Result<Allocation, (Error, Arc<Self>)> {
        let Some(slab) = Arc::get_mut(&mut self) else {
            let message = format!(
                "cannot deregister a pool while it has a clone, a waiting task or a buffer in \
                 use ({} now). Drop those first, and poll the CQs of requests that have them",
                self.count - self.available()
            );
            return Err((Error::new(ErrorKind::Busy, message), self));
        };
        while let Some(registration) = slab.registrations.pop() {
            if let Err((error, kept)) = registration.end() {
                slab.registrations.push(kept);
                return Err((error, self));
            }
        }
        let memory = Arc::into_inner(self).and_then(|slab| Arc::into_inner(slab.memory));
        Ok(memory.map_or_else(Allocation::empty, Source::into_allocation))
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn size(&self) -> usize {
        self.size as usize
    }

    pub fn has_relaxed_ordering(&self) -> bool {
        self.registrations.iter().any(|registration| registration.config.relaxed_ordering)
    }

    pub fn available(&self) -> usize {
        self.free.iter().map(|word| word.load(Relaxed).count_ones() as usize).sum()
    }

    pub fn take(self: &Arc<Self>) -> Option<Buffer> {
        self.take_if(|_, _| true)
    }

    /// It takes a piece only while a later one is free, so calls that race leave the last too.
    pub fn take_unless_last(self: &Arc<Self>) -> Option<Buffer> {
        let has_free = |word: &AtomicU64| word.load(Relaxed) != 0;
        self.take_if(|word, left| left != 0 || self.free[word + 1..].iter().any(has_free))
    }

    /// Takes the lowest piece of a word. `may_take` gets that word, and the bits that would be left.
    #[inline]
    fn take_if(self: &Arc<Self>, may_take: impl Fn(usize, u64) -> bool) -> Option<Buffer> {
        let first = self.hint.load(Relaxed);
        let index = (first..self.free.len()).chain(0..first).find_map(|word| {
            let clear_lowest =
                |bits: u64| Some(bits & bits.checked_sub(1)?).filter(|&left| may_take(word, left));
            let bits = self.free[word].fetch_update(Acquire, Relaxed, clear_lowest).ok()?;
            Some(word * 64 + bits.trailing_zeros() as usize)
        })?;
        self.hint.store(index / 64, Relaxed);
        Some(Buffer { slab: self.clone(), index: index as u32, len: self.size })
    }

    fn put_back(self: &Arc<Self>, index: usize) {
        // `SeqCst` keeps the look at the waiters behind this.
        self.free[index / 64].fetch_or(1 << (index % 64), SeqCst);
        self.hint.store(index / 64, Relaxed);
        #[cfg(feature = "tokio")]
        if self.waiters.any() {
            self.waiters.serve(self);
        }
    }
}

/// A buffer's index has 32 bits.
pub(super) fn check_count(count: usize) -> Result<()> {
    u32::try_from(count).map(drop).map_err(|_| {
        Error::invalid(format!("a pool holds at most {} buffers, not {count}", u32::MAX))
    })
}

impl Buffer {
    /// The most bytes that it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.slab.size as usize
    }

    /// Sets the length. Growing uncovers whatever the bytes held before.
    ///
    /// # Errors
    /// If `len` is beyond the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity() {
            return Err(too_small(len, self.capacity()));
        }
        self.len = len as u32;
        Ok(())
    }

    /// Replaces the contents with `bytes`.
    ///
    /// # Errors
    /// If they are more than the capacity.
    #[inline]
    pub fn set(&mut self, bytes: &[u8]) -> Result<()> {
        self.set_len(bytes.len())?;
        self.copy_from_slice(bytes);
        Ok(())
    }

    /// Sets the length to 0. The bytes are not erased.
    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Appends `bytes`.
    ///
    /// # Errors
    /// If they do not all fit. The buffer is then unchanged.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<()> {
        let len = self.len();
        let capacity = self.capacity();
        if bytes.len() > capacity - len {
            return Err(no_room(bytes.len(), len, capacity));
        }
        self.len += bytes.len() as u32;
        self[len..].copy_from_slice(bytes);
        Ok(())
    }

    /// Gives the buffer the length of `remote`, so that a read fetches all of that.
    ///
    /// A read fetches as many bytes as its buffer is long, and a buffer that comes from a receive
    /// is only as long as the message was.
    ///
    /// ```
    /// # use qpair::*;
    /// # fn fetch(qp: &mut Qp<Rts>, received: Buffer) -> Result<()> {
    /// let value = RemoteSlice::from_bytes(&received)?;
    /// qp.post_read(1, received.sized_for(value)?, value)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If `remote` is longer than the capacity.
    #[inline]
    pub fn sized_for(mut self, remote: RemoteSlice) -> Result<Self, Refused<Self, Error>> {
        match self.set_len(remote.len().try_into().unwrap_or(usize::MAX)) {
            Ok(()) => Ok(self),
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    /// Sets the length to as much of `received` as fits.
    #[inline]
    pub(crate) fn set_received(&mut self, received: u32) {
        self.len = received.min(self.slab.size);
    }

    /// The whole buffer or the bytes in use, for a request in `pd`; `None` if not registered there.
    #[inline]
    pub(crate) fn piece(&self, pd: usize, whole: bool) -> Option<Piece> {
        let keys = match self.slab.registrations.as_slice() {
            [first, ..] if first.keys.pd == pd => &first.keys,
            all => &all.iter().find(|region| region.keys.pd == pd)?.keys,
        };
        let len = if whole { self.slab.size } else { self.len };
        Some(Piece { address: keys.address + self.offset() as u64, len, key: keys.local })
    }

    /// The C handle of the region that it is cut from, or of the first if there are several. It
    /// stays ours: do not deregister it.
    pub fn as_raw(&self) -> *mut sys::ibv_mr {
        self.slab.registrations.first().map_or(std::ptr::null_mut(), Registration::as_raw)
    }

    #[inline]
    fn offset(&self) -> usize {
        self.index as usize * self.slab.stride
    }

    #[inline]
    fn start(&self) -> *mut u8 {
        self.slab.memory.start().wrapping_add(self.offset())
    }
}

#[cold]
fn too_small(len: usize, capacity: usize) -> Error {
    Error::invalid(format!("{len} bytes do not fit a buffer with a capacity of {capacity}"))
}

#[cold]
fn no_room(more: usize, len: usize, capacity: usize) -> Error {
    let error = Error::invalid(format!(
        "cannot append {more} bytes to a buffer that holds {len} and has a capacity of {capacity}"
    ));
    if len < capacity {
        return error;
    }
    error.and("A new buffer starts at its full length; to start a message, `clear` it")
}

/// Appends to the buffer. `write` takes what fits; `write_all` takes everything, or takes nothing
/// and fails with [`WriteZero`](io::ErrorKind::WriteZero).
impl io::Write for Buffer {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let fits = bytes.len().min(self.capacity() - self.len());
        self.write_all(&bytes[..fits]).map(|()| fits)
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.extend_from_slice(bytes)
            .map_err(|error| io::Error::new(io::ErrorKind::WriteZero, error))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: pieces do not overlap, their bytes are initialised, and the device touches them
        // only while a queue owns the buffer.
        unsafe { slice::from_raw_parts(self.start(), self.len as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len as usize) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        self.slab.put_back(self.index as usize);
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 32;
        let head = self[..self.len().min(SHOWN)].escape_ascii();
        let more = if self.len() > SHOWN { "…" } else { "" };
        write!(f, "Buffer({} of {} bytes: \"{head}{more}\")", self.len(), self.capacity())
    }
}
