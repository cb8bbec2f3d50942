//! The poller's table of queues, which every completion is looked up in.
//!
//! It is a hash table with linear probing. A hit takes a third of the instructions of one in
//! `HashMap`, which was a quarter of the whole poll.

use crate::backend::QueueKey;

pub(super) struct QueueTable<R> {
    /// A power of two of them, of which at least half are empty.
    places: Vec<Option<(QueueKey, Box<R>)>>,
    len: usize,
}

impl<R> Default for QueueTable<R> {
    fn default() -> Self {
        Self { places: vec![None], len: 0 }
    }
}

impl<R> QueueTable<R> {
    #[inline(always)]
    pub fn get_mut(&mut self, key: QueueKey) -> Option<&mut R> {
        let place = self.find(key);
        self.places.get_mut(place)?.as_mut().map(|(_, reader)| &mut **reader)
    }

    pub fn insert(&mut self, key: QueueKey, reader: R) {
        self.len += 1;
        if self.len * 2 > self.places.len() {
            let larger = (0..self.places.len() * 2).map(|_| None).collect();
            let entries = std::mem::replace(&mut self.places, larger).into_iter().flatten();
            entries.for_each(|entry| self.put(entry));
        }
        self.put((key, Box::new(reader)));
    }

    pub fn remove(&mut self, key: QueueKey) -> Option<R> {
        let mut place = self.find(key);
        let (_, reader) = self.places[place].take()?;
        self.len -= 1;
        // The gap would hide those that had to go past this place.
        loop {
            place = self.wrap(place + 1);
            match self.places[place].take() {
                Some(entry) => self.put(entry),
                None => return Some(*reader),
            }
        }
    }

    fn put(&mut self, entry: (QueueKey, Box<R>)) {
        let place = self.find(entry.0);
        self.places[place] = Some(entry);
    }

    /// The place that has `key`, or the empty one where it would go.
    #[inline(always)]
    fn find(&self, key: QueueKey) -> usize {
        let mut place = self.wrap(key.hash());
        while matches!(self.places.get(place), Some(Some((other, _))) if *other != key) {
            place = self.wrap(place + 1);
        }
        place
    }

    #[inline(always)]
    fn wrap(&self, place: usize) -> usize {
        place & (self.places.len() - 1)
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
