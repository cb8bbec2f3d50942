//! Waiting until a child process listens. A trial connection would be taken for its client.

use std::os::unix::fs::MetadataExt;

use crate::process::Process;

/// The machine's TCP sockets, one a line.
pub(crate) fn tcp_tables() -> String {
    let read = |table| std::fs::read_to_string(table).unwrap_or_default();
    ["/proc/net/tcp", "/proc/net/tcp6"].map(read).concat()
}

impl Process {
    #[track_caller]
    pub fn listening_on_tcp(mut self, port: u16) -> Self {
        const LISTEN: &str = "0A";
        let suffix = format!(":{port:04X}");
        self.until("listen", |_| {
            tcp_tables().lines().any(|line| {
                let fields: Vec<&str> = line.split_whitespace().collect();
                fields[1].ends_with(&suffix) && fields[3] == LISTEN
            })
        });
        self
    }

    #[cfg(feature = "cm")]
    #[track_caller]
    pub fn listening_on_cm(mut self) -> Self {
        let pid = self.pid().to_string();
        let listens = if crate::facts().in_kernel { listens_in_kernel } else { listens_on_card };
        self.until("listen", |_| listens(&pid));
        self
    }
}

#[cfg(feature = "cm")]
fn listens_in_kernel(pid: &str) -> bool {
    let identifiers = Process::tool("rdma resource show cm_id");
    identifiers
        .lines()
        .any(|line| line.contains(&format!(" pid {pid} ")) && line.contains("LISTEN"))
}

#[cfg(feature = "cm")]
fn listens_on_card(pid: &str) -> bool {
    claims_on_card(pid, "listeners") > 0
}

/// On a simulated card, a process holds a lock on a file of the fabric for each of its `qps`, its
/// `ports` and its `listeners`.
pub(crate) fn claims_on_card(pid: &str, kind: &str) -> usize {
    let name = format!("{}.{kind}", std::env::var("QPAIR_CARD").unwrap());
    let Ok(file) = crate::probe::simulated_fabric().unwrap().join(name).metadata() else {
        return 0;
    };
    // `/proc/locks` is read in pieces, which overlap while other processes take locks.
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fdinfo")).into_iter().flatten();
    let infos = descriptors.flatten().flat_map(|entry| std::fs::read_to_string(entry.path()));
    let mark = format!(":{} ", file.ino());
    let is_claim = |line: &&str| line.starts_with("lock:") && line.contains(&mark);
    infos.map(|info| info.lines().filter(is_claim).count()).sum()
}
