//! What must not compile, and what the compiler then says.
//!
//! Each case is one line of a generated crate, so one run of the compiler judges them all. The
//! legal twins are there too, which shows that a case fails for its own reason.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use support::table::{Row, rows};

const TRANSPORTS: [(&str, &str); 3] = [("RC", "Rc"), ("UC", "Uc"), ("UD", "Ud")];
const STATES: [(&str, &str); 7] = [
    ("RESET", "Reset"),
    ("INIT", "Init"),
    ("RTR", "Rtr"),
    ("RTS", "Rts"),
    ("SQD", "Sqd"),
    ("SQE", "Sqe"),
    ("ERR", "Errored"),
];

struct Case {
    qp: String,
    body: String,
    /// `None` if it compiles; otherwise parts of the message.
    error: Option<Vec<String>>,
}

fn case(state: &str, transport: &str, body: &str, legal: bool, words: &[&str]) -> Case {
    let error = (!legal).then(|| words.iter().map(|word| word.to_string()).collect());
    Case { qp: format!("Qp<{state}, {transport}>"), body: body.into(), error }
}

fn judge(name: &str, cases: &[Case]) {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR")).join("compile-fail");
    let dir = scratch.join(name);
    let root = env!("CARGO_MANIFEST_DIR");
    let manifest = format!(
        "[package]\nname = \"{name}\"\nedition = \"2024\"\n[workspace]\n[dependencies]\nqpair.path = {root:?}\n\
         qpair.features = [\"efa\"]\n"
    );
    let mut source = "#![allow(unused)] use qpair::*; fn any<T>() -> T { loop {} }\n".to_string();
    for (index, Case { qp, body, .. }) in cases.iter().enumerate() {
        source += &format!("fn case_{index}(mut qp: {qp}) {{ {body}; }}\n");
    }
    std::fs::create_dir_all(dir.join("src")).unwrap();
    std::fs::write(dir.join("Cargo.toml"), manifest).unwrap();
    std::fs::write(dir.join("src/lib.rs"), source).unwrap();
    std::fs::copy(Path::new(root).join("Cargo.lock"), dir.join("Cargo.lock")).unwrap();

    let mut check = Command::new(env!("CARGO"));
    check
        .args(["check", "--offline", "--message-format=json", "--target-dir"])
        .arg(scratch.join("target"));
    let output = check.current_dir(&dir).output().unwrap();
    let mut errors: HashMap<usize, String> = HashMap::new();
    for line in String::from_utf8(output.stdout).unwrap().lines() {
        let message = &serde_json::from_str::<serde_json::Value>(line).unwrap()["message"];
        let primary = message["spans"]
            .as_array()
            .and_then(|spans| spans.iter().find(|span| span["is_primary"] == true));
        if let (Some(span), Some("error")) = (primary, message["level"].as_str()) {
            let index = span["line_start"].as_u64().unwrap() as usize - 2;
            *errors.entry(index).or_default() +=
                &message["message"].as_str().unwrap().replace("qpair::", "");
        }
    }
    assert!(!errors.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));

    let is_wrong = |(index, case): &(usize, &Case)| match (&case.error, errors.get(index)) {
        (Some(words), Some(message)) => !words.iter().all(|word| message.contains(word)),
        (expected, found) => expected.is_some() != found.is_some(),
    };
    let describe = |(index, case): (usize, &Case)| {
        format!("{} {}: {:?}, not {:?}", case.qp, case.body, errors.get(&index), case.error)
    };
    let wrong: Vec<String> = cases.iter().enumerate().filter(is_wrong).map(describe).collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

fn find<'r>(rows: &'r [Row], transport: &str, from: &str, to: &str) -> Option<&'r Row> {
    rows.iter().find(|row| (row.transport, row.from, row.to) == (transport, from, to))
}

#[test]
fn exactly_the_steps_of_the_table_compile() {
    let rows = rows();
    let mut cases = Vec::new();
    for (transport, t) in TRANSPORTS {
        let into_rtr = if t == "Ud" { "qp.into_rtr()" } else { "qp.into_rtr(&any())" };
        // Each call, its target, and a state that its error must name as needed.
        let steps = [
            ("qp.into_reset()", "RESET", "`Init`"),
            ("qp.into_init()", "INIT", "`Reset`"),
            (into_rtr, "RTR", "`Init`"),
            ("qp.into_rts()", "RTS", "`Rtr`"),
            ("qp.into_sqd()", "SQD", "`Rts`"),
            ("qp.into_error()", "ERR", "`Rts`"),
        ];
        for (from, s) in STATES {
            for (call, to, needed) in steps {
                // A change within a state has its own name, so a second `into_init` is illegal too.
                let legal = from != to && find(&rows, transport, from, to).is_some();
                cases.push(case(s, t, call, legal, &["needs a queue pair in state", needed, s]));
            }
            let stays = find(&rows, transport, from, from).is_some();
            cases.push(case(
                s,
                t,
                "qp.reconfigure(Attrs::new())",
                stays,
                &["`Init`, `Rts` or `Sqd`", s],
            ));
        }
    }
    assert_eq!(
        cases.iter().filter(|case| case.error.is_none()).count(),
        rows.len(),
        "a step of the table has no call"
    );
    assert_eq!(cases.len(), 3 * 7 * 7);
    judge("steps", &cases);
}

