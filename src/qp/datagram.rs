//! Where datagrams go: address handles and multicast groups.

use std::fmt;
use std::sync::Arc;

use super::core::Core;
use super::explain::path_failure;
use super::route::{Route, check_peer};
use crate::sys::{self, ibv_send_wr__bindgen_ty_2__bindgen_ty_3 as UdFields};
use crate::{Endpoint, Error, Gid, GidType, Initialized, Mode, Mtu, PathOptions, QKey, Qp};
use crate::{Result, Sender, State, Ud};

const MULTICAST_QP: u32 = 0xff_ffff;

/// Where a datagram goes: a path, a queue pair's number and its Q_Key.
///
/// It works for every UD queue pair of the same protection domain and port. Clones are cheap, and
/// a send keeps one until it completes.
///
/// ```
/// # use qpair::*;
/// # use std::time::Duration;
/// # let device = Device::open_default()?;
/// # let (pd, mut cq) = (device.alloc_pd()?, device.create_cq(64)?);
/// let mut qp = pd.create_qp::<Ud>(&cq, QpConfig::default())?.into_init()?.into_rtr()?.into_rts()?;
/// let to = qp.address_handle(&qp.endpoint())?;
/// qp.post_recv(1, pd.alloc(64)?)?;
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
    handle: Arc<sys::Ah>,
    qp_num: u32,
    qkey: QKey,
    mtu: Mtu,
}

impl AddressHandle {
    /// The same path, to another queue pair at its end. It makes no call into the driver.
    ///
    /// # Errors
    /// If `qp_num` has more than 24 bits.
    pub fn to_qp(&self, qp_num: u32, qkey: QKey) -> Result<Self> {
        if qp_num > MULTICAST_QP {
            return Err(Error::invalid(format!("QP number {qp_num:#x} has more than 24 bits")));
        }
        Ok(Self { qp_num, qkey, ..self.clone() })
    }

    /// The number of the queue pair that it leads to.
    pub fn qp_num(&self) -> u32 {
        self.qp_num
    }

    /// The Q_Key that its datagrams carry.
    pub fn qkey(&self) -> QKey {
        self.qkey
    }

    /// The longest datagram that it takes.
    #[inline]
    pub fn mtu(&self) -> Mtu {
        self.mtu
    }

    /// The C handle, for raw posts. It stays ours: do not destroy it.
    pub fn as_raw(&self) -> *mut sys::ibv_ah {
        self.handle.as_ptr()
    }

    /// `None` if it belongs to another domain than `pd`.
    #[inline]
    pub(crate) fn to_c(&self, pd: usize) -> Option<UdFields> {
        let fields =
            UdFields { ah: self.as_raw(), remote_qpn: self.qp_num, remote_qkey: self.qkey.get() };
        (self.handle.parents().as_ptr().addr() == pd).then_some(fields)
    }

    #[inline]
    pub(crate) fn into_handle(self) -> Arc<sys::Ah> {
        self.handle
    }
}

impl fmt::Debug for AddressHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AddressHandle(to QP {}, Q_Key {}, MTU {})", self.qp_num, self.qkey, self.mtu)
    }
}

impl Core {
    pub(crate) fn make_handle(
        &self,
        route: Route,
        qp_num: u32,
        qkey: QKey,
        mtu: Mtu,
    ) -> Result<AddressHandle> {
        let handle = sys::Ah::create(&self.pd.handle, route.path).map_err(|errno| {
            let what = format!("create an address handle for {self}");
            match path_failure(&route.source, &route.path, errno) {
                Some((kind, cause)) => {
                    Error::new(kind, format!("cannot {what}: {errno}. {cause}")).with_errno(errno)
                }
                None => Error::os(what, errno),
            }
        })?;
        Ok(AddressHandle {
            handle: Arc::new(handle),
            qp_num,
            qkey,
            mtu: mtu.min(self.endpoint.mtu),
        })
    }

    pub(super) fn handle_for(
        &self,
        peer: &Endpoint,
        options: PathOptions,
    ) -> Result<AddressHandle> {
        check_peer(&self.endpoint, peer)?;
        // No peer is tied to the address that we had at INIT, so the present best one will do.
        let (view, mut ours) = (self.port_view()?, self.endpoint);
        if view.find(ours.gid, ours.gid_type).is_none() {
            view.address(&mut ours)?;
        }
        let mut route = view.route(&ours, peer)?;
        route.path = options.apply(route.path)?;
        self.make_handle(route, peer.qp_num, peer.qkey, peer.mtu)
    }
}

