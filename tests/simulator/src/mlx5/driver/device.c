/* Contexts, and what the device says of itself. */
#include "driver.h"

struct mlx5_traits mlx5_traits;

static void read_settings(void)
{
	static const unsigned thread_domains[] = { MAX_THREAD_DOMAINS, 8, 0 };

	mlx5_traits = (struct mlx5_traits){
		.strict = SETTING("QPAIR_SIM_DOORBELLS", "records", "strict"),
		.survives_long_datagram = READING("QPAIR_SIM_MLX5_LONG_DATAGRAM", "error", "survive"),
		.flushes_sends_first = READING("QPAIR_SIM_MLX5_FLUSH_FIRST", "receives", "sends"),
		.flushes_late_receives = !SETTING("QPAIR_SIM_MLX5_LATE_FLUSH", "unasked", "asked"),
		.thread_domains = thread_domains[SETTING("QPAIR_SIM_THREAD_DOMAINS", "1024", "8", "0")],
	};
	if (mlx5_traits.strict)
		trap_stores(doorbell_store);
}

static int get_context(struct call *call)
{
	const struct mlx5_ib_alloc_ucontext_req_v2 *request = call->driver_in;

	/* DEVX needs ioctls. libmlx5 then asks again without it. */
	if (request->flags)
		return EOPNOTSUPP;
	read_settings();
	*(struct mlx5_ib_alloc_ucontext_resp *)call->driver_out = (struct mlx5_ib_alloc_ucontext_resp){
		.qp_tab_size = 1 << 18,
		.bf_reg_size = REGISTER_BYTES,
		.tot_bfregs = BFREGS,
		.cache_line_size = 64,
		.max_sq_desc_sz = 2 * MAX_WQE_BYTES,
		.max_rq_desc_sz = MAX_WQE_BYTES,
		.max_send_wqebb = MAX_QUEUE,
		.max_recv_wr = MAX_QUEUE,
		.max_srq_recv_wr = MAX_QUEUE,
		.num_ports = 1,
		.response_length = sizeof(struct mlx5_ib_alloc_ucontext_resp),
		.cqe_version = 1,
		.cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
		.log_uar_size = 12,
		.num_uars_per_page = 1,
		.num_dyn_bfregs = mlx5_traits.thread_domains,
	};
	return uverbs_get_context(call, sizeof(struct mlx5_context));
}

static int query_device(struct call *call)
{
	*(struct ib_uverbs_query_device_resp *)call->out = (struct ib_uverbs_query_device_resp){
		.fw_ver = 16ull << 32 | 35 << 16,
		.node_guid = htobe64(call->context->port->guid),
		.sys_image_guid = htobe64(call->context->port->guid),
		.max_mr_size = ~0ull,
		.page_size_cap = ~0xfffull,
		.vendor_id = 0x02c9,
		.vendor_part_id = 0x1017,
		.max_qp = 1 << 18,
		.max_qp_wr = MAX_QUEUE / 4, /* a plain RC request takes 4 blocks of the send queue */
		.device_cap_flags = IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID |
				    IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_MEM_WINDOW |
				    IBV_DEVICE_MEM_WINDOW_TYPE_2B | IBV_DEVICE_MEM_MGT_EXTENSIONS,
		.max_sge = 30,
		.max_sge_rd = 30,
		.max_cq = 1 << 24,
		.max_cqe = MAX_CQ - 1,
		.max_mr = 1 << 24,
		.max_pd = 1 << 23,
		.max_qp_rd_atom = MAX_RD_ATOMIC,
		.max_res_rd_atom = MAX_RD_ATOMIC << 18,
		.max_qp_init_rd_atom = MAX_RD_ATOMIC,
		.atomic_cap = IBV_ATOMIC_HCA,
		.max_mw = 1 << 24,
		.max_mcast_grp = 1 << 21,
		.max_mcast_qp_attach = 240,
		.max_total_mcast_qp_attach = 240 << 21,
		.max_ah = INT32_MAX,
		.max_srq = 1 << 23,
		.max_srq_wr = MAX_QUEUE - 1,
		.max_srq_sge = 31,
		.max_pkeys = 128,
		.local_ca_ack_delay = 16,
		.phys_port_cnt = 1,
	};
	return 0;
}

