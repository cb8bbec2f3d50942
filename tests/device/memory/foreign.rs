//! Memory that is not ours alone.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use interpose::c;
use qpair::*;

use crate::ownership::is_freed;
use crate::support::scratch::Scratch;
use crate::support::*;

/// Exposes `len` bytes at `start` of `whole`, which the caller keeps and does not use meanwhile.
fn expose_part(pd: &Pd, whole: &mut [u8], start: usize, len: usize) -> Region<Exposed> {
    let start = NonNull::from(&mut whole[start..start + len]).cast();
    // SAFETY: as the caller is told above.
    pd.expose(unsafe { Allocation::from_raw_parts(start, len, ()) }, Access::all()).unwrap()
}

#[test]
fn copies_stay_within_memory_of_any_address_and_length() {
    needs!(RemoteAccess);
    let pd = Rig::new().pd;
    let mut whole = Allocation::new(48).unwrap();
    for (start, len) in [0, 1, 7].into_iter().flat_map(|at| [1, 6, 8, 9, 27].map(|len| (at, len))) {
        whole.fill(0xee);
        let mut expected = whole.to_vec();
        let region = expose_part(&pd, &mut whole, start, len);
        for (from, to) in (0..=len).flat_map(|from| (from..=len).map(move |to| (from, to))) {
            let data: Vec<u8> = (from..to).map(|at| (at * 7 + to) as u8).collect();
            region.write(from, &data).unwrap();
            expected[start + from..start + to].copy_from_slice(&data);
            assert_eq!(region.slice(from..to).unwrap().to_vec(), data);
            assert_eq!(region.to_vec(), expected[start..start + len]);
        }
        for at in 0..len {
            assert_eq!(region.load(at).is_ok(), (start + at) % 8 == 0 && at + 8 <= len);
        }
        drop(region);
        assert_eq!(whole[..], expected);
    }
}

#[test]
fn an_odd_tensor_is_either_side_of_a_transfer() {
    needs!(Rc);
    let mut rig = Rig::new();
    let ((mut a, _b), mut whole) = (rig.pair(), Allocation::new(8192).unwrap());
    let tensor = expose_part(&rig.pd, &mut whole, 3, 5001);
    a.post_write(1, rig.buffer(&pattern(5001)), tensor.remote()).unwrap();
    rig.succeed::<1>();
    let copy = rig.exposed(5001);
    a.post_write(2, tensor, copy.remote()).unwrap();
    rig.succeed::<1>();
    assert_eq!(copy.to_vec(), pattern(5001));
    assert_eq!((whole[2], &whole[3..5004], whole[5004]), (0, &pattern(5001)[..], 0));
}

/// A file, mapped without write permission.
#[derive(Debug)]
struct Mapping(&'static [u8]);

impl Mapping {
    fn of(path: &str, sharing: i32) -> Self {
        let file = File::open(path).unwrap();
        let len = file.metadata().unwrap().len() as usize;
        // SAFETY: the mapping is new, nobody changes the file, and only `as_ref` lends the slice.
        unsafe {
            let start = libc::mmap(null_mut(), len, libc::PROT_READ, sharing, file.as_raw_fd(), 0);
            assert_ne!(start, libc::MAP_FAILED);
            Self(std::slice::from_raw_parts(start.cast(), len))
        }
    }
}

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { libc::munmap(self.0.as_ptr().cast_mut().cast(), self.0.len()) };
    }
}

#[test]
fn a_read_only_mapping_of_a_file_is_sent_and_read() {
    needs!(Rc);
    let mut rig = Rig::new();
    let files = Scratch::new();
    let ((mut a, mut b), path) = (rig.pair(), files.file("weights", &pattern(10_001)));
    let config = MrConfig::default().access(Access::READ);
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let version: Vec<u32> = release.split('.').take(2).flat_map(str::parse).collect();
    for sharing in [libc::MAP_PRIVATE, libc::MAP_SHARED] {
        let registered = rig.pd.register_read_only_with(Mapping::of(&path, sharing), config);
        if sharing == libc::MAP_SHARED && facts().in_kernel && version[..] < [6, 2][..] {
            let refused = registered.unwrap_err();
            assert_mentions(&refused, &["shared mapping", "MAP_PRIVATE"]);
            assert_eq!(refused.reason().os_error(), Some(libc::EFAULT));
            assert_eq!(refused.into_inner().0, pattern(10_001));
            continue;
        }
        let weights = registered.unwrap();
        b.post_recv(1, rig.pd.alloc(10_001).unwrap()).unwrap();
        a.post_send(2, weights.slice(1..).unwrap()).unwrap();
        b.post_read(3, rig.pd.alloc(10_001).unwrap(), weights.remote()).unwrap();
        let [received, sent, read] = rig.succeed();
        assert_eq!((bytes(&received), bytes(&read)), (&weights[1..], &pattern(10_001)[..]));

        drop(sent);
        let returned = weights.deregister().unwrap();
        assert!(returned.is_empty(), "the mapping cannot be written");
        let returned = returned.into_owner::<Vec<u8>>().unwrap_err();
        assert_eq!(returned.into_owner::<Mapping>().unwrap().0, pattern(10_001));
    }
}

