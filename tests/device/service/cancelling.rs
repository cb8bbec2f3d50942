//! Futures that are dropped wherever they can wait. `QPAIR_SEED` chooses what is dropped when.

use std::cell::RefCell;
use std::pin::pin;

use tokio::task::yield_now;

use super::*;

pub struct Dice(u64);

impl Dice {
    pub fn new() -> Self {
        Self(setting("QPAIR_SEED", 1))
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0 += 1 << 32;
        xxhash_rust::xxh3::xxh3_64(&self.0.to_le_bytes()) as usize % bound
    }
}

/// Drops `future` at its `polls`-th wait, once that wait is over if `when_woken`.
pub async fn cut_short<F: Future>(
    future: F,
    mut polls: usize,
    when_woken: bool,
) -> Option<F::Output> {
    let mut future = pin!(future);
    std::future::poll_fn(|context| {
        if polls == 0 {
            return Poll::Ready(None);
        }
        polls -= 1;
        match future.as_mut().poll(context) {
            Poll::Pending if polls == 0 && !when_woken => Poll::Ready(None),
            outcome => outcome.map(Some),
        }
    })
    .await
}

#[tokio::test]
async fn requests_and_receives_lose_nothing() {
    needs!(Rc, Atomics);
    let site = Site::new();
    let mut dice = Dice::new();
    let pool = site.pd.alloc_pool(64, 8).unwrap();
    let region = site.exposed(16, Access::all());
    let config = eager().send_depth(2).recv_depth(4).recv_pool(&pool);
    let (a, b) = site.pair(&config, &config).await;
    let word = region.remote();
    let confirmed = RefCell::new(vec![]);
    let received = RefCell::new(vec![]);

    let a_ = &a;
    let b_ = &b;
    let confirmed_ = &confirmed;
    let received_ = &received;
    let mut live: Vec<Pin<Box<dyn Future<Output = ()>>>> = Vec::new();
    let mut cancelled = 0;
    for step in 0..setting("QPAIR_CANCEL_STEPS", 2000) {
        match (dice.below(10), pool.take()) {
            (0..3, Some(mut buffer)) if live.len() < 12 => {
                buffer.set_len(8).unwrap();
                let kind = dice.below(10);
                live.push(Box::pin(async move {
                    match kind {
                        0 => drop(a_.write(buffer, word).await.unwrap()),
                        1 => drop(a_.read(buffer, word).await.unwrap()),
                        2 => drop(a_.fetch_add(buffer, word, 1).await.unwrap()),
                        3 => drop(a_.compare_swap(buffer, word, 1, 2).await.unwrap()),
                        4..7 => {
                            buffer.set(&step.to_be_bytes()).unwrap();
                            a_.send(buffer).await.unwrap();
                            confirmed_.borrow_mut().push(step);
                        }
                        _ => {
                            let message = b_.recv().await.unwrap();
                            received_.borrow_mut().push(number(&message));
                        }
                    }
                }));
            }
            (3, _) if !live.is_empty() => {
                drop(live.swap_remove(dice.below(live.len())));
                cancelled += 1;
            }
            (4..9, _) if !live.is_empty() => {
                let which = dice.below(live.len());
                if poll_once(live[which].as_mut()).await.is_ready() {
                    drop(live.swap_remove(which));
                }
            }
            _ => sleep(Duration::from_micros(100)).await,
        }
    }
    drop(live);

    let rest = async {
        while let Some(next) = Some(number(&b.recv().await.unwrap())).filter(|&it| it != u64::MAX) {
            received.borrow_mut().push(next);
        }
    };
    soon(async { tokio::join!(a.send(&[0xff; 8]), rest).0.unwrap() }).await;
    let confirmed = confirmed.take();
    let mut received = received.take();
    assert!(cancelled > 100 && !confirmed.is_empty(), "{cancelled} and {confirmed:?}");
    assert!(confirmed.iter().all(|sent| received.contains(sent)), "{confirmed:?} and {received:?}");
    received.sort();
    assert!(received.windows(2).all(|pair| pair[0] != pair[1]), "{received:?}");

    // Both slots are still there: two sends reach the device, and outlive their futures.
    until(|| pool.available() == pool.count() - 8).await;
    drop([started(a.send(b"one")).await, started(a.send(b"two")).await]);
    assert_eq!(&soon(b.recv()).await.unwrap()[..], b"one");
    assert_eq!(&soon(b.recv()).await.unwrap()[..], b"two");
    drop((a, b));
    assert_all_back(&pool).await;
}

