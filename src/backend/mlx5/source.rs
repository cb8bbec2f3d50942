//! A CQ's ring, read in place: `mlx5_poll_one`, and `mlx5_arm_cq`.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::{Card, barrier};
use crate::backend::{self, Arrival, Matcher, MessageKind, Position, QueueKey};
use crate::sys::process::Process;
use crate::sys::{self, Errno};

// The opcodes of completions. Those from 1 to 4 are receives that succeeded.
const REQUEST: u8 = 0;
const WRITE_WITH_IMM: u8 = 1;
const SEND: u8 = 2;
const SEND_WITH_IMM: u8 = 3;
const SEND_WITH_INVALIDATE: u8 = 4;
const REQUEST_FAILED: u8 = 13;
const RECEIVE_FAILED: u8 = 14;
const INVALID: u8 = 15;

/// The consumer index has 24 bits.
const INDEX_MASK: u32 = 0xff_ffff;

/// `struct mlx5_cqe64`, with the two fields of `mlx5_err_cqe`. Numbers are big-endian.
#[repr(C)]
struct CqEntry {
    unused: [u8; 22],
    source_lid: u16,
    flags_and_source_qp: u32,
    unused_too: [u32; 2],
    imm_or_key: u32,
    application: u32,
    byte_count: u32,
    timestamp: [u8; 6],
    vendor_syndrome: u8,
    syndrome: u8,
    qp_num: u32,
    counter: u16,
    signature: u8,
    /// The opcode in the high half, and in the lowest bit on which lap the card wrote it.
    opcode_and_lap: u8,
}

/// Where the entries are. A completion's *number* counts all that the CQ has had before it.
#[derive(Clone, Copy)]
struct Entries {
    first: *const CqEntry,
    stride: usize,
    /// A power of two.
    count: u64,
}

impl Entries {
    #[inline(always)]
    fn at(self, number: u64) -> *const CqEntry {
        self.first.wrapping_byte_add((number & (self.count - 1)) as usize * self.stride)
    }

    /// How many completions from `number` on are written, up to `most` and to the ring's end.
    ///
    /// # Safety
    /// The CQ is alive, in this process.
    #[inline(always)]
    unsafe fn written_from(self, number: u64, most: u64) -> u64 {
        let most = most.min(self.count - (number & (self.count - 1)));
        let lap = (number >> self.count.trailing_zeros()) as u8;
        let mut entry = self.at(number);
        for found in 0..most {
            // SAFETY: the entry is in the ring. The card writes this byte last.
            let byte = unsafe { (&raw const (*entry).opcode_and_lap).read_volatile() };
            // As `get_sw_cqe`.
            if byte >= INVALID << 4 || (byte ^ lap) & 1 != 0 {
                return found;
            }
            entry = entry.wrapping_byte_add(self.stride);
        }
        most
    }
}

/// What a CQ's queue pairs share with its poller.
pub(crate) struct CqRing {
    entries: Entries,
    /// How many completions the poller has fetched. The card overwrites no others.
    fetched: AtomicU64,
    /// At least so many were written. It spares `written` going over the same ones again.
    seen: AtomicU64,
    /// The keys of the send and the receive queue of a queue pair with the number 0.
    key_bases: [QueueKey; 2],
    card: Arc<Card>,
    handle: Arc<sys::Cq>,
}

// SAFETY: the ring is not tied to a thread, and is only read through this.
unsafe impl Send for CqRing {}
// SAFETY: as above.
unsafe impl Sync for CqRing {}

impl CqRing {
    pub(super) fn card(&self) -> &Card {
        &self.card
    }

    pub(super) fn key(&self, qp_num: u32, is_receive: bool) -> QueueKey {
        self.key_bases[usize::from(is_receive)].of_qp(qp_num)
    }

    /// How many completions the card has written so far. Any thread may ask.
    pub(super) fn written(&self) -> u64 {
        let mut number = self.seen.load(Relaxed);
        if self.handle.usable().is_err() {
            return number;
        }
        loop {
            number = number.max(self.fetched.load(Acquire));
            // SAFETY: we keep the CQ alive, and this is its process.
            while let found @ 1.. = unsafe { self.entries.written_from(number, u64::MAX) } {
                number += found;
            }
            barrier::from_device();
            // An entry that the poller has passed may be on its next lap, and look unwritten.
            if self.fetched.load(Acquire) <= number {
                self.seen.fetch_max(number, Relaxed);
                return number;
            }
        }
    }
}

/// They differ from those of other CQs, and from every serial number of the verbs.
fn new_key_bases() -> [QueueKey; 2] {
    static CQS: AtomicU32 = AtomicU32::new(0);
    let base = 1 << 31 | CQS.fetch_add(2, Relaxed);
    [QueueKey::new(0, base), QueueKey::new(0, base | 1)]
}

