//! Type 2 memory windows.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::{fmt, mem, ptr};

use super::registration::{Keys, Registration};
use crate::backend::Binding;
use crate::device::{Object, Pd};
use crate::error::{Error, ErrorKind, PostError, Result};
use crate::kinds::{Access, RequestKind};
use crate::memory::{Exposed, Memory, Region, RegionKind};
use crate::sys;
use crate::values::RemoteSlice;
use crate::wait::lock;

/// Lends the peer of one queue pair a range of a region, until it is taken back.
///
/// A region's own key opens all of it, to every peer, for as long as it is registered. A window has
/// a key of its own, for one range and one peer, and revoking it is much cheaper than deregistering.
///
/// 1. Make it with [`Qp::alloc_window`](crate::Qp::alloc_window).
/// 2. Post [`Request::bind`](crate::Request::bind). The completion gives the window back.
/// 3. Send its [`remote`](Self::remote) to the peer.
/// 4. End the loan with [`Request::invalidate`](crate::Request::invalidate), or let the peer end it
///    with [`send_with_invalidate`](crate::Request::send_with_invalidate). The window can then be
///    bound again, with a new key. Dropping the window or its queue pair ends the loan too.
///
/// ```
/// # use qpair::*;
/// # use std::time::Duration;
/// # let device = Device::open_default()?;
/// # let pd = device.alloc_pd()?;
/// # let mut cq = device.create_cq(64)?;
/// # let qp = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
/// # let peer = qp.endpoint();
/// # let mut qp = qp.into_rtr(&peer)?.into_rts()?;
/// let store = pd.expose(Allocation::new(1 << 20)?, Access::NONE)?;
/// let window = qp.alloc_window()?;
/// qp.post(1, Request::bind(window, store.slice(4096..8192)?, Access::READ))?;
///
/// let Memory::Window(window) = cq.wait(Duration::from_secs(1))?.into_memory() else { panic!() };
/// let for_the_peer: RemoteSlice = window.remote().expect("the bind succeeded");
/// qp.post(2, Request::invalidate(window))?;
/// # Ok::<(), Error>(())
/// ```
///
/// # On soft-RoCE
///
/// **rxe does not confine a peer to the window.** While it is bound, a peer that ignores its bounds
/// can read or write, as the window allows, the whole registration that the range is part of. Give
/// what must stay private a registration of its own. `qpair check` tries this on any device, and
/// warns.
///
/// When rxe retries a request, it also runs the binds behind it a second time. That stalls the
/// queue pair on Linux 6.1, and on 6.12 fails it with nothing but flushes. So on rxe the library
/// holds a bind back until the requests before it are done, behind an empty read that takes one
/// place in the send queue. It cannot if the peer's queue pair allows no reads, or if the
/// connection's read depth is 0: there, bind only after the earlier requests have completed.
#[doc(alias = "ibv_mw")]
pub struct Window(Box<WindowState>);

/// The C object, which the window and its QP race to deallocate: a QP with a bound window cannot
/// be destroyed.
pub(crate) struct WindowCell(Mutex<Option<sys::Mw>>);

struct WindowState {
    cell: Arc<WindowCell>,
    /// Valid while both the window and its QP exist.
    address: usize,
    qp_serial: u64,
    qp_num: u32,
    key: u32,
    bound: Option<Lending>,
    /// What a bind in flight, or one that failed, asked for.
    wanted: Option<Lending>,
    /// A bind or invalidation failed, so the device's view of the window is unknown.
    spoiled: bool,
}

/// A range of any kind of region, and what the peer may do with it.
pub(crate) struct Lending {
    range: Memory,
    /// Without a key.
    remote: RemoteSlice,
    /// The address of the C object, which `range` keeps.
    mr: usize,
    keys: Keys,
    /// Why it must not be bound.
    refusal: Option<PostError>,
}

impl Lending {
    fn new<K: RegionKind>(range: Region<K>, access: Access) -> Self {
        let access = access & Access::all();
        let refusal = if range.is_empty() {
            Some(PostError::EmptyWindow)
        } else if !K::WRITABLE && !Access::READ.contains(access) {
            // The program may hold a `&[u8]` of it.
            Some(PostError::Unsupported {
                reason: "a read-only region is lent only with `Access::READ`",
            })
        } else {
            let Registration { source, config, .. } = &*range.registration;
            K::WRITERS
                .why_not_lendable(source, *config)
                .map(|reason| PostError::Unsupported { reason })
        };
        Self {
            remote: RemoteSlice::from_region(range.address(), range.len(), 0, access),
            mr: range.as_raw().expose_provenance(),
            keys: range.registration.keys,
            range: K::into_memory(range),
            refusal,
        }
    }
}

impl WindowCell {
    /// Whether the window is gone now.
    fn deallocate(&self) -> bool {
        let mut cell = lock(&self.0);
        *cell = cell.take().and_then(|mw| mw.destroy().err()).map(|(_, mw)| mw);
        cell.is_none()
    }
}

/// The windows of one queue pair.
#[derive(Default)]
pub(crate) struct WindowList(Vec<Arc<WindowCell>>);

