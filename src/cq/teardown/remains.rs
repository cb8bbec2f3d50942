//! What a queue pair leaves with the poller of one of its CQs.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Acquire;

use super::schedule::Subject;
use super::stage::Flush;
use crate::cq::capacity::Withheld;
use crate::cq::reader::ReaderId;
use crate::device::NumberHold;
use crate::queue::InFlight;

pub(in crate::cq) enum Remains {
    Stopped(StoppedQp),
    Gone(GoneQp),
}

/// Is told once a CQ has been drained of a queue pair in ERR.
pub(crate) trait AwaitsDrain: Send + Sync {
    fn drained(&self);
}

/// A queue pair in ERR, and what shows the end of its flush.
pub(crate) struct StoppedQp {
    /// Set by "last WQE reached", if it may have taken receives from an SRQ.
    pub last_wqe: Option<Arc<AtomicBool>>,
    /// The queues that must become empty. `None` for raw ones, whose requests we do not see.
    pub queues: Option<Vec<InFlight>>,
    pub may_leave_orphans: bool,
    pub waiter: Arc<dyn AwaitsDrain>,
}

/// Queues that a RESET or a destroy has ended.
#[derive(Default)]
pub(in crate::cq) struct GoneQp {
    pub readers: Vec<(ReaderId, InFlight)>,
    /// The shares of the CQ that raw queues had.
    pub raw_shares: Vec<InFlight>,
    /// The reader of its SRQ, and its number as a raw queue pair, which end only with the destroy.
    pub srq_reader: Option<ReaderId>,
    pub raw_qp: Option<u32>,
    /// Only if a completion could still carry it.
    pub number: Option<Arc<NumberHold>>,
    pub may_leave_orphans: bool,
    /// The entries that hiding completions may take, once their requests are discarded.
    pub withheld: Option<Withheld>,
}

impl GoneQp {
    /// The most completions that it can have left.
    pub fn unfinished(&self) -> u64 {
        let counts = self.readers.iter().map(|(_, left)| left).chain(&self.raw_shares);
        counts.map(|left| u64::from(left.count())).sum()
    }
}

impl Subject for Remains {
    fn flush(&self) -> Flush {
        let Self::Stopped(StoppedQp { last_wqe, queues, .. }) = self else { return Flush::Ended };
        match queues {
            Some(queues) if queues.iter().any(|queue| queue.count() > 0) => Flush::Outstanding,
            Some(_) if last_wqe.as_ref().is_none_or(|reached| reached.load(Acquire)) => {
                Flush::Ended
            }
            _ => Flush::Unknown,
        }
    }

    fn may_leave_orphans(&self) -> bool {
        match self {
            Self::Stopped(stopped) => stopped.may_leave_orphans,
            Self::Gone(gone) => gone.may_leave_orphans,
        }
    }
}
