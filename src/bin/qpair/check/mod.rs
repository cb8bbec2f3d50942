//! `qpair check`: runs the trials, each on new queue pairs, so that no failure hides another.

mod audit;
mod flush;
mod report;
mod rig;
mod steps;
mod stop;
mod text;
mod traffic;
mod wire;

use qpair::{Device, Rc, TransportKind, Uc, Ud};

pub use report::Report;

use crate::devices::{GidFacts, Identity, PortFacts};
use crate::host::Host;
use crate::watchdog::{Lost, watch};
use flush::Found;
use report::{Audit, Flush, Grade, Match, Outcome, Question, Subject, Traffic, Transition};
use stop::{Stop, Tried};
use wire::Wire;

pub fn run(name: Option<String>) -> Report {
    let mut report = Report::new(Host::examine());
    match watch(move || open(name)) {
        Ok(Ok((device, subject))) => {
            report.device = Some(subject);
            let mut runner = Runner { device, report: &mut report, hung: false };
            runner.transport::<Rc>();
            runner.transport::<Uc>();
            runner.transport::<Ud>();
            report.conclude();
        }
        Ok(Err(error)) => report.error = Some(error.to_string()),
        Err(lost) => report.error = Some(lost.to_string()),
    }
    report
}

fn open(name: Option<String>) -> qpair::Result<(Device, Subject)> {
    let device: Device = name.as_deref().map_or_else(Device::open_default, Device::open)?;
    let subject = Subject {
        name: device.name().into(),
        identity: Identity::of(&device),
        port: PortFacts::of(&device.port_info(device.port())?),
        gid: GidFacts::of(&device.source_gid()?),
    };
    Ok((device, subject))
}

struct Runner<'r> {
    device: Device,
    report: &'r mut Report,
    /// A stuck call may hold the driver's locks, so nothing is tried after it.
    hung: bool,
}

impl Runner<'_> {
    fn transport<T: Wire>(&mut self) {
        self.transitions::<T>();
        self.audit::<T>();
        self.ask(T::KIND, Question::AllReturned, flush::all_returned::<T>);
        self.ask(T::KIND, Question::Reuse, flush::reuse::<T>);
        if T::KIND == TransportKind::Rc {
            self.ask(T::KIND, Question::Order, flush::order);
            self.ask(T::KIND, Question::LateReceive, flush::late_receive);
            self.ask(T::KIND, Question::LastWqe, flush::last_wqe);
        }
    }

    fn transitions<T: Wire>(&mut self) {
        for (from, to) in steps::STEPS {
            let (outcome, traffic, detail): (Outcome, Traffic, Option<String>) =
                match self.run(move |device| steps::trial::<T>(device, from, to)) {
                    Ok((traffic, detail)) => (Outcome::Confirmed, traffic, detail),
                    Err(stop) => (stop.outcome, Traffic::NotTried, Some(stop.detail)),
                };
            let (transport, from, to) = (T::KIND.to_string(), from.to_string(), to.to_string());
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

    fn ask(&mut self, kind: TransportKind, question: Question, trial: fn(&Device) -> Tried<Found>) {
        let (answer, grade, detail) = match self.run(trial) {
            Ok(Found { answer, grade, detail }) => (Some(answer), grade, detail),
            Err(stop) => (None, stop.grade(), Some(stop.detail)),
        };
        let transport: String = kind.to_string();
        self.report.flush.push(Flush { transport, question, answer, grade, detail });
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
