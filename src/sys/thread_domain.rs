//! Thread domains, through which a queue pair gets a BlueFlame register that no other code uses.
//!
//! verbs.h reaches these calls through a table that lies just before the context.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use super::bindings::*;
use super::handle::{Handle, Keep, resource};
use super::{Context, Errno, Pd};

/// `struct ibv_td`.
#[repr(C)]
pub(crate) struct Td {
    context: *mut ibv_context,
}

/// `struct ibv_parent_domain_init_attr`.
#[repr(C)]
struct ParentAttr {
    pd: *mut ibv_pd,
    td: *mut Td,
    unused: [*mut c_void; 4],
}

/// The end of `struct verbs_context`, which grows at its start.
#[repr(C)]
struct ExtendedCalls {
    alloc_parent_domain:
        Option<unsafe extern "C" fn(*mut ibv_context, *mut ParentAttr) -> *mut ibv_pd>,
    dealloc_td: Option<unsafe extern "C" fn(*mut Td) -> c_int>,
    /// Its attributes are a `comp_mask` alone.
    alloc_td: Option<unsafe extern "C" fn(*mut ibv_context, *mut u32) -> *mut Td>,
    unused: [usize; 23],
}

/// # Safety
/// `context` is open for `'c`. It has the table, as every context has since rdma-core 17.
unsafe fn extended_calls<'c>(context: *mut ibv_context) -> &'c ExtendedCalls {
    // SAFETY: passed on from the caller. The table is not written after the context was opened.
    unsafe { &*context.cast::<ExtendedCalls>().sub(1) }
}

pub(crate) type ThreadDomain = Handle<Td>;
resource!(Td, dealloc_td, Arc<Context>);

/// # Safety
/// `td` is live.
unsafe fn dealloc_td(td: *mut Td) -> c_int {
    // SAFETY: a live domain has a live context, whose provider made it.
    unsafe { extended_calls((*td).context).dealloc_td.map_or(libc::EOPNOTSUPP, |free| free(td)) }
}

impl ThreadDomain {
    pub fn alloc(context: &Arc<Context>) -> Result<Self, Errno> {
        let raw = context.usable()?;
        // SAFETY: the context is live, and is kept as the parent.
        unsafe {
            let alloc = extended_calls(raw).alloc_td.ok_or(Errno(libc::EOPNOTSUPP))?;
            Self::own(alloc(raw, &mut 0), context.clone())
        }
    }
}

/// A protection domain that is joined to a thread domain.
#[repr(transparent)]
pub(crate) struct JoinedPd(ibv_pd);

pub(crate) type ParentDomain = Handle<JoinedPd>;
resource!(JoinedPd, dealloc_parent_domain, (Arc<Pd>, Arc<ThreadDomain>, Keep));

/// # Safety
/// `domain` is live.
unsafe fn dealloc_parent_domain(domain: *mut JoinedPd) -> c_int {
    // SAFETY: passed on from the caller.
    unsafe { ibv_dealloc_pd(domain.cast()) }
}

impl ParentDomain {
    /// `lease` is kept for as long as the domain.
    pub fn alloc(pd: &Arc<Pd>, td: &Arc<ThreadDomain>, lease: Keep) -> Result<Self, Errno> {
        if !Arc::ptr_eq(pd.parents(), td.parents()) {
            return Err(Errno(libc::EINVAL));
        }
        let context = pd.parents().usable()?;
        let mut attr = ParentAttr { pd: pd.as_ptr(), td: td.as_ptr(), unused: [null_mut(); 4] };
        // SAFETY: both domains are live, of that context, and kept as parents.
        unsafe {
            let alloc = extended_calls(context).alloc_parent_domain;
            let domain = alloc.ok_or(Errno(libc::EOPNOTSUPP))?(context, &mut attr);
            Self::own(domain.cast(), (pd.clone(), td.clone(), lease))
        }
    }

    pub(super) fn as_pd(&self) -> *mut ibv_pd {
        self.as_ptr().cast()
    }
}
