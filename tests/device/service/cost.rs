//! The costs that need no profiler.

use super::*;
use crate::heap;

/// The runtime's own lists grow at their first use too.
async fn allocations_once_warm(mut round: impl AsyncFnMut()) -> u64 {
    for _ in 0..3 {
        round().await;
        tokio::task::yield_now().await;
        sleep(BRIEFLY / 5).await;
    }
    let before = heap::allocations();
    for _ in 0..20 {
        round().await;
    }
    heap::allocations() - before
}

#[tokio::test]
async fn no_request_allocates_once_warm() {
    needs!(Rc, Atomics);
    let site = Site::new();
    let pool = site.pd.alloc_pool(16, 8).unwrap();
    let region = site.exposed(8, Access::all());
    // In the second, most of them wait in line.
    for depth in [16, 2] {
        let (a, b) = site.pair(&Config::default().send_depth(depth), &Config::default()).await;
        let take = || pool.take().unwrap();
        let four = async || {
            let sent = async { tokio::try_join!(a.send(take()), a.read(take(), region.remote())) };
            let others =
                tokio::join!(sent, a.send(b"inline"), a.fetch_add(take(), region.remote(), 1));
            assert!(others.0.is_ok() && others.1.is_ok() && others.2.is_ok());
            tokio::try_join!(b.recv(), b.recv()).unwrap();
        };
        let receivers = async || _ = tokio::join!(four(), four(), four(), four());
        // As many wait at once as ever will.
        let mut waiting = Vec::new();
        for _ in 0..8 {
            waiting.push(started(b.recv()).await);
        }
        drop(waiting);
        assert_eq!(allocations_once_warm(receivers).await, 0, "at a depth of {depth}");
    }
}

#[tokio::test]
async fn a_stream_allocates_nothing_once_warm() {
    needs!(Rc);
    let config = without_rnr().message_size(256).recv_depth(4);
    let (mut a, mut b) = Site::new().streams(&config, &config).await;
    let mut room = [0; 3000];
    let round =
        async || _ = tokio::try_join!(a.write_all(&[1; 3000]), b.read_exact(&mut room)).unwrap();
    assert_eq!(allocations_once_warm(round).await, 0);
}

#[tokio::test]
async fn an_idle_driver_sleeps() {
    needs!(Rc, CqEvents);
    let (a, b) = Site::new().pair(&Config::default(), &Config::default()).await;
    tokio::try_join!(async { Ok(a.send(()).await?) }, b.recv()).unwrap();
    let (_spy, calls) = interpose::record();
    // Its last turns may still be to come, so it has a few chances.
    for _ in 0..5 {
        calls.borrow_mut().clear();
        assert_pending(b.recv()).await;
        if calls.borrow().is_empty() {
            return;
        }
    }
    panic!("it goes on with {:?}", calls.borrow().first());
}
