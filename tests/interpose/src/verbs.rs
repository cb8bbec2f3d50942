//! The functions whose arguments or answers a hook can change.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

use crate::c::*;
use crate::hooks::*;
use crate::plain::real;

/// The provider's own table. The tests have one provider.
static OPS: OnceLock<Ops> = OnceLock::new();

struct Ops(ibv_context_ops);
unsafe impl Send for Ops {}
unsafe impl Sync for Ops {}

fn ops() -> &'static ibv_context_ops {
    &OPS.get().unwrap().0
}

/// Completions that were taken out of a CQ, by its address, and are still to be delivered.
static STASH: Mutex<VecDeque<(usize, ibv_wc)>> = Mutex::new(VecDeque::new());

fn code(outcome: Result<c_int, c_int>) -> c_int {
    outcome.unwrap_or_else(|errno| errno)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_device_list(len: *mut c_int) -> *mut *mut ibv_device {
    let list = enter("ibv_get_device_list", || {
        let list = real!(ibv_get_device_list(len) -> *mut *mut ibv_device);
        match run_device_list() {
            Some(None) => unsafe { *len = 0 },
            // libibverbs shares its devices between lists, so the hook gets copies.
            Some(Some(transport_type)) => unsafe {
                let copy =
                    |i| Box::into_raw(Box::new(ibv_device { transport_type, ..**list.add(i) }));
                let copies: Vec<_> = (0..*len as usize).map(copy).collect();
                real!(ibv_free_device_list(list) -> ());
                return copies.leak().as_mut_ptr();
            },
            None => {}
        }
        list
    });
    list.unwrap_or(null_mut())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    if !matches!(run_device_list(), Some(Some(_))) {
        real!(ibv_free_device_list(list) -> ());
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    let context = enter("ibv_open_device", || real!(ibv_open_device(device) -> *mut ibv_context));
    let context = context.unwrap_or(null_mut());
    if let Some(ibv_context { ops, .. }) = unsafe { context.as_mut() } {
        OPS.get_or_init(|| Ops(*ops));
        ops.post_send = Some(post_send);
        ops.post_recv = Some(post_recv);
        ops.post_srq_recv = Some(post_srq_recv);
        ops.poll_cq = Some(poll_cq);
        ops.req_notify_cq = Some(req_notify_cq);
        ops.alloc_mw = Some(alloc_mw);
        ops.dealloc_mw = Some(dealloc_mw);
    }
    context
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_device(
    context: *mut c_void,
    attr: *mut ibv_device_attr,
) -> c_int {
    code(enter("ibv_query_device", || {
        let code = real!(ibv_query_device(context, attr) -> c_int);
        run_device(unsafe { &mut *attr });
        code
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_port(
    context: *mut c_void,
    port: u8,
    attr: *mut ibv_port_attr,
) -> c_int {
    code(enter("ibv_query_port", || {
        let code = real!(ibv_query_port(context, port, attr) -> c_int);
        run_port(unsafe { &mut *attr });
        code
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_pkey(
    context: *mut c_void,
    port: u8,
    index: c_int,
    pkey: *mut u16,
) -> c_int {
    let answer = || match run_pkey(index) {
        Some(value) => {
            unsafe { *pkey = value.to_be() };
            0
        }
        None => real!(ibv_query_pkey(context, port, index, pkey) -> c_int),
    };
    enter("ibv_query_pkey", answer).unwrap_or(-1)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut c_void,
    entries: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let answer = || {
        let filled = real!(_ibv_query_gid_table(context, entries, room, flags, size) -> isize);
        let Ok(count) = usize::try_from(filled) else { return filled };
        let entries = unsafe { std::slice::from_raw_parts_mut(entries, room) };
        let mut table = entries[..count].to_vec();
        run_gids(&mut table);
        entries[..table.len()].copy_from_slice(&table);
        table.len() as isize
    };
    enter("ibv_query_gid_table", answer).unwrap_or_else(|errno| -errno as isize)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut c_void,
    start: *mut c_void,
    len: usize,
    iova: u64,
    access: u32,
) -> *mut c_void {
    let register = || {
        run_iova(iova, access);
        real!(ibv_reg_mr_iova2(pd, start, len, iova, access) -> *mut c_void)
    };
    enter("ibv_reg_mr_iova2", register).unwrap_or(null_mut())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_dmabuf_mr(
    pd: *mut c_void,
    offset: u64,
    len: usize,
    address: u64,
    fd: c_int,
    access: c_int,
) -> *mut c_void {
    let register = || match run_dmabuf(offset, len, address, access as u32) {
        Some(()) => real!(ibv_reg_mr(pd, address as *mut c_void, len, access) -> *mut c_void),
        None => real!(ibv_reg_dmabuf_mr(pd, offset, len, address, fd, access) -> *mut c_void),
    };
    enter("ibv_reg_dmabuf_mr", register).unwrap_or(null_mut())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_init_qp_attr(
    id: *mut c_void,
    attr: *mut ibv_qp_attr,
    mask: *mut c_int,
) -> c_int {
    let answer = || {
        let code = real!(rdma_init_qp_attr(id, attr, mask) -> c_int);
        run_cm_attrs(unsafe { &mut *attr });
        code
    };
    enter("rdma_init_qp_attr", answer).unwrap_or(-1)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_cq(
    context: *mut c_void,
    entries: c_int,
    id: *mut c_void,
    channel: *mut c_void,
    vector: c_int,
) -> *mut c_void {
    if let Some(errno) = (!channel.is_null()).then(run_notifying_cq).flatten().flatten() {
        set_errno(errno);
        return null_mut();
    }
    let create = || real!(ibv_create_cq(context, entries, id, channel, vector) -> *mut c_void);
    enter("ibv_create_cq", create).unwrap_or(null_mut())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_qp(
    pd: *mut c_void,
    attr: *mut ibv_qp_init_attr,
) -> *mut ibv_qp {
    unsafe { create_qp(attr, || real!(ibv_create_qp(pd, attr) -> *mut ibv_qp)) }
}

/// Puts the hooks of `ibv_create_qp` around `real`, which reads and writes `attr`.
pub(crate) unsafe fn create_qp(
    attr: *mut ibv_qp_init_attr,
    real: impl FnOnce() -> *mut ibv_qp,
) -> *mut ibv_qp {
    if let Some(errno) = run_create_qp(unsafe { &*attr }).flatten() {
        set_errno(errno);
        return null_mut();
    }
    let qp = enter("ibv_create_qp", real).unwrap_or(null_mut());
    if let Some(qp) = unsafe { qp.as_mut() } {
        run_qp_number(&mut qp.qp_num);
        run_granted(unsafe { &mut (*attr).cap });
    }
    qp
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_modify_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: u32,
) -> c_int {
    let real = |attr: &mut ibv_qp_attr, mask: u32| {
        let resets = attr.qp_state == IBV_QPS_RESET;
        let subject = unsafe { *qp };
        let code = real!(ibv_modify_qp(qp, &raw mut *attr, mask) -> c_int);
        if code == 0 && resets {
            clean_cqs(&subject);
        }
        code
    };
    let mut attr = unsafe { *attr };
    SUBJECT.set(Some(unsafe { *qp }));
    code(enter("ibv_modify_qp", || {
        run_modify(&mut attr, mask, &real).unwrap_or_else(|| real(&mut attr, mask))
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: u32,
    init: *mut c_void,
) -> c_int {
    let real = |attr: &mut ibv_qp_attr, mask: u32| real!(ibv_query_qp(qp, &raw mut *attr, mask, init) -> c_int);
    let attr = unsafe { &mut *attr };
    SUBJECT.set(Some(unsafe { *qp }));
    code(enter("ibv_query_qp", || run_query(attr, mask, &real).unwrap_or_else(|| real(attr, mask))))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    code(enter("ibv_destroy_qp", || {
        let subject = unsafe { *qp };
        let code = real!(ibv_destroy_qp(qp) -> c_int);
        if code == 0 {
            clean_cqs(&subject);
            SUBJECT.set(Some(subject));
            run_destroy_qp();
        }
        code
    }))
}

fn clean_cqs(qp: &ibv_qp) {
    if run_clean_cq() != Some(true) {
        return;
    }
    let mut stash = STASH.lock().unwrap();
    for cq in [qp.send_cq, qp.recv_cq] {
        let mut wc = ibv_wc::default();
        while unsafe { ops().poll_cq.unwrap()(cq, 1, &mut wc) } == 1 {
            stash.push_back((cq as usize, wc));
        }
        stash.retain(|(of, wc)| *of != cq as usize || wc.qp_num != qp.qp_num);
    }
}

unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, room: c_int, into: *mut ibv_wc) -> c_int {
    let poll = || {
        let into = unsafe { std::slice::from_raw_parts_mut(into, room as usize) };
        let before = has_hook::on_overwrite().then(|| into.to_vec());
        let mut count = 0;
        if run_clean_cq().is_some() {
            STASH.lock().unwrap().retain(|&(of, wc)| {
                let deliver = of == cq as usize && count < into.len();
                if deliver {
                    into[count] = wc;
                    count += 1;
                }
                !deliver
            });
        }
        let fetched = unsafe {
            ops().poll_cq.unwrap()(cq, room - count as c_int, into[count..].as_mut_ptr())
        };
        let Ok(fetched) = usize::try_from(fetched) else { return fetched };
        count += fetched;
        for (old, new) in before.iter().flatten().zip(&mut into[..count]) {
            run_overwrite(old, new);
        }
        if has_hook::on_poll() {
            let mut completions = into[..count].to_vec();
            run_poll(&mut completions);
            count = completions.len();
            into[..count].copy_from_slice(&completions);
        }
        count as c_int
    };
    enter("ibv_poll_cq", poll).unwrap_or(-1)
}

macro_rules! post {
    ($function:ident, $name:literal, $queue:ty, $wr:ty, $hook:ident, $run:ident, $subject:expr) => {
        unsafe extern "C" fn $function(
            queue: *mut $queue,
            first: *mut $wr,
            bad: *mut *mut $wr,
        ) -> c_int {
            let real = || unsafe { ops().$function.unwrap()(queue, first, bad) };
            let post = || unsafe {
                if !has_hook::$hook() {
                    return real();
                }
                SUBJECT.set($subject(queue.as_ref()));
                let list: Vec<*mut $wr> = std::iter::successors(Some(first), |&wr| {
                    Some((*wr).next).filter(|next| !next.is_null())
                })
                .collect();
                match $run(&list.iter().map(|&wr| *wr).collect::<Vec<_>>()).unwrap() {
                    Posting::RefuseAfter(taken, errno) if taken < list.len() => {
                        if let Some(&last) = list[..taken].last() {
                            (*last).next = null_mut();
                            assert_eq!(real(), 0);
                            (*last).next = list[taken];
                        }
                        *bad = list[taken];
                        errno
                    }
                    Posting::TakeAndFail(errno) => {
                        assert_eq!(real(), 0);
                        errno
                    }
                    Posting::Lose => 0,
                    _ => real(),
                }
            };
            enter($name, post).unwrap_or_else(|errno| {
                unsafe { *bad = first };
                errno
            })
        }
    };
}
post!(
    post_send,
    "ibv_post_send",
    ibv_qp,
    ibv_send_wr,
    on_post_send,
    run_post_send,
    Option::<&_>::copied
);
post!(
    post_recv,
    "ibv_post_recv",
    ibv_qp,
    ibv_recv_wr,
    on_post_recv,
    run_post_recv,
    Option::<&_>::copied
);
post!(
    post_srq_recv,
    "ibv_post_srq_recv",
    ibv_srq,
    ibv_recv_wr,
    on_post_recv,
    run_post_recv,
    |_| None
);

unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    code(enter("ibv_req_notify_cq", || unsafe { ops().req_notify_cq.unwrap()(cq, solicited_only) }))
}

unsafe extern "C" fn alloc_mw(pd: *mut ibv_pd, kind: ibv_mw_type) -> *mut ibv_mw {
    enter("ibv_alloc_mw", || unsafe { ops().alloc_mw.unwrap()(pd, kind) }).unwrap_or(null_mut())
}

unsafe extern "C" fn dealloc_mw(mw: *mut ibv_mw) -> c_int {
    code(enter("ibv_dealloc_mw", || unsafe { ops().dealloc_mw.unwrap()(mw) }))
}
