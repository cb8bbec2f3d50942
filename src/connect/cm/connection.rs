//! An established connection, and its end.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use crate::cq::{Completion, Cq};
use crate::error::Result;
use crate::kinds::{Errored, Mode, Rc};
use crate::qp::{AnyQp, Qp, TransitionError};
use crate::sys::{self, cm::Id};
use crate::wait::Deadline;

/// An established connection of rdma_cm. The queue pair is a separate value. The [module](super) has
/// an example.
///
/// Dropping it tells the peer that the connection is over, so keep it for as long as you use the
/// queue pair.
///
/// When the peer disconnects, nothing happens to our queue pair, and no completion comes. The news
/// comes only here: [`wait`](Self::wait) waits for it together with completions, and
/// [`poll`](Self::poll) looks for it. For an event loop, the file descriptor is readable when `poll`
/// has news. Seeing the disconnect also answers it, as does dropping this value; some peers wait for
/// that answer.
#[must_use = "dropping it ends the connection"]
pub struct Connection {
    #[cfg(feature = "tokio")]
    reactor: crate::wait::reactor::Registration,
    id: Id,
    private_data: Vec<u8>,
    closed: Option<Closed>,
}

/// What ended a [`Connection::wait`].
#[derive(Debug)]
#[must_use]
pub enum Activity {
    /// The CQ had a result. It may be of any queue pair on that CQ.
    Completion(Completion),
    /// The connection is over, and the CQ is empty.
    Closed(Closed),
}

/// Why a [`Connection`] is over. You still have to flush or drop its queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Closed {
    /// The peer disconnected, or its process ended. A host that loses power or its link says
    /// nothing; only a request that fails shows that.
    ByPeer,
    /// Our device is being removed.
    DeviceRemoved,
}

impl fmt::Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ByPeer => "the peer disconnected",
            Self::DeviceRemoved => "the device is being removed",
        })
    }
}

impl Connection {
    pub(super) fn new(id: Id, private_data: Vec<u8>) -> Self {
        Self {
            #[cfg(feature = "tokio")]
            reactor: Default::default(),
            id,
            private_data,
            closed: None,
        }
    }

    /// The private data of the peer's request or acceptance. The protocol pads it with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Our address.
    pub fn local_addr(&self) -> SocketAddr {
        self.id.local_addr()
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.id.peer_addr()
    }

    /// Tells why the connection is over, or gives `None` if it is not. It never blocks.
    pub fn poll(&mut self) -> Result<Option<Closed>> {
        while let Some(event) = self.id.next_event()? {
            match event.kind {
                sys::RDMA_CM_EVENT_DISCONNECTED | sys::RDMA_CM_EVENT_REJECTED => {
                    // The answer spares the peer a timeout; dropping sends it too.
                    let _ = self.id.disconnect();
                    self.closed.get_or_insert(Closed::ByPeer);
                }
                sys::RDMA_CM_EVENT_DEVICE_REMOVAL => {
                    return Ok(Some(*self.closed.insert(Closed::DeviceRemoved)));
                }
                _ => {}
            }
        }
        Ok(self.closed)
    }

    /// Waits for the next result of `cq` or for the end of the connection, whichever comes first.
    ///
    /// Results come before the end, so you get every message that arrived before the peer
    /// disconnected. After that, each call gives [`Activity::Closed`] while the CQ is empty. It polls
    /// and sleeps as [`Cq::wait`] does.
    ///
    /// ```no_run
    /// # use qpair::*;
    /// # use std::time::Duration;
    /// # fn serve(mut connection: cm::Connection, qp: Qp<Rts>, mut cq: Cq) -> Result<()> {
    /// while let cm::Activity::Completion(done) = connection.wait(&mut cq, Duration::from_secs(30))? {
    ///     println!("{:?}", done.into_checked_buffer()?);
    /// }
    /// connection.disconnect(qp)?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if neither came.
    pub fn wait(&mut self, cq: &mut Cq, timeout: Duration) -> Result<Activity> {
        cq.check_interrupt()?;
        if let Some(done) = cq.poll()? {
            return Ok(Activity::Completion(done));
        }
        let deadline = Deadline::after(timeout);
        let channel = self.id.channel();
        let activity = cq.wait_beside(deadline, Some(channel.as_fd()), |cq| {
            // In this order, or a message that arrives between the two looks would come second.
            let closed = self.poll()?;
            Ok(cq.poll()?.map(Activity::Completion).or(closed.map(Activity::Closed)))
        })?;
        activity.ok_or_else(|| {
            let peer = self.peer_addr();
            deadline.missed(format_args!("no completion came, and {peer} did not disconnect,"))
        })
    }

    /// Sleeps until the connection is over.
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if it is not.
    pub fn wait_closed(&mut self, timeout: Duration) -> Result<Closed> {
        let deadline = Deadline::after(timeout);
        let closed = deadline.wait_on(&mut *self, |connection| connection.poll())?;
        closed
            .ok_or_else(|| deadline.missed(format_args!("{} did not disconnect", self.peer_addr())))
    }

    /// Awaits the end of the connection. It can be cancelled and called again.
    #[cfg(feature = "tokio")]
    pub async fn closed(&mut self) -> Result<Closed> {
        loop {
            if let Some(closed) = self.poll()? {
                return Ok(closed);
            }
            self.reactor.sleep(&[self.id.fd()], None).await?;
        }
    }

    /// Moves `qp` to ERR, which flushes its requests, and tells the peer. It waits for no answer.
    ///
    /// Sends that have not completed yet may be lost, so wait for those that matter first.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect<M: Mode>(
        mut self,
        qp: impl Into<AnyQp<Rc, M>>,
    ) -> Result<Qp<Errored, Rc, M>, TransitionError<Rc, M>> {
        let stopped = qp.into().into_error();
        // If this fails, destroying the identifier tells the peer.
        let _ = self.id.disconnect();
        stopped
    }

    /// The C handle, for what this library lacks. Do not destroy it.
    pub fn as_raw(&self) -> *mut sys::rdma_cm_id {
        self.id.as_ptr()
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.fd()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({} to {})", self.local_addr(), self.peer_addr())
    }
}
