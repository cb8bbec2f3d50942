/* The messages that make and end a connection. A lookup for UD is a request and its reply alone. */
#include "cm.h"

enum { MAX_RETRIES = 15, LOOKUP_UNSUPPORTED = 1, LOOKUP_REJECTED = 2 };
#define RESPONSE_TIMEOUT_NS (4096ull << 20)

/* Messages to this process wait here, so that no handler runs inside another. */
static TAILQ_HEAD(local_list, frame) local = TAILQ_HEAD_INITIALIZER(local);

static bool is_lookup(const struct cm_id *id)
{
	return id->qp_type == IBV_QPT_UD;
}

static void post(struct link *link, const struct cm_message *message)
{
	if (is_cut_between(message->from_place, message->to_place))
		return;
	struct frame *frame = frame_new(FRAME_CM, message, sizeof(*message), 0);
	if (link)
		link_send(link, frame);
	else
		TAILQ_INSERT_TAIL(&local, frame, queue);
}

/* The receiver gets all the room of the private data, whatever was put in it. */
static unsigned private_room(uint32_t type, uint32_t qp_type)
{
	if (qp_type == IBV_QPT_UD)
		return type == REQ ? 180 : 136;
	return type == REQ ? 56 : type == REP ? 196 : type == REJ ? 148 : 0;
}

static struct cm_message message_from(const struct cm_id *id, enum cm_message_type type)
{
	return (struct cm_message){
		.type = type, .from = id->handle, .to = id->peer, .from_place = id->port->place, .to_place = id->peer_place,
		.port_space = id->port_space, .qp_type = id->qp_type, .psn = id->psn,
	};
}

static struct cm_message answer_to(const struct cm_message *message, enum cm_message_type type, uint32_t reason)
{
	return (struct cm_message){
		.type = type, .from = message->to, .to = message->from, .from_place = message->to_place,
		.to_place = message->from_place, .qp_type = message->qp_type, .reason = reason,
	};
}

static void answer(struct link *link, const struct cm_message *message, enum cm_message_type type, uint32_t reason)
{
	struct cm_message reply = answer_to(message, type, reason);
	post(link, &reply);
}

static void enter(struct cm_id *id, enum cm_state state)
{
	bool awaits_answer = state == REQ_SENT || state == REP_SENT || state == DREQ_SENT;

	id->state = state;
	id->retries = MAX_RETRIES;
	id->deadline = awaits_answer ? now_ns() + RESPONSE_TIMEOUT_NS : state == TIMEWAIT ? now_ns() + (4096ull << id->path_timeout) : 0;
}

/* A request that no other process listens for comes to this one, which then answers for the host. */
static void send_latest(struct cm_id *id)
{
	if (id->latest.type == REQ)
		id->link = link_to(cm_listening_member(&id->latest));
	post(id->link, &id->latest);
}

static void send_and_enter(struct cm_id *id, struct cm_message message, enum cm_state state)
{
	id->latest = message;
	enter(id, state);
	send_latest(id);
}

static bool add_private_data(struct cm_message *message, const void *data, size_t length)
{
	if (length > private_room(message->type, message->qp_type))
		return false;
	if (length)
		memcpy(message->conn.private_data, data, length);
	return true;
}

/* The depths change places, so that they are as the receiver sees them. */
static bool add_parameters(struct cm_id *id, struct cm_message *message, const struct rdma_ucm_conn_param *conn)
{
	message->conn = (struct rdma_ucm_conn_param){
		.qp_num = conn->qp_num, .srq = !!conn->srq, .flow_control = !!conn->flow_control,
		.responder_resources = conn->initiator_depth, .initiator_depth = conn->responder_resources,
		.retry_count = message->type == REQ ? MIN(conn->retry_count, 7) : 0,
		.rnr_retry_count = MIN(conn->rnr_retry_count, 7),
	};
	if (!conn->valid || !add_private_data(message, conn->private_data, conn->private_data_len))
		return false;
	id->responder_depth = conn->responder_resources;
	id->initiator_depth = conn->initiator_depth;
	return true;
}

static void take_parameters(struct cm_id *id, const struct cm_message *message)
{
	id->peer = message->from;
	id->peer_qp = message->conn.qp_num;
	id->peer_psn = message->psn;
	id->responder_depth = message->conn.responder_resources;
	id->initiator_depth = message->conn.initiator_depth;
	id->rnr_retry_count = message->conn.rnr_retry_count;
}

