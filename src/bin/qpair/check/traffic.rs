//! Messages between a rig's queue pair and its peer.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use qpair::{Access, Allocation, CanReceive, Completion, Cq, ErrorKind, Exposed, Pd, Qp, Region};
use qpair::{Initialized, RequestKind, Rts, TransportKind};

use super::rig::Rig;
use super::stop::{Stop, Tried};
use super::wire::Wire;

/// Fits one packet at the smallest MTU.
pub const LEN: usize = 200;

static MISSED_ONE: AtomicBool = AtomicBool::new(false);

/// How long to wait for what must come. Once something has not, the verdict stands, and long
/// waits in every other trial would only delay it.
pub fn patience() -> Duration {
    Duration::from_secs(if MISSED_ONE.load(Relaxed) { 1 } else { 10 })
}

/// The next result, if one comes in time.
pub fn next(cq: &mut Cq, timeout: Duration) -> Tried<Option<Completion>> {
    match cq.wait(timeout) {
        Ok(done) => Ok(Some(done)),
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// `count` results that must come, in their order.
pub fn collect(cq: &mut Cq, count: usize) -> Tried<Vec<Completion>> {
    let (start, limit): (Instant, Duration) = (Instant::now(), patience());
    let mut all: Vec<Completion> = Vec::new();
    while all.len() < count {
        let Some(done) = next(cq, limit.saturating_sub(start.elapsed()))? else {
            MISSED_ONE.store(true, Relaxed);
            let came: usize = all.len();
            let detail = format!("{came} of {count} requests completed within {limit:?}: {all:?}");
            return Err(Stop::failed(detail));
        };
        all.push(done);
    }
    Ok(all)
}

impl<T: Wire> Rig<T> {
    /// From the peer to `qp`. With `by_write` a connected peer uses its right to write.
    pub fn receive<S: CanReceive + Initialized>(
        &mut self,
        qp: &mut Qp<S, T>,
        by_write: bool,
    ) -> Tried {
        let (pd, bytes): (Pd, Vec<u8>) = (self.pd.clone(), message(qp.qp_num()));
        let target: Option<Region<Exposed>> = if by_write && T::KIND != TransportKind::Ud {
            Some(pd.expose(Allocation::new(LEN)?, Access::WRITE).map_err(qpair::Error::from)?)
        } else {
            None
        };
        qp.post_recv(0, pd.alloc(LEN)?)?;
        let remote: Option<qpair::RemoteSlice> = target.as_ref().map(Region::remote);
        T::post(self.peer()?, 0, pd.alloc_from(&bytes)?, &qp.endpoint(), remote)?;
        self.expect(&bytes, target)
    }

    /// Both ways.
    pub fn exchange(&mut self, qp: &mut Qp<Rts, T>, by_write: bool) -> Tried {
        self.receive(qp, by_write)?;
        let pd: Pd = self.pd.clone();
        let peer: &mut Qp<Rts, T> = self.peer()?;
        let bytes: Vec<u8> = message(peer.qp_num());
        peer.post_recv(0, pd.alloc(LEN)?)?;
        T::post(qp, 0, pd.alloc_from(&bytes)?, &peer.endpoint(), None)?;
        self.expect(&bytes, None)
    }

    fn expect(&mut self, bytes: &[u8], target: Option<Region<Exposed>>) -> Tried {
        let mut arrived: Vec<u8> = Vec::new();
        // One at a time: after a failure, the other may never come.
        for _ in 0..2 {
            for done in collect(&mut self.cq, 1)? {
                done.result().map_err(Stop::failed)?;
                if let (RequestKind::Recv, Some(buffer)) = (done.kind(), done.buffer()) {
                    arrived = buffer.to_vec();
                }
            }
        }
        if target.map_or(arrived, |region| region.to_vec()) != bytes {
            return Err(Stop::failed("a message completed, and its bytes are not those sent"));
        }
        Ok(())
    }
}

/// Differs by receiver, so that an earlier message cannot pass for it.
fn message(qp_num: u32) -> Vec<u8> {
    (0..LEN).map(|index| (index as u8).wrapping_add(qp_num as u8)).collect()
}
