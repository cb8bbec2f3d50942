//! The scenarios of `copy`.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::Command;
use std::time::Instant;

use crate::stage::{SERVER_IP, Side, Stage};
use support::copy_log::{assert_resumed_on_one_qp, connections};
use support::process::Process;
use support::scratch::{Scratch, noise};
use support::{assert_mentions, example, imitate_in};

/// This side's process, and the directory of its file.
struct Party {
    process: Process,
    files: Scratch,
}

enum Source {
    /// This many KiB and a little, which the receiver will compare.
    Noise(usize),
    /// A sparse file that no test outlasts.
    Endless,
}

impl Party {
    fn start(stage: &Stage, source: Source, options: &str) -> Self {
        Self::start_on(None, stage, source, options)
    }

    fn start_on(
        senders_driver: Option<&str>,
        stage: &Stage,
        source: Source,
        options: &str,
    ) -> Self {
        let files = Scratch::new();
        let address = SocketAddr::from((SERVER_IP, 21200));
        let file = files.path("file");
        if stage.side == Side::Client {
            stage.hear("listening");
            let line = format!("copy receive {file} --from {address} {options}");
            return Self { process: Process::example(&line), files };
        }
        match source {
            Source::Noise(kib) => {
                let bytes = noise((kib << 10) + 123);
                files.file("file", &bytes);
                stage.tell("bytes", bytes);
            }
            Source::Endless => File::create(&file).unwrap().set_len(1 << 40).unwrap(),
        }
        let mut sender = Command::new(example("copy"));
        sender.args(format!("send {file} --listen {address} {options}").split_whitespace());
        if let Some(driver) = senders_driver {
            imitate_in(&mut sender, driver);
        }
        let mut process = Process::spawn(&mut sender, b"");
        process.until_it_says("listening");
        stage.tell("listening", "");
        Self { process, files }
    }

    /// For the receiver.
    fn until_under_way(&mut self) {
        self.process.until("its first bytes", |_| self.files.bytes() > 0);
    }

    /// Gives its log.
    #[track_caller]
    fn assert_completes(&mut self, stage: &Stage) -> String {
        let log = self.process.succeeds();
        assert_eq!(self.files.names(), ["file"]);
        let file = fs::read(self.files.path("file")).unwrap();
        assert!(file == stage.hear("bytes"), "the copy differs");
        log
    }

    /// For the receiver.
    #[track_caller]
    fn assert_fails_cleanly(&mut self, stage: &Stage, why: &str) {
        stage.report(self.process.fails(&[why]));
        assert_eq!(self.files.names(), [""; 0]);
    }
}

pub fn over(stage: &Stage, netem: &str, kib: usize) {
    let impairment = stage.impair(netem);
    stage.meet("impaired");
    let mut party = Party::start(stage, Source::Noise(stage.scaled(kib)), "--timeout 30");
    let started = Instant::now();
    let log = party.assert_completes(stage);
    let bytes = party.files.bytes();
    let time = started.elapsed();
    let count = connections(&log).len();
    let packets = impairment.statistics();
    stage.report(format!("{bytes} bytes in {time:.1?}, {count} connection(s); {netem}: {packets}"));
    // Until then netem may hold this side's last packets.
    stage.meet("copied");
}

/// The receiver resumes on its queue pair. The sender's driver cannot, so it takes a fresh one.
pub fn link_down_and_up(stage: &Stage) {
    // A slow link keeps reads in flight, and leaves seconds to pull the cable in.
    let slow = stage.impair("rate 6mbit");
    stage.meet("impaired");
    let mut party =
        Party::start_on(Some("no-reuse"), stage, Source::Noise(stage.scaled(4096)), "--timeout 3");
    if stage.side == Side::Client {
        party.until_under_way();
        stage.set_link("down");
    }
    stage.meet("down");
    drop(slow);
    if stage.side == Side::Client {
        party.process.until_it_says("interrupted: cannot reach");
        stage.set_link("up");
    }
    let log = party.assert_completes(stage);
    if stage.side == Side::Server {
        return assert_mentions(&log, &["taking a fresh queue pair"]);
    }
    let offset = assert_resumed_on_one_qp(&log);
    let bytes = party.files.bytes();
    let qp_num = connections(&log)[0].0;
    stage.report(format!("{bytes} bytes, resumed on QP {qp_num} at byte {offset}"));
    stage.report(log.lines().find(|line| line.starts_with("interrupted")).unwrap());
    stage.renew_device();
}

/// At the sender's end this time, so the receiver's reads leave and get no answer.
pub fn link_down_for_good(stage: &Stage) {
    if stage.side == Side::Server {
        let sender = Party::start(stage, Source::Endless, "");
        stage.hear("under way");
        stage.set_link("down");
        stage.hear("given up");
        drop(sender);
        stage.set_link("up");
        stage.renew_device();
    } else {
        // The patience must also cover the first chunk, on a busy machine too.
        let mut party = Party::start(stage, Source::Endless, "--timeout 2 --patience 7");
        party.until_under_way();
        stage.tell("under way", "");
        party.assert_fails_cleanly(stage, "without progress: cannot reach 192.0.2.1");
        stage.tell("given up", "");
    }
}

pub fn killed_sender(stage: &Stage) {
    let mut party = Party::start(stage, Source::Endless, "--timeout 3");
    if stage.side == Side::Server {
        stage.hear("under way");
        party.process.kill();
    } else {
        party.until_under_way();
        stage.tell("under way", "");
        party.assert_fails_cleanly(stage, "the sender has ended");
    }
}

pub fn killed_receiver(stage: &Stage) {
    let mut party = Party::start(stage, Source::Endless, "");
    if stage.side == Side::Server {
        stage.hear("killed");
        party.process.until_it_says("interrupted: ");
        stage.report(party.process.log().lines().last().unwrap());
        // It is still there, for another receiver.
        party.process.kill();
    } else {
        party.until_under_way();
        party.process.kill();
        stage.tell("killed", "");
        assert_eq!(party.files.names(), [format!("file.{}.partial", party.process.pid())]);
    }
}
