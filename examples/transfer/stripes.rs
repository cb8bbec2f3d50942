//! One transfer: its page lists are dealt to the lanes, and two threads drive half the lanes each.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::thread;
use std::time::Instant;

use qpair::regions::Opaque;
use qpair::{Error, Region, RemoteSlice};

use crate::cache::{LISTS, Lists, PAGES_PER_LIST, pages_of};
use crate::lane::{Lane, WINDOW};
use crate::{PATIENCE, Result};

pub const THREADS: usize = 2;

/// A lane, with the two caches as its NICs know them.
pub struct Stripe {
    pub lane: Lane,
    /// Host memory and a GPU's alike.
    pub local: Region<Opaque>,
    pub remote: RemoteSlice,
}

/// How far a transfer has come.
#[derive(Default)]
pub struct Progress {
    cancelled: AtomicBool,
    landed: AtomicU32,
    /// The pages that are known to have landed, with those of lists that failed part of the way.
    pages: AtomicUsize,
    failure: OnceLock<Error>,
}

impl Progress {
    /// A posted request cannot be recalled. So cancelling means to post no more, and to wait for
    /// what is in flight. After that no NIC touches the pages, and the lanes are still good.
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    pub fn landed(&self) -> Lists {
        self.landed.load(Relaxed)
    }

    pub fn pages(&self) -> usize {
        self.pages.load(Relaxed)
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    fn fail(&self, error: Error) {
        // The first error is the cause, and the rest are flushes.
        let _ = self.failure.set(error);
        self.cancel();
    }
}

/// Sends `lists`, and calls `watch` after each. Nothing is in flight once this has succeeded.
pub fn transfer(
    stripes: &mut [Stripe],
    lists: Lists,
    watch: impl Fn(&Progress) + Sync,
) -> Result<Progress> {
    let progress = Progress::default();
    let count = stripes.len();
    let deal = |(first, stripe)| {
        let ours = (first..LISTS).step_by(count).filter(|list| lists >> list & 1 == 1);
        Share { stripe, waiting: ours.rev().collect(), in_flight: 0 }
    };
    let mut shares: Vec<Share> = stripes.iter_mut().enumerate().map(deal).collect();
    thread::scope(|scope| {
        let threads: Vec<_> = shares
            .chunks_mut(count.div_ceil(THREADS))
            .map(|shares| scope.spawn(|| drive(shares, &progress, &watch)))
            .collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
    })?;
    Ok(progress)
}

/// A stripe's part of one transfer.
struct Share<'s> {
    stripe: &'s mut Stripe,
    waiting: Vec<usize>,
    in_flight: usize,
}

fn drive(shares: &mut [Share], progress: &Progress, watch: &impl Fn(&Progress)) -> Result<()> {
    let start = Instant::now();
    loop {
        for share in &mut *shares {
            share.poll(progress, watch)?;
            share.post(progress);
        }
        if shares.iter().all(|share| share.in_flight == 0) {
            return Ok(());
        }
        if start.elapsed() > PATIENCE {
            return Err(format!("the transfer did not end within {PATIENCE:?}").into());
        }
        thread::yield_now();
    }
}

impl Share<'_> {
    fn post(&mut self, progress: &Progress) {
        let Stripe { lane, local, remote } = self.stripe;
        while self.in_flight < WINDOW && !progress.cancelled.load(Relaxed) {
            let Some(list) = self.waiting.pop() else { return };
            // The list's number is both the tag of our completion and the peer's immediate.
            let pages = pages_of(list);
            match lane.qp.write_pages_with_imm(
                list as u64,
                local.clone(),
                *remote,
                &pages,
                list as u32,
            ) {
                Ok(()) => self.in_flight += 1,
                Err(refused) => progress.fail(refused.into()),
            }
        }
    }

    fn poll(&mut self, progress: &Progress, watch: &impl Fn(&Progress)) -> Result<()> {
        while let Some(done) = self.stripe.lane.cq.poll()? {
            self.in_flight -= 1;
            match done.result() {
                Ok(_) => {
                    progress.landed.fetch_or(1 << done.tag(), Relaxed);
                    progress.pages.fetch_add(PAGES_PER_LIST, Relaxed);
                }
                Err(error) => {
                    progress.pages.fetch_add(error.pages_done(), Relaxed);
                    progress.fail(error.into());
                }
            }
            watch(progress);
        }
        Ok(())
    }
}
