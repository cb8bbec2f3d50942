//! Which entries of an SRQ are free, and which request each of the others holds.
//!
//! An SRQ's receives complete in any order, so the card follows a list through the ring. It may
//! read an entry's link as soon as it has that entry. The link is therefore written with the entry,
//! and names one that is set aside for the next receive. libmlx5 keeps such a spare entry too.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const FREE: u64 = 0;

/// The id of the request in each entry. The poster fills them, and any CQ's poller frees them.
#[derive(Clone)]
pub(crate) struct SrqEntries(Arc<[AtomicU64]>);

impl SrqEntries {
    #[inline(always)]
    pub(super) fn id_at(&self, index: u16) -> Option<u64> {
        Some(self.0.get(usize::from(index))?.load(Acquire)).filter(|&id| id != FREE)
    }

    /// # Safety
    /// The card has completed that entry, which `id_at` has found.
    #[inline(always)]
    pub(super) unsafe fn free(&self, index: u16) {
        // SAFETY: it was found, so it is in bounds.
        unsafe { self.0.get_unchecked(usize::from(index)) }.store(FREE, Release);
    }
}

/// The poster's end of the list.
pub(super) struct SrqList {
    /// Their number is a power of two, one more than `mask`.
    entries: SrqEntries,
    mask: usize,
    /// The free entry that the newest one links to, now and at the last doorbell.
    spare: usize,
    rung_spare: usize,
}

impl SrqList {
    /// For a new SRQ, whose free entries are `head..=tail`. `None` if they do not suit `depth`.
    pub fn new(head: u32, tail: u32, depth: u32) -> Option<Self> {
        let mask = u16::try_from(tail).ok()?.into();
        (head == 0 && (tail + 1).is_power_of_two() && depth <= tail).then(|| Self {
            entries: SrqEntries((0..=tail).map(|_| AtomicU64::new(FREE)).collect()),
            mask,
            spare: 0,
            rung_spare: 0,
        })
    }

    pub fn entries(&self) -> &SrqEntries {
        &self.entries
    }

    #[inline(always)]
    fn id(&self, index: usize) -> &AtomicU64 {
        // SAFETY: the masked index is in bounds.
        unsafe { self.entries.0.get_unchecked(index & self.mask) }
    }

    /// Gives the entry for the request `id`, and the one that it must link to.
    ///
    /// The search goes round the ring, so it nearly always ends at once, and the card gets entries
    /// that follow each other, which it can fetch together.
    #[inline(always)]
    pub fn take(&mut self, id: u64) -> Option<(usize, u16)> {
        let index = self.spare;
        let place = self.id(index);
        let mut next = (index + 1) & self.mask;
        if self.id(next).load(Acquire) != FREE {
            next = self.free_entry_after(next)?;
        }
        place.store(id, Release);
        self.spare = next;
        Some((index, next as u16))
    }

    #[cold]
    fn free_entry_after(&self, taken: usize) -> Option<usize> {
        let mut others = (1..self.mask).map(|step| (taken + step) & self.mask);
        others.find(|&index| self.id(index).load(Acquire) == FREE)
    }

    /// Notes that the card has all entries that were taken.
    #[inline(always)]
    pub fn commit(&mut self) {
        self.rung_spare = self.spare;
    }

    /// Frees the entries that were taken since `commit`. `link_of` gives what `take` gave for one.
    pub fn give_back(&mut self, link_of: impl Fn(usize) -> u16) {
        let mut index = self.rung_spare;
        while index != self.spare {
            self.id(index).store(FREE, Relaxed);
            index = usize::from(link_of(index)) & self.mask;
        }
        self.spare = self.rung_spare;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::*;

    const DEPTH: usize = 7;

    proptest! {
        /// The card follows the links, and completes what it has taken in any order.
        #[test]
        fn the_card_is_never_led_to_an_entry_that_is_in_use(
            steps in prop::collection::vec((0..3u8, 0..DEPTH), 0..300),
        ) {
            let mut list = SrqList::new(0, DEPTH as u32, DEPTH as u32).unwrap();
            let mut in_use: Vec<(u16, u64)> = Vec::new();
            let mut expected = 0;
            for (id, (step, choice)) in (1..).zip(steps) {
                let room = DEPTH - in_use.len();
                match step {
                    0 if room > 0 => {
                        let (index, next) = list.take(id).unwrap();
                        let index = index as u16;
                        list.commit();
                        assert_eq!(index, expected);
                        in_use.push((index, id));
                        assert!(in_use.iter().all(|(taken, _)| *taken != next));
                        expected = next;
                    }
                    1 if !in_use.is_empty() => {
                        let (index, id) = in_use.swap_remove(choice % in_use.len());
                        assert_eq!(list.entries.id_at(index), Some(id));
                        // SAFETY: there is no card.
                        unsafe { list.entries.free(index) };
                    }
                    _ => {
                        let taken = (0..choice.min(room)).map(|_| list.take(id).unwrap());
                        let links: HashMap<usize, u16> = taken.collect();
                        list.give_back(|index| links[&index]);
                    }
                }
            }
        }
    }
}
