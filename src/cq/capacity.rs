//! Who has which share of a CQ's entries, so that it cannot overrun.
//!
//! A live queue pair *reserves* its depths. When it is reset or dropped, its unpolled requests stay
//! behind as *leftovers*, which shrink as the poller takes them.
//!
//! On a CQ that counts posts, queue pairs reserve nothing, and take from a [`Budget`] as they post.
//! Only an SRQ's depth is set aside, since its receives can complete on any CQ.

use std::collections::HashMap;
use std::mem;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::error::{Error, ErrorKind, Result};
use crate::kinds::SrqId;
use crate::queue::{Budget, InFlight};
use crate::wait::lock;

pub(super) struct Capacity {
    /// It changes only under the lock of `shares`.
    entries: AtomicU32,
    pub budget: Option<Arc<Budget>>,
    shares: Mutex<Shares>,
}

#[derive(Default)]
struct Shares {
    reserved: u64,
    leftovers: Vec<InFlight>,
    /// At least the sum of `leftovers`, which are counted only now and then.
    leftover_bound: u64,
    /// How many queue pairs share each SRQ's reservation.
    srq_users: HashMap<SrqId, usize>,
    /// The queue pairs that have it for their unsolicited writes. One that has reached INIT counts
    /// for good, since it may have overrun the CQ.
    dedications: u64,
}

impl Shares {
    fn is_dedicated(&self) -> bool {
        self.dedications > 0
    }

    fn taken(&self) -> u64 {
        self.reserved + self.leftover_bound
    }

    fn has_room(&mut self, needed: u64, capacity: u32) -> bool {
        if self.taken() + needed > capacity.into() {
            self.count_leftovers();
        }
        self.taken() + needed <= capacity.into()
    }

    fn count_leftovers(&mut self) {
        self.leftovers.retain(|left| left.count() > 0);
        self.leftover_bound = total(&self.leftovers);
    }

    fn reserve(&mut self, entries: u64, capacity: u32, what: &str) -> Result<()> {
        if self.is_dedicated() {
            return Err(Error::invalid(format!(
                "the CQ is kept for unsolicited writes, which can overrun it. Give {what} another"
            )));
        }
        if !self.has_room(entries, capacity) {
            let taken = self.taken();
            let unpolled = self.leftover_bound;
            let message = format!(
                "the CQ is too small: {what} needs {entries} entries, and {taken} of its {capacity} \
                 are taken. Make it as large as the depths of all its queues together, lower those, \
                 or let it count posts (`CqConfig::count_posts`)"
            );
            let error = Error::new(ErrorKind::CqTooSmall, message);
            return Err(match unpolled {
                0 => error,
                _ => error.and(format_args!(
                    "{unpolled} belong to dropped or reset queue pairs, and come back once their \
                     last results are polled"
                )),
            });
        }
        self.reserved += entries;
        Ok(())
    }

    fn add_leftovers(&mut self, queues: Vec<InFlight>) {
        // Forgets the polled ones before the list grows, and leaves room so that this is rare.
        if self.leftovers.len() + queues.len() > self.leftovers.capacity() {
            self.count_leftovers();
            self.leftovers.reserve(self.leftovers.len());
        }
        self.leftover_bound += total(&queues);
        self.leftovers.extend(queues.into_iter().filter(|left| left.count() > 0));
    }
}

fn total(queues: &[InFlight]) -> u64 {
    queues.iter().map(|queue| u64::from(queue.count())).sum()
}

impl Capacity {
    pub fn new(entries: u32, counts_posts: bool) -> Arc<Self> {
        let budget = counts_posts.then(|| Arc::new(Budget::new(entries)));
        Arc::new(Self { entries: entries.into(), budget, shares: Mutex::default() })
    }

    pub fn entries(&self) -> u32 {
        self.entries.load(Relaxed)
    }

    /// Once the device's CQ has grown by so many entries.
    pub fn grow(&self, more: u32) {
        let _shares = lock(&self.shares);
        self.entries.fetch_add(more, Relaxed);
        self.budget.iter().for_each(|budget| budget.grow(more));
    }

