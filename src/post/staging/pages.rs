//! Posting a page list, which takes one slot and has a work request for each page.
//!
//! Where requests complete in order, the completion of the last page speaks for all. Elsewhere
//! each page has its own, and a last page that announces the others is held back until they have
//! completed.

use super::{Ends, WorkQueue, destination_in, only_untaken};
use crate::backend::id::part_id;
use crate::backend::{Data, Destination, Operation, Order, RingFailure, SendFlags, SendRequest};
use crate::backend::{Remote, SendWriter, Writer};
use crate::device::AddressHandle;
use crate::error::{PostError, Refused};
use crate::kinds::Transport;
use crate::memory::{Region, RegionKind};
use crate::post::local::{Local, LocalSpan};
use crate::post::pages::{Page, PageList, PageRules};
use crate::queue::{Entry, PartOrder, Parts, Producer};

impl WorkQueue<SendWriter> {
    #[inline]
    pub(in crate::post) fn post_pages<T: Transport, K: RegionKind>(
        &mut self,
        tag: u64,
        list: PageList<'_, T, K>,
    ) -> Result<(), Refused<Region<K>>> {
        self.prepare();
        let PageList { transfer, region, destination, .. } = list;
        let pages = transfer.pages();
        let checked = destination_in::<T>(&self.owner, destination.as_ref()).and_then(|to| {
            let rules = transfer.rules(&self.limits)?;
            Ok(PageWriter { rules, local: LocalSpan::of(&region, self.owner.pd)?, to })
        });
        let page_writer = match checked {
            Ok(checked) => checked,
            Err(reason) => return Err(Refused::new(reason, region)),
        };
        let Some((order, vacancy, writer)) = self.ends.as_mut().and_then(|ends| {
            let Ends { producer, writer } = ends;
            let order = match writer.order() {
                Order::AsPosted => PartOrder::InOrder,
                Order::Any if transfer.announces_earlier_pages() => PartOrder::LastHeld,
                Order::Any => PartOrder::Any,
            };
            Some((
                order,
                producer.vacancy(Parts::new(pages.len().try_into().ok()?, order))?,
                writer,
            ))
        }) else {
            return Err(Refused::new(self.why_no_room_for(pages.len()), region));
        };
        // SAFETY: the queue is as `open` asks, and the vacancy shows that it has room. The pages
        // name only the region and the address handle, which go into the slot.
        let (counter, longest) =
            match unsafe { page_writer.write(writer, vacancy.id(), pages, order) } {
                Ok(written) => written,
                Err(reason) => {
                    // SAFETY: the queue is as `open` asks.
                    unsafe { writer.withdraw() };
                    return Err(Refused::new(reason, region));
                }
            };
        let entry = Entry {
            tag,
            kind: transfer.kind,
            len: longest,
            memory: region.hold(),
            _address_handle: destination.map(AddressHandle::into_handle),
        };
        vacancy.fill(entry, counter, true);
        // SAFETY: we have just written these pages. A list is taken back only if the device has none
        // of them. Otherwise it stays in its slot, as a request that the provider did not account for.
        unsafe {
            writer.ring().or_else(|RingFailure { errno, taken }| {
                let failure = RingFailure { errno, taken: taken.filter(|&taken| taken == 0) };
                self.recover(1, failure).map_err(only_untaken::<Region<K>>)
            })
        }
    }

    #[cold]
    fn why_no_room_for(&self, pages: usize) -> PostError {
        match (self.why_no_vacancy(), self.producer().map_or(0, Producer::most_parts)) {
            (PostError::QueueFull, limit @ 1..) if pages > limit as usize => {
                PostError::TooManyPages { pages, limit }
            }
            (reason, _) => reason,
        }
    }
}

/// What all work requests of one list have in common.
#[derive(Clone, Copy)]
struct PageWriter<'m> {
    rules: PageRules,
    local: LocalSpan,
    to: Option<Destination<'m>>,
}

impl<'m> PageWriter<'m> {
    /// Gives the counter of the last page, and the length of the longest.
    ///
    /// # Safety
    /// As `Writer::write`, for as many requests as there are pages. `order` suits the writer's.
    #[inline(always)]
    unsafe fn write(
        self,
        writer: &mut SendWriter,
        id: u64,
        pages: &[Page],
        order: PartOrder,
    ) -> Result<(u16, u32), PostError> {
        use Operation::{Read, Write, WriteWithImm};
        let (last, earlier) = pages.split_last().ok_or(PostError::NotData)?;
        let Self { rules, local, .. } = self;
        if rules.is_read() && !local.is_writable() {
            return Err(PostError::ReadOnlyMemory);
        }
        let is_in_order = order == PartOrder::InOrder;
        let flags = if is_in_order { SendFlags::empty() } else { SendFlags::SIGNALED };
        let mut counter = 0;
        // SAFETY: passed on from the caller. A page has one piece, and a held one is not alone.
        unsafe {
            // A loop for each operation, so that no page has to choose.
            let longest = match rules.imm_of_earlier_pages() {
                _ if rules.is_read() => self.write_each(writer, id, earlier, flags, Read),
                None => self.write_each(writer, id, earlier, flags, Write),
                Some(imm) => {
                    self.write_each(writer, id, earlier, flags, |at| WriteWithImm(at, imm))
                }
            }?;
            let index = earlier.len();
            let operation = |at| match rules.imm_of_last_page() {
                _ if rules.is_read() => Read(at),
                None => Write(at),
                Some(imm) => WriteWithImm(at, imm),
            };
            let request = self.request(last, index, SendFlags::SIGNALED, operation)?;
            let last_id = if is_in_order { id } else { part_id(id, index) };
            writer.write(last_id, request, |written| counter = written)?;
            if order == PartOrder::LastHeld && index > 0 {
                writer.hold_newest(id);
            }
            Ok((counter, longest.max(last.len()) as u32))
        }
    }

    /// Gives the length of the longest.
    ///
    /// # Safety
    /// As `write`.
    #[inline(always)]
    unsafe fn write_each(
        self,
        writer: &mut SendWriter,
        id: u64,
        pages: &[Page],
        flags: SendFlags,
        operation: impl Fn(Remote) -> Operation + Copy,
    ) -> Result<usize, PostError> {
        let mut longest = 0;
        // SAFETY: passed on from the caller.
        unsafe {
            writer.write_each(
                pages,
                #[inline(always)]
                |index, page| {
                    longest = longest.max(page.len());
                    Ok((part_id(id, index), self.request(page, index, flags, operation)?))
                },
            )?;
        }
        Ok(longest)
    }

    #[inline(always)]
    fn request(
        self,
        page: &Page,
        index: usize,
        flags: SendFlags,
        operation: impl Fn(Remote) -> Operation,
    ) -> Result<SendRequest<'m>, PostError> {
        let Self { rules, local, to } = self;
        let piece = local.piece(page.local_offset(), page.len() as u32);
        match piece {
            Some(piece) if rules.allows(page) => Ok(SendRequest {
                operation: operation(rules.remote_of(page)),
                flags,
                destination: to,
                data: Data::One(piece),
            }),
            _ => Err(rules.refusal(*page, index, local.len())),
        }
    }
}
