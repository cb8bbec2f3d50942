/* Holds the simulator against libmlx5, with no qpair in between. */
#include <infiniband/mlx5dv.h>

#include "selftest.h"

static bool scatter_to_cqe = true;

static struct ibv_qp *new_qp(enum ibv_qp_type type, struct ibv_srq *srq)
{
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = cq, .recv_cq = cq, .srq = srq, .qp_type = type, .cap = { DEPTH, DEPTH, 3, 3, 200 },
		.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd,
	};
	struct mlx5dv_qp_init_attr direct = {
		.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
		.create_flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
	};
	struct ibv_qp *qp = scatter_to_cqe ? ibv_create_qp_ex(pd->context, &attr) : mlx5dv_create_qp(pd->context, &attr, &direct);
	CHECK(qp);
	return qp;
}

static void new_pair(enum ibv_qp_type type, struct ibv_srq *srq, uint8_t rnr_retry)
{
	if (a)
		CHECK(!ibv_destroy_qp(a) && !ibv_destroy_qp(b));
	a = new_qp(type, NULL);
	b = new_qp(type, srq);
	make_ready(a, b->qp_num, rnr_retry);
	make_ready(b, a->qp_num, rnr_retry);
}

static void expect_event(enum ibv_event_type type)
{
	struct ibv_async_event event;
	CHECK(poll(&(struct pollfd){ pd->context->async_fd, POLLIN, 0 }, 1, 10000) == 1);
	CHECK(!ibv_get_async_event(pd->context, &event) && event.event_type == type);
	ibv_ack_async_event(&event);
}

static void post(struct ibv_send_wr wr, struct ibv_mr *mr, uint32_t length)
{
	struct ibv_sge list[] = {
		{ (uintptr_t)mr->addr, length / 3, mr->lkey },
		{ (uintptr_t)mr->addr + length / 3, length - length / 3, mr->lkey },
	};
	struct ibv_send_wr *bad;
	bool atomic = wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
	wr.wr_id = SEND_ID;
	wr.sg_list = list;
	wr.num_sge = atomic ? 1 : 2;
	CHECK(!ibv_post_send(a, &wr, &bad));
}

