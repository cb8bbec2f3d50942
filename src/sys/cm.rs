//! librdmacm: one identifier on its own non-blocking channel, and its events copied out.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::{self, null_mut};
use std::sync::Arc;

use super::bindings::*;
use super::handle::{Handle, resource};
use super::interfaces::read_address;
pub(crate) use super::path_record::PathRecord;
use super::{DeviceEntry, Errno};

type Channel = Handle<rdma_event_channel>;
resource!(rdma_event_channel, destroy_channel, ());
resource!(rdma_cm_id, rdma_destroy_id, Arc<Channel>);

/// # Safety
/// `channel` is live and has no identifiers.
unsafe fn destroy_channel(channel: *mut rdma_event_channel) -> c_int {
    // SAFETY: passed on from the caller.
    unsafe { rdma_destroy_event_channel(channel) };
    0
}

impl Channel {
    fn create() -> Result<Arc<Self>, Errno> {
        // SAFETY: the channel is new and needs nothing.
        let channel = unsafe { Self::own(rdma_create_event_channel(), ()) }?;
        super::fd::set_nonblocking(channel.fd())?;
        Ok(Arc::new(channel))
    }

    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).fd) }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd()
    }
}

/// librdmacm writes to an identifier in most calls, so all of those take `&mut self`.
pub(crate) struct Id {
    handle: Handle<rdma_cm_id>,
    /// The multicast group that it has asked to join.
    group: Option<SocketAddr>,
}

impl From<Handle<rdma_cm_id>> for Id {
    fn from(handle: Handle<rdma_cm_id>) -> Self {
        Self { handle, group: None }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // `rdma_destroy_id` leaves the group too, but leaks librdmacm's record of it.
        let _ = self.leave();
    }
}

pub(crate) struct Event {
    pub kind: rdma_cm_event_type,
    pub status: c_int,
    pub private_data: Vec<u8>,
    /// For RC: the read depths that would suit the peer, as (initiator, responder).
    pub depths: (u8, u8),
    /// For UD: the path, QP number and Q_Key.
    pub destination: (ibv_ah_attr, u32, u32),
    /// The new identifier of a connection request.
    pub request: Option<Result<Id, Errno>>,
}

impl Event {
    /// The status of an event that reports a failed call.
    pub fn errno(&self) -> Errno {
        Errno(self.status.saturating_abs())
    }
}

/// What `rdma_connect` and `rdma_accept` tell the peer.
#[derive(Default)]
pub(crate) struct Offer<'a> {
    pub private_data: &'a [u8],
    pub qp_num: u32,
    pub srq: bool,
    /// As (initiator, responder).
    pub depths: (u8, u8),
    pub retry_count: u8,
    pub rnr_retry_count: u8,
}

impl Offer<'_> {
    fn to_c(&self) -> rdma_conn_param {
        rdma_conn_param {
            private_data: self.private_data.as_ptr().cast(),
            private_data_len: self.private_data.len().try_into().unwrap_or(u8::MAX),
            initiator_depth: self.depths.0,
            responder_resources: self.depths.1,
            flow_control: 1,
            retry_count: self.retry_count,
            rnr_retry_count: self.rnr_retry_count,
            srq: self.srq.into(),
            qp_num: self.qp_num,
        }
    }
}

/// Calls a function of librdmacm with the identifier and `$arg`s, unless this is a forked child.
macro_rules! call {
    ($id:expr, $function:ident $(, $arg:expr)*) => {
        // SAFETY: the identifier is live and ours alone; pointer arguments outlive the call.
        $id.handle.usable().and_then(|id| Errno::check(unsafe { $function(id $(, $arg)*) }))
    };
}

impl Id {
    pub fn create(port_space: rdma_port_space) -> Result<Self, Errno> {
        Self::on_channel(Channel::create()?, port_space)
    }

    /// Replaces the identifier by a new one, and keeps the descriptor.
    pub fn renew(&mut self) -> Result<(), Errno> {
        // SAFETY: the identifier is live.
        let port_space = unsafe { (*self.as_ptr()).ps };
        *self = Self::on_channel(self.handle.parents().clone(), port_space)?;
        Ok(())
    }

    fn on_channel(channel: Arc<Channel>, port_space: rdma_port_space) -> Result<Self, Errno> {
        let mut id: *mut rdma_cm_id = null_mut();
        // SAFETY: the channel is live, and is kept as the parent.
        unsafe {
            Errno::check(rdma_create_id(channel.usable()?, &mut id, null_mut(), port_space))?;
            Handle::own(id, channel).map(Self::from)
        }
    }

