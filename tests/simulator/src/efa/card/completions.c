/* Writing completions, SRD's in a random order, and raising completion events. */
#include "card.h"

/* SRD's completions wait here until the card has been through its queues. */
static struct held {
	struct efa_cq *cq;
	struct completion completion;
} held[MAX_SENDS];
static size_t held_count;

/* The seed is fixed, so a program that steps the card meets the same order on every run. */
void shuffle(void *array, size_t count, size_t size)
{
	static unsigned seed = 1;
	uint8_t spare[size];

	for (; count > 1; count--) {
		uint8_t *last = (uint8_t *)array + (count - 1) * size;
		uint8_t *other = (uint8_t *)array + rand_r(&seed) % count * size;
		memcpy(spare, last, size);
		memmove(last, other, size);
		memcpy(other, spare, size);
	}
}

static void raise_event(struct efa_cq *cq)
{
	cq->armed = false;
	object_notify(&cq->object);
}

static struct cq_doorbell doorbell_of(const struct efa_cq *cq)
{
	struct cq_doorbell rung;

	__atomic_load((struct cq_doorbell *)cq->doorbell.at, &rung, __ATOMIC_ACQUIRE);
	return rung;
}

void efa_arm(struct efa_cq *cq)
{
	if (!cq->object.channel || !arming_counts(&cq->object, doorbell_of(cq).sequence))
		return;
	cq->armed = true;
	if (arming_traits.reports_old_entries && doorbell_of(cq).consumed != (uint16_t)cq->produced)
		raise_event(cq);
}

/* The phase hands the entry over, and flips on each lap. No event tells of a full ring. */
static void publish(struct efa_cq *cq, struct completion completion)
{
	uint8_t *place = (uint8_t *)cq->entries.at + (cq->produced & (cq->size - 1)) * cq->entry_size;
	const uint8_t *bytes = (const uint8_t *)&completion;
	const size_t rest = COMPLETION_PHASE_BYTE + 1;

	/* Without a doorbell the card cannot know how far the program has polled. */
	if (!efa_traits.overwrites_full_cq && cq->doorbell.at && (uint16_t)(cq->produced - doorbell_of(cq).consumed) >= cq->size)
		return;
	completion.phase = !(cq->produced++ & cq->size);
	memcpy(place, bytes, COMPLETION_PHASE_BYTE);
	memcpy(place + rest, bytes + rest, cq->entry_size - rest);
	__atomic_store_n(place + COMPLETION_PHASE_BYTE, bytes[COMPLETION_PHASE_BYTE], __ATOMIC_RELEASE);
	if (cq->armed)
		raise_event(cq);
}

void publish_completions(void)
{
	shuffle(held, held_count, sizeof(*held));
	for (size_t i = 0; i < held_count; i++)
		publish(held[i].cq, held[i].completion);
	held_count = 0;
}

void efa_complete(const struct efa_qp *qp, struct completion completion)
{
	struct efa_cq *cq = completion.queue == QUEUE_SEND ? qp->send_cq : qp->recv_cq;

	completion.qp = qp->number;
	if (!qp->srd) {
		publish(cq, completion);
		return;
	}
	held[held_count++] = (struct held){ cq, completion };
	if (held_count == COUNT(held))
		publish_completions();
}
