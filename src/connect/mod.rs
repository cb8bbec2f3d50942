//! Taking two queue pairs from INIT to RTS together: over a byte stream, or through rdma_cm.

#[cfg(feature = "cm")]
pub mod cm;
mod handshake;
mod stream;
mod timed;
#[cfg(feature = "tokio")]
mod tokio_stream;

pub use timed::TimedStream;
