//! The posting end of a ring.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Release;

use super::{Before, Content, InFlight, Parts, RingRef, Slot};
use crate::backend::id::{NEXT, SEQUENCE_SHIFT, with_counter};

pub(crate) struct Producer<T> {
    ring: RingRef<T>,
    in_flight: InFlight,
    depth: u32,
    next: Cursor,
}

/// Where the next value goes.
///
/// The two words are apart on purpose. Otherwise the compiler loads both at once, which stalls the
/// processor if they were just stored one by one.
#[repr(C)]
struct Cursor {
    id: u64,
    /// How many work requests are known to fit. With a budget it is 0 between posts.
    room: u32,
    before: Before,
}

/// The free slot that the next value goes into, with room for its parts.
pub(crate) struct Vacancy<'p, T> {
    ring: &'p RingRef<T>,
    slot: &'p Slot<T>,
    id: u64,
    in_flight: &'p InFlight,
    next: &'p mut Cursor,
    parts: Parts,
}

impl<T> Producer<T> {
    pub(super) fn new(ring: RingRef<T>, in_flight: InFlight, depth: u32) -> Self {
        let next = Cursor { id: ring.first_id(), room: 0, before: Before::new(0, 0) };
        Self { ring, in_flight, depth, next }
    }

    /// The number of slots, which can be more than the depth.
    pub fn slot_count(&self) -> usize {
        self.ring.mask + 1
    }

    #[inline]
    pub fn depth(&self) -> u32 {
        self.depth
    }

    #[inline]
    pub fn in_flight(&self) -> &InFlight {
        &self.in_flight
    }

    /// Goes on as if `id` were next, for a test that cannot wait for the ids to wrap.
    #[cfg(test)]
    pub fn jump_to(&mut self, id: u64) {
        self.next.id = id;
    }

    /// It changes with every value.
    pub fn next_id(&self) -> u64 {
        self.next.id
    }

    pub fn was_used(&self) -> bool {
        self.next.room > 0 || self.in_flight.count() > 0 || self.next.id != self.ring.first_id()
    }

    /// How many requests at the end of the queue wait for a signaled one to follow.
    #[inline]
    pub fn unsignaled(&self) -> u32 {
        self.next.before.unsignaled()
    }

    /// The most parts that a request could have, with nothing else in flight.
    pub fn most_parts(&self) -> u32 {
        let most = self.depth.min(u16::MAX.into());
        self.in_flight.budget().map_or(most, |budget| most.min(budget.size()))
    }

    /// Whether its posts take from a budget that other queues share.
    pub fn has_budget(&self) -> bool {
        self.in_flight.budget().is_some()
    }

    /// `None` if the queue or its budget is full. Otherwise the work requests in flight and `parts`
    /// together are at most the depth.
    #[inline(always)]
    pub fn vacancy(&mut self, parts: Parts) -> Option<Vacancy<'_, T>> {
        let needed = parts.places.into();
        let Self { ring, in_flight, depth, next } = self;
        let mut id = next.id;
        let mut slot = ring.slot(id);
        if next.room < needed || !slot.is_free() {
            slot = next.make_room(ring, in_flight, *depth, needed)?;
            id = next.id;
        }
        Some(Vacancy { ring, slot, id, in_flight, next, parts })
    }

    /// Notes that the newest value is signaled after all.
    #[inline]
    pub fn signal_newest(&mut self) {
        self.next.before = Before::new(0, self.next.before.skipped());
    }

    /// Takes back the newest value.
    ///
    /// # Safety
    /// There is one, and the device does not have its request and never will.
    pub unsafe fn withdraw(&mut self) -> Option<T> {
        let distance = (u64::from(self.next.before.skipped()) + 1) << SEQUENCE_SHIFT;
        let id = self.next.id.wrapping_sub(distance);
        let slot = Some(self.ring.slot(id)).filter(|slot| with_counter(slot.id(), 0) == id)?;
        // SAFETY: no consumer can get a completion for it, or for a later one.
        let Content { value, before, parts } = unsafe { slot.take() };
        self.next.id = id;
        self.next.before = before;
        self.in_flight.withdraw(parts.places.into());
        Some(value)
    }

    /// Takes no more values. Those that it has stay until they complete or are released.
    pub fn close(&mut self) {
        self.depth = 0;
        self.next.room = 0;
    }

    /// Lets the consumer [discard](super::Consumer::discard_all) what is left.
    ///
    /// # Safety
    /// The device is done with every value: the queue that they were posted to was destroyed, or
    /// a RESET of it succeeded and was confirmed.
    pub unsafe fn release(self) {
        self.ring.ring.released.store(true, Release);
    }
}

impl Cursor {
    /// Looks at what the poller has settled since the last time, and gives the free slot of `id`.
    #[cold]
    fn make_room<'r, T>(
        &mut self,
        ring: &'r RingRef<T>,
        in_flight: &InFlight,
        depth: u32,
        needed: u32,
    ) -> Option<&'r Slot<T>> {
        let room = Some(depth.saturating_sub(in_flight.count())).filter(|&room| room >= needed)?;
        let steps = self.steps_to_free_slot(ring)?;
        self.room = match in_flight.budget() {
            None => room,
            Some(budget) => budget.take(needed).then_some(needed)?,
        };
        self.id = self.id_after(steps);
        self.before =
            Before::new(self.before.unsignaled(), self.before.skipped().wrapping_add(steps));
        Some(ring.slot(self.id))
    }

    /// Requests that complete out of order leave older ones in the way. A run of unsignaled
    /// requests cannot step over those, since it is known by its length.
    #[inline(always)]
    fn steps_to_free_slot<T>(&self, ring: &RingRef<T>) -> Option<u32> {
        if ring.slot(self.id).is_free() {
            return Some(0);
        }
        let most = if self.before.unsignaled() == 0 { ring.mask as u32 } else { 0 };
        (1..=most).find(|&steps| ring.slot(self.id_after(steps)).is_free())
    }

    fn id_after(&self, steps: u32) -> u64 {
        self.id.wrapping_add(u64::from(steps) << SEQUENCE_SHIFT)
    }
}

impl<T> Vacancy<'_, T> {
    /// The id for the request.
    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The position of the slot, below [`Producer::slot_count`].
    #[inline(always)]
    pub fn index(&self) -> usize {
        self.ring.index(self.id)
    }

    /// Keeps `value`, whose last work request the writer gave `counter`. If it is not `signaled`,
    /// the completion of a later one settles it.
    #[inline(always)]
    pub fn fill(self, value: T, counter: u16, signaled: bool) {
        let Vacancy { slot, id, in_flight, next, parts, .. } = &mut *ManuallyDrop::new(self);
        let before = next.before;
        next.id = id.wrapping_add(NEXT);
        next.before = Before::new(if signaled { 0 } else { before.unsignaled() + 1 }, 0);
        next.room -= u32::from(parts.places);
        in_flight.add(parts.places.into());
        let content = Content { value, before, parts: *parts };
        // SAFETY: `vacancy` saw the slot free, so it is the producer's, which we borrow.
        slot.content.with_mut(|place| _ = unsafe { (*place).write(content) });
        slot.id.store(*id | with_counter(0, counter), Release);
    }
}

impl<T> Drop for Vacancy<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(budget) = self.in_flight.budget() {
            budget.give(std::mem::take(&mut self.next.room));
        }
    }
}
