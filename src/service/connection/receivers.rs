//! The tasks that wait for a message.

use std::collections::VecDeque;
use std::mem::take;
use std::task::Waker;

use crate::service::wakers::{Deferred, Sleeper};

#[derive(Default)]
pub(super) struct Receivers {
    /// By rising ticket.
    waiting: VecDeque<(u64, Sleeper)>,
    /// One for each message that came, until its task has looked.
    woken: VecDeque<(u64, Sleeper)>,
    /// Of the task that left last, which mostly waits again at once.
    spare: Sleeper,
    next_ticket: u64,
}

impl Receivers {
    #[inline]
    pub fn wake_one(&mut self, deferred: &mut Deferred) {
        if let Some((ticket, mut sleeper)) = self.waiting.pop_front() {
            sleeper.wake(deferred);
            self.woken.push_back((ticket, sleeper));
        }
    }

    pub fn wake_up_to(&mut self, count: usize, deferred: &mut Deferred) {
        (0..count.min(self.waiting.len())).for_each(|_| self.wake_one(deferred));
    }

    /// Puts a task in line, where it keeps the place of its `ticket`. Gives the ticket.
    #[inline]
    pub fn wait(&mut self, ticket: Option<u64>, waker: &Waker, deferred: &mut Deferred) -> u64 {
        let Some(ticket) = ticket else {
            let sleeper = self.reuse(waker, deferred);
            self.next_ticket += 1;
            self.waiting.push_back((self.next_ticket, sleeper));
            // Every waiter may be woken, and the driver should not allocate then.
            self.woken.reserve(self.waiting.len());
            return self.next_ticket;
        };
        match self.place_of(ticket) {
            Ok(place) => self.waiting[place].1.remember(waker, deferred),
            Err(place) => {
                self.leave(ticket, deferred);
                let sleeper = self.reuse(waker, deferred);
                self.waiting.insert(place, (ticket, sleeper));
            }
        }
        ticket
    }

    #[inline]
    fn reuse(&mut self, waker: &Waker, deferred: &mut Deferred) -> Sleeper {
        self.spare.remember(waker, deferred);
        take(&mut self.spare)
    }

    /// True if the task had been woken.
    #[inline]
    pub fn leave(&mut self, ticket: u64, deferred: &mut Deferred) -> bool {
        if let Some(place) = self.woken.iter().position(|(woken, _)| *woken == ticket) {
            // Waking has taken a foreign waker out of it.
            self.spare = self.woken.swap_remove_front(place).unwrap_or_default().1;
            return true;
        }
        let entry = self.place_of(ticket).ok().and_then(|place| self.waiting.remove(place));
        entry.unwrap_or_default().1.forget(deferred);
        false
    }

    #[inline]
    fn place_of(&self, ticket: u64) -> Result<usize, usize> {
        if self.waiting.front().is_none_or(|(first, _)| *first > ticket) {
            return Err(0);
        }
        self.waiting.binary_search_by_key(&ticket, |(ticket, _)| *ticket)
    }

    pub fn wake_all(&mut self, deferred: &mut Deferred) {
        take(self).waiting.into_iter().for_each(|(_, mut sleeper)| sleeper.wake_once(deferred));
    }
}