    pub fn as_ptr(&self) -> *mut rdma_cm_id {
        self.handle.as_ptr()
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.handle.parents().fd()
    }

    /// The same descriptor, for use while the identifier is borrowed.
    pub fn channel(&self) -> impl AsFd + use<> {
        self.handle.parents().clone()
    }

    /// The path, once the route is resolved.
    pub fn path(&self) -> Option<PathRecord> {
        // SAFETY: the identifier is live, and has `num_paths` records.
        unsafe {
            let route = &(*self.as_ptr()).route;
            route.path_rec.as_ref().filter(|_| route.num_paths > 0).map(PathRecord::from_c)
        }
    }

    /// The device and port, once the identifier is bound to one.
    pub fn device(&self) -> Option<(DeviceEntry, u8)> {
        // SAFETY: the identifier is live, and holds librdmacm's context for its device.
        unsafe {
            let context = ptr::NonNull::new((*self.as_ptr()).verbs)?.as_ptr();
            Some((DeviceEntry::read((*context).device), (*self.as_ptr()).port_num))
        }
    }

    /// The local and the peer's address, unspecified where there is none yet.
    pub fn addresses(&self) -> (SocketAddr, SocketAddr) {
        // SAFETY: the identifier is live, and both unions are initialised in full.
        unsafe {
            let addr = &(*self.as_ptr()).route.addr;
            (from_c(&addr.__bindgen_anon_1.src_storage), from_c(&addr.__bindgen_anon_2.dst_storage))
        }
    }

    pub fn bind(&mut self, local: SocketAddr) -> Result<(), Errno> {
        let mut local = to_c(local);
        call!(self, rdma_bind_addr, (&raw mut local).cast())
    }

    pub fn listen(&mut self, backlog: c_int) -> Result<(), Errno> {
        call!(self, rdma_listen, backlog)
    }

    pub fn resolve_addr(&mut self, peer: SocketAddr, millis: c_int) -> Result<(), Errno> {
        let mut peer = to_c(peer);
        call!(self, rdma_resolve_addr, null_mut(), (&raw mut peer).cast(), millis)
    }

    pub fn resolve_route(&mut self, millis: c_int) -> Result<(), Errno> {
        call!(self, rdma_resolve_route, millis)
    }

    /// Takes the place of `resolve_route`, and raises the same event.
    pub fn set_path(&mut self, path: &PathRecord) -> Result<(), Errno> {
        self.set_option(RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &mut path.to_option())
    }

    pub fn set_type_of_service(&mut self, class: u8) -> Result<(), Errno> {
        self.set_option(RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &mut [class])
    }

    fn set_option(&mut self, level: u32, name: u32, value: &mut [u8]) -> Result<(), Errno> {
        let level = level as c_int;
        let name = name as c_int;
        call!(self, rdma_set_option, level, name, value.as_mut_ptr().cast(), value.len())
    }

    /// Connecting or joining through an identifier without a device crashes librdmacm.
    fn require_device(&self) -> Result<(), Errno> {
        self.device().map(drop).ok_or(Errno(libc::ENODEV))
    }

    pub fn connect(&mut self, offer: &Offer<'_>) -> Result<(), Errno> {
        self.require_device()?;
        call!(self, rdma_connect, &mut offer.to_c())
    }

    pub fn accept(&mut self, offer: &Offer<'_>) -> Result<(), Errno> {
        self.require_device()?;
        call!(self, rdma_accept, &mut offer.to_c())
    }

    pub fn reject(&mut self, private_data: &[u8]) -> Result<(), Errno> {
        let len = private_data.len().try_into().unwrap_or(u8::MAX);
        call!(self, rdma_reject, private_data.as_ptr().cast(), len)
    }

    pub fn establish(&mut self) -> Result<(), Errno> {
        call!(self, rdma_establish)
    }

    pub fn disconnect(&mut self) -> Result<(), Errno> {
        call!(self, rdma_disconnect)
    }

    pub fn join(&mut self, group: SocketAddr) -> Result<(), Errno> {
        self.require_device()?;
        let mut address = to_c(group);
        call!(self, rdma_join_multicast, (&raw mut address).cast(), null_mut())?;
        self.group = Some(group);
        Ok(())
    }

    pub fn leave(&mut self) -> Result<(), Errno> {
        let Some(mut group) = self.group.take().map(to_c) else { return Ok(()) };
        call!(self, rdma_leave_multicast, (&raw mut group).cast())
    }

