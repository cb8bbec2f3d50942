//! Every step, against a driver that fails or lies.

use std::cell::Cell;
use std::rc::Rc as Shared;

use interpose::c::*;
use qpair::*;

use crate::support::*;
use crate::walk::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    ModifyDoesNothing,
    ModifyLandsInError,
    ModifyFails,
    QueryFails,
    StateOutsideTheEnum,
}

/// Queries go wrong only after the modify, so that it is the confirmation that meets them.
fn inject(fault: Fault, sqe: &FakeSqe) -> interpose::Guard {
    let modified = Shared::new(Cell::new(false));
    let (after, modifies, queries) = (modified.clone(), sqe.clone(), sqe.clone());
    let modify = interpose::on_modify(move |attr, mask, real| {
        modified.set(true);
        match fault {
            Fault::ModifyDoesNothing => 0,
            Fault::ModifyFails => libc::EINVAL,
            Fault::ModifyLandsInError => {
                // RESET has no step to ERR.
                if attr.qp_state == IBV_QPS_INIT {
                    real(attr, mask);
                }
                attr.qp_state = IBV_QPS_ERR;
                modifies.modify(attr, IBV_QP_STATE, real)
            }
            _ => modifies.modify(attr, mask, real),
        }
    });
    modify.and(interpose::on_query(move |attr, mask, real| {
        let code = queries.query(attr, mask, real);
        match fault {
            Fault::QueryFails if after.get() => return libc::EIO,
            Fault::StateOutsideTheEnum if after.get() => attr.qp_state = 42,
            _ => {}
        }
        code
    }))
}

fn check<T: Link>(fault: Fault) {
    let rig = Rig::new();
    let port = format!("port {}", rig.device.port());
    for row in rows_of::<T>() {
        let (from, to, sqe) = (state_named(row.from), state_named(row.to), FakeSqe::default());
        let _sqe = sqe.install();
        let qp = reach::<T>(&rig, from, &sqe);
        let injected = inject(fault, &sqe);
        let outcome = step(qp, to);
        drop(injected);

        let (cause, state, words) = match fault {
            Fault::ModifyLandsInError if from == QpState::Errored => {
                (Cause::SilentlyIgnored, from, "still in ERR")
            }
            Fault::ModifyDoesNothing => {
                (Cause::SilentlyIgnored, from, "reported success, but the QP is still in")
            }
            Fault::ModifyLandsInError => {
                (Cause::WrongState, QpState::Errored, "the query gives ERR")
            }
            Fault::ModifyFails => (Cause::DriverRefused, from, "the driver refused with EINVAL"),
            Fault::QueryFails => (Cause::QueryFailed, QpState::Unknown, "cannot query"),
            Fault::StateOutsideTheEnum => {
                (Cause::WrongState, QpState::Unknown, "42, which is no state")
            }
        };
        let name = format!("{fault:?} in {} {from}→{to}", row.transport);
        // The state is all that a confirmation can judge, and here it is the one asked for.
        if state == to && fault != Fault::ModifyFails {
            assert!(outcome.is_ok(), "{name}");
            continue;
        }
        let Err(failed) = outcome else { panic!("{name} was confirmed") };
        assert_mentions(&failed.error, &[words, &format!("{from}→{to}"), rig.device.name(), &port]);
        assert_eq!(failed.cause, Some(cause), "{name}");
        // A change within a state leaves the type as it is.
        assert_eq!(failed.qp.state(), if from == to { from } else { state }, "{name}");
        // Whatever happened, the queue pair can be used again.
        let mut qp = failed.qp.refresh();
        if let AnyQp::Sqd(qp) = &mut qp {
            qp.wait_drained(PATIENCE).unwrap();
        }
        qp.into_reset().unwrap().into_init().unwrap();
    }
}

macro_rules! fault_tests {
    ($($name:ident: $fault:ident,)*) => {$(
        #[test]
        fn $name() {
            for_each_transport!(check(Fault::$fault));
        }
    )*};
}

fault_tests! {
    a_modify_that_does_nothing_is_caught: ModifyDoesNothing,
    a_modify_that_lands_in_err_is_caught: ModifyLandsInError,
    a_modify_that_fails_is_explained: ModifyFails,
    a_query_that_fails_leaves_the_state_unknown: QueryFails,
    a_state_outside_the_enum_is_unknown: StateOutsideTheEnum,
}

#[test]
fn after_a_silent_sqd_the_queue_pair_still_sends() {
    fn check<T: Link>() {
        let _driver = interpose::imitate(interpose::Driver::SilentSqd);
        let mut rig = Rig::new();
        let (a, mut b) = rig.pair_of::<T>();
        let failed = a.into_sqd().unwrap_err();
        assert_mentions(
            &failed,
            &["SQD was asked for", "the driver reported success", "still in RTS"],
        );
        let AnyQp::Rts(mut a) = failed.into_qp() else { panic!("it is still in RTS") };
        rig.assert_delivers(&mut a, &mut b);
    }
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn a_new_queue_pair_is_confirmed_too() {
    fn check<T: Link>() {
        let rig = Rig::new();
        let _born_in_init = interpose::on_query(|attr, _, _| {
            attr.qp_state = IBV_QPS_INIT;
            0
        });
        let error = rig.pd.create_qp::<T>(&rig.cq, QpConfig::default()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unconfirmed);
    }
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn a_reset_that_only_the_query_claims_frees_nothing() {
    fn check<T: Link>() {
        let mut rig = Rig::new();
        let mut qp = rig.init::<T>(QpConfig::default());
        qp.post_recv(1, rig.buffer(b"held")).unwrap();
        // irdma keeps the new state in its books even when the modify failed.
        let lie =
            interpose::on_modify(|_, _, _| libc::EINVAL).and(interpose::on_query(|attr, _, _| {
                attr.qp_state = IBV_QPS_RESET;
                0
            }));
        let AnyQp::Reset(qp) = qp.into_reset().unwrap_err().into_qp() else {
            panic!("the query said RESET")
        };
        rig.assert_quiet();
        drop(lie);

        // EFA wants the result polled first.
        let init = qp.into_init();
        assert!(
            init.is_ok()
                || !facts().is_rxe() && init.as_ref().unwrap_err().kind() == ErrorKind::Busy
        );
        if !flushes_in_error() {
            rig.assert_quiet();
            drop(init);
            return assert!(status(&rig.next()).is_flush());
        }
        let expected =
            if has(Need::Discarding) { Status::Discarded } else { Status::FlushRequested };
        assert_eq!(status(&rig.next()), expected);
    }
    for_each_transport!(check() of Rc, Ud);
}
