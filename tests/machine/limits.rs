//! Limits and permissions of the host or the container. Each refusal names its true cause, keeps its
//! errno, and is forgotten once the cause has passed.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::AsRawFd;

use qpair::*;

use crate::*;
use support::*;

/// Root is exempt from the locked-memory limit, and from file permissions.
pub fn become_nobody() {
    // SAFETY: it changes only this process's credentials.
    assert_eq!(unsafe { libc::setuid(65534) }, 0);
}

/// Runs `act` under a lower soft limit.
fn with_limit<T>(resource: libc::__rlimit_resource_t, soft: u64, act: impl FnOnce() -> T) -> T {
    let mut usual = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the struct is valid, and only this process's limit changes.
    let set = |limit: libc::rlimit| assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
    // SAFETY: the struct is writable.
    unsafe { libc::getrlimit(resource, &mut usual) };
    set(libc::rlimit { rlim_cur: soft, ..usual });
    let outcome = act();
    set(usual);
    outcome
}

pub fn with_spare_descriptors<T>(spare: u64, act: impl FnOnce() -> T) -> T {
    let first_free = File::open("/dev/null").unwrap().as_raw_fd();
    with_limit(libc::RLIMIT_NOFILE, first_free as u64 + spare, act)
}

fn with_spare_address_space<T>(spare: u64, act: impl FnOnce() -> T) -> T {
    let sizes = fs::read_to_string("/proc/self/statm").unwrap();
    let pages: u64 = sizes.split(' ').next().unwrap().parse().unwrap();
    with_limit(libc::RLIMIT_AS, pages * 4096 + spare, act)
}

/// Makes one of each kind of object, with queues of `depth`, and holds them all at once.
fn make_everything(depth: u32) -> Result<()> {
    let interface = Selector::default().interface("rxelink");
    let device = Device::open_with(&interface)?;
    let pd = device.alloc_pd()?;
    let channel = device.create_channel()?;
    let _events = device.events()?;
    let _own = device.create_cq(1)?;
    let cq = device.create_cq_with(CqConfig::new(4 * depth).channel(&channel))?;
    let srq = pd.create_srq::<Rc>(SrqConfig::new(depth))?;
    let config = QpConfig::default().send_depth(depth).recv_depth(depth);
    let mut served = pd.create_qp::<Rc>(&cq, config.clone().srq(&srq))?.into_init()?;
    let datagram = pd.create_qp::<Ud>(&cq, config)?.into_init()?.into_rtr()?.into_rts()?;
    let _last =
        (served.alloc_window()?, datagram.address_handle(&datagram.endpoint())?, pd.alloc(64)?);
    Ok(())
}

/// Calls `attempt` with more and more room until it succeeds. Every refusal on the way must have
/// `errno` and mention `words`, and they must come from at least `places` different calls.
#[track_caller]
fn assert_each_refusal_names(
    (errno, words): (i32, &[&str]),
    places: usize,
    attempt: impl FnMut(u64) -> Result<()>,
) {
    let errors: Vec<Error> = (0..200).map(attempt).map_while(Result::err).collect();
    assert!(errors.len() < 200, "it never recovered: {:?}", errors.last());
    for error in &errors {
        assert_eq!(error.kind(), ErrorKind::OutOfResources, "{error}");
        assert_eq!(error.os_error(), Some(errno), "{error}");
        assert_mentions(error, words);
    }
    let calls: BTreeSet<String> =
        errors.iter().map(|error| error.to_string().split(": E").next().unwrap().into()).collect();
    assert!(calls.len() >= places, "{calls:#?}");
}

#[test]
fn a_lack_of_descriptors_is_named_by_every_call_and_not_remembered() {
    if in_child(|_| ()) {
        assert_each_refusal_names((libc::EMFILE, &["limit of", "ulimit -n"]), 5, |spare| {
            with_spare_descriptors(spare, || make_everything(8))
        });
    }
}

#[test]
fn a_lack_of_descriptors_in_the_whole_system_is_named_as_that() {
    if !is_child() {
        let _turn = own_the_machine();
        let _undo = Undo("echo 100000 >/proc/sys/fs/file-max");
        return run_child(|_| ());
    }
    // Root is exempt, and the others may not write this file.
    let as_user = |user| {
        // SAFETY: it changes only this process's credentials.
        assert_eq!(unsafe { libc::seteuid(user) }, 0);
    };
    sh("chmod 666 /dev/infiniband/uverbs*");
    let device = Device::open_default().unwrap();
    fs::write("/proc/sys/fs/file-max", "1").unwrap();
    as_user(65534);
    for error in [Device::open_default().unwrap_err(), device.create_cq(1).unwrap_err()] {
        assert_eq!(error.os_error(), Some(libc::ENFILE), "{error}");
        assert_mentions(&error, &["fs.file-max"]);
    }
    as_user(0);
    make_everything(8).unwrap();
}

