//! One side of the connection, and the operation that is measured on it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use qpair::{Access, Allocation, Completion, Cq, Device, Exposed, Init, Mtu, Pd, Qp, QpConfig, Rc};
use qpair::{Region, RemoteSlice, RequestKind, Rts};

use crate::hosts::{PATIENCE, Result};
use crate::{Measure, Operation, Options};

/// How long a side with nothing to do waits for the end. A peer that dies closes the stream.
const LONGEST_RUN: Duration = Duration::from_secs(24 * 3600);
const LONGEST_LINE: u64 = 256;
/// Reading the clock costs more than looking at memory, so it is done once in so many looks.
const LOOKS: u32 = 4096;

pub struct Link {
    qp: Qp<Rts>,
    cq: Cq,
    stream: BufReader<TcpStream>,
    operation: Operation,
    /// Whether the peer learns of a write by watching its last byte.
    stamps: bool,
    /// Whether this side's `incoming` is written at all.
    is_sink: bool,
    /// As in perftest, all requests share one source and one destination.
    outgoing: Region<Exposed>,
    incoming: Region<Exposed>,
    /// The message, if it is sent from here and not from `outgoing`.
    inline: Option<Vec<u8>>,
    remote: RemoteSlice,
    received: u32,
}

impl Link {
    pub fn connect(options: &Options) -> Result<Self> {
        let operation = options.operation;
        let size = options.size();
        let device: Device = options.hosts.open_device()?;
        let pd: Pd = device.alloc_pd()?;
        let capacity: u32 = options.tx_depth.saturating_add(options.rx_depth);
        let cq: Cq = options.hosts.create_cq(&device, capacity)?;
        let mut qp: Qp<Init> = pd.create_qp::<Rc>(&cq, qp_config(options)?)?.into_init()?;

        // No byte is 0, so that `finish` can tell that all of them arrived.
        let mut message: Allocation = Allocation::new(size)?;
        message.fill(0xff);
        let outgoing: Region<Exposed> = pd.expose(message, Access::READ)?;
        let incoming: Region<Exposed> = pd.expose(Allocation::new(size)?, Access::WRITE)?;
        if operation == Operation::Send {
            for _ in 0..options.rx_depth {
                qp.post_recv(0, incoming.clone())?;
            }
        }
        let fits: bool = operation != Operation::Read && size <= qp.info().max_inline as usize;

        let stream: TcpStream = options.hosts.meet()?;
        let qp: Qp<Rts> = qp.connect_tcp(&stream, PATIENCE)?;
        let mut stream = BufReader::new(stream);
        let ours = options.test();
        let theirs = trade(&mut stream, &options.test())?;
        if ours != theirs {
            return Err(format!("this side runs `{ours}`, and the peer `{theirs}`").into());
        }
        let offered = if operation == Operation::Read { &outgoing } else { &incoming };
        let remote: RemoteSlice = trade(&mut stream, &offered.remote().to_string())?.parse()?;

        let is_latency: bool = options.measure == Measure::Lat;
        Ok(Self {
            qp,
            cq,
            stream,
            operation,
            stamps: operation == Operation::Write && is_latency,
            is_sink: match operation {
                Operation::Read => options.hosts.is_client(),
                Operation::Send | Operation::Write => is_latency || !options.hosts.is_client(),
            },
            inline: fits.then(|| outgoing.to_vec()),
            outgoing,
            incoming,
            remote,
            received: 0,
        })
    }

