//! The small examples, run as a user runs them. Their ports are 20000 to 20499.

mod perf;
mod pingpong;
#[cfg(feature = "cm")]
mod rping;

use std::process::Command;

use crate::support::process::Process;
use crate::support::*;

fn confirmed_steps(output: &str) -> Vec<&str> {
    output.lines().filter_map(|line| line.strip_suffix(" confirmed")).collect()
}

#[test]
fn loopback_completes_its_send_and_its_receive() {
    needs!(Rc);
    let output = Process::start(example("loopback"), "").succeeds();
    assert_eq!(output.lines().count(), 2, "{output}");
    assert_mentions(&output, &["send 2", "receive 1"]);
    assert_eq!(output.matches("hello").count(), 2, "{output}");
}

#[test]
fn lifecycle_confirms_every_step_with_traffic() {
    needs!(Rc);
    let output = Process::start(example("lifecycle"), "").succeeds();
    let connect = ["RESET→INIT", "INIT→RTR", "RTR→RTS"];
    let pause: &[&str] = if facts().sqd { &["RTS→SQD", "SQD→RTS"] } else { &[] };
    let wind_down = ["RTS→ERR", "ERR→RESET"];
    assert_eq!(confirmed_steps(&output), [&connect[..], pause, &wind_down, &connect].concat());
    assert_eq!(output.matches("delivered: ").count(), 3 + pause.len(), "{output}");
    assert_eq!(output.contains("RTS→SQD and SQD→RTS left out"), !facts().sqd, "{output}");
    assert_mentions(&output, &["came back: flushed on request", "reaches a new peer"]);
}

#[test]
fn lifecycle_stops_at_a_step_that_the_driver_ignores() {
    needs!(Rc);
    let mut lifecycle = Command::new(example("lifecycle"));
    let mut lifecycle = Process::spawn(imitate_in(&mut lifecycle, "silent-sqd"), b"");
    lifecycle.fails(&["RTS→SQD", "reported success", "still in RTS"]);
    assert_eq!(confirmed_steps(&lifecycle.log()), ["RESET→INIT", "INIT→RTR", "RTR→RTS"]);
}

#[path = "../../examples/common/host.rs"]
mod host;

#[test]
fn a_host_is_read_with_or_without_a_port() {
    let read = |text: &str| host::Host::from(text).resolve(7).map(|all| all[0].to_string());
    for (text, address) in [
        ("localhost", "127.0.0.1:7"),
        (" localhost:9\r\n", "127.0.0.1:9"),
        ("\u{feff}localhost", "127.0.0.1:7"),
        (":9", "0.0.0.0:9"),
        ("[fe80::1]%lo:9", "[fe80::1%1]:9"),
        ("192.0.2.1:9", "192.0.2.1:9"),
        ("2001:db8::9", "[2001:db8::9]:7"),
        ("[2001:db8::1]", "[2001:db8::1]:7"),
        ("[fe80::1%lo]:9", "[fe80::1%1]:9"),
        ("fe80::1%1", "[fe80::1%1]:7"),
    ] {
        assert_eq!(read(text).as_deref(), Ok(address));
    }
    for (text, words) in [
        ("", "the host is empty"),
        ("l\u{43e}calhost", "has '\\u{43e}' in it"),
        ("localhost:65536", "\"65536\" is no port"),
    ] {
        crate::support::assert_mentions(&read(text).unwrap_err(), &[words]);
    }
}

#[test]
fn the_examples_take_a_name_with_a_port() {
    for line in ["ud_pingpong localhost:20104", "copy receive /dev/shm/none --from localhost:20104"]
    {
        crate::support::process::Process::example(line).fails(&["127.0.0.1", "20104"]);
    }
}