#[test]
fn an_rdma_cgroups_limit_is_named_by_every_call() {
    const OUTER: &str = "/sys/fs/cgroup/outer";
    if !in_child(|_| ()) {
        return;
    }
    // The limit is on the group above the process's own.
    sh(&format!(
        "mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup
        echo +rdma >/sys/fs/cgroup/cgroup.subtree_control
        mkdir -p {OUTER}/inner
        echo {} >{OUTER}/inner/cgroup.procs",
        std::process::id()
    ));
    for (resource, places) in [("hca_handle", 1), ("hca_object", 7)] {
        let words = ["rdma cgroup", resource, "rxe0", "outer/rdma.max"];
        let limit =
            |most: &str| fs::write(format!("{OUTER}/rdma.max"), format!("rxe0 {resource}={most}"));
        assert_each_refusal_names((libc::EAGAIN, &words), places, |most| {
            limit(&most.to_string()).unwrap();
            make_everything(8)
        });
        limit("max").unwrap();
    }

    // Both limits are reached, and each call is told the one that stands in its way.
    sh(&format!(
        "cd {OUTER}; echo +rdma >cgroup.subtree_control
        echo rxe0 hca_handle=1 >inner/rdma.max; echo rxe0 hca_object=2 >rdma.max"
    ));
    assert_mentions(&make_everything(8).unwrap_err(), &["hca_object=2", "outer/rdma.max"]);
    let first = Device::open_default().unwrap();
    assert_mentions(&Device::open_default().unwrap_err(), &["hca_handle=1", "inner/rdma.max"]);
    drop(first);
    sh(&format!("echo rxe0 hca_object=max >{OUTER}/rdma.max"));
    let _not_the_cgroup = interpose::fail("ibv_alloc_pd", libc::EAGAIN);
    assert_mentions(&make_everything(8).unwrap_err(), &["none that this process can see"]);
}

#[test]
fn a_cap_on_the_address_space_is_named_aborts_nothing_and_is_not_remembered() {
    // With one arena, malloc has no reserve of address space to hide in.
    if in_child(|child| _ = child.env("MALLOC_ARENA_MAX", "1")) {
        let refusal = (libc::ENOMEM, &["address space", "ulimit -v"][..]);
        assert_each_refusal_names(refusal, 1, |mib| {
            with_spare_address_space(mib << 20, || Device::open_default().map(drop))
        });
        assert_each_refusal_names(refusal, 4, |step| {
            with_spare_address_space((step + 1) << 19, || make_everything(4000))
        });
    }
}

#[test]
fn the_limit_on_mappings_is_named() {
    if !is_child() {
        let _turn = own_the_machine();
        let _undo = Undo("echo 65530 >/proc/sys/vm/max_map_count");
        return run_child(|_| ());
    }
    let device = Device::open_default().unwrap();
    let mapped = fs::read_to_string("/proc/self/maps").unwrap().lines().count();
    fs::write("/proc/sys/vm/max_map_count", (mapped + 10).to_string()).unwrap();
    let cqs: Vec<Result<Cq>> = (0..20).map(|_| device.create_cq(1)).collect();
    let error = cqs.into_iter().find_map(Result::err).unwrap();
    fs::write("/proc/sys/vm/max_map_count", "65530").unwrap();
    assert_mentions(&error, &["ENOMEM", "vm.max_map_count"]);
}

#[test]
fn the_limit_on_epoll_watches_is_named() {
    const SETTING: &str = "/proc/sys/fs/epoll/max_user_watches";
    let _turn = own_the_machine();
    let _undo = Undo("echo 100000 >/proc/sys/fs/epoll/max_user_watches");
    assert_each_refusal_names((libc::ENOSPC, &["fs.epoll.max_user_watches"]), 3, |most| {
        fs::write(SETTING, most.to_string()).unwrap();
        make_everything(8)
    });
}

#[test]
fn the_locked_memory_limit_is_named_with_its_remedy() {
    if !in_child(|_| ()) {
        return;
    }
    let rig = Rig::new();
    let as_an_hca = interpose::on_device(|device| device.vendor_id = 0x02c9);
    let hca = Device::open_default().unwrap();
    drop(as_an_hca);
    become_nobody();
    with_limit(libc::RLIMIT_MEMLOCK, 1 << 20, || {
        let _fits = rig.pd.alloc(1 << 19).unwrap();
        let error = rig.pd.alloc(600_000).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::MemoryLockLimit);
        assert_mentions(
            &error,
            &["600000 bytes", "limit is 1048576", "524288 are pinned", "ulimit -l"],
        );

        // Only a queue that is pinned, and does not fit, is blamed on it.
        let _fault = interpose::fail("ibv_create_cq", libc::ENOMEM);
        let is_blamed = |device: &Device, capacity| {
            device.create_cq(capacity).unwrap_err().kind() == ErrorKind::MemoryLockLimit
        };
        let blamed = [is_blamed(&hca, 30_000), is_blamed(&hca, 16), is_blamed(&rig.device, 30_000)];
        assert_eq!(blamed, [true, false, false]);
    });
    let error = with_limit(libc::RLIMIT_MEMLOCK, 0, || rig.pd.alloc(1 << 19).unwrap_err());
    assert_eq!((error.kind(), error.os_error()), (ErrorKind::MemoryLockLimit, Some(libc::EPERM)));
    rig.pd.alloc(600_000).unwrap();
}

