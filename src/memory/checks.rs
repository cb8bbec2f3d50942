//! Why memory cannot be registered: what is known beforehand, and what an errno means afterwards.

use std::fs;
use std::path::Path;

use super::allocation::page_size;
use super::source::{Origin, Source};
use crate::device::{Object, Pd};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::Errno;

pub(super) fn check_len(pd: &Pd, len: usize) -> Result<()> {
    let name = pd.device.name();
    let limit = pd.device.info().max_mr_size;
    if len == 0 {
        return Err(Error::invalid("cannot register 0 bytes; post `()` for an empty message"));
    }
    if len as u64 > limit {
        let message = format!(
            "cannot register {len} bytes: the max_mr_size of {name} is {limit}. Use several regions"
        );
        return Err(Error::new(ErrorKind::LimitExceeded, message));
    }
    Ok(())
}

/// `natural` is the memory's pointer, or its offset in a dma-buf.
pub(super) fn check_address(iova: u64, natural: u64, len: usize) -> Result<()> {
    let highest = iova.max(natural);
    if highest.checked_add(len as u64).is_none() {
        return Err(Error::invalid(format!(
            "cannot register {len} bytes at {highest:#x}: they run past the last address"
        )));
    }
    check_within_page(iova, natural, page_size() as u64)
}

/// Another offset in the device's page would shift every transfer, and nothing would report it.
pub(super) fn check_device_address(pd: &Pd, iova: u64, pointer: u64, len: usize) -> Result<()> {
    // NVIDIA's pages, and those that AWS's Neuron driver takes for a large and aligned range.
    const GPU_PAGE: u64 = 64 << 10;
    const HUGE_PAGE: u64 = 2 << 20;
    const LARGE: usize = 256 << 20;
    if !pd.device.quirks().pins_device_memory_itself {
        return Ok(());
    }
    let may_be_huge = len >= LARGE && (pointer | len as u64) % HUGE_PAGE == 0;
    check_within_page(iova, pointer, if may_be_huge { HUGE_PAGE } else { GPU_PAGE })
}

fn check_within_page(iova: u64, natural: u64, page: u64) -> Result<()> {
    if iova % page != natural % page {
        return Err(Error::invalid(format!(
            "cannot register memory at {natural:#x} under the address (iova) {iova:#x}: the two \
             must be equal within a page of {page} bytes, as {:#x} would be",
            iova - iova % page + natural % page
        )));
    }
    Ok(())
}

pub(super) fn check_provider_leaves_addresses_alone(pd: &Pd) -> Result<()> {
    if !pd.device.quirks().copies_small_receives {
        return Ok(());
    }
    let message = format!(
        "cannot register writable memory under another address (iova) with {}: its provider \
         copies small messages to that address with the CPU. Leave out `MrConfig::iova`",
        pd.device.name()
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}

pub(super) fn cannot_register_again() -> Error {
    Error::invalid(
        "cannot register this region again: its dma-buf's descriptor was not kept. Make it with \
         `Pd::register_dmabuf_with`, or register the descriptor with each domain",
    )
}

/// Pinning more than there is does not fail: it calls the kernel's out-of-memory killer.
pub(super) fn check_ram(source: &Source) -> Result<()> {
    // Below this, reading the limits would be a noticeable part of a registration.
    const WORTH_ASKING: usize = 16 << 20;
    if source.len < WORTH_ASKING || !source.is_fresh_ram() {
        return Ok(());
    }
    match ram_limits().into_iter().min() {
        Some((limit, name)) if source.len as u64 >= limit => {
            let message = format!(
                "cannot register {} bytes: they would all have to stay in RAM, and {name} is \
                 {limit} bytes. Register less",
                source.len
            );
            Err(Error::new(ErrorKind::OutOfResources, message))
        }
        _ => Ok(()),
    }
}

/// The machine's RAM, and the limits of this process's cgroup and of those above it.
fn ram_limits() -> Vec<(u64, String)> {
    // Its first line is MemTotal.
    let total =
        read("/proc/meminfo").split_whitespace().nth(1).and_then(|kib| kib.parse::<u64>().ok());
    let mut limits = Vec::from_iter(total.map(|kib| (kib * 1024, "this machine's RAM".into())));
    for line in read("/proc/self/cgroup").lines() {
        let (root, group, file) = match (line.strip_prefix("0::/"), line.split_once(":memory:/")) {
            (Some(group), _) => ("/sys/fs/cgroup", group, "memory.max"),
            (_, Some((_, group))) => ("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes"),
            _ => continue,
        };
        limits.extend(Path::new(group).ancestors().filter_map(|group| {
            let path = Path::new(root).join(group).join(file);
            Some((read(&path).trim().parse().ok()?, format!("the limit in {}", path.display())))
        }));
    }
    limits
}

pub(super) fn explain(pd: &Pd, source: &Source, errno: Errno) -> Error {
    let name = pd.device.name();
    let len = source.len;
    let quirks = pd.device.quirks();
    let (what, pinned) = match source.origin {
        Origin::DmaBuf { .. } | Origin::Unknown => ("a dma-buf".into(), 0),
        Origin::DevicePointer => (format!("{len} bytes of device memory"), 0),
        Origin::Allocation | Origin::Pointer => (format!("{len} bytes"), source.registered_len()),
    };
    let what = format!("register {what} with {name}");
    let cause = match (errno.0, &source.origin) {
        (libc::EFAULT, Origin::DevicePointer) => Some(unknown_pointer(pd)),
        (libc::EOPNOTSUPP, _) if quirks.refuses_unusable_rights => {
            let cause = "EFA refuses `Access::READ` or `Access::WRITE` where the instance type or \
                the kernel's driver lacks that operation: leave it out. A dma-buf needs Linux 5.16 \
                or AWS's driver, and rdma-core 38";
            Some((ErrorKind::Unsupported, cause.into()))
        }
        (libc::EFAULT, Origin::Pointer) if is_shared_read_only(source.start().addr()) => {
            let cause = "They are in a shared mapping without write permission, which this kernel \
                did not pin. Map the file privately (MAP_PRIVATE), or use a newer kernel";
            Some((ErrorKind::Unsupported, cause.into()))
        }
        _ => None,
    };
    match cause {
        Some(diagnosis) => Error::diagnosed(what, errno, diagnosis),
        None => pd.device.cannot_create(Object::Region(pinned as u64), what, errno),
    }
}

fn unknown_pointer(pd: &Pd) -> (ErrorKind, String) {
    let module = match Path::new("/sys/module/nvidia_peermem").exists() {
        _ if pd.device.quirks().pins_device_memory_itself => {
            "On EFA a GPU's pointer needs AWS's own efa driver, from the EFA installer, and not \
             nvidia_peermem. Check that, and that the range lies within one allocation"
        }
        true => "nvidia_peermem is loaded; check that the range lies within one allocation",
        false => "A CUDA pointer needs the module nvidia_peermem, which is not loaded; load it",
    };
    let cause =
        format!("The kernel cannot pin this address. {module}, or use `Pd::register_dmabuf_with`");
    (ErrorKind::Unsupported, cause)
}

fn is_shared_read_only(address: usize) -> bool {
    let permissions = |line: &str| {
        let (range, rest) = line.split_once(' ')?;
        let (start, end) = range.split_once('-')?;
        let [start, end] = [start, end].map(|number| usize::from_str_radix(number, 16).ok());
        (start?..end?).contains(&address).then(|| rest.starts_with("r--s"))
    };
    read("/proc/self/maps").lines().find_map(permissions).unwrap_or(false)
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}