int cm_connect(struct cm_id *id, const struct rdma_ucm_conn_param *conn)
{
	if (id->state != ROUTE_RESOLVED)
		return EINVAL;
	struct cm_message request = message_from(id, REQ);
	if (!add_parameters(id, &request, conn))
		return EINVAL;
	request.source = id->source;
	request.destination = id->destination;
	request.path = id->path;
	request.ack_timeout = id->path_timeout = path_ack_timeout(&id->path);
	id->retry_count = request.conn.retry_count;
	send_and_enter(id, request, REQ_SENT);
	return 0;
}

/* On the side that connects, this says that its queue pair is ready. */
int cm_accept(struct cm_id *id, const struct rdma_ucm_conn_param *conn)
{
	if (id->state == REP_RECEIVED && !conn->valid) {
		send_and_enter(id, message_from(id, RTU), ESTABLISHED);
		return 0;
	}
	if (id->state == REQ_RECEIVED) {
		struct cm_message reply = message_from(id, REP);
		if (add_parameters(id, &reply, conn)) {
			send_and_enter(id, reply, is_lookup(id) ? OVER : REP_SENT);
			return 0;
		}
	}
	cm_reject(id, REJECT_CONSUMER, NULL, 0);
	return EINVAL;
}

int cm_reject(struct cm_id *id, uint32_t reason, const void *data, size_t length)
{
	if (id->state < REQ_SENT || id->state > REP_RECEIVED)
		return EINVAL;
	struct cm_message rejection = message_from(id, REJ);
	if (!add_private_data(&rejection, data, length))
		return EINVAL;
	rejection.reason = reason;
	send_and_enter(id, rejection, OVER);
	return 0;
}

/* The program has seen traffic, which stands for the last message. */
int cm_establish(struct cm_id *id)
{
	if (id->state != REP_SENT)
		return id->state == ESTABLISHED ? EISCONN : EINVAL;
	enter(id, ESTABLISHED);
	cm_report(id, EVENT_ESTABLISHED, 0, NULL);
	return 0;
}

int cm_disconnect(struct cm_id *id)
{
	if (id->state == ESTABLISHED)
		send_and_enter(id, message_from(id, DREQ), DREQ_SENT);
	else if (id->state == DREQ_RECEIVED)
		send_and_enter(id, message_from(id, DREP), TIMEWAIT);
	return id->state >= REQ_SENT ? 0 : EINVAL;
}

void cm_abandon(struct cm_id *id)
{
	if (cm_reject(id, id->state == REQ_SENT ? REJECT_TIMEOUT : REJECT_CONSUMER, NULL, 0))
		cm_disconnect(id);
}

/* When a process ends, its kernel sends what destroying each of its identifiers would. */
void cm_lose_link(const struct link *link)
{
	struct cm_id *id;

	LIST_FOREACH(id, &cm_ids, list) {
		if (id->link != link)
			continue;
		id->link = NULL;
		struct cm_message ours = message_from(id, REQ);
		if (id->state <= REP_RECEIVED)
			answer(NULL, &ours, REJ, id->state == REQ_RECEIVED ? REJECT_TIMEOUT : REJECT_CONSUMER);
		else if (id->state <= DREQ_SENT)
			answer(NULL, &ours, id->state == ESTABLISHED ? DREQ : DREP, 0);
	}
}

static struct cm_id *addressee(const struct cm_message *message)
{
	struct cm_id *id;

	LIST_FOREACH(id, &cm_ids, list) {
		bool from_peer = id->peer == message->from && id->peer_place == message->from_place;
		if (message->to ? id->handle == message->to && (from_peer || id->state == REQ_SENT) : from_peer && id->peer)
			break;
	}
	return id;
}

static struct cm_id *connection_to_same_qp(const struct cm_message *request)
{
	struct cm_id *id;

	LIST_FOREACH(id, &cm_ids, list)
		if (id->state >= REQ_RECEIVED && id->state < TIMEWAIT && !is_lookup(id) && id->peer_qp == request->conn.qp_num &&
		    id->peer_place == request->from_place && id->port->place == request->to_place)
			break;
	return id;
}

