//! Exchanging handles with programs written on the rdma-sys crate.
//!
//! Both crates describe the same C types, so each conversion is a pointer cast.

use crate::cq::{Cq, CqHandle};
use crate::device::{Device, Pd};
use crate::error::Result;
use crate::kinds::{Mode, State, Transport};
use crate::qp::{AnyQp, Qp, QpConfig};

impl Device {
    /// [`from_raw`](Self::from_raw) with rdma-sys's type.
    ///
    /// # Safety
    /// As there.
    pub unsafe fn from_rdma_sys(context: *mut rdma_sys::ibv_context) -> Result<Self> {
        // SAFETY: passed on from the caller.
        unsafe { Self::from_raw(context.cast()) }
    }

    /// [`as_raw`](Self::as_raw) in rdma-sys's type.
    pub fn as_rdma_sys(&self) -> *mut rdma_sys::ibv_context {
        self.as_raw().cast()
    }
}

impl Pd {
    /// [`from_raw`](Self::from_raw) with rdma-sys's type.
    ///
    /// # Safety
    /// As there.
    pub unsafe fn from_rdma_sys(device: &Device, pd: *mut rdma_sys::ibv_pd) -> Result<Self> {
        // SAFETY: passed on from the caller.
        unsafe { Self::from_raw(device, pd.cast()) }
    }

    /// [`as_raw`](Self::as_raw) in rdma-sys's type.
    pub fn as_rdma_sys(&self) -> *mut rdma_sys::ibv_pd {
        self.as_raw().cast()
    }
}

impl Cq {
    /// [`from_raw`](Self::from_raw) with rdma-sys's type.
    ///
    /// # Safety
    /// As there.
    pub unsafe fn from_rdma_sys(device: &Device, cq: *mut rdma_sys::ibv_cq) -> Result<Self> {
        // SAFETY: passed on from the caller.
        unsafe { Self::from_raw(device, cq.cast()) }
    }

    /// [`as_raw`](Self::as_raw) in rdma-sys's type.
    pub fn as_rdma_sys(&self) -> *mut rdma_sys::ibv_cq {
        self.as_raw().cast()
    }
}

impl<T: Transport, M: Mode> AnyQp<T, M> {
    /// [`from_raw`](Self::from_raw) with rdma-sys's type.
    ///
    /// # Safety
    /// As there.
    pub unsafe fn from_rdma_sys(
        pd: &Pd,
        cq: &impl AsRef<CqHandle>,
        config: QpConfig,
        qp: *mut rdma_sys::ibv_qp,
    ) -> Result<Self> {
        // SAFETY: passed on from the caller.
        unsafe { Self::from_raw(pd, cq, config, qp.cast()) }
    }
}

impl<S: State, T: Transport, M: Mode> Qp<S, T, M> {
    /// [`as_raw`](Self::as_raw) in rdma-sys's type.
    pub fn as_rdma_sys(&self) -> *mut rdma_sys::ibv_qp {
        self.as_raw().cast()
    }
}
