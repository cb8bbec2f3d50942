//! Sleeping on completions and events.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use qpair::*;

use crate::support::*;

pub fn is_readable(source: &impl AsFd, timeout: Duration) -> bool {
    let mut fd = libc::pollfd { fd: source.as_fd().as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: there is one entry.
    unsafe { libc::poll(&mut fd, 1, timeout.as_millis() as i32) == 1 }
}

fn on_channel(rig: &Rig, channel: &CompletionChannel) -> Rig {
    let cq = rig.device.create_cq_with(CqConfig::new(128).channel(channel)).unwrap();
    Rig { device: rig.device.clone(), pd: rig.pd.clone(), cq }
}

#[test]
fn an_idle_waiter_sleeps_and_a_spinning_one_does_not() {
    needs!(CqEvents, Verbs);
    let device = Device::open_default().unwrap();
    let polls_and_armings = |spin| {
        let mut cq = device.create_cq_with(CqConfig::new(1).spin(spin)).unwrap();
        let ((_spy, calls), start) = (interpose::record(), Instant::now());
        assert_eq!(cq.wait(Duration::from_millis(500)).unwrap_err().kind(), ErrorKind::TimedOut);
        assert!(start.elapsed() >= Duration::from_millis(500));
        ["ibv_poll_cq", "ibv_req_notify_cq"]
            .map(|name| calls.borrow().iter().filter(|call| **call == name).count())
    };
    let (sleeper, spinner) = (polls_and_armings(Duration::ZERO), polls_and_armings(Duration::MAX));
    assert!(
        matches!((sleeper, spinner), ([..=4, 1..=4], [polls, 0]) if polls > 4),
        "{sleeper:?}, {spinner:?}"
    );
}

#[test]
fn a_completion_just_before_arming_is_not_slept_through() {
    fn check<T: Link>() {
        let mut rig = Rig::new();
        let (mut a, mut b) = rig.pair_of::<T>();
        let to = way(&a, &b);
        b.post_recv(2, ()).unwrap();
        let _race = interpose::on_call(move |name| {
            if name == "ibv_req_notify_cq" {
                a.post(1, to.send(())).unwrap();
                thread::sleep(BRIEFLY);
            }
            None
        });
        let start = Instant::now();
        rig.succeed::<1>();
        assert!(start.elapsed() < PATIENCE / 2);
    }
    needs!(CqEvents, Verbs);
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn threads_that_share_a_channel_lose_no_wake_up() {
    fn check<T: Link>() {
        let rig = Rig::new();
        let channel = rig.device.create_channel().unwrap();
        let (left, right) = (on_channel(&rig, &channel), on_channel(&rig, &channel));
        let (mut a, mut b) =
            connect(left.init::<T>(QpConfig::default()), right.init(QpConfig::default()));
        let (to_b, to_a) = (way(&a, &b), way(&b, &a));
        // One ahead, since a datagram does not wait for its receive.
        [&mut a, &mut b].into_iter().for_each(|qp| qp.post_recv(0, ()).unwrap());
        let play = |mut side: Rig, mut qp: Qp<Rts, T>, to: T::Way| {
            for _ in 0..300 {
                let start = Instant::now();
                qp.post_recv(0, ()).unwrap();
                qp.post(1, to.send(())).unwrap();
                side.succeed::<2>();
                assert!(start.elapsed() < PATIENCE / 2, "only the deadline woke it");
            }
            qp
        };
        let other = thread::spawn(move || play(left, a, to_b));
        let _kept = play(right, b, to_a);
        other.join().unwrap();
    }
    needs!(CqEvents);
    for_each_transport!(check() of Rc, Ud);
}

/// Until the reader has counted the event, an arming has a stale sequence number, which mlx5 may ignore.
#[test]
fn a_thread_that_is_held_up_with_another_cqs_event_still_wakes_that_cq() {
    needs!(CqEvents, Rc);
    let mut rig = Rig::new();
    let channel = rig.device.create_channel().unwrap();
    let (mut ours, mut theirs) = (on_channel(&rig, &channel), on_channel(&rig, &channel));
    let (mut a, mut b) =
        connect(rig.init::<Rc>(QpConfig::default()), ours.init(QpConfig::default()));
    let mut arm_and_receive = |ours: &mut Rig| {
        ours.cq.arm().unwrap();
        b.post_recv(0, ()).unwrap();
        a.post_send(0, ()).unwrap();
        rig.succeed::<1>();
    };
    arm_and_receive(&mut ours);
    assert!(is_readable(&channel, PATIENCE));

    let ((has_event, was_read), (hold, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let reader = thread::spawn(move || {
        let _held_up = interpose::on_cq_event(move || {
            has_event.send(()).unwrap();
            released.recv().unwrap_err();
        });
        theirs.cq.arm().unwrap();
    });
    was_read.recv_timeout(PATIENCE).unwrap();
    (0..2).for_each(|_| arm_and_receive(&mut ours));
    ours.cq.arm().unwrap();
    drop(hold);
    reader.join().unwrap();
    assert_eq!(channel.poll().unwrap(), Some(ours.cq.id()));
    ours.succeed::<3>();
}

#[test]
fn a_channel_names_the_cq_that_has_something() {
    fn check<T: Link>() {
        let rig = Rig::new();
        let channel = rig.device.create_channel().unwrap();
        let mut sides = [on_channel(&rig, &channel), on_channel(&rig, &channel)];
        for index in [1, 0, 1] {
            let (mut a, mut b) =
                connect(sides[index].init::<T>(QpConfig::default()), rig.init(QpConfig::default()));
            b.post_recv(2, ()).unwrap();
            sides.iter_mut().for_each(|side| side.cq.arm().unwrap());
            assert!(!is_readable(&channel, BRIEFLY));
            a.post(1, way(&a, &b).send(())).unwrap();
            assert!(is_readable(&channel, PATIENCE));
            assert_eq!(
                (channel.poll().unwrap(), channel.poll().unwrap()),
                (Some(sides[index].cq.id()), None)
            );
            assert!(sides[index].cq.poll().unwrap().is_some());
        }
    }
    needs!(CqEvents);
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn an_event_loop_alone_finishes_a_dropped_queue_pair_of_an_srq() {
    needs!(Rc, Srq);
    let rig = Rig::new();
    let channel = rig.device.create_channel().unwrap();
    let mut server = on_channel(&rig, &channel);
    let mut srq = rig.pd.create_srq::<Rc>(SrqConfig::new(1)).unwrap();
    let _no_event = interpose::fail("ibv_get_async_event", libc::EAGAIN);
    server.cq.arm().unwrap();
    drop(connect(rig.init::<Rc>(QpConfig::default()), server.init(QpConfig::default().srq(&srq))));
    while let Err(busy) = srq.close() {
        srq = busy.into_inner();
        assert_eq!(channel.wait(PATIENCE).unwrap(), server.cq.id());
        server.cq.arm().unwrap();
        assert!(server.cq.poll().unwrap().is_none());
    }
}

#[test]
fn results_that_a_wait_leaves_behind_wake_the_channel() {
    fn check<T: Link>() {
        let rig = Rig::new();
        let channel = rig.device.create_channel().unwrap();
        let mut side = on_channel(&rig, &channel);
        let (mut a, mut b) =
            connect(side.init::<T>(QpConfig::default()), rig.init(QpConfig::default()));
        b.post_recv(2, ()).unwrap();
        a.post(1, way(&a, &b).send(())).unwrap();
        a.wait_for_sends(&mut side.cq, PATIENCE).unwrap();
        assert_eq!(channel.poll().unwrap(), Some(side.cq.id()));
    }
    needs!(CqEvents);
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn only_a_solicited_message_wakes_who_asks_for_those() {
    needs!(Rc);
    let mut rig = Rig::new();
    let channel = rig.device.create_channel().unwrap();
    let mut server = on_channel(&rig, &channel);
    let (mut a, mut b) =
        connect(rig.init::<Rc>(QpConfig::default()), server.init(QpConfig::default()));
    (0..2).for_each(|tag| b.post_recv(tag, ()).unwrap());
    server.cq.arm_solicited().unwrap();
    a.post_send(0, ()).unwrap();
    rig.succeed::<1>();
    assert_eq!(channel.wait(BRIEFLY).unwrap_err().kind(), ErrorKind::TimedOut);
    a.post(1, Request::send(()).solicited()).unwrap();
    assert_eq!(channel.wait(PATIENCE).unwrap(), server.cq.id());
}

#[test]
fn dropping_a_queue_pair_wakes_its_poller() {
    fn check<T: Link>() {
        let mut rig = Rig::new();
        let mut qp = rig.init::<T>(QpConfig::default());
        qp.post_recv(1, ()).unwrap();
        let start = Instant::now();
        thread::spawn(move || (thread::sleep(BRIEFLY), drop(qp)));
        assert_eq!(rig.cq.wait(Duration::MAX).unwrap().tag(), 1);
        assert!(start.elapsed() < PATIENCE / 2);
    }
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn teardown_does_not_wait_for_unread_events_and_read_ones_outlive_their_subject() {
    needs!(Rc, Sqd);
    let mut rig = Rig::new();
    let mut events = rig.device.events().unwrap();
    let drained = |rig: &Rig| {
        let mut qp = rig.pair().0.into_sqd_with(Attrs::new().drained_event(true)).unwrap();
        qp.wait_drained(PATIENCE).unwrap();
        qp
    };
    let qp = drained(&rig);
    assert!(is_readable(&events, PATIENCE));
    let (event, number) = (events.wait(PATIENCE).unwrap(), qp.qp_num());
    drop(qp);
    assert_eq!(event, Event::SendQueueDrained(number));

    rig.cq.arm().unwrap();
    let mut qp = drained(&rig);
    qp.post_recv(1, ()).unwrap();
    let qp = qp.into_error().unwrap();
    thread::sleep(BRIEFLY);
    let (_spy, calls) = interpose::record();
    drop((qp, rig, events));
    assert_eq!(calls.borrow().last(), Some(&"ibv_close_device"));
}

#[test]
fn a_channel_does_the_same_work_for_a_cq_however_many_it_has() {
    needs!(CqEvents);
    // Other tests' queues would decide when the tables of the process grow.
    if !process::is_rerun() {
        return process::rerun(|alone| alone);
    }
    let rig = Rig::new();
    let channel = rig.device.create_channel().unwrap();
    let work_for_one = || {
        let (_spy, calls) = interpose::record();
        let before = heap::allocations();
        let mut side = on_channel(&rig, &channel);
        side.cq.arm().unwrap();
        assert_eq!(channel.poll().unwrap(), None);
        drop(side);
        (heap::allocations() - before, calls.take().len())
    };
    // The least of a few, since a table may grow in any one.
    let alone = [(); 3].map(|()| work_for_one()).into_iter().min();
    let _others: Vec<Rig> = (0..100).map(|_| on_channel(&rig, &channel)).collect();
    assert_eq!([(); 3].map(|()| work_for_one()).into_iter().min(), alone);
}

#[test]
fn another_thread_ends_a_wait_whether_it_sleeps_or_spins() {
    let device = Device::open_default().unwrap();
    for spin in [Duration::ZERO, Duration::MAX] {
        let mut cq = device.create_cq_with(CqConfig::new(1).spin(spin)).unwrap();
        // The delays put the interrupt before, into and after the arming.
        for delay in (0..40).map(|step| Duration::from_micros(step * step * 5)) {
            let handle = cq.handle();
            let other = thread::spawn(move || {
                thread::sleep(delay);
                handle.interrupt();
            });
            assert_eq!(cq.wait(PATIENCE).unwrap_err().kind(), ErrorKind::Interrupted);
            other.join().unwrap();
        }
        assert_eq!(cq.wait(Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
    }
}

#[test]
fn a_signal_handler_ends_a_wait() {
    static CQ: std::sync::OnceLock<CqHandle> = std::sync::OnceLock::new();
    extern "C" fn on_signal(_: libc::c_int) {
        CQ.get().inspect(|cq| cq.interrupt());
    }
    let mut cq = Device::open_default().unwrap().create_cq(1).unwrap();
    CQ.set(cq.handle()).unwrap();
    // SAFETY: the handler is safe in a signal, and no other test uses this one.
    let waiter = unsafe {
        libc::signal(libc::SIGUSR2, on_signal as *const () as libc::sighandler_t);
        libc::pthread_self()
    };
    let other = thread::spawn(move || {
        thread::sleep(Duration::from_millis(50));
        // SAFETY: that thread joins this one.
        unsafe { libc::pthread_kill(waiter, libc::SIGUSR2) }
    });
    assert_eq!(cq.wait(PATIENCE).unwrap_err().kind(), ErrorKind::Interrupted);
    assert_eq!(other.join().unwrap(), 0);
}

#[test]
fn an_interrupt_comes_before_a_result_and_loses_none() {
    needs!(Rc);
    let mut rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    // With no receive there, the send stays in flight.
    a.post_send(1, ()).unwrap();
    rig.cq.handle().interrupt();
    let error = a.wait_for_sends(&mut rig.cq, PATIENCE).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Interrupted);
    b.post_recv(2, ()).unwrap();
    a.wait_for_sends(&mut rig.cq, PATIENCE).unwrap();

    rig.cq.handle().interrupt();
    assert_eq!(rig.cq.wait(PATIENCE).unwrap_err().kind(), ErrorKind::Interrupted);
    let mut tags = [(); 2].map(|()| rig.cq.wait(PATIENCE).unwrap().tag());
    tags.sort_unstable();
    assert_eq!(tags, [1, 2]);
}
