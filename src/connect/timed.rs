//! One deadline for all the reads and writes of a socket.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::wait::Deadline;

/// A socket whose reads and writes share one deadline, for [`Qp::connect`](crate::Qp::connect) and
/// for whatever else you exchange with the peer.
///
/// A socket's own timeout starts again at every call, so signals or a peer that sends slowly can
/// stretch it without limit. This one cannot be stretched. After each call, the socket's own
/// timeouts are as they were before.
///
/// ```no_run
/// # use qpair::*;
/// # use std::{os::unix::net::UnixStream, time::Duration};
/// # let device = Device::open_default()?;
/// # let pd = device.alloc_pd()?;
/// # let cq = device.create_cq(64)?;
/// # let qp = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
/// let socket = UnixStream::connect("/run/store.sock")?;
/// let qp = qp.connect(TimedStream::unix(&socket, Duration::from_secs(5)))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct TimedStream<'s> {
    socket: Socket<'s>,
    deadline: Deadline,
}

#[derive(Clone, Copy, Debug)]
enum Socket<'s> {
    Tcp(&'s TcpStream),
    Unix(&'s UnixStream),
}

impl<'s> TimedStream<'s> {
    /// Calls on `stream` fail with [`io::ErrorKind::TimedOut`] once `timeout` has passed from now.
    pub fn tcp(stream: &'s TcpStream, timeout: Duration) -> Self {
        Self { socket: Socket::Tcp(stream), deadline: Deadline::after(timeout) }
    }

    /// The same for a Unix socket.
    pub fn unix(stream: &'s UnixStream, timeout: Duration) -> Self {
        Self { socket: Socket::Unix(stream), deadline: Deadline::after(timeout) }
    }

    /// `before` is the socket's own timeout, which `set` changes for the time of `call`.
    fn within_deadline(
        &self,
        before: Option<Duration>,
        set: impl Fn(Option<Duration>) -> io::Result<()>,
        call: impl FnOnce() -> io::Result<usize>,
    ) -> io::Result<usize> {
        if self.deadline.passed() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        set(Some(self.deadline.remaining().max(Duration::from_micros(1))))?;
        let outcome = call().map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => error,
        });
        set(before).and(outcome)
    }
}

/// The two socket types have these methods, but no trait in common for them.
macro_rules! on_socket {
    ($timed:ident, $get:ident, $set:ident, $call:ident($bytes:ident)) => {
        match $timed.socket {
            Socket::Tcp(s) => {
                $timed.within_deadline(s.$get()?, |t| s.$set(t), || { s }.$call($bytes))
            }
            Socket::Unix(s) => {
                $timed.within_deadline(s.$get()?, |t| s.$set(t), || { s }.$call($bytes))
            }
        }
    };
}

impl Read for TimedStream<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        on_socket!(self, read_timeout, set_read_timeout, read(into))
    }
}

impl Write for TimedStream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        on_socket!(self, write_timeout, set_write_timeout, write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
