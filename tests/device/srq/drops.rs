//! Dropping the queue pairs of an SRQ.

use std::any::Any;
use std::cell::Cell;
use std::rc::Rc as Shared;
use std::time::Duration;

use qpair::*;

use super::{filled, served};
use crate::ownership::orders;
use crate::support::*;

#[test]
fn no_order_of_drops_costs_the_srq_a_slot() {
    needs!(Rc, Srq);
    const QP: usize = 0;
    const DEPTH: u32 = 16;
    let mut rig = Rig::new();
    // One SRQ serves every round, so what any round loses is missing in the end.
    let (mut srq, pool) = filled::<Rc>(&rig, DEPTH);
    for order in orders((0..4).collect()) {
        let [sends, receives] = [32, DEPTH].map(|size| rig.device.create_cq(size).unwrap());
        let config = QpConfig::default().srq(&srq).recv_cq(&receives);
        let server = rig.pd.create_qp::<Rc>(&sends, config.clone()).unwrap().into_init().unwrap();
        let (mut client, server) = connect(rig.init(QpConfig::default()), server);
        let mut parts: [Option<Box<dyn Any>>; 4] = [
            Some(Box::new(server)),
            Some(Box::new(receives)),
            Some(Box::new(sends)),
            Some(Box::new(config)),
        ];
        for &index in &order {
            if parts[QP].is_some() {
                (0..4).for_each(|tag| client.post_send(tag, b"unpolled").unwrap());
                rig.succeed::<4>();
            }
            parts[index] = None;
        }
        let arrived = 4 * (order.iter().position(|&index| index == QP).unwrap() + 1);
        assert_eq!(
            (pool.available(), srq.pending()),
            (arrived, DEPTH as usize - arrived),
            "{order:?}"
        );
        (0..arrived).for_each(|_| srq.post_recv(0, pool.take().unwrap()).unwrap());
    }
    assert_eq!(srq.close().unwrap().len(), DEPTH as usize);
}

#[test]
fn no_order_of_drops_keeps_a_dropped_srqs_buffers() {
    needs!(Rc, Srq);
    let mut rig = Rig::new();
    for order in orders((0..3).collect()) {
        let ((srq, pool), cq) = (filled::<Rc>(&rig, 8), rig.device.create_cq(8).unwrap());
        let (mut client, server) = served(&rig, &srq, &cq);
        let mut parts: [Option<Box<dyn Any>>; 3] =
            [Some(Box::new(server)), Some(Box::new(cq)), Some(Box::new(srq))];
        for &index in &order {
            if parts[0].is_some() {
                client.post_send(0, b"unpolled").unwrap();
                rig.succeed::<1>();
            }
            parts[index] = None;
        }
        // The server's sends complete on the rig's CQ, whose poller may have a part in its end.
        assert!(rig.cq.poll().unwrap().is_none());
        assert_eq!(pool.available(), 8, "{order:?}");
    }
}

#[test]
fn a_successor_fits_in_an_exactly_sized_cq_once_that_is_polled_empty() {
    needs!(Rc, Srq);
    let mut far = Rig::new();
    let mut rig = Rig {
        cq: far.device.create_cq(32 + 8).unwrap(),
        pd: far.pd.clone(),
        device: far.device.clone(),
    };
    let (mut srq, _pool) = filled::<Rc>(&rig, 8);
    // The predecessors wait in vain for their last event, and so still exist.
    let _no_event = interpose::fail("ibv_get_async_event", libc::EAGAIN);
    for _ in 0..10 {
        let server = rig.init::<Rc>(QpConfig::default().srq(&srq));
        let (mut client, server) = connect(far.init(QpConfig::default()), server);
        client.post_send(9, b"last words").unwrap();
        far.succeed::<1>();
        drop(server);
        srq.post_recv(0, rig.next().into_buffer().unwrap()).unwrap();
        assert!(rig.cq.poll().unwrap().is_none());
    }
}

#[test]
fn one_call_does_only_a_part_of_what_many_drops_have_left() {
    needs!(Rc, Srq);
    const COUNT: usize = 220;
    let mut rig = Rig::new();
    let (srq, _pool) = filled::<Rc>(&rig, 1);
    let config = QpConfig::default().send_depth(1).srq(&srq);
    let receiving = || {
        let qp = rig.init::<Rc>(config.clone());
        let itself = qp.endpoint();
        qp.into_rtr(&itself).unwrap()
    };
    drop((0..COUNT).map(|_| receiving()).collect::<Vec<_>>());

    let (destroys, event_reads) = (Shared::new(Cell::new(0)), Shared::new(Cell::new(0)));
    let counts = (destroys.clone(), event_reads.clone());
    let _spy = interpose::on_call(move |name| {
        if name == "ibv_destroy_qp" {
            // As slow as an HCA's firmware. A slower machine only does fewer in each call.
            std::thread::sleep(Duration::from_micros(500));
            counts.0.set(counts.0.get() + 1);
        }
        counts.1.set(counts.1.get() + usize::from(name == "ibv_get_async_event"));
        None
    });
    let (mut left, start) = (COUNT, std::time::Instant::now());
    while left > 0 {
        assert!(rig.cq.poll().unwrap().is_none() && start.elapsed() < PATIENCE);
        let (destroyed, read) = (destroys.take(), event_reads.take());
        // A call that the machine holds up reads a share of the events up to three times.
        assert!(destroyed <= 3 && read <= 195, "one poll destroyed {destroyed} and read {read}");
        left -= destroyed;
    }
}

#[test]
fn the_last_of_a_queue_pair_and_its_cq_to_go_has_it_destroyed() {
    needs!(Rc, Srq);
    let rig = Rig::new();
    let (srq, _pool) = filled::<Rc>(&rig, 1);
    for order in orders(vec![0, 1]) {
        let cq = rig.device.create_cq(64).unwrap();
        // It keeps the CQ itself alive, so that only the poller's end can do this.
        let _handle = cq.handle();
        let qp = rig.pd.create_qp::<Rc>(&cq, QpConfig::default().srq(&srq)).unwrap();
        let qp = qp.into_init().unwrap();
        let itself = qp.endpoint();
        let mut parts: [Option<Box<dyn Any>>; 2] =
            [Some(Box::new(qp.into_rtr(&itself).unwrap())), Some(Box::new(cq))];
        let (_spy, calls) = interpose::record();
        order.iter().for_each(|&index| parts[index] = None);
        assert!(calls.borrow().contains(&"ibv_destroy_qp"), "{order:?}");
    }
}
