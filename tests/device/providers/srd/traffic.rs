//! Sends, writes and reads on SRD.

use qpair::*;

use super::{End, ends, ends_with};
use crate::providers::results;
use crate::support::*;

#[test]
fn every_form_of_send_arrives() {
    needs!(Srd);
    let [mut a, mut b] = ends_with(QpConfig::default().max_send_sge(2));
    let longest = pattern(facts().port.max_msg_sz as usize);
    let to = &a.to_peer;
    (0..4).for_each(|tag| b.qp.post_recv(tag, b.rig.pd.alloc(1 << 16).unwrap()).unwrap());
    let list = SgList::new().with(a.rig.buffer(b"two ")).with(a.rig.buffer(b"pieces"));
    let mut batch = a.qp.send_batch();
    batch.push(0, Request::send_to_with_imm((), to, 0)).unwrap();
    batch.push(1, Request::send_to_with_imm(b"inline", to, 1).unsignaled()).unwrap();
    batch.push(2, Request::send_to_with_imm(list, to, 2).solicited()).unwrap();
    batch.push(3, Request::send_to(a.rig.buffer(&longest), to)).unwrap();
    batch.submit().unwrap();
    a.rig.succeed::<4>();

    let expected: [&[u8]; 4] = [b"", b"inline", b"two pieces", &longest];
    let mut seen = b.rig.succeed::<4>().map(|done| {
        let message = done.result().unwrap();
        let which = message.imm().unwrap_or(3) as usize;
        assert_eq!((bytes(&done), message.is_write()), (expected[which], false));
        which
    });
    seen.sort();
    assert_eq!(seen, [0, 1, 2, 3]);
}

#[test]
fn a_write_with_an_immediate_uses_up_one_receive_and_leaves_its_buffer_empty() {
    needs!(SrdWrite);
    let [mut a, mut b] = ends();
    // Its length needs more than the 16 bits that a send's has.
    let data = pattern(100_000);
    let target = b.exposed(&vec![0; data.len()], Access::WRITE);
    b.qp.post_recv(1, b.rig.buffer(b"old")).unwrap();
    b.qp.post_recv(2, b.rig.pd.alloc(8).unwrap()).unwrap();
    let write =
        Request::write_to_with_imm(a.rig.buffer(&data), target.remote(), &a.to_peer, 0xc0de);
    a.qp.post(3, write).unwrap();
    assert_eq!(a.rig.succeed::<1>()[0].kind(), RequestKind::Write);

    let [done] = b.rig.succeed();
    let told = done.result().unwrap();
    assert_eq!((told.imm(), told.is_write(), told.byte_len()), (Some(0xc0de), true, data.len()));
    assert_eq!((done.tag(), bytes(&done), b.qp.pending_receives()), (1, &[][..], 1));
    assert!(target.to_vec() == data);

    a.qp.post(4, Request::write_to(a.rig.buffer(b"silent"), target.remote(), &a.to_peer)).unwrap();
    a.rig.succeed::<1>();
    b.rig.assert_quiet();
    assert_eq!(&target.to_vec()[..6], b"silent");
}

/// libefa would not show the card a receive without elements, and the card refuses such a write.
#[test]
fn requests_without_memory_work_lap_after_lap() {
    needs!(Srd);
    let [mut a, mut b] = ends_with(QpConfig::default().recv_depth(2));
    let target = has(Need::SrdWrite).then(|| b.exposed(&[0; 8], Access::WRITE));
    for imm in 0..100 {
        b.qp.post_recv(imm.into(), ()).unwrap();
        let request = match target.as_ref().filter(|_| imm % 2 == 0) {
            Some(target) => Request::write_to_with_imm((), target.remote(), &a.to_peer, imm),
            None => Request::send_to_with_imm((), &a.to_peer, imm),
        };
        a.qp.post(0, request).unwrap();
        a.rig.succeed::<1>();
        let [done] = b.rig.succeed();
        assert_eq!((done.tag(), done.result().unwrap().imm()), (imm.into(), Some(imm)));
    }
}

#[test]
fn results_out_of_order_each_bring_their_own_memory() {
    needs!(SrdRead);
    const READS: usize = 2000;
    let [End { mut rig, mut qp, to_peer }, b] = ends_with(QpConfig::default().send_depth(24));
    let data = pattern(READS * 8);
    let source = b.exposed(&data, Access::READ);
    let pool = rig.pd.alloc_pool(24, 8).unwrap();
    let mut order = Vec::new();
    let mut posted = 0;
    while order.len() < READS {
        let mut batch = qp.send_batch();
        while let Some(buffer) = pool.take().filter(|_| posted < READS) {
            let remote = source.remote().slice(posted as u64 * 8..).unwrap();
            batch.push(posted as u64, Request::read_from(buffer, remote, &to_peer)).unwrap();
            posted += 1;
        }
        batch.submit().unwrap();
        let done = rig.next();
        done.result().unwrap();
        assert_eq!(bytes(&done), &data[done.tag() as usize * 8..][..8]);
        order.push(done.tag());
    }
    assert!(facts().in_kernel || !order.is_sorted(), "the simulated card must reorder");
    order.sort();
    assert!(order.into_iter().eq(0..READS as u64));
}

#[test]
fn a_request_that_waits_holds_up_no_other() {
    needs!(Srd);
    let config = QpConfig::default().send_depth(4);
    let ([mut a, mut b], [_, mut slow]) = (ends_with(config), ends());
    let to_slow = a.qp.address_handle(&slow.qp.endpoint()).unwrap();
    a.qp.post_send_to(9, a.rig.buffer(b"patient"), &to_slow).unwrap();
    drop(to_slow);
    (0..20).for_each(|_| a.assert_reaches(&mut b));
    assert_eq!(a.qp.pending_sends(), 1);

    slow.qp.post_recv(0, slow.rig.pd.alloc(8).unwrap()).unwrap();
    a.qp.wait_for_sends(&mut a.rig.cq, PATIENCE).unwrap();
    assert_eq!(results(&mut a.rig.cq, 1)[0].tag(), 9);
    assert_eq!(bytes(&slow.rig.next()), b"patient");
}
