//! Random programs, run in step on a `Stream` and on tokio's `TcpStream`. `QPAIR_SEED` chooses
//! them, and `QPAIR_TCP_PROGRAMS` says how many.
//!
//! Wherever TCP delivers bytes or reports a loss, so must we. There is one licence, which
//! `docs/tokio.md` states: TCP's buffers are larger. So a write may take less, and a stream that
//! leaves with bytes which its peer had no room for may lose those, and must then report it.

use std::io;
use std::pin::pin;

use qpair::service::{Snapshot, Wait};
use tokio::io::AsyncWrite;
use tokio::net::{TcpListener, TcpStream};

use super::cancelling::Dice;
use super::*;

type Reader = Box<dyn AsyncRead + Unpin>;
type Writer = Box<dyn AsyncWrite + Unpin>;

/// One end of both connections.
struct Side {
    /// `None` once it has left.
    ends: Option<(Stream, TcpStream)>,
    qp_num: u32,
    written: usize,
    read: usize,
    has_shut_down: bool,
    /// It left with bytes that were not at the peer yet, as they would be on TCP.
    left_early: bool,
    tcp_has_failed: bool,
}

struct Program {
    site: Site,
    sides: [Side; 2],
    data: Vec<u8>,
    /// What was done, for a failure's message.
    log: Vec<String>,
    seen: Seen,
}

/// So that a change to the dice cannot leave the test empty.
#[derive(Debug, Default)]
struct Seen {
    clean_ends: u32,
    resets: u32,
    failed_writes: u32,
    cancelled_writes: u32,
}

/// Up to `len` bytes, and whether the end or an error came first.
async fn read_up_to(from: &mut (impl AsyncRead + Unpin), len: usize) -> (Vec<u8>, io::Result<()>) {
    read_until_over(from.take(len as u64)).await
}

impl Program {
    async fn new(site: &Site, dice: &mut Dice, seen: Seen) -> Self {
        let mut shape = || {
            let config = without_rnr().message_size(64 + dice.below(400));
            config.send_depth(1 + dice.below(6) as u32).recv_depth(1 + dice.below(8) as u32)
        };
        let (a, b) = site.streams(&shape(), &shape()).await;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let sides = [(a, client), (b, listener.accept().await.unwrap().0)].map(|(ours, tcp)| {
            tcp.set_nodelay(true).unwrap();
            Side {
                qp_num: ours.snapshot().qp_num,
                ends: Some((ours, tcp)),
                written: 0,
                read: 0,
                has_shut_down: false,
                left_early: false,
                tcp_has_failed: false,
            }
        });
        Self { site: site.clone(), sides, data: pattern(1 << 17), log: Vec::new(), seen }
    }

    fn snapshots(&self) -> [Option<Snapshot>; 2] {
        let all = self.site.driver.snapshot().connections;
        self.sides.each_ref().map(|side| all.iter().rfind(|it| it.qp_num == side.qp_num).cloned())
    }

    /// TCP on loopback has done all that it can when a call returns. This waits until we have.
    async fn settle(&self) {
        until(|| match self.snapshots().map(|it| it.filter(|it| it.ended.is_none())) {
            [None, None] => true,
            [Some(a), Some(b)] => [(&a, &b), (&b, &a)].iter().all(|(end, peer)| {
                let is_held_up = matches!(end.waits_for[..], [Wait::Credit, ..] | [Wait::PeersEnd]);
                end.in_flight == 0 && end.sent == peer.received && (!end.is_closing || is_held_up)
            }),
            _ => false,
        })
        .await;
    }

    fn parts(&mut self, who: usize) -> (&mut Side, &Side, &[u8], &mut Seen) {
        let [a, b] = &mut self.sides;
        let (side, peer) = if who == 0 { (a, b) } else { (b, a) };
        (side, peer, &self.data, &mut self.seen)
    }

    async fn write(&mut self, who: usize, len: usize) {
        let (side, peer, data, seen) = self.parts(who);
        let Some((ours, tcp)) = &mut side.ends else { return };
        let bytes = &data[side.written..][..len];
        let outcome = match ours.snapshot().ended {
            Some(_) => Poll::Ready(soon(ours.write(bytes)).await),
            None => poll_once(pin!(tokio::task::unconstrained(ours.write(bytes)))).await,
        };
        match outcome {
            Poll::Pending => {
                assert!(side.written > peer.read, "it waits with nothing unread");
                seen.cancelled_writes += 1;
            }
            Poll::Ready(Ok(taken)) => {
                side.written += taken;
                if soon(tcp.write_all(&bytes[..taken])).await.is_err() {
                    // Then the read must tell.
                    assert!(peer.left_early, "only TCP has refused the write");
                    side.tcp_has_failed = true;
                }
            }
            Poll::Ready(Err(error)) => {
                assert!(side.has_shut_down || peer.ends.is_none(), "{error}");
                seen.failed_writes += u32::from(!side.has_shut_down);
            }
        }
    }

