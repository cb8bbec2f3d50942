/* Holds the simulator against libefa, with no qpair in between. */
#include <infiniband/efadv.h>

#include "selftest.h"

/* rdma-core 44 has no RDMA write on EFA, nor names for what came with it. */
enum { CAPS_UNSOLICITED = 1 << 4, QP_UNSOLICITED = 1, QP_INLINE_WRITE = 2, WIDE_INLINE = 80, MISMATCH = 18 };
enum { CAPS_RDMA_WRITE = 1 << 3, BAD_ADDRESS = 7, UNKNOWN_PEER = 14, BURST = 64 };

static struct ibv_ah *ah;
static bool reads, writes, unsolicited, wide;
static uint8_t srd_flags;

static struct ibv_ah *address_of(struct ibv_pd *from, struct ibv_context *to)
{
	struct ibv_ah_attr address = { .port_num = 1, .is_global = 1 };
	CHECK(!ibv_query_gid(to, 1, 0, &address.grh.dgid));
	struct ibv_ah *handle = ibv_create_ah(from, &address);
	CHECK(handle);
	return handle;
}

static int change(struct ibv_qp *qp, enum ibv_qp_state state, int mask, uint8_t rnr_retry)
{
	struct ibv_qp_attr attr = { .qp_state = state, .port_num = 1, .qkey = QKEY, .rnr_retry = rnr_retry };
	return ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask);
}

static void start(struct ibv_qp *qp, uint8_t rnr_retry)
{
	CHECK(!change(qp, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0));
	CHECK(!change(qp, IBV_QPS_RTR, 0, 0));
	CHECK(!change(qp, IBV_QPS_RTS, IBV_QP_SQ_PSN | (qp->qp_type == IBV_QPT_UD ? 0 : IBV_QP_RNR_RETRY), rnr_retry));
}

static struct ibv_qp *new_qp(struct ibv_pd *in, struct ibv_cq *on, enum ibv_qp_type type, uint8_t rnr_retry)
{
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = on, .recv_cq = on, .qp_type = type, .cap = { BURST, BURST, 2, 2, srd_flags & QP_INLINE_WRITE ? WIDE_INLINE : 32 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .pd = in,
		.send_ops_flags = IBV_QP_EX_WITH_SEND_WITH_IMM,
	};
	struct efadv_qp_init_attr srd = { .driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD, .reserved = { srd_flags } };

	if (type != IBV_QPT_UD)
		attr.send_ops_flags |= (reads ? IBV_QP_EX_WITH_RDMA_READ : 0) |
				       (writes ? IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM : 0);
	struct ibv_qp *qp = type == IBV_QPT_UD ? ibv_create_qp_ex(in->context, &attr) :
						 efadv_create_qp_ex(in->context, &attr, &srd, sizeof(srd));
	CHECK(qp);
	start(qp, rnr_retry);
	return qp;
}

static bool changes_numbers(void)
{
	return !is_other("QPAIR_SIM_EFA_QP_NUMBERS", "same");
}

static bool flushes_at_destroy(void)
{
	return !is_other("QPAIR_SIM_EFA_FLUSH", "error");
}

static void new_pair(enum ibv_qp_type type, uint8_t rnr_retry)
{
	uint32_t before = a ? a->qp_num : UINT32_MAX;

	if (a)
		CHECK(!ibv_destroy_qp(a) && !ibv_destroy_qp(b));
	a = new_qp(pd, cq, type, rnr_retry);
	b = new_qp(pd, cq, type, rnr_retry);
	CHECK(a->qp_num % 256 == 0 && b->qp_num % 256 == 1);
	CHECK(before == UINT32_MAX || (a->qp_num != before) == changes_numbers());
}

