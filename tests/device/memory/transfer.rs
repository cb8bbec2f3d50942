//! The example `transfer`, run as a user runs it.

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use crate::support::process::Process;
use crate::support::*;

fn assert_tells_the_whole_story(output: &str, transport: &str) {
    assert_eq!(output.matches("and every byte is right").count(), 3, "{output}");
    assert_eq!(output.matches(&format!("connected 4 {transport} queue pairs")).count(), 2);
    assert_mentions(&output, &["the peer died after 128 pages", "freed 1048576 bytes"]);
    let (_, stalled) = output.split_once("gave up on a peer that stalled").unwrap();
    assert_mentions(&stalled, &["receiver not ready"]);
    let (_, rest) = output.split_once("cancelled after ").unwrap();
    let pages: usize = rest.split(' ').next().unwrap().parse().unwrap();
    assert!((8..=72).contains(&pages), "each lane has at most two lists in flight: {output}");
}

fn runs_both_ends(transport: &str) {
    let mut transfer = Command::new(example("transfer"));
    let output = Process::spawn(transfer.env("QPAIR_SIM_DEVICES", "2"), b"").succeeds();
    assert_tells_the_whole_story(&output, transport);
    if !facts().in_kernel {
        let nics = output.lines().next().unwrap();
        assert_mentions(&nics, &["registered 256 pages with", "_0", "_1"]);
    }
}

#[test]
fn it_runs_both_ends_over_rc() {
    needs!(Rc);
    runs_both_ends("RC");
}

#[cfg(feature = "efa")]
#[test]
fn it_runs_both_ends_over_srd() {
    needs!(Srd, SrdWrite);
    runs_both_ends("SRD");
}

#[test]
fn a_receiver_outlives_a_stranger_and_serves_another_process() {
    needs!(Rc, SecondProcess);
    let mut receiver = Process::example("transfer receive --listen 127.0.0.1:0");
    receiver.until("a whole line", |receiver| receiver.log().ends_with('\n'));
    let address = receiver.log().trim().strip_prefix("listening on ").unwrap().to_owned();
    TcpStream::connect(&address).unwrap().write_all(b"GET /").unwrap();
    receiver.until_it_says("not this program");

    let output = Process::example(&format!("transfer send --to {address}")).succeeds();
    assert_tells_the_whole_story(&output, "RC");
    receiver.succeeds();
    Process::example(&format!("transfer send --to {address}")).fails(&["cannot reach", &address]);
}
