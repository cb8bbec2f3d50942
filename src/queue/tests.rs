//! The ring without a device. The values are boxes, so that Miri sees a leak or a double drop.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use super::Budget;
use super::invented::{Invented, matcher, of_id};
use super::ring::{self, Consumer, PartOrder, Parts, Producer, SharedRing};
use crate::backend::id::{NEXT, part_id};
use crate::backend::{HeldRequests, Position, Serial};

type Value = Box<u32>;

fn ring_with<T>(depth: u32, budget: Option<Arc<Budget>>) -> (Producer<T>, Consumer<T>) {
    ring::ring(depth, Serial::new().unwrap(), matcher(), budget).unwrap()
}

fn ring(depth: u32) -> (Producer<Value>, Consumer<Value>) {
    ring_with(depth, None)
}

fn post(producer: &mut Producer<Value>, value: u32, signaled: bool) -> u64 {
    let vacancy = producer.vacancy(Parts::ONE).expect("the queue has room");
    let id = vacancy.id();
    vacancy.fill(Box::new(value), 0, signaled);
    id
}

fn withdraw(producer: &mut Producer<Value>) -> u32 {
    // SAFETY: there is no device.
    *unsafe { producer.withdraw() }.unwrap()
}

/// All that one completion settles.
fn complete_at(consumer: &mut Consumer<Value>, position: Position) -> Vec<u32> {
    let mut values = Vec::new();
    while let Ok(settled) = consumer.complete(Invented(position)) {
        let is_spent = settled.is_named;
        values.push(*settled.take());
        if is_spent {
            break;
        }
    }
    values
}

fn complete(consumer: &mut Consumer<Value>, id: u64) -> Vec<u32> {
    complete_at(consumer, Position::Id(id))
}

fn discard(producer: Producer<Value>, consumer: Consumer<Value>) -> Vec<u32> {
    // SAFETY: there is no device.
    unsafe { producer.release() };
    consumer.discard_all().into_iter().map(|value| *value).collect()
}

#[test]
fn a_queue_holds_exactly_its_depth() {
    for depth in [1, 3, 4] {
        let (mut producer, mut consumer) = ring(depth);
        for _lap in 0..3 {
            let ids: Vec<u64> = (0..depth).map(|value| post(&mut producer, value, true)).collect();
            assert!(producer.vacancy(Parts::ONE).is_none());
            assert_eq!(producer.in_flight().count(), depth);
            for (value, id) in (0..).zip(ids) {
                assert_eq!(complete(&mut consumer, id), [value]);
            }
        }
    }
}

#[test]
fn a_completion_settles_the_unsignaled_run_before_it_and_no_more() {
    let (mut producer, mut consumer) = ring(5);
    let ids = [0, 1, 2, 3, 4].map(|value| post(&mut producer, value, value == 1 || value == 4));
    assert_eq!(complete(&mut consumer, ids[4]), [2, 3, 4]);
    assert_eq!(complete(&mut consumer, ids[1]), [0, 1]);
}

#[test]
fn an_unsignaled_request_that_fails_settles_those_before_it() {
    let (mut producer, mut consumer) = ring(4);
    let ids = [0, 1, 2, 3].map(|value| post(&mut producer, value, value == 3));
    let settled = [1, 2, 3].map(|failed| complete(&mut consumer, ids[failed]));
    assert_eq!(settled, [vec![0, 1], vec![2], vec![3]]);
}

#[test]
fn stale_foreign_and_wiped_ids_settle_nothing() {
    let (mut producer, mut consumer) = ring(2);
    let (mut other, its_consumer) = ring(2);
    assert_eq!(complete(&mut consumer, 0), [0; 0]);
    let stale = post(&mut producer, 0, true);
    complete(&mut consumer, stale);
    (1..=2).for_each(|value| _ = post(&mut producer, value, true));
    for id in [stale, post(&mut other, 9, true), 0, u64::MAX] {
        assert_eq!(complete(&mut consumer, id), [0; 0]);
    }
    assert_eq!((discard(producer, consumer), discard(other, its_consumer)), (vec![1, 2], vec![9]));
}

#[test]
fn withdrawing_restores_the_unsignaled_run() {
    let (mut producer, mut consumer) = ring(4);
    post(&mut producer, 0, false);
    post(&mut producer, 1, false);
    post(&mut producer, 2, true);
    let withdrawn = [(); 2].map(|()| withdraw(&mut producer));
    assert_eq!((withdrawn, producer.unsignaled()), ([2, 1], 1));
    let last = post(&mut producer, 3, true);
    assert_eq!(complete(&mut consumer, last), [0, 3]);
}

