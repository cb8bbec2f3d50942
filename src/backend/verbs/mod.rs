//! The classic verbs: linked lists of C requests in, and arrays of `ibv_wc` out.

mod chain;
mod raw;
mod recv;
mod send;
mod source;

pub(crate) use raw::RawFailure;
pub(super) use raw::{post_recv, post_send, ring_with_refused_request};
pub(crate) use recv::RecvWriter;
pub(crate) use send::SendWriter;
pub(crate) use source::Source;

use super::Piece;
use crate::sys::ibv_sge;

/// Those of a device's `Quirks` that concern the form of requests and completions.
#[derive(Clone, Copy, Default)]
pub(crate) struct ProviderHabits {
    pub refuses_solicited: bool,
    pub truncates_receive_lengths: bool,
    pub flags_invalidations_as_checksums: bool,
}

impl From<Piece> for ibv_sge {
    #[inline(always)]
    fn from(Piece { address, len, key }: Piece) -> Self {
        Self { addr: address, length: len, lkey: key }
    }
}
