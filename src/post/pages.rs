//! Page lists: many reads or writes between one region and one remote slice, with one result.

use std::fmt;
use std::marker::PhantomData;

use super::checks::Limits;
use super::request::start_of;
use crate::backend::Remote;
use crate::device::AddressHandle;
use crate::error::PostError;
#[cfg(feature = "efa")]
use crate::kinds::Srd;
use crate::kinds::{Access, Connected, Reliable, RequestKind, Transport};
use crate::memory::{MAX_PIECE, Region, RegionKind};
use crate::post::Writable;
use crate::values::RemoteSlice;

/// One range of a [`PageList`]. It can have any length and any alignment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Page {
    local_offset: usize,
    remote_offset: u64,
    len: usize,
}

impl Page {
    /// `len` bytes, at these offsets from the start of the list's region and of its remote slice.
    #[inline]
    pub const fn new(local_offset: usize, remote_offset: u64, len: usize) -> Self {
        Self { local_offset, remote_offset, len }
    }

    /// Where it starts in the region.
    pub const fn local_offset(&self) -> usize {
        self.local_offset
    }

    /// Where it starts in the remote slice.
    pub const fn remote_offset(&self) -> u64 {
        self.remote_offset
    }

    /// Its length in bytes.
    pub const fn len(&self) -> usize {
        self.len
    }

    /// Whether its length is 0.
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// Scattered pages to write or read as one request, with [`Qp::post_pages`](crate::Qp::post_pages).
///
/// The list has one [`Completion`](crate::Completion), which gives the region back. If it fails,
/// [`pages_done`](crate::CompletionError::pages_done) says how far it got. The pages are borrowed
/// only for the post.
///
/// Each page takes one place in the send queue until the list completes, or on SRD until that page
/// has. An empty list takes one. A list that could never fit is refused with [`TooManyPages`](PostError::TooManyPages), so
/// split a long one with [`chunks`](slice::chunks). Lists of half the depth keep the queue busy.
///
/// ```
/// # use qpair::*;
/// # use std::time::Duration;
/// # let device = Device::open_default()?;
/// # let pd = device.alloc_pd()?;
/// # let mut cq = device.create_cq(64)?;
/// # let qp = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
/// # let peer = qp.endpoint();
/// # let mut qp = qp.into_rtr(&peer)?.into_rts()?;
/// # let theirs = pd.expose(Allocation::new(1 << 16)?, Access::WRITE)?;
/// # let remote = theirs.remote();
/// let cache = pd.expose(Allocation::new(1 << 16)?, Access::NONE)?;
/// let pages = [Page::new(0, 8192, 4096), Page::new(12288, 0, 4096)];
/// qp.post_pages(1, PageList::write(cache.clone(), remote, &pages))?;
///
/// if let Err(error) = cq.wait(Duration::from_secs(1))?.result() {
///     println!("to send again: {:?}", &pages[error.pages_done()..]);
/// }
/// # Ok::<(), Error>(())
/// ```
#[must_use = "a page list does nothing until it is posted"]
pub struct PageList<'p, T: Transport, K: RegionKind> {
    pub(super) transfer: Transfer<'p>,
    pub(super) region: Region<K>,
    pub(super) destination: Option<AddressHandle>,
    transport: PhantomData<T>,
}

/// The part of a page list that owns nothing.
#[derive(Clone, Copy)]
pub(super) struct Transfer<'p> {
    pub kind: RequestKind,
    pages: &'p [Page],
    remote: RemoteSlice,
    imm: Immediate,
}

/// Which pages carry an immediate.
#[derive(Clone, Copy)]
enum Immediate {
    None,
    OnLast(u32),
    OnEach(u32),
}

impl<'p, T: Transport, K: RegionKind> PageList<'p, T, K> {
    #[inline]
    fn new(kind: RequestKind, region: Region<K>, remote: RemoteSlice, pages: &'p [Page]) -> Self {
        let transfer = Transfer { kind, pages, remote, imm: Immediate::None };
        Self { transfer, region, destination: None, transport: PhantomData }
    }

    /// Makes every page of a write complete one of the peer's receives, with `imm`, so that the peer
    /// can count pages as they land. The peer needs a receive for each, and an empty list tells it
    /// nothing. This takes the place of an immediate on the last page, so on SRD no page is held back.
    ///
    /// A list of reads with this is refused.
    #[inline]
    pub fn with_imm_on_each_page(mut self, imm: u32) -> Self {
        let is_empty = self.transfer.pages.is_empty();
        self.transfer.imm = if is_empty { Immediate::None } else { Immediate::OnEach(imm) };
        self
    }
}

impl<'p, T: Connected, K: RegionKind> PageList<'p, T, K> {
    /// Writes each of `pages` from `region` to `remote`. The peer is not told.
    #[inline]
    pub fn write(region: Region<K>, remote: RemoteSlice, pages: &'p [Page]) -> Self {
        Self::new(RequestKind::Write, region, remote, pages)
    }

    /// A write whose last page also completes the peer's next receive, with `imm`. On RC all pages
    /// have arrived by then. The length in that receive's result is the last page's.
    #[inline]
    pub fn write_with_imm(
        region: Region<K>,
        remote: RemoteSlice,
        pages: &'p [Page],
        imm: u32,
    ) -> Self {
        let mut list = Self::write(region, remote, pages);
        list.transfer.imm = Immediate::OnLast(imm);
        list
    }
}

