//! Feature `rdma-sys`: handles go both ways.

use std::ffi::CStr;
use std::mem::zeroed;
use std::ptr::null_mut;

use qpair::*;
use rdma_sys::*;

use crate::support::*;

#[test]
fn a_program_on_rdma_sys_hands_over_its_handles_and_borrows_ours() {
    needs!(Rc);
    let default = Device::open_default().unwrap();
    // SAFETY: each handle is made here, handed over once, and afterwards only read.
    unsafe {
        let list = ibv_get_device_list(null_mut());
        let is_default = |&entry: &*mut ibv_device| {
            CStr::from_ptr(ibv_get_device_name(entry)).to_str() == Ok(default.name())
        };
        let mut entries = (0..).map(|index| *list.add(index)).take_while(|entry| !entry.is_null());
        let context = ibv_open_device(entries.find(is_default).unwrap());
        ibv_free_device_list(list);
        let pd = ibv_alloc_pd(context);
        let cq = ibv_create_cq(context, 255, null_mut(), null_mut(), 0);
        let cap = ibv_qp_cap {
            max_send_wr: 32,
            max_recv_wr: 32,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let mut init = ibv_qp_init_attr {
            send_cq: cq,
            recv_cq: cq,
            cap,
            qp_type: ibv_qp_type::IBV_QPT_RC,
            ..zeroed()
        };
        let qp = ibv_create_qp(pd, &mut init);
        let mut attr: ibv_qp_attr = zeroed();
        (attr.qp_state, attr.port_num) = (ibv_qp_state::IBV_QPS_INIT, default.port());
        let mask = ibv_qp_attr_mask::IBV_QP_STATE | ibv_qp_attr_mask::IBV_QP_PORT;
        let mask =
            mask | ibv_qp_attr_mask::IBV_QP_PKEY_INDEX | ibv_qp_attr_mask::IBV_QP_ACCESS_FLAGS;
        assert_eq!(ibv_modify_qp(qp, &mut attr, mask.0 as i32), 0);

        let device = Device::from_rdma_sys(context).unwrap();
        let mut rig = Rig {
            pd: Pd::from_rdma_sys(&device, pd).unwrap(),
            cq: Cq::from_rdma_sys(&device, cq).unwrap(),
            device,
        };
        // A refusal leaves the handle with its owner.
        assert!(AnyQp::<Ud>::from_rdma_sys(&rig.pd, &rig.cq, QpConfig::default(), qp).is_err());
        assert!(
            AnyQp::<Rc>::from_rdma_sys(&rig.pd, &rig.cq, QpConfig::default().send_depth(100), qp)
                .is_err()
        );
        let adopted =
            AnyQp::<Rc>::from_rdma_sys(&rig.pd, &rig.cq, QpConfig::default(), qp).unwrap();
        let AnyQp::Init(theirs) = adopted else { panic!("it was left in INIT, not {adopted:?}") };
        let (mut theirs, mut ours) = connect(theirs, rig.init(QpConfig::default()));
        rig.assert_delivers(&mut theirs, &mut ours);
        rig.assert_delivers(&mut ours, &mut theirs);

        assert_eq!(
            (rig.device.as_rdma_sys(), rig.pd.as_rdma_sys(), rig.cq.as_rdma_sys()),
            (context, pd, cq)
        );
        assert_eq!(
            ibv_query_qp(
                ours.as_rdma_sys(),
                &mut attr,
                ibv_qp_attr_mask::IBV_QP_STATE.0 as i32,
                &mut init
            ),
            0
        );
        assert_eq!((attr.qp_state, (*ours.as_rdma_sys()).pd), (ibv_qp_state::IBV_QPS_RTS, pd));

        let (_spy, calls) = interpose::record();
        drop((theirs, ours, rig));
        assert_eq!(calls.borrow().iter().filter(|call| **call == "ibv_destroy_qp").count(), 2);
        assert_eq!(calls.borrow().last(), Some(&"ibv_close_device"));
    }
}
