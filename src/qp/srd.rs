//! Making an SRD queue pair, and what it can do.

use std::sync::Arc;

use crate::backend::{ProviderQp, Surroundings};
use crate::device::Pd;
use crate::error::{Error, ErrorKind, Result};
use crate::kinds::TransportKind;
#[cfg(feature = "efa")]
use crate::kinds::{Access, Srd, State};
use crate::sys::{Efa, Errno, SrdFeatures, ibv_qp_cap};

/// What SRD can do on the device of `pd`, or why that has no SRD.
pub(super) fn features(pd: &Pd) -> Result<SrdFeatures> {
    Efa::of(pd.handle.parents()).map(|efa| efa.features).ok_or_else(|| {
        let message = format!(
            "SRD is the transport of AWS's EFA, and libefa does not drive {}. Use `Rc` there",
            pd.device.name()
        );
        Error::new(ErrorKind::Unsupported, message)
    })
}

pub(super) fn check(pd: &Pd, is_raw: bool) -> Result<()> {
    features(pd)?;
    if is_raw {
        let message = "SRD has no raw queue pairs, since an `ibv_send_wr` cannot hold both a \
            destination and a remote range. Use `create_qp`";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Ok(())
}

pub(super) fn check_unsolicited_writes(
    pd: &Pd,
    transport: TransportKind,
    recv_depth: u32,
) -> Result<()> {
    let lack = match transport {
        TransportKind::Srd if features(pd)?.unsolicited_writes => None,
        TransportKind::Srd => {
            Some("they need rdma-core 52, and a card and a driver that have them")
        }
        _ => Some("only EFA's transport SRD has them"),
    };
    if let Some(lack) = lack {
        let message = format!(
            "it cannot take unsolicited writes: {lack}. Leave out `unsolicited_writes` at both \
             ends, and post a receive for each immediate"
        );
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    if recv_depth > 0 {
        return Err(Error::invalid(format!(
            "`recv_depth` is {recv_depth}, and with `unsolicited_writes` it takes no receives. Use \
             another queue pair for messages"
        )));
    }
    Ok(())
}

pub(super) fn create(
    pd: &Pd,
    around: &Surroundings,
    cap: ibv_qp_cap,
    unsolicited_writes: bool,
) -> Result<(ProviderQp, ibv_qp_cap), Errno> {
    // Requests without bytes name this buffer, since EFA wants a valid key even of them.
    let buffer = pd.alloc(1).map_err(|error| Errno(error.os_error().unwrap_or(libc::ENOMEM)))?;
    let byte = buffer.piece(pd.id(), true).ok_or(Errno(libc::EINVAL))?;
    ProviderQp::create_srd(around, cap, unsolicited_writes, byte, Arc::new(buffer))
}

#[cfg(feature = "efa")]
impl<S: State> super::Qp<S, Srd> {
    /// Which of [`Access::READ`] and [`Access::WRITE`] it can post. That depends on the instance
    /// type, and for writes also on the version of rdma-core. Sends always work.
    pub fn rdma_operations(&self) -> Access {
        let features = features(self.pd()).unwrap_or_default();
        let mut operations = Access::NONE;
        operations.set(Access::READ, features.reads);
        operations.set(Access::WRITE, features.writes);
        operations
    }
}
