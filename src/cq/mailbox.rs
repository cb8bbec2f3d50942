//! How queue pairs, on any thread, tell a CQ's poller of their coming and going.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::reader::{Reader, ReaderId};
use super::teardown::Remains;
use crate::backend::{Cqe, QueueKey};
use crate::wait::lock;

/// The poller claims a queue from here at its first completion. So a queue pair that comes and goes
/// without traffic costs the poller nothing, and leaves nothing behind.
#[derive(Default)]
pub(super) struct Mailbox {
    /// Nothing may be dropped under this lock, since a dropped queue pair comes back here.
    unclaimed: Mutex<Unclaimed>,
    has_remains: AtomicBool,
    has_had_readers: AtomicBool,
}

#[derive(Default)]
struct Unclaimed {
    /// On mlx5's own queues, the lives of one queue have the same key.
    readers: HashMap<QueueKey, Vec<Reader>>,
    raw_qps: HashSet<u32>,
    remains: Vec<Remains>,
}

impl Mailbox {
    pub fn add_reader(&self, reader: Reader) {
        self.has_had_readers.store(true, Release);
        let mut unclaimed = lock(&self.unclaimed);
        unclaimed
            .readers
            .entry(reader.id().key)
            .or_insert_with(|| Vec::with_capacity(1))
            .push(reader);
    }

    pub fn add_raw_qp(&self, qp_num: u32) {
        lock(&self.unclaimed).raw_qps.insert(qp_num);
    }

    /// The reader for `cqe`, if the poller does not have it yet.
    pub fn claim(&self, cqe: &impl Cqe) -> Option<Reader> {
        self.take_reader(cqe.queue(), |reader| cqe.belongs_to(reader.matcher()))
    }

    pub fn remove_reader(&self, id: ReaderId) -> Option<Reader> {
        self.take_reader(id.key, |reader| reader.id() == id)
    }

    fn take_reader(&self, key: QueueKey, is_wanted: impl Fn(&Reader) -> bool) -> Option<Reader> {
        let readers = &mut lock(&self.unclaimed).readers;
        let lives = readers.get_mut(&key)?;
        let reader = lives.remove(lives.iter().position(is_wanted)?);
        if lives.is_empty() {
            readers.remove(&key);
        }
        Some(reader)
    }

    /// False if it was not here.
    pub fn remove_raw_qp(&self, qp_num: u32) -> bool {
        lock(&self.unclaimed).raw_qps.remove(&qp_num)
    }

    /// False while every completion is a raw one.
    #[inline]
    pub fn has_had_readers(&self) -> bool {
        self.has_had_readers.load(Acquire)
    }

    pub fn leave(&self, remains: Remains) {
        let mut unclaimed = lock(&self.unclaimed);
        unclaimed.remains.push(remains);
        self.has_remains.store(true, Release);
    }

    #[inline]
    pub fn has_remains(&self) -> bool {
        self.has_remains.load(Acquire)
    }

    pub fn take_remains(&self) -> Vec<Remains> {
        if !self.has_remains() {
            return Vec::new();
        }
        let mut unclaimed = lock(&self.unclaimed);
        self.has_remains.store(false, Relaxed);
        std::mem::take(&mut unclaimed.remains)
    }
}
