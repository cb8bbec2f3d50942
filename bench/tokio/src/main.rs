//! The workloads on `qpair::service`, in a runtime of one thread. All of tokio's work is counted.

use std::future::poll_fn;
use std::hint::black_box;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use harness::{DEPTH, Endless, SIZE, run_card, stopwatch_warm_up};
use qpair::service::{Config, Connection, Driver, Stream};
use qpair::{Device, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;

/// A message of the `stream` workload, and the default size of a stream's own.
const CHUNK: usize = 16 << 10;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    harness::main(&[
        ("send", "futures", |burst| run(send(burst, 1))),
        ("send", "tasks", |burst| run(send(burst, burst))),
        ("stream", "copy", copy),
        ("stream", "stream", |burst| run(stream(burst))),
    ])
}

/// `start` gives the tasks, which end only by failing.
fn run(start: impl Future<Output = std::io::Result<Tasks>>) -> Endless {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        start.await?.join_next().await.expect("there are tasks")??;
        unreachable!("the tasks never succeed")
    })
}

type Tasks = JoinSet<std::io::Result<()>>;

fn driver() -> Result<Driver> {
    Driver::new(&Device::open_default()?.alloc_pd()?)
}

/// A task for each send in flight, and `receivers` tasks at the other end.
async fn send(burst: usize, receivers: usize) -> std::io::Result<Tasks> {
    /// The sends and the receives that are ready for the next round.
    static READY: AtomicUsize = AtomicUsize::new(0);
    let count_one = || READY.store(READY.load(Relaxed) + 1, Relaxed);

    let driver = driver()?;
    let config = Config::default();
    let (here, there) = tokio::io::duplex(1024);
    let over = |end| Connection::over(&driver, end, &config);
    let (a, b) = tokio::try_join!(over(here), over(there))?;
    let mut tasks = Tasks::new();
    let pool = driver.pd().alloc_pool(burst, SIZE)?;
    READY.store(burst, Relaxed);
    while let Some(mut buffer) = pool.take() {
        let a = a.clone();
        tasks.spawn(async move {
            loop {
                count_one();
                buffer = a.send(buffer).await?;
            }
        });
    }
    for b in vec![b; receivers] {
        tasks.spawn(async move {
            loop {
                assert!(b.recv().await?.len() == SIZE);
                count_one();
            }
        });
    }
    tasks.spawn(poll_fn(move |context| {
        if READY.load(Relaxed) == 2 * burst {
            READY.store(0, Relaxed);
            run_card();
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }));
    Ok(tasks)
}

/// One copy of each byte, where a stream makes two.
fn copy(burst: usize) -> Endless {
    let from = vec![1u8; burst * CHUNK];
    let mut to = vec![2; burst * CHUNK];
    loop {
        for (from, to) in from.chunks(CHUNK).zip(to.chunks_mut(CHUNK)) {
            black_box(to).copy_from_slice(black_box(from));
        }
        run_card();
    }
}

async fn stream(burst: usize) -> std::io::Result<Tasks> {
    // The card runs once in a round, so a round's credits arrive only with the next one's data.
    let driver = driver()?;
    let config = Config::default().recv_depth(2 * DEPTH as u32);
    let (here, there) = tokio::io::duplex(1024);
    let mut tasks = Tasks::new();
    let over = |end| Stream::over(&driver, end, &config);
    let carry_hellos = async {
        loop {
            stopwatch_warm_up(1);
            run_card();
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    let (mut a, mut b) = tokio::select! {
        pair = async { tokio::try_join!(over(here), over(there)) } => pair?,
        never = carry_hellos => never,
    };
    tasks.spawn(async move {
        let from = vec![1u8; burst * CHUNK];
        let mut to = vec![2; burst * CHUNK];
        loop {
            for chunk in from.chunks(CHUNK) {
                a.write_all(chunk).await?;
            }
            run_card();
            for chunk in to.chunks_mut(CHUNK) {
                b.read_exact(chunk).await?;
            }
        }
    });
    Ok(tasks)
}
