//! The state machine on an honest driver.

use std::cell::Cell;
use std::rc::Rc as Shared;
use std::time::Duration;

use interpose::c::*;
use qpair::*;

use crate::support::*;
use crate::walk::*;

fn mask_of(names: &[&str]) -> u32 {
    let bit = |name: &&str| match *name {
        "CUR_STATE" => IBV_QP_CUR_STATE,
        "EN_SQD_ASYNC_NOTIFY" => IBV_QP_EN_SQD_ASYNC_NOTIFY,
        "ACCESS_FLAGS" => IBV_QP_ACCESS_FLAGS,
        "PKEY_INDEX" => IBV_QP_PKEY_INDEX,
        "PORT" => IBV_QP_PORT,
        "QKEY" => IBV_QP_QKEY,
        "AV" => IBV_QP_AV,
        "PATH_MTU" => IBV_QP_PATH_MTU,
        "TIMEOUT" => IBV_QP_TIMEOUT,
        "RETRY_CNT" => IBV_QP_RETRY_CNT,
        "RNR_RETRY" => IBV_QP_RNR_RETRY,
        "RQ_PSN" => IBV_QP_RQ_PSN,
        "MAX_QP_RD_ATOMIC" => IBV_QP_MAX_QP_RD_ATOMIC,
        "ALT_PATH" => IBV_QP_ALT_PATH,
        "MIN_RNR_TIMER" => IBV_QP_MIN_RNR_TIMER,
        "SQ_PSN" => IBV_QP_SQ_PSN,
        "MAX_DEST_RD_ATOMIC" => IBV_QP_MAX_DEST_RD_ATOMIC,
        "PATH_MIG_STATE" => IBV_QP_PATH_MIG_STATE,
        "DEST_QPN" => IBV_QP_DEST_QPN,
        other => panic!("{other} is no attribute"),
    };
    names.iter().map(bit).sum()
}

#[test]
fn every_step_of_the_table_is_taken_with_a_legal_mask() {
    fn check<T: Link>() {
        let (rig, sqe) = (Rig::new(), FakeSqe::default());
        let _sqe = sqe.install();
        for row in rows_of::<T>() {
            let qp = reach::<T>(&rig, state_named(row.from), &sqe);
            let sent = Shared::new(Cell::new(0));
            let (seen, sqe) = (sent.clone(), sqe.clone());
            let _spy = interpose::on_modify(move |attr, mask, real| {
                seen.set(mask & !IBV_QP_STATE);
                sqe.modify(attr, mask, real)
            });
            let qp = step(qp, state_named(row.to)).map_err(|failed| failed.error).unwrap();
            assert_eq!(qp.refresh().state(), state_named(row.to));

            let leaves_sqe = (row.from, row.to) == ("SQE", "RTS");
            let cur_state = if leaves_sqe { mask_of(&row.optional) & IBV_QP_CUR_STATE } else { 0 };
            assert_eq!(
                sent.get(),
                mask_of(&row.required) | cur_state,
                "{} {}→{}",
                row.transport,
                row.from,
                row.to
            );
        }
    }
    for_each_transport!(check());
}

#[track_caller]
fn assert_reported<S: State, T: Transport>(qp: &mut Qp<S, T>, expected: &[(&str, &str)]) {
    let audit = qp.audit().unwrap();
    for (attribute, value) in expected {
        let finding = audit.iter().find(|finding| finding.attribute == *attribute).unwrap();
        assert_eq!(finding.reported.as_deref(), Some(*value), "{finding}");
    }
}

