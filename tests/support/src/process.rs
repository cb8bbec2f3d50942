//! Child processes with a deadline, which die with their test.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::process::{Child, Command, ExitStatus};
use std::thread;
use std::time::{Duration, Instant};

use crate::scratch::Scratch;
use crate::{assert_mentions, example};

/// For any one wait. Only a failing test lasts that long.
pub fn deadline() -> Duration {
    Duration::from_secs(if soaking() { 1200 } else { 90 })
}

pub fn soaking() -> bool {
    std::env::var_os("QPAIR_SOAK").is_some_and(|value| value == "1")
}

/// Repeats `attempt` until it succeeds. Its last error is the message of the failure.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let (started, limit) = (Instant::now(), deadline());
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(why) => assert!(started.elapsed() < limit, "after {limit:?}: {why}"),
        }
        thread::sleep(Duration::from_millis(50));
    }
}

const RERUN: &str = "QPAIR_TEST_IS_RERUN";

pub fn is_rerun() -> bool {
    std::env::var_os(RERUN).is_some()
}

/// Runs the calling test again, alone in a process that `prepare` has set up. It must pass there.
#[track_caller]
pub fn rerun(prepare: impl FnOnce(&mut Command) -> &mut Command) {
    let mut test = Command::new(std::env::current_exe().unwrap());
    test.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(RERUN, "1");
    assert_mentions(&Process::spawn(prepare(&mut test), b"").succeeds(), &[" 1 passed"]);
}

pub struct Process {
    child: Child,
    command: String,
    files: Scratch,
}

impl Process {
    /// `arguments` are split at blanks.
    pub fn start(program: impl AsRef<OsStr>, arguments: &str) -> Self {
        Self::spawn(Command::new(program).args(arguments.split_whitespace()), b"")
    }

    /// `line` is an example's name and its arguments, split at blanks.
    pub fn example(line: &str) -> Self {
        Self::example_with_input(line, b"")
    }

    pub fn example_with_input(line: &str, input: &[u8]) -> Self {
        let mut words = line.split_whitespace();
        Self::spawn(Command::new(example(words.next().unwrap())).args(words), input)
    }

    /// Runs a system's program, which must succeed, and gives its output.
    #[track_caller]
    pub fn tool(line: &str) -> String {
        let mut words = line.split_whitespace();
        let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
        let mut command = Command::new(words.next().unwrap());
        Self::spawn(command.args(words).env("PATH", path), b"").succeeds()
    }

    pub fn spawn(command: &mut Command, input: &[u8]) -> Self {
        let files = Scratch::new();
        let [out, err] = ["out", "err"].map(|name| File::create(files.path(name)).unwrap());
        command.stdin(File::open(files.file("input", input)).unwrap());
        command.stdout(out).stderr(err);
        let child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self { child, command: format!("{command:?}"), files }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Its standard output so far.
    pub fn output(&self) -> Vec<u8> {
        fs::read(self.files.path("out")).unwrap()
    }

    fn errors(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.files.path("err")).unwrap()).into()
    }

    /// Its standard output so far, and then its error output.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&self.output()).into_owned() + &self.errors()
    }

    /// Waits for `condition`, and fails at once if the process ends without it.
    #[track_caller]
    pub fn until(&mut self, what: &str, mut condition: impl FnMut(&Self) -> bool) {
        eventually(|| {
            let ended = self.child.try_wait().unwrap();
            if condition(self) {
                return Ok(());
            }
            assert_eq!(ended, None, "{} ended before {what}", self.command);
            Err(format!("{} has not come to {what}", self.command))
        });
    }

    #[track_caller]
    pub fn until_it_says(&mut self, text: &str) {
        self.until(&format!("{text:?}"), |process| process.log().contains(text));
    }

    #[track_caller]
    pub fn succeeds(&mut self) -> String {
        let status = self.status();
        assert!(status.success(), "{} ended with {status}", self.command);
        self.log()
    }

    /// As `succeeds`, but it may also fail with `excuse` in its last error line.
    #[track_caller]
    pub fn succeeds_or_says(&mut self, excuse: &str) -> String {
        self.status();
        let excused = self.errors().lines().last().is_some_and(|line| line.contains(excuse));
        if excused { self.log() } else { self.succeeds() }
    }

    /// It must exit with 1, so neither panic nor crash, and its last error line must say why.
    #[track_caller]
    pub fn fails(&mut self, parts: &[&str]) -> String {
        assert_eq!(self.status().code(), Some(1), "the exit code of {}", self.command);
        let reason = self.errors().lines().last().unwrap_or_default().to_owned();
        assert_mentions(&reason, parts);
        reason
    }

    /// SIGKILL, which must find it running.
    #[track_caller]
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        assert_eq!(self.status().code(), None, "{} had ended by itself", self.command);
    }

    pub fn signal(&mut self, signal: i32) {
        assert_eq!(self.child.try_wait().unwrap(), None, "{} has ended", self.command);
        // SAFETY: it touches no memory, and the child is not reaped, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.pid() as i32, signal) }, 0);
    }

    #[track_caller]
    fn status(&mut self) -> ExitStatus {
        eventually(|| {
            self.child.try_wait().unwrap().ok_or_else(|| format!("{} still runs", self.command))
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = self.log();
            let mut lines: Vec<&str> = log.lines().collect();
            lines.dedup();
            eprintln!("--- {}\n{}", self.command, lines.join("\n"));
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
