//! Turns the device's completions for one work queue into results.

use std::sync::Arc;

use super::completion::Completion;
use super::failures::{Failures, Outcome};
use super::owned::Owned;
use crate::backend::{Arrival, Cqe, Matcher, MessageKind, QueueKey};
use crate::error::FailedPath;
use crate::kinds::{FLUSHED, RETRY_EXCEEDED, RequestKind, unique_id};
use crate::memory::{GRH_LEN, Memory, RoutingHeader, RoutingHeaders, SgList};
use crate::queue::{Consumer, Entry, InFlight, QpSignals, Settled};
use crate::sys::Keep;

/// Names one reader for good. A later one may have the same key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ReaderId {
    pub key: QueueKey,
    unique: u64,
}

/// The poller's end of one work queue.
pub(crate) struct Reader {
    consumer: Consumer,
    results: ResultMaker,
    /// The queues that this one replaced at a RESET, oldest first. Their results come before its own.
    pub(super) predecessors: Vec<ReaderId>,
    unique: u64,
    /// What must last until the queue's last completion was polled.
    _keep: Option<Keep>,
}

impl Reader {
    pub fn new(
        consumer: Consumer,
        signals: Arc<QpSignals>,
        headers: Option<RoutingHeaders>,
        keep: Option<Keep>,
    ) -> Self {
        let matcher = consumer.matcher();
        let results = ResultMaker {
            qp_num: matcher.key().qp_num(),
            headers,
            failures: Failures::new(signals, matcher.order()),
        };
        Self { consumer, results, predecessors: Vec::new(), unique: unique_id(), _keep: keep }
    }

    pub(super) fn id(&self) -> ReaderId {
        ReaderId { key: self.matcher().key(), unique: self.unique }
    }

    #[inline]
    pub(super) fn matcher(&self) -> &Matcher {
        self.consumer.matcher()
    }

    pub(super) fn in_flight(&self) -> &InFlight {
        self.consumer.in_flight()
    }

    /// The result of the oldest request that a successful completion settles, if there is one.
    #[inline(always)]
    pub(super) fn read_success(&mut self, cqe: impl Cqe) -> Option<Completion> {
        let arrival = cqe.arrival();
        let settled = self.consumer.complete(cqe).ok()?;
        self.results.of_success(settled, arrival)
    }

    /// One step on any completion of this queue. One that names no request is dropped.
    #[inline]
    pub(super) fn read(&mut self, cqe: impl Cqe, poll_has_failed: bool) -> Option<Completion> {
        let failure = (!cqe.is_success()).then(|| cqe.failure());
        let arrival = cqe.arrival();
        let cqe = match (self.consumer.complete(cqe), failure) {
            (Ok(settled), None) => return self.results.of_success(settled, arrival),
            (Ok(settled), Some(failure)) => {
                return self.results.of_failure(settled, failure, poll_has_failed);
            }
            (Err(cqe), _) => cqe,
        };
        self.read_page(cqe, failure, poll_has_failed)
    }

    /// Notes the completion of one page, and gives the result of its list if that ends it.
    fn read_page(
        &mut self,
        cqe: impl Cqe,
        failure: Option<(u32, u32)>,
        poll_has_failed: bool,
    ) -> Option<Completion> {
        let Some((id, index)) = self.consumer.part_named_by(&cqe) else {
            cqe.skip();
            return None;
        };
        let failures = &mut self.results.failures;
        if let Some(failure) = failure {
            failures.note_page(failure, id, index);
        }
        // The page that carries the immediate goes only if all the others have landed.
        let is_whole = !failures.has_noted(id);
        let (settled, is_cut_short) = self.consumer.complete_part(cqe, is_whole)?;
        if is_cut_short && is_whole {
            // The queue pair has left RTS, and would have flushed the page.
            failures.note_page((FLUSHED, 0), id, settled.parts() - 1);
        }
        let outcome = failures.take_noted(id).unwrap_or_default();
        self.results.with_outcome(settled, outcome, poll_has_failed)
    }

    /// The results of the requests that a RESET or a destroy left without a completion.
    pub(super) fn discard_all(self) -> impl Iterator<Item = Completion> {
        let qp_num = self.results.qp_num;
        self.consumer.discard_all().into_iter().filter_map(move |mut entry| {
            if entry.kind == RequestKind::Recv {
                set_received(&mut entry.memory, 0);
            }
            let has_result = settle_without_data(&mut entry, Outcome::DISCARDED);
            has_result.then(|| {
                Completion::new(entry.tag, entry.kind, entry.memory, qp_num, Outcome::DISCARDED)
            })
        })
    }
}

