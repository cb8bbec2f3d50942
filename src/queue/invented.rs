//! Completions for tests that have no device.
#![allow(unsafe_code)]

use crate::backend::{Arrival, Cqe, Matcher, Position, QueueKey};

pub(super) struct Invented(pub Position);

// SAFETY: with no device, no value is in use.
unsafe impl Cqe for Invented {
    fn queue(&self) -> QueueKey {
        QueueKey::new(0, 0)
    }

    fn belongs_to(&self, _: &Matcher) -> bool {
        true
    }

    fn position(&self, _: &Matcher) -> Option<Position> {
        Some(self.0)
    }

    fn is_success(&self) -> bool {
        true
    }

    fn failure(&self) -> (u32, u32) {
        (0, 0)
    }

    fn arrival(&self) -> Arrival {
        Arrival::default()
    }

    unsafe fn spend(self, _: &Matcher) {}

    fn skip(self) {}
}

pub(super) fn of_id(id: u64) -> Invented {
    Invented(Position::Id(id))
}

pub(super) fn matcher() -> Matcher {
    Matcher::by_id(0, 0)
}
