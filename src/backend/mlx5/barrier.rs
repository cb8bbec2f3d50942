//! Ordering this processor's accesses as the card sees them. No Rust fence does that, since those
//! order only what other processors see. The instructions are those of rdma-core's
//! `util/udma_barrier.h`. Each is also a barrier for the compiler.

pub(super) const IS_SUPPORTED: bool =
    cfg!(all(target_pointer_width = "64", any(target_arch = "x86_64", target_arch = "aarch64")));

macro_rules! barriers {
    ($($(#[$doc:meta])* $name:ident: $x86_64:literal, $aarch64:literal;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub(super) fn $name() {
            // SAFETY: a barrier changes no register and no memory.
            #[cfg(target_arch = "x86_64")]
            unsafe { std::arch::asm!($x86_64, options(nostack, preserves_flags)) };
            // SAFETY: as above.
            #[cfg(target_arch = "aarch64")]
            unsafe { std::arch::asm!($aarch64, options(nostack, preserves_flags)) };
        }
    )*};
}

barriers! {
    /// Earlier stores to memory reach the card before later ones: `udma_to_device_barrier`.
    to_device: "", "dmb oshst";
    /// Later loads see all that the card wrote before what was loaded: `udma_from_device_barrier`.
    ///
    /// On x86-64 rdma-core has `lfence` here. Loads from ordinary memory are in order without it,
    /// and UCX has none (`ucs_memory_cpu_load_fence`).
    from_device: "", "dmb oshld";
    /// Empties the write-combining buffers, and orders them with other stores: `mmio_flush_writes`
    /// and `mmio_wc_start`.
    flush_writes: "sfence", "dsb st";
    /// `flush_writes` after a lock was taken, which on x86-64 has done that: `mmio_wc_spinlock`.
    flush_writes_after_lock: "", "dsb st";
}

/// Copies one block into a register, in rising order: `mmio_memcpy_x64`. A `memcpy` promises none.
///
/// # Safety
/// Both point to 64 bytes, and are aligned to that.
#[inline(always)]
pub(super) unsafe fn copy_block(to: *mut u64, from: *const u64) {
    // SAFETY: passed on from the caller. One store keeps the block in one write to the card, which
    // eight often do not on these processors.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!(
            "ld4 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{from}]",
            "st4 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{to}]",
            from = in(reg) from,
            to = in(reg) to,
            out("v0") _, out("v1") _, out("v2") _, out("v3") _,
            options(nostack, preserves_flags),
        );
    }
    #[cfg(not(target_arch = "aarch64"))]
    for word in 0..8 {
        // SAFETY: passed on from the caller.
        unsafe { to.add(word).write_volatile(from.add(word).read()) };
    }
}
