//! On mlx5, qpair makes queue pairs with a function that it looks up at run time. The lookup is
//! caught, so that hooks see that function as `ibv_create_qp`.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute;
use std::sync::OnceLock;

use crate::c::*;
use crate::verbs::create_qp;

type Lookup = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char) -> *mut c_void;
/// The extended attributes begin with the plain ones.
type CreateQp =
    unsafe extern "C" fn(*mut c_void, *mut ibv_qp_init_attr, *mut c_void) -> *mut ibv_qp;

static REAL_CREATE_QP: OnceLock<CreateQp> = OnceLock::new();

type InitObj = unsafe extern "C" fn(*mut c_void, u64) -> c_int;

static REAL_INIT_OBJ: OnceLock<InitObj> = OnceLock::new();

thread_local! {
    /// Whether this thread has asked where a queue is, as only the direct back end does.
    pub(crate) static IS_DIRECT: Cell<bool> = const { Cell::new(false) };
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlvsym(
    library: *mut c_void,
    name: *const c_char,
    version: *const c_char,
) -> *mut c_void {
    unsafe {
        let real =
            transmute::<*mut c_void, Lookup>(libc::dlsym(libc::RTLD_NEXT, c"dlvsym".as_ptr()));
        let found = real(library, name, version);
        if !found.is_null() && CStr::from_ptr(name) == c"mlx5dv_init_obj" {
            REAL_INIT_OBJ.get_or_init(|| transmute::<*mut c_void, InitObj>(found));
            return init_obj as InitObj as *mut c_void;
        }
        if found.is_null() || CStr::from_ptr(name) != c"mlx5dv_create_qp" {
            return found;
        }
        REAL_CREATE_QP.get_or_init(|| transmute::<*mut c_void, CreateQp>(found));
    }
    mlx5_create_qp as CreateQp as *mut c_void
}

unsafe extern "C" fn mlx5_create_qp(
    context: *mut c_void,
    attr: *mut ibv_qp_init_attr,
    options: *mut c_void,
) -> *mut ibv_qp {
    unsafe { create_qp(attr, || REAL_CREATE_QP.get().unwrap()(context, attr, options)) }
}

unsafe extern "C" fn init_obj(objects: *mut c_void, kinds: u64) -> c_int {
    const QP: u64 = 1;
    IS_DIRECT.set(IS_DIRECT.get() || kinds == QP);
    unsafe { REAL_INIT_OBJ.get().unwrap()(objects, kinds) }
}