pub(crate) struct Source {
    entries: Entries,
    /// The number of the first completion that is not spent, and of the first that is not fetched.
    next: u64,
    end: u64,
    /// The entry of `next`, unless that is `end`. No fetch goes round the ring's end.
    next_entry: *const CqEntry,
    /// The doorbell record of the consumer index, and then that of the arming.
    records: *mut u32,
    key_bases: [QueueKey; 2],
    cq_number: u32,
    doorbell_page: *mut u8,
    /// A forked child has no ring, or its parent's.
    process: Process,
    ring: Arc<CqRing>,
}

// SAFETY: the ring is not tied to a thread, and the pointers are followed only under `&mut self`.
unsafe impl Send for Source {}
// SAFETY: as above.
unsafe impl Sync for Source {}

impl Source {
    /// # Safety
    /// `handle` is a new CQ of `card`, which libmlx5 will never poll, arm or resize.
    pub(in crate::backend) unsafe fn new(
        card: Arc<Card>,
        handle: Arc<sys::Cq>,
    ) -> Result<Self, Errno> {
        // SAFETY: passed on from the caller.
        let layout = unsafe { card.libmlx5.cq_layout(&handle) }?;
        let stride = layout.stride as usize;
        // With MLX5_CQE_SIZE=128, the completion is the second half of its entry.
        let first = layout.entries.wrapping_add(stride - size_of::<CqEntry>()).cast_const().cast();
        let entries = Entries { first, stride, count: layout.count.into() };
        let key_bases = new_key_bases();
        Ok(Self {
            entries,
            next: 0,
            end: 0,
            records: layout.records,
            next_entry: first,
            key_bases,
            cq_number: layout.number,
            doorbell_page: layout.doorbell_page,
            process: Process::current(),
            ring: Arc::new(CqRing {
                entries,
                fetched: 0.into(),
                seen: 0.into(),
                key_bases,
                card,
                handle,
            }),
        })
    }

    pub(in crate::backend) fn ring(&self) -> &Arc<CqRing> {
        &self.ring
    }

    /// Finds up to `most` more completions, and gives their number. They stay in the ring.
    #[inline]
    pub(in crate::backend) fn fetch(&mut self, most: usize) -> Result<usize, Errno> {
        self.process.check()?;
        let Self { entries, next, .. } = *self;
        // SAFETY: we keep the CQ alive, and this is its process.
        let found = unsafe { entries.written_from(next, most as u64) };
        if found > 0 {
            // The rest of each entry must be read after its last byte.
            barrier::from_device();
            self.next_entry = entries.at(next);
            self.end = next + found;
            self.ring.fetched.store(self.end, Release);
        }
        Ok(found as usize)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.next == self.end
    }

    #[inline(always)]
    pub fn first(&mut self) -> Option<RingCompletion<'_>> {
        if self.is_empty() || self.process.is_ancestor() {
            return None;
        }
        // SAFETY: it was fetched, and the card leaves it alone until the consumer index passes it.
        let entry = unsafe { &*self.next_entry };
        Some(RingCompletion {
            entry,
            number: self.next,
            opcode: entry.opcode_and_lap >> 4,
            qp_num: entry.qp_num,
            key_bases: self.key_bases,
            source: self,
        })
    }

    pub(in crate::backend) fn arm(&mut self, solicited_only: bool) -> Result<(), Errno> {
        const DOORBELL_OFFSET: usize = 0x20;
        self.process.check()?;
        // The card ignores an arming whose sequence number is that of its last event.
        let sequence = self.ring.handle.events_taken() & 3;
        let command =
            sequence << 28 | u32::from(solicited_only) << 24 | self.next as u32 & INDEX_MASK;
        let doorbell = u64::from(command) << 32 | u64::from(self.cq_number);
        // SAFETY: we keep the CQ alive, and its context the page. All CQs share that doorbell with
        // no lock, as in libmlx5, since it takes one store.
        unsafe {
            self.records.add(1).write_volatile(command.to_be());
            barrier::flush_writes();
            self.doorbell_page.add(DOORBELL_OFFSET).cast::<u64>().write_volatile(doorbell.to_be());
            barrier::flush_writes();
        }
        Ok(())
    }
}

/// The first fetched completion, in its place in the ring.
pub(crate) struct RingCompletion<'s> {
    entry: *const CqEntry,
    number: u64,
    opcode: u8,
    /// Big-endian, with other bits beside it.
    qp_num: u32,
    key_bases: [QueueKey; 2],
    source: &'s mut Source,
}

