//! What qpair's test programs share.

pub mod copy_log;
mod flush;
pub mod heap;
pub mod kv_server;
mod link;
mod listening;
mod needs;
mod probe;
pub mod process;
mod programs;
mod rig;
pub mod scratch;
pub mod table;

pub use flush::flushes_in_error;
pub use link::{Link, Way, way};
pub use needs::{Need, has, runs_with};
pub use probe::{Facts, facts};
pub use programs::*;
pub use rig::*;
