//! Keeping an SRQ filled, and keeping one client from stopping the others on it.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::Roster;
use super::routes::BY_QP_NUMBER;
use crate::service::connection::RETRY_PAUSE;
use crate::service::lock;
use crate::{Error, ErrorKind, Pool, QpConfig, Result, Srq};

/// While the SRQ is not full, and has enough.
const LAZY_PAUSE: Duration = Duration::from_millis(50);
/// How often the SRQ must be found empty before a client is cut off. That takes a second or more,
/// and unlike a deadline it does not pass while the whole process stands still.
const PATIENCE: u32 = 500;
/// With no more receives than this in that time, all clients are as good as stopped.
const TRICKLE: u64 = 10;
/// An evacuation visits every connection, so there is one only after so many looks.
const LOOKS_BETWEEN_EVACUATIONS: u32 = 5;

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

    pub fn pending(&self) -> usize {
        lock(&self.srq).0.pending()
    }

    /// Gives how many receives it then has.
    pub fn refill(&self) -> Result<usize> {
        let (srq, posts) = &mut *lock(&self.srq);
        while srq.pending() < self.target {
            let is_only_one = self.pool.count() == 1;
            let taken = if is_only_one { self.pool.take() } else { self.pool.take_unless_last() };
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
        let posts = lock(&shared.srq).1;
        if let Some(remedy) = drought.look(pending, shared.enough, posts) {
            apply(remedy, &roster);
        }
        let pause = if pending < shared.enough { RETRY_PAUSE } else { LAZY_PAUSE };
        let is_full = pending >= shared.target;
        drop(shared);
        if is_full { not_full.notified().await } else { sleep(pause).await }
    }
}

fn apply(remedy: Remedy, roster: &Roster) {
    let tenants = roster.all();
    let users = Vec::from_iter(tenants.iter().filter_map(|it| Some((it.held_of_srq()?, it))));
    // One that is alone harms nobody, and is held back like any other sender.
    let holders = users.iter().filter(|(held, _)| *held > 0 && users.len() > 1);
    match remedy {
        Remedy::Evacuate => holders.for_each(|(_, tenant)| tenant.evacuate()),
        Remedy::CutOff => {
            holders.max_by_key(|(held, _)| *held).inspect(|(_, worst)| worst.cut_off());
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Remedy {
    /// Copy unread messages out of the pool.
    Evacuate,
    /// End the connection whose unread messages still have the most of it.
    CutOff,
}

/// A time in which the SRQ is mostly empty, and hardly gets a receive.
#[derive(Default)]
struct Drought {
    /// How many receives had been posted when it began.
    posts: u64,
    /// How often the SRQ was empty since.
    dry_looks: u32,
    looks_until_evacuation: u32,
}

impl Drought {
    fn look(&mut self, pending: usize, enough: usize, posts: u64) -> Option<Remedy> {
        self.looks_until_evacuation = self.looks_until_evacuation.saturating_sub(1);
        if pending >= enough || posts - self.posts > TRICKLE {
            self.posts = posts;
            self.dry_looks = 0;
        }
        if pending > 0 {
            return None;
        }
        self.dry_looks += 1;
        if self.dry_looks == PATIENCE {
            *self = Self { posts, ..Self::default() };
            return Some(Remedy::CutOff);
        }
        (self.looks_until_evacuation == 0).then(|| {
            self.looks_until_evacuation = LOOKS_BETWEEN_EVACUATIONS;
            Remedy::Evacuate
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Over ten times the patience, with a receive posted at every `period`th look.
    fn count(wanted: Remedy, period: u32, pending: impl Fn(u32) -> usize) -> u32 {
        let mut drought = Drought::default();
        let mut look = |at: u32| drought.look(pending(at), 4, (at / period).into());
        (0..10 * PATIENCE).filter(|&at| look(at) == Some(wanted)).count() as u32
    }

    #[test]
    fn a_client_is_cut_off_only_if_hardly_anything_gets_through() {
        assert_eq!(count(Remedy::CutOff, u32::MAX, |_| 0), 10);
        assert_eq!(count(Remedy::CutOff, 150, |at| usize::from(at % 150 == 0)), 9);
        assert_eq!(count(Remedy::CutOff, 20, |_| 0), 0);
        assert_eq!(count(Remedy::CutOff, u32::MAX, |_| 1), 0);
        assert_eq!(count(Remedy::CutOff, u32::MAX, |at| if at % 400 == 0 { 4 } else { 0 }), 0);
    }

    #[test]
    fn an_empty_srq_is_relieved_at_once_and_then_at_intervals() {
        assert_eq!(Drought::default().look(0, 4, 0), Some(Remedy::Evacuate));
        assert_eq!(count(Remedy::Evacuate, 1, |_| 0), 10 * PATIENCE / LOOKS_BETWEEN_EVACUATIONS);
        assert_eq!(count(Remedy::Evacuate, 1, |_| 1), 0);
    }
}
