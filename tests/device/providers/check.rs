//! The `qpair` program on each provider.

use std::process::Command;

use serde_json::{Value, json};

use super::{is_efa, is_mlx5};
use crate::support::*;

fn qpair(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_qpair"));
    command.args(arguments.split_whitespace());
    command
}

fn imitating(driver: &str, arguments: &str) -> Command {
    let mut command = qpair(arguments);
    imitate_in(&mut command, driver);
    command
}

#[track_caller]
fn output(command: &mut Command, code: i32) -> String {
    let output = command.output().unwrap();
    let [text, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert_eq!(output.status.code(), Some(code), "{text}\n{errors}");
    text
}

#[track_caller]
fn report(command: &mut Command, code: i32) -> Value {
    serde_json::from_str(&output(command, code)).unwrap()
}

/// The first element of `list` that has all of `fields`.
#[track_caller]
fn find(list: &Value, fields: Value) -> &Value {
    let fits = |row: &&Value| fields.as_object().unwrap().iter().all(|(key, it)| row[key] == *it);
    list.as_array().unwrap().iter().find(fits).unwrap_or_else(|| panic!("no {fields} in {list}"))
}

#[track_caller]
fn step<'r>(report: &'r Value, from: &str, to: &str) -> &'r Value {
    find(&report["transitions"], json!({ "transport": "RC", "from": from, "to": to }))
}

#[test]
fn check_says_what_it_could_not_try_and_warns_of_open_windows() {
    let text = output(&mut qpair("check"), 0);
    let facts = facts();
    assert_mentions(&text, &["Verdict: honest"]);
    let lacking = [("RC", facts.rc), ("UC", facts.uc)].map(|(name, has)| (!has).then_some(name));
    let lacking: Vec<&str> = lacking.into_iter().flatten().collect();
    let said = text.lines().find_map(|line| line.strip_prefix("Not tried: ")?.split(',').next());
    assert_eq!(said.unwrap_or(""), lacking.join(" and "), "{text}");

    let bounds = text.lines().find(|line| line.contains("within its window")).unwrap();
    let warned = text.contains("warning: a peer read outside");
    if facts.is_rxe() {
        assert!(warned && bounds.contains("no (warning)"), "{text}");
    } else if is_mlx5() {
        assert!(!warned && bounds.ends_with("yes"), "{text}");
    } else if is_efa() {
        assert!(!warned && bounds.contains("not reachable"), "{text}");
    }
}

#[test]
fn devices_gives_a_reason_that_fits_the_link_layer() {
    let listing = report(&mut qpair("devices --json"), 0);
    let reason = match (facts().is_roce(), facts().has_link_layer()) {
        (true, _) => "RoCE",
        (_, true) => "InfiniBand",
        (_, false) => "by GID alone",
    };
    assert_mentions(&listing["default"]["reason"], &[reason]);
}

#[test]
fn only_mlx5_is_refused_without_its_locks() {
    let mut devices = qpair("devices --json");
    let listing = report(devices.env("MLX5_SINGLE_THREADED", "1"), if is_mlx5() { 2 } else { 0 });
    assert_eq!(listing["error"].to_string().contains("MLX5_SINGLE_THREADED"), is_mlx5());
}

/// None of the imitated cards has UC.
#[track_caller]
fn honest(driver: &str) -> Value {
    output(&mut imitating(driver, "devices"), 0);
    let report = report(&mut imitating(driver, "check --json"), 0);
    assert_eq!(report["not_tried"], json!(["UC"]));
    assert_eq!(step(&report, "RTR", "RTS")["traffic"], "passed");
    report
}

#[test]
fn irdma_is_honest() {
    needs!(Rxe);
    let report = honest("irdma");
    assert_eq!(step(&report, "RTS", "SQD")["outcome"], "refused_by_qpair");
    assert_eq!(find(&report["flush"], json!({ "question": "reuse" }))["answer"], "refused");
}

#[test]
fn bnxt_re_is_honest() {
    needs!(Rxe);
    assert_eq!(honest("bnxt_re")["protection"][0]["grade"], "not_reachable");
}

#[test]
fn hns_is_honest() {
    needs!(Rxe);
    let report = honest("hns");
    assert_eq!(step(&report, "RTS", "SQD")["outcome"], "refused_by_driver");
    assert_eq!(step(&report, "SQD", "RTS")["outcome"], "not_reachable");
    // Its windows are those of rxe.
    let bounds = find(&report["protection"], json!({ "question": "window_bounds" }));
    assert_eq!((&bounds["answer"], &bounds["grade"]), (&json!("no"), &json!("warning")));
    find(&report["warnings"], json!({ "kind": "window_bounds" }));
}

#[test]
fn qedr_is_honest() {
    needs!(Rxe);
    assert_eq!(step(&honest("qedr"), "RTS", "RESET")["traffic"], "passed");
}

#[test]
fn mana_is_named_and_not_checked() {
    needs!(Rxe);
    assert_mentions(&report(&mut imitating("mana", "check --json"), 2)["error"], &["mana"]);
    assert_mentions(&output(&mut imitating("mana", "devices"), 0), &["unusable:", "mana"]);
}
