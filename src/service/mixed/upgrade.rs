//! Moving a TCP connection to RDMA, if both ends can. `docs/stream.md` has the protocol.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::AnyStream;
use crate::service::driver::DriverCache;
use crate::service::link::{LinkSetup, hang_up};
use crate::service::stream::backlog::{Hurry, Unaccepted};
use crate::service::stream::streaming::Streaming;
use crate::service::{Config, Stream, event};
use crate::{Cause, Device, Error, ErrorKind, Result, Selector};

/// Its first byte starts no text, no TLS record and no HTTP/2 preface.
const MAGIC: &[u8; 4] = b"\x89qpu";
const VERSION: u8 = 1;
const MAX_REASON: usize = 1024;

/// Yes, or why not. The outer error is the TCP connection's.
type Answer<T = ()> = Result<Result<T>>;

/// One end of a TCP connection that has not decided yet.
pub(super) struct Upgrade<'a> {
    tcp: TcpStream,
    addresses: (SocketAddr, SocketAddr),
    drivers: &'a DriverCache,
    config: &'a Config,
    hurry: Hurry,
}

impl<'a> Upgrade<'a> {
    pub fn new(
        tcp: TcpStream,
        drivers: &'a DriverCache,
        config: &'a Config,
        hurry: Hurry,
    ) -> Result<Self> {
        tcp.set_nodelay(true).map_err(tcp_failed)?;
        let addresses =
            (tcp.local_addr().map_err(tcp_failed)?, tcp.peer_addr().map_err(tcp_failed)?);
        Ok(Self { tcp, addresses, drivers, config, hurry })
    }

    pub async fn offer(mut self) -> Result<Unaccepted<AnyStream>> {
        let ours = self.set_up().await;
        say(&mut self.tcp, ours.as_ref().err()).await?;
        let theirs = within(self.config, hear(&mut self.tcp)).await?;
        self.go_on(ours.and_then(|setup| theirs.map(|()| setup))).await
    }

    /// It spends no memory on a client that has not offered.
    pub async fn answer(mut self) -> Result<Unaccepted<AnyStream>> {
        let mut first = [0];
        within(self.config, async { self.tcp.peek(&mut first).await.map_err(tcp_failed) }).await?;
        if first[0] != MAGIC[0] {
            let why = "the peer is a plain TCP client, which made no offer to use RDMA";
            return self.go_on(Err(Error::new(ErrorKind::Unsupported, why))).await;
        }
        let theirs = within(self.config, hear(&mut self.tcp)).await?;
        let both = match theirs {
            Ok(()) => self.set_up().await,
            Err(why) => Err(why),
        };
        say(&mut self.tcp, both.as_ref().err()).await?;
        self.go_on(both).await
    }

    async fn set_up(&self) -> Result<LinkSetup<Streaming>> {
        let local = self.addresses.0;
        // On RoCE, the address that reaches the peer by TCP is the best guess. InfiniBand has none.
        let open = || {
            Device::open_with(&Selector::default().address(local.ip().to_canonical()))
                .or_else(|_| Device::open_default())
        };
        self.drivers
            .set_up(local, None, open, |driver| Streaming::set_up(driver, self.config))
            .await
    }

    async fn go_on(mut self, both: Result<LinkSetup<Streaming>>) -> Result<Unaccepted<AnyStream>> {
        let (hand_over, handed_over) = oneshot::channel();
        let tried = match both {
            Ok(setup) => self.try_rdma(setup, handed_over).await?,
            Err(why) => Err(why),
        };
        Ok(Unaccepted::new(match tried {
            Ok(stream) => {
                let _ = hand_over.send(self.tcp);
                AnyStream::Rdma(stream.claim())
            }
            Err(why) => {
                event!(info, peer = %self.addresses.1, reason = %why, "staying on TCP");
                keep_alive(&self.tcp, self.config).map_err(tcp_failed)?;
                AnyStream::Tcp { stream: self.tcp, why }
            }
        }))
    }