    async fn read(&mut self, who: usize, len: usize) {
        let (side, peer, data, seen) = self.parts(who);
        let Some((ours, tcp)) = &mut side.ends else { return };
        let is_to_end = peer.has_shut_down || peer.ends.is_none();
        let len = if is_to_end { len } else { len.min(peer.written - side.read) };
        if len == 0 {
            assert!(poll_once(pin!(ours.read_u8())).await.is_pending());
            return assert!(poll_once(pin!(tcp.read_u8())).await.is_pending());
        }
        let (bytes, outcome) = read_up_to(ours, len).await;
        let (tcp_bytes, tcp_outcome) = read_up_to(tcp, len).await;
        assert!(bytes == data[side.read..][..bytes.len()]);
        side.read += bytes.len();
        // TCP reports a reset only once, and then reads as if at the end.
        side.tcp_has_failed |= tcp_outcome.is_err();

        if let Err(error) = &outcome {
            assert_eq!(error.kind(), io::ErrorKind::ConnectionReset, "{error}");
            assert!(side.tcp_has_failed || peer.left_early, "only we report a loss: {error}");
            seen.resets += 1;
        } else if bytes.len() < len {
            assert!(tcp_outcome.is_ok(), "only TCP reports a loss: {tcp_outcome:?}");
            assert_eq!(side.read, peer.written, "a clean end, with bytes missing");
            seen.clean_ends += 1;
        }
        assert!(bytes.len() >= tcp_bytes.len() || (peer.left_early && outcome.is_err()));
    }

    /// Either is cancelled if it has to wait. A shutdown still takes effect then.
    async fn flush(&mut self, who: usize, shuts_down: bool) {
        let (side, peer, ..) = self.parts(who);
        let Some((ours, tcp)) = &mut side.ends else { return };
        let outcome = if shuts_down {
            side.has_shut_down = true;
            let _ = tcp.shutdown().await;
            poll_once(pin!(ours.shutdown())).await
        } else {
            poll_once(pin!(ours.flush())).await
        };
        assert!(!matches!(outcome, Poll::Ready(Err(_))) || peer.ends.is_none(), "{outcome:?}");
    }

    async fn leave(&mut self, who: usize, how: usize) {
        let (side, peer, ..) = self.parts(who);
        let Some((ours, tcp)) = side.ends.take() else { return };
        side.left_early = ours.snapshot().queued.bytes > 0;
        if side.read < peer.written {
            let _ = soon(tcp.peek(&mut [0])).await;
        }
        match how {
            0 => {
                ours.abort();
                tcp.set_zero_linger().unwrap();
            }
            // The writing half goes first, and shuts down.
            1 => {
                let (reader, writer) = ours.into_split();
                let (tcp_reader, tcp_writer) = tcp.into_split();
                drop::<[Writer; 2]>([Box::new(writer), Box::new(tcp_writer)]);
                self.settle().await;
                drop::<[Reader; 2]>([Box::new(reader), Box::new(tcp_reader)]);
            }
            _ => {}
        }
    }

    async fn step(&mut self, who: usize, what: usize, size: usize) {
        self.log.push(format!("side {who} does {what} with {size}"));
        match what {
            0..12 => self.write(who, size).await,
            12..24 => self.read(who, size).await,
            24..26 => self.flush(who, false).await,
            26 => self.flush(who, true).await,
            27 => sleep(Duration::from_micros(size as u64)).await,
            _ => self.leave(who, size % 4).await,
        }
        self.settle().await;
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{:#?}\n{:#?}", self.log, self.snapshots());
        }
    }
}

#[tokio::test]
async fn a_stream_delivers_and_reports_what_tcp_does() {
    needs!(Rc);
    let site = Site::new();
    let mut dice = Dice::new();
    let mut seen = Seen::default();
    for _ in 0..setting("QPAIR_TCP_PROGRAMS", 25) {
        let mut program = Program::new(&site, &mut dice, seen).await;
        for _ in 0..dice.below(30) {
            let size = [20, 600, 4000][dice.below(3)];
            program.step(dice.below(2), dice.below(30), 1 + dice.below(size)).await;
        }
        // One leaves, and the other reads all that it can.
        let first = dice.below(2);
        program.step(first, 29, dice.below(4)).await;
        program.step(1 - first, 12, 1 << 17).await;
        program.step(1 - first, 29, 2).await;
        until(|| site.driver.snapshot().connections.is_empty()).await;
        seen = std::mem::take(&mut program.seen);
    }
    let Seen { clean_ends, resets, failed_writes, cancelled_writes } = seen;
    assert!(![clean_ends, resets, failed_writes, cancelled_writes].contains(&0), "{seen:?}");
}
