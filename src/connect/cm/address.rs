//! Socket addresses in the form that rdma_cm needs, and binding to one.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use super::failure::{NO_DEVICE_REMEDY, blame_device, no_device_on};
use super::resolve::Ends;
use crate::device::ipv6;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::Errno;
use crate::sys::cm::Id;
use crate::sys::interfaces::{self, Interface};

/// A dual-stack socket reports an IPv4 peer as `::ffff:a.b.c.d`, which rdma_cm would take for IPv6.
pub(super) fn unmapped(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

pub(super) fn lacks_scope(address: SocketAddr) -> bool {
    matches!(address, SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0)
}

pub(super) fn with_scope(mut address: SocketAddr, scope: u32) -> SocketAddr {
    if let SocketAddr::V6(v6) = &mut address {
        v6.set_scope_id(scope);
    }
    address
}

/// Any address of the family of `address`, and any port.
pub(super) fn any_like(address: SocketAddr) -> SocketAddr {
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    (any, 0).into()
}

/// The source address that the routing table chooses, and the name of its interface.
pub(super) fn source_toward(Ends { local, peer }: Ends) -> Option<(IpAddr, String)> {
    let mut local = local.unwrap_or(any_like(peer));
    local.set_port(0);
    // Connecting a UDP socket sends nothing.
    let socket = UdpSocket::bind(scoped(local).ok()?).ok()?;
    let source = socket.connect(peer).and_then(|()| socket.local_addr()).ok()?;
    Some((source.ip(), owners(source).ok()?.into_iter().next()?.name))
}

/// Our interfaces that have the address of `local`, within its scope.
fn owners(local: SocketAddr) -> Result<Vec<Interface>> {
    let mut all = interfaces::list().map_err(|e| Error::os("list the network interfaces", e))?;
    let scope = match local {
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() => v6.scope_id(),
        _ => 0,
    };
    all.retain(|one| one.addresses.contains(&local.ip()) && [0, one.index].contains(&scope));
    Ok(all)
}

/// The kernel takes a link-local address only with a scope. If one interface has it, that is it.
fn scoped(local: SocketAddr) -> Result<SocketAddr> {
    if !lacks_scope(local) {
        return Ok(local);
    }
    match &owners(local)?[..] {
        [] => Err(cannot_bind(local, Errno(libc::EADDRNOTAVAIL))),
        [only] => Ok(with_scope(local, only.index)),
        several => {
            let choice =
                |one: &Interface| format!("{} on {}", with_scope(local, one.index), one.name);
            let choices: Vec<String> = several.iter().map(choice).collect();
            Err(Error::invalid(format!(
                "cannot bind to {local}: several interfaces have that link-local address, so it \
                 needs a scope. Use {}",
                choices.join(", or ")
            )))
        }
    }
}

/// Binds to `local`, which is an address of an RDMA device or the unspecified one.
pub(super) fn bind(id: &mut Id, local: SocketAddr) -> Result<()> {
    let local = scoped(unmapped(local))?;
    id.bind(local).map_err(|errno| cannot_bind(local, errno))?;
    // The kernel lets a loopback address pass without a device, and nobody could then connect.
    if !local.ip().is_unspecified() && id.device().is_none() {
        return Err(cannot_bind(local, Errno(libc::ENODEV)));
    }
    Ok(())
}

/// `what` follows "cannot".
pub(super) fn no_port_left(what: impl Display) -> Error {
    let cause = "rdma_cm has no port left to give. Close some connections, or widen the range with \
        `sysctl net.ipv4.ip_local_port_range`";
    Error::diagnosed(what, Errno(libc::EADDRNOTAVAIL), (ErrorKind::OutOfResources, cause.into()))
}

/// Why the kernel does not yet, or not at all, let `owner` use an IPv6 address that it lists.
fn why_unconfirmed(ip: IpAddr, owner: &Interface) -> Option<String> {
    let mut all = ipv6::unconfirmed().into_iter();
    let found = all.find(|it| (it.address, it.interface_index) == (ip, owner.index))?;
    let name = &owner.name;
    Some(if found.is_duplicate {
        format!("another host has that address too (`dadfailed` on {name}). Choose another")
    } else {
        format!(
            "that address is still `tentative` on {name}. The kernel first checks that no other \
             host has it, which takes a second or two once the link is up. Try again then"
        )
    })
}

pub(super) fn cannot_bind(local: SocketAddr, errno: Errno) -> Error {
    const WHO: &str = "`rdma resource show cm_id` lists the ports in use";
    let what = format!("bind to {local}");
    let failed = |kind, why: &str| {
        Error::new(kind, format!("cannot {what}: {errno}: {why}")).with_errno(errno)
    };
    match errno.0 {
        libc::EADDRINUSE => {
            return failed(ErrorKind::AddressInUse, "that address and port are in use").and(WHO);
        }
        libc::EACCES if (1..1024).contains(&local.port()) => {
            let why = "ports below 1024 need the capability CAP_NET_BIND_SERVICE on the host, \
                whatever `ip_unprivileged_port_start` says. Choose a higher port";
            return failed(ErrorKind::PermissionDenied, why);
        }
        libc::ENODEV | libc::EADDRNOTAVAIL => {}
        _ => return Error::os(what, errno),
    }
    let owner = match owners(local) {
        Ok(owners) => owners.into_iter().next(),
        Err(error) => return error.context(format_args!("cannot {what}: {errno}")),
    };
    let no_device = |why: &str| failed(ErrorKind::NoDevice, why).and(NO_DEVICE_REMEDY);
    if let Some(why) = owner.as_ref().and_then(|owner| why_unconfirmed(local.ip(), owner)) {
        return failed(ErrorKind::NoGid, &why);
    }
    match owner {
        None if !local.ip().is_unspecified() => {
            match owners(with_scope(local, 0)).ok().and_then(|all| all.into_iter().next()) {
                Some(Interface { name, index, .. }) => failed(
                    ErrorKind::InvalidArgument,
                    &format!("that address is on {name}, so its scope must be {index}"),
                ),
                None => no_device(
                    "no network interface here has that address, so it is on no RDMA device",
                ),
            }
        }
        _ if errno.0 == libc::EADDRNOTAVAIL && local.port() == 0 => no_port_left(what),
        // rdma_cm's answer when one of the two that want a port has the unspecified address.
        _ if errno.0 == libc::EADDRNOTAVAIL => {
            let why = "that port is in use, and a listener on all addresses cannot share one";
            failed(ErrorKind::AddressInUse, why).and(WHO)
        }
        Some(Interface { name, .. }) => no_device_on(&name, local.ip(), &what, |kind, why| {
            failed(kind, &format!("that address is on {name}, {why}"))
        }),
        None => blame_device(&what, no_device("rdma_cm found no RDMA device")),
    }
}
