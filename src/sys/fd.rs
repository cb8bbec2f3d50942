//! Sleeping on file descriptors, and waking a sleeper.
//!
//! A forked child shares these objects with its parent, so there they do nothing.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use super::Errno;
use super::process::Process;

pub(crate) fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<(), Errno> {
    let on: libc::c_int = 1;
    // SAFETY: the descriptor is open, and FIONBIO reads one int.
    Errno::check(unsafe { libc::ioctl(fd.as_raw_fd(), libc::FIONBIO, &on) })
}

/// Returns when one of `fds` is readable, on a signal, or after `timeout`.
pub(crate) fn sleep_on<const N: usize>(
    fds: [BorrowedFd<'_>; N],
    timeout: Duration,
) -> Result<(), Errno> {
    let mut fds =
        fds.map(|fd| libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 });
    let millis = timeout.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(libc::c_int::MAX);
    // SAFETY: the array has `N` entries.
    let ready = unsafe { libc::poll(fds.as_mut_ptr(), N as libc::nfds_t, millis) };
    Errno::unless_empty(Errno::check_count(ready)).map(drop)
}

/// # Safety
/// `fd` is negative, or open and nobody else's.
unsafe fn own(fd: RawFd) -> Result<OwnedFd, Errno> {
    Errno::check_count(fd)?;
    // SAFETY: passed on from the caller.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Whether `count` more descriptors could be opened now.
pub(crate) fn check_spare(count: usize) -> Result<(), Errno> {
    match (0..count).map(|_| Bell::new()).collect::<Result<Vec<Bell>, Errno>>() {
        Err(shortage @ Errno(libc::EMFILE | libc::ENFILE)) => Err(shortage),
        _ => Ok(()),
    }
}

/// An eventfd: readable from `ring` until `clear`.
pub(crate) struct Bell(File, Process);

impl Bell {
    pub fn new() -> Result<Self, Errno> {
        // SAFETY: the descriptor is new.
        let fd = unsafe { own(libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK)) }?;
        Ok(Self(fd.into(), Process::current()))
    }

    pub fn ring(&self) {
        // Fails only on a full counter, which is readable already.
        let _ = self.1.check().map(|()| (&self.0).write(&1u64.to_ne_bytes()));
    }

    pub fn clear(&self) {
        // Fails only when it was clear.
        let _ = self.1.check().map(|()| (&self.0).read(&mut [0; 8]));
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A timerfd: readable from when it runs out until `clear`.
pub(crate) struct Alarm(File, Process);

impl Alarm {
    pub fn new() -> Result<Self, Errno> {
        let flags = libc::TFD_CLOEXEC | libc::TFD_NONBLOCK;
        // SAFETY: the descriptor is new.
        let fd = unsafe { own(libc::timerfd_create(libc::CLOCK_MONOTONIC, flags)) }?;
        Ok(Self(fd.into(), Process::current()))
    }

    /// `delay` is under a second.
    pub fn set(&self, delay: Duration) {
        if self.1.is_ancestor() {
            return;
        }
        // SAFETY: the struct is plain integers, and is only read. These arguments cannot fail.
        unsafe {
            let mut time: libc::itimerspec = std::mem::zeroed();
            time.it_value.tv_nsec = delay.subsec_nanos() as _;
            libc::timerfd_settime(self.0.as_raw_fd(), 0, &time, std::ptr::null_mut());
        }
    }

    pub fn clear(&self) {
        // Fails only when it has not run out.
        let _ = self.1.check().map(|()| (&self.0).read(&mut [0; 8]));
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// An epoll instance: one descriptor that is readable while any of its members is.
pub(crate) struct FdSet(OwnedFd, Process);

impl FdSet {
    /// The members get the key 0.
    pub fn of(members: &[BorrowedFd<'_>]) -> Result<Self, Errno> {
        // SAFETY: the descriptor is new.
        let set =
            Self(unsafe { own(libc::epoll_create1(libc::EPOLL_CLOEXEC)) }?, Process::current());
        members.iter().try_for_each(|&member| set.add(member, 0))?;
        Ok(set)
    }

    pub fn is_inherited(&self) -> bool {
        self.1.is_ancestor()
    }

    pub fn add(&self, member: BorrowedFd<'_>, key: u64) -> Result<(), Errno> {
        self.1.check()?;
        let mut event = libc::epoll_event { events: libc::EPOLLIN as u32, u64: key };
        // SAFETY: both descriptors are open, and `event` is only read.
        Errno::check(unsafe {
            libc::epoll_ctl(self.as_raw_fd(), libc::EPOLL_CTL_ADD, member.as_raw_fd(), &mut event)
        })
    }

    /// Closing a member is not enough while a forked child has a copy of it.
    pub fn remove(&self, member: BorrowedFd<'_>) {
        if self.is_inherited() {
            return;
        }
        let set = self.as_raw_fd();
        let member = member.as_raw_fd();
        // SAFETY: both descriptors are open. The call fails only for one that is no member.
        unsafe { libc::epoll_ctl(set, libc::EPOLL_CTL_DEL, member, std::ptr::null_mut()) };
    }

    /// The key of one readable member. Readable members take turns.
    pub fn readable_member(&self) -> Result<Option<u64>, Errno> {
        self.1.check()?;
        let mut event = libc::epoll_event { events: 0, u64: 0 };
        // SAFETY: there is room for one event.
        let ready = unsafe { libc::epoll_wait(self.as_raw_fd(), &mut event, 1, 0) };
        Ok((Errno::unless_empty(Errno::check_count(ready))? == Some(1)).then_some(event.u64))
    }
}

impl AsFd for FdSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for FdSet {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
