//! A link's own task: it finds out when the link is over, and takes it apart.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::keepalive::{Keepalive, Reaction};
use super::{Certainty, Farewell, Lack, LinkState, Litter, Protocol, SharedLink, reasons};
use crate::service::config::DEFAULT_KEEPALIVE;
use crate::service::connection::RETRY_PAUSE;
use crate::service::driver::Tenancy;
use crate::service::{Config, Driver};
use crate::{Error, Memory, QpState};

/// How long a flush may take. Some drivers never flush a request that was posted as the queue
/// pair failed, and only destroying that gives it back.
const FLUSH_TIME: Duration = Duration::from_millis(500);
/// How long waiters are kept after that, for memory that a failing driver may never give back.
const DISCARD_TIME: Duration = Duration::from_secs(5);

/// Dropping it settles the link, also when the runtime drops the task.
pub(super) struct Supervisor<P: Protocol> {
    pub link: Arc<SharedLink<P>>,
    tenancy: Tenancy,
    pub driver: Driver,
    /// Without its pool, which must be free to go when the link has settled.
    pub config: Config,
}

impl<P: Protocol> Supervisor<P> {
    pub fn new(
        link: Arc<SharedLink<P>>,
        tenancy: Tenancy,
        driver: &Driver,
        config: &Config,
    ) -> Self {
        let config = Config { recv_pool: None, ..config.clone() };
        Self { link, tenancy, driver: driver.clone(), config }
    }

    pub async fn run(self, disconnect: impl Future<Output = Error>) {
        let link = &self.link;
        let mut disconnect = Box::pin(disconnect);
        let mut disposals = JoinSet::new();
        let reason = tokio::select! {
            biased;
            reason = self.tidy(&mut disposals) => Some(reason),
            reason = &mut disconnect => Some(reason),
            () = link.until(|state| state.queues.has_ended().then_some(())) => None,
            reason = self.live() => Some(reason),
            reason = self.feed() => Some(reason),
        };
        let mut qp = {
            let queues = &mut link.lock().queues;
            reason.into_iter().for_each(|reason| queues.end(reason, Certainty::Likely));
            queues.take_stopped()
        };
        let had_failed = qp.as_mut().and_then(|qp| qp.query_state().ok()) == Some(QpState::Errored);

        // Destroying it at once would discard messages that have arrived and were not polled.
        let qp = qp.map(|qp| qp.into_error());
        drop(disconnect);
        self.wait_until_idle(FLUSH_TIME).await;
        self.tenancy.sweep().await;
        if had_failed {
            let fault = self.driver.pd().device().take_qp_fault(link.qp_num);
            let LinkState { queues, protocol } = &mut *link.lock();
            let reason = reasons::stopped_by_device(fault, protocol.revoked_loans());
            queues.end(reason, Certainty::Observed);
        }
        drop(qp);
        self.wait_until_idle(DISCARD_TIME).await;

        {
            let LinkState { queues, protocol } = &mut *link.lock();
            protocol.release(queues);
        }
        dispose(&mut { link.lock().queues.take_litter() }, &mut disposals);
        let _ =
            timeout(DISCARD_TIME, async { while disposals.join_next().await.is_some() {} }).await;
        disposals.detach_all();
    }

    async fn wait_until_idle(&self, limit: Duration) {
        let is_idle = |state: &LinkState<P>| state.queues.sends() + state.queues.receives() == 0;
        let _ = timeout(limit, self.link.until(|state| is_idle(state).then_some(()))).await;
    }

    async fn live(&self) -> Error {
        tokio::select! {
            biased;
            () = self.link.until(|state| state.queues.is_closing().then_some(())) => {}
            reason = self.keep_alive(self.config.keepalive) => return reason,
        }
        // Nobody is left who could give up on a dead peer, so it is probed whatever the setting.
        tokio::select! {
            biased;
            reason = self.close() => reason,
            reason = self.keep_alive(self.config.keepalive.min(DEFAULT_KEEPALIVE)) => reason,
        }
    }

