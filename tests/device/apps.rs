//! The two applications, on one host. `tests/wire` has them on two, with a faulty link.

mod copy;
mod copy_log;
#[cfg(all(feature = "cm", feature = "tokio"))]
mod kv;
#[cfg(all(feature = "cm", feature = "tokio"))]
mod kv_server;
mod relay;
