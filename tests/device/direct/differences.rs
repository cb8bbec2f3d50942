//! Every way in which the two back ends may differ. All else must be the same, byte for byte.
//!
//! A number that each side has of its own is replaced by its distance from the right one, so it is
//! still checked. Four differences are avoided, and not removed here:
//!
//! - libmlx5 counts a completion as consumed when it is fetched, and the direct back end when its
//!   result is given. So consumer indexes are compared only when the CQ is empty.
//! - At a RESET libmlx5 deletes the completions that were not polled, and their requests are
//!   `Discarded`. The direct back end gives their true results. So a CQ is emptied first.
//! - An unsignaled request before a page list that fails has its result at the first failed page
//!   with the direct back end, and at the last page with the verbs. Only its order among the results
//!   of other queues can differ. So that case is forged, on one queue alone.
//! - libmlx5 hides the completion that tells of a page fault on an SRQ, which only on-demand paging
//!   can cause. So that one is not forged.

use std::ops::Range;

use qpair::*;

use super::card::{Doorbell, SEGMENT, opcode, word_at};

/// The numbers that a queue pair does not share with its counterpart.
pub struct OwnNumbers {
    pub qp_num: u32,
    pub is_datagram: bool,
    /// The key that each of its windows had when it was made.
    pub first_keys: Vec<u32>,
}

impl OwnNumbers {
    /// Each side has its own windows. This gives which one it is, and how often its key has changed.
    pub fn window_key(&self, key: u32) -> u32 {
        let index = self.first_keys.iter().rposition(|first| first >> 8 == key >> 8);
        let index = index.unwrap_or_else(|| panic!("{key:#x} is the key of no window"));
        (index as u32) << 8 | key.wrapping_sub(self.first_keys[index]) & 0xff
    }

    /// Each side has its own queue pairs.
    pub fn remove_qp_num(&self, bytes: &mut [u8], at: usize) {
        (0..3).for_each(|index| bytes[at + index] ^= self.qp_num.to_be_bytes()[1 + index]);
    }

    /// `is_first` is for the first entry after a RESET.
    pub fn send_entry(&self, mut entry: Vec<u8>, is_first: bool) -> Vec<u8> {
        self.remove_qp_num(&mut entry, 4);
        if self.is_datagram {
            self.remove_qp_num(&mut entry, SEGMENT + 9);
            // On RoCE v2, libmlx5 gives each address handle a random UDP port in place of the LID.
            if entry[30] >= 0xc0 {
                entry[30..32].fill(0xff);
            }
        }
        // libmlx5 carries the small fence that follows a key's change through a RESET.
        if is_first {
            entry[11] &= !(1 << 5);
        }
        let key = word_at(&entry, 12);
        if matches!(entry[3], opcode::SEND_WITH_INVALIDATE | opcode::KEY_UPDATE) {
            entry[12..16].copy_from_slice(&self.window_key(key).to_be_bytes());
        }
        if is_bind(&entry) {
            self.remove_qp_num(&mut entry, 68);
            entry[71] = entry[71].wrapping_sub(key as u8);
        }
        for range in self.unwritten(&entry) {
            entry[range].fill(0);
        }
        entry
    }

    /// What libmlx5 leaves as an earlier entry had it, because the card does not read it.
    fn unwritten(&self, entry: &[u8]) -> Vec<Range<usize>> {
        let padding = self.inline_bytes(entry).map(|bytes| bytes.end..entry.len());
        match entry[3] {
            // The fields of the key's context that the entry's mask does not name.
            opcode::KEY_UPDATE if is_bind(entry) => vec![65..66, 67..68, 72..80, 96..128],
            opcode::KEY_UPDATE => vec![65..68, 72..128],
            // The value to compare with.
            opcode::FETCH_ADD => Vec::from_iter(Some(40..48)),
            _ => Vec::from_iter(padding),
        }
    }

    pub fn inline_bytes(&self, entry: &[u8]) -> Option<Range<usize>> {
        let at = match entry[3] {
            _ if self.is_datagram => 4 * SEGMENT,
            opcode::SEND | opcode::SEND_WITH_IMM | opcode::SEND_WITH_INVALIDATE => SEGMENT,
            opcode::WRITE | opcode::WRITE_WITH_IMM => 2 * SEGMENT,
            _ => return None,
        };
        let len = (at < entry.len()).then(|| word_at(entry, at))?.checked_sub(1 << 31)?;
        Some(at + 4..at + 4 + len as usize)
    }

    pub fn receive_entry(&self, mut entry: Vec<u8>) -> Vec<u8> {
        const END_OF_LIST: u32 = 0x100;
        // Neither side writes beyond the end of the list.
        let end = entry.chunks(SEGMENT).position(|piece| word_at(piece, 4) == END_OF_LIST);
        entry.truncate(end.map_or(usize::MAX, |index| (index + 1) * SEGMENT));
        // Each queue has its own memory for routing headers. `result` has what arrived there.
        if self.is_datagram {
            entry[4..SEGMENT].fill(0);
        }
        entry
    }

    /// libmlx5 44 links free entries in the order of their completions, and the direct back end in
    /// that of the ring. So the link is left out, and the entries are compared in their lists' order.
    pub fn srq_entry(&self, mut entry: Vec<u8>) -> Vec<u8> {
        let pieces = entry.split_off(SEGMENT);
        entry[2..4].fill(0);
        [entry, self.receive_entry(pieces)].concat()
    }

    /// All that a program can learn from it.
    pub fn result(&self, done: &Completion) -> String {
        let outcome = match done.result() {
            Ok(it) => {
                let key = it.invalidated_key().map(|key| self.window_key(key));
                format!("done {:?}", (it.byte_len(), it.imm(), it.is_write(), key))
            }
            Err(it) => format!("{:?} {:?}", it.status(), (it.vendor_error(), it.pages_done())),
        };
        let sender = format!("{:?}", done.sender());
        let sender = sender.replace(&format!("qp_num: {},", self.qp_num), "itself,");
        format!("{outcome}: {} {} from {sender}", done.kind(), done.tag())
    }
}

pub fn is_bind(entry: &[u8]) -> bool {
    entry[3] == opcode::KEY_UPDATE && entry.len() > 8 * SEGMENT
}

/// Each side has its own CQs. The strict card checks the number, and the record against the rest.
pub fn arming(doorbell: &Doorbell) -> Vec<u8> {
    doorbell.bytes()[..4].to_vec()
}

/// The direct back end has the registers of thread domains, and libmlx5 may have left its own at
/// either half. The strict card checks the register, so this gives only whether the half changed.
pub fn half(doorbell: &Doorbell, last_offset: Option<u32>) -> bool {
    last_offset != Some(doorbell.offset)
}