impl<'p, T: Reliable, K: RegionKind> PageList<'p, T, K>
where
    Region<K>: Writable,
{
    /// Reads each of `pages` from `remote` into `region`.
    #[inline]
    pub fn read(region: Region<K>, remote: RemoteSlice, pages: &'p [Page]) -> Self {
        Self::new(RequestKind::Read, region, remote, pages)
    }
}

#[cfg(feature = "efa")]
impl<'p, K: RegionKind> PageList<'p, Srd, K> {
    /// Writes each of `pages` from `region` to `remote` at the peer `to`, in any order. The peer is
    /// not told, and must hold an address handle for this queue pair's device.
    #[inline]
    pub fn write_to(
        region: Region<K>,
        remote: RemoteSlice,
        pages: &'p [Page],
        to: &AddressHandle,
    ) -> Self {
        Self {
            destination: Some(to.clone()),
            ..Self::new(RequestKind::Write, region, remote, pages)
        }
    }

    /// A write whose last page also completes one of the peer's receives, with `imm`. All pages of
    /// this list have arrived by then, and if one fails, the peer is not told.
    ///
    /// SRD has no order, so the last page is held back until the others have succeeded, and is
    /// posted by the poll that finds this. **The peer is told only while you poll this queue pair's
    /// CQ**, and one round trip later than on RC.
    #[inline]
    pub fn write_to_with_imm(
        region: Region<K>,
        remote: RemoteSlice,
        pages: &'p [Page],
        to: &AddressHandle,
        imm: u32,
    ) -> Self {
        let mut list = Self::write_to(region, remote, pages, to);
        list.transfer.imm = Immediate::OnLast(imm);
        list
    }

    /// Reads each of `pages` from `remote` at the peer `from` into `region`, in any order. The peer
    /// must hold an address handle for this queue pair's device.
    #[inline]
    pub fn read_from(
        region: Region<K>,
        remote: RemoteSlice,
        pages: &'p [Page],
        from: &AddressHandle,
    ) -> Self
    where
        Region<K>: Writable,
    {
        Self {
            destination: Some(from.clone()),
            ..Self::new(RequestKind::Read, region, remote, pages)
        }
    }
}

impl<T: Transport, K: RegionKind> fmt::Debug for PageList<'_, T, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Transfer { kind, pages, .. } = self.transfer;
        write!(f, "PageList({kind} of {} pages on {})", pages.len(), T::KIND)
    }
}

/// What each page of a list is checked against, and which operation it becomes.
#[derive(Clone, Copy)]
pub(super) struct PageRules {
    is_read: bool,
    imm: Immediate,
    longest: u32,
    remote: RemoteSlice,
}

impl<'p> Transfer<'p> {
    /// There is at least one, since a list must have a work request to have a result.
    pub fn pages(&self) -> &'p [Page] {
        const NO_BYTES: &[Page] = &[Page::new(0, 0, 0)];
        if self.pages.is_empty() { NO_BYTES } else { self.pages }
    }

    /// Whether the last page tells the peer of others before it.
    pub fn announces_earlier_pages(&self) -> bool {
        matches!(self.imm, Immediate::OnLast(_)) && self.pages.len() > 1
    }

    /// Makes the checks that hold for the whole list.
    #[inline]
    pub fn rules(&self, limits: &Limits) -> Result<PageRules, PostError> {
        let Self { kind, remote, imm, .. } = *self;
        let is_read = kind == RequestKind::Read;
        if is_read && limits.read_depth == 0 {
            return Err(PostError::ZeroReadDepth);
        }
        if is_read && !matches!(imm, Immediate::None) {
            let reason = "a read carries no immediate: send one when the list has completed";
            return Err(PostError::Unsupported { reason });
        }
        let needed = if is_read { Access::READ } else { Access::WRITE };
        if !remote.access().contains(needed) {
            return Err(PostError::RemoteAccessDenied { needed });
        }
        Ok(PageRules { is_read, imm, longest: limits.max_rdma().min(MAX_PIECE as u32), remote })
    }
}

impl PageRules {
    #[inline(always)]
    pub fn imm_of_earlier_pages(self) -> Option<u32> {
        if let Immediate::OnEach(imm) = self.imm { Some(imm) } else { None }
    }

    #[inline(always)]
    pub fn imm_of_last_page(self) -> Option<u32> {
        if let Immediate::OnLast(imm) = self.imm { Some(imm) } else { self.imm_of_earlier_pages() }
    }

    #[inline(always)]
    pub fn is_read(self) -> bool {
        self.is_read
    }

    /// Whether the page is short enough, and inside the remote slice.
    #[inline(always)]
    pub fn allows(self, page: &Page) -> bool {
        page.len <= self.longest as usize
            && page
                .remote_offset
                .checked_add(page.len as u64)
                .is_some_and(|end| end <= self.remote.len())
    }

    /// For a page that it [`allows`](Self::allows).
    #[inline(always)]
    pub fn remote_of(self, page: &Page) -> Remote {
        let start = start_of(self.remote);
        Remote { address: start.address + page.remote_offset, ..start }
    }

    /// Why the page at `index` was not taken, from a region of `local_len` bytes.
    #[cold]
    pub fn refusal(self, page: Page, index: usize, local_len: u64) -> PostError {
        let len = page.len as u64;
        let outside = |limit: u64, offset: u64, is_remote: bool| {
            let end = offset.saturating_add(len);
            let error = PostError::PageOutOfBounds { index: index as u32, is_remote, end, limit };
            offset.checked_add(len).is_none_or(|end| end > limit).then_some(error)
        };
        outside(local_len, page.local_offset as u64, false)
            .or(outside(self.remote.len(), page.remote_offset, true))
            .unwrap_or(PostError::MessageTooLong { len, limit: self.longest })
    }
}
