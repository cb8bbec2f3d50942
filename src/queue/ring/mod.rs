//! A ring of slots, each of which holds one value while the device works on it.
//!
//! Two rules make it sound.
//!
//! 1. **A slot has one owner.** While its `id` is `FREE` that is the producer. Otherwise it is
//!    whoever has the evidence for that id. Storing the id with release and loading it with
//!    acquire passes the value between them.
//! 2. **A value leaves only on evidence that the device is done with it.** The evidence is a
//!    [`Cqe`](crate::backend::Cqe), or the word of whoever calls `withdraw` or `release`, which
//!    are `unsafe`. A ring that is dropped without being released leaks its values.
#![allow(unsafe_code)]

mod consumer;
mod producer;

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

pub(crate) use self::consumer::{Consumer, Settled};
pub(crate) use self::producer::Producer;
use super::budget::Budget;
use super::in_flight::InFlight;
use super::primitives::{AtomicBool, AtomicU64, UnsafeCell};
use crate::backend::id::SEQUENCE_SHIFT;
use crate::backend::{Matcher, Serial};

const FREE: u64 = 0;

/// Well below the number of sequence numbers, so that it is clear which of two ids is older.
pub(crate) const MAX_DEPTH: u32 = 1 << 22;

struct Slot<T> {
    /// The value's id, with the card's counter if it has one.
    id: AtomicU64,
    /// Initialised unless `id` is `FREE`.
    content: UnsafeCell<MaybeUninit<Content<T>>>,
}

struct Content<T> {
    value: T,
    before: Before,
    parts: Parts,
}

/// What comes directly before a request. Both are in one word, so that a post moves them as one.
#[derive(Clone, Copy)]
struct Before(u64);

impl Before {
    #[inline(always)]
    fn new(unsignaled: u32, skipped: u32) -> Self {
        Self(u64::from(skipped) << 32 | u64::from(unsignaled))
    }

    /// The length of the run of unsignaled requests.
    #[inline(always)]
    fn unsignaled(self) -> u32 {
        self.0 as u32
    }

    /// How many ids the producer stepped over.
    fn skipped(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// The work requests that make up one request.
#[derive(Clone, Copy)]
pub(crate) struct Parts {
    count: u16,
    /// How many of them still take a place in the device's queue.
    places: u16,
    order: PartOrder,
}

/// As wide as it takes to make `Parts` one word.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub(crate) enum PartOrder {
    /// The last one has the request's own id, and its completion speaks for all.
    InOrder,
    /// Each is signaled, and has the id of a part.
    Any,
    /// As `Any`, but the last of at least two is held back until the others have completed.
    LastHeld,
}

impl Parts {
    pub const ONE: Self = Self::new(1, PartOrder::InOrder);

    pub const fn new(count: u16, order: PartOrder) -> Self {
        Self { count, places: count, order }
    }
}

struct Ring<T> {
    /// Their number is a power of two.
    slots: Box<[Slot<T>]>,
    serial: Serial,
    /// It has several consumers, as a shared receive queue does.
    is_shared: bool,
    /// The device is done with every value.
    released: AtomicBool,
}

// SAFETY: by rule 1, a value is reached by one thread at a time.
unsafe impl<T: Send> Sync for Ring<T> {}

impl<T> Ring<T> {
    /// Empties every slot, in the order of the ids around `recent`.
    ///
    /// # Safety
    /// The device is done with all values, and nobody else uses the ring meanwhile.
    unsafe fn take_all(&self, recent: u64) -> Vec<T> {
        let mut full: Vec<&Slot<T>> = self.slots.iter().filter(|slot| !slot.is_free()).collect();
        full.sort_by_key(|slot| slot.id().wrapping_sub(recent) as i64);
        // SAFETY: each of these slots has a value, which the caller says is ours.
        full.into_iter().map(|slot| unsafe { slot.take().value }).collect()
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        if self.released.load(Acquire) {
            // SAFETY: it was released, and `&mut self` excludes everybody else.
            drop(unsafe { self.take_all(0) });
        }
    }
}

/// A counted reference to a ring, which reaches a slot without reading the ring's own fields.
struct RingRef<T> {
    first: NonNull<Slot<T>>,
    mask: usize,
    ring: Arc<Ring<T>>,
}

// SAFETY: the pointer leads only into the ring, which is `Send` and `Sync`.
unsafe impl<T: Send> Send for RingRef<T> {}
// SAFETY: as above.
unsafe impl<T: Send> Sync for RingRef<T> {}

impl<T> RingRef<T> {
    /// `None` if there is no memory for it.
    fn new(depth: u32, serial: Serial, is_shared: bool) -> Option<Self> {
        let len = Some(depth).filter(|&depth| depth <= MAX_DEPTH)?.next_power_of_two() as usize;
        let mut slots: Vec<Slot<T>> = Vec::new();
        slots.try_reserve_exact(len).ok()?;
        slots.resize_with(len, || Slot {
            id: AtomicU64::new(FREE),
            content: UnsafeCell::new(MaybeUninit::uninit()),
        });
        let released = AtomicBool::new(false);
        let ring = Arc::new(Ring { slots: slots.into(), serial, is_shared, released });
        Some(Self { first: NonNull::from(&*ring.slots).cast(), mask: len - 1, ring })
    }

