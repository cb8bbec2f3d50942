//! Random transitions, posts, polls, drops and faults on several queue pairs, against a model:
//! the type agrees with the device, and each request has exactly one result.

mod threads;

use std::collections::HashMap;

use interpose::c::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use qpair::*;

use crate::support::*;

const QPS: usize = 4;
const STEPS: usize = 250;
const BUFFERS: usize = 256;

#[derive(Clone, Debug)]
enum Action {
    /// The next step toward RTS, with its neighbour as the peer.
    Advance,
    Reconnect,
    Pause,
    Fail,
    Reset,
    Replace,
    Receive(u64),
    Send,
    Write {
        unsignaled: bool,
    },
    Read,
    BadWrite,
    Batch(u64),
    Poll(usize),
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Fails(&'static str),
    ModifyDoesNothing,
    TakesPartOfABatch(usize),
}

fn steps() -> impl Strategy<Value = Vec<(usize, Action, Option<Fault>)>> {
    let action = prop_oneof![
        8 => Just(Action::Advance),
        3 => Just(Action::Reconnect),
        1 => Just(Action::Pause),
        1 => Just(Action::Fail),
        1 => Just(Action::Reset),
        1 => Just(Action::Replace),
        10 => (1..4u64).prop_map(Action::Receive),
        8 => Just(Action::Send),
        8 => any::<bool>().prop_map(|unsignaled| Action::Write { unsignaled }),
        4 => Just(Action::Read),
        1 => Just(Action::BadWrite),
        6 => (1..6u64).prop_map(Action::Batch),
        14 => (1..12usize).prop_map(Action::Poll),
    ];
    let calls =
        vec!["ibv_modify_qp", "ibv_query_qp", "ibv_post_send", "ibv_post_recv", "ibv_poll_cq"];
    let fault = prop_oneof![
        4 => prop::sample::select(calls).prop_map(Fault::Fails),
        1 => Just(Fault::ModifyDoesNothing),
        2 => (0..4usize).prop_map(Fault::TakesPartOfABatch),
    ];
    prop::collection::vec((0..QPS, action, prop::option::weighted(0.15, fault)), STEPS)
}

fn inject(fault: Fault) -> interpose::Guard {
    match fault {
        Fault::Fails(function) => interpose::fail(function, libc::ENOMEM),
        Fault::ModifyDoesNothing => interpose::on_modify(|_, _, _| 0),
        Fault::TakesPartOfABatch(taken) => {
            interpose::on_post_send(move |_| interpose::Posting::RefuseAfter(taken, libc::ENOMEM))
        }
    }
}

/// What the model expects of a request's result.
#[derive(Debug, PartialEq)]
struct Expected {
    kind: RequestKind,
    qp_num: u32,
    buffer: Option<usize>,
}

struct Books {
    pool: Pool,
    remote: RemoteSlice,
    next_tag: u64,
    in_flight: HashMap<u64, Expected>,
    /// How many requests succeeded, and how many did not.
    totals: [u64; 2],
}

impl Books {
    fn buffer(&mut self) -> (u64, Buffer) {
        self.next_tag += 1;
        (self.next_tag, self.pool.take().expect("the pool is larger than all queues"))
    }

    /// `post` tells whether it was accepted.
    fn post(&mut self, kind: RequestKind, qp_num: u32, post: impl FnOnce(u64, Buffer) -> bool) {
        let (tag, buffer) = self.buffer();
        let expected = Expected { kind, qp_num, buffer: Some(buffer.as_ptr() as usize) };
        if post(tag, buffer) {
            self.in_flight.insert(tag, expected);
        }
    }

    fn receive<S: CanReceive>(&mut self, qp: &mut Qp<S>, count: u64) {
        (0..count).for_each(|_| {
            self.post(RequestKind::Recv, qp.qp_num(), |tag, buffer| {
                qp.post_recv(tag, buffer).is_ok()
            })
        });
    }

