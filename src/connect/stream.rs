//! Connecting over a byte stream.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use super::TimedStream;
use super::handshake::{Duty, Introduction, StreamHandshake};
use crate::device::AddressHandle;
use crate::error::Result;
use crate::kinds::{Connected, Init, Is, Mode, QpState, Rtr, Rts, State, Transport, Ud};
use crate::qp::{Attrs, Core, Qp, Settings, Step, TransitionError};
use crate::values::{Endpoint, PathOptions};

impl<S: State, T: Transport, M: Mode> Qp<S, T, M> {
    /// Makes `local` the source address, if the port has a GID for it. Otherwise, and if you chose
    /// another source with a [`Selector`](crate::Selector) or [`Attrs::gid_index`], the source stays
    /// the best one that your choice allows.
    ///
    /// A host with several addresses on one port, such as an untagged one and one in a VLAN, cannot
    /// know which of them reaches the peer. The local address of a connection to that peer does.
    /// `connect_tcp` calls this by itself. Call it before `connect` on a stream that wraps a TCP
    /// connection, and before you read [`endpoint`](Self::endpoint) for an exchange of your own.
    ///
    /// The port number in `local` is ignored, and its scope is not. The preference lasts until the
    /// next RESET.
    pub fn prefer_source(&mut self, local: SocketAddr) -> Result<()>
    where
        S: Is<Init>,
    {
        self.core.addressing.prefer(local)
    }

    /// A port or a stream that fails here fails in the handshake too, which tells the peer.
    fn with_source_of(mut self, stream: &TcpStream) -> Self {
        let _ = stream.local_addr().map(|local| self.core.addressing.prefer(local));
        self
    }
}

impl<S: State, T: Connected, M: Mode> Qp<S, T, M> {
    /// Exchanges endpoints over `stream`, goes through RTR to RTS, and returns once the peer can
    /// receive too. Both sides make the same call. It reads nothing beyond the handshake, so you can
    /// go on using the stream.
    ///
    /// **It has no deadline of its own.** A read timeout on the stream limits only each single read,
    /// and starts again after every signal and every byte. To keep a deadline, use
    /// [`connect_tcp`](Self::connect_tcp), or pass a [`TimedStream`]. `connect_tcp` also knows the
    /// stream's local address; here you pass that to [`prefer_source`](Self::prefer_source) yourself.
    ///
    /// ```no_run
    /// # use qpair::*;
    /// # use std::{os::unix::net::UnixStream, time::Duration};
    /// # let device = Device::open_default()?;
    /// # let pd = device.alloc_pd()?;
    /// # let cq = device.create_cq(64)?;
    /// let socket = UnixStream::connect("/run/store.sock")?;
    ///
    /// let mut qp = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
    /// qp.post_recv(1, pd.alloc(4096)?)?;
    /// let qp: Qp<Rts> = qp.connect(TimedStream::unix(&socket, Duration::from_secs(5)))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If one of our two steps fails, the peer is told why, and if one of the peer's fails, we get
    /// [`Rejected`] with its reason. A stream that fails gives [`PeerVanished`], [`TimedOut`] or
    /// [`Io`], and one with other bytes in it gives [`Malformed`] or [`NewerVersion`].
    ///
    /// [`Rejected`]: crate::ErrorKind::Rejected
    /// [`PeerVanished`]: crate::ErrorKind::PeerVanished
    /// [`TimedOut`]: crate::ErrorKind::TimedOut
    /// [`Io`]: crate::ErrorKind::Io
    /// [`Malformed`]: crate::ErrorKind::Malformed
    /// [`NewerVersion`]: crate::ErrorKind::NewerVersion
    pub fn connect(self, stream: impl Read + Write) -> Result<Qp<Rts, T, M>, TransitionError<T, M>>
    where
        S: Is<Init>,
    {
        self.connect_with(stream, Attrs::new(), Attrs::new())
    }

