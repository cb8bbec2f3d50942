//! The `qpair` program, run as its users run it.

use std::fs::File;
use std::process::{Command, Output, Stdio};

use qpair::Device;
use serde_json::{Value, json};

use crate::support::*;

const QPAIR: &str = env!("CARGO_BIN_EXE_qpair");

fn qpair(arguments: &[&str]) -> Command {
    let mut command = Command::new(QPAIR);
    command.args(arguments);
    command
}

fn imitating(driver: &str, arguments: &[&str]) -> Command {
    let mut command = qpair(arguments);
    imitate_in(&mut command, driver);
    command
}

/// After `setup` in namespaces of its own, and without root's exemptions.
fn confined(setup: &str, arguments: &str) -> Command {
    let script = format!("{setup} && exec setpriv --bounding-set=-all \"$0\" {arguments}");
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", &script, QPAIR]);
    command
}

/// Its output and its error output.
#[track_caller]
fn run(command: &mut Command, code: i32) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let (stdout, stderr) = (String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap());
    assert_eq!(status.code(), Some(code), "{stdout}\n{stderr}");
    (stdout, stderr)
}

#[track_caller]
fn run_json(command: &mut Command, code: i32) -> Value {
    serde_json::from_str(&run(command, code).0).unwrap()
}

fn rows(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

#[track_caller]
fn assert_fields(object: &Value, fields: &str) {
    let mut found: Vec<&str> = object.as_object().unwrap().keys().map(String::as_str).collect();
    let mut expected: Vec<&str> = fields.split_whitespace().collect();
    found.sort_unstable();
    expected.sort_unstable();
    assert_eq!(found, expected);
}

/// The transports that the device has.
fn transports() -> Vec<&'static str> {
    let all = [("RC", facts().rc), ("UC", facts().uc), ("UD", true)];
    all.into_iter().filter(|(_, has)| *has).map(|(name, _)| name).collect()
}

fn is_of_the_device(row: &Value) -> bool {
    transports().iter().any(|name| row["transport"] == *name)
}

/// Shows that RTS→SQD has the outcome `sqd`, and that this hides no other step.
#[track_caller]
fn assert_steps(report: &Value, sqd: &str) {
    assert_eq!(rows(&report["transitions"]).count(), 60);
    for step in rows(&report["transitions"]) {
        let expected = match (step["from"].as_str().unwrap(), step["to"].as_str().unwrap()) {
            _ if !is_of_the_device(step) => "not_reachable",
            ("SQE", _) => "not_reachable",
            ("RTS", "SQD") => sqd,
            ("SQD", _) if sqd != "confirmed" => "not_reachable",
            _ => "confirmed",
        };
        assert_eq!(step["outcome"], expected, "{step}");
        let has_traffic = step["to"] != "ERR" || flushes_in_error();
        let traffic = if expected == "confirmed" && has_traffic { "passed" } else { "not_tried" };
        assert_eq!(step["traffic"], traffic, "{step}");
    }
}

/// The line of a table that starts with `label`.
#[track_caller]
fn line<'t>(text: &'t str, label: &str) -> &'t str {
    let found = text.lines().find(|line| line.trim_start().starts_with(label));
    found.unwrap_or_else(|| panic!("no line starts with {label:?}: {text}"))
}

fn audited<'r>(report: &'r Value, name: &str) -> &'r Value {
    &rows(&report["audit"][0]["attributes"]).find(|it| it["name"] == name).unwrap()["verdict"]
}

#[test]
fn devices_marks_the_default_and_says_why() {
    let device = Device::open_default().unwrap();
    let (text, _) = run(&mut qpair(&["devices"]), 0);
    let active = format!("port {}: active", device.port());
    assert_mentions(&text, &[device.name(), "firmware", "max_qp_wr", &active, "P_Key 0"]);
    let marked: Vec<&str> = text.lines().filter(|line| line.ends_with("<- default")).collect();
    assert_eq!(marked.len(), 1, "{text}");
    assert_mentions(&marked[0], &[&local_gid().to_string()]);
    let reason = line(&text, "The default is");
    assert_eq!(reason.contains("RoCE v2, routable and IPv4"), facts().ipv4, "{reason}");
}

