//! The trials of the direct back end: each kind of entry that qpair writes and reads itself.

use std::thread;
use std::time::{Duration, Instant};

use qpair::{Access, Allocation, Buffer, Completion, Device, Error, Exposed, Page, PageList, Pd};
use qpair::{Qp, QpConfig, Rc, Region, Request, RequestKind, Rts, SgList, Srq, SrqConfig};
use qpair::{TransportKind, Uc, Ud};

use super::found::Found;
use super::report::Question;
use super::rig::{DEPTH, Rig, config};
use super::stop::{Stop, Tried};
use super::traffic::{LEN, collect, patience};
use super::wire::Wire;
use super::{Trial, flush, window};

pub const WARNING: &str = "qpair's direct back end failed a trial on this card. Do not choose it \
    (QPAIR_BACKEND=mlx5) here, and please send us the output of `qpair check --json`";

pub const TRIALS: [(TransportKind, Question, Trial); 13] = [
    (TransportKind::Rc, Question::Messages, |device| Found::unless_wrong(messages::<Rc>(device))),
    (TransportKind::Uc, Question::Messages, |device| Found::unless_wrong(messages::<Uc>(device))),
    (TransportKind::Ud, Question::Messages, |device| Found::unless_wrong(messages::<Ud>(device))),
    (TransportKind::Rc, Question::Inline, |device| Found::unless_wrong(inline(device))),
    (TransportKind::Rc, Question::Laps, |device| Found::unless_wrong(laps(device))),
    (TransportKind::Rc, Question::OneSided, |device| Found::unless_wrong(one_sided(device))),
    (TransportKind::Rc, Question::Atomics, |device| Found::unless_wrong(atomics(device))),
    (TransportKind::Rc, Question::SharedReceives, |device| Found::unless_wrong(srq(device))),
    (TransportKind::Rc, Question::WindowBounds, window::bounds),
    (TransportKind::Rc, Question::AllReturned, flush::all_returned::<Rc>),
    (TransportKind::Rc, Question::Reuse, flush::reuse::<Rc>),
    (TransportKind::Rc, Question::Sleep, |device| Found::unless_wrong(sleep(device))),
    (TransportKind::Rc, Question::Threads, |device| Found::unless_wrong(threads(device))),
];

/// Enough for an entry of several blocks, and for the longest that a doorbell takes whole.
const MAX_INLINE: u32 = 300;

fn messages<T: Wire>(device: &Device) -> Tried {
    let mut rig: Rig<T> = Rig::new(device)?;
    let mut qp: Qp<Rts, T> = rig.ready()?;
    rig.exchange(&mut qp, false)?;
    rig.exchange(&mut qp, true)
}

fn inline(device: &Device) -> Tried {
    let mut link = Link::new(device, config().max_inline(MAX_INLINE))?;
    for len in 0..=MAX_INLINE as usize {
        let bytes: Vec<u8> = pattern(len, len);
        let room: Buffer = link.rig.pd.alloc(MAX_INLINE as usize)?;
        link.rig.peer()?.post_recv(0, room)?;
        link.qp.post_send(0, &bytes)?;
        link.expect(&[bytes])?;
    }
    Ok(())
}

/// More messages than the card's counters of 16 bits hold, in batches.
fn laps(device: &Device) -> Tried {
    let mut link = Link::new(device, config().max_inline(8))?;
    let pool: qpair::Pool = link.rig.pd.alloc_pool(DEPTH as usize, 8)?;
    for first in (0..70_000u64).step_by(DEPTH as usize) {
        let all: Vec<[u8; 8]> = (first..).take(DEPTH as usize).map(u64::to_le_bytes).collect();
        while let Some(room) = pool.take() {
            link.rig.peer()?.post_recv(0, room)?;
        }
        let mut batch = link.qp.send_batch();
        all.iter().try_for_each(|bytes| batch.push(0, Request::send(bytes)))?;
        batch.submit()?;
        link.expect(&all)?;
    }
    Ok(())
}

fn one_sided(device: &Device) -> Tried {
    let mut link = Link::new(device, config().max_send_sge(2))?;
    let pd: Pd = link.rig.pd.clone();
    let bytes: Vec<u8> = pattern(2 * LEN, 1);
    let (front, back) = bytes.split_at(LEN);
    let far: Region<Exposed> = exposed(&pd, Access::READ | Access::WRITE)?;
    let list: SgList = SgList::new().with(pd.alloc_from(front)?).with(pd.alloc_from(back)?);
    link.qp.post(0, Request::write(list, far.remote()))?;
    link.finish(1)?;
    same("a list that was written", &far.to_vec(), &bytes)?;

    let near: Region<Exposed> = exposed(&pd, Access::NONE)?;
    let crossed: [Page; 2] = [Page::new(0, LEN as u64, LEN), Page::new(LEN, 0, LEN)];
    link.qp.post_pages(0, PageList::read(near.clone(), far.remote(), &crossed))?;
    link.finish(1)?;
    same("pages that were read", &near.to_vec(), &[back, front].concat())
}

