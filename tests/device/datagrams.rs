//! UD.

use qpair::*;

use crate::support::*;

fn config() -> QpConfig {
    QpConfig::default()
}

#[test]
fn the_routing_header_is_hidden_and_gives_the_way_back() {
    let (mut rig, mtu) = (Rig::new(), facts().mtu());
    let (mut client, mut server) = (rig.datagram(config()), rig.datagram(config()));
    server.post_recv(1, rig.pd.alloc(mtu).unwrap()).unwrap();
    let to = client.address_handle(&server.endpoint()).unwrap();
    client.post(2, Request::send_to_with_imm(rig.buffer(&pattern(mtu)), &to, 5)).unwrap();
    drop(to);

    let [request, sent] = rig.succeed();
    assert_eq!(bytes(&request), pattern(mtu));
    assert_eq!(
        (request.result().unwrap().byte_len(), request.result().unwrap().imm()),
        (mtu, Some(5))
    );
    let sender = request.sender().unwrap();
    assert_eq!((sender.qp_num(), sent.sender()), (client.qp_num(), None));
    if !has(Need::ReplyHandles) {
        return;
    }
    // Within an InfiniBand subnet, a datagram has no routing header.
    if facts().is_roce() {
        assert_eq!(sender.gid(), Some(client.endpoint().gid()));
    } else {
        assert_eq!((sender.gid(), sender.lid()), (None, facts().port.lid));
    }

    client.post_recv(3, rig.pd.alloc(4).unwrap()).unwrap();
    server.post_send_to(4, b"pong", &server.reply_handle(&sender).unwrap()).unwrap();
    assert_eq!(bytes(&rig.succeed::<2>()[0]), b"pong");
}

#[test]
fn empty_inline_and_gathered_datagrams_arrive_as_they_were_sent() {
    let mut rig = Rig::new();
    let (mut a, mut b) = rig.pair_with::<Ud>(config().max_send_sge(2), config());
    let (to, data) = (way(&a, &b), pattern(100));
    for len in [0, 1, a.info().max_inline as usize] {
        b.post_recv(1, rig.buffer(&[0; 100])).unwrap();
        a.post_send_to(2, &data[..len], &to).unwrap();
        assert_eq!(bytes(&rig.succeed::<2>()[0]), &data[..len]);
    }
    b.post_recv(1, rig.buffer(&[0; 100])).unwrap();
    let pieces = SgList::new().with(rig.buffer(&data[..30])).with(rig.buffer(&data[30..]));
    a.post_send_to(2, pieces, &to).unwrap();
    assert_eq!(bytes(&rig.succeed::<2>()[0]), data);
}

#[test]
fn a_datagram_that_finds_no_receive_is_sent_all_the_same_and_frees_its_slot() {
    let mut rig = Rig::new();
    let (mut a, deaf) = rig.pair_with::<Ud>(config().send_depth(3), config());
    let to = way(&a, &deaf);
    for _lap in 0..3 {
        (0..3).for_each(|tag| a.post_send_to(tag, b"lost", &to).unwrap());
        assert_eq!(*a.post_send_to(3, b"", &to).unwrap_err().reason(), PostError::QueueFull);
        a.wait_for_sends(&mut rig.cq, PATIENCE).unwrap();
        assert_eq!(rig.succeed::<3>().map(|done| done.tag()), [0, 1, 2]);
    }
}

#[test]
fn one_batch_reaches_several_peers() {
    let mut rig = Rig::new();
    let (mut sender, mut peers) =
        (rig.datagram(config()), [(); 4].map(|()| rig.datagram(config())));
    let handles = peers.each_ref().map(|peer| way(&sender, peer));
    let mut batch = sender.send_batch();
    for (peer, to) in peers.iter_mut().zip(&handles) {
        peer.post_recv(0, rig.pd.alloc(4).unwrap()).unwrap();
        batch.push(1, Request::send_to(rig.buffer(&peer.qp_num().to_ne_bytes()), to)).unwrap();
    }
    batch.submit().unwrap();
    for done in &rig.succeed::<8>()[..4] {
        assert_eq!(bytes(done), done.qp_num().to_ne_bytes());
    }
}

#[test]
fn each_receive_names_its_own_sender() {
    let mut rig = Rig::new();
    let mut server = rig.datagram(config().recv_depth(3));
    let mut clients = [(); 3].map(|()| rig.datagram(config()));
    for _lap in 0..3 {
        for client in &mut clients {
            server.post_recv(0, rig.pd.alloc(4).unwrap()).unwrap();
            let to = client.address_handle(&server.endpoint()).unwrap();
            client.post_send_to(1, &client.qp_num().to_ne_bytes(), &to).unwrap();
        }
        for done in &rig.succeed::<6>()[..3] {
            assert_eq!(bytes(done), done.sender().unwrap().qp_num().to_ne_bytes());
        }
    }
}

