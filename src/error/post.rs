//! Why a request was not posted.

use std::fmt;

use crate::error::{Error, ErrorKind, FORK_REMEDY};
use crate::kinds::Access;
use crate::sys::Errno;

/// Why a request was not posted. It comes in a [`Refused`](crate::Refused), with the request's memory.
///
/// It is for matching on, and prints as its name. The `Refused` prints what is wrong and what to do,
/// and so does this with `{:#}`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PostError {
    /// The queue has as many requests as its depth, or a CQ that
    /// [counts posts](crate::CqConfig::count_posts) has as many as its capacity. A request counts
    /// until its completion is polled.
    QueueFull,
    /// The list has more pieces than the queue was made for.
    #[non_exhaustive]
    TooManySges {
        /// The most that this request may have.
        limit: u32,
    },
    /// A `&[u8]` is longer than the queue pair's inline size.
    #[non_exhaustive]
    InlineTooLong {
        /// The length of the data.
        len: u64,
        /// The queue pair's inline size.
        limit: u32,
    },
    /// The message is longer than the port allows.
    #[non_exhaustive]
    MessageTooLong {
        /// The length of the message.
        len: u64,
        /// The port's largest message.
        limit: u32,
    },
    /// A UD message is longer than one packet.
    #[non_exhaustive]
    DatagramTooLong {
        /// The length of the message.
        len: u64,
        /// The smaller MTU of the two ends.
        mtu: u32,
    },
    /// The request is a read or an atomic, and the two sides agreed on a read depth of 0.
    ZeroReadDepth,
    /// The device has no atomics.
    NoAtomics,
    /// An atomic's remote or local address is not a multiple of 8.
    #[non_exhaustive]
    UnalignedAtomic {
        /// The address at fault.
        address: u64,
    },
    /// An atomic's local memory is not one piece of 8 bytes.
    #[non_exhaustive]
    AtomicLength {
        /// The length of the local memory.
        len: u64,
    },
    /// The request is longer than the remote slice.
    #[non_exhaustive]
    RemoteOutOfBounds {
        /// The length of the request.
        len: u64,
        /// The length of the remote slice.
        remote_len: u64,
    },
    /// The remote slice does not grant what the request needs.
    #[non_exhaustive]
    RemoteAccessDenied {
        /// What the request needs.
        needed: Access,
    },
    /// The memory or address handle belongs to another protection domain.
    ForeignPd,
    /// The device would write to read-only memory.
    ReadOnlyMemory,
    /// A window, or a list inside a list, was given as data.
    NotData,
    /// The queue pair takes its receives from a shared receive queue.
    UsesSrq,
    /// The window was made for another queue pair.
    ForeignWindow,
    /// The window is bound already.
    WindowBound,
    /// The window is not bound.
    WindowNotBound,
    /// An earlier request with this window failed.
    WindowSpoiled,
    /// A window cannot be bound to 0 bytes.
    EmptyWindow,
    /// The queue pair has failed, and this device would never complete a request posted now.
    QpFailed,
    /// The device or its provider cannot carry out this request.
    #[non_exhaustive]
    Unsupported {
        /// What is missing, and what to do instead.
        reason: &'static str,
    },
    /// The provider refused the request, with this errno.
    Driver(i32),
    /// The provider failed an earlier post with this errno, and did not say whether it had taken
    /// the request. That one counts as posted, and comes back through the completion queue.
    Broken(i32),
    /// This process is a forked child, and the queue was made by its parent.
    Forked,
    /// A page list would not fit even if nothing else were in flight.
    #[non_exhaustive]
    TooManyPages {
        /// The length of the list.
        pages: usize,
        /// The most that a list may have.
        limit: u32,
    },
    /// A page reaches beyond its list's region or remote slice. No page was posted.
    #[non_exhaustive]
    PageOutOfBounds {
        /// Its position in the list, from 0.
        index: u32,
        /// Whether the remote slice is too short, and not the region.
        is_remote: bool,
        /// The offset at which it ends.
        end: u64,
        /// The length of the region or remote slice.
        limit: u64,
    },
    /// The queue pair was made with a `recv_depth` of 0.
    NoReceiveQueue,
}

