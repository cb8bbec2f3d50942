//! One CQ, and the task that polls it and hands each completion to its connection.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::mpsc::error::TryRecvError;
use tokio::sync::{mpsc, oneshot};

use super::SharedReceives;
use super::batch::{BATCH, Sorter};
use super::routes::{Routes, Tenant};
use crate::service::{shielded, wakers};
use crate::{Completion, Cq, CqHandle, Device, Error, ErrorKind, Result};

/// Sleeping and waking cost several system calls and an interrupt. So an empty CQ is looked at
/// for this long, between the turns of the other tasks, before the driver sleeps.
const SPIN: Duration = Duration::from_micros(20);
/// The empty turns that do not count toward `SPIN`: in those the woken tasks post again.
const FREE_TURNS: u32 = 2;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// Its task ends when the last clone is dropped.
#[derive(Clone)]
pub(in crate::service) struct Lane {
    cq: CqHandle,
    capacity: u32,
    completions: Arc<AtomicU64>,
    orders: mpsc::UnboundedSender<LaneOrder>,
}

enum LaneOrder {
    /// Answered once all that was in the CQ has been delivered.
    Sweep(oneshot::Sender<()>),
    Add {
        lane: Lane,
        qp_num: u32,
        tenant: Arc<dyn Tenant>,
        answer: oneshot::Sender<Tenancy>,
    },
    Remove {
        tag: u64,
        qp_num: u32,
    },
}

impl Lane {
    pub(super) fn start(
        device: &Device,
        capacity: u32,
        runtime: &Handle,
        srq: Option<Arc<SharedReceives>>,
    ) -> Result<Self> {
        let cq = device.create_cq(capacity.min(device.info().max_cqe))?;
        let (orders, inbox) = mpsc::unbounded_channel();
        let completions = Arc::<AtomicU64>::default();
        let lane = Self {
            cq: cq.handle(),
            capacity: cq.capacity(),
            completions: completions.clone(),
            orders,
        };
        let task =
            LaneTask { cq, sorter: Sorter::new(), routes: Routes::default(), srq, completions };
        runtime.spawn(task.run(inbox));
        Ok(lane)
    }

    pub(super) fn cq(&self) -> &CqHandle {
        &self.cq
    }

    pub(super) fn capacity(&self) -> u32 {
        self.capacity
    }

    pub(super) fn completions(&self) -> u64 {
        self.completions.load(Relaxed)
    }

    pub(super) fn is_running(&self) -> bool {
        !self.orders.is_closed()
    }

    /// Has the completions of `qp_num` go to `tenant`.
    pub async fn add(&self, qp_num: u32, tenant: Arc<dyn Tenant>) -> Result<Tenancy> {
        let (answer, answered) = oneshot::channel();
        let _ = self.orders.send(LaneOrder::Add { lane: self.clone(), qp_num, tenant, answer });
        answered.await.map_err(|_| task_gone())
    }
}

fn task_gone() -> Error {
    let message = "the task of the `Driver` has ended. Check that its tokio runtime still runs, and \
        was built with `enable_all`";
    Error::new(ErrorKind::Closed, message)
}

/// A connection's place in a lane. Once it is dropped, so are its completions, with their memory.
pub(in crate::service) struct Tenancy {
    lane: Lane,
    /// What its requests must have.
    pub tag: u64,
    qp_num: u32,
}

impl Tenancy {
    /// Returns once all that is in the CQ now has been delivered, or the task is gone.
    pub async fn sweep(&self) {
        let (answer, answered) = oneshot::channel();
        let _ = self.lane.orders.send(LaneOrder::Sweep(answer));
        let _ = answered.await;
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        let _ = self.lane.orders.send(LaneOrder::Remove { tag: self.tag, qp_num: self.qp_num });
    }
}

/// It holds no lock of its own while it delivers, so no connection can hold up another's set-up.
struct LaneTask {
    cq: Cq,
    sorter: Sorter,
    routes: Routes,
    srq: Option<Arc<SharedReceives>>,
    completions: Arc<AtomicU64>,
}

impl LaneTask {
    async fn run(mut self, mut orders: mpsc::UnboundedReceiver<LaneOrder>) {
        wakers::learn_from_task(&poll_fn(|context| Poll::Ready(context.waker().clone())).await);
        let mut idle = Idle::default();
        loop {
            let outcome = match orders.try_recv() {
                Ok(order) => self.obey(order),
                Err(TryRecvError::Disconnected) => return,
                Err(TryRecvError::Empty) if idle.is_due_to_sleep() => tokio::select! {
                    biased;
                    order = orders.recv() => order.map_or(Ok(0), |it| self.obey(it)),
                    done = self.cq.next() => done.and_then(|done| self.turn(Some(done))),
                },
                Err(TryRecvError::Empty) => self.turn(None),
            };
            match outcome {
                Ok(0) => idle.turns = idle.turns.saturating_add(1),
                Ok(count) => {
                    idle = Idle::default();
                    self.completions.store(self.completions.load(Relaxed) + count as u64, Relaxed);
                }
                // It goes on, since even a dead CQ gives back the memory of dropped queue pairs.
                Err(error) => {
                    self.routes.all().for_each(|to| to.fail(error.clone()));
                    tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                    while let Ok(order) = orders.try_recv() {
                        let _ = self.obey(order);
                    }
                }
            }
            give_way().await;
        }
    }

    /// Like `turn`, it gives the number of completions.
    fn obey(&mut self, order: LaneOrder) -> Result<usize> {
        match order {
            LaneOrder::Sweep(_answered_by_drop) => {
                let mut count = self.turn(None)?;
                let mut latest = count;
                while latest == BATCH && count < self.cq.capacity() as usize {
                    latest = self.turn(None)?;
                    count += latest;
                }
                return Ok(count);
            }
            LaneOrder::Add { lane, qp_num, tenant, answer } => {
                let tag = self.routes.add(qp_num, tenant);
                shielded(|| drop(answer.send(Tenancy { lane, tag, qp_num })));
            }
            LaneOrder::Remove { tag, qp_num } => {
                let tenant = self.routes.remove(tag, qp_num);
                shielded(|| drop(tenant));
            }
        }
        // So that a flood of orders holds up no completion.
        self.turn(None)
    }

    fn turn(&mut self, first: Option<Completion>) -> Result<usize> {
        let count = self.sorter.run(first, &mut self.cq, &self.routes)?;
        self.srq.as_ref().map_or(Ok(()), |srq| srq.refill().map(drop))?;
        Ok(count)
    }
}

/// tokio panics in the task if its runtime has no I/O driver, and no waiter may hang after that.
impl Drop for LaneTask {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.routes.all().for_each(|to| to.fail(task_gone()));
        }
    }
}

/// Since when the CQ has been empty.
#[derive(Default)]
struct Idle {
    turns: u32,
    since: Option<Instant>,
}

impl Idle {
    fn is_due_to_sleep(&mut self) -> bool {
        self.turns > FREE_TURNS && self.since.get_or_insert_with(Instant::now).elapsed() >= SPIN
    }
}

/// Lets the tasks that are ready run. After tokio's `yield_now` the reactor would be polled too,
/// with a system call.
async fn give_way() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
