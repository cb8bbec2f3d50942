//! Walks one queue pair through the states. Every trial has a rig of its own.

use qpair::{AnyQp, Attrs, Cq, Device, Error, Init, Pd, Qp, QpConfig, QpState, Reset};
use qpair::{Rts, TransitionError, Verdict};

use super::report::Outcome;
use super::stop::{Stop, Tried};
use super::traffic::patience;
use super::wire::Wire;

/// Small, to fit under a low locked-memory limit.
pub const DEPTH: u32 = 8;

pub struct Rig<T: Wire> {
    pub pd: Pd,
    pub cq: Cq,
    /// The other end, in RTS. Each INIT→RTR makes a new one.
    peer: Tried<Qp<Rts, T>>,
    /// For RESET→INIT.
    pub first_attrs: Attrs<Reset, Init, T>,
}

pub fn config() -> QpConfig {
    QpConfig::default().send_depth(DEPTH).recv_depth(DEPTH)
}

impl<T: Wire> Rig<T> {
    pub fn new(device: &Device) -> Tried<Self> {
        let not_run = |error: Error| Stop::new(Outcome::NotRun, error);
        // Room for three queue pairs, and for what a RESET leaves to be polled.
        let cq: Cq = device.create_cq(8 * DEPTH).map_err(not_run)?;
        let pd: Pd = device.alloc_pd().map_err(not_run)?;
        let peer = Err(Stop::new(Outcome::NotRun, "there is no peer yet"));
        Ok(Self { pd, cq, peer, first_attrs: Attrs::new() })
    }

    pub fn create(&self, config: QpConfig) -> Tried<Qp<Reset, T>> {
        self.pd.create_qp::<T>(&self.cq, config).map_err(Stop::lacking)
    }

    pub fn peer(&mut self) -> Tried<&mut Qp<Rts, T>> {
        self.peer.as_mut().map_err(|stop| stop.clone())
    }

    /// A new queue pair in RTS.
    pub fn ready(&mut self) -> Tried<Qp<Rts, T>> {
        let qp: Qp<Reset, T> = self.create(config())?;
        self.walk_to_rts(qp.into())
    }

    pub fn walk_to_rts(&mut self, qp: AnyQp<T>) -> Tried<Qp<Rts, T>> {
        match self.walk(qp, QpState::Rts)? {
            AnyQp::Rts(qp) => Ok(qp),
            other => Err(Stop::new(Outcome::WrongState, format!("{other:?} is not in RTS"))),
        }
    }

    /// Takes the usual steps until `qp` is in `goal`.
    pub fn walk(&mut self, mut qp: AnyQp<T>, goal: QpState) -> Tried<AnyQp<T>> {
        while qp.state() != goal {
            let next: QpState = match qp.state() {
                QpState::Reset => QpState::Init,
                QpState::Init => QpState::Rtr,
                QpState::Rtr => QpState::Rts,
                _ => goal,
            };
            qp = self.step(qp, next)?;
            if let AnyQp::Sqd(qp) = &mut qp {
                qp.wait_drained(patience())?;
            }
        }
        Ok(qp)
    }

    /// Takes one step. Within a state, it changes an attribute.
    pub fn step(&mut self, qp: AnyQp<T>, to: QpState) -> Tried<AnyQp<T>> {
        let from: QpState = qp.state();
        macro_rules! change {
            ($qp:ident, $attrs:expr) => {{
                let changed: qpair::Result<()> = $qp.reconfigure($attrs?);
                judge_change::<T>(changed, $qp.query_state()? == from, $qp.audit()?)?;
                Ok($qp.into())
            }};
        }
        match (qp, to) {
            (AnyQp::Reset(qp), QpState::Init) => {
                moved(from, qp.into_init_with(self.first_attrs.clone())).map(Into::into)
            }
            (AnyQp::Init(qp), QpState::Rtr) => self.connect(qp),
            (AnyQp::Rtr(qp), QpState::Rts) => moved(from, qp.into_rts()).map(Into::into),
            (AnyQp::Rts(qp), QpState::Sqd) => moved(from, qp.into_sqd()).map(Into::into),
            (AnyQp::Sqd(qp), QpState::Rts) => moved(from, qp.into_rts()).map(Into::into),
            (AnyQp::Init(mut qp), QpState::Init) => change!(qp, T::change_in_init()),
            (AnyQp::Rts(mut qp), QpState::Rts) => change!(qp, T::change_in_rts()),
            (AnyQp::Sqd(mut qp), QpState::Sqd) => change!(qp, T::change_in_sqd()),
            (qp, QpState::Errored) => moved(from, qp.into_error()).map(Into::into),
            (qp, QpState::Reset) => moved(from, qp.into_reset()).map(Into::into),
            _ => Err(Stop::new(Outcome::NotReachable, format!("{from}→{to} cannot be asked for"))),
        }
    }

    fn connect(&mut self, qp: Qp<Init, T>) -> Tried<AnyQp<T>> {
        let peer: Qp<Init, T> = moved(QpState::Reset, self.create(config())?.into_init())?;
        let ours: qpair::Endpoint = qp.endpoint();
        let qp = moved(QpState::Init, T::enter_rtr(qp, &peer.endpoint()))?;
        // The peer's failure is not this step's; it shows when traffic needs the peer.
        self.peer = moved(QpState::Init, T::enter_rtr(peer, &ours))
            .and_then(|peer| moved(QpState::Rtr, peer.into_rts()));
        Ok(qp.into())
    }
}

pub fn moved<Q, T: Wire>(from: QpState, result: Result<Q, TransitionError<T>>) -> Tried<Q> {
    result.map_err(|failed| Stop::of_step(from, &failed))
}

/// The state says nothing about a step within it, so the attribute is read back.
fn judge_change<T: Wire>(
    changed: qpair::Result<()>,
    stayed: bool,
    findings: Vec<qpair::Finding>,
) -> Tried {
    changed.map_err(|error| Stop::of_refusal(&error, stayed))?;
    match findings.iter().find(|it| it.attribute == T::CHANGED && it.verdict == Verdict::Differs) {
        Some(finding) => Err(Stop::new(Outcome::SilentlyIgnored, finding)),
        None => Ok(()),
    }
}
