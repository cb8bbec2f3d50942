//! Completions fetched from the device and not handed out yet.
#![allow(unsafe_code)]

use std::ptr::null;

use crate::sys::{Errno, Poller, ibv_wc};

/// The most that one call into the provider fetches.
const BATCH: usize = 64;

pub(super) struct Fetched {
    /// `next..=end` lies in `room`, and `end` is a completion that names no ring.
    next: *const ibv_wc,
    end: *const ibv_wc,
    /// The completion that was found to settle earlier requests.
    settling: *const ibv_wc,
    room: Vec<Room>,
    poller: Poller,
}

#[repr(C)]
struct Room([ibv_wc; BATCH], ibv_wc);

// SAFETY: the pointers lead into `room`, which this owns.
unsafe impl Send for Fetched {}
// SAFETY: as above.
unsafe impl Sync for Fetched {}

impl Fetched {
    pub fn new(poller: Poller) -> Self {
        let room = vec![Room([ibv_wc::default(); BATCH], ibv_wc::default())];
        let mut fetched = Self { next: null(), end: null(), settling: null(), room, poller };
        fetched.filled(0);
        fetched
    }

    /// Replaces whatever is left, and gives the number fetched.
    #[inline]
    pub fn fetch(&mut self) -> Result<usize, Errno> {
        let count = self.poller.poll(&mut self.room[0].0);
        self.filled(count.unwrap_or(0));
        count
    }

    #[inline]
    fn filled(&mut self, count: usize) {
        let first: *mut ibv_wc = self.room.as_mut_ptr().cast();
        // SAFETY: the poller gives at most `BATCH`, and the room has one more.
        unsafe { (*first.add(count)).wr_id = u64::MAX };
        (self.next, self.end, self.settling) = (first, first.wrapping_add(count), null());
    }

    pub fn peek(&self) -> Option<&ibv_wc> {
        (self.next < self.end).then(|| self.peek_or_end())
    }

    /// Saves the fast path a comparison, since it turns away the end like any unknown completion.
    #[inline(always)]
    pub fn peek_or_end(&self) -> &ibv_wc {
        // SAFETY: `next` is an element of `room`.
        unsafe { &*self.next }
    }

    pub fn advance(&mut self) {
        self.next = self.next.wrapping_add(1).min(self.end);
    }

    /// # Safety
    /// The first completion is not the end.
    #[inline(always)]
    pub unsafe fn advance_unchecked(&mut self) {
        self.next = self.next.wrapping_add(1);
    }

    #[inline(always)]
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

        // SAFETY: the range lies in `room`, which the result borrows.
        unsafe { std::slice::from_raw_parts(first, self.end.offset_from(first) as usize) }
    }
}
