//! How a connection ends, and who hears of it.

use futures_util::future::join_all;
use tokio::task::JoinSet;

use super::*;

/// The reasons that come to a receiver, to `closed`, to posted sends and to sends in line.
async fn reasons_after(site: &Site, end: impl AsyncFnOnce(&Connection, Connection)) -> Vec<Error> {
    let pool = site.pd.alloc_pool(16, 8).unwrap();
    let ours = eager().send_depth(2).recv_depth(4).recv_pool(&pool);
    let theirs = eager().recv_depth(1);
    let (a, b) = site.pair(&ours, &theirs).await;
    a.send(b"takes the only receive").await.unwrap();

    let mut waiters = JoinSet::new();
    for count in 0..4 {
        let sender = a.clone();
        let receiver = a.clone();
        let watcher = a.clone();
        let buffer = numbered(&pool, count);
        waiters.spawn(async move {
            let failed = sender.send(buffer).await.unwrap_err();
            let reason = failed.error().clone();
            assert_eq!(number(&failed.into_memory().unwrap()), count);
            reason
        });
        waiters.spawn(async move { receiver.recv().await.unwrap_err() });
        waiters.spawn(async move { watcher.closed().await });
    }
    assert_pending(waiters.join_next()).await;
    end(&a, b).await;

    let mut reasons = soon(waiters.join_all()).await;
    assert_eq!(pool.available(), pool.count());
    reasons.extend([a.send(()).await.unwrap_err().into(), a.close().await.unwrap_err()]);
    assert!(
        reasons.iter().all(|reason| reason.to_string() == reasons[0].to_string()),
        "{reasons:?}"
    );
    reasons
}

