//! Tests that change the machine, or count all of its resources. They run one at a time, and only
//! in the guest.

mod addresses;
mod forks;
#[cfg(feature = "cm")]
mod leaks;
mod limits;
mod memory;
mod removal;
#[cfg(all(feature = "cm", feature = "tokio"))]
mod service;

use std::process::Command;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// Hold it for the whole test.
fn own_the_machine() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    assert!(
        std::env::var_os("QPAIR_GUEST").is_some(),
        "run this through scripts/rxe-vm: it changes the network"
    );
    TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

#[track_caller]
fn sh(command: &str) -> String {
    let output = Command::new("sh").args(["-ec", command]).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs a command when dropped.
struct Undo(&'static str);

impl Drop for Undo {
    fn drop(&mut self) {
        let _ = Command::new("sh").args(["-c", self.0]).status();
        if std::thread::panicking() {
            return;
        }
        eventually(|| {
            qpair::Device::open_default().is_ok_and(|device| device.gids(1).unwrap().len() == 2)
        });
    }
}

/// The kernel updates ports and GID tables in the background.
#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < support::PATIENCE, "it never came true");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Runs the calling test again in a child process that `prepare` sets up. True in that child.
///
/// Tests that use rdma_cm need this: librdmacm keeps its device open until the process ends, and
/// rxe cannot be deleted meanwhile.
fn in_child(prepare: impl FnOnce(&mut Command)) -> bool {
    if !is_child() {
        let _turn = own_the_machine();
        run_child(prepare);
    }
    is_child()
}

fn is_child() -> bool {
    std::env::var_os("QPAIR_CHILD").is_some()
}

fn run_child(prepare: impl FnOnce(&mut Command)) {
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    prepare(child.env("QPAIR_CHILD", "1"));
    let output = child.output().unwrap();
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    support::assert_mentions(&String::from_utf8_lossy(&output.stdout), &["1 passed"]);
}
