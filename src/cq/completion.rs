//! The one result of a request.

use std::fmt;

use super::failures::Outcome;
use super::owned::Owned;
use super::sender::Sender;
use crate::backend::{Arrival, MessageKind};
use crate::error::{CompletionError, Error};
use crate::kinds::RequestKind;
use crate::memory::{Buffer, Exposed, Memory, Region, RoutingHeader, Window};

/// The result of one request, with its tag and the memory that it held.
///
/// ```
/// # use qpair::*;
/// # use std::time::Duration;
/// # let device = Device::open_default()?;
/// # let pd = device.alloc_pd()?;
/// # let mut cq = device.create_cq(64)?;
/// let mut qp = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
/// qp.post_recv(7, pd.alloc(64)?)?;
/// drop(qp);
///
/// let done = cq.wait(Duration::from_secs(1))?;
/// assert_eq!((done.tag(), done.kind()), (7, RequestKind::Recv));
/// assert!(done.result().unwrap_err().status().is_flush());
/// assert_eq!(done.into_buffer().unwrap().capacity(), 64);
/// # Ok::<(), Error>(())
/// ```
#[doc(alias = "ibv_wc")]
pub struct Completion {
    pub(super) owned: Owned,
    pub(super) tag: u64,
    pub(super) kind: RequestKind,
    pub(super) outcome: Outcome,
    pub(super) qp_num: u32,
    /// Its length is without the routing header.
    pub(super) arrival: Arrival,
    /// A datagram's. Few callers ask for it, so it is parsed only when they do.
    pub(super) header: Option<RoutingHeader>,
}

impl Completion {
    /// For a request that has received nothing, and whose path need not be named.
    pub(super) fn new(
        tag: u64,
        kind: RequestKind,
        memory: Memory,
        qp_num: u32,
        outcome: Outcome,
    ) -> Self {
        let owned = Owned::new(memory, None);
        Self { owned, tag, kind, outcome, qp_num, arrival: Arrival::default(), header: None }
    }

    /// The tag that the request was posted with.
    #[doc(alias = "wr_id")]
    #[inline]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// What the request was.
    #[inline]
    pub fn kind(&self) -> RequestKind {
        self.kind
    }

    /// The [number](crate::Qp::qp_num) of its queue pair.
    #[inline]
    pub fn qp_num(&self) -> u32 {
        self.qp_num
    }

    /// Whether the request succeeded, and what a receive brought.
    #[inline]
    pub fn result(&self) -> Result<Success, CompletionError> {
        if !self.outcome.is_success() {
            return Err(CompletionError {
                tag: self.tag,
                qp_num: self.qp_num,
                kind: self.kind,
                code: self.outcome.status,
                vendor_error: self.outcome.vendor_error,
                path: self.owned.path(),
                pages_done: self.outcome.pages_done,
                is_source: Default::default(),
            });
        }
        let Arrival { len: byte_len, extra, message, .. } = self.arrival;
        // For the send queue these are undefined, or a later request's.
        Ok(match self.kind() {
            // A datagram cannot invalidate, so there the provider's flag has another meaning.
            RequestKind::Recv if message == MessageKind::Invalidating && self.header.is_some() => {
                Success { byte_len, extra, message: MessageKind::Plain }
            }
            RequestKind::Recv | RequestKind::Raw => Success { byte_len, extra, message },
            _ => Success::default(),
        })
    }

    /// Who sent the datagram, for a UD receive that succeeded.
    pub fn sender(&self) -> Option<Sender> {
        self.header.as_ref().map(|header| Sender::new(&self.arrival, header))
    }

    /// The request's buffer, if it held one. After a receive its length is what arrived in it.
    #[inline]
    pub fn buffer(&self) -> Option<&Buffer> {
        match self.owned.memory() {
            Memory::Buffer(buffer) => Some(buffer),
            _ => None,
        }
    }

    /// Takes the request's [buffer](Self::buffer), if it held one.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.into_memory().into_buffer()
    }

    /// The buffer of a request that succeeded. On an error the memory is dropped, and a pool's
    /// buffer goes back to its pool.
    ///
    /// # Errors
    /// The request's failure, or if it held no buffer.
    #[inline]
    pub fn into_checked_buffer(self) -> Result<Buffer, Error> {
        self.result()?;
        self.into_buffer()
            .ok_or_else(|| Error::invalid("the request held no `Buffer`; use `into_memory`"))
    }

    /// Takes whatever the request held.
    #[inline]
    pub fn into_memory(self) -> Memory {
        self.owned.into_memory()
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} on QP {}: ", self.kind(), self.tag, self.qp_num())?;
        match self.result() {
            Ok(_) => f.write_str("done")?,
            Err(error) => write!(f, "{}", error.status())?,
        }
        self.buffer().map_or(Ok(()), |buffer| write!(f, ", {buffer:?}"))
    }
}

/// What a receive brought. For other requests it is empty.
#[derive(Clone, Copy, Default)]
pub struct Success {
    byte_len: u32,
    extra: u32,
    message: MessageKind,
}

impl Success {
    /// The length of the message, without a datagram's routing header.
    #[inline]
    pub fn byte_len(&self) -> usize {
        self.byte_len as usize
    }

    /// The sender's immediate data.
    #[doc(alias = "imm_data")]
    #[inline]
    pub fn imm(&self) -> Option<u32> {
        matches!(self.message, MessageKind::WithImm | MessageKind::WriteWithImm)
            .then_some(self.extra)
    }

    /// Whether the message was a [write with immediate data](crate::Request::write_with_imm),
    /// whose bytes went to exposed memory and not into the receive.
    #[inline]
    pub fn is_write(&self) -> bool {
        self.message == MessageKind::WriteWithImm
    }

    /// The key of the window that the sender gave back; see
    /// [`Window::take_back`](crate::Window::take_back).
    #[doc(alias = "invalidated_rkey")]
    #[inline]
    pub fn invalidated_key(&self) -> Option<u32> {
        (self.message == MessageKind::Invalidating).then_some(self.extra)
    }
}

impl fmt::Debug for Success {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Success")
            .field("byte_len", &self.byte_len)
            .field("imm", &self.imm())
            .field("is_write", &self.is_write())
            .field("invalidated_key", &self.invalidated_key())
            .finish()
    }
}

impl Window {
    /// If `receive` tells that the peer invalidated this window, frees it for the next bind and
    /// returns the range that was lent.
    ///
    /// Pass only receives that came after the bind. A window's key comes round again after 256
    /// binds, so an older receive could be mistaken for the end of this loan.
    pub fn take_back(&mut self, receive: &Completion) -> Option<Region<Exposed>> {
        self.invalidated_by_peer(receive.qp_num(), receive.result().ok()?.invalidated_key()?)
    }
}
