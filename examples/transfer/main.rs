//! Moves the pages of a KV cache from one host to another, as GPU transfer engines do.
//!
//! ```text
//! $ transfer                                  # both ends in one process
//! first$  transfer receive --listen 192.0.2.1:7471
//! second$ transfer send --to 192.0.2.1
//! ```
//!
//! The sender makes four transfers: a plain one, one that it cancels and resumes, one during which
//! the receiver dies and returns, and one that it gives up because the receiver stalls. After each
//! step of the first three, the receiver checks every byte of its cache.
//! TCP carries the handshakes and those orders, and nothing is authenticated.
//!
//! The same code uses RC, or SRD on EFA, for which it must be built with the feature `efa`. The cache
//! is host memory; `docs/gpu.md` shows the one call that differs for a GPU.
#![deny(unsafe_code)]

mod cache;
mod control;
#[path = "../common/host.rs"]
mod host;
mod lane;
mod receiver;
mod sender;
mod stripes;

use std::net::{Ipv4Addr, TcpListener};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use clap::{Parser, Subcommand};
use host::Host;
use qpair::{Device, ErrorKind, Pd};

type Failure = Box<dyn std::error::Error + Send + Sync>;
type Result<T> = std::result::Result<T, Failure>;

const PORT: u16 = 7471;
/// The longest wait for anything.
const PATIENCE: Duration = Duration::from_secs(30);

/// Moves the pages of a KV cache over every NIC. With no command it runs both ends.
#[derive(Parser)]
struct Cli {
    #[command(subcommand)]
    role: Option<Role>,
    /// A device to use; repeat it for several [default: all that have an active port]
    #[arg(long, global = true)]
    device: Vec<String>,
}

#[derive(Subcommand)]
enum Role {
    /// Takes pages, until one sender has finished.
    Receive {
        /// The address, with or without a port.
        #[arg(long)]
        listen: Host,
    },
    /// Sends pages to a receiver.
    Send {
        /// The receiver's name or address, with or without a port.
        #[arg(long)]
        to: Host,
    },
}

fn main() -> ExitCode {
    let Err(failure) = run(Cli::parse()) else { return ExitCode::SUCCESS };
    eprintln!("transfer: {failure}");
    ExitCode::FAILURE
}

fn run(cli: Cli) -> Result<()> {
    let nics = open_nics(&cli.device)?;
    match cli.role {
        Some(Role::Send { to }) => sender::run(&nics, &to.resolve(PORT)?),
        Some(Role::Receive { listen }) => {
            let listener = TcpListener::bind(&listen.resolve(PORT)?[..])
                .map_err(|error| format!("cannot listen: {error}"))?;
            println!("listening on {}", listener.local_addr()?);
            receiver::run(&nics, &listener)
        }
        None => {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            let address = listener.local_addr()?;
            let its_nics = open_nics(&cli.device)?;
            let receiver = thread::spawn(move || receiver::run(&its_nics, &listener));
            sender::run(&nics, &[address])?;
            receiver.join().expect("the receiver does not panic")
        }
    }
}

/// One protection domain on each device.
fn open_nics(chosen: &[String]) -> Result<Vec<Pd>> {
    let names = if chosen.is_empty() { Device::names()? } else { chosen.to_vec() };
    let mut nics = Vec::new();
    for name in names {
        match Device::open(&name) {
            Err(error) if chosen.is_empty() && error.kind() == ErrorKind::PortDown => {}
            device => nics.push(device?.alloc_pd()?),
        }
    }
    if nics.is_empty() {
        // Its error says why there is none.
        nics.push(Device::open_default()?.alloc_pd()?);
    }
    Ok(nics)
}
