//! The costs that need no profiler.

use qpair::*;

use crate::heap;
use crate::support::*;

#[test]
fn no_request_allocates() {
    needs!(Rc);
    let mut rig = Rig::new();
    let config = QpConfig::default().max_send_sge(2);
    let ((mut a, mut b), mut ud) =
        (rig.pair_with::<Rc>(config.clone(), config), rig.datagram(QpConfig::default()));
    let mut srq = rig.pd.create_srq::<Rc>(SrqConfig::new(4)).unwrap();
    let (mut c, _d) = rig.pair_with::<Rc>(QpConfig::default(), QpConfig::default().srq(&srq));
    let (pool, region, to) = (
        rig.pd.alloc_pool(32, 8).unwrap(),
        rig.exposed(64),
        ud.address_handle(&ud.endpoint()).unwrap(),
    );
    let mut list = Some(SgList::new().with(pool.take().unwrap()).with(region.slice(..8).unwrap()));
    let take = || pool.take().unwrap();

    let mut round = || {
        let mut receives = b.recv_batch();
        receives.push(0, take()).unwrap();
        receives.submit().unwrap();
        a.post_send(0, take()).unwrap();
        let mut sends = a.send_batch();
        sends.push(0, Request::write(list.take().unwrap(), region.remote())).unwrap();
        sends.push(0, Request::read(region.slice(32..).unwrap(), region.remote())).unwrap();
        sends.push(0, Request::fetch_add(take(), region.remote(), 1)).unwrap();
        sends.submit().unwrap();
        assert!(a.post_send(0, &[0; 100]).is_err());
        ud.post_recv(0, take()).unwrap();
        ud.post_send_to(0, b"inline", &to).unwrap();
        srq.post_recv(0, take()).unwrap();
        c.post_send(0, take()).unwrap();
        for _ in 0..9 {
            let done = rig.cq.wait(PATIENCE).unwrap();
            done.result().unwrap();
            if let Memory::List(back) = done.into_memory() {
                list = Some(back);
            }
        }
    };
    round();
    let before = heap::allocations();
    (0..100).for_each(|_| round());
    assert_eq!(heap::allocations(), before);
}

#[test]
fn a_slot_takes_80_bytes() {
    needs!(Rc);
    // All queues of a process share a table, which grows by what other tests have in it.
    if !process::is_rerun() {
        return process::rerun(|alone| alone);
    }
    let bytes_at = |depth| {
        let (mut rig, before) = (Rig::with_capacity(4096), heap::live_bytes());
        let _qp = rig.init::<Rc>(QpConfig::default().send_depth(depth).recv_depth(depth));
        rig.cq.poll().unwrap();
        heap::live_bytes() - before
    };
    // The first queue pair pays for that table.
    bytes_at(1);
    assert_eq!(bytes_at(1024) - bytes_at(512), 2 * 512 * 80);
}

#[test]
fn reset_to_rts_is_three_modifies_and_three_queries() {
    needs!(Rc);
    let rig = Rig::new();
    let qp = rig.pd.create_qp::<Rc>(&rig.cq, QpConfig::default()).unwrap();
    let (_spy, calls) = interpose::record();
    let qp = qp.into_init().unwrap();
    let itself = qp.endpoint();
    let _qp = ready(qp, &itself);
    let on_the_qp: Vec<_> =
        calls.borrow().iter().copied().filter(|call| call.ends_with("_qp")).collect();
    assert_eq!(on_the_qp, ["ibv_modify_qp", "ibv_query_qp"].repeat(3));
}
