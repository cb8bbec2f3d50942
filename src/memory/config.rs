//! The options of a registration.

use crate::kinds::Access;

/// The options of a registration, for every kind of memory.
///
/// By default peers have no rights, ordering is strict, and the address is the CPU's.
///
/// ```
/// # use qpair::*;
/// # let pd = Device::open_default()?.alloc_pd()?;
/// let config = MrConfig::default().access(Access::WRITE).relaxed_ordering(true).iova(0);
/// let region = pd.expose_with(Allocation::new(1 << 20)?, config)?;
/// assert_eq!(region.slice(4096..)?.remote().address(), 4096);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct MrConfig {
    pub(super) access: Access,
    pub(super) relaxed_ordering: bool,
    pub(super) iova: Option<u64>,
    pub(super) is_lendable: bool,
}

impl MrConfig {
    /// What peers may do with the memory.
    pub fn access(self, access: Access) -> Self {
        Self { access, ..self }
    }

    /// Lets the device write to the memory in any order, which many PCIe systems need to reach
    /// full speed. A device that cannot do this ignores it.
    ///
    /// A completion still means that all its bytes have landed, and a receive also vouches for
    /// the writes that an RC peer posted before its message. **Watching the memory tells nothing
    /// any more:** a flag that a peer writes after its data can be visible before that data. Have
    /// the peer end with an [immediate](crate::Request::write_with_imm) instead. For the same
    /// reason, two writes to the same bytes may land in either order.
    #[doc(alias = "IBV_ACCESS_RELAXED_ORDERING")]
    pub fn relaxed_ordering(self, relaxed_ordering: bool) -> Self {
        Self { relaxed_ordering, ..self }
    }

    /// Lets a [`Window`](crate::Window) be bound to read-only bytes of your own, from
    /// [`register_read_only_with`](crate::Pd::register_read_only_with). All other regions allow that
    /// anyway, except a dma-buf, which never does.
    ///
    /// The kernel then pins the pages as writable, though nothing can write to them. So a constant
    /// or a read-only mapping is refused, and a private mapping of a file is copied.
    #[doc(alias = "IBV_ACCESS_MW_BIND")]
    pub fn lendable(self) -> Self {
        Self { is_lendable: true, ..self }
    }

    /// The address by which peers name the first byte. With 0 they use plain offsets, and learn
    /// nothing about this process's address space.
    ///
    /// It must lie as far into its page as the memory does. [`Allocation::new`](crate::Allocation::new)
    /// starts at a page, so there any multiple of the page size will do. A `Vec` seldom does.
    ///
    /// For a [device pointer](crate::Pd::register_device_pointer) on EFA, the page is the device's:
    /// 64 KiB, or 2 MiB for an aligned range of 256 MiB or more.
    #[doc(alias("ibv_reg_mr_iova", "ibv_reg_mr_iova2"))]
    pub fn iova(self, iova: u64) -> Self {
        Self { iova: Some(iova), ..self }
    }
}
