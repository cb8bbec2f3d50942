//! Completion queues and their channels.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::{self, null_mut};
use std::sync::Arc;

use super::bindings::*;
use super::handle::{Handle, resource};
use super::{Context, Errno};

pub(crate) type CompChannel = Handle<ibv_comp_channel>;
resource!(ibv_comp_channel, ibv_destroy_comp_channel, Arc<Context>);

impl CompChannel {
    pub fn create(context: &Arc<Context>) -> Result<Self, Errno> {
        // SAFETY: the context is live, and is kept as the parent.
        let channel =
            unsafe { Self::own(ibv_create_comp_channel(context.as_ptr()), context.clone()) }?;
        super::fd::set_nonblocking(channel.fd())?;
        Ok(channel)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).fd) }
    }

    /// Reads and acknowledges one event, and gives the id of its CQ.
    pub fn take_event(&self) -> Result<Option<usize>, Errno> {
        let mut cq: *mut ibv_cq = null_mut();
        let mut id: *mut c_void = null_mut();
        // SAFETY: the channel is live, and both outputs are writable.
        let code = unsafe { ibv_get_cq_event(self.as_ptr(), &mut cq, &mut id) };
        Ok(Errno::unless_empty(Errno::check(code))?.map(|()| {
            // SAFETY: destroying the CQ blocks until this acknowledgement.
            unsafe { ibv_ack_cq_events(cq, 1) };
            id.addr()
        }))
    }
}

pub(crate) type Cq = Handle<ibv_cq>;
resource!(ibv_cq, ibv_destroy_cq, (Arc<Context>, Option<Arc<CompChannel>>));

impl Cq {
    /// `id` comes back in this CQ's events.
    pub fn create(
        context: &Arc<Context>,
        channel: Option<&Arc<CompChannel>>,
        entries: c_int,
        vector: c_int,
        id: usize,
    ) -> Result<Self, Errno> {
        if channel.is_some_and(|channel| !Arc::ptr_eq(channel.parents(), context)) {
            return Err(Errno(libc::EINVAL));
        }
        let id = ptr::without_provenance_mut(id);
        let events = channel.map_or(null_mut(), |channel| channel.as_ptr());
        // SAFETY: the context and its channel are live, and are kept as parents.
        unsafe {
            let cq = ibv_create_cq(context.as_ptr(), entries, id, events, vector);
            Self::own(cq, (context.clone(), channel.cloned()))
        }
    }

    pub fn resize(&self, entries: c_int) -> Result<(), Errno> {
        // SAFETY: the CQ is live. Providers take its lock, so other threads may go on using it.
        Errno::check(unsafe { ibv_resize_cq(self.usable()?, entries) })
    }

    /// How many of its events were read from the channel. `take_event` acknowledges each at once.
    pub fn events_taken(&self) -> u32 {
        let cq = self.as_ptr();
        // SAFETY: the CQ is live, and libibverbs writes the count under this mutex.
        unsafe {
            libc::pthread_mutex_lock(&raw mut (*cq).mutex);
            let count = (*cq).comp_events_completed;
            libc::pthread_mutex_unlock(&raw mut (*cq).mutex);
            count
        }
    }

    /// Does nothing without a channel, where libefa would write through a null pointer.
    pub fn request_event(&self, solicited_only: bool) -> Result<(), Errno> {
        let (context, Some(_)) = self.parents() else { return Ok(()) };
        let notify = context.ops().req_notify_cq.ok_or(Errno(libc::EOPNOTSUPP))?;
        // SAFETY: the CQ is live, and this is its provider's function.
        Errno::check(unsafe { notify(self.as_ptr(), solicited_only.into()) })
    }
}
