//! From an IP address to a device and a path.

use std::fmt;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::time::Duration;

use super::identifier::{self, Service};
use super::pending::{Exchange, Pending, broken};
use super::resolve::{Ends, PathSource, Resolution};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kinds::Rc;
use crate::qp::Step;
use crate::sys;
use crate::sys::cm::{Event, Id};
use crate::wait::Deadline;

/// A route to a server: the device, the source address and the path that lead to it.
///
/// On RC, the next step is [`connect`](Self::connect); on UD it is [`lookup`](Self::lookup). The
/// [module](super) has an example.
#[doc(alias = "rdma_cm_id")]
pub struct Route<T: Service = Rc> {
    pub(super) id: Id,
    pub(super) ends: Ends,
    transport: PhantomData<T>,
}

impl<T: Service> Route<T> {
    /// Starts to find the route to `peer`. The host's routing table chooses the source address.
    ///
    /// # Errors
    /// This call or the [`Pending`] gives [`NoRoute`](crate::ErrorKind::NoRoute) if `peer` cannot be
    /// reached, and [`NoDevice`](crate::ErrorKind::NoDevice) if the route leaves by an interface
    /// without RDMA.
    #[doc(alias("rdma_create_id", "rdma_resolve_addr", "rdma_resolve_route"))]
    pub fn resolve(peer: SocketAddr, timeout: Duration) -> Result<Pending<Self>> {
        Self::between(Ends { local: None, peer }, timeout)
    }

    /// Like [`resolve`](Self::resolve), but from the address `local`, and so by the device that has
    /// it. Use it to choose among several adapters or VLANs. Port 0 stands for any port.
    ///
    /// # Errors
    /// Those of `resolve`, and those of [`Listener::bind`](super::Listener::bind) for `local`.
    pub fn resolve_from(
        local: SocketAddr,
        peer: SocketAddr,
        timeout: Duration,
    ) -> Result<Pending<Self>> {
        Self::between(Ends { local: Some(local), peer }, timeout)
    }

    fn between(ends: Ends, timeout: Duration) -> Result<Pending<Self>> {
        let mut id = identifier::create::<T>()?;
        let deadline = Deadline::after(timeout);
        let resolution = Resolution::start(&mut id, ends, PathSource::Kernel, deadline)?;
        Ok(Pending::new(id, Resolving { ends, resolution }, deadline))
    }

    /// Opens the device and port that the route leaves by.
    pub fn open_device(&self) -> Result<Device> {
        self.id.open_device()
    }

    /// The name of that device, for a program that has it open already.
    pub fn device_name(&self) -> String {
        self.id.device_name().unwrap_or_default()
    }

    /// The source address.
    pub fn local_addr(&self) -> SocketAddr {
        self.id.local_addr()
    }

    /// The server's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.id.peer_addr()
    }

    /// The C handle, for options that this library lacks. Do not destroy it.
    ///
    /// [`connect_with`](Self::connect_with) says when connecting replaces it by another.
    pub fn as_raw(&self) -> *mut sys::rdma_cm_id {
        self.id.as_ptr()
    }
}

struct Resolving {
    ends: Ends,
    resolution: Resolution,
}

impl<T: Service> Exchange<Route<T>, Error> for Resolving {
    fn on_event(&mut self, id: &mut Id, event: Event) -> Step<bool> {
        self.resolution.on_event(id, &event).map_err(broken)
    }

    fn timed_out(&self, _: &Deadline) -> Error {
        self.resolution.timed_out()
    }

    fn finish(self: Box<Self>, id: Id, outcome: Step) -> Result<Route<T>> {
        outcome.map_err(|failure| failure.error)?;
        Ok(Route { id, ends: self.ends, transport: PhantomData })
    }
}

impl<T: Service> fmt::Debug for Route<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Route({} to {} by {})",
            self.local_addr(),
            self.id.peer_addr(),
            self.device_name()
        )
    }
}