#[test]
fn a_devices_maximum_is_blamed_only_when_it_is_reached() {
    if !in_child(|_| ()) {
        return;
    }
    let _small = interpose::on_device(|device| device.max_pd = 3);
    let device = Device::open_default().unwrap();
    let refusal = || {
        let _full = interpose::fail("ibv_alloc_pd", libc::EINVAL);
        device.alloc_pd().unwrap_err()
    };
    let held = [(); 3].map(|()| device.alloc_pd().unwrap());
    assert_eq!(
        (refusal().kind(), refusal().os_error()),
        (ErrorKind::LimitExceeded, Some(libc::EINVAL))
    );
    assert_mentions(&refusal(), &["max_pd of rxe0 is 3", "holds 3"]);
    drop(held);
    assert_eq!(refusal().kind(), ErrorKind::Driver);
}

#[test]
fn a_device_file_that_is_closed_or_absent_is_named() {
    use ErrorKind::{NoDevice, NoKernelSupport, PermissionDenied};
    if !in_child(|_| ()) {
        return;
    }
    // As in a container, the mounts below are this thread's alone.
    // SAFETY: it changes only this thread's namespace.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
    sh(
        "mount --make-rprivate /; cp -a /dev/infiniband /run/infiniband; mount -t tmpfs none /dev/infiniband",
    );
    let assert_refusal = |kind: ErrorKind, words: &[&str]| {
        let error = Device::open_default().unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
        assert_mentions(&error, words);
    };
    assert_refusal(
        NoDevice,
        &["kernel has rxe0", "/dev/infiniband/uverbs", "does not exist", "--device"],
    );
    sh("cp -a /run/infiniband /dev; rm -r /run/infiniband; mount -o remount,nodev /dev/infiniband");
    assert_refusal(PermissionDenied, &["/dev/infiniband/uverbs", "nodev"]);
    sh("mount -o remount,dev /dev/infiniband; mount -t tmpfs none /sys");
    let without_netlink_too = interpose::on_device_list(|| None);
    assert_refusal(NoKernelSupport, &["/sys/class cannot be read"]);
    drop(without_netlink_too);
    sh("umount /sys; chmod 600 /dev/infiniband/uverbs*");
    Device::open_default().unwrap();
    become_nobody();
    assert_refusal(
        PermissionDenied,
        &["/dev/infiniband/uverbs", "0:0 with mode 600", "runs as 65534"],
    );
}

#[test]
fn a_pool_takes_huge_pages_on_request() {
    let _turn = own_the_machine();
    assert_mentions(&Allocation::huge(3 << 20).unwrap_err(), &["2 free pages", "vm.nr_hugepages"]);
    let _undo = Undo("echo 0 >/proc/sys/vm/nr_hugepages");
    sh("echo 2 >/proc/sys/vm/nr_hugepages");
    let free_pages = || sh("cat /sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");

    let mut rig = Rig::new();
    let pool = Pool::new(Allocation::huge(3 << 20).unwrap(), 1 << 20, &[&rig.pd]).unwrap();
    assert_eq!((pool.count(), free_pages().trim()), (3, "0"));
    let (mut a, mut b) = rig.pair();
    let mut message = pool.take().unwrap();
    message.set(&pattern(50_000)).unwrap();
    b.post_recv(1, pool.take().unwrap()).unwrap();
    a.post_send(2, message).unwrap();
    assert_eq!(bytes(&rig.succeed::<2>()[0]), pattern(50_000));
    drop(pool);
    assert_eq!(free_pages().trim(), "2");
}

/// librxe unmaps the old ring before it maps the new one, and a poll then needs one of them.
#[test]
fn a_cq_that_has_no_address_space_to_grow_into_stays_whole() {
    if in_child(|_| ()) {
        let mut rig = Rig::with_capacity(128);
        let error = with_spare_address_space(256 << 10, || rig.cq.grow(30_000)).unwrap_err();
        let (mut a, mut b) = rig.pair();
        rig.assert_delivers(&mut a, &mut b);
        assert_mentions(&error, &["grow a CQ", "address space"]);
        rig.cq.grow(30_000).unwrap();
        rig.assert_delivers(&mut a, &mut b);
    }
}
