//! Lists of C requests that pass to the provider as they are.

use std::ffi::c_int;
use std::ptr::null_mut;

use crate::sys::{self, Errno, ibv_qp, ibv_recv_wr, ibv_send_wr, ibv_sge};

/// A post that failed.
pub(crate) struct RawFailure<W> {
    pub errno: Errno,
    /// The first request that was not taken, or null if the provider named none.
    pub first_refused: *mut W,
}

/// # Safety
/// As `ibv_post_send`.
#[inline]
pub(in crate::backend) unsafe fn post_send(
    qp: &mut sys::Qp,
    list: *mut ibv_send_wr,
) -> Result<(), RawFailure<ibv_send_wr>> {
    // SAFETY: a live queue pair has a live context. The rest is passed on from the caller.
    unsafe { call((*(*qp.as_ptr()).context).ops.post_send, qp, list) }
}

/// # Safety
/// As `ibv_post_recv`.
#[inline]
pub(in crate::backend) unsafe fn post_recv(
    qp: &mut sys::Qp,
    list: *mut ibv_recv_wr,
) -> Result<(), RawFailure<ibv_recv_wr>> {
    // SAFETY: as above.
    unsafe { call((*(*qp.as_ptr()).context).ops.post_recv, qp, list) }
}

/// # Safety
/// `post` is the function for `qp`, and the list is as that asks.
#[inline]
unsafe fn call<W>(
    post: Option<unsafe extern "C" fn(*mut ibv_qp, *mut W, *mut *mut W) -> c_int>,
    qp: &mut sys::Qp,
    list: *mut W,
) -> Result<(), RawFailure<W>> {
    let post = post.ok_or(RawFailure { errno: Errno(libc::EOPNOTSUPP), first_refused: list })?;
    let mut first_refused: *mut W = null_mut();
    // SAFETY: passed on from the caller.
    let code = unsafe { post(qp.as_ptr(), list, &mut first_refused) };
    Errno::check(code).map_err(|errno| RawFailure { errno, first_refused })
}

/// rxe has no empty post, but rings its doorbell even for a request that it refuses. So it is
/// given one with more elements than the `max_sge` that it granted.
pub(in crate::backend) fn ring_with_refused_request(qp: &mut sys::Qp, max_sge: u32) {
    let mut elements = vec![ibv_sge::default(); max_sge as usize + 1];
    let num_sge = elements.len() as c_int;
    let mut request = ibv_send_wr { sg_list: elements.as_mut_ptr(), num_sge, ..Default::default() };
    // SAFETY: the request is well formed and names no memory, and its id of 0 names no slot.
    let _ = unsafe { post_send(qp, &mut request) };
}
