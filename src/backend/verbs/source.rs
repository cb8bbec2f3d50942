//! `ibv_poll_cq`, and the completions that it brings.

use std::ffi::c_int;

use super::ProviderHabits;
use crate::backend::id::serial_of;
use crate::backend::{self, Arrival, Matcher, MessageKind, Position, QueueKey};
use crate::sys::process::Process;
use crate::sys::{self, Errno, ibv_wc};

const BATCH: usize = backend::Source::BATCH;

pub(crate) struct Source {
    /// The provider wrote those below `len`, and those from `next` on are not spent.
    entries: Box<[ibv_wc; BATCH]>,
    next: usize,
    len: usize,
    /// The flag that, without an immediate, tells of an invalidation.
    invalidation_flag: u32,
    /// A forked child must not repeat what its parent has fetched.
    process: Process,
}

impl Source {
    pub fn new(habits: ProviderHabits) -> Self {
        let invalidation_flag = match habits.flags_invalidations_as_checksums {
            true => sys::IBV_WC_IP_CSUM_OK,
            false => sys::IBV_WC_WITH_INV,
        };
        let entries = Box::new([ibv_wc::default(); BATCH]);
        Self { entries, next: 0, len: 0, invalidation_flag, process: Process::current() }
    }

    /// Replaces whatever is left, and gives the number fetched.
    #[inline]
    pub(in crate::backend) fn fetch(&mut self, cq: &sys::Cq, most: usize) -> Result<usize, Errno> {
        self.next = 0;
        self.len = 0;
        let most = most.min(BATCH);
        // SAFETY: a live CQ has a live context, this is its provider's function, and there is room.
        let filled = unsafe {
            let poll = (*(*cq.as_ptr()).context).ops.poll_cq.ok_or(Errno(libc::EOPNOTSUPP))?;
            poll(cq.as_ptr(), most as c_int, self.entries.as_mut_ptr())
        };
        // The negative values of this call are the provider's own, and no errno.
        self.len = usize::try_from(filled).map_err(|_| Errno(libc::EIO))?.min(BATCH);
        Ok(self.len)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.next >= self.len
    }

    #[inline(always)]
    pub fn first(&mut self) -> Option<WorkCompletion<'_>> {
        if self.is_empty() || self.process.is_ancestor() {
            return None;
        }
        let wc = &self.entries[self.next % BATCH];
        Some(WorkCompletion { wc, next: &mut self.next, invalidation_flag: self.invalidation_flag })
    }

    #[inline]
    pub fn take_all(&mut self) -> &[ibv_wc] {
        let first = std::mem::replace(&mut self.next, self.len);
        self.entries.get(first..self.len).unwrap_or_default()
    }
}

pub(crate) struct WorkCompletion<'s> {
    wc: &'s ibv_wc,
    next: &'s mut usize,
    invalidation_flag: u32,
}

// SAFETY: the provider wrote it. No two queues have one serial number, and a raw queue pair, whose
// ids can be anything, has another QP number than every queue whose completions may still come.
unsafe impl backend::Cqe for WorkCompletion<'_> {
    #[inline(always)]
    fn queue(&self) -> QueueKey {
        QueueKey::new(self.wc.qp_num, serial_of(self.wc.wr_id))
    }

    #[inline(always)]
    fn belongs_to(&self, matcher: &Matcher) -> bool {
        self.queue() == matcher.key
    }

    #[inline(always)]
    fn position(&self, matcher: &Matcher) -> Option<Position> {
        self.belongs_to(matcher).then_some(Position::Id(self.wc.wr_id))
    }

    #[inline(always)]
    fn is_success(&self) -> bool {
        self.wc.status == sys::IBV_WC_SUCCESS
    }

    #[inline]
    fn failure(&self) -> (u32, u32) {
        (self.wc.status, self.wc.vendor_err)
    }

    #[inline(always)]
    fn arrival(&self) -> Arrival {
        arrival(self.wc, self.invalidation_flag)
    }

    #[inline]
    fn as_raw(&self) -> Option<&ibv_wc> {
        Some(self.wc)
    }

    #[inline(always)]
    unsafe fn spend(self, _: &Matcher) {
        self.skip();
    }

    #[inline(always)]
    fn skip(self) {
        *self.next += 1;
    }
}

#[inline(always)]
fn arrival(wc: &ibv_wc, invalidation_flag: u32) -> Arrival {
    let has = |flag: u32| wc.wc_flags & flag != 0;
    // No message has both, and libmlx4 leaves an earlier completion's immediate flagged.
    let has_imm = has(sys::IBV_WC_WITH_IMM) && !has(sys::IBV_WC_WITH_INV);
    // SAFETY: both members of the union are a `u32`.
    let extra = unsafe { wc.__bindgen_anon_1.imm_data };
    let message = if wc.opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM {
        MessageKind::WriteWithImm
    } else if has_imm {
        MessageKind::WithImm
    } else if has(sys::IBV_WC_WITH_INV | invalidation_flag) {
        MessageKind::Invalidating
    } else {
        MessageKind::Plain
    };
    let service_level = u32::from(wc.sl & 0xf) << Arrival::SERVICE_LEVEL_SHIFT;
    let routing = if has(sys::IBV_WC_GRH) { Arrival::HAS_ROUTING_HEADER } else { 0 };
    Arrival {
        len: wc.byte_len,
        extra: if message == MessageKind::Invalidating { extra } else { u32::from_be(extra) },
        message,
        source: wc.src_qp & 0xff_ffff | service_level | routing,
        source_lid: wc.slid,
    }
}
