//! The handshake as a state machine: bytes and outcomes in, actions out. `docs/formats.md` has the
//! protocol, and `stream` and `tokio_stream` carry out the actions.

use std::io;

use crate::error::{Error, ErrorKind, Result};
use crate::kinds::Cause;
use crate::qp::{Failure, Step};
use crate::sys::Errno;
use crate::values::Endpoint;
use crate::values::encoding::{check_version, malformed};

const WHAT: &str = "qpair handshake";
const MAGIC: &[u8] = b"qphs";
const VERSION: u8 = 1;
const HEADER: usize = 8;
const MAX_BODY: usize = 2048;

const HELLO: u8 = 1;
const READY: u8 = 2;
const REFUSED: u8 = 3;

/// What each side tells the other first.
pub(super) struct Introduction {
    pub endpoint: Endpoint,
    /// 0 if that side chose none.
    pub traffic_class: u8,
}

impl Introduction {
    /// The endpoint's spare byte, which the first release sends as 0 and ignores.
    const CLASS_OFFSET: usize = 27;

    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = self.endpoint.to_bytes();
        bytes[Self::CLASS_OFFSET] = self.traffic_class;
        bytes
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ok(Self {
            endpoint: Endpoint::from_bytes(bytes)?,
            traffic_class: bytes[Self::CLASS_OFFSET],
        })
    }
}

/// What the caller must do next. Each names the method that takes its outcome.
pub(super) enum Duty<R> {
    /// Write all of it, and flush: `written`.
    Write(Vec<u8>),
    /// Read at most so many bytes: `read`.
    Read(usize),
    /// Take the queue pair to RTS toward this peer: `stepped`.
    TakeSteps(Introduction),
    Finish(Step<R>),
}

/// Two rounds, in each of which both sides write and then read: hellos, and then verdicts.
/// `R` is what the steps make.
pub(super) struct StreamHandshake<R> {
    /// The queue pair's, for errors.
    name: String,
    /// `None` in the first round.
    verdict: Option<Step<R>>,
    /// The peer's hello ended where it said, so a verdict can be told from it.
    is_in_step: bool,
    /// A peer that has closed already may have left its reason, so this waits for the read.
    failed_write: Option<Error>,
    frame: Vec<u8>,
}

impl<R> StreamHandshake<R> {
    pub fn start(name: String, ours: &Introduction) -> (Self, Duty<R>) {
        let handshake =
            Self { name, verdict: None, is_in_step: false, failed_write: None, frame: Vec::new() };
        (handshake, Duty::Write(frame(HELLO, &ours.to_bytes())))
    }

    pub fn written(&mut self, outcome: io::Result<()>) -> Duty<R> {
        // After a refusal of ours, reading only keeps the stream in step for another try.
        let is_futile = outcome.is_err() || !self.is_in_step;
        if let Some(refusal) = self.verdict.take_if(|verdict| verdict.is_err() && is_futile) {
            return Duty::Finish(refusal);
        }
        self.failed_write = outcome.err().map(stream_failed);
        Duty::Read(HEADER)
    }

    /// No bytes are the end of the stream.
    pub fn read(&mut self, outcome: io::Result<&[u8]>) -> Duty<R> {
        let expected = if self.verdict.is_none() { HELLO } else { READY };
        let missing = match outcome {
            Ok([]) => Err(stream_failed(io::ErrorKind::UnexpectedEof.into())),
            Err(error) => Err(stream_failed(error)),
            Ok(bytes) => {
                self.frame.extend_from_slice(bytes);
                count_missing(&self.frame, expected)
            }
        };
        let body = match missing {
            Ok(more @ 1..) => return Duty::Read(more),
            complete => complete.and_then(|_| body_of(std::mem::take(&mut self.frame))),
        };
        let body = body.and_then(|body| self.failed_write.take().map_or(Ok(body), Err));
        if let Some(verdict) = self.verdict.take() {
            // Our own failure is the one to report.
            let peers = body.map_err(|error| self.broken(error));
            return Duty::Finish(verdict.and_then(|made| peers.map(|_| made)));
        }
        self.is_in_step = body.is_ok();
        match body.and_then(|bytes| Introduction::from_bytes(&bytes)) {
            Ok(peer) => Duty::TakeSteps(peer),
            Err(error) => self.stepped(Err(self.broken(error))),
        }
    }

