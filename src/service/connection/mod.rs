//! A connection that tasks share.

mod futures;
mod inbox;
mod loans;
mod messages;
mod payload;
mod receivers;
mod requests;
mod supply;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};

use self::futures::{Announce, NextMessage, Perform};
pub use self::inbox::Message;
pub use self::loans::Loan;
use self::messages::Messages;
pub use self::payload::{Failed, Payload};
use self::requests::Errand;
pub(super) use self::supply::RETRY_PAUSE;
use super::driver::Tenant;
use super::link::{LinkState, OwnedLink, note_failure};
use super::{Config, Driver, Snapshot};
use crate::{
    Access, Buffer, Error, Exposed, Memory, Region, RegionKind, RemoteSlice, Result, Writable,
};

/// An RC connection with a future for each request. Clones are the same connection, and any number
/// of tasks can use it at once. The [module](super) has an example.
///
/// It adds nothing to the wire, so the peer can be any RC queue pair.
///
/// # Requests
/// A request takes its memory, and gives it back with its result, in a [`Failed`] too. It starts at
/// its first poll, and requests go out in that order. When the send queue is full they wait, first
/// come, first served.
///
/// # Receives
/// The connection keeps [`recv_depth`](Config::recv_depth) receives posted, less one for each
/// message that was not read yet. When none is left, the peer's device tries again until there is.
///
/// # Cancelling
/// Any future can be dropped at any time.
///
/// | Dropping | Means |
/// |---|---|
/// | a request that still waits | It is never sent, and its memory is dropped. |
/// | a request that the device has | It is carried out, and its memory is dropped afterwards. |
/// | [`recv`](Self::recv) | Nothing: the message goes to the next call. |
/// | a [`Loan`] | The peer can still use the range, until it gives it back. |
/// | [`close`](Self::close), or the last clone | The connection closes in the background. |
///
/// # The end
/// When either side disconnects or a request fails, the connection is over. Every call that waits,
/// and every later one, gets the same reason: [`Disconnected`](crate::ErrorKind::Disconnected),
/// [`Closed`](crate::ErrorKind::Closed), [`TimedOut`](crate::ErrorKind::TimedOut), or the
/// [`Completion`](crate::ErrorKind::Completion) that failed. Messages that had arrived can still be
/// read first.
#[derive(Clone)]
pub struct Connection(Arc<OwnedLink<Messages>>);

/// Gives the memory back, with success or with failure.
macro_rules! request {
    ($memory:ident) => {
        impl Future<Output = Result<$memory::Returned, Failed<$memory::Returned>>> + Send
    };
}

