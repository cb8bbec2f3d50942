//! The ring's own source under loom, which tries every interleaving and memory ordering.
#![allow(unsafe_code)]

#[allow(
    dead_code,
    unused_imports,
    clippy::duplicate_mod,
    reason = "a second copy, built on loom's types"
)]
#[path = "../ring/mod.rs"]
mod ring;

#[allow(dead_code, clippy::duplicate_mod, reason = "as above")]
#[path = "../in_flight.rs"]
mod in_flight;

mod primitives {
    pub use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
}

use loom::thread;

use self::ring::{Consumer, Parts, Producer, SharedRing};
use super::budget;
use super::invented::{Invented, matcher};
use crate::backend::{Position, Serial};

fn ring() -> (Producer<Box<u32>>, Consumer<Box<u32>>) {
    ring::ring(2, Serial::new().unwrap(), matcher(), None).unwrap()
}

fn stage(producer: &mut Producer<Box<u32>>, value: u32, signaled: bool) -> u64 {
    stage_at(producer, value, 0, signaled)
}

fn stage_at(producer: &mut Producer<Box<u32>>, value: u32, counter: u16, signaled: bool) -> u64 {
    loop {
        if let Some(vacancy) = producer.vacancy(Parts::ONE) {
            let id = vacancy.id();
            vacancy.fill(Box::new(value), counter, signaled);
            return id;
        }
        thread::yield_now();
    }
}

/// Nothing but the ring orders this after the post, as on a card that writes its CQ directly.
fn take(consumer: &mut Consumer<Box<u32>>, id: u64) -> u32 {
    take_at(consumer, Position::Id(id))
}

fn take_at(consumer: &mut Consumer<Box<u32>>, position: Position) -> u32 {
    loop {
        if let Ok(settled) = consumer.complete(Invented(position)) {
            return *settled.take();
        }
        thread::yield_now();
    }
}

fn check(model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(model);
}

#[test]
#[cfg_attr(miri, ignore = "loom switches stacks, which Miri cannot follow")]
fn values_cross_once_and_in_order_while_slots_are_reused() {
    check(|| {
        let (mut producer, mut consumer) = ring();
        let id = |sequence: u64| producer.next_id() | sequence << 40;
        let completions = [id(1), id(1), id(2)];
        let poster = thread::spawn(move || {
            for value in 0..3 {
                stage(&mut producer, value, value > 0);
            }
        });
        assert_eq!(completions.map(|id| take(&mut consumer, id)), [0, 1, 2]);
        poster.join().unwrap();
        assert_eq!(consumer.in_flight().count(), 0);
    });
}

#[test]
#[cfg_attr(miri, ignore = "loom switches stacks, which Miri cannot follow")]
fn a_refused_post_is_withdrawn_beside_a_running_poller() {
    check(|| {
        let (mut producer, mut consumer) = ring();
        let first = stage(&mut producer, 0, true);
        let poller = thread::spawn(move || (take(&mut consumer, first), consumer));
        stage(&mut producer, 99, true);
        // SAFETY: there is no device.
        assert_eq!(unsafe { producer.withdraw() }, Some(Box::new(99)));
        stage(&mut producer, 1, true);
        // SAFETY: there is no device.
        unsafe { producer.release() };
        let (taken, consumer) = poller.join().unwrap();
        assert_eq!((taken, consumer.discard_all()), (0, vec![Box::new(1)]));
    });
}

#[test]
#[cfg_attr(miri, ignore = "loom switches stacks, which Miri cannot follow")]
fn two_pollers_empty_a_shared_ring_in_any_order() {
    check(|| {
        let (mut producer, shared) = SharedRing::new(2, Serial::new().unwrap()).unwrap();
        let pollers = [0, 1].map(|value| {
            let id = stage(&mut producer, value, true);
            let mut consumer = shared.consumer(matcher());
            thread::spawn(move || assert_eq!(take(&mut consumer, id), value))
        });
        stage(&mut producer, 2, true);
        pollers.into_iter().for_each(|poller| poller.join().unwrap());
        assert_eq!(producer.in_flight().count(), 1);
        // SAFETY: there is no device.
        unsafe { shared.release() };
        assert_eq!(shared.into_values(producer), [Box::new(2)]);
    });
}

#[test]
#[cfg_attr(miri, ignore = "loom switches stacks, which Miri cannot follow")]
fn values_cross_by_their_counters_too() {
    check(|| {
        let (mut producer, mut consumer) = ring();
        let poster = thread::spawn(move || {
            for value in 0..3 {
                stage_at(&mut producer, value, 2 * value as u16, value > 0);
            }
        });
        let at = Position::Counter;
        assert_eq!([2, 2, 4].map(|counter| take_at(&mut consumer, at(counter))), [0, 1, 2]);
        poster.join().unwrap();
    });
}
