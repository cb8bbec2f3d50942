//! A send queue: `_mlx5_post_send`.

use super::barrier;
use super::doorbell::Doorbell;
use super::life::Living;
use super::segment::{BlockRing, SEGMENT, SEGMENTS_PER_BLOCK, Segment};
use crate::backend::{Data, Operation, PostFailure, RingFailure, SendFlags, SendRequest, Writer};
use crate::error::PostError;
use crate::sys::mlx5::QpLayout;
use crate::sys::process::Process;

// The flags of the control segment.
const SOLICITED: u8 = 1 << 1;
const SIGNALED: u8 = 1 << 3;
const SMALL_FENCE: u8 = 1 << 5;
const FENCE: u8 = 1 << 7;

/// In the length before inline bytes.
const INLINE: u32 = 1 << 31;

pub(crate) struct SendWriter {
    ring: BlockRing,
    next: Next,
    /// What `next` was at the last doorbell.
    rung: Next,
    newest: Written,
    /// The QP number, in its place in the control segment.
    qp_field: u32,
    /// With no entry larger, the ring has room for the queue's depth.
    most_segments: usize,
    record: *mut u32,
    doorbell: Doorbell,
    process: Process,
    _living: Living,
}

/// The counter in the low half, and the fence above it. One word, so that a copy never loads what
/// was just stored in parts, which would stall the processor.
#[derive(Clone, Copy)]
struct Next(u32);

impl Next {
    /// `fence` is what the next entry must have, because it follows a change of a key.
    #[inline(always)]
    fn new(counter: u16, fence: u8) -> Self {
        Self(u32::from(fence) << 16 | u32::from(counter))
    }

    #[inline(always)]
    fn counter(self) -> u16 {
        self.0 as u16
    }

    #[inline(always)]
    fn fence(self) -> u8 {
        (self.0 >> 16) as u8
    }
}

#[derive(Clone, Copy)]
struct Written {
    counter: u16,
    segments: u8,
    is_inline: bool,
}

// SAFETY: the rings are not tied to a thread, and the pointers are followed only under `&mut self`.
unsafe impl Send for SendWriter {}
// SAFETY: as above.
unsafe impl Sync for SendWriter {}

impl SendWriter {
    /// For an empty queue, whose ring has at least `depth` blocks.
    pub(super) fn new(
        layout: &QpLayout,
        qp_num: u32,
        depth: u32,
        doorbell: Doorbell,
        living: Living,
    ) -> Self {
        Self {
            ring: BlockRing::new(layout.sends.entries, layout.sends.count),
            next: Next::new(0, 0),
            rung: Next::new(0, 0),
            newest: Written { counter: 0, segments: 0, is_inline: false },
            qp_field: qp_num << 8,
            most_segments: (layout.sends.count / depth * SEGMENTS_PER_BLOCK).min(0x3f) as usize,
            record: layout.records.wrapping_add(1),
            doorbell,
            process: Process::current(),
            _living: living,
        }
    }
}

/// An entry that is being written, after its control segment.
struct WorkEntry {
    ring: BlockRing,
    counter: u16,
    segments: u32,
}

impl WorkEntry {
    /// # Safety
    /// The card does not have the entry's next segment, which is all that this needs below too.
    #[inline(always)]
    unsafe fn push(&mut self, segment: Segment) {
        // SAFETY: passed on from the caller.
        unsafe { self.ring.segment(self.counter, self.segments).write(segment) };
        self.segments += 1;
    }

    #[inline(always)]
    unsafe fn extend<const N: usize>(&mut self, segments: [Segment; N]) {
        for segment in segments {
            // SAFETY: passed on from the caller.
            unsafe { self.push(segment) };
        }
    }

    #[inline(always)]
    unsafe fn push_operands(&mut self, operation: Operation) {
        use Operation::*;
        // SAFETY: passed on from the caller.
        unsafe {
            match operation {
                Send | SendWithImm(_) | SendWithInvalidate(_) | Bind => {}
                Write(at) | WriteWithImm(at, _) | Read(at) => self.push(Segment::remote(at)),
                CompareSwap { word, expected, new } => {
                    self.extend([Segment::remote(word), Segment::atomic(new, expected)]);
                }
                FetchAdd { word, add } => {
                    self.extend([Segment::remote(word), Segment::atomic(add, 0)]);
                }
                Invalidate(_) => self.extend(Segment::invalidate()),
            }
        }
    }

