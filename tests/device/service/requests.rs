//! A connection's requests, and the order in which they wait.

use std::pin::pin;

use futures_util::future::join_all;

use super::*;

#[tokio::test]
async fn each_request_gives_its_memory_back() {
    needs!(Rc, Atomics);
    let site = Site::new();
    let config = Config::default().qp(QpConfig::default().max_send_sge(2));
    let (a, b) = site.pair(&config, &config).await;
    let region = site.exposed(64, Access::all());
    let buffer = |bytes: &[u8]| site.pd.alloc_from(bytes).unwrap();

    assert_eq!(&a.send(buffer(b"one")).await.unwrap()[..], b"one");
    a.send_with_imm(b"two", 2).await.unwrap();
    let list = a.send(SgList::new().with(buffer(b"thr")).with(buffer(b"ee"))).await.unwrap();
    assert_eq!(list.len(), 2);
    a.write_with_imm(buffer(b"four"), region.remote(), 4).await.unwrap();
    a.send(()).await.unwrap();
    let expected: [(&[u8], _, _); 5] = [
        (b"one", None, None),
        (b"two", Some(2), None),
        (b"three", None, None),
        (b"", Some(4), Some(4)),
        (b"", None, None),
    ];
    for expected in expected {
        let message = b.recv().await.unwrap();
        assert_eq!((&message[..], message.imm(), message.written()), expected);
    }

    a.write(b"teen", region.remote().slice(4..).unwrap()).await.unwrap();
    assert_eq!(&a.read(buffer(&[0; 8]), region.remote()).await.unwrap()[..], b"fourteen");
    let word = region.remote().slice(8..).unwrap();
    let (old, scratch) = a.fetch_add(buffer(&[9; 64]), word, 5).await.unwrap();
    let (before_swap, _) = a.compare_swap(scratch, word, 5, 77).await.unwrap();
    assert_eq!((old, before_swap, region.load(8).unwrap()), (0, 5, 77));
}

#[tokio::test]
async fn a_refusal_gives_the_memory_back_and_spares_the_connection() {
    needs!(Rc);
    let site = Site::new();
    let (a, b) = site.pair(&Config::default().send_depth(1), &Config::default()).await;
    let small = site.exposed(8, Access::all());
    let too_long = || a.write(site.pd.alloc(9).unwrap(), small.remote());

    let at_once = too_long().await.unwrap_err();
    let (_, in_line, _) = tokio::join!(a.send(b"first"), too_long(), a.send(b"last"));
    for failed in [at_once, in_line.unwrap_err()] {
        assert!(matches!(failed.error().post_error(), Some(PostError::RemoteOutOfBounds { .. })));
        assert_eq!(failed.into_memory().unwrap().len(), 9);
    }
    assert_mentions(&a.send(&[0; 1000]).await.unwrap_err(), &["do not fit inline"]);
    assert_eq!(&b.recv().await.unwrap()[..], b"first");
    assert_eq!(&b.recv().await.unwrap()[..], b"last");
}

#[tokio::test]
async fn a_full_queue_serves_in_order_of_arrival() {
    needs!(Rc);
    let site = Site::new();
    let (a, b) = site.pair(&eager().send_depth(2), &eager().recv_depth(1)).await;
    let words: Vec<[u8; 8]> = (0..40).map(u64::to_be_bytes).collect();
    let mut waiting = Vec::new();
    for word in &words[..30] {
        waiting.push(started(a.send(word)).await);
    }
    // Nobody polls those again, and they hold up nothing. Latecomers get no free slot before them.
    for expected in 0..40 {
        assert_eq!(number(&soon(b.recv()).await.unwrap()), expected);
        if let Some(word) = words.get(30 + expected as usize) {
            waiting.push(started(a.send(word)).await);
        }
    }
    assert!(soon(join_all(waiting)).await.iter().all(Result::is_ok));
}

#[tokio::test]
async fn waiting_receivers_are_served_in_turn() {
    needs!(Rc);
    let site = Site::new();
    let (a, b) = site.pair(&Config::default(), &Config::default()).await;
    let mut receivers = Vec::new();
    for _ in 0..8 {
        let b = b.clone();
        receivers.push(tokio::spawn(async move { number(&b.recv().await.unwrap()) }));
        tokio::task::yield_now().await;
    }
    for (turn, receiver) in (0u64..).zip(receivers) {
        a.send(&turn.to_be_bytes()).await.unwrap();
        assert_eq!(soon(receiver).await.unwrap(), turn);
    }
}