fn atomics(device: &Device) -> Tried {
    const FIRST: u64 = 0x0102_0304_0506_0708;
    if !device.info().atomics {
        return Err(Stop::lacking(Error::new(qpair::ErrorKind::Unsupported, "it has no atomics")));
    }
    let mut link = Link::new(device, config())?;
    let word: Region<Exposed> = exposed(&link.rig.pd, Access::ATOMIC)?.slice(..8)?;
    let old = || link.rig.pd.alloc(8);
    link.qp.post(0, Request::compare_swap(old()?, word.remote(), 0, FIRST))?;
    link.qp.post(0, Request::fetch_add(old()?, word.remote(), 1).fenced())?;
    let done: Vec<Completion> = link.finish(2)?;
    let fetched: Vec<u8> = done[1].buffer().map(|buffer| buffer.to_vec()).unwrap_or_default();
    same("the word that was fetched", &fetched, &FIRST.to_ne_bytes())?;
    same("the word that was added to", &word.to_vec(), &(FIRST + 1).to_ne_bytes())
}

fn srq(device: &Device) -> Tried {
    let mut rig: Rig<Rc> = Rig::new(device)?;
    let mut srq: Srq = rig.pd.create_srq::<Rc>(SrqConfig::new(DEPTH)).map_err(Stop::lacking)?;
    let qp = rig.create(config().srq(&srq))?;
    let mut link = Link { qp: rig.walk_to_rts(qp.into())?, rig };
    for round in 0..8 * DEPTH as usize {
        let bytes: Vec<u8> = pattern(LEN, round);
        let message: Buffer = link.rig.pd.alloc_from(&bytes)?;
        srq.post_recv(0, link.rig.pd.alloc(LEN)?)?;
        link.rig.peer()?.post_send(0, message)?;
        link.expect(&[bytes])?;
    }
    Ok(())
}

/// More rounds than an arming has sequence numbers.
fn sleep(device: &Device) -> Tried {
    let mut link = Link::new(device, config())?;
    for _ in 0..10 {
        link.rig.peer()?.post_recv(0, ())?;
        let start = Instant::now();
        thread::scope(|scope| -> Tried {
            let Link { rig, qp } = &mut link;
            let sender = scope.spawn(|| {
                thread::sleep(Duration::from_millis(5));
                qp.post_send(0, ())
            });
            collect(&mut rig.cq, 2)?;
            Ok(sender.join().map_err(|_| Stop::failed("the sending thread panicked"))??)
        })?;
        // A wait looks once more when its time is up.
        if start.elapsed() >= patience() {
            return Err(Stop::failed("a completion came, and raised no event"));
        }
    }
    Ok(())
}

/// With their peers, more queue pairs than have a register to themselves.
fn threads(device: &Device) -> Tried {
    let run = |seed: usize, mut link: Link| -> Tried {
        let pool: qpair::Pool = link.rig.pd.alloc_pool(1, LEN)?;
        (0..200).try_for_each(|round| {
            let bytes: Vec<u8> = pattern(round % 64, seed + round);
            let room: Buffer = pool.take().ok_or_else(|| Stop::failed("a buffer was lost"))?;
            link.rig.peer()?.post_recv(0, room)?;
            link.qp.post_send(0, &bytes)?;
            link.expect(&[bytes])
        })
    };
    let links = (0..16).map(|_| Link::new(device, config().max_inline(64)));
    let links: Vec<Link> = links.collect::<Tried<_>>()?;
    thread::scope(|scope| {
        let start = |(seed, link)| scope.spawn(move || run(seed, link));
        let all: Vec<_> = links.into_iter().enumerate().map(start).collect();
        all.into_iter()
            .try_for_each(|it| it.join().map_err(|_| Stop::failed("a thread panicked"))?)
    })
}

/// A queue pair in RTS, and the rig that has its peer.
struct Link {
    qp: Qp<Rts>,
    rig: Rig<Rc>,
}

impl Link {
    fn new(device: &Device, config: QpConfig) -> Tried<Self> {
        let mut rig: Rig<Rc> = Rig::new(device)?;
        let qp = rig.create(config)?;
        Ok(Self { qp: rig.walk_to_rts(qp.into())?, rig })
    }

    /// The next `count` results, which must be successes.
    fn finish(&mut self, count: usize) -> Tried<Vec<Completion>> {
        let mut all: Vec<Completion> = Vec::new();
        // One at a time: after a failure, the others may never come.
        while all.len() < count {
            let done: Completion = collect(&mut self.rig.cq, 1)?.remove(0);
            done.result().map_err(Stop::failed)?;
            all.push(done);
        }
        Ok(all)
    }

    /// Waits for the sends and the receives of `messages`.
    fn expect(&mut self, messages: &[impl AsRef<[u8]>]) -> Tried {
        let all: Vec<Completion> = self.finish(2 * messages.len())?;
        let mut receives = all.iter().filter(|done| done.kind() == RequestKind::Recv);
        messages.iter().try_for_each(|sent| {
            let arrived: Option<&Buffer> = receives.next().and_then(Completion::buffer);
            let arrived: &Buffer = arrived.ok_or_else(|| Stop::failed("a receive is missing"))?;
            same("a message", arrived, sent.as_ref())
        })
    }
}

fn exposed(pd: &Pd, access: Access) -> Tried<Region<Exposed>> {
    Ok(pd.expose(Allocation::new(2 * LEN)?, access).map_err(Error::from)?)
}

fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|index| ((index + seed) % 251) as u8).collect()
}

fn same(what: &str, found: &[u8], due: &[u8]) -> Tried {
    if found == due {
        return Ok(());
    }
    Err(Stop::failed(format!("{what} has the bytes {found:02x?}, and not {due:02x?}")))
}
