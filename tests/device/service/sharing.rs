//! Connections that share an SRQ or a pool. One client cannot stop another.

use qpair::service::{Message, Wait};
use tokio::task::JoinSet;

use super::*;

struct Server {
    site: Site,
    pool: Pool,
    driver: Driver,
}

impl Server {
    fn on_srq(depth: u32, buffers: usize) -> Self {
        let site = Site::new();
        let srq = site.pd.create_srq::<Rc>(SrqConfig::new(depth)).unwrap();
        let pool = site.pd.alloc_pool(buffers, 64).unwrap();
        Self { driver: Driver::with_srq(&site.pd, srq, &pool).unwrap(), pool, site }
    }

    /// A client, and the server's end.
    async fn connect(&self, config: &Config) -> (Connection, Connection) {
        let (here, there) = tokio::io::duplex(1024);
        let deep = eager().send_depth(64);
        let client = Connection::over(&self.site.driver, here, &deep);
        tokio::try_join!(client, Connection::over(&self.driver, there, config)).unwrap()
    }
}

/// Sends the numbers below `count`, without waiting for anything but the send queue.
fn flood(client: Connection, count: u32) -> tokio::task::JoinHandle<Connection> {
    tokio::spawn(async move {
        let numbers = Vec::from_iter((0..count.into()).map(u64::to_be_bytes));
        futures_util::future::join_all(numbers.iter().map(|it| client.send(it))).await;
        client
    })
}

async fn assert_served((client, served): &(Connection, Connection)) {
    for _ in 0..5 {
        soon(client.send(b"polite")).await.unwrap();
        assert_eq!(&soon(served.recv()).await.unwrap()[..], b"polite");
    }
}

async fn take_in_order(from: &Connection, numbers: std::ops::Range<u64>) -> Vec<Message> {
    let mut kept = Vec::new();
    for expected in numbers {
        kept.push(soon(from.recv()).await.unwrap());
        assert_eq!(number(kept.last().unwrap()), expected);
    }
    kept
}

#[tokio::test]
async fn a_fast_client_of_a_server_that_only_receives_is_never_cut_off() {
    needs!(Rc, Srq);
    let server = Server::on_srq(256, 300);
    let idle = server.connect(&eager()).await;
    let (client, served) = server.connect(&eager()).await;
    let _flood = flood(client, 600);
    until(|| served.snapshot().unread.messages > 100).await;
    for expected in 0..600 {
        assert_eq!(number(&soon(served.recv()).await.unwrap()), expected);
    }
    assert_served(&idle).await;
    until(|| server.driver.srq_pending() == 256).await;
}

#[tokio::test]
async fn messages_that_handlers_keep_do_not_use_up_an_srq() {
    needs!(Rc, Srq);
    let server = Server::on_srq(8, 16);
    let polite = server.connect(&eager()).await;
    let (greedy, served) = server.connect(&eager()).await;
    let _greedy = flood(greedy, 26);
    // Half of the pool, and then as many copies as it has buffers.
    let mut kept = take_in_order(&served, 0..16).await;
    while let Ok(message) = timeout(BRIEFLY, served.recv()).await {
        kept.push(message.unwrap());
    }
    assert!(kept.len() <= 24);
    assert_served(&polite).await;

    // A copy is a buffer like any other. With those gone, the receiver that waits goes on.
    let next = kept.len() as u64;
    let rest = take_in_order(&served, next..26);
    let echo = async {
        served.send(kept.pop().unwrap().into_buffer()).await.unwrap();
        kept.clear();
    };
    drop(tokio::join!(rest, echo));
    until(|| (server.driver.srq_pending(), server.pool.available()) == (8, 8)).await;
}

#[tokio::test]
async fn a_client_whose_unread_messages_starve_the_others_is_cut_off() {
    needs!(Rc, Srq);
    let server = Server::on_srq(2, 8);
    let config = eager().recv_depth(3);
    // Alone, it is only held back. A socket that says nothing is no company.
    let (_silent, socket) = tokio::io::duplex(1024);
    let patient = config.clone().timeout(10 * PATIENCE);
    let mut connecting = Box::pin(Connection::over(&server.driver, socket, &patient));
    assert_pending(&mut connecting).await;
    let (greedy, flooded) = server.connect(&config).await;
    let _greedy = flood(greedy, 20);
    until(|| flooded.snapshot().unread.messages == 7).await;
    skip(Duration::from_secs(5)).await;
    assert_eq!(flooded.snapshot().waits_for, [Wait::Reader, Wait::Buffer]);

    let polite = server.connect(&config).await;
    assert_eq!(soon(flooded.closed()).await.kind(), ErrorKind::LimitExceeded);
    assert_served(&polite).await;
    // As many copies as the pool has buffers, and then all of the pool but one. None is lost.
    take_in_order(&flooded, 0..15).await;
    assert_mentions(&soon(flooded.recv()).await.unwrap_err(), &["15 messages ahead"]);
}