    fn send(&mut self, qp: &mut Qp<Rts>, action: &Action) {
        let (qp_num, remote) = (qp.qp_num(), self.remote);
        match *action {
            Action::Send => self
                .post(RequestKind::Send, qp_num, |tag, buffer| qp.post_send(tag, buffer).is_ok()),
            Action::Read => self.post(RequestKind::Read, qp_num, |tag, buffer| {
                qp.post_read(tag, buffer, remote).is_ok()
            }),
            Action::BadWrite => {
                let wrong = RemoteSlice::new(4096, 64, 0xbad00, Access::WRITE).unwrap();
                self.post(RequestKind::Write, qp_num, |tag, buffer| {
                    qp.post_write(tag, buffer, wrong).is_ok()
                });
            }
            Action::Write { unsignaled } => {
                self.next_tag += 1;
                let request = Request::write(b"inline", remote);
                if qp
                    .post(self.next_tag, if unsignaled { request.unsignaled() } else { request })
                    .is_ok()
                {
                    self.in_flight.insert(
                        self.next_tag,
                        Expected { kind: RequestKind::Write, qp_num, buffer: None },
                    );
                }
            }
            Action::Batch(count) => {
                let mut batch = qp.send_batch();
                for _ in 0..count {
                    self.post(RequestKind::Write, qp_num, |tag, buffer| {
                        batch.push(tag, Request::write(buffer, remote)).is_ok()
                    });
                }
                for (tag, _) in batch.submit().err().map(Refused::into_inner).unwrap_or_default() {
                    self.in_flight.remove(&tag).expect("it was pushed");
                }
            }
            _ => {}
        }
    }

