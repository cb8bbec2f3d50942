//! What becomes of requests when a queue pair fails.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use qpair::{AnyQp, Completion, Device, ErrorKind, Errored, Event, Events, Qp, QpState, Rc};
use qpair::{RequestKind, Rts, Srq, SrqConfig, TransportKind, Ud};

use super::found::Found;
use super::report::{Answer, Grade, Outcome};
use super::rig::{DEPTH, Rig, config, moved};
use super::steps::is_flush;
use super::stop::{Stop, Tried};
use super::traffic::{LEN, collect, next};
use super::wire::Wire;

/// For what some drivers never deliver.
const A_WHILE: Duration = Duration::from_secs(1);
const REQUESTS: u64 = 3;

pub const FLUSHES_LATE: &str = "this card gives requests back only when their queue pair is \
    destroyed. Drop a queue pair to stop it, and do not reset one that has requests";

/// Whether it is an EFA card that does not flush in ERR. AWS's sources allow for both kinds, and
/// any other device must flush there.
pub fn flushes_only_at_destroy(device: &Device) -> bool {
    const EFA: u32 = 0x1d0f;
    static ANSWER: OnceLock<bool> = OnceLock::new();
    let ask = || -> Tried<bool> {
        let mut rig: Rig<Ud> = Rig::new(device)?;
        let mut qp: Qp<Rts, Ud> = rig.ready()?;
        qp.post_recv(0, rig.pd.alloc(LEN)?)?;
        let qp: Qp<Errored, Ud> = moved(QpState::Rts, qp.into_error())?;
        if next(&mut rig.cq, 2 * A_WHILE)?.is_some() {
            return Ok(false);
        }
        drop(qp);
        collect(&mut rig.cq, 1).map(|_| true)
    };
    // If this trial fails, so do those that ask for it, and they say why.
    device.info().vendor_id == EFA && *ANSWER.get_or_init(|| ask().unwrap_or(false))
}

/// Moves a queue pair with outstanding requests to ERR, and gives their results. Only RC can hold
/// sends back, by a peer without receives.
fn flush<T: Wire>(rig: &mut Rig<T>) -> Tried<(Qp<Errored, T>, Vec<Completion>)> {
    let mut qp: Qp<Rts, T> = rig.ready()?;
    let peer: qpair::Endpoint = rig.peer()?.endpoint();
    for tag in 0..REQUESTS {
        qp.post_recv(tag, rig.pd.alloc(LEN)?)?;
        if T::KIND == TransportKind::Rc {
            T::post(&mut qp, tag, rig.pd.alloc(LEN)?, &peer, None)?;
        }
    }
    let posted: usize = qp.pending_sends() + qp.pending_receives();
    let qp: Qp<Errored, T> = moved(QpState::Rts, qp.into_error())?;
    Ok((qp, collect(&mut rig.cq, posted)?))
}

pub fn all_returned<T: Wire>(device: &Device) -> Tried<Found> {
    if T::KIND == TransportKind::Ud && flushes_only_at_destroy(device) {
        return Ok(Found::quirk(Answer::No, FLUSHES_LATE));
    }
    Found::unless_wrong(flush::<T>(&mut Rig::new(device)?).and_then(|(_, all)| {
        // The first send may have run out of retries just before.
        let expected = |done: &Completion| -> bool {
            is_flush(done)
                || (done.kind(), done.tag()) == (RequestKind::Send, 0) && done.result().is_err()
        };
        if all.iter().all(expected) {
            return Ok(());
        }
        Err(Stop::failed(format!("flushes were due, and these came: {all:?}")))
    }))
}

pub fn order(device: &Device) -> Tried<Found> {
    let (_, all) = flush::<Rc>(&mut Rig::new(device)?)?;
    let mut runs: Vec<RequestKind> = all.iter().map(Completion::kind).collect();
    runs.dedup();
    Ok(Found::ok(match runs[..] {
        [RequestKind::Send, RequestKind::Recv] => Answer::SendsFirst,
        [RequestKind::Recv, RequestKind::Send] => Answer::ReceivesFirst,
        _ => Answer::Mixed,
    }))
}

