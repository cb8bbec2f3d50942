//! What the server's clients share: one CQ, one SRQ, the value buffers and the table.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use qpair::cm::{Connecting, Incoming};
use qpair::{Buffer, Completion, Cq, Device, Init, Pd, Pool, Qp, QpConfig, Rc, RemoteSlice};
use qpair::{RequestKind, Srq, SrqConfig};

use super::protocol::{MAX_COMMAND, MAX_VALUE, Result, parse_greeting};
use super::session::{Mailbox, Session, mailbox};
use super::store::Store;

pub struct Limits {
    pub clients: u32,
    pub receives: u32,
    pub store_bytes: usize,
    pub keepalive: Duration,
    pub timeout: Duration,
}

pub struct Server {
    pub cq: Cq,
    pd: Pd,
    srq: Srq,
    /// One buffer for each client.
    values: Pool,
    /// By QP number.
    mailboxes: HashMap<u32, Mailbox>,
    store: Arc<Mutex<Store>>,
    keepalive: Duration,
    timeout: Duration,
}

impl Server {
    pub fn new(device: &Device, limits: Limits) -> Result<Self> {
        let pd: Pd = device.alloc_pd()?;
        let mut srq: Srq = pd.create_srq::<Rc>(SrqConfig::new(limits.receives))?;
        let commands: Pool = pd.alloc_pool(limits.receives as usize, MAX_COMMAND)?;
        while let Some(buffer) = commands.take() {
            srq.post_recv(0, buffer)?;
        }
        Ok(Self {
            // A dropped QP keeps its entries until it has drained, while its successor has begun.
            cq: device
                .create_cq(limits.clients.saturating_mul(4).saturating_add(limits.receives))?,
            values: pd.alloc_pool(limits.clients as usize, MAX_VALUE)?,
            pd,
            srq,
            mailboxes: HashMap::new(),
            store: Arc::new(Mutex::new(Store::new(limits.store_bytes))),
            keepalive: limits.keepalive,
            timeout: limits.timeout,
        })
    }

    /// Accepts the client and gives the task that serves it, or tells it why not.
    pub fn admit(&mut self, incoming: Incoming) -> Result<impl Future<Output = ()> + use<>> {
        let peer: SocketAddr = incoming.peer_addr();
        let (slice, buffer, qp) = match self.provide_for(&incoming) {
            Ok(provided) => provided,
            Err(error) => {
                let reason: String = error.to_string();
                incoming.reject(&reason.as_bytes()[..reason.len().min(148)])?;
                return Err(format!("rejected {peer}: {reason}").into());
            }
        };
        // The first command can arrive before rdma_cm says that the connection is complete.
        let (qp_num, (mailbox, inbox)) = (qp.qp_num(), mailbox());
        let connecting: Connecting = incoming.accept(qp, b"", self.timeout)?;
        self.mailboxes.insert(qp_num, mailbox);

        let (store, keepalive, timeout) = (self.store.clone(), self.keepalive, self.timeout);
        let serve = async move {
            let (qp, mut connection) = connecting.await?;
            let session = Session { qp, inbox, slice, store, keepalive, timeout };
            tokio::select! {
                biased;
                closed = connection.closed() => Ok(closed.map(drop)?),
                failed = session.serve(buffer) => failed,
            }
        };
        Ok(async move {
            let outcome: Result<()> = serve.await;
            if let Err(error) = outcome {
                eprintln!("dropped {peer}: {error}");
            }
        })
    }

    fn provide_for(&self, incoming: &Incoming) -> Result<(RemoteSlice, Buffer, Qp<Init>)> {
        let slice: RemoteSlice =
            parse_greeting(incoming.private_data()).ok_or("this port is for kv_client")?;
        let buffer: Buffer = self.values.take().ok_or("the server has too many clients")?;
        let config: QpConfig = QpConfig::default().send_depth(1).srq(&self.srq);
        Ok((slice, buffer, self.pd.create_qp::<Rc>(&self.cq, config)?.into_init()?))
    }

    /// Hands a completion to its session. Without one it is dropped, which frees its buffer.
    pub fn route(&mut self, done: Completion) -> Result<()> {
        let qp_num: u32 = done.qp_num();
        let mailbox: Option<&Mailbox> = self.mailboxes.get(&qp_num);
        let delivered: bool = if done.kind() == RequestKind::Recv {
            let arrived: bool = done.result().is_ok();
            let buffer: Buffer = done.into_buffer().expect("each receive has a buffer");
            let command: Vec<u8> = buffer.to_vec();
            // At once and whatever the result, so that no client can keep a shared buffer.
            self.srq.post_recv(0, buffer)?;
            arrived && mailbox.is_some_and(|to| to.commands.try_send(command).is_ok())
        } else {
            mailbox.is_some_and(|to| to.results.try_send(done).is_ok())
        };
        if !delivered {
            // That ends the session, if there still is one.
            self.mailboxes.remove(&qp_num);
        }
        Ok(())
    }

    /// Not by QP number, which a new client may have by now.
    pub fn forget_ended_sessions(&mut self) {
        self.mailboxes.retain(|_, mailbox| !mailbox.results.is_closed());
    }

    pub fn status(&self) -> String {
        format!(
            "clients {}, receives posted {}/{}, value buffers free {}/{}, keys {}",
            self.mailboxes.len(),
            self.srq.pending(),
            self.srq.depth(),
            self.values.available(),
            self.values.count(),
            self.store.lock().expect("no session panics").keys(),
        )
    }
}
