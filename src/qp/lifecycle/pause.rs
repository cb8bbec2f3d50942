//! SQD and SQE: a send queue that is held, and its way back to RTS.

use std::thread;
use std::time::Duration;

use super::attrs::Settings;
use super::change::set;
use super::transition::Step;
use crate::error::{Error, ErrorKind, Result};
use crate::kinds::{QpState, TransportKind};
use crate::qp::Core;
use crate::wait::Deadline;

impl Core {
    pub(crate) fn pause(&mut self, settings: &Settings) -> Step {
        if self.quirks().flushes_on_sqd {
            let message = "irdma flushes both queues on entering SQD. To wait until sends are \
                done, use `wait_for_sends`";
            return Err(Error::new(ErrorKind::Unsupported, message).into());
        }
        self.plain_step(QpState::Sqd, settings)
    }

    pub(crate) fn wait_drained(&mut self, timeout: Duration) -> Result<()> {
        let deadline = Deadline::after(timeout);
        let mut pause = Duration::from_micros(50);
        loop {
            let draining = self.query()?.sq_draining != 0;
            let state = self.lifecycle.state;
            if state != QpState::Sqd {
                let message = format!("{self} left SQD for {state}; `refresh` gives it that type");
                return Err(Error::new(ErrorKind::Unconfirmed, message));
            }
            if !draining {
                return Ok(());
            }
            if deadline.passed() {
                let advice = "Check that the peer is alive and has receives posted, or give up \
                    with `into_error`";
                return Err(deadline.missed(format_args!("{self} did not drain")).and(advice));
            }
            thread::sleep(pause.min(deadline.remaining()));
            pause = (pause * 2).min(Duration::from_millis(5));
        }
    }

    pub(super) fn require_drained(&mut self) -> Step {
        if self.query_before_step()?.sq_draining != 0 && self.lifecycle.state == QpState::Sqd {
            let message = "its sends are still draining; call `wait_drained` first";
            return Err(Error::new(ErrorKind::Busy, message).into());
        }
        Ok(())
    }

    pub(super) fn resume(&mut self, settings: &Settings) -> Step {
        self.require_drained()?;
        self.plain_step(QpState::Rts, settings)?;
        if self.quirks().resume_needs_doorbell {
            self.queues.ring_doorbell();
        }
        Ok(())
    }

    /// The hardware enters SQE by itself, so the driver may still believe in RTS. `IBV_QP_CUR_STATE`
    /// corrects it. Drivers trust that value, and a wrong one corrupts the queue pair, so the state
    /// is queried just before.
    pub(super) fn leave_sqe(&mut self, settings: &Settings) -> Step {
        let (mut change, endpoint) = self.prepare(settings)?;
        let reported = self.query_before_step()?.qp_state;
        if self.lifecycle.state != QpState::Sqe {
            return Err(Error::new(ErrorKind::Unconfirmed, "it is no longer in SQE").into());
        }
        if !self.is(TransportKind::Rc) {
            set!(change, IBV_QP_CUR_STATE, cur_qp_state = reported);
        }
        self.commit(QpState::Rts, change, endpoint, settings)
    }
}
