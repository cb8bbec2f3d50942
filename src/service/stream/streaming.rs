//! What a stream runs on its link: the flow, its posts, and the tasks that wait for it.

use std::io::{self, IoSlice};
use std::task::{Poll, Waker};

use tokio::io::ReadBuf;

use super::flow::{Flow, Outbound, buffers_needed};
use super::wire::{Hello, MAX_WINDOW, MIN_MESSAGE_SIZE, RESERVE, violation};
use crate::service::link::{Certainty, Farewell, LinkQueues, LinkSetup, Protocol, to_io_error};
use crate::service::wakers::Sleeper;
use crate::service::{Config, Driver, Snapshot};
use crate::{Buffer, Error, ErrorKind, Memory, Request, Result, Success};

const DEFAULT_MESSAGE_SIZE: usize = 16 << 10;

pub(in crate::service) struct Streaming {
    pub(super) flow: Flow<Buffer>,
    /// The peer broke the protocol, and nothing more of it is read.
    is_broken: bool,
    pub(super) reader: Sleeper,
    pub(super) writer: Sleeper,
}

/// Gives the size of its messages.
pub(in crate::service) fn check(config: &Config) -> Result<usize> {
    config.check()?;
    let size = config.message_size.unwrap_or(DEFAULT_MESSAGE_SIZE);
    let problem = if size < MIN_MESSAGE_SIZE {
        format!("a stream needs a `message_size` of at least {MIN_MESSAGE_SIZE}, not {size}")
    } else if config.recv_depth > MAX_WINDOW {
        format!("a stream's `recv_depth` is at most {MAX_WINDOW}, not {}", config.recv_depth)
    } else {
        return Ok(size);
    };
    Err(Error::new(ErrorKind::InvalidArgument, problem))
}

/// How much of a CQ one stream takes.
pub(in crate::service) fn cq_entries(config: &Config) -> u32 {
    config.send_depth.saturating_add(config.recv_depth).saturating_add(RESERVE)
}

impl Streaming {
    pub async fn set_up(driver: Driver, config: &Config) -> Result<LinkSetup<Self>> {
        Self::allocate(driver, config)?.await
    }

    /// The part of `set_up` that can meet a shortage. The rest waits for the driver's task.
    pub fn allocate(
        driver: Driver,
        config: &Config,
    ) -> Result<impl Future<Output = Result<LinkSetup<Self>>> + Send + use<>> {
        let size = check(config)?;
        let Config { recv_depth: window, send_depth, .. } = *config;
        let shape = config.qp.clone().send_depth(send_depth).recv_depth(window + RESERVE);
        let qp = driver.create_qp(shape, false)?;
        let pool = driver.alloc_pool(buffers_needed(window, send_depth), size)?;
        let hello = Hello { message_size: size as u32, window };
        let (flow, receives) = Flow::new(hello, send_depth, std::iter::from_fn(|| pool.take()));
        let streaming =
            Self { flow, is_broken: false, reader: Sleeper::Nobody, writer: Sleeper::Nobody };
        let config = config.clone();
        Ok(async move { LinkSetup::new(&driver, &config, qp, receives, streaming).await })
    }

    /// Pending where it would block. It leaves no waker.
    #[inline]
    pub(super) fn read(
        &mut self,
        queues: &mut LinkQueues,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.flow.read(into.remaining(), |bytes| into.put_slice(bytes)) > 0 {
            self.advance(queues);
        } else if into.remaining() > 0 && !self.flow.peer_has_ended() {
            return cut_short(queues);
        }
        Poll::Ready(Ok(()))
    }

    pub(super) fn peek(&self, queues: &LinkQueues, into: &mut [u8]) -> Poll<io::Result<usize>> {
        if !self.flow.is_readable() && !into.is_empty() {
            return cut_short(queues);
        }
        let mut into = ReadBuf::new(into);
        self.flow
            .unread()
            .for_each(|bytes| into.put_slice(&bytes[..bytes.len().min(into.remaining())]));
        Poll::Ready(Ok(into.filled().len()))
    }

