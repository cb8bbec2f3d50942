//! Keeps a window's bind from running twice.
//!
//! When rxe retries a request, it also runs every bind behind it again. The second run fails, and
//! stops or stalls the queue pair. So there a bind waits until the requests before it are
//! acknowledged. A fence waits only for reads, and so an empty read goes in between.

use super::checks::Limits;
use super::request::{Request, Task};
use super::send::SendStaging;
use super::staging::Posted;
use crate::backend::SendFlags;
use crate::error::Refused;
use crate::kinds::{RequestKind, Transport, TransportKind};
use crate::post::Postable;

#[derive(Clone, Default)]
pub(crate) struct BindGuard {
    /// The device needs the empty read, and the peer allows it.
    pub is_active: bool,
    /// The queue's next id after the last request that a fenced bind can follow directly.
    safe_at: Option<u64>,
}

impl BindGuard {
    /// Notes that requests were taken back, so that others will get their ids.
    pub(super) fn note_withdrawal(&mut self) {
        self.safe_at = None;
    }
}

/// Whether a request goes to the device now, or with the rest of its batch.
#[derive(Clone, Copy)]
pub(super) enum When {
    Now,
    WithBatch,
}

impl<'q> SendStaging<'q> {
    /// Adds a bind or an invalidation. Before the latter, rxe waits by itself.
    pub fn add_window_request<T: Transport, M: Postable + 'q>(
        &mut self,
        tag: u64,
        mut task: Task<T>,
        window: M,
        when: When,
    ) -> Posted<M> {
        let Limits { binds: BindGuard { is_active, safe_at }, read_depth, .. } =
            *self.staging.limits_mut();
        let can_read = T::KIND == TransportKind::Rc && read_depth > 0;
        if is_active && can_read && task.kind == RequestKind::Bind {
            let is_idle = self.staging.queue().pending() + self.staging.len() == 0;
            if !is_idle && safe_at != self.next_id() {
                if let Err(refused) = self.add(0, Request::empty_read().task, (), when) {
                    return Err(Refused::new(*refused.reason(), window.give_back()));
                }
            }
            task.flags |= SendFlags::FENCED;
        }
        self.add(tag, task, window, when)
    }

    fn add<T: Transport, M: Postable + 'q>(
        &mut self,
        tag: u64,
        task: Task<T>,
        memory: M,
        when: When,
    ) -> Posted<M> {
        match when {
            When::Now => self.staging.post_send(tag, task, memory),
            When::WithBatch => self.staging.push_send(tag, task, memory, None),
        }?;
        self.staging.limits_mut().binds.safe_at = self.next_id();
        Ok(())
    }

    fn next_id(&self) -> Option<u64> {
        self.staging.queue().producer().map(|producer| producer.next_id())
    }
}
