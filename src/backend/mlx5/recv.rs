//! A receive queue, or a shared one: `mlx5_post_recv` and `mlx5_post_srq_recv`.
//!
//! Neither has a register. The card reads the doorbell record when a message needs an entry.

use super::life::Living;
use super::segment::{SEGMENT, Segment};
use super::srq::{SrqEntries, SrqList};
use super::{Card, barrier, check_environment};
use crate::backend::{Data, Piece, RecvRequest, RingFailure, Writer};
use crate::error::PostError;
use crate::sys::mlx5::QpLayout;
use crate::sys::process::Process;
use crate::sys::{self, Errno};

/// Of `next_wqe_index` in `mlx5_wqe_srq_next_seg`.
const LINK_OFFSET: usize = 2;

pub(crate) struct RecvWriter {
    entries: *mut u8,
    stride: usize,
    /// How many pieces an entry has room for. It is at least 1.
    room: usize,
    /// How many receives were written, and how many of them the record tells of.
    written: u16,
    rung: u16,
    record: *mut u32,
    order: EntryOrder,
    process: Process,
}

/// How the card finds the next entry.
enum EntryOrder {
    /// They follow each other. Their number is a power of two, one more than `mask`.
    Cyclic { mask: u16, _living: Living },
    /// Each starts with a segment that names the next.
    Linked(SrqList),
}

// SAFETY: the rings are not tied to a thread, and the pointers are followed only under `&mut self`.
unsafe impl Send for RecvWriter {}
// SAFETY: as above.
unsafe impl Sync for RecvWriter {}

impl RecvWriter {
    /// For an empty queue.
    pub(super) fn of_qp(layout: &QpLayout, living: Living) -> Self {
        let ring = layout.receives;
        let order = EntryOrder::Cyclic { mask: (ring.count - 1) as u16, _living: living };
        Self::new(ring.entries, ring.stride, 0, layout.records, order)
    }

    /// # Safety
    /// `srq` is new, belongs to `card`, and was made for `depth` receives.
    pub(in crate::backend) unsafe fn of_srq(
        card: &Card,
        srq: &sys::Srq,
        depth: u32,
    ) -> Result<(Self, SrqEntries), Errno> {
        check_environment().map_err(|_| Errno(libc::EOPNOTSUPP))?;
        // SAFETY: passed on from the caller.
        let layout = unsafe { card.libmlx5.srq_layout(srq) }?;
        let list = SrqList::new(layout.head, layout.tail, depth).ok_or(Errno(libc::EINVAL))?;
        let entries = list.entries().clone();
        let order = EntryOrder::Linked(list);
        Ok((Self::new(layout.entries, layout.stride, 1, layout.record, order), entries))
    }

    fn new(
        entries: *mut u8,
        stride: u32,
        links: usize,
        record: *mut u32,
        order: EntryOrder,
    ) -> Self {
        let stride = stride as usize;
        let room = stride / SEGMENT - links;
        let process = Process::current();
        Self { entries, stride, room, written: 0, rung: 0, record, order, process }
    }

    /// # Safety
    /// As `Writer::write`.
    #[inline(always)]
    unsafe fn push(
        &mut self,
        id: u64,
        header: Option<Piece>,
        pieces: &[Piece],
    ) -> Result<(), PostError> {
        let Self { entries, stride, room, written, .. } = *self;
        let count = usize::from(header.is_some()) + pieces.len();
        if count > 1 && count > room {
            return Err(PostError::Driver(libc::EINVAL));
        }
        // A child has no ring, or its parent's.
        if self.process.is_ancestor() {
            return Err(PostError::Forked);
        }
        // SAFETY: the index is that of an entry which the card does not have: fewer than the depth
        // are in flight, and a cyclic queue completes in order. The entry has room for `count`.
        unsafe {
            let mut segment = match &mut self.order {
                EntryOrder::Cyclic { mask, .. } => {
                    entries.add(usize::from(written & *mask) * stride).cast::<Segment>()
                }
                EntryOrder::Linked(list) => {
                    let (index, next) = list.take(id).ok_or(PostError::QueueFull)?;
                    let entry = entries.add(index * stride);
                    entry.add(LINK_OFFSET).cast::<u16>().write(next.to_be());
                    entry.cast::<Segment>().add(1)
                }
            };
            if let Some(header) = header {
                segment.write(Segment::data(header));
                segment = segment.add(1);
            }
            for piece in pieces {
                segment.write(Segment::data(*piece));
                segment = segment.add(1);
            }
            if count < room {
                segment.write(Segment::end_of_list());
            }
            self.written = written.wrapping_add(1);
            Ok(())
        }
    }
}

// SAFETY: the card takes no more entries than the doorbell record tells of, which only `ring` moves.
unsafe impl Writer for RecvWriter {
    type Request<'m> = RecvRequest<'m>;

    #[inline(always)]
    unsafe fn write(
        &mut self,
        id: u64,
        request: RecvRequest<'_>,
        keep: impl FnOnce(u16),
    ) -> Result<(), PostError> {
        // SAFETY: passed on from the caller.
        unsafe {
            match (request.header, request.data) {
                (header, Data::One(Piece { len: 0, .. })) => self.push(id, header, &[]),
                // Apart, so that each has a count that the compiler knows.
                (None, Data::One(piece)) => self.push(id, None, &[piece]),
                (Some(header), Data::One(piece)) => self.push(id, Some(header), &[piece]),
                (header, Data::List(pieces)) => self.push(id, header, pieces),
                (_, Data::Inline(_) | Data::Window(_)) => Err(PostError::NotData),
            }
        }?;
        keep(0);
        Ok(())
    }

    unsafe fn withdraw(&mut self) {
        let Self { entries, stride, .. } = *self;
        self.written = self.rung;
        if let EntryOrder::Linked(list) = &mut self.order {
            // A child may not have the ring, and writes no more.
            if !self.process.is_ancestor() {
                list.give_back(|index| {
                    // SAFETY: the index is in the ring, which is alive.
                    u16::from_be(unsafe {
                        entries.add(index * stride + LINK_OFFSET).cast::<u16>().read()
                    })
                });
            }
        }
    }

    #[inline(always)]
    unsafe fn ring(&mut self) -> Result<(), RingFailure> {
        let Self { written, record, .. } = *self;
        self.rung = written;
        if let EntryOrder::Linked(list) = &mut self.order {
            list.commit();
        }
        barrier::to_device();
        // SAFETY: the queue is alive, the entries are written, and we are its only writer.
        unsafe { record.write_volatile(u32::from(written).to_be()) };
        Ok(())
    }
}
