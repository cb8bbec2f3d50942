//! Connecting over a stream.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::os::unix::thread::JoinHandleExt;
use std::thread;
use std::time::{Duration, Instant};

use qpair::*;

use crate::support::*;

fn streams() -> (UnixStream, UnixStream) {
    let (a, b) = UnixStream::pair().unwrap();
    [&a, &b].iter().for_each(|stream| stream.set_read_timeout(Some(PATIENCE)).unwrap());
    (a, b)
}

#[test]
fn both_sides_can_send_at_once_and_the_stream_goes_on() {
    needs!(Rc);
    let mut rig = Rig::new();
    let a = rig.init::<Rc>(QpConfig::default());
    let b = rig.init::<Rc>(QpConfig::default());
    let (mut left, mut right) = streams();
    let other = thread::spawn(move || {
        let attrs = (Attrs::new().path_mtu(Mtu::B256), Attrs::new().sq_psn(Psn::new(5).unwrap()));
        let b = b.connect_with(&mut right, attrs.0, attrs.1).unwrap();
        right.write_all(b"after").unwrap();
        b
    });
    let mut a = a.connect(&mut left).unwrap();
    let mut b = other.join().unwrap();
    assert_eq!(a.info().mtu, Mtu::B256);
    rig.assert_delivers(&mut a, &mut b);
    rig.assert_delivers(&mut b, &mut a);
    assert_eq!(std::io::read_to_string(left).unwrap(), "after");
}

#[test]
fn datagram_queue_pairs_shake_hands_too() {
    let mut rig = Rig::new();
    let a = rig.init::<Ud>(QpConfig::default());
    let mut b = rig.init::<Ud>(QpConfig::default());
    b.post_recv(1, rig.pd.alloc(8).unwrap()).unwrap();
    let (left, right) = streams();
    let other = thread::spawn(move || b.connect(right).unwrap());
    let (mut a, to) = a.connect(left).unwrap();
    a.post_send_to(2, b"hello", &to).unwrap();
    assert_eq!(bytes(&rig.succeed::<2>()[0]), b"hello");
    other.join().unwrap();
}

#[test]
fn when_one_side_refuses_the_other_learns_why_and_both_can_try_again() {
    needs!(Rc);
    let mut rig = Rig::new();
    let a = rig.init::<Rc>(QpConfig::default());
    let b = rig.init::<Rc>(QpConfig::default());
    let (left, right) = streams();
    let other = thread::spawn(move || {
        let fault = interpose::fail("ibv_modify_qp", libc::ENETUNREACH);
        let failed = b.connect(&right).unwrap_err();
        drop(fault);
        assert_eq!(failed.kind(), ErrorKind::NoRoute);
        let AnyQp::Init(b) = failed.into_qp() else { panic!("it is still in INIT") };
        b.connect(&right).unwrap()
    });
    let failed = a.connect(&left).unwrap_err();
    assert_eq!((failed.cause(), failed.kind()), (Cause::Connection, ErrorKind::Rejected));
    assert_mentions(&failed, &["the peer refused", "ENETUNREACH"]);
    let mut a = failed.into_qp().into_reset().unwrap().into_init().unwrap().connect(&left).unwrap();
    rig.assert_delivers(&mut a, &mut other.join().unwrap());
}

#[test]
fn bad_bytes_get_a_quick_clear_error() {
    needs!(Rc);
    let rig = Rig::new();
    let mut newer = rig.init::<Rc>(QpConfig::default()).endpoint().to_bytes();
    newer[4] = 2;
    for (sent, close, kind, words) in [
        (b"G".to_vec(), false, ErrorKind::Malformed, "another protocol, which starts with"),
        (b"qphs\x02".to_vec(), false, ErrorKind::NewerVersion, "version 2"),
        (b"qphs\x01\x01\xff\xff".to_vec(), false, ErrorKind::Malformed, "over the limit"),
        (b"qphs\x01\x02".to_vec(), false, ErrorKind::Malformed, "in place of"),
        (b"qphs\x01\x01\x00\x3cqpep".to_vec(), true, ErrorKind::PeerVanished, "truncated"),
        (
            b"qphs\x01\x01\x00\x05qpep\x01qphs\x01\x02\0\0".to_vec(),
            false,
            ErrorKind::Malformed,
            "truncated",
        ),
        (
            [b"qphs\x01\x01\x00\x3c", &newer[..], b"qphs\x01\x02\0\0"].concat(),
            false,
            ErrorKind::NewerVersion,
            "Upgrade",
        ),
    ] {
        let (ours, mut theirs) = streams();
        let start = Instant::now();
        theirs.write_all(&sent).unwrap();
        if close {
            theirs.shutdown(Shutdown::Write).unwrap();
        }
        let failed = rig.init::<Rc>(QpConfig::default()).connect(&ours).unwrap_err();
        assert_eq!((failed.kind(), failed.state()), (kind, QpState::Init), "{failed}");
        assert!(start.elapsed() < PATIENCE / 2);
        assert_mentions(&failed, &[words]);

        let mut heard = [0; 2048];
        let len = theirs.read(&mut heard).unwrap();
        assert_mentions(&heard[..len].escape_ascii(), &[words]);
    }
}

#[test]
fn a_silent_tcp_peer_meets_the_deadline() {
    needs!(Rc);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let failed =
        Rig::new().init::<Rc>(QpConfig::default()).connect_tcp(&stream, BRIEFLY).unwrap_err();
    assert_eq!((failed.kind(), stream.read_timeout().unwrap()), (ErrorKind::TimedOut, None));
}

fn tcp_streams() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
}

