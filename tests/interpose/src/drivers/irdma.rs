//! An Intel E810 on RoCE.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use super::{edit_query, refuse_init_after_reset, refuse_uc};
use crate::c::*;
use crate::hooks::*;

const MAX_READ_DEPTH: u8 = 64;

pub fn imitate() -> Guard {
    on_device(describe)
        .and(refuse_uc(libc::EOPNOTSUPP))
        .and(refuse_init_after_reset())
        .and(edit_query(query))
        .and(strand_late_requests())
}

fn describe(attr: &mut ibv_device_attr) {
    (attr.vendor_id, attr.vendor_part_id) = (0x8086, 0x1592);
    attr.device_cap_flags &= !(IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
    (attr.atomic_cap, attr.max_srq, attr.max_srq_wr) = (IBV_ATOMIC_NONE, 0, 0);
    attr.max_qp_rd_atom = MAX_READ_DEPTH.into();
    attr.max_qp_init_rd_atom = MAX_READ_DEPTH.into();
}

fn query(attr: &mut ibv_qp_attr) {
    (attr.port_num, attr.pkey_index, attr.timeout, attr.min_rnr_timer) = (1, 0xffff, 0, 0);
    attr.ah_attr = ibv_ah_attr::default();
    // A queue pair is born with these rights, and never loses one.
    attr.qp_access_flags = IBV_ACCESS_LOCAL_WRITE
        | IBV_ACCESS_REMOTE_WRITE
        | IBV_ACCESS_REMOTE_READ
        | IBV_ACCESS_MW_BIND;
    for depth in [&mut attr.max_rd_atomic, &mut attr.max_dest_rd_atomic] {
        if *depth == 0 {
            *depth = MAX_READ_DEPTH;
        }
    }
}

/// The card flushes once. libirdma asks it to flush again only from a post, and only if it knows of
/// the failure and the queue was empty. No modify flushes what is left.
fn strand_late_requests() -> Guard {
    let failed = Rc::new(RefCell::new(HashSet::new()));
    let queue = || {
        let failed = failed.clone();
        let mut stranded = HashSet::new();
        move || {
            let qp = subject();
            if failed.borrow().contains(&qp.qp_num) && qp.state != IBV_QPS_ERR {
                stranded.insert(qp.qp_num);
            }
            if stranded.contains(&qp.qp_num) { Posting::Lose } else { Posting::Take }
        }
    };
    let mut sends = queue();
    let mut receives = queue();
    on_post_send(move |_| sends()).and(on_post_recv(move |_| receives())).and(on_poll(
        move |completions| {
            let errors = completions.iter().filter(|wc| wc.status != IBV_WC_SUCCESS);
            failed.borrow_mut().extend(errors.map(|wc| wc.qp_num));
        },
    ))
}