static int try_send(uint32_t qkey, uint32_t length, unsigned flags)
{
	struct ibv_sge list[] = {
		{ (uintptr_t)source, length / 3, source_mr->lkey },
		{ (uintptr_t)source + length / 3, length - length / 3, source_mr->lkey },
	};
	struct ibv_send_wr *bad, wr = {
		.wr_id = SEND_ID, .sg_list = list, .num_sge = 2, .opcode = IBV_WR_SEND_WITH_IMM,
		.send_flags = flags, .imm_data = length, .wr.ud = { ah, b->qp_num, qkey },
	};
	return ibv_post_send(a, &wr, &bad);
}

static void post_send(uint32_t length)
{
	CHECK(!try_send(QKEY, length, IBV_SEND_SIGNALED | (length <= 32 && length % 2 ? IBV_SEND_INLINE : 0)));
}

/* A send and its receive complete in either order. Returns the receive. */
static struct ibv_wc expect_both(enum ibv_wc_status sent, enum ibv_wc_status received)
{
	struct ibv_wc first = next_completion(cq), second = next_completion(cq);
	struct ibv_wc send = first.wr_id == SEND_ID ? first : second, receive = first.wr_id == SEND_ID ? second : first;
	CHECK(send.wr_id == SEND_ID && send.status == sent && receive.wr_id == RECV_ID && receive.status == received);
	return receive;
}

/* Enough lengths to lap every ring, inline and not. */
static void sends(uint32_t offset)
{
	for (uint32_t length = 0; length < AREA - offset; length += length < 300 ? 1 : 997) {
		refill();
		post_recv(AREA);
		post_send(length);
		struct ibv_wc wc = expect_both(IBV_WC_SUCCESS, IBV_WC_SUCCESS);
		CHECK(wc.byte_len == offset + length && wc.imm_data == length && wc.wc_flags == IBV_WC_WITH_IMM);
		CHECK(wc.qp_num == b->qp_num && wc.src_qp == a->qp_num);
		CHECK(!offset || !sink[0] == is_other("QPAIR_SIM_EFA_GRH", "untouched"));
		check_sink(offset, length);
	}
}

static void short_send(void)
{
	post_recv(AREA);
	post_send(8);
	expect_both(IBV_WC_SUCCESS, IBV_WC_SUCCESS);
}

static void refusals(void)
{
	struct ibv_qp_attr attr;
	struct ibv_port_attr port;

	CHECK(!ibv_query_port(pd->context, 1, &port) && !port.lid && port.link_layer == IBV_LINK_LAYER_UNSPECIFIED);
	CHECK(ibv_query_qp(a, &attr, IBV_QP_ACCESS_FLAGS, &(struct ibv_qp_init_attr){ 0 }) == EOPNOTSUPP);
	CHECK(change(a, IBV_QPS_RTS, IBV_QP_TIMEOUT, 0) == EOPNOTSUPP && change(a, IBV_QPS_RTR, 0, 0) == EINVAL);
	CHECK(try_send(QKEY, 8, 0) == EINVAL);
	CHECK(!ibv_reg_mr(pd, sink, AREA, ALL_ACCESS) && errno == EOPNOTSUPP);
	CHECK(!ibv_create_ah(pd, &(struct ibv_ah_attr){ .port_num = 1 }) && errno == EINVAL);
}

static void datagram_faults(void)
{
	post_send(8);
	expect(SEND_ID, IBV_WC_SUCCESS); /* with no receive, it is lost */
	post_recv(GRH + 8);
	CHECK(!try_send(QKEY + 1, 8, IBV_SEND_SIGNALED));
	expect(SEND_ID, IBV_WC_SUCCESS);
	expect_nothing();
	post_send(9);
	expect_both(IBV_WC_SUCCESS, IBV_WC_LOC_LEN_ERR);
	post_send(AREA + 1);
	expect(SEND_ID, IBV_WC_LOC_PROT_ERR);
	CHECK(state_of(a) == (is_set("QPAIR_SIM_EFA_SEND_FAULT", "sqe") ? IBV_QPS_SQE :
			      is_other("QPAIR_SIM_EFA_SEND_FAULT", "survive") ? IBV_QPS_RTS : IBV_QPS_ERR));
	CHECK(!change(a, IBV_QPS_RESET, 0, 0));
	start(a, 0);
	short_send();
}