    #[inline(always)]
    unsafe fn push_data(&mut self, data: Data<'_>, qp_num: u32) {
        // SAFETY: passed on from the caller.
        unsafe {
            match data {
                Data::One(piece) if piece.len == 0 => {}
                Data::One(piece) => self.push(Segment::data(piece)),
                Data::List(all) => all.iter().for_each(|piece| self.push(Segment::data(*piece))),
                Data::Inline(bytes) => {
                    let length = self.ring.segment(self.counter, self.segments).cast::<u32>();
                    length.write((bytes.len() as u32 | INLINE).to_be());
                    self.ring.copy(length.add(1).cast(), bytes);
                    self.segments += inline_segments(bytes) as u32;
                }
                Data::Window(binding) => self.extend(Segment::bind(binding, qp_num)),
            }
        }
    }
}

#[inline(always)]
fn inline_segments(bytes: &[u8]) -> usize {
    (size_of::<u32>() + bytes.len()).div_ceil(SEGMENT)
}

/// The opcode, the last word of the control segment, and how many segments the operands take.
#[inline(always)]
fn form_of(operation: Operation, data: Data<'_>) -> Result<(u8, u32, usize), PostError> {
    const KEY_UPDATE: u8 = 0x25;
    Ok(match (operation, data) {
        // One entry of the window's list has 32 bits for its length.
        (Operation::Bind, Data::Window(binding)) if binding.len > 1 << 31 => {
            return Err(PostError::Driver(libc::EOPNOTSUPP));
        }
        (Operation::Bind, Data::Window(binding)) => (KEY_UPDATE, binding.key, 0),
        (Operation::Bind, _) | (_, Data::Window(_)) => return Err(PostError::NotData),
        (Operation::Send, _) => (0x0a, 0, 0),
        (Operation::SendWithImm(imm), _) => (0x0b, imm, 0),
        (Operation::SendWithInvalidate(key), _) => (0x01, key, 0),
        (Operation::Write(_), _) => (0x08, 0, 1),
        (Operation::WriteWithImm(_, imm), _) => (0x09, imm, 1),
        (Operation::Read(_), _) => (0x10, 0, 1),
        (Operation::CompareSwap { .. }, _) => (0x11, 0, 2),
        (Operation::FetchAdd { .. }, _) => (0x12, 0, 2),
        (Operation::Invalidate(key), _) => (KEY_UPDATE, key, 7),
    })
}

impl SendWriter {
    /// Writes an entry at `next`, and moves that on.
    ///
    /// # Safety
    /// As `Writer::write`, in the process that made the queue.
    #[inline(always)]
    unsafe fn write_at(
        &self,
        next: &mut Next,
        request: SendRequest<'_>,
    ) -> Result<Written, PostError> {
        let SendRequest { operation, flags, destination, data } = request;
        let (opcode, extra, operands) = form_of(operation, data)?;
        let data_segments = match data {
            Data::One(_) => 1,
            Data::List(pieces) => pieces.len(),
            Data::Inline(bytes) => inline_segments(bytes),
            Data::Window(_) => 11,
        };
        let most = 1 + if destination.is_some() { 3 } else { 0 } + operands + data_segments;
        // libmlx5 has sized the ring for the limits that the request was checked against.
        if most > SEGMENTS_PER_BLOCK as usize && most > self.most_segments {
            return Err(PostError::Driver(libc::ENOMEM));
        }

        let counter = next.counter();
        let flag = |flag: SendFlags, bit: u8| if flags.contains(flag) { bit } else { 0 };
        let fence = if flags.contains(SendFlags::FENCED) { FENCE } else { next.fence() };
        let flags =
            fence | flag(SendFlags::SIGNALED, SIGNALED) | flag(SendFlags::SOLICITED, SOLICITED);
        let mut entry = WorkEntry { ring: self.ring, counter, segments: 1 };
        let qp_field = self.qp_field;
        // SAFETY: fewer entries than the depth are in flight, and none has more than
        // `most_segments`. So the ring is free for as many from `counter` on.
        unsafe {
            if let Some(to) = destination {
                entry.extend(Segment::datagram(to));
            }
            entry.push_operands(operation);
            entry.push_data(data, qp_field >> 8);
            let control =
                Segment::control(counter, opcode, qp_field | entry.segments, flags, extra);
            entry.ring.block(counter).write(control);
        }

        let blocks = entry.segments.div_ceil(SEGMENTS_PER_BLOCK) as u16;
        let changes_key = matches!(operation, Operation::Bind | Operation::Invalidate(_));
        *next = Next::new(counter.wrapping_add(blocks), if changes_key { SMALL_FENCE } else { 0 });
        let is_inline = matches!(data, Data::Inline(_));
        Ok(Written { counter, segments: entry.segments as u8, is_inline })
    }

