//! A byte stream. `docs/stream.md` has its wire format.

pub(super) mod backlog;
mod flow;
mod halves;
#[cfg(feature = "cm")]
mod listener;
pub(super) mod streaming;
mod wire;

use std::fmt;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::runtime::Handle;
use tokio::task::coop::{consume_budget, poll_proceed};
use tokio::time::timeout;

use self::backlog::{Resettable, Unaccepted};
pub use self::halves::{OwnedReadHalf, OwnedWriteHalf};
#[cfg(feature = "cm")]
pub use self::listener::{Admission, Listener};
use self::streaming::{Streaming, or_sleep};
use super::driver::Tenant;
use super::link::{LinkState, OwnedLink, note_failure};
use super::{Config, Driver, Snapshot};
use crate::{Error, ErrorKind, Result};

/// A reliable stream of bytes over RDMA, to use in place of a `TcpStream`.
///
/// Bytes are copied into registered buffers and out of them. A writer sends only what the reader
/// has room for, so a slow reader holds it back, and neither side's memory grows.
///
/// - `flush` and `shutdown` end when the peer's device has all that was written.
/// - `shutdown` ends this direction only: the peer reads to the end, and can go on writing.
/// - Dropping it delivers what was written and shuts it down, in the background, for as long as the
///   peer is alive ([`Config::linger`]). The end of the runtime cuts that short, so await
///   `shutdown` before the program exits.
/// - The peer is reset instead if it is dropped with bytes unread, by a panic, or by a runtime that
///   is shutting down.
/// - If the peer leaves without a shutdown, reading gives what had arrived, and then
///   [`ConnectionReset`](io::ErrorKind::ConnectionReset). If it stops answering, that is
///   [`TimedOut`](io::ErrorKind::TimedOut). Each such `io::Error` holds an [`Error`].
///
/// To read and write in two tasks, use [`into_split`](Self::into_split). The halves of
/// `tokio::io::split` work too, but a panic that drops only one of those does not reach the stream.
///
/// ```
/// use qpair::service::{Config, Driver, Stream};
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
///
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// let driver = Driver::new(&qpair::Device::open_default()?.alloc_pd()?)?;
/// let config = Config::default();
/// let (here, there) = tokio::io::duplex(1024);
/// let (mut writer, mut reader) = tokio::try_join!(
///     Stream::over(&driver, here, &config),
///     Stream::over(&driver, there, &config),
/// )?;
///
/// writer.write_all(b"hello").await?;
/// writer.shutdown().await?;
/// let mut text = String::new();
/// reader.read_to_string(&mut text).await?;
/// assert_eq!(text, "hello");
/// # Ok(()) }
/// ```
pub struct Stream(OwnedLink<Streaming>);

impl Stream {
    /// Connects to a [`Listener`] at an address or a host name, with a port. The stream gets a
    /// [`Driver`] of its own, on the device that leads there.
    ///
    /// # Errors
    /// As [`Connection::connect`](super::Connection::connect) and [`over`](Self::over).
    #[cfg(feature = "cm")]
    pub async fn connect(server: impl tokio::net::ToSocketAddrs) -> Result<Self> {
        let config = Config::default();
        // A CQ is locked memory too, so it is no larger than this stream needs.
        let drivers = super::driver::DriverCache::new(streaming::cq_entries(&config));
        Self::connect_on(&drivers, server, &config).await
    }

    /// [`connect`](Self::connect) with settings, and on a driver that others can share.
    #[cfg(feature = "cm")]
    pub async fn connect_with(
        driver: &Driver,
        server: impl tokio::net::ToSocketAddrs,
        config: &Config,
    ) -> Result<Self> {
        streaming::check(config)?;
        let connect = |route| async move {
            let setup = Streaming::set_up(driver.clone(), config).await?;
            Self::greet(setup.connect(route, &[]).await?, config.timeout).await
        };
        claim(super::link::cm::try_routes(server, config.timeout, connect).await)
    }

    #[cfg(feature = "cm")]
    pub(super) async fn connect_on(
        drivers: &super::driver::DriverCache,
        server: impl tokio::net::ToSocketAddrs,
        config: &Config,
    ) -> Result<Self> {
        let connect = |route: crate::cm::Route| async move {
            let set_up = |driver| Streaming::set_up(driver, config);
            let setup = drivers
                .set_up(
                    route.local_addr(),
                    Some(route.device_name()),
                    || route.open_device(),
                    set_up,
                )
                .await?;
            Self::greet(setup.connect(route, &[]).await?, config.timeout).await
        };
        claim(super::link::cm::try_routes(server, config.timeout, connect).await)
    }

