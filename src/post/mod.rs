//! Posting: from a user's request to a slot, and across the seam to the device.
//!
//! Every request takes the same way. `local` says which memory it names, `checks` holds it against
//! the queue's limits, and `staging` has it written and moves that memory into a slot.

mod batch;
mod binds;
mod checks;
mod local;
mod pages;
mod request;
mod send;
mod staging;

pub use batch::{RecvBatch, SendBatch};
pub(crate) use checks::Limits;
pub use local::{Postable, Readable, Writable};
pub use pages::{Page, PageList};
pub use request::Request;
pub(crate) use send::SendQueue;
pub(crate) use staging::{QueueOwner, WorkQueue};

pub(crate) type RecvQueue = WorkQueue<crate::backend::RecvWriter>;
