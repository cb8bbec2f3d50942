//! Services on tokio: a [`Connection`] with a future for each request, and a byte [`Stream`].
//!
//! | To | Use |
//! |---|---|
//! | carry an existing protocol, as over TCP | [`Stream`], and `Listener` with feature `cm` |
//! | use RDMA where both ends can, and TCP elsewhere | [`AnyStream`], [`AnyListener`], [`Connector`] |
//! | send messages, and read, write and lend memory | [`Connection`], [`Message`], [`Loan`] |
//! | poll one CQ for many of those | [`Driver`] |
//! | set depths, sizes, timeouts and the keepalive | [`Config`] |
//! | see what they have done, and what they wait for | [`Snapshot`], [`DriverSnapshot`] |
//!
//! A stream and a connection connect through rdma_cm (feature `cm`), or `over` any tokio stream, such as a TCP
//! connection. The runtime needs its I/O and time drivers. `docs/tokio.md` is the guide.
//!
//! ```
//! use qpair::Device;
//! use qpair::service::{Config, Connection, Driver};
//!
//! #[tokio::main]
//! async fn main() -> qpair::Result<()> {
//!     let pd = Device::open_default()?.alloc_pd()?;
//!     let driver = Driver::new(&pd)?;
//!     let config = Config::default();
//!
//!     // In a real program these are the two ends of a TCP connection.
//!     let (here, there) = tokio::io::duplex(1024);
//!     let (client, server) = tokio::try_join!(
//!         Connection::over(&driver, here, &config),
//!         Connection::over(&driver, there, &config),
//!     )?;
//!
//!     tokio::spawn(async move {
//!         while let Ok(message) = server.recv().await {
//!             server.send(message.into_buffer()).await?;
//!         }
//!         Ok::<(), qpair::Error>(())
//!     });
//!
//!     client.send(b"ping").await?;
//!     assert_eq!(&client.recv().await?[..], b"ping");
//!     client.close().await
//! }
//! ```
#![forbid(unsafe_code)]

mod config;
mod connection;
mod driver;
mod link;
mod mixed;
mod snapshot;
mod stream;
#[cfg(feature = "tonic")]
mod tonic;
mod wakers;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use config::Config;
pub use connection::{Connection, Failed, Loan, Message, Payload};
pub use driver::Driver;
pub use mixed::{AnyListener, AnyReadHalf, AnyStream, AnyWriteHalf, Connector};
pub use snapshot::{Amount, DriverSnapshot, ListenerSnapshot, Snapshot, Wait};
#[cfg(feature = "cm")]
pub use stream::{Admission, Listener};
pub use stream::{OwnedReadHalf, OwnedWriteHalf, Stream};

/// An event for the feature `tracing`. A subscriber is the user's code, so hold no lock.
macro_rules! event {
    ($level:ident, $($fields:tt)*) => {
        #[cfg(feature = "tracing")]
        crate::service::shielded(|| tracing::$level!(target: "qpair", $($fields)*));
    };
}
use event;

/// Only the cloning of a user's waker can panic under these locks, and it leaves the state whole.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs what may call the user's code, whose panic must not end a task that others depend on.
fn shielded<T>(call: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(call)).ok()
}
