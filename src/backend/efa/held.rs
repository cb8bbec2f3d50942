//! Requests that an SRD queue pair holds back, for the polling thread to post.
//!
//! SRD has no order, so a request that must follow others can be posted only once their completions
//! have been polled. libefa lets two threads post to one queue pair. It does not let one post while
//! another modifies, queries or destroys it, and the lock here keeps those apart.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};

use super::calls::{self, SrdRequest};
use crate::backend::HeldRequests;
use crate::sys::process::Process;
use crate::sys::{IBV_QPS_RESET, IBV_QPS_RTS, IBV_QPS_SQD, ibv_qp};
use crate::wait::lock;

pub(super) struct HeldPages {
    qp: *mut ibv_qp,
    /// `None` once the queue pair may have been destroyed.
    requests: Mutex<Option<HashMap<u64, SrdRequest>>>,
    /// A forked child leaves the lock alone, since a thread that it lacks may hold it.
    process: Process,
}

// SAFETY: rdma-core's objects are not tied to a thread, and the pointers are followed here only
// under the lock.
unsafe impl Send for HeldPages {}
// SAFETY: as above.
unsafe impl Sync for HeldPages {}

impl HeldPages {
    /// # Safety
    /// `qp` was made by `Qp::create_srd`, and lives until `close`. It is modified or queried only
    /// inside `exclusively`.
    pub unsafe fn new(qp: *mut ibv_qp) -> Self {
        Self { qp, requests: Mutex::new(Some(HashMap::new())), process: Process::current() }
    }

    pub fn qp(&self) -> Option<*mut ibv_qp> {
        self.process.check().ok().map(|()| self.qp)
    }

    fn lock(&self) -> Option<MutexGuard<'_, Option<HashMap<u64, SrdRequest>>>> {
        self.process.check().ok().map(|()| lock(&self.requests))
    }

    /// # Safety
    /// `request` has one piece. What it names stays valid until the device is done with it, it is
    /// forgotten, `post` fails for it, or the queue pair is reset or destroyed.
    pub unsafe fn hold(&self, id: u64, request: SrdRequest) {
        if let Some(Some(requests)) = self.lock().as_deref_mut() {
            requests.insert(id, request);
        }
    }

    pub fn exclusively<R>(&self, call: impl FnOnce() -> R) -> R {
        let mut guard = self.lock();
        let answer = call();
        if let Some(Some(requests)) = guard.as_deref_mut() {
            // SAFETY: it is not closed, so the queue pair is live. Only `call` writes its state.
            if unsafe { (*self.qp).state } == IBV_QPS_RESET {
                requests.clear();
            }
        }
        answer
    }

    pub fn close(&self) {
        if let Some(mut requests) = self.lock() {
            *requests = None;
        }
    }
}

// SAFETY: both take the request out of the map, from which alone it is posted. libefa posts all of
// a session or nothing.
unsafe impl HeldRequests for HeldPages {
    fn post(&self, id: u64) -> bool {
        let mut guard = self.lock();
        let Some(Some(requests)) = guard.as_deref_mut() else { return false };
        let Some(request) = requests.remove(&id) else { return false };
        // SAFETY: while we hold the lock, the queue pair is live and keeps its state. The request
        // is as `hold` asks.
        unsafe {
            // A refusal must not be risked: libefa reads its verdict after it has unlocked the
            // queue, so another thread's post could take ours for its own.
            matches!((*self.qp).state, IBV_QPS_RTS | IBV_QPS_SQD)
                && calls::post(self.qp, &[request], &[]).is_ok()
        }
    }

    fn forget(&self, id: u64) {
        if let Some(Some(requests)) = self.lock().as_deref_mut() {
            requests.remove(&id);
        }
    }
}
