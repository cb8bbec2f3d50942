//! The common error type. Posts, transitions and completions have their own, which convert into it.

mod completion;
mod efa;
pub(crate) mod host;
mod post;
mod refused;

use std::fmt::{self, Display};
use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};

pub use completion::CompletionError;
pub(crate) use completion::{FailedPath, SocketElsewhere};
pub(crate) use post::CHANGED_CREDENTIALS;
pub use post::PostError;
pub use refused::Refused;

use self::host::{Diagnosis, Need};
use crate::kinds::{Cause, Status};
use crate::sys::Errno;

/// A result whose error is [`Error`] unless another is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, as text that says what was tried, why it failed and what to do.
///
/// Match on [`kind`](Self::kind); the text is for people and may change. The text is complete by
/// itself. For programs, [`source`](std::error::Error::source) gives the [`PostError`], the
/// [`CompletionError`] or the [`io::Error`] that this error was made from.
///
/// So that a report with the whole chain says nothing twice, an error of this crate that `source`
/// gives prints only as its name. With `{:#}` it prints its text.
///
/// Every error of this crate converts into this type and into [`io::Error`], so `?` works in
/// functions that return either. [`io::Error::downcast`] gives this type back.
///
/// | [`ErrorKind`] | [`io::ErrorKind`] |
/// |---|---|
/// | `TimedOut`, `PermissionDenied` | the same |
/// | `NobodyListening`, `Rejected` | `ConnectionRefused` |
/// | `AddressInUse` | `AddrInUse` |
/// | `Disconnected` | `ConnectionReset` |
/// | `Closed` | `NotConnected` |
/// | any other, and so every failed request | `Other` |
///
/// ```
/// use qpair::{Device, ErrorKind};
///
/// let error = Device::open("no_such_0").unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::NoDevice);
/// println!("{error}"); // names the devices that exist
/// ```
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    errno: Option<Errno>,
    cause: Option<Cause>,
    status: Option<Status>,
    rejection_data: Option<Vec<u8>>,
    /// It is only ever read, so a panic cannot leave it half changed.
    source: Option<Arc<AssertUnwindSafe<Box<dyn std::error::Error + Send + Sync>>>>,
    is_source: bool,
    as_source: OnceLock<Error>,
}

// A copy of a source is an error in its own right again.
impl Clone for Error {
    fn clone(&self) -> Self {
        let details = Details::clone(&self.0);
        Self(Box::new(Details { is_source: false, as_source: OnceLock::new(), ..details }))
    }
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The kernel has no RDMA support loaded.
    NoKernelSupport,
    /// There is no RDMA device, or none with that name, interface or address.
    NoDevice,
    /// The port is not active.
    PortDown,
    /// The GID table has no entry that fits.
    NoGid,
    /// A device file or a privileged setting is closed to this user, or the process has changed its
    /// user since it opened the device.
    PermissionDenied,
    /// The device or its driver lacks the feature.
    Unsupported,
    /// An argument is out of range, or does not go with another.
    InvalidArgument,
    /// A request exceeds a limit of the device.
    LimitExceeded,
    /// A completion queue has no room for a queue pair's depths.
    CqTooSmall,
    /// The locked-memory limit (`ulimit -l`) is too low.
    MemoryLockLimit,
    /// Memory, file descriptors or something else that the host or the container limits has run
    /// out. The text names the limit. The same call can succeed later.
    OutOfResources,
    /// The object is still in use, or has not drained yet.
    Busy,
    /// The peer's endpoint cannot work with ours.
    IncompatiblePeer,
    /// Bytes or text that should hold an endpoint, a remote slice or a handshake do not.
    Malformed,
    /// The data is in a format version that this release does not know.
    NewerVersion,
    /// The driver failed a call; see [`Error::os_error`].
    Driver,
    /// The device does not report the state that was asked for.
    Unconfirmed,
    /// A request was refused; see [`PostError`].
    Post,
    /// A request failed; see [`CompletionError`].
    Completion,
    /// The deadline passed.
    TimedOut,
    /// The device was removed or failed for good.
    DeviceGone,
    /// No route leads to the address.
    NoRoute,
    /// The address is in use.
    AddressInUse,
    /// The peer's host answered, and nobody listens on that port.
    NobodyListening,
    /// The peer refused the connection; see [`Error::rejection_data`].
    Rejected,
    /// The peer went away before the connection was complete.
    PeerVanished,
    /// The stream of a handshake failed.
    Io,
    /// With feature `dlopen`: rdma-core could not be loaded, or is too old.
    NoLibrary,
    /// This process is a forked child, and the handle was made by its parent.
    Forked,
    /// The peer ended an established connection.
    Disconnected,
    /// This side has closed the connection.
    Closed,
    /// [`CqHandle::interrupt`](crate::CqHandle::interrupt) has ended a wait.
    Interrupted,
}

