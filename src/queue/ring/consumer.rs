//! The polling end of a ring, for the completions of one queue pair.

use std::sync::atomic::Ordering::Acquire;

use super::{Content, InFlight, PartOrder, RingRef, Slot};
use crate::backend::id::{NEXT, SEQUENCE_SHIFT, counter_of, split_part_id, with_counter};
use crate::backend::{Cqe, Matcher, Position};

pub(crate) struct Consumer<T> {
    ring: RingRef<T>,
    tally: Tally,
    matcher: Matcher,
    /// The id after the last one taken.
    next_id: u64,
}

struct Tally {
    in_flight: InFlight,
    /// No other consumer and no budget shares the count.
    is_alone: bool,
}

impl Tally {
    #[inline(always)]
    fn settle(&self, places: u16) {
        if self.is_alone {
            self.in_flight.settle_alone(places.into());
        } else {
            self.in_flight.settle_shared(places.into());
        }
    }
}

/// A value that a completion has settled, and that is still in its slot.
pub(crate) struct Settled<'c, T> {
    /// It has a value, and we have the evidence for that.
    slot: &'c Slot<T>,
    tally: &'c Tally,
    pub id: u64,
    /// The position of the slot, as the producer's vacancy gave it.
    pub index: usize,
    /// False for an unsignaled request before the one that the completion names. The completion is
    /// then not spent.
    pub is_named: bool,
}

impl<T> Settled<'_, T> {
    /// How many work requests it was.
    #[inline]
    pub fn parts(&self) -> u16 {
        // SAFETY: the slot is ours, as the field says.
        unsafe { self.slot.inspect(|content| content.parts.count) }
    }

    #[inline(always)]
    pub fn update<R>(&mut self, change: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: as above.
        unsafe { self.slot.inspect(|content| change(&mut content.value)) }
    }

    /// Frees the slot.
    #[inline(always)]
    pub fn take(self) -> T {
        // SAFETY: as above.
        let Content { value, parts, .. } = unsafe { self.slot.take() };
        self.tally.settle(parts.places);
        value
    }
}

impl<T> Consumer<T> {
    pub(super) fn new(ring: RingRef<T>, in_flight: InFlight, matcher: Matcher) -> Self {
        let is_alone = !ring.ring.is_shared && in_flight.budget().is_none();
        Self { next_id: ring.first_id(), ring, tally: Tally { in_flight, is_alone }, matcher }
    }

    #[inline(always)]
    pub fn matcher(&self) -> &Matcher {
        &self.matcher
    }

    pub fn in_flight(&self) -> &InFlight {
        &self.tally.in_flight
    }

