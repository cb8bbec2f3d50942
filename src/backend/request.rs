//! A checked request, as every writer takes it.
//!
//! These types are built and taken apart within one inlined post, so they never reach memory.

use super::ProviderAh;
use crate::kinds::Access;
use crate::sys;

/// A range of registered memory, as the device names it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Piece {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

/// The local side of a request.
#[derive(Clone, Copy)]
pub(crate) enum Data<'m> {
    /// With a length of 0 it stands for no piece. To some devices such a piece would mean 2 GiB.
    One(Piece),
    /// None of them is empty.
    List(&'m [Piece]),
    /// At least one byte, to be copied.
    Inline(&'m [u8]),
    Window(Binding),
}

impl Data<'_> {
    pub const NONE: Self = Self::One(Piece { address: 0, len: 0, key: 0 });

    #[inline(always)]
    pub fn pieces(&self) -> usize {
        match self {
            Self::One(piece) => (piece.len > 0).into(),
            Self::List(pieces) => pieces.len(),
            Self::Inline(_) => 1,
            Self::Window(_) => 0,
        }
    }
}

/// A window, and the range of a region that it is to lend.
#[derive(Clone, Copy)]
pub(crate) struct Binding {
    pub window: *mut sys::ibv_mw,
    pub key: u32,
    pub next_key: u32,
    pub region: *mut sys::ibv_mr,
    pub region_key: u32,
    pub address: u64,
    pub len: u64,
    pub access: Access,
}

/// An address at the peer.
#[derive(Clone, Copy)]
pub(crate) struct Remote {
    pub address: u64,
    pub key: u32,
}

/// Immediates and keys are in the host's byte order.
#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Send,
    SendWithImm(u32),
    SendWithInvalidate(u32),
    Write(Remote),
    WriteWithImm(Remote, u32),
    Read(Remote),
    CompareSwap {
        word: Remote,
        expected: u64,
        new: u64,
    },
    FetchAdd {
        word: Remote,
        add: u64,
    },
    /// It takes [`Data::Window`], as nothing else does.
    Bind,
    Invalidate(u32),
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Default, PartialEq)]
    pub(crate) struct SendFlags: u32 {
        const FENCED = sys::IBV_SEND_FENCE;
        const SIGNALED = sys::IBV_SEND_SIGNALED;
        const SOLICITED = sys::IBV_SEND_SOLICITED;
    }
}

/// Where a request goes, on a transport without connections.
#[derive(Clone, Copy)]
pub(crate) struct Destination<'m> {
    pub path: &'m ProviderAh,
    pub qp_num: u32,
    pub qkey: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct SendRequest<'m> {
    pub operation: Operation,
    pub flags: SendFlags,
    pub destination: Option<Destination<'m>>,
    pub data: Data<'m>,
}

#[derive(Clone, Copy)]
pub(crate) struct RecvRequest<'m> {
    /// Room for a datagram's routing header, which comes before the data.
    pub header: Option<Piece>,
    pub data: Data<'m>,
}
