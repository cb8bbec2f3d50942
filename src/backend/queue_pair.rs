//! A C queue pair, and the writers for its two queues.

use std::sync::Arc;

use super::verbs::{ProviderHabits, RawFailure};
use super::{Backend, Matcher, Piece, ProviderCq, ProviderSrq, RecvWriter, SendWriter};
use super::{efa, mlx5, verbs};
use crate::sys::{self, Errno, ibv_qp_attr, ibv_qp_cap, ibv_recv_wr, ibv_send_wr};

/// What a queue pair is made with.
#[derive(Clone)]
pub(crate) struct Surroundings {
    pub pd: Arc<sys::Pd>,
    pub send_cq: ProviderCq,
    pub recv_cq: ProviderCq,
    pub srq: Option<ProviderSrq>,
}

impl Surroundings {
    pub fn parents(&self) -> sys::QpParents {
        sys::QpParents {
            pd: self.pd.clone(),
            send_cq: self.send_cq.handle().clone(),
            recv_cq: self.recv_cq.handle().clone(),
            srq: self.srq.as_ref().map(|srq| srq.handle.clone()),
            domain: None,
            _named: None,
        }
    }

    /// One queue is driven either by us or by the provider, and so are all that share a CQ.
    fn require(&self, backend: Backend) -> Result<(), Errno> {
        let agrees = [&self.send_cq, &self.recv_cq].iter().all(|cq| cq.backend() == backend)
            && self.srq.as_ref().is_none_or(|srq| srq.backend() == backend);
        if agrees { Ok(()) } else { Err(Errno(libc::EINVAL)) }
    }
}

pub(crate) struct ProviderQp {
    /// It comes first, so that it is dropped before the queue pair is destroyed.
    way: Way,
    handle: sys::Qp,
    habits: ProviderHabits,
    srq: Option<ProviderSrq>,
}

enum Way {
    Verbs,
    Efa(efa::SrdQp),
    Mlx5(mlx5::QpRings),
}

impl ProviderQp {
    /// Makes a queue pair with the back end of its CQs. Also returns the capacities granted.
    pub fn create(
        around: &Surroundings,
        qp_type: sys::ibv_qp_type,
        cap: ibv_qp_cap,
    ) -> Result<(Self, ibv_qp_cap), Errno> {
        around.require(around.send_cq.backend())?;
        let (Some(send_cq), Some(recv_cq)) = (&around.send_cq.direct, &around.recv_cq.direct)
        else {
            let (handle, granted) = sys::Qp::create(&around.parents(), qp_type, cap)?;
            return Ok((Self::new(Way::Verbs, handle, around), granted));
        };
        let (rings, handle, granted) =
            mlx5::QpRings::create(around.parents(), qp_type, cap, send_cq, recv_cq)?;
        Ok((Self::new(Way::Mlx5(rings), handle, around), granted))
    }

    /// As `create`, for SRD. `byte` is a registered one that `registration` keeps alive. Requests
    /// without bytes name it with a length of 0, so the device never touches it.
    pub fn create_srd(
        around: &Surroundings,
        cap: ibv_qp_cap,
        unsolicited_writes: bool,
        byte: Piece,
        registration: sys::Keep,
    ) -> Result<(Self, ibv_qp_cap), Errno> {
        around.require(Backend::Verbs)?;
        let features = sys::Efa::of(around.pd.parents()).ok_or(Errno(libc::EOPNOTSUPP))?.features;
        let parents = sys::QpParents { _named: Some(registration), ..around.parents() };
        let (handle, granted) = sys::Qp::create_srd(&parents, cap, unsolicited_writes)?;
        // SAFETY: it is an SRD queue pair. `way` is dropped before it, and `exclusively` is around
        // each modify and query.
        let srd = unsafe { efa::SrdQp::new(handle.as_ptr(), features, Piece { len: 0, ..byte }) };
        Ok((Self::new(Way::Efa(srd), handle, around), granted))
    }

    /// For a queue pair that other code made. The provider goes on driving it.
    pub fn adopt(handle: sys::Qp, around: &Surroundings) -> Self {
        Self::new(Way::Verbs, handle, around)
    }

    fn new(way: Way, handle: sys::Qp, around: &Surroundings) -> Self {
        Self { way, handle, habits: around.send_cq.habits, srq: around.srq.clone() }
    }

    /// The length of the longest read or write, where that is not the port's longest message.
    pub fn own_rdma_limit(&self) -> Option<u32> {
        match &self.way {
            Way::Efa(srd) => Some(srd.rdma_limit()),
            _ => None,
        }
    }

