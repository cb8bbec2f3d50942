//! `rping`, against rdma-core's.

use std::path::Path;

use crate::support::process::Process;
use crate::support::*;

/// Before rdma-core 59, `rping` can close its event channel under its own thread as it exits.
const RACE_AT_EXIT: &str = "rdma_get_cm_event: ";

/// The outputs of the server and the client, after 20 validated pings of several packets each.
fn pair(server: &Path, client: &Path, port: u16) -> (String, String) {
    let flags = format!("-a {} -p {port} -C 20 -S 5000 -V -v", local_ip());
    let mut server = Process::start(server, &format!("-s {flags}")).listening_on_cm();
    let client = Process::start(client, &format!("-c {flags}")).succeeds_or_says(RACE_AT_EXIT);
    let server = server.succeeds_or_says(RACE_AT_EXIT);
    for output in [&server, &client] {
        assert_eq!(output.matches("ping data: rdma-ping-").count(), 20, "{output}");
    }
    (server, client)
}

#[test]
fn client_of_rdma_core() {
    needs!(Rc, Cm);
    let (_, client) = pair(Path::new("rping"), &example("rping"), 20100);
    assert_mentions(&client, &["20 pings answered"]);
}

#[test]
fn server_for_rdma_core() {
    needs!(Rc, Cm);
    let (server, _) = pair(&example("rping"), Path::new("rping"), 20101);
    assert_mentions(&server, &["20 pings served"]);
}

#[test]
fn nobody_listening_is_an_error() {
    needs!(Rc, Cm);
    let mut client = Process::start(example("rping"), &format!("-c -a {} -p 20102", local_ip()));
    client.fails(&["20102", "listen"]);
}

#[test]
fn a_port_in_the_address_counts() {
    needs!(Rc, Cm);
    let address = std::net::SocketAddr::new(local_ip(), 20103);
    Process::start(example("rping"), &format!("-c -a {address}")).fails(&["20103", "listen"]);
}
