//! The readers of a CQ, by ring index.
#![allow(unsafe_code)]

use std::mem;
use std::sync::Arc;

use super::Reader;
use crate::cq::fetched::ring_name_of;
use crate::cq::ledger::INDEX_SHIFT;
use crate::ring::Books;
use crate::sys::ibv_wc;

pub(in crate::cq) struct Readers {
    /// Never empty. Their number is a power of two.
    readers: Vec<Reader>,
    /// The offset of the last, in bytes.
    mask: u32,
    open: usize,
    /// A ring without slots, for vacant readers.
    nowhere: Arc<Books>,
}

fn vacant(nowhere: &Books) -> Reader {
    Reader { at: nowhere.ring.start(u32::MAX), open: None }
}

impl Readers {
    pub fn new() -> Self {
        let nowhere = Books::closed();
        Self { readers: vec![vacant(&nowhere)], mask: 0, open: 0, nowhere }
    }

    pub fn are_all_vacant(&self) -> bool {
        self.open == 0
    }

    /// The only reader that can have this name. It may be vacant, or that of another ring.
    #[inline(always)]
    pub(super) fn candidate(&mut self, ring_name: u32) -> &mut Reader {
        const { assert!(size_of::<Reader>() == 1 << INDEX_SHIFT) };
        // SAFETY: the mask leaves a multiple of a reader's size, up to the offset of the last.
        unsafe { &mut *self.readers.as_mut_ptr().byte_add((ring_name & self.mask) as usize) }
    }

    pub(super) fn has_ring_of(&mut self, wc: &ibv_wc) -> bool {
        self.candidate(ring_name_of(wc)).open.as_ref().is_some_and(|ring| ring.is_named_by(wc))
    }

    pub(super) fn open(&mut self, index: usize, reader: Reader) {
        if index >= self.readers.len() {
            self.readers.resize_with((index + 1).next_power_of_two(), || vacant(&self.nowhere));
            self.mask = (self.readers.len() as u32 - 1) << INDEX_SHIFT;
        }
        self.readers[index] = reader;
        self.open += 1;
    }

    /// Gives up the reader at `index`, if it is that of the tie `serial`.
    pub(super) fn close(&mut self, index: usize, serial: u64) -> Option<Reader> {
        let reader = self.readers.get_mut(index)?;
        reader.open.as_ref().filter(|ring| ring.source.serial == serial)?;
        self.open -= 1;
        Some(mem::replace(reader, vacant(&self.nowhere)))
    }
}
