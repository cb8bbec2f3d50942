//! What "retries exceeded" says about the path.

use std::time::Duration;

use qpair::*;

use crate::support::*;

/// The error of a write of `len` bytes to a peer that is gone, after writes of `delivered` bytes.
fn failure_after(delivered: &[usize], len: usize, mtu: Mtu) -> String {
    let mut rig = Rig::new();
    let a = rig.init::<Rc>(QpConfig::default().max_mtu(mtu));
    let b = rig.init::<Rc>(QpConfig::default());
    let b = ready(b, &a.endpoint());
    let impatient = Attrs::new()
        .timeout(AckTimeout::at_least(Duration::from_millis(100)).unwrap())
        .retry_count(RetryCount::new(1).unwrap());
    let mut a = a.into_rtr(&b.endpoint()).unwrap().into_rts_with(impatient).unwrap();
    let target = rig.exposed(8192);
    for &len in delivered {
        a.post_write(1, rig.buffer(&pattern(len)), target.remote()).unwrap();
        rig.succeed::<1>();
    }
    drop(b);
    a.post_write(2, rig.buffer(&pattern(len)), target.remote()).unwrap();
    let error = rig.next().result().unwrap_err();
    assert_eq!(error.status(), Status::RetryExceeded);
    error.to_string()
}

#[test]
fn both_addresses_and_the_mtu_are_named() {
    needs!(Rc);
    let ours = Device::open_default().unwrap().source_gid().unwrap().gid;
    let peer =
        if facts().is_roce() { ours.to_string() } else { format!("LID {}", facts().port.lid) };
    let path = format!("from {ours} to {peer}, with an MTU of 512");
    assert_mentions(&failure_after(&[], 8, Mtu::B512), &[&path]);
}

#[test]
fn the_mtu_is_suspected_only_if_no_long_packet_got_through() {
    needs!(Rc, Rxe);
    let suspected = failure_after(&[64, 1024], 8192, Mtu::B4096);
    assert_mentions(&suspected, &["up to 1024 bytes", "one of 8192", "MTU is the suspect"]);
    assert_mentions(&failure_after(&[], 8192, Mtu::B2048), &["If messages of 1024 bytes"]);
    assert_mentions(&failure_after(&[2000], 8192, Mtu::B4096), &["If messages of 2000 bytes"]);
    for (delivered, len, mtu) in
        [(4096, 8192, Mtu::B4096), (64, 1200, Mtu::B4096), (64, 8192, Mtu::B1024)]
    {
        let error = failure_after(&[delivered], len, mtu);
        assert!(!error.contains("suspect"), "{error}");
    }
}
