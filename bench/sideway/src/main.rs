//! The `sideway` crate, with extended verbs: one post a request, all signaled.

#[path = "../../workload.rs"]
mod workload;

use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::AddressHandleAttribute;
use sideway::ibverbs::completion::{GenericCompletionQueue, WorkCompletionStatus};
use sideway::ibverbs::device::DeviceList;
use sideway::ibverbs::device_context::Mtu;
use sideway::ibverbs::queue_pair::{PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState};
use sideway::ibverbs::queue_pair::{SetScatterGatherEntry, WorkRequestFlags};
use workload::{BURST, SIZE, pause};

const GID_INDEX: u8 = 1;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (_, rounds) = workload::arguments();
    let context = DeviceList::new()?.get(0).expect("an RDMA device").open()?;
    let pd = context.alloc_pd()?;
    let mut memory = vec![0u8; 2 * BURST * SIZE];
    let start = memory.as_mut_ptr() as usize;
    // SAFETY: the memory outlives the region.
    let region = unsafe { pd.reg_mr(start, memory.len(), AccessFlags::LocalWrite) }?;
    let cq = context.create_cq_builder().setup_cqe(2 * BURST as u32).build_ex()?;
    let mut qp = pd
        .create_qp_builder()
        .setup_send_cq(GenericCompletionQueue::from(cq.clone()))
        .setup_recv_cq(GenericCompletionQueue::from(cq.clone()))
        .setup_max_send_wr(BURST as u32)
        .setup_max_recv_wr(BURST as u32)
        .build_ex()?;

    let (mut init, mut rtr, mut rts) =
        (QueuePairAttribute::new(), QueuePairAttribute::new(), QueuePairAttribute::new());
    let mut path = AddressHandleAttribute::new();
    path.setup_port(1).setup_grh_src_gid_index(GID_INDEX).setup_grh_hop_limit(64);
    path.setup_grh_dest_gid(&context.query_gid(1, GID_INDEX.into())?);
    init.setup_state(QueuePairState::Init)
        .setup_pkey_index(0)
        .setup_port(1)
        .setup_access_flags(AccessFlags::LocalWrite);
    rtr.setup_state(QueuePairState::ReadyToReceive)
        .setup_path_mtu(Mtu::Mtu1024)
        .setup_address_vector(&path);
    rtr.setup_dest_qp_num(qp.qp_number())
        .setup_rq_psn(0)
        .setup_max_dest_read_atomic(0)
        .setup_min_rnr_timer(12);
    rts.setup_state(QueuePairState::ReadyToSend).setup_sq_psn(0).setup_timeout(16);
    rts.setup_retry_cnt(7).setup_rnr_retry(7).setup_max_read_atomic(0);
    [init, rtr, rts].iter().try_for_each(|attr| qp.modify(attr))?;

    let (lkey, address) = (region.lkey(), |index: usize| (start + index * SIZE) as u64);
    for _ in 0..rounds {
        for index in 0..BURST {
            let mut guard = qp.start_post_recv();
            // SAFETY: the memory is not touched while requests are in flight.
            unsafe {
                guard.construct_wr(index as u64).setup_sge(lkey, address(index), SIZE as u32)
            };
            guard.post()?;
        }
        for index in BURST..2 * BURST {
            let mut guard = qp.start_post_send();
            let request = guard.construct_wr(index as u64, WorkRequestFlags::Signaled).setup_send();
            // SAFETY: as above.
            unsafe { request.setup_sge(lkey, address(index), SIZE as u32) };
            guard.post()?;
        }
        let mut left = 2 * BURST;
        while left > 0 {
            pause();
            for wc in cq.start_poll().into_iter().flatten() {
                assert_eq!(wc.status(), WorkCompletionStatus::Success as u32);
                left -= 1;
            }
        }
    }
    Ok(())
}
