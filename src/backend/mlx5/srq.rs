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
pub(crate) struct SrqEntries(Box<[AtomicU64]>);

impl SrqEntries {
    #[inline(always)]
    pub(super) fn id_at(&self, index: u16) -> Option<u64> {
        Some(self.0.get(usize::from(index))?.load(Acquire)).filter(|&id| id != FREE)
    }

    /// # Safety
    /// The card has completed that entry.
    #[inline(always)]
    pub(super) unsafe fn free(&self, index: u16) {
        if let Some(id) = self.0.get(usize::from(index)) {
            id.store(FREE, Release);
        }
    }
}

/// The poster's end of the list.
pub(super) struct SrqList {
    entries: Arc<SrqEntries>,
    /// One less than their number, which is a power of two.
    mask: u16,
    /// The free entry that the newest one links to.
    spare: u16,
    /// The entry that was taken before each, for giving them back.
    previous: Box<[u16]>,
}

impl SrqList {
    /// For a new SRQ, whose free entries are `head..=tail`. `None` if they do not suit `depth`.
    pub fn new(head: u32, tail: u32, depth: u32) -> Option<Self> {
        let mask = u16::try_from(tail).ok()?;
        (head == 0 && (tail + 1).is_power_of_two() && depth <= tail).then(|| Self {
            entries: Arc::new(SrqEntries((0..=tail).map(|_| AtomicU64::new(FREE)).collect())),
            mask,
            spare: 0,
            previous: vec![0; tail as usize + 1].into(),
        })
    }

    pub fn entries(&self) -> &Arc<SrqEntries> {
        &self.entries
    }

    /// Gives the entry for the request `id`, and the one that it must link to.
    ///
    /// The search goes round the ring, so it nearly always ends at once, and the card gets entries
    /// that follow each other, which it can fetch together.
    #[inline(always)]
    pub fn take(&mut self, id: u64) -> Option<(u16, u16)> {
        let index = self.spare;
        let mut next = index.wrapping_add(1) & self.mask;
        if self.entries.id_at(next).is_some() {
            next = self.free_entry_after(next)?;
        }
        self.entries.0.get(usize::from(index))?.store(id, Release);
        *self.previous.get_mut(usize::from(next))? = index;
        self.spare = next;
        Some((index, next))
    }

    #[cold]
    fn free_entry_after(&self, taken: u16) -> Option<u16> {
        let mut others = (1..self.mask).map(|step| taken.wrapping_add(step) & self.mask);
        others.find(|&index| self.entries.id_at(index).is_none())
    }

    /// Undoes the last `count` calls of `take`. The card must not have those entries.
    pub fn give_back(&mut self, count: u16) {
        for _ in 0..count {
            self.spare = self.previous[usize::from(self.spare)];
            self.entries.0[usize::from(self.spare)].store(FREE, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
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
                        let count = choice.min(room) as u16;
                        (0..count).for_each(|_| _ = list.take(id).unwrap());
                        list.give_back(count);
                    }
                }
            }
        }
    }
}
