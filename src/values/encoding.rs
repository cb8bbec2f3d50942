//! What the byte and text forms of endpoints and remote slices share. See `docs/formats.md`.

use std::fmt::{self, Display};

use crate::error::{Error, ErrorKind, Result};
use crate::values::text::{Quoted, is_noise};

pub(crate) fn malformed(what: &str, why: impl Display) -> Error {
    Error::new(ErrorKind::Malformed, format!("not a valid {what}: {why}"))
}

pub(crate) fn check_version(what: &str, found: u8, known: u8) -> Result<()> {
    if found > known {
        let message = format!(
            "the {what} has format version {found}, and this qpair reads up to {known}. Upgrade \
             this side"
        );
        return Err(Error::new(ErrorKind::NewerVersion, message));
    }
    if found == 0 { Err(malformed(what, "its format version is 0")) } else { Ok(()) }
}

/// Big-endian fields after a magic number and a version byte.
pub(crate) struct Fields<'b>(&'b [u8]);

impl<'b> Fields<'b> {
    /// Checks the header and that there are `len` bytes in all.
    pub fn open(
        what: &str,
        bytes: &'b [u8],
        magic: &[u8],
        version: u8,
        len: usize,
    ) -> Result<Self> {
        if bytes.iter().zip(magic).any(|(found, expected)| found != expected) {
            let magic = magic.escape_ascii();
            let found = bytes[..bytes.len().min(16)].escape_ascii();
            let why = format!("it does not start with \"{magic}\", but with \"{found}\"");
            return Err(malformed(what, why));
        }
        if let Some(&found) = bytes.get(magic.len()) {
            check_version(what, found, version)?;
        }
        if bytes.len() != len {
            let problem = match bytes.len() {
                0 => "empty or truncated",
                found if found < len => "truncated",
                _ => "too long",
            };
            let why = format!("it is {problem}, with {} bytes and not {len}", bytes.len());
            return Err(malformed(what, why));
        }
        Ok(Self(&bytes[magic.len() + 1..]))
    }

    pub fn take<const N: usize>(&mut self) -> [u8; N] {
        let (field, rest) = self.0.split_first_chunk().unwrap_or((&[0; N], &[]));
        self.0 = rest;
        *field
    }

    pub fn u8(&mut self) -> u8 {
        u8::from_be_bytes(self.take())
    }

    pub fn u16(&mut self) -> u16 {
        u16::from_be_bytes(self.take())
    }

    pub fn u32(&mut self) -> u32 {
        u32::from_be_bytes(self.take())
    }
}

pub(crate) fn write_text(f: &mut fmt::Formatter<'_>, prefix: &str, bytes: &[u8]) -> fmt::Result {
    write!(f, "{prefix}:")?;
    bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
}

/// Forgives what pasting does: case, blanks and line breaks anywhere, quotes, invisible marks.
pub(crate) fn read_text(what: &str, prefix: &str, text: &str) -> Result<Vec<u8>> {
    /// Far above any version's length, however it was wrapped and indented.
    const MAX_TEXT: usize = 1 << 16;
    if text.len() > MAX_TEXT {
        let why = format!("it is too long, with {} bytes that start {}", text.len(), Quoted(text));
        return Err(malformed(what, why));
    }
    let clean = text.replace(is_noise, "").to_ascii_lowercase();
    let Some(hex) = clean.strip_prefix(prefix).and_then(|rest| rest.strip_prefix(':')) else {
        let found = if clean.is_empty() { "is empty" } else { "is" };
        let why =
            format!("it does not start with \"{prefix}:\". The text {found}: {}", Quoted(text));
        return Err(malformed(what, why + stray_advice(text)));
    };
    let digit = |(at, c): (usize, char)| {
        c.to_digit(16).ok_or_else(|| {
            let c = c.escape_default();
            let advice = stray_advice(text);
            malformed(what, format!("'{c}' is no hex digit, after {at} that are{advice}"))
        })
    };
    let digits: Vec<u32> = hex.chars().enumerate().map(digit).collect::<Result<_>>()?;
    if digits.len() % 2 != 0 {
        return Err(malformed(what, "it is truncated, with an odd number of digits"));
    }
    Ok(digits.chunks_exact(2).map(|pair| (pair[0] * 16 + pair[1]) as u8).collect())
}

/// Names what a user cannot see in their own text.
fn stray_advice(text: &str) -> &'static str {
    match text.chars().find(|&c| !c.is_ascii_graphic() && !is_noise(c)) {
        Some('\u{1b}') => ". It has a terminal's colour codes in it; copy it without them",
        Some(_) => ". It has a character in it that is invisible or not ASCII; remove that",
        None => "",
    }
}

/// Serialises as the text form for people and as the byte form otherwise, so that serde has no
/// third format to keep compatible.
#[cfg(feature = "serde")]
macro_rules! serde_through_encoding {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if serializer.is_human_readable() {
                    serializer.collect_str(self)
                } else {
                    self.to_bytes()[..].serialize(serializer)
                }
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                let read = if from.is_human_readable() {
                    String::deserialize(from)?.parse()
                } else {
                    Self::from_bytes(&Vec::deserialize(from)?)
                };
                read.map_err(serde::de::Error::custom)
            }
        }
    };
}
#[cfg(feature = "serde")]
pub(crate) use serde_through_encoding;
