//! What both kinds of listener do with clients, from their first word until `accept`.
//!
//! A client has one of a few *places* while it connects and while it waits to be accepted. One that
//! is slow to connect gives its place up until it has connected, so silent clients shut nobody out.
//! They are *evicted*, oldest first, only when there are very many or their memory is needed. One that
//! has a quicker way to finish is first told to take that.

use std::collections::VecDeque;
use std::future::{pending, poll_fn};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout};

use crate::service::driver::{DriverCache, USUAL_CAPACITY};
use crate::service::{ListenerSnapshot, event, lock};
use crate::{Error, ErrorKind, Result};

/// Other clients wait in the kernel.
const PLACES: usize = 64;
const TIME_IN_A_PLACE: Duration = Duration::from_millis(250);
const MOST_CONNECTING: usize = 256;
const TIME_BEFORE_EVICTION: Duration = Duration::from_secs(2);
/// Between the tries of something that waits for other clients to finish or to free their memory.
pub(in crate::service) const PAUSE: Duration = Duration::from_millis(20);

pub(in crate::service) trait Resettable {
    /// Has the peer get an error.
    fn reset(&self);
}

/// A stream that no program has seen. The peer may have written to it, so it is never closed cleanly.
pub(in crate::service) struct Unaccepted<S: Resettable>(Option<S>);

impl<S: Resettable> Unaccepted<S> {
    pub fn new(stream: S) -> Self {
        Self(Some(stream))
    }

    pub fn get(&self) -> &S {
        self.0.as_ref().expect("`claim` takes it")
    }

    pub fn claim(mut self) -> S {
        self.0.take().expect("`claim` takes it")
    }
}

impl<S: Resettable> Drop for Unaccepted<S> {
    fn drop(&mut self) {
        self.0.iter().for_each(S::reset);
    }
}

pub(in crate::service) type BacklogPlace = OwnedSemaphorePermit;
type Waiting<S> = (Result<(Unaccepted<S>, SocketAddr)>, BacklogPlace);

async fn take_place(places: Arc<Semaphore>) -> BacklogPlace {
    places.acquire_owned().await.expect("nobody closes the semaphore")
}

/// The future that the task runs, which owns the port. tokio drops an aborted task only later, so
/// the listener holds it too, and whichever is dropped first ends it.
#[derive(Clone)]
struct Listening(Arc<Mutex<Pin<Box<dyn Future<Output = ()> + Send>>>>);

impl Drop for Listening {
    fn drop(&mut self) {
        *lock(&self.0) = Box::pin(pending());
    }
}

/// What the listener and its tasks share.
pub(in crate::service) struct Reception {
    pub drivers: DriverCache,
    counts: Mutex<ListenerSnapshot>,
}

impl Reception {
    /// A client will not come out of `accept`.
    #[cfg_attr(not(feature = "tracing"), allow(unused_variables))]
    pub fn pass_over(&self, peer: Option<SocketAddr>, reason: Error) {
        event!(warn, peer = peer.map(tracing::field::display), %reason, "a client did not connect");
        let counts = &mut *lock(&self.counts);
        counts.passed_over += 1;
        counts.last_failure = Some(reason);
    }
}

/// Counts a client as connecting.
struct CountedClient(Arc<Reception>);

impl Drop for CountedClient {
    fn drop(&mut self) {
        lock(&self.0.counts).connecting -= 1;
    }
}

/// The listener's end.
pub(in crate::service) struct Backlog<S: Resettable> {
    waiting: mpsc::UnboundedReceiver<Waiting<S>>,
    reception: Arc<Reception>,
    _listening: Listening,
    /// Dropping it stops the task.
    _task: JoinSet<()>,
}

impl<S: Resettable + Send + 'static> Backlog<S> {
    pub fn start<F>(runtime: &Handle, listen: impl FnOnce(Arrivals<S>) -> F) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (ready, waiting) = mpsc::unbounded_channel();
        let drivers = DriverCache::new(USUAL_CAPACITY);
        let reception = Arc::new(Reception { drivers, counts: Mutex::default() });
        let arrivals = Arrivals {
            reception: reception.clone(),
            places: Arc::new(Semaphore::new(PLACES)),
            ready,
            connecting: VecDeque::new(),
            tasks: JoinSet::new(),
        };
        let listening = Listening(Arc::new(Mutex::new(Box::pin(listen(arrivals)))));
        let shared = listening.clone();
        let mut task = JoinSet::new();
        task.spawn_on(poll_fn(move |context| lock(&shared.0).as_mut().poll(context)), runtime);
        Self { waiting, reception, _listening: listening, _task: task }
    }

    pub fn poll_accept(&mut self, context: &mut Context<'_>) -> Poll<Result<(S, SocketAddr)>> {
        self.waiting.poll_recv(context).map(|next| match next {
            Some((outcome, _place)) => outcome.map(|(stream, peer)| (stream.claim(), peer)),
            None => {
                Err(Error::new(ErrorKind::Closed, "the listener's tokio runtime has shut down"))
            }
        })
    }

    /// The streams, up to the first error.
    #[cfg(feature = "tonic")]
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<S>>> {
        if lock(&self.reception.counts).ended.is_some() {
            return Poll::Ready(None);
        }
        let accepted = std::task::ready!(self.poll_accept(context));
        lock(&self.reception.counts).ended = accepted.as_ref().err().cloned();
        Poll::Ready(Some(accepted.map(|(stream, _)| stream)))
    }

    pub fn snapshot(&self) -> ListenerSnapshot {
        let counts = lock(&self.reception.counts).clone();
        ListenerSnapshot {
            waiting: self.waiting.len(),
            drivers: self.reception.drivers.snapshots(),
            ..counts
        }
    }
}

