//! Memory in C's form, for raw queue pairs.

use crate::error::Result;
use crate::memory::{Region, RegionKind};
use crate::sys::ibv_sge;

impl<K: RegionKind> Region<K> {
    /// This range as a scatter/gather element, for [raw](crate::Raw) posts.
    ///
    /// # Errors
    /// If it has 2 GiB or more.
    pub fn to_sge(&self) -> Result<ibv_sge> {
        Ok(self.piece(self.pd_id())?.into())
    }
}
