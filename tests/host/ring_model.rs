//! The slot ring's own source under loom, which tries every interleaving and memory ordering.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use loom::sync::atomic::AtomicUsize;
use loom::thread;
use slots::{Position, Ring};

mod cell {
    pub use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::AtomicU8;
}

#[allow(dead_code, missing_debug_implementations)]
#[path = "../../src/ring/slots.rs"]
mod slots;

const STATE: u8 = 1;

fn post(at: &mut Position<Box<usize>>, value: usize) {
    // SAFETY: each test keeps its ring alive, and has one poster.
    unsafe {
        while at.state() != 0 {
            thread::yield_now();
        }
        at.put(STATE, |place| place.write(Box::new(value)));
        at.advance(*at);
    }
}

fn take(at: Position<Box<usize>>) -> usize {
    // SAFETY: each test keeps its ring alive, and names each slot to one poller.
    unsafe {
        while at.state() == 0 {
            thread::yield_now();
        }
        *at.take()
    }
}

#[test]
fn values_cross_once_and_in_order_while_slots_are_reused() {
    loom::model(|| {
        let ring = Arc::new(Ring::new(2));
        let shared = ring.clone();
        let poster = thread::spawn(move || {
            let mut at = shared.start(7);
            (0..4).for_each(|value| post(&mut at, value));
            assert!(shared.occupied_before(at) <= 2);
        });
        let mut at = ring.start(7);
        for value in 0..4 {
            assert_eq!((at.id() >> 32, take(at)), (7, value));
            // SAFETY: the ring is alive.
            at = unsafe { at.next() };
        }
        poster.join().unwrap();
        assert_eq!(ring.occupied(), 0);
    });
}

#[test]
fn a_refused_post_is_taken_back_beside_a_running_poller() {
    loom::model(|| {
        let (ring, completed) = (Arc::new(Ring::new(2)), Arc::new(AtomicUsize::new(0)));
        let (shared, device) = (ring.clone(), completed.clone());
        let poster = thread::spawn(move || {
            let mut at = shared.start(0);
            post(&mut at, 0);
            device.store(1, Relaxed);
            let mut refused = at;
            post(&mut refused, 99);
            assert_eq!(take(at), 99);
            post(&mut at, 1);
            device.store(2, Release);
        });
        let mut at = ring.start(0);
        for value in 0..2 {
            // Which of a slot's two values a completion means is what the call into C orders.
            while completed.load(Acquire) <= value {
                thread::yield_now();
            }
            assert_eq!(take(at), value);
            // SAFETY: the ring is alive.
            at = unsafe { at.next() };
        }
        poster.join().unwrap();
    });
}

#[test]
fn two_pollers_empty_a_shared_ring_in_any_order() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let ring = Arc::new(Ring::new(2));
        let mut at = ring.start(0);
        let pollers = [0, 1].map(|value| {
            let (named, ring) = (at, ring.clone());
            post(&mut at, value);
            thread::spawn(move || assert_eq!(take(ring.find(named.id()).unwrap()), value))
        });
        post(&mut at, 2);
        pollers.into_iter().for_each(|poller| poller.join().unwrap());
        assert_eq!(
            Arc::into_inner(ring).unwrap().drain().collect::<Vec<_>>(),
            [(STATE, Box::new(2))]
        );
    });
}