/// A registration as other code would make it.
struct Theirs {
    mr: usize,
    _memory: Vec<u8>,
    _witness: Arc<()>,
}

impl Theirs {
    fn new(pd: &Pd, mut memory: Vec<u8>, witness: &Arc<()>) -> Self {
        let access = c::IBV_ACCESS_LOCAL_WRITE | c::IBV_ACCESS_REMOTE_READ;
        let start = memory.as_mut_ptr().cast();
        let len = memory.len();
        // SAFETY: the domain is live, and the memory outlives the registration.
        let mr = unsafe { c::ibv_reg_mr(pd.as_raw().cast(), start, len, access as i32) };
        assert!(!mr.is_null());
        Self { mr: mr as usize, _memory: memory, _witness: witness.clone() }
    }

    fn lend<K: RegionKind>(self, pd: &Pd) -> Result<Region<K>, Refused<Self, Error>> {
        let config = MrConfig::default().access(Access::READ);
        // SAFETY: `self` keeps the registration and its memory, and uses neither.
        unsafe { Region::from_raw(pd, self.mr as *mut ffi::ibv_mr, config, self) }
    }
}

impl Drop for Theirs {
    fn drop(&mut self) {
        // SAFETY: the registration is ours.
        assert_eq!(unsafe { c::ibv_dereg_mr(self.mr as *mut c::ibv_mr) }, 0);
    }
}

#[test]
fn a_foreign_registration_works_with_the_safe_posts_and_stays_foreign() {
    needs!(Rc);
    let mut rig = Rig::new();
    let witness = Arc::new(());
    let (mut a, mut b) = rig.pair();
    let theirs = |memory| Theirs::new(&rig.pd, memory, &witness);
    let refused = theirs(pattern(101)).lend::<ReadOnly>(&Rig::new().pd).unwrap_err();
    assert_mentions(&refused, &["another protection domain"]);
    let source: Region<ReadOnly> = refused.into_inner().lend(&rig.pd).unwrap();
    let inbox: Region<Exposed> = theirs(vec![0; 101]).lend(&rig.pd).unwrap();
    let opaque: Region<DmaBuf> = theirs(vec![0; 101]).lend(&rig.pd).unwrap();
    assert_mentions(&opaque.register_with(&rig.pd, Access::NONE).unwrap_err(), &["again"]);

    a.post_read(1, opaque.clone(), source.remote()).unwrap();
    rig.succeed::<1>();
    b.post_recv(1, inbox.clone()).unwrap();
    a.post_send(2, opaque).unwrap();
    rig.succeed::<2>();
    assert_eq!((inbox.to_vec(), &source[..]), (pattern(101), &pattern(101)[..]));

    let (spy, calls) = interpose::record();
    let returned = source.deregister().unwrap();
    assert_eq!(calls.borrow().len(), 0);
    // The domain must outlive a registration that is still in it.
    drop((spy, inbox, a, b, rig));
    let (_spy, calls) = interpose::record();
    drop(returned);
    assert_eq!(calls.borrow()[..2], ["ibv_dereg_mr", "ibv_dealloc_pd"]);
    assert!(is_freed(&witness));
}

#[test]
fn null_pointers_are_refused() {
    let pd = Rig::new().pd;
    let config = MrConfig::default();
    // SAFETY: both take a null pointer.
    unsafe {
        assert_mentions(
            &Region::<Exposed>::from_raw(&pd, null_mut(), config, ()).unwrap_err(),
            &["null"],
        );
        assert_mentions(
            &pd.register_device_pointer(null_mut(), 8, config, ()).unwrap_err(),
            &["null"],
        );
    }
}
