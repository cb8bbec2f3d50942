//! What libmlx5 brings out.

use std::time::{Duration, Instant};

use qpair::*;

use super::is_mlx5;
use crate::support::*;

/// libmlx5's race on an SRQ needs a message that the poll copies out of its completion. So does its
/// fault on GPU memory.
#[test]
fn a_small_message_is_in_its_buffer_before_any_poll() {
    needs!(Rc, Srq);
    let mut rig = Rig::new();
    let unpolled = rig.device.create_cq(64).unwrap();
    let mut srq = rig.pd.create_srq::<Rc>(SrqConfig::new(4)).unwrap();
    let own_queue = QpConfig::default().recv_cq(&unpolled);
    let (mut a, _on_srq) = rig.pair_with::<Rc>(QpConfig::default(), own_queue.clone().srq(&srq));
    let (mut b, mut on_own_queue) = rig.pair_with::<Rc>(QpConfig::default(), own_queue);
    let region = rig.exposed(8);
    srq.post_recv(1, region.slice(..4).unwrap()).unwrap();
    on_own_queue.post_recv(2, region.slice(4..).unwrap()).unwrap();
    a.post_send(3, b"four").unwrap();
    b.post_send(4, b"more").unwrap();
    rig.succeed::<2>();

    let start = Instant::now();
    while region.to_vec() != b"fourmore" {
        assert!(start.elapsed() < PATIENCE, "the buffers hold {:?}", region.to_vec());
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// On mlx5, 6,553 is the greatest depth that leaves room for 64 inline bytes.
#[test]
fn advice_on_an_inline_size_that_the_depth_lowered_names_the_depth() {
    needs!(Rc);
    let rig = Rig::with_capacity(16_384);
    let deep = QpConfig::default().send_depth(6554.min(rig.device.info().max_qp_wr));
    let (mut a, shallow) = rig.pair_with::<Rc>(deep.clone(), QpConfig::default());
    let limit = a.info().max_inline;
    let lowered = limit < shallow.info().max_inline;
    assert!(lowered || !is_mlx5());

    let refused = a.post_send(0, &pattern(limit as usize + 1)[..]).unwrap_err();
    assert_mentions(&refused, &[&limit.to_string()]);
    if lowered {
        assert_mentions(&refused, &["send_depth"]);
        let error = rig.pd.create_qp::<Rc>(&rig.cq, deep.max_inline(limit + 1)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LimitExceeded, "{error}");
        assert_mentions(&error, &["max_inline", "send_depth"]);
    }
}

#[test]
fn a_queue_that_is_too_large_is_refused_by_name() {
    needs!(Rc);
    let rig = Rig::with_capacity(8192);
    let info = rig.device.info();
    let config = QpConfig::default().send_depth(4096.min(info.max_qp_wr));
    match rig.pd.create_qp::<Rc>(&rig.cq, config.max_send_sge(30.min(info.max_sge))) {
        Ok(_) => assert!(!is_mlx5(), "libmlx5 has no room for this queue"),
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::LimitExceeded, "{error}");
            assert_mentions(&error, &["send_depth", "4096"]);
            assert!(!error.to_string().contains("dmesg"), "{error}");
        }
    }
}

/// On InfiniBand, rdma_cm is in the partition of the IPoIB interface. Here it is said to be.
#[cfg(feature = "cm")]
#[test]
fn a_datagram_peer_of_rdma_cm_in_another_partition_is_refused() {
    needs!(Rxe);
    let rig = Rig::new();
    let mut listener = cm::Listener::<Ud>::bind((local_ip(), 0).into()).unwrap();
    let address = listener.local_addr();
    let mut qp = rig.datagram(QpConfig::default());
    let lookup = || {
        let route = cm::Route::<Ud>::resolve(address, PATIENCE).unwrap().wait().unwrap();
        route.lookup(b"", PATIENCE).unwrap()
    };
    let answered = lookup();
    listener.wait(PATIENCE).unwrap().accept(&qp, b"").unwrap();

    let _partition = interpose::on_cm_attrs(|attr| attr.pkey_index = 1)
        .and(interpose::on_port(|port| port.pkey_tbl_len = 2))
        .and(interpose::on_pkey(|index| [0xffff, 0x8002][index as usize]));
    let _unanswered = lookup();
    let group = cm::join([239, 1, 2, 9].into(), local_ip(), PATIENCE).unwrap().wait().unwrap();
    let errors = [
        ("a peer's handle", answered.wait().unwrap().address_handle(&qp).err()),
        ("accept", listener.wait(PATIENCE).unwrap().accept(&qp, b"").err()),
        ("a group's handle", group.address_handle(&qp).err()),
        ("attach", group.attach(&mut qp).err()),
    ];
    for (what, error) in errors {
        let error = error.unwrap_or_else(|| panic!("{what} crossed the partitions"));
        assert_eq!(error.kind(), ErrorKind::IncompatiblePeer, "{what}: {error}");
        assert_mentions(&error, &["0x8002"]);
    }
}
