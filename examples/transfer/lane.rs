//! One queue pair with its own CQ.

use std::net::TcpStream;
use std::time::Duration;

use qpair::attributes::{RnrRetry, RnrTimer};
use qpair::engines::PeerQp;
use qpair::{Cq, Pd, QpConfig};

use crate::cache::{LISTS, PAGES_PER_LIST};
use crate::{PATIENCE, Result};

/// The lists that a lane has in flight. Fewer make a cancellation quicker.
pub const WINDOW: usize = 2;

pub struct Lane {
    pub qp: PeerQp,
    pub cq: Cq,
}

impl Lane {
    /// Both ends make this call.
    pub fn connect(nic: &Pd, stream: &TcpStream) -> Result<Self> {
        let sends = (WINDOW * PAGES_PER_LIST) as u32;
        let receives = LISTS as u32;
        let cq = nic.device().create_cq(sends + receives)?;
        let config = QpConfig::default().send_depth(sends).recv_depth(receives);
        // Without this, a peer that stops posting receives would hold our lists for ever.
        let pause = RnrTimer::at_least(Duration::from_millis(40))?;
        let setup = nic.create_peer_qp(&cq, config)?.stall_limit(RnrRetry::new(6)?, pause);
        Ok(Self { qp: setup.connect_tcp(stream, PATIENCE)?, cq })
    }
}
