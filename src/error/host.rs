//! Which limit of the host or the container has refused a call.
//!
//! An errno only suggests a cause. Each function here looks at the limit itself, at the time of the
//! failure, and gives `None` unless that bears the suggestion out. Nothing is remembered.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use super::ErrorKind;
use crate::sys::os::{self, Limit};
use crate::sys::{Errno, process};

/// A cause that was checked, with its remedy.
pub(crate) type Diagnosis = (ErrorKind, String);

/// The bytes that a call would have added to the address space, and would have pinned.
#[derive(Clone, Copy, Default)]
pub(crate) struct Need {
    pub mapped: u64,
    pub pinned: u64,
}

const MEMLOCK_REMEDY: &str = "raise it with `ulimit -l`, `memlock` in \
    /etc/security/limits.conf, `LimitMEMLOCK=` in a systemd unit or `--ulimit memlock=-1` for a \
    container";

/// Whole pages are mapped and pinned, of up to 64 KiB, at both ends.
const ROUNDING: u64 = 128 << 10;

pub(crate) fn diagnose(errno: Errno, need: Need) -> Option<Diagnosis> {
    match errno.0 {
        libc::EMFILE => Some(process_descriptors()),
        libc::ENFILE => Some(system_descriptors()),
        libc::EAGAIN => rdma_cgroup(&[OBJECTS, HANDLES], None),
        libc::ENOMEM => address_space(need.mapped).or_else(|| locked_memory(need.pinned)),
        // The kernel's answer if the limit is 0.
        libc::EPERM => locked_memory(need.pinned),
        libc::EACCES => changed_user(),
        _ => None,
    }
}

fn shortage(text: String) -> Diagnosis {
    (ErrorKind::OutOfResources, text)
}

fn process_descriptors() -> Diagnosis {
    let limit = os::limit(Limit::OpenFiles).map_or(String::new(), |limit| format!(" of {limit}"));
    shortage(format!(
        "The process has reached its limit{limit} on open files. Close some, or raise it with \
         `ulimit -n`, `LimitNOFILE=` in a systemd unit or `--ulimit nofile=N` for a container"
    ))
}

fn system_descriptors() -> Diagnosis {
    let text = "The whole system has reached its limit on open files. Find the program that holds \
        them, or raise it with `sysctl fs.file-max=N`";
    shortage(text.into())
}

/// What ENOSPC means when it comes from `epoll_ctl`.
pub(super) fn epoll_watches() -> Diagnosis {
    let limit = sysctl("fs/epoll/max_user_watches");
    let limit = limit.map_or(String::new(), |limit| format!(" of {limit}"));
    shortage(format!(
        "This user's programs have reached their limit{limit} on descriptors watched by epoll. \
         Raise it with `sysctl fs.epoll.max_user_watches=N`"
    ))
}

fn changed_user() -> Option<Diagnosis> {
    let ((old_user, old_group), (user, group)) = (process::former_identity()?, process::identity());
    let text = format!(
        "The process has changed its user and group from {old_user}:{old_group} to \
         {user}:{group} (setuid), and the kernel refuses this call on anything that was opened \
         before. Change them first, and open the device afterwards"
    );
    Some((ErrorKind::PermissionDenied, text))
}

fn address_space(needed: u64) -> Option<Diagnosis> {
    let status = Status::read();
    let limits = [
        (Limit::AddressSpace, "VmSize:", "address space", "-v", "LimitAS"),
        (Limit::Data, "VmData:", "data", "-d", "LimitDATA"),
    ];
    let exceeded = limits.into_iter().find_map(|(limit, field, name, option, unit)| {
        let limit = os::limit(limit)?;
        let used = status.bytes(field)?;
        (needed.saturating_add(used + ROUNDING) > limit).then(|| {
            format!(
                "The process's {name} is limited to {limit} bytes, and {used} are in use. Ask for \
                 less, or raise the limit with `ulimit {option}` or `{unit}=` in a systemd unit"
            )
        })
    });
    exceeded.or_else(too_many_mappings).map(shortage)
}

fn too_many_mappings() -> Option<String> {
    let limit = sysctl("vm/max_map_count")?;
    let used = BufReader::new(File::open("/proc/self/maps").ok()?).split(b'\n');
    let used = used.map_while(Result::ok).count() as u64;
    // Changing the middle of a mapping makes three of it.
    (used + 2 >= limit).then(|| {
        format!(
            "The process has reached its limit of {limit} memory mappings. Use fewer and larger \
             allocations, such as a `Pool`, or raise it with `sysctl vm.max_map_count=N`"
        )
    })
}

