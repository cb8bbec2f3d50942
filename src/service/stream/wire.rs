//! The stream's messages, as `docs/stream.md` lays them out.

use std::fmt::Display;

use crate::{Error, ErrorKind, Result};

const MAGIC: &[u8; 4] = b"qpbs";
const VERSION: u8 = 1;
/// Every receive has room for the hello of any version.
pub(super) const MIN_MESSAGE_SIZE: usize = 64;
/// What the immediate data has room for.
pub(super) const MAX_WINDOW: u32 = (1 << 24) - 1;
/// Receives beyond the window: for the hello, the end, and two messages of credit.
pub(super) const RESERVE: u32 = 4;

#[cold]
pub(super) fn violation(what: impl Display) -> Error {
    let message = format!("the peer broke the stream's protocol: {what}");
    Error::new(ErrorKind::Malformed, message)
}

/// What one side can receive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Hello {
    pub message_size: u32,
    /// How many data messages.
    pub window: u32,
}

impl Hello {
    pub fn encode(self) -> Vec<u8> {
        let Self { message_size, window } = self;
        [*MAGIC, [VERSION, 0, 0, 0], message_size.to_be_bytes(), window.to_be_bytes()].concat()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let Some([version, ..]) = bytes.strip_prefix(MAGIC) else {
            return Err(violation(
                "its first message is no hello. Check that it is a `Stream` too",
            ));
        };
        if *version > VERSION {
            let message = format!(
                "the peer's stream has version {version}, and this release of qpair knows only \
                 {VERSION}. Upgrade this side"
            );
            return Err(Error::new(ErrorKind::NewerVersion, message));
        }
        let word = |at: usize| Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
        match (*version, word(8), word(12)) {
            (VERSION, Some(message_size), Some(window @ 1..=MAX_WINDOW))
                if message_size as usize >= MIN_MESSAGE_SIZE =>
            {
                Ok(Self { message_size, window })
            }
            _ => Err(violation("its hello is cut short, or has a value out of range")),
        }
    }
}

/// The fewest credits that may be returned without data. Since no more than a window is ever
/// owed, at most two such messages are under way.
#[inline]
pub(super) fn least_credit(window: u32) -> u32 {
    window.div_ceil(2)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum MessageKind {
    Data = 1,
    Credit = 2,
    End = 3,
}

/// The immediate data of every message after the hello.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct MessageHeader {
    pub kind: MessageKind,
    pub credits: u32,
}

impl MessageHeader {
    #[inline]
    pub fn encode(self) -> u32 {
        (self.kind as u32) << 24 | self.credits
    }

    #[inline]
    pub fn decode(imm: Option<u32>, len: usize) -> Result<Self> {
        let imm = imm.ok_or_else(|| violation("a message has no immediate data"))?;
        let kind = match (imm >> 24, len) {
            (1, 1..) => MessageKind::Data,
            (2, 0) => MessageKind::Credit,
            (3, 0) => MessageKind::End,
            (kind, _) => return Err(violation(format_args!("{len} bytes came as kind {kind}"))),
        };
        Ok(Self { kind, credits: imm & MAX_WINDOW })
    }
}
