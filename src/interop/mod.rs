//! Taking over C handles that other code made.
#![allow(unsafe_code)]

#[cfg(feature = "rdma-sys")]
mod rdma_sys_casts;

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;

use crate::backend::ProviderQp;
use crate::cq::{Cq, CqHandle};
use crate::device::select::refuse_iwarp;
use crate::device::{Device, Pd};
use crate::error::{Error, Result};
use crate::kinds::{Mode, Transport};
use crate::qp::{AnyQp, Plan, QpConfig};
use crate::sys;

fn null(what: &str) -> Error {
    Error::invalid(format!("cannot take over the {what}: it is a null pointer"))
}

fn require(holds: bool, otherwise: &str) -> Result<()> {
    if holds {
        Ok(())
    } else {
        Err(Error::invalid(format!("cannot take over the handle: {otherwise}")))
    }
}

impl Device {
    /// Takes over an open device. Its event descriptor becomes non-blocking.
    ///
    /// On an error, here and in the `from_raw` of [`Pd`], [`Cq`] and [`AnyQp`],
    /// the handle stays the caller's.
    ///
    /// # Safety
    /// `context` is open, and from now on nobody else closes it or reads its events. What the
    /// caller still has on it is destroyed before this and all that is made from it are dropped.
    pub unsafe fn from_raw(context: *mut sys::ibv_context) -> Result<Self> {
        // SAFETY: passed on from the caller.
        let context = unsafe { sys::Context::own(context, ()) }.map_err(|_| null("context"))?;
        let context = ManuallyDrop::new(context);
        let entry = context.entry();
        refuse_iwarp(&entry)?;
        let info = Self::examine(&context, &entry.name)?;
        Ok(Self::new(ManuallyDrop::into_inner(context), entry.name, info).with_best_port())
    }
}

impl Pd {
    /// Takes over a protection domain of `device`.
    ///
    /// # Safety
    /// `pd` is live, and from now on nobody else deallocates it. It has no thread domain.
    pub unsafe fn from_raw(device: &Device, pd: *mut sys::ibv_pd) -> Result<Self> {
        // SAFETY: the domain is null or live.
        let context = unsafe { pd.as_ref() }.ok_or_else(|| null("PD"))?.context;
        require(context == device.as_raw(), "the PD belongs to another context")?;
        // SAFETY: it is ours now, and needs only that context.
        let handle =
            unsafe { sys::Pd::own(pd, device.context().clone()) }.map_err(|_| null("PD"))?;
        Ok(Self { handle: Arc::new(handle), device: device.clone() })
    }
}

impl Cq {
    /// Takes over a CQ of `device`, and its `cq_context`. Completions of queue pairs that stay the
    /// caller's come as [`Raw`](crate::RequestKind::Raw). Its channel is not ours, so
    /// [`wait`](Self::wait) looks every 2 ms.
    ///
    /// # Safety
    /// `cq` is live, and from now on nobody else polls or destroys it. It is not single-threaded.
    /// Its channel, if it has one, outlives it. Its capacity covers the caller's queue pairs beside
    /// those of this library, and it holds no completion of a queue pair that no longer exists.
    pub unsafe fn from_raw(device: &Device, cq: *mut sys::ibv_cq) -> Result<Self> {
        if cq.is_null() {
            return Err(null("CQ"));
        }
        // SAFETY: the CQ is live and ours now, and needs only its context and the caller's channel.
        Self::adopt(device, |id| unsafe {
            require((*cq).context == device.as_raw(), "the CQ belongs to another context")?;
            (*cq).cq_context = ptr::without_provenance_mut(id.0);
            let handle = sys::Cq::own(cq, (device.context().clone(), None));
            Ok((handle.map_err(|_| null("CQ"))?, (*cq).cqe as u32))
        })
    }
}

