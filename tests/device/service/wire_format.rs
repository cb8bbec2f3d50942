//! The stream's bytes, as `docs/stream.md` has them, against a peer that is written by hand.

use super::*;

async fn greeted_with(site: &Site, hello: &[u8]) -> (Result<Stream>, Plain) {
    site.greeted_with(hello, &without_rnr().message_size(64).recv_depth(4)).await
}

#[tokio::test]
async fn version_1_has_these_bytes() {
    needs!(Rc);
    let (stream, mut peer) = greeted_with(&Site::new(), HELLO).await;
    let mut stream = stream.unwrap();
    let data = pattern(5 * 64);
    assert_eq!(peer.receive().await, (None, HELLO.to_vec()));

    stream.write_all(&data).await.unwrap();
    for message in data.chunks(64).take(4) {
        assert_eq!(peer.receive().await, (Some(0x0100_0000), message.to_vec()));
    }
    assert_pending(peer.receive()).await;
    peer.qp.post(0, Request::send_with_imm((), 0x0200_0002)).unwrap();
    assert_eq!(peer.receive().await, (Some(0x0100_0000), data[256..].to_vec()));

    // One credit waits for data to ride on, and two go alone.
    let mut deliver = async |peer: &mut Plain| {
        peer.qp.post(0, Request::send_with_imm(b"ab", 0x0100_0000)).unwrap();
        assert_eq!(stream.read_u16().await.unwrap().to_be_bytes(), *b"ab");
    };
    deliver(&mut peer).await;
    deliver(&mut peer).await;
    assert_eq!(peer.receive().await, (Some(0x0200_0002), vec![]));
    deliver(&mut peer).await;
    stream.write_all(b"z").await.unwrap();
    assert_eq!(peer.receive().await, (Some(0x0100_0001), b"z".to_vec()));

    stream.shutdown().await.unwrap();
    assert_eq!(peer.receive().await, (Some(0x0300_0000), vec![]));
    peer.qp.post(0, Request::send_with_imm((), 0x0300_0004)).unwrap();
    assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn a_bad_hello_is_refused() {
    needs!(Rc);
    let site = Site::new();
    let with = |at: usize, byte: u8| {
        let mut hello = HELLO.to_vec();
        hello[at] = byte;
        hello
    };
    let malformed = [vec![], b"GET / HTTP/1.1\r\n".into(), HELLO[..15].into()];
    for hello in malformed.into_iter().chain([with(4, 0), with(11, 63), with(15, 0), with(12, 1)]) {
        let error = greeted_with(&site, &hello).await.0.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Malformed, "{hello:?}: {error}");
    }
    let newer = greeted_with(&site, &with(4, 2)).await.0.unwrap_err();
    assert_eq!(newer.kind(), ErrorKind::NewerVersion);
    // Huge claims cost us nothing, and what is reserved is ignored.
    greeted_with(&site, b"qpbs\x01abc\xff\xff\xff\xff\0\xff\xff\xffmore").await.0.unwrap();
}

#[tokio::test]
async fn a_peer_that_breaks_the_protocol_gets_an_error() {
    needs!(Rc);
    let site = Site::new();
    type Sent<'a> = (Option<u32>, &'a [u8]);
    let full: Sent = (Some(0x0100_0000), &[7; 64]);
    let end = (Some(0x0300_0000), &[][..]);
    let long = (full.0, &[7; 65][..]);
    let cases: [(&[Sent], &str); 11] = [
        (&[(None, b"x")], "no immediate data"),
        (&[(Some(0x0400_0000), b"")], "as kind 4"),
        (&[(Some(0x0100_0000), b"")], "0 bytes came as kind 1"),
        (&[(Some(0x0200_0002), b"x")], "1 bytes came as kind 2"),
        (&[(Some(0x0200_0001), b"")], "less than half a window"),
        (&[(Some(0x0200_0005), b"")], "more credits than were used"),
        (&[(Some(0x01ff_ffff), b"x")], "more credits than were used"),
        (&[full; 20], "without credit"),
        (&[end, full], "after its end"),
        (&[end, end], "after its end"),
        (&[long], "failed"),
    ];
    for (messages, why) in cases {
        let (stream, mut peer) = greeted_with(&site, HELLO).await;
        let mut stream = stream.unwrap();
        stream.write_all(b"uses one credit").await.unwrap();
        for &(imm, bytes) in messages {
            let bytes = peer.rig.buffer(bytes);
            let request = match imm {
                Some(imm) => Request::send_with_imm(bytes, imm),
                None => Request::send(bytes),
            };
            peer.qp.post(0, request).unwrap();
        }
        // It reads nothing meanwhile, so the peer earns no credit.
        let error = soon(stream.write_all(&[0; 10_000])).await.unwrap_err();
        assert_mentions(&error, &[why]);
        let mut kept = Vec::new();
        let has_ended = stream.read_to_end(&mut kept).await.is_ok();
        assert_eq!(
            (has_ended, kept.len()),
            (messages[0] == end, if messages[0] == full { 256 } else { 0 })
        );
        // The peer is disconnected.
        peer.socket.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(std::io::Read::read(&mut peer.socket, &mut [0]).unwrap(), 0);
    }
}
