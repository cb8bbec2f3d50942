//! No false alarm on good hardware: the habits of other drivers, imitated.

use interpose::{Driver, imitate};
use qpair::*;

use crate::support::*;

/// Every attribute not listed must be the same.
#[track_caller]
fn assert_audit<S: State, T: Transport>(qp: &mut Qp<S, T>, expected: &[(Verdict, &[&str])]) {
    let audit = qp.audit().unwrap();
    for finding in &audit {
        let listed = expected.iter().find(|(_, names)| names.contains(&finding.attribute));
        assert_eq!(
            finding.verdict,
            listed.map_or(Verdict::Same, |(verdict, _)| *verdict),
            "{finding}"
        );
    }
    for name in expected.iter().flat_map(|(_, names)| *names) {
        assert!(audit.iter().any(|finding| finding.attribute == *name), "{name} was not audited");
    }
}

const LIVE: (Verdict, &[&str]) = (Verdict::Live, &["rq_psn", "sq_psn"]);

fn connected(rig: &mut Rig, depth: u8) -> Qp<Rts> {
    let config = QpConfig::default().initiator_depth(depth).responder_depth(depth);
    let (mut a, mut b) = rig.pair_with(config.clone(), config);
    rig.assert_delivers(&mut a, &mut b);
    a
}

#[test]
fn rxe_rounds_read_depths() {
    let mut qp = connected(&mut Rig::new(), 5);
    assert_audit(&mut qp, &[LIVE, (Verdict::Rounded, &["max_rd_atomic", "max_dest_rd_atomic"])]);
}

#[test]
fn mlx5_connects_and_its_answers_are_sorted() {
    let _driver = imitate(Driver::Mlx5);
    let mut rig = Rig::new();
    assert_audit(
        &mut rig.init::<Rc>(QpConfig::default()),
        &[(Verdict::Rounded, &["qp_access_flags"])],
    );
    assert_audit(&mut connected(&mut rig, 16), &[LIVE]);
    let rounded = ["max_rd_atomic", "max_dest_rd_atomic", "qp_access_flags"];
    assert_audit(&mut connected(&mut rig, 0), &[LIVE, (Verdict::Rounded, &rounded)]);
}

#[test]
fn irdma_connects_and_its_answers_are_sorted() {
    let _driver = imitate(Driver::Irdma);
    let missing = ["pkey_index", "timeout", "min_rnr_timer", "ah_attr"];
    assert_audit(&mut connected(&mut Rig::new(), 4), &[LIVE, (Verdict::NotReported, &missing)]);
}

#[test]
fn efa_connects_and_its_answers_are_sorted() {
    let _driver = imitate(Driver::Efa);
    let mut rig = Rig::new();
    assert_audit(&mut rig.datagram(QpConfig::default()), &[(Verdict::Live, &["sq_psn"])]);
    let refused = [
        "qp_access_flags",
        "ah_attr",
        "path_mtu",
        "dest_qp_num",
        "rq_psn",
        "max_dest_rd_atomic",
        "max_rd_atomic",
        "min_rnr_timer",
        "timeout",
        "retry_cnt",
    ];
    assert_audit(
        &mut connected(&mut rig, 4),
        &[(Verdict::Live, &["sq_psn"]), (Verdict::NotReported, &refused)],
    );
}

#[test]
fn a_wrong_attribute_shows_in_the_audit_and_fails_no_step() {
    let _driver = interpose::on_query(|attr, mask, real| {
        let code = real(attr, mask);
        (attr.retry_cnt, attr.max_dest_rd_atomic) = (2, 0);
        code
    });
    let mut qp = connected(&mut Rig::new(), 4);
    assert_audit(&mut qp, &[LIVE, (Verdict::Differs, &["retry_cnt", "max_dest_rd_atomic"])]);
}

#[test]
fn a_driver_without_sqd_says_so_and_the_queue_pair_goes_on() {
    let _driver = imitate(Driver::Mlx5);
    let mut rig = Rig::new();
    let (a, mut b) = rig.pair();
    let failed = a.into_sqd().unwrap_err();
    assert_eq!((failed.cause(), failed.kind()), (Cause::DriverRefused, ErrorKind::Unsupported));
    assert_mentions(&failed, &["has no SQD", "wait_for_sends", "handed back in RTS"]);
    let mut a = failed.into_qp().downcast::<Sqd>().unwrap_err().downcast::<Rts>().unwrap();
    rig.assert_delivers(&mut a, &mut b);
}

#[test]
fn sqd_is_refused_before_irdma_can_flush() {
    let _driver = imitate(Driver::Irdma);
    let rig = Rig::new();
    let (a, _b) = rig.pair();
    let (_spy, calls) = interpose::record();
    let failed = a.into_sqd().unwrap_err();
    assert_eq!((failed.cause(), failed.state()), (Cause::LibraryRefused, QpState::Rts));
    assert_mentions(&failed, &["irdma flushes"]);
    assert_eq!(*calls.borrow(), [""; 0]);
}