impl WindowList {
    pub fn add(&mut self, window: Arc<WindowCell>) {
        push_and_prune(&mut self.0, window, |window| Arc::strong_count(window) > 1);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn deallocate_all(&mut self) {
        self.0.drain(..).for_each(|window| _ = window.deallocate());
    }
}

/// Prunes only a full list, and then leaves room for as many again. So a push costs the same on
/// average, however long the list is.
fn push_and_prune<T>(list: &mut Vec<T>, item: T, is_in_use: impl FnMut(&T) -> bool) {
    if list.len() == list.capacity() {
        list.retain(is_in_use);
        list.reserve(list.len());
    }
    list.push(item);
}

impl Window {
    pub(crate) fn alloc(pd: &Pd, qp_serial: u64, qp_num: u32) -> Result<(Self, Arc<WindowCell>)> {
        let name = pd.device.name();
        if !pd.device.info().windows {
            let message = format!("{name} has no type 2 memory windows; expose a region instead");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let mut mw = sys::Mw::alloc(&pd.handle).map_err(|errno| {
            pd.device.cannot_create(
                Object::Window,
                format_args!("allocate a window on {name}"),
                errno,
            )
        })?;
        let address = mw.as_ptr().expose_provenance();
        let key = mw.first_key();
        let cell = Arc::new(WindowCell(Mutex::new(Some(mw))));
        let state = WindowState {
            cell: cell.clone(),
            address,
            qp_serial,
            qp_num,
            key,
            bound: None,
            wanted: None,
            spoiled: false,
        };
        Ok((Self(Box::new(state)), cell))
    }

    /// What the peer needs to use the window; `None` unless it is bound.
    pub fn remote(&self) -> Option<RemoteSlice> {
        let lent = self.0.bound.as_ref().filter(|_| !self.0.spoiled)?.remote;
        Some(RemoteSlice::from_region(
            lent.address(),
            lent.len() as usize,
            self.0.key,
            lent.access(),
        ))
    }

    /// Ends the loan if `key` is this window's key on the queue pair `qp_num`. A range of another
    /// kind is dropped.
    pub(crate) fn invalidated_by_peer(&mut self, qp_num: u32, key: u32) -> Option<Region<Exposed>> {
        let ours = key == self.0.key && qp_num == self.0.qp_num;
        let range = self.0.bound.take_if(|_| ours)?.range;
        if let Memory::Exposed(region) = range { Some(region) } else { None }
    }

    /// The C handle, valid while the window and its QP exist. It stays ours.
    pub fn as_raw(&self) -> *mut sys::ibv_mw {
        ptr::with_exposed_provenance_mut(self.0.address)
    }

    pub(crate) fn key(&self) -> u32 {
        self.0.key
    }

    /// Only the low 8 bits of a key are ours to change.
    #[doc(alias = "ibv_inc_rkey")]
    pub(crate) fn next_key(&self) -> u32 {
        self.0.key & !0xff | u32::from((self.0.key as u8).wrapping_add(1))
    }

    pub(crate) fn want_bound<K: RegionKind>(&mut self, range: Region<K>, access: Access) {
        self.want(Some(Lending::new(range, access)));
    }

    pub(crate) fn want(&mut self, loan: Option<Lending>) {
        if !self.0.spoiled {
            self.0.wanted = loan;
        }
    }

    pub(crate) fn check_use(&self, qp_serial: u64, must_be_bound: bool) -> Result<(), PostError> {
        match (self.0.qp_serial == qp_serial, self.0.spoiled, self.0.bound.is_some()) {
            (false, _, _) => Err(PostError::ForeignWindow),
            (_, true, _) => Err(PostError::WindowSpoiled),
            (_, _, true) if !must_be_bound => Err(PostError::WindowBound),
            (_, _, false) if must_be_bound => Err(PostError::WindowNotBound),
            _ => Ok(()),
        }
    }

    pub(crate) fn binding(&self, pd: usize) -> Result<Binding, PostError> {
        let wanted = self.0.wanted.as_ref().ok_or(PostError::EmptyWindow)?;
        wanted.refusal.map_or(Ok(()), Err)?;
        if wanted.keys.pd != pd {
            return Err(PostError::ForeignPd);
        }
        Ok(Binding {
            window: self.as_raw(),
            key: self.0.key,
            next_key: self.next_key(),
            region: ptr::with_exposed_provenance_mut(wanted.mr),
            region_key: wanted.keys.local,
            address: wanted.remote.address(),
            len: wanted.remote.len(),
            access: wanted.remote.access(),
        })
    }

    /// Records the result of this window's request.
    pub(crate) fn settle(&mut self, kind: RequestKind, succeeded: bool) {
        if !succeeded {
            self.0.spoiled = true;
        } else if kind == RequestKind::Bind {
            (self.0.key, self.0.bound) = (self.next_key(), self.0.wanted.take());
        } else {
            // This can drop the range's owner, in the middle of a poll. Its panic would lose the
            // request's result, and leave its slot taken.
            let loan = AssertUnwindSafe(self.0.bound.take());
            let _ = catch_unwind(|| drop(loan));
        }
    }

    /// Providers read the present key from the C object, and for type 2 leave it to us to keep
    /// that current.
    pub(crate) fn publish_key(&self) {
        if let Some(mw) = lock(&self.0.cell.0).as_mut() {
            mw.set_key(self.0.key);
        }
    }
}

impl Drop for WindowState {
    fn drop(&mut self) {
        if !self.cell.deallocate() {
            // The peer may still reach the range.
            mem::forget((self.bound.take(), self.wanted.take(), self.cell.clone()));
        }
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window(of QP {}: {:?})", self.0.qp_num, self.remote())
    }
}

#[cfg(test)]
mod tests {
    use super::push_and_prune;

    /// With 1,023 in use, a list of 1,024 is full again after every pruning unless it grows.
    #[test]
    fn a_new_window_costs_the_same_however_many_there_are() {
        for in_use in [0, 1000, 1023, 4000, 4095, usize::MAX] {
            let mut list = Vec::new();
            let mut looks = 0;
            for count in 1..=20_000 {
                push_and_prune(&mut list, count, |&number| {
                    looks += 1;
                    number <= in_use
                });
                assert!(looks <= 3 * count, "{looks} looks for {count} windows");
                assert!(list.len() <= 4 * in_use.min(count) + 4, "dropped windows pile up");
            }
        }
    }
}
