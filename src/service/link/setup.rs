//! A link before it is connected.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tokio::time::timeout;

use super::supervisor::Supervisor;
use super::{LinkQueues, LinkState, OwnedLink, Protocol, SharedLink};
use crate::service::driver::{Lane, Tenant};
use crate::service::{Config, Driver, event};
use crate::{Access, Buffer, Error, ErrorKind, Init, Qp, Result, Rts};

/// It has its receives and its route already, since a message can come before the news that the
/// connection is complete.
pub(in crate::service) struct LinkSetup<P: Protocol> {
    pub(super) qp: Qp<Init>,
    pub(super) supervisor: Supervisor<P>,
}

impl<P: Protocol> LinkSetup<P> {
    pub async fn new(
        driver: &Driver,
        config: &Config,
        (mut qp, lane): (Qp<Init>, Lane),
        receives: Vec<Buffer>,
        protocol: P,
    ) -> Result<Self> {
        let device = driver.pd().device();
        let link = Arc::new(SharedLink {
            state: Mutex::new(LinkState { queues: LinkQueues::new(config.send_depth), protocol }),
            changed: Default::default(),
            ready: Default::default(),
            device: device.name().into(),
            port: device.port(),
            qp_num: qp.qp_num(),
            addresses: Default::default(),
        });
        device.take_qp_fault(qp.qp_num());
        let added = timeout(config.timeout, lane.add(qp.qp_num(), link.clone())).await;
        let tenancy = added.map_err(|_| {
            let message = format!(
                "the task of the `Driver` did not run within {:?}. Check that its tokio runtime is \
                 being run, and that nothing blocks it",
                config.timeout
            );
            Error::new(ErrorKind::TimedOut, message)
        })??;
        for buffer in receives {
            qp.post_recv(tenancy.tag, buffer)?;
        }
        link.lock().queues.prepare(tenancy.tag, qp.pending_receives());
        driver.enrol(&(link.clone() as Arc<dyn Tenant>));
        Ok(Self { qp, supervisor: Supervisor::new(link, tenancy, driver, config) })
    }
}

/// A link whose queue pair is in RTS.
pub(in crate::service) struct Established<P: Protocol> {
    pub(super) qp: Qp<Rts>,
    pub(super) supervisor: Supervisor<P>,
    pub(super) peer_access: Access,
    pub(super) addresses: Option<(SocketAddr, SocketAddr)>,
    pub(super) private_data: Vec<u8>,
}

impl<P: Protocol> Established<P> {
    /// `disconnect` ends when the peer has left, and dropping it tells the peer that we have.
    pub fn start(self, disconnect: impl Future<Output = Error> + Send + 'static) -> OwnedLink<P> {
        let Self { qp, supervisor, peer_access, addresses, private_data } = self;
        let link = supervisor.link.clone();
        addresses.into_iter().for_each(|both| _ = link.addresses.set(both));
        {
            let LinkState { queues, protocol } = &mut *link.lock();
            queues.start(qp, peer_access);
            protocol.advance(queues);
        }
        event!(
            info,
            device = link.device,
            qp_num = link.qp_num,
            peer = link.peer_addr().map(tracing::field::display),
            "connected"
        );
        let driver = supervisor.driver.clone();
        driver.runtime().spawn(supervisor.run(disconnect));
        OwnedLink { link, private_data }
    }
}