impl<S: State, M: Mode> Qp<S, Ud, M> {
    /// The way to `peer`. Making one is slow, so keep it.
    ///
    /// # Errors
    /// [`IncompatiblePeer`](crate::ErrorKind::IncompatiblePeer), naming the field, or
    /// [`NoRoute`](crate::ErrorKind::NoRoute).
    #[doc(alias = "ibv_create_ah")]
    pub fn address_handle(&self, peer: &Endpoint) -> Result<AddressHandle>
    where
        S: Initialized,
    {
        self.core.handle_for(peer, PathOptions::default())
    }

    /// [`address_handle`](Self::address_handle) with options for the path.
    pub fn address_handle_with(
        &self,
        peer: &Endpoint,
        options: PathOptions,
    ) -> Result<AddressHandle>
    where
        S: Initialized,
    {
        self.core.handle_for(peer, options)
    }

    /// The way back to the sender of a datagram.
    ///
    /// A datagram does not tell its sender's Q_Key, so this takes ours; [`AddressHandle::to_qp`]
    /// sets another.
    #[doc(alias("ibv_create_ah_from_wc", "ibv_init_ah_from_wc"))]
    pub fn reply_handle(&self, sender: &Sender) -> Result<AddressHandle>
    where
        S: Initialized,
    {
        let (view, ours) = (self.core.port_view()?, self.core.endpoint);
        let (from, to) =
            sender.route.map_or((Gid::default(), ours.gid), |route| (route.from, route.to));
        let gid_type = match sender.route {
            Some(route) if route.over_udp => GidType::RoceV2,
            _ if ours.gid_type == GidType::InfiniBand => GidType::InfiniBand,
            _ => GidType::RoceV1,
        };
        // From the address that it was sent to, unless that is a group's.
        let source = view.find(to, gid_type).map_or_else(|| view.source_for(from, gid_type), Ok)?;
        let mut route = view.toward(source, from, sender.lid())?;
        route.path.sl = sender.service_level;
        self.core.make_handle(route, sender.qp_num(), ours.qkey, ours.mtu)
    }

    /// The way to all members of a multicast group, who have our Q_Key. `lid` is 0 on RoCE.
    pub fn multicast_handle(&self, group: Gid, lid: u16) -> Result<AddressHandle>
    where
        S: Initialized,
    {
        check_group(group)?;
        let (view, ours) = (self.core.port_view()?, self.core.endpoint);
        let route = view.toward(view.source_for(group, ours.gid_type)?, group, lid)?;
        self.core.make_handle(route, MULTICAST_QP, ours.qkey, ours.mtu)
    }

    /// Receives a multicast group's datagrams from now on. `lid` is 0 on RoCE.
    ///
    /// This tells the device, not the network; `cm::join` tells the switches. Dropping the queue
    /// pair detaches it.
    #[doc(alias = "ibv_attach_mcast")]
    pub fn attach_multicast(&mut self, group: Gid, lid: u16) -> Result<()> {
        check_group(group)?;
        let core = &mut *self.core;
        if !core.groups.contains(&(group, lid)) {
            let attached = core.handle.attach(group.octets(), lid);
            attached.map_err(|errno| Error::os(format_args!("attach {core} to {group}"), errno))?;
            core.groups.push((group, lid));
        }
        Ok(())
    }

    /// Undoes [`attach_multicast`](Self::attach_multicast).
    #[doc(alias = "ibv_detach_mcast")]
    pub fn detach_multicast(&mut self, group: Gid, lid: u16) -> Result<()> {
        let core = &mut *self.core;
        if !core.groups.contains(&(group, lid)) {
            return Err(Error::invalid(format!(
                "{core} is not attached to {group} with LID {lid}"
            )));
        }
        let detached = core.handle.detach(group.octets(), lid);
        detached.map_err(|errno| Error::os(format_args!("detach {core} from {group}"), errno))?;
        core.groups.retain(|known| *known != (group, lid));
        Ok(())
    }
}

fn check_group(group: Gid) -> Result<()> {
    if group.to_ip().is_multicast() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{group} is no multicast GID: those are in ff00::/8 or 224.0.0.0/4"
    )))
}
