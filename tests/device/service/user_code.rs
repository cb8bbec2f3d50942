//! The user's code that the library comes to run: the `Drop` of memory's owner, and wakers.

use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};

use super::*;

/// Owns eight bytes, and runs a closure when it is dropped.
struct OnDrop(Vec<u8>, Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl OnDrop {
    fn new(call: impl FnOnce() + Send + 'static) -> Self {
        Self(vec![7; 8], Mutex::new(Some(Box::new(call))))
    }
}

impl AsRef<[u8]> for OnDrop {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for OnDrop {
    fn drop(&mut self) {
        self.1.get_mut().unwrap().take().unwrap()();
    }
}

/// As a waker, it is dropped when it is woken.
impl Wake for OnDrop {
    fn wake(self: Arc<Self>) {}
}

fn owned(site: &Site, call: impl FnOnce() + Send + 'static) -> Region<ReadOnly> {
    site.pd.register_read_only_with(OnDrop::new(call), MrConfig::default().lendable()).unwrap()
}

async fn assert_driver_works(site: &Site) {
    let (a, b) = soon(site.pair(&Config::default(), &Config::default())).await;
    soon(a.send(b"unharmed")).await.unwrap();
    assert_eq!(&soon(b.recv()).await.unwrap()[..], b"unharmed");
}

#[tokio::test]
async fn an_owner_may_hold_the_last_connection() {
    needs!(Rc, Windows);
    let site = Site::new();
    for case in ["posted", "in line", "lent", "given back", "flushed"] {
        let (a, b) = site.pair(&eager().send_depth(1), &eager().recv_depth(1)).await;
        let held = a.clone();
        let (dropped, was_dropped) = tokio::sync::oneshot::channel();
        let memory = owned(&site, move || _ = dropped.send(format!("{held:?}")));
        match case {
            "posted" => drop(started(a.send(memory)).await),
            "in line" => drop((started(a.send(())).await, started(a.send(memory)).await)),
            "lent" => a.lend_any(memory, Access::READ).await.unwrap().revoke(),
            "given back" => {
                let lent = a.lend_any(memory, Access::READ).await.unwrap().remote();
                b.send_with_invalidate((), lent).await.unwrap();
                a.recv().await.unwrap();
            }
            _ => {
                let _loan = a.lend_any(memory.clone(), Access::READ).await.unwrap();
                a.send(b"takes the only receive").await.unwrap();
                drop(started(a.send(memory)).await);
                a.abort();
            }
        }
        drop(a);
        assert_mentions(&soon(was_dropped).await.unwrap(), &["Connection("]);
        assert_eq!(soon(b.closed()).await.kind(), ErrorKind::Disconnected, "{case}");
    }
    assert_driver_works(&site).await;
}

#[tokio::test]
async fn an_owner_may_panic_or_block() {
    needs!(Rc);
    let site = Site::new();
    let (a, b) = site.pair(&Config::default(), &Config::default()).await;
    let (release, released) = mpsc::channel::<()>();
    let (blocks, is_blocking) = tokio::sync::oneshot::channel();
    drop(started(a.send(owned(&site, || panic!("in an owner's drop")))).await);
    drop(started(a.send(owned(&site, move || _ = (blocks.send(()), released.recv())))).await);
    soon(is_blocking).await.unwrap();
    soon(a.send(b"third")).await.unwrap();
    assert_driver_works(&site).await;
    drop(release);

    // When it has closed, what it had is free.
    let region = owned(&site, || ());
    drop(started(a.send(region.clone())).await);
    a.close().await.unwrap();
    region.deregister().unwrap();
    assert_eq!(b.snapshot().received.messages, 4);
}

#[tokio::test]
async fn a_waker_may_use_the_connection_and_panic() {
    needs!(Rc);
    let site = Site::new();
    let (a, b) = site.pair(&Config::default(), &Config::default()).await;
    let (stream, mut peer) = site.streams(&without_rnr(), &without_rnr()).await;
    let (mut reader, writer) = stream.into_split();
    let writer = Arc::new(writer);
    let (woken, wakes) = mpsc::channel();
    let mut waits: [Pin<Box<dyn Future<Output = ()>>>; 4] = [
        Box::pin(async { _ = a.send(()).await }),
        Box::pin(async { _ = b.recv().await }),
        Box::pin(async { _ = a.closed().await }),
        Box::pin(async { _ = reader.read_u8().await }),
    ];
    for wait in &mut waits {
        let all = (a.clone(), b.clone(), writer.clone(), site.driver.clone());
        let woken = woken.clone();
        let waker = Waker::from(Arc::new(OnDrop::new(move || {
            woken.send(format!("{all:?}")).unwrap();
            panic!("in a waker");
        })));
        assert!(wait.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    }
    peer.write_all(b"x").await.unwrap();
    until(|| b.snapshot().unread.messages == 1 && a.snapshot().in_flight == 0).await;
    a.abort();
    let count = std::cell::Cell::new(0);
    until(|| count.replace(count.get() + wakes.try_iter().count()) == 4).await;
    assert_driver_works(&site).await;
}
