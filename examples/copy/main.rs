//! Copies a file between two hosts by RDMA reads, and resumes after a link failure.
//!
//! ```text
//! first$  copy send big.iso --listen 0.0.0.0:7471
//! second$ copy receive big.iso --from 192.0.2.1:7471
//! ```
//!
//! The sender streams the file through a small ring of exposed memory, and the receiver reads the
//! ring. TCP carries the handshake and says which chunks are filled and which are free again.
//! Nothing is authenticated or encrypted: whoever connects gets the file.
#![forbid(unsafe_code)]

mod control;
mod failure;
mod link;
mod partial;
mod progress;
mod receive;
mod send;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, value_parser};

/// The size of one RDMA read.
const CHUNK: u64 = 128 << 10;
/// The chunks in the ring, and so the most reads in flight.
const SLOTS: u64 = 8;
/// All the file data that either side holds at once.
const RING: u64 = CHUNK * SLOTS;

/// Copies a file between two hosts by RDMA reads.
#[derive(Parser)]
struct Cli {
    #[command(subcommand)]
    role: Role,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Role {
    /// Offers a file, until one receiver has all of it.
    Send {
        file: PathBuf,
        #[arg(long, default_value = "0.0.0.0:7471")]
        listen: SocketAddr,
    },
    /// Fetches the file that a sender offers. It gets its name only once it is whole.
    Receive {
        file: PathBuf,
        /// The sender's address and port.
        #[arg(long)]
        from: SocketAddr,
    },
}

#[derive(Args)]
struct Options {
    /// The RDMA device [default: one with an active port]
    #[arg(short, long, global = true)]
    device: Option<String>,
    /// Seconds of silence after which a connection counts as broken.
    #[arg(long, global = true, default_value_t = 10, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
    /// Seconds without progress after which to stop connecting again.
    #[arg(long, global = true, default_value_t = 120)]
    patience: u32,
}

impl Options {
    fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }

    fn patience(&self) -> Duration {
        Duration::from_secs(self.patience.into())
    }
}

fn main() -> ExitCode {
    let Cli { role, options } = Cli::parse();
    let outcome: failure::Result<()> = match role {
        Role::Send { file, listen } => send::run(&file, listen, &options),
        Role::Receive { file, from } => receive::run(&file, from, &options),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("copy: {failure}");
            ExitCode::FAILURE
        }
    }
}
