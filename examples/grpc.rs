//! gRPC with tonic, over RDMA where both ends have it and over TCP elsewhere. The service is gRPC's
//! own health check, so that nothing has to be generated.
//!
//! ```text
//! grpc serve 0.0.0.0:7471
//! grpc ask http://storage1:7471    # asks until it is stopped, and outlives its server
//! ```
//!
//! With `--cm` at the end of both, they connect through rdma_cm and never use TCP.

use std::error::Error;
use std::time::Duration;

use qpair::service::{AnyListener, Config, Connector, Listener};
use tonic::transport::{Endpoint, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

const USAGE: &str = "usage: grpc serve HOST:PORT [--cm], or grpc ask http://HOST:PORT [--cm]";

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let (_reporter, service) = tonic_health::server::health_reporter();
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => {
            let listener: AnyListener = AnyListener::bind(address).await?;
            println!("listening on {}", listener.local_addr());
            Ok(Server::builder().serve_with_incoming(service, listener).await?)
        }
        ["serve", address, "--cm"] => {
            let mut listener: Listener = Listener::bind(address).await?;
            println!("listening on {}", listener.local_addr());
            Server::builder().serve_with_incoming(service, &mut listener).await?;
            // tonic returns `Ok` even if the device has gone.
            Ok(listener.snapshot().ended.map_or(Ok(()), Err)?)
        }
        ["ask", server] => ask(server, Connector::default()).await,
        ["ask", server, "--cm"] => ask(server, Connector::rdma_cm(&Config::default())).await,
        _ => Err(USAGE.into()),
    }
}

/// Prints each change of the answer.
async fn ask(server: &str, connector: Connector) -> Result<(), Box<dyn Error>> {
    let endpoint: Endpoint = server.trim().parse()?;
    let mut client = HealthClient::new(endpoint.connect_with_connector_lazy(connector.clone()));
    let mut last = String::new();
    loop {
        let news: String = match client.check(HealthCheckRequest::default()).await {
            Ok(reply) => format!("{:?}, over {}", reply.get_ref().status(), way_of(&connector)),
            Err(status) => format!("no answer: {}", status.message()),
        };
        if news != last {
            println!("{news}");
            last = news;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

/// tonic owns the stream, and the connector can still tell of it.
fn way_of(connector: &Connector) -> String {
    let mut links = connector.snapshot().into_iter().flat_map(|driver| driver.connections);
    let open = links.find(|link| link.ended.is_none());
    open.map_or("TCP".into(), |link| format!("RDMA on {}", link.device))
}
