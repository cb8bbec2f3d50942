//! The `ibverbs` crate. This release has only sends and receives, posted singly and all signaled.

use harness::{DEPTH, Endless, GID_INDEX, SIZE, run_card};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    harness::main(&[("send", "single", send)])
}

fn send(burst: usize) -> Endless {
    let context = ibverbs::devices()?.iter().next().ok_or("there is no RDMA device")?.open()?;
    let cq = context.create_cq(2 * DEPTH as i32, 0)?;
    let pd = context.alloc_pd()?;
    let mut memory = pd.allocate::<u8>(2 * DEPTH * SIZE)?;
    let prepared = pd
        .create_qp(&cq, &cq, ibverbs::ibv_qp_type::IBV_QPT_RC)
        .set_gid_index(GID_INDEX.into())
        .set_max_send_wr(DEPTH as u32)
        .set_max_recv_wr(DEPTH as u32)
        .build()?;
    let itself = prepared.endpoint();
    let mut qp = prepared.handshake(itself)?;

    let mut completions = [ibverbs::ibv_wc::default(); 2 * DEPTH];
    let range = |index: usize| index * SIZE..(index + 1) * SIZE;
    loop {
        for index in 0..burst {
            // SAFETY: the memory is not touched while requests are in flight.
            unsafe { qp.post_receive(&mut memory, range(index), index as u64) }?;
        }
        for index in burst..2 * burst {
            // SAFETY: as above.
            unsafe { qp.post_send(&mut memory, range(index), index as u64) }?;
        }
        run_card();
        let polled = cq.poll(&mut completions)?;
        assert!(polled.len() == 2 * burst && polled.iter().all(ibverbs::ibv_wc::is_valid));
    }
}
