//! Lent windows.

use super::*;

async fn lender_and_borrower() -> (Connection, Connection, Region<Exposed>) {
    let site = Site::new();
    let config = Config::default();
    let (a, b) = site.pair(&config, &config).await;
    (a, b, site.exposed(4096, Access::NONE))
}

#[tokio::test]
async fn a_cancelled_call_leaves_its_window_lent() {
    needs!(Rc, Windows);
    let (client, server, store) = lender_and_borrower().await;
    for round in 0..3u8 {
        let call = async {
            let loan = client.lend(store.slice(8..16).unwrap(), Access::WRITE).await.unwrap();
            client.send(&loan.remote().to_bytes()).await.unwrap();
            client.recv().await.unwrap();
        };
        let request = tokio::select! {
            request = server.recv() => request.unwrap(),
            () = call => unreachable!("nobody has answered"),
        };
        assert_eq!(client.loans(), 1);

        let lent = RemoteSlice::from_bytes(&request).unwrap();
        server.write(&[round; 8], lent).await.unwrap();
        server.send_with_invalidate(b"late", lent).await.unwrap();
        let reply = client.recv().await.unwrap();
        assert_eq!((reply.returned().unwrap().to_vec(), client.loans()), (vec![round; 8], 0));
    }
}

#[tokio::test]
async fn a_revoked_range_is_out_of_reach() {
    needs!(Rc, Windows);
    let (client, server, store) = lender_and_borrower().await;
    let old = client.lend(store.clone(), Access::WRITE).await.unwrap();
    server.send_with_invalidate((), old.remote()).await.unwrap();
    client.recv().await.unwrap();

    // It has the same window, which the old loan must not take away.
    let loan = client.lend(store.clone(), Access::WRITE).await.unwrap();
    let lent = loan.remote();
    old.revoke();
    server.write(b"yes", lent).await.unwrap();
    loan.revoke();
    assert_eq!(client.loans(), 0);
    server.write(b"no!", lent).await.unwrap_err();
    assert_eq!(&store.to_vec()[..3], b"yes");
}

#[tokio::test]
async fn loans_are_limited_and_end_with_the_connection() {
    needs!(Rc, Windows);
    let (client, _server, store) = lender_and_borrower().await;
    let lend = || client.lend(store.clone(), Access::READ);
    // More at once than the limit, so that none can slip past it.
    let outcomes = futures_util::future::join_all((0..1030).map(|_| lend())).await;
    let refused: Vec<Error> = outcomes.into_iter().filter_map(Result::err).collect();
    assert_eq!((refused.len(), client.loans()), (6, 1024), "{:?}", refused.first());
    assert_eq!(refused[0].kind(), ErrorKind::LimitExceeded);
    client.close().await.unwrap();
    assert_eq!((lend().await.unwrap_err().kind(), client.loans()), (ErrorKind::Closed, 0));
}

/// On rxe a bind behind other requests takes two places in the send queue.
#[tokio::test]
async fn a_loan_waits_for_room_like_any_request() {
    needs!(Rc, Windows);
    let site = Site::new();
    let store = site.exposed(8, Access::NONE);
    for depth in 1..=4 {
        let (a, b) = site.pair(&Config::default().send_depth(depth), &Config::default()).await;
        let call = async |_| tokio::join!(biased; a.send(()), a.lend(store.clone(), Access::WRITE));
        for (sent, loan) in soon(futures_util::future::join_all((0..6).map(call))).await {
            sent.unwrap();
            b.write(b"x", loan.unwrap().remote()).await.unwrap();
        }
        a.close().await.unwrap();
    }
}

/// On rxe what fails is the read that the library puts before the bind, which has no tag of ours.
#[tokio::test]
async fn a_loan_to_a_dead_peer_ends_only_its_own_connection() {
    needs!(Rc, Windows);
    let site = Site::new();
    let config = Config::default();
    let (first, second) = site.pair(&config, &config).await;
    let (socket, peer) = Plain::start(1);
    let lender = Connection::over(&site.driver, socket, &config).await.unwrap();
    let mut peer = peer.await.unwrap();
    let store = site.exposed(8, Access::NONE);

    // The driver gets no turn meanwhile, so the bind finds this send still in the queue.
    let _unpolled = started(lender.send(())).await;
    peer.rig.next().result().unwrap();
    peer.qp.fail().unwrap();
    let lend = async { tokio::join!(biased; lender.lend(store, Access::READ), lender.send(())) };
    let failed = soon(lend).await.1.unwrap_err();
    assert_eq!(failed.error().status(), Some(Status::RetryExceeded), "{failed}");

    first.send(b"unharmed").await.unwrap();
    assert_eq!(&second.recv().await.unwrap()[..], b"unharmed");
}

