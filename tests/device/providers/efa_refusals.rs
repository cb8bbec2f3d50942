//! What EFA refuses, and the causes that the errors name. Any device can pass for an EFA here.

use std::sync::mpsc;

use interpose::c::*;
use qpair::*;

use super::{EFA_VENDOR, is_efa};
use crate::support::*;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

fn efa() -> Rig {
    let _card = interpose::on_device(|attr| attr.vendor_id = EFA_VENDOR);
    Rig::new()
}

/// The error for device memory at `start`, which the kernel is made to refuse if it is asked.
fn register_pointer(pd: &Pd, start: usize, len: usize, config: MrConfig) -> Error {
    let _kernel = interpose::on_call(|name| name.starts_with("ibv_reg_mr").then_some(libc::EFAULT));
    // SAFETY: no registration is made.
    let refused = unsafe { pd.register_device_pointer(start as *mut u8, len, config, ()) };
    refused.unwrap_err().into_parts().0
}

#[test]
fn an_iova_that_would_shift_transfers_within_a_device_page_is_refused() {
    const BASE: usize = 0x7000_0000;
    let pd = efa().pd;
    for (start, len, iova, fits) in [
        (BASE + 4 * KIB, MIB, 0, false),
        (BASE, MIB, 4 * KIB, false),
        (BASE + 68 * KIB, MIB, 4 * KIB, true),
        (BASE + 64 * KIB, MIB, 0, true),
        (BASE, MIB, 64 * KIB, true),
        (BASE, 256 * MIB, 64 * KIB, false),
        (BASE, 256 * MIB, 0, true),
    ] {
        let error = register_pointer(&pd, start, len, MrConfig::default().iova(iova as u64));
        assert_eq!(error.os_error() == Some(libc::EFAULT), fits, "{start:#x} {iova:#x}: {error}");
        if !fits {
            assert_mentions(&error, &["iova", "equal within a page of"]);
        }
    }
    if !is_efa() {
        let config = MrConfig::default().iova(0);
        let error = register_pointer(&Rig::new().pd, BASE + 4 * KIB, MIB, config);
        assert_eq!(error.os_error(), Some(libc::EFAULT), "{error}");
    }
}

#[test]
fn a_gpu_pointer_needs_the_driver_from_aws() {
    let error = register_pointer(&efa().pd, 0x7000_0000, MIB, MrConfig::default());
    assert_mentions(&error, &["AWS's", "driver", "register_dmabuf_with"]);
    assert!(!error.to_string().contains("load it"), "{error}");
}

#[test]
fn a_refused_registration_names_the_budget_of_pages_or_the_missing_right() {
    let pd = efa().pd;
    let refusal = |errno| {
        let _card = interpose::fail("ibv_reg_mr", errno);
        pd.expose(Allocation::new(4096).unwrap(), Access::WRITE).unwrap_err().into_parts().0
    };
    assert_mentions(&refusal(libc::ENOMEM), &["number of pages", "`Allocation::huge`"]);
    assert_mentions(&refusal(libc::EOPNOTSUPP), &["`Access::WRITE`", "instance type"]);
}

#[test]
fn a_refused_address_handle_names_the_availability_zone() {
    let qp = efa().datagram(QpConfig::default());
    let _card = interpose::fail("ibv_create_ah", libc::EINVAL);
    let error = qp.address_handle(&qp.endpoint()).unwrap_err();
    assert_mentions(&error, &["availability zone"]);
    // A path within an InfiniBand subnet has no GID.
    if facts().port.lid == 0 {
        assert_mentions(&error, &[&qp.endpoint().gid().to_string()]);
    }
}

#[test]
fn the_default_inline_size_keeps_send_entries_narrow() {
    let rig = efa();
    let (ask, asked) = mpsc::channel();
    let _spy = interpose::on_create_qp(move |attr| {
        ask.send(attr.cap.max_inline_data).unwrap();
        None
    });
    assert_eq!(rig.init::<Ud>(QpConfig::default()).info().max_inline, 32);
    assert_eq!(asked.try_iter().max(), Some(32));
    drop(rig.pd.create_qp::<Ud>(&rig.cq, QpConfig::default().max_inline(64)));
    assert_eq!(asked.try_iter().max(), Some(64));
}

/// Each code comes with the status that today's libefa gives it, and with that of an older one.
#[test]
fn each_vendor_error_names_its_cause_with_any_libefa() {
    needs!(Verbs);
    let mut rig = efa();
    for (code, status, cause) in [
        (0x2, IBV_WC_LOC_QP_OP_ERR, "inside the card"),
        (0x3, IBV_WC_LOC_QP_OP_ERR, "lacks this operation"),
        (0x4, IBV_WC_LOC_QP_OP_ERR, "address handle"),
        (0x5, IBV_WC_LOC_PROT_ERR, "local key"),
        (0x6, IBV_WC_LOC_LEN_ERR, "too long"),
        (0x7, IBV_WC_REM_ACCESS_ERR, "key, range or right"),
        (0x8, IBV_WC_REM_ABORT_ERR, "reset"),
        (0x9, IBV_WC_REM_INV_RD_REQ_ERR, "Q_Key"),
        (0xa, IBV_WC_RNR_RETRY_EXC_ERR, "no receive"),
        (0xb, IBV_WC_REM_INV_REQ_ERR, "shorter than the message"),
        (0xc, IBV_WC_BAD_RESP_ERR, "does not know"),
        (0xd, IBV_WC_RESP_TIMEOUT_ERR, "stopped answering"),
        (0xe, IBV_WC_REM_OP_ERR, "must hold an address handle"),
        (0xf, IBV_WC_RESP_TIMEOUT_ERR, "security group"),
        (0x12, IBV_WC_REM_INV_REQ_ERR, "unsolicited"),
    ] {
        for status in [status, IBV_WC_GENERAL_ERR] {
            let mut qp = rig.datagram(QpConfig::default());
            let _card = interpose::on_poll(move |all| {
                for wc in all {
                    wc.status = status;
                    wc.vendor_err = code;
                }
            });
            qp.post_send_to(0, b"x", &qp.address_handle(&qp.endpoint()).unwrap()).unwrap();
            let error = rig.next().result().unwrap_err();
            assert_mentions(&error, &[cause]);
            // The hints of these three statuses say it already.
            let is_in_the_hint = status != IBV_WC_GENERAL_ERR && [0x7, 0x9, 0xa].contains(&code);
            assert_eq!(error.to_string().contains("On EFA"), !is_in_the_hint, "{error}");
        }
    }
}