impl Error {
    /// Makes an error, for code that builds on this crate and reports failures in the same way.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            errno: None,
            cause: None,
            status: None,
            rejection_data: None,
            source: None,
            is_source: false,
            as_source: OnceLock::new(),
        }))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// A failed call, with the limit that caused it if one did, and otherwise with the usual meaning
    /// of its errno. `what` follows "cannot".
    #[cold]
    pub(crate) fn os(what: impl Display, errno: Errno) -> Self {
        #[cfg(feature = "dlopen")]
        if let Some(why) = crate::sys::load_failure(errno.0) {
            return Self::new(ErrorKind::NoLibrary, format!("cannot {what}: {why}"));
        }
        Self::os_needing(what, errno, Need::default())
    }

    /// Like `os`, for a call that maps or pins memory.
    #[cold]
    pub(crate) fn os_needing(what: impl Display, errno: Errno, need: Need) -> Self {
        match host::diagnose(errno, need) {
            Some(diagnosis) => Self::diagnosed(what, errno, diagnosis),
            None => Self::undiagnosed(what, errno),
        }
    }

    /// Like `os`, for a caller that has looked at the limits and found none reached.
    #[cold]
    pub(crate) fn undiagnosed(what: impl Display, errno: Errno) -> Self {
        let (kind, advice) = usual_cause(errno);
        Self::diagnosed(what, errno, (kind, advice.into()))
    }

    /// Like `os`, for adding descriptors to an epoll instance.
    #[cold]
    pub(crate) fn os_watching(what: impl Display, errno: Errno) -> Self {
        match errno.0 {
            libc::ENOSPC => Self::diagnosed(what, errno, host::epoll_watches()),
            _ => Self::os(what, errno),
        }
    }

    #[cold]
    pub(crate) fn diagnosed(what: impl Display, errno: Errno, (kind, cause): Diagnosis) -> Self {
        Self::new(kind, format!("cannot {what}: {errno}. {cause}")).with_errno(errno)
    }

    pub(crate) fn with_errno(mut self, errno: Errno) -> Self {
        if errno == Errno::FORKED {
            return self;
        }
        self.0.errno = Some(errno);
        self.with_source(io::Error::from_raw_os_error(errno.0))
    }

    /// Replaces the source that an errno has set.
    pub(crate) fn with_source(
        mut self,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        self.0.source = Some(Arc::new(AssertUnwindSafe(Box::new(source))));
        self
    }

    #[cfg(feature = "cm")]
    pub(crate) fn with_rejection_data(mut self, data: Vec<u8>) -> Self {
        self.0.rejection_data = Some(data);
        self
    }

    pub(crate) fn with_cause(mut self, cause: Cause) -> Self {
        self.0.cause = Some(cause);
        self
    }

    pub(crate) fn with_status(mut self, status: Status) -> Self {
        self.0.status = Some(status);
        self
    }

    /// Puts `what` in front of the text, and keeps the kind and all other details.
    #[must_use]
    pub fn context(mut self, what: impl Display) -> Self {
        self.0.message = format!("{what}: {}", self.0.message);
        self.0.as_source.take();
        self
    }

    /// Adds a sentence.
    pub(crate) fn and(mut self, sentence: impl Display) -> Self {
        self.0.message = format!("{}. {sentence}", self.0.message);
        self
    }

    /// This error, but printing only as its kind. Return it from the `source` of an error type that
    /// prints this one's text itself, so that a report has that text once.
    pub fn as_source(&self) -> &(dyn std::error::Error + 'static) {
        self.0.as_source.get_or_init(|| {
            let mut copy = self.clone();
            copy.0.is_source = true;
            copy
        })
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The errno, if the failure came from rdma-core or from the system.
    #[doc(alias = "errno")]
    pub fn os_error(&self) -> Option<i32> {
        self.0.errno.map(|errno| errno.0)
    }

    /// Which part of the step failed, if this is the error of a transition or of a
    /// [`reconfigure`](crate::Qp::reconfigure).
    pub fn transition_cause(&self) -> Option<Cause> {
        self.0.cause
    }

    /// Why a request was refused, for an error of the kind [`Post`](ErrorKind::Post).
    ///
    /// ```
    /// # use qpair::*;
    /// # let device = Device::open_default()?;
    /// # let pd = device.alloc_pd()?;
    /// # let cq = device.create_cq(64)?;
    /// let mut qp = pd.create_qp::<Rc>(&cq, QpConfig::default().recv_depth(1))?.into_init()?;
    /// let mut refill = || -> Result<()> { Ok(qp.post_recv(0, pd.alloc(64)?)?) };
    /// refill()?;
    /// assert_eq!(refill().unwrap_err().post_error(), Some(PostError::QueueFull));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn post_error(&self) -> Option<PostError> {
        std::error::Error::source(self)?.downcast_ref().copied()
    }

    /// The completion's status, if this error was made from a [`CompletionError`].
    pub fn status(&self) -> Option<Status> {
        self.0.status
    }

    /// The private data that the peer sent when it rejected a connection through rdma_cm. The
    /// protocol pads it with zeros.
    pub fn rejection_data(&self) -> Option<&[u8]> {
        self.0.rejection_data.as_deref()
    }
}

