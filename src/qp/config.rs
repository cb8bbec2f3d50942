//! What is fixed when a queue pair is made.

use std::sync::Arc;

use crate::cq::CqHandle;
use crate::device::Pd;
use crate::error::{Error, Result, check_limit};
use crate::kinds::TransportKind;
use crate::queue::MAX_DEPTH;
use crate::srq::{SharedSrq, Srq};
use crate::values::Mtu;

/// How to make a queue pair. The limits hold as given, even where a driver grants more, so that a
/// program behaves alike on every device.
///
/// ```
/// let config = qpair::QpConfig::default().send_depth(256).recv_depth(512).max_send_sge(2);
/// ```
#[doc(alias("ibv_qp_init_attr", "ibv_qp_cap"))]
#[derive(Clone, Debug)]
#[must_use]
pub struct QpConfig {
    pub(crate) send_depth: u32,
    pub(crate) recv_depth: u32,
    pub(crate) max_send_sge: u32,
    pub(crate) max_recv_sge: u32,
    pub(crate) max_inline: Option<u32>,
    pub(crate) max_mtu: Mtu,
    pub(crate) initiator_depth: Option<u8>,
    pub(crate) responder_depth: Option<u8>,
    pub(crate) recv_cq: Option<CqHandle>,
    pub(crate) srq: Option<Arc<SharedSrq>>,
    pub(crate) unsolicited_writes: bool,
}

impl Default for QpConfig {
    fn default() -> Self {
        Self {
            send_depth: 32,
            recv_depth: 32,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline: None,
            max_mtu: Mtu::B4096,
            initiator_depth: None,
            responder_depth: None,
            recv_cq: None,
            srq: None,
            unsolicited_writes: false,
        }
    }
}

impl QpConfig {
    /// How many requests the send queue holds. The default is 32.
    #[doc(alias = "max_send_wr")]
    pub fn send_depth(self, send_depth: u32) -> Self {
        Self { send_depth, ..self }
    }

    /// How many receives the receive queue holds. The default is 32.
    ///
    /// With 0 the queue pair takes no receives, and so needs no room for them in its CQ. Its peer
    /// can still read and write, but a send or an immediate finds the receiver not ready.
    #[doc(alias = "max_recv_wr")]
    pub fn recv_depth(self, recv_depth: u32) -> Self {
        Self { recv_depth, ..self }
    }

    /// The most pieces in a list on the send queue. The default is 1.
    pub fn max_send_sge(self, max_send_sge: u32) -> Self {
        Self { max_send_sge, ..self }
    }

    /// The most pieces in a receive's list. The default is 1.
    pub fn max_recv_sge(self, max_recv_sge: u32) -> Self {
        Self { max_recv_sge, ..self }
    }

    /// The longest `&[u8]` that can be sent. The default is 64, or less if the device has less.
    ///
    /// On EFA the default is 32. Some cards take more, and then every send entry is twice as large.
    #[doc(alias = "max_inline_data")]
    pub fn max_inline(self, bytes: u32) -> Self {
        Self { max_inline: Some(bytes), ..self }
    }

    /// The largest MTU to offer a peer, if that is less than the port's. With rdma_cm only the
    /// client offers one, and a server refuses a client whose MTU is over its own.
    pub fn max_mtu(self, max_mtu: Mtu) -> Self {
        Self { max_mtu, ..self }
    }

    /// The most reads and atomics to have outstanding; the peer may lower it. The default is 16,
    /// or less if the device has less.
    #[doc(alias = "max_rd_atomic")]
    pub fn initiator_depth(self, depth: u8) -> Self {
        Self { initiator_depth: Some(depth), ..self }
    }

    /// The most reads and atomics of the peer to serve at once. The default is as above.
    #[doc(alias("max_dest_rd_atomic", "responder_resources"))]
    pub fn responder_depth(self, depth: u8) -> Self {
        Self { responder_depth: Some(depth), ..self }
    }

    /// Completes receives on `cq`. By default they share the CQ of the sends.
    pub fn recv_cq(self, cq: &impl AsRef<CqHandle>) -> Self {
        Self { recv_cq: Some(cq.as_ref().clone()), ..self }
    }

    /// On SRD, lets a peer's write with an immediate complete on `cq` without a receive. It comes as
    /// a [`Recv`](crate::RequestKind::Recv) with the tag 0 and no memory. **Both ends must set
    /// this**, or such writes fail. Where the device lacks it, making the queue pair fails with
    /// [`Unsupported`](crate::ErrorKind::Unsupported).
    ///
    /// Nothing then holds a peer back, so it can overrun `cq`, and EFA does not report that. No
    /// request's result may be lost in that way. So the queue pair takes no receives, and `cq` is
    /// from now on only for the unsolicited writes of any number of queue pairs. Make it as large as
    /// the most immediates that your peers can have sent and you have not polled. After an overrun,
    /// drop it with its queue pairs.
    ///
    /// **Poll `cq` at both ends, even where no immediate comes.** A dropped queue pair is destroyed,
    /// and gives its requests back, only then.
    #[doc(alias = "EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV")]
    pub fn unsolicited_writes(self, cq: &impl AsRef<CqHandle>) -> Self {
        Self { unsolicited_writes: true, ..self.recv_cq(cq).recv_depth(0) }
    }

