//! A running `kv_server`, and what it holds.

use std::fs;
use std::net::SocketAddr;

use crate::listening::claims_on_card;
use crate::process::{Process, eventually};

pub struct KvServer {
    pub process: Process,
    pub address: SocketAddr,
    idle: Usage,
}

#[derive(Debug, Default, PartialEq)]
pub struct Usage {
    pub qps: usize,
    /// A simulated card shows no identifiers but listeners, and no regions.
    pub cm_ids: usize,
    pub regions: usize,
    pub fds: usize,
    /// Its own count of clients, posted receives and free buffers.
    pub books: String,
}

impl KvServer {
    pub fn start(address: SocketAddr, options: &str) -> Self {
        let mut process = Process::example(&format!("kv_server {address} {options}"));
        process.until_it_says("listening");
        Self { process, address, idle: Usage::default() }
    }

    /// Notes what it holds without clients.
    pub fn measured(mut self) -> Self {
        // The CQ and the listener each open a descriptor when they first sleep.
        self.status();
        self.process.until("sleep", |process| {
            let wait = fs::read_to_string(format!("/proc/{}/wchan", process.pid()));
            wait.is_ok_and(|function| function.contains("futex"))
        });
        self.idle = self.usage();
        assert_eq!((self.idle.qps, self.idle.cm_ids), (0, 1), "{:?}", self.idle);
        self
    }

    pub fn client(&self, arguments: &str) -> Process {
        Process::example(&format!("kv_client {} {arguments}", self.address))
    }

    pub fn usage(&mut self) -> Usage {
        let (books, _) = self.status();
        let fds = fs::read_dir(format!("/proc/{}/fd", self.process.pid())).unwrap().count();
        let [qps, cm_ids, regions] = ["qp", "cm_id", "mr"].map(|kind| self.count(kind));
        Usage { qps, cm_ids, regions, fds, books }
    }

    /// Its books, and the number of keys.
    pub fn status(&mut self) -> (String, usize) {
        let reports = |process: &Process| -> Vec<(String, usize)> {
            let parse = |line: &str| {
                let (books, keys) = line.strip_prefix("status: ")?.split_once(", keys ")?;
                Some((books.into(), keys.strip_suffix('\n')?.parse().ok()?))
            };
            process.log().split_inclusive('\n').filter_map(parse).collect()
        };
        let before = reports(&self.process).len();
        self.process.signal(libc::SIGUSR1);
        self.process.until("its status", |process| reports(process).len() > before);
        reports(&self.process).pop().unwrap()
    }

    /// The kernel's list comes in pages, and can skip or repeat entries while other tests change it.
    fn count(&self, kind: &str) -> usize {
        eventually(|| match [(); 3].map(|()| self.count_once(kind)) {
            [first, second, third] if first == second && second == third => Ok(first),
            counts => Err(format!("its count of {kind} does not settle: {counts:?}")),
        })
    }

    fn count_once(&self, kind: &str) -> usize {
        if !crate::facts().in_kernel {
            let claims = |kind| claims_on_card(&self.process.pid().to_string(), kind);
            return match kind {
                "qp" => claims("qps"),
                "cm_id" => claims("listeners"),
                _ => 0,
            };
        }
        // The kernel names the thread that made each.
        let threads = fs::read_dir(format!("/proc/{}/task", self.process.pid())).unwrap();
        let ours: Vec<String> = threads
            .map(|thread| format!(" pid {} ", thread.unwrap().file_name().to_string_lossy()))
            .collect();
        let all = Process::tool(&format!("rdma resource show {kind}"));
        all.lines().filter(|line| ours.iter().any(|pid| line.contains(pid))).count()
    }

    /// Waits until it holds what it did before its first client.
    #[track_caller]
    pub fn assert_back_to_idle(&mut self) -> &Usage {
        eventually(|| {
            let now = self.usage();
            if now == self.idle { Ok(()) } else { Err(format!("{now:?}, not {:?}", self.idle)) }
        });
        &self.idle
    }

    /// Waits until clients have stored this many keys.
    #[track_caller]
    pub fn until_it_has_keys(&mut self, least: usize) {
        eventually(|| match self.status() {
            (_, keys) if keys >= least => Ok(()),
            status => Err(format!("{status:?} has fewer keys than {least}")),
        });
    }

    #[track_caller]
    pub fn stop(mut self) -> String {
        self.process.signal(libc::SIGTERM);
        self.process.succeeds()
    }
}
