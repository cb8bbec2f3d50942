//! The books that a work queue's poster and poller share.

mod slots;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::memory::Held;
use crate::{Access, Allocation, Error, Exposed, Pd, Region, Result, sys};

/// What `slots` is built on. The loom test puts its own types here.
mod cell {
    pub use std::sync::atomic::AtomicU8;

    pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

    impl<T> UnsafeCell<T> {
        pub fn new(value: T) -> Self {
            Self(value.into())
        }

        #[inline(always)]
        pub fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
            access(self.0.get())
        }
    }
}

pub(crate) type Ring = slots::Ring<Entry>;
pub(crate) type Position = slots::Position<Entry>;

const _: () = assert!(Ring::SLOT_SIZE <= 48, "the documented bookkeeping for each slot");

/// One request in flight.
pub struct Entry {
    pub tag: u64,
    pub held: Held,
    /// Some devices read a datagram's address handle until the send completes.
    pub path: Option<Arc<sys::Ah>>,
}

/// A slot's state is the request's kind, with this bit if the poller's fast path can finish it:
/// no path, no routing header, no window, no list to receive into.
pub(crate) const PLAIN: u8 = 0x80;

/// With `PLAIN`: the request holds a `Held::Buffer`.
pub(crate) const BUFFER: u8 = 0x20;

/// The request is unsignaled, so a later completion of its queue stands for it.
pub(crate) const SILENT: u8 = 0x40;

/// The length of the header in front of every received datagram.
pub(crate) const GRH_LEN: usize = 40;

/// A ring with what must live exactly as long.
pub(crate) struct Books {
    pub ring: Ring,
    /// Where datagrams' routing headers land, one for each slot.
    pub headers: Option<Region<Exposed>>,
    /// The poller has taken a request before an older one.
    pub out_of_order: AtomicBool,
}

impl Books {
    pub fn new(pd: &Pd, depth: u32, datagram_receives: bool) -> Result<Arc<Self>> {
        let headers =
            || Ok::<_, Error>(pd.expose(Allocation::new(depth as usize * GRH_LEN)?, Access::NONE)?);
        let headers = datagram_receives.then(headers).transpose()?;
        Ok(Arc::new(Self { ring: Ring::new(depth), headers, out_of_order: false.into() }))
    }

    /// Books without slots.
    pub fn closed() -> Arc<Self> {
        Arc::new(Self { ring: Ring::new(0), headers: None, out_of_order: false.into() })
    }
}

/// What a QP and its pollers tell each other, from one RESET to the next.
#[derive(Default)]
pub(crate) struct Signals {
    /// The user moved a healthy QP to ERR.
    pub flush_requested: AtomicBool,
    /// A poller has seen a real error.
    pub failed: AtomicBool,
    /// In ERR, every receive that the QP took from its SRQ has been polled.
    pub srq_drained: AtomicBool,
}