/// Makes the results of one queue's requests.
struct ResultMaker {
    qp_num: u32,
    headers: Option<RoutingHeaders>,
    failures: Failures,
}

impl ResultMaker {
    #[inline(always)]
    fn of_success(&mut self, mut settled: Settled<'_>, mut arrival: Arrival) -> Option<Completion> {
        let outcome = Outcome::default();
        if settled.update(|entry| entry.kind) != RequestKind::Recv {
            settled.update(|entry| self.failures.note_delivery(entry.len));
            let entry = settle_request(settled, outcome)?.take();
            return Some(self.result(entry, outcome, Arrival::default(), None, None));
        }
        let mut header = None;
        if let Some(headers) = &self.headers {
            // Before the slot is free, since the next receive in it overwrites the header.
            header = Some(headers.read(settled.index));
            arrival.len = arrival.len.saturating_sub(GRH_LEN as u32);
        }
        let len = if arrival.message == MessageKind::WriteWithImm { 0 } else { arrival.len };
        // A list is changed in its slot, so that the entry can stay in registers. A buffer is changed
        // afterwards, since reading a whole word just after storing half of it stalls the processor.
        settled.update(|entry| {
            if let Memory::List(list) = &mut entry.memory {
                SgList::set_received(list.as_mut_slice(), len);
            }
        });
        let mut entry = settled.take();
        if let Memory::Buffer(buffer) = &mut entry.memory {
            buffer.set_received(len);
        }
        Some(self.result(entry, outcome, arrival, header, None))
    }

    /// For a request that a failed completion has settled.
    #[inline]
    fn of_failure(
        &mut self,
        settled: Settled<'_>,
        failure: (u32, u32),
        poll_has_failed: bool,
    ) -> Option<Completion> {
        let outcome = if settled.is_named {
            self.failures.outcome(failure, settled.id, settled.parts() - 1)
        } else if poll_has_failed {
            Outcome::DISCARDED
        } else {
            // Had this unsignaled request failed, it would have had a completion of its own.
            Outcome::default()
        };
        self.with_outcome(settled, outcome, poll_has_failed)
    }

    /// For a request that has received nothing.
    #[inline(always)]
    fn with_outcome(
        &self,
        settled: Settled<'_>,
        mut outcome: Outcome,
        poll_has_failed: bool,
    ) -> Option<Completion> {
        if poll_has_failed {
            // That poll may have swallowed the failure of an earlier page.
            outcome.pages_done = 0;
        }
        let mut entry = settle_request(settled, outcome)?.take();
        if entry.kind == RequestKind::Recv {
            set_received(&mut entry.memory, 0);
        }
        let is_unanswered = outcome.status == RETRY_EXCEEDED;
        let path = is_unanswered.then(|| self.failures.unanswered_path(entry.len)).flatten();
        Some(self.result(entry, outcome, Arrival::default(), None, path))
    }

    #[inline(always)]
    fn result(
        &self,
        entry: Entry,
        outcome: Outcome,
        arrival: Arrival,
        header: Option<RoutingHeader>,
        path: Option<Box<FailedPath>>,
    ) -> Completion {
        let Entry { tag, kind, memory, _address_handle: address_handle, .. } = entry;
        let owned = Owned::new(memory, path);
        if let Some(address_handle) = address_handle {
            drop(address_handle);
        }
        Completion { owned, tag, kind, outcome, qp_num: self.qp_num, arrival, header }
    }
}

/// Frees the slot and gives `None` if the request is to have no result.
#[inline(always)]
fn settle_request(mut settled: Settled<'_>, outcome: Outcome) -> Option<Settled<'_>> {
    if settled.update(|entry| carries_data(entry.kind) || settle_without_data(entry, outcome)) {
        return Some(settled);
    }
    drop(settled.take());
    None
}

#[inline(always)]
fn set_received(memory: &mut Memory, len: u32) {
    match memory {
        Memory::Buffer(buffer) => buffer.set_received(len),
        Memory::List(list) => SgList::set_received(list.as_mut_slice(), len),
        _ => {}
    }
}

#[inline]
fn carries_data(kind: RequestKind) -> bool {
    !matches!(kind, RequestKind::Bind | RequestKind::Invalidate | RequestKind::Signal)
}

/// False if the request is to have no result.
#[cold]
fn settle_without_data(entry: &mut Entry, outcome: Outcome) -> bool {
    if let Memory::Window(window) = &mut entry.memory {
        window.settle(entry.kind, outcome.is_success());
    }
    // The library's own empty write is told of only if it is the request that failed.
    entry.kind != RequestKind::Signal || !(outcome.is_success() || outcome.is_flush())
}
