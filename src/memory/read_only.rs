//! Memory that nobody writes.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::slice;
use std::sync::Arc;

use super::region::Sealed;
use super::registration::Writers;
use super::source::{Origin, Source, with_owner};
use crate::device::Pd;
use crate::error::{Error, Refused};
use crate::kinds::Access;
use crate::memory::{Allocation, Memory, MrConfig, Region, RegionKind};

/// The kind of a [`Region`] that nobody writes. Such a region derefs to its bytes.
#[derive(Debug)]
pub enum ReadOnly {}

impl RegionKind for ReadOnly {}

// SAFETY: it lends only shared references.
unsafe impl Sealed for ReadOnly {
    const WRITERS: Writers = Writers::Nobody;
    const NAME: &str = "ReadOnly";

    #[inline]
    fn into_memory(region: Region<Self>) -> Memory {
        Memory::ReadOnly(region)
    }

    fn from_memory(memory: Memory) -> Option<Region<Self>> {
        if let Memory::ReadOnly(region) = memory { Some(region) } else { None }
    }
}

impl Pd {
    /// Freezes `memory` and registers it, to be sent on any number of queue pairs at once.
    ///
    /// `access` is [`Access::NONE`], or [`Access::READ`] to let peers read it.
    pub fn register_read_only(
        &self,
        memory: Allocation,
        access: Access,
    ) -> Result<Region<ReadOnly>, Refused<Allocation, Error>> {
        Region::register(self, Source::of(memory), MrConfig::default().access(access))
    }

    /// Like [`register_read_only`](Self::register_read_only), with options, and for anything that
    /// holds bytes: an [`Allocation`], a `Vec<u8>`, an `Arc<[u8]>`, or a file mapped by the
    /// memmap2 crate. The bytes are not copied, and may have any address and length.
    ///
    /// After [`deregister`](Region::deregister), [`Allocation::into_owner`] gives `bytes` back. An
    /// allocation comes back as itself.
    ///
    /// ```
    /// # use qpair::*;
    /// # let pd = Device::open_default()?.alloc_pd()?;
    /// let config = MrConfig::default().access(Access::READ);
    /// let weights = pd.register_read_only_with(vec![7u8; 1001], config)?;
    /// assert_eq!((weights.remote().len(), weights[1000]), (1001, 7));
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// Among others, [`Unsupported`](crate::ErrorKind::Unsupported) for a shared mapping without
    /// write permission on Linux 6.1, which cannot pin one. A private mapping works there too.
    pub fn register_read_only_with<B: AsRef<[u8]> + Send + Sync + 'static>(
        &self,
        bytes: B,
        config: MrConfig,
    ) -> Result<Region<ReadOnly>, Refused<B, Error>> {
        let owner = Arc::new(bytes);
        // Asked once, since a second call might give other bytes.
        let view: &[u8] = (*owner).as_ref();
        let start = view.as_ptr();
        let len = view.len();
        let registered = match Allocation::around(owner).into_owner::<Allocation>() {
            Ok(plain) => Region::register(self, Source::of(plain), config).map_err(|refused| {
                let (error, plain) = refused.into_parts();
                Refused::new(error, Allocation::around(Arc::new(plain)))
            }),
            Err(owner) => {
                Region::register(self, Source::foreign(start, len, Origin::Pointer, owner), config)
            }
        };
        registered.map_err(with_owner)
    }
}

impl Deref for Region<ReadOnly> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in a source that `self` keeps. That is an allocation, or a slice
        // borrowed from an owner that nobody can move or change, or was promised to be as good by
        // the caller of `from_raw`. No registration of this kind lets a device write.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}
