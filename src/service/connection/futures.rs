//! The futures of a request and of a receive, and what dropping them does.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::task::coop::poll_proceed;

use super::requests::Errand;
use super::{Failed, Loan, Message, Messages, Payload};
use crate::service::link::{LinkState, Locked, SharedLink};
use crate::{Error, ErrorKind, Result};

/// Its operation is what `O` gives. As a type, that lets each method post without a branch on it.
pub(super) struct Perform<'c, O, M> {
    link: &'c SharedLink<Messages>,
    /// Until the first poll.
    request: Option<(O, M)>,
    /// From then until the result.
    slot: Option<usize>,
}

impl<'c, O, M> Perform<'c, O, M> {
    #[inline]
    pub fn new(link: &'c SharedLink<Messages>, operation: O, memory: M) -> Self {
        Self { link, request: Some((operation, memory)), slot: None }
    }
}

// Nothing in it is ever pinned.
impl<O, M> Unpin for Perform<'_, O, M> {}

impl<O: FnOnce() -> Errand, M: Payload> Future for Perform<'_, O, M> {
    type Output = Result<M::Returned, Failed<M::Returned>>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { link, request, slot } = self.get_mut();
        let LinkState { queues, protocol: Messages { requests, .. } } = &mut *link.lock();
        let Some(index) = *slot else {
            let (operation, memory) = request.take().expect("a finished future is not polled");
            *slot = Some(requests.submit(queues, operation, memory, context.waker()));
            return Poll::Pending;
        };
        if requests.has_succeeded(index) {
            *slot = None;
            let memory = M::restore(requests.vacate(index));
            return Poll::Ready(Ok(memory.expect("a request gives back what it was given")));
        }
        let failed = ready!(requests.poll_failure(queues, index, context.waker()));
        *slot = None;
        Poll::Ready(Err(failed.map(M::restore)))
    }
}

impl<O, M> Drop for Perform<'_, O, M> {
    #[inline]
    fn drop(&mut self) {
        if let Some(index) = self.slot {
            cancel(self.link, index);
        }
    }
}

/// True if the request never went to the device.
#[cold]
fn cancel(link: &SharedLink<Messages>, index: usize) -> bool {
    let mut state = link.lock();
    let LinkState { queues, protocol } = &mut *state;
    let (is_unsent, memory) = protocol.requests.cancel(queues, index);
    // It may have held up those behind it, or be all that a close was waiting for.
    protocol.requests.advance(queues);
    if is_unsent && queues.is_closing() {
        queues.ring();
    }
    drop(state);
    drop(memory);
    is_unsent
}

/// A send that tells the peer of a loan. If it never goes, nobody else would end that loan.
pub(super) struct Announce<'c, O, M> {
    pub send: Perform<'c, O, M>,
    pub loan: &'c Loan,
}

impl<O, M> Announce<'_, O, M> {
    fn is_of_this_connection(&self) -> bool {
        std::ptr::eq(&*self.loan.link, self.send.link)
    }

    /// Counts it as an announcement of the loan, unless it must be refused.
    fn begin(&self) -> Result<()> {
        let why = if !self.is_of_this_connection() {
            "the `Loan` is of another connection, and only that one's peer can use it"
        } else if !self.loan.begin_announcing() {
            "the `Loan` has ended: it was given back, or a `send_lending` of it was refused or \
             dropped. Lend the range again"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidArgument, why))
    }
}

impl<'c, O: FnOnce() -> Errand, M: Payload> Future for Announce<'c, O, M> {
    type Output = <Perform<'c, O, M> as Future>::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if self.send.request.is_some() {
            let budget = ready!(poll_proceed(context));
            if let Err(error) = self.begin() {
                budget.made_progress();
                let restore = |(_, memory): (O, M)| memory.erase(|memory, _| M::restore(memory));
                return Poll::Ready(Err(Failed::new(
                    error,
                    self.send.request.take().and_then(restore),
                )));
            }
        }
        let outcome = ready!(Pin::new(&mut self.send).poll(context));
        // It was refused, or else the connection is over, and all its loans with it.
        Poll::Ready(outcome.inspect_err(|_| self.loan.end_unless_announced(1)))
    }
}

impl<O, M> Drop for Announce<'_, O, M> {
    fn drop(&mut self) {
        if self.send.request.is_some() && self.is_of_this_connection() {
            self.loan.end_unless_announced(0);
        } else if self.send.slot.take().is_some_and(|index| cancel(self.send.link, index)) {
            self.loan.end_unless_announced(1);
        }
    }
}

pub(super) struct NextMessage<'c> {
    pub link: &'c SharedLink<Messages>,
    /// Its place among the tasks that wait.
    pub ticket: Option<u64>,
}

impl Future for NextMessage<'_> {
    type Output = Result<Message>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<Message>> {
        let Self { link, ticket } = self.get_mut();
        let budget = ready!(poll_proceed(context));
        let mut state = link.lock();
        let LinkState { queues, protocol: Messages { inbox, .. } } = &mut *state;
        if inbox.is_empty() {
            if let Some(reason) = queues.verdict() {
                budget.made_progress();
                return Poll::Ready(Err(inbox.explain(reason)));
            }
            *ticket = Some(inbox.receivers.wait(*ticket, context.waker(), &mut queues.deferred));
            return Poll::Pending;
        }
        if inbox.is_on_srq() {
            return take_from_srq(state, ticket, context).map(|message| {
                budget.made_progress();
                Ok(message)
            });
        }
        budget.made_progress();
        if let Some(ticket) = ticket.take() {
            inbox.receivers.leave(ticket, &mut queues.deferred);
        }
        Poll::Ready(Ok(inbox.pop(queues)))
    }
}

/// Only if there is a message.
#[inline(never)]
fn take_from_srq(
    mut state: Locked<'_, Messages>,
    ticket: &mut Option<u64>,
    context: &Context<'_>,
) -> Poll<Message> {
    let LinkState { queues, protocol: Messages { inbox, .. } } = &mut *state;
    let Some((message, spared)) = inbox.pop_from_srq(queues) else {
        *ticket = Some(inbox.receivers.wait(*ticket, context.waker(), &mut queues.deferred));
        return Poll::Pending;
    };
    ticket.take().into_iter().for_each(|ticket| inbox.cancel(queues, ticket));
    drop(state);
    if let Some((buffer, srq)) = spared {
        drop(buffer);
        let _ = srq.refill();
    }
    Poll::Ready(message)
}

impl Drop for NextMessage<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            give_up(self.link, ticket);
        }
    }
}

#[cold]
fn give_up(link: &SharedLink<Messages>, ticket: u64) {
    let LinkState { queues, protocol } = &mut *link.lock();
    protocol.inbox.cancel(queues, ticket);
}
