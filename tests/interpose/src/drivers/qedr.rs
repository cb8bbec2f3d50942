//! A QLogic FastLinQ on RoCE.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use super::{card, refuse_uc};
use crate::c::*;
use crate::hooks::*;

/// libqedr's own idea of each queue pair's state, by number. A destroyed one has none.
type States = Rc<RefCell<HashMap<u32, ibv_qp_state>>>;

pub fn imitate() -> Guard {
    let states = States::default();
    card(0x1077, 0x8070)
        .and(refuse_uc(libc::EOPNOTSUPP))
        .and(follow_steps(states.clone()))
        .and(watch_polls(states.clone()))
        .and(on_destroy_qp(move || _ = states.borrow_mut().remove(&subject().qp_num)))
}

/// libqedr checks a step against its own table only after the kernel has taken it.
fn follow_steps(states: States) -> Guard {
    on_modify(move |attr, mask, real| {
        let code = real(attr, mask);
        let to = attr.qp_state;
        if code != 0 || mask & IBV_QP_STATE == 0 {
            return code;
        }
        let mut states = states.borrow_mut();
        let state = states.entry(subject().qp_num).or_insert(IBV_QPS_RESET);
        match (*state, to) {
            (from, to) if from == to => {}
            (IBV_QPS_RESET, IBV_QPS_INIT)
            | (IBV_QPS_INIT, IBV_QPS_RTR)
            | (IBV_QPS_RTR | IBV_QPS_SQD, IBV_QPS_RTS)
            | (IBV_QPS_RTS, IBV_QPS_SQD)
            | (IBV_QPS_INIT | IBV_QPS_RTR | IBV_QPS_RTS | IBV_QPS_SQD, IBV_QPS_ERR)
            | (IBV_QPS_ERR, IBV_QPS_RESET) => *state = to,
            _ => return -libc::EINVAL,
        }
        0
    })
}

/// A completion holds the address of libqedr's queue pair, and nothing removes it from the CQ.
fn watch_polls(states: States) -> Guard {
    on_poll(move |completions| {
        for wc in completions.iter().filter(|wc| !states.borrow().contains_key(&wc.qp_num)) {
            note_corruption(format!("a poll read the freed queue pair {}", wc.qp_num));
        }
    })
}
