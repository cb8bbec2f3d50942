/* The send queue: fetching its entries, and carrying them out. */
#include "card.h"

enum { RNR_DELAY_NS = 100000, UNREACHABLE_AFTER_NS = 100000000, LATER = -1, SILENCE = -2 };

void efa_fetch(struct efa_qp *qp)
{
	const uint8_t *ring = qp->sq.at;
	uint16_t end = posted(&qp->sq_doorbell);

	while (qp->card.sq_consumed != end && qp->card.request_count < qp->cap.max_send_wr) {
		struct request *request = &qp->requests[qp->card.request_count++];
		*request = (struct request){ 0 };
		memcpy(&request->entry, ring + (qp->card.sq_consumed++ & (qp->cap.max_send_wr - 1)) * qp->sq_stride, qp->sq_stride);
	}
}

void efa_drop_requests(struct efa_qp *qp)
{
	while (qp->card.request_count)
		exchange_drop(&qp->requests[--qp->card.request_count].exchange);
}

static void finish(const struct efa_qp *qp, struct request *request, enum status status)
{
	const struct send_entry *entry = &request->entry;

	exchange_drop(&request->exchange);
	efa_complete(qp, (struct completion){
		.request_id = entry->request_id, .status = status, .queue = QUEUE_SEND, .operation = entry->operation,
	});
}

unsigned efa_flush_sends(struct efa_qp *qp)
{
	efa_fetch(qp);
	unsigned count = qp->card.request_count;
	for (unsigned i = 0; i < count; i++)
		finish(qp, &qp->requests[i], STATUS_FLUSHED);
	qp->card.request_count = 0;
	publish_completions();
	return count;
}

static bool add_buffer(struct pieces *data, const struct efa_qp *qp, const struct send_buffer *buffer, unsigned access)
{
	uint8_t *at = region_translate(qp->pd, buffer->key & LKEY_MASK, buffer->address, buffer->length, access);

	data->list[data->count++] = (struct piece){ at, buffer->length };
	data->length += buffer->length;
	return at;
}

/* Finds the local memory of a request. */
static enum status locate(const struct efa_qp *qp, const struct send_entry *entry, struct pieces *data)
{
	bool wide = qp->sq_stride > NARROW_ENTRY;

	data->count = data->length = 0;
	if (entry->is_inline && entry->count > (wide ? WIDE_INLINE_BYTES : INLINE_BYTES))
		return STATUS_BAD_LENGTH;
	if (entry->operation != OP_SEND) {
		bool reads = entry->operation == OP_READ;
		if (!qp->srd || (entry->is_inline && (reads || !wide)) || !(reads ? efa_traits.reads : efa_traits.writes))
			return STATUS_UNSUPPORTED_OP;
		if (entry->is_inline) {
			pieces_of(data, entry->written_bytes, entry->count);
			return STATUS_OK;
		}
		if (!efa_traits.checks_empty_rdma && (!entry->count || !entry->local.length))
			return STATUS_OK;
		if (entry->count != 1 || entry->local.length > MAX_RDMA_BYTES)
			return STATUS_BAD_LENGTH;
		return add_buffer(data, qp, &entry->local, reads ? IBV_ACCESS_LOCAL_WRITE : 0) ? STATUS_OK : STATUS_INVALID_LKEY;
	}
	if (entry->is_inline) {
		pieces_of(data, entry->bytes, entry->count);
		return STATUS_OK;
	}
	if (entry->count > SEND_BUFFERS)
		return STATUS_BAD_LENGTH;
	for (unsigned i = 0; i < entry->count; i++)
		if (entry->buffers[i].length && !add_buffer(data, qp, &entry->buffers[i], 0))
			return STATUS_INVALID_LKEY;
	return data->length > MAX_SEND_BYTES ? STATUS_BAD_LENGTH : STATUS_OK;
}

/* If its process has gone, so has the queue pair. */
static enum status take_answer(struct request *request, const struct pieces *data)
{
	const struct frame *answer = request->exchange->answer;
	enum status status = answer ? answer->header[0] : STATUS_REMOTE_BAD_QP;
	struct pieces fetched;

