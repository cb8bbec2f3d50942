//! Takes each completion to the reader of its queue.

use std::collections::VecDeque;

use super::Shared;
use super::completion::Completion;
use super::queue_table::QueueTable;
use super::raw::RawQps;
use super::reader::{Reader, ReaderId};
use super::teardown::GoneQp;
use crate::backend::Cqe;

#[derive(Default)]
pub(super) struct Router {
    readers: QueueTable<Reader>,
    /// Results that are ready, and older than anything fetched.
    pub backlog: VecDeque<Completion>,
    pub raw: RawQps,
    pub poll_has_failed: bool,
}

impl Router {
    /// The oldest request that `cqe` settles, if that tells of a success on a queue that we know.
    #[inline(always)]
    pub fn route_success(&mut self, cqe: impl Cqe) -> Option<Completion> {
        if !cqe.is_success() {
            return None;
        }
        self.readers.get_mut(cqe.queue())?.read_success(cqe)
    }

    /// One step on `cqe`, whatever it is. Its result is newer than those in the backlog.
    #[inline]
    pub fn route(&mut self, cqe: impl Cqe, cq: &Shared) -> Option<Completion> {
        // An idle queue's number is free at once, and may be a raw queue pair's by now.
        match self.readers.get_mut(cqe.queue()).filter(|reader| reader.in_flight().count() > 0) {
            Some(reader) if cqe.belongs_to(reader.matcher()) => {
                reader.read(cqe, self.poll_has_failed)
            }
            _ => {
                self.meet_new_queue(cqe, cq);
                None
            }
        }
    }

    /// `cqe` is the first of its queue, a raw one, or a stale one.
    #[cold]
    fn meet_new_queue(&mut self, cqe: impl Cqe, cq: &Shared) {
        let is_raw = self.raw.has(cqe.queue().qp_num());
        let Some(mut reader) = (!is_raw).then(|| cq.mailbox.claim(&cqe)).flatten() else {
            return self.raw.keep_or_skip(cqe, cq);
        };
        // Their completions were all written before this one.
        for id in std::mem::take(&mut reader.predecessors) {
            self.discard_reader(id, cq);
        }
        let key = reader.id().key;
        self.backlog.extend(self.readers.remove(key).into_iter().flat_map(Reader::discard_all));
        self.readers.insert(key, reader);
    }

    /// Forgets the queues of `gone`, and puts what they have left into the backlog.
    pub fn discard(&mut self, gone: &mut GoneQp, cq: &Shared) {
        for id in gone.readers.drain(..).map(|(id, _)| id).chain(gone.srq_reader.take()) {
            self.discard_reader(id, cq);
        }
        gone.raw_shares.drain(..).for_each(|share| share.clear());
        gone.raw_qp.take().inspect(|&qp_num| self.raw.forget(qp_num, cq));
    }

    fn discard_reader(&mut self, id: ReaderId, cq: &Shared) {
        let reader = match self.readers.get_mut(id.key) {
            Some(reader) if reader.id() == id => self.readers.remove(id.key),
            _ => cq.mailbox.remove_reader(id),
        };
        self.backlog.extend(reader.into_iter().flat_map(Reader::discard_all));
    }
}
