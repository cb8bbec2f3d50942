/* The state that EFA's driver half and card half share. */
#ifndef EFA_H
#define EFA_H

#include "../fabric/fabric.h"
#include "formats.h"

/* A device reports these to its driver, so they are in no source. */
enum {
	MAX_QPS = 256,
	MAX_AHS = 1024,
	MAX_SENDS = 4096,
	MAX_RECEIVES = 32768,
	MAX_CQ = 32768,
	RECEIVE_BUFFERS = 3,
	MAX_SEND_BYTES = 8928,
	MAX_RDMA_BYTES = 1 << 30,
};

struct efa_traits {
	/* What differs among the generations of the device. */
	bool notifies, reads, writes, has_unsolicited_writes, has_wide_entries;
	/* What no source settles. */
	bool flushes_at_destroy, changes_numbers, overwrites_full_cq, spoils_grh, checks_empty_rdma, gives_up;
	uint8_t after_send_fault, after_receive_fault; /* a state, or RTS for no change */
};
extern struct efa_traits efa_traits;

/* Memory that the driver allocates, and libefa maps. */
struct mapping {
	void *at;
	size_t size;
	bool taken;
	LIST_ENTRY(mapping) link;
};

struct efa_cq {
	struct object object;
	struct mapping entries, doorbell;
	uint32_t size, entry_size, produced;
	bool gives_source_gid, armed;
};

/* A send queue entry that the card has fetched. Its place in the ring may be used again. */
struct request {
	struct send_entry entry;
	struct exchange *exchange; /* while another process has it */
	uint64_t due;
	uint8_t rnr_naks;
	bool cancelled, met_silence;
};

struct efa_qp {
	struct object object;
	struct object *pd;
	struct efa_cq *send_cq, *recv_cq;
	uint16_t number;
	bool srd, takes_unsolicited_writes;
	struct ibv_qp_cap cap;
	struct mapping sq, sq_doorbell, rq, rq_doorbell;
	uint32_t sq_stride, rq_size;
	uint8_t driver_state; /* the driver never learns of a failure */
	struct request *requests; /* room for a whole send queue */
	/* What the card holds. RESET clears it. */
	struct {
		uint8_t state, rnr_retry;
		uint32_t qkey, sq_psn, request_count;
		uint16_t sq_consumed, rq_consumed;
	} card;
	LIST_ENTRY(efa_qp) link;
};

/* The address handles of one PD for one GID share one of these, and its index is their number. */
struct peer {
	const struct object *pd;
	uint8_t gid[16];
	unsigned handles;
	bool has_answered;
};

struct efa_device {
	struct efa_qp *qps[MAX_QPS]; /* by the low bits of their numbers */
	uint8_t lives[MAX_QPS];
	struct peer peers[MAX_AHS];
	unsigned peers_ever; /* the rest were never used */
};
extern struct efa_device efa_devices[MAX_DEVICES];
extern LIST_HEAD(efa_qp_list, efa_qp) efa_qps;

static inline struct efa_device *device_of(const struct object *object)
{
	return &efa_devices[object->context->port->index];
}

/* Returns a number, or UNKNOWN_AH. */
uint16_t peer_find(const struct object *pd, const uint8_t *gid);

/* What the card does for the driver. */
unsigned efa_run(void);
struct frame *efa_receive(const struct frame *frame);
void efa_drop_requests(struct efa_qp *qp);
void efa_fetch(struct efa_qp *qp);
unsigned efa_flush_sends(struct efa_qp *qp);
unsigned efa_flush(struct efa_qp *qp);
void efa_arm(struct efa_cq *cq);

#endif
