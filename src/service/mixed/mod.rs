//! Streams for fleets in which only some hosts have RDMA.

mod halves;
mod upgrade;

use std::fmt;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream, ToSocketAddrs};
use tokio::time::{sleep, timeout};

pub use self::halves::{AnyReadHalf, AnyWriteHalf};
use self::upgrade::Upgrade;
use super::driver::{DriverCache, current_runtime};
use super::link::note_failure;
use super::stream::backlog::{Arrivals, Backlog, Hurry, PAUSE, Resettable};
use super::stream::streaming;
use super::{Config, DriverSnapshot, ListenerSnapshot, Stream};
use crate::addresses::lookup_host;
use crate::{Error, ErrorKind};

/// A byte stream that has connected over TCP, and has moved to RDMA if both ends could.
///
/// It needs no device. An end that has none says so at once, and both stay on TCP. They also do if
/// one is out of locked memory, or if their devices do not reach each other; finding that out takes
/// about four seconds. The choice is made once, before any byte of yours is sent.
///
/// On TCP it ends as a `TcpStream` does, so there a panic or a runtime's shutdown gives the peer a
/// clean end. For what only one kind has, such as a stream's snapshot, match on it.
///
/// ```
/// use qpair::service::{AnyListener, AnyStream};
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
///
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// let mut listener = AnyListener::bind("127.0.0.1:0").await?;
/// let mut client = AnyStream::connect(listener.local_addr()).await?;
/// if let Some(why) = client.why_tcp() {
///     println!("on TCP, because {why}");
/// }
/// client.write_u8(7).await?;
/// assert_eq!(listener.accept().await?.0.read_u8().await?, 7);
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub enum AnyStream {
    /// Both ends have moved to RDMA.
    Rdma(Stream),
    /// They have stayed on TCP.
    #[non_exhaustive]
    Tcp {
        /// The socket, with `TCP_NODELAY` set, and the keepalive of the [`Config`].
        stream: TcpStream,
        /// Why. Its kind is [`Rejected`](ErrorKind::Rejected) if the reason is the peer's.
        why: Error,
    },
}

macro_rules! on_either {
    ($any:expr, $stream:ident => $call:expr) => {
        match $any {
            AnyStream::Rdma($stream) => $call,
            AnyStream::Tcp { stream: $stream, .. } => $call,
        }
    };
}

impl AnyStream {
    /// Connects to an [`AnyListener`]. For settings, or to share a driver among many streams, use a
    /// [`Connector`].
    ///
    /// # Errors
    /// If TCP fails, or the server is no `AnyListener`. No failure of RDMA is an error.
    pub async fn connect(server: impl ToSocketAddrs) -> io::Result<Self> {
        Connector::default().connect(server).await
    }

    /// Why it has stayed on TCP, or `None` if it is on RDMA.
    pub fn why_tcp(&self) -> Option<&Error> {
        if let Self::Tcp { why, .. } = self { Some(why) } else { None }
    }

    /// Our address.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        match self {
            Self::Rdma(stream) => stream.local_addr(),
            Self::Tcp { stream, .. } => stream.local_addr().ok(),
        }
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        match self {
            Self::Rdma(stream) => stream.peer_addr(),
            Self::Tcp { stream, .. } => stream.peer_addr().ok(),
        }
    }

    /// Splits it into halves that two tasks can own. Dropping the writing half shuts that
    /// direction down.
    pub fn into_split(self) -> (AnyReadHalf, AnyWriteHalf) {
        halves::split(self)
    }

    /// As [`Stream::peek`].
    pub async fn peek(&self, into: &mut [u8]) -> io::Result<usize> {
        on_either!(self, stream => stream.peek(into).await)
    }

    /// As [`Stream::try_read`].
    pub fn try_read(&self, into: &mut [u8]) -> io::Result<usize> {
        on_either!(self, stream => stream.try_read(into))
    }

    /// As [`Stream::try_write`].
    pub fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        on_either!(self, stream => stream.try_write(bytes))
    }

    /// As [`Stream::readable`].
    pub async fn readable(&self) -> io::Result<()> {
        on_either!(self, stream => stream.readable().await)
    }

    /// As [`Stream::writable`].
    pub async fn writable(&self) -> io::Result<()> {
        on_either!(self, stream => stream.writable().await)
    }
}

impl Resettable for AnyStream {
    fn reset(&self) {
        match self {
            Self::Rdma(stream) => stream.reset(),
            Self::Tcp { stream, .. } => _ = stream.set_zero_linger(),
        }
    }
}

impl AsyncRead for AnyStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        on_either!(self.get_mut(), stream => Pin::new(stream).poll_read(context, into))
    }
}

impl AsyncWrite for AnyStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        on_either!(self.get_mut(), stream => Pin::new(stream).poll_write(context, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        on_either!(self.get_mut(), stream => Pin::new(stream).poll_write_vectored(context, pieces))
    }

    fn is_write_vectored(&self) -> bool {
        on_either!(self, stream => stream.is_write_vectored())
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_either!(self.get_mut(), stream => Pin::new(stream).poll_flush(context))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_either!(self.get_mut(), stream => Pin::new(stream).poll_shutdown(context))
    }
}

