//! Limits, permissions and forks that refuse the calls of rdma_cm.

use std::fs::File;
use std::net::SocketAddr;

use qpair::cm::{Listener, Pending, Route};
use qpair::*;

use crate::*;
use support::*;

fn here(port: u16) -> SocketAddr {
    ([192, 0, 2, 1], port).into()
}

fn bind() -> Result<()> {
    Listener::<Rc>::bind(here(0)).map(drop)
}

fn resolve() -> Result<()> {
    Route::<Rc>::resolve(here(1), PATIENCE).and_then(Pending::wait).map(drop)
}

fn take_all_descriptors() -> Vec<File> {
    // SAFETY: it changes only this process's limit.
    unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: 64, rlim_max: 64 }) };
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

/// Makes the process's first call with no descriptor free, and frees one more for each next try.
fn succeeds_once_descriptors_are_back(call: fn() -> Result<()>) {
    if !in_child(|_| ()) {
        return;
    }
    let mut held = take_all_descriptors();
    let errors: Vec<Error> = std::iter::from_fn(|| held.pop().and(call().err())).collect();
    assert!((1..12).contains(&errors.len()), "{errors:#?}");
    for error in errors {
        assert_eq!(
            (error.kind(), error.os_error()),
            (ErrorKind::OutOfResources, Some(libc::EMFILE)),
            "{error}"
        );
        assert_mentions(&error, &["ulimit -n"]);
    }
}

#[test]
fn binding_names_a_lack_of_descriptors_and_forgets_it() {
    succeeds_once_descriptors_are_back(bind);
}

#[test]
fn resolving_names_a_lack_of_descriptors_and_forgets_it() {
    succeeds_once_descriptors_are_back(resolve);
}

#[test]
fn a_listener_on_all_addresses_says_why_it_turned_a_request_away() {
    if !in_child(|_| ()) {
        return;
    }
    // The client is another process, so that librdmacm has not opened the device in this one.
    let mut listener = Listener::<Rc>::bind(([0, 0, 0, 0], 7472).into()).unwrap();
    let call = || process::Process::start("rping", "-c -a 192.0.2.1 -p 7472 -C 1");
    let _first = call();
    let held = take_all_descriptors();
    let error = listener.wait(PATIENCE).unwrap_err();
    drop(held);
    assert_mentions(&error, &["take a connection request", "ulimit -n"]);
    let _second = call();
    assert_eq!(listener.wait(PATIENCE).unwrap().device_name(), "rxe0");
}

#[test]
fn a_device_file_that_is_missing_or_closed_and_a_privileged_port_are_named() {
    if !in_child(|_| ()) {
        return;
    }
    const FILE: &str = "/dev/infiniband/rdma_cm";
    let _undo = Undo("mv /dev/hidden /dev/infiniband/rdma_cm; chmod 666 /dev/infiniband/*");
    sh("mv /dev/infiniband/rdma_cm /dev/hidden");
    assert_mentions(&bind().unwrap_err(), &[FILE, "ENOENT", "The kernel has it"]);
    sh("mv /dev/hidden /dev/infiniband/rdma_cm");

    let as_nobody = |modes: &str, call: fn() -> Result<()>| {
        sh(&format!("cd /dev/infiniband; chmod 666 *; {modes}"));
        // SAFETY: these change only this process's credentials.
        unsafe { libc::seteuid(65534) };
        let outcome = call();
        // SAFETY: as above.
        unsafe { libc::seteuid(0) };
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
        error
    };
    assert_mentions(&as_nobody("chmod 600 rdma_cm", bind), &[FILE, "EACCES"]);
    for call in [bind, resolve] {
        assert_mentions(&as_nobody("chmod 600 uverbs*", call), &["/dev/infiniband/uverbs"]);
    }
    let low_port = as_nobody("", || Listener::<Rc>::bind(here(80)).map(drop));
    assert_mentions(&low_port, &["CAP_NET_BIND_SERVICE"]);
    bind().and_then(|()| resolve()).unwrap();
}