#[test]
fn many_tasks_share_many_connections_and_one_driver() {
    needs!(Rc);
    const EACH: u64 = 20;
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(3).enable_all().build().unwrap().block_on(async {
        let site = Site::new();
        let mut tasks = tokio::task::JoinSet::new();
        let config = eager().send_depth(2);
        let pool = site.pd.alloc_pool(4, 8).unwrap();
        for link in 0..4 {
            let (a, b) = site.pair(&config, &config).await;
            for task in 0..4 {
                let a = a.clone();
                let pool = pool.clone();
                tasks.spawn(async move {
                    for count in 0..EACH {
                        let mut buffer = pool.take_async().await;
                        buffer.set(&[link, task, count as u8]).unwrap();
                        a.send(buffer).await.unwrap();
                    }
                });
            }
            tasks.spawn(async move {
                let mut counts = [0; 4];
                while let Ok(message) = b.recv().await {
                    let task = usize::from(message[1]);
                    assert_eq!((message[0], message[2]), (link, counts[task]));
                    counts[task] += 1;
                }
                assert_eq!(counts, [EACH as u8; 4]);
            });
        }
        soon(tasks.join_all()).await;
    });
}

#[tokio::test]
async fn kept_messages_hold_the_peer_back_until_one_is_dropped() {
    needs!(Rc);
    let site = Site::new();
    let (a, b) = site.pair(&eager(), &eager().recv_depth(2)).await;
    let mut kept = Vec::new();
    for _ in 0..4 {
        a.send(b"kept").await.unwrap();
        kept.push(b.recv().await.unwrap());
    }
    let mut fifth = started(a.send(b"fifth")).await;
    assert_pending(&mut fifth).await;
    kept.pop();
    soon(fifth).await.unwrap();
    assert_eq!(&b.recv().await.unwrap()[..], b"fifth");
}

#[tokio::test]
async fn bad_settings_are_refused_by_name() {
    needs!(Rc);
    let site = Site::new();
    let foreign = site.pd.device().alloc_pd().unwrap().alloc_pool(16, 8).unwrap();
    let small = site.pd.alloc_pool(15, 8).unwrap();
    let cases = [
        (Config::default().recv_depth(0), "`recv_depth`"),
        (Config::default().send_depth(u32::MAX), "send_depth is 4294967295"),
        (Config::default().keepalive(Duration::ZERO), "`keepalive`"),
        (Config::default().message_size(usize::MAX), "a buffer holds"),
        (Config::default().message_size(1 << 40), "`message_size`"),
        (Config::default().recv_pool(&small), "15 of its 15 buffers free"),
        (Config::default().recv_pool(&small).message_size(9), "hold only 8 bytes"),
        (Config::default().recv_pool(&foreign), "another protection domain"),
        (Config::default().timeout(BRIEFLY), "did not come within 150ms"),
    ];
    for (config, why) in cases {
        let (here, _silent) = tokio::io::duplex(1024);
        assert_mentions(&Connection::over(&site.driver, here, &config).await.unwrap_err(), &[why]);
    }
    let (here, _) = tokio::io::duplex(1024);
    let tiny = Stream::over(&site.driver, here, &Config::default().message_size(63)).await;
    assert_mentions(&tiny.unwrap_err(), &["at least 64"]);
    let outside = std::thread::spawn(move || Driver::new(&site.pd).unwrap_err()).join().unwrap();
    assert_mentions(&outside, &["inside a tokio runtime"]);
}

#[tokio::test]
async fn a_future_wakes_the_task_that_polled_it_last() {
    needs!(Rc);
    let site = Site::new();
    let (a, b) = site.pair(&Config::default(), &Config::default()).await;
    // Each round finds the wakers that the one before has left.
    for _ in 0..3 {
        let a = a.clone();
        let b = b.clone();
        let receive = started(async move { b.recv().await.map(drop) }).await;
        let send = started(async move { a.send(()).await }).await;
        let received = tokio::spawn(receive);
        let sent = tokio::spawn(send);
        soon(received).await.unwrap().unwrap();
        soon(sent).await.unwrap().unwrap();
    }
}

