//! Why there is no device to open.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::filter::DeviceFilter;
use super::unlisted;
use crate::error::host::{self, HANDLES, Need, OBJECTS};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::{DeviceEntry, DeviceList, Errno, fd, interfaces, os, process};
use crate::values::text::Quoted;

const SOFT_ROCE: &str = "For soft-RoCE on any Ethernet interface, run \
    `modprobe rdma_rxe && rdma link add rxe0 type rxe netdev INTERFACE` as root";

pub(super) const GIVE_TO_CONTAINER: &str =
    "A container needs `--device /dev/infiniband`, and a pod an RDMA device plugin";

/// The most descriptors that libibverbs has open at once while it lists devices.
const DESCRIPTORS_TO_LIST: usize = 3;

/// The address space that loading all providers takes, with room to spare.
const BYTES_TO_LOAD: usize = 8 << 20;

/// libibverbs takes a shortage for a lack of devices or of providers, and it tries to load its
/// providers only once in the life of a process. So it is called only when there is room.
pub(crate) fn device_list() -> Result<DeviceList> {
    const WHAT: &str = "list the RDMA devices";
    static HAS_PROVIDERS: AtomicBool = AtomicBool::new(false);
    let has_descriptors = || fd::check_spare(DESCRIPTORS_TO_LIST).map_err(|e| Error::os(WHAT, e));
    has_descriptors()?;
    if !HAS_PROVIDERS.load(Relaxed) {
        let need = Need { mapped: BYTES_TO_LOAD as u64, pinned: 0 };
        os::check_address_space(BYTES_TO_LOAD).map_err(|e| Error::os_needing(WHAT, e, need))?;
    }
    let list = DeviceList::get();
    if list.as_ref().is_ok_and(|list| !list.is_empty()) {
        HAS_PROVIDERS.store(true, Relaxed);
    } else {
        // Another thread may have taken them meanwhile.
        has_descriptors()?;
    }
    list.map_err(|errno| match errno.0 {
        libc::ENOSYS => no_kernel_support().with_errno(errno),
        _ => Error::os(WHAT, errno),
    })
}

fn no_kernel_support() -> Error {
    if let Err(error) = fs::read_dir("/sys/class") {
        let message = format!(
            "cannot tell whether the kernel has RDMA support, since /sys/class cannot be read: \
             {}. libibverbs needs sysfs; mount it, or let the sandbox see it",
            Errno::from(error)
        );
        return Error::new(ErrorKind::NoKernelSupport, message);
    }
    let message = "the kernel has no RDMA support loaded. Load it with `modprobe ib_uverbs` and \
        the adapter's driver";
    Error::new(ErrorKind::NoKernelSupport, message).and(SOFT_ROCE)
}

/// Why `filter` takes none of the `listed` devices.
pub(super) fn no_device(listed: &[String], filter: &DeviceFilter) -> Error {
    if let Some(error) = unlisted::explain(listed, |name| filter.may_take(name)) {
        return error;
    }
    let message = if !listed.is_empty() {
        format!("{}. The devices are: {}", why_none_matches(filter), listed.join(", "))
    } else if let Some(reason) = unlisted::renamed_copy() {
        format!("libibverbs lists no device, and {reason}")
    } else if !Path::new("/sys/class/infiniband").exists() {
        return no_kernel_support();
    } else if has_exclusive_namespaces() {
        "there is no RDMA device in this network namespace, and the kernel keeps each device to \
         one. Move one here with `rdma dev set DEVICE netns NAME`"
            .into()
    } else {
        format!("there is no RDMA device. Load the adapter's driver. {SOFT_ROCE}")
    };
    Error::new(ErrorKind::NoDevice, message)
}

fn has_exclusive_namespaces() -> bool {
    fs::read("/sys/module/ib_core/parameters/netns_mode").is_ok_and(|mode| mode.starts_with(b"N"))
}

fn why_none_matches(filter: &DeviceFilter) -> String {
    const SHOWN: usize = 8;
    let Some(wanted) = filter.wanted() else { return "the list leaves out every device".into() };
    if wanted.is_empty() {
        return "the name is empty, or the list takes no device".into();
    }
    let quoted: Vec<String> = wanted.iter().take(SHOWN).map(|it| Quoted(it).to_string()).collect();
    let more = if wanted.len() > SHOWN { " or …" } else { "" };
    let mut text = format!("there is no RDMA device named {}{more}", quoted.join(" or "));
    // UCX takes these in the same list, for TCP.
    let mut interfaces = interfaces::list().into_iter().flatten().map(|interface| interface.name);
    if let Some(name) = interfaces.find(|name| wanted.contains(&name.as_str())) {
        text += &format!(". {name} is a network interface, which `Selector::interface` takes");
    }
    text
}

pub(super) fn cannot_open(entry: &DeviceEntry, errno: Errno) -> Error {
    let name = &entry.name;
    let file = format!("/dev/infiniband/{}", entry.file);
    // libibverbs tries a second path after the first, and reports that one's errno.
    if let Err(first) = fs::OpenOptions::new().read(true).write(true).open(&file) {
        return unreachable_file(name, &file, first.into());
    }
    // A provider that has failed cleans up, and may overwrite the errno in doing so.
    let what = format!("open {name} through {file}");
    if let Err(shortage) = fd::check_spare(2) {
        return Error::os(what, shortage);
    }
    // Some providers make objects as they open a device.
    match host::rdma_cgroup(&[HANDLES, OBJECTS], Some(name)) {
        Some(diagnosis) => Error::diagnosed(what, errno, diagnosis),
        None if errno.0 == libc::EAGAIN => Error::undiagnosed(what, errno),
        None => Error::os(what, errno),
    }
}

/// The error for a device `file` that gave `errno` when it was opened for the sake of `name`.
pub(crate) fn unreachable_file(name: &str, file: &str, errno: Errno) -> Error {
    let what = format!("open {name} through {file}");
    let (user, group) = process::identity();
    let (kind, cause) = match (errno.0, fs::metadata(file)) {
        (libc::EACCES, Ok(_)) if os::forbids_devices(file) => (
            ErrorKind::PermissionDenied,
            "Its file system is mounted with `nodev`; mount it without".into(),
        ),
        (libc::EACCES, Ok(found)) if found.mode() & 0o6 != 0o6 => (
            ErrorKind::PermissionDenied,
            format!(
                "The file belongs to {}:{} with mode {:o}, and this process runs as \
                 {user}:{group}. Let it read and write the file, as rdma-core's udev rules do",
                found.uid(),
                found.gid(),
                found.mode() & 0o777
            ),
        ),
        (libc::EACCES, Ok(_)) => (
            ErrorKind::PermissionDenied,
            "The file's mode allows it, so look for an ACL, or at SELinux or AppArmor".into(),
        ),
        (libc::EACCES, Err(_)) => (
            ErrorKind::PermissionDenied,
            format!("The directory is closed to user {user}; try `chmod 755 /dev/infiniband`"),
        ),
        (libc::EPERM, _) => (
            ErrorKind::PermissionDenied,
            format!(
                "This is how a device cgroup refuses a file that was only mounted, and how the \
                 kernel refuses a device of another network namespace. {GIVE_TO_CONTAINER}"
            ),
        ),
        (libc::ENOENT, _) => (ErrorKind::NoDevice, GIVE_TO_CONTAINER.into()),
        (libc::ENXIO, _) => (
            ErrorKind::NoDevice,
            "No device is behind that file any more. If it was copied into a container, start \
             the container again"
                .into(),
        ),
        _ => return Error::os(what, errno),
    };
    Error::diagnosed(what, errno, (kind, cause))
}