#[test]
fn devices_as_json() {
    let device = Device::open_default().unwrap();
    let listing = run_json(&mut qpair(&["devices", "--json"]), 0);
    assert_fields(&listing, "format version kernel arch warnings default devices error");
    assert_fields(&listing["default"], "device port gid_index reason");
    assert_eq!(listing["default"]["device"], device.name());

    let entry = rows(&listing["devices"]).find(|entry| entry["name"] == device.name()).unwrap();
    assert_fields(entry, "name identity limits ports error");
    assert_fields(
        &entry["identity"],
        "driver firmware guid vendor_id part_id pci_address numa_node",
    );
    assert_fields(
        &entry["limits"],
        "max_qp max_qp_wr max_cqe max_sge max_sge_rd completion_vectors max_srq_wr max_srq_sge \
         max_mr_size max_qp_rd_atom max_qp_init_rd_atom atomics windows",
    );
    assert_eq!(entry["limits"]["max_qp_wr"], device.info().max_qp_wr);

    let port = &entry["ports"][usize::from(device.port()) - 1];
    assert_fields(
        port,
        "number state link_layer mtu lid max_message speed_mbps gids pkeys best_gid_index unusable",
    );
    assert_eq!(port["state"], "active");
    assert_eq!(port["link_layer"] == "Ethernet", facts().is_roce(), "{port}");
    assert_eq!(port["lid"], facts().port.lid);
    assert!(port["link_layer"] == "InfiniBand" || facts().port.lid == 0, "{port}");
    assert_eq!(port["pkeys"][0], json!({ "index": 0, "value": 0xffff }));
    let best = rows(&port["gids"]).find(|gid| gid["index"] == port["best_gid_index"]).unwrap();
    assert_fields(best, "index gid gid_type interface");
    assert_eq!(best["gid"], json!(local_gid()));
    assert_eq!(best["gid_type"] == "RoCE v2", facts().ipv4 || facts().link_local, "{best}");
}

#[test]
fn devices_shows_where_each_device_sits_and_how_fast_it_is() {
    let two_cards = |arguments| {
        let mut command = qpair(arguments);
        command.env("QPAIR_SIM_DEVICES", "2");
        command
    };
    let listing = run_json(&mut two_cards(&["devices", "--json"]), 0);
    let (text, _) = run(&mut two_cards(&["devices"]), 0);
    let device = Device::open_default().unwrap();
    let entry = rows(&listing["devices"]).find(|entry| entry["name"] == device.name()).unwrap();
    let speed = device.port_speed_mbps(device.port()).unwrap().unwrap();
    assert_eq!(entry["identity"]["pci_address"], json!(device.pci_address().unwrap()));
    assert_eq!(entry["identity"]["numa_node"], json!(device.numa_node().unwrap()));
    assert_eq!(entry["ports"][usize::from(device.port()) - 1]["speed_mbps"], speed);
    assert_mentions(&text, &[&format!(" {} Gb/s", f64::from(speed) / 1000.0)]);
    assert_mentions(&device.port_speed_mbps(0).unwrap_err(), &["no port 0"]);

    if facts().is_rxe() {
        assert_eq!((device.pci_address().unwrap(), device.numa_node().unwrap()), (None, None));
    } else if std::env::var("QPAIR_CARD").is_ok_and(|card| !card.is_empty()) {
        assert_eq!(speed, 100_000);
        assert_mentions(&text, &["PCI 0000:3b:00.0, NUMA node 0", "PCI 0000:af:00.0, NUMA node 1"]);
    }
}

