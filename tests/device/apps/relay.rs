//! Stands in `copy`'s TCP connection, to stop it at a known point.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use crate::support::process::{deadline, eventually};

/// How two of its messages begin.
pub const TAKEN: &[u8] = b"cp\x04\x08";
pub const CHECKSUM: &[u8] = b"cp\x05\x10";

pub struct Relay {
    listener: TcpListener,
    sender_port: u16,
}

/// Dropping it cuts the connection.
pub struct Relayed([TcpStream; 2]);

impl Relay {
    pub fn new(sender_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self { listener, sender_port }
    }

    pub fn port(&self) -> u16 {
        self.listener.local_addr().unwrap().port()
    }

    /// Relays the next connection. `edit` sees what either side sends, and may change it.
    pub fn next(&self, edit: fn(&mut Vec<u8>)) -> Relayed {
        let (receiver, _) = eventually(|| self.listener.accept().map_err(|e| e.to_string()));
        let sender = TcpStream::connect(("127.0.0.1", self.sender_port)).unwrap();
        for (from, to) in [(&receiver, &sender), (&sender, &receiver)] {
            let mut from = from.try_clone().unwrap();
            let mut to = to.try_clone().unwrap();
            from.set_read_timeout(Some(deadline())).unwrap();
            thread::spawn(move || {
                let mut block = [0; 4096];
                while let Ok(len @ 1..) = from.read(&mut block) {
                    let mut bytes = block[..len].to_vec();
                    edit(&mut bytes);
                    let _ = to.write_all(&bytes);
                }
                let _ = to.shutdown(Shutdown::Write);
            });
        }
        Relayed([receiver, sender])
    }
}

impl Drop for Relayed {
    fn drop(&mut self) {
        for stream in &self.0 {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}
