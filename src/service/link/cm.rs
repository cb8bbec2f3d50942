//! Connecting through rdma_cm.

use std::time::Duration;

use tokio::net::ToSocketAddrs;

use super::setup::Established;
use super::supervisor::Supervisor;
use super::{LinkSetup, OwnedLink, Protocol};
use crate::cm::{self, Closed, Incoming, Route};
use crate::{Access, Error, ErrorKind, Qp, Result, Rts};

/// The most that a rejection carries.
const MAX_REJECTION: usize = 148;

/// Calls `attempt` with the route to each address of `peer`, until one gets through. Of the
/// failures, it gives the last one that had a route.
pub(in crate::service) async fn try_routes<T, F: Future<Output = Result<T>>>(
    peer: impl ToSocketAddrs,
    timeout: Duration,
    attempt: impl Fn(Route) -> F,
) -> Result<T> {
    let mut unreachable = None;
    let mut failed = None;
    for address in crate::addresses::lookup_host(peer, timeout).await? {
        match async { Route::resolve(address, timeout)?.await }.await {
            Err(error) => unreachable = Some(error),
            Ok(route) => match attempt(route).await {
                Err(error) if error.kind() != ErrorKind::Rejected => failed = Some(error),
                answered => return answered,
            },
        }
    }
    Err(failed.or(unreachable).expect("there was an address"))
}

impl<P: Protocol> LinkSetup<P> {
    pub async fn connect(self, route: Route, private_data: &[u8]) -> Result<OwnedLink<P>> {
        let Self { qp, supervisor } = self;
        let config = supervisor.config.clone();
        let connecting =
            route.connect_with(qp, private_data, config.timeout, config.to_rtr, config.to_rts)?;
        Ok(start(supervisor, connecting.await?))
    }

    /// If there is no `setup`, the peer is told why.
    pub async fn accept(
        setup: Result<Self>,
        incoming: Incoming,
        private_data: &[u8],
    ) -> Result<OwnedLink<P>> {
        let Self { qp, supervisor } = match setup {
            Ok(setup) => setup,
            Err(error) => {
                reject(incoming, &error);
                return Err(error);
            }
        };
        let config = supervisor.config.clone();
        let connecting =
            incoming.accept_with(qp, private_data, config.timeout, config.to_rtr, config.to_rts)?;
        Ok(start(supervisor, connecting.await?))
    }
}

/// Tells the peer why, as far as a rejection has room.
pub(in crate::service) fn reject(incoming: Incoming, why: &Error) {
    let reason = match why.kind() {
        ErrorKind::MemoryLockLimit => {
            "the server is out of locked memory (its `ulimit -l`). Try again later".into()
        }
        _ => shortened(why.to_string()),
    };
    let _ = incoming.reject(reason.as_bytes());
}

/// Cuts after a sentence if there is one, and else after a word.
fn shortened(mut text: String) -> String {
    const MORE: &str = " ...";
    if text.len() <= MAX_REJECTION {
        return text;
    }
    let room = (0..=MAX_REJECTION - MORE.len()).rfind(|&at| text.is_char_boundary(at));
    text.truncate(room.unwrap_or(0));
    if let Some(end) = text.rfind(". ") {
        return text[..end].into();
    }
    text.truncate(text.rfind(' ').unwrap_or(text.len()));
    text + MORE
}

fn start<P: Protocol>(
    supervisor: Supervisor<P>,
    (qp, mut connection): (Qp<Rts>, cm::Connection),
) -> OwnedLink<P> {
    let peer = connection.peer_addr();
    let established = Established {
        qp,
        supervisor,
        // rdma_cm gives every queue pair this right.
        peer_access: Access::WRITE,
        addresses: Some((connection.local_addr(), peer)),
        private_data: connection.private_data().to_vec(),
    };
    established.start(async move {
        let closed = match connection.closed().await {
            Ok(closed) => closed,
            Err(error) => return error,
        };
        let is_ours = closed == Closed::DeviceRemoved;
        let kind = if is_ours { ErrorKind::DeviceGone } else { ErrorKind::Disconnected };
        Error::new(kind, format!("the connection to {peer} was closed: {closed}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_reason_is_cut_after_a_sentence_or_a_word() {
        let words = "überall ".repeat(30);
        assert_eq!(shortened(format!("It failed. So. {words}")), "It failed. So");
        assert_eq!(shortened(words.clone()), format!("{}...", &words[..16 * 9]));
        assert_eq!(shortened("→".repeat(60)), "→".repeat(48) + " ...");
        assert_eq!(shortened("x".repeat(MAX_REJECTION)).len(), MAX_REJECTION);
    }
}
