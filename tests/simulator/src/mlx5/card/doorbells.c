/* The strict card: it acts on what is written to its doorbell pages, and ends the program at the
 * first write that libmlx5 would not have made. */
#include <limits.h>
#include <qpair_sim.h>

#include "card.h"

enum { DOORBELL = 8, HALF = REGISTER_BYTES / 2, LOG_ROOM = 4096 };

/* A busy machine can hold a thread up between its record and its doorbell. No pass counts for more
 * than a moment, so that a process which was stopped is not blamed. */
#define PATIENCE_NS 3000000000ull
#define MOMENT_NS 10000000ull

struct uar_list uar_pages;

static _Thread_local struct {
	struct qpair_sim_doorbell *writes;
	unsigned count;
} thread_log;

EXPORT long qpair_sim_doorbells(struct qpair_sim_doorbell *into, size_t room)
{
	if (!mlx5_traits.strict)
		return -1;
	thread_log.writes = thread_log.writes ?: calloc(LOG_ROOM, sizeof(*into));
	size_t count = MIN(room, thread_log.count);
	if (count) {
		memcpy(into, thread_log.writes, count * sizeof(*into));
		thread_log.count -= count;
		memmove(thread_log.writes, thread_log.writes + count, thread_log.count * sizeof(*into));
	}
	return count;
}

static void log_word(const struct uar *page, unsigned offset, const uint8_t *word, bool continues)
{
	if (!thread_log.writes)
		return;
	if (!continues || !thread_log.count) {
		if (thread_log.count == LOG_ROOM)
			die("the log of doorbells is full: read it at least every %d writes", LOG_ROOM);
		thread_log.writes[thread_log.count++] = (struct qpair_sim_doorbell){ .page = page->index, .offset = offset };
	}
	struct qpair_sim_doorbell *write = &thread_log.writes[thread_log.count - 1];
	memcpy(write->bytes + write->length, word, DOORBELL);
	write->length += DOORBELL;
}

static uint32_t big_endian_at(const uint8_t *bytes)
{
	uint32_t value;
	memcpy(&value, bytes, sizeof(value));
	return be32toh(value);
}

/* A thread that has just read an event may not have counted it yet. It must then wake the one that arms.
 * If an early arming counts, further events come meanwhile, and any thread may be holding one. */
static unsigned uncounted_at_most(const struct deliveries *events)
{
	bool other_read_last = events->count && !pthread_equal(events->last_reader, pthread_self());

	if (arming_traits.counts_while_unread && (other_read_last || events->reader_has_changed))
		return UINT_MAX;
	return other_read_last;
}

static void arm(const struct uar *page, const uint8_t *word)
{
	uint32_t request = big_endian_at(word), number = big_endian_at(word + 4);
	struct cq *cq = object_of(page->context, KIND_CQ, number);

	if (!cq)
		die("wrong arming: the doorbell names CQ %#x, which this context does not have", number);
	if (page->index)
		die("wrong arming: CQ %#x was armed on page %u, and belongs to page 0", number, page->index);
	uint32_t record = be32toh(cq->doorbell[ARM_RECORD]);
	uint32_t consumed = be32toh(cq->doorbell[CONSUMED_RECORD]) & MASK_24;
	if (record != request)
		die("wrong arming: the doorbell of CQ %#x says %#x, and its record %#x", number, request, record);
	if (request & ~(3u << 28 | MLX5_CQ_DB_REQ_NOT_SOL | MASK_24))
		die("wrong arming: the doorbell of CQ %#x has unknown bits: %#x", number, request);
	const struct deliveries *events = &cq->object.events_delivered;
	if (((events->count - (request >> 28)) & 3) > uncounted_at_most(events))
		die("wrong arming: CQ %#x got the stale sequence number %u after %u events were read", number,
		    request >> 28, events->count);
	if ((request & MASK_24) != consumed)
		die("wrong arming: CQ %#x got the consumer index %u, and its record says %u", number,
		    request & MASK_24, consumed);
	cq->rung = htobe32(request);
	cq->unrung_ns = 0;
	cq_arm(cq, request, cq->produced);
}

static bool is_midway(const struct bfreg *reg)
{
	return reg->written > DOORBELL && reg->written < reg->length;
}

/* A doorbell is the first word of the last entry that the record covers. */
static void ring(const struct uar *page, struct bfreg *reg, unsigned offset, const uint8_t *word)
{
	uint16_t index = big_endian_at(word) >> 8;
	uint32_t number = big_endian_at(word + 4) >> 8;
	struct qp *qp = object_of(page->context, KIND_QP, number);

	if (is_midway(reg) && !pthread_equal(reg->writer, pthread_self()))
		die("two threads in one BlueFlame register: page %u, offset %#x", page->index, offset);
	if (is_midway(reg))
		die("a BlueFlame copy stopped after %u of its %u bytes", reg->written, reg->length);
	if (!qp || !qp->sq_size)
		die("wrong send doorbell: it names QP %#x, and this context has no such send queue", number);
	if (reg != bfreg_of(qp))
		die("wrong register: QP %#x has register %u of page %u, and was rung on page %u at %#x", number,
		    qp->bfreg % REGISTERS_PER_PAGE, qp->bfreg / REGISTERS_PER_PAGE, page->index, offset);
	unsigned blocks = howmany((word[7] & 0x3fu) * SEGMENT, MLX5_SEND_WQE_BB);
	uint16_t record = doorbell_read(&qp->doorbell[MLX5_SND_DBR]);
	for (unsigned i = 0; i < HALF / MLX5_SEND_WQE_BB; i++)
		memcpy(reg->entry + i * MLX5_SEND_WQE_BB, sq_block(qp, index + i), MLX5_SEND_WQE_BB);
	if (memcmp(word, reg->entry, DOORBELL))
		die("wrong send doorbell: its bytes are not the first of entry %u of QP %#x", index, number);
	if ((uint16_t)(index + blocks) != record)
		die("wrong send doorbell: entry %u of QP %#x ends at block %u, and the record says %u", index, number,
		    (uint16_t)(index + blocks), record);
	reg->repeats_half = reg->offset == offset;
	reg->writer = pthread_self();
	reg->offset = offset;
	reg->length = blocks * MLX5_SEND_WQE_BB;
	reg->written = DOORBELL;
	reg->is_lone = index == qp->card.sq_rung;
	qp->card.sq_rung = record;
	qp->card.unrung_ns = 0;
}

