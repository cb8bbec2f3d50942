//! Taking two queue pairs from INIT to RTS together: over a byte stream, or through rdma_cm.

#[cfg(feature = "cm")]
pub mod cm;
mod handshake;
mod lookup;
mod stream;
#[cfg(feature = "tokio")]
mod text_of;
mod timed;
#[cfg(feature = "tokio")]
mod tokio_stream;

#[cfg(feature = "tokio")]
pub use lookup::lookup_host;
pub use lookup::socket_addrs;
pub use timed::TimedStream;
