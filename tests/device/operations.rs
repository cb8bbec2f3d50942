//! Each operation moves the right bytes.

use std::thread;

use qpair::*;

use crate::support::*;

fn config() -> QpConfig {
    QpConfig::default()
}

fn word(done: &Completion) -> u64 {
    u64::from_ne_bytes(bytes(done).try_into().unwrap())
}

#[test]
fn sends_and_writes_work_on_both_connected_transports() {
    fn check<T: Connected + Link>() {
        let mut rig = Rig::new();
        let (mut a, mut b) = rig.pair_with::<T>(config(), config());
        let (target, data) = (rig.exposed(20_000), pattern(10_000));
        b.post_recv(1, rig.pd.alloc(16_384).unwrap()).unwrap();
        b.post_recv(2, rig.buffer(b"untouched")).unwrap();
        a.post(3, Request::send_with_imm(rig.buffer(&data), 0x0102_0304)).unwrap();
        a.post_write(4, rig.buffer(&data), target.remote()).unwrap();
        a.post(
            5,
            Request::write_with_imm(rig.buffer(&data), target.remote().slice(10_000..).unwrap(), 9),
        )
        .unwrap();

        let [sent, written, rest @ ..] = rig.succeed::<5>();
        assert_eq!((bytes(&sent), sent.result().unwrap().imm()), (&data[..], Some(0x0102_0304)));
        assert_eq!((sent.kind(), sent.qp_num()), (RequestKind::Recv, b.qp_num()));
        let notice = written.result().unwrap();
        assert_eq!((notice.is_write(), notice.imm(), bytes(&written).len()), (true, Some(9), 0));
        assert_eq!(
            rest.map(|done| done.kind()),
            [RequestKind::Send, RequestKind::Write, RequestKind::Write]
        );
        assert_eq!(target.to_vec(), data.repeat(2));
    }
    for_each_transport!(check() of Rc, Uc);
}

#[test]
fn reads_and_atomics() {
    needs!(Rc, Atomics);
    let mut rig = Rig::new();
    let (mut a, _b) = rig.pair();
    let region = rig.exposed(4096);
    region.write(8, &pattern(3000)).unwrap();
    region.store(0, 40).unwrap();
    let (remote, old) = (region.remote(), || rig.pd.alloc(8).unwrap());
    a.post_read(1, rig.pd.alloc(3000).unwrap(), remote.slice(8..).unwrap()).unwrap();
    a.post(2, Request::fetch_add(old(), remote, 2)).unwrap();
    a.post(3, Request::compare_swap(old(), remote, 41, 1)).unwrap();
    a.post(4, Request::compare_swap(old(), remote, 42, 7).fenced()).unwrap();

    let [read, atomics @ ..] = rig.succeed::<4>();
    assert_eq!((read.kind(), bytes(&read)), (RequestKind::Read, &pattern(3000)[..]));
    assert_eq!(atomics.each_ref().map(word), [40, 42, 42]);
    assert_eq!(region.load(0).unwrap(), 7);
}

#[test]
fn inline_bytes_are_free_as_soon_as_the_post_returns() {
    needs!(Rc);
    let mut rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let mut text = pattern(64);
    a.post_send(2, &text[..]).unwrap();
    text.fill(0);
    b.post_recv(1, rig.pd.alloc(64).unwrap()).unwrap();
    let [received, sent] = rig.succeed();
    assert_eq!(received.into_checked_buffer().unwrap()[..], pattern(64));
    assert!(matches!(sent.into_memory(), Memory::None));
}

#[test]
fn empty_messages_have_no_list() {
    needs!(Rc);
    let mut rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let _irdma = interpose::on_post_send(|list| {
        assert!(list[0].sg_list.is_null() && list[0].num_sge == 0);
        interpose::Posting::Take
    });
    b.post_recv(1, ()).unwrap();
    b.post_recv(2, rig.buffer(b"old")).unwrap();
    b.post_recv(3, rig.buffer(b"old")).unwrap();
    a.post(4, Request::send_with_imm((), 5)).unwrap();
    a.post_send(5, rig.buffer(b"")).unwrap();
    a.post_send(6, b"").unwrap();
    let [first, second, third, ..] = rig.succeed::<6>();
    assert_eq!(
        (first.result().unwrap().imm(), bytes(&second), bytes(&third)),
        (Some(5), &b""[..], &b""[..])
    );
}

#[test]
fn lists_gather_and_scatter() {
    needs!(Rc);
    let mut rig = Rig::new();
    let (mut a, mut b) = rig.pair_with::<Rc>(config().max_send_sge(3), config().max_recv_sge(3));
    let mut body = Allocation::new(100).unwrap();
    body.copy_from_slice(&pattern(100));
    let (body, middle) = (rig.pd.register_read_only(body, Access::NONE).unwrap(), rig.exposed(10));
    b.post_recv(
        1,
        SgList::new()
            .with(rig.pd.alloc(4).unwrap())
            .with(middle.clone())
            .with(rig.pd.alloc(500).unwrap()),
    )
    .unwrap();
    a.post_send(
        2,
        SgList::new()
            .with(rig.buffer(b"head"))
            .with(rig.buffer(b""))
            .with(body.slice(50..).unwrap()),
    )
    .unwrap();

    let [received, _] = rig.succeed();
    assert_eq!(received.result().unwrap().byte_len(), 54);
    let Memory::List(list) = received.into_memory() else { panic!("a list was posted") };
    let [Memory::Buffer(head), _, Memory::Buffer(tail)] = &list[..] else { panic!("as posted") };
    assert_eq!(
        (&head[..], &middle.to_vec()[..], &tail[..]),
        (&b"head"[..], &body[50..60], &body[60..])
    );
}

