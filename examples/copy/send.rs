//! The side that has the file. It posts nothing: it fills the ring, and the peer reads it.

use std::fs::{File, Metadata};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;
use std::time::Duration;

use qpair::{Access, Allocation, Error, Exposed, Qp, Region, Rts};
use xxhash_rust::xxh3::Xxh3;

use crate::control::{Control, Message};
use crate::failure::{Failure, Result};
use crate::link::Link;
use crate::progress::Progress;
use crate::{CHUNK, Options, RING};

/// `accept` has no timeout, so it is polled.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

pub fn run(path: &Path, listen: SocketAddr, options: &Options) -> Result<()> {
    let source: Source = Source::open(path)?;
    let link: Link = Link::open(options)?;
    let memory: Allocation = Allocation::new(RING as usize)?;
    let ring: Region<Exposed> = link.pd.expose(memory, Access::READ).map_err(Error::from)?;

    let cannot_listen = |e: io::Error| Failure::Fatal(format!("cannot listen on {listen}: {e}"));
    let listener: TcpListener = TcpListener::bind(listen).map_err(cannot_listen)?;
    listener.set_nonblocking(true).map_err(cannot_listen)?;
    eprintln!("listening on {}", listener.local_addr().map_err(cannot_listen)?);

    let mut sender = Sender { source, link, ring, progress: Progress::new(options.patience()) };
    loop {
        match listener.accept() {
            Ok((stream, _)) => {
                let control: Result<Control> = Control::new(stream, options.timeout());
                match control.and_then(|control| sender.serve(control)) {
                    Ok(()) => break,
                    Err(Failure::Link(why)) => sender.progress.interrupted(why),
                    Err(fatal) => return Err(fatal),
                }
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => thread::sleep(ACCEPT_PAUSE),
            Err(error) => return Err(cannot_listen(error)),
        }
        sender.progress.check_patience()?;
    }
    sender.progress.finish("sent", sender.source.size(), sender.source.hash.digest128());
    Ok(())
}

struct Sender<'p> {
    source: Source<'p>,
    link: Link,
    ring: Region<Exposed>,
    progress: Progress,
}

impl Sender<'_> {
    fn serve(&mut self, mut control: Control) -> Result<()> {
        let offset: u64 = self.greet(&mut control)?;
        let qp: Qp<Rts> = self.link.connect(&control)?;
        self.progress.connected(qp.qp_num(), offset, self.source.size());
        let outcome: Result<()> = self.feed(&mut control, offset);
        control.close(&outcome);
        self.link.retire(qp);
        outcome
    }

    /// Nothing here is fatal: a stray connection must not end the copy.
    fn greet(&self, control: &mut Control) -> Result<u64> {
        let size: u64 = self.source.size();
        let reason: &str = match control.receive() {
            Ok(Message::Want(at))
                if at <= self.source.hashed && (at % CHUNK == 0 || at == size) =>
            {
                control.send(Message::Offer { size, ring: self.ring.remote() })?;
                return Ok(at);
            }
            Ok(_) => "this sender did not begin that copy. Start the receiver again",
            Err(failure) => return Err(Failure::Link(failure.to_string())),
        };
        control.send(Message::Abort(reason.into()))?;
        Err(Failure::Link(format!("turned a receiver away: {reason}")))
    }

    fn feed(&mut self, control: &mut Control, offset: u64) -> Result<()> {
        let size: u64 = self.source.size();
        let mut taken: u64 = offset;
        let mut filled: u64 = offset;
        while taken < size {
            if filled < size && filled - taken + CHUNK <= RING && !control.has_news()? {
                let chunk: &[u8] = self.source.chunk_at(filled)?;
                self.ring.write((filled % RING) as usize, chunk)?;
                filled += chunk.len() as u64;
                control.send(Message::Filled(filled))?;
                continue;
            }
            match control.receive()? {
                Message::Taken(to) if taken < to && to <= filled => taken = to,
                other => return Err(other.unexpected()),
            }
            self.progress.advance(taken);
        }
        control.send(Message::Checksum(self.source.checksum()?))?;
        match control.receive()? {
            Message::Stored => Ok(()),
            other => Err(other.unexpected()),
        }
    }
}

struct Source<'p> {
    path: &'p Path,
    file: File,
    at_start: Metadata,
    chunk: Vec<u8>,
    hash: Xxh3,
    /// Chunks before this offset are read again after a break, but not hashed again.
    hashed: u64,
}

impl<'p> Source<'p> {
    fn open(path: &'p Path) -> Result<Self> {
        let failed = |error: io::Error| Failure::file("open", path, error);
        // Before opening, which would block on a FIFO.
        if !path.metadata().map_err(failed)?.is_file() {
            return Err(Failure::file("send", path, "it is not a regular file"));
        }
        let file: File = File::open(path).map_err(failed)?;
        let at_start: Metadata = file.metadata().map_err(failed)?;
        let chunk: Vec<u8> = vec![0; CHUNK as usize];
        Ok(Self { path, file, at_start, chunk, hash: Xxh3::new(), hashed: 0 })
    }

    fn size(&self) -> u64 {
        self.at_start.len()
    }

    fn chunk_at(&mut self, offset: u64) -> Result<&[u8]> {
        let len: usize = CHUNK.min(self.size() - offset) as usize;
        if let Err(error) = self.file.read_exact_at(&mut self.chunk[..len], offset) {
            self.check_unchanged()?;
            return Err(Failure::file("read", self.path, error));
        }
        if offset == self.hashed {
            self.hash.update(&self.chunk[..len]);
            self.hashed += len as u64;
        }
        Ok(&self.chunk[..len])
    }

    fn checksum(&self) -> Result<u128> {
        self.check_unchanged().map(|()| self.hash.digest128())
    }

    /// The checksum cannot see this: it would agree on a mix of the old file and the new.
    fn check_unchanged(&self) -> Result<()> {
        let now: Metadata =
            self.file.metadata().map_err(|e| Failure::file("examine", self.path, e))?;
        if now.len() == self.size() && now.modified().ok() == self.at_start.modified().ok() {
            return Ok(());
        }
        Err(Failure::file("send", self.path, "it changed during the copy"))
    }
}