#[tokio::test]
async fn a_request_in_line_is_never_sent_and_a_posted_one_is() {
    needs!(Rc);
    let site = Site::new();
    let (a, b) = site.pair(&eager().send_depth(1), &eager().recv_depth(1)).await;
    let pool = site.pd.alloc_pool(2, 8).unwrap();
    a.send(numbered(&pool, 0)).await.unwrap();
    drop([started(a.send(numbered(&pool, 1))).await, started(a.send(numbered(&pool, 2))).await]);
    assert_eq!(pool.available(), 1);
    let last = started(a.send(numbered(&pool, 3))).await;
    for expected in [0, 1, 3] {
        assert_eq!(number(&soon(b.recv()).await.unwrap()), expected);
    }
    last.await.unwrap();
    assert_eq!(pool.available(), 2);
}

#[tokio::test]
async fn a_receiver_that_was_woken_and_dropped_passes_its_turn_on() {
    needs!(Rc);
    let site = Site::new();
    let (a, b) = site.pair(&Config::default(), &Config::default()).await;
    let first = started(b.recv()).await;
    let other = b.clone();
    let mut second = tokio::spawn(async move { other.recv().await.unwrap().to_vec() });
    yield_now().await;
    a.send(b"once").await.unwrap();
    assert_pending(&mut second).await;
    drop(first);
    assert_eq!(soon(second).await.unwrap(), b"once");
}

#[tokio::test]
async fn a_whole_life_can_be_dropped_at_each_of_its_waits() {
    needs!(Rc, Windows);
    let site = Site::new();
    let mut dice = Dice::new();
    let pool = site.pd.alloc_pool(4, 8).unwrap();
    let store = site.exposed(8, Access::NONE);
    let config = Config::default().recv_depth(1).recv_pool(&pool);
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    for polls in 1.. {
        let (here, there) = tokio::io::duplex(1024);
        let driver = site.driver.clone();
        let settings = config.clone();
        let peer = tokio::spawn(async move {
            let peer = Connection::over(&driver, there, &settings).await?;
            peer.send(peer.recv().await?.into_buffer()).await?;
            Err::<(), Error>(peer.closed().await)
        });
        let life = async {
            let connection = Connection::over(&site.driver, here, &config).await.unwrap();
            let _loan = connection.lend(store.clone(), Access::READ).await.unwrap();
            connection.send(pool.take_async().await).await.unwrap();
            connection.recv().await.unwrap();
            connection.close().await.unwrap();
        };
        let has_ended = soon(cut_short(life, polls, dice.below(2) == 0)).await.is_some();
        assert_ne!(soon(peer).await.unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
        assert_all_back(&pool).await;
        until(|| tasks() == 1).await;
        if has_ended {
            return assert!(polls > 4);
        }
    }
}

#[tokio::test]
async fn a_stream_loses_no_byte() {
    needs!(Rc);
    let site = Site::new();
    let data = pattern(40_000);
    let config = without_rnr().message_size(100).send_depth(2).recv_depth(3);
    let (mut a, mut b) = site.streams(&config, &config).await;
    let write = async {
        let mut dice = Dice::new();
        let mut left = &data[..];
        while !left.is_empty() {
            let piece = &left[..left.len().min(1 + dice.below(400))];
            let written = cut_short(a.write(piece), dice.below(3), dice.below(2) == 0).await;
            left = &left[written.map_or(0, Result::unwrap)..];
            cut_short(a.flush(), dice.below(2), false).await.transpose().unwrap();
        }
        cut_short(a.shutdown(), 1, false).await.transpose().unwrap();
    };
    let read = async {
        let mut dice = Dice::new();
        let mut all = Vec::<u8>::new();
        let mut room = [0; 300];
        loop {
            let piece = &mut room[..1 + dice.below(300)];
            match cut_short(b.read(piece), dice.below(3), dice.below(2) == 0).await {
                Some(Ok(0)) => return all,
                read => all.extend(&room[..read.map_or(0, Result::unwrap)]),
            }
        }
    };
    assert!(soon(async { tokio::join!(write, read).1 }).await == data);
}

#[tokio::test]
async fn dropping_any_part_of_a_long_line_keeps_the_order_of_the_rest() {
    needs!(Rc);
    let site = Site::new();
    let mut dice = Dice::new();
    let (a, b) = site.pair(&eager().send_depth(1), &eager().recv_depth(1)).await;
    a.send(b"takes the only receive").await.unwrap();
    let _blocker = started(a.send(b"takes the only slot")).await;
    let mut line = Vec::new();
    for count in 0..300 {
        line.push((count, started(a.send_with_imm((), count)).await));
        if dice.below(10) > 0 {
            drop(line.remove(dice.below(line.len())));
        }
    }
    let kept = line.iter().map(|(count, _)| Some(*count));
    for expected in [None, None].into_iter().chain(kept) {
        assert_eq!(soon(b.recv()).await.unwrap().imm(), expected);
    }
    assert_pending(b.recv()).await;
}
