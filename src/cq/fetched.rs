//! Completions fetched from the device and not handed out yet.
#![allow(unsafe_code)]

use std::ptr::null;

use crate::sys::{Errno, Poller, ibv_wc};

/// The most that one call into the provider fetches.
const BATCH: usize = 64;

pub(super) struct Fetched {
    /// `next..end` lies in `room`, or is empty.
    next: *const ibv_wc,
    end: *const ibv_wc,
    /// The completion that was found to settle earlier requests.
    settling: *const ibv_wc,
    room: Vec<[ibv_wc; BATCH]>,
    poller: Poller,
}

// SAFETY: the pointers lead into `room`, which this owns.
unsafe impl Send for Fetched {}
// SAFETY: as above.
unsafe impl Sync for Fetched {}

impl Fetched {
    pub fn new(poller: Poller) -> Self {
        let room = vec![[ibv_wc::default(); BATCH]];
        Self { next: null(), end: null(), settling: null(), room, poller }
    }

    /// Replaces whatever is left, and gives the number fetched.
    #[inline]
    pub fn fetch(&mut self) -> Result<usize, Errno> {
        (self.next, self.settling) = (self.end, null());
        let room = &mut self.room[0];
        let count = self.poller.poll(room)?;
        let filled = room[..count].as_ptr_range();
        (self.next, self.end) = (filled.start, filled.end);
        Ok(count)
    }

    #[inline(always)]
    pub fn peek(&self) -> Option<&ibv_wc> {
        // SAFETY: before the end, `next` is an element of `room`.
        (self.next < self.end).then(|| unsafe { &*self.next })
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.next = self.next.wrapping_add(1);
    }

    pub fn mark_settling(&mut self) {
        self.settling = self.next;
    }

    #[inline(always)]
    pub fn is_settling(&self) -> bool {
        self.settling == self.next
    }

    /// Hands out all that is left.
    #[inline]
    pub fn take_all(&mut self) -> &[ibv_wc] {
        let first = std::mem::replace(&mut self.next, self.end);
        if first >= self.end {
            return &[];
        }
        // SAFETY: the range lies in `room`, which the result borrows.
        unsafe { std::slice::from_raw_parts(first, self.end.offset_from(first) as usize) }
    }
}
