//! Page lists on SRD, whose pages complete in any order.

use qpair::*;

use super::{End, ends, ends_with};
use crate::support::*;

const PAGE: usize = 64;

/// Page `n` of the region goes with the `n`th from the end of the remote slice.
fn reversed(count: usize, len: usize) -> Vec<Page> {
    (0..count).map(|n| Page::new(n * len, ((count - 1 - n) * len) as u64, len)).collect()
}

fn reversed_bytes(bytes: &[u8], len: usize) -> Vec<u8> {
    bytes.chunks(len).rev().flatten().copied().collect()
}

#[test]
fn every_page_has_landed_when_its_list_completes() {
    needs!(SrdRead);
    const PAGES: usize = 3000;
    let [mut a, b] = ends_with(QpConfig::default().send_depth(100));
    let data = pattern(PAGES * PAGE);
    let pages = reversed(PAGES, PAGE);
    let theirs = b.exposed(&reversed_bytes(&data, PAGE), Access::READ);
    let ours = a.exposed(&vec![0; data.len()], Access::NONE);
    let lists: Vec<&[Page]> = pages.chunks(30).collect();

    let mut posted = 0;
    let mut done = Vec::new();
    while done.len() < lists.len() {
        while let Some(pages) = lists.get(posted) {
            let list = PageList::read_from(ours.clone(), theirs.remote(), pages, &a.to_peer);
            match a.qp.post_pages(posted as u64, list) {
                Ok(()) => posted += 1,
                Err(full) if *full.reason() == PostError::QueueFull => break,
                Err(refused) => panic!("{refused}"),
            }
        }
        let [result] = a.rig.succeed();
        let start = result.tag() as usize * 30 * PAGE;
        let mut landed = [0; 30 * PAGE];
        ours.read(start, &mut landed).unwrap();
        assert!(landed == data[start..][..30 * PAGE], "{result:?} came before its pages");
        done.push(result.tag());
    }
    done.sort();
    assert!(done.into_iter().eq(0..lists.len() as u64));
    assert_eq!(a.qp.pending_sends(), 0);
}

#[test]
fn the_immediate_comes_after_every_page_while_another_thread_polls() {
    needs!(SrdWrite);
    const LISTS: usize = 300;
    const PAGES: usize = 12;
    let [End { rig, mut qp, to_peer }, mut b] = ends_with(QpConfig::default().recv_depth(300));
    let data = pattern(LISTS * PAGES * PAGE);
    let mut cq = rig.cq;
    let ours = rig.pd.expose(Allocation::new(data.len()).unwrap(), Access::NONE).unwrap();
    ours.write(0, &data).unwrap();
    let theirs = b.exposed(&vec![0; data.len()], Access::WRITE);
    let remote = theirs.remote();
    let pages = reversed(LISTS * PAGES, PAGE);
    (0..LISTS).for_each(|_| b.qp.post_recv(0, ()).unwrap());

    std::thread::scope(|threads| {
        threads.spawn(|| (0..LISTS).for_each(|_| _ = cq.wait(PATIENCE).unwrap().result().unwrap()));
        threads.spawn(|| {
            for (imm, pages) in (0..).zip(pages.chunks(PAGES)) {
                let list =
                    || PageList::write_to_with_imm(ours.clone(), remote, pages, &to_peer, imm);
                let start = std::time::Instant::now();
                while let Err(full) = qp.post_pages(0, list()) {
                    assert!(*full.reason() == PostError::QueueFull && start.elapsed() < PATIENCE);
                    // A query must be kept apart from the poller's posts.
                    assert_eq!(qp.query_state().unwrap(), QpState::Rts);
                    std::thread::yield_now();
                }
            }
        });
        let mut told: Vec<usize> = Vec::new();
        for _ in 0..LISTS {
            let arrival = b.rig.next().result().unwrap();
            let list = arrival.imm().unwrap() as usize;
            let mut landed = [0; PAGE];
            for page in &pages[list * PAGES..][..PAGES] {
                theirs.read(page.remote_offset() as usize, &mut landed).unwrap();
                assert!(landed == data[page.local_offset()..][..PAGE], "{page:?} is late");
            }
            told.push(list);
        }
        told.sort();
        assert!(told.into_iter().eq(0..LISTS));
    });
}