    /// Gives the ends of the send queue, for requests whose ids have `serial`. `None` if its ring
    /// has no room for `depth`; a provider checks that at each post.
    ///
    /// # Safety
    /// The queue is empty: the queue pair is new or freshly reset, or was adopted with nothing in
    /// flight. It has no other writer, and this one goes at the next RESET.
    pub unsafe fn open_sends(
        &self,
        depth: u32,
        max_pieces: u32,
        serial: u32,
    ) -> Option<(SendWriter, Matcher)> {
        let matcher = Matcher::by_id(self.number(), serial);
        Some(match &self.way {
            Way::Verbs => {
                let writer = verbs::SendWriter::new(&self.handle, max_pieces, self.habits);
                (SendWriter::Verbs(writer), matcher)
            }
            Way::Efa(srd) => {
                let writer = srd.writer();
                (SendWriter::Efa(writer), Matcher { held: Some(srd.held()), ..matcher })
            }
            Way::Mlx5(rings) => {
                // SAFETY: passed on from the caller.
                let (writer, matcher) = unsafe { rings.open_sends(depth) }?;
                (SendWriter::Mlx5(writer), matcher)
            }
        })
    }

    /// # Safety
    /// As `open_sends`.
    pub unsafe fn open_receives(
        &self,
        depth: u32,
        max_pieces: u32,
        serial: u32,
    ) -> Option<(RecvWriter, Matcher)> {
        let stand_in = match &self.way {
            Way::Verbs => None,
            Way::Efa(srd) => Some(srd.empty_piece()),
            Way::Mlx5(rings) => {
                // SAFETY: passed on from the caller.
                let (writer, matcher) = unsafe { rings.open_receives(depth) }?;
                return Some((RecvWriter::Mlx5(writer), matcher));
            }
        };
        let writer = verbs::RecvWriter::of_qp(&self.handle, max_pieces, self.habits, stand_in);
        Some((RecvWriter::Verbs(writer), Matcher::by_id(self.number(), serial)))
    }

    /// For the receives that it takes from its SRQ, through every RESET.
    pub fn srq_matcher(&self) -> Option<Matcher> {
        let srq = self.srq.as_ref()?;
        match &self.way {
            Way::Mlx5(rings) => rings.srq_matcher(srq.direct.clone()?),
            _ => Some(srq.verbs_matcher(self.number())),
        }
    }

    fn exclusively<R>(&mut self, call: impl FnOnce(&mut sys::Qp) -> R) -> R {
        match &self.way {
            Way::Efa(srd) => srd.exclusively(|| call(&mut self.handle)),
            _ => call(&mut self.handle),
        }
    }

    pub fn modify(&mut self, attr: ibv_qp_attr, mask: u32) -> Result<(), Errno> {
        self.exclusively(|handle| handle.modify(attr, mask))
    }

    pub fn query(&mut self, mask: u32) -> Result<ibv_qp_attr, Errno> {
        self.exclusively(|handle| handle.query(mask))
    }

    pub fn attach(&mut self, group: [u8; 16], lid: u16) -> Result<(), Errno> {
        self.handle.attach(group, lid)
    }

    pub fn detach(&mut self, group: [u8; 16], lid: u16) -> Result<(), Errno> {
        self.handle.detach(group, lid)
    }

    /// Has the provider look at the send queue again. `max_sge` is the one that it granted.
    pub fn ring_again(&mut self, max_sge: u32) {
        if let Way::Verbs = self.way {
            verbs::ring_with_refused_request(&mut self.handle, max_sge);
        }
    }

    /// # Safety
    /// As `ibv_post_send`. The queue has no writer, and the provider drives it.
    #[inline]
    pub unsafe fn post_send_raw(
        &mut self,
        list: *mut ibv_send_wr,
    ) -> Result<(), RawFailure<ibv_send_wr>> {
        // SAFETY: passed on from the caller.
        unsafe { verbs::post_send(&mut self.handle, list) }
    }

    /// # Safety
    /// As `post_send_raw`.
    #[inline]
    pub unsafe fn post_recv_raw(
        &mut self,
        list: *mut ibv_recv_wr,
    ) -> Result<(), RawFailure<ibv_recv_wr>> {
        // SAFETY: passed on from the caller.
        unsafe { verbs::post_recv(&mut self.handle, list) }
    }

    pub fn number(&self) -> u32 {
        self.handle.number()
    }

    /// False in a forked child.
    #[inline]
    pub fn is_usable(&self) -> bool {
        self.handle.usable().is_ok()
    }

    pub fn as_raw(&self) -> *mut sys::ibv_qp {
        self.handle.as_ptr()
    }

    /// Gives the queue pair back to its former owner.
    pub fn disown(self) {
        drop(self.way);
        self.handle.disown();
    }

    /// Like dropping, but tells whether it worked. If not, the queue pair is leaked.
    pub fn destroy(self) -> Result<(), Errno> {
        let Self { way, handle, .. } = self;
        // The rings' lives must outlast the destroy, and the poller's posts must end before it.
        let rings = if let Way::Mlx5(rings) = way {
            Some(rings)
        } else {
            drop(way);
            None
        };
        handle.destroy().map_err(|(errno, handle)| {
            std::mem::forget((rings, handle));
            errno
        })
    }
}
