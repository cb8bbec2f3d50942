//! The memory of a GPU or another device, named by a dma-buf or by a pointer.
#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::null;
use std::sync::Arc;

use super::checks;
use super::region::Sealed;
use super::registration::{Registration, Writers};
use super::source::{Origin, Source, with_owner};
use crate::device::Pd;
use crate::error::{Error, Refused, Result};
use crate::kinds::Access;
use crate::memory::{Allocation, Exposed, Memory, MrConfig, Region, RegionKind};
use crate::sys;

/// The kind of a [`Region`] whose bytes the CPU never touches, such as a GPU's. It was registered
/// as a [dma-buf](Pd::register_dmabuf_with) or by its [pointer](Pd::register_device_pointer).
///
/// It has no byte access and is never sent inline, and on mlx5 small messages are not delivered
/// through the completion (scatter-to-CQE). There is nothing to set. `docs/gpu.md` goes from a CUDA
/// pointer to a finished transfer.
///
/// Host memory can take this kind too, so that code which only moves bytes has one type for both:
///
/// ```
/// # use qpair::*;
/// # let pd = Device::open_default()?.alloc_pd()?;
/// let host = pd.expose(Allocation::new(4096)?, Access::WRITE)?;
/// let for_the_engine: Region<Opaque> = host.clone().into_opaque();
/// # Ok::<(), Error>(())
/// ```
///
/// `DmaBuf` is another name for this kind, and a completion gives it back as [`Memory::DmaBuf`].
///
/// No GPU has run this. It is tested on simulated cards, with memory that faults on any access
/// by the CPU.
#[doc(alias("gpu", "cuda", "GPUDirect", "peermem", "DmaBuf"))]
#[derive(Debug)]
pub enum Opaque {}

impl Region<Exposed> {
    /// The same range as an [`Opaque`] one, so that host and device memory have one type.
    pub fn into_opaque(self) -> Region<Opaque> {
        // Both kinds have the same writers, and that one only offers less.
        Region::from_parts(self.registration, self.offset, self.len)
    }
}

impl RegionKind for Opaque {}

// SAFETY: it lends nothing.
unsafe impl Sealed for Opaque {
    const WRITERS: Writers = Writers::Anybody;
    const ON_DEVICE: bool = true;
    const NAME: &str = "Opaque";

    #[inline]
    fn into_memory(region: Region<Self>) -> Memory {
        Memory::DmaBuf(region)
    }

    fn from_memory(memory: Memory) -> Option<Region<Self>> {
        if let Memory::DmaBuf(region) = memory { Some(region) } else { None }
    }
}

impl Pd {
    /// Registers `len` bytes of device memory by their address, such as a pointer from
    /// `cudaMalloc`. The kernel needs a module that can pin them: `nvidia_peermem`, or on EFA
    /// AWS's own driver.
    ///
    /// `owner` is whatever keeps the memory allocated. [`Region::deregister`] gives it back, and
    /// [`Region::register_with`] adds further NICs.
    ///
    /// # Safety
    /// The memory stays allocated until `owner` is dropped or given back, and no Rust reference
    /// points into it until then. With the hns provider, which copies small messages with the CPU,
    /// no receive is posted into it.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the kernel cannot pin the address.
    pub unsafe fn register_device_pointer<O: Send + Sync + 'static>(
        &self,
        start: *mut u8,
        len: usize,
        config: MrConfig,
        owner: O,
    ) -> Result<Region<Opaque>, Refused<O, Error>> {
        if start.is_null() {
            return Err(Refused::new(Error::invalid("cannot register a null pointer"), owner));
        }
        let owner = Allocation::around(Arc::new(owner));
        let source = Source::foreign(start, len, Origin::DevicePointer, owner);
        Region::register(self, source, config).map_err(with_owner)
    }

    /// Registers `len` bytes at `offset` of a dma-buf. Requests and peers name its first byte by
    /// `address`, usually the exporter's own pointer. `owner` is dropped after deregistration.
    ///
    /// For options, or for several NICs, use [`register_dmabuf_with`](Self::register_dmabuf_with).
    ///
    /// # Safety
    /// No Rust reference points into the dma-buf while it is registered. With the hns provider,
    /// which copies small messages with the CPU, no receive is posted into it.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) where the driver has no dma-buf; or if
    /// `address` and `offset` differ within a page.
    #[doc(alias = "ibv_reg_dmabuf_mr")]
    pub unsafe fn register_dmabuf(
        &self,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        address: u64,
        access: Access,
        owner: impl Send + Sync + 'static,
    ) -> Result<Region<Opaque>> {
        let config = MrConfig::default().access(access).iova(address);
        checks::check_len(self, len)?;
        checks::check_address(address, offset, len)?;
        let flags = Opaque::WRITERS.flags(self, config)?;
        let owner = Allocation::around(Arc::new(owner));
        let source = Arc::new(Source::foreign(null(), len, Origin::Unknown, owner));
        // SAFETY: the caller promises that no reference points into the dma-buf.
        let mr = unsafe {
            sys::Mr::register_dmabuf(&self.handle, fd, offset, len, address, flags, source.clone())
        };
        let mr = mr.map_err(|errno| checks::explain(self, &source, errno))?;
        Ok(Region::whole(Registration::owned(mr, self, address, config, source)))
    }

    /// Like [`register_dmabuf`](Self::register_dmabuf), with options. It keeps `fd` open, so that
    /// [`Region::register_with`] can add further NICs.
    ///
    /// The address of the first byte is `offset`, unless [`MrConfig::iova`] names another.
    ///
    /// # Safety
    /// As `register_dmabuf`.
    pub unsafe fn register_dmabuf_with<O: Send + Sync + 'static>(
        &self,
        fd: OwnedFd,
        offset: u64,
        len: usize,
        config: MrConfig,
        owner: O,
    ) -> Result<Region<Opaque>, Refused<O, Error>> {
        let owner = Allocation::around(Arc::new(owner));
        let source = Source::foreign(null(), len, Origin::DmaBuf { fd, offset }, owner);
        Region::register(self, source, config).map_err(with_owner)
    }
}