#[tokio::test]
async fn so_is_one_whose_reader_lets_only_a_trickle_through() {
    needs!(Rc, Srq);
    let server = Server::on_srq(2, 4);
    let polite = server.connect(&eager()).await;
    let (greedy, flooded) = server.connect(&eager().recv_depth(1)).await;
    let _greedy = flood(greedy, 1000);
    let read_slowly = async {
        while flooded.recv().await.is_ok() {
            sleep(Duration::from_millis(400)).await;
        }
    };
    let reason =
        tokio::select! { biased; it = soon(flooded.closed()) => it, () = read_slowly => panic!() };
    assert_eq!(reason.kind(), ErrorKind::LimitExceeded);
    assert_served(&polite).await;
}

#[tokio::test]
async fn stalled_handlers_stop_nobody_and_lose_nothing() {
    needs!(Rc, Srq);
    let server = Server::on_srq(2, 4);
    let polite = server.connect(&eager()).await;
    let mut stalled = Vec::new();
    for count in [3, 6, 6] {
        let (client, served) = server.connect(&eager().recv_depth(6)).await;
        stalled.push((soon(flood(client, count)).await.unwrap(), served, count));
        assert_served(&polite).await;
    }
    for (_client, served, count) in stalled {
        take_in_order(&served, 0..count.into()).await;
        assert!(served.snapshot().ended.is_none());
    }
}

#[tokio::test]
async fn what_a_client_sent_before_it_left_is_kept_unless_no_copy_can_be_made() {
    needs!(Rc, Srq);
    for has_memory in [true, false] {
        let server = Server::on_srq(2, 8);
        let (leaver, flooded) = server.connect(&eager().recv_depth(1)).await;
        soon(flood(leaver, 7)).await.unwrap().close().await.unwrap();
        soon(flooded.closed()).await;
        // It registers nothing but the copies, since its own receives are the SRQ's.
        let (here, there) = tokio::io::duplex(1024);
        let _fault = (!has_memory).then(|| interpose::fail("ibv_reg_mr", libc::ENOMEM));
        let config = eager();
        let over = |end| Connection::over(&server.driver, end, &config);
        assert_served(&tokio::try_join!(over(here), over(there)).unwrap()).await;
        if has_memory {
            take_in_order(&flooded, 0..7).await;
        }
        let reason = flooded.recv().await.unwrap_err();
        assert_eq!(reason.to_string().contains("last 7 messages were dropped"), !has_memory);
    }
}

#[tokio::test]
async fn replies_can_come_from_the_pool_that_receives() {
    needs!(Rc, Srq);
    const CLIENTS: usize = 3;
    // With no depth, it is an SRQ's.
    for (depth, buffers) in [(4, 12), (4, 15), (1, 3), (1, 6), (0, 16), (0, 2)] {
        let mut server = Server::on_srq(16, buffers);
        let mut config = eager();
        if depth > 0 {
            server.pool = server.site.pd.alloc_pool(buffers, 64).unwrap();
            server.driver = server.site.driver.clone();
            config = config.recv_depth(depth).recv_pool(&server.pool);
        }
        let mut pairs = Vec::new();
        for _ in 0..CLIENTS {
            pairs.push(server.connect(&config).await);
        }
        let mut tasks = JoinSet::new();
        for (client, served) in pairs {
            let pool = server.pool.clone();
            tasks.spawn(async move {
                while let Ok(request) = served.recv().await {
                    // As a handler that asks its disk first, and keeps the request meanwhile.
                    sleep(Duration::from_millis(5)).await;
                    let mut reply = pool.take_async().await;
                    reply.set(&request).unwrap();
                    let _ = served.send(reply).await;
                }
            });
            tasks.spawn(async move {
                for count in 0u64..4 {
                    client.send(&count.to_be_bytes()).await.unwrap();
                    assert_eq!(number(&client.recv().await.unwrap()), count);
                }
            });
        }
        let answered = timeout(2 * PATIENCE, tasks.join_all()).await;
        assert!(answered.is_ok(), "at a depth of {depth}, with {buffers} buffers");
    }
}

