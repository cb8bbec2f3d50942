//! Plain names that every layer speaks: states, transports, kinds of request, statuses and ids.

mod access;
mod cause;
mod ids;
mod request;
mod state;
mod status;
mod transport;

pub use access::Access;
pub use cause::Cause;
pub(crate) use ids::unique_id;
pub use ids::{CqId, SrqId};
pub use request::RequestKind;
pub use state::{CanEnterError, CanEnterRts, CanReceive, CanReconfigure, Initialized, Is};
pub use state::{Errored, Init, QpState, Reset, Rtr, Rts, Sqd, Sqe, State, Unknown};
pub use status::Status;
pub(crate) use status::{DISCARDED, FLUSH_REQUESTED, FLUSHED, RETRY_EXCEEDED, SUCCEEDED};
#[cfg(feature = "efa")]
pub use transport::Srd;
pub use transport::{Connected, Managed, Mode, Raw, Rc, Reliable, Transport, TransportKind};
pub use transport::{Connectionless, Uc, Ud};
