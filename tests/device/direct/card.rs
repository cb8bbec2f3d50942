//! What the simulated card sees: rings, doorbell records and doorbells.
//!
//! The layouts are written out again from `mlx5dv.h`, so that nothing here rests on the back end.

use std::ffi::{CStr, c_int, c_long, c_uint, c_void};
use std::mem::{self, transmute_copy};
use std::ptr::{self, null_mut};

use qpair::*;

pub const SEGMENT: usize = 16;
pub const BLOCK: usize = 64;

pub mod opcode {
    pub const SEND_WITH_INVALIDATE: u8 = 0x01;
    pub const WRITE: u8 = 0x08;
    pub const WRITE_WITH_IMM: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const SEND_WITH_IMM: u8 = 0x0b;
    pub const READ: u8 = 0x10;
    pub const COMPARE_SWAP: u8 = 0x11;
    pub const FETCH_ADD: u8 = 0x12;
    pub const KEY_UPDATE: u8 = 0x25;
}

pub fn word_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(bytes[at..at + 4].try_into().unwrap())
}

/// The length of the send entry that starts with these bytes.
pub fn entry_len(start: &[u8]) -> usize {
    usize::from(start[7]) * SEGMENT
}

/// # Safety
/// `F` is the type of that function.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> F {
    // SAFETY: passed on from the caller.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr());
        assert!(!address.is_null(), "{name:?} is not loaded");
        transmute_copy(&address)
    }
}

/// Lets the card do all that it can.
pub fn step() {
    // SAFETY: as qpair_sim.h declares it.
    unsafe { function::<extern "C" fn() -> c_uint>(libc::RTLD_DEFAULT, c"qpair_sim_step")() };
}

/// `struct qpair_sim_doorbell`.
#[repr(C)]
pub struct Doorbell {
    pub page: u32,
    pub offset: u32,
    len: u32,
    bytes: [u8; 256],
}

impl Doorbell {
    pub const ARMING: u32 = 0x20;
    pub const HALF: u32 = 0x100;

    /// The oldest write of this thread that was not taken yet. The first call starts the log.
    pub fn take() -> Option<Self> {
        type Take = unsafe extern "C" fn(*mut Doorbell, usize) -> c_long;
        let mut doorbell = Self { page: 0, offset: 0, len: 0, bytes: [0; 256] };
        // SAFETY: as qpair_sim.h declares it, with room for one.
        let count = unsafe {
            function::<Take>(libc::RTLD_DEFAULT, c"qpair_sim_doorbells")(&mut doorbell, 1)
        };
        assert!(count >= 0, "the card is not strict");
        (count > 0).then_some(doorbell)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len as usize]
    }
}

