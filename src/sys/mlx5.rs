//! libmlx5's own interface, looked up at run time so that the build needs nothing of it.

use std::ffi::{CStr, c_int, c_void};
use std::mem::{self, transmute};
use std::ptr::{self, null_mut};

use super::bindings::*;
use super::{Ah, Context, Cq, Errno, Qp, Srq};

/// `struct mlx5dv_qp_init_attr`, of which the fields after `create_flags` are not used.
#[repr(C)]
struct QpOptions {
    comp_mask: u64,
    create_flags: u32,
    unused: [u32; 13],
}

const MASK_CREATE_FLAGS: u64 = 1 << 0;
const CREATE_DISABLE_SCATTER_TO_CQE: u32 = 1 << 3;

type IsSupported = unsafe extern "C" fn(*mut ibv_device) -> bool;
type CreateQp =
    unsafe extern "C" fn(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut QpOptions) -> *mut ibv_qp;
/// It takes a `struct mlx5dv_obj`: for each type of object, the object and room for the answer.
type InitObj = unsafe extern "C" fn(*mut [[*mut c_void; 2]; 8], u64) -> c_int;

/// A work queue in `struct mlx5dv_qp`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct RingLayout {
    pub entries: *mut u8,
    pub count: u32,
    pub stride: u32,
}

/// The start of `struct mlx5dv_qp`. With a `comp_mask` of 0, nothing after that is written.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct QpLayout {
    /// The doorbell record of the receives, and then that of the sends.
    pub records: *mut u32,
    pub sends: RingLayout,
    pub receives: RingLayout,
    pub register: *mut u8,
    /// The size of one half of the register, or 0 if it has no BlueFlame.
    pub register_half: u32,
    comp_mask: u64,
}

/// `struct mlx5dv_cq`.
#[repr(C)]
pub(crate) struct CqLayout {
    pub entries: *mut u8,
    /// The doorbell record of the consumer index, and then that of the arming.
    pub records: *mut u32,
    pub count: u32,
    pub stride: u32,
    pub doorbell_page: *mut u8,
    pub number: u32,
    comp_mask: u64,
}

/// The start of `struct mlx5dv_srq`, as with `QpLayout`.
#[repr(C)]
pub(crate) struct SrqLayout {
    pub entries: *mut u8,
    pub record: *mut u32,
    pub stride: u32,
    /// The first and the last of the free entries.
    pub head: u32,
    pub tail: u32,
    comp_mask: u64,
}

/// `struct mlx5_wqe_av`, in the card's byte order.
pub(crate) type AddressVector = [u64; 6];

/// `struct mlx5dv_ah`.
#[repr(C)]
struct AhLayout {
    vector: *const AddressVector,
    comp_mask: u64,
}

/// libmlx5, where it is the provider of a context.
#[derive(Clone, Copy)]
pub(crate) struct Mlx5 {
    create_qp: CreateQp,
    init_obj: InitObj,
}

fn symbol(name: &CStr, version: &CStr) -> Option<*mut c_void> {
    super::dv::symbol(c"libmlx5.so.1", name, version)
}

impl Mlx5 {
    pub fn of(context: &Context) -> Option<Self> {
        let is_supported = symbol(c"mlx5dv_is_supported", c"MLX5_1.8")?;
        let create_qp = symbol(c"mlx5dv_create_qp", c"MLX5_1.3")?;
        let init_obj = symbol(c"mlx5dv_init_obj", c"MLX5_1.2")?;
        // SAFETY: the symbols' versions fix these signatures, and a context keeps its device alive.
        unsafe {
            transmute::<*mut c_void, IsSupported>(is_supported)((*context.as_ptr()).device).then(
                || Self {
                    create_qp: transmute::<*mut c_void, CreateQp>(create_qp),
                    init_obj: transmute::<*mut c_void, InitObj>(init_obj),
                },
            )
        }
    }

    /// # Safety
    /// `object` is libmlx5's, here and in the next three.
    pub unsafe fn qp_layout(self, object: &Qp) -> Result<QpLayout, Errno> {
        // SAFETY: passed on from the caller.
        unsafe { self.layout(0, object.usable()?.cast()) }
    }

    /// From now on, RESET and destroy leave a queue pair's completions in this CQ.
    pub unsafe fn cq_layout(self, object: &Cq) -> Result<CqLayout, Errno> {
        // SAFETY: passed on from the caller.
        unsafe { self.layout(1, object.usable()?.cast()) }
    }

    pub unsafe fn srq_layout(self, object: &Srq) -> Result<SrqLayout, Errno> {
        // SAFETY: passed on from the caller.
        unsafe { self.layout(2, object.usable()?.cast()) }
    }

    pub unsafe fn address_vector(self, object: &Ah) -> Result<AddressVector, Errno> {
        // SAFETY: passed on from the caller. The vector is part of the live handle.
        unsafe { Ok(self.layout::<AhLayout>(5, object.usable()?.cast())?.vector.read_unaligned()) }
    }

    /// # Safety
    /// `object` is a live one of libmlx5. It and `L` are of the type at `place` in `mlx5dv_obj`.
    unsafe fn layout<L>(self, place: usize, object: *mut c_void) -> Result<L, Errno> {
        // SAFETY: the layouts hold only pointers and numbers. The rest is passed on from the caller.
        unsafe {
            let mut layout: L = mem::zeroed();
            let mut objects = [[null_mut(); 2]; 8];
            objects[place] = [object, ptr::from_mut(&mut layout).cast()];
            Errno::check((self.init_obj)(&mut objects, 1 << place)).map(|()| layout)
        }
    }

    /// Makes a QP whose small messages the card writes to memory itself.
    ///
    /// By default they arrive inside the completion, and the poll copies them with the CPU. That
    /// faults on device memory, and on an SRQ races with the next post (`docs/providers.md`).
    ///
    /// # Safety
    /// As `ibv_create_qp_ex`, with the context that this was made of.
    pub(super) unsafe fn create_qp(
        &self,
        context: *mut ibv_context,
        attr: &mut ibv_qp_init_attr_ex,
    ) -> *mut ibv_qp {
        let mut options = QpOptions {
            comp_mask: MASK_CREATE_FLAGS,
            create_flags: CREATE_DISABLE_SCATTER_TO_CQE,
            unused: [0; 13],
        };
        // SAFETY: passed on from the caller.
        unsafe { (self.create_qp)(context, attr, &mut options) }
    }
}