static void copy(const struct uar *page, struct bfreg *reg, unsigned offset, const uint8_t *word)
{
	if (reg->offset && !pthread_equal(reg->writer, pthread_self()))
		die("two threads in one BlueFlame register: page %u, offset %#x", page->index, offset);
	if (offset != reg->offset + reg->written || reg->written >= reg->length)
		die("a write to page %u at %#x continues no BlueFlame copy", page->index, offset);
	if (!page->combines_writes)
		die("a BlueFlame copy to page %u, which is mapped without write combining", page->index);
	if (reg->length > HALF)
		die("a BlueFlame copy of %u bytes, and a register's half holds %d", reg->length, HALF);
	if (!reg->is_lone)
		die("a BlueFlame copy of an entry that follows others which were not rung");
	if (reg->repeats_half)
		die("a BlueFlame copy to the half that was written last: page %u, offset %#x", page->index, reg->offset);
	if (memcmp(word, reg->entry + reg->written, DOORBELL))
		die("a BlueFlame copy differs from the entry in the ring, in the word at byte %u", reg->written);
	reg->written += DOORBELL;
}

static void write_word(struct uar *page, unsigned offset, const uint8_t *word)
{
	unsigned which = (offset - FIRST_REGISTER) / REGISTER_BYTES;
	bool continues = offset != MLX5_CQ_DOORBELL && offset % HALF;

	if (offset == MLX5_CQ_DOORBELL)
		arm(page, word);
	else if (which >= REGISTERS_PER_PAGE)
		die("wrong register: page %u has none for programs at %#x", page->index, offset);
	else
		(continues ? copy : ring)(page, &page->registers[which], offset, word);
	log_word(page, offset, word, continues);
}

bool doorbell_store(const struct store *store)
{
	struct uar *page;

	/* The card's own faults come with the lock held. */
	if (!lock())
		return false;
	LIST_FOREACH(page, &uar_pages, link)
		if ((uintptr_t)store->at - (uintptr_t)page->at < UAR_BYTES)
			break;
	if (page && !store->length)
		die("a doorbell was written by an instruction that is no store from an integer or SSE register");
	if (page && (store->length % DOORBELL || (uintptr_t)store->at % DOORBELL))
		die("a doorbell was written with a store of %u bytes at %p, not in aligned words of 8", store->length, store->at);
	for (unsigned done = 0; page && done < store->length; done += DOORBELL)
		write_word(page, store->at - page->at + done, store->bytes + done);
	unlock();
	return page;
}

static bool qp_is_unrung(const struct qp *qp)
{
	/* In RESET libmlx5 may not have cleared the record yet. */
	return qp->card.attr.qp_state != IBV_QPS_RESET && doorbell_read(&qp->doorbell[MLX5_SND_DBR]) != qp->card.sq_rung;
}

static bool cq_is_unrung(const struct cq *cq)
{
	return __atomic_load_n(&cq->doorbell[ARM_RECORD], __ATOMIC_RELAXED) != cq->rung;
}

void qp_demand_doorbell(const struct qp *qp)
{
	if (mlx5_traits.strict && qp_is_unrung(qp))
		die("a send doorbell was never rung: the record of QP %#x says %u, and its last doorbell %u",
		    qp->object.number, doorbell_read(&qp->doorbell[MLX5_SND_DBR]), qp->card.sq_rung);
}

void cq_demand_doorbell(const struct cq *cq)
{
	if (mlx5_traits.strict && cq_is_unrung(cq))
		die("wrong arming: CQ %#x has the record %#x without the doorbell", cq->object.number,
		    be32toh(cq->doorbell[ARM_RECORD]));
}

void watch_records(void)
{
	static uint64_t last_pass;
	uint64_t now = now_ns(), moment = MIN(now - last_pass, MOMENT_NS);
	struct cq *cq;
	struct qp *qp;

	last_pass = now;
	TAILQ_FOREACH(qp, &all_qps, link)
		if (qp_is_unrung(qp) && (qp->card.unrung_ns += moment) > PATIENCE_NS)
			qp_demand_doorbell(qp);
	LIST_FOREACH(cq, &notifying_cqs, link)
		if (cq_is_unrung(cq) && (cq->unrung_ns += moment) > PATIENCE_NS)
			cq_demand_doorbell(cq);
}
