//! RESET→INIT: a port, an address and new queues.

use super::attrs::Settings;
use super::transition::Step;
use crate::device::route::PKeyChoice;
use crate::kinds::{Access, QpState, TransportKind};
use crate::qp::{Core, QpInfo};
use crate::values::{Endpoint, Psn, QKey};

impl Core {
    pub(super) fn init(&mut self, mut settings: Settings) -> Step {
        // The queues are still open if a query reported RESET although no modify to RESET had
        // succeeded. The device may then still use their buffers, so reset it properly first.
        if self.queues.is_open() {
            self.reset()?;
        }
        let port = *settings.port.get_or_insert(self.addressing.device().port());
        settings.pkey.get_or_insert(PKeyChoice::Index(0));
        if self.is(TransportKind::Srd) {
            // Numbers are used again, and only the key tells this life from an earlier one.
            settings.qkey.get_or_insert_with(QKey::random);
        } else if self.is(TransportKind::Ud) {
            // Replies, multicast groups and rdma_cm rely on a key that all share.
            settings.qkey.get_or_insert(QKey::DEFAULT);
        } else {
            settings.access.get_or_insert(self.possible_access());
        }
        self.addressing.move_to(port, settings.gid_index)?;
        let (change, endpoint) = self.prepare(&settings)?;

        let configured @ QpInfo { initiator_depth, responder_depth, .. } =
            self.lifecycle.configured;
        self.lifecycle.agreed = QpInfo { mtu: endpoint.mtu, ..configured };
        self.addressing.set_endpoint(Endpoint {
            psn: Psn::random(),
            initiator_depth,
            responder_depth,
            ..endpoint
        });
        let limits = self.queues.send_limits();
        limits.set_max_message(self.addressing.max_message());
        // SRD has no read depth to agree on, so any number of reads may be outstanding.
        limits.read_depth = if endpoint.transport == TransportKind::Srd { u8::MAX } else { 0 };

        self.queues.open()?;
        let outcome = self.transition(QpState::Init, change);
        if self.lifecycle.state == QpState::Reset {
            self.queues.close();
        }
        outcome
    }

    pub(super) fn possible_access(&self) -> Access {
        match (self.is(TransportKind::Rc), self.addressing.device().info().atomics) {
            (true, true) => Access::all(),
            (true, false) => Access::WRITE | Access::READ,
            (false, _) => Access::WRITE,
        }
    }
}