#[tokio::test]
async fn a_probe_does_not_leave_a_receiver_that_lacks_a_copy_asleep() {
    needs!(Rc, Srq);
    let server = Server::on_srq(8, 16);
    let (client, served) = server.connect(&eager().recv_depth(1).keepalive(BRIEFLY / 150)).await;
    let _flood = flood(client, 30);
    let mut kept = take_in_order(&served, 0..16).await;
    while let Ok(message) = timeout(BRIEFLY, served.recv()).await {
        kept.push(message.unwrap());
    }
    let waiting = tokio::spawn(async move { served.recv().await.map(|it| number(&it)) });
    // Other traffic has the probes complete at any moment between the receiver's tries.
    let (here, there) = tokio::io::duplex(1024);
    let config = Config::default();
    let over = |end| Stream::over(&server.driver, end, &config);
    let (mut a, mut b) = tokio::try_join!(over(here), over(there)).unwrap();
    let _ = timeout(4 * BRIEFLY, async {
        while a.write_u8(0).await.is_ok() && b.read_u8().await.is_ok() {}
    })
    .await;
    let next = kept.len() as u64;
    drop(kept);
    assert_eq!(soon(waiting).await.unwrap().unwrap(), next);
}

#[tokio::test]
async fn a_client_that_leaves_just_before_it_would_be_cut_off_loses_nothing() {
    needs!(Rc, Srq);
    let mut all = Vec::new();
    for _ in 0..6 {
        let server = Server::on_srq(4, 8);
        let config = eager().recv_depth(1);
        all.push((server.connect(&config).await, server.connect(&config).await));
    }
    for ((client, _), _) in &all {
        flood(client.clone(), 20);
        sleep(Duration::from_millis(2)).await;
    }
    // When the first is cut off, the others are a few looks behind.
    soon(futures_util::future::select_all(all.iter().map(|it| Box::pin(it.0.1.closed())))).await;
    all.iter().for_each(|((_, served), _)| served.abort());
    sleep(BRIEFLY).await;
    for ((_, served), _) in &all {
        soon(served.closed()).await;
        take_in_order(served, 0..served.snapshot().received.messages).await;
    }
}

#[tokio::test]
async fn a_client_that_floods_before_its_handshake_has_ended_stops_nobody() {
    needs!(Rc, Srq);
    for count in [10, 200] {
        let server = Server::on_srq(4, 8);
        let polite = server.connect(&eager()).await;
        let (here, there) = tokio::io::duplex(1024);
        let config = eager().recv_depth(1).timeout(10 * PATIENCE);
        let (to_server, to_client) = tokio::io::duplex(1024);
        let mut accepting = Box::pin(Connection::over(&server.driver, to_client, &config));
        let (mut from_client, mut to_here) = tokio::io::split(there);
        let (mut from_server, mut to_there) = tokio::io::split(to_server);
        // The client's first frame gets through, and its last is late.
        let relay = async {
            let mut frame = vec![0; 8];
            from_client.read_exact(&mut frame).await.unwrap();
            frame.resize(8 + usize::from(u16::from_be_bytes([frame[6], frame[7]])), 0);
            from_client.read_exact(&mut frame[8..]).await.unwrap();
            to_there.write_all(&frame).await.unwrap();
            tokio::io::copy(&mut from_server, &mut to_here).await
        };
        let client = tokio::select! {
            client = Connection::over(&server.site.driver, here, &config) => client.unwrap(),
            _ = relay => unreachable!(),
            _ = &mut accepting => unreachable!(),
        };
        let _client = soon(flood(client, count)).await.unwrap();
        assert_served(&polite).await;
        assert_eq!(server.driver.snapshot().connections.len(), 1);

        let served = tokio::select! {
            served = accepting => served.unwrap(),
            _ = tokio::io::copy(&mut from_client, &mut to_there) => unreachable!(),
        };
        if count == 10 {
            take_in_order(&served, 0..10).await;
        } else {
            take_in_order(&served, 0..8).await;
            let loss = soon(served.recv()).await.unwrap_err();
            assert_mentions(&loss, &["last 7 messages were dropped", "had finished connecting"]);
        }
    }
}

#[tokio::test]
async fn a_copy_can_be_sent_on_in_every_domain_of_the_pool() {
    needs!(Rc, Srq);
    let (site, back) = (Site::new(), Site::new());
    let pool = Pool::new(Allocation::new(8 * 64).unwrap(), 64, &[&site.pd, &back.pd]).unwrap();
    let srq = site.pd.create_srq::<Rc>(SrqConfig::new(4)).unwrap();
    let server = Server { driver: Driver::with_srq(&site.pd, srq, &pool).unwrap(), pool, site };
    let (client, served) = server.connect(&eager()).await;
    let (onward, sink) = back.pair(&eager(), &eager()).await;
    let _flood = flood(client, 10);
    for message in take_in_order(&served, 0..10).await {
        onward.send(message.into_buffer()).await.unwrap();
    }
    take_in_order(&sink, 0..10).await;
}
