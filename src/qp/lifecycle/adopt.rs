//! Taking over a queue pair that another library made, by querying its state and attributes.

use super::change::{Change, set};
use crate::device::route::{PKeyChoice, find_pkey};
use crate::error::{Error, ErrorKind, Result, check_limit};
use crate::kinds::{Access, QpState, TransportKind};
use crate::qp::Core;
use crate::sys;
use crate::values::{Mtu, Psn, QKey};

impl Core {
    pub(crate) fn adopt(&mut self) -> Result<()> {
        let transport = self.addressing.endpoint().transport;
        if transport == TransportKind::Srd {
            let message = "an SRD queue pair cannot be adopted, since nothing tells which \
                operations it was made with. Use `create_qp`";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let mut mask = sys::IBV_QP_STATE
            | sys::IBV_QP_CAP
            | sys::IBV_QP_PORT
            | sys::IBV_QP_PKEY_INDEX
            | sys::IBV_QP_SQ_PSN;
        mask |= match transport {
            TransportKind::Ud => sys::IBV_QP_QKEY,
            _ => {
                sys::IBV_QP_ACCESS_FLAGS
                    | sys::IBV_QP_AV
                    | sys::IBV_QP_PATH_MTU
                    | sys::IBV_QP_MAX_QP_RD_ATOMIC
            }
        };
        let attr = self
            .queues
            .query(mask)
            .map_err(|errno| Error::os(format_args!("query {self}"), errno))?;
        self.lifecycle.state = QpState::from_code(attr.qp_state);

        let info = self.lifecycle.configured;
        let cap = attr.cap;
        let header = self.queues.header_sges();
        const OWN: &str = "adopted queue pair";
        check_limit("send_depth", info.send_depth, 1, OWN, cap.max_send_wr)?;
        check_limit("max_send_sge", info.max_send_sge, 1, OWN, cap.max_send_sge)?;
        if info.recv_depth > 0 {
            check_limit("recv_depth", info.recv_depth, 1, OWN, cap.max_recv_wr)?;
            let pieces = info.max_recv_sge + header;
            check_limit(
                "max_recv_sge, with the routing header,",
                pieces,
                1,
                OWN,
                cap.max_recv_sge,
            )?;
        }
        self.lifecycle.configured.max_inline = info.max_inline.min(cap.max_inline_data);
        self.queues.send_limits().max_inline = self.lifecycle.configured.max_inline;
        self.lifecycle.agreed = self.lifecycle.configured;
        if self.lifecycle.state != QpState::Reset {
            self.adopt_attributes(&attr)?;
            self.queues.open()?;
        }
        self.queues.take_ownership(cap);
        Ok(())
    }

    fn adopt_attributes(&mut self, attr: &sys::ibv_qp_attr) -> Result<()> {
        // On RoCE, mlx5 reports a path through GID 0 even before there is one.
        let has_path = self.lifecycle.state != QpState::Init && !self.is(TransportKind::Ud);
        let is_global = has_path && attr.ah_attr.is_global != 0;
        let index = is_global.then_some(attr.ah_attr.grh.sgid_index.into());
        self.addressing.move_to(attr.port_num, index)?;
        self.queues.send_limits().set_max_message(self.addressing.max_message());
        let mut endpoint = self.addressing.endpoint();
        let is_ud = self.is(TransportKind::Ud);
        self.lifecycle.agreed.mtu = endpoint.mtu;
        // irdma reports the P_Key's value in place of its index. The lookup then fails, and the
        // endpoint keeps the default key.
        let pkey = find_pkey(
            self.addressing.device(),
            self.addressing.port(),
            PKeyChoice::Index(attr.pkey_index),
        );
        endpoint.pkey = pkey.map_or(endpoint.pkey, |(_, pkey)| pkey);
        endpoint.access = Access::from_bits_truncate(attr.qp_access_flags);
        endpoint.initiator_depth = self.lifecycle.configured.initiator_depth;
        endpoint.responder_depth = self.lifecycle.configured.responder_depth;
        if is_ud {
            endpoint.qkey = QKey::new(attr.qkey)?;
        }
        if matches!(self.lifecycle.state, QpState::Init | QpState::Rtr) {
            endpoint.psn = Psn::random();
        } else {
            endpoint.psn = Psn(attr.sq_psn & 0xff_ffff);
            self.lifecycle.agreed.initiator_depth = attr.max_rd_atomic;
            self.queues.send_limits().read_depth = attr.max_rd_atomic;
        }
        self.addressing.set_endpoint(endpoint);
        if has_path {
            self.lifecycle.agreed.mtu =
                Mtu::from_code(attr.path_mtu).unwrap_or(self.lifecycle.agreed.mtu);
            let mut path = Change::default();
            set!(path, IBV_QP_AV, ah_attr = attr.ah_attr);
            self.lifecycle.history.record(path);
        }
        Ok(())
    }
}
