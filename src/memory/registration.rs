//! One memory region of one protection domain.
#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::sync::Arc;

use super::checks;
use super::source::{Origin, Source};
use crate::device::Pd;
use crate::error::{Error, ErrorKind, Result};
use crate::kinds::Access;
use crate::memory::MrConfig;
use crate::sys;

pub(crate) struct Registration {
    /// It has a reference to `source` of its own.
    pub(super) mr: Mr,
    pub(crate) keys: Keys,
    pub(super) config: MrConfig,
    pub(super) source: Arc<Source>,
}

pub(super) enum Mr {
    Ours(sys::Mr),
    Foreign(sys::ForeignMr),
}

/// What requests need to name the region.
#[derive(Clone, Copy)]
pub(crate) struct Keys {
    pub pd: usize,
    pub address: u64,
    pub local: u32,
    pub remote: u32,
}

/// Who may write to the memory. All registrations of one source have the same.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Writers {
    Nobody,
    /// The device, for requests that own their piece.
    Requests,
    /// The device and peers, at any time.
    Anybody,
}

impl Writers {
    /// The C flags for these writers and the rights of peers.
    pub(super) fn flags(self, pd: &Pd, config: MrConfig) -> Result<u32> {
        let access = config.access;
        let (allowed, local) = match self {
            Self::Nobody => (Access::READ, 0),
            Self::Requests => (Access::NONE, sys::IBV_ACCESS_LOCAL_WRITE),
            Self::Anybody => (Access::all(), sys::IBV_ACCESS_LOCAL_WRITE),
        };
        if !allowed.contains(access) {
            return Err(Error::invalid(format!(
                "this kind of region can grant peers {allowed:?}, not {access:?}. Memory that \
                 peers write is made with `Pd::expose`"
            )));
        }
        if access.contains(Access::ATOMIC) && !pd.device.info().atomics {
            let message =
                format!("{} has no atomics; leave out `Access::ATOMIC`", pd.device.name());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let ordering = if config.relaxed_ordering { sys::IBV_ACCESS_RELAXED_ORDERING } else { 0 };
        Ok(local | access.bits() | ordering)
    }

    /// Why no window can be bound to memory that has these writers.
    pub(super) fn why_not_lendable(
        self,
        source: &Source,
        config: MrConfig,
    ) -> Option<&'static str> {
        match (self, &source.origin) {
            // The kernel's `REG_DMABUF_MR` refuses `IB_ACCESS_MW_BIND`.
            (_, Origin::DmaBuf { .. } | Origin::Unknown) => Some(
                "the kernel lets no window be bound to a dma-buf, and device memory is lent only if \
                 it comes from `Pd::register_device_pointer`",
            ),
            (Self::Requests, _) => Some("a buffer cannot be lent"),
            // An allocation is writable, and so can be pinned as a window needs it.
            (Self::Nobody, Origin::Pointer) if !config.is_lendable => Some(
                "these read-only bytes cannot be lent: register them with `MrConfig::lendable`",
            ),
            _ => None,
        }
    }
}

impl Registration {
    /// # Safety
    /// While it exists, the CPU gets references into `source` only as `writers` allows: none with
    /// `Anybody`, shared ones with `Nobody`, and with `Requests` only to a piece that no request has.
    pub(super) unsafe fn new(
        pd: &Pd,
        source: &Arc<Source>,
        writers: Writers,
        config: MrConfig,
    ) -> Result<Self> {
        let start = source.start();
        let len = source.registered_len();
        let natural = match source.origin {
            Origin::DmaBuf { offset, .. } => offset,
            Origin::Unknown => return Err(checks::cannot_register_again()),
            _ => start.addr() as u64,
        };
        let address = config.iova.unwrap_or(natural);
        checks::check_len(pd, source.len)?;
        checks::check_address(address, natural, len)?;
        if matches!(source.origin, Origin::DevicePointer) {
            checks::check_device_address(pd, address, natural, len)?;
        }
        checks::check_ram(source)?;
        let mut flags = writers.flags(pd, config)?;
        if pd.device.info().windows && writers.why_not_lendable(source, config).is_none() {
            flags |= sys::IBV_ACCESS_MW_BIND;
        }
        let is_ram = matches!(source.origin, Origin::Allocation | Origin::Pointer);
        if is_ram && address != natural && writers != Writers::Nobody {
            checks::check_provider_leaves_addresses_alone(pd)?;
        }
        // SAFETY: the region keeps the source. Peers may write only with `Writers::Anybody`, and
        // read besides only with `Writers::Nobody`, which the caller allows for. Where the provider
        // writes to a request's address, that is the CPU's, as checked above, or else whoever gave
        // the memory has promised to post no receive.
        let mr = unsafe {
            let pd = &pd.handle;
            let keep = source.clone();
            match &source.origin {
                Origin::DmaBuf { fd, offset } => {
                    sys::Mr::register_dmabuf(pd, fd.as_fd(), *offset, len, address, flags, keep)
                }
                _ => sys::Mr::register(pd, start, len, address, flags, keep),
            }
        };
        let mr = mr.map_err(|errno| checks::explain(pd, source, errno))?;
        Ok(Self::owned(mr, pd, address, config, source.clone()))
    }

    /// `mr` keeps `source`.
    pub(super) fn owned(
        mr: sys::Mr,
        pd: &Pd,
        address: u64,
        config: MrConfig,
        source: Arc<Source>,
    ) -> Self {
        let (local, remote) = mr.keys();
        let keys = Keys { pd: pd.id(), address, local, remote };
        Self { mr: Mr::Ours(mr), keys, config, source }
    }

    pub(super) fn as_raw(&self) -> *mut sys::ibv_mr {
        match &self.mr {
            Mr::Ours(mr) => mr.as_ptr(),
            Mr::Foreign(mr) => mr.as_ptr().cast(),
        }
    }

    /// Whether the source has a registration besides this one.
    pub(super) fn has_siblings(&self) -> bool {
        Arc::strong_count(&self.source) > 2
    }

    /// Like dropping, but tells whether it worked.
    pub(super) fn end(self) -> Result<Arc<Source>, (Error, Self)> {
        let ended = match self.mr {
            Mr::Ours(mr) => mr.destroy().map_err(|(errno, mr)| (errno, Mr::Ours(mr))),
            Mr::Foreign(mr) => mr.destroy().map_err(|(errno, mr)| (errno, Mr::Foreign(mr))),
        };
        match ended {
            Ok(()) => Ok(self.source),
            Err((errno, mr)) => Err((Error::os("deregister a region", errno), Self { mr, ..self })),
        }
    }
}
