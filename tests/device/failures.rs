//! Every request gets one result, whatever goes wrong.

use interpose::Posting;
use qpair::*;

use crate::support::*;

fn wrong_key() -> RemoteSlice {
    RemoteSlice::new(4096, 64, 0xbad00, Access::all()).unwrap()
}

fn outcome(done: &Completion) -> (u64, RequestKind, Option<Status>) {
    (done.tag(), done.kind(), done.result().err().map(|error| error.status()))
}

#[test]
fn the_first_error_stands_between_the_done_and_the_flushed() {
    needs!(Rc);
    use RequestKind::{Read, Recv, Write};
    let mut rig = Rig::new();
    let (mut a, _b) = rig.pair();
    let (region, buffer) = (rig.exposed(64), |tag: u8| rig.buffer(&[tag]));
    a.post_recv(5, buffer(5)).unwrap();
    let mut batch = a.send_batch();
    batch.push(0, Request::write(buffer(0), region.remote())).unwrap();
    batch.push(1, Request::write(buffer(1), region.remote())).unwrap();
    batch.push(2, Request::write(buffer(2), wrong_key())).unwrap();
    batch.push(3, Request::read(buffer(3), region.remote())).unwrap();
    batch.push(4, Request::write(buffer(4), region.remote())).unwrap();
    batch.submit().unwrap();
    process::eventually(|| match a.query_state().unwrap() {
        QpState::Errored => Ok(()),
        state => Err(format!("it is still in {state}")),
    });
    // Asking for ERR now must not relabel the flushes.
    a.into_error().unwrap().wait_flushed(&mut rig.cq, PATIENCE).unwrap();

    let all = rig.take::<6>();
    let flushed = Some(Status::Flushed);
    let expected = [
        (0, Write, None),
        (1, Write, None),
        (2, Write, Some(Status::RemoteAccess)),
        (3, Read, flushed),
        (4, Write, flushed),
        (5, Recv, flushed),
    ];
    assert_eq!(all.each_ref().map(outcome), expected);
    assert_eq!(all.each_ref().map(bytes), [&[0][..], &[1], &[2], &[3], &[4], &[]]);
    assert_mentions(&all[2].result().unwrap_err(), &["write 2", "remote access error", "Check"]);
    rig.assert_quiet();
}

#[test]
fn a_flush_that_the_user_asked_for_says_so() {
    needs!(Rc);
    let mut rig = Rig::new();
    let (mut a, _deaf) = rig.pair();
    a.post_recv(0, rig.buffer(b"r")).unwrap();
    a.post(1, Request::send(b"unsignaled").unsignaled()).unwrap();
    a.post_send(2, rig.buffer(b"s")).unwrap();
    let mut a = a.into_error().unwrap();
    a.wait_flushed(&mut rig.cq, PATIENCE).unwrap();
    assert_eq!((a.pending_sends(), a.pending_receives()), (0, 0));
    assert_eq!(rig.take::<3>().each_ref().map(status), [Status::FlushRequested; 3]);
}

#[test]
fn err_flushes_every_receive_in_order() {
    fn check<T: Link>() {
        let mut rig = Rig::new();
        let ((mut a, _b), pool) = (rig.pair_of::<T>(), rig.pd.alloc_pool(20, 8).unwrap());
        (0..20).for_each(|tag| a.post_recv(tag, pool.take().unwrap()).unwrap());
        let mut a = a.into_error().unwrap();
        if !flushes_in_error() {
            assert_mentions(&a.wait_flushed(&mut rig.cq, BRIEFLY).unwrap_err(), &["Dropping"]);
            drop(a);
            assert!(rig.take::<20>().iter().all(|done| status(done).is_flush()));
            return assert_eq!(pool.available(), 20);
        }
        a.wait_flushed(&mut rig.cq, PATIENCE).unwrap();
        for tag in 0..20 {
            assert_eq!(
                outcome(&rig.next()),
                (tag, RequestKind::Recv, Some(Status::FlushRequested))
            );
        }
        assert_eq!(pool.available(), 20);
    }
    for_each_transport!(check());
}

