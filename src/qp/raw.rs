//! Posting C's work requests as they are.
#![allow(unsafe_code)]

use crate::backend::RawFailure;
use crate::error::{PostError, Refused};
use crate::kinds::{CanReceive, Is, Raw, Rts, State, Transport};
use crate::qp::Qp;
use crate::sys::{Errno, ibv_recv_wr, ibv_send_wr};

/// # Posting in C's form
impl<S: State, T: Transport> Qp<S, T, Raw> {
    /// Passes a list of requests to the provider as it is. Any `wr_id` will do. The completions
    /// come from [`Cq::poll_raw`](crate::Cq::poll_raw).
    ///
    /// ```
    /// # use qpair::*;
    /// # use std::time::Duration;
    /// # let device = Device::open_default()?;
    /// # let pd = device.alloc_pd()?;
    /// # let mut cq = device.create_cq(64)?;
    /// # let qp = pd.create_raw_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
    /// # let peer = qp.endpoint();
    /// # let mut qp = qp.into_rtr(&peer)?.into_rts()?;
    /// let opcode = ffi::IBV_WR_RDMA_WRITE;
    /// let send_flags = ffi::IBV_SEND_SIGNALED;
    /// let mut empty_write = ffi::ibv_send_wr { wr_id: 7, opcode, send_flags, ..Default::default() };
    /// // SAFETY: the request names no memory, and the queue is empty.
    /// unsafe { qp.post_send_raw(&mut empty_write) }?;
    /// assert_eq!(cq.wait(Duration::from_secs(1))?.tag(), 7);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Safety
    /// - The list is well formed, as `ibv_post_send` asks.
    /// - What a request names stays valid, and free of conflicting references, until its completion
    ///   or a later one of its queue is polled, or until [`into_reset`](Self::into_reset) succeeds.
    ///   Dropping the queue pair is no proof, since the destroy can fail.
    /// - No more requests are unpolled than the queue's configured depth: the CQ has room for those.
    /// - On EFA and qedr, every completion is polled before a RESET.
    ///
    /// # Errors
    /// The provider's errno, with the first request that it did not take, or null if it named none.
    #[doc(alias = "ibv_post_send")]
    #[inline]
    pub unsafe fn post_send_raw(
        &mut self,
        list: *mut ibv_send_wr,
    ) -> Result<(), Refused<*mut ibv_send_wr>>
    where
        S: Is<Rts>,
    {
        // SAFETY: passed on from the caller. A raw queue pair has the verbs, and no writers.
        unsafe { self.core.queues.post_send_raw(list) }.map_err(refusal)
    }

    /// As [`post_send_raw`](Self::post_send_raw), for receives. On UD each needs 40 bytes in front
    /// for the routing header.
    ///
    /// # Safety
    /// As there.
    #[doc(alias = "ibv_post_recv")]
    #[inline]
    pub unsafe fn post_recv_raw(
        &mut self,
        list: *mut ibv_recv_wr,
    ) -> Result<(), Refused<*mut ibv_recv_wr>>
    where
        S: CanReceive,
    {
        // SAFETY: as above.
        unsafe { self.core.queues.post_recv_raw(list) }.map_err(refusal)
    }
}

#[cold]
fn refusal<W>(failure: RawFailure<W>) -> Refused<*mut W> {
    let RawFailure { errno, first_refused } = failure;
    let reason =
        if errno == Errno::FORKED { PostError::Forked } else { PostError::Driver(errno.0) };
    Refused::new(reason, first_refused)
}
