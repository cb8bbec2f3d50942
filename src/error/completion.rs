//! A request that failed.

use std::fmt;
use std::net::Ipv6Addr;

use super::efa;
use crate::error::{Error, ErrorKind};
use crate::kinds::{RequestKind, Status};

/// A request that was posted and did not succeed, from
/// [`Completion::result`](crate::Completion::result).
///
/// Match on its [`status`](Self::status). Its text names the request and says what to check. It has
/// no length and no opcode, because devices leave those undefined after a failure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CompletionError {
    pub(crate) tag: u64,
    pub(crate) qp_num: u32,
    pub(crate) kind: RequestKind,
    pub(crate) code: u32,
    pub(crate) vendor_error: u32,
    pub(crate) path: Option<FailedPath>,
    pub(crate) pages_done: u16,
    pub(crate) is_source: IsSource,
}

/// Whether it is the source of an [`Error`], which has its text. That counts in no comparison.
#[derive(Clone, Copy, Default, Eq)]
pub(crate) struct IsSource(bool);

impl PartialEq for IsSource {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// A connection whose peer did not answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FailedPath {
    /// GIDs, read as IPv6 addresses.
    pub from: Ipv6Addr,
    pub to: Ipv6Addr,
    /// The peer's LID on a path that has no GID for it, and otherwise 0.
    pub lid: u16,
    pub mtu_log2: u8,
    pub is_ethernet: bool,
    /// The length of the request that failed, and of the longest that had succeeded.
    pub len: u32,
    pub longest_delivered: Option<u32>,
    pub socket: Option<SocketElsewhere>,
}

/// The local address of the socket that made a connection, if the queue pair's port lacks it.
#[derive(Clone, Copy, Eq)]
pub(crate) struct SocketElsewhere {
    pub address: Ipv6Addr,
    /// Names the device that has it. That takes opening them all, and so waits for a failure.
    pub find_device: fn(Ipv6Addr) -> Option<String>,
}

impl PartialEq for SocketElsewhere {
    fn eq(&self, other: &Self) -> bool {
        self.address == other.address
    }
}

impl fmt::Display for FailedPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        /// The longest payload that is sure to fit a standard Ethernet frame of 1,500 bytes.
        const STANDARD_PAYLOAD: u32 = 1404;
        let from = self.from.to_canonical();
        let to = self.to.to_canonical();
        let mtu = 1 << self.mtu_log2;
        if self.lid == 0 {
            write!(f, "The path leads from {from} to {to}, with an MTU of {mtu}.")?;
        } else {
            write!(f, "The path leads from {from} to LID {}, with an MTU of {mtu}.", self.lid)?;
        }
        if let Some(SocketElsewhere { address, find_device }) = self.socket {
            if let Some(device) = find_device(address) {
                write!(
                    f,
                    " The socket that made this connection has the address {}, which is on \
                     {device}. If that is the peer's network, open that device, as \
                     `Selector::address` does.",
                    address.to_canonical()
                )?;
            }
        }
        let packet = self.len.min(mtu);
        if !self.is_ethernet || packet <= STANDARD_PAYLOAD {
            return Ok(());
        }
        let remedy = "a switch without jumbo frames drops longer packets. Try \
            `QpConfig::max_mtu(Mtu::B1024)`; with rdma_cm, set it on the client";
        match self.longest_delivered {
            Some(longest) if longest < packet.min(1500) => write!(
                f,
                " Messages of up to {longest} bytes got through and this one of {} did not, so the \
                 MTU is the suspect: {remedy}.",
                self.len
            ),
            // Some switches take frames between the standard size and the jumbo one.
            Some(longest) if longest < packet => write!(
                f,
                " If messages of {longest} bytes still get through, suspect the MTU: {remedy}."
            ),
            Some(_) => Ok(()),
            None => write!(f, " If messages of 1024 bytes get through, suspect the MTU: {remedy}."),
        }
    }
}

impl CompletionError {
    /// Why it failed.
    pub fn status(&self) -> Status {
        Status::from_code(self.code)
    }

    /// The tag that the request was posted with.
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The [number](crate::Qp::qp_num) of its queue pair.
    pub fn qp_num(&self) -> u32 {
        self.qp_num
    }

    /// The vendor's own code, or 0.
    #[doc(alias = "vendor_err")]
    pub fn vendor_error(&self) -> u32 {
        self.vendor_error
    }

    /// For a [`PageList`](crate::PageList), how many pages at its start are known to be done. Each
    /// of the others may have been transferred wholly, in part or not at all. For other requests
    /// it is 0.
    pub fn pages_done(&self) -> usize {
        self.pages_done.into()
    }
}

impl fmt::Display for CompletionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_source.0 && !f.alternate() {
            return write!(f, "Status::{:?}", self.status());
        }
        write!(f, "{} {} on QP {} failed: {}", self.kind, self.tag, self.qp_num, self.status())?;
        if self.vendor_error != 0 {
            write!(f, " (vendor error {:#x})", self.vendor_error)?;
        }
        if self.pages_done > 0 {
            write!(f, ", with {} of its pages done", self.pages_done)?;
        }
        f.write_str(". ")?;
        self.path.iter().try_for_each(|path| write!(f, "{path} "))?;
        if let Some(cause) = efa::cause(self.status(), self.vendor_error) {
            write!(f, "On EFA that code says that {cause}. ")?;
        }
        f.write_str(self.status().hint())
    }
}

impl fmt::Debug for CompletionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:#}")
    }
}

impl std::error::Error for CompletionError {}

impl From<CompletionError> for Error {
    #[cold]
    fn from(error: CompletionError) -> Self {
        Self::new(ErrorKind::Completion, format!("{error:#}").trim_end_matches('.'))
            .with_status(error.status())
            .with_source(CompletionError { is_source: IsSource(true), ..error })
    }
}

impl From<CompletionError> for std::io::Error {
    fn from(error: CompletionError) -> Self {
        Error::from(error).into()
    }
}
