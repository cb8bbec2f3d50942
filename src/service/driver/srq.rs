//! Keeping an SRQ filled, and keeping one client from stopping the others on it.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::Roster;
use super::routes::BY_QP_NUMBER;
use crate::service::connection::{RETRY_PAUSE, take_unless_last};
use crate::service::lock;
use crate::{Error, ErrorKind, Pool, QpConfig, Result, Srq};

/// While the SRQ is not full, and has enough.
const LAZY_PAUSE: Duration = Duration::from_millis(50);
/// How often the SRQ must be found empty, with nothing posted in between. That takes a second or
/// more, and unlike a deadline it does not pass while the whole process stands still.
const PATIENCE: u32 = 500;

pub(in crate::service) struct SharedReceives {
    /// With how many receives it has been given.
    srq: Mutex<(Srq, u64)>,
    pool: Pool,
    /// How many it has when it is full.
    target: usize,
    /// With fewer, no buffer of the pool is handed to the program. So this many stay in use for
    /// receiving, whatever the program keeps.
    enough: usize,
    not_full: Arc<Notify>,
}

impl SharedReceives {
    pub(super) fn start(
        srq: Srq,
        pool: &Pool,
        runtime: &Handle,
        roster: Arc<Roster>,
    ) -> Result<Arc<Self>> {
        if srq.pending() > 0 {
            let message = "the SRQ has receives posted; pass an empty one, for the driver to fill";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let depth = srq.depth() as usize;
        let shared = Arc::new(Self {
            srq: Mutex::new((srq, 0)),
            pool: pool.clone(),
            target: depth.min(pool.count() - 1).max(1),
            enough: depth.min(pool.count() / 2).max(1),
            not_full: Arc::default(),
        });
        shared.refill()?;
        runtime.spawn(keep(Arc::downgrade(&shared), shared.not_full.clone(), roster));
        Ok(shared)
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    pub(super) fn attach(&self, config: QpConfig) -> QpConfig {
        config.srq(&lock(&self.srq).0)
    }

    pub(super) fn pending(&self) -> usize {
        lock(&self.srq).0.pending()
    }

    /// Gives how many receives it then has.
    pub fn refill(&self) -> Result<usize> {
        let (srq, posts) = &mut *lock(&self.srq);
        while srq.pending() < self.target {
            let is_only_one = self.pool.count() == 1;
            let taken = if is_only_one { self.pool.take() } else { take_unless_last(&self.pool) };
            let Some(buffer) = taken else {
                self.not_full.notify_one();
                break;
            };
            srq.post_recv(BY_QP_NUMBER, buffer)?;
            *posts += 1;
        }
        Ok(srq.pending())
    }

    /// Whether it cannot spare the buffer of a message. A failure is the lane's to report.
    pub fn is_short(&self) -> bool {
        self.refill().is_ok_and(|pending| pending < self.enough)
    }
}

impl Drop for SharedReceives {
    fn drop(&mut self) {
        self.not_full.notify_one();
    }
}

/// Refills while nothing completes. It does not wait in the pool's line, where it would take the
/// buffers that the program needs for its replies.
async fn keep(shared: Weak<SharedReceives>, not_full: Arc<Notify>, roster: Arc<Roster>) {
    let mut drought = Drought::default();
    loop {
        let Some(shared) = shared.upgrade() else { return };
        let pending = shared.refill().unwrap_or(shared.target);
        if drought.has_lasted(pending, lock(&shared.srq).1) {
            cut_off_the_worst(&roster);
        }
        let pause = if pending < shared.enough { RETRY_PAUSE } else { LAZY_PAUSE };
        let is_full = pending >= shared.target;
        drop(shared);
        if is_full { not_full.notified().await } else { sleep(pause).await }
    }
}

fn cut_off_the_worst(roster: &Roster) {
    let tenants = roster.all();
    let users = Vec::from_iter(tenants.iter().filter_map(|it| Some((it.excess_on_srq()?, it))));
    // One that is alone harms nobody, and is held back like any other sender.
    if let Some((1.., worst)) =
        users.iter().max_by_key(|(excess, _)| *excess).filter(|_| users.len() > 1)
    {
        worst.cut_off();
    }
}

/// For how many looks the SRQ has been empty without a break.
#[derive(Default)]
struct Drought {
    posts: u64,
    looks: u32,
}

impl Drought {
    fn has_lasted(&mut self, pending: usize, posts: u64) -> bool {
        let is_dry = pending == 0 && posts == self.posts;
        self.posts = posts;
        self.looks = if is_dry { self.looks + 1 } else { 0 };
        let has_lasted = self.looks == PATIENCE;
        self.looks %= PATIENCE;
        has_lasted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drought_ends_with_any_receive_that_was_posted() {
        let mut drought = Drought::default();
        assert!(
            !(0..10 * PATIENCE).any(|look| drought.has_lasted(0, (look / PATIENCE + 1).into()))
        );
        assert!(!(0..10 * PATIENCE).any(|_| drought.has_lasted(1, 10)));
        assert_eq!((0..10 * PATIENCE).filter(|_| drought.has_lasted(0, 10)).count(), 10);
    }
}
