//! Making an SRD queue pair, and its steps.

use qpair::*;

use super::{ends, ready};
use crate::support::*;

#[test]
fn another_device_refuses_srd_by_name() {
    let rig = Rig::new();
    match rig.pd.create_qp::<Srd>(&rig.cq, QpConfig::default()) {
        Ok(_) => assert!(facts().srd.is_some()),
        Err(error) => {
            assert_eq!((error.kind(), facts().srd), (ErrorKind::Unsupported, None), "{error}");
            assert_mentions(&error, &["SRD", "EFA", rig.device.name()]);
        }
    }
}

#[test]
fn a_raw_queue_pair_is_refused_by_name() {
    needs!(Srd);
    let rig = Rig::new();
    let error = rig.pd.create_raw_qp::<Srd>(&rig.cq, QpConfig::default()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_mentions(&error, &["raw", "create_qp"]);
}

#[test]
fn every_step_is_confirmed_and_the_queue_pair_can_be_used_again() {
    needs!(Srd);
    let [mut a, mut b] = ends();
    let qkey = QKey::new(0x5d).unwrap();
    a.assert_reaches(&mut b);
    let mut paused = b.qp.into_sqd().unwrap();
    paused.wait_drained(PATIENCE).unwrap();
    let stopped = paused.into_rts().unwrap().into_error().unwrap();
    let init = stopped.into_reset().unwrap().into_init_with(Attrs::new().qkey(qkey)).unwrap();
    let retries = Attrs::new().rnr_retry(RnrRetry::new(3).unwrap());
    b.qp = init.into_rtr().unwrap().into_rts_with(retries).unwrap();

    let findings = b.qp.audit().unwrap();
    for name in ["qkey", "rnr_retry"] {
        let finding = findings.iter().find(|finding| finding.attribute == name).unwrap();
        assert_eq!(finding.verdict, Verdict::Same, "{finding}");
    }
    a.to_peer = a.qp.address_handle(&b.qp.endpoint()).unwrap();
    a.assert_reaches(&mut b);
    b.assert_reaches(&mut a);
}

#[test]
fn a_step_that_the_driver_ignores_gives_no_new_type() {
    needs!(Srd);
    let qp = Rig::new().init::<Srd>(QpConfig::default());
    let _deaf = interpose::on_modify(|_, _, _| 0);
    let failed = qp.into_rtr().unwrap_err();
    assert_eq!((failed.cause(), failed.state()), (Cause::SilentlyIgnored, QpState::Init));
}

#[test]
fn an_endpoint_travels_as_text_and_fits_only_srd() {
    needs!(Srd);
    let rig = Rig::new();
    let srd = ready(&rig, QpConfig::default());
    let ud = rig.datagram(QpConfig::default());
    let endpoint: Endpoint = srd.endpoint().to_string().parse().unwrap();
    assert_eq!((endpoint, endpoint.transport()), (srd.endpoint(), TransportKind::Srd));
    assert_eq!(endpoint.to_bytes()[5], 4);
    for refused in [ud.address_handle(&endpoint), srd.address_handle(&ud.endpoint())] {
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::IncompatiblePeer);
    }
}

#[test]
fn dropping_a_busy_queue_pair_returns_every_buffer() {
    needs!(Srd);
    let [mut a, _no_receives] = ends();
    let pool = a.rig.pd.alloc_pool(16, 8).unwrap();
    for tag in 0..8 {
        a.qp.post_send_to(tag, pool.take().unwrap(), &a.to_peer).unwrap();
        a.qp.post_recv(8 + tag, pool.take().unwrap()).unwrap();
    }
    drop((a.qp, a.to_peer));
    for (tag, done) in (0..).zip(a.rig.take::<16>()) {
        assert!(done.tag() == tag && status(&done).is_flush(), "{done:?}");
    }
    assert_eq!(pool.available(), 16);
}

#[test]
fn a_drop_does_not_wait_for_a_cq_on_which_it_has_nothing() {
    needs!(Srd);
    let [mut a, _no_receives] = ends();
    let mut other = a.rig.device.create_cq(128).unwrap();
    let config = || QpConfig::default().recv_cq(&other);
    let (mut sends, mut receives) = (ready(&a.rig, config()), ready(&a.rig, config()));
    sends.post_send_to(1, a.rig.buffer(b"stuck"), &a.to_peer).unwrap();
    drop(sends);
    assert_eq!(a.rig.next().tag(), 1);
    receives.post_recv(2, a.rig.buffer(b"empty")).unwrap();
    drop(receives);
    assert_eq!(other.wait(PATIENCE).unwrap().tag(), 2);
}