/// # Safety
/// `object` is libmlx5's. It and `L` are of the type at `place` in `struct mlx5dv_obj`.
unsafe fn layout<L>(place: usize, object: *mut c_void) -> L {
    type InitObj = unsafe extern "C" fn(*mut [[*mut c_void; 2]; 8], u64) -> c_int;
    // SAFETY: the layouts hold only pointers and numbers. The rest is passed on from the caller.
    unsafe {
        let libmlx5 = libc::dlopen(c"libmlx5.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let mut layout: L = mem::zeroed();
        let mut objects = [[null_mut(); 2]; 8];
        objects[place] = [object, ptr::from_mut(&mut layout).cast()];
        assert_eq!(function::<InitObj>(libmlx5, c"mlx5dv_init_obj")(&mut objects, 1 << place), 0);
        layout
    }
}

/// # Safety
/// The bytes are in a live ring or record, and the card is not running.
unsafe fn read(start: *const u8, offset: usize, len: usize) -> Vec<u8> {
    // SAFETY: passed on from the caller.
    unsafe { std::slice::from_raw_parts(start.add(offset), len) }.to_vec()
}

#[repr(C)]
struct Ring {
    entries: *const u8,
    count: u32,
    stride: u32,
}

/// `struct mlx5dv_qp`. Like the two below, it must not be used after its object has gone.
#[repr(C)]
pub struct QpRings {
    records: *const u8,
    sends: Ring,
    receives: Ring,
    unused: [u64; 9],
}

impl QpRings {
    pub fn of<S: State, T: Transport>(qp: &Qp<S, T>) -> Self {
        // SAFETY: these tests run only on mlx5.
        unsafe { layout(0, qp.as_raw().cast()) }
    }

    /// The doorbell records of the receives and of the sends.
    pub fn records(&self) -> [u32; 2] {
        // SAFETY: the queue pair is alive, here and below.
        let records = unsafe { read(self.records, 0, 8) };
        [0, 4].map(|at| word_at(&records, at))
    }

    pub fn send_entry(&self, counter: u16) -> Vec<u8> {
        let block = |index: usize| {
            let index = (usize::from(counter) + index) % self.sends.count as usize;
            // SAFETY: as above.
            unsafe { read(self.sends.entries, index * BLOCK, BLOCK) }
        };
        let len = entry_len(&block(0));
        assert_ne!(len, 0, "the record covers an empty block at {counter}");
        (0..len.div_ceil(BLOCK)).map(block).collect::<Vec<_>>().concat()[..len].to_vec()
    }

    /// How many bytes lie between that entry's start and the ring's end.
    pub fn room_at(&self, counter: u16) -> usize {
        (self.sends.count - u32::from(counter) % self.sends.count) as usize * BLOCK
    }

    pub fn receive_index(&self, counter: u16) -> u16 {
        (u32::from(counter) % self.receives.count) as u16
    }

    pub fn receive_entry(&self, counter: u16) -> Vec<u8> {
        let stride = self.receives.stride as usize;
        let index = usize::from(self.receive_index(counter));
        // SAFETY: as above.
        unsafe { read(self.receives.entries, index * stride, stride) }
    }
}

/// `struct mlx5dv_srq`.
#[repr(C)]
pub struct SrqRing {
    entries: *const u8,
    record: *const u8,
    stride: u32,
    /// The entry that the card will take next. It is ours to move on.
    pub head: u32,
    unused: [u64; 4],
}

impl SrqRing {
    pub fn of(srq: &Srq) -> Self {
        // SAFETY: these tests run only on mlx5.
        unsafe { layout(2, srq.as_raw().cast()) }
    }

    pub fn record(&self) -> u32 {
        // SAFETY: the SRQ is alive.
        word_at(&unsafe { read(self.record, 0, 4) }, 0)
    }

    /// Follows the list by one entry, as the card does.
    pub fn next_entry(&mut self) -> Vec<u8> {
        let stride = self.stride as usize;
        // SAFETY: the SRQ is alive, and its links stay within the ring.
        let entry = unsafe { read(self.entries, self.head as usize * stride, stride) };
        self.head = word_at(&entry, 0) & 0xffff;
        entry
    }
}

/// `struct mlx5dv_cq`. Once it was asked for, libmlx5 no longer cleans that CQ at a RESET.
#[repr(C)]
pub struct CqRing {
    entries: *mut u8,
    record: *const u8,
    count: u32,
    stride: u32,
    unused: [u64; 3],
}

impl CqRing {
    pub fn of(cq: &Cq) -> Self {
        // SAFETY: these tests run only on mlx5.
        unsafe { layout(1, cq.as_raw().cast()) }
    }

    pub fn consumer_index(&self) -> u32 {
        // SAFETY: the CQ is alive, here and below.
        word_at(&unsafe { read(self.record, 0, 4) }, 0)
    }

    fn place(&self, number: u32) -> *mut [u8; 64] {
        self.entries.wrapping_add(((number % self.count + 1) * self.stride - 64) as usize).cast()
    }

    pub fn completion(&self, number: u32) -> [u8; 64] {
        // SAFETY: as above.
        unsafe { self.place(number).read() }
    }

    /// Writes the CQ's completion of that number in the card's place. The card must not run again.
    pub fn forge(&self, number: u32, mut completion: [u8; 64]) {
        completion[63] = completion[63] & 0xf0 | (number / self.count % 2) as u8;
        // SAFETY: as above.
        unsafe { self.place(number).write(completion) };
    }
}