impl fmt::Display for PostError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // In a chain of sources, the error above this one has given the sentence.
        if !f.alternate() {
            return write!(f, "PostError::{self:?}");
        }
        match *self {
            Self::QueueFull => write!(
                f,
                "the queue is full: poll its completions and try again, or make it deeper. If its \
                 CQ counts posts, that may be what is full, and receives that wait count too"
            ),
            Self::TooManySges { limit } => write!(
                f,
                "the list has more than {limit} pieces: raise `max_send_sge` or `max_recv_sge`, \
                 within the device's max_sge and, for reads, its max_sge_rd"
            ),
            Self::InlineTooLong { len, limit } => write!(
                f,
                "{len} bytes do not fit inline, where the limit is {limit}: send a `Buffer`, or \
                 raise `max_inline`, for which some devices need a smaller `send_depth`"
            ),
            Self::MessageTooLong { len, limit } => {
                write!(f, "a message of {len} bytes is over the port's limit of {limit}: split it")
            }
            Self::DatagramTooLong { len, mtu } => {
                write!(f, "a datagram of {len} bytes is over the MTU of {mtu}: split it, or use RC")
            }
            Self::ZeroReadDepth => write!(
                f,
                "reads and atomics need a read depth above 0: raise this side's `initiator_depth` \
                 and the peer's `responder_depth`"
            ),
            Self::NoAtomics => write!(f, "this device has no atomics"),
            Self::UnalignedAtomic { address } => write!(
                f,
                "an atomic needs addresses that are multiples of 8, and {address:#x} is not"
            ),
            Self::AtomicLength { len } => write!(
                f,
                "an atomic returns the old value in one piece of 8 bytes, not in {len}: set the \
                 length to 8"
            ),
            Self::RemoteOutOfBounds { len, remote_len } => {
                write!(f, "{len} bytes are out of bounds of a remote slice of {remote_len}")
            }
            Self::RemoteAccessDenied { needed } => write!(
                f,
                "the remote slice does not grant {needed:?}: the peer must register it with that"
            ),
            Self::ForeignPd => write!(
                f,
                "the memory or address handle belongs to another protection domain than the queue"
            ),
            Self::ReadOnlyMemory => {
                write!(f, "a read-only region cannot take a receive, a read or an atomic")
            }
            Self::NotData => {
                write!(f, "a window, or a list inside a list, is no data to send or receive")
            }
            Self::UsesSrq => {
                write!(f, "this queue pair takes its receives from an SRQ: post them there")
            }
            Self::ForeignWindow => write!(f, "the window was made for another queue pair"),
            Self::WindowBound => write!(f, "the window is bound already: invalidate it first"),
            Self::WindowNotBound => {
                write!(f, "the window is not bound, so there is nothing to invalidate")
            }
            Self::WindowSpoiled => write!(
                f,
                "an earlier request with this window failed: drop it and allocate another"
            ),
            Self::EmptyWindow => write!(f, "a window cannot be bound to 0 bytes"),
            Self::QpFailed => write!(
                f,
                "the queue pair has failed, and this device would never complete the request. Its \
                 first failed completion says why"
            ),
            Self::Unsupported { reason } => write!(f, "{reason}"),
            Self::Driver(errno) => write!(
                f,
                "the driver refused the request: {}. {}",
                Errno(errno),
                advice(
                    errno,
                    "The queue pair may have left its state (`refresh` tells), or the device may \
                     lack this operation"
                )
            ),
            Self::Broken(errno) => write!(
                f,
                "the driver failed an earlier post with {}, and the queue takes no more. {}. \
                 Reset or drop the queue pair to get its buffers back",
                Errno(errno),
                advice(errno, "The device may be gone")
            ),
            Self::Forked => write!(f, "{}. {FORK_REMEDY}", Errno::FORKED),
            Self::TooManyPages { pages, limit } => write!(
                f,
                "a list of {pages} pages can never fit: the limit is {limit}, which is the least \
                 of `send_depth`, the room of a CQ that counts posts, and 65,535. Split the list"
            ),
            Self::PageOutOfBounds { index, is_remote, end, limit } => write!(
                f,
                "page {index} of the list ends at byte {end}, outside a {} of {limit} bytes",
                if is_remote { "remote slice" } else { "local region" }
            ),
            Self::NoReceiveQueue => write!(
                f,
                "this queue pair was made without receives: give it a `recv_depth` above 0"
            ),
        }
    }
}

impl std::error::Error for PostError {}

/// A post reaches the kernel only by `write`, which gives EACCES for this one reason.
pub(crate) const CHANGED_CREDENTIALS: &str = "The credentials of the posting thread are not those \
    that opened the device, as after setuid. Change them first, and open the device afterwards";

fn advice(errno: i32, otherwise: &str) -> &str {
    if errno == libc::EACCES { CHANGED_CREDENTIALS } else { otherwise }
}

impl From<PostError> for Error {
    #[cold]
    fn from(reason: PostError) -> Self {
        let error = Self::new(ErrorKind::Post, format!("cannot post: {reason:#}"));
        let error = match reason {
            PostError::Driver(errno) | PostError::Broken(errno) => error.with_errno(Errno(errno)),
            _ => error,
        };
        error.with_source(reason)
    }
}

impl From<PostError> for std::io::Error {
    fn from(reason: PostError) -> Self {
        Error::from(reason).into()
    }
}
