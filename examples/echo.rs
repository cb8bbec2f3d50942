//! A byte stream over RDMA, and a server that sends back what it reads.
//!
//! ```text
//! echo                       # runs both ends, and exits
//! echo serve 0.0.0.0         # the port is 7471 unless one is given
//! echo say storage1 hello
//! ```
#[path = "common/host.rs"]
mod host;

use std::process::ExitCode;

use qpair::service::{Config, Driver, Listener, Stream};
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};

#[tokio::main]
async fn main() -> ExitCode {
    let outcome = run().await.inspect_err(|error| eprintln!("echo: {error}"));
    outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn run() -> Result<(), Box<dyn std::error::Error>> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let resolve = |host: &str| host::Host::from(host).resolve(7471);
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => {
            let driver = Driver::new(&qpair::Device::open_default()?.alloc_pd()?)?;
            let config = Config::default();
            let (a, b) = io::duplex(1024);
            let (client, server) = tokio::try_join!(
                Stream::over(&driver, a, &config),
                Stream::over(&driver, b, &config)
            )?;
            tokio::spawn(echo(server));
            Ok(say(client, "hello over RDMA").await?)
        }
        ["serve", host] => {
            let mut listener = Listener::bind(&resolve(host)?[..]).await?;
            println!("listening on {}", listener.local_addr());
            loop {
                tokio::spawn(echo(listener.accept().await?.0));
            }
        }
        ["say", host, text] => Ok(say(Stream::connect(&resolve(host)?[..]).await?, text).await?),
        _ => Err("usage: echo [serve HOST[:PORT] | say HOST[:PORT] TEXT]".into()),
    }
}

async fn echo(stream: Stream) -> io::Result<()> {
    let (mut reader, mut writer) = stream.into_split();
    io::copy(&mut reader, &mut writer).await?;
    writer.shutdown().await
}

async fn say(mut stream: Stream, text: &str) -> io::Result<()> {
    stream.write_all(text.as_bytes()).await?;
    stream.shutdown().await?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await?;
    println!("{answer}");
    Ok(())
}