#[test]
fn flags_reach_the_provider() {
    needs!(Rc);
    use interpose::c::*;
    let mut rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let _spy = interpose::on_post_send(|list| {
        assert_eq!(
            list[0].send_flags,
            IBV_SEND_FENCE | IBV_SEND_SOLICITED | IBV_SEND_SIGNALED | IBV_SEND_INLINE
        );
        interpose::Posting::Take
    });
    b.post_recv(1, rig.pd.alloc(8).unwrap()).unwrap();
    a.post(2, Request::send(b"x").fenced().solicited()).unwrap();
    rig.succeed::<2>();
}

#[test]
fn sends_and_receives_can_have_their_own_cqs() {
    fn check<T: Link>() {
        let mut rig = Rig::new();
        let mut receives = rig.device.create_cq(64).unwrap();
        let (mut a, mut b) =
            rig.pair_with::<T>(config().recv_cq(&receives), config().recv_cq(&receives));
        b.post_recv(1, rig.pd.alloc(8).unwrap()).unwrap();
        a.post(2, way(&a, &b).send(b"apart")).unwrap();
        assert_eq!((receives.wait(PATIENCE).unwrap().tag(), rig.next().tag()), (1, 2));
        rig.assert_quiet();
    }
    for_each_transport!(check() of Rc, Ud);
}

#[test]
fn one_thread_makes_queue_pairs_and_posts_while_another_polls() {
    fn check<T: Link>() {
        const PAIRS: u64 = 12;
        const MESSAGES: u64 = 100;
        let Rig { pd, mut cq, .. } = Rig::new();
        let (handle, pool) = (cq.handle(), pd.alloc_pool(64, 8).unwrap());
        let poster = thread::spawn(move || {
            for pair in 0..PAIRS {
                let make = || {
                    pd.create_qp::<T>(&handle, config().send_depth(8).recv_depth(8))
                        .unwrap()
                        .into_init()
                        .unwrap()
                };
                let (mut a, mut b) = connect(make(), make());
                let to = way(&a, &b);
                for tag in pair * MESSAGES..(pair + 1) * MESSAGES {
                    while a.pending_sends() == 8
                        || b.pending_receives() == 8
                        || pool.available() < 2
                    {
                        thread::yield_now();
                    }
                    let mut message = pool.take().unwrap();
                    message.set(&tag.to_ne_bytes()).unwrap();
                    b.post_recv(tag, pool.take().unwrap()).unwrap();
                    a.post(tag, to.send(message)).unwrap();
                }
                while a.pending_sends() + b.pending_receives() > 0 {
                    thread::yield_now();
                }
            }
        });
        let mut results = vec![0; (PAIRS * MESSAGES) as usize];
        for _ in 0..2 * PAIRS * MESSAGES {
            let done = cq.wait(PATIENCE).unwrap();
            done.result().unwrap();
            assert_eq!(word(&done), done.tag());
            results[done.tag() as usize] += 1;
        }
        poster.join().unwrap();
        assert!(results.iter().all(|&count| count == 2));
    }
    for_each_transport!(check() of Rc, Ud);
}

/// rxe adds up a receive's pieces in 32 bits, which would leave this one no room.
#[test]
fn a_receive_whose_pieces_add_up_to_4_gib_takes_a_message() {
    needs!(Rc);
    let mut rig = Rig::new();
    let pieces: u32 = if facts().device.max_sge >= 32 { 32 } else { 16 };
    let config = QpConfig::default().recv_depth(1).max_recv_sge(pieces);
    let (mut a, mut b) = rig.pair_with::<Rc>(QpConfig::default(), config);
    let region = rig.exposed((4 << 30) / pieces as usize);
    b.post_recv(1, (0..pieces).fold(SgList::new(), |list, _| list.with(region.clone()))).unwrap();
    a.post_send(2, b"small").unwrap();
    assert_eq!(rig.succeed::<2>()[0].result().unwrap().byte_len(), 5);
    assert_eq!(region.slice(..5).unwrap().to_vec(), b"small");
}

#[test]
fn a_list_that_has_received_nothing_comes_back_empty() {
    needs!(Rc);
    let mut rig = Rig::new();
    let mut qp = rig.init::<Rc>(QpConfig::default().max_recv_sge(2));
    qp.post_recv(0, SgList::new().with(rig.buffer(b"stale")).with(rig.buffer(b"bytes"))).unwrap();
    let _qp = qp.into_error().unwrap();
    let Memory::List(list) = rig.next().into_memory() else { panic!("a list was posted") };
    assert!(list.iter().all(|piece| matches!(piece, Memory::Buffer(it) if it.is_empty())));
}