#[test]
fn attributes_of_each_rc_step_reach_the_driver() -> qpair::Result<()> {
    if !runs_with(&[Need::Rc]) {
        return Ok(());
    }
    let rig = Rig::new();
    let created = rig.pd.create_qp::<Rc>(&rig.cq, QpConfig::default())?;
    let mut qp = created.into_init_with(
        Attrs::new().port(rig.device.port()).pkey(PKey::DEFAULT).access(Access::READ),
    )?;
    // mlx5 grants no reads before it has a responder depth, which comes with RTR.
    if facts().is_rxe() {
        assert_reported(&mut qp, &[("qp_access_flags", "READ")]);
    }
    qp.reconfigure(Attrs::new().access(Access::WRITE).pkey_index(0))?;
    assert_reported(&mut qp, &[("qp_access_flags", "WRITE")]);

    let itself = qp.endpoint();
    let to_rtr = Attrs::new()
        .path_mtu(Mtu::B512)
        .rq_psn(Psn::new(77)?)
        .responder_depth(2)
        .min_rnr_timer(RnrTimer::new(5)?);
    let qp = qp.into_rtr_with(&itself, to_rtr)?;
    let to_rts = Attrs::new()
        .sq_psn(Psn::new(77)?)
        .timeout(AckTimeout::new(20)?)
        .retry_count(RetryCount::new(3)?);
    let mut qp = qp.into_rts_with(
        to_rts.rnr_retry(RnrRetry::new(4)?).initiator_depth(2).migration(Migration::Rearm),
    )?;
    assert_reported(
        &mut qp,
        &[("path_mtu", "512"), ("rq_psn", "0x4d"), ("max_dest_rd_atomic", "2"), ("timeout", "20")],
    );
    assert_reported(
        &mut qp,
        &[("retry_cnt", "3"), ("rnr_retry", "4"), ("max_rd_atomic", "2"), ("min_rnr_timer", "5")],
    );
    qp.reconfigure(Attrs::new().min_rnr_timer(RnrTimer::new(9)?))?;
    assert_reported(&mut qp, &[("min_rnr_timer", "9")]);
    assert!(qp.audit()?.iter().all(|finding| finding.verdict != Verdict::Differs));
    if !has(Need::Sqd) {
        return Ok(());
    }

    let mut qp = qp.into_sqd_with(Attrs::new().drained_event(true))?;
    qp.wait_drained(PATIENCE)?;
    let class = Shared::new(Cell::new(0));
    let seen = class.clone();
    let spy = interpose::on_modify(move |attr, mask, real| {
        seen.set(attr.ah_attr.grh.traffic_class);
        real(attr, mask)
    });
    qp.reconfigure(
        Attrs::new().timeout(AckTimeout::new(18)?).path(PathOptions::default().traffic_class(104)),
    )?;
    drop(spy);
    assert_eq!(class.get(), 104);
    assert_reported(&mut qp, &[("timeout", "18")]);
    assert!(qp.audit()?.iter().all(|finding| finding.verdict != Verdict::Differs));
    Ok(())
}

#[test]
fn a_reset_queue_pair_serves_a_new_peer() {
    fn check<T: Link>() {
        let mut rig = Rig::new();
        let (mut a, mut old) = rig.pair_of::<T>();
        rig.assert_delivers(&mut a, &mut old);
        let first = a.endpoint();
        let a = a.into_error().unwrap().into_reset().unwrap().into_init().unwrap();
        assert_eq!(a.qp_num(), first.qp_num());
        assert_ne!(a.endpoint().psn(), first.psn());
        let (mut a, mut new) = connect(a, rig.init(QpConfig::default()));
        rig.assert_delivers(&mut a, &mut new);
        rig.assert_delivers(&mut new, &mut a);
    }
    for_each_transport!(check());
}

#[test]
fn reset_with_sends_in_flight_leaves_a_usable_queue_pair() {
    needs!(Rc);
    let mut rig = Rig::new();
    let (mut a, _deaf) = rig.pair();
    for tag in 0..5 {
        a.post_send(tag, rig.buffer(b"never received")).unwrap();
    }
    let a = a.into_reset().unwrap().into_init().unwrap();
    assert!(rig.take::<5>().iter().all(|done| status(done).is_flush()));
    let (mut a, mut b) = connect(a, rig.init(QpConfig::default()));
    rig.assert_delivers(&mut a, &mut b);
    rig.assert_quiet();
}

