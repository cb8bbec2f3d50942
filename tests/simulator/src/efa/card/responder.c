/* What a queue pair does with a message that reaches it. */
#include "card.h"

struct receive {
	struct receive_buffer buffers[RECEIVE_BUFFERS];
	unsigned count;
	uint64_t length;
	struct completion completion;
};

static bool take(struct efa_qp *qp, struct receive *receive)
{
	const struct receive_buffer *ring = qp->rq.at;
	struct receive_buffer buffer;

	if (posted(&qp->rq_doorbell) == qp->card.rq_consumed)
		return false;
	*receive = (struct receive){ .completion.queue = QUEUE_RECEIVE };
	do {
		buffer = ring[qp->card.rq_consumed++ & (qp->rq_size - 1)];
		receive->buffers[receive->count++] = buffer;
		receive->length += buffer.length;
	} while (!buffer.last && receive->count < RECEIVE_BUFFERS);
	receive->completion.request_id = receive->buffers[0].request_id;
	return true;
}

static void fail(const struct efa_qp *qp, struct receive *receive, enum status status)
{
	receive->completion.status = status;
	efa_complete(qp, receive->completion);
}

unsigned flush_receives(struct efa_qp *qp)
{
	struct receive receive;
	unsigned count = 0;

	for (; take(qp, &receive); count++)
		fail(qp, &receive, STATUS_FLUSHED);
	return count;
}

static const uint8_t *gid_of(const struct efa_qp *qp)
{
	return qp->object.context->port->gids[0].raw;
}

static void succeed(const struct efa_qp *qp, const struct efa_qp *from, const struct send_entry *entry,
		    struct completion completion, uint32_t length)
{
	completion.operation = entry->operation;
	completion.has_immediate = entry->has_immediate;
	completion.immediate = entry->immediate;
	completion.length = length;
	completion.source_qp = from->number;
	completion.ah = peer_find(qp->pd, gid_of(from));
	if (entry->operation == OP_WRITE)
		completion.length_high = length >> 16;
	else if (completion.ah == UNKNOWN_AH && qp->recv_cq->gives_source_gid)
		memcpy(completion.source_gid, gid_of(from), sizeof(completion.source_gid));
	efa_complete(qp, completion);
}

/* Checks the keys of the first `length` bytes, which the receive must have. */
static bool resolve(struct pieces *target, const struct efa_qp *qp, const struct receive *receive, uint64_t length)
{
	target->count = 0;
	target->length = length;
	for (const struct receive_buffer *buffer = receive->buffers; length; buffer++) {
		struct piece *piece = &target->list[target->count++];
		piece->length = MIN(buffer->length, length);
		piece->at = region_translate(qp->pd, buffer->key, buffer->address, piece->length, IBV_ACCESS_LOCAL_WRITE);
		if (piece->length && !piece->at)
			return false;
		length -= piece->length;
	}
	return true;
}

/* UD leaves room for a GRH, and has none to write. */
static enum status accept_send(struct efa_qp *qp, const struct efa_qp *from, const struct send_entry *entry,
			       const struct pieces *data)
{
	uint64_t offset = qp->srd ? 0 : GRH_BYTES, length = offset + data->length;
	struct receive receive;
	struct pieces target;

	if (!take(qp, &receive))
		return STATUS_REMOTE_RNR;
	if (length > receive.length) {
		fail(qp, &receive, STATUS_BAD_LENGTH);
		return STATUS_REMOTE_BAD_LENGTH;
	}
	if (!resolve(&target, qp, &receive, length)) {
		fail(qp, &receive, STATUS_INVALID_LKEY);
		if (efa_traits.after_receive_fault == IBV_QPS_ERR)
			qp->card.state = IBV_QPS_ERR;
		return STATUS_REMOTE_ABORT;
	}
	if (offset && efa_traits.spoils_grh) {
		uint8_t junk[GRH_BYTES];
		struct pieces header;
		pieces_of(&header, memset(junk, 0xa5, sizeof(junk)), sizeof(junk));
		pieces_copy(&target, 0, &header);
	}
	pieces_copy(&target, offset, data);
	succeed(qp, from, entry, receive.completion, length);
	return STATUS_OK;
}

/* The responder needs an address handle for the requester. */
static enum status accept_rdma(struct efa_qp *qp, const struct efa_qp *from, const struct send_entry *entry,
			       const struct pieces *data)
{
	bool reads = entry->operation == OP_READ;
	struct receive receive = { .completion = { .queue = QUEUE_RECEIVE, .unsolicited = true } };
	struct pieces range;

	if (peer_find(qp->pd, gid_of(from)) == UNKNOWN_AH)
		return STATUS_REMOTE_UNKNOWN_PEER;
	const uint8_t *at = region_translate(qp->pd, entry->remote.key, entry->remote.address, data->length,
					     reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE);
	if (!at && (data->length || efa_traits.checks_empty_rdma))
		return STATUS_REMOTE_BAD_ADDRESS;
	if (entry->has_immediate && qp->takes_unsolicited_writes != from->takes_unsolicited_writes)
		return STATUS_REMOTE_FEATURE_MISMATCH;
	if (entry->has_immediate && !qp->takes_unsolicited_writes && !take(qp, &receive))
		return STATUS_REMOTE_RNR;
	pieces_of(&range, at, data->length);
	pieces_copy(reads ? data : &range, 0, reads ? &range : data);
	if (entry->has_immediate)
		succeed(qp, from, entry, receive.completion, data->length);
	return STATUS_OK;
}

/* Returns what an SRD requester reports. For a read, `data` is where the answer goes. */
enum status efa_respond(struct efa_qp *qp, const struct efa_qp *from, const struct send_entry *entry,
			const struct pieces *data)
{
	bool listens = qp->card.state >= IBV_QPS_RTR && qp->card.state != IBV_QPS_ERR;

	if (!listens || qp->number != entry->remote_qp || qp->srd != from->srd || qp->card.qkey != entry->qkey)
		return STATUS_REMOTE_BAD_QP;
	return (entry->operation == OP_SEND ? accept_send : accept_rdma)(qp, from, entry, data);
}
