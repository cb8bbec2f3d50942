//! Protection domains and what is made in them, queues apart.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use super::bindings::*;
use super::handle::{Handle, Keep, resource};
use super::{Context, Errno};

pub(crate) type Pd = Handle<ibv_pd>;
resource!(ibv_pd, ibv_dealloc_pd, Arc<Context>);

impl Pd {
    pub fn alloc(context: &Arc<Context>) -> Result<Self, Errno> {
        // SAFETY: the context is live, and is kept as the parent.
        unsafe { Self::own(ibv_alloc_pd(context.as_ptr()), context.clone()) }
    }
}

pub(crate) type Mr = Handle<ibv_mr>;
resource!(ibv_mr, ibv_dereg_mr, (Arc<Pd>, Keep));

impl Mr {
    /// # Safety
    /// `memory` keeps the range mapped, and no Rust reference to the range is ever made that
    /// conflicts with the remote rights in `access`. If `iova` is not `start`, the provider does
    /// not take it for a pointer.
    pub unsafe fn register(
        pd: &Arc<Pd>,
        start: *mut u8,
        len: usize,
        iova: u64,
        access: u32,
        memory: Keep,
    ) -> Result<Self, Errno> {
        // As in verbs.h: only the newer call takes optional flags.
        let is_plain = iova == start.addr() as u64 && access & IBV_ACCESS_RELAXED_ORDERING == 0;
        // SAFETY: the PD is live; it and the memory are kept as parents.
        unsafe {
            let mr = if is_plain {
                ibv_reg_mr(pd.usable()?, start.cast(), len, access as c_int)
            } else {
                ibv_reg_mr_iova2(pd.usable()?, start.cast(), len, iova, access)
            };
            Self::own(mr, (pd.clone(), memory))
        }
    }

    /// # Safety
    /// The dma-buf backs no memory that Rust code refers to.
    pub unsafe fn register_dmabuf(
        pd: &Arc<Pd>,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        address: u64,
        access: u32,
        memory: Keep,
    ) -> Result<Self, Errno> {
        // SAFETY: the PD is live and kept; the kernel takes its own reference to the dma-buf.
        unsafe {
            let fd = fd.as_raw_fd();
            let access = access as c_int;
            let mr = ibv_reg_dmabuf_mr(pd.usable()?, offset, len, address, fd, access);
            Self::own(mr, (pd.clone(), memory))
        }
    }

    /// The local and the remote key.
    pub fn keys(&self) -> (u32, u32) {
        // SAFETY: the region is live, and its keys do not change.
        unsafe { ((*self.as_ptr()).lkey, (*self.as_ptr()).rkey) }
    }
}

/// A region that other code deregisters. As a handle it keeps that code's owner from being dropped
/// in a forked child.
#[repr(transparent)]
pub(crate) struct Foreign(ibv_mr);
resource!(Foreign, leave_registered, Keep);

/// # Safety
/// Nothing; a destructor has this signature.
unsafe fn leave_registered(_: *mut Foreign) -> c_int {
    0
}

pub(crate) type ForeignMr = Handle<Foreign>;

pub(crate) type Ah = Handle<ibv_ah>;
resource!(ibv_ah, ibv_destroy_ah, Arc<Pd>);

impl Ah {
    pub fn create(pd: &Arc<Pd>, mut path: ibv_ah_attr) -> Result<Self, Errno> {
        // SAFETY: the PD is live, and is kept as the parent.
        unsafe { Self::own(ibv_create_ah(pd.usable()?, &mut path), pd.clone()) }
    }
}

pub(crate) type Mw = Handle<ibv_mw>;
resource!(ibv_mw, dealloc_mw, Arc<Pd>);

/// # Safety
/// `mw` is live.
unsafe fn dealloc_mw(mw: *mut ibv_mw) -> c_int {
    // SAFETY: a live window has a live context, whose provider made it.
    unsafe { (*(*mw).context).ops.dealloc_mw.map_or(libc::EOPNOTSUPP, |dealloc| dealloc(mw)) }
}

impl Mw {
    pub fn alloc(pd: &Arc<Pd>) -> Result<Self, Errno> {
        let alloc = pd.parents().ops().alloc_mw.ok_or(Errno(libc::EOPNOTSUPP))?;
        // SAFETY: the PD is live and kept, and this is its provider's function.
        unsafe { Self::own(alloc(pd.usable()?, IBV_MW_TYPE_2), pd.clone()) }
    }

    pub fn set_key(&mut self, key: u32) {
        // SAFETY: the window is live, and `&mut self` excludes other access to the field.
        unsafe { (*self.as_ptr()).rkey = key };
    }

    /// The key that a new window starts with.
    pub fn first_key(&mut self) -> u32 {
        // SAFETY: the window is live, and `&mut self` excludes a bind, which writes the field.
        unsafe { (*self.as_ptr()).rkey }
    }
}