#[test]
fn resuming_from_sqd_strands_no_send() {
    needs!(Rc, Sqd);
    const SENDS: u64 = 24;
    let mut rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    // Paused behind the library's back, since otherwise only a race leaves sends held in SQD.
    let raw = a.as_raw() as usize;
    let mut attr = ibv_qp_attr { qp_state: IBV_QPS_SQD, ..Default::default() };
    // SAFETY: the QP is alive, and idle.
    assert_eq!(unsafe { ibv_modify_qp(raw as _, &mut attr, IBV_QP_STATE as _) }, 0);
    for tag in 0..SENDS {
        b.post_recv(tag, rig.pd.alloc(64).unwrap()).unwrap();
        a.post_send(tag, b"held").unwrap();
    }
    let AnyQp::Sqd(mut a) = a.refresh() else { panic!("it was moved to SQD") };
    a.wait_drained(PATIENCE).unwrap();
    rig.assert_quiet();

    let _a = a.into_rts().unwrap();
    rig.succeed::<{ 2 * SENDS as usize }>();
    rig.assert_quiet();
}

#[test]
fn pausing_under_traffic_loses_nothing() {
    needs!(Rc, Sqd);
    let mut rig = Rig::new();
    let (mut a, _b) = rig.pair();
    let (target, source) = (rig.exposed(1 << 16), rig.exposed(1 << 16));
    for _ in 0..5 {
        for tag in 0..16 {
            a.post_write(tag, source.clone(), target.remote()).unwrap();
        }
        let mut paused = a.into_sqd().unwrap();
        paused.wait_drained(PATIENCE).unwrap();
        a = paused.into_rts().unwrap();
        rig.succeed::<16>();
    }
}

#[test]
fn a_drain_that_never_ends_has_a_deadline_and_blocks_resuming() {
    fn check<T: Link>() {
        let rig = Rig::new();
        let mut qp = rig.pair_of::<T>().0.into_sqd().unwrap();
        let _stuck = interpose::on_query(|attr, mask, real| {
            let code = real(attr, mask);
            attr.sq_draining = 1;
            code
        });
        assert_eq!(
            qp.wait_drained(Duration::from_millis(20)).unwrap_err().kind(),
            ErrorKind::TimedOut
        );
        let failed = qp.into_rts().unwrap_err();
        assert_eq!((failed.cause(), failed.state()), (Cause::LibraryRefused, QpState::Sqd));
        assert_mentions(&failed, &["wait_drained"]);
    }
    needs!(Sqd);
    for_each_transport!(check() of Rc, Ud);
}

/// What the device reports, without qpair's learning of it. The queue pair must be alive.
pub fn raw_state(qp: *mut ffi::ibv_qp) -> u32 {
    let (mut attr, mut init) = Default::default();
    let mask = interpose::c::IBV_QP_STATE as i32;
    // SAFETY: the QP is alive, and only this thread uses it.
    assert_eq!(unsafe { interpose::c::ibv_query_qp(qp.cast(), &mut attr, mask, &mut init) }, 0);
    attr.qp_state
}

/// rxe gives a failed completion first, and enters ERR afterwards.
pub fn await_error_state(qp: *mut ffi::ibv_qp) {
    process::eventually(|| match raw_state(qp) {
        interpose::c::IBV_QPS_ERR => Ok(()),
        state => Err(format!("it is still in the state {state}")),
    });
}

#[test]
fn refresh_sees_a_state_that_the_hardware_left() {
    needs!(Rc);
    let mut rig = Rig::new();
    let (mut a, _b) = rig.pair();
    let wrong_key = RemoteSlice::new(4096, 64, 0xbad00, Access::WRITE).unwrap();
    a.post_write(1, b"x", wrong_key).unwrap();
    assert_eq!(status(&rig.next()), Status::RemoteAccess);
    await_error_state(a.as_raw());
    assert_eq!(a.refresh().state(), QpState::Errored);
}

#[test]
fn cur_state_is_not_claimed_once_the_qp_has_left_sqe() {
    let (rig, sqe) = (Rig::new(), FakeSqe::default());
    let fake = sqe.install();
    let AnyQp::Sqe(qp) = reach::<Ud>(&rig, QpState::Sqe, &sqe) else { unreachable!() };
    drop(fake);
    let (_spy, calls) = interpose::record();
    assert_eq!(qp.into_rts().unwrap_err().state(), QpState::Rts);
    assert!(!calls.borrow().contains(&"ibv_modify_qp"));
}
