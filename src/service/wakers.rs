//! Waking tasks, without running the user's code under a lock.
//!
//! A waker can do anything: it can panic, use the connection, or own the task and drop it. Those of
//! tokio's own tasks only put the task in a queue, so they are woken at once and kept, which spares
//! a busy task two atomic operations for each wait. All others are woken once the lock is free.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

/// The address of the functions behind the wakers of tokio's tasks.
static OF_A_TASK: AtomicUsize = AtomicUsize::new(0);

fn functions_of(waker: &Waker) -> usize {
    std::ptr::from_ref(waker.vtable()).addr()
}

/// `waker` is that of a task which tokio has spawned.
pub(super) fn learn_from_task(waker: &Waker) {
    OF_A_TASK.store(functions_of(waker), Relaxed);
}

/// Whoever waits for one thing.
#[derive(Default)]
pub(super) enum Sleeper {
    #[default]
    Nobody,
    Task(Waker),
    Foreign(Waker),
}

impl Sleeper {
    #[inline]
    pub fn remember(&mut self, waker: &Waker, deferred: &mut Deferred) {
        if !matches!(self, Self::Task(known) if known.will_wake(waker)) {
            self.replace(waker, deferred);
        }
    }

    fn replace(&mut self, waker: &Waker, deferred: &mut Deferred) {
        if matches!(self, Self::Foreign(known) if known.will_wake(waker)) {
            return;
        }
        self.forget(deferred);
        let is_task = functions_of(waker) == OF_A_TASK.load(Relaxed);
        *self = if is_task { Self::Task(waker.clone()) } else { Self::Foreign(waker.clone()) };
    }

    /// A task's waker stays, for its next wait.
    #[inline]
    pub fn wake(&mut self, deferred: &mut Deferred) {
        match self {
            Self::Task(waker) => waker.wake_by_ref(),
            _ => self.forget(deferred),
        }
    }

    #[inline]
    pub fn wake_once(&mut self, deferred: &mut Deferred) {
        match take(self) {
            Self::Nobody => {}
            Self::Task(waker) => waker.wake(),
            Self::Foreign(waker) => deferred.wake(waker),
        }
    }

    /// Dropping a foreign waker runs its code too, so it gets a wake that it does not need.
    #[inline]
    pub fn forget(&mut self, deferred: &mut Deferred) {
        if let Self::Foreign(waker) = take(self) {
            deferred.wake(waker);
        }
    }
}

/// What is to be done when a link's lock is released.
#[derive(Default)]
pub(super) struct Deferred {
    /// Whether there is anything.
    pub is_due: bool,
    pub wakers: VecDeque<Waker>,
    pub has_changed: bool,
    pub is_ready: bool,
}

impl Deferred {
    #[inline(never)]
    fn wake(&mut self, waker: Waker) {
        self.wakers.push_back(waker);
        self.is_due = true;
    }
}
