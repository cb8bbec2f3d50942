//! Queue pairs and shared receive queues.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::{self, null_mut};
use std::sync::Arc;

use super::bindings::*;
use super::handle::{Handle, Keep, resource};
use super::mlx5::Mlx5;
use super::{Cq, Efa, Errno, ParentDomain, Pd};

pub(crate) type Qp = Handle<ibv_qp>;
resource!(ibv_qp, ibv_destroy_qp, QpParents);

#[derive(Clone)]
pub(crate) struct QpParents {
    pub pd: Arc<Pd>,
    pub send_cq: Arc<Cq>,
    pub recv_cq: Arc<Cq>,
    pub srq: Option<Arc<Srq>>,
    /// Stands in for `pd`, and decides which doorbell register the queue pair gets.
    pub domain: Option<Arc<ParentDomain>>,
    /// Whatever else its requests name.
    pub _named: Option<Keep>,
}

impl Qp {
    /// Also returns the capacities that the driver granted.
    pub fn create(
        parents: &QpParents,
        qp_type: ibv_qp_type,
        cap: ibv_qp_cap,
    ) -> Result<(Self, ibv_qp_cap), Errno> {
        let context = parents.pd.parents();
        // SAFETY: these are constructors of queue pairs, and get the context that they belong to.
        // The classic attributes are a prefix of the extended ones.
        unsafe {
            Self::create_with(parents, qp_type, cap, |attr| match Mlx5::of(context) {
                Some(mlx5) => mlx5.create_qp(context.as_ptr(), attr),
                None => ibv_create_qp(attr.pd, ptr::from_mut(attr).cast()),
            })
        }
    }

    /// As `create`, for an extended queue pair of the transport SRD.
    pub fn create_srd(
        parents: &QpParents,
        cap: ibv_qp_cap,
        unsolicited_writes: bool,
    ) -> Result<(Self, ibv_qp_cap), Errno> {
        let context = parents.pd.parents();
        let provider = Efa::of(context).ok_or(Errno(libc::EOPNOTSUPP))?;
        // SAFETY: this is a constructor of queue pairs, and gets the context that it belongs to.
        unsafe {
            Self::create_with(parents, IBV_QPT_DRIVER, cap, |attr| {
                provider.create_qp(context.as_ptr(), attr, unsolicited_writes)
            })
        }
    }

    /// # Safety
    /// `constructor` returns null with `errno` set, or a new queue pair with those attributes.
    unsafe fn create_with(
        parents: &QpParents,
        qp_type: ibv_qp_type,
        cap: ibv_qp_cap,
        constructor: impl FnOnce(&mut ibv_qp_init_attr_ex) -> *mut ibv_qp,
    ) -> Result<(Self, ibv_qp_cap), Errno> {
        let context = parents.pd.parents();
        if ![&parents.send_cq, &parents.recv_cq]
            .iter()
            .all(|c| Arc::ptr_eq(&c.parents().0, context))
        {
            return Err(Errno(libc::EINVAL));
        }
        // With its padding zeroed, as for an SRQ.
        let mut zeroed = MaybeUninit::<ibv_qp_init_attr_ex>::zeroed();
        // SAFETY: zeros are a valid value.
        let attr = unsafe { zeroed.assume_init_mut() };
        attr.send_cq = parents.send_cq.as_ptr();
        attr.recv_cq = parents.recv_cq.as_ptr();
        attr.srq = parents.srq.as_ref().map_or(null_mut(), |srq| srq.as_ptr());
        attr.cap = cap;
        attr.qp_type = qp_type;
        attr.comp_mask = IBV_QP_INIT_ATTR_PD;
        attr.pd = parents.domain.as_ref().map_or(parents.pd.as_ptr(), |domain| domain.as_pd());
        // SAFETY: every object named is live, of one provider, and kept as a parent.
        let qp = unsafe { Self::own(constructor(attr), parents.clone()) }?;
        Ok((qp, attr.cap))
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the QP is live, and its number does not change.
        unsafe { (*self.as_ptr()).qp_num }
    }

    /// This and `query` write `qp->state`, which posts read without a lock. So whoever posts
    /// through the pointer must keep those apart.
    pub fn modify(&mut self, mut attr: ibv_qp_attr, mask: u32) -> Result<(), Errno> {
        // SAFETY: the QP is live, and `attr` is writable.
        Errno::check(unsafe { ibv_modify_qp(self.usable()?, &mut attr, mask as c_int) })
    }

    pub fn query(&mut self, mask: u32) -> Result<ibv_qp_attr, Errno> {
        // A driver that answers without filling in the state must not look like RESET.
        let mut attr = ibv_qp_attr { qp_state: IBV_QPS_UNKNOWN, ..Default::default() };
        let mut init = ibv_qp_init_attr::default();
        // SAFETY: the QP is live, and both outputs are writable.
        Errno::check(unsafe { ibv_query_qp(self.usable()?, &mut attr, mask as c_int, &mut init) })?;
        Ok(attr)
    }

    pub fn attach(&mut self, group: [u8; 16], lid: u16) -> Result<(), Errno> {
        // SAFETY: the QP is live, and the GID is only read.
        Errno::check(unsafe { ibv_attach_mcast(self.usable()?, &ibv_gid { raw: group }, lid) })
    }

    pub fn detach(&mut self, group: [u8; 16], lid: u16) -> Result<(), Errno> {
        // SAFETY: the QP is live, and the GID is only read.
        Errno::check(unsafe { ibv_detach_mcast(self.usable()?, &ibv_gid { raw: group }, lid) })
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
            init.srq_context = ptr::without_provenance_mut(id);
            init.attr = attr;
            Self::own(ibv_create_srq(pd.as_ptr(), init), (pd.clone(), requests))
        }
    }

    pub fn set_limit(&self, srq_limit: u32) -> Result<(), Errno> {
        let mut attr = ibv_srq_attr { srq_limit, ..Default::default() };
        // SAFETY: the SRQ is live.
        Errno::check(unsafe { ibv_modify_srq(self.as_ptr(), &mut attr, IBV_SRQ_LIMIT as c_int) })
    }
}