#[test]
fn posting_and_withdrawing_step_over_a_request_that_is_late() {
    let (mut producer, mut consumer) = ring(4);
    let late = post(&mut producer, 0, true);
    for value in 1..10 {
        (0..3).for_each(|extra| _ = post(&mut producer, 100 + extra, true));
        assert_eq!([(); 3].map(|()| withdraw(&mut producer)), [102, 101, 100]);
        let id = post(&mut producer, value, true);
        assert_eq!(complete(&mut consumer, id), [value]);
    }
    assert_eq!(complete(&mut consumer, late), [0]);
}

#[test]
fn withdrawing_leaves_a_request_that_is_a_whole_wrap_of_the_ids_late() {
    let (mut producer, mut consumer) = ring(4);
    let late = post(&mut producer, 0, true);
    producer.jump_to(late.wrapping_sub(NEXT));
    (1..=2).for_each(|value| _ = post(&mut producer, value, true));
    assert_eq!([(); 2].map(|()| withdraw(&mut producer)), [2, 1]);
    assert_eq!(complete(&mut consumer, late), [0]);
}

#[test]
fn an_unsignaled_run_does_not_step_over_a_request_that_is_late() {
    let (mut producer, mut consumer) = ring(4);
    let ids = [0, 1, 2].map(|value| post(&mut producer, value, true));
    complete(&mut consumer, ids[1]);
    post(&mut producer, 3, false);
    assert!(producer.vacancy(Parts::ONE).is_none());
    assert_eq!(discard(producer, consumer), [0, 2, 3]);
}

#[test]
fn values_are_discarded_in_posting_order_and_only_once_released() {
    let (mut producer, mut consumer) = ring(4);
    for value in 0..3 {
        let id = post(&mut producer, value, true);
        complete(&mut consumer, id);
    }
    (3..7).for_each(|value| _ = post(&mut producer, value, true));
    let in_flight = producer.in_flight().clone();
    assert_eq!((discard(producer, consumer), in_flight.count()), (vec![3, 4, 5, 6], 0));
}

#[test]
fn a_ring_that_was_not_released_leaks_its_values() {
    static WITNESS: std::sync::LazyLock<Arc<()>> = std::sync::LazyLock::new(Arc::default);
    let (mut producer, consumer) = ring_with(1, None);
    producer.vacancy(Parts::ONE).unwrap().fill(WITNESS.clone(), 0, true);
    assert!(consumer.discard_all().is_empty());
    drop(producer);
    assert_eq!(Arc::strong_count(&WITNESS), 2);
}

#[test]
fn pollers_on_other_threads_empty_a_shared_ring() {
    let (mut producer, shared) = SharedRing::new(3, Serial::new().unwrap()).unwrap();
    thread::scope(|scope| {
        let pollers = [(); 2].map(|()| {
            let mut consumer = shared.consumer(matcher());
            let (device, cq) = mpsc::channel();
            scope.spawn(move || {
                cq.into_iter().for_each(|(id, v)| assert_eq!(complete(&mut consumer, id), [v]));
            });
            device
        });
        for value in 0..40 {
            while producer.vacancy(Parts::ONE).is_none() {
                thread::yield_now();
            }
            let id = post(&mut producer, value, true);
            pollers[value as usize % 2].send((id, value)).unwrap();
        }
    });
    post(&mut producer, 40, true);
    // SAFETY: there is no device.
    unsafe { shared.release() };
    assert_eq!(shared.into_values(producer), [Box::new(40)]);
}

fn post_parts(producer: &mut Producer<Value>, value: u32, parts: Parts) -> u64 {
    let vacancy = producer.vacancy(parts).expect("the queue has room");
    let id = vacancy.id();
    vacancy.fill(Box::new(value), 0, true);
    id
}

fn complete_part(consumer: &mut Consumer<Value>, id: u64, index: usize) -> Option<u32> {
    let cqe = consumer.complete(of_id(part_id(id, index))).err().expect("it is for a part");
    consumer.complete_part(cqe, true).map(|(settled, _)| *settled.take())
}

#[test]
fn a_request_of_ordered_parts_takes_their_room_until_its_last_completes() {
    let (mut producer, mut consumer) = ring(4);
    let id = post_parts(&mut producer, 7, Parts::new(3, PartOrder::InOrder));
    assert!(producer.vacancy(Parts::new(2, PartOrder::InOrder)).is_none());
    assert_eq!([0, 1, 2].map(|index| complete_part(&mut consumer, id, index)), [None; 3]);
    assert_eq!((complete(&mut consumer, id), producer.in_flight().count()), (vec![7], 0));
    assert!(producer.vacancy(Parts::new(5, PartOrder::InOrder)).is_none());
}

