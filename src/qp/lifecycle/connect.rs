//! INIT→RTR→RTS: agreeing with a peer.

use std::net::SocketAddr;

use super::attrs::Settings;
use super::change::set;
use super::transition::Step;
use crate::device::route::ResolvedPath;
use crate::device::socket::socket_elsewhere;
use crate::error::{Error, ErrorKind, FailedPath, Result};
use crate::kinds::{Access, QpState, TransportKind};
use crate::qp::{Core, srd};
use crate::values::{AckTimeout, Endpoint, GidType, Mtu, Psn, RetryCount, RnrRetry, RnrTimer};

/// 537 ms: a dead peer shows after about four seconds, and a busy soft-RoCE host has time to answer.
pub(super) const DEFAULT_TIMEOUT: AckTimeout = AckTimeout(17);
/// 640 µs.
const DEFAULT_RNR_TIMER: RnrTimer = RnrTimer(12);
/// Not 7, which rxe takes for "without end".
pub(crate) const DEFAULT_RETRIES: RetryCount = RetryCount(6);

/// What the step to RTR must know of the peer. It comes from the peer's endpoint, or from rdma_cm.
pub(crate) struct Link {
    pub route: ResolvedPath,
    pub mtu: Mtu,
    pub qp_num: u32,
    pub psn: Psn,
    /// This depth and the next are the peer's, so its initiator depth bounds our responder depth.
    pub initiator_depth: u8,
    pub responder_depth: u8,
    pub accepts_writes: bool,
    pub accepts_reads: bool,
    /// Rights beyond `Access` that rdma_cm asks for.
    pub extra_access: u32,
}

impl Link {
    /// The addresses to show in a "retries exceeded" error.
    fn describe(&self, mtu: Mtu, socket: Option<SocketAddr>) -> FailedPath {
        let ResolvedPath { path, source } = &self.route;
        FailedPath {
            from: source.gid.octets().into(),
            to: path.grh.dgid.octets().into(),
            lid: if path.is_global == 0 { path.dlid } else { 0 },
            mtu_log2: mtu.bytes().ilog2() as u8,
            is_ethernet: source.gid_type != GidType::InfiniBand,
            len: 0,
            longest_delivered: None,
            socket: socket.and_then(|socket| socket_elsewhere(socket, source)),
        }
    }
}

impl Core {
    pub(crate) fn link_to(&mut self, peer: &Endpoint, settings: &Settings) -> Result<Link> {
        let (_, ours) = self.prepare(settings)?;
        Ok(Link {
            route: self.addressing.path_to(&ours, peer)?,
            mtu: peer.mtu.min(ours.mtu),
            qp_num: peer.qp_num,
            psn: peer.psn,
            initiator_depth: peer.initiator_depth,
            responder_depth: peer.responder_depth,
            accepts_writes: peer.access.contains(Access::WRITE),
            accepts_reads: peer.access.contains(Access::READ),
            extra_access: 0,
        })
    }

    /// INIT→RTR on a connected transport.
    pub(crate) fn connect_to(&mut self, link: Link, mut settings: Settings) -> Step {
        let mtu = settings.path_mtu.unwrap_or(link.mtu);
        let configured = self.lifecycle.configured;
        if mtu > link.mtu {
            let message =
                format!("`path_mtu` is {mtu}, and the two ends have only {} in common", link.mtu);
            return Err(Error::invalid(message).into());
        }
        if self.is(TransportKind::Rc) {
            let responder_depth = configured.responder_depth.min(link.initiator_depth);
            settings.responder_depth.get_or_insert(responder_depth);
            settings.min_rnr_timer.get_or_insert(DEFAULT_RNR_TIMER);
        }
        let path = settings.path.take().unwrap_or_default().apply(link.route.path)?;
        let (mut change, mut endpoint) = self.prepare(&settings)?;
        change.attr.qp_access_flags |= link.extra_access;
        set!(change, IBV_QP_AV, ah_attr = path);
        set!(change, IBV_QP_PATH_MTU, path_mtu = mtu as u32);
        set!(change, IBV_QP_DEST_QPN, dest_qp_num = link.qp_num);
        set!(change, IBV_QP_RQ_PSN, rq_psn = settings.rq_psn.unwrap_or(link.psn).get());
        if link.route.source.gid != endpoint.gid {
            (endpoint.gid, endpoint.other_gid) = (link.route.source.gid, None);
        }
        change.source = Some(link.route.source.clone());

        self.commit(QpState::Rtr, change, endpoint, &settings)?;
        self.lifecycle.agreed.mtu = mtu;
        self.lifecycle.agreed.initiator_depth =
            configured.initiator_depth.min(link.responder_depth);
        let repeats_binds = self.addressing.pd().device.quirks().repeats_binds;
        self.queues.send_limits().binds.is_active = repeats_binds && link.accepts_reads;
        self.queues
            .set_peer(link.accepts_writes, Some(link.describe(mtu, self.addressing.preferred())));
        Ok(())
    }

    /// Enters RTS from RTR, SQD or SQE. `from` is the state in the queue pair's type.
    pub(crate) fn enter_rts(&mut self, from: QpState, mut settings: Settings) -> Step {
        match from {
            QpState::Sqd => self.resume(&settings),
            QpState::Sqe => self.leave_sqe(&settings),
            _ => {
                settings.sq_psn.get_or_insert(self.addressing.endpoint().psn);
                if self.is(TransportKind::Rc) {
                    settings.timeout.get_or_insert(DEFAULT_TIMEOUT);
                    settings.retry_count.get_or_insert(DEFAULT_RETRIES);
                    settings.rnr_retry.get_or_insert(RnrRetry::UNLIMITED);
                    settings.initiator_depth.get_or_insert(self.lifecycle.agreed.initiator_depth);
                }
                if self.is(TransportKind::Srd) {
                    self.choose_srd_retries(&mut settings)?;
                }
                self.plain_step(QpState::Rts, &settings)
            }
        }
    }

    /// The default is stated where the device allows that, so that it is the same as on RC.
    fn choose_srd_retries(&mut self, settings: &mut Settings) -> Result<()> {
        if srd::features(self.addressing.pd())?.has_rnr_retry {
            settings.rnr_retry.get_or_insert(RnrRetry::UNLIMITED);
        } else if settings.rnr_retry.is_some() {
            let message = "this EFA device cannot set `rnr_retry`; leave it out";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(())
    }
}
