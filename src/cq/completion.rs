//! The one result of a request.

use std::fmt;
use std::mem::{self, ManuallyDrop};

use super::failures::Outcome;
use super::sender::Sender;
use crate::error::{CompletionError, Error, FailedPath};
use crate::kinds::RequestKind;
use crate::memory::{Buffer, Exposed, GRH_LEN, Memory, Region, RoutingHeader, Window};
use crate::sys::{self, ibv_wc};

/// The result of one request, with its tag and the memory that it held.
///
/// ```
/// # use qpair::*;
/// # use std::time::Duration;
/// # let device = Device::open_default()?;
/// # let (pd, mut cq) = (device.alloc_pd()?, device.create_cq(64)?);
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
    pub(super) report: Report,
    /// A datagram's. Few callers ask for it, so it is parsed only when they do.
    pub(super) header: RoutingHeader,
}

/// What a result owns. It is moved out before it is dropped: a drop in place would take the address
/// of the whole `Completion`, and so keep all of that out of registers.
pub(super) struct Owned(ManuallyDrop<Parts>);

#[derive(Default)]
struct Parts {
    memory: Memory,
    path: Option<Box<FailedPath>>,
}

impl Owned {
    #[inline]
    pub fn new(memory: Memory) -> Self {
        Self(ManuallyDrop::new(Parts { memory, path: None }))
    }

    #[inline]
    pub fn memory_mut(&mut self) -> &mut Memory {
        &mut self.0.memory
    }

    #[inline]
    fn into_memory(self) -> Memory {
        let mut this = ManuallyDrop::new(self);
        drop(this.0.path.take());
        mem::take(&mut this.0.memory)
    }
}

impl Drop for Owned {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn release(_: Parts) {}
        release(mem::take(&mut *self.0));
    }
}

/// What the device said, not yet interpreted.
#[derive(Clone, Copy)]
pub(super) struct Report {
    pub qp_num: u32,
    pub opcode: u32,
    pub flags: u32,
    pub extra: u32,
    /// With a datagram's routing header.
    wire_len: u32,
    pub is_datagram: bool,
    pub source_qp: u32,
    pub source_lid: u16,
    pub service_level: u8,
}

impl Report {
    #[inline]
    pub fn of(wc: &ibv_wc, is_datagram: bool) -> Self {
        Self {
            qp_num: wc.qp_num,
            opcode: wc.opcode,
            flags: wc.wc_flags,
            extra: wc.extra(),
            wire_len: wc.byte_len,
            is_datagram,
            source_qp: wc.src_qp,
            source_lid: wc.slid,
            service_level: wc.sl,
        }
    }

    #[inline]
    pub fn byte_len(&self) -> u32 {
        self.wire_len.saturating_sub(if self.is_datagram { GRH_LEN as u32 } else { 0 })
    }
}

impl Completion {
    /// For a request that is no datagram, and whose path need not be named.
    pub(super) fn new(
        tag: u64,
        kind: RequestKind,
        memory: Memory,
        wc: &ibv_wc,
        outcome: Outcome,
    ) -> Self {
        let (owned, report) = (Owned::new(memory), Report::of(wc, false));
        Self { owned, tag, kind, outcome, report, header: RoutingHeader::default() }
    }

    pub(super) fn set_path(&mut self, path: Option<Box<FailedPath>>) {
        self.owned.0.path = path;
    }

    pub(super) fn of_raw(wc: &ibv_wc) -> Self {
        let outcome = Outcome { status: wc.status, vendor_error: wc.vendor_err, pages_done: 0 };
        Self::new(wc.wr_id, RequestKind::Raw, Memory::None, wc, outcome)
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
        self.report.qp_num
    }

    /// Whether the request succeeded, and what a receive brought.
    #[inline]
    pub fn result(&self) -> Result<Success, CompletionError> {
        let Report { qp_num, opcode, flags, extra, is_datagram, .. } = self.report;
        if !self.outcome.is_success() {
            let Outcome { status: code, vendor_error, pages_done } = self.outcome;
            let (tag, kind, path) = (self.tag, self.kind, self.owned.0.path.as_deref().copied());
            return Err(CompletionError {
                tag,
                qp_num,
                kind,
                code,
                vendor_error,
                path,
                pages_done,
                is_source: Default::default(),
            });
        }
        // For the send queue these fields are undefined, or a later request's.
        Ok(match self.kind() {
            RequestKind::Recv | RequestKind::Raw => Success {
                byte_len: self.report.byte_len(),
                // rxe has another use for a datagram's checksum bit.
                flags: if is_datagram { flags & !sys::IBV_WC_IP_CSUM_OK } else { flags },
                extra,
                written: opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM,
            },
            _ => Success::default(),
        })
    }

    /// Who sent the datagram, for a UD receive that succeeded.
    pub fn sender(&self) -> Option<Sender> {
        self.report.is_datagram.then(|| Sender::new(&self.report, &self.header))
    }

    /// The request's buffer, if it held one. After a receive its length is what arrived in it.
    #[inline]
    pub fn buffer(&self) -> Option<&Buffer> {
        match &self.owned.0.memory {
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
    flags: u32,
    extra: u32,
    written: bool,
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
        // For an invalidation, libmlx4 leaves the flags of an earlier completion set.
        let flags = self.flags & (sys::IBV_WC_WITH_IMM | sys::IBV_WC_WITH_INV);
        (flags == sys::IBV_WC_WITH_IMM).then(|| u32::from_be(self.extra))
    }

    /// Whether the message was a [write with immediate data](crate::Request::write_with_imm),
    /// whose bytes went to exposed memory and not into the receive.
    #[inline]
    pub fn is_write(&self) -> bool {
        self.written
    }

    /// The key of the window that the sender gave back; see
    /// [`Window::take_back`](crate::Window::take_back).
    #[doc(alias = "invalidated_rkey")]
    #[inline]
    pub fn invalidated_key(&self) -> Option<u32> {
        // rxe passes on the kernel's bit for this, which here means a checked IP checksum. Devices
        // set that one on datagrams only, where `result` has cleared it.
        let from_rxe =
            self.flags & (sys::IBV_WC_IP_CSUM_OK | sys::IBV_WC_WITH_IMM) == sys::IBV_WC_IP_CSUM_OK;
        (from_rxe || self.flags & sys::IBV_WC_WITH_INV != 0).then_some(self.extra)
    }
}

impl fmt::Debug for Success {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Success")
            .field("byte_len", &self.byte_len)
            .field("imm", &self.imm())
            .field("is_write", &self.written)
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
