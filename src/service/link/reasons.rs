//! The words for why a link has ended.

use std::io;
use std::time::Duration;

use crate::{CompletionError, Error, ErrorKind, Event, RequestKind, Status};

/// For a stream, whose user looks at the `io::ErrorKind` as on TCP.
#[cold]
pub(in crate::service) fn to_io_error(error: Error) -> io::Error {
    match error.status() {
        Some(Status::RetryExceeded | Status::ResponseTimeout) => {
            io::Error::new(io::ErrorKind::TimedOut, error)
        }
        _ => error.into(),
    }
}

/// Tells `tracing` of an attempt to connect that has failed.
#[cfg_attr(not(feature = "tracing"), allow(unused_variables))]
pub(in crate::service) fn note_failure(reason: &Error) {
    crate::service::event!(info, %reason, "not connected");
}

pub(super) fn request_failed(kind: RequestKind, error: CompletionError) -> Error {
    let what = match error.status() {
        // rxe on Linux 6.1 gives the second for a message that is too long.
        Status::LocalLength | Status::LocalOperation if kind == RequestKind::Recv => {
            "cannot receive a message, which must fit `message_size` or the buffers of the pool \
             that receives"
        }
        Status::RetryExceeded => DEVICE_GAVE_UP,
        _ => return error.into(),
    };
    Error::from(error).context(what)
}

const DEVICE_GAVE_UP: &str = "the device has stopped waiting for the peer (its patience is \
    `Attrs::timeout` and `retry_count` in `Config::attrs`, and not `Config::timeout`)";

/// The user never made this request, so its failure needs other words.
pub(super) fn probe_failed(error: CompletionError) -> Error {
    let is_silence = error.status() == Status::RetryExceeded;
    let kind = if is_silence { ErrorKind::TimedOut } else { ErrorKind::Completion };
    let why = request_failed(RequestKind::Write, error);
    Error::new(kind, format!("the keepalive's probe failed: {why}"))
}

/// For a queue pair that the device has put in ERR, with no request of ours at fault.
pub(super) fn stopped_by_device(fault: Option<Event>, revoked_loans: u64) -> Error {
    let what = match fault {
        Some(Event::QpAccessError(_)) => {
            "the peer used memory that it may not, and the device has stopped the connection"
        }
        Some(Event::QpRequestError(_)) => {
            "the peer made an invalid request, and the device has stopped the connection"
        }
        Some(_) => {
            let message = "the device reports a fatal error of the queue pair. See `dmesg`";
            return Error::new(ErrorKind::Completion, message);
        }
        None => {
            "the device has stopped the connection, though no request of this side failed. It \
             does that, among other things, if the peer used memory that it may not"
        }
    };
    let advice = match revoked_loans {
        0 => "The peer's own error names the request".into(),
        count => format!(
            "This side has revoked {count} of its loans, and the peer must be done with a range \
             before that. Its own error names the request"
        ),
    };
    Error::new(ErrorKind::Completion, format!("{what}. {advice}"))
}

#[cold]
pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "this side has closed the connection")
}

pub(super) fn dropped_unread() -> Error {
    Error::new(ErrorKind::Closed, "the stream was dropped with bytes unread, so the peer was reset")
}

pub(super) fn shut_down() -> Error {
    Error::new(ErrorKind::Closed, "the tokio runtime of this connection's `Driver` has shut down")
}

pub(super) fn not_taken(limit: Duration, setting: &str) -> Error {
    let message = format!(
        "the connection was closed, and the peer did not take what was sent within {limit:?}. \
         Check that it is alive and receives, or raise `Config::{setting}`"
    );
    Error::new(ErrorKind::TimedOut, message)
}

pub(super) fn no_answer(timeout: Duration) -> Error {
    let message =
        format!("the peer did not answer within {timeout:?}. Its host or the link may be down");
    Error::new(ErrorKind::TimedOut, message)
}
