//! The C libraries, behind owning handles and `Result`s. Nothing here knows about states or slots.
#![allow(unsafe_code)]

mod bindings;
#[cfg(feature = "cm")]
pub(crate) mod cm;
mod context;
mod cq;
mod dv;
mod efa;
mod errno;
pub(crate) mod fd;
mod handle;
pub(crate) mod interfaces;
mod memory;
pub(crate) mod mlx5;
pub(crate) mod os;
#[cfg(feature = "cm")]
mod path_record;
pub(crate) mod process;
mod qp;
mod thread_domain;

pub use bindings::*;
pub(crate) use context::{AsyncEvent, Context, DeviceEntry, DeviceList, Element};
pub(crate) use cq::{CompChannel, Cq};
pub(crate) use efa::{Efa, SrdFeatures};
pub(crate) use errno::Errno;
pub(crate) use handle::{Keep, live_handles};
pub(crate) use memory::{Ah, ForeignMr, Mr, Mw, Pd};
pub(crate) use qp::{Qp, QpParents, Srq};
pub(crate) use thread_domain::{ParentDomain, ThreadDomain};

impl ibv_gid {
    pub(crate) fn octets(&self) -> [u8; 16] {
        // SAFETY: both members of the union are 16 bytes of plain integers.
        unsafe { self.raw }
    }
}
