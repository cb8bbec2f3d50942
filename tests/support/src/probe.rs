//! Asks the default device what it can do. It uses plain verbs, so that a bug in qpair cannot
//! excuse a test.

use std::fs::File;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::LazyLock;

use interpose::c::*;

const RXE_VENDOR: u32 = 0xff_ffff;

pub struct Facts {
    pub device: ibv_device_attr,
    pub port: ibv_port_attr,
    pub rc: bool,
    pub uc: bool,
    pub sqd: bool,
    pub windows: bool,
    pub remote_access: bool,
    pub cq_events: bool,
    /// Whether the port has a RoCE v2 GID for an IPv4 address.
    pub ipv4: bool,
    /// Whether it has one for a link-local IPv6 address.
    pub link_local: bool,
    pub cm: bool,
    /// Whether another process on this machine can be reached.
    pub second_process: bool,
    /// With libefa, the `device_caps` that it reports.
    pub srd: Option<u32>,
    /// False for a simulated card.
    pub in_kernel: bool,
}

impl Facts {
    pub fn is_rxe(&self) -> bool {
        self.device.vendor_id == RXE_VENDOR
    }

    pub fn is_roce(&self) -> bool {
        u32::from(self.port.link_layer) == IBV_LINK_LAYER_ETHERNET
    }

    /// False on EFA.
    pub fn has_link_layer(&self) -> bool {
        u32::from(self.port.link_layer) != IBV_LINK_LAYER_UNSPECIFIED
    }

    pub fn atomics(&self) -> bool {
        self.device.atomic_cap != IBV_ATOMIC_NONE
    }

    pub fn srd_reads(&self) -> bool {
        self.srd.is_some_and(|caps| caps & 1 << 0 != 0)
    }

    pub fn srd_writes(&self) -> bool {
        self.srd.is_some_and(|caps| caps & 1 << 3 != 0)
    }

    /// The port's MTU in bytes.
    pub fn mtu(&self) -> usize {
        128 << self.port.active_mtu
    }
}

/// Panics if there is no device.
pub fn facts() -> &'static Facts {
    // On a thread of its own, which has none of the calling test's hooks.
    static FACTS: LazyLock<Facts> =
        LazyLock::new(|| std::thread::spawn(probe).join().expect("the device answers"));
    &FACTS
}

/// The directory through which simulated cards reach those of other processes.
pub(crate) fn simulated_fabric() -> Option<PathBuf> {
    std::env::var_os("QPAIR_SIM_FABRIC").filter(|path| !path.is_empty()).map(PathBuf::from)
}

fn probe() -> Facts {
    let opened = qpair::Device::open_default().expect("these tests need an RDMA device");
    let context: *mut ibv_context = opened.as_raw().cast();
    let in_kernel = std::env::var_os("QPAIR_CARD").is_none_or(|card| card.is_empty())
        && Path::new("/sys/class/infiniband").join(opened.name()).exists();
    let second_process = in_kernel || simulated_fabric().is_some();
    let mut device = ibv_device_attr::default();
    let mut port = ibv_port_attr::default();
    // SAFETY: the context is open, and each object is checked, used only here, and then destroyed.
    unsafe {
        assert_eq!(ibv_query_device(context, &mut device), 0);
        assert_eq!(ibv_query_port(context, opened.port(), (&raw mut port).cast()), 0);
        let pd = ibv_alloc_pd(context);
        let cq = ibv_create_cq(context, 16, null_mut(), null_mut(), 0);
        assert!(!pd.is_null() && !cq.is_null(), "the device gives no PD or no CQ");
        let type_2 = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        let addresses = roce_v2_addresses(context, opened.port());
        let ipv4 = addresses.iter().any(|address| address.to_ipv4_mapped().is_some());
        let facts = Facts {
            device,
            port,
            rc: with_qp(pd, cq, IBV_QPT_RC, |_| true),
            uc: with_qp(pd, cq, IBV_QPT_UC, |_| true),
            sqd: with_qp(pd, cq, IBV_QPT_UD, |qp| enters_sqd(qp, opened.port())),
            windows: device.device_cap_flags & type_2 != 0 && (*context).ops.alloc_mw.is_some(),
            remote_access: exposes_memory(pd),
            cq_events: has_cq_events(context),
            ipv4,
            link_local: addresses.iter().any(Ipv6Addr::is_unicast_link_local),
            // On real InfiniBand, the address is that of an IPoIB interface, which we do not know.
            cm: second_process
                && (ipv4 || !in_kernel)
                && File::open("/dev/infiniband/rdma_cm").is_ok(),
            second_process,
            srd: efa_capabilities(context),
            in_kernel,
        };
        assert_eq!((ibv_destroy_cq(cq), ibv_dealloc_pd(pd)), (0, 0));
        facts
    }
}

