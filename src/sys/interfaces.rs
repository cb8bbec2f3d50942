//! The network interfaces of the calling thread's network namespace.

use std::ffi::{CStr, c_int};
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::ptr::null_mut;

use super::Errno;

pub(crate) struct Interface {
    pub index: u32,
    pub name: String,
    pub is_up: bool,
    pub is_loopback: bool,
    pub mac: [u8; 6],
    pub addresses: Vec<IpAddr>,
}

pub(crate) fn list() -> Result<Vec<Interface>, Errno> {
    let mut first: *mut libc::ifaddrs = null_mut();
    // SAFETY: `first` is writable.
    Errno::check(unsafe { libc::getifaddrs(&mut first) })?;
    let mut interfaces = Vec::new();
    let mut addresses = Vec::new();
    // SAFETY: the list is valid until it is freed below, and nothing borrowed from it is kept. Each
    // entry has a name, and an address that is null or of the type that its family says.
    unsafe {
        for entry in std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let name = CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned();
            match entry.ifa_addr.as_ref().map(|address| c_int::from(address.sa_family)) {
                Some(libc::AF_PACKET) => {
                    let link = entry.ifa_addr.cast::<libc::sockaddr_ll>().read_unaligned();
                    interfaces.push(Interface {
                        index: link.sll_ifindex as u32,
                        name,
                        is_up: entry.ifa_flags & libc::IFF_UP as u32 != 0,
                        is_loopback: entry.ifa_flags & libc::IFF_LOOPBACK as u32 != 0,
                        mac: std::array::from_fn(|at| link.sll_addr[at]),
                        addresses: Vec::new(),
                    });
                }
                Some(_) => addresses.extend(read_address(entry.ifa_addr).map(|at| (name, at.ip()))),
                None => {}
            }
        }
        libc::freeifaddrs(first);
    }
    for (label, address) in addresses {
        // An IPv4 address can have a label such as `eth0:1`.
        let name = label.split(':').next();
        let owner = interfaces.iter_mut().find(|interface| Some(&*interface.name) == name);
        owner.into_iter().for_each(|interface| interface.addresses.push(address));
    }
    Ok(interfaces)
}

/// The MTU of the interface with this name, in bytes of an IP packet.
pub(crate) fn mtu_of(name: &str) -> Result<u32, Errno> {
    let socket = UnixDatagram::unbound()?;
    // SAFETY: the request is plain data, and its name keeps a final zero. The call fills in the MTU.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        let room = &mut request.ifr_name[..libc::IF_NAMESIZE - 1];
        room.iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte as _);
        Errno::check(libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &mut request))?;
        Ok(request.ifr_ifru.ifru_mtu as u32)
    }
}

/// `None` for a family other than IPv4 and IPv6.
///
/// # Safety
/// `address` points to a whole socket address of the family that it names.
pub(super) unsafe fn read_address(address: *const libc::sockaddr) -> Option<SocketAddr> {
    // SAFETY: passed on from the caller. Both forms are plain integers.
    unsafe {
        match c_int::from((*address).sa_family) {
            libc::AF_INET => {
                let v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some((v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into())
            }
            libc::AF_INET6 => {
                let v6 = address.cast::<libc::sockaddr_in6>().read_unaligned();
                let ip = v6.sin6_addr.s6_addr.into();
                let port = u16::from_be(v6.sin6_port);
                Some(SocketAddrV6::new(ip, port, v6.sin6_flowinfo, v6.sin6_scope_id).into())
            }
            _ => None,
        }
    }
}
