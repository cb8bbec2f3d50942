//! The send queue, and which of its requests are signaled.

use super::binds::When;
use super::request::Request;
use super::staging::{Posted, Staging, Untaken, WorkQueue};
use crate::backend::{SendFlags, SendWriter};
use crate::error::{Error, ErrorKind, PostError, Refused, Result};
use crate::kinds::Transport;
use crate::memory::{Region, RegionKind};
use crate::post::{PageList, Postable};

pub(crate) struct SendQueue {
    queue: WorkQueue<SendWriter>,
    /// A signaled write of no bytes can complete trailing unsignaled sends.
    can_post_empty_write: bool,
}

/// Staged requests of a send queue.
pub(super) struct SendStaging<'q> {
    pub staging: Staging<'q, SendWriter>,
    can_post_empty_write: bool,
}

impl SendQueue {
    pub fn new(queue: WorkQueue<SendWriter>) -> Self {
        Self { queue, can_post_empty_write: false }
    }

    pub fn work_queue(&mut self) -> &mut WorkQueue<SendWriter> {
        &mut self.queue
    }

    pub fn pending(&self) -> usize {
        self.queue.pending()
    }

    pub fn allow_empty_write(&mut self, allowed: bool) {
        self.can_post_empty_write = allowed;
    }

    #[inline]
    pub(super) fn begin(&mut self) -> SendStaging<'_> {
        let can_post_empty_write = self.can_post_empty_write;
        SendStaging { staging: self.queue.begin(), can_post_empty_write }
    }

    #[inline(always)]
    pub fn post<T: Transport, M: Postable>(
        &mut self,
        tag: u64,
        request: Request<T, M>,
    ) -> Posted<M> {
        let Request { mut task, memory, destination } = request;
        if !(task.may_be_unsignaled && self.has_room_for_unsignaled()) {
            task.flags |= SendFlags::SIGNALED;
        }
        if M::IS_WINDOW {
            return self.begin().add_window_request(tag, task, memory, When::Now);
        }
        self.queue.post_send(tag, task, memory, destination)
    }

    #[inline]
    pub fn post_pages<T: Transport, K: RegionKind>(
        &mut self,
        tag: u64,
        list: PageList<'_, T, K>,
    ) -> Result<(), Refused<Region<K>>> {
        let posted = self.queue.post_pages(tag, list);
        // A list can need the places of unsignaled requests, which only a later request frees.
        posted.inspect_err(|refused| {
            if *refused.reason() == PostError::QueueFull {
                let _ = self.end_unsignaled_run();
            }
        })
    }

    /// An HCA frees a slot only when a later completion is polled. So an unsignaled run ends at
    /// half the depth, and always leaves a slot for the request that will end it. A budget cannot
    /// keep that slot, since other queues take from it.
    #[inline]
    fn has_room_for_unsignaled(&self) -> bool {
        self.can_post_empty_write
            && self.queue.producer().is_some_and(|producer| {
                !producer.has_budget()
                    && producer.unsignaled() + 1 < producer.depth() / 2
                    && producer.in_flight().count() + 1 < producer.depth()
            })
    }

    /// Makes sure that every request posted so far will get its result.
    pub fn end_unsignaled_run(&mut self) -> Result<()> {
        self.begin().end_unsignaled_run()
    }
}

impl SendStaging<'_> {
    /// Signals the last staged request, and posts them all.
    #[inline(always)]
    pub fn submit(&mut self) -> Result<(), Untaken> {
        let Err(untaken) = self.staging.submit() else { return Ok(()) };
        // The signaled one is among the untaken. If nothing can stand in for it, a later post does.
        let _ = self.end_unsignaled_run();
        Err(untaken)
    }

    #[cold]
    fn end_unsignaled_run(&mut self) -> Result<()> {
        let queue = self.staging.queue();
        if queue.pending() == 0 || queue.producer().is_none_or(|slots| slots.unsignaled() == 0) {
            return Ok(());
        }
        if !self.can_post_empty_write {
            let message = "the driver took part of a batch, and those sends complete only with a \
                later one. Post another send, or reset the queue pair";
            return Err(Error::new(ErrorKind::Busy, message));
        }
        Ok(self.staging.post_send(0, Request::empty_write().task, ())?)
    }
}
