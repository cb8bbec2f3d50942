//! Accepting streams through rdma_cm.

use std::fmt;
use std::future::{poll_fn, ready};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::net::ToSocketAddrs;
use tokio::time::sleep;

use super::Stream;
use super::backlog::{Arrivals, Backlog, PAUSE, Unaccepted};
use super::streaming::{self, Streaming};
use crate::cm::{self, Incoming};
use crate::service::driver::{current_runtime, is_shortage};
use crate::service::link::LinkSetup;
use crate::service::link::cm::reject;
use crate::service::{Config, Driver, ListenerSnapshot, shielded};
use crate::{Error, ErrorKind, Result};

/// Accepts [`Stream`]s, as a `TcpListener` does.
///
/// A task of its own connects up to 64 clients ahead of [`accept`](Self::accept), all at once.
/// Up to 256 slow or silent ones hold up no other, and beyond that the oldest are dropped.
/// The streams on each local address share a [`Driver`].
/// Dropping the listener resets the clients that were not accepted yet.
///
/// ```no_run
/// # async fn serve() -> std::io::Result<()> {
/// let mut listener = qpair::service::Listener::bind("0.0.0.0:7471").await?;
/// loop {
///     let (stream, _peer) = listener.accept().await?;
///     let (mut reader, mut writer) = stream.into_split();
///     tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
/// }
/// # }
/// ```
pub struct Listener {
    local: SocketAddr,
    pub(in crate::service) backlog: Backlog<Stream>,
}

/// What a server decides about a client, in [`Listener::bind_admitting`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Admission {
    /// Connect it, on a driver of the listener's.
    Accept,
    /// Connect it on this driver, which must be on the [device](Incoming::device_name) of its request.
    AcceptOn(Driver),
    /// Reject it. It gets the first 148 bytes of this reason.
    Refuse(String),
}

impl Listener {
    /// Listens on an address or a host name, with a port: on every device for an unspecified
    /// address, and on any port for 0.
    ///
    /// # Errors
    /// As [`cm::Listener::bind`], after each address of the host was tried.
    pub async fn bind(local: impl ToSocketAddrs) -> Result<Self> {
        Self::bind_with(local, &Config::default()).await
    }

    /// [`bind`](Self::bind) with settings for its streams.
    pub async fn bind_with(local: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        Self::bind_admitting(local, config, |_| Admission::Accept).await
    }

    /// [`bind_with`](Self::bind_with), where `decide` sees each request before any memory is spent
    /// on it. It runs in the listener's task, so it must not block. If it panics, that client is
    /// refused.
    ///
    /// ```no_run
    /// # use qpair::service::*;
    /// # async fn serve(pd: qpair::Pd) -> qpair::Result<()> {
    /// // Four drivers can poll on four cores.
    /// let drivers = (0..4).map(|_| Driver::new(&pd)).collect::<Result<Vec<_>, _>>()?;
    /// let mut turns = drivers.into_iter().cycle();
    /// let listener = Listener::bind_admitting("192.0.2.1:7471", &Config::default(), move |request| {
    ///     match request.peer_addr().is_ipv4() {
    ///         true => Admission::AcceptOn(turns.next().unwrap()),
    ///         false => Admission::Refuse("use IPv4".into()),
    ///     }
    /// })
    /// .await?;
    /// # Ok(()) }
    /// ```
    pub async fn bind_admitting(
        local: impl ToSocketAddrs,
        config: &Config,
        decide: impl FnMut(&Incoming) -> Admission + Send + 'static,
    ) -> Result<Self> {
        let runtime = current_runtime()?;
        streaming::check(config)?;
        let addresses = crate::addresses::lookup_host(local, config.timeout).await?;
        let bind = |address: &SocketAddr| cm::Listener::bind(*address);
        let listener = bind(&addresses[0])
            .or_else(|error| addresses[1..].iter().find_map(|it| bind(it).ok()).ok_or(error))?;
        let local = listener.local_addr();
        let backlog =
            Backlog::start(&runtime, |arrivals| listen(listener, config.clone(), decide, arrivals));
        Ok(Self { local, backlog })
    }

