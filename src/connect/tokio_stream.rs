//! Connecting over a tokio stream.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::spawn_blocking;

use super::handshake::{Duty, StreamHandshake};
use super::stream::ConnectingSteps;
use crate::error::{Error, ErrorKind, Result};
use crate::kinds::{Connected, Init, Is, Mode, Rtr, Rts, State};
use crate::qp::{Attrs, Qp};
use crate::values::Endpoint;

impl<S: State, T: Connected, M: Mode> Qp<S, T, M> {
    /// [`connect_with`](Self::connect_with) on a tokio stream, with a deadline for the whole
    /// handshake. It also gives the peer's endpoint. The peer can make either call.
    ///
    /// Waiting for the peer takes no thread. The two transitions can block, and so run on one of
    /// tokio's blocking threads.
    ///
    /// # Errors
    /// As [`connect`](Self::connect). The queue pair is then dropped, as it is with the future.
    pub async fn connect_async(
        self,
        mut stream: impl AsyncRead + AsyncWrite + Unpin,
        timeout: Duration,
        to_rtr: Attrs<Init, Rtr, T>,
        to_rts: Attrs<Rtr, Rts, T>,
    ) -> Result<(Qp<Rts, T, M>, Endpoint)>
    where
        S: Is<Init>,
    {
        let steps = ConnectingSteps { to_rtr: to_rtr.settings, to_rts: to_rts.settings };
        let core = self.core;
        let (mut handshake, mut duty) =
            StreamHandshake::start(core.to_string(), &steps.introduction(&core));
        let mut untaken = Some((core, steps));
        let mut is_stepping = false;
        let shake_hands = async {
            loop {
                is_stepping = matches!(duty, Duty::TakeSteps(_));
                duty = match duty {
                    Duty::Write(bytes) => handshake.written(write(&mut stream, &bytes).await),
                    Duty::Read(most) => {
                        let mut room = vec![0; most];
                        let read = stream.read(&mut room).await;
                        handshake.read(read.map(|len| &room[..len]))
                    }
                    Duty::TakeSteps(peer) => {
                        let (mut core, steps) = untaken.take().expect("a peer says hello once");
                        let take =
                            move || steps.take(&mut core, &peer).map(|()| (core, peer.endpoint));
                        handshake.stepped(spawn_blocking(take).await.unwrap_or_else(|error| {
                            let message = format!("the handshake did not run: {error}");
                            Err(Error::new(ErrorKind::Closed, message).into())
                        }))
                    }
                    Duty::Finish(outcome) => return outcome,
                };
            }
        };
        match tokio::time::timeout(timeout, shake_hands).await {
            Ok(Ok((core, peer))) => Ok((Qp::wrap(core), peer)),
            Ok(Err(failure)) => Err(failure.error.with_cause(failure.cause)),
            Err(_) => Err(timed_out(timeout, is_stepping)),
        }
    }
}

async fn write(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

fn timed_out(timeout: Duration, is_stepping: bool) -> Error {
    let message = if is_stepping {
        format!(
            "the peer has answered, and our own queue pair did not reach RTS within {timeout:?}. \
             Check that tokio has a blocking thread free, and `dmesg` for a driver that is stuck"
        )
    } else {
        format!(
            "the peer's part of the handshake did not come within {timeout:?}. Check that it \
             connects over its end of the stream too, and at the same time"
        )
    };
    Error::new(ErrorKind::TimedOut, message)
}
