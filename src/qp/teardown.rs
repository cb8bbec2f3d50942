//! Dropping a queue pair, which may have to outlive its owner until its CQs are drained.
//! `cq/teardown` has the stages that it then goes through.
#![allow(unsafe_code)]

use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use super::core::Core;
use crate::cq::AwaitsDrain;
use crate::device::OrphanedCompletion;
use crate::wait::lock;

/// The user's hold on a `Core`.
pub(crate) struct OwnedCore(ManuallyDrop<Box<Core>>);

impl From<Box<Core>> for OwnedCore {
    fn from(core: Box<Core>) -> Self {
        Self(ManuallyDrop::new(core))
    }
}

impl Deref for OwnedCore {
    type Target = Core;

    #[inline]
    fn deref(&self) -> &Core {
        &self.0
    }
}

impl DerefMut for OwnedCore {
    #[inline]
    fn deref_mut(&mut self) -> &mut Core {
        &mut self.0
    }
}

impl Drop for OwnedCore {
    fn drop(&mut self) {
        // A forked child leaves its parent's queue pair alone.
        if !self.queues.is_usable() {
            return;
        }
        // SAFETY: the field is not used again.
        let mut core = unsafe { ManuallyDrop::take(&mut self.0) };
        let habits = core.addressing.device().teardown_habits();
        let must_drain =
            habits.must_drain(core.queues.is_open(), core.queues.may_have_completions());
        if must_drain || core.queues.holds_srq_receives() {
            let is_stopped = !core.queues.is_open() || core.stop().is_ok();
            let may_receive = !is_stopped && core.queues.holds_srq_receives();
            if may_receive && habits.orphans == OrphanedCompletion::ReadsFreedMemory {
                // A completion could come at any time, and nothing would show that none can.
                mem::forget(core);
            } else if is_stopped || must_drain {
                destroy_after_drain(core);
            }
        } else if core.queues.has_windows() {
            // A bind may be in flight, and its window is about to be freed.
            let _ = core.stop();
        }
    }
}

/// A dropped queue pair in ERR, with the number of CQs that are not drained of it yet.
#[derive(Default)]
struct Doomed(Mutex<Option<(Box<Core>, usize)>>);

/// Gives it to the pollers of its CQs. The last to finish destroys it.
fn destroy_after_drain(mut core: Box<Core>) {
    let doomed = Arc::<Doomed>::default();
    let drains = core.queues.drains(&(doomed.clone() as Arc<dyn AwaitsDrain>));
    if !drains.is_empty() {
        *lock(&doomed.0) = Some((core, drains.len()));
    }
    drains.into_iter().for_each(|(cq, stopped)| cq.drain(stopped));
}

impl AwaitsDrain for Doomed {
    fn drained(&self) {
        let is_last = |(_, cqs_left): &mut (Box<Core>, usize)| {
            *cqs_left -= 1;
            *cqs_left == 0
        };
        let core = lock(&self.0).take_if(is_last);
        drop(core);
    }
}

impl Drop for Doomed {
    /// A CQ has not let it go, so its completions may still come there.
    fn drop(&mut self) {
        mem::forget(lock(&self.0).take());
    }
}