#[test]
fn the_limits_of_an_rdma_cgroup_are_named() {
    if !in_child(|_| ()) {
        return;
    }
    let group = "/sys/fs/cgroup/cm";
    let pid = std::process::id();
    sh(&format!(
        "mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup
        echo +rdma >/sys/fs/cgroup/cgroup.subtree_control
        mkdir -p {group}; echo {pid} >{group}/cgroup.procs"
    ));
    for (limits, named) in [
        ("hca_handle=0 hca_object=max", "hca_handle"),
        ("hca_handle=max hca_object=0", "hca_object"),
    ] {
        sh(&format!("echo rxe0 {limits} >{group}/rdma.max"));
        for call in [bind, resolve] {
            assert_mentions(&call().unwrap_err(), &["cgroup", named]);
        }
    }
    sh(&format!("echo rxe0 hca_handle=max hca_object=max >{group}/rdma.max"));
    bind().and_then(|()| resolve()).unwrap();
}

#[test]
fn a_lack_of_ports_is_named_and_forgotten() {
    if !in_child(|_| ()) {
        return;
    }
    let _undo = Undo("echo 32768 60999 >/proc/sys/net/ipv4/ip_local_port_range");
    sh("echo 40000 40001 >/proc/sys/net/ipv4/ip_local_port_range");
    let held = [40000, 40001].map(|port| Listener::<Rc>::bind(([0; 4], port).into()).unwrap());
    for error in [bind().unwrap_err(), resolve().unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::OutOfResources, "{error}");
        assert_mentions(&error, &["EADDRNOTAVAIL", "ip_local_port_range"]);
    }
    drop(held);
    bind().and_then(|()| resolve()).unwrap();
}

#[test]
fn a_listener_from_before_setuid_says_so_and_a_later_one_works() {
    if !in_child(|_| ()) {
        return;
    }
    sh("chmod 666 /dev/infiniband/*");
    let mut early = Listener::<Rc>::bind(here(80)).unwrap();
    limits::become_nobody();
    assert_mentions(&early.wait(PATIENCE).unwrap_err(), &["EACCES", "setuid"]);
    let mut rig = Rig::new();
    let [(mut a, _at_a), (mut b, _at_b)] = rig.pair_through(&mut Listener::bind(here(0)).unwrap());
    rig.assert_delivers(&mut a, &mut b);
}

#[test]
fn a_forked_child_leaves_the_parents_connections_alone_and_makes_its_own() {
    if !in_child(|_| ()) {
        return;
    }
    let mut rig = Rig::new();
    let mut listener = Listener::<Rc>::bind(here(0)).unwrap();
    let [(mut a, mut at_a), (mut b, mut at_b)] = rig.pair_through(&mut listener);
    let member = cm::join([239, 1, 2, 3].into(), here(0).ip(), PATIENCE).unwrap().wait().unwrap();
    let route = Route::<Rc>::resolve(listener.local_addr(), PATIENCE).unwrap().wait().unwrap();
    let connecting = route.connect(rig.init(QpConfig::default()), b"", PATIENCE).unwrap();
    let incoming = listener.wait(PATIENCE).unwrap();

    // SAFETY: the only other thread is the harness's, which sleeps and holds no lock.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            assert_eq!(listener.poll().unwrap_err().kind(), ErrorKind::Forked);
            assert_eq!(at_b.poll().unwrap_err().kind(), ErrorKind::Forked);
            assert_eq!(incoming.reject(b"").unwrap_err().kind(), ErrorKind::Forked);
            assert_eq!(at_a.disconnect(a).unwrap_err().kind(), ErrorKind::Forked);
            drop((listener, at_b, member, connecting));
            let mut own = Rig::new();
            let [(mut c, _at_c), (mut d, _at_d)] =
                own.pair_through(&mut Listener::bind(here(0)).unwrap());
            own.assert_delivers(&mut c, &mut d);
        }));
        // SAFETY: it ends the process.
        unsafe { libc::_exit(outcome.is_err().into()) };
    }
    let mut status = -1;
    // SAFETY: `status` is writable.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));

    let accepting = incoming.accept(rig.init(QpConfig::default()), b"", PATIENCE).unwrap();
    let _second = (connecting.wait().unwrap(), accepting.wait().unwrap());
    let _third = rig.pair_through(&mut listener);
    assert_eq!((at_a.poll().unwrap(), at_b.poll().unwrap()), (None, None));
    rig.assert_delivers(&mut a, &mut b);
    member.leave().unwrap();
}
