//! The `sideway` crate, on the extended verbs. This release cannot send datagrams or use an SRQ.

use std::error::Error;

use harness::{DEPTH, Endless, GID_INDEX, HALF, SIZE, run_card};
use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::AddressHandleAttribute;
use sideway::ibverbs::completion::{GenericCompletionQueue, WorkCompletionStatus};
use sideway::ibverbs::device::DeviceList;
use sideway::ibverbs::device_context::{DeviceContext, Mtu};
use sideway::ibverbs::queue_pair::{PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState};
use sideway::ibverbs::queue_pair::{SetScatterGatherEntry, WorkRequestFlags};

fn main() -> Result<(), Box<dyn Error>> {
    harness::main(&[
        ("send", "single", run::<false, false>),
        ("send", "batch", run::<false, true>),
        ("write", "single", run::<true, false>),
        ("write", "batch", run::<true, true>),
    ])
}

fn access() -> AccessFlags {
    AccessFlags::LocalWrite | AccessFlags::RemoteWrite
}

fn connect_to_itself(
    context: &DeviceContext,
    qp: &mut impl QueuePair,
) -> Result<(), Box<dyn Error>> {
    let (mut init, mut rtr, mut rts) =
        (QueuePairAttribute::new(), QueuePairAttribute::new(), QueuePairAttribute::new());
    let mut path = AddressHandleAttribute::new();
    path.setup_port(1).setup_grh_src_gid_index(GID_INDEX).setup_grh_hop_limit(64);
    path.setup_grh_dest_gid(&context.query_gid(1, GID_INDEX.into())?);
    init.setup_state(QueuePairState::Init)
        .setup_pkey_index(0)
        .setup_port(1)
        .setup_access_flags(access());
    rtr.setup_state(QueuePairState::ReadyToReceive)
        .setup_path_mtu(Mtu::Mtu1024)
        .setup_address_vector(&path);
    rtr.setup_dest_qp_num(qp.qp_number())
        .setup_rq_psn(0)
        .setup_max_dest_read_atomic(0)
        .setup_min_rnr_timer(12);
    rts.setup_state(QueuePairState::ReadyToSend).setup_sq_psn(0).setup_timeout(16);
    rts.setup_retry_cnt(7).setup_rnr_retry(7).setup_max_read_atomic(0);
    Ok([init, rtr, rts].iter().try_for_each(|attr| qp.modify(attr))?)
}

/// A batch signals only its last send.
fn run<const WRITE: bool, const BATCH: bool>(burst: usize) -> Endless {
    let context = DeviceList::new()?.get(0).ok_or("there is no RDMA device")?.open()?;
    let pd = context.alloc_pd()?;
    let mut memory = vec![0u8; if WRITE { 2 * HALF } else { 2 * DEPTH * SIZE }];
    let start = memory.as_mut_ptr() as usize;
    // SAFETY: the memory outlives the region.
    let region = unsafe { pd.reg_mr(start, memory.len(), access()) }?;
    let cq = context.create_cq_builder().setup_cqe(2 * DEPTH as u32).build_ex()?;
    let mut qp = pd
        .create_qp_builder()
        .setup_send_cq(GenericCompletionQueue::from(cq.clone()))
        .setup_recv_cq(GenericCompletionQueue::from(cq.clone()))
        .setup_max_send_wr(DEPTH as u32)
        .setup_max_recv_wr(DEPTH as u32)
        .setup_max_inline_data(0)
        .build_ex()?;
    connect_to_itself(&context, &mut qp)?;

    let lkey = region.lkey();
    let rkey = region.rkey();
    let (posts, requests_per_post) = if BATCH { (1, burst) } else { (burst, 1) };
    let mut offset = DEPTH * SIZE;
    loop {
        for post in 0..if WRITE { 0 } else { posts } {
            let mut guard = qp.start_post_recv();
            for index in post..post + requests_per_post {
                let address = (start + index * SIZE) as u64;
                // SAFETY: the memory is not touched while requests are in flight.
                unsafe { guard.construct_wr(index as u64).setup_sge(lkey, address, SIZE as u32) };
            }
            guard.post()?;
        }
        for post in 0..posts {
            let mut guard = qp.start_post_send();
            for index in post..post + requests_per_post {
                let last = !BATCH || index == burst - 1;
                let flags = if last { WorkRequestFlags::Signaled } else { 0.into() };
                let address = (start + offset + index * SIZE) as u64;
                let request = guard.construct_wr(index as u64, flags);
                let request = match WRITE {
                    true => request.setup_write(rkey, address + HALF as u64),
                    false => request.setup_send(),
                };
                // SAFETY: as above.
                unsafe { request.setup_sge(lkey, address, SIZE as u32) };
            }
            guard.post()?;
        }
        run_card();
        let mut left = posts + if WRITE { 0 } else { burst };
        for wc in cq.start_poll()? {
            assert!(wc.status() == WorkCompletionStatus::Success as u32);
            left -= 1;
        }
        assert!(left == 0);
        if WRITE {
            offset = (offset + DEPTH * SIZE) % HALF;
        }
    }
}