static void on_request(struct link *link, const struct cm_message *request)
{
	struct cm_id *listener = cm_listener_for(request);
	struct cm_id *stale = request->qp_type == IBV_QPT_UD ? NULL : connection_to_same_qp(request);

	if (stale) {
		answer(link, request, REJ, REJECT_STALE);
		if (stale->state == ESTABLISHED)
			cm_disconnect(stale);
		return;
	}
	if (!listener || listener->qp_type != request->qp_type) {
		answer(link, request, REJ, listener ? REJECT_CONSUMER : REJECT_NO_SERVICE);
		return;
	}
	/* Beyond the backlog a request is dropped, and so comes again. */
	struct cm_id *id = listener->backlog ? cm_id_new(listener->file, listener->port_space, listener->qp_type) : NULL;
	if (!id)
		return;
	listener->backlog--;
	id->listener = listener;
	id->link = link;
	id->port = port_at(request->to_place);
	id->peer_place = request->from_place;
	id->source = request->destination;
	id->destination = request->source;
	id->path = path_reversed(request->path);
	id->has_path = !is_lookup(id);
	id->path_timeout = request->ack_timeout;
	id->retry_count = request->conn.retry_count;
	take_parameters(id, request);
	enter(id, REQ_RECEIVED);
	cm_report(id, EVENT_CONNECT_REQUEST, 0, &request->conn);
}

static void on_reply(struct cm_id *id, const struct cm_message *reply)
{
	if (id->state == ESTABLISHED)
		send_latest(id);
	if (id->state != REQ_SENT)
		return;
	take_parameters(id, reply);
	enter(id, is_lookup(id) ? OVER : REP_RECEIVED);
	cm_report(id, is_lookup(id) ? EVENT_ESTABLISHED : EVENT_CONNECT_RESPONSE, 0, &reply->conn);
}

static void on_rejection(struct cm_id *id, const struct cm_message *rejection)
{
	if (id->state > DREQ_SENT || (is_lookup(id) && id->state != REQ_SENT))
		return;
	enter(id, OVER);
	if (is_lookup(id))
		cm_report(id, EVENT_UNREACHABLE, rejection->reason == REJECT_NO_SERVICE ? LOOKUP_UNSUPPORTED : LOOKUP_REJECTED, &rejection->conn);
	else
		cm_report(id, EVENT_REJECTED, rejection->reason, &rejection->conn);
}

static void disconnected(struct cm_id *id, enum cm_state state, int status)
{
	enter(id, state);
	cm_report(id, EVENT_DISCONNECTED, status, NULL);
}

void cm_receive(struct link *link, const struct frame *frame)
{
	struct cm_message message = *(const struct cm_message *)frame->header;
	struct cm_id *id = addressee(&message);

	message.conn.private_data_len = private_room(message.type, message.qp_type);
	if (message.type == REQ && !id)
		on_request(link, &message);
	else if (message.type == DREQ && (!id || id->state >= TIMEWAIT))
		answer(link, &message, DREP, 0);
	else if (!id)
		return;
	else if (message.type == REQ && (id->latest.type == REP || id->latest.type == REJ))
		send_latest(id);
	else if (message.type == REP)
		on_reply(id, &message);
	else if (message.type == RTU)
		cm_establish(id);
	else if (message.type == REJ)
		on_rejection(id, &message);
	else if (message.type == DREQ && (id->state == REP_SENT || id->state == ESTABLISHED || id->state == DREQ_SENT))
		disconnected(id, DREQ_RECEIVED, 0);
	else if (message.type == DREP && id->state == DREQ_SENT)
		disconnected(id, TIMEWAIT, 0);
	else if (message.type == DREP && id->state == DREQ_RECEIVED)
		enter(id, TIMEWAIT);
}

void cm_deliver(void)
{
	for (struct frame *frame; (frame = TAILQ_FIRST(&local)); free(frame)) {
		TAILQ_REMOVE(&local, frame, queue);
		cm_receive(NULL, frame);
	}
}

void cm_forget_messages(void)
{
	TAILQ_INIT(&local);
}

static void expire(struct cm_id *id)
{
	if (id->state == RESOLVING) {
		enter(id, BOUND);
		cm_report(id, EVENT_ADDR_ERROR, -ETIMEDOUT, NULL);
	} else if (id->state == TIMEWAIT) {
		enter(id, OVER);
		cm_report(id, EVENT_TIMEWAIT_EXIT, 0, NULL);
	} else if (id->retries--) {
		id->deadline = now_ns() + RESPONSE_TIMEOUT_NS;
		send_latest(id);
	} else if (id->state == DREQ_SENT) {
		disconnected(id, TIMEWAIT, -ETIMEDOUT);
	} else {
		enter(id, OVER);
		cm_report(id, EVENT_UNREACHABLE, -ETIMEDOUT, NULL);
	}
}

void cm_run(void)
{
	uint64_t now = LIST_EMPTY(&cm_ids) ? 0 : now_ns();
	struct cm_id *id;

	LIST_FOREACH(id, &cm_ids, list)
		if (id->deadline && id->deadline <= now)
			expire(id);
	cm_deliver();
}