/// Makes streams with one [`Config`], on drivers that it opens as needed and shares among them.
/// Clones share those too.
///
/// With the feature `tonic`, it is a connector for tonic's `Endpoint::connect_with_connector`.
#[derive(Clone)]
pub struct Connector {
    config: Config,
    drivers: Arc<DriverCache>,
    #[cfg(feature = "cm")]
    uses_rdma_cm: bool,
}

impl Default for Connector {
    fn default() -> Self {
        Self::new(&Config::default())
    }
}

impl Connector {
    /// One that connects to an [`AnyListener`], as [`AnyStream::connect`] does.
    pub fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            drivers: Arc::new(DriverCache::new(streaming::cq_entries(config))),
            #[cfg(feature = "cm")]
            uses_rdma_cm: false,
        }
    }

    /// One that connects to a [`Listener`](super::Listener) through rdma_cm, and never uses TCP.
    #[cfg(feature = "cm")]
    pub fn rdma_cm(config: &Config) -> Self {
        Self { uses_rdma_cm: true, ..Self::new(config) }
    }

    /// Connects to an address or a host name, with a port.
    pub async fn connect(&self, server: impl ToSocketAddrs) -> io::Result<AnyStream> {
        let Self { config, drivers, .. } = self;
        streaming::check(config)?;
        #[cfg(feature = "cm")]
        if self.uses_rdma_cm {
            return Ok(AnyStream::Rdma(Stream::connect_on(drivers, server, config).await?));
        }
        let addresses = lookup_host(server, config.timeout).await?;
        let tcp =
            timeout(config.timeout, TcpStream::connect(&addresses[..])).await.map_err(|_| {
                let message =
                    format!("the server did not answer over TCP within {:?}", config.timeout);
                Error::new(ErrorKind::TimedOut, message)
            })??;
        let offered = async { Upgrade::new(tcp, drivers, config, Hurry::default())?.offer().await };
        Ok(offered.await.inspect_err(note_failure)?.claim())
    }

    /// The drivers that it has made, with their streams.
    pub fn snapshot(&self) -> Vec<DriverSnapshot> {
        self.drivers.snapshots()
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector").field("config", &self.config).finish_non_exhaustive()
    }
}

/// Accepts [`AnyStream`]s on a TCP port. It needs no device.
///
/// Plain TCP clients are served too, if they speak first and their first byte is not 0x89. As with
/// `Listener`, clients connect ahead of `accept`, silent ones hold up no other, and dropping it resets
/// those that were not accepted.
pub struct AnyListener {
    local: SocketAddr,
    pub(super) backlog: Backlog<AnyStream>,
}

impl AnyListener {
    /// Listens as a `TcpListener` does. It takes [addresses as people write them](crate::addresses::socket_addrs).
    pub async fn bind(local: impl ToSocketAddrs) -> io::Result<Self> {
        Self::bind_with(local, &Config::default()).await
    }

    /// [`bind`](Self::bind) with settings for its streams.
    pub async fn bind_with(local: impl ToSocketAddrs, config: &Config) -> io::Result<Self> {
        let runtime = current_runtime()?;
        streaming::check(config)?;
        let listener = TcpListener::bind(&lookup_host(local, config.timeout).await?[..]).await?;
        let local = listener.local_addr()?;
        let backlog =
            Backlog::start(&runtime, |arrivals| listen(listener, config.clone(), arrivals));
        Ok(Self { local, backlog })
    }

    /// The next stream, and its peer's address. Cancelling loses none.
    ///
    /// # Errors
    /// Only if the listener's runtime has shut down. Clients that fail are passed over, and show in
    /// the [snapshot](Self::snapshot).
    pub async fn accept(&mut self) -> io::Result<(AnyStream, SocketAddr)> {
        poll_fn(|context| self.poll_accept(context)).await
    }

    /// [`accept`](Self::accept), for a future or a stream of your own.
    pub fn poll_accept(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<(AnyStream, SocketAddr)>> {
        self.backlog.poll_accept(context).map_err(io::Error::from)
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// Its clients, and why the last one failed.
    pub fn snapshot(&self) -> ListenerSnapshot {
        self.backlog.snapshot()
    }
}

async fn listen(listener: TcpListener, config: Config, mut arrivals: Arrivals<AnyStream>) {
    loop {
        let place = arrivals.place().await;
        let reception = arrivals.reception.clone();
        match listener.accept().await {
            Ok((tcp, peer)) => {
                let config = config.clone();
                arrivals.turn().await;
                arrivals.admit(place, peer, |hurry| async move {
                    Upgrade::new(tcp, &reception.drivers, &config, hurry)?.answer().await
                });
            }
            // Mostly a lack of descriptors, which silent clients may be holding.
            Err(error) => {
                let message = format!("cannot accept a TCP connection: {error}");
                reception.pass_over(None, Error::new(ErrorKind::Io, message));
                arrivals.make_room().await;
                sleep(PAUSE).await;
            }
        }
    }
}

impl fmt::Debug for AnyListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AnyListener(on {})", self.local)
    }
}
