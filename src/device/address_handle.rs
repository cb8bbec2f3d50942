//! Address handles, which say where a datagram goes.

use std::fmt;
use std::sync::Arc;

use super::route::{ResolvedPath, path_failure};
use crate::backend::{Destination, ProviderAh};
use crate::device::{Object, Pd};
use crate::error::{Error, Result};
use crate::sys;
use crate::values::{Gid, Mtu, QKey};

pub(crate) const MULTICAST_QP: u32 = 0xff_ffff;

/// Where a datagram goes: a path, a queue pair's number and its Q_Key.
///
/// It works for every queue pair of the same transport, protection domain and port. Clones are
/// cheap, and a request keeps one until it completes.
///
/// ```
/// # use qpair::*;
/// # use std::time::Duration;
/// # let device = Device::open_default()?;
/// # let pd = device.alloc_pd()?;
/// # let mut cq = device.create_cq(64)?;
/// let mut qp = pd.create_qp::<Ud>(&cq, QpConfig::default())?.into_init()?.into_rtr()?.into_rts()?;
/// let to = qp.address_handle(&qp.endpoint())?;
/// qp.post_recv(1, pd.alloc(4096)?)?;
/// qp.post_send_to(2, b"ping", &to)?;
///
/// for _ in 0..2 {
///     if let Some(sender) = cq.wait(Duration::from_secs(1))?.sender() {
///         let back: AddressHandle = qp.reply_handle(&sender)?;
///     }
/// }
/// # Ok::<(), Error>(())
/// ```
#[doc(alias = "ibv_ah")]
#[derive(Clone)]
pub struct AddressHandle {
    handle: Arc<ProviderAh>,
    /// The Q_Key above the QP number. A clone must store them as the one word that a post loads,
    /// or the processor stalls.
    target: u64,
    mtu: Mtu,
}

fn target(qp_num: u32, qkey: QKey) -> u64 {
    u64::from(qkey.get()) << 32 | u64::from(qp_num)
}

impl AddressHandle {
    /// `user` names the queue pair in an error.
    pub(crate) fn new(
        pd: &Pd,
        route: &ResolvedPath,
        qp_num: u32,
        qkey: QKey,
        mtu: Mtu,
        user: impl fmt::Display,
    ) -> Result<Self> {
        let handle = pd.device.provider().create_ah(&pd.handle, route.path).map_err(|errno| {
            let what = format!("create an address handle for {user}");
            match path_failure(&route.source, &route.path, errno) {
                Some((kind, cause)) => {
                    Error::new(kind, format!("cannot {what}: {errno}. {cause}")).with_errno(errno)
                }
                None if errno.0 == libc::EINVAL && pd.device.quirks().refuses_other_zones => {
                    let to = Gid::from(route.path.grh.dgid.octets());
                    pd.device.cannot_create(Object::AddressHandle, what, errno).and(format_args!(
                        "EFA refuses in this way a peer in another availability zone, and a GID \
                         that is no EFA's. Check where {to} is"
                    ))
                }
                None => pd.device.cannot_create(Object::AddressHandle, what, errno),
            }
        })?;
        Ok(Self { handle: Arc::new(handle), target: target(qp_num, qkey), mtu })
    }

    /// The same path, to another queue pair at its end. It makes no call into the driver.
    ///
    /// # Errors
    /// If `qp_num` has more than 24 bits.
    pub fn to_qp(&self, qp_num: u32, qkey: QKey) -> Result<Self> {
        if qp_num > MULTICAST_QP {
            return Err(Error::invalid(format!("QP number {qp_num:#x} has more than 24 bits")));
        }
        Ok(Self { target: target(qp_num, qkey), ..self.clone() })
    }

    /// The number of the queue pair that it leads to.
    #[inline]
    pub fn qp_num(&self) -> u32 {
        self.target as u32
    }

    /// The Q_Key that its datagrams carry.
    #[inline]
    pub fn qkey(&self) -> QKey {
        QKey::from_bits((self.target >> 32) as u32)
    }

    /// The longest UD datagram that it takes. SRD's sends are limited by the port alone.
    #[inline]
    pub fn mtu(&self) -> Mtu {
        self.mtu
    }

    /// The C handle, for raw posts. It stays ours: do not destroy it.
    pub fn as_raw(&self) -> *mut sys::ibv_ah {
        self.handle.as_raw()
    }

    #[inline]
    pub(crate) fn destination(&self) -> Destination<'_> {
        Destination { path: &self.handle, qp_num: self.qp_num(), qkey: self.qkey().get() }
    }

    #[inline]
    pub(crate) fn into_handle(self) -> Arc<ProviderAh> {
        self.handle
    }
}

impl fmt::Debug for AddressHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AddressHandle(to QP {}, Q_Key {}, MTU {})", self.qp_num(), self.qkey(), self.mtu)
    }
}
