//! Moving a queue pair from state to state. One such move is called a *step*.
//!
//! A step passes through four stages:
//!
//! 1. `typed` and `qp::stopping` have the public methods, whose bounds allow only the legal steps.
//! 2. The file of that step (`init`, `connect`, `pause`, `stop` or `reconfigure`) fills in the
//!    defaults for what the user's `Attrs` left out.
//! 3. `prepare` checks those settings, and turns them into a `Change`: C's attributes and mask.
//! 4. `transition` calls `ibv_modify_qp`, and confirms the new state with `ibv_query_qp`.
//!
//! `explain` words the error if the driver fails a step. `audit` compares the attributes that were
//! set with those that the driver reports.

mod adopt;
mod attrs;
mod audit;
mod change;
mod connect;
mod connectionless;
mod error;
mod explain;
mod init;
mod pause;
mod prepare;
mod reconfigure;
mod stop;
mod transition;
mod typed;

pub(crate) use attrs::Settings;
pub use attrs::{Attrs, Migration};
pub use audit::{Finding, Verdict};
#[cfg(feature = "cm")]
pub(crate) use connect::{DEFAULT_RETRIES, Link};
pub use connectionless::ConnectionlessRtr;
pub use error::TransitionError;
pub(crate) use transition::{Failure, Step};

use self::change::History;
use super::QpInfo;
use crate::kinds::QpState;

pub(crate) struct Lifecycle {
    /// The state that the last query reported. The hardware may have left it since.
    state: QpState,
    history: History,
    /// The limits that the queue pair was made with.
    configured: QpInfo,
    /// Those limits, lowered to what the port and the present peer allow.
    agreed: QpInfo,
}

impl Lifecycle {
    pub fn new(configured: QpInfo) -> Self {
        Self {
            state: QpState::Unknown,
            history: History::default(),
            configured,
            agreed: configured,
        }
    }

    pub fn state(&self) -> QpState {
        self.state
    }

    pub fn agreed(&self) -> QpInfo {
        self.agreed
    }
}