impl Connection {
    /// Connects by the handshake of [`Qp::connect`](crate::Qp::connect), over a stream such as a TCP
    /// connection. Both sides make one of these two calls, at the same time.
    ///
    /// The connection keeps `stream`, and takes its end for the peer's disconnect. So the peer must
    /// keep its end open, and write nothing more to it.
    ///
    /// # Errors
    /// As `Qp::connect`, or if the queue pair or its buffers cannot be made.
    pub async fn over<S>(driver: &Driver, stream: S, config: &Config) -> Result<Self>
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        Self::of(async { Messages::set_up(driver, config).await?.over(stream).await }.await)
    }

    /// Connects through rdma_cm to an address or a host name, with a port, and sends up to 56 bytes
    /// of `private_data` along. [`Driver::toward`] makes a driver on the right device.
    ///
    /// ```no_run
    /// # use qpair::service::*;
    /// # async fn client() -> qpair::Result<()> {
    /// let driver = Driver::toward("storage1:7471", std::time::Duration::from_secs(5)).await?;
    /// let connection = Connection::connect(&driver, "storage1:7471", b"", &Config::default()).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`Route::resolve`](crate::cm::Route::resolve) and
    /// [`Route::connect`](crate::cm::Route::connect), after each address of the host was tried.
    #[cfg(feature = "cm")]
    pub async fn connect(
        driver: &Driver,
        server: impl tokio::net::ToSocketAddrs,
        private_data: &[u8],
        config: &Config,
    ) -> Result<Self> {
        config.check()?;
        let connect = |route| async move {
            Messages::set_up(driver, config).await?.connect(route, private_data).await
        };
        Self::of(super::link::cm::try_routes(server, config.timeout, connect).await)
    }

    /// Accepts a request from a [`cm::Listener`](crate::cm::Listener), with up to 196 bytes of
    /// `private_data`. It waits for the peer, so call it in the client's own task.
    ///
    /// ```no_run
    /// # use qpair::service::*;
    /// # async fn server() -> qpair::Result<()> {
    /// let mut listener = qpair::cm::Listener::bind(([192, 0, 2, 1], 7471).into())?;
    /// let driver = Driver::new(&listener.open_device()?.alloc_pd()?)?;
    /// loop {
    ///     let incoming = listener.next().await?;
    ///     let driver = driver.clone();
    ///     tokio::spawn(async move {
    ///         let client = Connection::accept(&driver, incoming, b"", &Config::default()).await?;
    ///         while let Ok(message) = client.recv().await {
    ///             client.send(message.into_buffer()).await?;
    ///         }
    ///         Ok::<(), qpair::Error>(())
    ///     });
    /// }
    /// # }
    /// ```
    ///
    /// # Errors
    /// As [`Incoming::accept`](crate::cm::Incoming::accept). If the queue pair or its buffers
    /// cannot be made, the peer is rejected with that reason.
    #[cfg(feature = "cm")]
    pub async fn accept(
        driver: &Driver,
        incoming: crate::cm::Incoming,
        private_data: &[u8],
        config: &Config,
    ) -> Result<Self> {
        let setup = Messages::set_up(driver, config).await;
        Self::of(super::link::LinkSetup::accept(setup, incoming, private_data).await)
    }

    fn of(connected: Result<OwnedLink<Messages>>) -> Result<Self> {
        connected.map(|link| Self(link.into())).inspect_err(note_failure)
    }

    /// The next message. Each goes to one caller, and callers that wait are woken in turn.
    ///
    /// # Errors
    /// Why the connection is over, once every message that had arrived was read.
    #[inline]
    pub fn recv(&self) -> impl Future<Output = Result<Message>> + Send {
        NextMessage { link: &self.0, ticket: None }
    }

    /// Sends `memory` as one message, and ends when the peer's device has it.
    #[inline]
    pub fn send<M: Payload>(&self, memory: M) -> request!(M) {
        Perform::new(&self.0, || Errand::Send, memory)
    }

    /// A send whose receiver also gets `imm`.
    #[inline]
    pub fn send_with_imm<M: Payload>(&self, memory: M, imm: u32) -> request!(M) {
        Perform::new(&self.0, move || Errand::SendWithImm(imm), memory)
    }

    /// A send whose bytes tell the peer of `loan`. If it is refused, or dropped before the device
    /// has it, the peer will never give the range back. So the loan is revoked, unless another of
    /// these calls has announced it.
    ///
    /// # Errors
    /// Also [`InvalidArgument`](crate::ErrorKind::InvalidArgument) for a loan that has ended or is
    /// of another connection. Nothing is sent then, and that loan stays as it is.
    pub fn send_lending<'c, M: Payload>(&'c self, memory: M, loan: &'c Loan) -> request!(M) {
        Announce { send: Perform::new(&self.0, || Errand::Send, memory), loan }
    }

    /// A send that also gives back the range that the peer has [lent](Self::lend). Verbs have no
    /// form of it with immediate data.
    #[inline]
    pub fn send_with_invalidate<M: Payload>(&self, memory: M, lent: RemoteSlice) -> request!(M) {
        Perform::new(&self.0, move || Errand::SendWithInvalidate(lent), memory)
    }

    /// Writes `memory` to the start of `to`. The peer is not told.
    #[inline]
    pub fn write<M: Payload>(&self, memory: M, to: RemoteSlice) -> request!(M) {
        Perform::new(&self.0, move || Errand::Write(to), memory)
    }

    /// A write that the peer also receives, as an empty message with `imm`.
    #[inline]
    pub fn write_with_imm<M: Payload>(&self, memory: M, to: RemoteSlice, imm: u32) -> request!(M) {
        Perform::new(&self.0, move || Errand::WriteWithImm(to, imm), memory)
    }

    /// Fills the *length* of `memory` from the start of `from`. [`Buffer::sized_for`] gives a used
    /// buffer the length of the whole slice.
    #[inline]
    pub fn read<M: Payload + Writable>(&self, memory: M, from: RemoteSlice) -> request!(M) {
        Perform::new(&self.0, move || Errand::Read(from), memory)
    }

    /// Adds to the first word of `word`, and gives the value that it had. The device puts that into
    /// `scratch`, which needs a capacity of 8 bytes and comes back with that length.
    pub async fn fetch_add(
        &self,
        scratch: Buffer,
        word: RemoteSlice,
        add: u64,
    ) -> Result<(u64, Buffer), Failed<Buffer>> {
        self.atomic(Errand::FetchAdd(word, add), scratch).await
    }

    /// Replaces the first word of `word` with `new` if it equals `expected`, and gives the value
    /// that it had. `scratch` is as for [`fetch_add`](Self::fetch_add).
    pub async fn compare_swap(
        &self,
        scratch: Buffer,
        word: RemoteSlice,
        expected: u64,
        new: u64,
    ) -> Result<(u64, Buffer), Failed<Buffer>> {
        self.atomic(Errand::CompareSwap(word, expected, new), scratch).await
    }

    async fn atomic(
        &self,
        operation: Errand,
        mut scratch: Buffer,
    ) -> Result<(u64, Buffer), Failed<Buffer>> {
        // The post refuses a buffer that is too small, and says so.
        let len = scratch.len();
        let _ = scratch.set_len(size_of::<u64>());
        let as_given = |mut scratch: Buffer| scratch.set_len(len).ok().map(|()| scratch);
        let performed = Perform::new(&self.0, move || operation, scratch).await;
        let scratch = performed.map_err(|failed| failed.map(as_given))?;
        Ok((scratch.first_chunk().map_or(0, |old| u64::from_ne_bytes(*old)), scratch))
    }

    /// Lets this connection's peer alone use `range`, through a [`Window`](crate::Window). Send it
    /// the loan's [`remote`](Loan::remote) with [`send_lending`](Self::send_lending). [`Loan`] says
    /// how that ends.
    ///
    /// Register the region with [`Access::NONE`] if only loans shall reach it. A [`Buffer`] cannot
    /// be lent, since the peer could change it under a borrow.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on a device without windows, and
    /// [`LimitExceeded`](crate::ErrorKind::LimitExceeded) while 1,024 loans have not ended. The bind
    /// is refused like any request, as for a range of another protection domain.
    pub async fn lend(&self, range: Region<Exposed>, access: Access) -> Result<Loan> {
        self.lend_any(range, access).await
    }

    /// [`lend`](Self::lend) for any kind of region. [`ReadOnly`](crate::ReadOnly) memory is lent only
    /// for reading. A dma-buf is refused, because the kernel lets no window be bound to one.
    pub async fn lend_any<K: RegionKind>(&self, range: Region<K>, access: Access) -> Result<Loan> {
        let window = {
            let LinkState { queues, protocol } = &mut *self.0.lock();
            protocol.loans.window(queues)
        };
        let Some(window) = window else { return Err(self.closed().await) };
        let bind = Errand::Bind(K::into_memory(range.clone()), access);
        let bound = Perform::new(&self.0, move || bind, Memory::Window(window?)).await?;
        let Memory::Window(window) = bound else { unreachable!("a bind gives its window") };
        let remote = window.remote().expect("the bind succeeded");
        let id = {
            let LinkState { queues, protocol } = &mut *self.0.lock();
            (!queues.has_ended()).then(|| protocol.loans.insert(remote.key(), window, &range))
        };
        let Some(id) = id else { return Err(self.closed().await) };
        Ok(Loan { link: self.0.link().clone(), remote, id: id? })
    }

    /// Waits until no loan of this connection has any part of `range`, and so the peer cannot reach
    /// it. Await this before you use the range of a cancelled call again: that call's loan ends
    /// when the peer's late reply has arrived, or when the connection does.
    ///
    /// A peer that never replies keeps the range. To stop waiting for one, [`abort`](Self::abort).
    pub async fn reclaimed<K: RegionKind>(&self, range: &Region<K>) {
        let extent = loans::Extent::of(range);
        self.0.until_ready(|state| (!state.protocol.loans.covers(extent)).then_some(())).await;
    }

    /// How many loans have not ended.
    pub fn loans(&self) -> usize {
        self.0.lock().protocol.loans.count()
    }

    /// Refuses new requests, finishes all that have started, and then disconnects.
    ///
    /// Dropping the last clone does the same in the background, which the end of the runtime cuts
    /// short. So await this before the program exits.
    ///
    /// # Errors
    /// If a request was lost: the connection ended first, or the [timeout](Config::timeout) passed.
    pub async fn close(&self) -> Result<()> {
        self.0.close().await
    }

    /// Disconnects without finishing anything. Requests that have no result yet fail, and may have
    /// been carried out in full, in part or not at all.
    pub fn abort(&self) {
        self.0.abort("this side aborted the connection");
    }

    /// Waits until the connection is over and its queue pair is dropped, and gives the reason.
    pub async fn closed(&self) -> Error {
        self.0.settled().await
    }

    /// Its counts, and what it waits for.
    pub fn snapshot(&self) -> Snapshot {
        self.0.snapshot()
    }

    /// Our address, if rdma_cm or a tokio `TcpStream` made the connection.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.0.local_addr()
    }

    /// The peer's address, if rdma_cm or a tokio `TcpStream` made the connection.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.0.peer_addr()
    }

    /// What the peer sent along through rdma_cm, padded with zeros by the protocol.
    pub fn private_data(&self) -> &[u8] {
        &self.0.private_data
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({})", self.snapshot())
    }
}
