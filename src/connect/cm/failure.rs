//! rdma_cm's failures, in words.

use std::net::{IpAddr, SocketAddr};

use super::address::{lacks_scope, source_toward};
use super::rejection;
use super::resolve::Ends;
use crate::device::{Device, absent, unlisted};
use crate::error::host::{self, HANDLES, OBJECTS};
use crate::error::{Error, ErrorKind};
use crate::sys::cm::Event;
use crate::sys::{self, Errno};

pub(super) const NO_DEVICE_REMEDY: &str = "`rdma link` lists the interfaces that have one; \
    loopback has none, so use the address of such an interface even within one host";

/// librdmacm opens the device for itself, and reports every failure at that as "no device". So
/// `otherwise` stands only if the devices can be opened. `what` follows "cannot".
pub(super) fn blame_device(what: &str, otherwise: Error) -> Error {
    let outcomes: Vec<Option<Error>> = match Device::names() {
        Ok(names) if names.is_empty() => vec![Device::open_default().err()],
        Ok(names) => names.iter().map(|name| Device::open_any_state(name).err()).collect(),
        Err(error) => vec![Some(error)],
    };
    let one_opens = outcomes.iter().any(Option::is_none);
    let failure = outcomes.into_iter().flatten().find(|e| e.kind() != ErrorKind::Unsupported);
    match failure {
        Some(failure) if one_opens => {
            otherwise.and(format_args!("It may also be a device that is closed to us: {failure}"))
        }
        Some(failure) => failure.context(format_args!("cannot {what}")),
        None => otherwise,
    }
}

/// Why rdma_cm finds no device for the address `ip` of our `interface`. `failed` makes the error
/// from a text that follows the interface's name, and `what` follows "cannot".
pub(super) fn no_device_on(
    interface: &str,
    ip: IpAddr,
    what: &str,
    failed: impl Fn(ErrorKind, &str) -> Error,
) -> Error {
    let is_on_hardware = |name: &String| unlisted::shares_hardware(name, interface);
    let in_kernel = unlisted::kernel_devices();
    for name in &in_kernel {
        let Err(closed) = Device::open_any_state(name) else { continue };
        if is_on_hardware(name) || unlisted::has_address(name, ip) {
            return closed.context(format_args!("cannot {what}, since {interface} is on {name}"));
        }
    }
    let of_device = |name: String| {
        let device = Device::open_any_state(&name).ok()?;
        let table = (1..=device.info().ports).filter_map(|port| device.gids(port).ok()).flatten();
        let own: Vec<_> = table.filter(|it| it.interface.as_deref() == Some(interface)).collect();
        (!own.is_empty()).then(|| (name, own.iter().any(|entry| entry.gid == ip.into())))
    };
    let by_gids = Device::names().into_iter().flatten().find_map(of_device);
    let by_hardware = || in_kernel.into_iter().find(is_on_hardware).map(|name| (name, true));
    let (kind, why) = match by_gids.or_else(by_hardware) {
        None => (ErrorKind::NoDevice, format!("which is on no RDMA device. {NO_DEVICE_REMEDY}")),
        Some((name, false)) => (
            ErrorKind::NoGid,
            format!(
                "which is on {name}, but that has no GID for {ip}. Its table may be full; \
                 `qpair devices` lists it"
            ),
        ),
        Some((name, true)) => (
            ErrorKind::NoDevice,
            format!(
                "which is on {name}, but rdma_cm did not find that device. If the address or the \
                 device is new, try again"
            ),
        ),
    };
    blame_device(what, failed(kind, &why))
}

pub(super) fn cannot_create(errno: Errno) -> Error {
    const FILE: &str = "/dev/infiniband/rdma_cm";
    let plain = Error::os("create an rdma_cm identifier", errno);
    if matches!(plain.kind(), ErrorKind::NoLibrary | ErrorKind::OutOfResources) {
        return plain;
    }
    // librdmacm tries a second path after this one, and reports that one's errno.
    let opened = std::fs::OpenOptions::new().read(true).write(true).open(FILE);
    let error = match opened.map(drop).map_err(Errno::from) {
        Ok(()) => plain,
        Err(errno @ Errno(libc::ENOENT)) => {
            let remedy = match std::path::Path::new("/sys/class/misc/rdma_cm").exists() {
                true => "The kernel has it, so give it to the container (`--device`)",
                false => "Load it with `modprobe rdma_ucm`, and give it to a container",
            };
            let message = format!("cannot open {FILE}: {errno}. {remedy}");
            Error::new(ErrorKind::NoKernelSupport, message).with_errno(errno)
        }
        Err(errno) => return absent::unreachable_file("rdma_cm", FILE, errno),
    };
    blame_device("use rdma_cm", error)
}

pub(super) const TAKE_REQUEST: &str = "take a connection request";

