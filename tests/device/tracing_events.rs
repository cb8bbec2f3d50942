//! Feature `tracing`.

use std::fmt::{Debug, Write};
use std::sync::{Arc, Mutex};

use tracing::span::{Attributes, Id, Record};

use crate::support::*;

#[derive(Clone, Default)]
struct Lines(Arc<Mutex<Vec<String>>>);

impl tracing::Subscriber for Lines {
    fn event(&self, event: &tracing::Event<'_>) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut |field: &tracing::field::Field, value: &dyn Debug| {
            write!(line, " {field}={value:?}").unwrap()
        });
        self.0.lock().unwrap().push(line);
    }

    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn each_transition_has_one_event_and_traffic_has_none() {
    // Global, since tracing remembers of each event whether the first thread to meet it cared.
    let lines = Lines::default();
    tracing::subscriber::set_global_default(lines.clone()).unwrap();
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
    assert_mentions(rtr, &["asked=RTR confirmed=RTR", "path_mtu=4096"]);
    assert_mentions(rts, &["asked=RTS confirmed=RTS"]);
    assert_mentions(sqd, &["WARN", "asked=SQD confirmed=RTS", "SilentlyIgnored"]);
}