const FORK_REMEDY: &str =
    "Open the device again in the child, and make new queues and memory there";

/// What an errno usually means. None of this was checked, so it is worded as a possibility.
pub(crate) fn usual_cause(errno: Errno) -> (ErrorKind, &'static str) {
    match errno.0 {
        _ if errno == Errno::FORKED => (ErrorKind::Forked, FORK_REMEDY),
        libc::ENOMEM | libc::ENOSPC => (
            ErrorKind::OutOfResources,
            "The system, the container or the device may be out of memory; ask for less, or free \
             other resources",
        ),
        libc::EMFILE | libc::ENFILE => {
            (ErrorKind::OutOfResources, "Raise the limit on open files (`ulimit -n`)")
        }
        libc::EAGAIN => (
            ErrorKind::OutOfResources,
            "An rdma cgroup refuses in this way, but none that this process can see is at its \
             limit. In a container, look at `rdma.max` on the host; otherwise try again",
        ),
        libc::EACCES | libc::EPERM => (
            ErrorKind::PermissionDenied,
            "Check this user's access to /dev/infiniband, that the process has not changed its \
             credentials since it opened the device, and the rules of SELinux or seccomp",
        ),
        libc::EOPNOTSUPP | libc::ENOSYS | libc::EPROTONOSUPPORT => {
            (ErrorKind::Unsupported, "The device or its driver lacks this feature")
        }
        libc::EIO | libc::ENODEV => (
            ErrorKind::DeviceGone,
            "The device was probably removed or reset; drop what was made on it, and open it again",
        ),
        libc::EBUSY => (ErrorKind::Busy, "Something that was made from it still exists"),
        _ => (ErrorKind::Driver, "The kernel's log (`dmesg`) may have the driver's reason"),
    }
}

/// Refuses `asked` outside `least..=limit`, naming both the setting and the device's limit.
pub(crate) fn check_limit(
    setting: &str,
    asked: u32,
    least: u32,
    limit_name: &str,
    limit: u32,
) -> Result<()> {
    if asked < least {
        return Err(Error::invalid(format!("{setting} is {asked}, and must be at least {least}")));
    }
    if asked > limit {
        let message =
            format!("{setting} is {asked}, and the device's {limit_name} allows at most {limit}");
        return Err(Error::new(ErrorKind::LimitExceeded, message));
    }
    Ok(())
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_source && !f.alternate() {
            return write!(f, "ErrorKind::{:?}", self.0.kind);
        }
        f.write_str(&self.0.message)
    }
}

// `main` and `unwrap` print with Debug, so it must read well too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{:?}]", self.0.message, self.0.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.0.source.as_ref()?.0)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::PermissionDenied => io::ErrorKind::PermissionDenied,
            ErrorKind::NobodyListening | ErrorKind::Rejected => io::ErrorKind::ConnectionRefused,
            ErrorKind::AddressInUse => io::ErrorKind::AddrInUse,
            ErrorKind::Disconnected => io::ErrorKind::ConnectionReset,
            ErrorKind::Closed => io::ErrorKind::NotConnected,
            ErrorKind::Interrupted => io::ErrorKind::Interrupted,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
