//! The poster's end of a work queue: its slots and its writer, kept in step.
//!
//! A request is *staged* once it is written and its memory is in a slot. The device learns of it
//! when the writer *rings*. Only this module can reach the two, and it keeps one rule: whatever the
//! writer has is in a slot, and leaves that only if the writer has given it up.
#![allow(unsafe_code)]

mod pages;

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;

use super::checks::Limits;
use super::local::{Gather, Gathered, Postable, Use};
use super::request::Task;
use crate::backend::{
    Destination, Operation, Piece, PostFailure, RecvRequest, RecvWriter, RingFailure,
};
use crate::backend::{SendFlags, SendRequest, SendWriter, Writer};
use crate::device::AddressHandle;
use crate::error::{PostError, Refused};
use crate::kinds::{RequestKind, Transport};
use crate::memory::{Memory, RoutingHeaders};
use crate::queue::{Entry, Parts, Producer, QpSignals};
use crate::sys::Errno;
use crate::sys::process::Process;

pub(super) type Posted<M> = Result<(), Refused<<M as Postable>::Returned>>;

/// The tags and memory of the requests that the provider did not take, in order.
pub(super) type Untaken = Refused<Vec<(u64, Memory)>>;

pub(crate) struct WorkQueue<W> {
    /// `None` in RESET.
    ends: Option<Ends<W>>,
    /// How many requests of a batch are staged.
    staged: usize,
    /// Why the producer takes nothing, if it is not just full.
    refusal: Option<PostError>,
    /// Set on a device that would never complete a request posted after a failure.
    closes_on_failure: Option<Arc<QpSignals>>,
    /// Tells the poller of a request that was queued, and that the kernel refuses to start.
    on_stall: Option<Box<dyn Fn() + Send + Sync>>,
    process: Process,
    owner: QueueOwner,
    /// Room for the pieces of one list.
    list: Box<[Piece]>,
    limits: Limits,
    headers: Option<RoutingHeaders>,
}

struct Ends<W> {
    producer: Producer,
    writer: W,
}

/// What a request's memory, address handle and window must belong to.
#[derive(Clone, Copy)]
pub(crate) struct QueueOwner {
    pub pd: usize,
    /// Names the queue pair for its windows.
    pub qp_id: u64,
}

impl<W: Writer> WorkQueue<W> {
    /// A queue that refuses everything for `reason` until it is opened.
    pub fn closed(owner: QueueOwner, max_pieces: u32, reason: PostError) -> Self {
        Self {
            ends: None,
            staged: 0,
            refusal: Some(reason),
            closes_on_failure: None,
            on_stall: None,
            process: Process::current(),
            owner,
            list: vec![Piece::default(); max_pieces.max(1) as usize].into(),
            limits: Limits::default(),
            headers: None,
        }
    }

    /// # Safety
    /// - `writer` is for a C queue of this one's owner, with at least the depth of `producer`. That
    ///   queue is alive, and is not modified or queried, during each post and whenever a
    ///   [`Staging`] exists.
    /// - `producer` is unused, and its consumers have the matchers for that queue.
    /// - `headers` has one for each slot, and lasts until the device is done with the queue.
    pub unsafe fn open(&mut self, producer: Producer, writer: W, headers: Option<RoutingHeaders>) {
        self.ends = Some(Ends { producer, writer });
        self.staged = 0;
        self.refusal = None;
        self.headers = headers;
    }

    /// Takes nothing more once `signals` tell of a failure.
    pub fn close_on_failure(&mut self, signals: Arc<QpSignals>) {
        self.closes_on_failure = Some(signals);
    }

    pub fn on_stall(&mut self, report: impl Fn() + Send + Sync + 'static) {
        self.on_stall = Some(Box::new(report));
    }

    /// Drops the writer and gives up the slots. It takes nothing until it is opened again.
    pub fn take_producer(&mut self) -> Option<Producer> {
        self.staged = 0;
        self.ends.take().map(|ends| ends.producer)
    }

    #[inline]
    pub(super) fn producer(&self) -> Option<&Producer> {
        self.ends.as_ref().map(|ends| &ends.producer)
    }

    pub fn is_open(&self) -> bool {
        self.ends.is_some()
    }

    pub fn owner(&self) -> QueueOwner {
        self.owner
    }

    pub fn limits_mut(&mut self) -> &mut Limits {
        &mut self.limits
    }

    /// How many requests have no result yet.
    pub fn pending(&self) -> usize {
        self.producer().map_or(0, |producer| producer.in_flight().count() as usize)
    }

