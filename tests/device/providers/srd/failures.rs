//! What SRD refuses, and how its requests fail.

use qpair::*;

use super::{End, ends, ends_with, ready};
use crate::support::*;

#[track_caller]
fn assert_unsupported<M>(refused: Result<(), Refused<M>>, words: &[&str]) {
    let refused = refused.unwrap_err();
    assert!(matches!(refused.reason(), PostError::Unsupported { .. }), "{refused}");
    assert_mentions(&refused, words);
}

fn anywhere() -> RemoteSlice {
    RemoteSlice::new(0x1000, 1 << 32, 0xbad, Access::READ | Access::WRITE).unwrap()
}

#[test]
fn a_missing_operation_is_refused_by_name() {
    needs!(Srd);
    let [mut a, mut b] = ends();
    let has = a.qp.rdma_operations();
    let to = &a.to_peer;
    assert_eq!(has.contains(Access::READ), facts().srd_reads());
    assert_eq!(has.contains(Access::WRITE), facts().srd_writes());
    if !facts().srd_reads() {
        let read = Request::read_from(a.rig.buffer(b"x"), anywhere(), to);
        assert_unsupported(a.qp.post(0, read), &["no RDMA read"]);
    }
    if !facts().srd_writes() {
        let write = Request::write_to(a.rig.buffer(b"x"), anywhere(), to);
        assert_unsupported(a.qp.post(0, write), &["no RDMA write"]);
    }
    // A simulated card with its default settings has writes, so there libefa is to blame.
    if !facts().srd_writes() && !facts().in_kernel && std::env::var("QPAIR_SIM_EFA_RDMA").is_err() {
        let write = Request::write_to_with_imm((), anywhere(), to, 0);
        assert_unsupported(a.qp.post(0, write), &["update rdma-core"]);
    }
    a.assert_reaches(&mut b);
}

#[test]
fn what_the_card_cannot_take_is_refused_before_the_call() {
    needs!(Srd);
    let [End { rig, mut qp, to_peer }, b] = ends_with(QpConfig::default().max_send_sge(2));
    let too_long = rig.buffer(&pattern(facts().port.max_msg_sz as usize + 1));
    let refused = qp.post_send_to(0, too_long, &to_peer).unwrap_err();
    assert!(matches!(refused.reason(), PostError::MessageTooLong { .. }), "{refused}");
    assert_eq!(qp.post_send_to(0, (), &b.to_peer).unwrap_err().reason(), &PostError::ForeignPd);
    if has(Need::SrdRead) {
        let list = SgList::new().with(rig.buffer(b"a")).with(rig.buffer(b"b"));
        let read = Request::read_from(list, anywhere(), &to_peer);
        assert_unsupported(qp.post(0, read), &["one piece"]);
        let short = anywhere().slice(..1).unwrap();
        let refused = qp.post(0, Request::read_from(rig.buffer(b"ab"), short, &to_peer));
        assert!(matches!(refused.unwrap_err().reason(), PostError::RemoteOutOfBounds { .. }));
    }
    if has(Need::SrdWrite) {
        let write = Request::write_to(b"bytes", anywhere(), &to_peer);
        assert_unsupported(qp.post(0, write), &["inline", "`Buffer`"]);
    }
    assert_eq!(qp.pending_sends(), 0);
}

#[test]
fn a_batch_that_the_provider_refuses_comes_back_whole() {
    needs!(Srd);
    let [mut a, _b] = ends();
    a.qp.fail().unwrap();
    let mut batch = a.qp.send_batch();
    for tag in 0..3 {
        batch.push(tag, Request::send_to(a.rig.buffer(b"x"), &a.to_peer)).unwrap();
    }
    let untaken = batch.submit().unwrap_err().into_inner();
    assert!(untaken.iter().map(|(tag, _)| *tag).eq(0..3));
    assert_eq!(a.qp.pending_sends(), 0);
}

#[test]
fn a_peer_s_failure_fails_one_request_and_not_the_queue_pair() {
    needs!(Srd);
    let [mut a, mut b] = ends();
    let impatient = Attrs::new().rnr_retry(RnrRetry::new(0).unwrap());
    let qp = a.rig.init::<Srd>(QpConfig::default()).into_rtr().unwrap();
    a.qp = qp.into_rts_with(impatient).unwrap();

    a.qp.post_send_to(0, b"no receive", &a.to_peer).unwrap();
    assert_eq!(status(&a.rig.next()), Status::RnrRetryExceeded);
    let stale = a.to_peer.to_qp(a.to_peer.qp_num(), QKey::new(1).unwrap()).unwrap();
    a.qp.post_send_to(0, b"wrong Q_Key", &stale).unwrap();
    assert_eq!(status(&a.rig.next()), Status::RemoteQpMissing);
    if has(Need::SrdRead) {
        a.qp.post(0, Request::read_from(a.rig.buffer(b"x"), anywhere(), &a.to_peer)).unwrap();
        // The status is `RemoteAccess`, or with an old libefa `General`.
        assert_mentions(&a.rig.next().result().unwrap_err(), &["key, range or right"]);
    }
    assert_eq!(a.qp.query_state().unwrap(), QpState::Rts);
    a.assert_reaches(&mut b);

    // So those failures are not blamed for a later flush.
    a.qp.post_recv(0, ()).unwrap();
    drop(a.qp);
    assert!(matches!(status(&a.rig.next()), Status::FlushRequested | Status::Discarded));
}

#[test]
fn a_target_without_an_address_handle_is_named_as_a_cause() {
    needs!(SrdRead);
    let ([mut a, _b], stranger) = (ends(), Rig::new());
    let target = ready(&stranger, QpConfig::default());
    let region = stranger.pd.expose(Allocation::new(8).unwrap(), Access::READ).unwrap();
    let to = a.qp.address_handle(&target.endpoint()).unwrap();
    let read = |a: &mut End| {
        a.qp.post(0, Request::read_from(a.rig.buffer(b"x"), region.remote(), &to)).unwrap();
        a.rig.next().result()
    };
    // A real card may know the address from another domain.
    if !facts().in_kernel {
        assert_mentions(&read(&mut a).unwrap_err(), &["must hold an address handle"]);
    }
    let _back = target.address_handle(&a.qp.endpoint()).unwrap();
    read(&mut a).unwrap();
}
