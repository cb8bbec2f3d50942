//! Small questions to the operating system.

use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use super::Errno;

#[derive(Clone, Copy)]
pub(crate) enum Limit {
    LockedMemory,
    OpenFiles,
    AddressSpace,
    Data,
}

/// The limit as it is now, or `None` if there is none.
#[allow(clippy::useless_conversion, reason = "rlim_t has 32 bits on some targets")]
pub(crate) fn limit(which: Limit) -> Option<u64> {
    let resource = match which {
        Limit::LockedMemory => libc::RLIMIT_MEMLOCK,
        Limit::OpenFiles => libc::RLIMIT_NOFILE,
        Limit::AddressSpace => libc::RLIMIT_AS,
        Limit::Data => libc::RLIMIT_DATA,
    };
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: `limit` is writable.
    unsafe { libc::getrlimit(resource, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then(|| limit.rlim_cur.into())
}

/// Whether `len` more bytes could be mapped now.
pub(crate) fn check_address_space(len: usize) -> Result<(), Errno> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a new anonymous mapping overlaps nothing, and nobody else knows of it.
    unsafe {
        match libc::mmap(null_mut(), len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) {
            libc::MAP_FAILED => Err(Errno::last()),
            start => Errno::check(libc::munmap(start, len)),
        }
    }
}

/// Whether `path` is on a file system that was mounted with `nodev`.
pub(crate) fn forbids_devices(path: &str) -> bool {
    let (Ok(path), mut found) = (CString::new(path), MaybeUninit::uninit()) else { return false };
    // SAFETY: the path ends with a zero, and a call that succeeds fills in the struct.
    unsafe {
        libc::statvfs(path.as_ptr(), found.as_mut_ptr()) == 0
            && found.assume_init().f_flag & libc::ST_NODEV != 0
    }
}

pub(crate) fn interface_name(index: u32) -> Option<String> {
    let mut name = [0u8; libc::IF_NAMESIZE];
    // SAFETY: the buffer has the size that the call asks for.
    if index == 0 || unsafe { libc::if_indextoname(index, name.as_mut_ptr().cast()) }.is_null() {
        return None;
    }
    Some(CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy().into())
}

/// Finds out whether `len` more bytes could be mapped now.
pub(crate) fn try_mapping(len: usize) -> Result<(), Errno> {
    let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a new mapping overlaps nothing, and nobody else knows of it when it is unmapped.
    unsafe {
        let start = libc::mmap(null_mut(), len, libc::PROT_NONE, flags, -1, 0);
        if start == libc::MAP_FAILED {
            return Err(Errno::last());
        }
        libc::munmap(start, len);
    }
    Ok(())
}