    #[inline(always)]
    pub(super) fn begin(&mut self) -> Staging<'_, W> {
        self.prepare();
        Staging(self)
    }

    #[inline(always)]
    fn prepare(&mut self) {
        if (self.staged > 0) | self.closes_on_failure.is_some() {
            self.close_if_unfit();
        }
    }

    #[cold]
    fn close_if_unfit(&mut self) {
        if std::mem::take(&mut self.staged) > 0 {
            // A batch was forgotten. The completion of a later request would pass it off as done.
            self.close(PostError::QueueFull);
        }
        if self.closes_on_failure.as_ref().is_some_and(|signals| signals.has_stopped()) {
            self.close(PostError::QpFailed);
        }
    }

    /// What is in the slots stays there until it completes, or until RESET.
    #[cold]
    fn close(&mut self, reason: PostError) {
        if let Some(Ends { producer, writer }) = &mut self.ends {
            producer.close();
            // SAFETY: this is part of a post, for which `open` was promised the queue.
            unsafe { writer.withdraw() };
            self.refusal.get_or_insert(reason);
        }
    }

    #[cold]
    fn why_no_vacancy(&self) -> PostError {
        let reason =
            if self.process.is_ancestor() { Some(PostError::Forked) } else { self.refusal };
        reason.unwrap_or(PostError::QueueFull)
    }

    /// Checks and writes a request, and moves what it names into a slot. If `IS_ALONE`, it is rung too.
    ///
    /// # Safety
    /// Its inline bytes last until it is rung or withdrawn. If `IS_ALONE`, no other is staged.
    #[inline(always)]
    unsafe fn stage<M: Postable, const IS_ALONE: bool>(
        &mut self,
        tag: u64,
        form: impl Form<W>,
        memory: M,
        destination: Option<AddressHandle>,
    ) -> Posted<M> {
        // Nothing here panics, but code to drop these if it did would keep them out of registers.
        let owned = ManuallyDrop::new((memory, destination));
        let refuse = |reason, owned: ManuallyDrop<(M, _)>| {
            Err(Refused::new(reason, ManuallyDrop::into_inner(owned).0.give_back()))
        };
        let Self { ends, owner, list, limits, headers, .. } = self;
        let Some((vacancy, writer)) = ends.as_mut().and_then(
            #[inline(always)]
            |ends| Some((ends.producer.vacancy(Parts::ONE)?, &mut ends.writer)),
        ) else {
            return refuse(self.why_no_vacancy(), owned);
        };
        let rung = owned
            .0
            .gather(Gather::new(list, *owner, form.usage()))
            .map_err(PostFailure::from)
            .and_then(
                #[inline(always)]
                |local| {
                    let place = Place { owner, limits, headers, slot: vacancy.index() };
                    let (request, signaled) = form.request(local, owned.1.as_ref(), place)?;
                    let id = vacancy.id();
                    let keep = inlined(
                        #[inline(always)]
                        |counter| {
                            // SAFETY: a writer calls this only if it succeeds, and `owned` is then not
                            // used again. What the request names does not move with it.
                            let (memory, destination) = unsafe { ptr::read(&*owned) };
                            let entry = Entry {
                                tag,
                                kind: form.kind(),
                                len: if form.usage() == Use::Receive {
                                    0
                                } else {
                                    local.len as u32
                                },
                                memory: memory.hold(),
                                _address_handle: destination.map(AddressHandle::into_handle),
                            };
                            vacancy.fill(entry, counter, signaled);
                        },
                    );
                    // SAFETY: the queue is as `open` asks, and the vacancy shows that it has room. The
                    // request names only `owned`, which goes into the slot, and the slot's header.
                    unsafe {
                        if IS_ALONE {
                            writer.post(id, request, keep)
                        } else {
                            Ok(writer.write(id, request, keep)?)
                        }
                    }
                },
            );
        match rung {
            Ok(()) => Ok(()),
            Err(PostFailure::Unrung(failure)) => {
                // SAFETY: the failure is about this request alone.
                unsafe { self.recover(1, failure) }.map_err(only_untaken::<M>)
            }
            Err(PostFailure::Unwritten(reason)) => refuse(reason, owned),
        }
    }

    #[inline(always)]
    fn post<M: Postable>(
        &mut self,
        tag: u64,
        form: impl Form<W>,
        memory: M,
        destination: Option<AddressHandle>,
    ) -> Posted<M> {
        self.prepare();
        // SAFETY: it is rung at once, and `prepare` has left no other.
        unsafe { self.stage::<M, true>(tag, form, memory, destination) }
    }

    /// # Safety
    /// `failure` is the writer's word about the newest `count` requests.
    #[cold]
    unsafe fn recover(&mut self, count: usize, failure: RingFailure) -> Result<(), Untaken> {
        let RingFailure { errno, taken } = failure;
        let Some(taken) = taken else {
            // rxe names no request when its doorbell fails after it has queued them. They count as
            // posted, and nothing may follow, since its completion would settle them.
            self.close(PostError::Broken(errno.0));
            if let (libc::EACCES, Some(report)) = (errno.0, &self.on_stall) {
                report();
            }
            return Ok(());
        };
        let reason =
            if errno == Errno::FORKED { PostError::Forked } else { PostError::Driver(errno.0) };
        // SAFETY: the writer has given up the others.
        Err(Refused::new(reason, unsafe { self.take_back(count - taken) }))
    }

    /// Gives up the staged requests of a batch.
    #[cold]
    fn withdraw_batch(&mut self) -> Vec<(u64, Memory)> {
        let count = std::mem::take(&mut self.staged);
        // SAFETY: the batch exists, so the queue is alive. The writer gives them up first.
        unsafe {
            self.ends.iter_mut().for_each(|ends| ends.writer.withdraw());
            self.take_back(count)
        }
    }

    /// # Safety
    /// The writer has given up the newest `count` requests.
    #[cold]
    unsafe fn take_back(&mut self, count: usize) -> Vec<(u64, Memory)> {
        let Some(Ends { producer, .. }) = &mut self.ends else { return Vec::new() };
        // SAFETY: passed on from the caller.
        let entries = (0..count).map_while(|_| unsafe { producer.withdraw() });
        let mut untaken: Vec<(u64, Memory)> =
            entries.map(|entry| (entry.tag, entry.memory)).collect();
        self.limits.binds.note_withdrawal();
        untaken.reverse();
        for (_, memory) in &mut untaken {
            if let Memory::Window(window) = memory {
                window.want(None);
            }
        }
        untaken
    }
}

