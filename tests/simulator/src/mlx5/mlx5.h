/* The state that mlx5's driver half and card half share. */
#ifndef MLX5_H
#define MLX5_H

#include <infiniband/mlx5dv.h>
#include <rdma/mlx5-abi.h>

#include "../fabric/fabric.h"

/* The limits are those usual for a ConnectX-5. */
enum {
	MAX_QUEUE = 1 << 15,
	MAX_CQ = 1 << 22,
	MAX_WQE_BYTES = 512,
	MAX_RD_ATOMIC = 16,
	MAX_MESSAGE = 1 << 30,
	BFREGS = 16,
	MAX_THREAD_DOMAINS = 1024,
	MASK_24 = 0xffffff,
};

/* What the settings choose. */
struct mlx5_traits {
	bool strict, survives_long_datagram, flushes_sends_first, flushes_late_receives;
	unsigned thread_domains;
};
extern struct mlx5_traits mlx5_traits;

/* A doorbell page has four BlueFlame registers, of which the first two are for programs. */
enum { UAR_BYTES = 4096, FIRST_REGISTER = 0x800, REGISTER_BYTES = 512, REGISTERS_PER_PAGE = 2 };

struct bfreg {
	unsigned users;
	/* The latest doorbell, which may go on as a copy of its entry. */
	pthread_t writer;
	unsigned offset, length, written;
	bool repeats_half, is_lone;
	uint8_t entry[REGISTER_BYTES / 2];
};

struct uar {
	uint8_t *at;
	struct context *context;
	unsigned index;
	bool combines_writes;
	struct bfreg registers[REGISTERS_PER_PAGE];
	LIST_ENTRY(uar) link;
};

enum arming { DISARMED, ARMED_SOLICITED, ARMED };
struct cq {
	struct object object;
	uint8_t *entries;
	uint32_t *doorbell;
	uint32_t size, entry_size, produced, solicited_until;
	bool overrun;
	enum arming arming;
	uint32_t produced_at_look, produced_before_arming;
	uint32_t rung; /* the arming record, as it was at the latest doorbell */
	uint64_t unrung_ns;
	LIST_ENTRY(cq) link;
};

struct srq {
	struct object object;
	struct object *pd;
	uint8_t *entries;
	uint32_t *doorbell;
	uint32_t size, stride, max_sge, limit;
	uint16_t consumed, head;
};

struct group {
	uint8_t gid[16];
	LIST_ENTRY(group) link;
};

struct qp {
	struct object object;
	struct object *pd;
	struct cq *send_cq, *recv_cq;
	struct srq *srq;
	uint8_t type;
	bool signal_all, scatter_to_cqe, has_signatures;
	uint32_t user_index, bfreg, *doorbell;
	uint8_t *sq, *rq;
	uint32_t sq_size, rq_size, rq_stride;
	/* What the driver remembers. It learns of a failure only from a query. */
	uint8_t driver_state, driver_responder_depth;
	uint32_t driver_access;
	/* What the card holds. RESET clears it. */
	struct {
		struct ib_uverbs_query_qp_resp attr;
		uint16_t sq_rung, sq_consumed, rq_consumed;
		uint16_t rq_at_error; /* the receives that had been posted when ERR was last entered */
		uint8_t timeouts, rnr_naks, peer_rnr_timer;
		uint64_t retry_at, unrung_ns;
		int peer_place;
		bool timed_out, established;
		struct exchange *exchange; /* of the request that another process has */
	} card;
	LIST_HEAD(group_list, group) groups;
	TAILQ_ENTRY(qp) link;
};

extern LIST_HEAD(cq_list, cq) notifying_cqs;
extern TAILQ_HEAD(qp_list, qp) all_qps;
extern LIST_HEAD(uar_list, uar) uar_pages;

struct bfreg *bfreg_of(const struct qp *qp);

/* What the card does for the driver. */
unsigned mlx5_run(void);
struct frame *mlx5_receive(const struct frame *frame);
void mlx5_forget(void);
void qp_enter_error(struct qp *qp);
void qp_flush(struct qp *qp);
void cq_start(struct cq *cq);
void cq_move(struct cq *cq, uint8_t *entries, uint32_t size);
store_handler doorbell_store;
void qp_demand_doorbell(const struct qp *qp);
void cq_demand_doorbell(const struct cq *cq);

#endif
