//! Which of a CQ's completions belong to one life of a queue.
//!
//! A completion names a QP number and a counter, and both come again: the counter starts anew at a
//! RESET, and the number can pass to a new queue pair. libmlx5 removes the old completions then
//! (`__mlx5_cq_clean`), which needs the CQ's lock. We have none, and tell lives apart by where in
//! the CQ a completion is. Like libmlx5, we rely on the card having written its last one by the
//! time that a RESET or a destroy returns.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::CqRing;
use crate::backend::{Matcher, QueueKey};

/// A range of a CQ's completions, counted from its first.
pub(crate) struct Life {
    start: u64,
    end: AtomicU64,
}

impl Life {
    #[inline(always)]
    pub(super) fn covers(&self, number: u64) -> bool {
        number >= self.start && number < self.end.load(Acquire)
    }
}

/// Ends its life when it is dropped. Later completions are then never taken for that life's.
pub(super) struct Living {
    life: Arc<Life>,
    cq: Arc<CqRing>,
}

impl Living {
    /// The card must have written all completions of earlier lives.
    pub fn begin(cq: &Arc<CqRing>) -> Self {
        let life = Life { start: cq.written(), end: u64::MAX.into() };
        Self { life: Arc::new(life), cq: cq.clone() }
    }

    pub fn matcher(&self, key: QueueKey) -> Matcher {
        Matcher { key, life: Some(self.life.clone()), srq: None, held: None }
    }
}

impl Drop for Living {
    fn drop(&mut self) {
        self.life.end.store(self.cq.written(), Release);
    }
}
