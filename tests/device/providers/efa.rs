//! What libefa brings out.

use qpair::*;

use super::{EFA_VENDOR, is_efa, results};
use crate::support::*;

const DEPTH: u32 = 8;

fn shallow() -> QpConfig {
    QpConfig::default().send_depth(DEPTH).recv_depth(DEPTH)
}

/// Fills both queues with messages to itself, and checks each result against its request.
#[track_caller]
fn assert_full_lap(rig: &mut Rig, qp: &mut Qp<Rts, Ud>) {
    let itself = qp.address_handle(&qp.endpoint()).unwrap();
    let depth = u64::from(DEPTH);
    (0..depth).for_each(|tag| qp.post_recv(tag, rig.pd.alloc(8).unwrap()).unwrap());
    for tag in depth..2 * depth {
        qp.post_send_to(tag, rig.buffer(&tag.to_be_bytes()), &itself).unwrap();
    }
    for (tag, done) in (0..).zip(results(&mut rig.cq, 2 * DEPTH as usize)) {
        done.result().unwrap();
        assert_eq!((done.tag(), bytes(&done)), (tag, &(depth + tag % depth).to_be_bytes()[..]));
    }
}

/// A queue pair with four unpolled receives. They were either all `flushed`, or two got a message.
fn busy(rig: &Rig, flushed: bool) -> AnyQp<Ud> {
    let mut qp = rig.datagram(shallow());
    (0..4).for_each(|tag| qp.post_recv(tag, rig.pd.alloc(8).unwrap()).unwrap());
    let qp = if flushed {
        qp.into_error().unwrap().into()
    } else {
        let mut other = Rig::on(rig.device.clone(), 64);
        let mut sender = other.datagram(shallow());
        let to = sender.address_handle(&qp.endpoint()).unwrap();
        (0..2).for_each(|tag| sender.post_send_to(tag, b"unpolled", &to).unwrap());
        other.succeed::<2>();
        qp.into()
    };
    std::thread::sleep(BRIEFLY);
    qp
}

#[track_caller]
fn assert_all_four_return(cq: &mut Cq) {
    let all = results(cq, 4);
    let returned: Vec<_> = all.iter().map(|done| (done.tag(), done.buffer().is_some())).collect();
    assert_eq!(returned, [0, 1, 2, 3].map(|tag| (tag, true)));
}

#[test]
fn datagrams_pass_whatever_the_link_layer() {
    let mut rig = Rig::new();
    let port = rig.device.port_info(rig.device.port()).unwrap();
    let named = matches!(port.link_layer, LinkLayer::InfiniBand | LinkLayer::Ethernet);
    assert_eq!(named, facts().has_link_layer());

    let mut qp = rig.datagram(shallow());
    assert_eq!(qp.endpoint().to_string().parse::<Endpoint>().unwrap(), qp.endpoint());
    assert_full_lap(&mut rig, &mut qp);
}

#[test]
fn queue_pair_0_is_a_peer_only_on_efa() {
    let qp = Rig::new().datagram(shallow());
    let ours = qp.endpoint();
    let zero = Endpoint::new(TransportKind::Ud, 0, ours.psn()).unwrap();
    let zero = zero.with_gid(ours.gid(), ours.gid_type()).with_lid(ours.lid());
    let direct = qp.address_handle(&zero);
    assert_eq!(direct.is_ok(), is_efa(), "{direct:?}");
    if let Ok(handle) = direct {
        assert_eq!(handle.to_qp(0, ours.qkey()).unwrap().qp_num(), 0);
    }
}

#[test]
fn a_reply_handle_is_made_or_refused_by_name() {
    let mut rig = Rig::new();
    let mut a = rig.datagram(shallow());
    let mut b = rig.datagram(shallow());
    b.post_recv(1, rig.pd.alloc(8).unwrap()).unwrap();
    a.post_send_to(2, b"hello", &a.address_handle(&b.endpoint()).unwrap()).unwrap();
    let sender = rig.succeed::<2>()[0].sender().unwrap();
    assert_eq!(sender.qp_num(), a.qp_num());
    let reply = b.reply_handle(&sender).map(|handle| handle.qp_num()).map_err(|error| error.kind());
    assert_eq!(reply, if is_efa() { Err(ErrorKind::Unsupported) } else { Ok(a.qp_num()) });
}

