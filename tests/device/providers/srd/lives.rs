//! What was addressed to one life of a queue pair does not reach the next.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use qpair::*;

use super::{End, ends, ready};
use crate::support::*;

/// `sender` still has its handle for the life before `successor`.
#[track_caller]
fn assert_old_handle_misses(sender: &mut End, successor: &mut End) {
    // A card may give the old number to the successor, whatever this one did.
    let stale = sender.to_peer.to_qp(successor.qp.qp_num(), sender.to_peer.qkey()).unwrap();
    successor.qp.post_recv(7, successor.rig.pd.alloc(64).unwrap()).unwrap();
    sender.qp.post_send_to(0, b"late", &stale).unwrap();
    assert_eq!(status(&sender.rig.next()), Status::RemoteQpMissing);
    if has(Need::SrdWrite) {
        let target = successor.exposed(b"kept", Access::WRITE);
        let write = Request::write_to(sender.rig.buffer(b"late"), target.remote(), &stale);
        sender.qp.post(0, write).unwrap();
        assert_eq!(status(&sender.rig.next()), Status::RemoteQpMissing);
        assert_eq!(target.to_vec(), b"kept");
    }
    let current = sender.qp.address_handle(&successor.qp.endpoint()).unwrap();
    sender.qp.post_send_to(0, b"new", &current).unwrap();
    sender.rig.succeed::<1>();
    assert_eq!(bytes(&successor.rig.succeed::<1>()[0]), b"new");
}

#[test]
fn nothing_for_a_dropped_queue_pair_reaches_its_successor() {
    needs!(Srd);
    let [mut a, End { rig, qp, to_peer }] = ends();
    drop(qp);
    let qp = ready(&rig, QpConfig::default());
    assert_old_handle_misses(&mut a, &mut End { rig, qp, to_peer });
}

#[test]
fn nothing_for_a_recycled_queue_pair_reaches_its_next_life() {
    needs!(Srd);
    let [mut a, End { mut rig, qp, to_peer }] = ends();
    let mut field = AnyQp::from(qp);
    field.recycle([&mut rig.cq], PATIENCE).unwrap();
    let qp = field.downcast::<Init>().unwrap().into_rtr().unwrap().into_rts().unwrap();
    assert_old_handle_misses(&mut a, &mut End { rig, qp, to_peer });
}

/// Earlier releases gave every queue pair `QKey::DEFAULT`, as `Endpoint::new` still does.
#[test]
fn a_chosen_key_holds_and_a_peer_with_the_default_key_is_reached() {
    needs!(Srd);
    let [mut a, mut b] = ends();
    let qp = b.rig.pd.create_qp::<Srd>(&b.rig.cq, QpConfig::default()).unwrap();
    let qp = qp.into_init_with(Attrs::new().qkey(QKey::DEFAULT)).unwrap();
    b.qp = qp.into_rtr().unwrap().into_rts().unwrap();
    let real = b.qp.endpoint();
    let told = Endpoint::new(TransportKind::Srd, real.qp_num(), real.psn()).unwrap();
    a.to_peer = a.qp.address_handle(&told.with_gid(real.gid(), real.gid_type())).unwrap();
    a.assert_reaches(&mut b);
    b.assert_reaches(&mut a);
    assert_eq!(a.rig.datagram(QpConfig::default()).endpoint().qkey(), QKey::DEFAULT);
}

/// A supervisor forks each worker from the same state, its random keys included.
#[test]
fn workers_that_are_forked_in_turn_draw_different_numbers() {
    let _seeded = Psn::random();
    let draw_in_child = |_| {
        let (mut ours, mut theirs) = UnixStream::pair().unwrap();
        // SAFETY: the child takes no lock and allocates nothing before it exits.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::_exit(theirs.write_all(&Psn::random().get().to_ne_bytes()).is_err().into());
            }
            assert_eq!(libc::waitpid(child, std::ptr::null_mut(), 0), child);
        }
        drop(theirs);
        let mut drawn = [0; 4];
        ours.read_exact(&mut drawn).unwrap();
        drawn
    };
    assert!((0..3).map(draw_in_child).collect::<HashSet<_>>().len() > 1);
}