impl RingCompletion<'_> {
    #[inline(always)]
    fn entry(&self) -> &CqEntry {
        // SAFETY: it was fetched, and the card leaves it alone until the consumer index passes it.
        unsafe { &*self.entry }
    }

    #[inline(always)]
    fn is_receive(&self) -> bool {
        if backend::Cqe::is_success(self) {
            self.opcode != REQUEST
        } else {
            self.opcode != REQUEST_FAILED
        }
    }

    #[inline(always)]
    fn counter(&self) -> u16 {
        u16::from_be(self.entry().counter)
    }
}

// SAFETY: the card wrote it. Within one life, the key names one queue, and the counter one entry
// of it. A send queue completes in order, and so does a cyclic receive queue.
unsafe impl backend::Cqe for RingCompletion<'_> {
    #[inline(always)]
    fn queue(&self) -> QueueKey {
        let [sends, receives] = self.key_bases;
        let base = if self.is_receive() { receives } else { sends };
        base.of_qp(u32::from_be(self.qp_num) & 0xff_ffff)
    }

    #[inline(always)]
    fn belongs_to(&self, matcher: &Matcher) -> bool {
        // The other opcodes are for resizing, tag matching and signatures, which we do not use.
        (self.is_success() || matches!(self.opcode, REQUEST_FAILED | RECEIVE_FAILED))
            && self.queue() == matcher.key
            && matches!(&matcher.life, Some(life) if life.covers(self.number))
    }

    #[inline(always)]
    fn position(&self, matcher: &Matcher) -> Option<Position> {
        if !self.belongs_to(matcher) {
            return None;
        }
        match &matcher.srq {
            _ if !self.is_receive() => Some(Position::Counter(self.counter())),
            // libmlx5 before rdma-core 55 and the kernel do not read the counter here either.
            None => Some(Position::Oldest),
            Some(entries) => entries.id_at(self.counter()).map(Position::Id),
        }
    }

    #[inline(always)]
    fn is_success(&self) -> bool {
        self.opcode <= SEND_WITH_INVALIDATE
    }

    /// As `mlx5_handle_error_cqe`. libmlx5 hides one more case, a page fault on an SRQ
    /// (`is_odp_pfault_err`). That needs on-demand paging, which no region here has.
    #[inline]
    fn failure(&self) -> (u32, u32) {
        let status = match self.entry().syndrome {
            0x01 => sys::IBV_WC_LOC_LEN_ERR,
            0x02 => sys::IBV_WC_LOC_QP_OP_ERR,
            0x04 => sys::IBV_WC_LOC_PROT_ERR,
            0x05 => sys::IBV_WC_WR_FLUSH_ERR,
            0x06 => sys::IBV_WC_MW_BIND_ERR,
            0x10 => sys::IBV_WC_BAD_RESP_ERR,
            0x11 => sys::IBV_WC_LOC_ACCESS_ERR,
            0x12 => sys::IBV_WC_REM_INV_REQ_ERR,
            0x13 => sys::IBV_WC_REM_ACCESS_ERR,
            0x14 => sys::IBV_WC_REM_OP_ERR,
            0x15 => sys::IBV_WC_RETRY_EXC_ERR,
            0x16 => sys::IBV_WC_RNR_RETRY_EXC_ERR,
            0x22 => sys::IBV_WC_REM_ABORT_ERR,
            _ => sys::IBV_WC_GENERAL_ERR,
        };
        (status, self.entry().vendor_syndrome.into())
    }

    /// As `handle_responder`. No data is in the entry, since scatter-to-CQE is off.
    #[inline(always)]
    fn arrival(&self) -> Arrival {
        let entry = self.entry();
        Arrival {
            len: u32::from_be(entry.byte_count),
            extra: u32::from_be(entry.imm_or_key),
            message: match self.opcode {
                WRITE_WITH_IMM => MessageKind::WriteWithImm,
                SEND => MessageKind::Plain,
                SEND_WITH_IMM => MessageKind::WithImm,
                SEND_WITH_INVALIDATE => MessageKind::Invalidating,
                _ => MessageKind::None,
            },
            source: u32::from_be(entry.flags_and_source_qp),
            source_lid: u16::from_be(entry.source_lid),
        }
    }

    #[inline(always)]
    unsafe fn spend(self, matcher: &Matcher) {
        if let (true, Some(entries)) = (self.is_receive(), &matcher.srq) {
            // SAFETY: `position` has found this to be that entry's completion.
            unsafe { entries.free(self.counter()) };
        }
        self.skip();
    }

    /// The index moves before the request's slot is free, so no new request can overrun the CQ.
    #[inline(always)]
    fn skip(self) {
        let source = self.source;
        let next = self.number + 1;
        source.next = next;
        source.next_entry = self.entry.wrapping_byte_add(source.entries.stride);
        // SAFETY: we keep the CQ alive. The release keeps our reads of the entry before the store.
        let record = unsafe { AtomicU32::from_ptr(source.records) };
        record.store((next as u32 & INDEX_MASK).to_be(), Release);
    }
}
