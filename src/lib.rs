//! Safe RDMA over libibverbs. A queue pair's state is part of its type, and the device confirms
//! every transition.
//!
//! ```
#![doc = include_str!("../examples/loopback.rs")]
//! ```
//!
#![doc = include_str!("guide.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![deny(unsafe_code)]
#![warn(missing_docs)]

mod backend;
mod cq;
mod device;
mod error;
mod kinds;
mod memory;
mod post;
mod qp;
mod queue;
mod srq;
mod sys;
mod values;
mod wait;

// These come after `qp`, so that rustdoc lists the methods that they add to `Qp` after its own.
mod connect;
mod interop;
mod peer_qp;
#[cfg(feature = "tokio")]
pub mod service;

// What a first program needs. All else is in one of the groups below.
#[cfg(feature = "cm")]
pub use connect::cm;
pub use cq::{Completion, Cq};
pub use device::{Device, Pd};
pub use error::{Error, Result};
pub use kinds::{Access, Rc};
pub use memory::{Allocation, Buffer, Region};
pub use qp::{Qp, QpConfig};
pub use values::{Endpoint, RemoteSlice};

// Every type and trait of a group is at the root too. A function is not: `lookup_host` would
// collide with tokio's in a program that imports all of both.
#[doc(no_inline)]
pub use self::{
    addresses::{AddressHandle, AlternatePath, Gid, GidType, PKey, PathOptions, QKey, TimedStream},
    attributes::*,
    completions::*,
    devices::*,
    engines::*,
    errors::*,
    regions::*,
    requests::*,
    states::*,
    transports::*,
};

/// Where packets go: IP addresses as people write them, GIDs, keys, paths and address handles.
pub mod addresses {
    #[cfg(feature = "tokio")]
    pub use crate::connect::lookup_host;
    pub use crate::connect::{TimedStream, socket_addrs};
    pub use crate::device::AddressHandle;
    pub use crate::values::{AlternatePath, Gid, GidType, PKey, PathOptions, QKey};
}

/// What a step between states can set, and what the device reports of it.
pub mod attributes {
    pub use crate::qp::{Attrs, Finding, Migration, QpInfo, Verdict};
    pub use crate::values::{AckTimeout, Mtu, Psn, RetryCount, RnrRetry, RnrTimer};
}

/// What a [`Completion`] tells, and more ways to make, share and wait for a [`Cq`].
pub mod completions {
    pub use crate::cq::{CompletionChannel, CqConfig, CqHandle, Sender, Success};
    pub use crate::kinds::{CqId, RequestKind, Status};
}

/// Choosing a [`Device`] and its back end, and its limits, ports and events.
pub mod devices {
    pub use crate::backend::Backend;
    pub use crate::device::{DeviceInfo, Event, Events, GidEntry, LinkLayer};
    pub use crate::device::{PortInfo, PortState, Selector};
}

/// For transfer engines: page lists, and one queue pair type for RC and SRD.
pub mod engines {
    pub use crate::peer_qp::{PeerQp, PeerSetup};
    pub use crate::post::{Page, PageList};
}

/// The kinds of [`Error`], and the errors that give something back.
pub mod errors {
    pub use crate::error::{CompletionError, ErrorKind, PostError, Refused};
    pub use crate::kinds::Cause;
    pub use crate::qp::TransitionError;
}

/// Registered memory: the kinds of [`Region`], their options, pools and windows.
pub mod regions {
    #[doc(no_inline)]
    pub use self::Opaque as DmaBuf;
    pub use crate::memory::{Exposed, Opaque, ReadOnly, RegionKind};
    pub use crate::memory::{Memory, MrConfig, Pool, Window};
}

/// Every operation that can be posted, batches, and shared receive queues.
pub mod requests {
    pub use crate::kinds::SrqId;
    pub use crate::memory::SgList;
    pub use crate::post::{Postable, Readable, RecvBatch, Request, SendBatch, Writable};
    pub use crate::srq::{Srq, SrqConfig};
}

/// The states of a [`Qp`]: as types, as values, and as the sets that each method needs.
pub mod states {
    pub use crate::kinds::{CanEnterError, CanEnterRts, CanReceive, CanReconfigure, Initialized};
    pub use crate::kinds::{Errored, Init, Is, QpState, Reset, Rtr, Rts, Sqd, Sqe, State, Unknown};
    pub use crate::qp::AnyQp;
}

/// The transports beside [`Rc`], what each can do, and the two modes of posting.
pub mod transports {
    #[cfg(feature = "efa")]
    pub use crate::kinds::Srd;
    pub use crate::kinds::{Connected, Connectionless, Reliable, Transport, TransportKind, Uc, Ud};
    pub use crate::kinds::{Managed, Mode, Raw};
    pub use crate::qp::ConnectionlessRtr;
}

/// The C types behind `as_raw`, `from_raw` and the [raw](Raw) posts, as rdma-core's manual describes them.
pub mod ffi {
    #[cfg(feature = "cm")]
    pub use crate::sys::rdma_cm_id;
    pub use crate::sys::{IBV_QP_INIT_ATTR_PD, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};
    pub use crate::sys::{IBV_SEND_FENCE, IBV_SEND_INLINE, IBV_SEND_SIGNALED, IBV_SEND_SOLICITED};
    pub use crate::sys::{IBV_WC_GRH, IBV_WC_RECV, IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_SUCCESS};
    pub use crate::sys::{IBV_WC_WITH_IMM, IBV_WC_WITH_INV, IBV_WC_WR_FLUSH_ERR};
    pub use crate::sys::{
        IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_RDMA_READ,
    };
    pub use crate::sys::{IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM};
    pub use crate::sys::{IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_SEND_WITH_INV};
    pub use crate::sys::{ibv_ah, ibv_comp_channel, ibv_context, ibv_cq, ibv_mr, ibv_mw, ibv_pd};
    pub use crate::sys::{ibv_qp, ibv_recv_wr, ibv_send_wr, ibv_sge, ibv_srq, ibv_wc};
    pub use crate::sys::{ibv_qp_cap, ibv_qp_init_attr, ibv_qp_init_attr_ex};
}