/// Otherwise a task that watches more than 128 would spin, and never reach the last.
#[tokio::test]
async fn looking_at_idle_connections_does_not_use_up_a_tasks_turn() {
    needs!(Rc);
    let site = Site::new();
    let config = without_rnr().message_size(64).send_depth(1).recv_depth(1);
    let (connection, _peer) = site.pair(&config, &config).await;
    let (mut stream, _peer) = site.streams(&config, &config).await;
    stream.write_all(&[0; 128]).await.unwrap();
    for _ in 0..200 {
        assert!(poll_once(pin!(connection.recv())).await.is_pending());
        assert!(poll_once(pin!(stream.read_u8())).await.is_pending());
        assert!(poll_once(pin!(stream.write_u8(0))).await.is_pending());
    }
    assert!(tokio::task::coop::has_budget_remaining());
}

#[tokio::test]
async fn a_driver_takes_any_number_of_connections_without_resizing_a_cq() {
    needs!(Rc);
    let _cannot_resize = interpose::fail("ibv_resize_cq", libc::EOPNOTSUPP);
    let site = Site::new();
    let deep = Config::default().send_depth(4000);
    let mut pairs = vec![site.pair(&deep, &deep).await, site.pair(&deep, &deep).await];
    assert_eq!(site.driver.snapshot().cqs.len(), 1);
    drop(started(pairs[0].0.send(b"meanwhile")).await);
    for _ in 0..3 {
        pairs.push(site.pair(&deep, &deep).await);
    }
    assert_eq!(site.driver.snapshot().cqs, [16384; 3]);
    assert_eq!(&soon(pairs[0].1.recv()).await.unwrap()[..], b"meanwhile");
    for (a, b) in pairs {
        soon(a.send(b"after")).await.unwrap();
        assert_eq!(&soon(b.recv()).await.unwrap()[..], b"after");
    }

    // Their room is used again, and the tasks end with the driver.
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    until(|| tasks() == 3).await;
    let pair = site.pair(&deep, &deep).await;
    assert_eq!(site.driver.snapshot().cqs.len(), 3);
    drop((pair, site));
    until(|| tasks() == 0).await;
}

#[tokio::test]
async fn no_setting_aborts_the_process() {
    needs!(Rc, Srq);
    let site = Site::new();
    let pool = site.pd.alloc_pool(64, 64).unwrap();
    let srq = site.pd.create_srq::<Rc>(SrqConfig::new(4)).unwrap();
    let on_srq = Driver::with_srq(&site.pd, srq, &pool).unwrap();
    let usual = Config::default();
    let mut settings = vec![usual.clone().qp(QpConfig::default().max_inline(u32::MAX))];
    for depth in [u32::MAX, (1 << 24) - 1] {
        settings.extend([usual.clone().recv_depth(depth), usual.clone().send_depth(depth)]);
    }
    settings.extend([0, 1 << 32, usize::MAX].map(|size| usual.clone().message_size(size)));
    for time in [Duration::MAX, Duration::from_nanos(1)] {
        settings.push(usual.clone().keepalive(time).timeout(time).linger(time));
    }

    // Each either works or is refused. The peer has usual settings, and so a deadline.
    let mut worked = 0;
    for absurd in settings {
        let shared = absurd.clone().recv_pool(&pool);
        for (driver, ours) in [(&site.driver, &absurd), (&site.driver, &shared), (&on_srq, &absurd)]
        {
            let (here, there) = tokio::io::duplex(4096);
            let connect = Connection::over(driver, here, ours);
            if let Ok((a, b)) =
                tokio::try_join!(connect, Connection::over(&site.driver, there, &usual))
            {
                worked += usize::from(b.send(()).await.is_ok() && soon(a.recv()).await.is_ok());
                let _ = soon(a.close()).await;
            }
        }
        let (here, there) = tokio::io::duplex(4096);
        let connect = Stream::over(&site.driver, here, &absurd);
        if let Ok((a, b)) = tokio::try_join!(connect, Stream::over(&site.driver, there, &usual)) {
            drop(a);
            worked += usize::from(read_until_over(b).await.1.is_ok());
        }
    }
    assert!(worked >= 6, "{worked}");
}