#[test]
fn check_confirms_every_step_that_can_be_reached() {
    let name = Device::open_default().unwrap().name().to_owned();
    let report = run_json(&mut qpair(&["check", "-d", &name, "--json"]), 0);
    assert_fields(
        &report,
        "format version kernel arch warnings verdict error device transitions audit flush \
         protection backend direct not_tried",
    );
    assert_fields(&report["device"], "name identity port gid");
    assert_fields(&report["transitions"][0], "transport from to outcome traffic detail");
    assert_fields(&report["audit"][0], "transport grade attributes detail");
    assert_fields(&report["audit"][2]["attributes"][0], "name asked reported verdict");
    assert_fields(&report["flush"][0], "transport question answer grade detail");

    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    assert_eq!(report["kernel"], kernel.trim());
    assert_eq!(report["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!((&report["verdict"], &report["device"]["name"]), (&json!("honest"), &json!(name)));
    assert_steps(&report, if facts().sqd { "confirmed" } else { "refused_by_driver" });
    if has(Need::Rc) {
        // Not every driver reports it.
        let timeout = audited(&report, "timeout");
        assert!(timeout == "same" || timeout == "not_reported" && !facts().is_rxe(), "{timeout}");
    }

    assert_eq!(rows(&report["flush"]).count(), 9);
    for found in rows(&report["flush"]).filter(|found| is_of_the_device(found)) {
        let answers: &[&str] = match found["question"].as_str().unwrap() {
            "all_returned" if flushes_in_error() => &["yes"],
            "all_returned" => {
                assert_eq!(found["grade"], "quirk");
                assert_mentions(&found["detail"], &["only when their queue pair is destroyed"]);
                &["no"]
            }
            "reuse" | "late_receive" | "last_wqe" if !facts().is_rxe() => &["yes", "no", "refused"],
            "reuse" => &["yes"],
            "order" => &["sends_first", "receives_first", "mixed"],
            // On 6.12, a flush that the scheduler has put off takes the late receive along.
            "late_receive" | "last_wqe" if kernel.starts_with("6.1.") => &["no"],
            "late_receive" => &["no", "yes"],
            "last_wqe" => &["yes"],
            other => panic!("{other} is no question"),
        };
        assert!(answers.iter().any(|answer| found["answer"] == *answer), "{found}");
    }
}

#[test]
fn check_calls_a_driver_honest_with_or_without_sqd() {
    let (text, _) = run(&mut qpair(&["check"]), 0);
    let count = |step, outcome| line(&text, step).matches(outcome).count();
    let all = transports().len();
    if facts().sqd {
        assert_eq!([count("RTS→SQD", "confirmed"), count("SQD→RTS", "confirmed")], [all; 2]);
    } else {
        assert_eq!(count("RTS→SQD", "refused by the driver"), all, "{text}");
        assert_eq!(count("SQD→RTS", "not reachable"), 3, "{text}");
        assert_mentions(&text, &["has no SQD"]);
    }
    assert_eq!(count("ERR→RESET", "confirmed"), all, "{text}");
    assert_mentions(&line(&text, "qpair"), &[env!("CARGO_PKG_VERSION"), "Linux"]);
    assert_mentions(&line(&text, "UD qkey"), &["same"]);
    assert_mentions(&line(&text, "UD reuse after RESET"), &["yes"]);
    let vendor = format!("vendor {:#06x}", facts().device.vendor_id);
    assert_mentions(&text, &["firmware", &vendor, "Verdict: honest"]);
}

fn has_direct_backend() -> bool {
    Device::open_default().unwrap().with_backend(qpair::Backend::Mlx5).is_ok()
}

#[test]
fn check_tries_the_direct_back_end_where_there_is_one() {
    let report = run_json(&mut qpair(&["check", "--json"]), 0);
    assert_eq!(report["backend"], Device::open_default().unwrap().backend().unwrap().to_string());
    let answers: Vec<&Value> = rows(&report["direct"]).map(|it| &it["answer"]).collect();
    assert_eq!(answers, vec!["yes"; if has_direct_backend() { 13 } else { 0 }], "{report}");
}

#[test]
fn a_fault_of_the_direct_back_end_fails_the_check_only_if_that_was_chosen() {
    let check = |backend, code| {
        let mut check = imitating("deaf-to-direct", &["check", "--json"]);
        run_json(check.env("QPAIR_BACKEND", backend), code)
    };
    if !has_direct_backend() {
        return assert_mentions(&check("mlx5", 2)["error"], &["cannot have the back end mlx5"]);
    }
    for (report, grade) in [(check("verbs", 0), "warning"), (check("mlx5", 1), "wrong")] {
        assert_eq!(rows(&report["direct"]).filter(|it| it["grade"] == grade).count(), 13);
        assert!(rows(&report["warnings"]).any(|it| it["kind"] == "direct_backend"), "{report}");
    }
}

#[test]
fn a_step_that_is_silently_ignored_fails_the_check() {
    let report = run_json(&mut imitating("silent-sqd", &["check", "--json"]), 1);
    assert_eq!(report["verdict"], "wrong");
    assert_steps(&report, "silently_ignored");
}

#[test]
fn an_unknown_device_cannot_be_checked() {
    let name = Device::open_default().unwrap().name().to_owned();
    let (text, complaint) = run(&mut qpair(&["check", "-d", "no_such_0"]), 2);
    assert_mentions(&complaint, &["no_such_0", &name]);
    assert!(!text.contains("Transitions"), "{text}");

    let report = run_json(&mut qpair(&["check", "-d", "no_such_0", "--json"]), 2);
    assert_eq!((&report["verdict"], &report["device"]), (&json!("could_not_run"), &Value::Null));
    assert_mentions(&report["error"], &["no_such_0"]);
}

#[test]
fn check_takes_a_device_with_its_port() {
    let device = Device::open_default().unwrap();
    let (name, port) = (device.name(), device.port());
    let (_, complaint) = run(&mut qpair(&["check", "-d", &format!("{name}:200")]), 2);
    assert_mentions(&complaint, &["no port 200"]);
    let (text, _) = run(&mut qpair(&["check", "-d", &format!("{name}:{port}")]), 0);
    assert_mentions(&text, &[&format!("{name}: "), &format!("port {port}: active")]);
}

#[test]
fn a_pasted_argument_is_shown_with_its_odd_character() {
    for (arguments, shown) in [
        (&["check", "\u{2013}d"][..], r#""\u{2013}d" holds the character U+2013"#),
        (&["devices", "--json\u{a0}"], r#""--json\u{a0}" holds the character U+00A0"#),
        (&["devices\r"], r#""devices\r""#),
        (&["\u{1b}[1mcheck"], r#""\u{1b}[1mcheck""#),
        (&["check", "-d", "no_such\u{200b}_0"], r#""no_such\u{200b}_0""#),
    ] {
        assert_mentions(&run(&mut qpair(arguments), 2).1, &[shown]);
    }
    assert!(!run(&mut qpair(&["chek"]), 2).1.contains("pasted"));
    assert_mentions(&run(&mut qpair(&["check", "--help"]), 0).0, &["NAME:PORT"]);
}

#[test]
fn a_low_locked_memory_limit_is_not_held_against_the_device() {
    needs!(KernelDevice);
    let (text, complaint) = run(&mut confined("ulimit -l 0", "check"), 2);
    assert_mentions(&line(&text, "warning:"), &["locked-memory limit is 0 KiB", "ulimit -l"]);
    assert_mentions(&line(&text, "Verdict:"), &["could not run"]);
    assert_mentions(&complaint, &["locked-memory"]);
}

#[test]
fn a_device_that_cannot_be_opened_is_listed_with_the_reason() {
    needs!(KernelDevice);
    let setup = "files=$(ls -d /dev/infiniband/*) && mount -t tmpfs none /dev/infiniband && \
                 touch $files && chmod 0 $files";
    let listing = run_json(&mut confined(setup, "devices --json"), 2);
    let warning = rows(&listing["warnings"]).find(|it| it["kind"] == "device_file").unwrap();
    assert_mentions(&warning["message"], &["/dev/infiniband/uverbs", "Permission denied"]);
    assert_eq!(
        (&listing["default"], &listing["devices"][0]["identity"]),
        (&Value::Null, &Value::Null)
    );
    assert_mentions(&listing["devices"][0]["error"], &["/dev/infiniband/uverbs"]);
}

#[test]
fn output_that_cannot_be_written_is_no_panic() {
    // The shell waits until the pipe has lost its reader.
    let mut shell = Command::new("sh");
    shell.args(["-c", "read _; exec \"$0\" devices", QPAIR]);
    let mut child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    drop(child.stdout.take());
    assert_eq!(child.wait().unwrap().code(), Some(0));

    let full = File::options().write(true).open("/dev/full").unwrap();
    let (_, complaint) = run(qpair(&["devices"]).stdout(full), 2);
    assert_mentions(&complaint, &["cannot write the output"]);
}
