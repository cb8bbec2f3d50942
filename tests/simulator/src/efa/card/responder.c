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

static void succeed(const struct efa_qp *qp, const struct efa_message *message, struct completion completion, uint32_t length)
{
	completion.operation = message->entry.operation;
	completion.has_immediate = message->entry.has_immediate;
	completion.immediate = message->entry.immediate;
	completion.length = length;
	completion.source_qp = message->from_qp;
	completion.ah = peer_find(qp->pd, message->from_gid);
	if (message->entry.operation == OP_WRITE)
		completion.length_high = length >> 16;
	else if (completion.ah == UNKNOWN_AH && qp->recv_cq->gives_source_gid)
		memcpy(completion.source_gid, message->from_gid, sizeof(completion.source_gid));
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
static enum status accept_send(struct efa_qp *qp, const struct efa_message *message, const struct pieces *data)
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
	succeed(qp, message, receive.completion, length);
	return STATUS_OK;
}

/* The responder needs an address handle for the requester. */
static enum status accept_rdma(struct efa_qp *qp, const struct efa_message *message, const struct pieces *data)
{
	bool reads = message->entry.operation == OP_READ;
	struct receive receive = { .completion = { .queue = QUEUE_RECEIVE, .unsolicited = true } };
	struct pieces range;

	if (peer_find(qp->pd, message->from_gid) == UNKNOWN_AH)
		return STATUS_REMOTE_UNKNOWN_PEER;
	const uint8_t *at = region_translate(qp->pd, message->entry.remote.key, message->entry.remote.address, data->length,
					     reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE);
	if (!at && (data->length || efa_traits.checks_empty_rdma))
		return STATUS_REMOTE_BAD_ADDRESS;
	if (message->entry.has_immediate && qp->takes_unsolicited_writes != message->takes_unsolicited_writes)
		return STATUS_REMOTE_FEATURE_MISMATCH;
	if (message->entry.has_immediate && !qp->takes_unsolicited_writes && !take(qp, &receive))
		return STATUS_REMOTE_RNR;
	pieces_of(&range, at, data->length);
	pieces_copy(reads ? data : &range, 0, reads ? &range : data);
	if (message->entry.has_immediate)
		succeed(qp, message, receive.completion, data->length);
	return STATUS_OK;
}

/* Returns what an SRD requester reports. For a read, `data` is where the answer goes. */
enum status efa_deliver(const struct efa_message *message, const struct pieces *data)
{
	const struct port *port = port_at(message->to_place);
	struct efa_qp *qp = port ? efa_devices[port->index].qps[message->entry.remote_qp % MAX_QPS] : NULL;
	bool listens = qp && qp->card.state >= IBV_QPS_RTR && qp->card.state != IBV_QPS_ERR;

	if (!listens || qp->number != message->entry.remote_qp || qp->srd != message->srd || qp->card.qkey != message->entry.qkey)
		return STATUS_REMOTE_BAD_QP;
	return (message->entry.operation == OP_SEND ? accept_send : accept_rdma)(qp, message, data);
}

struct frame *efa_receive(const struct frame *frame)
{
	const struct efa_message *message = (const void *)frame->header;
	bool reads = message->entry.operation == OP_READ;
	uint8_t status = STATUS_OK;
	struct frame *answer = frame_new(FRAME_ANSWER, &status, sizeof(status), reads ? message->length : 0);
	struct pieces data;

	frame_data(reads ? answer : frame, &data);
	answer->header[0] = efa_deliver(message, &data);
	if (answer->header[0] != STATUS_OK)
		answer->data_size = 0;
	return answer;
}
