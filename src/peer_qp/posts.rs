//! The requests that RC and SRD both have.

use super::{Either, PeerQp, either};
use crate::error::Refused;
use crate::memory::{Region, RegionKind};
use crate::post::{Page, PageList, Readable, Request, Writable};
use crate::values::RemoteSlice;

/// # Posting
///
/// Each of these is refused as [`Qp::post`](crate::Qp::post) or
/// [`Qp::post_pages`](crate::Qp::post_pages) is, with its memory.
impl PeerQp {
    /// Posts `memory` for a message. An immediate of a write needs only `()`.
    #[inline]
    pub fn post_recv<M: Writable>(
        &mut self,
        tag: u64,
        memory: M,
    ) -> Result<(), Refused<M::Returned>> {
        either!(&mut self.0, qp => qp.post_recv(tag, memory))
    }

    /// Sends `memory` into one of the peer's receives.
    #[inline]
    pub fn post_send<M: Readable>(
        &mut self,
        tag: u64,
        memory: M,
    ) -> Result<(), Refused<M::Returned>> {
        match &mut self.0 {
            Either::Rc(qp) => qp.post(tag, Request::send(memory)),
            #[cfg(feature = "efa")]
            Either::Srd(qp, peer) => qp.post(tag, Request::send_to(memory, peer)),
        }
    }

    /// A send whose receiver also gets `imm`.
    #[inline]
    pub fn post_send_with_imm<M: Readable>(
        &mut self,
        tag: u64,
        memory: M,
        imm: u32,
    ) -> Result<(), Refused<M::Returned>> {
        match &mut self.0 {
            Either::Rc(qp) => qp.post(tag, Request::send_with_imm(memory, imm)),
            #[cfg(feature = "efa")]
            Either::Srd(qp, peer) => qp.post(tag, Request::send_to_with_imm(memory, peer, imm)),
        }
    }

    /// Writes `memory` to the start of `to`. The peer is not told.
    #[inline]
    pub fn post_write<M: Readable>(
        &mut self,
        tag: u64,
        memory: M,
        to: RemoteSlice,
    ) -> Result<(), Refused<M::Returned>> {
        match &mut self.0 {
            Either::Rc(qp) => qp.post(tag, Request::write(memory, to)),
            #[cfg(feature = "efa")]
            Either::Srd(qp, peer) => qp.post(tag, Request::write_to(memory, to, peer)),
        }
    }

    /// A write that also completes one of the peer's receives, with `imm`.
    #[inline]
    pub fn post_write_with_imm<M: Readable>(
        &mut self,
        tag: u64,
        memory: M,
        to: RemoteSlice,
        imm: u32,
    ) -> Result<(), Refused<M::Returned>> {
        match &mut self.0 {
            Either::Rc(qp) => qp.post(tag, Request::write_with_imm(memory, to, imm)),
            #[cfg(feature = "efa")]
            Either::Srd(qp, peer) => {
                qp.post(tag, Request::write_to_with_imm(memory, to, peer, imm))
            }
        }
    }

    /// Fills the length of `memory` from the start of `from`.
    #[inline]
    pub fn post_read<M: Writable>(
        &mut self,
        tag: u64,
        memory: M,
        from: RemoteSlice,
    ) -> Result<(), Refused<M::Returned>> {
        match &mut self.0 {
            Either::Rc(qp) => qp.post(tag, Request::read(memory, from)),
            #[cfg(feature = "efa")]
            Either::Srd(qp, peer) => qp.post(tag, Request::read_from(memory, from, peer)),
        }
    }

    /// Writes each of `pages` from `region` to `remote`, as one [`PageList`]. The peer is not told.
    #[inline]
    pub fn write_pages<K: RegionKind>(
        &mut self,
        tag: u64,
        region: Region<K>,
        remote: RemoteSlice,
        pages: &[Page],
    ) -> Result<(), Refused<Region<K>>> {
        match &mut self.0 {
            Either::Rc(qp) => qp.post_pages(tag, PageList::write(region, remote, pages)),
            #[cfg(feature = "efa")]
            Either::Srd(qp, peer) => {
                qp.post_pages(tag, PageList::write_to(region, remote, pages, peer))
            }
        }
    }

    /// Writes `pages`, and completes one of the peer's receives with `imm` once all have arrived.
    /// On SRD that happens only while you poll this queue pair's CQ.
    #[inline]
    pub fn write_pages_with_imm<K: RegionKind>(
        &mut self,
        tag: u64,
        region: Region<K>,
        remote: RemoteSlice,
        pages: &[Page],
        imm: u32,
    ) -> Result<(), Refused<Region<K>>> {
        match &mut self.0 {
            Either::Rc(qp) => {
                qp.post_pages(tag, PageList::write_with_imm(region, remote, pages, imm))
            }
            #[cfg(feature = "efa")]
            Either::Srd(qp, peer) => {
                qp.post_pages(tag, PageList::write_to_with_imm(region, remote, pages, peer, imm))
            }
        }
    }

    /// Writes `pages`, each of which completes one of the peer's receives with `imm`; see
    /// [`PageList::with_imm_on_each_page`].
    #[inline]
    pub fn write_pages_with_imm_on_each<K: RegionKind>(
        &mut self,
        tag: u64,
        region: Region<K>,
        remote: RemoteSlice,
        pages: &[Page],
        imm: u32,
    ) -> Result<(), Refused<Region<K>>> {
        match &mut self.0 {
            Either::Rc(qp) => qp
                .post_pages(tag, PageList::write(region, remote, pages).with_imm_on_each_page(imm)),
            #[cfg(feature = "efa")]
            Either::Srd(qp, peer) => {
                let list = PageList::write_to(region, remote, pages, peer);
                qp.post_pages(tag, list.with_imm_on_each_page(imm))
            }
        }
    }

    /// Reads each of `pages` from `remote` into `region`, as one [`PageList`].
    #[inline]
    pub fn read_pages<K: RegionKind>(
        &mut self,
        tag: u64,
        region: Region<K>,
        remote: RemoteSlice,
        pages: &[Page],
    ) -> Result<(), Refused<Region<K>>>
    where
        Region<K>: Writable,
    {
        match &mut self.0 {
            Either::Rc(qp) => qp.post_pages(tag, PageList::read(region, remote, pages)),
            #[cfg(feature = "efa")]
            Either::Srd(qp, peer) => {
                qp.post_pages(tag, PageList::read_from(region, remote, pages, peer))
            }
        }
    }
}
