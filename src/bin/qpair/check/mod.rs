//! `qpair check`: runs the trials, each on new queue pairs, so that no failure hides another.

mod audit;
mod direct;
mod flush;
mod found;
mod report;
mod rig;
mod steps;
mod stop;
mod text;
mod traffic;
mod window;
mod wire;

use qpair::{Backend, Device, Rc, TransportKind, Uc, Ud};

pub use report::Report;

use crate::devices::{GidFacts, Identity, PortFacts};
use crate::host::Host;
use crate::watchdog::{Lost, watch};
use found::Found;
use report::{Audit, Grade, Match, Outcome, Question, Reply, Subject, Traffic, Transition};
use rig::{Rig, config};
use stop::{Stop, Tried};
use wire::Wire;

pub fn run(name: Option<String>) -> Report {
    let mut report = Report::new(Host::examine());
    match watch(move || open(name)) {
        Ok(Ok((device, subject, backend))) => {
            report.device = Some(subject);
            report.backend = Some(backend.to_string());
            let mut runner = Runner { device, report: &mut report, hung: false };
            runner.transport::<Rc>();
            runner.transport::<Uc>();
            runner.transport::<Ud>();
            runner.window_bounds();
            runner.direct(backend);
            report.conclude();
        }
        Ok(Err(error)) => report.error = Some(error.to_string()),
        Err(lost) => report.error = Some(lost.to_string()),
    }
    report
}

fn open(name: Option<String>) -> qpair::Result<(Device, Subject, Backend)> {
    let device: Device = name.as_deref().map_or_else(Device::open_default, Device::open)?;
    let subject = Subject {
        name: device.name().into(),
        identity: Identity::of(&device)?,
        port: PortFacts::of(&device, device.port())?,
        gid: GidFacts::of(&device.source_gid()?),
    };
    let backend: Backend = device.backend()?;
    Ok((device, subject, backend))
}

type Trial = fn(&Device) -> Tried<Found>;

struct Runner<'r> {
    device: Device,
    report: &'r mut Report,
    /// A stuck call may hold the driver's locks, so nothing is tried after it.
    hung: bool,
}

impl Runner<'_> {
    fn transport<T: Wire>(&mut self) {
        let made: Tried = self.run(|device| Rig::<T>::new(device)?.create(config()).map(drop));
        if made.is_err_and(|stop| stop.outcome == Outcome::NotReachable) {
            self.report.not_tried.push(T::KIND.to_string());
        }
        self.transitions::<T>();
        self.audit::<T>();
        self.ask_of_flush(T::KIND, Question::AllReturned, flush::all_returned::<T>);
        self.ask_of_flush(T::KIND, Question::Reuse, flush::reuse::<T>);
        if T::KIND == TransportKind::Rc {
            self.ask_of_flush(T::KIND, Question::Order, flush::order);
            self.ask_of_flush(T::KIND, Question::LateReceive, flush::late_receive);
            self.ask_of_flush(T::KIND, Question::LastWqe, flush::last_wqe);
        }
    }

    fn transitions<T: Wire>(&mut self) {
        for (from, to) in steps::STEPS {
            let (outcome, traffic, detail): (Outcome, Traffic, Option<String>) =
                match self.run(move |device| steps::trial::<T>(device, from, to)) {
                    Ok((traffic, detail)) => (Outcome::Confirmed, traffic, detail),
                    Err(stop) => (stop.outcome, Traffic::NotTried, Some(stop.detail)),
                };
            let transport = T::KIND.to_string();
            let from = from.to_string();
            let to = to.to_string();
            let row = Transition { transport, from, to, outcome, traffic, detail };
            self.report.transitions.push(row);
        }
    }

    fn audit<T: Wire>(&mut self) {
        let (grade, attributes, detail) = match self.run(audit::trial::<T>) {
            Ok(all) if all.iter().any(|it| it.verdict == Match::Differs) => {
                (Grade::Wrong, all, None)
            }
            Ok(all) => (Grade::Ok, all, None),
            Err(stop) => (stop.grade(), Vec::new(), Some(stop.detail)),
        };
        self.report.audit.push(Audit { transport: T::KIND.to_string(), grade, attributes, detail });
    }

    fn ask_of_flush(&mut self, kind: TransportKind, question: Question, trial: Trial) {
        let reply: Reply = self.ask(kind, question, trial);
        self.report.flush.push(reply);
    }

    fn window_bounds(&mut self) {
        let reply: Reply = self.ask(TransportKind::Rc, Question::WindowBounds, window::bounds);
        if reply.grade == Grade::Warning {
            self.report.host.warn("window_bounds", window::WARNING);
        }
        self.report.protection.push(reply);
    }

    /// Last, so that a fault in qpair's own entries cannot spoil what is found out about the device.
    fn direct(&mut self, chosen: Backend) {
        // Where it ought to work, the trials tell why it does not.
        let is_due: bool =
            self.report.device.as_ref().is_some_and(|it| {
                it.identity.driver.as_ref().unwrap_or(&it.name).starts_with("mlx5")
            });
        if !is_due && self.run(|device| Ok(device.with_backend(Backend::Mlx5)?)).is_err() {
            return;
        }
        let mut has_failed: bool = false;
        for (kind, question, trial) in direct::TRIALS {
            let mut reply: Reply = self.ask(kind, question, move |device| {
                trial(&device.with_backend(Backend::Mlx5).map_err(Stop::lacking)?)
            });
            has_failed |= reply.grade == Grade::Wrong;
            // Programs that do not choose it are not affected.
            if chosen != Backend::Mlx5 && matches!(reply.grade, Grade::Wrong | Grade::NotRun) {
                reply.grade = Grade::Warning;
            }
            self.report.direct.push(reply);
        }
        if has_failed {
            self.report.host.warn("direct_backend", direct::WARNING);
        }
    }

    fn ask(
        &mut self,
        kind: TransportKind,
        question: Question,
        trial: impl FnOnce(&Device) -> Tried<Found> + Send + 'static,
    ) -> Reply {
        let (answer, grade, detail) = match self.run(trial) {
            Ok(Found { answer, grade, detail }) => (Some(answer), grade, detail),
            Err(stop) => (None, stop.grade(), Some(stop.detail)),
        };
        Reply { transport: kind.to_string(), question, answer, grade, detail }
    }

    fn run<R: Send + 'static>(
        &mut self,
        trial: impl FnOnce(&Device) -> Tried<R> + Send + 'static,
    ) -> Tried<R> {
        if self.hung {
            return Err(Stop::new(Outcome::NotRun, "the driver hung in an earlier trial"));
        }
        let device: Device = self.device.clone();
        watch(move || trial(&device)).unwrap_or_else(|lost| {
            self.hung = matches!(lost, Lost::Hung);
            Err(Stop::new(if self.hung { Outcome::Failed } else { Outcome::NotRun }, lost))
        })
    }
}