    async fn close(&self) -> Error {
        self.tenancy.sweep().await;
        {
            let LinkState { queues, protocol } = &mut *self.link.lock();
            protocol.close(queues);
        }
        let until_past = |stage: Farewell| {
            self.link.until(move |LinkState { queues, protocol }| {
                Some(protocol.farewell()).filter(|now| *now != stage && !queues.has_requests())
            })
        };
        let Config { linger, timeout: patience, .. } = self.config;
        let (limit, setting) =
            if P::IS_STREAM { (linger, "linger") } else { (patience, "timeout") };
        if timeout(limit, until_past(Farewell::Delivering)).await.is_err() {
            return reasons::not_taken(limit, setting);
        }
        match timeout(patience, until_past(Farewell::AwaitingPeer)).await {
            Ok(Farewell::Reset) => reasons::dropped_unread(),
            _ => reasons::closed(),
        }
    }

    async fn keep_alive(&self, interval: Duration) -> Error {
        let mut keepalive = Keepalive::new(interval, self.config.timeout);
        loop {
            sleep(keepalive.pause(Instant::now())).await;
            let now = Instant::now();
            if keepalive.is_overdue(now) {
                // If it is this process that has stood still, the answer is in the CQ.
                self.tenancy.sweep().await;
            }
            let queues = &mut self.link.lock().queues;
            let outcome = match keepalive.look(now, queues.take_sign(P::IS_STREAM)) {
                Reaction::Wait => Ok(()),
                Reaction::Probe => queues.probe(),
                Reaction::GiveUp => Err(reasons::no_answer(self.config.timeout)),
            };
            if let Err(reason) = outcome {
                return reason;
            }
        }
    }

    /// Waits on the protocol's behalf, whenever it lacks a buffer. It never ends.
    async fn feed(&self) -> Error {
        loop {
            let buffer = match self.link.until(|state| state.protocol.lack(&state.queues)).await {
                Lack::BufferOf(pool) => Some(pool.take_async().await),
                Lack::Time => {
                    sleep(RETRY_PAUSE).await;
                    None
                }
            };
            let LinkState { queues, protocol } = &mut *self.link.lock();
            protocol.supply(queues, buffer);
        }
    }

    /// Drops the litter as it comes. It never ends.
    async fn tidy(&self, disposals: &mut JoinSet<()>) -> Error {
        let mut litter = Vec::new();
        loop {
            let take = |state: &mut LinkState<P>| {
                state.queues.swap_litter(&mut litter);
                (!litter.is_empty()).then_some(())
            };
            self.link.until(take).await;
            dispose(&mut litter, disposals);
        }
    }
}

/// A buffer goes back to its pool at once. Anything else may be deregistered, and have an owner
/// whose `Drop` blocks, so it gets a thread on which no driver runs.
fn dispose(litter: &mut Vec<Litter>, disposals: &mut JoinSet<()>) {
    let mut slow = Vec::new();
    for item in litter.drain(..) {
        match item {
            Litter::Memory(Memory::Buffer(_)) | Litter::Pool(_) => Litter::dispose([item]),
            Litter::Memory(_) => slow.push(item),
        }
    }
    while disposals.try_join_next().is_some() {}
    if !slow.is_empty() {
        disposals.spawn_blocking(|| Litter::dispose(slow));
    }
}

impl<P: Protocol> Drop for Supervisor<P> {
    fn drop(&mut self) {
        let qp = {
            let queues = &mut self.link.lock().queues;
            queues.end(reasons::shut_down(), Certainty::Vague);
            queues.take_stopped()
        };
        drop(qp);
        let litter = {
            let LinkState { queues, protocol } = &mut *self.link.lock();
            protocol.release(queues);
            queues.settle(protocol.farewell() != Farewell::Delivering);
            protocol.settle(queues);
            queues.take_litter()
        };
        Litter::dispose(litter);

        #[cfg(feature = "tracing")]
        if self.link.lock().queues.has_started() {
            let last = crate::service::driver::Tenant::snapshot(&*self.link);
            crate::service::event!(
                info,
                device = last.device,
                qp_num = last.qp_num,
                peer = last.peer_addr.map(tracing::field::display),
                sent = last.sent.bytes,
                received = last.received.bytes,
                reason = last.ended.as_ref().map(tracing::field::display),
                "ended"
            );
        }
    }
}