    fn first_id(&self) -> u64 {
        self.ring.serial.get().into()
    }

    #[inline(always)]
    fn index(&self, id: u64) -> usize {
        (id >> SEQUENCE_SHIFT) as usize & self.mask
    }

    #[inline(always)]
    fn slot(&self, id: u64) -> &Slot<T> {
        // SAFETY: the masked index is in bounds of the slots, which we keep alive.
        unsafe { self.first.add(self.index(id)).as_ref() }
    }
}

impl<T> Clone for RingRef<T> {
    fn clone(&self) -> Self {
        Self { ring: self.ring.clone(), ..*self }
    }
}

impl<T> Slot<T> {
    #[inline(always)]
    fn id(&self) -> u64 {
        self.id.load(Acquire)
    }

    #[inline(always)]
    fn is_free(&self) -> bool {
        self.id() == FREE
    }

    #[inline(always)]
    fn holds(&self, id: u64) -> bool {
        self.id() == id && id != FREE
    }

    /// # Safety
    /// The caller has seen an id in this slot, and nobody else can take it meanwhile.
    #[inline(always)]
    unsafe fn inspect<R>(&self, look: impl FnOnce(&mut Content<T>) -> R) -> R {
        // SAFETY: a slot with an id has content, and the caller has it alone.
        self.content.with_mut(|place| look(unsafe { (*place).assume_init_mut() }))
    }

    /// # Safety
    /// The caller has seen an id in this slot, and has the evidence for it.
    #[inline(always)]
    unsafe fn take(&self) -> Content<T> {
        // SAFETY: a slot with an id has content, and the evidence makes it the caller's.
        let content = self.content.with_mut(|place| unsafe { (*place).assume_init_read() });
        self.id.store(FREE, Release);
        content
    }
}

/// A ring for a queue of one queue pair, whose completions `matcher` knows. `None` if there is no
/// memory for it.
pub(crate) fn ring<T>(
    depth: u32,
    serial: Serial,
    matcher: Matcher,
    budget: Option<Arc<Budget>>,
) -> Option<(Producer<T>, Consumer<T>)> {
    let ring = RingRef::new(depth, serial, false)?;
    let in_flight = InFlight::new(budget);
    let consumer = Consumer::new(ring.clone(), in_flight.clone(), matcher);
    Some((Producer::new(ring, in_flight, depth), consumer))
}

/// The ring of a shared receive queue, from which each queue pair gets a consumer.
pub(crate) struct SharedRing<T> {
    ring: RingRef<T>,
    in_flight: InFlight,
}

impl<T> SharedRing<T> {
    /// `None` if there is no memory for it.
    pub fn new(depth: u32, serial: Serial) -> Option<(Producer<T>, Self)> {
        let ring = RingRef::new(depth, serial, true)?;
        let in_flight = InFlight::new(None);
        Some((Producer::new(ring.clone(), in_flight.clone(), depth), Self { ring, in_flight }))
    }

    pub fn consumer(&self, matcher: Matcher) -> Consumer<T> {
        Consumer::new(self.ring.clone(), self.in_flight.clone(), matcher)
    }

    /// Lets what is left be dropped with the ring.
    ///
    /// # Safety
    /// The queue that the values were posted to was destroyed.
    pub unsafe fn release(&self) {
        self.ring.ring.released.store(true, Release);
    }

    /// Takes what is left, oldest first, if it was released and `producer` is its last other user.
    pub fn into_values(self, producer: Producer<T>) -> Vec<T> {
        let recent = producer.next_id();
        drop(producer);
        match Arc::into_inner(self.ring.ring) {
            // SAFETY: it was released, and we are its only owner.
            Some(ring) if ring.released.load(Acquire) => unsafe { ring.take_all(recent) },
            _ => Vec::new(),
        }
    }
}

impl<T> Clone for SharedRing<T> {
    fn clone(&self) -> Self {
        Self { ring: self.ring.clone(), in_flight: self.in_flight.clone() }
    }
}
