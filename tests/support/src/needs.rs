//! What a test needs of the device, and what happens if that is missing.

use std::io::Write;

use crate::facts;

/// Ends the test here unless the device has all of these [`Need`]s: `needs!(Rc, Sqd);`
#[macro_export]
macro_rules! needs {
    ($($need:ident),+ $(,)?) => {
        if !$crate::runs_with(&[$($crate::Need::$need),+]) {
            return;
        }
    };
}

/// Something that a device may lack. rxe has all but SRD and mlx5's doorbells.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    Rc,
    Uc,
    Sqd,
    Srq,
    Windows,
    Atomics,
    Multicast,
    /// Address handles made from a completion.
    ReplyHandles,
    /// GIDs that are IP addresses.
    Roce,
    /// RoCE v2 GIDs for an IPv4 and for a link-local IPv6 address.
    DualStack,
    /// Memory that peers may read, write and change atomically.
    RemoteAccess,
    /// A CQ that can wake a sleeper.
    CqEvents,
    /// RESET and destroy while requests are in flight. On EFA and qedr, qpair flushes them first.
    Discarding,
    /// The provider's own posts and polls, to interpose on, and raw queue pairs and resizing.
    Verbs,
    /// A simulated mlx5 card that can trap its doorbells, to judge the direct back end on.
    StrictMlx5,
    Cm,
    /// Traffic between two processes.
    SecondProcess,
    /// A device that the kernel knows: in `/sys`, in `/dev` and to the `rdma` tool.
    KernelDevice,
    /// For what only rxe is known to do, and for imitations that are built on it.
    Rxe,
    /// EFA's transport, and its reads and writes.
    Srd,
    SrdRead,
    SrdWrite,
}

const NO_SRD: &str = "the device has no SRD";
const NO_STRICT_MLX5: &str = "the device is no simulated mlx5 card on x86-64";

impl Need {
    /// Why the device does not meet it.
    fn missing(self) -> Option<&'static str> {
        let facts = facts();
        let (met, otherwise) = match self {
            Self::Rc => (facts.rc, "the device has no RC"),
            Self::Uc => (facts.uc, "the device has no UC"),
            Self::Sqd => (facts.sqd, "the device has no SQD"),
            Self::Srq => (facts.device.max_srq > 0, "the device has no SRQ"),
            Self::Windows => (facts.windows, "the device has no type 2 memory windows"),
            Self::Atomics => (facts.atomics(), "the device has no atomics"),
            Self::Multicast => (facts.device.max_mcast_grp > 0, "the device has no multicast"),
            Self::ReplyHandles => (facts.has_link_layer(), "the device has no reply handles"),
            Self::Roce => (facts.is_roce(), "the port is not RoCE"),
            Self::DualStack => (
                facts.ipv4 && facts.link_local,
                "the port lacks an IPv4 or a link-local RoCE v2 GID",
            ),
            Self::RemoteAccess => (facts.remote_access, "the device cannot expose memory to peers"),
            Self::CqEvents => (facts.cq_events, "the device has no completion events"),
            Self::Discarding => (
                !matches!(facts.device.vendor_id, 0x1d0f | 0x1077),
                "the device must be flushed before a RESET or a destroy",
            ),
            Self::Verbs => (
                std::env::var("QPAIR_BACKEND").as_deref() != Ok("mlx5"),
                "the back end mlx5 passes by the provider's posts and polls, and has no raw queue \
                 pairs or resizing",
            ),
            Self::StrictMlx5 => (
                std::env::var("QPAIR_CARD").is_ok_and(|card| card.starts_with("mlx5"))
                    && cfg!(target_arch = "x86_64"),
                NO_STRICT_MLX5,
            ),
            Self::Cm => (facts.cm, "rdma_cm cannot reach the port by a known address"),
            Self::SecondProcess => (facts.second_process, "QPAIR_SIM_FABRIC is not set"),
            Self::KernelDevice => (facts.in_kernel, "the kernel does not know a simulated card"),
            Self::Rxe => (facts.is_rxe(), "the device is not rxe"),
            Self::Srd | Self::SrdRead | Self::SrdWrite if facts.srd.is_none() => (false, NO_SRD),
            Self::Srd => (true, ""),
            Self::SrdRead => (facts.srd_reads(), "SRD has no RDMA read here"),
            Self::SrdWrite => (facts.srd_writes(), "the device or rdma-core has no SRD write"),
        };
        (!met).then_some(otherwise)
    }
}

/// Whether to run one part of a test. If not, the summary says that a part was left out.
pub fn has(need: Need) -> bool {
    check(&[need], "partly run")
}

/// Whether to run a test. If not, the summary lists it.
pub fn runs_with(needs: &[Need]) -> bool {
    check(needs, "not run")
}

fn check(needs: &[Need], outcome: &str) -> bool {
    let Some(reason) = needs.iter().find_map(|need| need.missing()) else { return true };
    assert!(
        !facts().is_rxe() || [NO_SRD, NO_STRICT_MLX5].contains(&reason),
        "on rxe nothing may be left out, but {reason}"
    );
    let thread = std::thread::current();
    let test = thread.name().expect("needs are stated on the test's own thread");
    // `scripts/test` reads this line. The harness would swallow it if it went through `eprintln!`.
    let line = format!("[{outcome}] {test}: {reason}\n");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
    false
}
