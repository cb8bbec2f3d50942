//! The poller's table of queues, which every completion is looked up in.
//!
//! It is a hash table with linear probing. A hit takes a third of the instructions of one in
//! `HashMap`, which was a quarter of the whole poll.

use crate::backend::QueueKey;

pub(super) struct QueueTable<R> {
    /// A search does not wrap around, so there may be more than `mask` reaches.
    places: Vec<Option<(QueueKey, Box<R>)>>,
    /// One less than a power of two, which is at least four times `len`.
    mask: usize,
    len: usize,
}

impl<R> Default for QueueTable<R> {
    fn default() -> Self {
        Self::with_places(16)
    }
}

impl<R> QueueTable<R> {
    fn with_places(count: usize) -> Self {
        Self { places: (0..count).map(|_| None).collect(), mask: count - 1, len: 0 }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: QueueKey) -> Option<&mut R> {
        let (mut place, mut later) =
            self.places.get_mut(key.hash() & self.mask..)?.split_first_mut()?;
        loop {
            let (other, reader) = place.as_mut()?;
            if *other == key {
                return Some(reader);
            }
            (place, later) = later.split_first_mut()?;
        }
    }

    /// The key must not be in it.
    pub fn insert(&mut self, key: QueueKey, reader: R) {
        let len = self.len + 1;
        if len * 4 > self.mask + 1 {
            let smaller = std::mem::replace(self, Self::with_places(2 * (self.mask + 1)));
            smaller.places.into_iter().flatten().for_each(|entry| self.put(entry));
        }
        self.len = len;
        self.put((key, Box::new(reader)));
    }

    pub fn remove(&mut self, key: QueueKey) -> Option<R> {
        let mut place = self.find(key);
        let (_, reader) = self.places.get_mut(place)?.take()?;
        self.len -= 1;
        // The gap would hide those that had to go past this place.
        loop {
            place += 1;
            match self.places.get_mut(place).and_then(Option::take) {
                Some(entry) => self.put(entry),
                None => return Some(*reader),
            }
        }
    }

    fn put(&mut self, entry: (QueueKey, Box<R>)) {
        let place = self.find(entry.0);
        match self.places.get_mut(place) {
            Some(empty) => *empty = Some(entry),
            None => self.places.push(Some(entry)),
        }
    }

    /// The place that has `key`, or the empty one where it would go, which may be past the end.
    fn find(&self, key: QueueKey) -> usize {
        let mut place = key.hash() & self.mask;
        while matches!(self.places.get(place), Some(Some((other, _))) if *other != key) {
            place += 1;
        }
        place
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_behaves_as_a_map(toggles in prop::collection::vec((0..6u32, 1..8u32), 0..200)) {
            let mut readers = QueueTable::default();
            let mut model = HashMap::new();
            for (value, (qp_num, serial)) in toggles.into_iter().enumerate() {
                let key = QueueKey::new(qp_num, serial);
                let removed = model.remove(&key);
                assert_eq!(readers.remove(key), removed);
                if removed.is_none() {
                    readers.insert(key, value);
                    model.insert(key, value);
                }
                for (key, value) in &mut model {
                    assert_eq!(readers.get_mut(*key), Some(value));
                }
            }
        }
    }
}
