//! What wakes a thread that sleeps on a CQ.
//!
//! Whoever reads a completion channel may get another CQ's event. So each CQ has a bell of its own,
//! which the reader rings, and a sleeper watches both.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{CompletionChannel, CqHandle};
use crate::device::Device;
use crate::error::{CHANGED_CREDENTIALS, Error, ErrorKind, Result};
use crate::kinds::CqId;
use crate::sys::fd::{Alarm, Bell};
use crate::sys::{self, Errno};
use crate::wait::lock;

/// A C completion channel, and the CQs that share it.
pub(super) struct Channel {
    pub handle: Arc<sys::CompChannel>,
    wakers: Mutex<HashMap<CqId, Arc<Waker>>>,
}

impl Channel {
    pub const CREATE: &str = "create a completion channel";

    pub fn new(device: &Device) -> Result<Arc<Self>> {
        device.require_usable()?;
        let handle = sys::CompChannel::create(device.context());
        let handle = Arc::new(handle.map_err(|errno| Error::os(Self::CREATE, errno))?);
        Ok(Arc::new(Self { handle, wakers: Mutex::default() }))
    }

    pub fn waker(&self, cq: CqId) -> Option<Arc<Waker>> {
        lock(&self.wakers).get(&cq).cloned()
    }

    /// Reads and acknowledges all events, and passes on those that are not the `reader`'s.
    pub fn dispatch(&self, reader: Option<CqId>) -> Result<()> {
        let failed = |errno| Error::os("read the completion channel", errno);
        while let Some(cq) = self.handle.take_event().map_err(failed)?.map(CqId) {
            if Some(cq) != reader {
                self.waker(cq).inspect(|waker| waker.bell.ring());
            }
        }
        Ok(())
    }
}

pub(super) struct Waker {
    bell: Bell,
    /// For work that needs time to pass, where the user's event loop does the sleeping.
    alarm: Option<Alarm>,
}

impl Waker {
    pub fn clear(&self) {
        self.bell.clear();
        self.alarm.as_ref().inspect(|alarm| alarm.clear());
    }

    fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [self.bell.as_fd()].into_iter().chain(self.alarm.as_ref().map(AsFd::as_fd))
    }
}

/// One CQ's ways to wake its sleeper.
pub(super) struct Notifier {
    id: CqId,
    waker: Arc<Waker>,
    /// `None` if the device raises no events for the CQ, or another library has its channel.
    pub channel: Option<Arc<Channel>>,
    /// The user's channel, if the CQ shares one.
    shared: Option<CompletionChannel>,
    /// The kernel has refused to ring a doorbell, so a request that counts as posted never starts.
    has_stalled: AtomicBool,
    is_interrupted: AtomicBool,
}

impl Notifier {
    pub fn new(
        id: CqId,
        channel: Option<Arc<Channel>>,
        shared: Option<CompletionChannel>,
    ) -> Result<Self, Errno> {
        let alarm = shared.as_ref().map(|_| Alarm::new()).transpose()?;
        let waker = Arc::new(Waker { bell: Bell::new()?, alarm });
        let notifier = Self {
            id,
            waker,
            channel,
            shared,
            has_stalled: false.into(),
            is_interrupted: false.into(),
        };
        if let Some(shared) = &notifier.shared {
            lock(&shared.channel.wakers).insert(id, notifier.waker.clone());
            notifier.waker.fds().try_for_each(|fd| shared.readable.add(fd, id.0 as u64))?;
        }
        Ok(notifier)
    }

    pub fn wake(&self) {
        self.waker.bell.ring();
    }

    /// Only a shared channel needs this; the CQ's own waits bound their sleep.
    pub fn wake_after(&self, delay: Duration) {
        self.waker.alarm.as_ref().inspect(|alarm| alarm.set(delay));
    }

    /// Forgets all that would wake the sleeper now.
    pub fn clear(&self) -> Result<()> {
        self.waker.clear();
        self.channel.as_ref().map_or(Ok(()), |channel| channel.dispatch(Some(self.id)))
    }

    /// Fails, once, if a sleeper would wait for a request that will never start.
    pub fn check_stall(&self) -> Result<()> {
        if !self.has_stalled.swap(false, Acquire) {
            return Ok(());
        }
        let diagnosis = (ErrorKind::PermissionDenied, CHANGED_CREDENTIALS.into());
        Err(Error::diagnosed("start a request that was posted", Errno(libc::EACCES), diagnosis))
    }

    /// Fails once after each [`CqHandle::interrupt`].
    pub fn check_interrupt(&self) -> Result<()> {
        if self.is_interrupted.load(Acquire) && self.is_interrupted.swap(false, Acquire) {
            return Err(Error::new(ErrorKind::Interrupted, "the wait on the CQ was interrupted"));
        }
        Ok(())
    }

    /// The descriptors to sleep on, which may be the same one twice.
    pub fn fds(&self) -> [BorrowedFd<'_>; 2] {
        let bell = self.waker.bell.as_fd();
        [bell, self.channel.as_ref().map_or(bell, |channel| channel.handle.fd())]
    }
}

impl CqHandle {
    /// Ends a blocking wait on the CQ with [`Interrupted`](ErrorKind::Interrupted). If no thread
    /// waits, the next wait ends so. No result is lost.
    ///
    /// It takes no lock and allocates nothing, so a signal handler may call it. It ends
    /// [`Cq::wait`](crate::Cq::wait) and every call that borrows the CQ to wait, such as
    /// [`Qp::wait_for_sends`](crate::Qp::wait_for_sends). It does not end a future: drop that.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let mut cq = qpair::Device::open_default()?.create_cq(16)?;
    /// let handle = cq.handle();
    /// std::thread::spawn(move || handle.interrupt());
    /// let error = cq.wait(Duration::from_secs(60)).unwrap_err();
    /// assert_eq!(error.kind(), qpair::ErrorKind::Interrupted);
    /// # Ok::<(), qpair::Error>(())
    /// ```
    pub fn interrupt(&self) {
        self.0.notifier.is_interrupted.store(true, Release);
        self.0.notifier.wake();
    }

    /// Tells the CQ's sleeper that a post was queued, and that its doorbell gave EACCES.
    pub(crate) fn report_stall(&self) {
        self.0.notifier.has_stalled.store(true, Release);
        self.0.notifier.wake();
    }
}

impl Drop for Notifier {
    fn drop(&mut self) {
        if let Some(shared) = self.shared.as_ref().filter(|it| !it.readable.is_inherited()) {
            self.waker.fds().for_each(|fd| shared.readable.remove(fd));
            lock(&shared.channel.wakers).remove(&self.id);
        }
    }
}
