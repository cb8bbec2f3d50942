//! The ring of slots between a work queue's poster and its poller.
//!
//! Each slot is a channel of its own with room for one value: a state of 0 gives it to the poster,
//! any other to the poller. The two sides share no counter, and each has its own `Position`.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::cell::{AtomicU8, UnsafeCell};

const FREE: u8 = 0;
/// The state of the slot past the end, which is never free and never has a value. It has none
/// of the flags that the poller looks for.
const WALL: u8 = 0x1f;

struct Slot<T> {
    value: UnsafeCell<MaybeUninit<T>>,
    /// The bytes from here to the next slot, so that wrapping needs no branch.
    step: i32,
    state: AtomicU8,
}

/// Dropping it leaks what is still in it.
pub struct Ring<T> {
    slots: Box<[Slot<T>]>,
}

// SAFETY: a slot's state gives its value to one side at a time, with release and acquire.
unsafe impl<T: Send> Sync for Ring<T> {}

impl<T> Ring<T> {
    pub const SLOT_SIZE: usize = size_of::<Slot<T>>();
    /// So that an offset fits an `i32`.
    pub const MAX_DEPTH: u32 = (i32::MAX as usize / Self::SLOT_SIZE) as u32 - 1;

    pub fn new(depth: u32) -> Self {
        let depth = depth.min(Self::MAX_DEPTH) as i32;
        let slot = |index: i32| Slot {
            value: UnsafeCell::new(MaybeUninit::uninit()),
            step: Self::SLOT_SIZE as i32 * if index + 1 == depth { -index } else { 1 },
            state: AtomicU8::new(if index == depth { WALL } else { FREE }),
        };
        Self { slots: (0..=depth).map(slot).collect() }
    }

    pub fn depth(&self) -> usize {
        self.slots.len() - 1
    }

    /// The first slot. `name` becomes the high half of every id.
    pub fn start(&self, name: u32) -> Position<T> {
        self.position(u64::from(name) << 32, 0)
    }

    /// The slot that the low half of `id` names, if it names one.
    pub fn find(&self, id: u64) -> Option<Position<T>> {
        let offset = id as u32 as usize;
        let index = offset / Self::SLOT_SIZE;
        (offset % Self::SLOT_SIZE == 0 && index < self.depth()).then(|| self.position(id, index))
    }

    /// A position that keeps the id of `at`, and is never free.
    pub fn wall(&self, at: Position<T>) -> Position<T> {
        self.position(at.id, self.depth())
    }

    fn position(&self, id: u64, index: usize) -> Position<T> {
        Position {
            origin: self.slots.as_ptr().wrapping_add(index).wrapping_byte_sub(id as usize),
            id,
        }
    }

    /// Clears a bit of the state in the slot that `id` names. The state must have another.
    pub fn clear_flag(&self, id: u64, flag: u8) {
        if let Some(at) = self.find(id) {
            self.slots[at.index()].state.fetch_and(!flag, Release);
        }
    }

    fn is_taken(&self, index: usize) -> bool {
        self.slots[index].state.load(Acquire) != FREE
    }

    /// How many slots have a value. Only the poller can make this fall, and only the poster rise.
    pub fn occupied(&self) -> usize {
        (0..self.depth()).filter(|&index| self.is_taken(index)).count()
    }

    /// Like `occupied` in logarithmic time, for a ring that is used in order and whose poster is
    /// at `tail`.
    pub fn occupied_before(&self, tail: Position<T>) -> usize {
        let (depth, tail) = (self.depth(), tail.index());
        let (mut least, mut most) = (0, depth);
        while least < most {
            let back = (least + most).div_ceil(2);
            if self.is_taken((tail + depth - back) % depth) {
                least = back
            } else {
                most = back - 1
            }
        }
        least
    }

