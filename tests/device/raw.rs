//! Raw queue pairs, beside managed ones.

use std::cell::Cell;
use std::rc::Rc as Shared;

use qpair::ffi::*;
use qpair::*;

use crate::support::*;

fn raw_loopback(pd: &Pd, cq: impl AsRef<CqHandle>) -> Qp<Rts, Rc, Raw> {
    let qp = pd.create_raw_qp::<Rc>(&cq, QpConfig::default()).unwrap().into_init().unwrap();
    let itself = qp.endpoint();
    ready(qp, &itself)
}

fn post_empty_write(qp: &mut Qp<Rts, Rc, Raw>, wr_id: u64) {
    let mut wr = ibv_send_wr {
        wr_id,
        opcode: IBV_WR_RDMA_WRITE,
        send_flags: IBV_SEND_SIGNALED,
        ..Default::default()
    };
    // SAFETY: the request names no memory, and the queue has room.
    unsafe { qp.post_send_raw(&mut wr) }.unwrap();
}

fn poll_raw(cq: &mut Cq, count: usize) -> Vec<ibv_wc> {
    let mut all = Vec::new();
    let start = std::time::Instant::now();
    while all.len() < count {
        all.extend_from_slice(cq.poll_raw().unwrap());
        assert!(start.elapsed() < PATIENCE);
    }
    all
}

#[test]
fn raw_requests_and_completions_pass_as_they_are() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let mut qp = raw_loopback(&rig.pd, &rig.cq);
    let region = rig.exposed(16);
    region.write(0, b"raw").unwrap();
    let [mut from, mut to] =
        [0..3, 8..16].map(|range| region.slice(range).unwrap().to_sge().unwrap());
    let mut receive =
        ibv_recv_wr { wr_id: u64::MAX, sg_list: &mut to, num_sge: 1, ..Default::default() };
    let mut send =
        ibv_send_wr { sg_list: &mut from, num_sge: 1, opcode: IBV_WR_SEND, ..Default::default() };
    // SAFETY: the region outlives both requests.
    unsafe {
        qp.post_recv_raw(&mut receive).unwrap();
        qp.post_send_raw(&mut send).unwrap();
    }
    let wc = poll_raw(&mut rig.cq, 1)[0];
    assert_eq!((wc.wr_id, wc.status, wc.byte_len), (u64::MAX, IBV_WC_SUCCESS, 3));
    assert_eq!(region.to_vec()[8..11], *b"raw");
}

/// The `wr_id` of the last request that `post` makes.
fn spy_on_id(post: impl FnOnce()) -> u64 {
    let id = Shared::new(Cell::new(0));
    let of_send = id.clone();
    let of_receive = id.clone();
    let _spy = interpose::on_post_send(move |list| {
        of_send.set(list[0].wr_id);
        interpose::Posting::Take
    })
    .and(interpose::on_post_recv(move |list| {
        of_receive.set(list[0].wr_id);
        interpose::Posting::Take
    }));
    post();
    id.get()
}

#[test]
fn a_raw_wr_id_cannot_pass_for_a_managed_request() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let ((mut a, mut b), mut raw) = (rig.pair(), raw_loopback(&rig.pd, &rig.cq));
    let id = spy_on_id(|| b.post_recv(1, rig.pd.alloc(8).unwrap()).unwrap());

    post_empty_write(&mut raw, id);
    let forged = rig.next();
    assert_eq!((forged.kind(), forged.tag(), b.pending_receives()), (RequestKind::Raw, id, 1));

    // Polling for raw completions keeps the others for `poll`.
    a.post_send(2, b"real").unwrap();
    std::thread::sleep(BRIEFLY);
    post_empty_write(&mut raw, id);
    assert_eq!(poll_raw(&mut rig.cq, 1)[0].qp_num, raw.qp_num());
    assert_eq!(bytes(&rig.succeed::<2>()[0]), b"real");
}