static void lost_send(void)
{
	post_send(8);
}

static void flushing(void)
{
	post_recv(AREA);
	CHECK(!change(b, IBV_QPS_ERR, 0, 0));
	bool late = flushes_at_destroy();
	if (!late)
		expect(RECV_ID, IBV_WC_WR_FLUSH_ERR);
	expect_nothing();
	CHECK(!ibv_destroy_qp(b));
	/* libefa cannot tell whose a completion is once its QP has gone. */
	CHECK(ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 }) == (late ? -EINVAL : 0));
	b = new_qp(pd, cq, a->qp_type, 0);
}

static void add_request(enum ibv_wr_opcode opcode, uint64_t id, const struct ibv_mr *remote, struct ibv_sge local)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a);

	qp->wr_id = id;
	qp->wr_flags = IBV_SEND_SIGNALED;
	if (opcode == IBV_WR_SEND_WITH_IMM)
		ibv_wr_send_imm(qp, id);
	else if (opcode == IBV_WR_RDMA_READ)
		ibv_wr_rdma_read(qp, remote->rkey, (uintptr_t)remote->addr);
	else if (opcode == IBV_WR_RDMA_WRITE)
		ibv_wr_rdma_write(qp, remote->rkey, (uintptr_t)remote->addr);
	else
		ibv_wr_rdma_write_imm(qp, remote->rkey, (uintptr_t)remote->addr, id);
	ibv_wr_set_sge(qp, local.lkey, local.addr, local.length);
	ibv_wr_set_ud_addr(qp, ah, b->qp_num, QKEY);
}

static void post_rdma(enum ibv_wr_opcode opcode, const struct ibv_mr *remote, const struct ibv_mr *local, uint32_t length)
{
	ibv_wr_start(ibv_qp_to_qp_ex(a));
	add_request(opcode, SEND_ID, remote, (struct ibv_sge){ (uintptr_t)local->addr, length, local->lkey });
	CHECK(!ibv_wr_complete(ibv_qp_to_qp_ex(a)));
}

/* Message i is byte i of the source, and receive i is byte i of the sink. */
static void reordering(void)
{
	unsigned late_sends = 0, late_receives = 0, overtaken = 0;
	uint64_t sent = 0, received = 0;

	refill();
	ibv_wr_start(ibv_qp_to_qp_ex(a));
	for (unsigned i = 0; i < BURST; i++) {
		struct ibv_sge room = { (uintptr_t)&sink[i], 1, sink_mr->lkey };
		struct ibv_recv_wr wr = { .wr_id = i, .sg_list = &room, .num_sge = 1 }, *bad;
		CHECK(!ibv_post_recv(b, &wr, &bad));
		add_request(IBV_WR_SEND_WITH_IMM, i, NULL, (struct ibv_sge){ (uintptr_t)&source[i], 1, source_mr->lkey });
	}
	CHECK(!ibv_wr_complete(ibv_qp_to_qp_ex(a)));
	for (unsigned i = 0; i < 2 * BURST; i++) {
		struct ibv_wc wc = next_completion(cq);
		bool is_receive = wc.opcode == IBV_WC_RECV;
		uint64_t *seen = is_receive ? &received : &sent;
		CHECK(wc.status == IBV_WC_SUCCESS && (!is_receive || sink[wc.wr_id] == source[wc.imm_data]));
		*(is_receive ? &late_receives : &late_sends) += *seen >> wc.wr_id != 0;
		overtaken += is_receive && wc.imm_data != wc.wr_id;
		*seen |= 1ull << wc.wr_id;
	}
	CHECK(sent == UINT64_MAX && received == UINT64_MAX && late_sends && late_receives && overtaken);
}

