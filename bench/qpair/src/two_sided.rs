//! Sends with their receives. Each result is checked, and its memory is kept for the next round.

use harness::{DEPTH, Endless, SIZE, run_card, stopwatch_warm_up, unmeasured};
use qpair::{Buffer, Cq, Memory, Pd, Rc, Request, Result, SgList, SrqConfig, Status, Ud};

use crate::rig::{DONE, config, connect_to_itself, looped, open};

const MANY: usize = 1000;

/// A round's memory: first that of its receives, and then that of its sends.
fn buffers(pd: &Pd, burst: usize) -> Result<Vec<Option<Buffer>>> {
    let pool = pd.alloc_pool(2 * burst, SIZE)?;
    Ok((0..2 * burst).map(|_| pool.take()).collect())
}

fn take<M>(place: &mut Option<M>) -> M {
    place.take().expect("the last round gave all memory back")
}

#[inline(never)]
fn collect(cq: &mut Cq, buffers: &mut [Option<Buffer>]) -> Result<()> {
    for place in buffers {
        let done = cq.poll()?.expect(DONE);
        done.result()?;
        *place = done.into_buffer();
    }
    Ok(())
}

pub fn send<const BATCH: bool>(burst: usize) -> Endless {
    let (pd, mut cq) = open(1)?;
    let mut qp = looped(&pd, &cq, config())?;
    let mut buffers = buffers(&pd, burst)?;
    loop {
        post_receives!(qp, &mut buffers[..burst], |place| take(place));
        post_sends!(qp, &mut buffers[burst..], |place| Request::send(take(place)));
        run_card();
        collect(&mut cq, &mut buffers)?;
    }
}

pub fn ud<const BATCH: bool>(burst: usize) -> Endless {
    let (pd, mut cq) = open(1)?;
    let mut qp = pd.create_qp::<Ud>(&cq, config())?.into_init()?.into_rtr()?.into_rts()?;
    let itself = qp.address_handle(&qp.endpoint())?;
    let mut buffers = buffers(&pd, burst)?;
    loop {
        post_receives!(qp, &mut buffers[..burst], |place| take(place));
        post_sends!(qp, &mut buffers[burst..], |place| Request::send_to(take(place), &itself));
        run_card();
        collect(&mut cq, &mut buffers)?;
    }
}

pub fn srq<const BATCH: bool>(burst: usize) -> Endless {
    let (pd, mut cq) = open(1)?;
    let mut srq = pd.create_srq::<Rc>(SrqConfig::new(DEPTH as u32))?;
    let mut qp = looped(&pd, &cq, config().srq(&srq))?;
    let mut buffers = buffers(&pd, burst)?;
    loop {
        post_receives!(srq, &mut buffers[..burst], |place| take(place));
        post_sends!(qp, &mut buffers[burst..], |place| Request::send(take(place)));
        run_card();
        collect(&mut cq, &mut buffers)?;
    }
}

/// Each send carries an immediate, which the receiver reads.
pub fn imm<const BATCH: bool>(burst: usize) -> Endless {
    let (pd, mut cq) = open(1)?;
    let mut qp = looped(&pd, &cq, config())?;
    let mut buffers = buffers(&pd, burst)?;
    loop {
        post_receives!(qp, &mut buffers[..burst], |place| take(place));
        post_sends!(qp, &mut buffers[burst..], |place| Request::send_with_imm(take(place), 1));
        run_card();
        let mut immediates = 0;
        for place in &mut buffers {
            let done = cq.poll()?.expect(DONE);
            immediates += done.result()?.imm().unwrap_or(0);
            *place = done.into_buffer();
        }
        assert!(immediates as usize == burst);
    }
}

/// Each send gathers from two buffers, and each receive scatters into two.
pub fn list<const BATCH: bool>(burst: usize) -> Endless {
    let (pd, mut cq) = open(1)?;
    let mut qp = looped(&pd, &cq, config().max_send_sge(2).max_recv_sge(2))?;
    let pool = pd.alloc_pool(4 * burst, SIZE / 2)?;
    let new_list = |_| Some(SgList::new().with(pool.take()?).with(pool.take()?));
    let mut lists: Vec<_> = (0..2 * burst).map(new_list).collect();
    loop {
        post_receives!(qp, &mut lists[..burst], |place| take(place));
        post_sends!(qp, &mut lists[burst..], |place| Request::send(take(place)));
        run_card();
        for place in &mut lists {
            let done = cq.poll()?.expect(DONE);
            done.result()?;
            if let Memory::List(list) = done.into_memory() {
                *place = Some(list);
            }
        }
    }
}

/// The queue pair enters ERR before the card runs, so every request comes back flushed.
pub fn flush<const BATCH: bool>(burst: usize) -> Endless {
    let (pd, mut cq) = open(1)?;
    let mut qp = looped(&pd, &cq, config())?;
    let mut buffers = buffers(&pd, burst)?;
    loop {
        post_receives!(qp, &mut buffers[..burst], |place| take(place));
        post_sends!(qp, &mut buffers[burst..], |place| Request::send(take(place)));
        let errored = unmeasured(|| qp.into_error())?;
        run_card();
        for place in &mut buffers {
            let done = cq.poll()?.expect(DONE);
            assert!(done.result().is_err_and(|error| error.status() == Status::FlushRequested));
            *place = done.into_buffer();
        }
        qp = unmeasured(|| {
            buffers.iter_mut().flatten().try_for_each(|buffer| buffer.set_len(SIZE))?;
            let qp = connect_to_itself(errored.into_reset()?.into_init()?)?;
            // The first poll after a reset does bookkeeping that belongs to the reset.
            cq.poll().map(|_| qp)
        })?;
    }
}

/// As `send`, with each round on the next of many queue pairs that share the CQ.
pub fn many_qps<const BATCH: bool>(burst: usize) -> Endless {
    let (pd, mut cq) = open(MANY)?;
    let mut qps = (0..MANY).map(|_| looped(&pd, &cq, config())).collect::<Result<Vec<_>>>()?;
    let mut buffers = buffers(&pd, burst)?;
    stopwatch_warm_up(MANY);
    loop {
        for qp in &mut qps {
            post_receives!(qp, &mut buffers[..burst], |place| take(place));
            post_sends!(qp, &mut buffers[burst..], |place| Request::send(take(place)));
            run_card();
            collect(&mut cq, &mut buffers)?;
        }
    }
}
