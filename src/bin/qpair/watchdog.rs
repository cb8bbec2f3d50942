//! A deadline for calls into a driver, which have none of their own.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fmt, io, thread};

/// Above the sum of the waits in any one trial.
const LIMIT: Duration = Duration::from_secs(60);

/// Why a piece of work gave no result.
pub enum Lost {
    Hung,
    Crashed,
    NoThread(io::Error),
}

/// Runs `work` on a thread, which is left behind if it does not return.
pub fn watch<R: Send + 'static>(work: impl FnOnce() -> R + Send + 'static) -> Result<R, Lost> {
    let (sender, receiver) = mpsc::channel::<R>();
    thread::Builder::new().spawn(move || drop(sender.send(work()))).map_err(Lost::NoThread)?;
    receiver.recv_timeout(LIMIT).map_err(|error| match error {
        RecvTimeoutError::Timeout => Lost::Hung,
        RecvTimeoutError::Disconnected => Lost::Crashed,
    })
}

impl fmt::Display for Lost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hung => write!(f, "a call into the driver did not return within {LIMIT:?}"),
            Self::Crashed => f.write_str("qpair itself failed; please report this"),
            Self::NoThread(error) => write!(f, "cannot start a thread: {error}"),
        }
    }
}
