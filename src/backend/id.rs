//! The id of a request, which is its `wr_id` where the provider has those.
//!
//! | Bits | Field | Why |
//! |---|---|---|
//! | 40 to 63 | A sequence number, which wraps by itself. | It selects the slot, and a stale id does not match. |
//! | 24 to 39 | 0, or the number of a part, from 1. | A page list is one request of many work requests. |
//! | 0 to 23 | The queue's serial number, above 0. | It tells queues apart, and no id is 0. |
//!
//! Where completions name the card's own counter, a slot keeps that in the middle field.

pub(crate) const SEQUENCE_SHIFT: u32 = 40;
const MIDDLE_SHIFT: u32 = 24;
pub(super) const LARGEST_SERIAL: u32 = (1 << MIDDLE_SHIFT) - 1;

/// The distance from one request's id to that of the next.
pub(crate) const NEXT: u64 = 1 << SEQUENCE_SHIFT;

#[inline]
pub(super) fn serial_of(id: u64) -> u32 {
    id as u32 & LARGEST_SERIAL
}

/// The id for the work request at `index` of the request `id`. The index is below `u16::MAX`.
#[inline]
pub(crate) fn part_id(id: u64, index: usize) -> u64 {
    id + ((index as u64 + 1) << MIDDLE_SHIFT)
}

/// The request and the index that [`part_id`] was given. `None` for the id of a whole request.
#[inline]
pub(crate) fn split_part_id(id: u64) -> Option<(u64, u16)> {
    Some((with_counter(id, 0), counter_of(id).checked_sub(1)?))
}

#[inline]
pub(crate) fn with_counter(id: u64, counter: u16) -> u64 {
    id & !(0xffff << MIDDLE_SHIFT) | u64::from(counter) << MIDDLE_SHIFT
}

#[inline]
pub(crate) fn counter_of(id: u64) -> u16 {
    (id >> MIDDLE_SHIFT) as u16
}
