//! The slots of one work queue, between the thread that posts and the thread that polls.
//!
//! A [`Producer`] moves each request into a slot and gives it an id. A
//! [`Consumer`] moves it out again in exchange for a completion from the device. This layer calls
//! no C, so its tests run under Miri and loom.

mod budget;
mod in_flight;
#[cfg(test)]
mod interleavings;
#[cfg(test)]
mod invented;
mod ring;
mod signals;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub(crate) use budget::Budget;
pub(crate) use in_flight::InFlight;
pub(crate) use ring::{MAX_DEPTH, PartOrder, Parts, ring};
pub(crate) use signals::QpSignals;

use crate::backend::ProviderAh;
use crate::error::Error;
use crate::error::host::Need;
use crate::kinds::RequestKind;
use crate::memory::Memory;
use crate::sys::Errno;

pub(crate) type Producer = ring::Producer<Entry>;
pub(crate) type Consumer = ring::Consumer<Entry>;
pub(crate) type Settled<'c> = ring::Settled<'c, Entry>;
pub(crate) type SharedRing = ring::SharedRing<Entry>;

/// A request in flight, with everything that must stay alive until it completes.
pub(crate) struct Entry {
    pub tag: u64,
    pub kind: RequestKind,
    /// The length of the message, for explaining a failure.
    pub len: u32,
    pub memory: Memory,
    /// Some devices read a datagram's address handle until the send completes.
    pub _address_handle: Option<Arc<ProviderAh>>,
}

pub(crate) fn no_room_for_slots(depth: u32) -> Error {
    let slot = size_of::<(Entry, [u64; 2])>() as u64;
    let need = Need { mapped: u64::from(depth).next_power_of_two() * slot, pinned: 0 };
    Error::os_needing(format_args!("keep track of {depth} requests"), Errno(libc::ENOMEM), need)
}

/// What `ring` is built on. The loom tests put their own types in its place.
mod primitives {
    pub use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

    pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

    impl<T> UnsafeCell<T> {
        pub fn new(value: T) -> Self {
            Self(value.into())
        }

        #[inline]
        pub fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
            access(self.0.get())
        }
    }
}