#[test]
fn signals_do_not_stretch_a_deadline() {
    extern "C" fn ignore(_: libc::c_int) {}
    // SAFETY: the handler does nothing, and no other test uses this signal.
    unsafe { libc::signal(libc::SIGURG, ignore as extern "C" fn(_) as libc::sighandler_t) };
    let rig = Rig::new();
    let (tcp, _silent_tcp) = tcp_streams();
    let (unix, _silent_unix) = streams();
    let a = rig.init::<Ud>(QpConfig::default());
    let b = rig.init::<Ud>(QpConfig::default());
    let waiter = thread::spawn(move || {
        [a.connect_tcp(&tcp, BRIEFLY), b.connect(TimedStream::unix(&unix, BRIEFLY))]
            .map(|outcome| outcome.unwrap_err().kind())
    });
    let start = Instant::now();
    while !waiter.is_finished() {
        assert!(start.elapsed() < PATIENCE, "the signals keep it waiting");
        // SAFETY: the thread is not joined yet, so its id is valid.
        unsafe { libc::pthread_kill(waiter.as_pthread_t(), libc::SIGURG) };
        thread::sleep(Duration::from_millis(5));
    }
    assert_eq!(waiter.join().unwrap(), [ErrorKind::TimedOut; 2]);
}

#[test]
fn a_side_without_a_traffic_class_takes_its_peers() {
    needs!(Rc, Roce);
    let rig = Rig::new();
    let class_after = |qp: Qp<Init>, stream: TcpStream, chosen: Option<u8>| {
        let path = chosen.map(|class| PathOptions::default().traffic_class(class));
        let to_rtr = Attrs::new().path(path.unwrap_or_default());
        let (_spy, asked) = crate::addressing::record_path();
        qp.connect_tcp_with(&stream, PATIENCE, to_rtr, Attrs::new()).unwrap();
        asked.get().ah_attr.grh.traffic_class
    };
    for (theirs, expected) in [(None, 104), (Some(0), 0), (Some(8), 8)] {
        let a = rig.init(QpConfig::default());
        let b = rig.init(QpConfig::default());
        let (left, right) = tcp_streams();
        let other = thread::spawn(move || class_after(b, right, theirs));
        assert_eq!((class_after(a, left, Some(104)), other.join().unwrap()), (104, expected));
    }
}

#[test]
fn a_datagram_handshake_tells_the_peer_its_attributes() {
    let mut rig = Rig::new();
    let a = rig.init::<Ud>(QpConfig::default());
    let mut b = rig.init::<Ud>(QpConfig::default());
    b.post_recv(1, rig.pd.alloc(8).unwrap()).unwrap();
    let (left, right) = tcp_streams();
    let key = QKey::new(0x2222).unwrap();
    let other = thread::spawn(move || {
        let to_rts = Attrs::new().qkey(key);
        let path = PathOptions::default().traffic_class(104);
        b.connect_tcp_with(&right, PATIENCE, Attrs::new(), to_rts, path).unwrap()
    });
    let (mut a, to) = a.connect_tcp(&left, PATIENCE).unwrap();
    let (b, _) = other.join().unwrap();
    assert_eq!((to.qkey(), b.endpoint().qkey()), (key, key));
    a.post_send_to(2, b"hello", &to).unwrap();
    let [received, _] = rig.succeed();
    assert_eq!(bytes(&received), b"hello");
    if has(Need::Rxe) {
        assert_mentions(&format!("{:?}", received.sender()), &["traffic_class: 104"]);
    }
}

#[test]
fn a_stream_that_fails_keeps_its_errno() {
    let write_only = std::fs::File::options().write(true).open("/dev/null").unwrap();
    let failed = Rig::new().init::<Ud>(QpConfig::default()).connect(write_only).unwrap_err();
    assert_eq!(Error::from(failed).os_error(), Some(libc::EBADF));
}

/// Only a simulated card has a second device, and only on RoCE does that have the socket's address.
#[test]
fn a_peer_that_does_not_answer_points_to_the_device_of_the_socket() {
    needs!(Rc);
    let is_simulated = std::env::var_os("QPAIR_SIM_FABRIC").is_some();
    if is_simulated && std::env::var_os("QPAIR_SIM_DEVICES").is_none() {
        let settings = [("QPAIR_SIM_DEVICES", "2"), ("QPAIR_SIM_FABRIC", "")];
        return process::rerun(|test| test.envs(settings));
    }
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let owner = Device::open_with(&Selector::default().address([127, 0, 0, 1].into())).ok();
    let ours = Device::open(Device::names().unwrap().last().unwrap()).unwrap();
    let owner = owner.filter(|owner| owner.name() != ours.name());

    let peer = std::thread::spawn(move || {
        let qp = Rig::new().init::<Rc>(QpConfig::default());
        drop(qp.connect_tcp(&listener.accept().unwrap().0, PATIENCE).unwrap());
    });
    let mut rig = Rig::on(ours, 256);
    let hasty = Attrs::new().retry_count(RetryCount::new(0).unwrap());
    let qp = rig.init::<Rc>(QpConfig::default());
    let mut qp = qp.connect_tcp_with(&socket, PATIENCE, Attrs::new(), hasty).unwrap();
    peer.join().unwrap();
    qp.post_send(1, b"anybody?").unwrap();
    let error = rig.next().result().unwrap_err();
    match owner {
        Some(owner) => {
            assert_mentions(&error, &[&format!("127.0.0.1, which is on {} port 1", owner.name())]);
        }
        None => assert!(!error.to_string().contains("The socket"), "{error}"),
    }
}
