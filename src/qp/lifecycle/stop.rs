//! The steps that end traffic: into ERR, which flushes requests, and into RESET, which drops them.

use super::change::Change;
use super::transition::Step;
use crate::error::{Error, ErrorKind};
use crate::kinds::QpState;
use crate::qp::Core;

impl Core {
    /// Into ERR from any state but RESET.
    pub(crate) fn stop(&mut self) -> Step {
        let from = self.lifecycle.state;
        match self.observe() {
            // It failed by itself, so its flushes are not ones that the user asked for.
            Ok(QpState::Errored) => return self.confirm_failure(from),
            Ok(_) => {}
            Err(_) => self.lifecycle.state = from,
        }
        self.queues.signals().set_flush_requested(true);
        let stopped = self.transition(QpState::Errored, Change::default());
        if !matches!(self.lifecycle.state, QpState::Errored | QpState::Unknown) {
            self.queues.signals().set_flush_requested(false);
        }
        stopped
    }

    /// For a queue pair that is in ERR already. rxe flushes the receives that were posted after the
    /// failure only at another modify.
    fn confirm_failure(&mut self, from: QpState) -> Step {
        if self.quirks().late_receives_need_modify && self.queues.pending_receives() > 0 {
            let again = self.transition(QpState::Errored, Change::default());
            return if self.lifecycle.state == QpState::Errored { Ok(()) } else { again };
        }
        self.trace(from, QpState::Errored, &Change::default(), None);
        Ok(())
    }

    pub(crate) fn reset(&mut self) -> Step {
        let is_reset = self.lifecycle.state == QpState::Reset;
        if self.queues.holds_srq_receives() && !is_reset {
            let message = "it may have taken receives from its SRQ, which RESET would lose on some \
                devices. Call `into_error`, then `wait_flushed` on its receive CQ or let that CQ's \
                poller run";
            return Err(Error::new(ErrorKind::Busy, message).into());
        }
        let unpolled = self.queues.pending_sends() + self.queues.pending_receives();
        if self.quirks().reset_needs_empty_queues && unpolled > 0 {
            self.stop()?;
            let remedy = if self.quirks().may_never_flush {
                "call `wait_flushed` and try again. This card may give them back only when the \
                 queue pair is destroyed: then drop it and make another"
            } else {
                "call `wait_flushed` and try again, or drop it, which gives their memory back too"
            };
            let message = format!(
                "{unpolled} of its requests have no result yet, and a RESET now would corrupt this \
                 driver's record of them. It was moved to ERR: {remedy}"
            );
            return Err(Error::new(ErrorKind::Busy, message).into());
        }
        if self.quirks().reset_needs_error_first && !is_reset {
            self.transition(QpState::Errored, Change::default())?;
        }
        self.transition(QpState::Reset, Change::default())?;
        self.lifecycle.history.clear();
        Ok(())
    }
}
