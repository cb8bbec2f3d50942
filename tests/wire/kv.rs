//! The scenarios of `kv_server` and `kv_client`.

use std::net::SocketAddr;
use std::process::Command;

use crate::stage::{SERVER_IP, Side, Stage};
use support::assert_mentions;
use support::kv_server::KvServer;
use support::process::Process;

const ENDLESS: &str = "--rounds 1000000000";

fn address() -> SocketAddr {
    (SERVER_IP, 21300).into()
}

fn serve(stage: &Stage, options: &str) -> KvServer {
    let server = KvServer::start(address(), options).measured();
    stage.tell("listening", "");
    server
}

fn load(stage: &Stage, connections: usize, options: &str) -> Process {
    stage.hear("listening");
    Process::example(&format!("kv_client {} load --connections {connections} {options}", address()))
}

/// Gives the client's summary.
#[track_caller]
fn assert_verifies(stage: &Stage, connections: usize, rounds: usize) -> String {
    let log = load(stage, connections, &format!("--rounds {rounds} --timeout 120")).succeeds();
    assert_mentions(&log, &[&format!("verified {} values", connections * rounds)]);
    log.lines().last().unwrap().into()
}

pub fn over(stage: &Stage, netem: &str) {
    let impairment = stage.impair(netem);
    stage.meet("impaired");
    // rdma_cm sends a lost message again only after seconds.
    let server = (stage.side == Side::Server).then(|| serve(stage, "--timeout 120"));
    if stage.side == Side::Client {
        let connections = stage.scaled(4);
        let summary = assert_verifies(stage, connections, 8);
        stage.report(format!("{connections} connections {summary}"));
    }
    stage.meet("verified");
    stage.report(format!("{netem}: {}", impairment.statistics()));
    server.map(KvServer::stop);
}

/// The server's host is mute until the client's kernel has given up on its address.
pub fn late_arp_answer(stage: &Stage) {
    if stage.side == Side::Server {
        let mute = stage.impair("loss 100%");
        let server = serve(stage, "");
        stage.hear("unanswered");
        drop(mute);
        stage.meet("verified");
        server.stop();
    } else {
        stage.hear("listening");
        Process::tool("ip neighbour flush dev rxelink");
        let mut client = load(stage, 1, "--rounds 1 --timeout 120");
        let watch = ["monitor", "neigh", "dev", "rxelink"];
        Process::spawn(Command::new("ip").args(watch), b"").until_it_says("FAILED");
        stage.tell("unanswered", "");
        assert_mentions(&client.succeeds(), &["verified 1 values"]);
        stage.meet("verified");
    }
}

/// No disconnection reaches the server, which has to find out by itself.
pub fn link_down_and_up(stage: &Stage) {
    let connections = 4;
    let timeout = 7;
    if stage.side == Side::Server {
        let mut server = serve(stage, &format!("--keepalive 1 --timeout {timeout}"));
        server.until_it_has_keys(4 * connections);
        stage.meet("under way");
        stage.hear("down");
        stage.report(format!("back to {:?}", server.assert_back_to_idle()));
        let log = server.process.log();
        assert_eq!(log.matches("dropped 192.0.2.2").count(), connections, "{log}");
        stage.report(log.lines().find(|line| line.starts_with("dropped")).unwrap());
        stage.meet("forgotten");
        stage.meet("verified");
        server.stop();
    } else {
        let mut client =
            load(stage, connections, &format!("{ENDLESS} --max-value 256 --timeout {timeout}"));
        stage.meet("under way");
        stage.set_link("down");
        stage.tell("down", "");
        // Soft-RoCE on Linux 6.12 flushes the QP. On 6.1 it fails a request that it has no route
        // for, and one that had left already times out.
        let why = client.fails(&[]);
        let known = ["flushed", "local operation error", "did not answer"];
        assert!(known.iter().any(|cause| why.contains(cause)), "{why}");
        stage.report(why);
        stage.meet("forgotten");
        stage.set_link("up");
        stage.renew_device();
        stage.report(assert_verifies(stage, connections, 4));
        stage.meet("verified");
    }
}

pub fn killed_peers(stage: &Stage) {
    let connections = stage.scaled(16);
    if stage.side == Side::Server {
        let mut server = serve(stage, "--timeout 120");
        server.until_it_has_keys(4 * connections);
        let busy = server.usage();
        assert_eq!((busy.qps, busy.cm_ids), (connections, connections + 1));
        stage.meet("under way");
        stage.report(format!("from {busy:?} back to {:?}", server.assert_back_to_idle()));
        stage.meet("forgotten");
        server.until_it_has_keys(8 * connections);
        server.process.kill();
    } else {
        let options = format!("{ENDLESS} --timeout 120");
        let mut client = load(stage, connections, &options);
        stage.meet("under way");
        client.kill();
        stage.meet("forgotten");
        stage.report(load(stage, connections, &options).fails(&["was closed"]));
    }
}
