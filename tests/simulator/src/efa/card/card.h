/* The half that stands in for the hardware. It moves whole messages, not packets. */
#ifndef EFA_CARD_H
#define EFA_CARD_H

#include "../efa.h"

static inline uint16_t posted(const struct mapping *doorbell)
{
	return __atomic_load_n((const uint32_t *)doorbell->at, __ATOMIC_ACQUIRE);
}

/* completions.c */
void shuffle(void *array, size_t count, size_t size);
void efa_complete(const struct efa_qp *qp, struct completion completion);
void publish_completions(void);

/* requester.c */
unsigned serve_requests(struct efa_qp *qp);

/* What travels to a responder, apart from the data. */
struct efa_message {
	struct send_entry entry;
	uint64_t length;
	int32_t to_place;
	uint16_t from_qp;
	bool srd, takes_unsolicited_writes;
	uint8_t from_gid[16];
};

/* responder.c */
enum status efa_deliver(const struct efa_message *message, const struct pieces *data);
unsigned flush_receives(struct efa_qp *qp);

#endif
