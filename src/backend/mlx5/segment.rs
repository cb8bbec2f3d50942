//! The 16-byte segments that queue entries are made of, and the ring of a send queue.

use crate::backend::{Binding, Destination, Piece, Remote};
use crate::kinds::Access;

pub(super) const SEGMENT: usize = 16;
/// A send entry starts at a block, and the card's counter counts blocks.
pub(super) const BLOCK: usize = 64;
pub(super) const SEGMENTS_PER_BLOCK: u32 = (BLOCK / SEGMENT) as u32;

/// In the card's byte order.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Segment(pub [u64; 2]);

#[inline(always)]
fn word(high: u32, low: u32) -> u64 {
    (u64::from(high) << 32 | u64::from(low)).to_be()
}

impl Segment {
    pub const ZERO: Self = Self([0; 2]);

    /// `mlx5_wqe_ctrl_seg`. `qp_and_size` has the QP number above the count of segments.
    #[inline(always)]
    pub fn control(counter: u16, opcode: u8, qp_and_size: u32, flags: u8, extra: u32) -> Self {
        let first = u32::from(counter) << 8 | u32::from(opcode);
        Self([word(first, qp_and_size), word(flags.into(), extra)])
    }

    /// `mlx5_wqe_data_seg`.
    #[inline(always)]
    pub fn data(piece: Piece) -> Self {
        Self([word(piece.len, piece.key), piece.address.to_be()])
    }

    /// What ends a receive's list before its entry is full: `MLX5_INVALID_LKEY`.
    #[inline(always)]
    pub fn end_of_list() -> Self {
        Self::data(Piece { address: 0, len: 0, key: 0x100 })
    }

    /// `mlx5_wqe_raddr_seg`.
    #[inline(always)]
    pub fn remote(remote: Remote) -> Self {
        Self([remote.address.to_be(), word(remote.key, 0)])
    }

    /// `mlx5_wqe_atomic_seg`.
    #[inline(always)]
    pub fn atomic(swap_or_add: u64, compare: u64) -> Self {
        Self([swap_or_add.to_be(), compare.to_be()])
    }

    /// `mlx5_wqe_datagram_seg`: `_set_datagram_seg`.
    #[inline(always)]
    pub fn datagram(to: Destination<'_>) -> [Self; 3] {
        const EXTENDED: u32 = 1 << 31;
        let [key, route, third, fourth, fifth, sixth] = to.path.vector;
        let with_high_half = |old: u64, new: u32| old & word(0, u32::MAX) | word(new, 0);
        [
            Self([with_high_half(key, to.qkey), with_high_half(route, to.qp_num | EXTENDED)]),
            Self([third, fourth]),
            Self([fifth, sixth]),
        ]
    }

    /// What follows the control segment in a bind: `set_bind_wr`. That is `mlx5_wqe_umr_ctrl_seg`,
    /// `mlx5_wqe_mkey_context_seg` and a block that starts with `mlx5_wqe_umr_klm_seg`.
    pub fn bind(binding: Binding, qp_num: u32) -> [Self; 11] {
        const CHECK_FREE: u8 = 1 << 5;
        const LENGTH_START_AND_ACCESS: u64 = 1 | 1 << 6 | 0xf << 18;
        const LIST_SEGMENTS: u16 = 4;
        let rights = [(Access::READ, 1 << 4), (Access::WRITE, 1 << 5), (Access::ATOMIC, 1 << 6)];
        let granted = rights.into_iter().filter(|(right, _)| binding.access.contains(*right));
        let access: u32 = granted.map(|(_, bit)| bit).sum();
        let Binding { address, len, region_key, next_key, .. } = binding;

        let mut segments = [Self::ZERO; 11];
        segments[0] = Self::key_update(CHECK_FREE, LIST_SEGMENTS, LENGTH_START_AND_ACCESS);
        segments[3] = Self([word(access << 8, qp_num << 8 | next_key & 0xff), 0]);
        segments[4] = Self([address.to_be(), len.to_be()]);
        segments[7] = Self::data(Piece { address, len: len as u32, key: region_key });
        segments
    }

    /// The same for an invalidation, which has no list.
    pub fn invalidate() -> [Self; 7] {
        const CHECK_QP: u8 = 1 << 3;
        const FREE: u32 = 1 << 6;
        const NO_QP: u32 = 0xff_ffff;
        let mut segments = [Self::ZERO; 7];
        segments[0] = Self::key_update(CHECK_QP, 0, 0);
        segments[3] = Self([word(FREE << 24, NO_QP << 8), 0]);
        segments
    }

    /// The start of `mlx5_wqe_umr_ctrl_seg`. `fields` says which of the key's to change.
    fn key_update(check: u8, list_segments: u16, fields: u64) -> Self {
        const INLINE_WITH_OFFSET: u8 = 1 << 7 | 1 << 4;
        const KEY_QP_AND_FREE: u64 = 1 << 13 | 1 << 14 | 1 << 29;
        let flags = u32::from(INLINE_WITH_OFFSET | check) << 24;
        Self([word(flags, u32::from(list_segments) << 16), (KEY_QP_AND_FREE | fields).to_be()])
    }
}

/// A send queue's ring. It only works out addresses.
#[derive(Clone, Copy)]
pub(super) struct BlockRing {
    start: *mut u8,
    /// One less than its length in bytes, which is a power of two.
    mask: usize,
}

impl BlockRing {
    pub fn new(start: *mut u8, blocks: u32) -> Self {
        Self { start, mask: blocks as usize * BLOCK - 1 }
    }

    #[inline(always)]
    pub fn block(self, counter: u16) -> *mut Segment {
        self.byte(counter, 0).cast()
    }

    /// The segment at `index` of the entry at `counter`, which may wrap around the ring's end.
    #[inline(always)]
    pub fn segment(self, counter: u16, index: u32) -> *mut Segment {
        if index < SEGMENTS_PER_BLOCK {
            return self.block(counter).wrapping_add(index as usize);
        }
        self.byte(counter, index as usize * SEGMENT).cast()
    }

    #[inline(always)]
    fn byte(self, counter: u16, offset: usize) -> *mut u8 {
        self.start.wrapping_add((usize::from(counter) * BLOCK + offset) & self.mask)
    }

    /// Copies `bytes` to `to`, and on from the ring's start if they reach its end.
    ///
    /// # Safety
    /// `to` is in the ring, and the card does not have that many bytes from there on.
    #[inline(always)]
    pub unsafe fn copy(self, to: *mut u8, bytes: &[u8]) {
        let to_the_end = self.start.addr() + self.mask + 1 - to.addr();
        // SAFETY: passed on from the caller.
        unsafe {
            match bytes.split_at_checked(to_the_end) {
                None => to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()),
                Some((first, rest)) => {
                    to.copy_from_nonoverlapping(first.as_ptr(), first.len());
                    self.start.copy_from_nonoverlapping(rest.as_ptr(), rest.len());
                }
            }
        }
    }
}
