//! mlx5's queues, written and read in place.
//!
//! libmlx5 still creates, modifies, queries and destroys everything, and `mlx5dv_init_obj` tells
//! where the rings are. libmlx5's own positions in them are private and stay at 0, so it must never
//! post to or poll any of them.
//!
//! The formats are those of `mlx5dv.h`. The behaviour follows rdma-core's `providers/mlx5`, whose
//! functions the comments name. `docs/mlx5.md` lists where the two differ.

mod barrier;
mod doorbell;
mod life;
mod recv;
mod segment;
mod send;
mod source;
mod srq;

use std::sync::Arc;

use self::doorbell::{Doorbell, Registers};
pub(crate) use self::life::Life;
use self::life::Living;
pub(crate) use self::recv::RecvWriter;
pub(crate) use self::send::SendWriter;
pub(crate) use self::source::{CqRing, Source};
pub(crate) use self::srq::SrqEntries;
use super::Matcher;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::mlx5::{Mlx5, QpLayout, RingLayout};
use crate::sys::{self, Errno, ibv_qp_cap};

/// A counter has 16 bits, and it must be clear which of two in flight is the older. No card has a
/// larger ring today.
fn has_room(ring: RingLayout, depth: u32) -> bool {
    depth > 0 && (depth..=1 << 15).contains(&ring.count)
}

/// Refuses what libmlx5 would read from the environment as it makes a queue, and we cannot follow.
pub(crate) fn check_environment() -> Result<()> {
    let is_set = |name: &&str| std::env::var_os(name).is_some();
    let Some(name) = ["MLX5_QP_SIGNATURE", "MLX5_SRQ_SIGNATURE"].into_iter().find(is_set) else {
        return Ok(());
    };
    let message = format!(
        "{name} asks for signed queue entries, which the back end mlx5 does not write. Unset it, \
         or use the back end verbs"
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}

/// What the direct queues of one open device share.
pub(crate) struct Card {
    libmlx5: Mlx5,
    registers: Registers,
}

impl Card {
    /// # Safety
    /// `libmlx5` is the provider of `context`.
    pub(super) unsafe fn new(libmlx5: Mlx5, context: &Arc<sys::Context>) -> Result<Self> {
        if !barrier::IS_SUPPORTED {
            let message = format!(
                "it needs an x86-64 or aarch64 processor, and this one is {}",
                std::env::consts::ARCH
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        check_environment()?;
        let registers = Registers::new(context).map_err(|errno| {
            let error = Error::os("allocate a doorbell register (ibv_alloc_td)", errno);
            match errno.0 {
                libc::EOPNOTSUPP => error.and(
                    "One cause is a machine without write-combining, where that needs rdma-core 60",
                ),
                _ => error,
            }
        })?;
        Ok(Self { libmlx5, registers })
    }
}

/// Where a queue pair's rings are. They last as long as its C object.
pub(super) struct QpRings {
    layout: QpLayout,
    qp_num: u32,
    doorbell: Doorbell,
    send_cq: Arc<CqRing>,
    recv_cq: Arc<CqRing>,
    /// Only with an SRQ, whose receives are the same through every RESET.
    srq_life: Option<Living>,
}

// SAFETY: the pointers are only handed on, to writers whose use is `unsafe`.
unsafe impl Send for QpRings {}
// SAFETY: as above.
unsafe impl Sync for QpRings {}

impl QpRings {
    /// The CQs are those of `parents`.
    pub fn create(
        mut parents: sys::QpParents,
        qp_type: sys::ibv_qp_type,
        cap: ibv_qp_cap,
        send_cq: &Arc<CqRing>,
        recv_cq: &Arc<CqRing>,
    ) -> Result<(Self, sys::Qp, ibv_qp_cap), Errno> {
        if check_environment().is_err() {
            return Err(Errno(libc::EOPNOTSUPP));
        }
        let Card { libmlx5, registers } = send_cq.card();
        let register = registers.lease();
        parents.domain = Some(Arc::new(register.domain_for(&parents.pd)?));
        let (handle, granted) = sys::Qp::create(&parents, qp_type, cap)?;
        // SAFETY: it was made in a domain of the card's context.
        let layout = unsafe { libmlx5.qp_layout(&handle) }?;
        let rings = Self {
            layout,
            qp_num: handle.number(),
            // SAFETY: the queue pair was made with that register, and so tells its address.
            doorbell: unsafe { Doorbell::new(register, layout.register, layout.register_half) },
            send_cq: send_cq.clone(),
            recv_cq: recv_cq.clone(),
            srq_life: parents.srq.is_some().then(|| Living::begin(recv_cq)),
        };
        Ok((rings, handle, granted))
    }

    /// # Safety
    /// As [`ProviderQp::open_sends`](super::ProviderQp::open_sends).
    pub unsafe fn open_sends(&self, depth: u32) -> Option<(SendWriter, Matcher)> {
        has_room(self.layout.sends, depth).then_some(())?;
        let living = Living::begin(&self.send_cq);
        let matcher = living.matcher(self.send_cq.key(self.qp_num, false));
        let doorbell = self.doorbell.clone();
        Some((SendWriter::new(&self.layout, self.qp_num, depth, doorbell, living), matcher))
    }

    /// # Safety
    /// As [`ProviderQp::open_receives`](super::ProviderQp::open_receives).
    pub unsafe fn open_receives(&self, depth: u32) -> Option<(RecvWriter, Matcher)> {
        has_room(self.layout.receives, depth).then_some(())?;
        let living = Living::begin(&self.recv_cq);
        let matcher = living.matcher(self.recv_cq.key(self.qp_num, true));
        Some((RecvWriter::of_qp(&self.layout, living), matcher))
    }

    pub fn srq_matcher(&self, entries: SrqEntries) -> Option<Matcher> {
        let matcher = self.srq_life.as_ref()?.matcher(self.recv_cq.key(self.qp_num, true));
        Some(Matcher { srq: Some(entries), ..matcher })
    }
}
