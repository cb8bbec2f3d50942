//! Waiting until a queue pair's requests have their results.

use std::time::Duration;

use super::core::Core;
use crate::cq::{Cq, CqHandle};
use crate::error::{Error, Result};
use crate::kinds::{Errored, Initialized, Is, QpState, Rts, State, Transport};
use crate::qp::Qp;
use crate::wait::Deadline;

/// # Waiting for results
impl<S: State, T: Transport> Qp<S, T> {
    /// How many requests of the send queue have not been polled.
    pub fn pending_sends(&self) -> usize {
        self.core.queues.pending_sends()
    }

    /// How many receives have not been polled. With an SRQ it is 0.
    pub fn pending_receives(&self) -> usize {
        self.core.queues.pending_receives()
    }

    /// Makes sure that [unsignaled](crate::Request::unsignaled) requests at the end of the queue
    /// get their results. It posts a signaled write of no bytes behind them, whose completion
    /// stands for theirs. If there are no such requests, it does nothing.
    ///
    /// [`wait_for_sends`](Self::wait_for_sends) and [`wait_polled`](Self::wait_polled) call this
    /// for you.
    pub fn signal_sends(&mut self) -> Result<()>
    where
        S: Is<Rts>,
    {
        self.core.queues.signal_sends()
    }

    /// Waits until every request of the send queue has its result, on any device.
    ///
    /// No result is consumed: those of all queue pairs stay in `cq`, to be polled. If another
    /// thread has the CQ, use [`wait_polled`](Self::wait_polled).
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut), or if `cq` is not the CQ of the sends.
    pub fn wait_for_sends(&mut self, cq: &mut Cq, timeout: Duration) -> Result<()>
    where
        S: Is<Rts>,
    {
        self.signal_sends()?;
        self.core.poll_until_idle(cq, Deadline::after(timeout), false)
    }

    /// In ERR, waits until every request that completes on `cq` has its result. That includes the
    /// receives that it had taken from an SRQ. With two CQs, call it for each.
    ///
    /// No result is consumed: those of all queue pairs stay in `cq`, to be polled. If another
    /// thread has the CQ, use [`wait_polled`](Self::wait_polled).
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if a request was not flushed.
    /// [`into_reset`](Self::into_reset) then gives back whatever is left. Two drivers are known to
    /// cause this, both for a request that was posted after the queue pair had failed. rxe flushes
    /// such a receive on [`into_error`](Self::into_error), but not on `refresh`. irdma never flushes
    /// one that was posted before the first failed completion was polled.
    pub fn wait_flushed(&mut self, cq: &mut Cq, timeout: Duration) -> Result<()>
    where
        S: Is<Errored>,
    {
        self.core.poll_until_idle(cq, Deadline::after(timeout), true)
    }

    /// Waits until another thread has polled the result of every request of the send queue. Once
    /// the queue pair is known to be in ERR, it waits for the flushed receives too.
    ///
    /// This is [`wait_for_sends`](Self::wait_for_sends) and [`wait_flushed`](Self::wait_flushed) for
    /// a thread that does not have the CQ. It costs the polling thread nothing, because this one
    /// looks at the queues' counters between short sleeps. It therefore returns a little late, by
    /// about an eighth of the time that it waited and by at most 10 ms.
    ///
    /// ```
    /// # use qpair::*;
    /// # use std::time::Duration;
    /// # let device = Device::open_default()?;
    /// # let pd = device.alloc_pd()?;
    /// # let mut cq = device.create_cq(64)?;
    /// # let qp = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
    /// # let itself = qp.endpoint();
    /// # let mut qp = qp.into_rtr(&itself)?.into_rts()?;
    /// # let target = pd.expose(Allocation::new(8)?, Access::WRITE)?;
    /// let timeout = Duration::from_secs(10);
    /// let poller = std::thread::spawn(move || cq.wait(timeout));
    ///
    /// qp.post_write(1, b"hello", target.remote())?;
    /// qp.wait_polled(timeout)?;
    /// assert_eq!(qp.pending_sends(), 0);
    /// # poller.join().unwrap()?.result()?;
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut), also if no thread polls the CQ.
    pub fn wait_polled(&mut self, timeout: Duration) -> Result<()>
    where
        S: Initialized,
    {
        let core = &mut *self.core;
        let deadline = Deadline::after(timeout);
        core.addressing.device().require_usable()?;
        let with_receives = core.lifecycle.state() == QpState::Errored;
        if core.lifecycle.state() == QpState::Rts {
            core.queues.signal_sends()?;
        }
        let left = || core.left_on(|_| true, with_receives);
        if deadline.nap_until(|| left() == (0, 0)) {
            return Ok(());
        }
        Err(core.not_idle(deadline, left()).and("Check that another thread is polling its CQ"))
    }
}

impl Core {
    /// How many sends and receives have no result yet, on the CQs that `counts` picks.
    pub(super) fn left_on(
        &self,
        counts: impl Fn(&CqHandle) -> bool,
        with_receives: bool,
    ) -> (usize, usize) {
        let queues = &self.queues;
        let receives = queues.pending_receives() + usize::from(queues.holds_srq_receives());
        (
            if counts(queues.send_cq()) { queues.pending_sends() } else { 0 },
            if with_receives && counts(queues.recv_cq()) { receives } else { 0 },
        )
    }

    pub(super) fn require_own(&self, cq: &Cq, with_receives: bool) -> Result<()> {
        if cq.id() == self.queues.send_cq().id()
            || (with_receives && cq.id() == self.queues.recv_cq().id())
        {
            return Ok(());
        }
        Err(Error::invalid(format!("those requests of {self} do not complete on {cq:?}")))
    }

    fn poll_until_idle(&self, cq: &mut Cq, deadline: Deadline, with_receives: bool) -> Result<()> {
        self.require_own(cq, with_receives)?;
        let id = cq.id();
        let left = || self.left_on(|cq| cq.id() == id, with_receives);
        if cq.absorb_until(deadline, || left() == (0, 0))? {
            return Ok(());
        }
        Err(self.not_idle(deadline, left()))
    }

    fn not_idle(&self, deadline: Deadline, (sends, receives): (usize, usize)) -> Error {
        let what = format!("{sends} sends and {receives} receives of {self} got no result");
        let remedy = if self.quirks().reset_needs_empty_queues {
            "Dropping the QP gives their memory back"
        } else {
            "`into_reset` or dropping the QP gives their memory back"
        };
        let error = deadline.missed(what);
        if self.lifecycle.state() == QpState::Rts {
            return error.and("Check that the peer has posted its receives").and(remedy);
        }
        error.and(remedy)
    }
}
