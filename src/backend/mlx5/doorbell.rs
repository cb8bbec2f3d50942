//! The registers through which a send queue tells the card of new entries.
//!
//! libmlx5 shares its registers under locks that we cannot take. So ours come from thread domains,
//! whose registers nobody else gets. A card has few of those. As in libmlx5, the first queue pairs
//! get one each, and later ones share under a lock.
//!
//! Without BlueFlame, all thread domains get the same register. That needs no lock, since a
//! doorbell is then one store, and libmlx5 takes none.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use super::barrier;
use super::segment::{BLOCK, BlockRing};
use crate::sys::{self, Errno};
use crate::wait::lock;

/// libmlx5 takes 16 by default too: `MLX5_DEF_TOT_UUARS`.
const MOST_EXCLUSIVE: usize = 8;
const MOST_SHARED: usize = 8;

/// On a cache line of its own, since each doorbell writes it.
#[repr(align(64))]
pub(super) struct Register {
    domain: Arc<sys::ThreadDomain>,
    is_shared: bool,
    is_locked: AtomicBool,
    /// The offset of the half to write next. The card may still be reading the other.
    next_half: AtomicU32,
}

impl Register {
    fn new(context: &Arc<sys::Context>, is_shared: bool) -> Result<Arc<Self>, Errno> {
        let domain = Arc::new(sys::ThreadDomain::alloc(context)?);
        Ok(Arc::new(Self { domain, is_shared, is_locked: false.into(), next_half: 0.into() }))
    }

    /// A queue pair that is made in this domain has the register, and keeps it leased.
    pub fn domain_for(self: &Arc<Self>, pd: &Arc<sys::Pd>) -> Result<sys::ParentDomain, Errno> {
        sys::ParentDomain::alloc(pd, &self.domain, self.clone())
    }

    /// The holder only copies a few blocks, so the wait is short unless it was preempted.
    #[cold]
    fn wait_for_lock(&self) {
        for attempt in 0u64.. {
            if !self.is_locked.load(Relaxed) && !self.is_locked.swap(true, Acquire) {
                return;
            }
            if attempt < 1000 { std::hint::spin_loop() } else { std::thread::yield_now() }
        }
    }
}

/// A device's registers. Each clone of one that is outside this is a lease.
pub(super) struct Registers {
    /// Made at the start, so that a queue pair never lacks a register.
    first_shared: Arc<Register>,
    others: Mutex<Vec<Arc<Register>>>,
}

impl Registers {
    pub fn new(context: &Arc<sys::Context>) -> Result<Self, Errno> {
        Ok(Self { first_shared: Register::new(context, true)?, others: Mutex::default() })
    }

    pub fn lease(&self) -> Arc<Register> {
        let mut others = lock(&self.others);
        // `get_mut` also makes the last lessee's `next_half` visible.
        let is_free = |it: &mut Arc<Register>| !it.is_shared && Arc::get_mut(it).is_some();
        if let Some(free) = others.iter_mut().position(is_free) {
            return others[free].clone();
        }
        if others.len() + 1 < MOST_EXCLUSIVE + MOST_SHARED {
            let context = self.first_shared.domain.parents();
            if let Ok(new) = Register::new(context, others.len() >= MOST_EXCLUSIVE) {
                others.push(new.clone());
                return new;
            }
        }
        let shared = others.iter().filter(|register| register.is_shared);
        shared.min_by_key(|register| Arc::strong_count(register)).map_or_else(
            || self.first_shared.clone(),
            |least| {
                std::cmp::min_by_key(least, &self.first_shared, |r| Arc::strong_count(r)).clone()
            },
        )
    }
}

/// One queue pair's way to its register.
#[derive(Clone)]
pub(super) struct Doorbell {
    register: Arc<Register>,
    address: *mut u8,
    half: u32,
    /// The most segments that an entry may have to be copied, without and with inline data.
    blueflame_limits: [u32; 2],
}

impl Doorbell {
    /// # Safety
    /// `address` is that of `register`, which has two halves of `half` bytes, or no BlueFlame.
    pub unsafe fn new(register: Arc<Register>, address: *mut u8, half: u32) -> Self {
        // As libmlx5 reads them: `get_shut_up_bf`, `get_always_bf`.
        let setting = |name: &str| std::env::var_os(name).map(|value| value != "0");
        let inline = if setting("MLX5_SHUT_UP_BF") == Some(true) { 0 } else { half / 16 };
        let other = if setting("MLX5_POST_SEND_PREFER_BF") == Some(false) { 0 } else { inline };
        Self { register, address, half, blueflame_limits: [other, inline] }
    }

    /// Whether a lone entry goes into the register whole (BlueFlame), which saves the card a read.
    #[inline(always)]
    pub fn takes_whole(&self, segments: u32, is_inline: bool) -> bool {
        segments > 1 && segments <= self.blueflame_limits[usize::from(is_inline)]
    }

    /// Tells the card of the entry at `counter` and those before it: `post_send_db`. With `blocks`
    /// of 0 it writes that entry's first 8 bytes, and otherwise so many blocks of it.
    ///
    /// # Safety
    /// The queue pair of this doorbell is alive and has `ring`, and the doorbell record is written.
    /// `takes_whole` holds for an entry of `blocks`. Its other doorbells are not rung meanwhile.
    #[inline(always)]
    pub unsafe fn ring(&self, ring: BlockRing, counter: u16, blocks: u16) {
        let Self { address, half: half_size, .. } = *self;
        let register = &*self.register;
        let is_shared = register.is_shared;
        // The card must find the record, and ordinary stores are not ordered with write-combined ones.
        if is_shared {
            if register.is_locked.swap(true, Acquire) {
                register.wait_for_lock();
            }
            barrier::flush_writes_after_lock();
        } else {
            barrier::flush_writes();
        }
        let offset = register.next_half.load(Relaxed);
        // SAFETY: the register is ours alone now, and the entry fits a half of it.
        unsafe {
            let half = address.add(offset as usize);
            let first = ring.block(counter).cast::<u64>();
            if blocks == 0 {
                half.cast::<u64>().write_volatile(first.read());
            } else {
                barrier::copy_block(half.cast(), first);
                for block in 1..blocks {
                    let from = ring.block(counter.wrapping_add(block));
                    barrier::copy_block(half.add(usize::from(block) * BLOCK).cast(), from.cast());
                }
            }
        }
        // Before the lock is given up, or another processor's doorbell could overtake this one.
        barrier::flush_writes();
        register.next_half.store(offset ^ half_size, Relaxed);
        if is_shared {
            register.is_locked.store(false, Release);
        }
    }
}