/// Tells a client that others need its room.
#[derive(Clone, Default)]
pub(in crate::service) struct Hurry(watch::Sender<()>);

impl Hurry {
    /// While this is awaited, it ends where the client would have been evicted.
    pub async fn called_for(&self) {
        let _ = self.0.subscribe().changed().await;
    }
}

struct Connecting {
    since: Instant,
    peer: SocketAddr,
    task: AbortHandle,
    hurry: Hurry,
}

/// The end of the task that listens.
pub(in crate::service) struct Arrivals<S: Resettable> {
    pub reception: Arc<Reception>,
    places: Arc<Semaphore>,
    ready: mpsc::UnboundedSender<Waiting<S>>,
    /// Oldest first.
    connecting: VecDeque<Connecting>,
    tasks: JoinSet<()>,
}

impl<S: Resettable + Send + 'static> Arrivals<S> {
    /// Waits until another client can be taken from the kernel.
    pub async fn place(&self) -> BacklogPlace {
        take_place(self.places.clone()).await
    }

    /// For a client that has come: waits until few enough others are connecting.
    pub async fn turn(&mut self) {
        while self.count_connecting() >= MOST_CONNECTING {
            if !self.evict_oldest() {
                sleep(PAUSE).await;
            }
        }
    }

    fn count_connecting(&mut self) -> usize {
        while self.tasks.try_join_next().is_some() {}
        self.connecting.retain(|client| !client.task.is_finished());
        self.connecting.len()
    }

    /// Evicts the oldest client that is still connecting if its time is up, and waits a little.
    /// False if there is none.
    pub async fn make_room(&mut self) -> bool {
        if self.count_connecting() == 0 {
            return false;
        }
        self.evict_oldest();
        sleep(PAUSE).await;
        true
    }

    /// False if its time is not up, or it was only told to hurry.
    fn evict_oldest(&mut self) -> bool {
        let is_due = |client: &Connecting| client.since.elapsed() >= TIME_BEFORE_EVICTION;
        let is_due = self.connecting.front().is_some_and(is_due);
        let Some(client) = is_due.then(|| self.connecting.pop_front()).flatten() else {
            return false;
        };
        if client.hurry.0.send(()).is_ok() {
            self.connecting.push_back(Connecting { since: Instant::now(), ..client });
            return false;
        }
        let Connecting { since, peer, task, .. } = client;
        task.abort();
        let message = format!(
            "the client had not finished connecting after {:.1?}, and others needed its room",
            since.elapsed()
        );
        self.reception.pass_over(Some(peer), Error::new(ErrorKind::TimedOut, message));
        true
    }

    /// Has `connect` run in a task of its own.
    pub fn admit<F>(
        &mut self,
        place: BacklogPlace,
        peer: SocketAddr,
        connect: impl FnOnce(Hurry) -> F,
    ) where
        F: Future<Output = Result<Unaccepted<S>>> + Send + 'static,
    {
        lock(&self.reception.counts).connecting += 1;
        let connecting = CountedClient(self.reception.clone());
        let ready = self.ready.clone();
        let places = self.places.clone();
        let hurry = Hurry::default();
        let connect = connect(hurry.clone());
        let task = self.tasks.spawn(async move {
            let mut connect = pin!(connect);
            let (outcome, place) = match timeout(TIME_IN_A_PLACE, &mut connect).await {
                Ok(outcome) => (outcome, Some(place)),
                Err(_) => {
                    drop(place);
                    (connect.await, None)
                }
            };
            match outcome {
                Ok(stream) => {
                    let place = match place {
                        Some(place) => place,
                        None => take_place(places).await,
                    };
                    let _ = ready.send((Ok((stream, peer)), place));
                }
                Err(reason) => connecting.0.pass_over(Some(peer), reason),
            }
            drop(connecting);
        });
        self.connecting.push_back(Connecting { since: Instant::now(), peer, task, hurry });
    }

    /// Has `accept` give `error`.
    #[cfg(feature = "cm")]
    pub fn report(&self, place: BacklogPlace, error: Error) {
        let _ = self.ready.send((Err(error), place));
    }
}