#[tokio::test]
async fn every_waiter_gets_the_same_reason() {
    needs!(Rc);
    let site = Site::new();
    let left = reasons_after(&site, async |_, peer| drop(peer)).await;
    // A send may meet the peer's dead queue pair before the news has come.
    assert!(
        left[0].kind() == ErrorKind::Disconnected
            || left[0].status() == Some(Status::RetryExceeded),
        "{left:?}"
    );
    let aborted = reasons_after(&site, async |ours, peer| {
        ours.abort();
        assert_eq!(peer.closed().await.kind(), ErrorKind::Disconnected);
    });
    assert_eq!(aborted.await[0].kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn the_reason_is_the_failure_and_not_a_flush_that_it_caused() {
    needs!(Rc);
    let site = Site::new();
    let (socket, peer) = Plain::start(1);
    let a = Connection::over(&site.driver, socket, &Config::default()).await.unwrap();
    let peer = peer.await.unwrap();
    let real = peer.rig.exposed(8);
    let wrong =
        RemoteSlice::new(real.remote().address() + 4096, 8, real.remote().key(), Access::all());
    let (received, written, behind) =
        tokio::join!(a.recv(), a.write(b"x", wrong.unwrap()), a.send(()));
    for reason in [received.unwrap_err(), written.unwrap_err().into(), behind.unwrap_err().into()] {
        assert_eq!(reason.status(), Some(Status::RemoteAccess), "{reason}");
    }
}

#[tokio::test]
async fn a_graceful_close_finishes_a_send_of_4_mib() {
    needs!(Rc);
    let site = Site::new();
    let data = pattern(4 << 20);
    let large =
        Config::default().recv_depth(1).recv_pool(&site.pd.alloc_pool(2, data.len()).unwrap());
    for awaits_the_close in [true, false] {
        let (a, b) = site.pair(&Config::default().timeout(2 * PATIENCE), &large).await;
        drop(started(a.send(site.pd.alloc_from(&data).unwrap())).await);
        if awaits_the_close {
            let (closed, late) = tokio::join!(biased; a.close(), a.send(b"late"));
            closed.unwrap();
            assert_eq!(late.unwrap_err().kind(), ErrorKind::Closed);
        }
        drop(a);
        // The message outlasts the connection.
        assert_eq!(soon(b.closed()).await.kind(), ErrorKind::Disconnected);
        assert!(b.recv().await.unwrap()[..] == data);
        assert_eq!(b.recv().await.unwrap_err().kind(), ErrorKind::Disconnected);
        b.close().await.unwrap();
    }
}

#[tokio::test]
async fn a_close_finishes_the_requests_in_line() {
    needs!(Rc);
    let site = Site::new();
    let (a, b) = site.pair(&eager().send_depth(1), &eager().recv_depth(1)).await;
    let sends = started(join_all((0..10).map(|count| a.send_with_imm((), count)))).await;
    let receive = async {
        for count in 0..10 {
            assert_eq!(b.recv().await.unwrap().imm(), Some(count));
        }
    };
    soon(async { tokio::join!(a.close(), receive).0.unwrap() }).await;
    assert!(sends.await.iter().all(Result::is_ok));
}

#[tokio::test]
async fn a_dropped_connection_finishes_though_its_peer_sends_before_it_reads() {
    needs!(Rc);
    let site = Site::new();
    let config = eager().recv_depth(1);
    let (a, b) = site.pair(&config, &config).await;
    a.send(b"fits").await.unwrap();
    drop(started(a.send(b"waits")).await);
    drop(a);
    for _ in 0..10 {
        soon(b.send(b"unread")).await.unwrap();
    }
    assert_eq!(&b.recv().await.unwrap()[..], b"fits");
    assert_eq!(&soon(b.recv()).await.unwrap()[..], b"waits");
    assert_eq!(soon(b.closed()).await.kind(), ErrorKind::Disconnected);
}

#[tokio::test]
async fn a_close_has_a_deadline() {
    needs!(Rc);
    let site = Site::new();
    let (a, _deaf) = site.pair(&Config::default(), &Config::default().recv_depth(1)).await;
    a.send(b"fits").await.unwrap();
    drop(started(a.send(b"does not")).await);
    let closing = started(a.close()).await;
    skip(Duration::from_secs(30)).await;
    assert_mentions(&soon(closing).await.unwrap_err(), &["did not take what was sent within 30s"]);
}

#[tokio::test]
async fn the_keepalive_is_invisible_and_finds_a_silent_death() {
    needs!(Rc);
    let site = Site::new();
    let connect = async |config: Config| {
        let (socket, peer) = Plain::start(2);
        (Connection::over(&site.driver, socket, &config).await.unwrap(), peer.await.unwrap())
    };
    let (watchful, mut first) =
        connect(Config::default().send_depth(1).keepalive(BRIEFLY / 10)).await;
    let (trusting, mut second) = connect(Config::default().keepalive(Duration::MAX)).await;

    assert_pending(watchful.closed()).await;
    watchful.send(b"the only message").await.unwrap();
    assert_eq!(first.receive().await, (None, b"the only message".to_vec()));
    assert_pending(first.rig.cq.next()).await;

    // Their sockets stay open.
    first.qp.fail().and_then(|()| second.qp.fail()).unwrap();
    let reason = soon(watchful.recv()).await.unwrap_err();
    assert_eq!(reason.kind(), ErrorKind::TimedOut, "{reason}");
    assert_mentions(&reason, &["keepalive", "retries exceeded"]);
    assert_pending(trusting.closed()).await;
}

#[tokio::test]
async fn a_probe_has_a_deadline_where_the_device_has_none() {
    needs!(Rc);
    let site = Site::new();
    let endless = Attrs::new().timeout(AckTimeout::NEVER);
    let config =
        Config::default().keepalive(BRIEFLY).timeout(PATIENCE / 6).attrs(Attrs::new(), endless);
    let (socket, peer) = Plain::start(1);
    let a = Connection::over(&site.driver, socket, &config).await.unwrap();
    let mut peer = peer.await.unwrap();
    peer.qp.fail().unwrap();
    assert_mentions(&soon(a.closed()).await, &["did not answer within 5s"]);
}

#[tokio::test]
async fn the_keepalive_spares_a_peer_that_is_slow_to_receive() {
    needs!(Rc);
    let site = Site::new();
    let (a, b) = site.pair(&eager().keepalive(PATIENCE), &eager().recv_depth(1)).await;
    a.send(b"fits").await.unwrap();
    let held_back = started(a.send(b"waits")).await;
    skip(10 * PATIENCE).await;
    b.recv().await.unwrap();
    soon(held_back).await.unwrap();
}

#[tokio::test]
async fn a_cq_that_fails_ends_its_connections() {
    needs!(Rc, Verbs);
    let site = Site::new();
    let (a, b) = site.pair(&Config::default(), &Config::default()).await;
    let _dead = interpose::fail("ibv_poll_cq", libc::EIO);
    let (sent, received) = soon(async { tokio::join!(a.send(b"x"), b.recv()) }).await;
    assert_mentions(&sent.unwrap_err(), &["poll the CQ"]);
    assert_mentions(&received.unwrap_err(), &["poll the CQ"]);
}

#[test]
fn a_connection_that_outlives_its_runtime_says_so() {
    needs!(Rc);
    let config = Config::default();
    let (a, _b) = runtime().block_on(async { Site::new().pair(&config, &config).await });
    assert_mentions(&runtime().block_on(soon(a.recv())).unwrap_err(), &["has shut down"]);
}

#[test]
fn a_runtime_without_io_leaves_nobody_waiting() {
    needs!(Rc);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        let site = Site::new();
        let config = Config::default();
        let (here, there) = tokio::io::duplex(1024);
        let over = async |end| Connection::over(&site.driver, end, &config).await?.recv().await;
        let (first, second) = soon(async { tokio::join!(over(here), over(there)) }).await;
        let late = Connection::over(&site.driver, tokio::io::empty(), &config).await;
        for error in [first.unwrap_err(), second.unwrap_err(), late.unwrap_err()] {
            assert_mentions(&error, &["`enable_all`"]);
        }
    });
}

