//! RC sends through the `unsafe` posts of a raw queue pair.

use harness::{DEPTH, Endless, SIZE, run_card};
use qpair::ffi::{
    IBV_SEND_SIGNALED, IBV_WC_SUCCESS, IBV_WR_SEND, ibv_recv_wr, ibv_send_wr, ibv_sge,
};
use qpair::{Access, Allocation, Backend, Device, Rc};

use crate::rig::{config, connect_to_itself};

pub fn send(burst: usize) -> Endless {
    let device = Device::open_default()?.with_backend(Backend::Verbs)?;
    let pd = device.alloc_pd()?;
    let mut cq = device.create_cq(2 * DEPTH as u32)?;
    let region = pd.expose(Allocation::new(2 * DEPTH * SIZE)?, Access::NONE)?;
    let mut qp = connect_to_itself(pd.create_raw_qp::<Rc>(&cq, config())?.into_init()?)?;
    let whole = region.to_sge()?;
    let piece = |index: usize| ibv_sge {
        addr: whole.addr + (index * SIZE) as u64,
        length: SIZE as u32,
        ..whole
    };
    loop {
        for index in 0..burst {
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
        for index in burst..2 * burst {
            let mut sge = piece(index);
            let mut wr = ibv_send_wr {
                wr_id: index as u64,
                sg_list: &mut sge,
                num_sge: 1,
                opcode: IBV_WR_SEND,
                send_flags: IBV_SEND_SIGNALED,
                ..Default::default()
            };
            // SAFETY: as above.
            unsafe { qp.post_send_raw(&mut wr) }?;
        }
        run_card();
        let mut left = 2 * burst;
        while left > 0 {
            let completions = cq.poll_raw()?;
            assert!(!completions.is_empty());
            assert!(completions.iter().all(|wc| wc.status == IBV_WC_SUCCESS));
            left -= completions.len();
        }
    }
}
