//! Where datagrams go: address handles and multicast groups.

use crate::cq::Sender;
use crate::device::{AddressHandle, LinkLayer, MULTICAST_QP};
use crate::error::{Error, ErrorKind, Result};
use crate::kinds::{Connectionless, Initialized, Mode, State, Ud};
use crate::qp::Qp;
use crate::values::{Endpoint, Gid, GidType, PathOptions};

impl<S: State, T: Connectionless, M: Mode> Qp<S, T, M> {
    /// Creates an address handle for sending to `peer`. Making one is slow, so keep it.
    ///
    /// # Errors
    /// [`IncompatiblePeer`](crate::ErrorKind::IncompatiblePeer), naming the field, or
    /// [`NoRoute`](crate::ErrorKind::NoRoute).
    #[doc(alias = "ibv_create_ah")]
    pub fn address_handle(&self, peer: &Endpoint) -> Result<AddressHandle>
    where
        S: Initialized,
    {
        self.core.addressing.handle_for(peer, PathOptions::default())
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
        self.core.addressing.handle_for(peer, options)
    }
}

impl<S: State, M: Mode> Qp<S, Ud, M> {
    /// Creates an address handle for answering the sender of a datagram.
    ///
    /// The answer leaves from the address that the datagram was sent to, in the same traffic class.
    /// A datagram does not tell its sender's Q_Key, so this takes ours; [`AddressHandle::to_qp`]
    /// sets another.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) on EFA, whose completions have no address.
    #[doc(alias("ibv_create_ah_from_wc", "ibv_init_ah_from_wc"))]
    pub fn reply_handle(&self, sender: &Sender) -> Result<AddressHandle>
    where
        S: Initialized,
    {
        let view = self.core.addressing.port_view()?;
        let ours = self.core.addressing.endpoint();
        if view.port.link_layer == LinkLayer::Unspecified {
            let message = format!(
                "{} does not tell the address of a datagram's sender. Have the sender put its \
                 endpoint into the message, and use `address_handle`",
                self.pd().device().name()
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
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
        route.path.grh.traffic_class = sender.route.map_or(0, |route| route.traffic_class);
        self.core.addressing.handle_on(&route, sender.qp_num(), ours.qkey, ours.mtu)
    }

    /// Creates an address handle for sending to a multicast group, whose members have our Q_Key.
    /// `lid` is 0 on RoCE.
    pub fn multicast_handle(&self, group: Gid, lid: u16) -> Result<AddressHandle>
    where
        S: Initialized,
    {
        check_group(group)?;
        let view = self.core.addressing.port_view()?;
        let ours = self.core.addressing.endpoint();
        let route = view.toward(view.source_for(group, ours.gid_type)?, group, lid)?;
        self.core.addressing.handle_on(&route, MULTICAST_QP, ours.qkey, ours.mtu)
    }

    /// Receives a multicast group's datagrams from now on. `lid` is 0 on RoCE.
    ///
    /// This tells only the device. To have the switches forward the group's traffic here, join it
    /// with `cm::join`. Dropping the queue pair detaches it.
    #[doc(alias = "ibv_attach_mcast")]
    pub fn attach_multicast(&mut self, group: Gid, lid: u16) -> Result<()> {
        check_group(group)?;
        let core = &mut *self.core;
        let attached = core.queues.attach(group, lid);
        attached.map_err(|errno| {
            let error = Error::os(format_args!("attach {core} to {group}"), errno);
            match (errno.0, core.addressing.device().context().query_device()) {
                (libc::ENOMEM | libc::ENOSPC, Ok(attr)) => error.and(format_args!(
                    "For all programs together, the device allows {} groups (max_mcast_grp), and {} \
                     queue pairs in each (max_mcast_qp_attach)",
                    attr.max_mcast_grp, attr.max_mcast_qp_attach
                )),
                _ => error,
            }
        })
    }

    /// Undoes [`attach_multicast`](Self::attach_multicast).
    #[doc(alias = "ibv_detach_mcast")]
    pub fn detach_multicast(&mut self, group: Gid, lid: u16) -> Result<()> {
        let core = &mut *self.core;
        match core.queues.detach(group, lid) {
            Ok(true) => Ok(()),
            Ok(false) => {
                Err(Error::invalid(format!("{core} is not attached to {group} with LID {lid}")))
            }
            Err(errno) => Err(Error::os(format_args!("detach {core} from {group}"), errno)),
        }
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
