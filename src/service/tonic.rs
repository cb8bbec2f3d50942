//! What tonic needs to serve on a listener, and to dial with a connector.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper_util::rt::TokioIo;
use tonic::transport::Uri;
use tonic::transport::server::{Connected, TcpConnectInfo};

use super::{AnyListener, AnyStream, Connector, Stream};

/// With tonic's own type for the addresses, `Request::remote_addr` works as it does on TCP.
macro_rules! connected {
    ($($stream:ty),*) => {$(
        impl Connected for $stream {
            type ConnectInfo = TcpConnectInfo;

            fn connect_info(&self) -> TcpConnectInfo {
                TcpConnectInfo { local_addr: self.local_addr(), remote_addr: self.peer_addr() }
            }
        }
    )*};
}
connected!(Stream, AnyStream);

macro_rules! incoming {
    ($listener:ty => $stream:ty) => {
        /// For tonic's `serve_with_incoming`. It ends after an error, since no client can get in
        /// then, and tonic would only ask again. tonic does not pass that error on, so lend it the
        /// listener with `&mut`, and look at `snapshot().ended` afterwards.
        impl futures_core::Stream for $listener {
            type Item = io::Result<$stream>;

            fn poll_next(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
            ) -> Poll<Option<Self::Item>> {
                self.backlog.poll_next(context).map_err(io::Error::from)
            }
        }
    };
}
incoming!(AnyListener => AnyStream);
#[cfg(feature = "cm")]
incoming!(super::Listener => Stream);

/// For tonic's `connect_with_connector`, which calls it again whenever the server was lost.
impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<AnyStream>;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let connector = self.clone();
        Box::pin(async move { connector.connect(address_of(&uri)?).await.map(TokioIo::new) })
    }
}

fn address_of(uri: &Uri) -> io::Result<String> {
    let port = uri.port_u16().or(match uri.scheme_str() {
        Some("http") => Some(80),
        Some("https") => Some(443),
        _ => None,
    });
    uri.host().zip(port).map(|(host, port)| format!("{host}:{port}")).ok_or_else(|| {
        let message = format!("\"{uri}\" has no host and port. Write it as http://storage1:7471");
        io::Error::new(io::ErrorKind::InvalidInput, message)
    })
}