#[test]
fn a_raw_wr_id_cannot_finish_or_settle_a_send() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let ((mut a, _deaf), mut raw) = (rig.pair(), raw_loopback(&rig.pd, &rig.cq));
    let oldest = spy_on_id(|| a.post(1, Request::send(()).unsignaled()).unwrap());
    let next = spy_on_id(|| a.post_send(2, rig.buffer(b"x")).unwrap());
    for id in [next, oldest] {
        post_empty_write(&mut raw, id);
        let [forged] = rig.succeed();
        assert_eq!((forged.kind(), forged.tag(), a.pending_sends()), (RequestKind::Raw, id, 2));
    }
}

#[test]
fn the_first_raw_queue_pair_of_a_cq_may_come_during_a_poll() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let (mut a, _deaf) = rig.pair();
    let id = spy_on_id(|| a.post_send(1, rig.buffer(b"x")).unwrap());
    rig.assert_quiet();

    let pd = rig.pd.clone();
    let cq = rig.cq.handle();
    let _race = during_next_poll(move || {
        let mut raw = raw_loopback(&pd, &cq);
        post_empty_write(&mut raw, id);
        raw
    });
    let [forged] = rig.succeed();
    assert_eq!((forged.kind(), forged.tag(), a.pending_sends()), (RequestKind::Raw, id, 1));
}

/// Only on an adopted CQ can a stranger have the number of an open ring, so a hook gives it that.
#[test]
fn a_raw_wr_id_cannot_pass_for_a_ring_that_the_poller_has_yet_to_open() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let known = rig.init::<Rc>(QpConfig::default());
    rig.assert_quiet();

    let pd = rig.pd.clone();
    let cq = rig.cq.handle();
    let _race = during_next_poll(move || {
        let mut raw = raw_loopback(&pd, &cq);
        let mut qp = pd.create_qp::<Rc>(&cq, QpConfig::default()).unwrap().into_init().unwrap();
        let id = spy_on_id(|| qp.post_recv(99, ()).unwrap());
        [1, 2, id].into_iter().for_each(|id| post_empty_write(&mut raw, id));
        (raw, qp)
    });
    let number = known.qp_num();
    let _renumber = interpose::on_poll(move |fetched| {
        fetched.iter_mut().filter(|wc| wc.wr_id > 2).for_each(|wc| wc.qp_num = number)
    });
    assert_eq!(rig.succeed::<2>().map(|done| done.tag()), [1, 2]);
    rig.assert_quiet();
}

#[test]
fn raw_completions_outlast_a_wait_for_managed_sends() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let ((mut a, _b), mut raw, region) =
        (rig.pair(), raw_loopback(&rig.pd, &rig.cq), rig.exposed(8));
    let mut wait_behind = |rig: &mut Rig, raw_id| {
        post_empty_write(&mut raw, raw_id);
        std::thread::sleep(4 * BRIEFLY);
        a.post_write(1, b"x", region.remote()).unwrap();
        a.wait_for_sends(&mut rig.cq, PATIENCE).unwrap();
    };
    wait_behind(&mut rig, 7);
    assert_eq!(poll_raw(&mut rig.cq, 1)[0].wr_id, 7);
    wait_behind(&mut rig, 8);
    assert_eq!(rig.succeed::<3>().map(|done| done.tag()), [1, 1, 8]);
}

#[test]
fn a_raw_completion_is_found_behind_many_others() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let (mut a, _b) = rig.pair_with::<Rc>(QpConfig::default().send_depth(100), QpConfig::default());
    let mut raw = raw_loopback(&rig.pd, &rig.cq);
    let region = rig.exposed(8);
    (0..100).for_each(|tag| a.post_write(tag, (), region.remote()).unwrap());
    std::thread::sleep(4 * BRIEFLY);
    post_empty_write(&mut raw, 7);
    std::thread::sleep(4 * BRIEFLY);
    assert_eq!(rig.cq.poll_raw().unwrap().len(), 1);
    rig.succeed::<100>();
}

#[test]
fn a_raw_queue_pair_cannot_use_an_srq() {
    needs!(Rc, Srq, Verbs);
    let rig = Rig::new();
    let srq = rig.pd.create_srq::<Rc>(SrqConfig::new(1)).unwrap();
    assert_mentions(
        &rig.pd.create_raw_qp::<Rc>(&rig.cq, QpConfig::default().srq(&srq)).unwrap_err(),
        &["SRQ"],
    );
}
