//! Page lists.

use qpair::*;

use crate::heap;
use crate::support::*;

const PAGE: usize = 512;

/// Page `n` of the region goes with page `count - 1 - n` of the remote slice.
fn reversed(count: usize) -> Vec<Page> {
    (0..count).map(|n| Page::new(n * PAGE, ((count - 1 - n) * PAGE) as u64, PAGE)).collect()
}

fn filled(rig: &Rig, pages: usize) -> Region<Exposed> {
    let region = rig.exposed(pages * PAGE);
    region.write(0, &pattern(pages * PAGE)).unwrap();
    region
}

fn in_reverse(bytes: &[u8]) -> Vec<u8> {
    bytes.chunks(PAGE).rev().flatten().copied().collect()
}

#[test]
fn a_list_is_written_and_read_with_one_result_each() {
    needs!(Rc);
    let mut rig = Rig::new();
    let ((mut a, _b), pages) = (rig.pair(), reversed(32));
    let (source, target, copy) = (filled(&rig, 32), rig.exposed(32 * PAGE), rig.exposed(32 * PAGE));
    for _lap in 0..3 {
        a.post_pages(1, PageList::write(source.clone(), target.remote(), &pages)).unwrap();
        assert_eq!(a.pending_sends(), 32);
        let [written] = rig.succeed();
        assert_eq!((written.tag(), written.kind()), (1, RequestKind::Write));
        assert_eq!(target.to_vec(), in_reverse(&source.to_vec()));

        a.post_pages(2, PageList::read(copy.clone(), target.remote(), &pages)).unwrap();
        let [read] = rig.succeed();
        let Memory::Exposed(region) = read.into_memory() else { panic!() };
        assert_eq!((region.to_vec(), a.pending_sends()), (source.to_vec(), 0));
    }
    rig.assert_quiet();
}

#[test]
fn an_immediate_ends_a_list_of_any_length() {
    fn check<T: Link + Connected>() {
        for count in [0, 1, 5] {
            let mut rig = Rig::new();
            let ((mut a, mut b), pages) = (rig.pair_of::<T>(), reversed(count));
            let (source, target) = (filled(&rig, 5), rig.exposed(5 * PAGE));
            b.post_recv(1, ()).unwrap();
            b.post_recv(9, ()).unwrap();
            let list = PageList::write_with_imm(source.clone(), target.remote(), &pages, 77);
            a.post_pages(2, list).unwrap();
            let [received, _] = rig.succeed();
            assert_eq!((received.result().unwrap().imm(), b.pending_receives()), (Some(77), 1));
            let len = count * PAGE;
            assert_eq!(target.to_vec()[..len], in_reverse(&source.to_vec()[..len]));
        }
    }
    for_each_transport!(check() of Rc, Uc);
}

#[test]
fn offsets_count_from_the_slices_and_pages_have_any_length() {
    needs!(Rc);
    let mut rig = Rig::new();
    let ((mut a, _b), target) = (rig.pair(), rig.exposed(16));
    let mut memory = Allocation::new(8).unwrap();
    memory.copy_from_slice(b"abcdefgh");
    let source = rig.pd.register_read_only(memory, Access::NONE).unwrap().slice(1..).unwrap();
    let pages = [Page::new(0, 5, 3), Page::new(7, 8, 0), Page::new(6, 0, 1)];
    a.post_pages(1, PageList::write(source, target.remote().slice(8..).unwrap(), &pages)).unwrap();
    rig.succeed::<1>();
    assert_eq!(&target.to_vec()[8..], b"h\0\0\0\0bcd");
}

#[test]
fn nothing_is_posted_unless_every_page_is_in_bounds() {
    needs!(Rc);
    let mut rig = Rig::new();
    let ((mut a, _b), source, target) = (rig.pair(), filled(&rig, 2), rig.exposed(PAGE));
    for (page, expected) in [
        (Page::new(2 * PAGE, 0, 1), "page 1 of the list ends at byte 1025, outside a local region"),
        (Page::new(0, 1, PAGE), "ends at byte 513, outside a remote slice of 512 bytes"),
        (Page::new(usize::MAX, 0, 2), "outside a local region"),
        (Page::new(0, u64::MAX, 2), "outside a remote slice"),
        (Page::new(1, 0, usize::MAX), "outside a local region"),
    ] {
        let pages = [Page::new(0, 0, 8), page];
        let refused = a.post_pages(1, PageList::write(source.clone(), target.remote(), &pages));
        assert_mentions(&refused.unwrap_err(), &[expected]);
    }
    let closed = rig.pd.expose(Allocation::new(PAGE).unwrap(), Access::READ).unwrap();
    let refused = a.post_pages(1, PageList::write(source, closed.remote(), &[])).unwrap_err();
    assert!(matches!(refused.reason(), PostError::RemoteAccessDenied { .. }));
    let foreign = PageList::write(Rig::new().exposed(8), target.remote(), &[]);
    assert_eq!(*a.post_pages(1, foreign).unwrap_err().reason(), PostError::ForeignPd);
    rig.assert_quiet();
    assert_eq!((a.pending_sends(), target.to_vec()), (0, vec![0; PAGE]));
}