    pub fn reserve(self: &Arc<Self>, entries: u64, what: &str) -> Result<Reservation> {
        let entries = if self.budget.is_some() { 0 } else { entries };
        lock(&self.shares).reserve(entries, self.entries(), what)?;
        let purpose = if self.budget.is_some() { Purpose::Nothing } else { Purpose::Counting };
        Ok(Reservation { capacity: self.clone(), entries, covered: Vec::new(), purpose })
    }

    /// Refuses every other kind of reservation. `None` if some queue has or may take entries.
    pub fn dedicate(self: &Arc<Self>) -> Option<Reservation> {
        let mut shares = lock(&self.shares);
        let entries = self.entries();
        let is_unused = self.budget.is_none() && shares.has_room(entries.into(), entries);
        (is_unused || shares.is_dedicated()).then(|| {
            shares.dedications += 1;
            let purpose = Purpose::Dedicating;
            Reservation { capacity: self.clone(), entries: 0, covered: Vec::new(), purpose }
        })
    }

    pub fn is_dedicated(&self) -> bool {
        lock(&self.shares).is_dedicated()
    }

    /// Keeps `entries` from others, for completions that may be in the CQ unseen. Their requests
    /// are still to give those entries back, so that they are free at no moment.
    pub fn withhold(self: &Arc<Self>, entries: u64) -> Withheld {
        lock(&self.shares).reserved += entries;
        self.budget.iter().for_each(|budget| budget.shrink_in_advance(entries as u32));
        Withheld { capacity: self.clone(), entries }
    }

    /// All queue pairs of one SRQ share its depth.
    pub fn reserve_for_srq(self: &Arc<Self>, srq: SrqId, depth: u32) -> Result<SrqShare> {
        let mut shares = lock(&self.shares);
        match &self.budget {
            _ if shares.srq_users.contains_key(&srq) => {}
            None => shares.reserve(depth.into(), self.entries(), "the SRQ")?,
            Some(budget) if budget.shrink(depth) => shares.reserved += u64::from(depth),
            Some(budget) => {
                let message = format!(
                    "the CQ is too small: the SRQ needs {depth} entries, and {} of its {} are free \
                     now. Poll it, or let it grow",
                    budget.left(),
                    self.entries()
                );
                return Err(Error::new(ErrorKind::CqTooSmall, message));
            }
        }
        *shares.srq_users.entry(srq).or_default() += 1;
        Ok(SrqShare { capacity: self.clone(), srq, depth })
    }
}

/// Entries set aside for one queue pair. Dropping it keeps only what its queues have in flight.
pub(crate) struct Reservation {
    capacity: Arc<Capacity>,
    entries: u64,
    /// The queues whose completions those entries are for.
    covered: Vec<InFlight>,
    purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// What its queues leave behind.
    Counting,
    /// The CQ to unsolicited writes, of which none can have come yet.
    Dedicating,
    /// A budget counts what its queues leave, or the CQ is dedicated for good.
    Nothing,
}

impl Reservation {
    pub(super) fn cover(&mut self, queue: InFlight) {
        match self.purpose {
            Purpose::Counting => self.covered.push(queue),
            Purpose::Dedicating | Purpose::Nothing => self.purpose = Purpose::Nothing,
        }
    }

    /// Frees the entries for new queues, by finding other room for what the old ones left.
    pub(super) fn renew(&mut self) -> Result<()> {
        let mut shares = lock(&self.capacity.shares);
        let needed = total(&self.covered);
        if !shares.is_dedicated() && !shares.has_room(needed, self.capacity.entries()) {
            let message = "the CQ has no room for new requests beside those that RESET discarded. \
                Poll it until it is empty, and try again";
            return Err(Error::new(ErrorKind::CqTooSmall, message));
        }
        shares.add_leftovers(mem::take(&mut self.covered));
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut shares = lock(&self.capacity.shares);
        shares.reserved -= self.entries;
        shares.dedications -= u64::from(self.purpose == Purpose::Dedicating);
        shares.add_leftovers(mem::take(&mut self.covered));
    }
}

pub(super) struct Withheld {
    capacity: Arc<Capacity>,
    entries: u64,
}

