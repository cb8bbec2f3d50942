//! How far the copy is: the bar, and the clock that says when to give up.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::failure::{Failure, Result};

const TEMPLATE: &str = "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";

pub struct Progress {
    /// It draws on a terminal only.
    bar: ProgressBar,
    advanced: Instant,
    patience: Duration,
    last_break: Option<String>,
}

impl Progress {
    pub fn new(patience: Duration) -> Self {
        let style: ProgressStyle = ProgressStyle::with_template(TEMPLATE).expect("it is valid");
        let bar: ProgressBar = ProgressBar::no_length().with_style(style);
        Self { bar, advanced: Instant::now(), patience, last_break: None }
    }

    pub fn connected(&self, qp_num: u32, offset: u64, size: u64) {
        self.bar.set_length(size);
        let verb: &str = if offset == 0 { "starting" } else { "resuming" };
        self.bar.suspend(|| eprintln!("{verb} on QP {qp_num} at byte {offset} of {size}"));
    }

    pub fn advance(&mut self, offset: u64) {
        self.bar.set_position(offset);
        self.advanced = Instant::now();
    }

    pub fn interrupted(&mut self, why: String) {
        if self.last_break.as_ref() != Some(&why) {
            self.bar.suspend(|| eprintln!("interrupted: {why}"));
        }
        self.last_break = Some(why);
    }

    /// Fails once there has been no progress for too long.
    pub fn check_patience(&self) -> Result<()> {
        if self.advanced.elapsed() <= self.patience {
            return Ok(());
        }
        Err(Failure::Fatal(format!(
            "giving up at byte {}, after {:?} without progress: {}",
            self.bar.position(),
            self.patience,
            self.last_break.as_deref().unwrap_or("nobody connected")
        )))
    }

    pub fn finish(self, verb: &str, size: u64, checksum: u128) {
        self.bar.finish_and_clear();
        println!("{verb} {size} bytes, xxh128 {checksum:032x}");
    }
}
