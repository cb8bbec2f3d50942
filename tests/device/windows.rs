//! Lending a range, and taking it back.

use qpair::*;

use crate::ownership::{is_freed, watched};
use crate::support::*;

fn window_of(done: Completion) -> Window {
    let Memory::Window(window) = done.into_memory() else { panic!("a window was posted") };
    window
}

fn lend(rig: &mut Rig, qp: &mut Qp<Rts>, window: Window, range: Region<Exposed>) -> Window {
    qp.post(1, Request::bind(window, range, Access::WRITE)).unwrap();
    let [done] = rig.succeed();
    assert_eq!(done.kind(), RequestKind::Bind);
    window_of(done)
}

#[test]
fn a_loan_ends_with_either_invalidation_and_can_be_repeated() {
    needs!(Rc, Windows);
    let mut rig = Rig::new();
    let (mut server, mut client) = rig.pair();
    let store = rig.pd.expose(Allocation::new(64).unwrap(), Access::NONE).unwrap();
    let window = server.alloc_window().unwrap();
    assert_eq!(window.remote(), None);

    let mut window = lend(&mut rig, &mut server, window, store.slice(8..16).unwrap());
    let first = window.remote().unwrap();
    server.post_recv(1, ()).unwrap();
    client.post_write(2, b"one", first).unwrap();
    client.post(3, Request::send_with_invalidate((), first)).unwrap();
    let [receive, other, _] = rig.succeed();
    assert!(window.take_back(&other).is_none());
    assert_eq!(window.take_back(&receive).unwrap().to_vec()[..3], *b"one");

    let window = lend(&mut rig, &mut server, window, store.slice(32..40).unwrap());
    let second = window.remote().unwrap();
    assert_ne!(first.key(), second.key());
    client.post_write(1, b"two", second).unwrap();
    rig.succeed::<1>();
    server.post(1, Request::invalidate(window)).unwrap();
    let [done] = rig.succeed();
    let _unbound = window_of(done);

    client.post_write(1, b"late", second).unwrap();
    assert_eq!(status(&rig.next()), Status::RemoteAccess);
    assert_eq!(&store.deregister().unwrap()[32..36], b"two\0");
}

#[test]
fn misuse_is_refused_with_the_window() {
    needs!(Rc, Windows);
    let mut rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let (store, window) = (rig.exposed(64), a.alloc_window().unwrap());
    let refusal = |qp: &mut Qp<Rts>, request, reason| {
        let refused: Refused<Window> = qp.post::<Window>(0, request).unwrap_err();
        assert_eq!(*refused.reason(), reason);
        refused.into_inner()
    };
    let bind = |window, range| Request::bind(window, range, Access::READ);
    let window = refusal(&mut a, Request::invalidate(window), PostError::WindowNotBound);
    let window = refusal(&mut b, bind(window, store.clone()), PostError::ForeignWindow);
    let window = refusal(&mut a, bind(window, store.slice(..0).unwrap()), PostError::EmptyWindow);
    let window = refusal(&mut a, bind(window, Rig::new().exposed(8)), PostError::ForeignPd);
    let window = lend(&mut rig, &mut a, window, store.clone());
    let window = refusal(&mut a, bind(window, store.clone()), PostError::WindowBound);
    assert_eq!(*a.post_send(0, Memory::Window(window)).unwrap_err().reason(), PostError::NotData);
    store.deregister().unwrap();
}

#[test]
fn a_bound_window_keeps_its_memory_and_not_its_queue_pair() {
    needs!(Rc, Windows);
    let mut rig = Rig::new();
    let (mut a, _b) = rig.pair();
    let (memory, witness) = watched(64);
    let (range, window) = (rig.pd.expose(memory, Access::NONE).unwrap(), a.alloc_window().unwrap());
    let window = lend(&mut rig, &mut a, window, range);
    a.post_recv(5, ()).unwrap();
    drop(a);
    assert!(status(&rig.next()).is_flush() && !is_freed(&witness));
    drop(window);
    assert!(is_freed(&witness));
}

/// Otherwise the device could start the bind when the window's key is somebody else's.
#[test]
fn a_dropped_queue_pair_is_stopped_before_its_windows_are_freed() {
    needs!(Rc, Windows);
    let mut rig = Rig::new();
    let (mut a, _deaf) = rig.pair();
    let window = a.alloc_window().unwrap();
    a.post_send(1, ()).unwrap();
    a.post(2, Request::bind(window, rig.exposed(8), Access::WRITE)).unwrap();

    let is_stopped = std::rc::Rc::new(std::cell::Cell::new(false));
    let noted = is_stopped.clone();
    let _steps = interpose::on_modify(move |attr, mask, real| {
        noted.set(attr.qp_state == interpose::c::IBV_QPS_ERR);
        real(attr, mask)
    });
    let (freed, states) = std::sync::mpsc::channel();
    let _frees = interpose::on_call(move |name| {
        (name == "ibv_dealloc_mw").then(|| freed.send(is_stopped.get()));
        None
    });
    drop(a);
    assert_eq!(Vec::from_iter(states.try_iter()), [true]);
    assert!(rig.take::<2>().iter().all(|done| status(done).is_flush()));
}

