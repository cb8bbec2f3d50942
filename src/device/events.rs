//! Reading a device's events, which the library and the user both need.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::mem::take;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::device::{Device, Event};
use crate::error::{Error, Result};
use crate::sys;
use crate::sys::fd::{Bell, FdSet};
use crate::wait::{Deadline, lock};

/// How many unread events are kept.
const BACKLOG: usize = 4096;

/// How many events one poll of a CQ may read. Each takes a system call.
const READS_PER_POLL: usize = 64;

/// The only reader of a device's event descriptor. It keeps what it reads for `Events`.
pub(crate) struct Hub {
    context: Arc<sys::Context>,
    state: Mutex<EventLog>,
}

#[derive(Default)]
struct EventLog {
    unread: VecDeque<Event>,
    lost: usize,
    /// For the QPs on an SRQ: whether their last receive was reached.
    last_receive: HashMap<u32, Arc<AtomicBool>>,
    /// The events that put a QP in ERR, for `take_qp_fault`. Oldest first.
    faults: VecDeque<(u32, Event)>,
    /// Wakes `Events` for what somebody else's call has read.
    bell: Weak<Bell>,
}

impl Hub {
    pub(super) fn new(context: Arc<sys::Context>) -> Self {
        Self { context, state: Mutex::default() }
    }

    /// A flag for a QP's next "last WQE reached", which `read_events` sets.
    pub fn watch(&self, qp: u32) -> Arc<AtomicBool> {
        let mut state = lock(&self.state);
        let reached = Arc::new(AtomicBool::new(false));
        // All of them, since one from before a RESET must not set the new flag.
        let _ = self.read(&mut state, usize::MAX);
        state.last_receive.insert(qp, reached.clone());
        reached
    }

    pub fn unwatch(&self, qp: u32) {
        lock(&self.state).last_receive.remove(&qp);
    }

    pub fn read_events(&self) {
        // A failure is the business of `Events`, which will meet it too.
        let _ = self.read(&mut lock(&self.state), READS_PER_POLL);
    }

    fn read(&self, state: &mut EventLog, most: usize) -> Result<(), sys::Errno> {
        for _ in 0..most {
            let Some(event) = self.context.take_async_event()?.map(Event::from) else { break };
            if let Event::LastReceiveReached(qp) = event {
                state.last_receive.get(&qp).inspect(|reached| reached.store(true, Release));
            }
            if let Event::QpFatal(qp) | Event::QpRequestError(qp) | Event::QpAccessError(qp) = event
            {
                if state.faults.len() == BACKLOG {
                    state.faults.pop_front();
                }
                state.faults.push_back((qp, event));
            }
            if state.unread.len() == BACKLOG {
                state.unread.pop_front();
                state.lost += 1;
            }
            state.unread.push_back(event);
            state.bell.upgrade().inspect(|bell| bell.ring());
        }
        Ok(())
    }
}

/// What a device reports outside of completions, such as a port that went down.
///
/// Take events with [`poll`](Self::poll) or [`wait`](Self::wait), or add this to an event loop: its
/// file descriptor is readable while there is one to take. The library acknowledges each event, so
/// dropping a queue never has to wait for you.
///
/// If you make several `Events` of one device, each event goes to only one of them.
///
/// ```
/// let mut events = qpair::Device::open_default()?.events()?;
/// while let Some(event) = events.poll()? {
///     println!("{event:?}");
/// }
/// # Ok::<(), qpair::Error>(())
/// ```
pub struct Events {
    device: Device,
    bell: Arc<Bell>,
    readable: FdSet,
    #[cfg(feature = "tokio")]
    reactor: crate::wait::reactor::Registration,
}

impl Device {
    /// Why the device has put the queue pair `qp_num` in ERR, if it has said so since the last call:
    /// [`QpAccessError`](Event::QpAccessError), [`QpRequestError`](Event::QpRequestError) or
    /// [`QpFatal`](Event::QpFatal). After those, its completions say only "flushed".
    ///
    /// [`Events`] still gets the event. Ask before you drop the queue pair. Numbers are used again,
    /// so also call this once for a new one, to forget the faults of its predecessor.
    pub fn take_qp_fault(&self, qp_num: u32) -> Option<Event> {
        self.require_usable().ok()?;
        let mut state = lock(&self.hub().state);
        let _ = self.hub().read(&mut state, usize::MAX);
        let (_, first) = *state.faults.iter().find(|(qp, _)| *qp == qp_num)?;
        state.faults.retain(|(qp, _)| *qp != qp_num);
        Some(first)
    }

    /// Gives access to the device's events, including those since it was opened.
    pub fn events(&self) -> Result<Events> {
        self.require_usable()?;
        let failed =
            |errno| Error::os_watching(format_args!("watch the events of {}", self.name()), errno);
        let mut state = lock(&self.hub().state);
        let bell = match state.bell.upgrade() {
            Some(bell) => bell,
            None => Arc::new(Bell::new().map_err(failed)?),
        };
        state.bell = Arc::downgrade(&bell);
        if !state.unread.is_empty() {
            bell.ring();
        }
        Ok(Events {
            readable: FdSet::of(&[self.context().async_fd(), bell.as_fd()]).map_err(failed)?,
            device: self.clone(),
            bell,
            #[cfg(feature = "tokio")]
            reactor: Default::default(),
        })
    }
}

impl Events {
    /// Takes the next event if there is one, without sleeping.
    #[doc(alias("ibv_get_async_event", "ibv_ack_async_event"))]
    pub fn poll(&mut self) -> Result<Option<Event>> {
        self.take()
    }

    /// Sleeps until there is an event.
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if none came.
    pub fn wait(&mut self, timeout: Duration) -> Result<Event> {
        let deadline = Deadline::after(timeout);
        let event = deadline.wait_on(&*self, |events| events.take())?;
        event.ok_or_else(|| deadline.missed(format_args!("{} had no event", self.device.name())))
    }

    /// Awaits the next event. It is safe to cancel: no event is lost.
    #[cfg(feature = "tokio")]
    pub async fn next(&mut self) -> Result<Event> {
        loop {
            if let Some(event) = self.take()? {
                return Ok(event);
            }
            self.reactor.sleep(&[self.readable.as_fd()], None).await?;
        }
    }

    fn take(&self) -> Result<Option<Event>> {
        self.device.require_usable()?;
        let hub = self.device.hub();
        let mut state = lock(&hub.state);
        let read = hub.read(&mut state, usize::MAX);
        let event = match take(&mut state.lost) {
            0 => state.unread.pop_front(),
            lost => Some(Event::Lost(lost)),
        };
        if state.unread.is_empty() {
            self.bell.clear();
        }
        match (event, read) {
            (None, Err(errno)) => {
                Err(Error::os(format_args!("read the events of {}", self.device.name()), errno))
            }
            _ => Ok(event),
        }
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.readable.as_fd()
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Events({})", self.device.name())
    }
}
