//! Making a `PeerQp`, and connecting it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use super::{Either, PeerQp};
use crate::cq::CqHandle;
use crate::device::Pd;
use crate::error::{Refused, Result};
#[cfg(feature = "efa")]
use crate::kinds::Srd;
use crate::kinds::{Init, Rc, Rtr, Rts};
use crate::post::Writable;
use crate::qp::{Attrs, Qp, QpConfig};
use crate::values::{Endpoint, PathOptions, RnrRetry, RnrTimer};

/// A [`PeerQp`] before it is connected, from [`Pd::create_peer_qp`]. It is in INIT, and so has an
/// endpoint and takes receives.
///
/// A failure to connect drops the queue pair, and its CQ gives the receives back.
#[derive(Debug)]
pub struct PeerSetup {
    qp: Unconnected,
    path: PathOptions,
    stall_limit: Option<(RnrRetry, RnrTimer)>,
}

#[derive(Debug)]
enum Unconnected {
    Rc(Qp<Init>),
    #[cfg(feature = "efa")]
    Srd(Qp<Init, Srd>),
}

impl Pd {
    /// Makes a queue pair for one peer, with the reliable transport that the device has: SRD on
    /// EFA, and RC elsewhere.
    ///
    /// # Errors
    /// As [`create_qp`](Self::create_qp) and [`Qp::into_init`]. EFA needs the feature `efa`.
    pub fn create_peer_qp(&self, cq: &impl AsRef<CqHandle>, config: QpConfig) -> Result<PeerSetup> {
        #[cfg(feature = "efa")]
        if self.device.quirks().has_srd_for_rc {
            return Ok(self.create_qp::<Srd>(cq, config)?.into_init()?.into());
        }
        Ok(self.create_qp::<Rc>(cq, config)?.into_init()?.into())
    }
}

impl From<Qp<Init>> for PeerSetup {
    fn from(qp: Qp<Init>) -> Self {
        Self::new(Unconnected::Rc(qp))
    }
}

#[cfg(feature = "efa")]
impl From<Qp<Init, Srd>> for PeerSetup {
    fn from(qp: Qp<Init, Srd>) -> Self {
        Self::new(Unconnected::Srd(qp))
    }
}

impl PeerSetup {
    fn new(qp: Unconnected) -> Self {
        Self { qp, path: PathOptions::default(), stall_limit: None }
    }

    /// Sets options for the packets to the peer, such as their traffic class.
    #[must_use]
    pub fn path(self, path: PathOptions) -> Self {
        Self { path, ..self }
    }

    /// Bounds the wait for a peer that is alive and has no receive posted. After `retries`, the
    /// request fails with [`RnrRetryExceeded`](crate::Status::RnrRetryExceeded). By default it waits
    /// for ever.
    ///
    /// On RC each end tells the other to wait for `pause` between attempts, so set the same at both
    /// ends. On SRD the card chooses the pause.
    #[doc(alias("rnr_retry", "min_rnr_timer"))]
    #[must_use]
    pub fn stall_limit(self, retries: RnrRetry, pause: RnrTimer) -> Self {
        Self { stall_limit: Some((retries, pause)), ..self }
    }

    /// What the peer needs for [`connect_to`](Self::connect_to).
    pub fn endpoint(&self) -> Endpoint {
        match &self.qp {
            Unconnected::Rc(qp) => qp.endpoint(),
            #[cfg(feature = "efa")]
            Unconnected::Srd(qp) => qp.endpoint(),
        }
    }

    /// As [`Qp::post_recv`]. Post receives now, so that the peer's first message finds one.
    pub fn post_recv<M: Writable>(
        &mut self,
        tag: u64,
        memory: M,
    ) -> Result<(), Refused<M::Returned>> {
        match &mut self.qp {
            Unconnected::Rc(qp) => qp.post_recv(tag, memory),
            #[cfg(feature = "efa")]
            Unconnected::Srd(qp) => qp.post_recv(tag, memory),
        }
    }

    /// Connects to an endpoint that you have exchanged yourself. Post nothing to the peer until it
    /// has connected too.
    ///
    /// # Errors
    /// [`IncompatiblePeer`](crate::ErrorKind::IncompatiblePeer), as for one with the other
    /// transport, or [`NoRoute`](crate::ErrorKind::NoRoute).
    pub fn connect_to(self, peer: &Endpoint) -> Result<PeerQp> {
        let Self { qp, path, stall_limit } = self;
        Ok(PeerQp(match qp {
            Unconnected::Rc(qp) => {
                let qp = qp.into_rtr_with(peer, Attrs::new().path(path))?;
                Either::Rc(qp.into_rts_with(rc_retries(stall_limit))?)
            }
            #[cfg(feature = "efa")]
            Unconnected::Srd(qp) => {
                let to = qp.address_handle_with(peer, path)?;
                Either::Srd(qp.into_rtr()?.into_rts_with(srd_retries(stall_limit))?, to)
            }
        }))
    }

    /// Exchanges endpoints over `stream`, and returns once the peer can receive too. The peer makes
    /// this call, or that of a [`Qp`] with the same transport.
    ///
    /// It has no deadline of its own. To keep one, use [`connect_tcp`](Self::connect_tcp), or pass
    /// a [`TimedStream`](crate::TimedStream).
    ///
    /// # Errors
    /// As [`Qp::connect`].
    pub fn connect(self, stream: impl Read + Write) -> Result<PeerQp> {
        let Self { qp, path, stall_limit } = self;
        Ok(PeerQp(match qp {
            Unconnected::Rc(qp) => {
                let to_rtr = Attrs::new().path(path);
                Either::Rc(qp.connect_with(stream, to_rtr, rc_retries(stall_limit))?)
            }
            #[cfg(feature = "efa")]
            Unconnected::Srd(qp) => {
                let to_rts = srd_retries(stall_limit);
                let (qp, to) = qp.connect_with(stream, Attrs::new(), to_rts, path)?;
                Either::Srd(qp, to)
            }
        }))
    }

    /// [`connect`](Self::connect) with a deadline for the whole handshake. Unless you chose a source
    /// address, it [prefers](Qp::prefer_source) the stream's local one.
    pub fn connect_tcp(self, stream: &TcpStream, timeout: Duration) -> Result<PeerQp> {
        let Self { qp, path, stall_limit } = self;
        Ok(PeerQp(match qp {
            Unconnected::Rc(qp) => {
                let to_rtr = Attrs::new().path(path);
                Either::Rc(qp.connect_tcp_with(stream, timeout, to_rtr, rc_retries(stall_limit))?)
            }
            #[cfg(feature = "efa")]
            Unconnected::Srd(qp) => {
                let to_rts = srd_retries(stall_limit);
                let (qp, to) = qp.connect_tcp_with(stream, timeout, Attrs::new(), to_rts, path)?;
                Either::Srd(qp, to)
            }
        }))
    }
}

fn rc_retries(limit: Option<(RnrRetry, RnrTimer)>) -> Attrs<Rtr, Rts> {
    limit.map_or_else(Attrs::new, |(retries, pause)| {
        Attrs::new().rnr_retry(retries).min_rnr_timer(pause)
    })
}

#[cfg(feature = "efa")]
fn srd_retries(limit: Option<(RnrRetry, RnrTimer)>) -> Attrs<Rtr, Rts, Srd> {
    limit.map_or_else(Attrs::new, |(retries, _)| Attrs::new().rnr_retry(retries))
}
