//! Writes whose immediate takes no receive.

use qpair::*;

use super::{End, ends, ready};
use crate::support::*;

const UNSOLICITED_WRITES: u32 = 1 << 4;

/// Where they are missing, it checks that they are refused by name.
fn has_unsolicited_writes() -> bool {
    if facts().srd.is_some_and(|caps| caps & UNSOLICITED_WRITES != 0) {
        return true;
    }
    let rig = Rig::new();
    let cq = rig.device.create_cq(64).unwrap();
    let made = rig.pd.create_qp::<Srd>(&rig.cq, QpConfig::default().unsolicited_writes(&cq));
    let error = made.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_mentions(&error, &["unsolicited writes", "rdma-core 52"]);
    false
}

/// Two ends that have them on, each with its CQ for them.
fn unsolicited_ends(capacity: u32) -> [(End, Cq); 2] {
    let [mut a, mut b] = ends().map(|mut end| {
        let cq = end.rig.device.create_cq(capacity).unwrap();
        end.qp = ready(&end.rig, QpConfig::default().unsolicited_writes(&cq));
        (end, cq)
    });
    a.0.to_peer = a.0.qp.address_handle(&b.0.qp.endpoint()).unwrap();
    b.0.to_peer = b.0.qp.address_handle(&a.0.qp.endpoint()).unwrap();
    [a, b]
}

fn write(from: &mut End, to: &Region<Exposed>, imm: u32) -> Result<Success, CompletionError> {
    let page = from.rig.buffer(b"page");
    from.qp.post(0, Request::write_to_with_imm(page, to.remote(), &from.to_peer, imm)).unwrap();
    from.rig.next().result()
}

#[test]
fn immediates_come_without_receives_lap_after_lap() {
    needs!(Srd);
    if !has_unsolicited_writes() {
        return;
    }
    let [(mut a, _), (b, mut immediates)] = unsolicited_ends(8);
    let source = a.exposed(b"abcd", Access::NONE);
    let target = b.exposed(b"....", Access::WRITE);
    let pages = [Page::new(0, 2, 2), Page::new(2, 0, 2)];
    for imm in 0..20 {
        let list = PageList::write_to(source.clone(), target.remote(), &pages, &a.to_peer);
        a.qp.post_pages(0, list.with_imm_on_each_page(imm)).unwrap();
        for _ in pages {
            let done = immediates.wait(PATIENCE).unwrap();
            assert_eq!(
                (done.kind(), done.tag(), done.qp_num()),
                (RequestKind::Recv, 0, b.qp.qp_num())
            );
            let page = done.result().unwrap();
            assert_eq!((page.imm(), page.byte_len(), page.is_write()), (Some(imm), 2, true));
        }
        assert_eq!(target.to_vec(), b"cdab");
        a.rig.succeed::<1>();
    }
}

#[test]
fn they_share_their_cq_with_nothing_that_owns_memory() {
    needs!(Srd);
    if !has_unsolicited_writes() {
        return;
    }
    let rig = Rig::new();
    let create = |cq: &Cq, config| rig.pd.create_qp::<Srd>(cq, config);
    let on = |cq: &Cq| QpConfig::default().unsolicited_writes(cq);
    let own = rig.device.create_cq(64).unwrap();
    let counting = rig.device.create_cq_with(CqConfig::new(64).count_posts()).unwrap();
    assert_mentions(&create(&own, on(&own)).unwrap_err(), &["a CQ of their own"]);
    assert_mentions(&create(&rig.cq, on(&counting)).unwrap_err(), &["a CQ of their own"]);
    assert_mentions(&create(&rig.cq, on(&own).recv_depth(4)).unwrap_err(), &["no receives"]);

    // One that could not be made leaves the CQ free for a fallback.
    create(&rig.cq, on(&own).max_inline(4000)).unwrap_err();
    drop(create(&rig.cq, QpConfig::default().recv_cq(&own)).unwrap());

    let refused = ready(&rig, on(&own)).post_recv(0, ()).unwrap_err();
    assert_mentions(&refused, &["`unsolicited_writes` takes no receives"]);

    let both = [(); 2].map(|()| create(&rig.cq, on(&own)).unwrap());
    assert_mentions(&create(&own, on(&rig.cq)).unwrap_err(), &["kept for unsolicited writes"]);
    drop(both);
    let receives_there = QpConfig::default().recv_cq(&own);
    assert_mentions(&create(&rig.cq, receives_there).unwrap_err(), &["kept for unsolicited"]);
}

