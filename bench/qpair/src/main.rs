//! qpair's three ways to post, and the first of them over 1,000 queue pairs.
#![allow(clippy::needless_range_loop, reason = "the loops are those of the C program")]

#[path = "../../workload.rs"]
mod workload;

use qpair::ffi::{
    IBV_SEND_SIGNALED, IBV_WC_SUCCESS, IBV_WR_SEND, ibv_recv_wr, ibv_send_wr, ibv_sge,
};
use qpair::{
    Access, Allocation, Buffer, Cq, Device, Init, Mode, Pd, Qp, QpConfig, Rc, Request, Result, Rts,
};
use workload::{BURST, SIZE, pause};

type Buffers = [Option<Buffer>; 2 * BURST];
const IDLE: &str = "the last round gave every buffer back";

fn main() -> Result<()> {
    let (mode, rounds) = workload::arguments();
    let qp_count: usize = if mode == "many" { 1000 } else { 1 };
    let device = Device::open_default()?;
    let (pd, mut cq) = (device.alloc_pd()?, device.create_cq((2 * BURST * qp_count) as u32)?);
    let config =
        QpConfig::default().send_depth(BURST as u32).recv_depth(BURST as u32).max_inline(0);
    if mode == "raw" {
        return raw(&pd, &mut cq, config, rounds);
    }

    let create = |_| connect_to_itself(pd.create_qp::<Rc>(&cq, config.clone())?.into_init()?);
    let mut qps: Vec<Qp<Rts>> = (0..qp_count).map(create).collect::<Result<_>>()?;
    let pool = pd.alloc_pool(2 * BURST, SIZE)?;
    let mut buffers: Buffers = std::array::from_fn(|_| pool.take());
    let post = if mode == "batch" { post_batched } else { post_singly };
    for round in 0..rounds {
        post(&mut qps[round % qp_count], &mut buffers)?;
        collect(&mut cq, &mut buffers)?;
    }
    Ok(())
}

fn connect_to_itself<M: Mode>(qp: Qp<Init, Rc, M>) -> Result<Qp<Rts, Rc, M>> {
    let itself = qp.endpoint();
    Ok(qp.into_rtr(&itself)?.into_rts()?)
}

fn post_singly(qp: &mut Qp<Rts>, buffers: &mut Buffers) -> Result<()> {
    for tag in 0..BURST {
        qp.post_recv(tag as u64, buffers[tag].take().expect(IDLE))?;
    }
    for tag in BURST..2 * BURST {
        qp.post_send(tag as u64, buffers[tag].take().expect(IDLE))?;
    }
    Ok(())
}

fn post_batched(qp: &mut Qp<Rts>, buffers: &mut Buffers) -> Result<()> {
    let mut receives = qp.recv_batch();
    for tag in 0..BURST {
        receives.push(tag as u64, buffers[tag].take().expect(IDLE))?;
    }
    receives.submit()?;
    let mut sends = qp.send_batch();
    for tag in BURST..2 * BURST {
        sends.push(tag as u64, Request::send(buffers[tag].take().expect(IDLE)))?;
    }
    Ok(sends.submit()?)
}

/// Checks every result, and keeps every buffer for the next round.
#[inline(never)]
fn collect(cq: &mut Cq, buffers: &mut Buffers) -> Result<()> {
    pause();
    for place in buffers {
        let done = loop {
            match cq.poll()? {
                Some(done) => break done,
                None => pause(),
            }
        };
        done.result()?;
        *place = done.into_buffer();
    }
    Ok(())
}

fn raw(pd: &Pd, cq: &mut Cq, config: QpConfig, rounds: usize) -> Result<()> {
    let region = pd.expose(Allocation::new(2 * BURST * SIZE)?, Access::NONE)?;
    let mut qp = connect_to_itself(pd.create_raw_qp::<Rc>(cq, config)?.into_init()?)?;
    let whole = region.to_sge()?;
    let piece = |index: usize| ibv_sge {
        addr: whole.addr + (index * SIZE) as u64,
        length: SIZE as u32,
        ..whole
    };
    for _ in 0..rounds {
        for index in 0..BURST {
            let mut sge = piece(index);
            let mut wr = ibv_recv_wr {
                wr_id: index as u64,
                sg_list: &mut sge,
                num_sge: 1,
                ..Default::default()
            };
            // SAFETY: the region outlives the QP, and each round is polled before the next.
            unsafe { qp.post_recv_raw(&mut wr) }?;
        }
        for index in BURST..2 * BURST {
            let (mut sge, opcode, send_flags) = (piece(index), IBV_WR_SEND, IBV_SEND_SIGNALED);
            let mut wr = ibv_send_wr {
                wr_id: index as u64,
                sg_list: &mut sge,
                num_sge: 1,
                opcode,
                send_flags,
                ..Default::default()
            };
            // SAFETY: as above.
            unsafe { qp.post_send_raw(&mut wr) }?;
        }
        let mut left = 2 * BURST;
        while left > 0 {
            pause();
            let completions = cq.poll_raw()?;
            assert!(completions.iter().all(|wc| wc.status == IBV_WC_SUCCESS));
            left -= completions.len();
        }
    }
    Ok(())
}
