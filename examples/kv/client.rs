//! Connections to the server, any number of them on one CQ.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use qpair::cm::{Connection, Route};
use qpair::{Access, Allocation, Completion, Cq, CqHandle, Device, Exposed, Init, Pd, Pool};
use qpair::{Buffer, Qp, QpConfig, Rc, Region, Rts};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::time::timeout;

use super::protocol::{Command, MAX_COMMAND, MAX_VALUE, Reply, Result};

/// By QP number. The depths of a QP's queues bound its mailbox.
type Mailboxes = Arc<Mutex<HashMap<u32, UnboundedSender<Completion>>>>;

/// What the connections share.
#[derive(Clone)]
pub struct Connector {
    server: SocketAddr,
    timeout: Duration,
    pd: Pd,
    cq: CqHandle,
    commands: Pool,
    mailboxes: Mailboxes,
}

impl Connector {
    /// Opens the device that leads to `server`, and starts the task that polls the CQ.
    pub async fn new(server: SocketAddr, connections: u16, timeout: Duration) -> Result<Self> {
        let device: Device = Route::<Rc>::resolve(server, timeout)?.await?.open_device()?;
        let (pd, cq): (Pd, Cq) =
            (device.alloc_pd()?, device.create_cq(2 * u32::from(connections))?);
        let commands: Pool = pd.alloc_pool(connections.into(), MAX_COMMAND)?;
        let (handle, mailboxes): (CqHandle, Mailboxes) = (cq.handle(), Mailboxes::default());
        tokio::spawn(route_completions(cq, mailboxes.clone()));
        Ok(Self { server, timeout, pd, cq: handle, commands, mailboxes })
    }

    pub async fn connect(&self) -> Result<Client> {
        let route: Route = Route::resolve(self.server, self.timeout)?.await?;
        let value: Region<Exposed> =
            self.pd.expose(Allocation::new(MAX_VALUE)?, Access::READ | Access::WRITE)?;
        let config: QpConfig = QpConfig::default().send_depth(1).recv_depth(1);
        let qp: Qp<Init> = self.pd.create_qp::<Rc>(&self.cq, config)?.into_init()?;
        let (mailbox, results) = mpsc::unbounded_channel();
        self.mailboxes.lock().expect("no holder panics").insert(qp.qp_num(), mailbox);

        let (qp, connection) = route.connect(qp, &value.remote().to_bytes(), self.timeout)?.await?;
        let (commands, timeout) = (self.commands.clone(), self.timeout);
        Ok(Client { qp, connection, value, results, commands, timeout })
    }
}

async fn route_completions(mut cq: Cq, mailboxes: Mailboxes) {
    let error: qpair::Error = loop {
        match cq.next().await {
            Ok(done) => {
                let mailboxes = mailboxes.lock().expect("no holder panics");
                // If the client is gone, so is the interest in its results.
                let _ = mailboxes.get(&done.qp_num()).map(|mailbox| mailbox.send(done));
            }
            Err(error) => break error,
        }
    };
    eprintln!("{error}");
    mailboxes.lock().expect("no holder panics").clear();
}

/// One connection. After an error, drop it.
pub struct Client {
    qp: Qp<Rts>,
    connection: Connection,
    /// The server reads and writes this, between a command and its reply.
    value: Region<Exposed>,
    results: UnboundedReceiver<Completion>,
    commands: Pool,
    timeout: Duration,
}

impl Client {
    pub async fn get(&mut self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        match self.call(&Command::Get { key }.encode()?).await? {
            Reply::Value(len) => Ok(Some(self.value.slice(..len)?.to_vec())),
            Reply::Missing => Ok(None),
            other => Err(format!("the server answered a get with {other:?}").into()),
        }
    }

    pub async fn put(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let command: Vec<u8> = Command::Put { key, len: value.len() }.encode()?;
        self.value.write(0, value)?;
        match self.call(&command).await? {
            Reply::Stored => Ok(()),
            Reply::Full => Err("the server has no room for the value".into()),
            other => Err(format!("the server answered a put with {other:?}").into()),
        }
    }

    async fn call(&mut self, command: &[u8]) -> Result<Reply> {
        let mut buffer: Buffer = self.commands.take().ok_or("too many calls at once")?;
        buffer.set(command)?;
        self.qp.post_recv(0, ())?;
        self.qp.post_send(0, buffer)?;

        let (server, limit): (SocketAddr, Duration) = (self.connection.peer_addr(), self.timeout);
        tokio::select! {
            biased;
            reply = timeout(limit, reply(&mut self.results)) => {
                reply.map_err(|_| format!("{server} did not answer within {limit:?}"))?
            }
            closed = self.connection.closed() => {
                Err(format!("the connection to {server} was closed ({:?})", closed?).into())
            }
        }
    }
}

/// From the results of the command's send and of the receive, which come in either order.
async fn reply(results: &mut UnboundedReceiver<Completion>) -> Result<Reply> {
    let first: Completion = results.recv().await.ok_or("the CQ failed")?;
    let second: Completion = results.recv().await.ok_or("the CQ failed")?;
    let imm: Option<u32> = match (first.result(), second.result()) {
        (Ok(first), Ok(second)) => first.imm().or(second.imm()),
        // A flush only follows from the other failure.
        (Err(flush), Err(cause)) if flush.status().is_flush() => return Err(cause.into()),
        (Err(error), _) | (_, Err(error)) => return Err(error.into()),
    };
    Ok(imm.and_then(Reply::decode).ok_or("the server's reply is malformed")?)
}