fn locked_memory(needed: u64) -> Option<Diagnosis> {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let limit = os::limit(Limit::LockedMemory).filter(|_| needed > 0)?;
    let status = Status::read();
    // In a user namespace the capability is listed, and does not count.
    let in_first_namespace =
        fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"));
    let is_exempt = in_first_namespace && status.number("CapEff:", 16)? & CAP_IPC_LOCK != 0;
    let pinned = status.bytes("VmPin:").unwrap_or(0);
    (!is_exempt && needed.saturating_add(pinned + ROUNDING) > limit).then(|| {
        let text = format!(
            "The locked-memory limit is {limit} bytes, and {pinned} are pinned already. Registered \
             memory counts against it, and on most devices queues do. Ask for less, or \
             {MEMLOCK_REMEDY}"
        );
        (ErrorKind::MemoryLockLimit, text)
    })
}

/// What an rdma cgroup counts.
pub(crate) struct Counted {
    name: &'static str,
    meaning: &'static str,
    /// How many a call that makes several may have given back by the time that it fails.
    given_back: u64,
}

pub(crate) const OBJECTS: Counted = Counted {
    name: "hca_object",
    meaning: "queues, domains, regions and other objects",
    given_back: 3,
};
pub(crate) const HANDLES: Counted =
    Counted { name: "hca_handle", meaning: "open devices", given_back: 0 };

/// The first of `needed` that is used up in an rdma cgroup that this process is in or under.
///
/// A limit that is reached does not stand in the way of calls that need something else, or
/// another `device`.
pub(crate) fn rdma_cgroup(needed: &[Counted], device: Option<&str>) -> Option<Diagnosis> {
    let groups = own_cgroups();
    let full = |counted: &Counted, group: &Path| {
        let read = |name: &str| fs::read_to_string(group.join(name)).ok();
        let full = used_up(&read("rdma.max")?, &read("rdma.current")?, counted, device)?;
        Some(shortage(format!(
            "The rdma cgroup {full}. Drop what is not needed, or raise the limit in {}",
            group.join("rdma.max").display()
        )))
    };
    needed.iter().find_map(|counted| groups.iter().find_map(|group| full(counted, group)))
}

/// The directories of this process's rdma cgroup, and of those above it.
fn own_cgroups() -> Vec<PathBuf> {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let groups = memberships.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let is_relevant = controllers.is_empty() || controllers.split(',').any(|it| it == "rdma");
        // Version 2 has no name for its one tree. A container may have only its own part mounted.
        let root = Path::new("/sys/fs/cgroup").join(is_relevant.then_some(controllers)?);
        Some(Path::new(path.trim_start_matches('/')).ancestors().map(move |group| root.join(group)))
    });
    groups.flatten().collect()
}

/// Both texts have lines such as `mlx5_0 hca_handle=2 hca_object=max`.
fn used_up(max: &str, current: &str, counted: &Counted, only: Option<&str>) -> Option<String> {
    let Counted { name, meaning, given_back } = counted;
    let value = |table: &str, device: &str| -> Option<u64> {
        let line = table.lines().find(|line| line.split(' ').next() == Some(device))?;
        line.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
    };
    let devices = max.lines().filter_map(|line| line.split(' ').next());
    devices.filter(|&device| only.is_none_or(|only| only == device)).find_map(|device| {
        let limit = value(max, device)?;
        let used = value(current, device)?;
        (used + given_back >= limit).then(|| {
            format!("allows {name}={limit} ({meaning}) on {device}, and {used} are in use")
        })
    })
}

fn sysctl(name: &str) -> Option<u64> {
    fs::read_to_string(Path::new("/proc/sys").join(name)).ok()?.trim().parse().ok()
}

/// The text of `/proc/self/status`.
struct Status(String);

impl Status {
    fn read() -> Self {
        Self(fs::read_to_string("/proc/self/status").unwrap_or_default())
    }

    fn number(&self, name: &str, radix: u32) -> Option<u64> {
        let value = self.0.lines().find_map(|line| line.strip_prefix(name))?;
        u64::from_str_radix(value.split_whitespace().next()?, radix).ok()
    }

    fn bytes(&self, name: &str) -> Option<u64> {
        self.number(name, 10).map(|kib| kib * 1024)
    }
}

#[cfg(test)]
mod tests {
    use super::{HANDLES, OBJECTS, used_up};

    #[test]
    fn only_a_cgroup_limit_that_is_reached_on_that_device_is_blamed() {
        let max = "mlx5_0 hca_handle=max hca_object=100 \nmlx5_1 hca_handle=2 hca_object=max \n";
        let blamed = |objects: u32, handles: u32, device| {
            let first = format!("mlx5_0 hca_handle=9 hca_object={objects} \n");
            let current = format!("{first}mlx5_1 hca_handle={handles} hca_object=900 \n");
            [OBJECTS, HANDLES].iter().find_map(|counted| used_up(max, &current, counted, device))
        };
        assert_eq!(blamed(50, 1, None), None);
        assert!(blamed(100, 2, None).unwrap().contains("hca_object=100"));
        assert!(blamed(50, 2, None).unwrap().contains("(open devices) on mlx5_1"));
        assert_eq!(blamed(50, 2, Some("mlx5_0")), None);
        assert_eq!(blamed(100, 1, Some("mlx5_1")), None);
    }
}
