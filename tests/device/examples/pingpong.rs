//! The pingpongs, against rdma-core's.

use std::io::Write;
use std::net::TcpStream;

use crate::support::process::Process;
use crate::support::*;

/// Ours has no `-g`, so the library's default must be the GID that theirs is given.
fn ours(name: &str, flags: &str) -> Process {
    Process::start(example(name), flags)
}

fn theirs(name: &str, flags: &str) -> Process {
    Process::start(format!("ibv_{name}"), &format!("{} {flags}", default_address_flags()))
}

type Side = fn(&str, &str) -> Process;

/// Both sides sleep on their CQs: two that spin would starve the other tests.
fn pair(name: &str, server: Side, client: Side, size: usize, more: &str) {
    let port = free_port();
    let flags = format!("-p {port} -s {size} -n 50 -c -e {more}");
    let mut server = server(name, &flags).listening_on_tcp(port);
    let mut client = client(name, &format!("{flags} 127.0.0.1"));
    for output in [client.succeeds(), server.succeeds()] {
        assert_mentions(&output, &[&format!("{} bytes in", size * 100), "50 iters in"]);
        // Theirs says so, and succeeds all the same.
        assert!(!output.contains("invalid data"), "{output}");
    }
}

#[test]
fn rc_client_of_rdma_core() {
    needs!(Rc, SecondProcess);
    pair("rc_pingpong", theirs, ours, 10_000, "");
}

#[test]
fn rc_server_for_rdma_core() {
    needs!(Rc, SecondProcess);
    pair("rc_pingpong", ours, theirs, 10_000, "-m 512");
}

#[test]
fn ud_client_of_rdma_core() {
    needs!(SecondProcess);
    pair("ud_pingpong", theirs, ours, 1024, "");
}

#[test]
fn ud_server_for_rdma_core() {
    needs!(SecondProcess);
    pair("ud_pingpong", ours, theirs, 1000, "");
}

#[test]
fn rc_with_itself_polling_on_a_chosen_address() {
    needs!(Rc, SecondProcess);
    let port = free_port();
    let flags = format!("{} -p {port} -n 5 -c", default_address_flags());
    let mut server = ours("rc_pingpong", &flags).listening_on_tcp(port);
    let mut client = ours("rc_pingpong", &format!("{flags} 127.0.0.1"));
    for output in [client.succeeds(), server.succeeds()] {
        assert_mentions(&output, &["40960 bytes in", &local_gid().to_string()]);
    }
}

#[test]
fn the_check_notices_a_wrong_message() {
    needs!(Rc, SecondProcess);
    let port = free_port();
    let mut server = ours("rc_pingpong", &format!("-p {port} -c -e")).listening_on_tcp(port);
    // Without -c it leaves out the marks.
    let _client = theirs("rc_pingpong", &format!("-p {port} -e 127.0.0.1"));
    server.fails(&["invalid data in message 1"]);
}

#[test]
fn a_foreign_client_is_an_error() {
    let port = free_port();
    let mut server = ours("ud_pingpong", &format!("-p {port}")).listening_on_tcp(port);
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.write_all(&[b'?'; 52]).unwrap();
    server.fails(&["no pingpong", "???"]);
}

#[test]
fn bad_flags_are_explained() {
    needs!(Rc);
    for (name, flags, explanation) in [
        ("rc_pingpong", "-d no_such_0", "no_such_0"),
        ("rc_pingpong", "-m 1000", "1000"),
        ("rc_pingpong", "-p 20007 127.0.0.1", "cannot connect"),
        ("ud_pingpong", "-s 4097", "MTU"),
    ] {
        ours(name, flags).fails(&[explanation]);
    }
}