#define REQUEST(operation, ...) \
	(struct ibv_send_wr){ .opcode = IBV_WR_##operation, .send_flags = IBV_SEND_SIGNALED, __VA_ARGS__ }
#define AT(mr, key) .wr.rdma = { (uintptr_t)(mr)->addr, (key) }

/* Enough lengths to lap every ring, inline and not, and both in and out of the completion. */
static void sends(void)
{
	for (uint32_t length = 0; length < AREA; length += length < 300 ? 1 : 997) {
		struct ibv_send_wr wr = REQUEST(SEND_WITH_IMM, .imm_data = length);
		wr.send_flags |= length <= 200 && length % 2 ? IBV_SEND_INLINE : 0;
		refill();
		post_recv(AREA);
		post(wr, source_mr, length);
		struct ibv_wc wc = expect(RECV_ID, IBV_WC_SUCCESS);
		CHECK(wc.byte_len == length && wc.imm_data == length && wc.qp_num == b->qp_num);
		expect(SEND_ID, IBV_WC_SUCCESS);
		check_sink(0, length);
	}
}

static void one_sided(void)
{
	for (uint32_t length = 0; length < AREA; length = 2 * length + 1) {
		refill();
		post(REQUEST(RDMA_WRITE, AT(sink_mr, sink_mr->rkey)), source_mr, length);
		expect(SEND_ID, IBV_WC_SUCCESS);
		check_sink(0, length);
		refill();
		post(REQUEST(RDMA_READ, AT(source_mr, source_mr->rkey)), sink_mr, length);
		CHECK(expect(SEND_ID, IBV_WC_SUCCESS).byte_len == length);
		check_sink(0, length);
	}
	uint64_t *word = (uint64_t *)source, *old = (uint64_t *)sink;
	*word = 40;
	post(REQUEST(ATOMIC_FETCH_AND_ADD, .wr.atomic = { (uintptr_t)word, 2, 0, source_mr->rkey }), sink_mr, 8);
	expect(SEND_ID, IBV_WC_SUCCESS);
	CHECK(*old == 40 && *word == 42);
	post(REQUEST(ATOMIC_CMP_AND_SWP, .wr.atomic = { (uintptr_t)word, 42, 7, source_mr->rkey }), sink_mr, 8);
	expect(SEND_ID, IBV_WC_SUCCESS);
	CHECK(*old == 42 && *word == 7);
	post((struct ibv_send_wr){ .opcode = IBV_WR_RDMA_WRITE, AT(sink_mr, sink_mr->rkey) }, source_mr, 8);
	expect_nothing(); /* unsignaled */
}

static void datagrams(void)
{
	struct ibv_ah_attr address = own_address(pd->context), back;
	struct ibv_ah *ah = ibv_create_ah(pd, &address);
	CHECK(ah);
	for (uint32_t length = 0; length <= 1024; length += 16) {
		refill();
		post_recv(AREA);
		post(REQUEST(SEND, .wr.ud = { ah, b->qp_num, QKEY }), source_mr, length);
		struct ibv_wc wc = expect(RECV_ID, IBV_WC_SUCCESS);
		CHECK(wc.byte_len == GRH + length && wc.src_qp == a->qp_num);
		expect(SEND_ID, IBV_WC_SUCCESS);
		check_sink(GRH, length);
		CHECK(!ibv_init_ah_from_wc(pd->context, 1, &wc, (struct ibv_grh *)sink, &back));
		CHECK(back.dlid == address.dlid && back.grh.sgid_index == address.grh.sgid_index);
		CHECK(!memcmp(&back.grh.dgid, &address.grh.dgid, sizeof(back.grh.dgid)));
	}
	post_recv(AREA);
	post(REQUEST(SEND, .wr.ud = { ah, b->qp_num, QKEY + 1 }), source_mr, 8);
	expect(SEND_ID, IBV_WC_SUCCESS);
	expect_nothing();
	post(REQUEST(SEND, .wr.ud = { ah, b->qp_num, QKEY }), source_mr, 8);
	expect(RECV_ID, IBV_WC_SUCCESS);
	expect(SEND_ID, IBV_WC_SUCCESS);
	post_recv(GRH + 8);
	post(REQUEST(SEND, .wr.ud = { ah, b->qp_num, QKEY }), source_mr, 9);
	expect(RECV_ID, IBV_WC_LOC_LEN_ERR);
	expect(SEND_ID, IBV_WC_SUCCESS);
	CHECK(state_of(b) == (is_other("QPAIR_SIM_MLX5_LONG_DATAGRAM", "survive") ? IBV_QPS_RTS : IBV_QPS_ERR));
	post(REQUEST(SEND, .wr.ud = { ah, b->qp_num, QKEY }), source_mr, AREA + 1);
	expect(SEND_ID, IBV_WC_LOC_LEN_ERR);
	CHECK(state_of(a) == IBV_QPS_SQE);
	CHECK(!ibv_destroy_ah(ah));
}

static void failures(void)
{
	new_pair(IBV_QPT_RC, NULL, 1);
	CHECK(ibv_modify_qp(a, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_SQD }, IBV_QP_STATE) == EINVAL);
	post(REQUEST(SEND), source_mr, 64);
	expect(SEND_ID, IBV_WC_RNR_RETRY_EXC_ERR);
	post((struct ibv_send_wr){ .opcode = IBV_WR_SEND }, source_mr, 64);
	expect(SEND_ID, IBV_WC_WR_FLUSH_ERR);

	new_pair(IBV_QPT_RC, NULL, 7);
	post(REQUEST(SEND), source_mr, AREA + 1);
	expect(SEND_ID, IBV_WC_LOC_PROT_ERR);

	new_pair(IBV_QPT_RC, NULL, 7);
	post_recv(63);
	post(REQUEST(SEND), source_mr, 64);
	expect(RECV_ID, IBV_WC_LOC_LEN_ERR);
	expect(SEND_ID, IBV_WC_REM_INV_REQ_ERR);

	new_pair(IBV_QPT_RC, NULL, 7);
	refill();
	post(REQUEST(RDMA_WRITE, AT(sink_mr, sink_mr->rkey + 1)), source_mr, 64);
	expect(SEND_ID, IBV_WC_REM_ACCESS_ERR);
	expect_event(IBV_EVENT_QP_ACCESS_ERR);
	check_sink(0, 0);
	CHECK(state_of(a) == IBV_QPS_ERR && state_of(b) == IBV_QPS_ERR);

	new_pair(IBV_QPT_RC, NULL, 7);
	post_recv(64);
	CHECK(!ibv_modify_qp(b, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	expect(RECV_ID, IBV_WC_WR_FLUSH_ERR);
	post(REQUEST(SEND), source_mr, 64);
	expect(SEND_ID, IBV_WC_RETRY_EXC_ERR);
}

static void short_write(void)
{
	post(REQUEST(RDMA_WRITE, AT(sink_mr, sink_mr->rkey)), source_mr, 8);
}

static void resizing(void)
{
	for (int round = 0; round < 5; round++) {
		short_write();
		settle();
		CHECK(!ibv_resize_cq(cq, 2 * cq->cqe));
		expect(SEND_ID, IBV_WC_SUCCESS);
	}
}

static void flushing(void)
{
	struct ibv_qp_attr error = { .qp_state = IBV_QPS_ERR };
	bool sends_first = is_other("QPAIR_SIM_MLX5_FLUSH_FIRST", "sends");

	/* It has a receive, and a send that finds none. */
	new_pair(IBV_QPT_RC, NULL, 7);
	post(REQUEST(SEND), source_mr, 8);
	struct ibv_qp *peer = b;
	b = a;
	post_recv(8);
	CHECK(!ibv_modify_qp(a, &error, IBV_QP_STATE));
	expect(sends_first ? SEND_ID : RECV_ID, IBV_WC_WR_FLUSH_ERR);
	expect(sends_first ? RECV_ID : SEND_ID, IBV_WC_WR_FLUSH_ERR);
	post_recv(8);
	if (is_set("QPAIR_SIM_MLX5_LATE_FLUSH", "asked")) {
		expect_nothing();
		CHECK(!ibv_modify_qp(a, &error, IBV_QP_STATE));
	}
	expect(RECV_ID, IBV_WC_WR_FLUSH_ERR);
	b = peer;
}

/* A read-only mapping, registered at an address of our choice. */
static void registration(void)
{
	const uint64_t iova = 1ull << 60;
	uint8_t *page = mmap(NULL, AREA, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	refill();
	CHECK(page != MAP_FAILED && !mprotect(memcpy(page, source, AREA), AREA, PROT_READ));
	CHECK(!ibv_reg_mr(pd, page, AREA, IBV_ACCESS_LOCAL_WRITE) && errno == EFAULT);
	CHECK(!ibv_reg_mr_iova2(pd, page, AREA, iova + 1, 0) && errno == EINVAL);
	struct ibv_mr *mr = ibv_reg_mr_iova2(pd, page, AREA, iova, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING);
	CHECK(mr);
	post(REQUEST(RDMA_READ, .wr.rdma = { iova, mr->rkey }), sink_mr, 100);
	expect(SEND_ID, IBV_WC_SUCCESS);
	check_sink(0, 100);
	post(REQUEST(RDMA_WRITE, AT(sink_mr, sink_mr->rkey)), &(struct ibv_mr){ .addr = (void *)iova, .lkey = mr->lkey }, AREA);
	expect(SEND_ID, IBV_WC_SUCCESS);
	check_sink(0, AREA);
	post(REQUEST(RDMA_READ, AT(mr, mr->rkey)), sink_mr, 100);
	expect(SEND_ID, IBV_WC_REM_ACCESS_ERR);
	expect_event(IBV_EVENT_QP_ACCESS_ERR);
	CHECK(!ibv_dereg_mr(mr) && !munmap(page, AREA));
}

static void short_send(void)
{
	post_recv(AREA);
	post(REQUEST(SEND), source_mr, 8);
	settle();
}

static void take_short_send(void)
{
	expect(RECV_ID, IBV_WC_SUCCESS);
	expect(SEND_ID, IBV_WC_SUCCESS);
}

/* With scatter-to-CQE it is libmlx5 that copies a short message, so device memory faults. */
static void short_send_with_and_without_scatter(void)
{
	new_pair(IBV_QPT_RC, NULL, 7);
	short_send();
	CHECK(faults(take_short_send));
	scatter_to_cqe = false;
	new_pair(IBV_QPT_RC, NULL, 7);
	short_send();
	take_short_send();
	scatter_to_cqe = true;
}

/* A QP is reached by the address of its own device only. */
static void two_devices(void)
{
	struct ibv_pd *far_pd = open_other_domain();
	struct ibv_cq *far_cq = ibv_create_cq(far_pd->context, DEPTH, NULL, NULL, 0);
	struct ibv_mr *far_mr = ibv_reg_mr(far_pd, sink, AREA, ALL_ACCESS);

	for (int right = 0; right < 2; right++) {
		struct ibv_qp *far = ibv_create_qp(far_pd, &(struct ibv_qp_init_attr){
			.send_cq = far_cq, .recv_cq = far_cq, .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 },
		});
		CHECK(far && far_mr && !ibv_destroy_qp(a));
		a = new_qp(IBV_QPT_RC, NULL);
		make_ready_for(a, own_address(right ? far->context : a->context), far->qp_num, 7);
		make_ready_for(far, own_address(a->context), a->qp_num, 7);
		refill();
		post(REQUEST(RDMA_WRITE, AT(far_mr, far_mr->rkey)), source_mr, 64);
		expect(SEND_ID, right ? IBV_WC_SUCCESS : IBV_WC_RETRY_EXC_ERR);
		check_sink(0, right ? 64 : 0);
	}
	CHECK(!ibv_close_device(far_pd->context));
}

int main(void)
{
	setenv("MLX5_DEBUG_FILE", "/dev/null", 0); /* libmlx5 prints each failed completion */
	pd = open_domain();
	source_mr = ibv_reg_mr(pd, source, AREA, ALL_ACCESS);
	sink_mr = ibv_reg_mr(pd, sink, AREA, ALL_ACCESS);
	channel = ibv_create_comp_channel(pd->context);
	cq = ibv_create_cq(pd->context, 2 * DEPTH, NULL, channel, 0);
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { DEPTH, 2, 0 } });
	CHECK(source_mr && sink_mr && channel && cq && srq);

	new_pair(IBV_QPT_RC, NULL, 7);
	sends();
	one_sided();
	arming(short_write);
	resizing();
	registration();
	device_memory(short_send_with_and_without_scatter, 0);
	two_devices();
	new_pair(IBV_QPT_RC, srq, 7);
	sends();
	new_pair(IBV_QPT_UD, NULL, 0);
	datagrams();
	failures();
	flushing();

	struct ibv_context *context = pd->context;
	CHECK(ibv_destroy_cq(cq) == EBUSY && ibv_dealloc_pd(pd) == EBUSY);
	CHECK(!ibv_destroy_qp(a) && !ibv_destroy_qp(b) && !ibv_destroy_srq(srq) && !ibv_destroy_cq(cq));
	CHECK(!ibv_destroy_comp_channel(channel) && !ibv_dereg_mr(source_mr) && !ibv_dereg_mr(sink_mr));
	CHECK(!ibv_dealloc_pd(pd) && !ibv_close_device(context));
	return 0;
}
