/* Verbs between two processes, on any card. The near one acts, and the far one is its target. */
#include <infiniband/efadv.h>
#include <spawn.h>

#include "pair.h"

/* More than a socket holds. */
enum { AREA = 1 << 20, EFA_BAD_ADDRESS = 7, EFA_BAD_QP = 9, EFA_UNRESPONSIVE = 13, EFA_UNREACHABLE = 15 };

static _Alignas(8) uint8_t memory[AREA];
static bool efa;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static struct ibv_qp *qp;
static struct ibv_ah *ah;
static struct {
	struct ibv_ah_attr address;
	uint32_t qp, key;
} peer;

static void fill(uint8_t seed)
{
	for (size_t i = 0; i < AREA; i++)
		memory[i] = seed + i % 251;
}

static bool holds(uint8_t seed, size_t offset, size_t length)
{
	for (size_t i = 0; i < length; i++)
		if (memory[offset + i] != (uint8_t)(seed + i % 251))
			return false;
	return true;
}

static void start_srd(void)
{
	static const int masks[] = { IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN };

	for (int step = 0; step < 3; step++)
		CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT + step, .port_num = 1, .qkey = QKEY },
				     IBV_QP_STATE | masks[step]));
}

/* On EFA, SRD stands in for RC. Both processes have their memory at the same address. */
static void connect_by(enum ibv_qp_type type)
{
	bool srd = efa && type == IBV_QPT_RC;

	pd = open_domain();
	fill(is_far);
	CHECK((cq = ibv_create_cq(pd->context, 64, NULL, NULL, 0)) &&
	      (mr = ibv_reg_mr(pd, memory, AREA, efa ? IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ : ALL_ACCESS)));
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = cq, .recv_cq = cq, .qp_type = srd ? IBV_QPT_DRIVER : type, .cap = { 8, 8, 1, 1, 0 }, .pd = pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | (type == IBV_QPT_RC ? IBV_QP_EX_WITH_RDMA_READ : 0),
	};
	CHECK(qp = srd ? efadv_create_qp_ex(pd->context, &attr, &(struct efadv_qp_init_attr){ 0 }, sizeof(struct efadv_qp_init_attr)) :
			 ibv_create_qp_ex(pd->context, &attr));
	peer.address = own_address(pd->context);
	peer.address.is_global |= efa;
	CHECK(!efa || !ibv_query_gid(pd->context, 1, 0, &peer.address.grh.dgid));
	peer.qp = qp->qp_num;
	peer.key = mr->rkey;
	trade(&peer, sizeof(peer));
	if (srd)
		start_srd();
	else
		make_ready_for(qp, peer.address, peer.qp, 7);
	CHECK(ah = ibv_create_ah(pd, &peer.address));
	meet();
}

static struct ibv_wc next_completion(void)
{
	struct ibv_wc wc;

	while (ibv_poll_cq(cq, 1, &wc) < 1)
		poll(NULL, 0, 1);
	return wc;
}

static void post_recv(void)
{
	struct ibv_sge room = { (uintptr_t)memory, efa ? UINT16_MAX : AREA, mr->lkey };
	CHECK(!ibv_post_recv(qp, &(struct ibv_recv_wr){ .sg_list = &room, .num_sge = 1 }, &(struct ibv_recv_wr *){ 0 }));
}

static struct ibv_wc request(enum ibv_wr_opcode opcode, uint32_t length)
{
	struct ibv_qp_ex *writer = ibv_qp_to_qp_ex(qp);

	ibv_wr_start(writer);
	writer->wr_flags = IBV_SEND_SIGNALED;
	if (opcode == IBV_WR_SEND)
		ibv_wr_send(writer);
	else if (opcode == IBV_WR_RDMA_READ)
		ibv_wr_rdma_read(writer, peer.key, (uintptr_t)memory);
	else if (opcode == IBV_WR_RDMA_WRITE)
		ibv_wr_rdma_write(writer, peer.key, (uintptr_t)memory);
	else
		ibv_wr_atomic_fetch_add(writer, peer.key, (uintptr_t)memory, 1);
	if (efa || qp->qp_type == IBV_QPT_UD)
		ibv_wr_set_ud_addr(writer, ah, peer.qp, QKEY);
	ibv_wr_set_sge(writer, mr->lkey, (uintptr_t)memory, length);
	CHECK(!ibv_wr_complete(writer));
	return next_completion();
}

static bool failed(struct ibv_wc wc, enum ibv_wc_status on_mlx5, uint32_t on_efa)
{
	return efa ? wc.status && wc.vendor_err == on_efa : wc.status == on_mlx5;
}

static void read_far(void)
{
	fill(0);
	CHECK(!request(IBV_WR_RDMA_READ, AREA).status && holds(1, 0, AREA));
}

static void sends_wait_for_their_receive(void)
{
	connect_by(IBV_QPT_RC);
	CHECK(!is_far || strcmp(getenv("QPAIR_SIM_HOST"), "0") || qp->qp_num != peer.qp);
	if (is_far) {
		poll(NULL, 0, 20);
		post_recv();
		CHECK(next_completion().byte_len == 5000 && holds(0, 0, 5000));
	} else {
		CHECK(!request(IBV_WR_SEND, 5000).status);
	}
}

