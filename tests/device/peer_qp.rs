//! One code path for RC and SRD. No test here names the transport that it runs on.

use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::thread;

use qpair::*;

use crate::support::*;

struct End {
    rig: Rig,
    qp: PeerQp,
}

/// Whether this build has the device's reliable transport.
fn has_transport() -> bool {
    (cfg!(feature = "efa") && facts().srd.is_some()) || runs_with(&[Need::Rc])
}

fn can(operation: Need) -> bool {
    facts().srd.is_none() || has(operation)
}

fn setup(rig: &Rig) -> PeerSetup {
    rig.pd.create_peer_qp(&rig.cq, QpConfig::default()).unwrap()
}

fn ends_with(options: impl Fn(PeerSetup) -> PeerSetup) -> [End; 2] {
    let both = [Rig::new(), Rig::new()].map(|rig| (options(setup(&rig)), rig));
    let mut peers = both.each_ref().map(|(setup, _)| setup.endpoint()).into_iter().rev();
    both.map(|(setup, rig)| End { qp: setup.connect_to(&peers.next().unwrap()).unwrap(), rig })
}

impl End {
    fn exposed(&self, bytes: &[u8], access: Access) -> Region<Exposed> {
        let region = self.rig.pd.expose(Allocation::new(bytes.len()).unwrap(), access).unwrap();
        region.write(0, bytes).unwrap();
        region
    }

    fn next_imm(&mut self) -> Option<u32> {
        self.rig.next().result().unwrap().imm()
    }
}

#[test]
fn both_handshakes_connect_and_the_first_message_finds_its_receive() {
    if !has_transport() {
        return;
    }
    fn greet(connect: impl FnOnce(PeerSetup) -> Result<PeerQp>) {
        let mut rig = Rig::new();
        let mut setup = setup(&rig);
        setup.post_recv(1, rig.pd.alloc(8).unwrap()).unwrap();
        let mut qp = connect(setup).unwrap();
        assert_eq!(qp.transport() == TransportKind::Rc, facts().rc);
        assert_eq!(qp.as_rc().is_some(), facts().rc);
        qp.post_send_with_imm(2, b"hello", 9).unwrap();
        let [received, _] = rig.succeed();
        assert_eq!((bytes(&received), received.result().unwrap().imm()), (&b"hello"[..], Some(9)));
    }
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    thread::scope(|scope| {
        for stream in [client, listener.accept().unwrap().0] {
            scope.spawn(move || greet(|setup| setup.connect_tcp(&stream, PATIENCE)));
        }
    });
    thread::scope(|scope| {
        for stream in <[_; 2]>::from(UnixStream::pair().unwrap()) {
            scope.spawn(move || greet(|setup| setup.connect(TimedStream::unix(&stream, PATIENCE))));
        }
    });
}

#[test]
fn writes_and_page_lists_land_before_their_immediates() {
    if !has_transport() || !can(Need::SrdWrite) {
        return;
    }
    let [mut a, mut b] = ends_with(|setup| setup);
    assert!(a.qp.rdma_operations().contains(Access::WRITE));
    let source = a.exposed(b"abcdef", Access::NONE);
    let target = b.exposed(b"......", Access::WRITE);
    let at = |offset: u64| target.remote().slice(offset..).unwrap();
    (0..2).for_each(|tag| b.qp.post_recv(tag, ()).unwrap());

    a.qp.post_write(1, a.rig.buffer(b"1"), at(0)).unwrap();
    a.qp.write_pages(2, source.clone(), at(0), &[Page::new(5, 1, 1)]).unwrap();
    a.qp.post_write_with_imm(3, a.rig.buffer(b"3"), at(2), 33).unwrap();
    a.qp.wait_for_sends(&mut a.rig.cq, PATIENCE).unwrap();
    assert_eq!((a.qp.pending_sends(), b.next_imm()), (0, Some(33)));
    let pages = [Page::new(0, 5, 1), Page::new(2, 3, 2)];
    a.qp.write_pages_with_imm(4, source.into_opaque(), at(0), &pages, 44).unwrap();
    a.rig.succeed::<4>();
    assert_eq!((b.next_imm(), target.to_vec()), (Some(44), b"1f3cda".to_vec()));
}

