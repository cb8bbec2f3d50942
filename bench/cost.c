/* The C baselines: `cost single ROUNDS` and `cost chained ROUNDS`. workload.rs has the same numbers. */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BURST = 16, SIZE = 64, GID_INDEX = 1 };

#define CHECK(holds) \
	do { \
		if (!(holds)) { \
			fprintf(stderr, "failed: %s\n", #holds); \
			exit(1); \
		} \
	} while (0)

static char memory[2 * BURST][SIZE];

static struct ibv_qp *connect_to_itself(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC,
		.cap = { BURST, BURST, 1, 1, 0 },
	};
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	CHECK(qp);
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = qp->qp_num, .min_rnr_timer = 12, .timeout = 16, .retry_cnt = 7, .rnr_retry = 7,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh = { .sgid_index = GID_INDEX, .hop_limit = 64 } },
	};
	CHECK(!ibv_query_gid(pd->context, 1, GID_INDEX, &attr.ah_attr.grh.dgid));
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			     IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
	return qp;
}

static void post_singly(struct ibv_qp *qp, uint32_t lkey)
{
	for (int i = 0; i < BURST; i++) {
		struct ibv_sge sge = { (uintptr_t)memory[i], SIZE, lkey };
		struct ibv_recv_wr wr = { .wr_id = i, .sg_list = &sge, .num_sge = 1 }, *bad;
		CHECK(!ibv_post_recv(qp, &wr, &bad));
	}
	for (int i = BURST; i < 2 * BURST; i++) {
		struct ibv_sge sge = { (uintptr_t)memory[i], SIZE, lkey };
		struct ibv_send_wr wr = {
			.wr_id = i, .sg_list = &sge, .num_sge = 1,
			.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED,
		}, *bad;
		CHECK(!ibv_post_send(qp, &wr, &bad));
	}
}

static void post_chained(struct ibv_qp *qp, uint32_t lkey)
{
	struct ibv_sge sges[2 * BURST];
	struct ibv_recv_wr receives[BURST], *bad_receive;
	struct ibv_send_wr sends[BURST], *bad_send;

	for (int i = 0; i < BURST; i++) {
		int last = i == BURST - 1;
		sges[i] = (struct ibv_sge){ (uintptr_t)memory[i], SIZE, lkey };
		sges[BURST + i] = (struct ibv_sge){ (uintptr_t)memory[BURST + i], SIZE, lkey };
		receives[i] = (struct ibv_recv_wr){
			.wr_id = i, .next = last ? NULL : &receives[i + 1], .sg_list = &sges[i], .num_sge = 1,
		};
		sends[i] = (struct ibv_send_wr){
			.wr_id = BURST + i, .next = last ? NULL : &sends[i + 1], .sg_list = &sges[BURST + i],
			.num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = last ? IBV_SEND_SIGNALED : 0,
		};
	}
	CHECK(!ibv_post_recv(qp, receives, &bad_receive));
	CHECK(!ibv_post_send(qp, sends, &bad_send));
}

int main(int argc, char **argv)
{
	CHECK(argc == 3);
	int chained = !strcmp(argv[1], "chained"), rounds = atoi(argv[2]);
	struct ibv_device **devices = ibv_get_device_list(NULL);
	CHECK(devices && devices[0]);
	struct ibv_context *context = ibv_open_device(devices[0]);
	CHECK(context);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 2 * BURST, NULL, NULL, 0);
	CHECK(pd && cq);
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE);
	CHECK(mr);
	struct ibv_qp *qp = connect_to_itself(pd, cq);

	while (rounds--) {
		(chained ? post_chained : post_singly)(qp, mr->lkey);
		for (int left = chained ? BURST + 1 : 2 * BURST; left > 0;) {
			struct ibv_wc wcs[2 * BURST];
			nanosleep(&(struct timespec){ .tv_nsec = 12000000 }, NULL);
			int count = ibv_poll_cq(cq, 2 * BURST, wcs);
			CHECK(count >= 0);
			for (int i = 0; i < count; i++)
				CHECK(wcs[i].status == IBV_WC_SUCCESS);
			left -= count;
		}
	}
	return 0;
}
