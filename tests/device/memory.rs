//! Pools and regions.

mod buffers;
mod foreign;
pub mod gpu;
mod options;
mod transfer;
#[cfg(feature = "tokio")]
mod waiters;

use std::os::fd::AsFd;
use std::thread;

use qpair::*;

use crate::ownership::{is_freed, watched};
use crate::support::*;

#[test]
fn a_pool_is_one_registration_with_pieces_that_do_not_overlap() {
    let rig = Rig::new();
    let (_spy, calls) = interpose::record();
    let pool = rig.pd.alloc_pool(130, 100).unwrap();
    let mut all: Vec<Buffer> = std::iter::from_fn(|| pool.take()).collect();
    assert_eq!((all.len(), pool.available(), &calls.borrow()[..]), (130, 0, &["ibv_reg_mr"][..]));
    all.iter_mut().zip(0..).for_each(|(buffer, index)| buffer.fill(index));
    assert!(all.iter().zip(0..).all(|(buffer, index)| buffer[..] == [index; 100] && buffer.as_ptr() as usize % 64 == 0));

    assert!(all[0].set_len(101).is_err());
    all.iter_mut().for_each(|buffer| buffer.set_len(1).unwrap());
    drop(all);
    assert_eq!((pool.available(), pool.take().unwrap().len()), (130, 100));
}

#[test]
fn threads_never_get_the_same_piece() {
    let pool = Rig::new().pd.alloc_pool(3, 8).unwrap();
    thread::scope(|scope| {
        for id in 0..4 {
            let pool = &pool;
            scope.spawn(move || {
                for mut buffer in (0..2000).filter_map(|_| pool.take()) {
                    buffer.fill(id);
                    thread::yield_now();
                    assert_eq!(buffer[..], [id; 8]);
                }
            });
        }
    });
    assert_eq!(pool.available(), 3);
}

#[test]
fn the_last_buffer_is_left_whichever_it_is() {
    let pool = Rig::new().pd.alloc_pool(130, 8).unwrap();
    for free in [&[0][..], &[129], &[5, 6], &[63, 64], &[0, 129], &[129, 70, 1]] {
        let mut all = Vec::from_iter((0..130).map(|_| pool.take()));
        all.sort_by_key(|buffer| buffer.as_ref().unwrap().as_ptr());
        free.iter().for_each(|&index| all[index] = None);
        let taken = Vec::from_iter(std::iter::from_fn(|| pool.take_unless_last()));
        assert_eq!((taken.len(), pool.available()), (free.len() - 1, 1), "{free:?}");
    }
}

#[test]
fn threads_that_leave_the_last_buffer_never_hide_it() {
    let pool = Rig::new().pd.alloc_pool(2, 8).unwrap();
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| (0..50_000).for_each(|_| drop(pool.take_unless_last())));
        }
        assert!((0..50_000).all(|_| pool.available() > 0));
    });
}

#[test]
fn one_allocation_serves_several_devices() {
    needs!(Rc);
    let mut rigs = [Rig::new(), Rig::new()];
    let pool = Pool::new(Allocation::new(64).unwrap(), 64, &[&rigs[0].pd, &rigs[1].pd]).unwrap();
    let first = rigs[0].exposed(64);
    let regions = [first.clone(), first.register_with(&rigs[1].pd, Access::WRITE).unwrap()];
    for index in [0, 1, 0] {
        let (mut a, _b) = rigs[index].pair();
        let mut buffer = pool.take().unwrap();
        buffer.set(&[index as u8 + 1]).unwrap();
        a.post_write(1, buffer, regions[index].remote().slice(index as u64..).unwrap()).unwrap();
        rigs[index].succeed::<1>();
    }
    assert_eq!(first.to_vec()[..2], [1, 2]);
}

#[test]
fn a_read_only_region_is_sent_on_many_queue_pairs_at_once() {
    needs!(Rc);
    let mut rig = Rig::new();
    let mut memory = Allocation::new(5000).unwrap();
    memory.copy_from_slice(&pattern(5000));
    let region = rig.pd.register_read_only(memory, Access::NONE).unwrap();
    let mut pairs = [(); 4].map(|()| rig.pair());
    for (a, b) in &mut pairs {
        b.post_recv(0, rig.pd.alloc(5000).unwrap()).unwrap();
        a.post_send(1, region.clone()).unwrap();
    }
    let region = region.deregister().unwrap_err();
    assert_eq!(region.reason().kind(), ErrorKind::Busy);
    assert!(rig.succeed::<8>()[..4].iter().all(|done| bytes(done) == pattern(5000)));
    assert_eq!(region.into_inner().deregister().unwrap()[..], pattern(5000));
}

