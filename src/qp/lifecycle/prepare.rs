//! From the user's settings to C's attributes.

use super::attrs::{Migration, Settings};
use super::change::{Change, set};
use super::connect::DEFAULT_TIMEOUT;
use crate::device::LinkLayer;
use crate::device::route::{PKeyChoice, PortView, check_peer, find_pkey};
use crate::error::{Error, ErrorKind, Result, check_limit};
use crate::qp::Core;
use crate::sys;
use crate::values::{AlternatePath, Endpoint};

impl Core {
    /// Checks `settings`. Returns them in C's form, with our endpoint as it will be once the step
    /// has succeeded. Nothing is changed yet.
    pub(crate) fn prepare(&self, settings: &Settings) -> Result<(Change, Endpoint)> {
        let mut change = Change::default();
        let mut endpoint = self.addressing.endpoint();
        let device = self.addressing.device();
        macro_rules! copy {
            ($($setting:ident => $bit:ident, $field:ident;)*) => {$(
                if let Some(value) = settings.$setting {
                    set!(change, $bit, $field = value.get());
                }
            )*};
        }
        copy! {
            qkey => IBV_QP_QKEY, qkey;
            sq_psn => IBV_QP_SQ_PSN, sq_psn;
            min_rnr_timer => IBV_QP_MIN_RNR_TIMER, min_rnr_timer;
            timeout => IBV_QP_TIMEOUT, timeout;
            retry_count => IBV_QP_RETRY_CNT, retry_cnt;
            rnr_retry => IBV_QP_RNR_RETRY, rnr_retry;
        }
        endpoint.qkey = settings.qkey.unwrap_or(endpoint.qkey);
        endpoint.psn = settings.sq_psn.unwrap_or(endpoint.psn);

        if let Some(port) = settings.port {
            set!(change, IBV_QP_PORT, port_num = port);
        }
        if let Some(choice) = settings.pkey {
            let (index, pkey) = find_pkey(device, self.addressing.port(), choice)?;
            set!(change, IBV_QP_PKEY_INDEX, pkey_index = index);
            endpoint.pkey = pkey;
        }
        if let Some(access) = settings.access {
            let possible = self.possible_access();
            let transport = endpoint.transport;
            if !possible.contains(access) {
                let message =
                    format!("`access` is {access:?}, and {transport} here has only {possible:?}");
                return Err(Error::invalid(message));
            }
            set!(change, IBV_QP_ACCESS_FLAGS, qp_access_flags = access.bits());
            endpoint.access = access;
        }
        if let Some(depth) = settings.responder_depth {
            check_limit(
                "responder_depth",
                depth.into(),
                0,
                "max_qp_rd_atom",
                device.info().max_qp_rd_atom,
            )?;
            set!(change, IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic = depth);
        }
        if let Some(depth) = settings.initiator_depth {
            if depth > self.lifecycle.agreed.initiator_depth {
                return Err(Error::invalid(format!(
                    "`initiator_depth` is {depth}, and the two ends agreed on at most {}. Raise it \
                     in our `QpConfig`, and `responder_depth` in the peer's",
                    self.lifecycle.agreed.initiator_depth
                )));
            }
            set!(change, IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic = depth);
        }
        if let Some(wanted) = settings.drained_event {
            set!(change, IBV_QP_EN_SQD_ASYNC_NOTIFY, en_sqd_async_notify = wanted.into());
        }
        if let Some(migration) = settings.migration {
            let code = match migration {
                Migration::Migrated => sys::IBV_MIG_MIGRATED,
                Migration::Rearm => sys::IBV_MIG_REARM,
            };
            set!(change, IBV_QP_PATH_MIG_STATE, path_mig_state = code);
        }
        if let Some(alternate) = &settings.alternate_path {
            self.prepare_alternate(alternate, &endpoint, &mut change)?;
        }
        self.prepare_new_path(settings, &endpoint, &mut change)?;
        Ok((change, endpoint))
    }

    /// Changes the path of a connected queue pair, if the settings ask for that. Before RTR there is
    /// no path, and this does nothing: `connect_to` sets the first one.
    fn prepare_new_path(
        &self,
        settings: &Settings,
        ours: &Endpoint,
        change: &mut Change,
    ) -> Result<()> {
        let Some(present) =
            self.lifecycle.history.last_with(sys::IBV_QP_AV).map(|attr| attr.ah_attr)
        else {
            return Ok(());
        };
        let path = match &settings.peer {
            Some(peer) => {
                check_peer(ours, peer)?;
                let route = self.addressing.port_view()?.route(ours, peer)?;
                change.source = Some(route.source);
                route.path
            }
            None if present.port_num != self.addressing.port() => {
                return Err(Error::invalid(
                    "a connection moves to another `port` only with its `peer`",
                ));
            }
            None if settings.path.is_none() => return Ok(()),
            None => {
                let mut path = present;
                if let Some(source) = self.addressing.port_view()?.find(ours.gid, ours.gid_type) {
                    path.grh.sgid_index = source.index as u8;
                }
                path
            }
        };
        set!(change, IBV_QP_AV, ah_attr = settings.path.unwrap_or_default().apply(path)?);
        Ok(())
    }

    fn prepare_alternate(
        &self,
        alternate: &AlternatePath,
        ours: &Endpoint,
        change: &mut Change,
    ) -> Result<()> {
        let device = self.addressing.device();
        let port = alternate.port;
        let mut ours = *ours;
        check_peer(&ours, &alternate.peer)?;
        let view = PortView::new(device, port, device.gid_choice(port))?;
        if view.port.link_layer != LinkLayer::InfiniBand {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "Linux has alternate paths on InfiniBand only, and this is RoCE or another network",
            ));
        }
        view.address(&mut ours)?;
        let path = view.route(&ours, &alternate.peer)?.path;
        set!(change, IBV_QP_ALT_PATH, alt_ah_attr = alternate.options.apply(path)?);
        change.attr.alt_port_num = port;
        change.attr.alt_pkey_index = find_pkey(device, port, PKeyChoice::Value(ours.pkey))?.0;
        change.attr.alt_timeout = alternate.timeout.unwrap_or(DEFAULT_TIMEOUT).get();
        Ok(())
    }
}
