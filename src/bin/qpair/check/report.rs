//! What the check found. The names here are those of the JSON output, which is frozen.

use std::fmt;

use serde::Serialize;

use crate::devices::{GidFacts, Identity, PortFacts};
use crate::host::Host;

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub host: Host,
    pub verdict: Verdict,
    /// Why the check could not run, or not all of it.
    pub error: Option<String>,
    pub device: Option<Subject>,
    pub transitions: Vec<Transition>,
    pub audit: Vec<Audit>,
    pub flush: Vec<Reply>,
    pub protection: Vec<Reply>,
    /// The back end of all trials but those in `direct`.
    pub backend: Option<String>,
    /// The trials of the direct back end. Empty unless the driver is mlx5.
    pub direct: Vec<Reply>,
    /// The transports for which the device made no queue pair.
    pub not_tried: Vec<String>,
}

#[derive(Serialize)]
pub struct Subject {
    pub name: String,
    pub identity: Identity,
    pub port: PortFacts,
    pub gid: GidFacts,
}

#[derive(Serialize)]
pub struct Transition {
    pub transport: String,
    pub from: String,
    pub to: String,
    pub outcome: Outcome,
    pub traffic: Traffic,
    pub detail: Option<String>,
}

#[derive(Serialize)]
pub struct Audit {
    pub transport: String,
    pub grade: Grade,
    pub attributes: Vec<Attribute>,
    pub detail: Option<String>,
}

#[derive(Serialize)]
pub struct Attribute {
    pub name: &'static str,
    pub asked: String,
    pub reported: Option<String>,
    pub verdict: Match,
}

#[derive(Serialize)]
pub struct Reply {
    pub transport: String,
    pub question: Question,
    pub answer: Option<Answer>,
    pub grade: Grade,
    pub detail: Option<String>,
}

/// Enums with a name for JSON and a text for people.
macro_rules! words {
    ($($name:ident { $($word:ident $text:literal,)* })*) => {$(
        #[derive(Clone, Copy, PartialEq, Eq, Serialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $name {
            $($word,)*
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$word => $text,)*
                })
            }
        }
    )*};
}

words! {
    Verdict {
        Honest "honest. The device did everything that it reported as done",
        Wrong "wrong. Something was silently ignored or went wrong; see above",
        CouldNotRun "none. The check could not run in full",
    }
    Outcome {
        Confirmed "confirmed",
        RefusedByDriver "refused by the driver",
        RefusedByQpair "refused by qpair",
        SilentlyIgnored "silently ignored",
        WrongState "wrong state",
        Failed "failed",
        NotReachable "not reachable",
        NotRun "not run",
    }
    Traffic {
        Passed "passed",
        Failed "failed",
        NotTried "not tried",
    }
    Grade {
        Ok "ok",
        Quirk "quirk",
        Warning "warning",
        Wrong "wrong",
        NotReachable "not reachable",
        NotRun "not run",
    }
    Match {
        Same "same",
        Rounded "rounded",
        Live "live",
        NotReported "not reported",
        Differs "differs",
        Unknown "unknown",
    }
    Question {
        AllReturned "every request comes back in ERR",
        Order "order of sends and receives",
        LateReceive "a receive posted after a failure is flushed",
        Reuse "reuse after RESET",
        LastWqe "\"last WQE reached\" on an SRQ",
        WindowBounds "a peer stays within its window",
        Messages "a message passes each way",
        Inline "inline messages of every length",
        Laps "rings and counters wrap around",
        OneSided "writes, reads, lists and pages",
        Atomics "atomics",
        SharedReceives "a shared receive queue",
        Sleep "a sleeper is woken each time",
        Threads "threads share doorbell registers",
    }
    Answer {
        Yes "yes",
        No "no",
        Refused "refused",
        SendsFirst "sends first",
        ReceivesFirst "receives first",
        Mixed "mixed",
    }
}

impl Verdict {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Honest => 0,
            Self::Wrong => 1,
            Self::CouldNotRun => crate::COULD_NOT_RUN,
        }
    }
}

impl Outcome {
    /// What a trial is worth that ended in this.
    pub fn grade(self) -> Grade {
        match self {
            Self::Confirmed => Grade::Ok,
            Self::RefusedByDriver | Self::RefusedByQpair | Self::NotReachable => {
                Grade::NotReachable
            }
            Self::SilentlyIgnored | Self::WrongState | Self::Failed => Grade::Wrong,
            Self::NotRun => Grade::NotRun,
        }
    }
}

impl Report {
    pub fn new(host: Host) -> Self {
        Self {
            host,
            verdict: Verdict::CouldNotRun,
            error: None,
            device: None,
            transitions: Vec::new(),
            audit: Vec::new(),
            flush: Vec::new(),
            protection: Vec::new(),
            backend: None,
            direct: Vec::new(),
            not_tried: Vec::new(),
        }
    }

    /// Sets the verdict. A fault that was seen counts even if other trials could not run.
    pub fn conclude(&mut self) {
        let steps = self.transitions.iter().map(|step| match step.traffic {
            Traffic::Failed => (Grade::Wrong, &step.detail),
            _ => (step.outcome.grade(), &step.detail),
        });
        let replies = self.flush.iter().chain(&self.protection).chain(&self.direct);
        let all: Vec<(Grade, &Option<String>)> = steps
            .chain(self.audit.iter().map(|audit| (audit.grade, &audit.detail)))
            .chain(replies.map(|it| (it.grade, &it.detail)))
            .collect();
        let find = |wanted: Grade| all.iter().find(|(grade, _)| *grade == wanted);

        // A device that refuses everything has told no lie, and has shown nothing either.
        let carried: bool =
            self.transitions.iter().any(|step| step.traffic == Traffic::Passed && step.to == "RTS");
        self.error = match find(Grade::NotRun) {
            Some((_, detail)) => (*detail).clone(),
            None if !carried => Some("no transport got as far as carrying a message".into()),
            None => None,
        };
        self.verdict = match (find(Grade::Wrong), &self.error) {
            (Some(_), _) => Verdict::Wrong,
            (None, Some(_)) => Verdict::CouldNotRun,
            (None, None) => Verdict::Honest,
        };
    }
}
