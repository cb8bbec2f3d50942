//! Waiting for completions.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::teardown::TICK;
use super::{Completion, Cq};
use crate::error::{Error, Result};
use crate::wait::{Deadline, sleep_on};

/// How often a sleeper looks for flushes, on a device that raises no event for those.
const FLUSH_TICK: Duration = Duration::from_millis(20);

impl Cq {
    /// Waits for the next result. It first polls for the configured
    /// [spin](crate::CqConfig::spin) time, and then sleeps without using the CPU.
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if no result came,
    /// [`Interrupted`](crate::ErrorKind::Interrupted) after [`interrupt`](crate::CqHandle::interrupt),
    /// or as [`poll`](Self::poll). A request that failed is no error here: it is a [`Completion`]
    /// like any other.
    pub fn wait(&mut self, timeout: Duration) -> Result<Completion> {
        // First, or a busy CQ could never be interrupted.
        self.check_interrupt()?;
        if let Some(done) = self.poll()? {
            return Ok(done);
        }
        let deadline = Deadline::after(timeout);
        self.wait_until(deadline, Self::poll)?.ok_or_else(|| {
            deadline.missed("no completion came").and(
                "If one was due, check that the peer has a receive posted, that both sides used \
                 each other's current endpoint, and that the last send was signaled",
            )
        })
    }

    /// Awaits the next result.
    ///
    /// It is safe to cancel, because a result leaves the CQ only at the moment when this returns.
    /// So `tokio::time::timeout` and `select!` lose nothing. The CQ, and even the future, may move
    /// from one runtime to another.
    ///
    /// # Panics
    /// As tokio does, if the runtime was built without its I/O or time driver.
    #[cfg(feature = "tokio")]
    pub async fn next(&mut self) -> Result<Completion> {
        // A busy CQ must not starve the other tasks.
        tokio::task::coop::consume_budget().await;
        loop {
            if let Some(done) = self.poll()? {
                return Ok(done);
            }
            self.arm()?;
            if let Some(done) = self.poll()? {
                return Ok(done);
            }
            let tick = self.tick();
            let notifier = &self.handle.0.notifier;
            notifier.check_stall()?;
            let count = if notifier.channel.is_some() { 2 } else { 1 };
            self.reactor.sleep(&notifier.fds()[..count], tick).await?;
        }
    }

    /// Asks that the next completion wake the CQ's [channel](crate::CompletionChannel). This lasts
    /// for one wake-up. [`wait`](Self::wait) arms the CQ by itself.
    ///
    /// Poll until the CQ is empty *after* this call. A completion that arrived just before it
    /// wakes nobody.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self) -> Result<()> {
        self.request_event(false)
    }

    /// Like [`arm`](Self::arm), but only a failure or a received message that its sender marked as
    /// [solicited](crate::Request::solicited) wakes the channel.
    pub fn arm_solicited(&mut self) -> Result<()> {
        self.request_event(true)
    }

    fn request_event(&mut self, solicited_only: bool) -> Result<()> {
        let shared = &self.handle.0;
        shared.device.require_usable()?;
        shared.notifier.clear()?;
        self.tick().inspect(|&tick| shared.notifier.wake_after(tick));
        let solicited_only = solicited_only && !shared.device.quirks().refuses_solicited;
        let has_channel = shared.notifier.channel.is_some();
        let source = &mut self.poller.source;
        let armed = if has_channel { source.arm(&shared.handle, solicited_only) } else { Ok(()) };
        armed.map_err(|errno| Error::os("arm the CQ", errno))
    }

    /// How long a sleep may last, if something can happen that does not end it.
    fn tick(&self) -> Option<Duration> {
        let shared = &self.handle.0;
        if shared.notifier.channel.is_none() {
            return Some(TICK);
        }
        let flushes = shared.device.quirks().flushes_without_event.then_some(FLUSH_TICK);
        flushes.into_iter().chain(self.poller.tick()).min()
    }

    /// Waits until `is_done`, and keeps all results for later polls. False if the time ran out.
    pub(crate) fn absorb_until(
        &mut self,
        deadline: Deadline,
        is_done: impl Fn() -> bool,
    ) -> Result<bool> {
        self.handle.device().require_usable()?;
        let done = self.wait_until(deadline, |cq| {
            cq.poller.absorb(&cq.handle.0, |_| false)?;
            Ok(is_done().then_some(()))
        });
        // The wait has read the channel's event, and left the results behind.
        if self.poller.backlog_len() > 0 {
            self.handle.0.notifier.wake();
        }
        Ok(done?.is_some())
    }

    pub(crate) fn check_interrupt(&self) -> Result<()> {
        self.handle.0.notifier.check_interrupt()
    }

    /// `ready` must poll the CQ until it is empty before it gives `None`.
    fn wait_until<T>(
        &mut self,
        deadline: Deadline,
        ready: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.wait_beside(deadline, None, ready)
    }

    /// The same, and a sleep also ends when `other` is readable.
    pub(crate) fn wait_beside<T>(
        &mut self,
        deadline: Deadline,
        other: Option<BorrowedFd<'_>>,
        mut ready: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let spinning = Deadline::after(self.spin);
        loop {
            let found = ready(self)?;
            if found.is_some() {
                return Ok(found);
            }
            self.handle.0.notifier.check_stall()?;
            self.check_interrupt()?;
            if deadline.passed() {
                return Ok(None);
            }
            if !spinning.passed() {
                std::hint::spin_loop();
                continue;
            }
            self.arm()?;
            if let Some(found) = ready(self)? {
                return Ok(Some(found));
            }
            self.handle.0.notifier.check_stall()?;
            self.check_interrupt()?;
            let time = deadline.remaining().min(self.tick().unwrap_or(Duration::MAX));
            let [first, second] = self.handle.0.notifier.fds();
            sleep_on([first, second, other.unwrap_or(first)], time)?;
        }
    }
}
