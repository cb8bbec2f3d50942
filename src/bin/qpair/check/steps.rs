//! The trial of one transition.

use qpair::QpState::{self, Errored, Init, Reset, Rtr, Rts, Sqd, Sqe};
use qpair::{AnyQp, Device, TransportKind};

use super::flush::{FLUSHES_LATE, flushes_only_at_destroy};
use super::report::{Grade, Outcome, Traffic};
use super::rig::{Rig, config};
use super::stop::{Stop, Tried};
use super::traffic::{LEN, collect, patience};
use super::wire::Wire;

/// Every legal step but RESET→RESET and ERR→ERR, which do nothing.
#[rustfmt::skip]
pub const STEPS: [(QpState, QpState); 20] = [
    (Reset, Init),
    (Init, Init), (Init, Rtr), (Init, Errored), (Init, Reset),
    (Rtr, Rts), (Rtr, Errored), (Rtr, Reset),
    (Rts, Rts), (Rts, Sqd), (Rts, Errored), (Rts, Reset),
    (Sqd, Sqd), (Sqd, Rts), (Sqd, Errored), (Sqd, Reset),
    (Sqe, Rts), (Sqe, Errored), (Sqe, Reset),
    (Errored, Reset),
];

/// An error is about the step; what came after a confirmed one is in the result.
pub fn trial<T: Wire>(
    device: &Device,
    from: QpState,
    to: QpState,
) -> Tried<(Traffic, Option<String>)> {
    if from == Sqe {
        let reason: &str = match T::KIND {
            TransportKind::Rc => "RC never enters SQE",
            _ => "only hardware enters SQE, after a faulty send that safe code cannot post",
        };
        return Err(Stop::new(Outcome::NotReachable, reason));
    }
    let mut rig: Rig<T> = Rig::new(device)?;
    if from == to {
        rig.first_attrs = T::before_change();
    }
    let new: AnyQp<T> = rig.create(config())?.into();
    let mut qp: AnyQp<T> = rig.walk(new, from).map_err(|stop| match stop.outcome {
        Outcome::NotRun | Outcome::Failed => stop,
        // The step in the way has a row of its own, with the details.
        outcome => Stop::new(Outcome::NotReachable, format!("no way into {from}: {outcome}")),
    })?;
    if to == Errored {
        post_receive(&rig, &mut qp)?;
    }
    let qp: AnyQp<T> = rig.step(qp, to)?;
    match exercise(&mut rig, qp, from == to) {
        Ok(()) => Ok((Traffic::Passed, None)),
        Err(stop) => match stop.grade() {
            Grade::NotRun => Err(stop),
            Grade::Wrong => Ok((Traffic::Failed, Some(stop.detail))),
            _ => Ok((Traffic::NotTried, Some(stop.detail))),
        },
    }
}

fn post_receive<T: Wire>(rig: &Rig<T>, qp: &mut AnyQp<T>) -> Tried {
    let buffer: qpair::Buffer = rig.pd.alloc(LEN)?;
    match qp {
        AnyQp::Init(qp) => qp.post_recv(0, buffer)?,
        AnyQp::Rtr(qp) => qp.post_recv(0, buffer)?,
        AnyQp::Rts(qp) => qp.post_recv(0, buffer)?,
        AnyQp::Sqd(qp) => qp.post_recv(0, buffer)?,
        other => return Err(Stop::new(Outcome::NotRun, format!("{other:?} takes no receives"))),
    }
    Ok(())
}

/// Shows that `qp` behaves as its state says, which a query alone does not.
fn exercise<T: Wire>(rig: &mut Rig<T>, qp: AnyQp<T>, changed: bool) -> Tried {
    match qp {
        AnyQp::Rtr(mut qp) => rig.receive(&mut qp, changed),
        AnyQp::Sqd(mut qp) => {
            qp.wait_drained(patience())?;
            rig.receive(&mut qp, changed)
        }
        AnyQp::Errored(_) if flushes_only_at_destroy(rig.pd.device()) => {
            Err(Stop::new(Outcome::NotReachable, FLUSHES_LATE))
        }
        // Bound, since dropping it would give the receive back as well.
        AnyQp::Errored(_qp) => match collect(&mut rig.cq, 1)?.iter().find(|done| !is_flush(done)) {
            Some(done) => Err(Stop::failed(format!("a flush was due, and this came: {done:?}"))),
            None => Ok(()),
        },
        other => {
            let mut qp = rig.walk_to_rts(other)?;
            rig.exchange(&mut qp, changed)
        }
    }
}

/// By the device, unlike a request that the library gives back as discarded.
pub fn is_flush(done: &qpair::Completion) -> bool {
    use qpair::Status::{FlushRequested, Flushed};
    done.result().is_err_and(|error| matches!(error.status(), Flushed | FlushRequested))
}
