//! The passive side, until it accepts.

use std::fmt;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::address::{self, cannot_bind};
use super::failure::{TAKE_REQUEST, device_removed, why_swallowed};
use super::identifier::{self, Service, check_private_data};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kinds::{Rc, TransportKind};
use crate::sys;
use crate::sys::cm::{Event, Id};
use crate::wait::Deadline;

/// The kernel cuts this to its own limit.
const BACKLOG: i32 = 1024;

/// Listens on a socket address for requests of the transport `T`. The [module](super) has an example.
///
/// Its file descriptor is readable while [`poll`](Self::poll) has something to report.
pub struct Listener<T: Service = Rc> {
    #[cfg(feature = "tokio")]
    reactor: crate::wait::reactor::Registration,
    id: Id,
    device_is_gone: bool,
    transport: PhantomData<T>,
}

impl<T: Service> Listener<T> {
    /// Listens on `local`. An unspecified address stands for every device, and port 0 for any port.
    ///
    /// `0.0.0.0` takes IPv4 clients only. `[::]` takes both families, unless the system sets
    /// `bindv6only`. A link-local address needs its scope only if several interfaces have it.
    ///
    /// # Errors
    /// [`NoDevice`](crate::ErrorKind::NoDevice) if the address is on no RDMA device,
    /// [`AddressInUse`](crate::ErrorKind::AddressInUse) if the port is taken, and
    /// [`PermissionDenied`](crate::ErrorKind::PermissionDenied) for a privileged port.
    #[doc(alias("rdma_bind_addr", "rdma_listen"))]
    pub fn bind(local: SocketAddr) -> Result<Self> {
        let mut id = identifier::create::<T>()?;
        address::bind(&mut id, local)?;
        id.listen(BACKLOG).map_err(|errno| cannot_bind(local, errno))?;
        Ok(Self {
            #[cfg(feature = "tokio")]
            reactor: Default::default(),
            id,
            device_is_gone: false,
            transport: PhantomData,
        })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.id.local_addr()
    }

    /// Opens the device and port that have its address. A listener on an unspecified address has
    /// none; there, open the device of each [`Incoming`].
    pub fn open_device(&self) -> Result<Device> {
        self.id.open_device()
    }

    /// The next request, if there is one.
    ///
    /// # Errors
    /// [`DeviceGone`](crate::ErrorKind::DeviceGone) is final. So are
    /// [`Forked`](crate::ErrorKind::Forked), and the EACCES that follows a `setuid`. Any other
    /// error, such as a lack of file descriptors, means that one request was turned away; the
    /// listener goes on working.
    #[doc(alias = "rdma_get_request")]
    pub fn poll(&mut self) -> Result<Option<Incoming<T>>> {
        while !self.device_is_gone {
            let had_event = self.id.has_event();
            let Some(event) = self.id.next_event()? else {
                return had_event.then(why_swallowed).flatten().map_or(Ok(None), Err);
            };
            self.device_is_gone = event.kind == sys::RDMA_CM_EVENT_DEVICE_REMOVAL;
            if let Some(request) = event.request {
                let id = request.map_err(|errno| Error::os(TAKE_REQUEST, errno))?;
                let Event { private_data, depths, .. } = event;
                return Ok(Some(Incoming { id, private_data, depths, transport: PhantomData }));
            }
        }
        Err(device_removed())
    }

    /// Sleeps until there is a request.
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if none came.
    pub fn wait(&mut self, timeout: Duration) -> Result<Incoming<T>> {
        let deadline = Deadline::after(timeout);
        let incoming = deadline.wait_on(&mut *self, |listener| listener.poll())?;
        incoming.ok_or_else(|| {
            deadline.missed(format_args!("nobody connected to {}", self.local_addr()))
        })
    }

    /// Awaits the next request. No request is lost if the future is dropped.
    #[cfg(feature = "tokio")]
    pub async fn next(&mut self) -> Result<Incoming<T>> {
        loop {
            if let Some(incoming) = self.poll()? {
                return Ok(incoming);
            }
            self.reactor.sleep(&[self.id.fd()], None).await?;
        }
    }

    /// The C handle, for options that this library lacks. Do not destroy it.
    pub fn as_raw(&self) -> *mut sys::rdma_cm_id {
        self.id.as_ptr()
    }
}

impl<T: Service> AsFd for Listener<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.fd()
    }
}

/// A peer's request, to [accept](Self::accept) or [reject](Self::reject). Dropping it rejects it.
pub struct Incoming<T: Service = Rc> {
    pub(super) id: Id,
    pub(super) private_data: Vec<u8>,
    pub(super) depths: (u8, u8),
    transport: PhantomData<T>,
}

impl<T: Service> Incoming<T> {
    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.id.peer_addr()
    }

    /// The address of ours that the peer has called.
    pub fn local_addr(&self) -> SocketAddr {
        self.id.local_addr()
    }

    /// The private data of the request. The protocol pads it with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Opens the device and port that the request came in on.
    pub fn open_device(&self) -> Result<Device> {
        self.id.open_device()
    }

    /// The name of that device, for a program that has it open already.
    pub fn device_name(&self) -> String {
        self.id.device_name().unwrap_or_default()
    }

    /// Refuses the request. The peer finds `private_data` in [`Error::rejection_data`]; it can have
    /// up to 148 bytes on RC, and 136 on UD.
    ///
    /// Give a reason: without one, the peer cannot tell a refusal from having called the wrong
    /// address of this host.
    #[doc(alias = "rdma_reject")]
    pub fn reject(mut self, private_data: &[u8]) -> Result<()> {
        let limit = if T::KIND == TransportKind::Ud { 136 } else { 148 };
        check_private_data(private_data, limit, "a rejection")?;
        match self.id.reject(private_data) {
            // The peer has given up already.
            Ok(()) | Err(sys::Errno(libc::EINVAL)) => Ok(()),
            Err(errno) => Err(Error::os(format_args!("reject {}", self.peer_addr()), errno)),
        }
    }
}

impl<T: Service> fmt::Debug for Listener<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({} on {})", T::KIND, self.local_addr())
    }
}

impl<T: Service> fmt::Debug for Incoming<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Incoming({} from {})", T::KIND, self.peer_addr())
    }
}
