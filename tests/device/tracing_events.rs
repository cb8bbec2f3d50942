//! Feature `tracing`.

use std::cell::Cell;
use std::fmt::{Debug, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock};

use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};

use crate::support::*;

static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
thread_local!(static PANICS: Cell<bool> = const { Cell::new(false) });

#[derive(Clone, Default)]
struct Lines(Arc<Mutex<Vec<String>>>);

impl tracing::Subscriber for Lines {
    fn event(&self, event: &tracing::Event<'_>) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut |field: &tracing::field::Field, value: &dyn Debug| {
            write!(line, " {field}={value:?}").unwrap()
        });
        self.0.lock().unwrap().push(line);
        assert!(!PANICS.get(), "this subscriber panics");
    }

    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }

    /// An event that is first met before it is installed would stay disabled.
    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(if IS_INSTALLED.load(SeqCst) { LevelFilter::TRACE } else { LevelFilter::OFF })
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// Global, since tracing remembers of each event whether the first thread to meet it cared.
fn subscribe() -> &'static Lines {
    static LINES: OnceLock<Lines> = OnceLock::new();
    LINES.get_or_init(|| {
        let lines = Lines::default();
        tracing::subscriber::set_global_default(lines.clone()).unwrap();
        IS_INSTALLED.store(true, SeqCst);
        tracing::callsite::rebuild_interest_cache();
        lines
    })
}

#[test]
fn a_subscriber_that_panics_in_a_drop_frees_no_buffer_of_a_live_queue_pair() {
    needs!(Rc, Windows);
    subscribe();
    let rig = Rig::new();
    let (pool, mut qp) =
        (rig.pd.alloc_pool(1, 8).unwrap(), rig.init::<qpair::Rc>(Default::default()));
    qp.post_recv(1, pool.take().unwrap()).unwrap();
    // With a window, the drop goes through ERR, which has an event.
    let _window = qp.alloc_window().unwrap();
    let stays_alive =
        |call| ["ibv_modify_qp", "ibv_destroy_qp"].contains(&call).then_some(libc::EINVAL);
    let _faults = interpose::on_call(stays_alive);
    PANICS.set(true);
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(qp))).unwrap_err();
    PANICS.set(false);
    drop(rig);
    assert_eq!(pool.available(), 0);
}

#[test]
fn each_transition_has_one_event_and_traffic_has_none() {
    needs!(Rc);
    let lines = subscribe();
    let _driver = interpose::imitate(interpose::Driver::SilentSqd);
    let mut rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    rig.assert_delivers(&mut a, &mut b);
    let ours = format!(" qp_num={} ", a.qp_num());
    a.into_sqd().unwrap_err();

    let lines: Vec<_> =
        lines.0.lock().unwrap().iter().filter(|line| line.contains(&ours)).cloned().collect();
    let [init, rtr, rts, sqd] = &lines[..] else { panic!("{lines:#?}") };
    assert_mentions(init, &["DEBUG", "from=RESET asked=INIT confirmed=INIT"]);
    assert_mentions(rtr, &["asked=RTR confirmed=RTR", &format!("path_mtu={}", facts().mtu())]);
    assert_mentions(rts, &["asked=RTS confirmed=RTS"]);
    assert_mentions(sqd, &["WARN", "asked=SQD confirmed=RTS", "SilentlyIgnored"]);
}

#[cfg(feature = "tokio")]
#[tokio::test]
async fn a_connection_tells_of_its_start_and_of_why_it_ended() {
    use qpair::service::{Config, Connection, Driver};
    needs!(Rc);
    let lines = subscribe();
    let driver = Driver::new(&Rig::new().pd).unwrap();
    let config = Config::default();
    let over = |end| Connection::over(&driver, end, &config);
    let (here, there) = tokio::io::duplex(1024);
    let (a, b) = tokio::try_join!(over(here), over(there)).unwrap();
    a.send(b"four").await.unwrap();
    a.close().await.unwrap();
    b.closed().await;
    let (deserted, _) = tokio::io::duplex(1);
    let refused = over(deserted).await.unwrap_err();

    let lines = lines.0.lock().unwrap().clone();
    let ours = format!(" qp_num={} ", b.snapshot().qp_num);
    let told = Vec::from_iter(lines.iter().filter(|line| line.starts_with("INFO")));
    let [.., connected, ended] =
        Vec::from_iter(told.iter().filter(|line| format!("{line} ").contains(&ours)))[..]
    else {
        panic!("{told:#?}")
    };
    assert_mentions(connected, &["message=connected", driver.pd().device().name()]);
    assert_mentions(ended, &["message=ended", "received=4", "reason=the peer disconnected"]);
    assert!(told.iter().any(|line| line.ends_with(&format!("not connected reason={refused}"))));
}