    /// The oldest value that `cqe` settles. If it settles none, it is given back unspent.
    ///
    /// A completion settles its own request, and the unsignaled ones directly before it.
    #[inline(always)]
    pub fn complete<C: Cqe>(&mut self, cqe: C) -> Result<Settled<'_, T>, C> {
        let Self { ring, tally, matcher, next_id } = self;
        let oldest = *next_id;
        let found = match cqe.position(matcher) {
            Some(Position::Id(named)) => ring.first_of_run(named, oldest),
            Some(Position::Oldest) => {
                Some((ring.slot(oldest), oldest, true)).filter(|(slot, ..)| slot.id() == oldest)
            }
            Some(Position::Counter(counter)) => {
                let slot = ring.slot(oldest);
                if slot.id() == oldest | with_counter(0, counter) {
                    Some((slot, oldest, true))
                } else {
                    let is_covered = matches!(ring.distance_to(counter, oldest), Some((_, 1..)));
                    is_covered.then_some((slot, oldest, false))
                }
            }
            None => None,
        };
        let Some((slot, id, is_named)) = found else { return Err(cqe) };
        let index = ring.index(id);
        if is_named {
            // SAFETY: it has a position there.
            unsafe { cqe.spend(matcher) };
        }
        *next_id = id.wrapping_add(NEXT);
        Ok(Settled { slot, tally, id, index, is_named })
    }

    /// The id of the request and the index of its part, if `cqe` is for a part that the ring has.
    pub fn part_named_by(&mut self, cqe: &impl Cqe) -> Option<(u64, u16)> {
        if self.ring.ring.is_shared {
            return None;
        }
        // SAFETY: each use is after a slot was seen to hold a request that the completion names or
        // comes after. So the producer cannot withdraw it, and the ring has no other consumer.
        let count = |slot: &Slot<T>| unsafe { slot.inspect(|content| content.parts.count) };
        match cqe.position(&self.matcher)? {
            Position::Id(part) => {
                let (id, index) = split_part_id(part)?;
                let slot = Some(self.ring.slot(id)).filter(|slot| slot.holds(id))?;
                (index < count(slot)).then_some((id, index))
            }
            Position::Oldest => None,
            // Each part takes one count.
            Position::Counter(counter) => {
                let (slot, ..0) = self.ring.distance_to(counter, self.next_id)? else {
                    return None;
                };
                let parts_after = counter_of(slot.id()).wrapping_sub(counter);
                Some((self.next_id, (count(slot) - 1).checked_sub(parts_after)?))
            }
        }
    }

    /// Spends the completion of a part, which frees that one's place. It gives the value if no
    /// other part is awaited, and whether the last part was never posted.
    ///
    /// If only a held part is left, it is posted if `may_go_on`.
    pub fn complete_part(
        &mut self,
        cqe: impl Cqe,
        may_go_on: bool,
    ) -> Option<(Settled<'_, T>, bool)> {
        let named = self.part_named_by(&cqe);
        cqe.skip();
        let (id, _) = named?;
        let slot = self.ring.slot(id);
        // SAFETY: as in `part_named_by`.
        let parts = unsafe { slot.inspect(|content| content.parts) };
        if parts.order == PartOrder::InOrder {
            return None;
        }
        let mut is_cut_short = false;
        if parts.places > 1 {
            let is_turn_of_held = parts.order == PartOrder::LastHeld && parts.places == 2;
            // SAFETY: as above.
            unsafe { slot.inspect(|content| content.parts.places -= 1) };
            self.tally.settle(1);
            let held = self.matcher.held().filter(|_| is_turn_of_held)?;
            if may_go_on && held.post(id) {
                return None;
            }
            held.forget(id);
            is_cut_short = true;
        }
        // Each part that the device was given has had its completion, which together are the evidence.
        let index = self.ring.index(id);
        Some((Settled { slot, tally: &self.tally, id, index, is_named: true }, is_cut_short))
    }

    /// Takes what is left, oldest first, if the producer has released it.
    pub fn discard_all(self) -> Vec<T> {
        let ring = &*self.ring.ring;
        if ring.is_shared || !ring.released.load(Acquire) {
            return Vec::new();
        }
        // SAFETY: releasing consumed the producer, and we are the only consumer.
        let values = unsafe { ring.take_all(self.next_id) };
        self.tally.in_flight.clear();
        values
    }
}

impl<T> RingRef<T> {
    /// The oldest slot that the completion of `named` settles, its id, and whether that is `named`.
    /// Earlier signaled requests stay: their completions are late, or were lost.
    #[inline(always)]
    fn first_of_run(&self, named: u64, next_id: u64) -> Option<(&Slot<T>, u64, bool)> {
        let slot = Some(self.slot(named)).filter(|slot| slot.holds(named))?;
        // SAFETY: the completion is the evidence for `named`, so no other consumer has that: the
        // device writes it once.
        let run = unsafe { slot.inspect(|content| content.before.unsignaled()) };
        // It is the evidence for that run too, unless another consumer could claim the same.
        if run == 0 || self.ring.is_shared {
            return Some((slot, named, true));
        }
        let first = named.wrapping_sub(u64::from(run) << SEQUENCE_SHIFT);
        let has_begun = next_id.wrapping_sub(first) <= named.wrapping_sub(first);
        let mut id = if has_begun { next_id } else { first };
        while !self.slot(id).holds(id) {
            id = id.wrapping_add(NEXT);
        }
        Some((self.slot(id), id, id == named))
    }

    /// The slot of `oldest`, if it has that value, and how far `counter` is beyond that one's.
    #[inline(always)]
    fn distance_to(&self, counter: u16, oldest: u64) -> Option<(&Slot<T>, i16)> {
        let slot = self.slot(oldest);
        let id = Some(slot.id()).filter(|&id| with_counter(id, 0) == oldest)?;
        Some((slot, counter.wrapping_sub(counter_of(id)) as i16))
    }
}