    /// Empties the slots that have a value, and gives each with its state.
    pub fn drain(&mut self) -> impl Iterator<Item = (u8, T)> {
        self.slots[..self.depth()].iter().filter_map(|slot| {
            let state = Some(slot.state.swap(FREE, Relaxed)).filter(|&state| state != FREE)?;
            // SAFETY: the state said that there is a value, and `&mut self` that it is ours.
            Some((state, slot.value.with_mut(|value| unsafe { (*value).assume_init_read() })))
        })
    }
}

/// A slot of a ring, and the id that names it to the device: the ring's name in the high half,
/// the slot's offset in the low.
///
/// Every `unsafe` method needs the ring to be alive.
pub struct Position<T> {
    /// The slot's address less its id, so that finding the slot is one addition.
    origin: *const Slot<T>,
    id: u64,
}

// SAFETY: it is an address, used only by `unsafe` methods on a ring that is `Sync`.
unsafe impl<T: Send> Send for Position<T> {}
// SAFETY: as above.
unsafe impl<T: Send> Sync for Position<T> {}

impl<T> Clone for Position<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Position<T> {}

impl<T> Position<T> {
    #[inline(always)]
    pub fn id(self) -> u64 {
        self.id
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        self.id as u32 as usize / Ring::<T>::SLOT_SIZE
    }

    /// # Safety
    /// The ring outlives `'r`.
    #[inline(always)]
    unsafe fn slot<'r>(self) -> &'r Slot<T> {
        // SAFETY: `Ring::position` and `next` keep the sum on a slot of the ring.
        unsafe { &*self.origin.wrapping_byte_add(self.id as usize) }
    }

    /// 0 if the slot is free.
    ///
    /// # Safety
    /// The ring is alive.
    #[inline(always)]
    pub unsafe fn state(self) -> u8 {
        // SAFETY: passed on from the caller.
        unsafe { self.slot() }.state.load(Acquire)
    }

    /// # Safety
    /// The ring is alive, and this is not its wall.
    #[inline(always)]
    pub unsafe fn next(self) -> Self {
        // SAFETY: passed on from the caller.
        let step = unsafe { self.slot() }.step;
        Self { id: self.id.wrapping_add_signed(step.into()), ..self }
    }

    /// # Safety
    /// `id` is that of another position in this ring, and neither is its wall.
    #[inline(always)]
    pub unsafe fn with_id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Clears a bit of the state, which must have another.
    ///
    /// # Safety
    /// The ring is alive, the caller has filled this slot, and nobody takes its value meanwhile.
    #[inline(always)]
    pub unsafe fn clear_flag(self, flag: u8) {
        // SAFETY: passed on from the caller.
        let state = &unsafe { self.slot() }.state;
        state.store(state.load(Relaxed) & !flag, Release);
    }

    /// # Safety
    /// As `next`, and `copy` equals `self`.
    #[inline(always)]
    pub unsafe fn advance(&mut self, copy: Self) {
        // The copy is in registers, and the sum is then a single instruction on memory.
        // SAFETY: passed on from the caller.
        self.id = self.id.wrapping_add_signed(unsafe { copy.slot() }.step.into());
    }

    /// # Safety
    /// The ring is alive, the caller is its only poster and has seen this slot free, `state` is
    /// neither 0 nor 0x1f, and `write` leaves a valid value.
    #[inline(always)]
    pub unsafe fn put(self, state: u8, write: impl FnOnce(*mut T)) {
        // SAFETY: a free slot belongs to the poster.
        let slot = unsafe { self.slot() };
        slot.value.with_mut(|place| write(place.cast()));
        slot.state.store(state, Release);
    }

    /// # Safety
    /// The ring is alive, the caller has seen a value in this slot, and nobody else takes it. The
    /// device is done with what the value holds, or was never told of it.
    #[inline(always)]
    pub unsafe fn take(self) -> T {
        // SAFETY: the value is there, and the caller's alone.
        let slot = unsafe { self.slot() };
        // SAFETY: as above.
        let value = slot.value.with_mut(|place| unsafe { (*place).assume_init_read() });
        slot.state.store(FREE, Release);
        value
    }
}