    #[inline]
    pub(super) fn write(
        &mut self,
        queues: &mut LinkQueues,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if !self.flow.is_open() {
            let message = "this side has shut down the stream for writing";
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::BrokenPipe, message)));
        }
        let mut written = 0;
        if !queues.has_ended() {
            for piece in pieces {
                let taken = self.flow.write(piece);
                written += taken;
                if taken < piece.len() {
                    break;
                }
            }
            self.advance(queues);
        }
        if written == 0 && pieces.iter().any(|piece| !piece.is_empty()) {
            return failure(queues);
        }
        Poll::Ready(Ok(written))
    }

    /// Whether a write would give a result.
    pub(super) fn is_writable(&self, queues: &LinkQueues) -> bool {
        let has_room = self.flow.is_writable() && !queues.has_ended();
        has_room || !self.flow.is_open() || queues.is_settled()
    }

    pub(super) fn flush(&self, queues: &LinkQueues) -> Poll<io::Result<()>> {
        if self.flow.is_flushed() { Poll::Ready(Ok(())) } else { failure(queues) }
    }

    pub(super) fn shutdown(&mut self, queues: &mut LinkQueues) -> Poll<io::Result<()>> {
        self.close(queues);
        // A peer that has ended too may leave before it acknowledges our end, and misses nothing.
        let is_moot = queues.has_ended() && self.flow.peer_has_ended() && self.flow.is_flushed();
        if self.flow.has_delivered_end() || is_moot { Poll::Ready(Ok(())) } else { failure(queues) }
    }

    fn post_all(&mut self, queues: &mut LinkQueues) -> Result<()> {
        while let Some(outbound) = self.flow.next_post(queues.can_send()) {
            match outbound {
                Outbound::Receive(buffer) => queues.post_recv(buffer),
                Outbound::Hello(hello) => queues.post(Request::send(hello))?,
                Outbound::Message(header, data) => {
                    let memory = data.map_or(Memory::None, Memory::Buffer);
                    queues.post(Request::send_with_imm(memory, header.encode()))?;
                }
            }
        }
        Ok(())
    }
}

/// Pending, unless the link is settled.
#[inline]
fn failure<T>(queues: &LinkQueues) -> Poll<io::Result<T>> {
    queues.verdict().map_or(Poll::Pending, |reason| Poll::Ready(Err(to_io_error(reason))))
}

/// The same for a reader.
#[inline]
fn cut_short<T>(queues: &LinkQueues) -> Poll<io::Result<T>> {
    let what = "the stream ended without the peer's shutdown, so bytes may be missing";
    queues
        .verdict()
        .map_or(Poll::Pending, |reason| Poll::Ready(Err(to_io_error(reason.context(what)))))
}

/// Leaves `waker` with `sleeper`, if the `outcome` is still to come.
#[inline]
pub(super) fn or_sleep<T>(
    outcome: Poll<T>,
    sleeper: &mut Sleeper,
    queues: &mut LinkQueues,
    waker: &Waker,
) -> Poll<T> {
    if outcome.is_pending() {
        sleeper.remember(waker, &mut queues.deferred);
    }
    outcome
}

impl Protocol for Streaming {
    const IS_STREAM: bool = true;

    fn sent(&mut self, queues: &mut LinkQueues, memory: Memory, succeeded: bool) {
        // What failed stays in flight, so that no flush succeeds.
        if succeeded {
            self.flow.acknowledged(memory.into_buffer());
            self.writer.wake_once(&mut queues.deferred);
            queues.note_readiness();
            self.advance(queues);
        }
    }

    fn received(&mut self, queues: &mut LinkQueues, buffer: Buffer, success: Success, _: Memory) {
        if self.is_broken {
            return;
        }
        let accepted = match success.is_write() {
            true => Err(violation("it used a write in place of a send")),
            false => self.flow.received(buffer, success.imm()),
        };
        if let Err(error) = accepted {
            self.is_broken = true;
            queues.end(error, Certainty::Certain);
        }
        if self.flow.is_readable() {
            self.reader.wake_once(&mut queues.deferred);
        }
        queues.note_readiness();
        self.advance(queues);
    }

    #[inline]
    fn advance(&mut self, queues: &mut LinkQueues) {
        if let Some(Err(error)) = queues.is_running().then(|| self.post_all(queues)) {
            queues.end(error, Certainty::Vague);
        }
    }

    /// Unless the peer has ended, our end waits for `close`: data may have arrived that the driver
    /// has not polled yet, and that would be thrown away behind a clean end.
    fn abandon(&mut self, _: &mut LinkQueues) {
        self.flow.abandon();
        if self.flow.peer_has_ended() {
            self.flow.end();
        }
    }

    fn close(&mut self, queues: &mut LinkQueues) {
        self.flow.end();
        queues.note_readiness();
        self.advance(queues);
    }

    fn farewell(&self) -> Farewell {
        self.flow.farewell()
    }

    fn settle(&mut self, queues: &mut LinkQueues) {
        self.reader.wake_once(&mut queues.deferred);
        self.writer.wake_once(&mut queues.deferred);
    }

    fn describe(&self, _: &LinkQueues, snapshot: &mut Snapshot) {
        self.flow.describe(snapshot);
    }
}
