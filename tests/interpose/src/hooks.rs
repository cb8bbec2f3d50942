//! What a test can change.
#![allow(clippy::unused_unit, reason = "the macro gives every hook a result")]

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::rc::Rc;

use crate::c::*;

/// Removes its hooks when dropped.
#[must_use]
#[derive(Default)]
pub struct Guard(Vec<Box<dyn FnOnce()>>);

impl Guard {
    pub fn and(mut self, mut other: Self) -> Self {
        self.0.append(&mut other.0);
        self
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.drain(..).rev().for_each(|undo| undo());
    }
}

/// The real `ibv_modify_qp` or `ibv_query_qp`, for the QP of the call.
pub type RealAttrCall<'a> = &'a dyn Fn(&mut ibv_qp_attr, u32) -> c_int;

macro_rules! hooks {
    ($($(#[$doc:meta])* $install:ident, $run:ident($($arg:ident: $type:ty),*) -> $result:ty;)*) => {$(
        mod $install {
            use super::*;
            pub type Hook = Box<dyn FnMut($($type),*) -> $result>;
            thread_local!(pub static HOOK: RefCell<Option<Hook>> = const { RefCell::new(None) });
        }

        $(#[$doc])*
        pub fn $install(hook: impl FnMut($($type),*) -> $result + 'static) -> Guard {
            let before = $install::HOOK.replace(Some(Box::new(hook)));
            Guard(vec![Box::new(move || $install::HOOK.set(before))])
        }

        /// `None` if there is no hook, or it is running already.
        pub(crate) fn $run($($arg: $type),*) -> Option<$result> {
            $install::HOOK.try_with(|hook| Some(hook.try_borrow_mut().ok()?.as_mut()?($($arg),*))).ok()?
        }
    )*
        /// So that a call without a hook allocates nothing.
        #[allow(dead_code)]
        pub(crate) mod has_hook {$(
            pub fn $install() -> bool {
                let is_set = |hook: &std::cell::RefCell<Option<_>>| hook.try_borrow().is_ok_and(|hook| hook.is_some());
                super::$install::HOOK.try_with(is_set).unwrap_or(false)
            }
        )*}
    };
}

hooks! {
    /// Sees the name of each call that qpair makes, and may fail it with an errno.
    on_call, run_call(name: &'static str) -> Option<c_int>;
    /// Replaces `ibv_modify_qp`.
    on_modify, run_modify(attr: &mut ibv_qp_attr, mask: u32, real: RealAttrCall) -> c_int;
    /// Replaces `ibv_query_qp`.
    on_query, run_query(attr: &mut ibv_qp_attr, mask: u32, real: RealAttrCall) -> c_int;
    /// Edits the answer of `ibv_query_device`.
    on_device, run_device(attr: &mut ibv_device_attr) -> ();
    /// Edits the answer of `ibv_query_port`.
    on_port, run_port(attr: &mut ibv_port_attr) -> ();
    /// Edits the GID table.
    on_gids, run_gids(table: &mut Vec<ibv_gid_entry>) -> ();
    /// Gives the P_Key at an index.
    on_pkey, run_pkey(index: c_int) -> u16;
    /// Gives the transport of every listed device; `None` empties the list.
    on_device_list, run_device_list() -> Option<ibv_transport_type>;
    /// May fail `ibv_create_qp` with an errno.
    on_create_qp, run_create_qp(attr: &ibv_qp_init_attr) -> Option<c_int>;
    /// May change the number that a new QP shows to the program.
    on_qp_number, run_qp_number(qp_num: &mut u32) -> ();
    /// Edits the capacities that creating a QP grants.
    on_granted, run_granted(cap: &mut ibv_qp_cap) -> ();
    /// Runs when the [`subject`] has been destroyed.
    on_destroy_qp, run_destroy_qp() -> ();
    /// Edits the answer of `rdma_init_qp_attr`.
    on_cm_attrs, run_cm_attrs(attr: &mut ibv_qp_attr) -> ();
    /// May fail `ibv_create_cq` with an errno, if it is given a completion channel.
    on_notifying_cq, run_notifying_cq() -> Option<c_int>;
    /// Sees the offset, length, address and access of `ibv_reg_dmabuf_mr`, which then registers
    /// the host memory at that address.
    on_dmabuf, run_dmabuf(offset: u64, len: usize, address: u64, access: u32) -> ();
    /// Sees the iova and the access of `ibv_reg_mr_iova2`.
    on_iova, run_iova(iova: u64, access: u32) -> ();
    /// Sees each list for `ibv_post_send`, and says what becomes of it.
    on_post_send, run_post_send(list: &[ibv_send_wr]) -> Posting;
    /// The same for `ibv_post_recv`.
    on_post_recv, run_post_recv(list: &[ibv_recv_wr]) -> Posting;
    /// Runs when `ibv_get_cq_event` has read an event, before the caller learns of it.
    on_cq_event, run_cq_event() -> ();
    /// Edits what `ibv_poll_cq` brought.
    on_poll, run_poll(completions: &mut Vec<ibv_wc>) -> ();
    /// Edits a completion, knowing what its place in the caller's array held before the poll.
    on_overwrite, run_overwrite(old: &ibv_wc, new: &mut ibv_wc) -> ();
    /// Says whether RESET and destroy remove the QP's completions from its CQs.
    on_clean_cq, run_clean_cq() -> bool;
}

/// What a provider does with a list of requests.
#[derive(Clone, Copy)]
pub enum Posting {
    Take,
    /// Takes this many, and refuses the next with the errno.
    RefuseAfter(usize, c_int),
    /// Takes all, then fails without naming one, as rxe does when its doorbell fails.
    TakeAndFail(c_int),
    /// Reports success, and never completes them.
    Lose,
}

/// Fails every call of `function`.
pub fn fail(function: &'static str, errno: c_int) -> Guard {
    on_call(move |name| (name == function).then_some(errno))
}

/// Records the name of each call that qpair makes.
pub fn record() -> (Guard, Rc<RefCell<Vec<&'static str>>>) {
    let calls = Rc::new(RefCell::new(Vec::new()));
    let log = calls.clone();
    let guard = on_call(move |name| {
        log.borrow_mut().push(name);
        None
    });
    (guard, calls)
}

/// The QP of the modify, query, post or destroy that a hook runs for, as it was before the call.
pub fn subject() -> ibv_qp {
    SUBJECT.get().expect("the hook is about a queue pair")
}

/// Takes what an imitated provider would have done to this thread's memory, had it been real.
pub fn corruptions() -> Vec<String> {
    CORRUPTIONS.take()
}

pub(crate) fn note_corruption(what: String) {
    CORRUPTIONS.with_borrow_mut(|all| all.push(what));
}

thread_local! {
    pub(crate) static SUBJECT: Cell<Option<ibv_qp>> = const { Cell::new(None) };
    static CORRUPTIONS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    static STARTED: Cell<bool> = const { Cell::new(false) };
}

/// Runs one C function, or gives the errno to fail it with. Calls that rdma-core makes to itself
/// meanwhile are not qpair's, and are never failed.
pub(crate) fn enter<R>(name: &'static str, call: impl FnOnce() -> R) -> Result<R, c_int> {
    if !STARTED.replace(true) {
        crate::drivers::imitate_from_environment();
    }
    if let Some(errno) = (DEPTH.get() == 0).then(|| run_call(name)).flatten().flatten() {
        return Err(set_errno(errno));
    }
    DEPTH.set(DEPTH.get() + 1);
    let result = call();
    DEPTH.set(DEPTH.get() - 1);
    Ok(result)
}

pub(crate) fn set_errno(errno: c_int) -> c_int {
    unsafe { *libc::__errno_location() = errno };
    errno
}
