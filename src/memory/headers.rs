//! Room for the routing headers (GRHs) that a device writes in front of received datagrams.

use crate::backend::Piece;
use crate::device::Pd;
use crate::error::Result;
use crate::kinds::Access;
use crate::memory::{Allocation, Exposed, Region};

pub(crate) const GRH_LEN: usize = 40;

/// A copy of one header, not yet parsed.
#[derive(Clone, Copy, Default)]
pub(crate) struct RoutingHeader([u64; GRH_LEN / 8]);

impl RoutingHeader {
    pub fn bytes(&self) -> [u8; GRH_LEN] {
        std::array::from_fn(|at| self.0[at / 8].to_ne_bytes()[at % 8])
    }
}

/// One header for each slot of a receive queue, so that users' buffers need no room for it.
#[derive(Clone)]
pub(crate) struct RoutingHeaders {
    region: Region<Exposed>,
    first: Piece,
}

impl RoutingHeaders {
    pub fn new(pd: &Pd, slots: usize) -> Result<Self> {
        let region = pd.expose(Allocation::new(slots * GRH_LEN)?, Access::NONE)?;
        Ok(Self { first: region.slice(..GRH_LEN)?.piece(pd.id())?, region })
    }

    #[inline]
    pub fn piece(&self, slot: usize) -> Piece {
        Piece { address: self.first.address + (slot * GRH_LEN) as u64, ..self.first }
    }

    #[inline]
    pub fn read(&self, slot: usize) -> RoutingHeader {
        RoutingHeader(self.region.load_words(slot * GRH_LEN).unwrap_or_default())
    }
}