    /// Hands the card all entries before `next`, of which `newest` is the last.
    ///
    /// # Safety
    /// As `Writer::ring`.
    #[inline(always)]
    unsafe fn ring_for(&mut self, ring: BlockRing, next: Next, newest: Written, is_alone: bool) {
        let segments = u32::from(newest.segments);
        let is_whole = is_alone && self.doorbell.takes_whole(segments, newest.is_inline);
        let blocks = if is_whole { segments.div_ceil(SEGMENTS_PER_BLOCK) as u16 } else { 0 };
        self.rung = next;
        barrier::to_device();
        // SAFETY: the queue pair is alive, the entries are written, and we are its only writer.
        unsafe {
            self.record.write_volatile(u32::from(next.counter()).to_be());
            self.doorbell.ring(ring, newest.counter, blocks);
        }
    }

    /// A child has no ring, or its parent's.
    #[inline(always)]
    fn require_own_process(&self) -> Result<(), PostError> {
        if self.process.is_ancestor() { Err(PostError::Forked) } else { Ok(()) }
    }
}

// SAFETY: the card reads no entry beyond the doorbell record, which only `ring_for` moves.
unsafe impl Writer for SendWriter {
    type Request<'m> = SendRequest<'m>;

    #[inline(always)]
    unsafe fn write(
        &mut self,
        _: u64,
        request: SendRequest<'_>,
        keep: impl FnOnce(u16),
    ) -> Result<(), PostError> {
        self.require_own_process()?;
        let mut next = self.next;
        // SAFETY: passed on from the caller.
        let written = unsafe { self.write_at(&mut next, request) }?;
        self.next = next;
        self.newest = written;
        keep(written.counter);
        Ok(())
    }

    #[inline(always)]
    unsafe fn post(
        &mut self,
        _: u64,
        request: SendRequest<'_>,
        keep: impl FnOnce(u16),
    ) -> Result<(), PostFailure> {
        self.require_own_process()?;
        let Self { ring, mut next, .. } = *self;
        // SAFETY: passed on from the caller.
        unsafe {
            let written = self.write_at(&mut next, request)?;
            self.next = next;
            keep(written.counter);
            self.ring_for(ring, next, written, true);
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn write_each<'m, I>(
        &mut self,
        items: &[I],
        mut make: impl FnMut(usize, &I) -> Result<(u64, Self::Request<'m>), PostError>,
    ) -> Result<(), PostError> {
        self.require_own_process()?;
        let mut next = self.next;
        for (index, item) in items.iter().enumerate() {
            // SAFETY: passed on from the caller.
            unsafe { self.write_at(&mut next, make(index, item)?.1) }?;
        }
        self.next = next;
        Ok(())
    }

    #[inline(always)]
    unsafe fn signal_newest(&mut self) {
        // A whole word, since the doorbell's copy would stall on a byte that was just stored.
        let [_, flag] = Segment::control(0, 0, 0, SIGNALED, 0).0;
        // SAFETY: the entry is written, and the card does not have it yet.
        unsafe { (*self.ring.block(self.newest.counter)).0[1] |= flag };
    }

    unsafe fn withdraw(&mut self) {
        self.next = self.rung;
    }

    #[inline(always)]
    unsafe fn ring(&mut self) -> Result<(), RingFailure> {
        let Self { ring, next, newest, rung, .. } = *self;
        // SAFETY: passed on from the caller.
        unsafe { self.ring_for(ring, next, newest, newest.counter == rung.counter()) };
        Ok(())
    }
}
