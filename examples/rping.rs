//! Pings by RDMA read and write over rdma_cm, with itself or with rdma-core's `rping`.
//!
//! ```text
//! server$ rping -s
//! client$ rping -c -a server -C 10 -V
//! ```
//!
//! For each ping the client names a source, which the server reads, and then a sink, into which the
//! server writes the same text. The server says when it has done each. All four messages are 16
//! bytes: an address, a key and a length, big-endian. The server's carry no meaning.
#![forbid(unsafe_code)]

#[path = "common/host.rs"]
mod host;

use std::net::{Ipv4Addr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;

use clap::{ArgGroup, Parser};
use host::Host;
use qpair::cm::{Activity, Connection, Incoming, Listener, Route};
use qpair::{Access, Allocation, Buffer, Cq, Device, Exposed, Init, Qp};
use qpair::{QpConfig, Rc, Region, RemoteSlice, RequestKind, Rts};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
type Message = [u8; MESSAGE_LEN];

const MESSAGE_LEN: usize = 16;
const MAX_SIZE: u16 = u16::MAX;
/// How long a peer may stay silent.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long a server waits for somebody to start the client.
const OPENING_TIME: Duration = Duration::from_secs(3600);

/// Pings by RDMA read and write. The other side may be rdma-core's rping.
#[derive(Parser)]
#[command(group(ArgGroup::new("role").required(true).args(["server", "client"])))]
struct Options {
    /// Serve one client, until it disconnects
    #[arg(short, long)]
    server: bool,
    /// Ping the server at the address
    #[arg(short, long, requires = "address")]
    client: bool,
    /// The server's name or address, with or without a port [default for the server: all IPv4 addresses]
    #[arg(short, long)]
    address: Option<Host>,
    /// The server's port, if the address has none
    #[arg(short, long, default_value_t = 7174)]
    port: u16,
    /// How many pings the client makes; 0 is without end
    #[arg(short = 'C', long, default_value_t = 0)]
    count: u64,
    /// The bytes in the client's pings
    #[arg(short = 'S', long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..))]
    size: u16,
    /// Have the client compare each echo with its ping
    #[arg(short = 'V', long)]
    validate: bool,
    /// Print each ping
    #[arg(short, long)]
    verbose: bool,
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rping: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    let addresses: Vec<SocketAddr> = match &options.address {
        Some(host) => host.resolve(options.port)?,
        None => vec![(Ipv4Addr::UNSPECIFIED, options.port).into()],
    };
    if options.server {
        serve(first_of(&addresses, Listener::bind)?, options)
    } else {
        ping(first_of(&addresses, |server| Route::resolve(server, PATIENCE)?.wait())?, options)
    }
}

/// A name can have several addresses, of which only some are on an RDMA network.
fn first_of<T>(
    addresses: &[SocketAddr],
    attempt: impl Fn(SocketAddr) -> qpair::Result<T>,
) -> Result<T> {
    let mut failures: Vec<String> = Vec::new();
    for &address in addresses {
        match attempt(address) {
            Ok(made) => return Ok(made),
            Err(error) => failures.push(error.to_string()),
        }
    }
    Err(failures.join(". Also, ").into())
}

fn ping(route: Route, options: &Options) -> Result<()> {
    let (qp, cq) = prepare(&route.open_device()?)?;
    let size: usize = options.size.into();
    let source: Region<Exposed> = qp.pd().expose(Allocation::new(size)?, Access::READ)?;
    let sink: Region<Exposed> = qp.pd().expose(Allocation::new(size)?, Access::WRITE)?;
    let (qp, connection) = route.connect(qp, &[], PATIENCE)?.wait()?;
    let mut link = Link { qp, cq, connection };

    for number in (0..).take_while(|&number| options.count == 0 || number < options.count) {
        let text: Vec<u8> = ping_text(number, size);
        source.write(0, &text)?;
        for region in [&source, &sink] {
            link.qp.post_send(0, &encode(region.remote()))?;
            link.receive()?.ok_or("the server disconnected")?;
        }
        let echo: Vec<u8> = sink.to_vec();
        if options.validate && echo != text {
            return Err(format!("the echo of ping {number} differs from it").into());
        }
        if options.verbose {
            println!("ping data: {}", String::from_utf8_lossy(before_nul(&echo)));
        }
    }
    link.connection.disconnect(link.qp)?;
    println!("{} pings answered", options.count);
    Ok(())
}

fn serve(mut listener: Listener, options: &Options) -> Result<()> {
    let incoming: Incoming = listener.wait(OPENING_TIME)?;
    let (qp, cq) = prepare(&incoming.open_device()?)?;
    let mut text: Buffer = qp.pd().alloc(MAX_SIZE.into())?;
    let (qp, connection) = incoming.accept(qp, &[], PATIENCE)?.wait()?;
    let mut link = Link { qp, cq, connection };

    const LEFT: &str = "the client disconnected in the middle of a ping";
    let mut served: u64 = 0;
    while let Some(message) = link.receive()? {
        let source: RemoteSlice = decode(message, Access::READ)?;
        text.set_len(source.len().try_into()?)?;
        link.qp.post_read(0, text, source)?;
        text = link.finish(RequestKind::Read)?.ok_or(LEFT)?;
        if options.verbose {
            println!("server ping data: {}", String::from_utf8_lossy(before_nul(&text)));
        }
        link.qp.post_send(0, &[0; MESSAGE_LEN])?;

        let sink: RemoteSlice = decode(link.receive()?.ok_or(LEFT)?, Access::WRITE)?;
        link.qp.post_write(0, text, sink)?;
        text = link.finish(RequestKind::Write)?.ok_or(LEFT)?;
        link.qp.post_send(0, &[0; MESSAGE_LEN])?;
        served += 1;
    }
    link.connection.disconnect(link.qp)?;
    println!("{served} pings served");
    Ok(())
}

/// A queue pair with its receive posted, since the peer may send as soon as it is connected.
fn prepare(device: &Device) -> Result<(Qp<Init>, Cq)> {
    let pd = device.alloc_pd()?;
    let cq = device.create_cq(64)?;
    let mut qp: Qp<Init> = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
    qp.post_recv(0, pd.alloc(MESSAGE_LEN)?)?;
    Ok((qp, cq))
}

struct Link {
    qp: Qp<Rts>,
    cq: Cq,
    connection: Connection,
}

impl Link {
    /// The peer's next message, or `None` if it has disconnected.
    fn receive(&mut self) -> Result<Option<Message>> {
        let Some(buffer) = self.finish(RequestKind::Recv)? else { return Ok(None) };
        let message = Message::try_from(&buffer[..])
            .map_err(|_| format!("the peer is no rping: it sent {} bytes", buffer.len()))?;
        self.qp.post_recv(0, buffer)?;
        Ok(Some(message))
    }

    /// The buffer of the request of this kind, or `None` if the peer has disconnected.
    fn finish(&mut self, kind: RequestKind) -> Result<Option<Buffer>> {
        while let Activity::Completion(done) = self.connection.wait(&mut self.cq, PATIENCE)? {
            done.result()?;
            match done.kind() {
                found if found == kind => return Ok(done.into_buffer()),
                RequestKind::Send => {}
                _ => return Err("the peer is no rping: it spoke out of turn".into()),
            }
        }
        Ok(None)
    }
}

fn encode(slice: RemoteSlice) -> Message {
    let address = slice.address();
    let key = slice.key();
    let len = slice.len();
    (u128::from(address) << 64 | u128::from(key) << 32 | u128::from(len)).to_be_bytes()
}

fn decode(message: Message, access: Access) -> qpair::Result<RemoteSlice> {
    let bits = u128::from_be_bytes(message);
    RemoteSlice::new((bits >> 64) as u64, (bits as u32).into(), (bits >> 32) as u32, access)
}

/// rdma-core's server echoes a C string, so the one NUL is the last byte.
fn ping_text(number: u64, size: usize) -> Vec<u8> {
    let letters = (b'a'..=b'z').cycle().skip((number % 26) as usize);
    format!("rdma-ping-{number}: ").bytes().chain(letters).take(size - 1).chain([0]).collect()
}

fn before_nul(text: &[u8]) -> &[u8] {
    text.split(|&byte| byte == 0).next().unwrap_or(text)
}
