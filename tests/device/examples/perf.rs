//! `perf`. Emulated time says nothing, so only the figures' consistency is checked.

use crate::support::process::Process;
use crate::support::*;

fn start(server: &str, client: &str) -> (Process, Process) {
    let port = free_port();
    let server = Process::start(example("perf"), &format!("{server} -e -p {port}"));
    let server = server.listening_on_tcp(port);
    (server, Process::start(example("perf"), &format!("{client} -e -p {port} 127.0.0.1")))
}

/// The client's figures.
fn measure<const N: usize>(test: &str, mentions: &[&str]) -> [f64; N] {
    let (mut server, mut client) = start(test, test);
    let output = client.succeeds();
    server.succeeds();
    assert_mentions(&output, mentions);
    let figures = output.lines().last().unwrap().split_whitespace();
    figures.map(|figure| figure.parse().unwrap()).collect::<Vec<f64>>().try_into().unwrap()
}

fn latency(test: &str, path: &str) {
    let [ranked @ .., mean] = measure::<7>(&format!("{test} -n 20"), &["p99.9[us]", path]);
    assert!(ranked[0] > 0.0 && ranked.is_sorted(), "{ranked:?}");
    assert!((ranked[0]..=ranked[5]).contains(&mean), "{mean} is outside {ranked:?}");
}

/// More messages than either queue holds.
fn bandwidth(operation: &str) {
    let test = format!("{operation} bw -s 8192 -n 100 -t 8 -r 16 -m 1024");
    let [mebibytes, _, messages] = measure(&test, &["MiB/s", "MTU 1024"]);
    assert!(
        messages > 0.0 && (messages / 128.0 - mebibytes).abs() < 0.01,
        "{messages}, {mebibytes}"
    );
}

#[test]
fn send() {
    needs!(Rc, SecondProcess);
    latency("send lat -r 4", ", inline");
    bandwidth("send");
}

#[test]
fn write() {
    needs!(Rc, SecondProcess);
    latency("write lat", ", inline");
    latency("write lat -s 1001", "not inline");
    bandwidth("write");
}

#[test]
fn read() {
    needs!(Rc, SecondProcess);
    latency("read lat", "not inline");
    bandwidth("read");
}

#[test]
fn sides_that_disagree_both_say_so() {
    needs!(Rc, SecondProcess);
    let (server, client) = start("read lat", "write bw");
    for mut side in [server, client] {
        side.fails(&["read lat", "write bw"]);
    }
}

#[test]
fn an_absurd_size_aborts_nothing_under_a_memory_cap() {
    needs!(Rc);
    let mut capped = std::process::Command::new("sh");
    capped.args(["-c", "ulimit -v 3000000; exec \"$0\" write bw -s 4294967295"]);
    Process::spawn(capped.arg(example("perf")), b"").fails(&["4294967295"]);
}
