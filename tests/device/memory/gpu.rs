//! Device memory, and giving memory back. No GPU is involved.

use std::ffi::c_void;
use std::fs::File;
use std::mem::transmute;
use std::ptr::null_mut;
use std::sync::mpsc;
use std::thread::{self, ThreadId};
use std::time::Duration;

use interpose::c::*;
use qpair::*;

use crate::ownership::{is_freed, watched};
use crate::support::*;

const LEN: usize = 8192;

fn anonymous(protection: i32) -> *mut u8 {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a new mapping overlaps nothing.
    let start = unsafe { libc::mmap(null_mut(), LEN, protection, flags, -1, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    start.cast()
}

/// Registers memory with both domains that ends the process if the CPU touches it.
///
/// A simulated card has such memory. Elsewhere pinned pages lose their permissions.
pub fn untouchable(domains: [&Pd; 2], owner: impl Send + Sync + 'static) -> [Region<Opaque>; 2] {
    let access = Access::READ | Access::WRITE;
    let config = MrConfig::default().access(access).relaxed_ordering(true);
    // SAFETY: the signature is that of qpair_sim.h. The memory is never freed or referred to.
    unsafe {
        let simulated = libc::dlsym(libc::RTLD_DEFAULT, c"qpair_sim_device_memory".as_ptr());
        let start = match simulated.is_null() {
            true => anonymous(libc::PROT_READ | libc::PROT_WRITE),
            false => transmute::<*mut c_void, extern "C" fn(usize) -> *mut u8>(simulated)(LEN),
        };
        let first = domains[0].register_device_pointer(start, LEN, config, owner).unwrap();
        let second = first.register_with(domains[1], access).unwrap();
        assert_eq!(libc::mprotect(start.cast(), LEN, libc::PROT_NONE), 0);
        [first, second]
    }
}

/// The sizes lie around those that providers send inline or deliver in a completion.
#[test]
fn the_cpu_never_touches_device_memory() {
    needs!(Rc, Atomics, Srq);
    let mut rig = Rig::new();
    let mut other = Rig::new();
    let [gpu, twin] = untouchable([&rig.pd, &other.pd], ());
    let mut srq = rig.pd.create_srq::<Rc>(SrqConfig::new(4)).unwrap();
    let (mut a, mut b) = rig.pair();
    let (mut to_srq, _on_srq) =
        rig.pair_with::<Rc>(QpConfig::default(), QpConfig::default().srq(&srq));
    let (mut c, _d) = other.pair();
    for len in [1, 8, 32, 33, 64, 65, 1500] {
        let hop = |number: usize| gpu.slice(number * 1501..number * 1501 + len).unwrap();
        b.post_recv(1, hop(0)).unwrap();
        a.post_send(2, rig.buffer(&pattern(len + 9)[9..])).unwrap();
        rig.succeed::<2>();
        srq.post_recv(1, hop(1)).unwrap();
        to_srq.post_send(2, SgList::new().with(hop(0))).unwrap();
        rig.succeed::<2>();
        a.post_read(1, hop(2), hop(1).remote()).unwrap();
        rig.succeed::<1>();
        a.post_write(1, hop(2), hop(3).remote()).unwrap();
        assert!(format!("{:?}", rig.next().into_memory()).contains("Region<Opaque>"));
        let last = twin.remote().slice(3 * 1501..).unwrap();
        c.post_read(1, other.pd.alloc(len).unwrap(), last).unwrap();
        assert_eq!(bytes(&other.next()), &pattern(len + 9)[9..]);
    }
    let counter = rig.exposed(8);
    counter.store(0, 41).unwrap();
    a.post(1, Request::fetch_add(gpu.slice(..8).unwrap(), counter.remote(), 1)).unwrap();
    rig.succeed::<1>();
    a.post_read(1, rig.pd.alloc(8).unwrap(), gpu.remote()).unwrap();
    assert_eq!(bytes(&rig.next()), 41u64.to_ne_bytes());
}

#[test]
fn a_pointer_that_the_kernel_cannot_pin_is_explained_and_its_owner_returned() {
    needs!(KernelDevice);
    let pd = Rig::new().pd;
    let start = anonymous(libc::PROT_NONE);
    // SAFETY: the memory is never freed or referred to.
    let registered = unsafe { pd.register_device_pointer(start, LEN, MrConfig::default(), "mine") };
    let (error, owner) = registered.unwrap_err().into_parts();
    assert_mentions(&error, &["device memory", "nvidia_peermem", "register_dmabuf_with"]);
    assert_eq!((error.os_error(), owner), (Some(libc::EFAULT), "mine"));
}

/// Tells on which thread it was dropped.
struct Owner(mpsc::Sender<ThreadId>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.send(thread::current().id()).unwrap();
    }
}

#[test]
fn the_owner_comes_back_on_the_callers_thread_once_every_device_is_done() {
    needs!(Rc);
    let mut rig = Rig::new();
    let other = Rig::new();
    let (dropped_on, dropped) = mpsc::channel();
    let [gpu, twin] = untouchable([&other.pd, &rig.pd], Owner(dropped_on));
    let (mut a, mut b) = rig.pair();
    b.post_recv(1, twin).unwrap();

    let refused = gpu.deregister().unwrap_err();
    assert_eq!(refused.reason().kind(), ErrorKind::Busy);
    let refused = refused.into_inner().deregister_within(Duration::from_millis(5)).unwrap_err();
    assert_eq!(refused.reason().kind(), ErrorKind::TimedOut);
    assert_mentions(&refused, &["another registration", "poll"]);

    let poller = thread::spawn(move || {
        a.post_send(2, b"last").unwrap();
        rig.succeed::<2>();
    });
    let returned = refused.into_inner().deregister_within(PATIENCE).unwrap();
    poller.join().unwrap();
    assert!(returned.is_empty() && dropped.try_recv().is_err());
    drop(returned);
    assert_eq!(dropped.try_recv(), Ok(thread::current().id()));
}

#[test]
fn a_dmabuf_serves_several_domains_and_is_given_back() {
    needs!(RemoteAccess);
    let pd = Rig::new().pd;
    let other = Rig::new().pd;
    let (backing, witness) = watched(16_384);
    let address = (backing.as_ptr() as u64).next_multiple_of(4096);
    let (seen, calls) = mpsc::channel();
    let _driver = interpose::on_dmabuf(move |offset, len, at, access| {
        seen.send((offset, len, at, access)).unwrap();
    });
    let fd = File::open("/dev/null").unwrap().into();
    let config = MrConfig::default().relaxed_ordering(true).iova(address);
    // SAFETY: nothing refers to the backing, which the interposer registers in the dma-buf's place.
    let gpu = unsafe { pd.register_dmabuf_with(fd, 4096, 100, config, backing) }.unwrap();
    let twin = gpu.register_with(&other, Access::WRITE).unwrap();
    let flags = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING;
    let expected =
        [flags, flags | IBV_ACCESS_REMOTE_WRITE].map(|flags| (4096, 100, address, flags));
    assert_eq!(Vec::from_iter(calls.try_iter()), expected);

    drop(gpu);
    let fault = interpose::fail("ibv_dereg_mr", libc::EBUSY);
    let twin = twin.deregister().unwrap_err().into_inner();
    drop(fault);
    let backing: Allocation = twin.deregister().unwrap().into_owner().unwrap();
    assert_eq!((backing.len(), is_freed(&witness)), (16_384, false));
}

#[test]
fn a_pool_gives_its_memory_back_after_its_last_buffer() {
    let pd = Rig::new().pd;
    let other = Rig::new().pd;
    let pool = Pool::new(Allocation::new(128).unwrap(), 64, &[&pd, &other]).unwrap();
    let mut buffer = pool.take().unwrap();
    buffer.set(b"kept").unwrap();
    let refused = pool.deregister().unwrap_err();
    assert_mentions(&refused, &["in use (1 now)"]);
    drop(buffer);
    let fault = interpose::fail("ibv_dereg_mr", libc::EBUSY);
    let pool = refused.into_inner().deregister().unwrap_err().into_inner();
    drop(fault);
    let (_spy, calls) = interpose::record();
    assert_eq!(&pool.deregister().unwrap()[..4], b"kept");
    assert_eq!(calls.borrow()[..], ["ibv_dereg_mr"; 2]);
}

#[test]
fn host_and_device_memory_pass_as_one_type() {
    needs!(Rc);
    let mut rig = Rig::new();
    let (mut a, _b) = rig.pair();
    let [gpu, _] = untouchable([&rig.pd, &rig.pd], ());
    let host = rig.exposed(16);
    host.write(0, b"there and back").unwrap();
    let stops: [Region<DmaBuf>; 3] = [
        host.slice(..5).unwrap().into_opaque(),
        gpu.slice(..5).unwrap(),
        host.slice(6..).unwrap().into_opaque(),
    ];
    for hop in stops.windows(2) {
        a.post_write(0, hop[0].clone(), hop[1].remote()).unwrap();
        rig.succeed::<1>();
    }
    assert_eq!(&host.to_vec()[..11], b"there there");
    drop(stops);
    assert_eq!(&host.into_opaque().deregister().unwrap()[..5], b"there");
}