#[test]
fn datagrams_carry_the_peers_qkey() {
    let mut rig = Rig::new();
    let (mut client, mut server) = (rig.datagram(config()), rig.datagram(config()));
    let stale = client.address_handle(&server.endpoint()).unwrap();
    let key = QKey::new(0x2222).unwrap();
    server.reconfigure(Attrs::new().qkey(key)).unwrap();
    assert_eq!(server.endpoint().qkey(), key);

    server.post_recv(1, rig.pd.alloc(8).unwrap()).unwrap();
    client.post_send_to(2, b"dropped", &stale).unwrap();
    client.post_send_to(3, b"taken", &stale.to_qp(server.qp_num(), key).unwrap()).unwrap();
    assert_eq!(bytes(&rig.succeed::<3>()[0]), b"taken");
}

#[test]
fn a_send_keeps_its_address_handle() {
    let mut rig = Rig::new();
    let mut qp = rig.datagram(config());
    let (_spy, calls) = interpose::record();
    qp.post_send_to(1, b"x", &qp.address_handle(&qp.endpoint()).unwrap()).unwrap();
    assert!(!calls.borrow().contains(&"ibv_destroy_ah"));
    rig.succeed::<1>();
    assert!(calls.borrow().contains(&"ibv_destroy_ah"));
}

#[test]
fn a_queue_pair_leaves_its_groups_before_it_is_destroyed() {
    needs!(Multicast);
    let rig = Rig::new();
    let mut qp = rig.datagram(config());
    let (group, lid) = if facts().is_roce() { ("239.7.7.7", 0) } else { ("ff12::7", 0xc007) };
    let group: Gid = group.parse().unwrap();
    assert_mentions(
        &qp.attach_multicast(qp.endpoint().gid(), 0).unwrap_err(),
        &["no multicast GID"],
    );
    assert_mentions(&qp.detach_multicast(group, lid).unwrap_err(), &["not attached"]);
    let full = interpose::fail("ibv_attach_mcast", libc::ENOMEM);
    assert_mentions(&qp.attach_multicast(group, lid).unwrap_err(), &["max_mcast_qp_attach"]);
    drop(full);
    qp.attach_multicast(group, lid).unwrap();
    qp.detach_multicast(group, lid).unwrap();
    qp.attach_multicast(group, lid).unwrap();

    let (_spy, calls) = interpose::record();
    drop(qp);
    assert_eq!(calls.borrow()[..2], ["ibv_detach_mcast", "ibv_destroy_qp"]);
}

#[test]
fn an_answer_has_the_traffic_class_of_its_question() {
    needs!(Rxe);
    let mut rig = Rig::new();
    let (mut client, mut server) = (rig.datagram(config()), rig.datagram(config()));
    client.post_recv(1, rig.pd.alloc(8).unwrap()).unwrap();
    server.post_recv(1, rig.pd.alloc(8).unwrap()).unwrap();
    // The lowest bit is one of ECN's, which are not the sender's to echo.
    let path = PathOptions::default().traffic_class(105);
    let to = client.address_handle_with(&server.endpoint(), path).unwrap();
    client.post_send_to(2, b"ping", &to).unwrap();
    let back = server.reply_handle(&rig.succeed::<2>()[0].sender().unwrap()).unwrap();
    server.post_send_to(2, b"pong", &back).unwrap();
    assert_mentions(&format!("{:?}", rig.succeed::<2>()[0].sender()), &["traffic_class: 104"]);
}

#[test]
fn datagrams_that_wait_together_keep_their_own_senders() {
    needs!(ReplyHandles);
    let mut near = Rig::new();
    let mut far = Rig::new();
    let mut client = near.datagram(config());
    let mut server = far.datagram(config());
    let classes = [8, 40, 104];
    for class in classes {
        server.post_recv(0, ()).unwrap();
        let path = PathOptions::default().traffic_class(class).service_level(class / 8);
        let to = client.address_handle_with(&server.endpoint(), path).unwrap();
        client.post_send_to(0, (), &to).unwrap();
        near.succeed::<1>();
    }
    for (class, done) in classes.into_iter().zip(far.succeed::<3>()) {
        let sender = done.sender().unwrap();
        if facts().is_roce() {
            assert_mentions(&format!("{sender:?}"), &[&format!("traffic_class: {class} ")]);
        } else {
            assert_eq!(sender.lid(), facts().port.lid);
            assert_mentions(&format!("{sender:?}"), &[&format!("service_level: {},", class / 8)]);
        }
    }
}

#[test]
fn a_receive_of_4096_bytes_takes_any_datagram_and_a_shorter_one_gets_that_advice() {
    let (mut rig, longest) = (Rig::new(), pattern(facts().mtu().min(4096)));
    let (mut a, mut b) = rig.pair_with::<Ud>(config(), config());
    b.post_recv(1, rig.pd.alloc(4096).unwrap()).unwrap();
    a.post_send_to(2, rig.buffer(&longest), &way(&a, &b)).unwrap();
    assert_eq!(bytes(&rig.succeed::<2>()[0]), longest);

    b.post_recv(1, rig.pd.alloc(8).unwrap()).unwrap();
    a.post_send_to(2, rig.buffer(&longest), &way(&a, &b)).unwrap();
    // Some drivers drop the datagram and keep the receive; the others fail the receive.
    let results = std::iter::from_fn(|| rig.cq.wait(BRIEFLY).ok());
    for received in results.filter(|done| done.tag() == 1) {
        assert_mentions(&received.result().unwrap_err(), &["On UD", "4096 bytes"]);
    }
}
