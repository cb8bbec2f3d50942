//! The habits of drivers that have no simulated card, as read in their source in Linux 6.12 and
//! rdma-core. They are laid over rxe.

mod irdma;
mod qedr;

use std::collections::HashSet;

use crate::c::*;
use crate::hooks::*;

#[derive(Clone, Copy, Debug)]
pub enum Driver {
    /// The second port of a Broadcom card.
    BnxtRe,
    Hfi1,
    /// A HIP08.
    Hns,
    Ionic,
    Irdma,
    Mana,
    Mlx4,
    Qedr,
    /// Answers "success" to RTS→SQD and does nothing, as mlx4 has.
    SilentSqd,
    /// Refuses the INIT that follows a RESET, as irdma does.
    NoReuse,
    /// Ignores each step to RTS on a thread that has used the direct back end.
    DeafToDirect,
}

pub(crate) fn imitate_from_environment() {
    let driver = match std::env::var("QPAIR_IMITATE").as_deref() {
        Ok("bnxt_re") => Driver::BnxtRe,
        Ok("hns") => Driver::Hns,
        Ok("irdma") => Driver::Irdma,
        Ok("mana") => Driver::Mana,
        Ok("qedr") => Driver::Qedr,
        Ok("silent-sqd") => Driver::SilentSqd,
        Ok("no-reuse") => Driver::NoReuse,
        Ok("deaf-to-direct") => Driver::DeafToDirect,
        Ok(other) => panic!("QPAIR_IMITATE names no driver: {other}"),
        Err(_) => return,
    };
    std::mem::forget(imitate(driver));
}

/// Call it before opening the device.
pub fn imitate(driver: Driver) -> Guard {
    match driver {
        Driver::BnxtRe => card(0x14e4, 0x1750)
            .and(refuse_uc(libc::EINVAL))
            .and(edit_query(bnxt_re_query))
            .and(fail("ibv_alloc_mw", libc::EOPNOTSUPP))
            .and(clean_cqs()),
        Driver::Hfi1 => card(0x1175, 0x24f0).and(grant_inline(0)),
        Driver::Hns => card(0x19e5, 0xa222)
            .and(refuse_uc(libc::EOPNOTSUPP))
            .and(answer_sqd(libc::EINVAL))
            .and(edit_query(hns_query))
            .and(grant_inline(32))
            .and(clean_cqs()),
        Driver::Ionic => card(0x1dd8, 0x1002).and(clean_cqs()),
        Driver::Irdma => irdma::imitate(),
        // Linux 6.12 leaves its ids at 0.
        Driver::Mana => card(0, 0)
            .and(on_port(|port| port.max_msg_sz = 0))
            .and(on_query(|_, _, _| libc::EOPNOTSUPP)),
        Driver::Mlx4 => card(0x02c9, 0x1003).and(keep_stale_flags()).and(clean_cqs()),
        Driver::Qedr => qedr::imitate(),
        Driver::SilentSqd => answer_sqd(0),
        Driver::NoReuse => refuse_init_after_reset(),
        Driver::DeafToDirect => on_modify(|attr, mask, real| {
            let is_ignored = attr.qp_state == IBV_QPS_RTS && crate::mlx5::IS_DIRECT.get();
            if is_ignored { 0 } else { real(attr, mask) }
        }),
    }
}

fn card(vendor: u32, part: u32) -> Guard {
    on_device(move |attr| (attr.vendor_id, attr.vendor_part_id) = (vendor, part))
}

fn clean_cqs() -> Guard {
    on_clean_cq(|| true)
}

fn refuse_uc(errno: i32) -> Guard {
    on_create_qp(move |attr| (attr.qp_type == IBV_QPT_UC).then_some(errno))
}

fn answer_sqd(code: i32) -> Guard {
    on_modify(
        move |attr, mask, real| if attr.qp_state == IBV_QPS_SQD { code } else { real(attr, mask) },
    )
}

fn refuse_init_after_reset() -> Guard {
    let mut spent = HashSet::new();
    on_modify(move |attr, mask, real| {
        let qp = subject();
        match attr.qp_state {
            IBV_QPS_INIT if spent.contains(&qp.qp_num) => return libc::EINVAL,
            IBV_QPS_RESET if qp.state != IBV_QPS_RESET => _ = spent.insert(qp.qp_num),
            _ => {}
        }
        real(attr, mask)
    })
}

fn edit_query(edit: fn(&mut ibv_qp_attr)) -> Guard {
    on_query(move |attr, mask, real| {
        let code = real(attr, mask);
        edit(attr);
        code
    })
}

fn bnxt_re_query(attr: &mut ibv_qp_attr) {
    attr.qp_access_flags |=
        IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    (attr.path_mtu, attr.pkey_index) = (IBV_MTU_256, 0xffff);
    // The firmware's number of the port, although each function is a device with one port.
    (attr.port_num, attr.ah_attr.port_num) = (2, 0);
    attr.max_rd_atomic = attr.max_rd_atomic.max(1);
    attr.max_dest_rd_atomic = attr.max_dest_rd_atomic.max(1);
}

fn hns_query(attr: &mut ibv_qp_attr) {
    attr.qp_access_flags &= match attr.max_dest_rd_atomic {
        0 => IBV_ACCESS_REMOTE_WRITE,
        _ => IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
    };
    attr.max_rd_atomic = attr.max_rd_atomic.next_power_of_two();
    attr.max_dest_rd_atomic = attr.max_dest_rd_atomic.next_power_of_two();
    attr.min_rnr_timer = 1;
}

/// Creating succeeds whatever inline size is asked for, and only its answer tells the limit.
fn grant_inline(limit: u32) -> Guard {
    let too_long = move |wr: &ibv_send_wr| {
        let len: u32 =
            (0..wr.num_sge as usize).map(|i| unsafe { (*wr.sg_list.add(i)).length }).sum();
        wr.send_flags & IBV_SEND_INLINE != 0 && len > limit
    };
    on_granted(move |cap| cap.max_inline_data = cap.max_inline_data.min(limit)).and(on_post_send(
        move |list| match list.iter().position(too_long) {
            Some(refused) => Posting::RefuseAfter(refused, libc::EINVAL),
            None => Posting::Take,
        },
    ))
}

/// For a send with invalidate, libmlx4 adds its flag to whatever the caller's array held.
fn keep_stale_flags() -> Guard {
    on_overwrite(|old, new| {
        // rxe reports the invalidation with the kernel's bit, which is this one here.
        if new.wc_flags & (IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK) != 0 {
            new.wc_flags = old.wc_flags | IBV_WC_WITH_INV;
        }
    })
}
