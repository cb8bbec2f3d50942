//! The functions that can only be seen and failed.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;

use crate::hooks::{enter, run_cq_event};

/// The function `name` of the real library.
pub(crate) fn find(name: &CStr) -> usize {
    let is_cm = name.to_bytes().starts_with(b"rdma_");
    let library = if is_cm { c"librdmacm.so.1" } else { c"libibverbs.so.1" };
    let symbol =
        unsafe { libc::dlsym(libc::dlopen(library.as_ptr(), libc::RTLD_NOW), name.as_ptr()) };
    assert!(!symbol.is_null(), "{library:?} has no {name:?}");
    symbol as usize
}

macro_rules! real {
    ($name:ident($($arg:expr),*) -> $result:ty) => {{
        static ADDRESS: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
        let name = concat!(stringify!($name), "\0").as_bytes();
        let address = *ADDRESS.get_or_init(|| $crate::plain::find(std::ffi::CStr::from_bytes_with_nul(name).unwrap()));
        #[allow(unused_unsafe)]
        unsafe {
            std::mem::transmute::<usize, unsafe extern "C" fn($($crate::plain::inferred!($arg)),*) -> $result>(address)($($arg),*)
        }
    }};
}
pub(crate) use real;

macro_rules! inferred {
    ($arg:expr) => {
        _
    };
}
pub(crate) use inferred;

type P = *mut c_void;

macro_rules! plain {
    ($result:ty, $failure:expr; $($name:ident($($arg:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($arg: $type),*) -> $result {
            enter(stringify!($name), || real!($name($($arg),*) -> $result)).unwrap_or_else($failure)
        }
    )*};
}

plain! { P, |_| null_mut();
    ibv_alloc_pd(context: P);
    ibv_reg_mr(pd: P, start: P, len: usize, access: c_int);
    ibv_create_comp_channel(context: P);
    ibv_create_srq(pd: P, attr: P);
    ibv_create_ah(pd: P, attr: P);
    rdma_create_event_channel();
}

plain! { c_int, |errno| errno;
    ibv_dealloc_pd(pd: P);
    ibv_dereg_mr(mr: P);
    ibv_destroy_comp_channel(channel: P);
    ibv_destroy_cq(cq: P);
    ibv_resize_cq(cq: P, entries: c_int);
    ibv_destroy_srq(srq: P);
    ibv_destroy_ah(ah: P);
    ibv_modify_srq(srq: P, attr: P, mask: c_int);
    ibv_attach_mcast(qp: P, gid: P, lid: u16);
    ibv_detach_mcast(qp: P, gid: P, lid: u16);
}

plain! { c_int, |_| -1;
    ibv_close_device(context: P);
    ibv_get_async_event(context: P, event: P);
    rdma_create_id(channel: P, id: P, context: P, port_space: u32);
    rdma_destroy_id(id: P);
    rdma_migrate_id(id: P, channel: P);
    rdma_bind_addr(id: P, address: P);
    rdma_listen(id: P, backlog: c_int);
    rdma_resolve_addr(id: P, source: P, destination: P, millis: c_int);
    rdma_resolve_route(id: P, millis: c_int);
    rdma_connect(id: P, parameters: P);
    rdma_accept(id: P, parameters: P);
    rdma_reject(id: P, data: P, len: u8);
    rdma_establish(id: P);
    rdma_disconnect(id: P);
    rdma_join_multicast(id: P, address: P, context: P);
    rdma_leave_multicast(id: P, address: P);
    rdma_get_cm_event(channel: P, event: P);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_cq_event(channel: P, cq: P, id: P) -> c_int {
    let call = || real!(ibv_get_cq_event(channel, cq, id) -> c_int);
    let code = enter("ibv_get_cq_event", call).unwrap_or(-1);
    if code == 0 {
        run_cq_event();
    }
    code
}