/// Gives a closure a place where it can have an attribute.
#[inline(always)]
fn inlined<F: FnOnce(u16)>(closure: F) -> F {
    closure
}

#[cold]
fn only_untaken<M: Postable>(untaken: Untaken) -> Refused<M::Returned> {
    let (reason, mut requests) = untaken.into_parts();
    let memory = requests.pop().map(|(_, memory)| memory).unwrap_or_default();
    Refused::new(reason, M::unhold(memory).expect("a slot gives back what it was given"))
}

impl WorkQueue<SendWriter> {
    #[inline(always)]
    pub(super) fn post_send<T: Transport, M: Postable>(
        &mut self,
        tag: u64,
        task: Task<T>,
        memory: M,
        destination: Option<AddressHandle>,
    ) -> Posted<M> {
        self.post(tag, task, memory, destination)
    }
}

impl WorkQueue<RecvWriter> {
    #[inline(always)]
    pub fn post_recv<M: Postable>(&mut self, tag: u64, memory: M) -> Posted<M> {
        self.post(tag, Receive, memory, None)
    }
}

/// A batch. Dropping it drops its requests. It borrows their inline bytes for `'q`; if it is
/// forgotten, the next use of the queue gives them up unread.
pub(super) struct Staging<'q, W: Writer>(&'q mut WorkQueue<W>);

impl<'q, W: Writer> Staging<'q, W> {
    pub fn len(&self) -> usize {
        self.0.staged
    }

    #[inline(always)]
    fn push<M: Postable + 'q>(
        &mut self,
        tag: u64,
        form: impl Form<W>,
        memory: M,
        destination: Option<AddressHandle>,
    ) -> Posted<M> {
        // SAFETY: its bytes outlive the batch, and only the batch rings.
        unsafe { self.0.stage::<M, false>(tag, form, memory, destination) }?;
        self.0.staged += 1;
        Ok(())
    }

    /// Signals the last staged request, and posts them all.
    #[inline(always)]
    pub fn submit(&mut self) -> Result<(), Untaken> {
        let queue = &mut *self.0;
        let (1.., Some(ends)) = (queue.staged, &mut queue.ends) else { return Ok(()) };
        if queue.process.is_ancestor() {
            return Err(Refused::new(PostError::Forked, queue.withdraw_batch()));
        }
        let count = std::mem::take(&mut queue.staged);
        ends.producer.signal_newest();
        // SAFETY: so many are staged, and this is still the process that staged them.
        unsafe {
            ends.writer.signal_newest();
            ends.writer.ring().or_else(|failure| queue.recover(count, failure))
        }
    }

    pub fn limits_mut(&mut self) -> &mut Limits {
        &mut self.0.limits
    }

    pub fn queue(&self) -> &WorkQueue<W> {
        self.0
    }
}

