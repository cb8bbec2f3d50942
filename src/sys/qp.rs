//! Queue pairs and shared receive queues.

use std::ffi::{c_int, c_void};
use std::mem::{MaybeUninit, replace, transmute};
use std::ptr::{self, null_mut};
use std::sync::Arc;

use super::bindings::*;
use super::handle::{Handle, Keep, resource};
use super::{Cq, Errno, Pd};

pub(crate) type Qp = Handle<ibv_qp>;
resource!(ibv_qp, ibv_destroy_qp, QpParents);

#[derive(Clone)]
pub(crate) struct QpParents {
    pub pd: Arc<Pd>,
    pub send_cq: Arc<Cq>,
    pub recv_cq: Arc<Cq>,
    pub srq: Option<Arc<Srq>>,
}

impl Qp {
    /// Also returns the capacities that the driver granted.
    pub fn create(
        parents: &QpParents,
        qp_type: ibv_qp_type,
        cap: ibv_qp_cap,
    ) -> Result<(Self, ibv_qp_cap), Errno> {
        let context = parents.pd.parents();
        if ![&parents.send_cq, &parents.recv_cq]
            .iter()
            .all(|c| Arc::ptr_eq(&c.parents().0, context))
        {
            return Err(Errno(libc::EINVAL));
        }
        // With its padding zeroed, as for an SRQ.
        let mut zeroed = MaybeUninit::<ibv_qp_init_attr>::zeroed();
        // SAFETY: zeros are a valid value.
        let attr = unsafe { zeroed.assume_init_mut() };
        (attr.send_cq, attr.recv_cq) = (parents.send_cq.as_ptr(), parents.recv_cq.as_ptr());
        attr.srq = parents.srq.as_ref().map_or(null_mut(), |srq| srq.as_ptr());
        (attr.cap, attr.qp_type) = (cap, qp_type);
        // SAFETY: every object named is live, of one provider, and kept as a parent.
        let qp = unsafe { Self::own(ibv_create_qp(parents.pd.as_ptr(), attr), parents.clone()) }?;
        Ok((qp, attr.cap))
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the QP is live, and its number does not change.
        unsafe { (*self.as_ptr()).qp_num }
    }

    pub fn modify(&mut self, mut attr: ibv_qp_attr, mask: u32) -> Result<(), Errno> {
        // SAFETY: the QP is live. The call writes `qp->state` unlocked, hence `&mut self`.
        Errno::check(unsafe { ibv_modify_qp(self.as_ptr(), &mut attr, mask as c_int) })
    }

    pub fn query(&mut self, mask: u32) -> Result<ibv_qp_attr, Errno> {
        // A driver that answers without filling in the state must not look like RESET.
        let mut attr = ibv_qp_attr { qp_state: IBV_QPS_UNKNOWN, ..Default::default() };
        let mut init = ibv_qp_init_attr::default();
        // SAFETY: the QP is live. The call writes `qp->state` unlocked, hence `&mut self`.
        Errno::check(unsafe { ibv_query_qp(self.as_ptr(), &mut attr, mask as c_int, &mut init) })?;
        Ok(attr)
    }

    pub fn attach(&mut self, group: [u8; 16], lid: u16) -> Result<(), Errno> {
        // SAFETY: the QP is live, and the GID is only read.
        Errno::check(unsafe { ibv_attach_mcast(self.as_ptr(), &ibv_gid { raw: group }, lid) })
    }

    pub fn detach(&mut self, group: [u8; 16], lid: u16) -> Result<(), Errno> {
        // SAFETY: the QP is live, and the GID is only read.
        Errno::check(unsafe { ibv_detach_mcast(self.as_ptr(), &ibv_gid { raw: group }, lid) })
    }

    pub fn post_send(&self) -> Post<ibv_send_wr> {
        Post::new(self.as_ptr(), self.parents().pd.parents().ops().post_send)
    }

    pub fn post_recv(&self) -> Post<ibv_recv_wr> {
        Post::new(self.as_ptr(), self.parents().pd.parents().ops().post_recv)
    }
}

pub(crate) type Srq = Handle<ibv_srq>;
resource!(ibv_srq, ibv_destroy_srq, (Arc<Pd>, Keep));

