//! A CQ's ring, read in place: `mlx5_poll_one`, and `mlx5_arm_cq`.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::{Card, barrier};
use crate::backend::{self, Arrival, Matcher, Position, QueueKey, Serial};
use crate::sys::process::Process;
use crate::sys::{self, Errno};

// The opcodes of completions. Those from 1 to 4 are receives that succeeded.
const REQUEST: u8 = 0;
const WRITE_WITH_IMM: u8 = 1;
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

    /// Whether the entry for `number` holds that completion: `get_sw_cqe`.
    ///
    /// # Safety
    /// The CQ is alive, in this process.
    #[inline(always)]
    unsafe fn is_written(self, number: u64) -> bool {
        // SAFETY: the entry is in the ring. The card writes this byte last.
        let byte = unsafe { (&raw const (*self.at(number)).opcode_and_lap).read_volatile() };
        byte >> 4 != INVALID && (byte & 1 != 0) == (number & self.count != 0)
    }
}

/// What a CQ's queue pairs share with its poller.
pub(crate) struct CqRing {
    entries: Entries,
    /// How many completions the poller has fetched. The card overwrites no others.
    fetched: AtomicU64,
    /// At least so many were written. It spares `written` going over the same ones again.
    seen: AtomicU64,
    /// Tells the keys of its queues from those of every other.
    serial: Serial,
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
        key(self.serial.get(), qp_num, is_receive)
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
            while unsafe { self.entries.is_written(number) } {
                number += 1;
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

#[inline(always)]
fn key(serial: u32, qp_num: u32, is_receive: bool) -> QueueKey {
    QueueKey::new(qp_num, serial | u32::from(is_receive) << 24)
}

pub(crate) struct Source {
    entries: Entries,
    /// The number of the first completion that is not spent, and of the first that is not fetched.
    next: u64,
    end: u64,
    /// The doorbell record of the consumer index, and then that of the arming.
    records: *mut u32,
    serial: u32,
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
        let serial = Serial::new().ok_or(Errno(libc::ENOMEM))?;
        Ok(Self {
            entries,
            next: 0,
            end: 0,
            records: layout.records,
            serial: serial.get(),
            cq_number: layout.number,
            doorbell_page: layout.doorbell_page,
            process: Process::current(),
            ring: Arc::new(CqRing {
                entries,
                fetched: 0.into(),
                seen: 0.into(),
                serial,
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
        let Self { entries, end, .. } = *self;
        // SAFETY: we keep the CQ alive, and this is its process.
        let is_written = |ahead: &u64| unsafe { entries.is_written(end + ahead) };
        let found = (0..most as u64).take_while(is_written).count();
        if found > 0 {
            // The rest of each entry must be read after its last byte.
            barrier::from_device();
            self.end = end + found as u64;
            self.ring.fetched.store(self.end, Release);
        }
        Ok(found)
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
        Some(RingCompletion { entry: self.entries.at(self.next), source: self })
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
    source: &'s mut Source,
}

impl RingCompletion<'_> {
    #[inline(always)]
    fn entry(&self) -> &CqEntry {
        // SAFETY: it was fetched, and the card leaves it alone until the consumer index passes it.
        unsafe { &*self.entry }
    }

    #[inline(always)]
    fn opcode(&self) -> u8 {
        self.entry().opcode_and_lap >> 4
    }

    #[inline(always)]
    fn is_receive(&self) -> bool {
        self.opcode() != REQUEST && self.opcode() != REQUEST_FAILED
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
        key(self.source.serial, u32::from_be(self.entry().qp_num) & 0xff_ffff, self.is_receive())
    }

    #[inline(always)]
    fn belongs_to(&self, matcher: &Matcher) -> bool {
        // The other opcodes are for resizing, tag matching and signatures, which we do not use.
        (self.is_success() || matches!(self.opcode(), REQUEST_FAILED | RECEIVE_FAILED))
            && self.queue() == matcher.key
            && matcher.life.as_ref().is_some_and(|life| life.covers(self.source.next))
    }

    #[inline(always)]
    fn position(&self, matcher: &Matcher) -> Option<Position> {
        if !self.belongs_to(matcher) {
            return None;
        }
        let counter = self.counter();
        match &matcher.srq {
            None => Some(Position::Counter { counter, covers_earlier: !self.is_receive() }),
            Some(entries) => entries.id_at(counter).map(Position::Id),
        }
    }

    #[inline(always)]
    fn is_success(&self) -> bool {
        self.opcode() <= SEND_WITH_INVALIDATE
    }

    /// As `mlx5_handle_error_cqe`.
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
        let source = u32::from_be(entry.flags_and_source_qp);
        Arrival {
            len: u32::from_be(entry.byte_count),
            extra: u32::from_be(entry.imm_or_key),
            has_imm: matches!(self.opcode(), WRITE_WITH_IMM | SEND_WITH_IMM),
            has_invalidated: self.opcode() == SEND_WITH_INVALIDATE,
            is_write: self.opcode() == WRITE_WITH_IMM,
            has_routing_header: source >> 28 & 3 != 0,
            source_qp: source & 0xff_ffff,
            source_lid: u16::from_be(entry.source_lid),
            service_level: (source >> 24 & 0xf) as u8,
        }
    }

    #[inline(always)]
    fn spend(self, matcher: &Matcher) {
        if let Some(entries) = matcher.srq.as_ref().filter(|_| self.belongs_to(matcher)) {
            // SAFETY: this is that entry's completion.
            unsafe { entries.free(self.counter()) };
        }
        self.skip();
    }

    /// The index moves before the request's slot is free, so no new request can overrun the CQ.
    #[inline(always)]
    fn skip(self) {
        let source = self.source;
        source.next += 1;
        // SAFETY: we keep the CQ alive. The release keeps our reads of the entry before the store.
        let record = unsafe { AtomicU32::from_ptr(source.records) };
        record.store((source.next as u32 & INDEX_MASK).to_be(), Release);
    }
}
