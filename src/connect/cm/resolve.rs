//! Resolving an address and then a path, on one identifier.

use std::ffi::c_int;
use std::net::SocketAddr;

use super::address::{self, any_like, lacks_scope, no_port_left, unmapped, with_scope};
use super::failure::{cannot_resolve, of_interruption};
use crate::error::{Error, Result};
use crate::sys::cm::{Event, Id, PathRecord};
use crate::sys::{self, Errno};
use crate::wait::Deadline;

/// The two addresses as the user gave them.
#[derive(Clone, Copy)]
pub(super) struct Ends {
    pub local: Option<SocketAddr>,
    pub peer: SocketAddr,
}

/// Where the path comes from once the address is resolved.
pub(super) enum PathSource {
    /// The kernel chooses it.
    Kernel,
    /// The kernel chooses it, for this type of service.
    TypeOfService(u8),
    /// It is an earlier path between the same ends, with changes.
    Given(PathRecord),
}

pub(super) struct Resolution {
    ends: Ends,
    source: PathSource,
    deadline: Deadline,
}

impl Resolution {
    /// `id` is new.
    pub fn start(id: &mut Id, ends: Ends, source: PathSource, deadline: Deadline) -> Result<Self> {
        let local = ends.local.map(unmapped);
        let mut peer = unmapped(ends.peer);
        if let Some(local) = local {
            if local.is_ipv4() != peer.is_ipv4() {
                return Err(Error::invalid(format!(
                    "cannot resolve {peer} from {local}: one is IPv4 and the other IPv6"
                )));
            }
            address::bind(id, local)?;
            if let (SocketAddr::V6(bound), true) = (id.local_addr(), lacks_scope(peer)) {
                peer = with_scope(peer, bound.scope_id());
            }
        }
        if let PathSource::TypeOfService(class) = source {
            let set = id.set_type_of_service(class);
            set.map_err(|errno| Error::os(format_args!("set traffic class {class}"), errno))?;
        }
        let resolution = Self { ends: Ends { local, peer }, source, deadline };
        resolution.ask_for_address(id).map(|()| resolution)
    }

    /// True when the path is resolved.
    pub fn on_event(&self, id: &mut Id, event: &Event) -> Result<bool> {
        let failed = |errno| cannot_resolve(self.ends, errno);
        match event.kind {
            sys::RDMA_CM_EVENT_ADDR_RESOLVED => {
                let asked = match &self.source {
                    PathSource::Given(path) => id.set_path(path),
                    _ => id.resolve_route(self.millis()),
                };
                asked.map(|()| false).map_err(failed)
            }
            sys::RDMA_CM_EVENT_ROUTE_RESOLVED => Ok(true),
            sys::RDMA_CM_EVENT_ADDR_ERROR
                if event.errno() == Errno(libc::ETIMEDOUT) && !self.deadline.passed() =>
            {
                self.ask_for_address(id).map(|()| false)
            }
            sys::RDMA_CM_EVENT_ADDR_ERROR | sys::RDMA_CM_EVENT_ROUTE_ERROR => {
                Err(failed(event.errno()))
            }
            _ => of_interruption(self.ends.peer, event).map_or(Ok(false), Err),
        }
    }

    pub fn timed_out(&self) -> Error {
        cannot_resolve(self.ends, Errno(libc::ETIMEDOUT))
    }

    /// The kernel can miss a quick ARP answer, and then looks again only when its timeout is over.
    /// It does not ask a second time for a lost one. So it gets a second at a time.
    fn ask_for_address(&self, id: &mut Id) -> Result<()> {
        const UNAVAILABLE: Errno = Errno(libc::EADDRNOTAVAIL);
        let peer = self.ends.peer;
        id.resolve_addr(peer, self.millis().min(1000)).map_err(|errno| {
            // The errno stands for a lack of ports too. Asking for a port alone tells which.
            if errno == UNAVAILABLE && id.bind(any_like(peer)) == Err(UNAVAILABLE) {
                return no_port_left(format_args!("resolve {peer}"));
            }
            cannot_resolve(self.ends, errno)
        })
    }

    fn millis(&self) -> c_int {
        self.deadline.remaining().as_millis().try_into().unwrap_or(c_int::MAX).max(1)
    }
}