    /// Posts the request `number`, as soon as the queue has room.
    pub fn post(&mut self, number: u32) -> Result<()> {
        while self.qp.pending_sends() == self.qp.info().send_depth as usize {
            self.await_completion()?;
        }
        if self.stamps {
            let last: usize = self.outgoing.len() - 1;
            match &mut self.inline {
                Some(message) => message[last] = stamp(number),
                None => self.outgoing.write(last, &[stamp(number)])?,
            }
        }
        match (self.operation, &self.inline) {
            (Operation::Send, Some(message)) => self.qp.post_send(0, message)?,
            (Operation::Send, None) => self.qp.post_send(0, self.outgoing.clone())?,
            (Operation::Write, Some(message)) => self.qp.post_write(0, message, self.remote)?,
            (Operation::Write, None) => {
                self.qp.post_write(0, self.outgoing.clone(), self.remote)?
            }
            (Operation::Read, _) => self.qp.post_read(0, self.incoming.clone(), self.remote)?,
        }
        Ok(())
    }

    /// Waits until the message `number` is in our memory.
    pub fn await_message(&mut self, number: u32) -> Result<()> {
        match self.operation {
            Operation::Send => {
                while self.received <= number {
                    self.await_completion()?;
                }
                Ok(())
            }
            Operation::Write => self.watch_for(stamp(number)),
            Operation::Read => self.await_requests(),
        }
    }

    pub fn await_requests(&mut self) -> Result<()> {
        while self.qp.pending_sends() > 0 {
            self.await_completion()?;
        }
        Ok(())
    }

    /// Keeps the queue pair until the peer is done with it too.
    pub fn finish(mut self) -> Result<()> {
        self.await_requests()?;
        self.stream.get_ref().set_read_timeout(Some(LONGEST_RUN))?;
        trade(&mut self.stream, "done")?;
        if self.is_sink && self.incoming.to_vec().contains(&0) {
            return Err("the requests completed, and their data did not all arrive".into());
        }
        Ok(())
    }

    fn await_completion(&mut self) -> Result<()> {
        let done: Completion = self.cq.wait(PATIENCE)?;
        done.result()?;
        if done.kind() == RequestKind::Recv {
            self.received += 1;
            self.qp.post_recv(0, done.into_memory())?;
        }
        Ok(())
    }

    fn watch_for(&mut self, stamp: u8) -> Result<()> {
        // While the peer answers, so that polling does not count towards the latency.
        self.await_requests()?;
        let last: usize = self.incoming.len() - 1;
        let mut seen: [u8; 1] = [0];
        let deadline: Instant = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            for _ in 0..LOOKS {
                self.incoming.read(last, &mut seen)?;
                if seen == [stamp] {
                    return Ok(());
                }
            }
            // Soft-RoCE may need this CPU to deliver the write.
            thread::yield_now();
        }
        Err(format!("the peer wrote nothing for {PATIENCE:?}").into())
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.qp.pd().device().name();
        let info = self.qp.info();
        let inline: &str = if self.inline.is_some() { "inline" } else { "not inline" };
        write!(f, "{device}, MTU {}, {inline}, ", info.mtu.bytes())?;
        write!(f, "queue depth {}, read depth {}", info.send_depth, info.initiator_depth)
    }
}

fn qp_config(options: &Options) -> qpair::Result<QpConfig> {
    let mut config = QpConfig::default().send_depth(options.tx_depth).recv_depth(options.rx_depth);
    if let Some(bytes) = options.mtu {
        config = config.max_mtu(Mtu::new(bytes)?);
    }
    Ok(match (options.inline_size, options.measure) {
        (Some(bytes), _) => config.max_inline(bytes),
        (None, Measure::Bw) => config.max_inline(0),
        (None, Measure::Lat) => config,
    })
}

/// Never 0, and never that of the message before.
fn stamp(number: u32) -> u8 {
    (number % 255 + 1) as u8
}

/// Sends a line, and gives the peer's.
fn trade(stream: &mut BufReader<TcpStream>, ours: &str) -> Result<String> {
    stream.get_mut().write_all(format!("{ours}\n").as_bytes())?;
    let mut theirs = String::new();
    stream
        .take(LONGEST_LINE)
        .read_line(&mut theirs)
        .map_err(|error| format!("the peer did not answer: {error}"))?;
    Ok(theirs.strip_suffix('\n').ok_or("the peer left before the end")?.to_owned())
}
