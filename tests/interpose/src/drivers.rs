//! The habits of other drivers, as read in their source in Linux 6.12 and rdma-core.

use crate::c::*;
use crate::hooks::*;

#[derive(Clone, Copy, Debug)]
pub enum Driver {
    Mlx5,
    Irdma,
    Efa,
    /// Answers "success" to RTS→SQD and does nothing, as mlx4 has.
    SilentSqd,
    /// Refuses the INIT that follows a RESET, as irdma does.
    NoReuse,
}

pub(crate) fn imitate_from_environment() {
    let driver = match std::env::var("QPAIR_IMITATE").as_deref() {
        Ok("mlx5") => Driver::Mlx5,
        Ok("irdma") => Driver::Irdma,
        Ok("efa") => Driver::Efa,
        Ok("silent-sqd") => Driver::SilentSqd,
        Ok("no-reuse") => Driver::NoReuse,
        Ok(other) => panic!("QPAIR_IMITATE names no driver: {other}"),
        Err(_) => return,
    };
    std::mem::forget(imitate(driver));
}

/// Call it before opening the device.
pub fn imitate(driver: Driver) -> Guard {
    match driver {
        Driver::Mlx5 => {
            vendor(0x02c9).and(answer_sqd(libc::EINVAL)).and(mlx5_query()).and(on_clean_cq(|| true))
        }
        Driver::Irdma => vendor(0x8086).and(irdma_query()),
        Driver::Efa => vendor(0x1d0f).and(efa_query()).and(refuse_unsignaled()),
        Driver::SilentSqd => answer_sqd(0),
        Driver::NoReuse => refuse_init_after_reset(),
    }
}

fn vendor(id: u32) -> Guard {
    on_device(move |attr| attr.vendor_id = id)
}

fn answer_sqd(code: i32) -> Guard {
    on_modify(
        move |attr, mask, real| if attr.qp_state == IBV_QPS_SQD { code } else { real(attr, mask) },
    )
}

fn refuse_init_after_reset() -> Guard {
    let mut last = IBV_QPS_UNKNOWN;
    on_modify(move |attr, mask, real| {
        match (std::mem::replace(&mut last, attr.qp_state), attr.qp_state) {
            (IBV_QPS_RESET, IBV_QPS_INIT) => libc::EINVAL,
            _ => real(attr, mask),
        }
    })
}

fn mlx5_query() -> Guard {
    on_query(|attr, mask, real| {
        let code = real(attr, mask);
        attr.qp_access_flags &= !IBV_ACCESS_LOCAL_WRITE;
        if attr.max_dest_rd_atomic == 0 {
            attr.qp_access_flags &= IBV_ACCESS_REMOTE_WRITE;
        }
        attr.max_rd_atomic = attr.max_rd_atomic.next_power_of_two();
        attr.max_dest_rd_atomic = attr.max_dest_rd_atomic.next_power_of_two();
        code
    })
}

fn irdma_query() -> Guard {
    on_query(|attr, mask, real| {
        let code = real(attr, mask);
        (attr.port_num, attr.pkey_index, attr.timeout, attr.min_rnr_timer) = (1, 0xffff, 0, 0);
        attr.ah_attr = ibv_ah_attr::default();
        code
    })
}

fn efa_query() -> Guard {
    const KNOWN: u32 = IBV_QP_STATE
        | IBV_QP_PKEY_INDEX
        | IBV_QP_PORT
        | IBV_QP_QKEY
        | IBV_QP_SQ_PSN
        | IBV_QP_CAP
        | IBV_QP_RNR_RETRY;
    on_query(
        |attr, mask, real| if mask & !KNOWN == 0 { real(attr, mask) } else { libc::EOPNOTSUPP },
    )
}

fn refuse_unsignaled() -> Guard {
    on_post_send(|list| match list.iter().position(|wr| wr.send_flags & IBV_SEND_SIGNALED == 0) {
        Some(unsignaled) => Posting::RefuseAfter(unsignaled, libc::EINVAL),
        None => Posting::Take,
    })
}
