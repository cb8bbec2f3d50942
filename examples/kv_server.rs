//! A key-value store on tokio, rdma_cm and a shared receive queue, for `kv_client`.
//!
//! ```text
//! kv_server 192.0.2.1:7471
//! ```
//!
//! One task polls the CQ and takes connections, and each client has a task of its own. SIGUSR1
//! prints what is in use. Nothing is authenticated or encrypted.
#![forbid(unsafe_code)]

mod kv {
    pub mod protocol;
    pub mod server;
    pub mod session;
    pub mod store;
}

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, value_parser};
use kv::protocol::Result;
use kv::server::{Limits, Server};
use qpair::cm::Listener;
use qpair::{Device, ErrorKind};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinSet;

/// A key-value store over RDMA.
#[derive(Parser)]
struct Cli {
    /// An address of an RDMA device, and a port.
    listen: SocketAddr,
    /// The most clients at once. Each takes 64 KiB of locked memory and two file descriptors.
    #[arg(long, default_value_t = 384, value_parser = value_parser!(u32).range(1..))]
    clients: u32,
    /// The depth of the shared receive queue.
    #[arg(long, default_value_t = 256)]
    receives: u32,
    /// The most bytes to store.
    #[arg(long, default_value_t = 1 << 30)]
    capacity: usize,
    /// Seconds of silence after which a client is probed.
    #[arg(long, default_value_t = 30, value_parser = value_parser!(u32).range(1..))]
    keepalive: u32,
    /// Seconds that a client has to complete its connection, a transfer or a probe.
    #[arg(long, default_value_t = 30, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
}

#[tokio::main]
async fn main() -> ExitCode {
    match run(Cli::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("kv_server: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(cli: Cli) -> Result<()> {
    if cli.listen.ip().is_unspecified() {
        return Err("an SRQ belongs to one device, so listen on an address of that device".into());
    }
    let mut listener: Listener = Listener::bind(cli.listen)?;
    let device: Device = listener.open_device()?;
    let limits = Limits {
        clients: cli.clients,
        receives: cli.receives,
        store_bytes: cli.capacity,
        keepalive: Duration::from_secs(cli.keepalive.into()),
        timeout: Duration::from_secs(cli.timeout.into()),
    };
    let mut server: Server = Server::new(&device, limits)?;
    let mut sessions: JoinSet<()> = JoinSet::new();
    let mut report: Signal = signal(SignalKind::user_defined1())?;
    let mut interrupt: Signal = signal(SignalKind::interrupt())?;
    let mut terminate: Signal = signal(SignalKind::terminate())?;
    println!("listening on {} ({})", listener.local_addr(), device.name());

    loop {
        tokio::select! {
            done = server.cq.next() => server.route(done?)?,
            incoming = listener.next() => match incoming.map(|incoming| server.admit(incoming)) {
                Ok(Ok(session)) => drop(sessions.spawn(session)),
                Ok(Err(error)) => eprintln!("{error}"),
                Err(error) if error.kind() == ErrorKind::DeviceGone => return Err(error.into()),
                Err(error) => eprintln!("{error}"),
            },
            Some(ended) = sessions.join_next() => {
                ended?;
                server.forget_ended_sessions();
            }
            _ = report.recv() => println!("status: {}", server.status()),
            _ = interrupt.recv() => break,
            _ = terminate.recv() => break,
        }
    }
    sessions.shutdown().await;
    Ok(())
}
