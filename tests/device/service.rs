//! The module `service`. Its rdma_cm tests use any free port.

mod cancelling;
#[cfg(feature = "cm")]
mod cm;
mod cost;
mod ending;
mod foreign;
#[cfg(all(feature = "cm", feature = "tonic"))]
mod grpc;
#[cfg(feature = "cm")]
mod listening;
mod loans;
mod losses;
mod mixed;
mod operating;
mod programs;
mod requests;
mod sharing;
mod sockets;
mod stream;
mod user_code;
mod versus_tcp;
mod waits;
mod wire_format;

use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use qpair::service::{Config, Connection, Driver, Stream};
use qpair::*;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use crate::support::*;

/// A stream's, for messages of 64 bytes and a window of 4.
const HELLO: &[u8; 16] = b"qpbs\x01\0\0\0\0\0\0\x40\0\0\0\x04";

/// A driver, on the runtime of the test.
#[derive(Clone)]
struct Site {
    pd: Pd,
    driver: Driver,
}

impl Site {
    fn new() -> Self {
        let pd = Device::open_default().unwrap().alloc_pd().unwrap();
        Self { driver: Driver::new(&pd).unwrap(), pd }
    }

    async fn pair(&self, a: &Config, b: &Config) -> (Connection, Connection) {
        let (here, there) = tokio::io::duplex(1024);
        let over = |end, config| Connection::over(&self.driver, end, config);
        tokio::try_join!(over(here, a), over(there, b)).unwrap()
    }

    async fn streams(&self, a: &Config, b: &Config) -> (Stream, Stream) {
        let (here, there) = tokio::io::duplex(1024);
        let over = |end, config| Stream::over(&self.driver, end, config);
        tokio::try_join!(over(here, a), over(there, b)).unwrap()
    }

    /// A stream whose peer has said hello with a window of 4, and knows nothing else.
    async fn stream_to_plain(&self, config: &Config) -> (Stream, Plain) {
        let (stream, peer) = self.greeted_with(HELLO, config).await;
        (stream.unwrap(), peer)
    }

    async fn greeted_with(&self, hello: &[u8], config: &Config) -> (Result<Stream>, Plain) {
        let (socket, peer) = Plain::start(16);
        let greet = async {
            let mut peer = peer.await.unwrap();
            peer.qp.post_send(0, hello).unwrap();
            peer
        };
        soon(async { tokio::join!(Stream::over(&self.driver, socket, config), greet) }).await
    }

    fn exposed(&self, len: usize, access: Access) -> Region<Exposed> {
        self.pd.expose(Allocation::new(len).unwrap(), access).unwrap()
    }
}

/// A peer that knows nothing of the module.
struct Plain {
    rig: Rig,
    qp: Qp<Rts>,
    socket: UnixStream,
}

impl Plain {
    /// Gives our end of a socket, and the peer once that has been connected over.
    fn start(receives: usize) -> (tokio::net::UnixStream, tokio::task::JoinHandle<Self>) {
        let (ours, socket) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let peer = tokio::task::spawn_blocking(move || {
            let rig = Rig::new();
            let mut qp = rig.init::<Rc>(QpConfig::default());
            let pool = rig.pd.alloc_pool(receives, 256).unwrap();
            std::iter::from_fn(|| pool.take()).for_each(|buffer| qp.post_recv(0, buffer).unwrap());
            Self { qp: qp.connect(&socket).unwrap(), rig, socket }
        });
        (tokio::net::UnixStream::from_std(ours).unwrap(), peer)
    }

    /// The immediate data and the bytes of the next message.
    async fn receive(&mut self) -> (Option<u32>, Vec<u8>) {
        loop {
            let done = soon(self.rig.cq.next()).await.unwrap();
            if done.kind() == RequestKind::Recv {
                return (done.result().unwrap().imm(), bytes(&done).to_vec());
            }
        }
    }
}

async fn soon<T>(future: impl Future<Output = T>) -> T {
    timeout(2 * PATIENCE, future).await.expect("it should have ended by now")
}

async fn assert_pending<T>(future: impl Future<Output = T>) {
    assert!(timeout(BRIEFLY, future).await.is_err(), "it should still wait");
}

async fn poll_once<F: Future + ?Sized>(mut future: Pin<&mut F>) -> Poll<F::Output> {
    std::future::poll_fn(|context| Poll::Ready(future.as_mut().poll(context))).await
}

/// Starts a request, and gives its future.
async fn started<F: Future>(future: F) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    // With a fresh budget, so that a receive's poll is not put off.
    tokio::task::yield_now().await;
    assert!(poll_once(future.as_mut()).await.is_pending());
    future
}

async fn until(condition: impl Fn() -> bool) {
    soon(async {
        while !condition() {
            sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
}

async fn assert_all_back(pool: &Pool) {
    until(|| pool.available() == pool.count()).await;
}

fn numbered(pool: &Pool, number: u64) -> Buffer {
    let mut buffer = pool.take().expect("the pool is large enough");
    buffer.set(&number.to_be_bytes()).unwrap();
    buffer
}

fn number(bytes: &[u8]) -> u64 {
    u64::from_be_bytes(bytes.try_into().unwrap())
}

/// With the clock stopped, a deadline passes as soon as the runtime is idle.
async fn skip(time: Duration) {
    tokio::time::pause();
    sleep(time).await;
    tokio::time::resume();
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// What a reader gets, and how that ends.
async fn read_until_over(mut from: impl AsyncRead + Unpin) -> (Vec<u8>, std::io::Result<()>) {
    let mut all = Vec::new();
    let outcome = soon(from.read_to_end(&mut all)).await;
    (all, outcome.map(drop))
}

async fn read_all(from: impl AsyncRead + Unpin) -> Vec<u8> {
    let (all, outcome) = read_until_over(from).await;
    outcome.unwrap();
    all
}

/// Gives what came before the reset.
async fn read_until_reset(from: impl AsyncRead + Unpin) -> Vec<u8> {
    let (all, outcome) = read_until_over(from).await;
    assert_eq!(outcome.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    all
}

/// For a peer whose receives run out: it is asked again at once.
fn eager() -> Config {
    let timer = RnrTimer::at_least(Duration::from_millis(1)).unwrap();
    Config::default().attrs(Attrs::new().min_rnr_timer(timer), Attrs::new())
}

/// The first send that finds no receive fails the connection.
fn without_rnr() -> Config {
    Config::default().attrs(Attrs::new(), Attrs::new().rnr_retry(RnrRetry::new(0).unwrap()))
}
