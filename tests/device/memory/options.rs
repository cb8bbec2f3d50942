//! Relaxed ordering, and addresses of the caller's choice.

use std::cell::RefCell;
use std::rc::Rc as Shared;

use interpose::c::IBV_ACCESS_RELAXED_ORDERING;
use qpair::*;

use crate::support::*;

const HIGH: u64 = 0x7000_0000;

fn memory() -> Allocation {
    Allocation::new(8192).unwrap()
}

#[test]
fn every_kind_of_memory_passes_its_options_on() {
    let pd = Rig::new().pd;
    let other = Rig::new().pd;
    let seen = Shared::new(RefCell::new(Vec::new()));
    let log = seen.clone();
    let _spy = interpose::on_iova(move |iova, access| {
        log.borrow_mut().push((iova, access & IBV_ACCESS_RELAXED_ORDERING != 0));
    });
    let config = MrConfig::default().relaxed_ordering(true).iova(HIGH);
    pd.expose_with(memory(), config).unwrap().register_with(&other, Access::NONE).unwrap();
    pd.register_read_only_with(memory(), config).unwrap();
    Pool::with_config(memory(), 64, &[&pd, &other], config).unwrap();
    // As a GPU's allocation, it starts at a multiple of 64 KiB.
    let mut backing = Allocation::new(128 << 10).unwrap();
    let start = backing.as_mut_ptr().map_addr(|address| address.next_multiple_of(64 << 10));
    // SAFETY: the backing is the owner, and nothing refers to it.
    unsafe { pd.register_device_pointer(start, 8192, config, backing) }.unwrap();
    assert_eq!(seen.take(), [(HIGH, true); 6]);

    let region = pd.expose_with(memory(), MrConfig::default().relaxed_ordering(true)).unwrap();
    pd.expose_with(memory(), MrConfig::default().iova(0)).unwrap();
    assert_eq!(seen.take(), [(region.as_ptr() as u64, true), (0, false)]);
}

#[test]
fn requests_and_peers_go_by_the_iova() {
    needs!(Rc);
    let mut rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let config = MrConfig::default().relaxed_ordering(true);
    let target = rig.pd.expose_with(memory(), config.access(Access::all()).iova(0)).unwrap();
    let pool = Pool::with_config(memory(), 4096, &[&rig.pd], config.iova(HIGH)).unwrap();
    let mut text = memory();
    text[4090..4100].copy_from_slice(b"by offsets");
    let text = rig.pd.register_read_only_with(text, config.iova(2 * HIGH)).unwrap();

    let by_offset = RemoteSlice::new(5000, 10, target.remote().key(), Access::all()).unwrap();
    assert_eq!(by_offset, target.slice(5000..5010).unwrap().remote());
    a.post_write(1, text.slice(4090..4100).unwrap(), by_offset).unwrap();
    rig.succeed::<1>();
    b.post_recv(1, pool.take().unwrap()).unwrap();
    a.post_send(2, target.slice(5003..5010).unwrap()).unwrap();
    a.post_read(3, pool.take().unwrap().sized_for(by_offset).unwrap(), by_offset).unwrap();
    let [received, _, read] = rig.succeed();
    assert_eq!((bytes(&received), bytes(&read)), (&b"offsets"[..], &b"by offsets"[..]));
    assert_eq!(text.deregister().unwrap().len(), 8192);
}

#[test]
fn options_that_cannot_work_are_refused_with_the_memory() {
    let pd = Rig::new().pd;
    let refused = pd.expose_with(memory(), MrConfig::default().iova(HIGH + 8)).unwrap_err();
    assert_mentions(&refused, &["0x70000008", "within a page", "as 0x70000000 would be"]);
    let last_page = MrConfig::default().iova(u64::MAX - 4095);
    let refused = pd.register_read_only_with(refused.into_inner(), last_page).unwrap_err();
    assert_mentions(&refused, &["past the last address"]);
    let readable = MrConfig::default().access(Access::READ);
    let refused = Pool::with_config(refused.into_inner(), 64, &[&pd], readable).unwrap_err();
    assert_mentions(&refused, &["Pd::expose"]);
    assert_eq!(refused.into_inner().len(), 8192);
}

#[test]
fn a_provider_that_takes_an_iova_for_a_pointer_gets_none_to_write_to() {
    let _hns = interpose::imitate(interpose::Driver::Hns);
    let pd = Device::open_default().unwrap().alloc_pd().unwrap();
    let config = MrConfig::default().iova(0);
    let refused = pd.expose_with(memory(), config).unwrap_err();
    assert_eq!(refused.reason().kind(), ErrorKind::Unsupported);
    assert!(Pool::with_config(memory(), 64, &[&pd], config).is_err());
    pd.register_read_only_with(memory(), config).unwrap();
}
