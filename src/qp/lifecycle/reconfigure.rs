//! Changing attributes within INIT, RTS or SQD.

use super::attrs::Settings;
use super::transition::Step;
use crate::device::route::PKeyChoice;
use crate::error::Result;
use crate::kinds::QpState;
use crate::qp::Core;

impl Core {
    pub(super) fn reconfigure(&mut self, state: QpState, mut settings: Settings) -> Step {
        if state == QpState::Sqd {
            self.require_drained()?;
        }
        let before = self.addressing.clone();
        let relocated = self.relocate(&mut settings).map_err(Into::into);
        let outcome = relocated.and_then(|()| self.plain_step(state, &settings));
        if outcome.is_err() {
            self.addressing = before;
        } else if state == QpState::Init {
            self.lifecycle.agreed.mtu = self.addressing.endpoint().mtu;
        }
        self.queues.send_limits().set_max_message(self.addressing.max_message());
        outcome
    }

    fn relocate(&mut self, settings: &mut Settings) -> Result<()> {
        let port = settings.port.unwrap_or(self.addressing.port());
        if port != self.addressing.port() {
            // The old index may name another partition there.
            settings.pkey.get_or_insert(PKeyChoice::Value(self.addressing.endpoint().pkey));
        } else if settings.gid_index.is_none() {
            return Ok(());
        }
        self.addressing.move_to(port, settings.gid_index)
    }
}
