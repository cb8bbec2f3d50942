//! Memory that a peer can write at any time.
//!
//! The CPU reaches it through aligned 64-bit atomics alone: racing accesses of other sizes would be
//! undefined behaviour between two threads, device or no device. The few bytes at either end that
//! share a word with someone else's memory are always reached as single atomic bytes.
#![allow(unsafe_code)]

use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, fence};

use super::region::Sealed;
use super::registration::Writers;
use super::source::Source;
use crate::device::Pd;
use crate::error::{Error, Refused, Result};
use crate::kinds::Access;
use crate::memory::{Allocation, Memory, MrConfig, Region, RegionKind};

const WORD: usize = size_of::<u64>();

/// The kind of a [`Region`] that peers, requests and threads may all write at once.
///
/// It lends no references, since the bytes could change under them: you copy in and out with
/// [`Region::write`] and [`Region::read`]. A copy that races with a write sees some mixture of old
/// and new bytes, so wait for a completion that says that the write is done. With
/// [relaxed ordering](MrConfig::relaxed_ordering) that is the only way to know.
#[derive(Debug)]
pub enum Exposed {}

impl RegionKind for Exposed {}

// SAFETY: safe code gets only copies and atomic words of it.
unsafe impl Sealed for Exposed {
    const WRITERS: Writers = Writers::Anybody;
    const NAME: &str = "Exposed";

    #[inline]
    fn into_memory(region: Region<Self>) -> Memory {
        Memory::Exposed(region)
    }

    fn from_memory(memory: Memory) -> Option<Region<Self>> {
        if let Memory::Exposed(region) = memory { Some(region) } else { None }
    }
}

impl Pd {
    /// Registers `memory` for peers to use as `access` says.
    ///
    /// With [`Access::NONE`] peers reach it only through a [`Window`](crate::Window).
    #[doc(alias = "ibv_reg_mr")]
    pub fn expose(
        &self,
        memory: Allocation,
        access: Access,
    ) -> Result<Region<Exposed>, Refused<Allocation, Error>> {
        self.expose_with(memory, MrConfig::default().access(access))
    }

    /// Like [`expose`](Self::expose), with options.
    pub fn expose_with(
        &self,
        memory: Allocation,
        config: MrConfig,
    ) -> Result<Region<Exposed>, Refused<Allocation, Error>> {
        Region::register(self, Source::of(memory), config)
    }
}

/// A range of bytes, as the atomics through which the CPU reaches it.
struct Cells<'r> {
    /// Those before the first whole word of the memory.
    before: &'r [AtomicU8],
    /// The words that cover the middle, which starts `skip` bytes into the first.
    words: &'r [AtomicU64],
    skip: usize,
    /// Those after the last whole word of the memory.
    after: &'r [AtomicU8],
}