static int query_port(struct call *call)
{
	const struct ib_uverbs_query_port *in = call->in;
	bool cut = place_is_cut(call->context->port->place);

	if (in->port_num != PORT)
		return EINVAL;
	*(struct ib_uverbs_query_port_resp *)call->out = (struct ib_uverbs_query_port_resp){
		.port_cap_flags = IBV_PORT_CM_SUP | (fabric.roce ? IBV_PORT_IP_BASED_GIDS : 0),
		.max_msg_sz = MAX_MESSAGE,
		.gid_tbl_len = fabric.gid_count,
		.pkey_tbl_len = fabric.pkey_count,
		.lid = lid_at(call->context->port->place),
		.sm_lid = fabric.roce ? 0 : 1,
		.state = cut ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
		.max_mtu = IBV_MTU_4096,
		.active_mtu = fabric.mtu,
		.max_vl_num = fabric.roce ? 0 : 3,
		.subnet_timeout = fabric.roce ? 0 : 18,
		.active_width = WIDTH_4X,
		.active_speed = SPEED_25G,
		.phys_state = cut ? LINK_POLLING : LINK_UP,
		.link_layer = fabric.roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND,
		.flags = fabric.roce ? IBV_QPF_GRH_REQUIRED : 0,
	};
	return 0;
}

static int alloc_pd(struct call *call)
{
	const struct ib_uverbs_alloc_pd_resp *out = call->out;
	struct mlx5_ib_alloc_pd_resp *driver_out = call->driver_out;
	int code = uverbs_alloc_pd(call);

	driver_out->pdn = out->pd_handle;
	return code;
}

static int reg_mr(struct call *call)
{
	return uverbs_reg_mr(call, ~(uint32_t)IBV_ACCESS_ON_DEMAND);
}

/* libmlx5 asks only on RoCE, to learn the MAC address. The card does not look at that. */
static int create_ah(struct call *call)
{
	return uverbs_create_ah(call, sizeof(struct object));
}

const struct model mlx5_model = {
	.name = "mlx5",
	.completion_vectors = 8,
	.number_bits = 24,
	.key_variant_bits = 8,
	.map = map_uar,
	.close = forget_uars,
	.run = mlx5_run,
	.receive = mlx5_receive,
	.forget = mlx5_forget,
	.commands = {
		COMMAND(GET_CONTEXT) = get_context,
		COMMAND(QUERY_DEVICE) = query_device,
		COMMAND(QUERY_PORT) = query_port,
		COMMAND(ALLOC_PD) = alloc_pd,
		COMMAND(REG_MR) = reg_mr,
		COMMAND(ALLOC_MW) = alloc_mw,
		COMMAND(DEALLOC_MW) = dealloc_mw,
		COMMAND(CREATE_CQ) = create_cq,
		COMMAND(RESIZE_CQ) = resize_cq,
		COMMAND(CREATE_SRQ) = create_srq,
		COMMAND(MODIFY_SRQ) = modify_srq,
		COMMAND(QUERY_SRQ) = query_srq,
		COMMAND(DESTROY_SRQ) = destroy_srq,
		COMMAND(CREATE_QP) = create_qp,
		COMMAND(QUERY_QP) = query_qp,
		COMMAND(MODIFY_QP) = modify_qp,
		COMMAND(DESTROY_QP) = destroy_qp,
		COMMAND(ATTACH_MCAST) = attach_mcast,
		COMMAND(DETACH_MCAST) = detach_mcast,
		COMMAND(CREATE_AH) = create_ah,
	},
};
