//! Everything that needs an RDMA device, in one program and so in one boot of the guest.

mod support;

mod apps;
#[cfg(feature = "cli")]
mod cli;
mod examples;
mod peers;
