//! The habits of drivers. Other code asks for a habit, and never for a vendor.
//!
//! Each field names the providers that have the habit and where their source shows it. Paths are
//! rdma-core's, or the kernel's under `drivers/infiniband`. `docs/providers.md` says which of them
//! were run.

use std::time::Duration;

use crate::backend::ProviderHabits;

/// What a poll does with a completion whose queue pair was destroyed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum OrphanedCompletion {
    /// It is delivered, or was removed by the destroy.
    #[default]
    Harmless,
    /// The poll fails, or takes it for one of a new QP with that number. EFA: `efa_poll_sub_cq`.
    FailsThePoll,
    /// The poll reads the freed QP. qedr: `qelr_poll_cq`, with `qelr_destroy_qp` cleaning no CQ.
    ReadsFreedMemory,
}

/// When a poll passes over completions that are in the CQ, and finds them again later. An empty
/// poll is then no proof. libefa before rdma-core 59: `ref_cnt` in `efa_poll_sub_cqs`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Hiding {
    Never,
    /// While no queue pair uses the CQ.
    WithoutQueuePairs,
    /// The CQ has parts, which are polled in turn. So newer completions overtake them, and only an
    /// empty poll is proof. The first EFA: libfabric's `efa_device_use_sub_cq`.
    BehindOtherParts,
    /// Both: in any part that no queue pair uses, and the card chooses the parts.
    Anywhere,
}

/// What `ibv_resize_cq` does to a CQ, when it succeeds and when it fails.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Resizing {
    /// The provider has no such call, or nobody has read it.
    #[default]
    Unknown,
    /// The old ring is given up only once the new one works. mlx4 and mlx5: `mlx5_resize_cq`.
    /// mthca: `mthca_resize_cq`.
    Safe,
    /// The old ring is unmapped first, and there is none if mapping the new one fails.
    /// rxe: `rxe_resize_cq`. hfi1verbs and ipathverbs: `hfi1_resize_cq`.
    UnmapsFirst,
    /// A later poll can use freed memory, as the text says. bnxt_re: `bnxt_re_resize_cq`.
    /// irdma: `irdma_clean_cqes`.
    Unsafe(&'static str),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Quirks {
    pub resizing: Resizing,
    pub orphaned_completion: OrphanedCompletion,
    /// RESET rewinds the provider's record of requests under their unpolled completions.
    /// EFA: `efa_qp_init_indices`. qedr: `qelr_reset_qp_hwq_info`.
    pub reset_needs_empty_queues: bool,
    /// The provider allows RESET only after a modify to ERR. qedr: `qelr_update_qp_state`.
    pub reset_needs_error_first: bool,
    /// Completions from before a RESET keep their `wr_id`s, or are removed. Elsewhere a provider
    /// may look the id up when it polls. rxe: measured. mlx4 and mlx5: `mlx5_cq_clean`.
    pub keeps_stale_completions_apart: bool,
    /// The hardware stays in ERR after a RESET. irdma: `irdma_modify_qp_roce`.
    pub cannot_reuse_after_reset: bool,
    /// Entering SQD flushes both queues. irdma: `irdma_modify_qp_roce`.
    pub flushes_on_sqd: bool,
    /// Held sends do not restart at SQD→RTS until the doorbell rings. rxe: measured.
    pub resume_needs_doorbell: bool,
    /// A receive posted after a failure is flushed only by another modify. rxe: measured.
    pub late_receives_need_modify: bool,
    /// A request posted after a failure is never flushed. irdma: `irdma_upost_send`.
    pub strands_late_requests: bool,
    /// ERR flushes at once, and may raise no "last WQE reached". rxe on Linux 6.1: measured.
    pub flushes_at_once: bool,
    /// Its queues do not count as locked memory. rxe: `rxe_queue_init` takes them from `vmalloc_user`.
    pub queues_are_kernel_memory: bool,
    /// Nothing promises a flush in ERR. EFA: the firmware decides.
    pub may_never_flush: bool,
    /// Flushes are made inside the poll, and raise no CQ event. ionic: `ionic_flush_qp`.
    /// bnxt_re: `bnxt_re_poll_flush_lists`.
    pub flushes_without_event: bool,
    /// Every send must be signaled. EFA: `efa_post_send_validate`.
    pub refuses_unsignaled_sends: bool,
    /// There are no solicited sends or events. EFA: `efa_post_send_validate`, `efa_arm_cq`.
    pub refuses_solicited: bool,
    /// The length of a receive's element is cut to 16 bits. EFA in rdma-core 44: `efa_post_recv`.
    pub truncates_receive_lengths: bool,
    /// A send with an invalidation is flagged with the kernel's bit for that, which here means a
    /// checked IP checksum. rxe: measured.
    pub flags_invalidations_as_checksums: bool,
    /// The kernel advertises windows, and the provider has no `alloc_mw`. bnxt_re: `bnxt_re_cntx_ops`.
    pub lacks_advertised_windows: bool,
    /// `MLX5_SINGLE_THREADED=1` turns off the provider's locks. mlx5: `single_threaded_app`.
    pub may_run_without_locks: bool,
    /// A retry runs the binds behind the retried request again. rxe: `rxe_requester`, and measured.
    pub repeats_binds: bool,
    /// The poll copies small messages to the receive's address. hns: `handle_recv_inl_data`.
    pub copies_small_receives: bool,
    /// With more inline bytes, every send entry is twice as large. EFA: `efa_calc_sq_wqe_size`.
    pub cheap_inline_limit: Option<u32>,
    /// A device pointer is pinned by the card's own driver, and by no peer-memory module. That pins
    /// whole device pages, and only the iova tells the offset in the first. EFA: `nvmem_get` and
    /// `efa_register_mr` in AWS's amzn-drivers.
    pub pins_device_memory_itself: bool,
    /// The card limits the number of registered pages. EFA: its maintainers, on libfabric's tracker.
    pub has_page_budget: bool,
    /// A region cannot have a right whose operation the card lacks. EFA: `efa_alloc_mr`.
    pub refuses_unusable_rights: bool,
    /// An address handle for another availability zone gives EINVAL. EFA: libfabric's `efa_ah.c`.
    pub refuses_other_zones: bool,
    /// Its reliable transport is SRD, and it has no RC. EFA: `efa_qp_validate_attr`.
    #[cfg_attr(not(feature = "efa"), allow(dead_code))]
    pub has_srd_for_rc: bool,
    pub query: QueryHabits,
}

