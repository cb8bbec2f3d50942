//! What the poller does once it has seen everything that was in the CQ at some moment.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

use super::Cq;
use super::ledger::Reservation;
use crate::ring::Signals;

/// How often a poller looks for "last WQE reached", while a QP waits for it.
pub(super) const TICK: Duration = Duration::from_millis(2);

pub(super) struct Chore {
    task: Task,
    stage: Stage,
}

pub(super) enum Task {
    /// Ends a tie. `index` is that of its ring, if it has one.
    Close {
        serial: u64,
        qp_num: u32,
        index: Option<usize>,
        _holds: (Reservation, Option<Arc<Reservation>>),
    },
    MarkDrained(Arc<Signals>),
    Bury(#[allow(dead_code, reason = "held to be dropped")] Box<dyn Send + Sync>),
}

#[derive(Clone, Copy)]
enum Stage {
    /// The QP may still take receives from its SRQ.
    AwaitingLastReceive { qp_num: u32, since: Instant, asked: Option<Instant> },
    /// Counts completions, since a busy CQ may never be seen empty.
    Draining { polled: usize },
    /// To be done when the completions already fetched have been handed out.
    Ripe,
}

impl Chore {
    pub fn when_empty(task: Task) -> Self {
        Self { task, stage: Stage::Draining { polled: 0 } }
    }

    pub fn after_last_receive(qp_num: u32, task: Task) -> Self {
        Self {
            task,
            stage: Stage::AwaitingLastReceive { qp_num, since: Instant::now(), asked: None },
        }
    }
}

impl Cq {
    /// Whether a chore waits for something that will not wake a sleeper.
    pub(super) fn must_tick(&self) -> bool {
        self.chores.iter().any(|chore| matches!(chore.stage, Stage::AwaitingLastReceive { .. }))
    }

    /// Before a poll of the device.
    pub(super) fn start_chores(&mut self) {
        let device = self.handle.device();
        // rxe on Linux 6.1 never raises the event, and flushes at once.
        let patience = Duration::from_millis(if device.info().is_rxe() { 200 } else { 2000 });
        for chore in &mut self.chores {
            if let Stage::AwaitingLastReceive { qp_num, since, asked } = &mut chore.stage {
                if asked.is_some_and(|at| at.elapsed() < TICK / 2) {
                    continue;
                }
                *asked = Some(Instant::now());
                if device.hub().last_receive_reached(*qp_num) || since.elapsed() > patience {
                    chore.stage = Stage::Draining { polled: 0 };
                } else if let Some(alarm) = &self.handle.0.waker.alarm {
                    alarm.set(TICK);
                }
            }
        }
    }

    /// After a poll of the device that brought `count` completions.
    pub(super) fn advance_chores(&mut self, count: usize) {
        let capacity = self.handle.ledger().capacity as usize;
        for chore in &mut self.chores {
            if let Stage::Draining { polled } = &mut chore.stage {
                *polled += count;
                if count == 0 || *polled >= capacity {
                    chore.stage = Stage::Ripe;
                }
            }
        }
    }

    /// Only with no fetched completion left. True if it did anything.
    pub(super) fn finish_chores(&mut self) -> bool {
        let is_ripe = |chore: &Chore| matches!(chore.stage, Stage::Ripe);
        if !self.chores.iter().any(is_ripe) {
            return false;
        }
        let ripe: Vec<Chore>;
        (ripe, self.chores) = mem::take(&mut self.chores).into_iter().partition(is_ripe);
        for chore in ripe {
            match &chore.task {
                Task::Close { serial, index: Some(index), .. } => self.close_ring(*index, *serial),
                Task::Close { serial, qp_num, .. } => self.close_member(*qp_num, *serial),
                Task::MarkDrained(signals) => signals.srq_drained.store(true, Release),
                Task::Bury(_) => {}
            }
        }
        true
    }
}