static void remote_faults(void)
{
	post_send(8);
	expect_nothing(); /* it is retried without end */
	post_recv(8);
	expect_both(IBV_WC_SUCCESS, IBV_WC_SUCCESS);
	post_send(8);
	CHECK(!ibv_destroy_ah(ah));
	expect(SEND_ID, IBV_WC_WR_FLUSH_ERR);
	ah = address_of(pd, pd->context);

	new_pair(IBV_QPT_DRIVER, 2);
	post_send(8);
	expect(SEND_ID, IBV_WC_RNR_RETRY_EXC_ERR);
	CHECK(!try_send(QKEY + 1, 8, IBV_SEND_SIGNALED));
	expect(SEND_ID, IBV_WC_REM_INV_RD_REQ_ERR);
	post_recv(8);
	post_send(9);
	expect_both(IBV_WC_REM_INV_REQ_ERR, IBV_WC_LOC_LEN_ERR);
	short_send();
}

static void one_sided(void)
{
	for (uint32_t length = 0; reads && length < AREA; length = 2 * length + 1) {
		refill();
		post_rdma(IBV_WR_RDMA_READ, source_mr, sink_mr, length);
		expect(SEND_ID, IBV_WC_SUCCESS);
		check_sink(0, length);
	}
	for (uint32_t length = 0; writes && length < AREA; length = 2 * length + 1) {
		refill();
		post_rdma(IBV_WR_RDMA_WRITE, sink_mr, source_mr, length);
		CHECK(expect(SEND_ID, IBV_WC_SUCCESS).opcode == IBV_WC_RDMA_WRITE);
		check_sink(0, length);
		refill();
		post_recv(8);
		post_rdma(IBV_WR_RDMA_WRITE_WITH_IMM, sink_mr, source_mr, length);
		struct ibv_wc wc = expect_both(IBV_WC_SUCCESS, IBV_WC_SUCCESS);
		CHECK(wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && wc.byte_len == length && wc.imm_data == SEND_ID);
		check_sink(0, length);
	}
	if (reads) {
		post_rdma(IBV_WR_RDMA_READ, sink_mr, sink_mr, 8);
		CHECK(next_completion(cq).vendor_err == BAD_ADDRESS); /* libefa 44 has no status for it */
	}
}

/* An inline write of as much as a wide entry holds, to a queue pair with no receive. */
static void unsolicited_and_wide(void)
{
	srd_flags = QP_UNSOLICITED | QP_INLINE_WRITE;
	new_pair(IBV_QPT_DRIVER, 0);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a);
	for (unsigned i = 0; i < 3 * BURST; i++) {
		refill();
		ibv_wr_start(qp);
		qp->wr_id = SEND_ID;
		qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_rdma_write_imm(qp, sink_mr->rkey, (uintptr_t)sink, i);
		ibv_wr_set_inline_data(qp, source, WIDE_INLINE);
		ibv_wr_set_ud_addr(qp, ah, b->qp_num, QKEY);
		CHECK(!ibv_wr_complete(qp));
		for (int both = 0; both < 2; both++) {
			struct ibv_wc wc = next_completion(cq);
			CHECK(wc.status == IBV_WC_SUCCESS);
			CHECK(wc.opcode == IBV_WC_RDMA_WRITE || (!wc.wr_id && wc.imm_data == i && wc.byte_len == WIDE_INLINE));
		}
		check_sink(0, WIDE_INLINE);
	}
	srd_flags = 0;
	CHECK(!ibv_destroy_qp(b));
	b = new_qp(pd, cq, IBV_QPT_DRIVER, 0);
	post_rdma(IBV_WR_RDMA_WRITE_WITH_IMM, sink_mr, source_mr, 8);
	CHECK(next_completion(cq).vendor_err == MISMATCH);
}