impl Region<Exposed> {
    /// Copies the bytes at `offset` into `into`.
    ///
    /// # Errors
    /// If the range is out of bounds.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let Cells { before, words, skip, after } = self.cells(offset, into.len())?;
        let (front, into) = into.split_at_mut(before.len());
        let (into, back) = into.split_at_mut(into.len() - after.len());
        for (byte, cell) in front.iter_mut().zip(before).chain(back.iter_mut().zip(after)) {
            *byte = cell.load(Relaxed);
        }
        let (head, rest) = into.split_at_mut(head_len(skip, into.len()));
        let (first, words) = words.split_at(usize::from(!head.is_empty()));
        let load = |word: &AtomicU64| word.load(Relaxed).to_ne_bytes();
        if let [word] = first {
            head.copy_from_slice(&load(word)[skip..skip + head.len()]);
        }
        let mut whole = rest.chunks_exact_mut(WORD);
        for (chunk, word) in whole.by_ref().zip(words) {
            chunk.copy_from_slice(&load(word));
        }
        if let (tail @ [_, ..], [.., word]) = (whole.into_remainder(), words) {
            tail.copy_from_slice(&load(word)[..tail.len()]);
        }
        fence(Acquire);
        Ok(())
    }

    /// Copies `bytes` to `offset`.
    ///
    /// # Errors
    /// If the range is out of bounds.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let Cells { before, words, skip, after } = self.cells(offset, bytes.len())?;
        let (front, bytes) = bytes.split_at(before.len());
        let (bytes, back) = bytes.split_at(bytes.len() - after.len());
        let (head, rest) = bytes.split_at(head_len(skip, bytes.len()));
        let (first, words) = words.split_at(usize::from(!head.is_empty()));
        fence(Release);
        for (&byte, cell) in front.iter().zip(before).chain(back.iter().zip(after)) {
            cell.store(byte, Relaxed);
        }
        if let [word] = first {
            store_part(word, skip, head);
        }
        let mut whole = rest.chunks_exact(WORD);
        for (chunk, word) in whole.by_ref().zip(words) {
            word.store(u64::from_ne_bytes(chunk.try_into().unwrap_or_default()), Relaxed);
        }
        if let (tail @ [_, ..], [.., word]) = (whole.remainder(), words) {
            store_part(word, 0, tail);
        }
        Ok(())
    }

    /// A copy of all its bytes. For a large region, [`read`](Self::read) it in parts instead.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        // The whole region is in bounds.
        let _ = self.read(0, &mut bytes);
        bytes
    }

    /// Loads the word at `offset` in one piece, with acquire ordering.
    ///
    /// # Errors
    /// If it is out of bounds, or its address is no multiple of 8.
    pub fn load(&self, offset: usize) -> Result<u64> {
        Ok(self.word(offset)?.load(Acquire))
    }

    /// Stores the word at `offset` in one piece, with release ordering.
    ///
    /// On most devices a peer's atomic is not atomic against this store.
    ///
    /// # Errors
    /// As [`load`](Self::load).
    pub fn store(&self, offset: usize, value: u64) -> Result<()> {
        self.word(offset).map(|word| word.store(value, Release))
    }

    /// Its first byte. Writing through this must not race with a thread that uses the same
    /// aligned 8-byte word.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start()
    }

    /// The bytes, without a copy.
    ///
    /// # Safety
    /// While the slice lives, no peer, request or thread writes to this range, or to the rest of
    /// an aligned 8-byte word that it overlaps. That is trust in every peer that has the key.
    pub unsafe fn as_slice(&self) -> &[u8] {
        // SAFETY: the range is initialised and kept alive by `self`; the caller excludes writers.
        unsafe { slice::from_raw_parts(self.as_ptr(), self.len) }
    }

    /// The `N` words at `offset`, if they are in bounds and aligned.
    #[inline]
    pub(super) fn load_words<const N: usize>(&self, offset: usize) -> Option<[u64; N]> {
        let start = self.start().wrapping_add(offset).cast::<[AtomicU64; N]>();
        if offset.checked_add(N * WORD)? > self.len || !start.is_aligned() {
            return None;
        }
        // SAFETY: these are whole aligned words of the source, which `self` keeps alive. So `cells`
        // reaches them as atomic words too.
        Some(unsafe { &*start }.each_ref().map(|word| word.load(Relaxed)))
    }

    fn word(&self, offset: usize) -> Result<&AtomicU64> {
        match self.cells(offset, WORD)? {
            Cells { before: [], words: [word], skip: 0, after: [] } => Ok(word),
            _ => Err(Error::invalid(format!("the word at offset {offset} is not aligned to 8"))),
        }
    }

    #[inline]
    fn cells(&self, offset: usize, len: usize) -> Result<Cells<'_>> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(out_of_bounds(offset, len, self.len));
        }
        let source = &self.registration.source;
        let start = self.start().wrapping_add(offset);
        let base = source.start().addr();
        let end = start.addr() + len;
        let from = base.next_multiple_of(WORD).max(start.addr()).min(end);
        let to = ((base + source.len) / WORD * WORD).max(from).min(end);
        let skip = from % WORD;
        // SAFETY: the range lies in the source, which `self` keeps alive. `from..to` is its part
        // within the source's whole aligned words. So the source alone decides whether a byte is
        // reached by itself or in its word, and all safe access is through these atomics.
        unsafe {
            let bytes = |from, to| slice::from_raw_parts(start.with_addr(from).cast(), to - from);
            let words = match (to - from, start.with_addr(from - skip).cast()) {
                (0, _) => &[],
                (len, first) => slice::from_raw_parts(first, (skip + len).div_ceil(WORD)),
            };
            Ok(Cells { before: bytes(start.addr(), from), words, skip, after: bytes(to, end) })
        }
    }
}

#[cold]
fn out_of_bounds(offset: usize, len: usize, size: usize) -> Error {
    Error::invalid(format!("{len} bytes at offset {offset} are outside a region of {size} bytes"))
}

/// How many bytes of a range lie before its first word boundary.
fn head_len(skip: usize, len: usize) -> usize {
    ((WORD - skip) % WORD).min(len)
}

/// Replaces some bytes of a word, and loses no concurrent write to the others.
fn store_part(word: &AtomicU64, at: usize, bytes: &[u8]) {
    let _ = word.fetch_update(Relaxed, Relaxed, |old| {
        let mut new = old.to_ne_bytes();
        new[at..at + bytes.len()].copy_from_slice(bytes);
        Some(u64::from_ne_bytes(new))
    });
}