    /// The next stream, and its peer's address. Cancelling loses none.
    ///
    /// A client that gives up or is no `Stream` is passed over. So is one for which this side lacks
    /// something, such as locked memory or descriptors: it is told why, and so are `tracing` and
    /// the [snapshot](Self::snapshot).
    ///
    /// # Errors
    /// Only where no client can get in: the device that it is bound to is
    /// [gone](ErrorKind::DeviceGone), the runtime has [shut down](ErrorKind::Closed), or the device
    /// refuses the settings.
    pub async fn accept(&mut self) -> Result<(Stream, SocketAddr)> {
        poll_fn(|context| self.poll_accept(context)).await
    }

    /// [`accept`](Self::accept), for a future or a stream of your own.
    pub fn poll_accept(&mut self, context: &mut Context<'_>) -> Poll<Result<(Stream, SocketAddr)>> {
        self.backlog.poll_accept(context)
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

async fn listen(
    mut listener: cm::Listener,
    config: Config,
    mut decide: impl FnMut(&Incoming) -> Admission,
    mut arrivals: Arrivals<Stream>,
) {
    // Until then, a setting beyond the device's limits is the program's to hear of.
    let mut has_set_up = false;
    loop {
        let place = arrivals.place().await;
        let incoming = match listener.next().await {
            Ok(incoming) => incoming,
            Err(error) if is_final(&error) => {
                arrivals.report(place, error);
                continue;
            }
            Err(error) => {
                arrivals.reception.pass_over(None, error);
                sleep(PAUSE).await;
                continue;
            }
        };
        let peer = incoming.peer_addr();
        let failed = || Admission::Refuse("the server has failed to decide on this client".into());
        let admission = shielded(|| decide(&incoming)).unwrap_or_else(failed);
        if !matches!(admission, Admission::Refuse(_)) {
            arrivals.turn().await;
        }
        let setup = loop {
            match set_up(&admission, &incoming, &config, &arrivals).await {
                Err(error) if is_shortage(&error) && arrivals.make_room().await => {}
                setup => break setup,
            }
        };
        let is_of_settings =
            |kind| [ErrorKind::InvalidArgument, ErrorKind::LimitExceeded].contains(&kind);
        match setup {
            Ok(setup) => {
                has_set_up = true;
                let limit = config.timeout;
                arrivals.admit(place, peer, |_| async move {
                    admit(setup.await, incoming, limit).await
                });
            }
            Err(error) => {
                reject(incoming, &error);
                if !has_set_up
                    && matches!(admission, Admission::Accept)
                    && is_of_settings(error.kind())
                {
                    arrivals.report(place, error.clone());
                }
                arrivals.reception.pass_over(Some(peer), error);
            }
        }
    }
}

/// As `cm::Listener::poll` has them.
fn is_final(error: &Error) -> bool {
    [ErrorKind::DeviceGone, ErrorKind::Forked, ErrorKind::PermissionDenied].contains(&error.kind())
}

/// What is left of a set-up for the client's own task, where a busy driver holds up nobody else.
type RestOfSetup = Pin<Box<dyn Future<Output = Result<LinkSetup<Streaming>>> + Send>>;

async fn set_up(
    admission: &Admission,
    incoming: &Incoming,
    config: &Config,
    arrivals: &Arrivals<Stream>,
) -> Result<RestOfSetup> {
    match admission {
        Admission::Refuse(reason) => Err(Error::new(ErrorKind::Rejected, reason)),
        Admission::AcceptOn(driver) => Ok(Box::pin(Streaming::allocate(driver.clone(), config)?)),
        Admission::Accept => {
            let open = || incoming.open_device();
            let on = |driver| Streaming::set_up(driver, config);
            let drivers = &arrivals.reception.drivers;
            let name = Some(incoming.device_name());
            let setup = drivers.set_up(incoming.local_addr(), name, open, on).await?;
            Ok(Box::pin(ready(Ok(setup))))
        }
    }
}

pub(super) async fn admit(
    setup: Result<LinkSetup<Streaming>>,
    incoming: Incoming,
    timeout: Duration,
) -> Result<Unaccepted<Stream>> {
    Stream::greet(LinkSetup::accept(setup, incoming, &[]).await?, timeout).await
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener(streams on {})", self.local)
    }
}
