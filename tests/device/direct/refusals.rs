//! What the direct back end cannot do is refused by name.

use qpair::*;

use super::{rig_of, with_settings};
use crate::support::*;

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, kind: ErrorKind, parts: &[&str]) {
    let error = outcome.err().expect("it must be refused");
    assert_eq!(error.kind(), kind, "{error}");
    assert_mentions(&error, parts);
}

#[test]
fn an_unknown_value_is_refused_unless_the_program_chooses() {
    with_settings("", &["QPAIR_BACKEND=mlx4"], || {
        let device = Device::open_default().unwrap();
        let parts = ["QPAIR_BACKEND", "mlx4", "`verbs` or `mlx5`"];
        assert_refused(device.backend(), ErrorKind::InvalidArgument, &parts);
        assert_refused(device.create_cq(1), ErrorKind::InvalidArgument, &parts);
        let chosen = device.with_backend(Backend::Verbs).unwrap();
        assert_eq!(chosen.create_cq(1).unwrap().backend(), Backend::Verbs);
    });
}

#[test]
fn the_variable_asks_for_mlx5_which_only_such_a_card_can_have() {
    with_settings("", &["QPAIR_BACKEND=mlx5"], || {
        let device = Device::open_default().unwrap();
        if device.name().starts_with("mlx5") {
            assert_eq!(device.create_cq(1).unwrap().backend(), Backend::Mlx5);
        } else {
            let cause = [device.name(), "cannot have the back end mlx5", "libmlx5"];
            let refuses = |outcome: Result<()>, remedy| {
                assert_refused(outcome, ErrorKind::Unsupported, &[&cause[..], &[remedy]].concat());
            };
            refuses(device.create_cq(1).map(drop), "Unset QPAIR_BACKEND");
            refuses(device.with_backend(Backend::Mlx5).map(drop), "back end verbs");
        }
        assert_eq!(rig_of(Backend::Verbs, 1).cq.backend(), Backend::Verbs);
    });
}

#[test]
fn the_program_can_choose_mlx5_whatever_the_variable_says() {
    needs!(StrictMlx5);
    with_settings("", &["", "QPAIR_BACKEND=verbs", "QPAIR_BACKEND=mlx4"], || {
        let mut rig = rig_of(Backend::Mlx5, 256);
        assert_eq!(rig.cq.backend(), Backend::Mlx5);
        let (mut a, mut b) = rig.pair();
        rig.assert_delivers(&mut a, &mut b);
    });
}

#[test]
fn what_libmlx5_would_drive_cannot_join_a_direct_cq() {
    needs!(StrictMlx5);
    let mut rig = rig_of(Backend::Mlx5, 256);
    let unsupported = ErrorKind::Unsupported;
    let raw = rig.pd.create_raw_qp::<Rc>(&rig.cq, QpConfig::default());
    assert_refused(raw, unsupported, &["back end mlx5", "a raw queue pair", "Backend::Verbs"]);
    assert_refused(rig.cq.grow(4096), unsupported, &["back end mlx5", "cannot resize"]);

    let (mut a, mut b) = rig.pair();
    // SAFETY: it is a live queue pair of that domain and CQ, which stays ours as it is refused.
    let adopted =
        unsafe { AnyQp::<Rc>::from_raw(&rig.pd, &rig.cq, QpConfig::default(), a.as_raw()) };
    assert_refused(adopted, unsupported, &["back end mlx5", "an adopted queue pair"]);
    rig.assert_delivers(&mut a, &mut b);
}

#[test]
fn one_queue_pair_has_one_back_end() {
    needs!(StrictMlx5);
    let verbs = rig_of(Backend::Verbs, 256);
    let direct = Rig::on(verbs.device.with_backend(Backend::Mlx5).unwrap(), 256);
    for (ours, other) in [(&verbs, &direct), (&direct, &verbs)] {
        let refuses = |pd: &Pd, config, what: &str| {
            let first = format!("its CQ has the back end {}", ours.cq.backend());
            let second = format!("its {what} has {}", other.cq.backend());
            let created = pd.create_qp::<Rc>(&ours.cq, config);
            assert_refused(created, ErrorKind::InvalidArgument, &[&first, &second]);
        };
        refuses(&ours.pd, QpConfig::default().recv_cq(&other.cq), "receive CQ");
        let srq = other.pd.create_srq::<Rc>(SrqConfig::new(4)).unwrap();
        refuses(&other.pd, QpConfig::default().srq(&srq), "SRQ");
    }
}

#[test]
fn signed_entries_are_refused_even_if_they_are_asked_for_late() {
    needs!(StrictMlx5);
    with_settings(
        "QPAIR_SIM_STEP=1",
        &["NAME=MLX5_QP_SIGNATURE", "NAME=MLX5_SRQ_SIGNATURE"],
        || {
            let name = std::env::var("NAME").unwrap();
            let rig = rig_of(Backend::Mlx5, 256);
            // SAFETY: this test has a process to itself, whose other thread only waits for it.
            unsafe { std::env::set_var(&name, "0") };
            let unsupported = ErrorKind::Unsupported;
            assert_refused(
                rig.pd.create_qp::<Rc>(&rig.cq, QpConfig::default()),
                unsupported,
                &[&name],
            );
            assert_refused(rig.pd.create_srq::<Rc>(SrqConfig::new(4)), unsupported, &[&name]);
            let device = Device::open_default().unwrap();
            assert_refused(device.with_backend(Backend::Mlx5), unsupported, &[&name]);
        },
    );
}

#[test]
fn without_thread_domains_only_the_verbs_work() {
    needs!(StrictMlx5);
    with_settings("", &["QPAIR_SIM_THREAD_DOMAINS=0"], || {
        let mut rig = Rig::new();
        let refusal = rig.device.with_backend(Backend::Mlx5).unwrap_err();
        assert_mentions(&refusal, &["back end mlx5", "ibv_alloc_td", "back end verbs"]);
        let (mut a, mut b) = rig.pair();
        rig.assert_delivers(&mut a, &mut b);
    });
}