/// # Safety
/// `context` must be open.
unsafe fn roce_v2_addresses(context: *mut ibv_context, port: u8) -> Vec<Ipv6Addr> {
    // The kernel takes no more than 64 KiB of room.
    let size = size_of::<ibv_gid_entry>();
    let mut table = vec![ibv_gid_entry::default(); usize::from(u16::MAX) / size];
    // SAFETY: the caller vouches for the context, and the table has the room that is stated.
    let filled = unsafe { _ibv_query_gid_table(context, table.as_mut_ptr(), table.len(), 0, size) };
    table.truncate(usize::try_from(filled).expect("the GID table can be read"));
    table.retain(|entry| (entry.port_num, entry.gid_type) == (port.into(), IBV_GID_TYPE_ROCE_V2));
    // SAFETY: every form of a GID is 16 plain bytes.
    table.iter().map(|entry| unsafe { entry.gid.raw }.into()).collect()
}

/// # Safety
/// `context` must be open.
unsafe fn efa_capabilities(context: *mut ibv_context) -> Option<u32> {
    type Query = unsafe extern "C" fn(*mut ibv_context, *mut [u64; 4], u32) -> i32;
    let mut attr = [0; 4];
    // SAFETY: the caller vouches for the context. `efadv_query_device` has that signature, and
    // `struct efadv_device_attr` has 32 bytes, with the capabilities at offset 24.
    unsafe {
        let library = libc::dlopen(c"libefa.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let query = libc::dlsym(library.as_mut()?, c"efadv_query_device".as_ptr());
        let query = std::mem::transmute::<*mut libc::c_void, Option<Query>>(query)?;
        (query(context, &mut attr, 32) == 0).then(|| (&raw const attr[3]).cast::<u32>().read())
    }
}

/// # Safety
/// `pd` must be live.
unsafe fn exposes_memory(pd: *mut ibv_pd) -> bool {
    let remote = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    let (mut word, access) = (0u64, IBV_ACCESS_LOCAL_WRITE | remote);
    // SAFETY: the caller vouches for the PD, and the word outlives its registration.
    unsafe {
        let region = ibv_reg_mr(pd, (&raw mut word).cast(), 8, access as i32);
        !region.is_null() && ibv_dereg_mr(region) == 0
    }
}

/// # Safety
/// `context` must be open.
unsafe fn has_cq_events(context: *mut ibv_context) -> bool {
    // SAFETY: the caller vouches for the context, and each object is checked and then destroyed.
    unsafe {
        let channel = ibv_create_comp_channel(context);
        assert!(!channel.is_null(), "the device gives no completion channel");
        let cq = ibv_create_cq(context, 16, null_mut(), channel, 0);
        let made = !cq.is_null() && ibv_destroy_cq(cq) == 0;
        assert_eq!(ibv_destroy_comp_channel(channel), 0);
        made
    }
}

/// False if the device makes no such queue pair, and otherwise the answer of `ask`.
///
/// # Safety
/// `pd` and `cq` must be live, and of one context.
unsafe fn with_qp(
    pd: *mut ibv_pd,
    cq: *mut ibv_cq,
    qp_type: ibv_qp_type,
    ask: impl FnOnce(*mut ibv_qp) -> bool,
) -> bool {
    let cap = ibv_qp_cap {
        max_send_wr: 1,
        max_recv_wr: 1,
        max_send_sge: 1,
        max_recv_sge: 1,
        max_inline_data: 0,
    };
    let mut attr =
        ibv_qp_init_attr { send_cq: cq, recv_cq: cq, cap, qp_type, ..Default::default() };
    // SAFETY: the caller vouches for the PD and the CQ.
    let qp = unsafe { ibv_create_qp(pd, &mut attr) };
    if qp.is_null() {
        return false;
    }
    let answer = ask(qp);
    // SAFETY: it was made above, and is not used again.
    assert_eq!(unsafe { ibv_destroy_qp(qp) }, 0);
    answer
}

/// UD is asked, since it reaches RTS without a peer.
///
/// # Safety
/// `qp` must be a live UD queue pair in RESET.
unsafe fn enters_sqd(qp: *mut ibv_qp, port_num: u8) -> bool {
    let step = |qp_state, mask: ibv_qp_attr_mask| {
        let mut attr = ibv_qp_attr { qp_state, port_num, qkey: 1, ..Default::default() };
        // SAFETY: the caller vouches for the queue pair.
        unsafe { ibv_modify_qp(qp, &mut attr, (IBV_QP_STATE | mask) as i32) }
    };
    assert_eq!(step(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY), 0);
    assert_eq!(step(IBV_QPS_RTR, 0), 0);
    assert_eq!(step(IBV_QPS_RTS, IBV_QP_SQ_PSN), 0);
    step(IBV_QPS_SQD, 0) == 0
}