#[test]
fn unsignaled_and_batched_sends_all_get_their_results() {
    let mut rig = Rig::new();
    let mut qp = rig.datagram(shallow());
    let itself = qp.address_handle(&qp.endpoint()).unwrap();
    qp.post(0, Request::send_to(b"x", &itself).unsignaled()).unwrap();
    let mut batch = qp.send_batch();
    (1..4).for_each(|tag| batch.push(tag, Request::send_to(b"x", &itself)).unwrap());
    batch.submit().unwrap();
    assert_eq!(rig.succeed::<4>().map(|done| done.tag()), [0, 1, 2, 3]);
}

/// After RESET, libefa writes outside its own table for each older completion that is polled.
#[test]
fn reset_with_unpolled_requests_harms_nothing() {
    let mut rig = Rig::new();
    for flushed in [true, false] {
        let qp: AnyQp<Ud> = match busy(&rig, flushed).into_reset() {
            Ok(qp) => {
                assert!(!is_efa(), "libefa was reset with completions in its CQ");
                qp.into()
            }
            Err(busy) => {
                assert_eq!((busy.kind(), busy.cause()), (ErrorKind::Busy, Cause::LibraryRefused));
                let AnyQp::Errored(mut qp) = busy.into_qp() else { panic!("it is not in ERR") };
                match qp.wait_flushed(&mut rig.cq, BRIEFLY) {
                    Ok(()) => qp.into(),
                    // Some cards flush only at the destroy, and the advice is then to make another.
                    Err(error) => {
                        assert_mentions(&error, &["Dropping"]);
                        drop(qp);
                        rig.init(shallow()).into()
                    }
                }
            }
        };
        assert_all_four_return(&mut rig.cq);
        let qp = qp.into_reset().unwrap().into_init().unwrap();
        assert_full_lap(&mut rig, &mut qp.into_rtr().unwrap().into_rts().unwrap());
    }
}

/// libefa fails a poll that meets a completion of a destroyed queue pair.
#[test]
fn dropping_a_busy_queue_pair_leaves_its_cq_whole() {
    let mut rig = Rig::new();
    for flushed in [true, false] {
        drop(busy(&rig, flushed));
        let mut successor = rig.datagram(shallow());
        assert_all_four_return(&mut rig.cq);
        assert_full_lap(&mut rig, &mut successor);
    }
}

/// libefa would write through a null pointer to arm such a CQ.
#[test]
fn a_cq_without_notifications_is_made_and_never_armed() {
    let _old_card = interpose::on_notifying_cq(|| Some(libc::EOPNOTSUPP));
    let _efa = interpose::on_device(|attr| attr.vendor_id = EFA_VENDOR);
    let (_spy, calls) = interpose::record();
    let mut rig = Rig::new();
    let mut qp = rig.datagram(shallow());
    qp.post_recv(1, rig.pd.alloc(8).unwrap()).unwrap();
    let ours = qp.endpoint();
    let start = std::time::Instant::now();
    let sender = std::thread::spawn(move || {
        let mut rig = Rig::new();
        let mut qp = rig.datagram(shallow());
        std::thread::sleep(BRIEFLY);
        qp.post_send_to(2, b"late", &qp.address_handle(&ours).unwrap()).unwrap();
        rig.succeed::<1>();
    });
    assert_eq!(bytes(&rig.next()), b"late");
    assert!(start.elapsed() < PATIENCE, "only the timeout woke the sleeper");
    sender.join().unwrap();
    assert!(!calls.borrow().contains(&"ibv_req_notify_cq"));
}

/// libefa has 16 bits for the length, and in rdma-core 44 this one would become 0.
#[test]
fn a_receive_of_64_kib_takes_a_datagram() {
    let mut rig = Rig::new();
    let mut qp = rig.datagram(shallow());
    qp.post_recv(1, rig.pd.alloc(1 << 16).unwrap()).unwrap();
    qp.post_send_to(2, b"fits", &qp.address_handle(&qp.endpoint()).unwrap()).unwrap();
    assert_eq!(bytes(&rig.succeed::<2>()[0]), b"fits");
}

#[test]
fn rc_is_made_or_its_stand_in_is_named() {
    let rig = Rig::new();
    let made = rig.pd.create_qp::<Rc>(&rig.cq, shallow());
    if is_efa() {
        assert_mentions(&made.unwrap_err(), &["EFA has no connected transport", "`Srd`"]);
    } else {
        assert_eq!(made.is_ok(), has(Need::Rc));
    }
}
