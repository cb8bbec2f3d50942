//! How a request failed, and what to check.

use std::fmt;

use crate::sys;

/// The codes that the poller acts on. A back end gives C's.
pub(crate) const SUCCEEDED: u32 = sys::IBV_WC_SUCCESS;
pub(crate) const FLUSHED: u32 = sys::IBV_WC_WR_FLUSH_ERR;
pub(crate) const RETRY_EXCEEDED: u32 = sys::IBV_WC_RETRY_EXC_ERR;

/// Codes of our own, beside C's.
pub(crate) const FLUSH_REQUESTED: u32 = u32::MAX - 1;
pub(crate) const DISCARDED: u32 = u32::MAX;

macro_rules! statuses {
    ($($name:ident = $code:path, $text:literal, $hint:literal;)*) => {
        /// Why a request did not succeed.
        #[doc(alias = "ibv_wc_status")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Status {
            $(#[doc = $hint] $name,)*
            /// An `ibv_wc_status` that this release has no name for.
            Other(u32),
        }

        impl Status {
            pub(crate) fn from_code(code: u32) -> Self {
                match code {
                    $($code => Self::$name,)*
                    other => Self::Other(other),
                }
            }

            /// The likely causes, and what to check.
            pub fn hint(self) -> &'static str {
                match self {
                    $(Self::$name => $hint,)*
                    Self::Other(_) => "This status belongs to a transport or an offload that qpair \
                        does not use. Look up the vendor's error code, and read `dmesg`.",
                }
            }
        }

        impl fmt::Display for Status {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$name => f.write_str($text),)*
                    Self::Other(code) => write!(f, "status {code}"),
                }
            }
        }
    };
}

statuses! {
    Flushed = sys::IBV_WC_WR_FLUSH_ERR, "flushed",
        "The queue pair failed before this request's turn. The cause is the first completion with \
         another status, on either of its CQs, or else a device event such as a link going down.";
    FlushRequested = FLUSH_REQUESTED, "flushed on request",
        "The queue pair was healthy, and was moved to ERR before this request completed.";
    Discarded = DISCARDED, "discarded",
        "The queue pair was reset or dropped before a completion came. The request may have been \
         carried out in full, in part or not at all.";
    LocalLength = sys::IBV_WC_LOC_LEN_ERR, "local length error",
        "The message was longer than the receive that it met. Post larger receives. On UD any \
         sender can cause this, so give each receive 4096 bytes, the most that a datagram can have.";
    LocalOperation = sys::IBV_WC_LOC_QP_OP_ERR, "local operation error",
        "The device could not carry out the request. Check that it has this operation; soft-RoCE \
         also reports a link that is down, or a receive that was too short, this way. On UD, \
         give each receive 4096 bytes, since any sender can overrun a shorter one.";
    LocalProtection = sys::IBV_WC_LOC_PROT_ERR, "local protection error",
        "The local memory is not registered for this use. Check the keys and ranges of raw posts, \
         and that a dma-buf is still valid.";
    WindowBind = sys::IBV_WC_MW_BIND_ERR, "window bind error",
        "The device refused the bind. Check that it has the rights asked for; allocate a new window.";
    BadResponse = sys::IBV_WC_BAD_RESP_ERR, "bad response",
        "The peer answered with the wrong kind of packet. Check that both sides used each other's \
         current endpoint.";
    LocalAccess = sys::IBV_WC_LOC_ACCESS_ERR, "local access error",
        "A peer's write with immediate data named memory that it may not write. Check the slice \
         that it was given. A send that invalidates a key which was not lent can fail this way too.";
    RemoteInvalidRequest = sys::IBV_WC_REM_INV_REQ_ERR, "invalid request at the peer",
        "Check that the peer's queue pair allows this access, that its receive is long enough, and \
         that both sides have the same MTU and matching read depths.";
    RemoteAccess = sys::IBV_WC_REM_ACCESS_ERR, "remote access error",
        "The key, range or right is wrong at the peer. Check that it has not dropped the region or \
         taken back the window, and that the region is in the domain of its queue pair.";
    RemoteOperation = sys::IBV_WC_REM_OP_ERR, "remote operation error",
        "The peer could not finish the request, often because its receive was too short. Look at \
         the peer's completions. For a read or a write on SRD, the peer must hold an address handle \
         for the requester.";
    RetryExceeded = sys::IBV_WC_RETRY_EXC_ERR, "retries exceeded",
        "The peer did not answer. Check that it is alive and in RTR or RTS, that each side has the \
         other's current endpoint, that the link is up, and that UDP port 4791 is open for RoCE v2. \
         On a lossy network raise `Attrs::timeout`, which is the device's wait for an acknowledgement.";
    RnrRetryExceeded = sys::IBV_WC_RNR_RETRY_EXC_ERR, "receiver not ready",
        "The peer had no receive posted. Post receives before the sender starts, or raise `rnr_retry`.";
    RemoteAbort = sys::IBV_WC_REM_ABORT_ERR, "aborted by the peer",
        "The peer gave up the operation. Look at its completions and events.";
    Fatal = sys::IBV_WC_FATAL_ERR, "fatal device error",
        "The device failed. Read its events and `dmesg`, and open it again.";
    ResponseTimeout = sys::IBV_WC_RESP_TIMEOUT_ERR, "response timeout",
        "The peer did not answer the request. Check the peer and the link, and on EFA that the \
         security group allows all traffic to and from itself.";
    General = sys::IBV_WC_GENERAL_ERR, "general error",
        "The provider gives no reason. Look up the vendor's error code, and read `dmesg`. An old \
         libefa reports several causes this way, which the request's error then names.";
    RemoteQpMissing = sys::IBV_WC_REM_INV_RD_REQ_ERR, "no such queue pair at the peer",
        "On SRD, the peer has no ready queue pair with that number and Q_Key. Check that it is \
         alive and in RTR or RTS, and that the address handle is of its current endpoint.";
}

impl Status {
    /// Whether the request was only swept away: [`Flushed`](Self::Flushed),
    /// [`FlushRequested`](Self::FlushRequested) or [`Discarded`](Self::Discarded). Any other status
    /// is the real error.
    pub fn is_flush(self) -> bool {
        matches!(self, Self::Flushed | Self::FlushRequested | Self::Discarded)
    }
}
