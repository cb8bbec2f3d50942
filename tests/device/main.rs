//! Everything that needs an RDMA device, in one program and so in one boot of the guest.

mod walk;

mod addressing;
mod adoption;
mod apps;
#[cfg(feature = "tokio")]
mod awaiting;
mod batches;
#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "cm")]
mod cm;
mod confirmation;
mod cost;
mod datagrams;
mod direct;
mod drivers;
mod examples;
mod failures;
mod handshake;
mod many_peers;
mod memory;
mod model;
mod operations;
mod ownership;
mod pages;
mod peer_qp;
mod peers;
mod providers;
mod raw;
#[cfg(feature = "rdma-sys")]
mod rdma_sys_interop;
mod refusals;
mod released;
#[cfg(feature = "tokio")]
mod service;
mod soundness;
mod srq;
mod states;
#[cfg(feature = "tracing")]
mod tracing_events;
mod waiting;
mod windows;

use ::support::{self, heap};
