//! Where a queue pair is: its port, its source address, and the endpoint that peers are told.

use std::fmt;
use std::net::SocketAddr;

use crate::device::route::{PortView, ResolvedPath, check_peer};
use crate::device::{AddressHandle, Device, GidChoice, Pd};
use crate::error::{ErrorKind, Result};
use crate::kinds::TransportKind;
use crate::values::{Endpoint, Mtu, PathOptions, Psn, QKey};

#[derive(Clone)]
pub(crate) struct Addressing {
    pd: Pd,
    port: u8,
    gid_choice: GidChoice,
    /// In RESET it has no address.
    endpoint: Endpoint,
    /// The largest that the user allows.
    max_mtu: Mtu,
    max_message: u32,
}

impl Addressing {
    pub fn new(pd: Pd, transport: TransportKind, qp_num: u32, max_mtu: Mtu) -> Self {
        let port = pd.device.port();
        let endpoint = Endpoint::unaddressed(transport, qp_num, Psn(0));
        Self { pd, port, gid_choice: GidChoice::default(), endpoint, max_mtu, max_message: 0 }
    }

    pub fn pd(&self) -> &Pd {
        &self.pd
    }

    pub fn device(&self) -> &Device {
        &self.pd.device
    }

    pub fn port(&self) -> u8 {
        self.port
    }

    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    pub fn max_message(&self) -> u32 {
        self.max_message
    }

    pub(super) fn set_endpoint(&mut self, endpoint: Endpoint) {
        self.endpoint = endpoint;
    }

    /// Takes the addresses and limits of `port`, with the GID at `gid_index` or else the device's.
    pub(super) fn move_to(&mut self, port: u8, gid_index: Option<u32>) -> Result<()> {
        let choice = match gid_index {
            Some(_) => GidChoice { index: gid_index, ..GidChoice::default() },
            None => self.device().gid_choice(port),
        };
        let view = PortView::new(self.device(), port, choice.clone())?;
        let mtu = view.mtu_from(&view.address(&mut self.endpoint)?).min(self.max_mtu);
        let is_one_packet = self.endpoint.transport == TransportKind::Ud;
        self.max_message = if is_one_packet { mtu.bytes() } else { view.port.max_message };
        (self.port, self.gid_choice, self.endpoint.mtu) = (port, choice, mtu);
        Ok(())
    }

    /// Takes the GID of `local` as the source, if the port has it and the user's choice allows it.
    pub fn prefer(&mut self, local: SocketAddr) -> Result<()> {
        let choice = GidChoice { preferred: Some(local), ..self.gid_choice.clone() };
        let view = PortView::new(self.device(), self.port, choice.clone())?;
        let mtu = view.mtu_from(&view.address(&mut self.endpoint)?);
        // A UD queue pair's receives may already be sized for the MTU that it had.
        let is_one_packet = self.endpoint.transport == TransportKind::Ud;
        let limit = if is_one_packet { self.endpoint.mtu } else { self.max_mtu };
        (self.gid_choice, self.endpoint.mtu) = (choice, mtu.min(limit));
        Ok(())
    }

    /// The largest MTU that the user allows.
    #[cfg(feature = "cm")]
    pub fn max_mtu(&self) -> Mtu {
        self.max_mtu
    }

    /// What `prefer` was given.
    pub fn preferred(&self) -> Option<SocketAddr> {
        self.gid_choice.preferred
    }

    pub fn port_view(&self) -> Result<PortView> {
        PortView::new(self.device(), self.port, self.gid_choice.clone())
    }

    /// The path of a connection from `ours`, which is our endpoint as the step will leave it.
    pub(super) fn path_to(&mut self, ours: &Endpoint, peer: &Endpoint) -> Result<ResolvedPath> {
        check_peer(ours, peer)?;
        let view = self.port_view()?;
        let path = view.route(ours, peer);
        if path.as_ref().is_err_and(|error| error.kind() == ErrorKind::NoGid) {
            // So that the next exchange has an address that exists.
            view.address(&mut self.endpoint)?;
        }
        path
    }

    pub fn handle_on(
        &self,
        path: &ResolvedPath,
        qp_num: u32,
        qkey: QKey,
        mtu: Mtu,
    ) -> Result<AddressHandle> {
        // An answer, or a path from rdma_cm, can leave by another interface than our endpoint's.
        let mtu = mtu.min(self.endpoint.mtu).min(path.source.interface_mtu().unwrap_or(mtu));
        AddressHandle::new(&self.pd, path, qp_num, qkey, mtu, self)
    }

    pub fn handle_for(&self, peer: &Endpoint, options: PathOptions) -> Result<AddressHandle> {
        self.handle_between(self.endpoint, peer, options)
    }

    /// `ours` is our endpoint as it will be when the handle is used.
    pub fn handle_between(
        &self,
        mut ours: Endpoint,
        peer: &Endpoint,
        options: PathOptions,
    ) -> Result<AddressHandle> {
        check_peer(&ours, peer)?;
        // No peer is tied to the address that we had at INIT, so the present best one will do.
        let view = self.port_view()?;
        if view.find(ours.gid, ours.gid_type).is_none() {
            view.address(&mut ours)?;
        }
        let mut route = view.route(&ours, peer)?;
        route.path = options.apply(route.path)?;
        self.handle_on(&route, peer.qp_num, peer.qkey, peer.mtu)
    }
}

/// Names the QP in messages.
impl fmt::Display for Addressing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Endpoint { transport, qp_num, .. } = self.endpoint;
        write!(f, "{transport} QP {qp_num} on {} port {}", self.device().name(), self.port)
    }
}