/// `Qp<Errored>` takes no receives, so this one has to fail while its type says RTS.
pub fn late_receive(device: &Device) -> Tried<Found> {
    let mut rig: Rig<Rc> = Rig::new(device)?;
    let mut qp: Qp<Rts> = rig.ready()?;
    let too_short: qpair::Buffer = rig.pd.alloc(1)?;
    rig.peer()?.post_recv(0, too_short)?;
    qp.post_send(0, rig.pd.alloc(LEN)?)?;
    let results: Vec<Completion> = collect(&mut rig.cq, 2)?;

    // The completion can overtake the change of state.
    let start = Instant::now();
    while qp.query_state()? != QpState::Errored {
        if start.elapsed() > A_WHILE {
            let detail = format!("a send too long for its receive left {qp:?}, with {results:?}");
            return Err(Stop::new(Outcome::WrongState, detail));
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    // A flush that is still running would take the receive along.
    std::thread::sleep(Duration::from_millis(50));

    if let Err(refused) = qp.post_recv(1, rig.pd.alloc(LEN)?) {
        return Ok(Found::quirk(Answer::Refused, refused));
    }
    match next(&mut rig.cq, A_WHILE)? {
        Some(done) if is_flush(&done) => Ok(Found::ok(Answer::Yes)),
        Some(done) => Err(Stop::failed(format!("a flush was due, and this came: {done:?}"))),
        None => {
            let _qp: Qp<Errored> = moved(QpState::Rts, qp.into_error())?;
            let remedy: &str = match next(&mut rig.cq, A_WHILE)? {
                Some(_) => "it came back after `into_error`",
                None => "it did not come back after `into_error` either",
            };
            Ok(Found::quirk(Answer::No, remedy))
        }
    }
}

pub fn reuse<T: Wire>(device: &Device) -> Tried<Found> {
    let mut rig: Rig<T> = Rig::new(device)?;
    let mut qp: Qp<Rts, T> = rig.ready()?;
    // So that sequence numbers and queue positions have moved.
    rig.exchange(&mut qp, false)?;
    let qp: AnyQp<T> = rig.step(qp.into(), QpState::Errored)?;
    let again: Tried = rig.step(qp, QpState::Reset).and_then(|qp| {
        let mut qp: Qp<Rts, T> = rig.walk_to_rts(qp)?;
        rig.exchange(&mut qp, false)
    });
    match again {
        Err(stop) if stop.grade() == Grade::NotReachable => {
            Ok(Found::quirk(Answer::Refused, stop.detail))
        }
        other => Found::unless_wrong(other),
    }
}

pub fn last_wqe(device: &Device) -> Tried<Found> {
    if device.info().max_srq_wr == 0 {
        return Err(Stop::new(Outcome::NotReachable, "the device has no shared receive queues"));
    }
    let mut rig: Rig<Rc> = Rig::new(device)?;
    let mut srq: Srq = rig.pd.create_srq::<Rc>(SrqConfig::new(DEPTH)).map_err(Stop::lacking)?;
    srq.post_recv(0, rig.pd.alloc(LEN)?)?;
    let qp: AnyQp = rig.create(config().srq(&srq))?.into();
    let qp: AnyQp = rig.walk(qp, QpState::Rts)?;

    // An earlier trial's queue pair may have had the same number.
    let mut events: Events = device.events()?;
    while events.poll()?.is_some() {}
    let qp: AnyQp = rig.step(qp, QpState::Errored)?;
    let start = Instant::now();
    while let Some(left) = A_WHILE.checked_sub(start.elapsed()) {
        match events.wait(left) {
            Ok(event) if event == Event::LastReceiveReached(qp.qp_num()) => {
                return Ok(Found::ok(Answer::Yes));
            }
            Err(error) if error.kind() != ErrorKind::TimedOut => return Err(error.into()),
            _ => {}
        }
    }
    Ok(Found::quirk(Answer::No, "qpair waits a fixed time for the SRQ's receives instead"))
}
