//! Finding the programs that tests start, and the arguments that they need.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use qpair::Device;

/// The default device's GID, written as an IP address.
pub fn local_gid() -> IpAddr {
    Device::open_default().unwrap().source_gid().unwrap().gid.to_ip()
}

/// The address by which rdma_cm reaches the default device.
pub fn local_ip() -> IpAddr {
    let simulates_ipoib = !crate::facts().in_kernel && !crate::facts().is_roce();
    if simulates_ipoib { Ipv4Addr::LOCALHOST.into() } else { local_gid() }
}

/// A TCP port for a program that cannot choose its own. Tests on simulated cards share the
/// machine's ports with other runs, so each process starts at another place.
pub fn free_port() -> u16 {
    /// Below those that the kernel gives to outgoing connections.
    const PORTS: std::ops::Range<u32> = 22_000..32_000;
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = || {
        let place = std::process::id() * 61 + TAKEN.fetch_add(1, Ordering::Relaxed);
        (PORTS.start + place % PORTS.len() as u32) as u16
    };
    // A trial listener could be inherited by a child that another test is just starting.
    let tables = crate::listening::tcp_tables();
    let is_free = |port: &u16| !tables.contains(&format!(":{port:04X} "));
    std::iter::repeat_with(next).take(PORTS.len()).find(is_free).expect("a TCP port is free")
}

/// The flags that give one of rdma-core's pingpongs the library's default address.
pub fn default_address_flags() -> String {
    let device = Device::open_default().unwrap();
    format!("-d {} -i {} -g {}", device.name(), device.port(), device.source_gid().unwrap().index)
}

/// A built example.
pub fn example(name: &str) -> PathBuf {
    let path = deps_dir().with_file_name("examples").join(name);
    assert!(path.exists(), "{path:?} is not built; run scripts/test, or `cargo build --examples`");
    path
}

/// Has the interposer imitate `driver` in a child process. A simulated card stays preloaded.
pub fn imitate_in<'c>(command: &'c mut Command, driver: &str) -> &'c mut Command {
    let mut libraries = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    libraries.push(":");
    libraries.push(deps_dir().join("libinterpose.so"));
    command.env("LD_PRELOAD", libraries).env("QPAIR_IMITATE", driver)
}

fn deps_dir() -> PathBuf {
    std::env::current_exe().unwrap().parent().unwrap().into()
}
