//! libefa's own interface, through which SRD queue pairs are made.

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute;

use super::Context;
use super::bindings::*;

/// `struct efadv_device_attr`.
#[repr(C)]
#[derive(Default)]
struct DeviceAttr {
    unused: [u64; 3],
    device_caps: u32,
    max_rdma_size: u32,
}

const CAN_READ: u32 = 1 << 0;
const HAS_RNR_RETRY: u32 = 1 << 1;
const CAN_WRITE: u32 = 1 << 3;
const HAS_UNSOLICITED_WRITES: u32 = 1 << 4;

/// `struct efadv_qp_init_attr`. All zeros ask for SRD, with no options.
#[repr(C)]
#[derive(Default)]
struct QpOptions {
    comp_mask: u64,
    driver_qp_type: u32,
    flags: u16,
    unused: u16,
}

const WITH_UNSOLICITED_WRITES: u16 = 1 << 0;

type QueryDevice = unsafe extern "C" fn(*mut ibv_context, *mut DeviceAttr, u32) -> c_int;
type CreateQp = unsafe extern "C" fn(
    *mut ibv_context,
    *mut ibv_qp_init_attr_ex,
    *mut QpOptions,
    u32,
) -> *mut ibv_qp;

/// What SRD can do, with this device and this libefa together.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SrdFeatures {
    pub reads: bool,
    pub writes: bool,
    /// The length of the longest read or write.
    pub max_rdma_size: u32,
    pub has_rnr_retry: bool,
    /// A write with an immediate can complete without a receive.
    pub unsolicited_writes: bool,
    /// libefa is from before rdma-core 50, so it may not know of writes that the device has.
    pub has_old_provider: bool,
}

/// libefa, where it is the provider of a context.
pub(crate) struct Efa {
    create_qp: CreateQp,
    pub features: SrdFeatures,
    /// From before rdma-core 59, its poll skips a CQ, or a part of one, that no queue pair uses.
    pub skips_unused_cqs: bool,
}

fn symbol(name: &CStr, version: &CStr) -> Option<*mut c_void> {
    super::dv::symbol(c"libefa.so.1", name, version)
}

impl Efa {
    pub fn of(context: &Context) -> Option<Self> {
        let query = symbol(c"efadv_query_device", c"EFA_1.1")?;
        let create_qp = symbol(c"efadv_create_qp_ex", c"EFA_1.1")?;
        // SAFETY: the symbols' version fixes these signatures.
        let (query, create_qp) = unsafe {
            (
                transmute::<*mut c_void, QueryDevice>(query),
                transmute::<*mut c_void, CreateQp>(create_qp),
            )
        };
        let mut attr = DeviceAttr::default();
        // SAFETY: the context is live, and the call writes no more than the length given. It
        // refuses the context of another provider.
        let code = unsafe { query(context.as_ptr(), &mut attr, size_of::<DeviceAttr>() as u32) };
        let features = SrdFeatures {
            reads: attr.device_caps & CAN_READ != 0,
            writes: attr.device_caps & CAN_WRITE != 0,
            max_rdma_size: attr.max_rdma_size,
            has_rnr_retry: attr.device_caps & HAS_RNR_RETRY != 0,
            unsolicited_writes: attr.device_caps & HAS_UNSOLICITED_WRITES != 0,
            has_old_provider: symbol(c"efadv_query_mr", c"EFA_1.3").is_none(),
        };
        let skips_unused_cqs = symbol(c"efadv_query_cq", c"EFA_1.4").is_none();
        (code == 0).then_some(Self { create_qp, features, skips_unused_cqs })
    }

    /// Makes an extended SRD queue pair, with every operation that there is.
    ///
    /// # Safety
    /// As `ibv_create_qp_ex`, with the context that this was made of.
    pub(super) unsafe fn create_qp(
        &self,
        context: *mut ibv_context,
        attr: &mut ibv_qp_init_attr_ex,
        unsolicited_writes: bool,
    ) -> *mut ibv_qp {
        let mut operations = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
        if self.features.reads {
            operations |= IBV_QP_EX_WITH_RDMA_READ;
        }
        if self.features.writes {
            operations |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
        }
        attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        attr.send_ops_flags = operations.into();
        let flags = if unsolicited_writes { WITH_UNSOLICITED_WRITES } else { 0 };
        let mut options = QpOptions { flags, ..QpOptions::default() };
        // SAFETY: passed on from the caller. The options have the length given.
        unsafe { (self.create_qp)(context, attr, &mut options, size_of::<QpOptions>() as u32) }
    }
}
