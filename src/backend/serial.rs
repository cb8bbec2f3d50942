//! The number that tells one queue's request ids from another's.

use std::collections::BTreeSet;
use std::sync::Mutex;

use super::id::LARGEST_SERIAL as LARGEST;
use crate::wait::lock;

/// A number of 24 bits, above 0, that no other queue of this process has.
pub(crate) struct Serial(u32);

struct Serials {
    last: u32,
    in_use: BTreeSet<u32>,
}

static SERIALS: Mutex<Serials> = Mutex::new(Serials { last: 0, in_use: BTreeSet::new() });

impl Serials {
    /// Goes round, so that a number comes back as late as possible.
    fn take(&mut self) -> Option<u32> {
        let mut candidates = (self.last + 1..=LARGEST).chain(1..=self.last);
        self.last = candidates.find(|&number| self.in_use.insert(number))?;
        Some(self.last)
    }
}

impl Serial {
    pub fn new() -> Option<Self> {
        lock(&SERIALS).take().map(Self)
    }

    pub fn get(&self) -> u32 {
        self.0
    }
}

impl Drop for Serial {
    fn drop(&mut self) {
        lock(&SERIALS).in_use.remove(&self.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn going_round_leaves_out_zero_and_the_numbers_in_use() {
        let mut serials = Serials { last: LARGEST - 1, in_use: [1, 2, 4].into() };
        assert_eq!([(); 3].map(|()| serials.take().unwrap()), [LARGEST, 3, 5]);
    }
}