#[test]
fn lists_of_any_length_announce_themselves_once() {
    needs!(SrdWrite);
    // Longer than any send.
    const LEN: usize = 16384;
    let [mut a, mut b] = ends();
    for count in [0, 1, 2, 32] {
        let data = pattern(32 * LEN);
        let ours = a.exposed(&data, Access::NONE);
        let theirs = b.exposed(&vec![0; data.len()], Access::WRITE);
        let remote = theirs.remote();
        let pages = reversed(count, LEN);
        b.qp.post_recv(0, ()).unwrap();
        a.qp.post_pages(1, PageList::write_to_with_imm(ours, remote, &pages, &a.to_peer, 7))
            .unwrap();
        let [written] = a.rig.succeed();
        assert_eq!((written.tag(), written.kind()), (1, RequestKind::Write));
        assert!(matches!(written.into_memory(), Memory::Exposed(_)));

        let arrival = b.rig.next().result().unwrap();
        assert_eq!((arrival.imm(), arrival.byte_len()), (Some(7), count.min(1) * LEN));
        assert!(theirs.to_vec()[..count * LEN] == reversed_bytes(&data[..count * LEN], LEN));
    }
}

#[test]
fn a_list_that_fails_or_is_stopped_tells_the_peer_nothing() {
    needs!(SrdWrite);
    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Fate {
        BadPage,
        Stopped,
        Dropped,
    }
    for fate in [Fate::BadPage, Fate::Stopped, Fate::Dropped] {
        let [mut a, mut b] = ends();
        let ours = a.exposed(b"abcd1234", Access::NONE);
        let theirs = b.exposed(b"--------", Access::WRITE);
        let real = theirs.remote();
        let stretched = RemoteSlice::new(real.address(), 16, real.key(), Access::WRITE).unwrap();
        let second = if fate == Fate::BadPage { 8 } else { 2 };
        let pages = [Page::new(0, 0, 2), Page::new(2, second, 2), Page::new(4, 4, 4)];
        b.qp.post_recv(0, ()).unwrap();
        let list = PageList::write_to_with_imm(ours.clone(), stretched, &pages, &a.to_peer, 7);
        a.qp.post_pages(1, list).unwrap();

        // Nobody polls yet, so the last page is still held back.
        let landed = if fate == Fate::BadPage { b"ab------" } else { b"abcd----" };
        process::eventually(|| (theirs.to_vec() == landed).then_some(()).ok_or("not yet".into()));
        if fate == Fate::Stopped {
            a.qp.fail().unwrap();
        }
        let _kept = (fate != Fate::Dropped).then_some(a.qp);
        let error = a.rig.next().result().unwrap_err();
        let expected = match fate {
            Fate::BadPage => (Status::RemoteAccess, 1),
            _ => (Status::FlushRequested, 2),
        };
        assert_eq!((error.status(), error.pages_done()), expected, "{fate:?}");
        b.rig.assert_quiet();
        assert_eq!(theirs.to_vec(), landed);
        ours.deregister().unwrap();
    }
}

#[test]
fn a_list_that_the_provider_refuses_leaves_nothing_behind() {
    needs!(SrdWrite);
    let [mut a, b] = ends();
    let ours = a.exposed(&[0; 64], Access::NONE);
    let theirs = b.exposed(&[0; 64], Access::WRITE);
    a.qp.fail().unwrap();
    let pages = reversed(4, 16);
    let list = PageList::write_to_with_imm(ours, theirs.remote(), &pages, &a.to_peer, 7);
    let refused = a.qp.post_pages(1, list).unwrap_err();
    assert_eq!((*refused.reason(), a.qp.pending_sends()), (PostError::Driver(libc::EINVAL), 0));
    refused.into_inner().deregister().unwrap();
}

#[test]
fn short_and_empty_lists_have_one_result_each() {
    needs!(SrdRead);
    let [mut a, b] = ends();
    let ours = a.exposed(&[0; 8], Access::NONE);
    let theirs = b.exposed(b"abcdefgh", Access::READ);
    let empty = Page::new(8, 8, 0);
    let byte = Page::new(1, 7, 1);
    for (tag, pages) in (0..).zip([&[][..], &[empty], &[byte], &[empty, byte, empty]]) {
        let list = PageList::read_from(ours.clone(), theirs.remote(), pages, &a.to_peer);
        a.qp.post_pages(tag, list).unwrap();
    }
    assert_eq!(a.rig.succeed::<4>().map(|done| done.tag()), [0, 1, 2, 3]);
    a.rig.assert_quiet();
    assert_eq!(ours.to_vec(), b"\0h\0\0\0\0\0\0");
}

#[test]
fn a_failed_list_counts_the_pages_before_its_first_failure() {
    needs!(SrdRead);
    let [mut a, mut b] = ends();
    let data = pattern(32 * PAGE);
    let theirs = b.exposed(&data, Access::READ);
    // It claims more than the peer has, so only the peer can refuse a page.
    let real = theirs.remote();
    let len = data.len() as u64;
    let stretched = RemoteSlice::new(real.address(), 2 * len, real.key(), Access::READ).unwrap();
    for first_bad in [0, 1, 17, 31] {
        let ours = a.exposed(&vec![0; data.len()], Access::NONE);
        let page = |n: usize| {
            let is_bad = n == first_bad || n == first_bad + 5;
            Page::new(n * PAGE, (n * PAGE) as u64 + if is_bad { len } else { 0 }, PAGE)
        };
        let pages: Vec<Page> = (0..32).map(page).collect();
        let list = PageList::read_from(ours.clone(), stretched, &pages, &a.to_peer);
        a.qp.post_pages(0, list).unwrap();
        let error = a.rig.next().result().unwrap_err();
        assert_eq!((error.pages_done(), error.status().is_flush()), (first_bad, false));
        assert!(ours.to_vec()[..first_bad * PAGE] == data[..first_bad * PAGE]);
        assert_eq!(a.qp.pending_sends(), 0);
    }
    a.assert_reaches(&mut b);
}

