//! Devices that the kernel has and libibverbs does not list, and why.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use super::absent::{GIVE_TO_CONTAINER, unreachable_file};
use crate::error::{Error, ErrorKind};
use crate::sys::{self, Errno};
use crate::values::Gid;

const DEVICES: &str = "/sys/class/infiniband";

fn names_in(directory: impl AsRef<Path>) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(directory).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok())
}

/// The kernel's devices, whether or not this process can use them.
pub(crate) fn kernel_devices() -> Vec<String> {
    let mut names: Vec<String> = names_in(DEVICES).collect();
    names.sort();
    names
}

/// Whether a line of `table` `matches`, on any port of `device`.
///
/// Each line is a file. They are read from the start, where the kernel fills the table, and only as
/// far as the 8 bits of a path's index reach.
fn port_table_has(device: &str, table: &str, matches: impl Fn(&str) -> bool) -> bool {
    let ports = Path::new(DEVICES).join(device).join("ports");
    names_in(&ports).any(|port| {
        let table = ports.join(port).join(table);
        let line = |index: u8| fs::read_to_string(table.join(index.to_string())).ok();
        (0..=u8::MAX).filter_map(line).any(|line| matches(line.trim()))
    })
}

/// Whether the RoCE `device` has a GID for `ip`. The device need not be open to us.
pub(crate) fn has_address(device: &str, ip: IpAddr) -> bool {
    port_table_has(device, "gids", |gid| gid.parse().is_ok_and(|gid: Gid| gid == ip.into()))
}

/// Whether `interface` is on the hardware of `device`. That is all that ties an IPoIB interface to
/// its device.
#[cfg(feature = "cm")]
pub(crate) fn shares_hardware(device: &str, interface: &str) -> bool {
    Path::new("/sys/class/net").join(interface).join("device/infiniband").join(device).exists()
}

/// Whether `device` has a GID of an interface with this name.
pub(super) fn has_interface(device: &str, interface: &str) -> bool {
    port_table_has(device, "gid_attrs/ndevs", |name| name == interface)
}

/// One error for all unlisted devices that are `wanted`, if there are any.
pub(crate) fn explain(listed: &[String], wanted: impl Fn(&str) -> bool) -> Option<Error> {
    let unlisted = kernel_devices().into_iter().filter(|name| !listed.contains(name));
    let mut without_provider = Vec::new();
    let mut errors = Vec::new();
    for name in unlisted.filter(|name| wanted(name)) {
        match why_no_file(&name) {
            Some(error) => errors.push(error),
            None => without_provider.push(name),
        }
    }
    if !without_provider.is_empty() {
        errors.push(no_provider(&without_provider.join(", ")));
    }
    errors.into_iter().reduce(Error::and)
}

fn why_no_file(name: &str) -> Option<Error> {
    let verbs = Path::new("/sys/class/infiniband_verbs");
    let is_its_file = |file: &String| {
        fs::read_to_string(verbs.join(file).join("ibdev")).is_ok_and(|owner| owner.trim() == name)
    };
    let file = names_in(verbs).find(is_its_file).map(|file| format!("/dev/infiniband/{file}"));
    let reason = match file.map(|file| (fs::metadata(&file).map_err(Errno::from), file)) {
        None => "it has no interface for programs. Load that with `modprobe ib_uverbs`".into(),
        Some((Err(Errno(libc::ENOENT)), file)) => {
            format!("its device file {file} does not exist. {GIVE_TO_CONTAINER}")
        }
        Some((Err(errno), file)) => return Some(unreachable_file(name, &file, errno)),
        Some((Ok(_), _)) => return None,
    };
    Some(Error::new(ErrorKind::NoDevice, format!("the kernel has {name}, but {reason}")))
}

fn no_provider(devices: &str) -> Error {
    const INSTALL: &str = "Install the providers (ibverbs-providers), and start the program again";
    let reason = renamed_copy().unwrap_or_else(|| match libibverbs_in_use() {
        Some((path, _)) => format!(
            "{path} has loaded no provider for it. {INSTALL}. If they are installed, check that \
             they come from the same rdma-core as that file"
        ),
        None => format!("libibverbs has loaded no provider for it. {INSTALL}"),
    });
    Error::new(ErrorKind::NoDevice, format!("the kernel has {devices}, but {reason}"))
}

/// Why no device can be found, if that is the cause.
pub(super) fn renamed_copy() -> Option<String> {
    let (path, _) = libibverbs_in_use().filter(|(_, file)| !file.starts_with("libibverbs.so"))?;
    Some(format!(
        "this program uses {path}, a renamed copy of libibverbs such as auditwheel puts into a \
         wheel. Providers register only with the system's libibverbs.so.1. Build with qpair's \
         feature `dlopen`, which loads that one, or leave rdma-core out of the bundle \
         (`auditwheel repair --exclude libibverbs.so.1 --exclude librdmacm.so.1`)"
    ))
}

/// The path and the file name of the copy that our calls go to; other modules of the process may
/// have their own. `None` with feature `dlopen`, where the function is ours.
fn libibverbs_in_use() -> Option<(String, String)> {
    let function = sys::ibv_get_device_name as *const () as usize;
    let holds_function = |line: &&str| {
        let mut ends = line.split(['-', ' ']).map_while(|end| usize::from_str_radix(end, 16).ok());
        ends.next().zip(ends.next()).is_some_and(|(start, end)| (start..end).contains(&function))
    };
    let maps = fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let line = maps.lines().find(holds_function)?;
    let path = &line[line.find('/')?..];
    let file = path.rsplit('/').next().filter(|file| file.starts_with("libibverbs"))?;
    Some((path.into(), file.into()))
}
