//! Batches, as users see them.

use std::fmt;
use std::marker::PhantomData;

use super::binds::When;
use super::send::{SendQueue, SendStaging};
use super::staging::Staging;
use crate::backend::RecvWriter;
use crate::error::Refused;
use crate::kinds::Transport;
use crate::memory::Memory;
use crate::post::{Postable, RecvQueue, Request, Writable};

/// Requests for one call into the provider, from [`Qp::send_batch`](crate::Qp::send_batch).
///
/// Only the last is signaled, unless one [asks](Request::signaled); each still gets its own
/// completion. The first batch of a new size allocates room, which the queue pair then keeps.
/// Dropping a batch posts nothing, and drops its memory.
///
/// ```
/// # use qpair::*;
/// # let device = Device::open_default()?;
/// # let pd = device.alloc_pd()?;
/// # let cq = device.create_cq(64)?;
/// # let qp = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
/// # let peer = qp.endpoint();
/// # let mut qp = qp.into_rtr(&peer)?.into_rts()?;
/// # let region = pd.expose(Allocation::new(64)?, Access::all())?;
/// # let remote = region.remote();
/// let mut batch = qp.send_batch();
/// batch.push(1, Request::write(pd.alloc_from(b"the data")?, remote))?;
/// batch.push(2, Request::send(b"it is there"))?;
/// batch.submit()?;
/// # Ok::<(), Error>(())
/// ```
#[must_use = "a batch posts nothing until `submit`"]
pub struct SendBatch<'a, T: Transport> {
    sends: SendStaging<'a>,
    transport: PhantomData<T>,
}

impl<'a, T: Transport> SendBatch<'a, T> {
    #[inline]
    pub(crate) fn new(queue: &'a mut SendQueue) -> Self {
        Self { sends: queue.begin(), transport: PhantomData }
    }

    /// Adds a request. Inline bytes stay borrowed until the batch is submitted.
    ///
    /// # Errors
    /// As [`Qp::post`](crate::Qp::post). The batch keeps its other requests.
    #[inline(always)]
    pub fn push<M: Postable + 'a>(
        &mut self,
        tag: u64,
        request: Request<T, M>,
    ) -> Result<(), Refused<M::Returned>> {
        let Request { task, memory, destination } = request;
        if M::IS_WINDOW {
            return self.sends.add_window_request(tag, task, memory, When::WithBatch);
        }
        self.sends.staging.push_send(tag, task, memory, destination)
    }

    /// Posts all requests.
    ///
    /// # Errors
    /// If the provider takes only the first few, those are posted and complete as usual. The error
    /// has the tag and memory of each of the others, in order.
    #[doc(alias = "ibv_post_send")]
    #[inline]
    pub fn submit(mut self) -> Result<(), Refused<Vec<(u64, Memory)>>> {
        self.sends.submit()
    }
}

/// Receives for one call into the provider, from [`Qp::recv_batch`](crate::Qp::recv_batch) or
/// [`Srq::recv_batch`](crate::Srq::recv_batch). It behaves as a [`SendBatch`] does.
#[must_use = "a batch posts nothing until `submit`"]
pub struct RecvBatch<'a> {
    staging: Staging<'a, RecvWriter>,
}

impl<'a> RecvBatch<'a> {
    #[inline]
    pub(crate) fn new(queue: &'a mut RecvQueue) -> Self {
        Self { staging: queue.begin() }
    }

    /// Adds a receive.
    ///
    /// # Errors
    /// As [`Qp::post_recv`](crate::Qp::post_recv). The batch keeps its other receives.
    #[inline(always)]
    pub fn push<M: Writable>(&mut self, tag: u64, memory: M) -> Result<(), Refused<M::Returned>> {
        self.staging.push_recv(tag, memory)
    }

    /// Posts all receives.
    ///
    /// # Errors
    /// As [`SendBatch::submit`].
    #[doc(alias = "ibv_post_recv")]
    #[inline]
    pub fn submit(mut self) -> Result<(), Refused<Vec<(u64, Memory)>>> {
        self.staging.submit()
    }
}

impl<T: Transport> fmt::Debug for SendBatch<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SendBatch({} requests)", self.sends.staging.len())
    }
}

impl fmt::Debug for RecvBatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RecvBatch({} receives)", self.staging.len())
    }
}
