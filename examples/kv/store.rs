//! The server's table, within a budget of memory.

use std::collections::HashMap;

/// About what the table spends on an entry, so that empty values are not free.
const OVERHEAD: usize = 64;

pub struct Store {
    values: HashMap<Vec<u8>, Vec<u8>>,
    free: usize,
}

impl Store {
    pub fn new(budget: usize) -> Self {
        Self { values: HashMap::new(), free: budget }
    }

    pub fn keys(&self) -> usize {
        self.values.len()
    }

    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.values.get(key).map(Vec::as_slice)
    }

    /// False if there is no room. The old value then stays.
    pub fn put(&mut self, key: &[u8], value: &[u8]) -> bool {
        let cost = |value: &[u8]| OVERHEAD + key.len() + value.len();
        let room: usize = self.free + self.get(key).map_or(0, cost);
        let Some(left) = room.checked_sub(cost(value)) else { return false };
        self.values.insert(key.into(), value.into());
        self.free = left;
        true
    }
}
