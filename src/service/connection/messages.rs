//! What a connection runs on its link: plain messages and requests, with nothing added.

use super::Message;
use super::inbox::Inbox;
use super::loans::Loans;
use super::requests::Requests;
use super::supply::Supply;
use crate::service::link::{Certainty, Farewell, Lack, LinkQueues, LinkSetup, Protocol};
use crate::service::{Config, Driver, Snapshot};
use crate::{Buffer, Completion, Memory, Result, Success};

pub(super) struct Messages {
    pub requests: Requests,
    pub inbox: Inbox,
    pub loans: Loans,
    /// Nobody will read what comes now: the last handle was dropped, or earlier messages were.
    is_deaf: bool,
}

impl Messages {
    pub async fn set_up(driver: &Driver, config: &Config) -> Result<LinkSetup<Self>> {
        config.check()?;
        let shape = config.qp.clone().send_depth(config.send_depth).recv_depth(config.recv_depth);
        let qp = driver.create_qp(shape, true)?;
        let (supply, receives) = Supply::new(driver, config)?;
        let messages = Self {
            requests: Requests::default(),
            inbox: Inbox::new(config.recv_depth, supply),
            loans: Loans::default(),
            is_deaf: false,
        };
        LinkSetup::new(driver, config, qp, receives, messages).await
    }
}

impl Protocol for Messages {
    const IS_STREAM: bool = false;

    #[inline(always)]
    fn sent(&mut self, queues: &mut LinkQueues, memory: Memory, succeeded: bool) {
        self.requests.complete(queues, memory, succeeded);
        self.requests.advance(queues);
    }

    #[inline(always)]
    fn received(
        &mut self,
        queues: &mut LinkQueues,
        buffer: Buffer,
        success: Success,
        returned: Memory,
    ) {
        let message = Message { buffer, success, returned };
        if self.is_deaf {
            message.discard(queues);
            return self.advance(queues);
        }
        self.inbox.push(queues, message);
    }

    fn take_back(&mut self, queues: &mut LinkQueues, receive: &Completion) -> Memory {
        self.loans.take_back(queues, receive).unwrap_or_default()
    }

    #[inline]
    fn advance(&mut self, queues: &mut LinkQueues) {
        self.requests.advance(queues);
        // A peer may have to finish its own sends before it takes ours, so those are received and
        // discarded. Once nothing of ours is left, it should learn that nobody reads them.
        if !self.is_deaf || !self.requests.is_finished() {
            self.inbox.refill(queues);
        }
    }

    fn abandon(&mut self, queues: &mut LinkQueues) {
        self.is_deaf = true;
        self.inbox.truncate(queues, 0);
    }

    fn farewell(&self) -> Farewell {
        if self.requests.is_finished() { Farewell::Complete } else { Farewell::Delivering }
    }

    fn release(&mut self, queues: &mut LinkQueues) {
        self.loans.release(queues);
        self.inbox.release(queues);
    }

    fn settle(&mut self, queues: &mut LinkQueues) {
        self.requests.settle(queues);
        self.inbox.receivers.wake_all(&mut queues.deferred);
    }

    fn lack(&self, queues: &LinkQueues) -> Option<Lack> {
        self.inbox.lack(queues)
    }

    fn supply(&mut self, queues: &mut LinkQueues, buffer: Option<Buffer>) {
        self.inbox.supply(queues, buffer);
    }

    fn revoked_loans(&self) -> u64 {
        self.loans.revoked()
    }

    fn held_of_srq(&self, queues: &LinkQueues) -> Option<usize> {
        self.inbox.held_of_srq(queues)
    }

    fn evacuate(&mut self, queues: &LinkQueues) -> Vec<Buffer> {
        self.inbox.evacuate(queues)
    }

    fn cut_off(&mut self, queues: &mut LinkQueues) {
        let had_ended = queues.has_ended();
        if !had_ended {
            queues.end(self.inbox.too_far_ahead(), Certainty::Certain);
        }
        if had_ended || !queues.has_started() {
            self.is_deaf |= self.inbox.give_up_held(queues);
        }
    }

    fn describe(&self, queues: &LinkQueues, snapshot: &mut Snapshot) {
        self.requests.describe(snapshot);
        self.inbox.describe(queues, snapshot);
        snapshot.loans = self.loans.count();
    }
}
