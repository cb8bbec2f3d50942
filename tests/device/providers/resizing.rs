//! Which providers are trusted to resize a CQ.

use qpair::*;

use crate::support::*;

fn rig_of_vendor(vendor: u32) -> Rig {
    let _card = interpose::on_device(move |attr| attr.vendor_id = vendor);
    Rig::with_capacity(64)
}

#[test]
fn a_provider_whose_resize_is_unsafe_or_unknown_is_never_asked() {
    needs!(Verbs);
    for (vendor, cause) in [(0x14e4, "bnxt_re"), (0x8086, "irdma"), (0x10df, "not known")] {
        let mut rig = rig_of_vendor(vendor);
        let (_spy, calls) = interpose::record();
        rig.cq.grow(64).unwrap();
        let error = rig.cq.grow(128).unwrap_err();
        assert_eq!((error.kind(), rig.cq.capacity()), (ErrorKind::Unsupported, 64), "{error}");
        assert_mentions(&error, &["cannot resize", cause, "larger one"]);
        assert!(!calls.borrow().contains(&"ibv_resize_cq"));
    }
}

#[test]
fn a_provider_whose_resize_is_safe_is_asked_and_may_refuse() {
    needs!(Verbs);
    for vendor in [0x02c9, 0x15b3, 0x1175, 0xff_ffff] {
        let mut rig = rig_of_vendor(vendor);
        let _kernel = interpose::fail("ibv_resize_cq", libc::ENOMEM);
        let error = rig.cq.grow(128).unwrap_err();
        assert_eq!((error.os_error(), rig.cq.capacity()), (Some(libc::ENOMEM), 64), "{error}");
    }
}