#[tokio::test]
async fn a_loan_that_the_peer_never_heard_of_ends_with_its_call() {
    needs!(Rc, Windows);
    let site = Site::new();
    let (a, b) = site.pair(&eager().send_depth(1), &eager().recv_depth(1)).await;
    let store = site.exposed(8, Access::NONE);
    let lend = async || a.lend(store.clone(), Access::WRITE).await.unwrap();
    let [unpolled, refused, in_line, sent] =
        [lend().await, lend().await, lend().await, lend().await];

    drop(a.send_lending((), &unpolled));
    assert_eq!(a.loans(), 3);
    drop(started(a.send_lending(&[0; 4096], &refused)).await);
    assert_eq!(a.loans(), 2);
    let message = sent.remote().to_bytes();
    let posted = started(a.send_lending(&message, &sent)).await;
    let mut waiting = Box::pin(a.send_lending((), &in_line));
    assert!(poll_once(waiting.as_mut()).await.is_pending());
    drop((waiting, posted));
    assert_eq!(a.loans(), 1);

    let lent = RemoteSlice::from_bytes(&b.recv().await.unwrap()).unwrap();
    b.write(b"in time!", lent).await.unwrap();
    b.send_with_invalidate((), lent).await.unwrap();
    assert_eq!(a.recv().await.unwrap().returned().unwrap().to_vec(), b"in time!");
    let awaited = lend().await;
    a.send_lending((), &awaited).await.unwrap();
    assert_eq!(a.loans(), 1);
}

#[tokio::test]
async fn a_refused_announcement_ends_its_loan_and_no_other() {
    needs!(Rc, Windows);
    let (a, b, store) = lender_and_borrower().await;
    let lend = async || a.lend(store.clone(), Access::WRITE).await.unwrap();
    let refused = lend().await;
    assert_eq!(a.send_lending(&[0; 4096], &refused).await.unwrap_err().kind(), ErrorKind::Post);
    assert_eq!(a.loans(), 0);
    assert_mentions(&a.send_lending((), &refused).await.unwrap_err(), &["has ended"]);

    let loan = lend().await;
    drop(b.send_lending((), &loan));
    assert_mentions(&b.send_lending((), &loan).await.unwrap_err(), &["another connection"]);
    a.send_lending(b"the only message", &loan).await.unwrap();
    // The peer knows of it now, whatever becomes of a second message.
    a.send_lending(&[0; 4096], &loan).await.unwrap_err();
    drop(a.send_lending((), &loan));
    b.write(b"still lent", loan.remote()).await.unwrap();
    assert_eq!(&b.recv().await.unwrap()[..], b"the only message");
    assert_eq!((a.loans(), a.snapshot().received.messages), (1, 0));
}

#[tokio::test]
async fn a_refused_argument_leaves_the_others_as_they_were() {
    needs!(Rc, Windows, Atomics);
    let site = Site::new();
    let (a, _b) = site.pair(&Config::default(), &Config::default()).await;
    let foreign = Site::new().exposed(8, Access::all());
    let refused = a.lend(foreign.clone(), Access::READ).await.unwrap_err();
    assert_eq!((refused.post_error(), a.loans()), (Some(PostError::ForeignPd), 0));
    foreign.deregister().unwrap();

    let unaligned = site.exposed(16, Access::all()).remote().slice(1..).unwrap();
    let failed = a.fetch_add(site.pd.alloc(20).unwrap(), unaligned, 1).await.unwrap_err();
    assert_eq!(failed.into_memory().unwrap().len(), 20);
}

