//! Why a trial ended early, and whose fault that is.

use qpair::{Cause, Error, ErrorKind, QpState, Refused, TransitionError, Transport};

use super::report::{Grade, Outcome};

pub type Tried<T = ()> = Result<T, Stop>;

#[derive(Clone)]
pub struct Stop {
    pub outcome: Outcome,
    pub detail: String,
}

impl Stop {
    pub fn new(outcome: Outcome, detail: impl ToString) -> Self {
        Self { outcome, detail: detail.to_string() }
    }

    pub fn failed(detail: impl ToString) -> Self {
        Self::new(Outcome::Failed, detail)
    }

    /// `outcome`, unless the machine was at fault and not the device.
    pub fn blame(outcome: Outcome, error: &Error) -> Self {
        use ErrorKind::*;
        match error.kind() {
            MemoryLockLimit | OutOfResources | PermissionDenied | DeviceGone | PortDown | NoGid
            | NoRoute => Self::new(Outcome::NotRun, error),
            _ => Self::new(outcome, error),
        }
    }

    /// For making an object, which a device is free to lack.
    pub fn lacking(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Unconfirmed => Self::new(Outcome::WrongState, error),
            _ => Self::blame(Outcome::NotReachable, &error),
        }
    }

    pub fn of_step<T: Transport>(from: QpState, failed: &TransitionError<T>) -> Self {
        Self::of_refusal(failed.error(), failed.state() == from)
    }

    /// Of a failed step or change, after which the state is what it was if it `stayed`.
    pub fn of_refusal(error: &Error, stayed: bool) -> Self {
        let outcome: Outcome = match error.transition_cause() {
            Some(Cause::LibraryRefused) => Outcome::RefusedByQpair,
            Some(Cause::DriverRefused) if stayed => Outcome::RefusedByDriver,
            // A refusal must leave the queue pair as it was.
            Some(Cause::DriverRefused | Cause::WrongState) => Outcome::WrongState,
            Some(Cause::SilentlyIgnored) => Outcome::SilentlyIgnored,
            _ => Outcome::Failed,
        };
        Self::blame(outcome, error)
    }

    pub fn grade(&self) -> Grade {
        self.outcome.grade()
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::blame(Outcome::Failed, &error)
    }
}

impl<M> From<Refused<M>> for Stop {
    fn from(refused: Refused<M>) -> Self {
        Error::from(refused).into()
    }
}
