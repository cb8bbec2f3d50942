//! CQs that count posts or grow, and queue pairs without receives.

use qpair::*;

use crate::support::*;

fn counting(capacity: u32) -> Rig {
    let rig = Rig::new();
    Rig { cq: rig.device.create_cq_with(CqConfig::new(capacity).count_posts()).unwrap(), ..rig }
}

fn one_sided() -> QpConfig {
    QpConfig::default().send_depth(256).recv_depth(0).max_inline(0)
}

fn looped(rig: &Rig, config: QpConfig) -> Qp<Rts> {
    let qp = rig.init::<Rc>(config);
    let itself = qp.endpoint();
    ready(qp, &itself)
}

/// Posts sends, which find no receive and so stay in flight, until each queue pair refuses.
fn fill(qps: &mut [Qp<Rts>]) -> usize {
    let mut posted = 0;
    loop {
        let before = posted;
        for qp in qps.iter_mut() {
            match qp.post(0, Request::send(()).unsignaled()) {
                Ok(()) => posted += 1,
                Err(refused) => assert_eq!(*refused.reason(), PostError::QueueFull),
            }
        }
        if posted == before {
            return posted;
        }
    }
}

#[test]
fn two_thousand_deep_queue_pairs_share_4096_entries_and_all_flush_at_once() {
    needs!(Rc);
    let mut rig = counting(4096);
    let (mut events, region) = (rig.device.events().unwrap(), rig.exposed(8));
    // An emulated guest takes minutes for them all.
    let count = if facts().is_rxe() && !process::soaking() { 250 } else { 2000 };
    let mut qps: Vec<_> = (0..count).map(|_| looped(&rig, one_sided())).collect();
    qps.iter_mut().for_each(|qp| qp.post_write(0, (), region.remote()).unwrap());
    (0..count).for_each(|_| _ = rig.next().result().unwrap());

    // Nobody answers these, so they wait without retrying much.
    let silent = rig.init::<Rc>(one_sided());
    let at_silence = |qp: Qp<Rts>| {
        let qp =
            qp.into_reset().unwrap().into_init().unwrap().into_rtr(&silent.endpoint()).unwrap();
        qp.into_rts_with(Attrs::new().timeout(AckTimeout::NEVER)).unwrap()
    };
    let mut qps: Vec<_> = qps.into_iter().map(at_silence).collect();
    assert_eq!(fill(&mut qps), 4096);
    let _errored: Vec<_> = qps.into_iter().map(|qp| qp.into_error().unwrap()).collect();
    (0..4096).for_each(|_| assert!(status(&rig.next()).is_flush()));
    rig.assert_quiet();
    assert!(events.poll().unwrap().is_none());
}

#[test]
fn entries_come_back_with_each_result_however_the_request_ends() {
    needs!(Rc, Discarding);
    let mut rig = counting(8);
    let (mut survivor, region) = (looped(&rig, one_sided()), rig.exposed(8));
    let mut write = |pages: usize| {
        let pages = vec![Page::new(0, 4, 4); pages];
        let list = PageList::write(region.clone(), region.remote(), &pages);
        survivor.post_pages(0, list).map_err(|refused| *refused.reason())
    };
    assert!(matches!(write(9), Err(PostError::TooManyPages { limit: 8, .. })));
    type Ending = fn(Qp<Rts>) -> Box<dyn Send>;
    let endings: [Ending; 3] = [
        |qp| Box::new(qp.into_error().unwrap()),
        |qp| Box::new(qp.into_reset().unwrap()),
        |_| Box::new(()),
    ];
    for end in endings {
        let mut qp = looped(&rig, QpConfig::default());
        assert!(qp.post_send(0, &[0; 4096]).is_err());
        let mut dropped = qp.recv_batch();
        dropped.push(0, ()).unwrap();
        drop(dropped);
        (0..8).for_each(|tag| qp.post_recv(tag, ()).unwrap());
        let _ended = end(qp);
        assert_eq!(write(1), Err(PostError::QueueFull));
        rig.take::<8>();
        write(8).unwrap();
        rig.succeed::<1>();
    }
}