impl<'q> Staging<'q, SendWriter> {
    #[inline(always)]
    pub fn push_send<T: Transport, M: Postable + 'q>(
        &mut self,
        tag: u64,
        task: Task<T>,
        memory: M,
        destination: Option<AddressHandle>,
    ) -> Posted<M> {
        self.push(tag, task, memory, destination)
    }

    /// Posts a request at once. The batch must be empty, or the queue is closed.
    pub fn post_send<T: Transport, M: Postable>(
        &mut self,
        tag: u64,
        task: Task<T>,
        memory: M,
    ) -> Posted<M> {
        self.0.post(tag, task, memory, None)
    }
}

impl<'q> Staging<'q, RecvWriter> {
    #[inline(always)]
    pub fn push_recv<M: Postable + 'q>(&mut self, tag: u64, memory: M) -> Posted<M> {
        self.push(tag, Receive, memory, None)
    }
}

impl<W: Writer> Drop for Staging<'_, W> {
    #[inline]
    fn drop(&mut self) {
        if self.0.staged > 0 {
            self.0.withdraw_batch();
        }
    }
}

/// Where a request is about to go.
struct Place<'q> {
    owner: &'q QueueOwner,
    limits: &'q Limits,
    headers: &'q Option<RoutingHeaders>,
    slot: usize,
}

/// What sends and receives differ in. It is private, so the two below are all there are.
trait Form<W: Writer> {
    fn kind(&self) -> RequestKind;

    fn usage(&self) -> Use;

    /// The checked request, and whether it is signaled. It names nothing but `local`,
    /// `destination` and the routing header of the slot.
    fn request<'m>(
        &self,
        local: Gathered<'m>,
        destination: Option<&'m AddressHandle>,
        place: Place<'_>,
    ) -> Result<(W::Request<'m>, bool), PostError>;
}

struct Receive;

impl Form<RecvWriter> for Receive {
    #[inline(always)]
    fn kind(&self) -> RequestKind {
        RequestKind::Recv
    }

    #[inline(always)]
    fn usage(&self) -> Use {
        Use::Receive
    }

    #[inline(always)]
    fn request<'m>(
        &self,
        local: Gathered<'m>,
        _: Option<&'m AddressHandle>,
        place: Place<'_>,
    ) -> Result<(RecvRequest<'m>, bool), PostError> {
        let header = place.headers.as_ref().map(|headers| headers.piece(place.slot));
        Ok((RecvRequest { header, data: local.data }, true))
    }
}

impl<T: Transport> Form<SendWriter> for Task<T> {
    #[inline(always)]
    fn kind(&self) -> RequestKind {
        self.kind
    }

    #[inline(always)]
    fn usage(&self) -> Use {
        use Operation::*;
        match self.operation {
            Send | SendWithImm(_) | SendWithInvalidate(_) | Write(_) | WriteWithImm(..) => {
                Use::Read
            }
            Read(_) | CompareSwap { .. } | FetchAdd { .. } => Use::Fill,
            Bind => Use::Bind,
            Invalidate(_) => Use::Invalidate,
        }
    }

    #[inline(always)]
    fn request<'m>(
        &self,
        local: Gathered<'m>,
        destination: Option<&'m AddressHandle>,
        place: Place<'_>,
    ) -> Result<(SendRequest<'m>, bool), PostError> {
        place.limits.check(self, &local, destination)?;
        let destination = destination_in::<T>(place.owner, destination)?;
        let forced = place.limits.forced_flags & SendFlags::SIGNALED;
        let flags = self.flags | forced;
        let request =
            SendRequest { operation: self.operation, flags, destination, data: local.data };
        Ok((request, flags.contains(SendFlags::SIGNALED)))
    }
}

/// A writer needs one exactly if its transport has no connections.
#[inline(always)]
fn destination_in<'m, T: Transport>(
    owner: &QueueOwner,
    handle: Option<&'m AddressHandle>,
) -> Result<Option<Destination<'m>>, PostError> {
    if !T::KIND.is_connectionless() {
        return Ok(None);
    }
    let destination = handle.ok_or(PostError::Driver(libc::EINVAL))?.destination();
    if destination.path.pd_id() == owner.pd {
        Ok(Some(destination))
    } else {
        Err(PostError::ForeignPd)
    }
}
