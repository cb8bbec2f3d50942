//! A completion, as every source gives it.

use std::sync::Arc;

use super::Order;
use super::mlx5::{Life, SrqEntries};
use crate::sys::ibv_wc;

/// A completion that the device wrote. It cannot be made up or copied, so it is evidence that the
/// device is done with the request that it names. Until it is spent, its source gives it again.
///
/// # Safety
/// `position` gives a position only if the completion is for a work request there, of the queue
/// that `matcher` was made for. No work request has two completions.
pub(crate) unsafe trait Cqe {
    fn queue(&self) -> QueueKey;

    /// Whether it is for that queue, and not for one before or after it that has the same key.
    fn belongs_to(&self, matcher: &Matcher) -> bool;

    fn position(&self, matcher: &Matcher) -> Option<Position>;

    fn is_success(&self) -> bool;

    /// The code of a [`Status`](crate::Status), and the vendor's own.
    fn failure(&self) -> (u32, u32);

    /// It means something only for a receive that succeeded.
    fn arrival(&self) -> Arrival;

    /// Its form for raw queue pairs, where the back end has those.
    fn as_raw(&self) -> Option<&ibv_wc> {
        None
    }

    /// Takes it out of its CQ, once the queue of `matcher` has taken note of it.
    ///
    /// # Safety
    /// It has a position in that queue.
    unsafe fn spend(self, matcher: &Matcher);

    /// Takes it out of its CQ, as one that no queue wants.
    fn skip(self);
}

/// Which work request of its queue a completion names.
#[derive(Clone, Copy)]
pub(crate) enum Position {
    /// The one that was written with this id.
    Id(u64),
    /// The one for which the writer gave this counter. The queue completes in order, so those before
    /// it have succeeded. It has fewer than 2^15 counts in flight.
    Counter(u16),
    /// The oldest. Each has a completion, and they come in order.
    Oldest,
}

/// Which work queue a completion belongs to. A raw queue pair's `wr_id` can be anything, and an SRQ
/// serves many queue pairs, so the QP number is part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct QueueKey(u64);

impl QueueKey {
    #[inline]
    pub fn new(qp_num: u32, serial: u32) -> Self {
        Self(u64::from(serial) << 32 | u64::from(qp_num))
    }

    /// For a key whose QP number is 0.
    #[inline]
    pub(super) fn of_qp(self, qp_num: u32) -> Self {
        Self(self.0 | u64::from(qp_num))
    }

    #[inline]
    pub fn qp_num(self) -> u32 {
        self.0 as u32
    }

    /// No peer chooses these numbers, so one multiplication spreads them well enough.
    #[inline]
    pub fn hash(self) -> usize {
        (self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize
    }
}

/// What a receive brought, and from whom.
#[derive(Clone, Copy, Default)]
pub(crate) struct Arrival {
    /// With a datagram's routing header.
    pub len: u32,
    /// The immediate or the invalidated key, in the host's byte order.
    pub extra: u32,
    pub message: MessageKind,
    /// The QP number in 24 bits, the service level in 4, and then `HAS_ROUTING_HEADER`.
    pub(super) source: u32,
    pub source_lid: u16,
}

impl Arrival {
    pub(super) const SERVICE_LEVEL_SHIFT: u32 = 24;
    pub(super) const HAS_ROUTING_HEADER: u32 = 3 << 28;

    pub fn source_qp(&self) -> u32 {
        self.source & 0xff_ffff
    }

    pub fn service_level(&self) -> u8 {
        (self.source >> Self::SERVICE_LEVEL_SHIFT & 0xf) as u8
    }

    pub fn has_routing_header(&self) -> bool {
        self.source & Self::HAS_ROUTING_HEADER != 0
    }
}

/// These have mlx5's numbers, as `Arrival::source` has its layout, which leaves it nothing to convert.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum MessageKind {
    /// The completion is not a receive's.
    #[default]
    None = 0,
    /// It puts nothing into the receive's own memory.
    WriteWithImm = 1,
    Plain = 2,
    WithImm = 3,
    Invalidating = 4,
}

/// The poller's end of a [`Writer`](super::Writer): what it takes to know that queue's completions.
pub(crate) struct Matcher {
    pub(super) key: QueueKey,
    /// On mlx5, where neither of these has an id that would tell.
    pub(super) life: Option<Arc<Life>>,
    pub(super) srq: Option<SrqEntries>,
    pub(super) held: Option<Arc<dyn HeldRequests>>,
}

impl Matcher {
    /// For a queue whose completions carry the ids of its requests, which have this `serial`.
    pub fn by_id(qp_num: u32, serial: u32) -> Self {
        Self { key: QueueKey::new(qp_num, serial), life: None, srq: None, held: None }
    }

    #[cfg(test)]
    pub fn holding(self, held: Arc<dyn HeldRequests>) -> Self {
        Self { held: Some(held), ..self }
    }

    #[inline]
    pub fn key(&self) -> QueueKey {
        self.key
    }

    pub fn order(&self) -> Order {
        if self.held.is_some() { Order::Any } else { Order::AsPosted }
    }

    /// Each queue whose requests complete in any order has these, and no other.
    pub fn held(&self) -> Option<&dyn HeldRequests> {
        self.held.as_deref()
    }
}

/// The requests that a writer [holds back](super::SendWriter::hold_newest), each under an id.
///
/// # Safety
/// Once `forget` has returned, or `post` has given false, the device never gets that request.
pub(crate) unsafe trait HeldRequests: Send + Sync {
    fn post(&self, id: u64) -> bool;

    fn forget(&self, id: u64);
}
