//! Completions fetched from the device and not handed out yet.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use crate::sys::{Errno, IBV_WC_SUCCESS, Poller, ibv_wc};

/// The most that one call into the provider fetches.
const BATCH: usize = 64;

/// No `ibv_wc_status` comes near this.
const HIDDEN_SUCCESS: u32 = 1 << 31;

/// The high half of the `wr_id`. A load of its own is cheaper than a copy and a shift.
#[inline(always)]
pub(super) fn ring_name_of(wc: &ibv_wc) -> u32 {
    let halves: *const u32 = (&raw const wc.wr_id).cast();
    // SAFETY: both halves lie in the field, and are aligned.
    unsafe { *halves.add(cfg!(target_endian = "little").into()) }
}

fn revealed(wc: ibv_wc) -> ibv_wc {
    if wc.status == HIDDEN_SUCCESS { ibv_wc { status: IBV_WC_SUCCESS, ..wc } } else { wc }
}

pub(super) struct Fetched {
    /// `next..=end` lies in `room`, and `end` is a completion that names no ring.
    next: *mut ibv_wc,
    end: *mut ibv_wc,
    /// The completion that was found to settle earlier requests.
    settling: *mut ibv_wc,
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
        let mut fetched =
            Self { next: null_mut(), end: null_mut(), settling: null_mut(), room, poller };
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
        (self.next, self.end, self.settling) = (first, first.wrapping_add(count), null_mut());
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.next == self.end
    }

    /// The first completion as the provider wrote it.
    pub fn peek(&self) -> Option<ibv_wc> {
        (!self.is_empty()).then(|| revealed(*self.peek_or_end()))
    }

    /// Makes the chosen successes look like failures to `peek_or_end`.
    pub fn hide(&mut self, mut chosen: impl FnMut(&ibv_wc) -> bool) {
        for wc in self.starting_at(self.next) {
            if wc.status == IBV_WC_SUCCESS && chosen(wc) {
                wc.status = HIDDEN_SUCCESS;
            }
        }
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

    pub fn stop_settling(&mut self) {
        self.settling = null_mut();
    }

    #[inline(always)]
    pub fn is_settling(&self) -> bool {
        self.settling == self.next
    }

    /// Hands out all that is left, of which none may be hidden.
    #[inline]
    pub fn take_all(&mut self) -> &[ibv_wc] {
        let first = std::mem::replace(&mut self.next, self.end);
        self.starting_at(first)
    }

    #[inline]
    fn starting_at(&mut self, first: *mut ibv_wc) -> &mut [ibv_wc] {
        // SAFETY: the range lies in `room`, which the result borrows.
        unsafe { std::slice::from_raw_parts_mut(first, self.end.offset_from(first) as usize) }
    }
}