/// Where `ibv_query_qp` answers something else than was set, on a healthy device.
#[derive(Clone, Debug, Default)]
pub(crate) struct QueryHabits {
    /// Read and write are always listed. irdma: `irdma_roce_fill_and_set_qpctx_info`.
    /// bnxt_re: `bnxt_re_modify_qp`.
    pub adds_read_and_write: bool,
    /// irdma: `irdma_get_ib_acc_flags`.
    pub omits_atomics: bool,
    /// A read depth of 0 is left at the device's largest. irdma: `irdma_modify_qp_roce`.
    pub ignores_zero_read_depth: bool,
    /// irdma reports 1, and bnxt_re the firmware's own number: `bnxt_qplib_query_qp`.
    pub misreports_port: bool,
    /// It is always 256. bnxt_re: `bnxt_qplib_query_qp`.
    pub misreports_path_mtu: bool,
    /// It is always 0. hns: `hns_roce_v2_query_qp`.
    pub misreports_pkey_index: bool,
    /// HIP08 sets 1, whatever was asked. hns: `hns_roce_v2_set_opt_fields`.
    pub forces_shortest_rnr_timer: bool,
}

impl Quirks {
    pub fn of_vendor(vendor_id: u32) -> Self {
        const RXE: u32 = 0xff_ffff;
        const MELLANOX: u32 = 0x02c9;
        const MELLANOX_PCI: u32 = 0x15b3;
        const EFA: u32 = 0x1d0f;
        const QEDR: u32 = 0x1077;
        const IRDMA: u32 = 0x8086;
        const BNXT_RE: u32 = 0x14e4;
        const HNS: u32 = 0x19e5;
        const IONIC: u32 = 0x1dd8;
        const HFI1: u32 = 0x1175;

        let mut quirks = Self::default();
        match vendor_id {
            RXE => {
                quirks.resizing = Resizing::UnmapsFirst;
                quirks.keeps_stale_completions_apart = true;
                quirks.resume_needs_doorbell = true;
                quirks.late_receives_need_modify = true;
                quirks.flushes_at_once = true;
                quirks.repeats_binds = true;
                quirks.flags_invalidations_as_checksums = true;
                quirks.queues_are_kernel_memory = true;
            }
            MELLANOX | MELLANOX_PCI => {
                quirks.resizing = Resizing::Safe;
                quirks.keeps_stale_completions_apart = true;
                quirks.may_run_without_locks = true;
            }
            EFA => {
                quirks.orphaned_completion = OrphanedCompletion::FailsThePoll;
                quirks.reset_needs_empty_queues = true;
                quirks.may_never_flush = true;
                quirks.refuses_unsignaled_sends = true;
                quirks.refuses_solicited = true;
                quirks.truncates_receive_lengths = true;
                quirks.cheap_inline_limit = Some(32);
                quirks.pins_device_memory_itself = true;
                quirks.has_page_budget = true;
                quirks.refuses_unusable_rights = true;
                quirks.refuses_other_zones = true;
                quirks.has_srd_for_rc = true;
            }
            QEDR => {
                quirks.orphaned_completion = OrphanedCompletion::ReadsFreedMemory;
                quirks.reset_needs_empty_queues = true;
                quirks.reset_needs_error_first = true;
            }
            IRDMA => {
                quirks.resizing = Resizing::Unsafe(
                    "irdma then keeps the completions of a destroyed queue pair, and polls them",
                );
                quirks.cannot_reuse_after_reset = true;
                quirks.flushes_on_sqd = true;
                quirks.strands_late_requests = true;
                quirks.query.adds_read_and_write = true;
                quirks.query.omits_atomics = true;
                quirks.query.ignores_zero_read_depth = true;
                quirks.query.misreports_port = true;
            }
            BNXT_RE => {
                quirks.resizing =
                    Resizing::Unsafe("bnxt_re frees the CQ's memory if the kernel refuses");
                quirks.flushes_without_event = true;
                quirks.lacks_advertised_windows = true;
                quirks.query.adds_read_and_write = true;
                quirks.query.misreports_port = true;
                quirks.query.misreports_path_mtu = true;
            }
            HNS => {
                quirks.copies_small_receives = true;
                quirks.query.misreports_pkey_index = true;
                quirks.query.forces_shortest_rnr_timer = true;
            }
            HFI1 => quirks.resizing = Resizing::UnmapsFirst,
            IONIC => quirks.flushes_without_event = true,
            _ => {}
        }
        quirks
    }

    pub fn provider_habits(&self) -> ProviderHabits {
        ProviderHabits {
            refuses_solicited: self.refuses_solicited,
            truncates_receive_lengths: self.truncates_receive_lengths,
            flags_invalidations_as_checksums: self.flags_invalidations_as_checksums,
        }
    }

    pub fn hiding(&self, part_id: u32, is_old_provider: impl FnOnce() -> bool) -> Hiding {
        const FIRST_EFA: u32 = 0xefa0;
        if self.orphaned_completion != OrphanedCompletion::FailsThePoll {
            return Hiding::Never;
        }
        match (is_old_provider(), part_id == FIRST_EFA) {
            (false, false) => Hiding::Never,
            (true, false) => Hiding::WithoutQueuePairs,
            (false, true) => Hiding::BehindOtherParts,
            (true, true) => Hiding::Anywhere,
        }
    }

    /// How long to wait for the end of a flush before doing without it.
    pub fn flush_patience(&self) -> Duration {
        Duration::from_millis(match (self.flushes_at_once, self.may_never_flush) {
            (true, _) => 200,
            (_, true) => 20,
            _ => 2000,
        })
    }
}
