//! When the device gives back outstanding requests. Like `probe`, it asks with plain verbs.

use std::ptr::null_mut;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use interpose::c::*;

use crate::facts;

/// False for an EFA card that flushes only as a queue pair is destroyed. Any other must do so in ERR.
pub fn flushes_in_error() -> bool {
    // On a thread of its own, which has none of the calling test's hooks.
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        facts().srd.is_none() || std::thread::spawn(probe).join().expect("the device answers")
    });
    *ANSWER
}

fn probe() -> bool {
    let device = qpair::Device::open_default().unwrap();
    let pd = device.alloc_pd().unwrap();
    let region = pd.expose(qpair::Allocation::new(64).unwrap(), qpair::Access::NONE).unwrap();
    let qpair::ffi::ibv_sge { addr, length, lkey } = region.to_sge().unwrap();
    let mut piece = ibv_sge { addr, length, lkey };
    let context: *mut ibv_context = device.as_raw().cast();
    let cap = ibv_qp_cap {
        max_send_wr: 1,
        max_recv_wr: 1,
        max_send_sge: 1,
        max_recv_sge: 1,
        ..Default::default()
    };
    // SAFETY: the context is open, and each object is checked, used only here, and then destroyed.
    // The region outlives the queue pair.
    unsafe {
        let cq = ibv_create_cq(context, 16, null_mut(), null_mut(), 0);
        assert!(!cq.is_null(), "the device gives no CQ");
        let qp_type = IBV_QPT_UD;
        let mut attr =
            ibv_qp_init_attr { send_cq: cq, recv_cq: cq, cap, qp_type, ..Default::default() };
        let qp = ibv_create_qp(pd.as_raw().cast(), &mut attr);
        assert!(!qp.is_null(), "the device gives no UD queue pair");
        let step = |qp_state, mask: ibv_qp_attr_mask| {
            let mut attr = ibv_qp_attr { qp_state, port_num: device.port(), ..Default::default() };
            assert_eq!(ibv_modify_qp(qp, &mut attr, (IBV_QP_STATE | mask) as i32), 0);
        };
        step(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
        let mut receive = ibv_recv_wr { sg_list: &mut piece, num_sge: 1, ..Default::default() };
        assert_eq!((*context).ops.post_recv.unwrap()(qp, &mut receive, &mut null_mut()), 0);
        step(IBV_QPS_ERR, 0);

        let start = Instant::now();
        let mut is_flushed = false;
        while !is_flushed && start.elapsed() < Duration::from_secs(2) {
            std::thread::sleep(Duration::from_millis(1));
            is_flushed = (*context).ops.poll_cq.unwrap()(cq, 1, &mut ibv_wc::default()) == 1;
        }
        assert_eq!((ibv_destroy_qp(qp), ibv_destroy_cq(cq)), (0, 0));
        is_flushed
    }
}
