//! hyper and a framed codec on a stream, and a link that dies under one.

use std::io::ErrorKind::{ConnectionReset, TimedOut};
use std::time::Duration;

use qpair::service::{Config, Driver, Listener, Stream};
use qpair::{Attrs, RnrRetry};
use tokio::io::AsyncReadExt;
use tokio::runtime::Runtime;

use crate::stage::{SERVER_IP, Side, Stage};
use support::process::deadline;

#[path = "../device/service/programs.rs"]
mod programs;

/// rdma_cm sends a lost message again only after seconds. Any RNR is fatal.
fn config() -> Config {
    let strict = Attrs::new().rnr_retry(RnrRetry::new(0).unwrap());
    Config::default().timeout(Duration::from_secs(120)).attrs(Attrs::new(), strict)
}

fn run<T>(runtime: &Runtime, work: impl Future<Output = T>) -> T {
    runtime.block_on(async { tokio::time::timeout(2 * deadline(), work).await }).unwrap()
}

/// This side's ends of `N` streams.
fn connect<const N: usize>(stage: &Stage, runtime: &Runtime, config: &Config) -> [Stream; N] {
    let ip = std::net::IpAddr::from(SERVER_IP);
    if stage.side == Side::Server {
        let mut listener = run(runtime, Listener::bind_with((ip, 0), config)).unwrap();
        stage.tell("port", listener.local_addr().port().to_be_bytes());
        [(); N].map(|()| run(runtime, listener.accept()).unwrap().0)
    } else {
        let server = (ip, u16::from_be_bytes(stage.hear("port").try_into().unwrap()));
        let driver = run(runtime, Driver::toward(server, deadline())).unwrap();
        [(); N].map(|()| run(runtime, Stream::connect_with(&driver, server, config)).unwrap())
    }
}

/// The streams connect first: `kv` shows that rdma_cm gets through these faults, which is slow.
pub fn over(stage: &Stage, netem: &str) {
    let runtime = Runtime::new().unwrap();
    let [http, framed] = connect(stage, &runtime, &config());
    stage.meet("connected");
    let impairment = stage.impair(netem);
    stage.meet("impaired");
    if stage.side == Side::Server {
        run(&runtime, async {
            tokio::join!(programs::serve_http2(http), programs::echo_frames(framed))
        });
    } else {
        let count = stage.scaled(6);
        let most = 40_000;
        let (by_http, in_frames) = run(&runtime, async {
            tokio::join!(
                programs::ask_http2(http, count, most),
                programs::exchange_frames(framed, count, most)
            )
        });
        stage.report(format!("verified {by_http} bytes by HTTP/2, and {in_frames} in frames"));
    }
    stage.meet("verified");
    stage.report(format!("{netem}: {}", impairment.statistics()));
}

/// Both sides only read, and no disconnect gets through.
pub fn silent_death(stage: &Stage) {
    let runtime = Runtime::new().unwrap();
    let [mut stream] = connect(stage, &runtime, &config().keepalive(Duration::from_millis(200)));
    stage.meet("connected");
    let _cut = stage.impair("loss 100%");
    let reason = run(&runtime, stream.read_u8()).unwrap_err();
    // The side that finds out first can still disconnect, if the other is not cut off yet.
    assert!([TimedOut, ConnectionReset].contains(&reason.kind()), "{reason}");
    stage.report(reason);
    stage.meet("found out");
}
