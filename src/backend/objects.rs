//! The C objects around a queue pair, each with what its back end keeps beside it.

use std::sync::{Arc, Mutex, OnceLock};

use super::verbs::ProviderHabits;
use super::{Backend, Matcher, RecvWriter, Source, mlx5, verbs};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::mlx5::{AddressVector, Mlx5};
use crate::sys::{self, Errno};
use crate::wait::lock;

/// The provider of one open device.
pub(crate) struct Provider {
    context: Arc<sys::Context>,
    habits: ProviderHabits,
    libmlx5: OnceLock<Option<Mlx5>>,
    /// Made when the direct back end is first asked for.
    direct: Mutex<Option<Arc<mlx5::Card>>>,
}

impl Provider {
    pub fn new(context: Arc<sys::Context>, habits: ProviderHabits) -> Self {
        Self { context, habits, libmlx5: OnceLock::new(), direct: Mutex::new(None) }
    }

    fn libmlx5(&self) -> Option<Mlx5> {
        *self.libmlx5.get_or_init(|| Mlx5::of(&self.context))
    }

    /// Says why the device cannot have `backend`, if it cannot.
    pub fn prepare(&self, backend: Backend) -> Result<()> {
        let mut direct = lock(&self.direct);
        if backend == Backend::Verbs || direct.is_some() {
            return Ok(());
        }
        let libmlx5 = self.libmlx5().ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, "its provider is not libmlx5.so.1")
        })?;
        // SAFETY: libmlx5 is the provider of that context.
        *direct = Some(Arc::new(unsafe { mlx5::Card::new(libmlx5, &self.context) }?));
        Ok(())
    }

    /// `None` for the verbs. Any other back end must have been prepared.
    fn card(&self, backend: Backend) -> Result<Option<Arc<mlx5::Card>>, Errno> {
        match backend {
            Backend::Verbs => Ok(None),
            Backend::Mlx5 => lock(&self.direct).clone().map(Some).ok_or(Errno(libc::EOPNOTSUPP)),
        }
    }

    /// As [`sys::Cq::create`].
    pub fn create_cq(
        &self,
        backend: Backend,
        channel: Option<&Arc<sys::CompChannel>>,
        entries: i32,
        vector: i32,
        id: usize,
    ) -> Result<(ProviderCq, Source), Errno> {
        let handle = sys::Cq::create(&self.context, channel, entries, vector, id)?;
        let Some(card) = self.card(backend)? else { return Ok(self.verbs_cq(handle)) };
        let handle = Arc::new(handle);
        // SAFETY: the CQ is new, and of the card's context. Only `arm` and `fetch` of a verbs
        // source would reach libmlx5's side of it, and it gets none.
        let source = unsafe { mlx5::Source::new(card, handle.clone()) }?;
        let direct = Some(source.ring().clone());
        Ok((ProviderCq { handle, direct, habits: self.habits }, Source::Mlx5(source)))
    }

    pub fn verbs_cq(&self, handle: sys::Cq) -> (ProviderCq, Source) {
        let cq = ProviderCq { handle: Arc::new(handle), direct: None, habits: self.habits };
        (cq, Source::Verbs(verbs::Source::new(self.habits)))
    }

    /// As [`sys::Srq::create`]. The ids of its requests will have `serial`.
    pub fn create_srq(
        &self,
        backend: Backend,
        pd: &Arc<sys::Pd>,
        attr: sys::ibv_srq_attr,
        id: usize,
        requests: sys::Keep,
        serial: u32,
    ) -> Result<(ProviderSrq, RecvWriter), Errno> {
        if !Arc::ptr_eq(pd.parents(), &self.context) {
            return Err(Errno(libc::EINVAL));
        }
        let handle = Arc::new(sys::Srq::create(pd, attr, id, requests)?);
        let Some(card) = self.card(backend)? else {
            let writer = verbs::RecvWriter::of_srq(&handle, attr.max_sge);
            return Ok((ProviderSrq { handle, direct: None, serial }, RecvWriter::Verbs(writer)));
        };
        // SAFETY: the SRQ is new, and of the card's context.
        let (writer, entries) = unsafe { mlx5::RecvWriter::of_srq(&card, &handle, attr.max_wr) }?;
        Ok((ProviderSrq { handle, direct: Some(entries), serial }, RecvWriter::Mlx5(writer)))
    }

    pub fn create_ah(
        &self,
        pd: &Arc<sys::Pd>,
        path: sys::ibv_ah_attr,
    ) -> Result<ProviderAh, Errno> {
        let handle = sys::Ah::create(pd, path)?;
        let libmlx5 = self.libmlx5().filter(|_| Arc::ptr_eq(pd.parents(), &self.context));
        // SAFETY: libmlx5 is the provider of the handle's context.
        let vector = libmlx5.map(|libmlx5| unsafe { libmlx5.address_vector(&handle) });
        let vector = vector.transpose()?.unwrap_or_default();
        Ok(ProviderAh { pd: pd.as_ptr().addr(), vector, handle })
    }
}

#[derive(Clone)]
pub(crate) struct ProviderCq {
    handle: Arc<sys::Cq>,
    pub(super) direct: Option<Arc<mlx5::CqRing>>,
    pub(super) habits: ProviderHabits,
}

impl ProviderCq {
    pub fn backend(&self) -> Backend {
        if self.direct.is_some() { Backend::Mlx5 } else { Backend::Verbs }
    }

    #[inline]
    pub(super) fn handle(&self) -> &Arc<sys::Cq> {
        &self.handle
    }

    pub fn as_raw(&self) -> *mut sys::ibv_cq {
        self.handle.as_ptr()
    }

    pub fn resize(&self, entries: i32) -> Result<(), Errno> {
        match self.direct {
            // libmlx5 would move the completions from its own consumer index on.
            Some(_) => Err(Errno(libc::EOPNOTSUPP)),
            None => self.handle.resize(entries),
        }
    }
}

#[derive(Clone)]
pub(crate) struct ProviderSrq {
    pub(super) handle: Arc<sys::Srq>,
    pub(super) direct: Option<mlx5::SrqEntries>,
    serial: u32,
}

impl ProviderSrq {
    pub fn backend(&self) -> Backend {
        if self.direct.is_some() { Backend::Mlx5 } else { Backend::Verbs }
    }

    pub fn handle(&self) -> &sys::Srq {
        &self.handle
    }

    pub(super) fn verbs_matcher(&self, qp_num: u32) -> Matcher {
        Matcher::by_id(qp_num, self.serial)
    }

    /// The error has no errno if something else still has the SRQ.
    pub fn destroy(self) -> Result<(), (Option<Errno>, Self)> {
        match Arc::try_unwrap(self.handle).map(sys::Srq::destroy) {
            Ok(Ok(())) => Ok(()),
            Ok(Err((errno, handle))) => Err((Some(errno), Self { handle: handle.into(), ..self })),
            Err(handle) => Err((None, Self { handle, ..self })),
        }
    }
}

pub(crate) struct ProviderAh {
    pd: usize,
    /// What mlx5 wants in each datagram's entry. It is all zeros elsewhere.
    pub(super) vector: AddressVector,
    handle: sys::Ah,
}

impl ProviderAh {
    /// The address of its C domain.
    #[inline]
    pub fn pd_id(&self) -> usize {
        self.pd
    }

    #[inline]
    pub fn as_raw(&self) -> *mut sys::ibv_ah {
        self.handle.as_ptr()
    }
}