#[tokio::test]
async fn a_write_to_a_revoked_loan_is_named_as_the_cause() {
    needs!(Rc, Windows);
    let site = Site::new();
    let (a, b) = site.pair(&Config::default(), &Config::default()).await;
    let mut events = site.pd.device().events().unwrap();
    let loan = a.lend(site.exposed(8, Access::NONE), Access::WRITE).await.unwrap();
    let lent = loan.remote();
    loan.revoke();
    let failed = b.write(b"too late", lent).await.unwrap_err();
    assert_eq!(failed.error().status(), Some(Status::RemoteAccess));
    let reason = soon(a.closed()).await;
    assert_mentions(&reason, &["the peer used memory that it may not", "revoked 1 of its loans"]);

    // It is stated as a fact only after the device's event, which the program still gets.
    let fault = Event::QpAccessError(a.snapshot().qp_num);
    let has_event = std::iter::from_fn(|| events.poll().unwrap()).any(|event| event == fault);
    assert!(has_event || !reason.to_string().starts_with("the peer used"), "{reason}");
}

#[tokio::test]
async fn the_range_of_a_cancelled_call_can_be_awaited() {
    needs!(Rc, Windows);
    let (a, b, store) = lender_and_borrower().await;
    let part = |range: std::ops::Range<usize>| store.slice(range).unwrap();
    let lend = async |range| a.lend(part(range), Access::WRITE).await.unwrap();
    let cancelled = lend(8..16).await.remote();
    for beside in [0..8, 16..24, 12..12] {
        soon(a.reclaimed(&part(beside))).await;
    }
    let overlapping = part(15..20);
    let mut reclaimed = started(a.reclaimed(&overlapping)).await;
    b.write(b"late", cancelled).await.unwrap();
    assert_pending(&mut reclaimed).await;
    // Nobody has to receive the reply.
    b.send_with_invalidate((), cancelled).await.unwrap();
    soon(reclaimed).await;

    let [revoked, outlived] = [lend(0..8).await, lend(8..16).await];
    let first = part(0..8);
    let reclaimed = started(a.reclaimed(&first)).await;
    let mut ended = started(outlived.ended()).await;
    revoked.revoke();
    soon(reclaimed).await;
    assert_pending(&mut ended).await;
    drop(b);
    soon(ended).await;
}

#[tokio::test]
async fn read_only_memory_is_lent_only_for_reading() {
    needs!(Rc, Windows);
    let site = Site::new();
    let (a, b) = site.pair(&Config::default(), &Config::default()).await;
    let of_ours = |config| site.pd.register_read_only_with(b"our bytes".to_vec(), config).unwrap();
    let unprepared = a.lend_any(of_ours(MrConfig::default()), Access::READ).await.unwrap_err();
    assert_mentions(&unprepared, &["`MrConfig::lendable`"]);

    let allocated = site.pd.register_read_only(Allocation::new(9).unwrap(), Access::NONE).unwrap();
    for region in [allocated, of_ours(MrConfig::default().lendable())] {
        for access in [Access::WRITE, Access::ATOMIC, Access::READ | Access::WRITE] {
            assert_mentions(&a.lend_any(region.clone(), access).await.unwrap_err(), &["only with"]);
        }
        let lent = a.lend_any(region.slice(4..).unwrap(), Access::READ).await.unwrap().remote();
        assert_eq!(
            b.read(site.pd.alloc_from(b"other").unwrap(), lent).await.unwrap()[..],
            region[4..]
        );
        b.send_with_invalidate((), lent).await.unwrap();
        let reply = a.recv().await.unwrap();
        assert!(
            matches!(reply.returned_memory(), Some(Memory::ReadOnly(it)) if it[..] == region[4..])
        );
        assert!(reply.returned().is_none());
        drop(reply);
        region.deregister().unwrap();
    }
}

#[tokio::test]
async fn device_memory_is_lent_like_any_other() {
    needs!(Rc, Windows);
    let site = Site::new();
    let (a, b) = site.pair(&Config::default(), &Config::default()).await;
    let [gpu, _] = crate::memory::gpu::untouchable([&site.pd; 2], ());
    let loan =
        a.lend_any(gpu.slice(100..107).unwrap(), Access::READ | Access::WRITE).await.unwrap();
    b.write(b"tensors", loan.remote()).await.unwrap();
    assert_eq!(&b.read(site.pd.alloc(7).unwrap(), loan.remote()).await.unwrap()[..], b"tensors");
    b.send_with_invalidate((), loan.remote()).await.unwrap();
    let reply = a.recv().await.unwrap();
    assert!(matches!(reply.returned_memory(), Some(Memory::DmaBuf(range)) if range.len() == 7));
}
