//! Child processes that cannot outlive their test.

use std::ffi::OsStr;
use std::io::Read;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use qpair::Device;

use crate::support::PATIENCE;

/// A command, with `arguments` split at blanks.
pub fn command(program: impl AsRef<OsStr>, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace());
    command
}

/// The flags that give one of rdma-core's pingpongs the library's default address.
pub fn default_address_flags() -> String {
    let device = Device::open_default().unwrap();
    format!("-d {} -i {} -g {}", device.name(), device.port(), device.source_gid().unwrap().index)
}

pub struct Process {
    name: String,
    child: Child,
    /// Threads, so that a full pipe never stops the child.
    readers: Option<[JoinHandle<String>; 2]>,
}

#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn start(program: impl AsRef<OsStr>, arguments: &str) -> Self {
        Self::spawn(&mut command(program, arguments))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let name = format!("{command:?}");
        let mut child =
            (command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()))
                .spawn()
                .unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        let readers =
            [collect(child.stdout.take().unwrap()), collect(child.stderr.take().unwrap())];
        Self { name, child, readers: Some(readers) }
    }

    /// Waits until it listens on a TCP port. A trial connection would be taken for the client.
    #[track_caller]
    pub fn listening_on_tcp(self, port: u16) -> Self {
        const LISTEN: &str = "0A";
        let suffix = format!(":{port:04X}");
        self.ready(|| {
            ["/proc/net/tcp", "/proc/net/tcp6"].iter().any(|table| {
                std::fs::read_to_string(table).unwrap_or_default().lines().any(|line| {
                    let fields: Vec<&str> = line.split_whitespace().collect();
                    fields[1].ends_with(&suffix) && fields[3] == LISTEN
                })
            })
        })
    }

    /// Waits until it listens through rdma_cm.
    #[cfg(feature = "cm")]
    #[track_caller]
    pub fn listening_on_cm(self) -> Self {
        let owner = format!(" pid {} ", self.child.id());
        self.ready(|| {
            let identifiers = Self::start("rdma", "resource show cm_id").succeeds();
            identifiers.lines().any(|line| line.contains(&owner) && line.contains("LISTEN"))
        })
    }

    /// Its standard output, once it has ended well.
    #[track_caller]
    pub fn succeeds(mut self) -> String {
        let output = self.finish();
        assert!(output.status.success(), "{} failed: {output:#?}", self.name);
        output.stdout
    }

    /// Its output, once it has reported an error, which neither a panic nor a signal is.
    #[track_caller]
    pub fn fails(mut self) -> Output {
        let output = self.finish();
        assert_eq!(output.status.code(), Some(1), "{}: {output:#?}", self.name);
        output
    }

    #[track_caller]
    fn ready(mut self, is_ready: impl Fn() -> bool) -> Self {
        let came = eventually(|| {
            assert!(self.child.try_wait().unwrap().is_none(), "{} ended early", self.name);
            is_ready()
        });
        assert!(came, "{} did not come to listen", self.name);
        self
    }

    #[track_caller]
    fn finish(&mut self) -> Output {
        assert!(eventually(|| self.child.try_wait().unwrap().is_some()), "{} hangs", self.name);
        self.stop()
    }

    fn stop(&mut self) -> Output {
        // It fails only if the child has ended.
        let _ = self.child.kill();
        let status = self.child.wait().unwrap();
        let [stdout, stderr] = self.readers.take().unwrap().map(|reader| reader.join().unwrap());
        Output { status, stdout, stderr }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.readers.is_some() {
            // When one side fails, the reason is often in what the other said.
            let output = self.stop();
            eprintln!("{}: {output:#?}", self.name);
        }
    }
}

/// Whether `condition` comes to hold in time.
pub fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(Duration::from_millis(25));
    }
    true
}

fn collect(mut pipe: impl Read + Send + 'static) -> JoinHandle<String> {
    thread::spawn(move || {
        let mut bytes = Vec::new();
        pipe.read_to_end(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    })
}