#[test]
fn an_unsignaled_tail_that_had_finished_is_done_and_not_flushed() {
    needs!(Rc);
    let mut rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    for tag in 0..3 {
        b.post_recv(tag, ()).unwrap();
        a.post(10 + tag, Request::send(()).unsignaled()).unwrap();
    }
    rig.succeed::<3>();
    rig.assert_quiet();
    a.into_error().unwrap().wait_flushed(&mut rig.cq, PATIENCE).unwrap();
    assert_eq!(rig.succeed::<3>().map(|done| done.tag()), [10, 11, 12]);
    rig.assert_quiet();
}

#[test]
fn a_receive_posted_after_the_failure_is_flushed_too() {
    needs!(Rc);
    let mut rig = Rig::new();
    let (mut a, _b) = rig.pair();
    a.post_write(1, b"x", wrong_key()).unwrap();
    assert_eq!(status(&rig.next()), Status::RemoteAccess);
    std::thread::sleep(2 * BRIEFLY);
    a.post_recv(2, rig.buffer(b"late")).unwrap();
    let mut a = a.into_error().unwrap();
    a.wait_flushed(&mut rig.cq, PATIENCE).unwrap();
    assert_eq!(status(&rig.next()), Status::Flushed);
}

#[test]
fn reset_and_drop_give_back_what_they_discard_after_what_had_completed() {
    needs!(Discarding);
    fn check<T: Link>() {
        for reset in [true, false] {
            let mut rig = Rig::new();
            let (mut a, mut b) = rig.pair_of::<T>();
            (0..3).for_each(|tag| b.post_recv(tag, rig.pd.alloc(8).unwrap()).unwrap());
            a.post(9, way(&a, &b).send(b"arrived")).unwrap();
            std::thread::sleep(2 * BRIEFLY);
            let _kept = reset.then(|| b.into_reset().unwrap());

            let [arrived, second, third, _] = rig.take();
            // rxe leaves a queue pair's completions in the CQ. mlx5 and others remove them.
            if facts().is_rxe() || arrived.result().is_ok() {
                assert_eq!((arrived.result().is_ok(), bytes(&arrived)), (true, &b"arrived"[..]));
            } else {
                assert_eq!((status(&arrived), bytes(&arrived)), (Status::Discarded, &[][..]));
            }
            assert!(
                [second, third]
                    .iter()
                    .all(|done| status(done) == Status::Discarded && done.buffer().is_some())
            );
            rig.assert_quiet();
        }
    }
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn draining_has_a_deadline_and_reset_still_returns_the_buffers() {
    needs!(Verbs);
    fn check<T: Link>() {
        let mut rig = Rig::new();
        let mut qp = rig.init::<T>(QpConfig::default());
        qp.post_recv(1, rig.buffer(b"kept")).unwrap();
        let _never_flushes = interpose::on_poll(Vec::clear);
        let mut qp = qp.into_error().unwrap();
        let error = qp.wait_flushed(&mut rig.cq, BRIEFLY).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        if has(Need::Discarding) {
            assert_mentions(&error, &["1 receives", "into_reset"]);
            qp.into_reset().unwrap();
        } else {
            assert_mentions(&error, &["1 receives", "Dropping"]);
            drop(qp);
        }
        assert!(rig.next().into_buffer().is_some());
    }
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn common_failures_have_their_own_status() {
    needs!(Rc);
    let mut rig = Rig::new();
    let impatient = |rig: &Rig, rnr_retry| {
        let (a, b) = (rig.init::<Rc>(QpConfig::default()), rig.init::<Rc>(QpConfig::default()));
        let (at_a, at_b) = (a.endpoint(), b.endpoint());
        let attrs = Attrs::new()
            .rnr_retry(RnrRetry::new(rnr_retry).unwrap())
            .retry_count(RetryCount::new(1).unwrap());
        (a.into_rtr(&at_b).unwrap().into_rts_with(attrs).unwrap(), ready(b, &at_a))
    };
    let (mut a, _no_receive) = impatient(&rig, 0);
    a.post_send(1, b"x").unwrap();
    assert_eq!(
        rig.next().into_checked_buffer().unwrap_err().status(),
        Some(Status::RnrRetryExceeded)
    );

    let (mut a, gone) = impatient(&rig, 7);
    drop(gone);
    a.post_send(1, b"x").unwrap();
    assert_eq!(status(&rig.next()), Status::RetryExceeded);

    let (mut a, mut short) = rig.pair();
    short.post_recv(1, rig.pd.alloc(2).unwrap()).unwrap();
    a.post_send(2, b"too long").unwrap();
    for done in rig.take::<2>() {
        assert_mentions(&status(&done).hint(), &["receive"]);
    }
}

#[test]
fn a_post_that_fails_without_naming_a_request_keeps_it_in_the_queue() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let (mut a, _deaf) = rig.pair();
    let pool = rig.pd.alloc_pool(1, 8).unwrap();
    let doorbell = interpose::on_post_send(|_| Posting::TakeAndFail(libc::EIO));
    a.post_send(1, pool.take().unwrap()).unwrap();
    drop(doorbell);
    assert_eq!((pool.available(), a.pending_sends()), (0, 1));
    assert_eq!(*a.post_send(2, b"x").unwrap_err().reason(), PostError::Broken(libc::EIO));

    let (mut a, mut b) =
        connect(a.into_reset().unwrap().into_init().unwrap(), rig.init(QpConfig::default()));
    assert!(status(&rig.next()).is_flush());
    assert_eq!(pool.available(), 1);
    rig.assert_delivers(&mut a, &mut b);
}

/// Unlike rxe, an HCA that is removed fails every call at once.
#[test]
fn a_device_that_is_torn_away_gives_errors_and_no_hang() {
    needs!(Verbs);
    fn check<T: Link>() {
        let mut rig = Rig::new();
        let (mut events, (mut a, mut b)) = (rig.device.events().unwrap(), rig.pair_of::<T>());
        let (pool, buffer) = (rig.pd.alloc_pool(1, 8).unwrap(), rig.buffer(b"kept"));
        b.post_recv(1, pool.take().unwrap()).unwrap();
        let to = way(&a, &b);
        let _gone = interpose::on_call(|name| (name != "ibv_poll_cq").then_some(libc::EIO));

        assert_eq!(&a.post(2, to.send(buffer)).unwrap_err().into_inner()[..], b"kept");
        let errors = [
            rig.cq.wait(PATIENCE).unwrap_err(),
            events.wait(PATIENCE).unwrap_err(),
            rig.pd.alloc(8).unwrap_err(),
        ];
        assert_eq!(errors.map(|error| error.kind()), [ErrorKind::DeviceGone; 3]);
        assert_eq!(a.into_error().unwrap_err().state(), QpState::Unknown);
        drop((b, rig));
        assert_eq!(pool.available(), 0, "the destroy failed");
    }
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn a_cq_that_cannot_be_polled_still_returns_a_dropped_qps_buffers() {
    needs!(Verbs);
    fn check<T: Link>() {
        let mut rig = Rig::with_capacity(64);
        rig.init::<T>(QpConfig::default()).post_recv(1, rig.buffer(b"kept")).unwrap();
        let _dead = interpose::fail("ibv_poll_cq", libc::EIO);
        assert!((0..64).all(|_| rig.cq.poll().is_err()));
        // Where the queue pair is flushed first, qpair waits for that before it gives up.
        let patience = if has(Need::Discarding) { Default::default() } else { PATIENCE };
        let (start, mut polled) = (std::time::Instant::now(), rig.cq.poll());
        while polled.is_err() && start.elapsed() < patience {
            polled = rig.cq.poll();
        }
        assert_eq!(status(&polled.unwrap().unwrap()), Status::Discarded);
    }
    for_each_transport!(check() of Rc, Ud);
}
