//! `copy`, between two processes.

use std::fs;
use std::io::Write;
use std::net::{TcpListener, TcpStream};

use xxhash_rust::xxh3::xxh3_128;

use super::relay::{CHECKSUM, Relay, Relayed, TAKEN};
use crate::support::copy_log::assert_resumed_on_one_qp;
use crate::support::process::{Process, eventually};
use crate::support::scratch::{Scratch, noise};
use crate::support::{assert_mentions, free_port, needs};

/// What `copy` holds at once.
const RING: usize = 1 << 20;

/// A sender that is listening, and an empty directory to receive into.
struct Transfer {
    bytes: Vec<u8>,
    source: Scratch,
    target: Scratch,
    sender: Process,
    port: u16,
}

impl Transfer {
    fn offer(len: usize, options: &str) -> Self {
        let bytes = noise(len);
        let source = Scratch::new();
        let port = free_port();
        let file = source.file("file", &bytes);
        let mut sender = Process::example(&format!(
            "copy send {file} --listen 127.0.0.1:{port} --timeout 100 {options}"
        ));
        sender.until_it_says("listening");
        Self { bytes, source, target: Scratch::new(), sender, port }
    }

    fn receive(&self) -> Process {
        self.receive_from(self.port)
    }

    fn receive_from(&self, port: u16) -> Process {
        let file = self.target.path("file");
        Process::example(&format!("copy receive {file} --from 127.0.0.1:{port} --timeout 100"))
    }

    /// The sender never hears that a slot is free, so the copy stops after one ring.
    fn receive_a_part(&self) -> (Process, Relay, Relayed) {
        let relay = Relay::new(self.port);
        let mut receiver = self.receive_from(relay.port());
        let held = relay.next(|bytes| {
            if bytes.starts_with(TAKEN) {
                bytes.clear();
            }
        });
        receiver.until("its first bytes", |_| self.target.bytes() > 0);
        (receiver, relay, held)
    }

    #[track_caller]
    fn assert_completes(&mut self, receiver: &mut Process) {
        let summary = format!("{} bytes, xxh128 {:032x}", self.bytes.len(), xxh3_128(&self.bytes));
        assert_mentions(&receiver.succeeds(), &[&summary]);
        assert_mentions(&self.sender.succeeds(), &[&summary]);
        assert!(fs::read(self.target.path("file")).unwrap() == self.bytes, "the copy differs");
    }
}

#[test]
fn copies_empty_odd_and_multi_chunk_files() {
    needs!(Rc, SecondProcess);
    for len in [0, 4099, 2 * RING + 77] {
        let mut transfer = Transfer::offer(len, "");
        transfer.assert_completes(&mut transfer.receive());
        assert_eq!(transfer.target.names(), ["file"]);
    }
}

#[test]
fn resumes_on_the_same_queue_pairs() {
    needs!(Rc, SecondProcess);
    let mut transfer = Transfer::offer(RING + RING / 2, "");
    let (mut receiver, relay, held) = transfer.receive_a_part();
    drop(held);
    let _second = relay.next(|_| {});
    transfer.assert_completes(&mut receiver);
    assert_resumed_on_one_qp(&receiver.log());
    assert_resumed_on_one_qp(&transfer.sender.log());
}

#[test]
fn a_killed_receiver_leaves_no_file_by_that_name_and_the_sender_serves_the_next() {
    needs!(Rc, SecondProcess);
    let mut transfer = Transfer::offer(RING + 1, "");
    let (mut receiver, _relay, _held) = transfer.receive_a_part();
    receiver.kill();
    assert_eq!(transfer.target.names(), [format!("file.{}.partial", receiver.pid())]);

    TcpStream::connect(("127.0.0.1", transfer.port))
        .unwrap()
        .write_all(b"GET / HTTP/1.0\r\n\r\n")
        .unwrap();
    transfer.sender.until_it_says("the peer is not `copy`");
    transfer.assert_completes(&mut transfer.receive());
}

#[test]
fn a_wrong_checksum_keeps_the_old_file() {
    needs!(Rc, SecondProcess);
    let mut transfer = Transfer::offer(1000, "");
    let old = transfer.target.file("file", b"old");
    let relay = Relay::new(transfer.port);
    let mut receiver = transfer.receive_from(relay.port());
    let _relayed = relay.next(|bytes| {
        if bytes.starts_with(CHECKSUM) {
            bytes[CHECKSUM.len()] ^= 1;
        }
    });
    receiver.fails(&["the checksum is"]);
    transfer.sender.fails(&["the peer gave up", "the checksum is"]);
    assert_eq!(transfer.target.names(), ["file"]);
    assert_eq!(fs::read(old).unwrap(), b"old");
}

#[test]
fn a_file_that_shrinks_fails_both_sides() {
    needs!(Rc, SecondProcess);
    let mut transfer = Transfer::offer(300_000, "");
    transfer.source.file("file", &transfer.bytes[..200_000]);
    transfer.receive().fails(&["the peer gave up", "changed during the copy"]);
    transfer.sender.fails(&["changed during the copy"]);
    assert_eq!(transfer.target.names(), [""; 0]);
}

#[test]
fn bad_input_is_explained() {
    needs!(Rc);
    let scratch = Scratch::new();
    let file = scratch.path("file");
    let directory = scratch.path("");
    let fails = |line: String, why: &str| Process::example(&format!("copy {line}")).fails(&[why]);
    let address = format!("127.0.0.1:{}", free_port());
    let listen = format!("--listen {address}");
    let from = format!("--from {address}");

    fails(format!("send {file} {listen}"), "No such file");
    fails(format!("send {directory} {listen}"), "not a regular file");
    fails(format!("receive {directory} {from}"), "not a regular file");
    fails(format!("receive {file}/below {from}"), "cannot create");
    fails(format!("receive {file} {from} --device no_such_0"), "no_such_0");
    fails(format!("receive {file} {from}"), &format!("nobody listens on {address}"));
    Transfer::offer(1, "--patience 0").sender.fails(&["nobody connected"]);

    let stranger = TcpListener::bind(&address).unwrap();
    stranger.set_nonblocking(true).unwrap();
    let mut receiver = Process::example(&format!("copy receive {file} {from}"));
    let (mut stream, _) = eventually(|| stranger.accept().map_err(|error| error.to_string()));
    stream.write_all(b"220 ready\r\n").unwrap();
    receiver.fails(&["the peer is not `copy`"]);
    assert_eq!(scratch.names(), [""; 0]);
}
