//! SRD's send queue, through the `ibv_wr_*` calls. Its receives and its CQ take the classic verbs.
//!
//! EFA wants one piece with a valid key even where no bytes move. So each queue pair has an *empty
//! piece*, with a length of 0.

mod calls;
mod held;
mod send;

use std::sync::Arc;

use self::held::HeldPages;
pub(crate) use self::send::SendWriter;
use super::{HeldRequests, Piece};
use crate::sys::{SrdFeatures, ibv_qp};

/// What an SRD queue pair has beside its C object. Once it is dropped, no held request is posted.
pub(super) struct SrdQp {
    held: Arc<HeldPages>,
    features: SrdFeatures,
    empty_piece: Piece,
}

impl SrdQp {
    /// # Safety
    /// `qp` was made by `Qp::create_srd`. It outlives this, and is modified or queried only inside
    /// [`exclusively`](Self::exclusively).
    pub unsafe fn new(qp: *mut ibv_qp, features: SrdFeatures, empty_piece: Piece) -> Self {
        // SAFETY: passed on from the caller; our `Drop` closes it.
        Self { held: Arc::new(unsafe { HeldPages::new(qp) }), features, empty_piece }
    }

    /// Without reads and writes it is no limit, so that the writer gets to say what is missing.
    pub fn rdma_limit(&self) -> u32 {
        let SrdFeatures { reads, writes, max_rdma_size, .. } = self.features;
        if reads || writes { max_rdma_size } else { u32::MAX }
    }

    pub fn empty_piece(&self) -> Piece {
        self.empty_piece
    }

    pub fn writer(&self) -> SendWriter {
        SendWriter::new(self.held.clone(), self.features, self.empty_piece)
    }

    pub fn held(&self) -> Arc<dyn HeldRequests> {
        self.held.clone()
    }

    /// Runs `call` while no held request is being posted.
    pub fn exclusively<R>(&self, call: impl FnOnce() -> R) -> R {
        self.held.exclusively(call)
    }
}

impl Drop for SrdQp {
    fn drop(&mut self) {
        self.held.close();
    }
}