#[test]
fn exactly_the_attributes_of_the_table_compile() {
    // The destination's number comes with the peer, and the library alone sends CUR_STATE.
    let setters = [
        ("PORT", "port"),
        ("PKEY_INDEX", "pkey_index"),
        ("PKEY_INDEX", "pkey"),
        ("ACCESS_FLAGS", "access"),
        ("QKEY", "qkey"),
        ("AV", "path"),
        ("PATH_MTU", "path_mtu"),
        ("RQ_PSN", "rq_psn"),
        ("SQ_PSN", "sq_psn"),
        ("MAX_DEST_RD_ATOMIC", "responder_depth"),
        ("MAX_QP_RD_ATOMIC", "initiator_depth"),
        ("MIN_RNR_TIMER", "min_rnr_timer"),
        ("TIMEOUT", "timeout"),
        ("RETRY_CNT", "retry_count"),
        ("RNR_RETRY", "rnr_retry"),
        ("ALT_PATH", "alternate_path"),
        ("PATH_MIG_STATE", "migration"),
        ("EN_SQD_ASYNC_NOTIFY", "drained_event"),
    ];
    let rust_name = |names: &[(&str, &'static str)], name| {
        names.iter().find(|known| known.0 == name).unwrap().1
    };
    let mut cases = Vec::new();
    for row in rows() {
        let t = rust_name(&TRANSPORTS, row.transport);
        let from = rust_name(&STATES, row.from);
        let to = rust_name(&STATES, row.to);
        let allowed = [row.required, row.optional].concat();
        assert!(allowed.iter().all(|name| ["DEST_QPN", "CUR_STATE"].contains(name)
            || setters.iter().any(|setter| setter.0 == *name)));
        for (attribute, setter) in setters {
            let body = format!("Attrs::<{from}, {to}, {t}>::new().{setter}(any())");
            cases.push(case(
                from,
                t,
                &body,
                allowed.contains(&attribute),
                &[setter, "is not an attribute of the step"],
            ));
        }
    }
    judge("attributes", &cases);
}

#[test]
fn requests_need_their_state_transport_and_memory() {
    let mut cases = Vec::new();
    for (_, t) in TRANSPORTS {
        for (_, s) in STATES {
            for call in ["qp.post_recv(0, ())", "qp.recv_batch()"] {
                cases.push(case(
                    s,
                    t,
                    call,
                    !["Reset", "Errored"].contains(&s),
                    &["receives need", "`Init`", s],
                ));
            }
            let send =
                if t == "Ud" { "qp.post_send_to(0, (), &any())" } else { "qp.post_send(0, ())" };
            for call in [send, "qp.send_batch()"] {
                cases.push(case(s, t, call, s == "Rts", &["needs a queue pair in state `Rts`", s]));
            }
        }
        for call in [
            "qp.post_write(0, (), any())",
            "qp.post(0, Request::write_with_imm((), any(), 1))",
            "qp.alloc_window()",
        ] {
            cases.push(case("Rts", t, call, t != "Ud", &["needs a connected transport"]));
        }
        for request in [
            "read((), any())",
            "fetch_add((), any(), 1)",
            "compare_swap((), any(), 1, 2)",
            "send_with_invalidate((), any())",
        ] {
            cases.push(case(
                "Rts",
                t,
                &format!("qp.post(0, Request::{request})"),
                t == "Rc",
                &["need the transport `Rc`"],
            ));
        }
        cases.push(case(
            "Rts",
            t,
            "qp.post_read(0, (), any())",
            t == "Rc",
            &["need the transport `Rc`"],
        ));
        cases.push(case("Rts", t, "qp.post_send_to(0, (), &any())", t == "Ud", &["post_send_to"]));
    }
    for (state, transport, body, words) in [
        ("Reset", "Rc", "qp.into_init().unwrap().into_init()", "state `Reset`, and this one is in"),
        ("Reset", "Rc", "qp.endpoint()", "state `Init` or later"),
        ("Init", "Rc", "qp.into_rtr()", "takes 1 argument"),
        ("Init", "Ud", "qp.into_rtr(&any::<Endpoint>())", "takes 0 arguments"),
        ("Reset", "Rc", "qp.into_init_with(Attrs::new().pkey_index(0).timeout(any()))", "timeout"),
        ("Init", "Rc", "qp.post_recv(0, any::<Region<ReadOnly>>())", "the device cannot write"),
        ("Init", "Rc", "qp.post_recv(0, &[0u8; 8])", "the device cannot write"),
        ("Rts", "Rc", "qp.post(0, Request::send(any::<Buffer>()).unsignaled())", "unsignaled"),
        ("Rts", "Rc", "any::<Region<Exposed>>()[0]", "cannot index"),
        ("Rts", "Rc", "any::<Region<DmaBuf>>().to_vec()", "no method"),
        ("Rts", "Rc, Raw", "qp.post_send(0, ())", "no method"),
    ] {
        cases.push(case(state, transport, body, false, &[words]));
    }
    judge("requests", &cases);
}

/// SRD has the steps and attributes of UD, and `rnr_retry` besides.
#[test]
fn srd_has_its_own_steps_and_requests() {
    let rows = rows();
    let mut cases = Vec::new();
    let steps = [
        ("into_reset", "RESET"),
        ("into_init", "INIT"),
        ("into_rtr", "RTR"),
        ("into_rts", "RTS"),
        ("into_sqd", "SQD"),
        ("into_error", "ERR"),
    ];
    let requests = [
        "write_to((), any(), &any())",
        "write_to_with_imm((), any(), &any(), 1)",
        "read_from((), any(), &any())",
    ];
    for (from, s) in STATES {
        for (step, to) in steps {
            let legal = from != to && find(&rows, "UD", from, to).is_some();
            cases.push(case(s, "Srd", &format!("qp.{step}()"), legal, &["in state", s]));
        }
        for request in requests.iter().chain(&["send_to((), &any())"]) {
            let post = format!("qp.post(0, Request::{request})");
            cases.push(case(s, "Srd", &post, s == "Rts", &["in state `Rts`", s]));
        }
    }
    for (_, t) in TRANSPORTS {
        for request in requests {
            let post = format!("qp.post(0, Request::{request})");
            cases.push(case("Rts", t, &post, false, &["mismatched types"]));
        }
    }
    for (state, body, words) in [
        ("Reset", "qp.into_init_with(Attrs::new().qkey(any()))", None),
        ("Rtr", "qp.into_rts_with(Attrs::new().rnr_retry(any()))", None),
        ("Rts", "qp.reconfigure(Attrs::new().rnr_retry(any()))", Some("rnr_retry")),
        ("Rtr", "qp.into_rts_with(Attrs::new().timeout(any()))", Some("timeout")),
        ("Reset", "qp.into_init_with(Attrs::new().access(any()))", Some("access")),
        ("Init", "qp.into_rtr(&any::<Endpoint>())", Some("takes 0 arguments")),
        ("Reset", "qp.address_handle(&any())", Some("state `Init` or later")),
        ("Rts", "qp.post_send(0, ())", Some("needs a connected transport")),
        ("Rts", "qp.post_write(0, (), any())", Some("needs a connected transport")),
        ("Rts", "qp.post(0, Request::fetch_add((), any(), 1))", Some("the transport `Rc`")),
        ("Rts", "qp.post(0, Request::send_to((), &any()).fenced())", Some("the transport `Rc`")),
        ("Rts", "qp.post(0, Request::read_from(b\"x\", any(), &any()))", Some("cannot write")),
        (
            "Rts",
            "qp.post_pages(0, PageList::write_to(any::<Region<ReadOnly>>(), any(), &[], &any()))",
            None,
        ),
        (
            "Rts",
            "qp.post_pages(0, PageList::read_from(any::<Region<ReadOnly>>(), any(), &[], &any()))",
            Some("cannot write"),
        ),
        (
            "Rts",
            "qp.post_pages(0, PageList::write(any::<Region<ReadOnly>>(), any(), &[]))",
            Some("needs a connected transport"),
        ),
        ("Rts", "qp.attach_multicast(any(), 0)", Some("no method")),
    ] {
        cases.push(case(state, "Srd", body, words.is_none(), words.as_slice()));
    }
    judge("srd", &cases);
}

/// Apart, since the compiler checks moves and borrows only once the types are right.
#[test]
fn what_was_given_away_cannot_be_used() {
    let batch = "let mut data = [0u8; 8]; let mut batch = qp.send_batch(); batch.push(0, Request::send(&data));";
    let cases = [
        case("Reset", "Rc", "qp.into_init(); qp.into_init()", false, &["use of moved value"]),
        case("Rts", "Rc", "qp.into_error(); qp.post_send(0, ())", false, &["moved value"]),
        case(
            "Rts",
            "Rc",
            "let mut b: Buffer = any(); qp.post_send(0, b); b[0] = 1",
            false,
            &["moved value"],
        ),
        case("Rts", "Rc", &format!("{batch} data[0] = 1; batch.submit()"), false, &["borrowed"]),
        case(
            "Rts",
            "Rc",
            &format!("{batch} qp.into_reset(); batch.submit()"),
            false,
            &["borrowed"],
        ),
        case("Rts", "Rc", &format!("{batch} batch.submit(); data[0] = 1"), true, &[]),
        case("Rts", "Rc, Raw", "qp.post_send_raw(any())", false, &["unsafe"]),
    ];
    judge("ownership", &cases);
}