    pub fn stepped(&mut self, outcome: Step<R>) -> Duty<R> {
        match self.verdict.insert(outcome) {
            Ok(_) => Duty::Write(frame(READY, &[])),
            Err(failure) => {
                let mut reason = failure.error.to_string();
                while reason.len() > MAX_BODY {
                    reason.pop();
                }
                Duty::Write(frame(REFUSED, reason.as_bytes()))
            }
        }
    }

    fn broken(&self, error: Error) -> Failure {
        let error = error.context(format_args!("cannot connect {}", self.name));
        Failure { cause: Cause::Connection, error }
    }
}

fn frame(kind: u8, body: &[u8]) -> Vec<u8> {
    [MAGIC, &[VERSION, kind], &(body.len() as u16).to_be_bytes(), body].concat()
}

/// How many more bytes this `start` of a frame needs. It judges each field as it arrives, so that
/// a foreign peer need not send more to be found out.
fn count_missing(start: &[u8], expected: u8) -> Result<usize> {
    if let Some(at) = start.iter().zip(MAGIC).position(|(found, known)| found != known) {
        let why = format!(
            "the peer speaks another protocol, which starts with \"{}\". Check its address and port",
            start[..=at].escape_ascii()
        );
        return Err(malformed(WHAT, why));
    }
    start.get(4).map_or(Ok(()), |&version| check_version(WHAT, version, VERSION))?;
    if let Some(kind) = start.get(5).filter(|kind| ![expected, REFUSED].contains(kind)) {
        return Err(malformed(WHAT, format_args!("message {kind} came in place of {expected}")));
    }
    let Some(&[high, low]) = start.get(6..HEADER) else { return Ok(HEADER - start.len()) };
    let len = usize::from(u16::from_be_bytes([high, low]));
    if len > MAX_BODY {
        let why = format!("a message of {len} bytes is over the limit of {MAX_BODY}");
        return Err(malformed(WHAT, why));
    }
    Ok(HEADER + len - start.len())
}

fn body_of(mut frame: Vec<u8>) -> Result<Vec<u8>> {
    let body = frame.split_off(HEADER);
    if frame[5] != REFUSED {
        return Ok(body);
    }
    // The text is the peer's, and may end up on a terminal.
    let reason = String::from_utf8_lossy(&body).replace(char::is_control, " ");
    Err(Error::new(ErrorKind::Rejected, format!("the peer refused, saying: \"{reason}\"")))
}

fn stream_failed(error: io::Error) -> Error {
    use io::ErrorKind::{
        BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof, WouldBlock,
    };
    let (kind, what) = match error.kind() {
        UnexpectedEof | BrokenPipe | ConnectionReset | ConnectionAborted => {
            (ErrorKind::PeerVanished, "the peer closed the stream, and the handshake is truncated")
        }
        TimedOut | WouldBlock => (
            ErrorKind::TimedOut,
            "the peer's part of the handshake did not come in time. Check that it calls `connect` \
             too, and that the stream is a blocking one",
        ),
        _ => (ErrorKind::Io, "the stream failed"),
    };
    let message = match error.raw_os_error() {
        Some(errno) => format!("{what}: {}", Errno(errno)),
        None if kind == ErrorKind::Io => format!("{what}: {error}"),
        None => what.into(),
    };
    let failure = Error::new(kind, message);
    match error.raw_os_error() {
        Some(errno) => failure.with_errno(Errno(errno)),
        None => failure.with_source(error),
    }
}

#[cfg(test)]
mod tests;
