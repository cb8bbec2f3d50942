//! Connecting over a tokio stream.

use std::any::Any;
use std::net::SocketAddr;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;

use super::setup::Established;
use super::{LinkSetup, OwnedLink, Protocol};
use crate::{Error, ErrorKind, Result};

impl<P: Protocol> LinkSetup<P> {
    pub async fn over<S>(self, mut stream: S) -> Result<OwnedLink<P>>
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        let tcp = (&stream as &dyn Any).downcast_ref::<TcpStream>();
        let addresses = tcp.and_then(|tcp| tcp.local_addr().ok().zip(tcp.peer_addr().ok()));
        Ok(self.shake_hands(&mut stream, addresses).await?.start(hang_up(stream)))
    }

    /// `addresses` are those of `stream`, ours first.
    pub async fn shake_hands(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        addresses: Option<(SocketAddr, SocketAddr)>,
    ) -> Result<Established<P>> {
        let Self { mut qp, supervisor } = self;
        // A port that fails here fails in the handshake too, which tells the peer.
        addresses.inspect(|(local, _)| _ = qp.prefer_source(*local));
        let config = supervisor.config.clone();
        let (qp, peer) =
            qp.connect_async(stream, config.timeout, config.to_rtr, config.to_rts).await?;
        let peer_access = peer.access();
        Ok(Established { qp, supervisor, peer_access, addresses, private_data: Vec::new() })
    }
}

/// Nothing follows the handshake but the end of the stream.
pub(in crate::service) async fn hang_up(mut stream: impl AsyncRead + Unpin) -> Error {
    match stream.read(&mut [0]).await {
        Ok(0) => Error::new(ErrorKind::Disconnected, "the peer disconnected"),
        Ok(_) => Error::new(
            ErrorKind::Malformed,
            "the peer wrote to the stream after the handshake. That stream only tells when either \
             side leaves, so open another for anything else",
        ),
        Err(error) => {
            Error::new(ErrorKind::Disconnected, format!("the peer disconnected: {error}"))
        }
    }
}