#[test]
fn a_request_of_unordered_parts_stays_until_each_has_completed() {
    let (mut producer, mut consumer) = ring(4);
    let id = post_parts(&mut producer, 7, Parts::new(3, PartOrder::Any));
    let settled = [2, 3, 0, 1, 1].map(|index| complete_part(&mut consumer, id, index));
    assert_eq!((settled, producer.in_flight().count()), ([None, None, None, Some(7), None], 0));
}

/// Notes what it is asked, and posts if the queue pair is ready.
struct Held {
    is_ready: bool,
    asked: Mutex<Vec<&'static str>>,
}

// SAFETY: there is no device.
unsafe impl HeldRequests for Held {
    fn post(&self, _: u64) -> bool {
        self.asked.lock().unwrap().push("post");
        self.is_ready
    }

    fn forget(&self, _: u64) {
        self.asked.lock().unwrap().push("forget");
    }
}

#[test]
fn a_held_part_is_posted_once_the_others_have_completed_and_keeps_only_its_own_place() {
    for (may_go_on, is_ready, asked) in [
        (true, true, &["post"][..]),
        (true, false, &["post", "forget"]),
        (false, true, &["forget"]),
    ] {
        let held = Arc::new(Held { is_ready, asked: Mutex::default() });
        let (mut producer, mut consumer) =
            ring::ring(4, Serial::new().unwrap(), matcher().holding(held.clone()), None).unwrap();
        let id = post_parts(&mut producer, 7, Parts::new(3, PartOrder::LastHeld));
        assert_eq!(complete_part(&mut consumer, id, 1), None);
        assert_eq!(producer.in_flight().count(), 2);
        let ended = consumer.complete_part(of_id(part_id(id, 0)), may_go_on);
        let is_posted = may_go_on && is_ready;
        assert_eq!(
            ended.map(|(settled, cut)| (*settled.take(), cut)),
            (!is_posted).then_some((7, true))
        );
        assert_eq!(producer.in_flight().count(), is_posted.into());
        assert_eq!(complete_part(&mut consumer, id, 2), is_posted.then_some(7));
        assert_eq!((producer.in_flight().count(), &held.asked.lock().unwrap()[..]), (0, asked));
    }
}

#[test]
fn counters_settle_in_order_across_their_wrap() {
    let (mut producer, mut consumer) = ring(8);
    let at = Position::Counter;
    // The last is a list of three pages, at 3, 4 and 5.
    for (value, counter, parts) in [(0, 65533, 1), (1, 65535, 1), (2, 2, 1), (3, 5, 3)] {
        let vacancy = producer.vacancy(Parts::new(parts, PartOrder::InOrder)).unwrap();
        vacancy.fill(Box::new(value), counter, false);
    }
    assert_eq!(complete_at(&mut consumer, at(65532)), [0; 0]);
    assert_eq!(complete_at(&mut consumer, at(65533)), [0]);
    assert_eq!(complete_at(&mut consumer, at(4)), [1, 2]);
    let page = |counter| consumer.part_named_by(&Invented(at(counter))).map(|(_, index)| index);
    assert_eq!([2, 3, 4, 5].map(page), [None, Some(0), Some(1), None]);
    assert_eq!(complete_at(&mut consumer, at(5)), [3]);
    assert_eq!(complete_at(&mut consumer, at(6)), [0; 0]);
}

#[test]
fn queues_share_a_budget_and_every_way_out_gives_it_back() {
    let budget = Arc::new(Budget::new(3));
    let [(mut first, mut consumer), (mut second, its_consumer)] =
        [(); 2].map(|()| ring_with(8, Some(budget.clone())));
    let id = post_parts(&mut first, 0, Parts::new(2, PartOrder::InOrder));
    assert!(second.vacancy(Parts::new(2, PartOrder::InOrder)).is_none());
    drop(second.vacancy(Parts::ONE).unwrap());
    post(&mut second, 1, true);
    assert!(first.vacancy(Parts::ONE).is_none());
    withdraw(&mut second);
    post(&mut second, 2, true);
    complete(&mut consumer, id);
    assert_eq!(budget.left(), 2);
    assert_eq!((discard(second, its_consumer), budget.left()), (vec![2], 3));
}
