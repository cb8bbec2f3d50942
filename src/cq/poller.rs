//! The one poll: fetching completions, and giving teardowns their turn in between.

use std::thread;
use std::time::Duration;

use super::Shared;
use super::completion::Completion;
use super::router::Router;
use super::teardown::{TICK, TeardownHabits, Teardowns};
use crate::backend::{Source, with_first};
use crate::error::{Error, Result};
use crate::sys::Errno;
use crate::wait::Deadline;

/// How long one poll spends on teardowns that bring no results, such as destroying queue pairs.
const TEARDOWN_TIME: Duration = Duration::from_micros(200);

/// A teardown takes up to so many polls of the device once its flush has ended.
const POLLS_OF_A_TEARDOWN: u32 = 3;

pub(super) struct Poller {
    pub source: Source,
    pub router: Router,
    teardowns: Teardowns,
    /// Whether `teardowns` has any, at the price of one load.
    has_teardowns: bool,
}

impl Poller {
    pub fn new(source: Source, habits: TeardownHabits) -> Self {
        let teardowns = Teardowns::new(habits);
        Self { source, router: Router::default(), teardowns, has_teardowns: false }
    }

    /// Inlined into the caller, a result stays in registers, and what is not read of it costs
    /// nothing. That halves the instructions of a poll.
    #[inline(always)]
    pub fn poll(&mut self, cq: &Shared) -> Result<Option<Completion>> {
        loop {
            if self.router.backlog.is_empty() {
                let router = &mut self.router;
                if let Some(done) = with_first!(&mut self.source, |cqe| router.route_success(cqe)) {
                    return Ok(Some(done));
                }
            }
            if self.source.is_empty() && self.backlog_len() == 0 {
                if !self.fetch_more(cq)? {
                    return Ok(None);
                }
            } else {
                cq.check_process()?;
                if let Some(done) = self.next_unusual(cq) {
                    return Ok(Some(done));
                }
            }
        }
    }

    #[inline(never)]
    fn fetch_more(&mut self, cq: &Shared) -> Result<bool> {
        cq.check_process()?;
        self.refill(cq)
    }

    /// One step on what is neither a plain success nor a fetch.
    #[inline(never)]
    fn next_unusual(&mut self, cq: &Shared) -> Option<Completion> {
        if !self.router.backlog.is_empty() {
            self.router.backlog.pop_front()
        } else if self.source.is_empty() {
            self.router.raw.next_result()
        } else {
            self.route_first(cq)
        }
    }

    #[inline]
    fn route_first(&mut self, cq: &Shared) -> Option<Completion> {
        with_first!(&mut self.source, |cqe| self.router.route(cqe, cq))
    }

    /// Only with no fetched completion left. False if it found nothing.
    #[inline]
    pub fn refill(&mut self, cq: &Shared) -> Result<bool> {
        if self.has_teardowns || cq.mailbox.has_remains() || cq.qp_numbers.may_have_orphans() {
            let found = self.refill_with_teardowns(cq);
            self.has_teardowns = !self.teardowns.is_empty();
            return found;
        }
        let fetched = self.source.fetch(&cq.handle, Source::BATCH);
        Ok(fetched.map_err(|errno| self.poll_failed(errno))? > 0)
    }

    #[cold]
    fn refill_with_teardowns(&mut self, cq: &Shared) -> Result<bool> {
        let time = Deadline::after(TEARDOWN_TIME);
        let results = self.router.backlog.len();
        // A busy CQ is never seen empty below.
        self.teardowns.advance(cq, &mut self.router, || time.passed());
        for polls in 1.. {
            if self.router.backlog.len() > results {
                return Ok(true);
            }
            self.teardowns.look(cq, &mut self.router);
            let (fetched, orphans) = self.fetch_past_orphans(cq);
            self.teardowns.note_poll(fetched, orphans);
            if fetched.map_err(|errno| self.poll_failed(errno))? > 0 {
                return Ok(true);
            }
            let has_moved = self.teardowns.advance(cq, &mut self.router, || time.passed());
            if !has_moved || polls >= POLLS_OF_A_TEARDOWN && time.passed() {
                break;
            }
        }
        if cq.mailbox.has_remains() {
            cq.notifier.wake();
        }
        self.teardowns.tick().inspect(|&tick| cq.notifier.wake_after(tick));
        Ok(self.router.backlog.len() > results)
    }

    /// Each completion of a destroyed queue pair fails one poll, which removes it. This also gives
    /// their number.
    fn fetch_past_orphans(&mut self, cq: &Shared) -> (Result<usize, Errno>, u64) {
        if !cq.qp_numbers.may_have_orphans() {
            return (self.source.fetch(&cq.handle, Source::BATCH), 0);
        }
        // libefa does not tell of a failure that comes after a completion.
        let most = if self.teardowns.counts_orphans() { 1 } else { Source::BATCH };
        let _table = cq.qp_numbers.lock_table();
        let mut fetched = Ok(0);
        for orphans in 0..=u64::from(cq.capacity.entries()) {
            fetched = self.source.fetch(&cq.handle, most);
            if fetched.is_ok() {
                return (fetched, orphans);
            }
        }
        (fetched, 0)
    }

    #[cold]
    fn poll_failed(&mut self, errno: Errno) -> Error {
        self.router.poll_has_failed = true;
        Error::os("poll the CQ", errno)
    }

    /// How long a sleep may last, if there is work that no event will announce.
    pub fn tick(&self) -> Option<Duration> {
        self.teardowns.tick()
    }

    #[inline]
    pub fn backlog_len(&self) -> usize {
        self.router.backlog.len() + self.router.raw.len()
    }

    fn route_all_fetched(&mut self, cq: &Shared) {
        while !self.source.is_empty() && !cq.process.is_ancestor() {
            let done = self.route_first(cq);
            self.router.backlog.extend(done);
        }
    }

    /// Moves what the CQ has now into the backlogs, which frees the slots, or until `enough`.
    pub fn absorb(&mut self, cq: &Shared, enough: impl Fn(&Router) -> bool) -> Result<()> {
        // Other threads may keep the CQ full.
        let most = self.backlog_len() + cq.capacity.entries() as usize;
        loop {
            self.route_all_fetched(cq);
            if enough(&self.router) || self.backlog_len() > most || !self.refill(cq)? {
                return Ok(());
            }
        }
    }

    pub fn habits(&self) -> TeardownHabits {
        self.teardowns.habits()
    }

    pub fn abandon(&mut self, cq: &Shared) {
        self.teardowns.abandon(cq);
    }

    /// For a CQ whose results nobody can take any more: drops those, and ends its teardowns.
    pub fn finish_teardowns(&mut self, cq: &Shared) {
        loop {
            self.route_all_fetched(cq);
            self.router.backlog.clear();
            self.router.raw.clear();
            if !self.teardowns.is_busy() && !cq.mailbox.has_remains() {
                return self.teardowns.end(cq);
            }
            let found = self.refill_with_teardowns(cq);
            if !found.unwrap_or(false) && self.teardowns.is_flushing() {
                thread::sleep(TICK / 2);
            }
        }
    }
}
