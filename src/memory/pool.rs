//! Where buffers come from.

use std::fmt;
use std::sync::Arc;

use super::MAX_PIECE;
use super::buffer::{Slab, check_count};
use crate::device::Pd;
use crate::error::{Error, Refused, Result};
use crate::memory::{Allocation, Buffer, MrConfig};

const CACHE_LINE: usize = 64;

/// Equal [`Buffer`]s cut from one registration. A dropped buffer returns to its pool.
///
/// Registering memory is slow, so a program makes a pool once and takes a buffer for each message.
///
/// Taking and returning allocate nothing, and take no lock unless a task is waiting for a buffer.
/// Clones are the same pool, and its memory lives until the last clone and the last buffer are gone.
///
/// ```
/// # let pd = qpair::Device::open_default()?.alloc_pd()?;
/// let pool = pd.alloc_pool(128, 4096)?;
/// let buffer = pool.take().expect("127 more are free");
/// drop(buffer);
/// assert_eq!(pool.available(), 128);
/// # Ok::<(), qpair::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool(Arc<Slab>);

impl Pd {
    /// Allocates and registers one buffer of `len` zeros. Its capacity is at least 1.
    ///
    /// Each call is a registration, which is slow; take many buffers from a [`Pool`].
    ///
    /// # Errors
    /// [`MemoryLockLimit`](crate::ErrorKind::MemoryLockLimit), among others.
    #[doc(alias = "ibv_reg_mr")]
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        let pool = self.alloc_pool(1, len.max(1))?;
        let mut buffer = pool.take().ok_or_else(|| Error::invalid("the new pool is empty"))?;
        buffer.set_len(len)?;
        Ok(buffer)
    }

    /// Like [`alloc`](Self::alloc), with a copy of `bytes` in the buffer.
    pub fn alloc_from(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.alloc(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// Makes a pool of `count` buffers of `size` bytes, each aligned to 64.
    pub fn alloc_pool(&self, count: usize, size: usize) -> Result<Pool> {
        Pool::alloc(count, size, &[self], MrConfig::default())
    }
}

impl Pool {
    fn alloc(count: usize, size: usize, domains: &[&Pd], config: MrConfig) -> Result<Self> {
        check_size(size)?;
        check_count(count)?;
        let stride = size.next_multiple_of(CACHE_LINE);
        let len = count.checked_mul(stride).filter(|&len| len > 0).ok_or_else(|| {
            Error::invalid(format!("cannot make a pool of {count} buffers of {size} bytes"))
        })?;
        Ok(Self::cut(Allocation::new(len)?, size, stride, domains, config)?)
    }

    /// Cuts `memory` into buffers of `size` bytes that can be posted in any of `domains`.
    ///
    /// This is the way to huge pages ([`Allocation::huge`]), to memory of your own, and to one
    /// pool for several devices.
    pub fn new(
        memory: Allocation,
        size: usize,
        domains: &[&Pd],
    ) -> Result<Self, Refused<Allocation, Error>> {
        Self::with_config(memory, size, domains, MrConfig::default())
    }

    /// Like [`new`](Self::new), with options. They can grant peers no access, since a buffer has
    /// one owner.
    pub fn with_config(
        memory: Allocation,
        size: usize,
        domains: &[&Pd],
        config: MrConfig,
    ) -> Result<Self, Refused<Allocation, Error>> {
        let problem = if domains.is_empty() {
            Err(Error::invalid("a pool needs at least one protection domain"))
        } else if size > memory.len() {
            Err(Error::invalid(format!("{} bytes hold no buffer of {size}", memory.len())))
        } else {
            check_size(size)
        };
        match problem {
            Ok(()) => Self::cut(memory, size, size, domains, config),
            Err(error) => Err(Refused::new(error, memory)),
        }
    }

    fn cut(
        memory: Allocation,
        size: usize,
        stride: usize,
        domains: &[&Pd],
        config: MrConfig,
    ) -> Result<Self, Refused<Allocation, Error>> {
        Slab::new(memory, size as u32, stride, domains, config).map(Self)
    }

    /// Makes another pool, of `count` buffers that can stand in for this one's: they have the same
    /// size and ordering, and can be posted in the same domains. The memory is that of
    /// [`Pd::alloc_pool`].
    pub fn alloc_similar(&self, count: usize) -> Result<Self> {
        let config = MrConfig::default().relaxed_ordering(self.0.has_relaxed_ordering());
        Self::alloc(count, self.buffer_size(), &Vec::from_iter(&self.0.domains), config)
    }

    /// Deregisters the memory and gives it back, on this thread. No device can reach it afterwards.
    ///
    /// # Errors
    /// [`Busy`](crate::ErrorKind::Busy) while a clone of the pool or one of its buffers exists.
    pub fn deregister(self) -> Result<Allocation, Refused<Self, Error>> {
        self.0.deregister().map_err(|(error, slab)| Refused::new(error, Self(slab)))
    }

    /// A free buffer at its full length, or `None` if all are in use. It holds whatever its last
    /// owner left in it.
    pub fn take(&self) -> Option<Buffer> {
        self.0.take()
    }

    /// Like [`take`](Self::take), but leaves the last free buffer, also among several threads.
    ///
    /// Use it to post receives from a pool that replies come from too. A posted receive cannot be
    /// taken back. So if receives had all of the pool, a program that needs a buffer to reply would
    /// wait for the peer, which waits for the reply.
    pub fn take_unless_last(&self) -> Option<Buffer> {
        self.0.take_unless_last()
    }

    /// Like [`take`](Self::take), but waits until a buffer is free.
    ///
    /// Tasks get their buffers in the order in which they began to wait. The future can be dropped
    /// at any time: a buffer that was meant for it goes to the next task. It has no deadline of its
    /// own, and allocates only when more tasks wait on this pool than ever before.
    ///
    /// ```
    /// # async fn reply(pool: &qpair::Pool) -> qpair::Result<qpair::Buffer> {
    /// let mut buffer = pool.take_async().await;
    /// buffer.set(b"pong")?;
    /// # Ok(buffer) }
    /// ```
    #[cfg(feature = "tokio")]
    pub fn take_async(&self) -> impl Future<Output = Buffer> + Send + Sync + Unpin + use<> {
        super::waiters::Take::new(self.0.clone())
    }

    /// How many buffers it has in all.
    pub fn count(&self) -> usize {
        self.0.count()
    }

    /// The [capacity](Buffer::capacity) of each.
    pub fn buffer_size(&self) -> usize {
        self.0.size()
    }

    /// How many of them are free.
    pub fn available(&self) -> usize {
        self.0.available()
    }
}

fn check_size(size: usize) -> Result<()> {
    if (1..=MAX_PIECE).contains(&size) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "a buffer holds 1 to {MAX_PIECE} bytes, not {size}. For more, post slices of a `Region`"
    )))
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} of {} free)", self.available(), self.count())
    }
}
