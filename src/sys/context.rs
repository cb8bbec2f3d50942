//! The device list, and an open device's queries and events.

use std::ffi::{CStr, c_int};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use super::Errno;
use super::bindings::*;
use super::handle::{Handle, resource};

pub(crate) struct DeviceList {
    list: NonNull<*mut ibv_device>,
    len: usize,
}

/// What is known of a device without opening it.
#[derive(Clone, Debug)]
pub(crate) struct DeviceEntry {
    pub name: String,
    /// Its file under `/dev/infiniband`.
    pub file: String,
    pub transport: ibv_transport_type,
}

impl DeviceEntry {
    /// # Safety
    /// `device` is live.
    pub(super) unsafe fn read(device: *mut ibv_device) -> Self {
        // SAFETY: libibverbs ends both names with a zero, and never changes these fields.
        unsafe {
            Self {
                name: CStr::from_ptr((*device).name.as_ptr()).to_string_lossy().into(),
                file: CStr::from_ptr((*device).dev_name.as_ptr()).to_string_lossy().into(),
                transport: (*device).transport_type,
            }
        }
    }
}

impl DeviceList {
    pub fn get() -> Result<Self, Errno> {
        let mut len: c_int = 0;
        // SAFETY: `len` is writable.
        let list = Errno::check_ptr(unsafe { ibv_get_device_list(&mut len) })?;
        Ok(Self { list, len: usize::try_from(len).unwrap_or(0) })
    }

    fn devices(&self) -> &[*mut ibv_device] {
        // SAFETY: the list has `len` entries until it is freed.
        unsafe { std::slice::from_raw_parts(self.list.as_ptr(), self.len) }
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn entries(&self) -> Vec<DeviceEntry> {
        // SAFETY: the list keeps its devices alive.
        self.devices().iter().map(|&device| unsafe { DeviceEntry::read(device) }).collect()
    }

    pub fn open(&self, position: usize) -> Result<Context, Errno> {
        let device = *self.devices().get(position).ok_or(Errno(libc::ENODEV))?;
        // SAFETY: the device is live, and an open context stays valid after the list is freed.
        unsafe { Context::own(ibv_open_device(device), ()) }
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list came from `ibv_get_device_list`, and is freed once.
        unsafe { ibv_free_device_list(self.list.as_ptr()) }
    }
}

pub(crate) type Context = Handle<ibv_context>;
resource!(ibv_context, ibv_close_device, ());

/// An event with its subject copied out, so that it can be acknowledged at once.
pub(crate) struct AsyncEvent {
    pub kind: ibv_event_type,
    pub element: Element,
}

pub(crate) enum Element {
    Qp(u32),
    Cq(usize),
    Srq(usize),
    Port(u8),
    Device,
}

impl Context {
    pub fn entry(&self) -> DeviceEntry {
        // SAFETY: a context keeps its device alive.
        unsafe { DeviceEntry::read((*self.as_ptr()).device) }
    }

    #[inline]
    pub fn ops(&self) -> &ibv_context_ops {
        // SAFETY: the context is live, and its table is not written after it was opened.
        unsafe { &(*self.as_ptr()).ops }
    }

    /// The device's directory under `/sys/class/infiniband`.
    pub fn sysfs_dir(&self) -> std::path::PathBuf {
        // SAFETY: a context keeps its device alive, and libibverbs ends the path with a zero.
        let path = unsafe { CStr::from_ptr((*(*self.as_ptr()).device).ibdev_path.as_ptr()) };
        path.to_string_lossy().into_owned().into()
    }

    pub fn completion_vectors(&self) -> c_int {
        // SAFETY: the context is live.
        unsafe { (*self.as_ptr()).num_comp_vectors }
    }

    pub fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).async_fd) }
    }

    pub fn query_device(&self) -> Result<ibv_device_attr, Errno> {
        let mut attr = ibv_device_attr::default();
        // SAFETY: the context is live and `attr` is writable.
        Errno::check(unsafe { ibv_query_device(self.usable()?, &mut attr) })?;
        Ok(attr)
    }

    pub fn query_port(&self, port: u8) -> Result<ibv_port_attr, Errno> {
        let mut attr = ibv_port_attr::default();
        // SAFETY: the exported function writes the oldest form of the struct, a prefix of ours.
        Errno::check(unsafe { ibv_query_port(self.usable()?, port, (&raw mut attr).cast()) })?;
        Ok(attr)
    }

    pub fn query_pkey(&self, port: u8, index: u16) -> Result<u16, Errno> {
        let mut pkey: __be16 = 0;
        // SAFETY: the context is live and `pkey` is writable.
        Errno::check(unsafe { ibv_query_pkey(self.usable()?, port, index.into(), &mut pkey) })?;
        Ok(u16::from_be(pkey))
    }

    /// The filled GID entries of all ports.
    pub fn query_gid_table(&self) -> Result<Vec<ibv_gid_entry>, Errno> {
        const SIZE: usize = size_of::<ibv_gid_entry>();
        let query = |room: usize| -> Result<Vec<ibv_gid_entry>, Errno> {
            let mut table = vec![ibv_gid_entry::default(); room];
            // SAFETY: the table has `room` entries of `SIZE` bytes.
            let filled =
                unsafe { _ibv_query_gid_table(self.usable()?, table.as_mut_ptr(), room, 0, SIZE) };
            table.truncate(Errno::check_count(filled as c_int)?);
            Ok(table)
        };
        match query(64) {
            // Too small. The kernel's reply is limited to 16 bits of length.
            Err(Errno(libc::EINVAL)) => query(usize::from(u16::MAX) / SIZE),
            other => other,
        }
    }

    /// Reads and acknowledges one event. The descriptor must be non-blocking.
    pub fn take_async_event(&self) -> Result<Option<AsyncEvent>, Errno> {
        let mut event = ibv_async_event::default();
        // SAFETY: the context is live and `event` is writable.
        let code = unsafe { ibv_get_async_event(self.usable()?, &mut event) };
        if Errno::unless_empty(Errno::check(code))?.is_none() {
            return Ok(None);
        }
        // SAFETY: the type says which member is set, and destroying that object blocks until
        // the event is acknowledged.
        let element = unsafe {
            match event.event_type {
                IBV_EVENT_QP_FATAL..=IBV_EVENT_PATH_MIG_ERR | IBV_EVENT_QP_LAST_WQE_REACHED => {
                    Element::Qp((*event.element.qp).qp_num)
                }
                IBV_EVENT_CQ_ERR => Element::Cq((*event.element.cq).cq_context.addr()),
                IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED => {
                    Element::Srq((*event.element.srq).srq_context.addr())
                }
                IBV_EVENT_PORT_ACTIVE..=IBV_EVENT_SM_CHANGE
                | IBV_EVENT_CLIENT_REREGISTER
                | IBV_EVENT_GID_CHANGE => Element::Port(event.element.port_num as u8),
                _ => Element::Device,
            }
        };
        // SAFETY: the event came from `ibv_get_async_event`, and is acknowledged once.
        unsafe { ibv_ack_async_event(&mut event) };
        Ok(Some(AsyncEvent { kind: event.event_type, element }))
    }
}