    /// Accepts a request from a [`cm::Listener`](crate::cm::Listener), for a server that does more
    /// than a [`Listener`] does. It waits for the peer, so call it in the client's own task.
    ///
    /// # Errors
    /// As [`Connection::accept`](super::Connection::accept) and [`over`](Self::over).
    #[cfg(feature = "cm")]
    pub async fn accept(
        driver: &Driver,
        incoming: crate::cm::Incoming,
        config: &Config,
    ) -> Result<Self> {
        let setup = Streaming::set_up(driver.clone(), config).await;
        claim(listener::admit(setup, incoming, config.timeout).await)
    }

    /// Connects over another stream, as [`Connection::over`](super::Connection::over) does. That
    /// one then only tells when either side leaves.
    ///
    /// # Errors
    /// Also [`Malformed`](ErrorKind::Malformed) or [`TimedOut`](ErrorKind::TimedOut) if the peer
    /// is no `Stream`, and [`NewerVersion`](ErrorKind::NewerVersion).
    pub async fn over<S>(driver: &Driver, stream: S, config: &Config) -> Result<Self>
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        let connect = async {
            let setup = Streaming::set_up(driver.clone(), config).await?;
            Self::greet(setup.over(stream).await?, config.timeout).await
        };
        claim(connect.await)
    }

    /// Waits for the peer's hello.
    pub(super) async fn greet(
        link: OwnedLink<Streaming>,
        limit: Duration,
    ) -> Result<Unaccepted<Self>> {
        let stream = Unaccepted::new(Self(link));
        let greeted = stream.get().0.until_ready(|LinkState { queues, protocol }| {
            if protocol.flow.has_greeted() { Some(Ok(())) } else { queues.verdict().map(Err) }
        });
        timeout(limit, greeted).await.unwrap_or_else(|_| {
            let message = format!(
                "the peer connected, and sent no hello within {limit:?}. Check that it is a `Stream` too"
            );
            Err(Error::new(ErrorKind::TimedOut, message))
        })?;
        Ok(stream)
    }

    /// Splits it into halves that two tasks can own.
    pub fn into_split(self) -> (OwnedReadHalf, OwnedWriteHalf) {
        halves::split(self)
    }

    /// Waits for bytes, and copies them without taking them. It gives 0 at the end of the stream.
    pub async fn peek(&self, into: &mut [u8]) -> io::Result<usize> {
        consume_budget().await;
        let peek = |state: &mut LinkState<Streaming>| match state.protocol.peek(&state.queues, into)
        {
            Poll::Ready(outcome) => Some(outcome),
            Poll::Pending => None,
        };
        self.0.until_ready(peek).await
    }

    /// Reads what has arrived, or fails with [`WouldBlock`](io::ErrorKind::WouldBlock).
    pub fn try_read(&self, into: &mut [u8]) -> io::Result<usize> {
        let mut into = ReadBuf::new(into);
        let LinkState { queues, protocol } = &mut *self.0.lock();
        without_waiting(protocol.read(queues, &mut into)).map(|()| into.filled().len())
    }

    /// Writes what there is room for, or fails with [`WouldBlock`](io::ErrorKind::WouldBlock).
    pub fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        let LinkState { queues, protocol } = &mut *self.0.lock();
        without_waiting(protocol.write(queues, &[IoSlice::new(bytes)]))
    }

    /// Waits until [`try_read`](Self::try_read) would give bytes, the end or an error. Any number
    /// of tasks can wait at once.
    pub async fn readable(&self) -> io::Result<()> {
        consume_budget().await;
        let look = |LinkState { queues, protocol }: &mut LinkState<Streaming>| {
            (protocol.flow.is_readable() || queues.is_settled()).then_some(Ok(()))
        };
        self.0.until_ready(look).await
    }

    /// The same for [`try_write`](Self::try_write).
    pub async fn writable(&self) -> io::Result<()> {
        consume_budget().await;
        self.0
            .until_ready(|state| state.protocol.is_writable(&state.queues).then_some(Ok(())))
            .await
    }

    /// Its counts, and what it waits for.
    pub fn snapshot(&self) -> Snapshot {
        self.0.snapshot()
    }

    /// Our address, if rdma_cm or a tokio `TcpStream` made the connection.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.0.local_addr()
    }

    /// The peer's address, likewise.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.0.peer_addr()
    }

    /// Disconnects without a shutdown, so that the peer reads an error in place of the end.
    pub fn abort(&self) {
        self.0.abort("this side aborted the connection");
    }

    /// For a drop. What a program has left half done must not pass for complete.
    fn abort_unless_meant(&self) {
        if std::thread::panicking() {
            self.0.abort("the stream was dropped by a panic");
        } else if is_runtime_shutting_down() {
            self.0.abort("the stream was dropped by a tokio runtime that has shut down");
        }
    }

    #[inline]
    fn read_or_sleep(
        &self,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        cooperate(context, |waker| {
            let LinkState { queues, protocol } = &mut *self.0.lock();
            or_sleep(protocol.read(queues, into), &mut protocol.reader, queues, waker)
        })
    }

    #[inline]
    fn write_or_sleep(
        &self,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        cooperate(context, |waker| {
            let LinkState { queues, protocol } = &mut *self.0.lock();
            or_sleep(protocol.write(queues, pieces), &mut protocol.writer, queues, waker)
        })
    }

    fn flush_or_sleep(&self, context: &Context<'_>) -> Poll<io::Result<()>> {
        let LinkState { queues, protocol } = &mut *self.0.lock();
        or_sleep(protocol.flush(queues), &mut protocol.writer, queues, context.waker())
    }

    fn shutdown_or_sleep(&self, context: &Context<'_>) -> Poll<io::Result<()>> {
        let LinkState { queues, protocol } = &mut *self.0.lock();
        or_sleep(protocol.shutdown(queues), &mut protocol.writer, queues, context.waker())
    }
}