/* Each device counts its QPs from 0, and answers a read only if it has a handle for the reader. */
static void two_devices(void)
{
	struct ibv_pd *far_pd = open_other_domain();
	struct ibv_cq *far_cq = ibv_create_cq(far_pd->context, DEPTH, NULL, NULL, 0);
	const struct ibv_mr *far_mr = ibv_reg_mr(far_pd, source, AREA, IBV_ACCESS_REMOTE_READ);
	struct ibv_qp *near = b;

	b = new_qp(far_pd, far_cq, IBV_QPT_DRIVER, 0);
	CHECK(far_mr && b->qp_num == 0 && !ibv_destroy_ah(ah));
	ah = address_of(pd, far_pd->context);
	refill();
	post_rdma(IBV_WR_RDMA_READ, far_mr, sink_mr, 64);
	CHECK(next_completion(cq).vendor_err == UNKNOWN_PEER);
	address_of(far_pd, pd->context);
	post_rdma(IBV_WR_RDMA_READ, far_mr, sink_mr, 64);
	expect(SEND_ID, IBV_WC_SUCCESS);
	check_sink(0, 64);
	CHECK(!ibv_close_device(far_pd->context));
	b = near;
}

static void open_device(void)
{
	struct efadv_device_attr device;

	pd = open_domain();
	CHECK(!efadv_query_device(pd->context, &device, sizeof(device)));
	reads = device.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ;
	writes = device.device_caps & CAPS_RDMA_WRITE;
	unsolicited = device.device_caps & CAPS_UNSOLICITED;
	wide = device.reserved[0] == WIDE_INLINE;
	CHECK(!unsolicited || !is_set("QPAIR_SIM_EFA_UNSOLICITED", "0"));
	CHECK(reads == !is_set("QPAIR_SIM_EFA_RDMA", "none") && !(writes && getenv("QPAIR_SIM_EFA_RDMA")));
	source_mr = ibv_reg_mr(pd, source, AREA, reads ? IBV_ACCESS_REMOTE_READ : 0);
	sink_mr = ibv_reg_mr(pd, sink, AREA, IBV_ACCESS_LOCAL_WRITE | (writes ? IBV_ACCESS_REMOTE_WRITE : 0));
	channel = ibv_create_comp_channel(pd->context);
	cq = ibv_create_cq(pd->context, 2 * BURST, NULL, channel, 0);
	CHECK(!cq == is_set("QPAIR_SIM_EFA_NOTIFY", "0"));
	cq = cq ?: ibv_create_cq(pd->context, 2 * BURST, NULL, NULL, 0);
	CHECK(source_mr && sink_mr && channel && cq);
	ah = address_of(pd, pd->context);
}

int main(void)
{
	open_device();
	new_pair(IBV_QPT_UD, 0);
	refusals();
	sends(GRH);
	device_memory(short_send, GRH);
	datagram_faults();
	if (cq->channel)
		arming(lost_send);
	flushing();

	new_pair(IBV_QPT_DRIVER, 7);
	sends(0);
	reordering();
	one_sided();
	remote_faults();
	flushing();
	if (unsolicited && wide)
		unsolicited_and_wide();
	if (reads)
		two_devices();

	struct ibv_context *context = pd->context;
	CHECK(!ibv_destroy_qp(a) && !ibv_destroy_qp(b) && !ibv_destroy_ah(ah) && !ibv_destroy_cq(cq));
	CHECK(!ibv_destroy_comp_channel(channel) && !ibv_dereg_mr(source_mr) && !ibv_dereg_mr(sink_mr));
	CHECK(!ibv_dealloc_pd(pd) && !ibv_close_device(context));
	printf("  RDMA read %s, RDMA write %s, unsolicited and wide %s\n", reads ? "tested" : "absent",
	       writes ? "tested" : "absent", unsolicited && wide ? "tested" : "absent");
	return 0;
}
