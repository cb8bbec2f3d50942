//! A linked list of work requests in C's form, whose memory is used again for every post.

use std::ffi::{c_int, c_void};
use std::ptr::{self, null_mut};
use std::slice;

use crate::backend::RingFailure;
use crate::error::PostError;
use crate::sys::process::Process;
use crate::sys::{Errno, ibv_recv_wr, ibv_send_wr, ibv_sge};

/// A provider's post, for a queue pair or an SRQ.
pub(super) type PostFn<W> = unsafe extern "C" fn(*mut c_void, *mut W, *mut *mut W) -> c_int;

/// What send and receive requests have in common.
pub(super) trait WorkRequest: Copy + Default {
    fn set_elements(&mut self, first: *mut ibv_sge, count: usize);

    fn element_count(&self) -> usize;

    fn set_next(&mut self, next: *mut Self);
}

macro_rules! work_request {
    ($($c_type:ty),*) => {$(
        impl WorkRequest for $c_type {
            #[inline(always)]
            fn set_elements(&mut self, first: *mut ibv_sge, count: usize) {
                // irdma wants an empty list to be a null pointer.
                self.sg_list = if count == 0 { null_mut() } else { first };
                self.num_sge = count as c_int;
            }

            fn element_count(&self) -> usize {
                self.num_sge as usize
            }

            #[inline(always)]
            fn set_next(&mut self, next: *mut Self) {
                self.next = next;
            }
        }
    )*};
}
work_request!(ibv_send_wr, ibv_recv_wr);

pub(super) struct Chain<W> {
    /// It grows to the longest list so far, and is never empty. The first `len` are written.
    requests: Vec<W>,
    len: usize,
    /// Exactly `max_sge` elements for each of `requests`.
    elements: Vec<ibv_sge>,
    max_sge: usize,
    queue: *mut c_void,
    post: PostFn<W>,
    process: Process,
}

// SAFETY: rdma-core's objects are not tied to a thread, and the pointers are followed only under
// `&mut self`.
unsafe impl<W> Send for Chain<W> {}
// SAFETY: as above.
unsafe impl<W> Sync for Chain<W> {}

impl<W: WorkRequest> Chain<W> {
    /// `post` is the provider's function for `queue`.
    pub fn new<Queue>(
        queue: *mut Queue,
        post: Option<unsafe extern "C" fn(*mut Queue, *mut W, *mut *mut W) -> c_int>,
        max_sge: u32,
    ) -> Self {
        unsafe extern "C" fn refuse<W>(_: *mut c_void, first: *mut W, bad: *mut *mut W) -> c_int {
            // SAFETY: a post is given room for this.
            unsafe { *bad = first };
            libc::EOPNOTSUPP
        }
        let max_sge = max_sge.max(1) as usize;
        Self {
            requests: vec![W::default()],
            len: 0,
            elements: vec![ibv_sge::default(); max_sge],
            max_sge,
            queue: queue.cast(),
            // SAFETY: the two types differ only in what a thin pointer points to.
            post: post.map_or(refuse::<W>, |post| unsafe {
                std::mem::transmute::<*const (), PostFn<W>>(post as *const ())
            }),
            process: Process::current(),
        }
    }

    /// Gives `write` the places for so many more requests. They count only if it succeeds.
    #[inline(always)]
    pub fn extend(
        &mut self,
        requests: usize,
        write: impl FnOnce(&mut Places<W>) -> Result<(), PostError>,
    ) -> Result<(), PostError> {
        let len = self.len;
        if len + requests > self.requests.len() {
            self.grow_to_hold(len + requests);
        }
        let (request, elements) = self.place(len);
        let mut places = Places { request, elements, left: requests, max_sge: self.max_sge };
        write(&mut places)?;
        self.len = len + requests - places.left;
        Ok(())
    }

    /// # Safety
    /// There is a request.
    #[inline(always)]
    pub unsafe fn newest(&mut self) -> &mut W {
        // SAFETY: it is in bounds, by the caller's word.
        unsafe { &mut *self.requests.as_mut_ptr().add(self.len - 1) }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// # Safety
    /// As [`Writer::ring`](crate::backend::Writer::ring).
    #[inline(always)]
    pub unsafe fn post(&mut self) -> Result<(), RingFailure> {
        // SAFETY: there is a request.
        unsafe { self.newest() }.set_next(null_mut());
        if self.process.is_ancestor() {
            self.clear();
            return Err(RingFailure { errno: Errno::FORKED, taken: Some(0) });
        }
        let mut refused: *mut W = null_mut();
        // SAFETY: the list is linked and ended. The rest is passed on from the caller.
        let code = unsafe { (self.post)(self.queue, self.requests.as_mut_ptr(), &mut refused) };
        let len = std::mem::take(&mut self.len);
        Errno::check(code).map_err(|errno| RingFailure { errno, taken: self.find(refused, len) })
    }

    /// Which of the first `len` requests `request` points to.
    #[cold]
    fn find(&self, request: *const W, len: usize) -> Option<usize> {
        self.requests.iter().take(len).position(|ours| ptr::eq(ours, request))
    }

    /// These pointers stay valid beside each other, since no slice of a whole vector is made.
    #[inline(always)]
    fn place(&mut self, index: usize) -> (*mut W, *mut ibv_sge) {
        let elements = self.elements.as_mut_ptr().wrapping_add(index * self.max_sge);
        (self.requests.as_mut_ptr().wrapping_add(index), elements)
    }

    #[cold]
    fn grow_to_hold(&mut self, requests: usize) {
        let room = requests.next_power_of_two().max(16);
        self.elements.resize(room * self.max_sge, ibv_sge::default());
        self.requests.resize(room, W::default());
        // The vectors have moved, and the requests so far point to where they were.
        for index in 0..self.len {
            let (request, elements) = self.place(index);
            // SAFETY: it is in bounds of our vector, which we borrow.
            unsafe {
                (*request).set_elements(elements, (*request).element_count());
                (*request).set_next(request.add(1));
            }
        }
    }
}

/// The next `left` places of a chain, which is borrowed meanwhile.
pub(super) struct Places<W> {
    request: *mut W,
    elements: *mut ibv_sge,
    left: usize,
    max_sge: usize,
}

impl<W: WorkRequest> Places<W> {
    /// Adds a request with `count` elements, which `fill` writes. It gets at least one element.
    #[inline(always)]
    pub fn push(
        &mut self,
        count: usize,
        fill: impl FnOnce(&mut W, &mut [ibv_sge]),
    ) -> Result<(), PostError> {
        let Self { request, elements, left, max_sge } = *self;
        if count > 1 && count > max_sge {
            return Err(PostError::TooManySges { limit: max_sge as u32 });
        }
        self.left = left.checked_sub(1).ok_or(PostError::QueueFull)?;
        // SAFETY: a place was left, so both are in bounds of the chain's vectors.
        unsafe {
            self.request = request.add(1);
            self.elements = elements.add(max_sge);
            fill(&mut *request, slice::from_raw_parts_mut(elements, count.max(1)));
            (*request).set_elements(elements, count);
            (*request).set_next(self.request);
        }
        Ok(())
    }
}