impl Drop for Withheld {
    fn drop(&mut self) {
        lock(&self.capacity.shares).reserved -= self.entries;
        self.capacity.budget.iter().for_each(|budget| budget.grow(self.entries as u32));
    }
}

/// One queue pair's part in the entries that are set aside for its SRQ.
pub(crate) struct SrqShare {
    capacity: Arc<Capacity>,
    srq: SrqId,
    depth: u32,
}

impl Drop for SrqShare {
    fn drop(&mut self) {
        let mut shares = lock(&self.capacity.shares);
        match shares.srq_users.get_mut(&self.srq) {
            Some(users @ 2..) => *users -= 1,
            _ => {
                shares.srq_users.remove(&self.srq);
                shares.reserved -= u64::from(self.depth);
                self.capacity.budget.iter().for_each(|budget| budget.grow(self.depth));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_reservation_keeps_only_what_is_unpolled() {
        let capacity = Capacity::new(10, false);
        let unpolled = InFlight::fixed(3);
        let mut first = capacity.reserve(10, "it").unwrap();
        first.cover(unpolled.clone());
        assert!(capacity.reserve(1, "it").is_err());
        drop(first);
        let refusal = capacity.reserve(8, "it").err().unwrap().to_string();
        assert!(refusal.contains("3 belong to dropped or reset queue pairs"), "{refusal}");
        drop(capacity.reserve(7, "it").unwrap());
        unpolled.clear();
        assert!(capacity.reserve(10, "it").is_ok());
    }

    #[test]
    fn new_queues_need_room_beside_what_a_reset_left() {
        let capacity = Capacity::new(10, false);
        let unpolled = InFlight::fixed(3);
        let mut reservation = capacity.reserve(8, "it").unwrap();
        reservation.cover(unpolled.clone());
        assert_eq!(reservation.renew().unwrap_err().kind(), ErrorKind::CqTooSmall);
        unpolled.clear();
        reservation.renew().unwrap();
    }

    #[test]
    fn a_dedication_lasts_only_if_a_queue_was_opened() {
        let capacity = Capacity::new(10, false);
        let [first, second] = [(); 2].map(|()| capacity.dedicate().unwrap());
        drop(first);
        assert!(capacity.reserve(1, "it").is_err());
        drop(second);
        drop(capacity.reserve(10, "it").unwrap());
        capacity.dedicate().unwrap().cover(InFlight::fixed(10));
        assert!(capacity.reserve(1, "it").is_err());
    }

    #[test]
    fn withheld_entries_are_never_free_between_their_requests_and_the_proof() {
        let capacity = Capacity::new(10, true);
        let budget = capacity.budget.clone().unwrap();
        assert!(budget.take(9));
        let withheld = capacity.withhold(4);
        assert!(budget.left() == 0 && !budget.take(1));
        budget.give(4);
        assert_eq!((budget.size(), budget.left()), (6, 1));
        drop(withheld);
        assert_eq!((budget.size(), budget.left()), (10, 5));
    }

    #[test]
    fn an_srq_is_counted_once_until_its_last_user_is_gone() {
        let capacity = Capacity::new(10, false);
        let [first, second] = [(); 2].map(|()| capacity.reserve_for_srq(SrqId(1), 10).unwrap());
        drop(first);
        assert!(capacity.reserve_for_srq(SrqId(2), 1).is_err());
        drop(second);
        assert!(capacity.reserve(10, "it").is_ok());
    }

    #[test]
    fn counting_posts_sets_aside_only_what_an_srq_needs() {
        let capacity = Capacity::new(10, true);
        let budget = capacity.budget.clone().unwrap();
        let _deep = capacity.reserve(1000, "it").unwrap();
        let share = capacity.reserve_for_srq(SrqId(1), 6).unwrap();
        assert!(capacity.reserve_for_srq(SrqId(2), 5).is_err());
        capacity.grow(5);
        assert_eq!((capacity.entries(), budget.size(), budget.left()), (15, 9, 9));
        drop(share);
        assert_eq!((budget.size(), budget.left()), (15, 15));
    }
}