fn claim(connected: Result<Unaccepted<Stream>>) -> Result<Stream> {
    connected.map(Unaccepted::claim).inspect_err(note_failure)
}

fn without_waiting<T>(outcome: Poll<io::Result<T>>) -> io::Result<T> {
    match outcome {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
    }
}

/// tokio has no call for this. But before a runtime drops its tasks, it begins to cancel new ones
/// on the spot.
fn is_runtime_shutting_down() -> bool {
    Handle::try_current().is_ok_and(|runtime| {
        let trial = runtime.spawn(std::future::pending::<()>());
        let was_cancelled = trial.is_finished();
        trial.abort();
        was_cancelled
    })
}

impl Resettable for Stream {
    fn reset(&self) {
        self.0.abort("the stream was given up before the program had it");
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.abort_unless_meant();
    }
}

/// For the stream and its halves, which all deref to a `Stream`.
macro_rules! async_io {
    (read for $reader:ty; write for $writer:ty) => {
        impl tokio::io::AsyncRead for $reader {
            fn poll_read(
                self: Pin<&mut Self>,
                context: &mut Context<'_>,
                into: &mut tokio::io::ReadBuf<'_>,
            ) -> Poll<io::Result<()>> {
                Stream::read_or_sleep(&self, context, into)
            }
        }

        impl tokio::io::AsyncWrite for $writer {
            fn poll_write(
                self: Pin<&mut Self>,
                context: &mut Context<'_>,
                bytes: &[u8],
            ) -> Poll<io::Result<usize>> {
                self.poll_write_vectored(context, &[io::IoSlice::new(bytes)])
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                context: &mut Context<'_>,
                pieces: &[io::IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                Stream::write_or_sleep(&self, context, pieces)
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
                Stream::flush_or_sleep(&self, context)
            }

            fn poll_shutdown(
                self: Pin<&mut Self>,
                context: &mut Context<'_>,
            ) -> Poll<io::Result<()>> {
                Stream::shutdown_or_sleep(&self, context)
            }
        }
    };
}
async_io!(read for Stream; write for Stream);
async_io!(read for OwnedReadHalf; write for OwnedWriteHalf);

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({})", self.snapshot())
    }
}

/// Has a task that always finds work give way to others. Only a result counts against its budget,
/// or a task that watches many idle streams would never get to the last of them.
#[inline]
fn cooperate<T>(context: &mut Context<'_>, poll: impl FnOnce(&Waker) -> Poll<T>) -> Poll<T> {
    let budget = ready!(poll_proceed(context));
    let outcome = ready!(poll(context.waker()));
    budget.made_progress();
    Poll::Ready(outcome)
}