impl Srq {
    /// `id` comes back in this SRQ's events. `requests` is kept until it is destroyed.
    pub fn create(
        pd: &Arc<Pd>,
        attr: ibv_srq_attr,
        id: usize,
        requests: Keep,
    ) -> Result<Self, Errno> {
        // libibverbs copies this struct over a longer one, whose `comp_mask` gets our padding.
        let mut zeroed = MaybeUninit::<ibv_srq_init_attr>::zeroed();
        // SAFETY: zeros are a valid value. The PD is live, and is kept as a parent.
        unsafe {
            let init = zeroed.assume_init_mut();
            (init.srq_context, init.attr) = (ptr::without_provenance_mut(id), attr);
            Self::own(ibv_create_srq(pd.as_ptr(), init), (pd.clone(), requests))
        }
    }

    pub fn set_limit(&self, srq_limit: u32) -> Result<(), Errno> {
        let mut attr = ibv_srq_attr { srq_limit, ..Default::default() };
        // SAFETY: the SRQ is live.
        Errno::check(unsafe { ibv_modify_srq(self.as_ptr(), &mut attr, IBV_SRQ_LIMIT as c_int) })
    }

    pub fn post_recv(&self) -> Post<ibv_recv_wr> {
        Post::new(self.as_ptr(), self.parents().0.parents().ops().post_srq_recv)
    }
}

/// What send and receive requests have in common.
pub(crate) trait WorkRequest: Copy + Default {
    fn id(&self) -> u64;
    fn set_id(&mut self, id: u64);
    fn sges(&self) -> (*mut ibv_sge, c_int);
    fn set_next(&mut self, next: *mut Self);
    fn set_sges(&mut self, list: *mut ibv_sge, count: c_int);
}

macro_rules! work_request {
    ($($c_type:ty),*) => {$(
        impl WorkRequest for $c_type {
            fn id(&self) -> u64 {
                self.wr_id
            }

            fn sges(&self) -> (*mut ibv_sge, c_int) {
                (self.sg_list, self.num_sge)
            }

            #[inline]
            fn set_id(&mut self, id: u64) {
                self.wr_id = id;
            }

            #[inline]
            fn set_next(&mut self, next: *mut Self) {
                self.next = next;
            }

            #[inline]
            fn set_sges(&mut self, list: *mut ibv_sge, count: c_int) {
                (self.sg_list, self.num_sge) = (list, count);
            }
        }
    )*};
}
work_request!(ibv_send_wr, ibv_recv_wr);

type PostFn<Queue, W> = unsafe extern "C" fn(*mut Queue, *mut W, *mut *mut W) -> c_int;

/// One of the three posting functions, looked up once and bound to its queue.
pub(crate) struct Post<W> {
    queue: *mut c_void,
    post: PostFn<c_void, W>,
    /// Where the provider names a refused request. Null between calls, which saves each a store.
    bad: *mut W,
}

// SAFETY: the pointers are used only by `call`, whose caller vouches for them.
unsafe impl<W> Send for Post<W> {}
// SAFETY: as above.
unsafe impl<W> Sync for Post<W> {}

impl<W> Post<W> {
    fn new<Queue>(queue: *mut Queue, post: Option<PostFn<Queue, W>>) -> Self {
        // SAFETY: thin pointers have one ABI, whatever they point to.
        let erase = |post| unsafe { transmute::<PostFn<Queue, W>, PostFn<c_void, W>>(post) };
        Self { queue: queue.cast(), post: post.map_or(Self::unsupported, erase), bad: null_mut() }
    }

    unsafe extern "C" fn unsupported(_: *mut c_void, first: *mut W, bad: *mut *mut W) -> c_int {
        // SAFETY: `call` passes a writable pointer.
        unsafe { *bad = first };
        libc::EOPNOTSUPP
    }

    /// On failure gives the first request that was not taken, or null if the provider named none.
    ///
    /// # Safety
    /// The queue is live, and no QP that is being modified or queried. The list is well formed, and
    /// what it names stays valid until the device is done with it.
    #[inline(always)]
    pub unsafe fn call(&mut self, first: *mut W) -> Result<(), (Errno, *mut W)> {
        // SAFETY: passed on from the caller.
        let code = unsafe { (self.post)(self.queue, first, &mut self.bad) };
        Errno::check(code).map_err(|errno| (errno, replace(&mut self.bad, null_mut())))
    }
}
