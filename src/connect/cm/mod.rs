//! Connections by IP address, over librdmacm. The peer can be any program that uses rdma_cm.
//!
//! You make the queue pair yourself, on the device that the route or the request names, take it to
//! INIT, and post receives. This module then takes it through the same confirmed steps as
//! [`Qp::into_rtr`](crate::Qp::into_rtr) and [`Qp::into_rts`](crate::Qp::into_rts).
//!
//! Each call that takes time returns a [`Pending`]. You can wait for that, poll it from an event
//! loop, or `.await` it.
//!
//! ```no_run
//! use std::time::Duration;
//! use qpair::{QpConfig, Rc, cm};
//!
//! const PATIENCE: Duration = Duration::from_secs(5);
//!
//! fn client() -> qpair::Result<()> {
//!     let route = cm::Route::<Rc>::resolve(([192, 0, 2, 1], 7471).into(), PATIENCE)?.wait()?;
//!     let device = route.open_device()?;
//!     let pd = device.alloc_pd()?;
//!     let mut cq = device.create_cq(64)?;
//!     let qp = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
//!
//!     let (mut qp, connection) = route.connect(qp, b"hello", PATIENCE)?.wait()?;
//!     qp.post_send(1, b"ping")?;
//!     cq.wait(PATIENCE)?.result()?;
//!     connection.disconnect(qp)?;
//!     Ok(())
//! }
//!
//! fn server() -> qpair::Result<()> {
//!     let mut listener = cm::Listener::<Rc>::bind(([0, 0, 0, 0], 7471).into())?;
//!     let incoming = listener.wait(Duration::MAX)?;
//!     let device = incoming.open_device()?;
//!     let pd = device.alloc_pd()?;
//!     let mut cq = device.create_cq(64)?;
//!     let mut qp = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
//!     qp.post_recv(1, pd.alloc(64)?)?;
//!
//!     let (_qp, _connection) = incoming.accept(qp, b"", PATIENCE)?.wait()?;
//!     println!("{:?}", cq.wait(PATIENCE)?);
//!     Ok(())
//! }
//! ```

mod address;
mod connect;
mod connection;
mod datagram;
mod failure;
mod identifier;
mod listener;
mod pending;
mod rejection;
mod request;
mod resolve;
mod route;

pub use connect::Connecting;
pub use connection::{Activity, Closed, Connection};
pub use datagram::{Membership, UdPeer, join};
pub use identifier::Service;
pub use listener::{Incoming, Listener};
pub use pending::{Pending, Progress};
pub use route::Route;