#[test]
fn a_list_waits_for_room_unless_it_could_never_fit() {
    needs!(Rc);
    let mut rig = Rig::new();
    let (mut a, _b) = rig.pair_with::<Rc>(QpConfig::default().send_depth(6), QpConfig::default());
    let region = filled(&rig, 7);
    let mut post = |count: usize| {
        let pages = vec![Page::new(0, PAGE as u64, 8); count];
        let posted = a.post_pages(1, PageList::write(region.clone(), region.remote(), &pages));
        posted.map_err(|refused| *refused.reason())
    };
    post(4).unwrap();
    assert_eq!(post(3), Err(PostError::QueueFull));
    for count in [7, 70_000] {
        assert!(matches!(post(count), Err(PostError::TooManyPages { limit: 6, .. })));
    }
    post(2).unwrap();
    rig.succeed::<2>();
    post(6).unwrap();
    rig.succeed::<1>();
}

#[test]
fn a_failure_says_how_many_pages_are_done() {
    needs!(Rc);
    for bad in [0, 3, 7] {
        let mut rig = Rig::new();
        let ((mut a, _b), source, target) = (rig.pair(), filled(&rig, 8), rig.exposed(8 * PAGE));
        // The slice claims more than the peer has registered.
        let real = target.remote();
        let remote = RemoteSlice::new(real.address(), 1 << 30, real.key(), real.access()).unwrap();
        let page = |n: usize| {
            Page::new(n * PAGE, if n == bad { 1 << 29 } else { (n * PAGE) as u64 }, PAGE)
        };
        a.post(1, Request::write((), real).unsignaled()).unwrap();
        a.post_pages(2, PageList::write(source.clone(), remote, &Vec::from_iter((0..8).map(page))))
            .unwrap();

        let [before, list] = rig.take();
        before.result().unwrap();
        let error = list.result().unwrap_err();
        assert_eq!((error.status(), error.pages_done()), (Status::RemoteAccess, bad), "{error}");
        assert_eq!(target.to_vec()[..bad * PAGE], source.to_vec()[..bad * PAGE]);
        assert!(matches!(list.into_memory(), Memory::Exposed(_)));
        rig.assert_quiet();
        assert_eq!(a.pending_sends(), 0);
    }
}

#[test]
fn a_cancelled_list_has_one_result_and_gives_its_region_back() {
    needs!(Rc, Discarding);
    for flushes in [true, false] {
        let mut rig = Rig::new();
        let ((mut a, _b), region, target) = (rig.pair(), filled(&rig, 4), rig.exposed(4 * PAGE));
        // The peer has no receive, so this holds up the list.
        a.post_send(1, ()).unwrap();
        a.post_pages(2, PageList::write(region.clone(), target.remote(), &reversed(4))).unwrap();
        let _errored = flushes.then(move || a.into_error().unwrap());
        let [_, list] = rig.take();
        let error = list.result().unwrap_err();
        assert_eq!((error.status().is_flush(), error.pages_done()), (true, 0));
        drop(list);
        rig.assert_quiet();
        region.deregister().unwrap();
    }
}

#[test]
fn a_list_that_the_provider_takes_in_part_keeps_its_region_until_the_device_is_done() {
    needs!(Rc, Verbs);
    let mut rig = Rig::new();
    let ((mut a, _b), region, target) = (rig.pair(), filled(&rig, 4), rig.exposed(4 * PAGE));
    let mut post = |taken: usize| {
        let _provider =
            interpose::on_post_send(move |_| interpose::Posting::RefuseAfter(taken, libc::ENOMEM));
        a.post_pages(1, PageList::write(region.clone(), target.remote(), &reversed(4)))
    };
    assert_eq!(*post(0).unwrap_err().reason(), PostError::Driver(libc::ENOMEM));
    post(2).unwrap();
    assert_eq!(*post(4).unwrap_err().reason(), PostError::Broken(libc::ENOMEM));
    let region = region.deregister().unwrap_err().into_inner();
    drop(a);
    assert_eq!(status(&rig.next()), Status::Discarded);
    region.deregister().unwrap();
}

#[test]
fn a_list_allocates_nothing_once_warm() {
    needs!(Rc);
    let mut rig = Rig::new();
    let ((mut a, _b), pages) = (rig.pair(), reversed(16));
    let (source, target) = (filled(&rig, 16), rig.exposed(16 * PAGE));
    let mut round = || {
        a.post_pages(1, PageList::write(source.clone(), target.remote(), &pages)).unwrap();
        rig.next().result().unwrap();
    };
    round();
    let before = heap::allocations();
    (0..20).for_each(|_| round());
    assert_eq!(heap::allocations(), before);
}

#[test]
fn a_list_of_reads_takes_no_immediates() {
    needs!(Rc);
    let rig = Rig::new();
    let (mut a, _b) = rig.pair();
    let region = rig.exposed(16);
    let pages = [Page::new(0, 8, 8)];
    let list = PageList::read(region.clone(), region.remote(), &pages).with_imm_on_each_page(1);
    assert_mentions(&a.post_pages(0, list).unwrap_err(), &["immediate"]);
    assert_eq!(a.pending_sends(), 0);
}