    /// The attributes that the connection needs for the step into `qp_state`.
    pub fn qp_attr(&mut self, qp_state: ibv_qp_state) -> Result<ibv_qp_attr, Errno> {
        let mut attr = ibv_qp_attr { qp_state, ..Default::default() };
        call!(self, rdma_init_qp_attr, &mut attr, &mut 0)?;
        Ok(attr)
    }

    /// Whether the kernel has an event. librdmacm may still swallow it.
    pub fn has_event(&self) -> bool {
        let mut fd = libc::pollfd { fd: self.fd().as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: there is one entry, and it is writable.
        unsafe { libc::poll(&mut fd, 1, 0) > 0 }
    }

    /// Reads and acknowledges one event.
    pub fn take_event(&mut self) -> Result<Option<Event>, Errno> {
        let channel = self.handle.parents().usable()?;
        let mut raw: *mut rdma_cm_event = null_mut();
        // SAFETY: `errno` is this thread's. The channel is live, and carries events of this
        // identifier alone.
        let code = unsafe {
            *libc::__errno_location() = 0;
            rdma_get_cm_event(channel, &mut raw)
        };
        // If librdmacm itself fails at an event, the status is -1 and the cause is in `errno`.
        let own_failure =
            std::io::Error::last_os_error().raw_os_error().filter(|&errno| errno != 0);
        if Errno::unless_empty(Errno::check(code))?.is_none() {
            return Ok(None);
        }
        // SAFETY: the event and its private data are valid until it is acknowledged. It was
        // zeroed in full, and both parameter forms start with the private data and its length.
        unsafe {
            let rdma_cm_event { id, event: kind, status, param, .. } = *raw;
            let conn = param.conn;
            let ud = param.ud;
            let private_data = if conn.private_data.is_null() {
                Vec::new()
            } else {
                std::slice::from_raw_parts(conn.private_data.cast(), conn.private_data_len.into())
                    .to_vec()
            };
            rdma_ack_cm_event(raw);
            Ok(Some(Event {
                kind,
                status: own_failure.filter(|_| status == -1).map_or(status, |errno| -errno),
                private_data,
                depths: (conn.initiator_depth, conn.responder_resources),
                destination: (ud.ah_attr, ud.qp_num, ud.qkey),
                request: (kind == RDMA_CM_EVENT_CONNECT_REQUEST).then(|| Self::adopt(id)),
            }))
        }
    }

    /// Moves a connection request's identifier to a channel of its own, or else destroys it.
    ///
    /// # Safety
    /// `id` is live and nobody else's, and its event was acknowledged.
    unsafe fn adopt(id: *mut rdma_cm_id) -> Result<Self, Errno> {
        // SAFETY: the identifier is ours; it ends up owned, with its channel, or destroyed.
        unsafe {
            Channel::create()
                .and_then(|channel| {
                    Errno::check(rdma_migrate_id(id, channel.as_ptr()))?;
                    Handle::own(id, channel).map(Self::from)
                })
                .inspect_err(|_| _ = rdma_destroy_id(id))
        }
    }
}

/// The union in which librdmacm keeps an address of either family.
type CAddress = rdma_addr__bindgen_ty_1;

fn to_c(address: SocketAddr) -> CAddress {
    let mut c = CAddress::default();
    match address {
        SocketAddr::V4(v4) => {
            c.src_sin = libc::sockaddr_in {
                sin_family: libc::AF_INET as libc::sa_family_t,
                sin_port: v4.port().to_be(),
                sin_addr: libc::in_addr { s_addr: u32::from_ne_bytes(v4.ip().octets()) },
                sin_zero: [0; 8],
            };
        }
        SocketAddr::V6(v6) => {
            c.src_sin6 = libc::sockaddr_in6 {
                sin6_family: libc::AF_INET6 as libc::sa_family_t,
                sin6_port: v6.port().to_be(),
                sin6_flowinfo: v6.flowinfo(),
                sin6_addr: libc::in6_addr { s6_addr: v6.ip().octets() },
                sin6_scope_id: v6.scope_id(),
            };
        }
    }
    c
}

fn from_c(storage: &libc::sockaddr_storage) -> SocketAddr {
    // SAFETY: the storage is large enough for an address of any family.
    unsafe { read_address(ptr::from_ref(storage).cast()) }.unwrap_or(([0; 4], 0).into())
}