    /// Takes receives from `srq`, in place of a receive queue. The config can then go to the
    /// thread that makes the queue pairs.
    pub fn srq(self, srq: &Srq) -> Self {
        Self { srq: Some(srq.shared.clone()), ..self }
    }
}

/// The limits that a queue pair checks its requests against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpInfo {
    /// How many requests the send queue holds.
    pub send_depth: u32,
    /// How many receives the receive queue holds; 0 with an SRQ.
    pub recv_depth: u32,
    /// The most pieces in a list on the send queue.
    pub max_send_sge: u32,
    /// The most pieces in a receive's list.
    pub max_recv_sge: u32,
    /// The longest `&[u8]` that can be sent.
    pub max_inline: u32,
    /// The MTU: from RTR on, the one agreed with the peer.
    pub mtu: Mtu,
    /// The most reads and atomics outstanding: from RTR on, as agreed with the peer.
    pub initiator_depth: u8,
    /// The most reads and atomics served at once: from RTR on, as agreed with the peer.
    pub responder_depth: u8,
}

const DEFAULT_INLINE: u32 = 64;
const DEFAULT_READ_DEPTH: u32 = 16;

/// Holds `config` against the limits of the device, and fills in its defaults.
pub(super) fn check_config(
    pd: &Pd,
    config: &QpConfig,
    transport: TransportKind,
    raw: bool,
) -> Result<QpInfo> {
    if transport == TransportKind::Srd {
        super::srd::check(pd, raw)?;
    }
    if config.unsolicited_writes {
        super::srd::check_unsolicited_writes(pd, transport, config.recv_depth)?;
    }
    let device = pd.device.info();
    let max_depth = device.max_qp_wr.min(MAX_DEPTH);
    check_limit("send_depth", config.send_depth, 1, "max_qp_wr", max_depth)?;
    check_limit("max_send_sge", config.max_send_sge, 1, "max_sge", device.max_sge)?;
    let (recv_depth, max_recv_sge) = match &config.srq {
        Some(srq) => check_srq(pd, srq, transport, raw).map(|()| (0, 0))?,
        None => {
            let header = if raw { 0 } else { transport.header_sges() };
            let limit_name =
                if header > 0 { "max_sge, less one for the routing header," } else { "max_sge" };
            check_limit("recv_depth", config.recv_depth, 0, "max_qp_wr", max_depth)?;
            check_limit(
                "max_recv_sge",
                config.max_recv_sge,
                1,
                limit_name,
                device.max_sge.saturating_sub(header),
            )?;
            (config.recv_depth, config.max_recv_sge)
        }
    };
    let read_depth =
        |setting: &str, asked: Option<u8>, limit_name: &str, limit: u32| -> Result<u8> {
            let depth = asked.map_or(DEFAULT_READ_DEPTH.min(limit), u32::from);
            check_limit(setting, depth, 0, limit_name, limit)?;
            Ok(if transport == TransportKind::Rc { depth as u8 } else { 0 })
        };
    let default_inline = pd.device.quirks().cheap_inline_limit.unwrap_or(DEFAULT_INLINE);
    Ok(QpInfo {
        send_depth: config.send_depth,
        recv_depth,
        max_send_sge: config.max_send_sge,
        max_recv_sge,
        max_inline: config.max_inline.unwrap_or(default_inline),
        mtu: config.max_mtu,
        initiator_depth: read_depth(
            "initiator_depth",
            config.initiator_depth,
            "max_qp_init_rd_atom",
            device.max_qp_init_rd_atom,
        )?,
        responder_depth: read_depth(
            "responder_depth",
            config.responder_depth,
            "max_qp_rd_atom",
            device.max_qp_rd_atom,
        )?,
    })
}

fn check_srq(pd: &Pd, srq: &SharedSrq, transport: TransportKind, raw: bool) -> Result<()> {
    if raw {
        Err(Error::invalid(
            "a raw queue pair cannot use an SRQ: its `wr_id`s could pass for the SRQ's",
        ))
    } else if srq.transport != transport {
        Err(Error::invalid(format!("the SRQ was made for {}", srq.transport)))
    } else if !Arc::ptr_eq(&srq.handle.handle().parents().0, &pd.handle) {
        Err(Error::invalid("the SRQ belongs to another protection domain"))
    } else {
        Ok(())
    }
}
