//! Handles that the program made with C's calls, on the library's own `ffi` types.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use qpair::ffi::*;
use qpair::*;

use crate::support::*;

unsafe extern "C" {
    fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
    fn ibv_create_cq(
        context: *mut ibv_context,
        entries: c_int,
        id: *mut c_void,
        channel: *mut ibv_comp_channel,
        vector: c_int,
    ) -> *mut ibv_cq;
    fn ibv_create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp;
}

fn carries_traffic<T: Link>() {
    let device = Device::open_default().unwrap();
    // SAFETY: each handle is made here on a live parent, and handed over once.
    let (mut rig, adopted) = unsafe {
        let pd = Pd::from_raw(&device, ibv_alloc_pd(device.as_raw())).unwrap();
        let cq = ibv_create_cq(device.as_raw(), 255, null_mut(), null_mut(), 0);
        let rig = Rig { pd, cq: Cq::from_raw(&device, cq).unwrap(), device };
        let qp_type = match T::KIND {
            TransportKind::Rc => IBV_QPT_RC,
            TransportKind::Uc => IBV_QPT_UC,
            _ => IBV_QPT_UD,
        };
        let cap = ibv_qp_cap {
            max_send_wr: 32,
            max_recv_wr: 32,
            max_send_sge: 1,
            max_recv_sge: 2,
            max_inline_data: 0,
        };
        let mut attr =
            ibv_qp_init_attr { send_cq: cq, recv_cq: cq, cap, qp_type, ..Default::default() };
        let qp = ibv_create_qp(rig.pd.as_raw(), &mut attr);

        let adopt = |pd: &Pd, config, qp| AnyQp::<T>::from_raw(pd, &rig.cq, config, qp);
        let usual = QpConfig::default;
        let other_pd = rig.device.alloc_pd().unwrap();
        assert_mentions(&adopt(&rig.pd, usual(), null_mut()).unwrap_err(), &["null"]);
        assert_mentions(&adopt(&other_pd, usual(), qp).unwrap_err(), &["another PD"]);
        assert_mentions(&adopt(&rig.pd, usual().send_depth(200), qp).unwrap_err(), &["send_depth"]);
        let adopted = adopt(&rig.pd, usual(), qp).unwrap();
        (rig, adopted)
    };
    let theirs = adopted.downcast::<Reset>().unwrap().into_init().unwrap();
    let (mut theirs, mut ours) = connect(theirs, rig.init(QpConfig::default()));
    rig.assert_delivers(&mut theirs, &mut ours);
    rig.assert_delivers(&mut ours, &mut theirs);

    let (_spy, calls) = interpose::record();
    drop((theirs, ours, rig));
    assert_eq!(calls.borrow().iter().filter(|call| **call == "ibv_destroy_qp").count(), 2);
    assert_eq!(calls.borrow().last(), Some(&"ibv_close_device"));
}

#[test]
fn a_domain_a_cq_and_a_queue_pair_are_taken_over_and_a_refusal_leaves_them_alone() {
    for_each_transport!(carries_traffic());
}

#[test]
fn a_queue_pair_that_only_sends_is_taken_over() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let cap = ibv_qp_cap { max_send_wr: 32, max_send_sge: 1, ..Default::default() };
    let cq = rig.cq.as_raw();
    let mut attr = ibv_qp_init_attr {
        send_cq: cq,
        recv_cq: cq,
        cap,
        qp_type: IBV_QPT_RC,
        ..Default::default()
    };
    // SAFETY: it is made here on live parents, and handed over once.
    let adopted = unsafe {
        let qp = ibv_create_qp(rig.pd.as_raw(), &mut attr);
        AnyQp::<Rc>::from_raw(&rig.pd, &rig.cq, QpConfig::default().recv_depth(0), qp)
    };
    let theirs = adopted.unwrap().downcast::<Reset>().unwrap().into_init().unwrap();
    let (mut theirs, mut ours) = connect(theirs, rig.init(QpConfig::default()));
    assert_eq!(*theirs.post_recv(0, ()).unwrap_err().reason(), PostError::NoReceiveQueue);
    rig.assert_delivers(&mut theirs, &mut ours);
}