#[test]
fn an_immediate_on_each_page_lets_the_peer_count_them() {
    if !has_transport() || !can(Need::SrdWrite) {
        return;
    }
    let [mut a, mut b] = ends_with(|setup| setup);
    let source = a.exposed(b"abcdef", Access::NONE);
    let target = b.exposed(b"......", Access::WRITE);
    let pages = [Page::new(0, 5, 1), Page::new(1, 3, 2), Page::new(3, 0, 3)];
    (0..4).for_each(|tag| b.qp.post_recv(tag, ()).unwrap());
    a.qp.write_pages_with_imm_on_each(1, source.clone(), target.remote(), &pages, 7).unwrap();
    // No page waits for the sender's poll. Each tells its own length.
    let mut told = b.rig.succeed::<3>().map(|done| done.result().unwrap());
    told.sort_by_key(Success::byte_len);
    assert_eq!(told.map(|page| (page.byte_len(), page.imm())), [1, 2, 3].map(|len| (len, Some(7))));
    assert_eq!(target.to_vec(), b"defbca");

    a.qp.write_pages_with_imm_on_each(2, source, target.remote(), &[], 8).unwrap();
    assert_eq!(a.rig.succeed::<2>().map(|done| done.tag()), [1, 2]);
    b.rig.assert_quiet();
}

#[test]
fn reads_and_lists_of_reads_bring_the_peers_bytes() {
    if !has_transport() || !can(Need::SrdRead) {
        return;
    }
    let [mut a, b] = ends_with(|setup| setup);
    let source = b.exposed(b"abcdef", Access::READ);
    let target = a.exposed(b"....", Access::NONE);
    a.qp.post_read(1, target.slice(..1).unwrap(), source.remote()).unwrap();
    let pages = [Page::new(1, 5, 1), Page::new(2, 2, 2)];
    a.qp.read_pages(2, target.clone(), source.remote(), &pages).unwrap();
    a.rig.succeed::<2>();
    assert_eq!(target.to_vec(), b"afcd");
}

#[test]
fn a_peer_without_receives_costs_no_more_than_the_stall_limit() {
    if !has_transport() {
        return;
    }
    let retries = RnrRetry::new(2).unwrap();
    let [mut a, _b] = ends_with(|setup| setup.stall_limit(retries, RnrTimer::new(1).unwrap()));
    a.qp.post_send(0, b"anyone?").unwrap();
    assert_eq!(status(&a.rig.next()), Status::RnrRetryExceeded);
}

/// The way to stop at once in `docs/gpu.md`, which must work on a card that does not flush in ERR.
#[test]
fn dropping_it_gives_back_the_lists_that_a_stalled_peer_holds_up() {
    if !has_transport() || !can(Need::SrdWrite) {
        return;
    }
    let [mut a, b] = ends_with(|setup| setup);
    let source = a.exposed(b"abcd", Access::NONE);
    let target = b.exposed(b"....", Access::WRITE);
    let pages = [Page::new(0, 0, 2), Page::new(2, 2, 2)];
    for tag in 0..3 {
        a.qp.write_pages_with_imm(tag, source.clone(), target.remote(), &pages, 0).unwrap();
    }
    a.rig.assert_quiet();
    drop(a.qp);
    assert!(a.rig.take::<3>().into_iter().all(|done| done.result().is_err()));
    source.deregister_within(PATIENCE).unwrap();
}

#[test]
fn a_peer_of_another_transport_is_refused_and_the_receives_come_back() {
    if !has_transport() {
        return;
    }
    let mut rig = Rig::new();
    let mut setup = setup(&rig);
    setup.post_recv(5, rig.pd.alloc(8).unwrap()).unwrap();
    let error = setup.connect_to(&rig.datagram(QpConfig::default()).endpoint()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::IncompatiblePeer, "{error}");
    assert!(rig.next().buffer().is_some());
}

#[test]
fn code_that_is_generic_over_connectionless_transports_reaches_rts() {
    fn sends_to_itself<T: Connectionless>() {
        let mut rig = Rig::new();
        let mut qp = rig.init::<T>(QpConfig::default()).into_rtr().unwrap().into_rts().unwrap();
        qp.post_recv(1, rig.pd.alloc(8).unwrap()).unwrap();
        qp.post_send_to(2, b"any", &qp.address_handle(&qp.endpoint()).unwrap()).unwrap();
        assert_eq!(bytes(&rig.succeed::<2>()[0]), b"any");
    }
    sends_to_itself::<Ud>();
    #[cfg(feature = "efa")]
    if has(Need::Srd) {
        sends_to_itself::<Srd>();
    }
}
