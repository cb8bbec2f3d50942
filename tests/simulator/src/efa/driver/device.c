/* Contexts, and what the device says of itself. */
#include "driver.h"

struct efa_traits efa_traits;
struct efa_device efa_devices[MAX_DEVICES];

static void read_settings(void)
{
	enum { READ_WRITE, READ, NONE };
	static const uint8_t states[] = { IBV_QPS_ERR, IBV_QPS_RTS, IBV_QPS_SQE };
	unsigned rdma = SETTING("QPAIR_SIM_EFA_RDMA", "read-write", "read", "none");

	efa_traits = (struct efa_traits){
		.notifies = !SETTING("QPAIR_SIM_EFA_NOTIFY", "1", "0"),
		.reads = rdma != NONE,
		.writes = rdma == READ_WRITE,
		.has_unsolicited_writes = !SETTING("QPAIR_SIM_EFA_UNSOLICITED", "1", "0") && rdma == READ_WRITE,
		.has_wide_entries = !SETTING("QPAIR_SIM_EFA_WIDE", "1", "0"),
		.flushes_at_destroy = !READING("QPAIR_SIM_EFA_FLUSH", "destroy", "error"),
		.changes_numbers = !READING("QPAIR_SIM_EFA_QP_NUMBERS", "changing", "same"),
		.overwrites_full_cq = !READING("QPAIR_SIM_EFA_FULL_CQ", "overwrite", "drop"),
		.spoils_grh = !READING("QPAIR_SIM_EFA_GRH", "junk", "untouched"),
		.checks_empty_rdma = !READING("QPAIR_SIM_EFA_EMPTY_RDMA", "checked", "unchecked"),
		.gives_up = !READING("QPAIR_SIM_EFA_UNREACHABLE", "fail", "wait"),
		.after_send_fault = states[READING("QPAIR_SIM_EFA_SEND_FAULT", "error", "survive", "sqe")],
		.after_receive_fault = states[READING("QPAIR_SIM_EFA_RECV_FAULT", "error", "survive")],
	};
}

static int get_context(struct call *call)
{
	read_settings();
	*(struct efa_ibv_alloc_ucontext_resp *)call->driver_out = (struct efa_ibv_alloc_ucontext_resp){
		.cmds_supp_udata_mask = EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE | EFA_USER_CMDS_SUPP_UDATA_CREATE_AH,
		.sub_cqs_per_cq = 1,
		.inline_buf_size = INLINE_BYTES,
		.max_llq_size = MAX_SENDS * NARROW_ENTRY,
		.max_tx_batch = 16,
		.min_sq_wr = 32,
	};
	((uint16_t *)call->driver_out)[WIDE_INLINE_SIZE_AT / 2] = efa_traits.has_wide_entries ? WIDE_INLINE_BYTES : 0;
	return uverbs_get_context(call, sizeof(struct efa_context));
}

static int query_device(struct call *call)
{
	*(struct ib_uverbs_query_device_resp *)call->out = (struct ib_uverbs_query_device_resp){
		.node_guid = htobe64(call->context->port->guid),
		.max_mr_size = 96ull << 30,
		.page_size_cap = 0xfffff000,
		.vendor_id = 0x1d0f,
		.vendor_part_id = 0xefa1,
		.max_qp = MAX_QPS,
		.max_qp_wr = MAX_SENDS,
		.max_sge = SEND_BUFFERS,
		.max_sge_rd = efa_traits.reads,
		.max_cq = 2 * MAX_QPS,
		.max_cqe = MAX_CQ,
		.max_mr = 1 << 18,
		.max_pd = MAX_QPS,
		.max_ah = MAX_AHS,
		.max_pkeys = 1,
		.phys_port_cnt = 1,
	};
	*(struct efa_ibv_ex_query_device_resp *)call->driver_out = (struct efa_ibv_ex_query_device_resp){
		.max_sq_wr = MAX_SENDS,
		.max_rq_wr = MAX_RECEIVES,
		.max_sq_sge = SEND_BUFFERS,
		.max_rq_sge = RECEIVE_BUFFERS,
		.max_rdma_size = efa_traits.reads ? MAX_RDMA_BYTES : 0,
		.device_caps = EFA_QUERY_DEVICE_CAPS_RNR_RETRY | EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID |
			       (efa_traits.notifies ? EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS : 0) |
			       (efa_traits.reads ? EFA_QUERY_DEVICE_CAPS_RDMA_READ : 0) |
			       (efa_traits.has_unsolicited_writes ? CAPS_UNSOLICITED_WRITE_RECV : 0) |
			       (efa_traits.writes ? CAPS_RDMA_WRITE : 0),
	};
	return 0;
}

static int query_port(struct call *call)
{
	const struct ib_uverbs_query_port *in = call->in;

	if (in->port_num != PORT)
		return EINVAL;
	*(struct ib_uverbs_query_port_resp *)call->out = (struct ib_uverbs_query_port_resp){
		.max_msg_sz = MAX_SEND_BYTES,
		.gid_tbl_len = fabric.gid_count,
		.pkey_tbl_len = fabric.pkey_count,
		.lmc = 1,
		.state = IBV_PORT_ACTIVE,
		.max_mtu = IBV_MTU_4096,
		.active_mtu = IBV_MTU_4096,
		.max_vl_num = 1,
		.active_width = WIDTH_4X,
		.active_speed = SPEED_25G,
		.phys_state = LINK_UP,
		.link_layer = IBV_LINK_LAYER_UNSPECIFIED,
	};
	return 0;
}

static int reg_mr(struct call *call)
{
	return uverbs_reg_mr(call, IBV_ACCESS_LOCAL_WRITE | (efa_traits.reads ? IBV_ACCESS_REMOTE_READ : 0) |
					   (efa_traits.writes ? IBV_ACCESS_REMOTE_WRITE : 0));
}

static void forget(void)
{
	memset(efa_devices, 0, sizeof(efa_devices));
	LIST_INIT(&efa_qps);
	mappings_forget();
}

const struct model efa_model = {
	.name = "efa",
	.completion_vectors = 1,
	.number_bits = 20,
	.key_variant_bits = 4, /* a queue entry has room for 24 bits */
	.map = mapping_take,
	.keeps = mapping_give_back,
	.run = efa_run,
	.receive = efa_receive,
	.forget = forget,
	.commands = {
		COMMAND(GET_CONTEXT) = get_context,
		COMMAND(QUERY_DEVICE) = query_device,
		COMMAND(QUERY_PORT) = query_port,
		COMMAND(ALLOC_PD) = uverbs_alloc_pd,
		COMMAND(REG_MR) = reg_mr,
		COMMAND(CREATE_AH) = efa_create_ah,
		COMMAND(CREATE_CQ) = efa_create_cq,
		COMMAND(CREATE_QP) = efa_create_qp,
		COMMAND(QUERY_QP) = efa_query_qp,
		COMMAND(MODIFY_QP) = efa_modify_qp,
		COMMAND(DESTROY_QP) = efa_destroy_qp,
	},
};