impl<T: Transport, M: Mode> AnyQp<T, M> {
    /// Takes over a queue pair, in the state that a query reports. `cq` and `config` say what it
    /// was made with: its CQs, and depths and limits no greater than its own. It has no SRQ,
    /// and is not an SRD one.
    ///
    /// This is the way to options that this library lacks, such as those of `mlx5dv_create_qp`.
    /// Make the queue pair with the C call, on our [domain](Pd::as_raw) and [CQ](Cq::as_raw), and
    /// hand it over. An option that is set on a live queue pair, such as ECE by `ibv_set_ece`, needs
    /// only [`Qp::as_raw`](crate::Qp::as_raw).
    ///
    /// ```
    /// use qpair::{AnyQp, Device, QpConfig, Rc, Reset, ffi};
    ///
    /// #[link(name = "ibverbs")]
    /// unsafe extern "C" {
    ///     fn ibv_create_qp(pd: *mut ffi::ibv_pd, attr: *mut ffi::ibv_qp_init_attr) -> *mut ffi::ibv_qp;
    /// }
    ///
    /// let device = Device::open_default()?;
    /// let pd = device.alloc_pd()?;
    /// let cq = device.create_cq(64)?;
    /// let mut attr = ffi::ibv_qp_init_attr {
    ///     send_cq: cq.as_raw(),
    ///     recv_cq: cq.as_raw(),
    ///     qp_type: ffi::IBV_QPT_RC,
    ///     cap: ffi::ibv_qp_cap {
    ///         max_send_wr: 32,
    ///         max_recv_wr: 32,
    ///         max_send_sge: 1,
    ///         max_recv_sge: 1,
    ///         max_inline_data: 0,
    ///     },
    ///     ..Default::default()
    /// };
    /// // SAFETY: the domain and the CQ are live, and the new queue pair is used by nobody else.
    /// let adopted = unsafe {
    ///     let made = ibv_create_qp(pd.as_raw(), &mut attr);
    ///     AnyQp::<Rc>::from_raw(&pd, &cq, QpConfig::default(), made)?
    /// };
    /// let qp = adopted.downcast::<Reset>().expect("it is new").into_init()?;
    /// # Ok::<(), qpair::Error>(())
    /// ```
    ///
    /// # Safety
    /// `qp` is live, and from now on nobody else posts to it, modifies it or destroys it. Unless
    /// `M` is [`Raw`](crate::Raw), it has no request in flight and no completion left in a CQ, and
    /// completes its requests in the order of their posting. It has no thread domain. On
    /// mlx5 it takes no receive, read or atomic into device memory or memory with an
    /// [`iova`](crate::MrConfig::iova), unless it was made with scatter-to-CQE off. On EFA, no
    /// other thread has polled a CQ or dropped a queue pair of the device since `qp` was made.
    pub unsafe fn from_raw(
        pd: &Pd,
        cq: &impl AsRef<CqHandle>,
        config: QpConfig,
        qp: *mut sys::ibv_qp,
    ) -> Result<Self> {
        if qp.is_null() {
            return Err(null("QP"));
        }
        let plan = Plan::new(pd, cq.as_ref(), config, T::KIND, M::RAW)?;
        plan.check_adoption()?;
        let around = plan.surroundings();
        let parents = around.parents();
        // SAFETY: the QP is live, and once these checks hold it needs nothing but `parents`.
        let handle = unsafe {
            let cqs = (parents.send_cq.as_ptr(), parents.recv_cq.as_ptr());
            require((*qp).qp_type == T::KIND.code(), "the QP has another transport")?;
            require((*qp).pd == pd.as_raw(), "the QP belongs to another PD")?;
            require(((*qp).send_cq, (*qp).recv_cq) == cqs, "the QP completes on other CQs")?;
            require((*qp).srq.is_null() && parents.srq.is_none(), "the QP has an SRQ")?;
            require(
                !plan.number_is_stale((*qp).qp_num),
                "its number is a dropped QP's; poll the CQs first",
            )?;
            sys::Qp::own(qp, parents).map_err(|_| null("QP"))?
        };
        let mut core =
            Plan { is_ours: false, ..plan }.into_core(ProviderQp::adopt(handle, &around), 0);
        core.adopt()?;
        Ok(Self::wrap(core.into()))
    }
}
