//! The seam between qpair and a card, and a folder for each way across it.
//!
//! | Folder | Reaches the card through |
//! |---|---|
//! | `verbs` | `ibv_post_send`, `ibv_post_recv` and `ibv_poll_cq`, on any device |
//! | `efa` | the `ibv_wr_*` calls, which alone have SRD's reads and writes |
//! | `mlx5` | the card's own rings, which it writes and reads in place |
//!
//! Each gives a [`Writer`] for a work queue, which takes the types of `request`, and a [`Source`]
//! for a CQ, which gives those of `completion`. `objects` makes the C objects, and so decides
//! which way each takes.
#![allow(unsafe_code)]

mod choice;
mod completion;
mod efa;
pub(crate) mod id;
mod mlx5;
mod objects;
mod queue_pair;
mod request;
mod serial;
mod source;
mod verbs;
mod writer;

pub use choice::Backend;
pub(crate) use choice::{BackendChoice, VARIABLE as BACKEND_VARIABLE};
pub(crate) use completion::{Arrival, Cqe, HeldRequests, Matcher, MessageKind, Position, QueueKey};
pub(crate) use mlx5::check_environment;
pub(crate) use objects::{Provider, ProviderAh, ProviderCq, ProviderSrq};
pub(crate) use queue_pair::{ProviderQp, Surroundings};
pub(crate) use request::{Binding, Data, Destination, Operation, Piece, Remote};
pub(crate) use request::{RecvRequest, SendFlags, SendRequest};
pub(crate) use serial::Serial;
pub(crate) use source::{Source, with_first};
pub(crate) use verbs::{ProviderHabits, RawFailure};
pub(crate) use writer::{Order, PostFailure, RecvWriter, RingFailure, SendWriter, Writer};