    fn settle(&mut self, done: Completion) {
        // The library's own no-op shows only when it is what failed the queue pair.
        if done.kind() == RequestKind::Signal {
            return assert!(!status(&done).is_flush());
        }
        let found = Expected {
            kind: done.kind(),
            qp_num: done.qp_num(),
            buffer: done.buffer().map(|b| b.as_ptr() as usize),
        };
        assert_eq!(self.in_flight.remove(&done.tag()), Some(found), "{done:?}");
        self.totals[usize::from(done.result().is_err())] += 1;
    }
}

fn settled<S: State>(result: Result<Qp<S>, TransitionError>) -> AnyQp {
    result.map_or_else(TransitionError::into_qp, Into::into)
}

fn create(rig: &Rig) -> AnyQp {
    rig.pd.create_qp::<Rc>(&rig.cq, QpConfig::default().send_depth(8).recv_depth(8)).unwrap().into()
}

fn advance(qp: AnyQp, peer: Option<Endpoint>) -> AnyQp {
    match (qp, peer) {
        (AnyQp::Reset(qp), _) => settled(qp.into_init()),
        (AnyQp::Init(qp), Some(peer)) => settled(qp.into_rtr(&peer)),
        (AnyQp::Rtr(qp), _) => settled(qp.into_rts()),
        (AnyQp::Sqd(qp), _) => settled(qp.into_rts()),
        (qp @ AnyQp::Errored(_), _) => settled(qp.into_reset()),
        (qp, _) => qp.refresh(),
    }
}

/// Asks the device directly. It may have gone to ERR by itself since the last confirmation.
fn assert_agrees(qp: &AnyQp) {
    let (raw, typed) = match qp {
        AnyQp::Reset(qp) => (qp.as_raw(), IBV_QPS_RESET),
        AnyQp::Init(qp) => (qp.as_raw(), IBV_QPS_INIT),
        AnyQp::Rtr(qp) => (qp.as_raw(), IBV_QPS_RTR),
        AnyQp::Rts(qp) => (qp.as_raw(), IBV_QPS_RTS),
        AnyQp::Sqd(qp) => (qp.as_raw(), IBV_QPS_SQD),
        AnyQp::Errored(qp) => (qp.as_raw(), IBV_QPS_ERR),
        _ => return assert_eq!(qp.state(), QpState::Unknown),
    };
    let state = crate::states::raw_state(raw);
    assert!(
        state == typed || (state == IBV_QPS_ERR && typed >= IBV_QPS_RTR),
        "{qp:?} is in {state}"
    );
}

/// Gives how many requests succeeded and failed.
fn run(device: &Device, steps: Vec<(usize, Action, Option<Fault>)>) -> [u64; 2] {
    let mut rig = Rig::on(device.clone(), 1024);
    let (pool, region) = (rig.pd.alloc_pool(BUFFERS, 64).unwrap(), rig.exposed(64));
    let mut books = Books {
        pool,
        remote: region.remote(),
        next_tag: 0,
        in_flight: HashMap::new(),
        totals: [0; 2],
    };
    let mut qps: Vec<Option<AnyQp>> = (0..QPS).map(|_| Some(create(&rig))).collect();

    for (index, action, fault) in steps {
        let mut qp = qps[index].take().unwrap();
        let fault =
            fault.filter(|_| !matches!(action, Action::Replace | Action::Reconnect)).map(inject);
        match (&action, &mut qp) {
            (Action::Receive(count), AnyQp::Init(qp)) => books.receive(qp, *count),
            (Action::Receive(count), AnyQp::Rtr(qp)) => books.receive(qp, *count),
            (Action::Receive(count), AnyQp::Rts(qp)) => books.receive(qp, *count),
            (Action::Receive(count), AnyQp::Sqd(qp)) => books.receive(qp, *count),
            (Action::Poll(most), _) => {
                (0..*most).map_while(|_| rig.cq.poll().ok()?).for_each(|done| books.settle(done));
            }
            (_, AnyQp::Rts(qp)) => books.send(qp, &action),
            _ => {}
        }
        let qp = match (&action, qp) {
            (Action::Advance, qp) => advance(qp, qps[index ^ 1].as_ref().and_then(AnyQp::endpoint)),
            (Action::Pause, AnyQp::Rts(qp)) => settled(qp.into_sqd()),
            (Action::Fail, qp) => settled(qp.into_error()),
            (Action::Reset, qp) => settled(qp.into_reset()),
            (Action::Replace, _) => create(&rig),
            (Action::Reconnect, qp) => {
                let both = [qp, qps[index ^ 1].take().unwrap()]
                    .map(|qp| advance(settled(qp.into_reset()), None));
                let ([at_a, at_b], [a, b]) = (both.each_ref().map(AnyQp::endpoint), both);
                qps[index ^ 1] = Some(advance(advance(b, at_a), None));
                advance(advance(a, at_b), None)
            }
            (_, qp) => qp,
        };
        drop(fault);
        assert_agrees(&qp);
        qps[index] = Some(qp);
        if books.pool.available() < BUFFERS / 4 {
            std::iter::from_fn(|| rig.cq.poll().unwrap()).for_each(|done| books.settle(done));
        }
    }

    drop(qps);
    std::iter::from_fn(|| rig.cq.poll().unwrap()).for_each(|done| books.settle(done));
    assert_eq!(books.in_flight, HashMap::new(), "these had no result");
    assert_eq!(books.pool.available(), BUFFERS);
    books.totals
}

/// Each `stream` of a seed has numbers of its own.
fn seeded(seed: u64, stream: u64) -> TestRng {
    let key = [seed, seed, seed, seed ^ stream].map(u64::to_le_bytes);
    TestRng::from_seed(RngAlgorithm::ChaCha, key.as_flattened())
}

/// `QPAIR_MODEL_STEPS` and `QPAIR_SEED` make a longer or another run.
#[test]
fn types_follow_the_device_and_each_request_has_one_result() {
    needs!(Rc);
    let (total, seed) = (setting("QPAIR_MODEL_STEPS", 3000), setting("QPAIR_SEED", 1));
    let config = Config {
        cases: total as u32 / STEPS as u32,
        failure_persistence: None,
        max_shrink_iters: 50,
        ..Config::default()
    };
    let (device, totals) = (Device::open_default().unwrap(), std::cell::Cell::new([0; 2]));
    let outcome = TestRunner::new_with_rng(config, seeded(seed, 0)).run(&steps(), |steps| {
        let ([done, failed], so_far) = (run(&device, steps), totals.get());
        totals.set([so_far[0] + done, so_far[1] + failed]);
        Ok(())
    });
    outcome.unwrap();
    let [done, failed] = totals.get();
    println!(
        "{total} steps with seed {seed}: {done} requests succeeded, {failed} failed or were flushed"
    );
    assert!(done > total / 50 && failed > total / 50, "the steps must reach both outcomes");
}