#[tokio::test]
async fn a_message_that_is_too_long_names_the_setting() {
    needs!(Rc);
    let site = Site::new();
    let (a, b) = site.pair(&Config::default(), &Config::default().message_size(8)).await;
    soon(a.send(site.pd.alloc_from(&[0; 200]).unwrap())).await.unwrap_err();
    assert_mentions(&soon(b.recv()).await.unwrap_err(), &["`message_size`"]);
}

/// `apps::kv` kills a real process, and counts the server's descriptors too.
#[test]
fn a_hundred_busy_clients_die_at_once() {
    needs!(Rc);
    const CLIENTS: usize = 100;
    let server = runtime();
    let clients = runtime();
    let site = server.block_on(async { Site::new() });
    let far = clients.block_on(async { Site::new() });
    let [pool, theirs] = [&site, &far].map(|site| site.pd.alloc_pool(3 * CLIENTS, 64).unwrap());
    let config =
        |pool| Config::default().send_depth(1).recv_depth(1).recv_pool(pool).timeout(4 * PATIENCE);
    let busy = std::sync::Arc::new(tokio::sync::Semaphore::new(0));
    let mut sessions = JoinSet::new();

    for _ in 0..CLIENTS {
        let (here, there) = tokio::io::duplex(1024);
        let driver = site.driver.clone();
        let ours = config(&pool);
        let busy = busy.clone();
        let session = async move {
            let client = Connection::over(&driver, here, &ours).await?;
            client.send(client.recv().await?.into_buffer()).await?;
            busy.add_permits(1);
            loop {
                client.send(client.recv().await?.into_buffer()).await?;
            }
        };
        sessions.spawn_on(session, server.handle());
        let driver = far.driver.clone();
        let ours = config(&theirs);
        clients.spawn(async move {
            let server = Connection::over(&driver, there, &ours).await.unwrap();
            while server.send(b"again").await.is_ok() && server.recv().await.is_ok() {}
        });
    }
    let killer = std::thread::spawn(move || {
        clients.block_on(async { busy.acquire_many(CLIENTS as u32).await.map(drop) }).unwrap();
        drop((far, clients));
    });
    server.block_on(async {
        let ends: Vec<Result<()>> = timeout(8 * PATIENCE, sessions.join_all()).await.unwrap();
        for reason in ends.into_iter().map(Result::unwrap_err) {
            let is_known = reason.kind() == ErrorKind::Disconnected || reason.status().is_some();
            assert!(is_known, "{reason}");
        }
        killer.join().unwrap();
        assert_eq!((pool.available(), theirs.available()), (pool.count(), theirs.count()));
        // Every task of a connection is gone, and after the driver so is its own.
        let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
        until(|| tasks() == 1).await;
        drop(site);
        until(|| tasks() == 0).await;
    });
}
