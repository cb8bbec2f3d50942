//! Whether a queue pair may have taken receives from its SRQ that no poller has seen.
//!
//! RESET or a destroy would let mlx5 swallow those completions, and their buffers with them. So the
//! queue pair first goes to ERR, and its receive CQ is drained after "last WQE reached".

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::cq::{AwaitsDrain, CqHandle, StoppedQp};
use crate::kinds::QpState;

#[derive(Default)]
struct Drained(AtomicBool);

impl AwaitsDrain for Drained {
    fn drained(&self) {
        self.0.store(true, Release);
    }
}

/// From one INIT to the next RESET.
pub(super) struct SrqUse {
    stage: SrqStage,
    last_wqe: Arc<AtomicBool>,
}

enum SrqStage {
    NotYetReceiving,
    Receiving,
    /// In ERR. The poller sets the flag once it has seen the last receive.
    Draining(Arc<Drained>),
}

impl SrqUse {
    pub fn new(cq: &CqHandle, qp_num: u32) -> Self {
        Self { stage: SrqStage::NotYetReceiving, last_wqe: cq.device().hub().watch(qp_num) }
    }

    pub fn follow(&mut self, state: QpState, cq: &CqHandle) {
        match (&self.stage, state) {
            (SrqStage::Draining(_), _) | (_, QpState::Reset | QpState::Init) => {}
            (_, QpState::Errored) => {
                let drained = Arc::<Drained>::default();
                self.stage = SrqStage::Draining(drained.clone());
                cq.drain(StoppedQp {
                    last_wqe: Some(self.last_wqe()),
                    queues: Some(Vec::new()),
                    may_leave_orphans: false,
                    waiter: drained,
                });
            }
            _ => self.stage = SrqStage::Receiving,
        }
    }

    pub fn holds_receives(&self) -> bool {
        match &self.stage {
            SrqStage::NotYetReceiving => false,
            SrqStage::Receiving => true,
            SrqStage::Draining(drained) => !drained.0.load(Acquire),
        }
    }

    /// Set once the device has said that the QP takes no more receives from its SRQ.
    pub fn last_wqe(&self) -> Arc<AtomicBool> {
        self.last_wqe.clone()
    }
}