    /// [`connect`](Self::connect) with attributes for both steps.
    ///
    /// The peer is told what it needs of them: the MTU, the PSN, the access flags, the responder
    /// depth and the traffic class. A side that sets no traffic class takes its peer's.
    pub fn connect_with(
        self,
        stream: impl Read + Write,
        to_rtr: Attrs<Init, Rtr, T>,
        to_rts: Attrs<Rtr, Rts, T>,
    ) -> Result<Qp<Rts, T, M>, TransitionError<T, M>>
    where
        S: Is<Init>,
    {
        let steps = ConnectingSteps { to_rtr: to_rtr.settings, to_rts: to_rts.settings };
        self.advance(|core| {
            let ours = steps.introduction(core);
            shake_hands(core, &ours, stream, |core, peer| steps.take(core, peer))
        })
    }

    /// [`connect`](Self::connect) with a deadline for the whole handshake. It leaves the stream's
    /// own timeouts as they were.
    ///
    /// Unless you chose a source address, it [prefers](Self::prefer_source) the stream's local one.
    pub fn connect_tcp(
        self,
        stream: &TcpStream,
        timeout: Duration,
    ) -> Result<Qp<Rts, T, M>, TransitionError<T, M>>
    where
        S: Is<Init>,
    {
        self.connect_tcp_with(stream, timeout, Attrs::new(), Attrs::new())
    }

    /// [`connect_tcp`](Self::connect_tcp) with attributes, as for
    /// [`connect_with`](Self::connect_with).
    pub fn connect_tcp_with(
        self,
        stream: &TcpStream,
        timeout: Duration,
        to_rtr: Attrs<Init, Rtr, T>,
        to_rts: Attrs<Rtr, Rts, T>,
    ) -> Result<Qp<Rts, T, M>, TransitionError<T, M>>
    where
        S: Is<Init>,
    {
        let timed = TimedStream::tcp(stream, timeout);
        self.with_source_of(stream).connect_with(timed, to_rtr, to_rts)
    }
}

/// A datagram queue pair in RTS, and an address handle for its peer.
type Introduced<T, M> = Result<(Qp<Rts, T, M>, AddressHandle), TransitionError<T, M>>;

/// One `impl` for all of `Connectionless` would clash with the one for `Connected`.
macro_rules! connectionless {
    ($T:ty) => {
        impl<S: State, M: Mode> Qp<S, $T, M> {
            /// Makes the same handshake as a connected queue pair's `connect`, and also gives an
            /// address handle for sending to the peer.
            ///
            /// It has no deadline of its own. To keep one, use `connect_tcp`, or pass a
            /// [`TimedStream`].
            pub fn connect(self, stream: impl Read + Write) -> Introduced<$T, M>
            where
                S: Is<Init>,
            {
                self.connect_with(stream, Attrs::new(), Attrs::new(), PathOptions::default())
            }

            /// `connect` with attributes for both steps, and options for the address handle's path.
            ///
            /// The peer is told the Q_Key, the P_Key and the traffic class. A side that sets no
            /// traffic class takes its peer's.
            pub fn connect_with(
                self,
                stream: impl Read + Write,
                to_rtr: Attrs<Init, Rtr, $T>,
                to_rts: Attrs<Rtr, Rts, $T>,
                path: PathOptions,
            ) -> Introduced<$T, M>
            where
                S: Is<Init>,
            {
                self.introduce(stream, to_rtr.settings, to_rts.settings, path)
            }

            /// `connect` with a deadline for the whole handshake. Unless you chose a source address,
            /// it [prefers](Self::prefer_source) the stream's local one.
            pub fn connect_tcp(self, stream: &TcpStream, timeout: Duration) -> Introduced<$T, M>
            where
                S: Is<Init>,
            {
                let path = PathOptions::default();
                self.connect_tcp_with(stream, timeout, Attrs::new(), Attrs::new(), path)
            }

            /// `connect_tcp` with attributes and path options, as for `connect_with`.
            pub fn connect_tcp_with(
                self,
                stream: &TcpStream,
                timeout: Duration,
                to_rtr: Attrs<Init, Rtr, $T>,
                to_rts: Attrs<Rtr, Rts, $T>,
                path: PathOptions,
            ) -> Introduced<$T, M>
            where
                S: Is<Init>,
            {
                let timed = TimedStream::tcp(stream, timeout);
                self.with_source_of(stream).connect_with(timed, to_rtr, to_rts, path)
            }
        }
    };
}

