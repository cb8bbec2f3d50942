//! Why a device would not make one more object.

use std::fmt::Display;

use super::quirks::Resizing;
use crate::device::Device;
use crate::error::host::{self, Need, OBJECTS};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::{self, Errno, live_handles};

/// What was to be made. The numbers are bytes of memory; for a queue, a generous estimate.
#[derive(Clone, Copy)]
pub(crate) enum Object {
    Pd,
    Cq(u64),
    Qp(u64),
    Srq(u64),
    Region(u64),
    Window,
    AddressHandle,
}

/// The kernel keeps a few objects of each kind for itself.
const KERNEL_SHARE: usize = 16;

const DOOMED: &str = ". One that was dropped with requests in flight may count until its CQs \
    have been polled past its last result, and one with unsolicited writes until their CQ is polled";

const PAGES: &str = "EFA also limits the number of pages that are registered, in one region and \
    in all together. Huge pages need far fewer: see `Allocation::huge`";

impl Object {
    /// About the most bytes that a driver takes for a queue of `depth` entries, each with `sges`
    /// pieces or `inline` bytes. The entries of a CQ have neither.
    pub fn queue_bytes(depth: u32, sges: u32, inline: u32) -> u64 {
        let header = if sges == 0 { 128 } else { 256 };
        let entry = header + (16 * u64::from(sges)).max(inline.into());
        (u64::from(depth) + 1).next_power_of_two().saturating_mul(entry.next_power_of_two())
    }

    /// The device's maximum with its name, and how many of the kind this process holds.
    fn count(self, attr: &sys::ibv_device_attr) -> (&'static str, i32, usize) {
        match self {
            Self::Pd => ("max_pd", attr.max_pd, live_handles::<sys::ibv_pd>()),
            Self::Cq(_) => ("max_cq", attr.max_cq, live_handles::<sys::ibv_cq>()),
            Self::Qp(_) => ("max_qp", attr.max_qp, live_handles::<sys::ibv_qp>()),
            Self::Srq(_) => ("max_srq", attr.max_srq, live_handles::<sys::ibv_srq>()),
            Self::Region(_) => ("max_mr", attr.max_mr, live_handles::<sys::ibv_mr>()),
            Self::Window => ("max_mw", attr.max_mw, live_handles::<sys::ibv_mw>()),
            Self::AddressHandle => ("max_ah", attr.max_ah, live_handles::<sys::ibv_ah>()),
        }
    }
}

impl Device {
    /// Refuses to resize a CQ to `capacity` where that could break it. `what` follows "cannot".
    pub(crate) fn check_resize(&self, capacity: u32, what: impl Display) -> Result<()> {
        let cause = match self.quirks().resizing {
            Resizing::Safe => return Ok(()),
            Resizing::UnmapsFirst => {
                let bytes = Object::queue_bytes(capacity, 0, 0);
                let no_room = |errno| self.cannot_create(Object::Cq(bytes), what, errno);
                return sys::os::try_mapping(bytes as usize).map_err(no_room);
            }
            Resizing::Unknown => "cannot resize a CQ, or is not known to do so safely".into(),
            Resizing::Unsafe(fault) => format!("cannot resize a CQ safely, since {fault}"),
        };
        let message = format!("cannot {what}: the driver {cause}. Make a larger one");
        Err(Error::new(ErrorKind::Unsupported, message).with_errno(Errno(libc::EOPNOTSUPP)))
    }

    /// The error for a failed attempt to make `object`. `what` follows "cannot".
    #[cold]
    pub(crate) fn cannot_create(&self, object: Object, what: impl Display, errno: Errno) -> Error {
        if errno.0 == libc::EAGAIN {
            return match host::rdma_cgroup(&[OBJECTS], Some(self.name())) {
                Some(diagnosis) => Error::diagnosed(what, errno, diagnosis),
                None => Error::undiagnosed(what, errno),
            };
        }
        let need = match object {
            Object::Cq(bytes) | Object::Qp(bytes) | Object::Srq(bytes) => {
                let pinned = if self.quirks().queues_are_kernel_memory { 0 } else { bytes };
                Need { mapped: bytes, pinned }
            }
            Object::Region(pinned) => Need { mapped: 0, pinned },
            _ => Need::default(),
        };
        if let Some(diagnosis) = host::diagnose(errno, need) {
            return Error::diagnosed(what, errno, diagnosis);
        }
        // Drivers do not agree on the errno for a full table.
        let may_be_full = matches!(errno.0, libc::ENOMEM | libc::ENOSPC | libc::EINVAL);
        let attr = may_be_full.then(|| self.context().query_device().ok()).flatten();
        let Some((name, most @ 1.., held)) = attr.map(|attr| object.count(&attr)) else {
            return Error::os(what, errno);
        };
        let limit = format!("The {name} of {} is {most}, for all programs together", self.name());
        if held + KERNEL_SHARE.min(most as usize / 8) >= most as usize {
            let mut text = format!("{limit}, and this process holds {held}. Drop or reuse some");
            if matches!(object, Object::Qp(_)) {
                text += DOOMED;
            }
            return Error::diagnosed(what, errno, (ErrorKind::LimitExceeded, text));
        }
        let error = Error::os(what, errno);
        match (object, errno.0) {
            (Object::Region(_), libc::ENOMEM) if self.quirks().has_page_budget => error.and(PAGES),
            _ => error,
        }
        .and(format_args!("{limit}; `rdma resource` shows what others hold"))
    }
}
