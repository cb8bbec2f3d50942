//! The `ibverbs` crate: one post a request, all signaled.

#[path = "../../workload.rs"]
mod workload;

use workload::{BURST, SIZE, pause};

fn main() -> std::io::Result<()> {
    let (_, rounds) = workload::arguments();
    let context = ibverbs::devices()?.iter().next().expect("an RDMA device").open()?;
    let (cq, pd) = (context.create_cq(2 * BURST as i32, 0)?, context.alloc_pd()?);
    let mut memory = pd.allocate::<u8>(2 * BURST * SIZE)?;
    let prepared = pd
        .create_qp(&cq, &cq, ibverbs::ibv_qp_type::IBV_QPT_RC)
        .set_gid_index(1)
        .set_timeout(16)
        .set_max_send_wr(BURST as u32)
        .set_max_recv_wr(BURST as u32)
        .build()?;
    let itself = prepared.endpoint();
    let mut qp = prepared.handshake(itself)?;

    let mut completions = [ibverbs::ibv_wc::default(); 2 * BURST];
    for _ in 0..rounds {
        for index in 0..BURST {
            // SAFETY: the memory is not touched while requests are in flight.
            unsafe {
                qp.post_receive(&mut memory, index * SIZE..(index + 1) * SIZE, index as u64)
            }?;
        }
        for index in BURST..2 * BURST {
            // SAFETY: as above.
            unsafe { qp.post_send(&mut memory, index * SIZE..(index + 1) * SIZE, index as u64) }?;
        }
        let mut left = 2 * BURST;
        while left > 0 {
            pause();
            let polled = cq.poll(&mut completions)?;
            assert!(polled.iter().all(ibverbs::ibv_wc::is_valid));
            left -= polled.len();
        }
    }
    Ok(())
}