#[test]
fn posters_on_several_threads_never_take_more_than_the_capacity() {
    needs!(Rc);
    let mut rig = counting(16);
    let region = rig.exposed(8);
    let qps = [(); 3].map(|()| looped(&rig, one_sided()));
    std::thread::scope(|scope| {
        let posters = qps.map(|mut qp| {
            let remote = region.remote();
            scope.spawn(move || {
                for tag in 0..300 {
                    while let Err(refused) = qp.post_write(tag, (), remote) {
                        assert_eq!(*refused.reason(), PostError::QueueFull);
                        std::thread::yield_now();
                    }
                }
                qp
            })
        });
        (0..900).for_each(|_| _ = rig.next().result().unwrap());
        assert_eq!(fill(&mut posters.map(|poster| poster.join().unwrap())), 16);
    });
}

#[test]
fn a_counting_cq_sets_an_srq_aside_and_refuses_raw_queue_pairs() {
    needs!(Rc, Srq);
    let mut rig = counting(10);
    let refused = rig.pd.create_raw_qp::<Rc>(&rig.cq, QpConfig::default()).unwrap_err();
    assert_mentions(&refused, &[if has(Need::Verbs) { "counts posts" } else { "back end" }, "raw"]);
    let [mut srq, too_deep] =
        [6, 5].map(|depth| rig.pd.create_srq::<Rc>(SrqConfig::new(depth)).unwrap());
    let mut qp = looped(&rig, QpConfig::default().srq(&srq));
    let refused = rig.pd.create_qp::<Rc>(&rig.cq, QpConfig::default().srq(&too_deep));
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::CqTooSmall);
    (0..6).for_each(|tag| srq.post_recv(tag, ()).unwrap());
    assert_eq!(fill(std::slice::from_mut(&mut qp)), 4);
    rig.succeed::<8>();
}

#[test]
fn a_queue_pair_without_receives_needs_no_room_for_them() {
    fn check<T: Link>() {
        let (mut rig, peers) = (Rig::with_capacity(256), Rig::new());
        let (mut a, mut b) = connect(rig.init::<T>(one_sided()), peers.init(QpConfig::default()));
        assert_eq!(*a.post_recv(1, ()).unwrap_err().reason(), PostError::NoReceiveQueue);
        b.post_recv(1, peers.pd.alloc(8).unwrap()).unwrap();
        let send = way(&a, &b).send(rig.buffer(b"one way"));
        a.post(2, send).unwrap();
        rig.succeed::<1>();
        assert_eq!(bytes(&{ peers }.next()), b"one way");
        assert_eq!(a.info().recv_depth, 0);
    }
    for_each_transport!(check());
}

#[test]
fn a_cq_grows_with_its_completions_in_it() {
    needs!(Rc, Verbs);
    for mut rig in [Rig::with_capacity(256), counting(256)] {
        let (mut first, region) = (looped(&rig, one_sided()), rig.exposed(8));
        (0..256).for_each(|tag| first.post_write(tag, (), region.remote()).unwrap());
        assert_eq!(rig.next().tag(), 0);

        rig.cq.grow(8).unwrap();
        assert_eq!(rig.cq.grow(u32::MAX).unwrap_err().kind(), ErrorKind::LimitExceeded);
        assert_eq!(rig.cq.capacity(), 256);
        rig.cq.grow(512).unwrap();
        let mut second = looped(&rig, one_sided());
        (256..512).for_each(|tag| second.post_write(tag, (), region.remote()).unwrap());
        let tags: Vec<_> = rig.succeed::<511>().iter().map(Completion::tag).collect();
        assert_eq!((tags, rig.cq.capacity()), ((1..512).collect(), 512));
    }
}

#[test]
fn a_cq_that_cannot_grow_says_so_and_stays_as_it_was() {
    let mut rig = Rig::with_capacity(64);
    let _driver = interpose::fail("ibv_resize_cq", libc::EOPNOTSUPP);
    let error = rig.cq.grow(128).unwrap_err();
    assert_eq!((error.kind(), rig.cq.capacity()), (ErrorKind::Unsupported, 64));
}