static void the_target_checks_keys(void)
{
	connect_by(IBV_QPT_RC);
	if (!is_far) {
		read_far();
		peer.key = mr->rkey;
		CHECK(failed(request(IBV_WR_RDMA_READ, 8), IBV_WC_REM_ACCESS_ERR, EFA_BAD_ADDRESS));
	}
	meet();
}

static void writes_and_atomics(void)
{
	uint64_t *word = (uint64_t *)memory;

	connect_by(IBV_QPT_RC);
	uint64_t before = *word;
	CHECK(is_far || !request(IBV_WR_RDMA_WRITE, AREA).status);
	meet();
	CHECK(holds(0, 0, AREA));
	meet();
	CHECK(is_far || (!request(IBV_WR_ATOMIC_FETCH_AND_ADD, 8).status && !request(IBV_WR_ATOMIC_FETCH_AND_ADD, 8).status));
	trade(&before, sizeof(before));
	CHECK(is_far ? *word == before + 2 : (uint8_t)*word == 1);
}

static void a_datagram_outlives_its_sender(void)
{
	connect_by(IBV_QPT_UD);
	post_recv();
	meet();
	if (is_far)
		CHECK(!request(IBV_WR_SEND, 1000).status);
	else
		CHECK(next_completion().src_qp == peer.qp && holds(1, GRH, 1000));
}

static void multicast(void)
{
	union ibv_gid group = { { 0xff, 0x12, [15] = 9 } };

	connect_by(IBV_QPT_UD);
	post_recv();
	CHECK(is_far || !ibv_attach_mcast(qp, &group, 0xc001));
	meet();
	peer.qp = 0xffffff;
	CHECK(ah = ibv_create_ah(pd, &(struct ibv_ah_attr){ .port_num = 1, .is_global = 1, .dlid = 0xc001, .grh.dgid = group }));
	CHECK(is_far ? !request(IBV_WR_SEND, 64).status : !next_completion().status && holds(1, GRH, 64));
}

static void a_killed_peer(void)
{
	connect_by(IBV_QPT_RC);
	if (!is_far)
		read_far();
	lose_far();
	CHECK(failed(request(IBV_WR_RDMA_READ, 8), IBV_WC_RETRY_EXC_ERR, EFA_BAD_QP));
}

static void expect_port_event(enum ibv_event_type type)
{
	struct ibv_async_event event;
	struct ibv_port_attr port;

	if (is_far && !efa) {
		CHECK(!ibv_get_async_event(pd->context, &event) && event.event_type == type);
		CHECK(!ibv_query_port(pd->context, 1, &port) && (port.state == IBV_PORT_ACTIVE) == (type == IBV_EVENT_PORT_ACTIVE));
	}
	meet();
}

static void a_cut_link(void)
{
	connect_by(IBV_QPT_RC);
	if (!is_far) {
		read_far();
		set_cut(true);
		CHECK(failed(request(IBV_WR_RDMA_READ, 8), IBV_WC_RETRY_EXC_ERR, EFA_UNRESPONSIVE));
	}
	expect_port_event(IBV_EVENT_PORT_ERR);
	if (!is_far)
		set_cut(false);
	expect_port_event(IBV_EVENT_PORT_ACTIVE);
	connect_by(IBV_QPT_RC);
	if (!is_far)
		read_far();
	meet();
}

static void nothing_passes_without_a_fabric(void)
{
	unsetenv("QPAIR_SIM_FABRIC");
	connect_by(IBV_QPT_RC);
	CHECK(failed(request(IBV_WR_RDMA_READ, 8), IBV_WC_RETRY_EXC_ERR, EFA_UNREACHABLE));
	meet();
}

static void reap(pid_t child)
{
	int status;
	CHECK(waitpid(child, &status, 0) == child && !status);
}

static void children_leave_the_card_alone(void)
{
	pid_t child;

	connect_by(IBV_QPT_RC);
	/* As Python's subprocess does. */
	if (!(child = vfork())) {
		for (int fd = 3; fd < 64; fd++)
			close(fd);
		_exit(0);
	}
	reap(child);
	if (!(child = fork())) {
		CHECK(ibv_destroy_qp(qp) && !ibv_close_device(pd->context) && open_domain());
		exit(0);
	}
	reap(child);
	CHECK(!posix_spawnp(&child, "true", NULL, NULL, (char *[]){ "true", NULL }, environ));
	reap(child);
	meet();
	CHECK(!request(IBV_WR_RDMA_READ, 8).status && ibv_alloc_pd(pd->context));
	meet();
}

int main(void)
{
	setenv("MLX5_DEBUG_FILE", "/dev/null", 0); /* libmlx5 prints each failed completion */
	efa = !strcmp(getenv("QPAIR_CARD"), "efa");
	for (int apart = 0; apart < 2; apart++) {
		const char *host = apart ? "2" : "0";
		RUN_PAIR(sends_wait_for_their_receive, host);
		RUN_PAIR(the_target_checks_keys, host);
		RUN_PAIR(a_datagram_outlives_its_sender, host);
		RUN_PAIR(a_killed_peer, host);
		RUN_PAIR(children_leave_the_card_alone, host);
		if (efa)
			continue;
		RUN_PAIR(writes_and_atomics, host);
		RUN_PAIR(multicast, host);
	}
	RUN_PAIR(a_cut_link, "2");
	RUN_PAIR(nothing_passes_without_a_fabric, "0");
	return 0;
}