/// For a listener on all addresses, librdmacm opens the device when a request comes. If that fails,
/// it drops the request without a word.
pub(super) fn why_swallowed() -> Option<Error> {
    let cgroup = |diagnosis| Error::diagnosed(TAKE_REQUEST, Errno(libc::EAGAIN), diagnosis);
    // librdmacm does not say which device the request came in on.
    let closed = || {
        let listed = Device::names().ok()?;
        let failures = listed.iter().filter_map(|name| Device::open_any_state(name).err());
        let failures = Vec::from_iter(failures);
        let has_open_device = failures.len() < listed.len();
        let forbidden = failures.into_iter().filter(|it| it.kind() == ErrorKind::PermissionDenied);
        let mut reasons =
            forbidden.chain(unlisted::explain(&listed, |_| true)).reduce(Error::and)?;
        if has_open_device {
            // `PermissionDenied` is final for a listener, and other clients can still get in.
            reasons = Error::new(ErrorKind::NoDevice, reasons.to_string());
        }
        Some(reasons.context(format_args!(
            "cannot {TAKE_REQUEST}, which may have come in on a device that is closed to us"
        )))
    };
    (sys::fd::check_spare(2).err().map(|errno| Error::os(TAKE_REQUEST, errno)))
        .or_else(|| host::rdma_cgroup(&[OBJECTS, HANDLES], None).map(cgroup))
        .or_else(closed)
}

pub(super) fn cannot_resolve(ends: Ends, errno: Errno) -> Error {
    let Ends { local, peer } = ends;
    let local = local.map(|local| local.ip()).filter(|ip| !ip.is_unspecified());
    let from = |word: &str| local.map(|ip| format!(" {word} {ip}")).unwrap_or_default();
    let ip = peer.ip();
    let what = format!("resolve {peer}{}", from("from"));
    let failed = |kind, why: String| {
        Error::new(kind, format!("cannot {what}: {errno}: {why}")).with_errno(errno)
    };
    let error = match errno.0 {
        libc::ENODEV if ip.is_unspecified() => {
            let why = "that address names no host, and suits only a listener. Call the address of \
                the server's RDMA interface, even within one host";
            failed(ErrorKind::NoDevice, why.into())
        }
        libc::ENODEV | libc::EADDRNOTAVAIL | libc::EOPNOTSUPP => match source_toward(ends) {
            Some((source, interface)) => no_device_on(&interface, source, &what, |kind, why| {
                failed(kind, format!("the route to it leaves by {interface}, {why}"))
            }),
            None => {
                let why =
                    format!("rdma_cm found no RDMA device that leads to it. {NO_DEVICE_REMEDY}");
                blame_device(&what, failed(ErrorKind::NoDevice, why))
            }
        },
        libc::ENETUNREACH | libc::EHOSTUNREACH => {
            let why = format!("there is no route to it. Check `ip route get {ip}{}`", from("from"));
            failed(ErrorKind::NoRoute, why)
        }
        libc::ETIMEDOUT | libc::ENODATA => {
            let why = format!("nobody answered for that address. Check `ping{} {ip}`", from("-I"));
            failed(ErrorKind::NoRoute, why)
        }
        _ => Error::os(&what, errno),
    };
    if !lacks_scope(peer) {
        return error;
    }
    error.and(format_args!(
        "That address is link-local, and has no scope to say which interface leads to it. Add the \
         interface's index, as in [{ip}%2]:{}",
        peer.port()
    ))
}

pub(super) fn vanished(peer: SocketAddr, how: &str) -> Error {
    let message = format!(
        "{peer} went away before the connection was complete: {how}. Look at its log and at the link"
    );
    Error::new(ErrorKind::PeerVanished, message)
}

pub(super) fn device_removed() -> Error {
    let message = "the RDMA device is being removed. Drop everything that was made on it: the \
        removal may wait for that, and on soft-RoCE for this process to end";
    Error::new(ErrorKind::DeviceGone, message)
}

/// What an event means that is not the one we asked `peer` for. `None` if it means nothing.
pub(super) fn of_answer(peer: SocketAddr, event: Event) -> Option<Error> {
    match event.kind {
        sys::RDMA_CM_EVENT_REJECTED => {
            Some(rejection::of_request(peer, event.status, event.private_data))
        }
        // A negative status is an errno, and no answer.
        sys::RDMA_CM_EVENT_UNREACHABLE if event.status > 0 => {
            Some(rejection::of_lookup(peer, event.status, event.private_data))
        }
        _ => of_interruption(peer, &event),
    }
}

/// The events that end any exchange with `peer`.
pub(super) fn of_interruption(peer: SocketAddr, event: &Event) -> Option<Error> {
    Some(match event.kind {
        sys::RDMA_CM_EVENT_UNREACHABLE => vanished(peer, "it stopped answering"),
        sys::RDMA_CM_EVENT_REJECTED => {
            rejection::of_acceptance(peer, event.status, &event.private_data)
        }
        sys::RDMA_CM_EVENT_DISCONNECTED => vanished(peer, "it gave up"),
        sys::RDMA_CM_EVENT_CONNECT_ERROR => vanished(peer, "its answer could not be used"),
        sys::RDMA_CM_EVENT_DEVICE_REMOVAL => device_removed(),
        _ => return None,
    })
}
