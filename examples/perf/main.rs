//! Latency and bandwidth of sends, writes and reads between two hosts, measured as perftest does.
//!
//! ```text
//! server$ perf write lat            # compare with ib_write_lat
//! client$ perf write lat server
//! ```
//!
//! Build it with `--release`. The latency of a send or a write is half a round trip, and that of a
//! read is its whole time. Bandwidth is one way, from the first post to the last completion. Every
//! request is signaled, which is perftest's `-Q 1`.
#![forbid(unsafe_code)]

#[path = "../pingpong/hosts.rs"]
mod hosts;
mod link;
mod measure;

use std::process::ExitCode;

use clap::{Parser, ValueEnum, value_parser};
use hosts::{Hosts, Result};
use link::Link;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Operation {
    Send,
    Write,
    Read,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Measure {
    /// Latency, one message at a time
    Lat,
    /// Bandwidth, with the send queue kept full
    Bw,
}

/// Measures RDMA between two hosts. Give both the same test, size and count; the client reports.
#[derive(Parser)]
struct Options {
    operation: Operation,
    measure: Measure,
    #[command(flatten)]
    hosts: Hosts,
    /// The bytes in a message [default: 2 for lat, 65536 for bw]
    #[arg(short, long, value_parser = value_parser!(u32).range(1..))]
    size: Option<u32>,
    /// How many messages [default: 1000 for lat, 5000 for bw]
    #[arg(short = 'n', long, value_parser = value_parser!(u32).range(1..))]
    iters: Option<u32>,
    /// The most requests under way at once
    #[arg(short, long, default_value_t = 128)]
    tx_depth: u32,
    /// How many receives are kept posted for sends
    #[arg(short, long, default_value_t = 512)]
    rx_depth: u32,
    /// The largest path MTU to use [default: the port's]
    #[arg(short, long)]
    mtu: Option<u32>,
    /// The longest message to send inline [default: up to 64 for lat, 0 for bw]
    #[arg(short = 'I', long)]
    inline_size: Option<u32>,
}

impl Options {
    fn size(&self) -> usize {
        self.size.unwrap_or(if self.measure == Measure::Lat { 2 } else { 65536 }) as usize
    }

    fn iters(&self) -> u32 {
        self.iters.unwrap_or(if self.measure == Measure::Lat { 1000 } else { 5000 })
    }

    /// What the two sides must agree on.
    fn test(&self) -> String {
        let operation = self.operation;
        let measure = self.measure;
        format!("{operation:?} {measure:?} -s {} -n {}", self.size(), self.iters()).to_lowercase()
    }
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("perf: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    let mut link: Link = Link::connect(options)?;
    println!("{}: {link}", options.test());
    let report: Option<String> = if options.hosts.is_client() {
        Some(match options.measure {
            Measure::Lat => measure::latency(&mut link, options)?,
            Measure::Bw => measure::bandwidth(&mut link, options)?,
        })
    } else {
        measure::serve(&mut link, options)?;
        None
    };
    link.finish()?;
    println!("{}", report.as_deref().unwrap_or("done; the client has the figures"));
    Ok(())
}
