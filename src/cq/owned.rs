//! What a result owns, in a form that stays in registers until it is dropped.
#![allow(unsafe_code)]

use std::mem::{self, ManuallyDrop, MaybeUninit};

use crate::error::FailedPath;
use crate::memory::Memory;

pub(super) struct Owned {
    memory: ManuallyDrop<Memory>,
    path: ManuallyDrop<Option<Box<FailedPath>>>,
}

/// It keeps whatever its bytes were, pointers and padding too.
type Word = MaybeUninit<*const ()>;

impl Owned {
    #[inline(always)]
    pub fn new(memory: Memory, path: Option<Box<FailedPath>>) -> Self {
        Self { memory: ManuallyDrop::new(memory), path: ManuallyDrop::new(path) }
    }

    #[inline(always)]
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    #[inline(always)]
    pub fn path(&self) -> Option<FailedPath> {
        self.path.as_deref().copied()
    }

    #[inline(always)]
    pub fn into_memory(self) -> Memory {
        let mut this = ManuallyDrop::new(self);
        drop(this.path.take());
        mem::take(&mut this.memory)
    }
}

impl Drop for Owned {
    /// A drop in place would take the address of the whole `Completion`, and so keep all of it in
    /// memory. So would a larger one than a single call, which is not inlined on the way to a panic.
    /// And a `Memory` as the argument is copied twice, in pieces of sizes that stall the processor.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: neither field is used again, and the words are those of that memory.
        unsafe {
            let memory = ManuallyDrop::take(&mut self.memory);
            let [a, b, c, d] = mem::transmute::<Memory, [Word; 4]>(memory);
            release(a, b, c, d, ManuallyDrop::take(&mut self.path));
        }
    }
}

/// # Safety
/// The words are those of a `Memory` that nothing else drops.
#[inline(never)]
unsafe fn release(a: Word, b: Word, c: Word, d: Word, path: Option<Box<FailedPath>>) {
    // SAFETY: passed on from the caller.
    let memory = ManuallyDrop::new(unsafe { mem::transmute::<[Word; 4], Memory>([a, b, c, d]) });
    // Programs drop a slice of a region with each result, so that is spared the code for the rest.
    match &*memory {
        Memory::Exposed(_) | Memory::DmaBuf(_) | Memory::ReadOnly(_) if path.is_none() => {
            mem::forget(path);
            drop(ManuallyDrop::into_inner(memory).into_registration());
        }
        // SAFETY: passed on from the caller.
        _ => unsafe { release_any(a, b, c, d, path) },
    }
}

/// # Safety
/// As `release`.
#[inline(never)]
unsafe fn release_any(a: Word, b: Word, c: Word, d: Word, _: Option<Box<FailedPath>>) {
    // SAFETY: passed on from the caller.
    drop(unsafe { mem::transmute::<[Word; 4], Memory>([a, b, c, d]) });
}