connectionless!(Ud);
#[cfg(feature = "efa")]
connectionless!(crate::kinds::Srd);

impl<S: State, T: Transport, M: Mode> Qp<S, T, M> {
    fn introduce(
        self,
        stream: impl Read + Write,
        to_rtr: Settings,
        to_rts: Settings,
        path: PathOptions,
    ) -> Introduced<T, M> {
        let mut core = self.core;
        let ours = introduction(&core, &to_rtr, &to_rts, path);
        let endpoint = ours.endpoint;
        let shaken = shake_hands(&mut core, &ours, stream, |core, peer| {
            let path = path.or_traffic_class(peer.traffic_class);
            // First, so that a peer that cannot be reached leaves the queue pair in INIT.
            let to = core.addressing.handle_between(endpoint, &peer.endpoint, path)?;
            core.attempt(QpState::Rtr, |core| core.plain_step(QpState::Rtr, &to_rtr))?;
            core.attempt(QpState::Rts, |core| core.enter_rts(QpState::Rtr, to_rts))?;
            Ok(to)
        });
        match shaken {
            Ok(to) => Ok((Qp::wrap(core), to)),
            Err(failure) => Err(TransitionError::new(failure, core)),
        }
    }
}

/// The attributes that take a connected queue pair from INIT to RTS.
pub(super) struct ConnectingSteps {
    pub to_rtr: Settings,
    pub to_rts: Settings,
}

impl ConnectingSteps {
    pub fn introduction(&self, core: &Core) -> Introduction {
        introduction(core, &self.to_rtr, &self.to_rts, self.to_rtr.path.unwrap_or_default())
    }

    pub fn take(self, core: &mut Core, peer: &Introduction) -> Step {
        let Self { mut to_rtr, to_rts } = self;
        to_rtr.path = Some(to_rtr.path.unwrap_or_default().or_traffic_class(peer.traffic_class));
        core.attempt(QpState::Rtr, |core| {
            let link = core.link_to(&peer.endpoint, &to_rtr)?;
            core.connect_to(link, to_rtr)
        })?;
        core.attempt(QpState::Rts, |core| core.enter_rts(QpState::Rtr, to_rts))
    }
}

/// Trades `ours` for the peer's hello, takes the `steps` with that, and trades their outcomes.
fn shake_hands<R>(
    core: &mut Core,
    ours: &Introduction,
    mut stream: impl Read + Write,
    steps: impl FnOnce(&mut Core, &Introduction) -> Step<R>,
) -> Step<R> {
    let (mut handshake, mut duty) = StreamHandshake::start(core.to_string(), ours);
    let mut steps = Some(steps);
    loop {
        duty = match duty {
            Duty::Write(bytes) => {
                handshake.written(stream.write_all(&bytes).and_then(|()| stream.flush()))
            }
            Duty::Read(most) => {
                let mut room = vec![0; most];
                match stream.read(&mut room) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => Duty::Read(most),
                    read => handshake.read(read.map(|len| &room[..len])),
                }
            }
            Duty::TakeSteps(peer) => {
                handshake.stepped(steps.take().expect("a peer says hello once")(core, &peer))
            }
            Duty::Finish(outcome) => return outcome,
        };
    }
}

/// Our endpoint as it will be after both steps. If an attribute is bad, its step says so, to the
/// peer too.
fn introduction(
    core: &Core,
    to_rtr: &Settings,
    to_rts: &Settings,
    path: PathOptions,
) -> Introduction {
    let now = core.prepare(to_rtr).map_or(core.addressing.endpoint(), |(_, endpoint)| endpoint);
    let endpoint = Endpoint {
        psn: to_rts.sq_psn.unwrap_or(now.psn),
        qkey: to_rts.qkey.unwrap_or(now.qkey),
        mtu: now.mtu.min(to_rtr.path_mtu.unwrap_or(now.mtu)),
        access: to_rts.access.unwrap_or(now.access),
        responder_depth: to_rtr.responder_depth.unwrap_or(now.responder_depth),
        ..now
    };
    Introduction { endpoint, traffic_class: path.chosen_traffic_class().unwrap_or(0) }
}
