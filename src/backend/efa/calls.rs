//! One session of `ibv_wr_*` calls.

use std::ffi::c_void;

use crate::backend::Operation;
use crate::sys::{self, Errno, ibv_qp, ibv_qp_ex, ibv_sge};

/// A request that waits for its session.
#[derive(Clone, Copy)]
pub(super) struct SrdRequest {
    pub id: u64,
    pub operation: Operation,
    pub path: *mut sys::ibv_ah,
    pub qp_num: u32,
    pub qkey: u32,
    pub bytes: Bytes,
}

#[derive(Clone, Copy)]
pub(super) enum Bytes {
    One(ibv_sge),
    /// So many of the session's elements, from this index on.
    List {
        first: usize,
        count: usize,
    },
    Inline {
        start: *const u8,
        len: usize,
    },
}

/// Posts all of `requests`, or none.
///
/// # Safety
/// `qp` is live, was made by `Qp::create_srd`, and is not modified or queried meanwhile. What the
/// requests name is valid, as `Writer::write` asks.
pub(super) unsafe fn post(
    qp: *mut ibv_qp,
    requests: &[SrdRequest],
    elements: &[ibv_sge],
) -> Result<(), Errno> {
    const LACKING: Errno = Errno(libc::EOPNOTSUPP);
    let qp: *mut ibv_qp_ex = qp.cast();
    // SAFETY: passed on from the caller. An extended queue pair begins with its `ibv_qp`. Each
    // start is followed by one abort or one complete.
    unsafe {
        let abort = (*qp).wr_abort.ok_or(LACKING)?;
        let complete = (*qp).wr_complete.ok_or(LACKING)?;
        (*qp).wr_start.ok_or(LACKING)?(qp);
        if requests.iter().try_for_each(|request| add(qp, request, elements)).is_none() {
            abort(qp);
            return Err(LACKING);
        }
        Errno::check(complete(qp))
    }
}

/// `None` if the queue pair lacks a function.
///
/// # Safety
/// As `post`, within a session.
#[inline]
unsafe fn add(qp: *mut ibv_qp_ex, request: &SrdRequest, elements: &[ibv_sge]) -> Option<()> {
    // SAFETY: passed on from the caller. The session's lock guards the two fields.
    unsafe {
        (*qp).wr_id = request.id;
        // EFA has no other flag, and no request without this one.
        (*qp).wr_flags = sys::IBV_SEND_SIGNALED;
        match request.operation {
            Operation::Send => (*qp).wr_send?(qp),
            Operation::SendWithImm(imm) => (*qp).wr_send_imm?(qp, imm.to_be()),
            Operation::Read(from) => (*qp).wr_rdma_read?(qp, from.key, from.address),
            Operation::Write(to) => (*qp).wr_rdma_write?(qp, to.key, to.address),
            Operation::WriteWithImm(to, imm) => {
                (*qp).wr_rdma_write_imm?(qp, to.key, to.address, imm.to_be());
            }
            _ => return None,
        }
        match request.bytes {
            Bytes::One(element) => (*qp).wr_set_sge_list?(qp, 1, &element),
            Bytes::List { first, count } => {
                (*qp).wr_set_sge_list?(qp, count, elements.get(first..first + count)?.as_ptr());
            }
            Bytes::Inline { start, len } => {
                (*qp).wr_set_inline_data?(qp, start.cast::<c_void>().cast_mut(), len);
            }
        }
        (*qp).wr_set_ud_addr?(qp, request.path, request.qp_num, request.qkey);
    }
    Some(())
}