    /// Having a device does not mean reaching the peer's. So the streams' hellos try the path, and
    /// both ends say what came of it. Once it is `handed_over`, the socket tells when either leaves.
    async fn try_rdma(
        &mut self,
        setup: LinkSetup<Streaming>,
        handed_over: oneshot::Receiver<TcpStream>,
    ) -> Answer<Unaccepted<Stream>> {
        let established = match setup.shake_hands(&mut self.tcp, Some(self.addresses)).await {
            Ok(established) => established,
            Err(error) if leaves_tcp_in_step(&error) => return Ok(Err(error)),
            Err(error) => return Err(error),
        };
        let link = established.start(async {
            match handed_over.await {
                Ok(tcp) => hang_up(tcp).await,
                Err(_) => Error::new(ErrorKind::Closed, "the connection has not moved to RDMA"),
            }
        });
        let (mut reader, mut writer) = self.tcp.split();
        let (gave_up, has_given_up) = oneshot::channel();
        let theirs = async {
            let answer = within(self.config, hear(&mut reader)).await?;
            Ok(answer.inspect_err(|why| _ = gave_up.send(why.clone())))
        };
        let ours = async {
            // Half, so that a no reaches the peer before its own deadline.
            let greeted = tokio::select! {
                greeted = Stream::greet(link, self.config.timeout / 2) => {
                    // The peer's hello can arrive though ours has failed.
                    let alive = greeted.and_then(|it| it.get().snapshot().ended.map_or(Ok(it), Err));
                    alive.map_err(|error| error.context("RDMA does not get through"))
                }
                Ok(why) = has_given_up => Err(why),
                () = self.hurry.called_for() => {
                    let why = "RDMA had not got through when other clients needed the listener's room";
                    Err(Error::new(ErrorKind::TimedOut, why))
                }
            };
            say(&mut writer, greeted.as_ref().err()).await.map(|()| greeted)
        };
        let (ours, theirs) = tokio::try_join!(ours, theirs)?;
        Ok(ours.and_then(|stream| theirs.map(|()| stream)))
    }
}

/// Has the kernel probe a silent peer, as a stream does.
fn keep_alive(tcp: &TcpStream, config: &Config) -> io::Result<()> {
    /// Linux's default, after which it gives up.
    const PROBES: u32 = 9;
    if config.keepalive == Duration::MAX {
        return Ok(());
    }
    let within_limits = |time: Duration| Duration::from_secs(time.as_secs().clamp(1, 32_767));
    let settings = TcpKeepalive::new()
        .with_time(within_limits(config.keepalive))
        .with_interval(within_limits(config.timeout / PROBES));
    SockRef::from(tcp).set_tcp_keepalive(&settings)
}

/// Whether the handshake has ended with both verdicts read.
fn leaves_tcp_in_step(error: &Error) -> bool {
    let is_our_step = error.transition_cause().is_some_and(|cause| cause != Cause::Connection);
    is_our_step || error.kind() == ErrorKind::Rejected
}

async fn say(to: &mut (impl AsyncWrite + Unpin), refusal: Option<&Error>) -> Result<()> {
    let mut reason = refusal.map(Error::to_string).unwrap_or_default();
    while reason.len() > MAX_REASON {
        reason.pop();
    }
    let [high, low] = (reason.len() as u16).to_be_bytes();
    let word = [MAGIC, &[VERSION, refusal.is_none().into(), high, low], reason.as_bytes()].concat();
    to.write_all(&word).await.map_err(tcp_failed)
}

async fn hear(from: &mut (impl AsyncRead + Unpin)) -> Answer {
    let mut header = [0; 8];
    from.read_exact(&mut header).await.map_err(tcp_failed)?;
    // A later version keeps this header, and goes on in version 1 with a peer that has only that.
    let [.., is_yes, high, low] = header;
    let len = usize::from(u16::from_be_bytes([high, low]));
    if !header.starts_with(MAGIC) || len > MAX_REASON {
        let message = format!(
            "the peer does not negotiate the use of RDMA, and has sent \"{}\". Check that it is an \
             `AnyListener` or an `AnyStream`",
            header.escape_ascii()
        );
        return Err(Error::new(ErrorKind::Malformed, message));
    }
    let mut reason = vec![0; len];
    from.read_exact(&mut reason).await.map_err(tcp_failed)?;
    if is_yes == 1 {
        return Ok(Ok(()));
    }
    // The text is the peer's, and may end up on a terminal.
    let reason = String::from_utf8_lossy(&reason).replace(char::is_control, " ");
    Ok(Err(Error::new(ErrorKind::Rejected, format!("the peer cannot use RDMA: {reason}"))))
}

async fn within<T>(config: &Config, wait: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(config.timeout, wait).await.unwrap_or_else(|_| {
        let message = format!(
            "the peer did not say within {:?} whether it can use RDMA. Check that it is an \
             `AnyListener` or an `AnyStream`",
            config.timeout
        );
        Err(Error::new(ErrorKind::TimedOut, message))
    })
}

fn tcp_failed(error: io::Error) -> Error {
    let message = format!(
        "the TCP connection ended before both ends had chosen between TCP and RDMA ({error}). \
         Check that the peer is an `AnyListener` or an `AnyStream`"
    );
    Error::new(ErrorKind::PeerVanished, message)
}