#[test]
fn a_list_that_cannot_work_is_refused_whole() {
    needs!(Srd);
    let [mut a, b] = ends();
    let ours = a.exposed(&[0; 64], Access::NONE);
    let remote = RemoteSlice::new(0x1000, 64, 0xbad, Access::READ | Access::WRITE).unwrap();
    let mut refusal = |list| *a.qp.post_pages(0, list).unwrap_err().reason();
    let fine = [Page::new(0, 0, 1); 33];
    let outside = [Page::new(0, 0, 1), Page::new(0, 64, 1)];
    let read = |pages, from| PageList::read_from(ours.clone(), remote, pages, from);
    if facts().srd_reads() {
        assert!(matches!(refusal(read(&fine, &a.to_peer)), PostError::TooManyPages { .. }));
        let reason = refusal(read(&outside, &a.to_peer));
        assert!(matches!(reason, PostError::PageOutOfBounds { index: 1, .. }), "{reason}");
        assert_eq!(refusal(read(&fine[..1], &b.to_peer)), PostError::ForeignPd);
    } else {
        assert_mentions(&refusal(read(&fine[..1], &a.to_peer)), &["no RDMA read"]);
    }
    if !facts().srd_writes() {
        let write = PageList::write_to(ours.clone(), remote, &fine[..1], &a.to_peer);
        assert_mentions(&refusal(write), &["no RDMA write"]);
    }
    assert_eq!(a.qp.pending_sends(), 0);
}

#[test]
fn a_cancelled_list_comes_back_once() {
    needs!(SrdRead);
    let [End { mut rig, mut qp, .. }, _b] = ends();
    let ours = rig.pd.expose(Allocation::new(32 * PAGE).unwrap(), Access::NONE).unwrap();
    let remote = RemoteSlice::new(0x1000, 1 << 20, 0xbad, Access::READ).unwrap();
    let to = qp.address_handle(&qp.endpoint()).unwrap();
    let pages = reversed(32, PAGE);
    qp.post_pages(5, PageList::read_from(ours.clone(), remote, &pages, &to)).unwrap();
    // Some of its pages may have failed by now, and the others are flushed or discarded.
    drop((qp, to));
    let done = rig.next();
    assert_eq!((done.tag(), done.result().unwrap_err().pages_done()), (5, 0));
    drop(done);
    rig.assert_quiet();
    ours.deregister().unwrap();
}

#[test]
fn lists_that_wait_for_a_peers_receives_keep_one_place_each() {
    needs!(SrdWrite);
    const DEPTH: usize = 16;
    let [mut a, stalled] = ends_with(QpConfig::default().send_depth(DEPTH as u32));
    let [_, mut other] = ends();
    other.to_peer = other.qp.address_handle(&a.qp.endpoint()).unwrap();
    let to_other = a.qp.address_handle(&other.qp.endpoint()).unwrap();
    let ours = a.exposed(&pattern(DEPTH * PAGE), Access::NONE);
    let [theirs, others] =
        [&stalled, &other].map(|end| end.exposed(&[0; DEPTH * PAGE], Access::WRITE));
    let half = reversed(DEPTH / 2, PAGE);
    for tag in 0..2 {
        let list = PageList::write_to_with_imm(ours.clone(), theirs.remote(), &half, &a.to_peer, 0);
        a.qp.post_pages(tag, list).unwrap();
    }

    let rest = reversed(DEPTH - 2, PAGE);
    let start = std::time::Instant::now();
    let list = || PageList::write_to_with_imm(ours.clone(), others.remote(), &rest, &to_other, 9);
    other.qp.post_recv(0, ()).unwrap();
    while let Err(full) = a.qp.post_pages(2, list()) {
        assert!(*full.reason() == PostError::QueueFull && start.elapsed() < PATIENCE, "{full}");
        assert!(a.rig.cq.poll().unwrap().is_none());
    }
    assert_eq!(a.rig.succeed::<1>()[0].tag(), 2);
    assert_eq!(other.rig.next().result().unwrap().imm(), Some(9));

    let mut stalled = stalled;
    (0..2).for_each(|tag| stalled.qp.post_recv(tag, ()).unwrap());
    assert_eq!(a.rig.succeed::<2>().map(|done| done.tag()), [0, 1]);
}