#[test]
fn an_overrun_loses_no_request() {
    needs!(Srd);
    if !has_unsolicited_writes() || facts().in_kernel {
        return;
    }
    let [(mut a, _), (mut b, mut immediates)] = unsolicited_ends(8);
    let [target, back] = [&b, &a].map(|end| end.exposed(b"....", Access::WRITE));
    (0..100).for_each(|imm| _ = write(&mut a, &target, imm).unwrap());
    assert!(std::iter::from_fn(|| immediates.poll().unwrap()).count() < 100);
    write(&mut b, &back, 0).unwrap();
}

#[test]
fn those_of_a_dropped_queue_pair_do_not_pass_for_its_successors() {
    needs!(Srd);
    if !has_unsolicited_writes() {
        return;
    }
    let [(mut a, _), (mut b, mut immediates)] = unsolicited_ends(64);
    let target = b.exposed(b"....", Access::WRITE);
    let mut numbers = Vec::new();
    for life in 0..3 {
        numbers.push(b.qp.qp_num());
        write(&mut a, &target, life).unwrap();
        // A RESET leaves them in the CQ too.
        if life == 1 {
            drop(b.qp.into_reset().unwrap())
        } else {
            drop(b.qp)
        }
        b.qp = ready(&b.rig, QpConfig::default().unsolicited_writes(&immediates));
        assert!(!numbers.contains(&b.qp.qp_num()));
        a.to_peer = a.qp.address_handle(&b.qp.endpoint()).unwrap();
    }
    for (life, number) in (0..).zip(numbers) {
        let done = immediates.wait(PATIENCE).unwrap();
        assert_eq!((done.qp_num(), done.result().unwrap().imm()), (number, Some(life)));
    }

    let mut field = AnyQp::from(b.qp);
    field.recycle([&mut b.rig.cq, &mut immediates], PATIENCE).unwrap();
    let recycled = field.advance(|qp: Qp<Init, Srd>| qp.into_rtr()?.into_rts()).unwrap();
    a.to_peer = a.qp.address_handle(&recycled.endpoint()).unwrap();
    write(&mut a, &target, 3).unwrap();
    assert_eq!(immediates.wait(PATIENCE).unwrap().result().unwrap().imm(), Some(3));
}

#[test]
fn a_peer_that_has_them_off_is_named_as_the_cause() {
    needs!(Srd);
    if !has_unsolicited_writes() {
        return;
    }
    let [(mut a, _cq), (b, _)] = unsolicited_ends(8);
    let mut plain = ready(&b.rig, QpConfig::default());
    plain.post_recv(0, ()).unwrap();
    a.to_peer = a.qp.address_handle(&plain.endpoint()).unwrap();
    let target = b.exposed(b"....", Access::WRITE);
    assert_mentions(&write(&mut a, &target, 0).unwrap_err(), &["unsolicited writes"]);
}

#[test]
fn another_transport_refuses_them_by_name_and_leaves_the_cq_free() {
    let rig = Rig::new();
    let cq = rig.device.create_cq(64).unwrap();
    let made = rig.pd.create_qp::<Ud>(&rig.cq, QpConfig::default().unsolicited_writes(&cq));
    let error = made.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_mentions(&error, &["unsolicited writes", "SRD"]);
    rig.pd.create_qp::<Ud>(&cq, QpConfig::default()).unwrap();
}
