//! The messages on the TCP connection. Each is `cp`, a kind, a length of one byte, and a body.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use qpair::RemoteSlice;

use crate::failure::{Failure, Result};

const MAGIC: [u8; 2] = *b"cp";

#[derive(Debug)]
pub enum Message {
    /// The receiver's first: it has this many bytes already.
    Want(u64),
    /// The answer, which the queue pairs' handshake follows.
    Offer { size: u64, ring: RemoteSlice },
    /// The ring has the file up to this offset.
    Filled(u64),
    /// The receiver has the file up to this offset, so those slots are free.
    Taken(u64),
    /// Of the whole file, once all of it is taken.
    Checksum(u128),
    /// The receiver has checked the file and given it its name.
    Stored,
    /// Either side gives up for good.
    Abort(String),
}

impl Message {
    fn encode(&self) -> Vec<u8> {
        let (kind, mut body): (u8, Vec<u8>) = match self {
            Self::Want(offset) => (1, offset.to_be_bytes().into()),
            Self::Offer { size, ring } => (2, [&size.to_be_bytes()[..], &ring.to_bytes()].concat()),
            Self::Filled(offset) => (3, offset.to_be_bytes().into()),
            Self::Taken(offset) => (4, offset.to_be_bytes().into()),
            Self::Checksum(sum) => (5, sum.to_be_bytes().into()),
            Self::Stored => (6, Vec::new()),
            Self::Abort(reason) => (7, reason.as_bytes().into()),
        };
        body.truncate(u8::MAX.into());
        [&MAGIC[..], &[kind, body.len() as u8], &body].concat()
    }

    fn decode(kind: u8, body: &[u8]) -> Option<Self> {
        let offset = || body.try_into().ok().map(u64::from_be_bytes);
        Some(match kind {
            1 => Self::Want(offset()?),
            2 => {
                let (size, ring) = body.split_first_chunk()?;
                let ring: RemoteSlice = RemoteSlice::from_bytes(ring).ok()?;
                Self::Offer { size: u64::from_be_bytes(*size), ring }
            }
            3 => Self::Filled(offset()?),
            4 => Self::Taken(offset()?),
            5 => Self::Checksum(u128::from_be_bytes(body.try_into().ok()?)),
            6 => Self::Stored,
            // The text is the peer's, and ends up on a terminal.
            7 => Self::Abort(String::from_utf8_lossy(body).replace(char::is_control, " ")),
            _ => return None,
        })
    }

    pub fn unexpected(self) -> Failure {
        Failure::Fatal(format!("the peer broke the protocol with {self:?}"))
    }
}

pub struct Control(TcpStream);

impl Control {
    pub fn new(stream: TcpStream, timeout: Duration) -> Result<Self> {
        stream
            .set_nodelay(true)
            .and_then(|()| stream.set_read_timeout(Some(timeout)))
            .and_then(|()| stream.set_write_timeout(Some(timeout)))
            .map_err(Failure::stream)?;
        Ok(Self(stream))
    }

    pub fn stream(&self) -> &TcpStream {
        &self.0
    }

    pub fn send(&mut self, message: Message) -> Result<()> {
        self.0.write_all(&message.encode()).map_err(Failure::stream)
    }

    /// The next message. An `Abort` comes as a failure.
    pub fn receive(&mut self) -> Result<Message> {
        let foreign =
            || Failure::Fatal("the peer is not `copy`. Check its address and port".into());
        let mut header: [u8; 4] = [0; 4];
        self.0.read_exact(&mut header).map_err(Failure::stream)?;
        if header[..2] != MAGIC {
            return Err(foreign());
        }
        let mut body: Vec<u8> = vec![0; header[3].into()];
        self.0.read_exact(&mut body).map_err(Failure::stream)?;
        match Message::decode(header[2], &body).ok_or_else(foreign)? {
            Message::Abort(reason) => Err(Failure::Fatal(format!("the peer gave up: {reason}"))),
            message => Ok(message),
        }
    }

    /// Whether `receive` has something to say at once, be it a failure.
    pub fn has_news(&self) -> Result<bool> {
        self.0.set_nonblocking(true).map_err(Failure::stream)?;
        let peeked: io::Result<usize> = self.0.peek(&mut [0]);
        self.0.set_nonblocking(false).map_err(Failure::stream)?;
        Ok(!peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock))
    }

    /// Ends the connection. After a fatal failure it tells the peer, which need not wait for us.
    pub fn close(mut self, outcome: &Result<()>) {
        let Err(Failure::Fatal(reason)) = outcome else { return };
        if self.send(Message::Abort(reason.clone())).is_ok() {
            let _ = self.0.shutdown(Shutdown::Write);
            // Closing with unread bytes resets the connection, which could overtake the reason.
            let _ = io::copy(&mut (&self.0).take(4096), &mut io::sink());
        }
    }
}
