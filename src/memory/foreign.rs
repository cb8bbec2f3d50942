//! Registrations that other code made.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::checks;
use super::registration::{Keys, Mr, Registration};
use super::source::{Origin, Source, with_owner};
use crate::device::Pd;
use crate::error::{Error, Refused, Result};
use crate::memory::{Allocation, MrConfig, Region, RegionKind};
use crate::sys::{ForeignMr, ibv_mr};

impl<K: RegionKind> Region<K> {
    /// Makes a region of an `ibv_mr` that other code registered, for use with the safe posts.
    ///
    /// The registration stays that code's: this library never deregisters it. `owner` is whatever
    /// keeps it and its memory alive, and typically calls `ibv_dereg_mr` when it is dropped. It is
    /// dropped after the last request, or given back by [`deregister`](Self::deregister).
    ///
    /// An `ibv_mr` does not record how it was made, so `config` must repeat that: the rights of
    /// peers, and the [`iova`](MrConfig::iova) if that is not `mr.addr`, as for a dma-buf. `pd` is
    /// the domain that it was made in. Lend the other code [`Pd::as_raw`], or take over its domain
    /// with [`Pd::from_raw`].
    ///
    /// # Safety
    /// `mr` is null or a live registration, which stays as it is until `owner` is dropped or given
    /// back. `config` is true of it. Until then, its `length` bytes at `addr` are as `K` says:
    ///
    /// | `K` | The bytes |
    /// |---|---|
    /// | `ReadOnly` | are initialised and readable, and nobody writes them. |
    /// | `Exposed` | are as [`Allocation::from_raw_parts`] requires of exposed memory. |
    /// | `Opaque` | are as [`Pd::register_device_pointer`] requires. |
    ///
    /// # Errors
    /// If `mr` is null or belongs to another domain, or if `config` grants more than `K` can.
    pub unsafe fn from_raw<O: Send + Sync + 'static>(
        pd: &Pd,
        mr: *mut ibv_mr,
        config: MrConfig,
        owner: O,
    ) -> Result<Self, Refused<O, Error>> {
        // SAFETY: it is null or live, and nobody changes it.
        let Some(fields) = (unsafe { mr.as_ref() }) else {
            let error = Error::invalid("cannot use the ibv_mr: it is a null pointer");
            return Err(Refused::new(error, owner));
        };
        let address = config.iova.unwrap_or(fields.addr.addr() as u64);
        if let Err(error) = check::<K>(pd, fields, address, config) {
            return Err(Refused::new(error, owner));
        }
        let keys = Keys { pd: pd.id(), address, local: fields.lkey, remote: fields.rkey };
        // For a dma-buf, `addr` holds an offset.
        let origin = if K::ON_DEVICE { Origin::Unknown } else { Origin::Pointer };
        let start = fields.addr.cast();
        let len = fields.length;
        let owner = Allocation::around(Arc::new(owner)).outlived_by(pd.handle.clone());
        let borrow = |source: &Arc<Source>| {
            // SAFETY: the registration is live while the source keeps its owner.
            let mr = unsafe { ForeignMr::own(mr.cast(), source.clone()) };
            let mr = Mr::Foreign(mr.map_err(|errno| Error::os("use the ibv_mr", errno))?);
            Ok(Self::whole(Registration { mr, keys, config, source: source.clone() }))
        };
        Source::foreign(start, len, origin, owner).share(borrow).map_err(with_owner)
    }
}

fn check<K: RegionKind>(pd: &Pd, mr: &ibv_mr, address: u64, config: MrConfig) -> Result<()> {
    pd.handle.usable().map_err(|errno| Error::os("use the ibv_mr", errno))?;
    if mr.pd != pd.as_raw() {
        return Err(Error::invalid(
            "cannot use the ibv_mr: it belongs to another protection domain. Register the memory \
             in `Pd::as_raw`, or take over its domain with `Pd::from_raw`",
        ));
    }
    if !K::ON_DEVICE && mr.addr.is_null() {
        return Err(Error::invalid("cannot use the ibv_mr as host memory: its address is null"));
    }
    checks::check_len(pd, mr.length)?;
    checks::check_address(address, address, mr.length)?;
    if K::WRITABLE && !K::ON_DEVICE && address != mr.addr.addr() as u64 {
        checks::check_provider_leaves_addresses_alone(pd)?;
    }
    K::WRITERS.flags(pd, config).map(drop)
}