#[test]
fn a_window_that_cannot_be_deallocated_leaks_what_it_lent() {
    needs!(Rc, Windows);
    let mut rig = Rig::new();
    let (mut a, _b) = rig.pair();
    let (memory, witness) = watched(64);
    let (range, window) = (rig.pd.expose(memory, Access::NONE).unwrap(), a.alloc_window().unwrap());
    let window = lend(&mut rig, &mut a, window, range);
    let fault = interpose::fail("ibv_dealloc_mw", libc::EBUSY);
    drop((window, fault));
    assert!(!is_freed(&witness));
}

/// The send is retried until its receive is posted.
#[test]
fn binds_and_invalidations_work_behind_a_send_that_is_retried() {
    needs!(Rc, Windows);
    let mut rig = Rig::new();
    let ((mut a, mut b), store) = (rig.pair(), rig.exposed(8));
    let bind = |window, at| Request::bind(window, store.slice(at..at + 4).unwrap(), Access::WRITE);
    let mut windows = [(); 2].map(|()| a.alloc_window().unwrap());
    for in_a_batch in [false, true] {
        let [first, second] = windows;
        if in_a_batch {
            let mut batch = a.send_batch();
            batch.push(1, Request::send(b"early")).unwrap();
            batch.push(2, bind(first, 0)).unwrap();
            batch.push(3, bind(second, 4)).unwrap();
            batch.submit().unwrap();
        } else {
            a.post_send(1, b"early").unwrap();
            a.post(2, bind(first, 0)).unwrap();
            a.post(3, bind(second, 4)).unwrap();
        }
        rig.assert_quiet();
        b.post_recv(0, rig.pd.alloc(8).unwrap()).unwrap();
        let [_, _, first, second] = rig.succeed();
        let bound = [first, second].map(window_of);
        store.store(0, 0).unwrap();
        b.post_write(1, b"lent", bound[0].remote().unwrap()).unwrap();
        b.post_write(2, b" out", bound[1].remote().unwrap()).unwrap();
        rig.succeed::<2>();
        assert_eq!(store.to_vec(), b"lent out");

        a.post_send(1, b"early").unwrap();
        bound.into_iter().for_each(|window| a.post(2, Request::invalidate(window)).unwrap());
        rig.assert_quiet();
        b.post_recv(0, rig.pd.alloc(8).unwrap()).unwrap();
        let [_, _, first, second] = rig.succeed();
        windows = [first, second].map(window_of);
    }
}

#[test]
fn binds_alone_fill_the_queue_and_need_nothing_of_the_peer() {
    needs!(Rc, Windows);
    let mut rig = Rig::new();
    let (mut a, b) = rig.pair_with::<Rc>(QpConfig::default().send_depth(4), QpConfig::default());
    drop(b);
    let store = rig.exposed(8);
    for tag in 0..4 {
        let window = a.alloc_window().unwrap();
        a.post(tag, Request::bind(window, store.clone(), Access::READ)).unwrap();
    }
    rig.succeed::<4>();
}

#[test]
fn a_bind_behind_a_send_asks_no_read_of_a_peer_that_allows_none() {
    needs!(Rc, Windows);
    let mut rig = Rig::new();
    let qp = rig.pd.create_qp::<Rc>(&rig.cq, QpConfig::default()).unwrap();
    let strict = qp.into_init_with(Attrs::new().access(Access::WRITE)).unwrap();
    let (mut a, mut b) = connect(rig.init(QpConfig::default()), strict);
    let window = a.alloc_window().unwrap();
    b.post_recv(1, ()).unwrap();
    a.post_send(2, ()).unwrap();
    a.post(3, Request::bind(window, rig.exposed(8), Access::READ)).unwrap();
    rig.succeed::<3>();
    rig.assert_delivers(&mut a, &mut b);
}

#[test]
fn an_owner_that_panics_at_the_invalidation_loses_no_result() {
    struct Panics(Vec<u8>);
    impl AsRef<[u8]> for Panics {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Panics {
        fn drop(&mut self) {
            panic!("in an owner's drop");
        }
    }
    needs!(Rc, Windows);
    let mut rig = Rig::new();
    let (mut a, mut b) =
        rig.pair_with::<Rc>(QpConfig::default().send_depth(4), QpConfig::default());
    let range = rig.pd.register_read_only_with(Panics(vec![0; 8]), MrConfig::default().lendable());
    let window = a.alloc_window().unwrap();
    a.post(1, Request::bind_any(window, range.unwrap(), Access::READ)).unwrap();
    a.post(2, Request::invalidate(window_of(rig.next()))).unwrap();
    assert_eq!(window_of(rig.next()).remote(), None);
    assert_eq!(a.pending_sends(), 0);
    (0..20).for_each(|_| rig.assert_delivers(&mut a, &mut b));
}