	if (answer) {
		frame_data(answer, &fetched);
		pieces_copy(data, 0, &fetched);
	}
	exchange_drop(&request->exchange);
	return status;
}

/* Returns a status, LATER or SILENCE. */
static int send_message(const struct efa_qp *qp, struct request *request, const struct peer *peer, const struct pieces *data)
{
	const struct port *from = qp->object.context->port;
	struct efa_message message = {
		.entry = request->entry, .length = data->length, .to_place = place_of_gid(peer->gid), .from_qp = qp->number,
		.srd = qp->srd, .takes_unsolicited_writes = qp->takes_unsolicited_writes,
	};
	const struct port *to = port_at(message.to_place);
	unsigned index = message.entry.remote_qp % MAX_QPS;

	if (message.to_place == NOWHERE || is_cut_between(from->place, message.to_place))
		return SILENCE;
	memcpy(message.from_gid, from->gids[0].raw, sizeof(message.from_gid));
	struct link *link = to && efa_devices[to->index].qps[index] ? NULL : link_to(claimant(SPACE_QPS, message.to_place, index));
	if (!link)
		return efa_deliver(&message, data);
	if (link_is_congested(link))
		return LATER;
	bool reads = message.entry.operation == OP_READ;
	struct frame *frame = frame_of(qp->srd ? FRAME_QUESTION : FRAME_NOTICE, &message, sizeof(message), reads ? NULL : data);
	if (qp->srd)
		request->exchange = link_ask(link, frame);
	else
		link_send(link, frame);
	return LATER;
}

/* Returns a status, or LATER. On UD the sender learns nothing of the other side. */
static int transmit(const struct efa_qp *qp, struct request *request, struct peer *peer, const struct pieces *data)
{
	int answer = request->exchange ? (int)take_answer(request, data) : send_message(qp, request, peer, data);

	if (!qp->srd)
		return STATUS_OK;
	if (answer == SILENCE) {
		if (request->met_silence && efa_traits.gives_up)
			return peer->has_answered ? STATUS_UNRESPONSIVE : STATUS_UNREACHABLE;
		request->met_silence = true;
		request->due = now_ns() + UNREACHABLE_AFTER_NS;
		return LATER;
	}
	request->met_silence = false;
	peer->has_answered |= answer != LATER;
	if (answer != STATUS_REMOTE_RNR || (qp->card.rnr_retry != RNR_FOREVER && request->rnr_naks++ == qp->card.rnr_retry))
		return answer;
	request->due = now_ns() + RNR_DELAY_NS;
	return LATER;
}

/* A local fault may stop the queue pair. A remote one does not. */
static int attempt(struct efa_qp *qp, struct request *request)
{
	struct peer *peer = request->entry.ah < MAX_AHS ? &device_of(qp->pd)->peers[request->entry.ah] : NULL;
	struct pieces data;

	if (request->cancelled)
		return STATUS_FLUSHED;
	if (request->exchange ? !request->exchange->over : request->due && now_ns() < request->due)
		return LATER;
	enum status status = peer && peer->pd == qp->pd ? locate(qp, &request->entry, &data) : STATUS_INVALID_AH;
	if (status == STATUS_OK)
		return transmit(qp, request, peer, &data);
	if (efa_traits.after_send_fault != IBV_QPS_RTS)
		qp->card.state = efa_traits.after_send_fault;
	return status;
}

/* SRD finishes a random half of its requests in each pass, so that later ones overtake the rest. */
unsigned serve_requests(struct efa_qp *qp)
{
	unsigned count = qp->card.request_count, share = qp->srd ? (count + 1) / 2 : count, kept = 0;
	uint8_t state = qp->card.state;

	if (qp->srd)
		shuffle(qp->requests, count, sizeof(*qp->requests));
	for (unsigned i = 0; i < count; i++) {
		struct request *request = &qp->requests[i];
		int status = i - kept < share && qp->card.state == state ? attempt(qp, request) : LATER;
		if (status == LATER)
			qp->requests[kept++] = *request;
		else
			finish(qp, request, status);
	}
	qp->card.request_count = kept;
	return count - kept;
}