#[test]
fn exposed_memory_is_the_local_side_too_and_is_plain_again_after_deregistration() {
    needs!(Rc);
    let mut rig = Rig::new();
    let (mut a, _b) = rig.pair();
    let near = rig.exposed(64);
    let far = rig.exposed(64);
    far.write(0, b"from afar").unwrap();
    a.post_read(1, near.slice(3..12).unwrap(), far.remote()).unwrap();
    assert!(
        matches!(rig.next().into_memory(), Memory::Exposed(range) if range.to_vec() == b"from afar")
    );

    let remote = near.remote();
    let twin = near.register_with(&rig.pd, Access::WRITE).unwrap();
    let near = near.deregister().unwrap_err().into_inner();
    drop(twin);
    let plain = near.deregister().unwrap();
    a.post_write(2, b"too late", remote).unwrap();
    assert_eq!(status(&rig.next()), Status::RemoteAccess);
    assert_eq!(&plain[..12], b"\0\0\0from afar");
}

#[test]
fn copies_touch_exactly_their_range() {
    needs!(RemoteAccess);
    let whole = Rig::new().exposed(43);
    for (start, end) in (0..=43).flat_map(|start| (start..=43).map(move |end| (start, end))) {
        let mut expected = vec![0xee; 43];
        let data = pattern(end - start);
        whole.write(0, &expected).unwrap();
        let part = whole.slice(start..end).unwrap();
        part.write(0, &data).unwrap();
        expected[start..end].copy_from_slice(&data);
        assert_eq!((whole.to_vec(), part.to_vec()), (expected, data));
    }
    assert!(whole.write(40, b"four").is_err() && whole.read(usize::MAX, &mut [0]).is_err());
    assert!(
        whole.load(4).is_err() && whole.load(40).is_err() && whole.slice(..=usize::MAX).is_err()
    );
}

#[test]
fn rights_that_a_kind_cannot_have_are_refused() {
    let pd = Rig::new().pd;
    let refused = pd.register_read_only(Allocation::new(8).unwrap(), Access::WRITE).unwrap_err();
    assert_mentions(&refused, &["Pd::expose"]);
    assert!(pd.expose(refused.into_inner(), Access::from_bits_retain(1 << 5)).is_err());
    assert!(
        pd.alloc_pool(0, 8).is_err()
            && pd.alloc_pool(usize::MAX, 8).is_err()
            && pd.alloc(usize::MAX).is_err()
    );
    assert!(Allocation::new(usize::MAX).is_err());
    assert_mentions(&pd.alloc(1 << 31).unwrap_err(), &["a buffer holds 1 to"]);
}

#[test]
fn a_dmabuf_is_registered_with_the_arguments_given() {
    needs!(Rc);
    let mut rig = Rig::new();
    let (mut a, _b) = rig.pair();
    let (backing, witness) = watched(16_384);
    let address = (backing.as_ptr() as u64).next_multiple_of(4096) + 16;
    let file = std::fs::File::open("/dev/null").unwrap();
    // SAFETY: nothing refers to the backing, which the interposer registers in the dma-buf's place.
    let register = |offset, owner| unsafe {
        rig.pd.register_dmabuf(file.as_fd(), offset, 100, address, Access::READ, owner)
    };
    assert_mentions(&register(17, None).unwrap_err(), &["within a page"]);
    // rxe has no dma-buf at all. Another driver may get as far as finding that this file is none.
    let refused = register(16, None).unwrap_err();
    assert!(refused.kind() == ErrorKind::Unsupported || !facts().is_rxe(), "{refused}");

    let _driver = interpose::on_dmabuf(move |offset, len, at, access| {
        use interpose::c::*;
        assert_eq!(
            (offset, len, at, access),
            (8208, 100, address, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ)
        );
    });
    let gpu = register(8208, Some(backing)).unwrap();
    if rig.pd.device().info().windows {
        let bind = Request::bind_any(a.alloc_window().unwrap(), gpu.clone(), Access::READ);
        assert_mentions(&a.post(1, bind).unwrap_err(), &["no window be bound to a dma-buf"]);
    }
    let host = rig.exposed(8);
    host.write(0, b"weights").unwrap();
    a.post_read(1, gpu.slice(10..17).unwrap(), host.remote()).unwrap();
    a.post(2, Request::read(rig.pd.alloc(7).unwrap(), gpu.remote().slice(10..).unwrap()).fenced())
        .unwrap();
    let gpu = gpu.deregister().unwrap_err().into_inner();
    assert_eq!(bytes(&rig.succeed::<2>()[1]), b"weights");
    let returned = gpu.deregister().unwrap();
    assert!(!is_freed(&witness));
    drop(returned);
    assert!(is_freed(&witness));
}
