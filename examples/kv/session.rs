//! The server's task for one client. It owns all that the client costs, so its end frees that.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use qpair::{Buffer, Completion, Postable, Qp, Rc, RemoteSlice, Request, Rts};
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::time::timeout;

use super::protocol::{Command, Reply, Result};
use super::store::Store;

/// Where the CQ's poller leaves what belongs to one session.
pub struct Mailbox {
    pub commands: Sender<Vec<u8>>,
    pub results: Sender<Completion>,
}

/// The session's end of a `Mailbox`.
pub struct Inbox {
    commands: Receiver<Vec<u8>>,
    results: Receiver<Completion>,
}

/// One of each is enough: neither side starts a request before its last one has ended.
pub fn mailbox() -> (Mailbox, Inbox) {
    let ((commands, command_inbox), (results, result_inbox)) = (mpsc::channel(1), mpsc::channel(1));
    (Mailbox { commands, results }, Inbox { commands: command_inbox, results: result_inbox })
}

pub struct Session {
    pub qp: Qp<Rts>,
    pub inbox: Inbox,
    /// The client's memory for values.
    pub slice: RemoteSlice,
    pub store: Arc<Mutex<Store>>,
    pub keepalive: Duration,
    pub timeout: Duration,
}

impl Session {
    /// Ends only by failing. `buffer` is our side of each transfer.
    pub async fn serve(mut self, mut buffer: Buffer) -> Result<()> {
        loop {
            let Ok(command) = timeout(self.keepalive, self.inbox.commands.recv()).await else {
                // A host that loses power or its link says nothing; only a request shows that.
                self.perform(Request::write((), self.slice)).await?;
                continue;
            };
            let command: Vec<u8> =
                command.ok_or("it did not wait for a reply, or its QP failed")?;
            buffer = match Command::decode(&command).ok_or("it sent a malformed command")? {
                Command::Get { key } => self.get(key, buffer).await?,
                Command::Put { key, len } => self.put(key, len, buffer).await?,
            };
        }
    }

    async fn get(&mut self, key: &[u8], mut buffer: Buffer) -> Result<Buffer> {
        let found: Option<()> = self.store().get(key).map(|value| buffer.set(value)).transpose()?;
        if found.is_none() {
            return self.reply(Reply::Missing).await.map(|()| buffer);
        }
        let reply: u32 = Reply::Value(buffer.len()).encode();
        self.transfer(Request::write_with_imm(buffer, self.slice, reply)).await
    }

    /// The table changes only once the whole value is here, so a dying client tears nothing.
    async fn put(&mut self, key: &[u8], len: usize, mut buffer: Buffer) -> Result<Buffer> {
        buffer.set_len(len)?;
        let value: Buffer = self.transfer(Request::read(buffer, self.slice)).await?;
        let stored: bool = self.store().put(key, &value);
        self.reply(if stored { Reply::Stored } else { Reply::Full }).await.map(|()| value)
    }

    async fn reply(&mut self, reply: Reply) -> Result<()> {
        self.perform(Request::send_with_imm((), reply.encode())).await.map(drop)
    }

    async fn transfer(&mut self, request: Request<Rc, Buffer>) -> Result<Buffer> {
        Ok(self.perform(request).await?.into_buffer().expect("it was posted with a buffer"))
    }

    async fn perform<M: Postable>(&mut self, request: Request<Rc, M>) -> Result<Completion> {
        self.qp.post(0, request).map_err(qpair::Error::from)?;
        let done: Completion = timeout(self.timeout, self.inbox.results.recv())
            .await
            .map_err(|_| format!("it did not answer within {:?}", self.timeout))?
            .ok_or("it did not wait for a reply, or its QP failed")?;
        done.result()?;
        Ok(done)
    }

    fn store(&self) -> MutexGuard<'_, Store> {
        self.store.lock().expect("no session panics")
    }
}
