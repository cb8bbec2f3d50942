/* Unpacks the commands that librdmacm writes to /dev/infiniband/rdma_cm. */
#include <stddef.h>
#include <stdio.h>

#include "cm.h"

enum { ROOM = 512 };

/* Both buffers are large enough for any structure, and are padded with zeros. */
struct cm_call {
	struct file *file;
	struct cm_id *id;
	const void *in;
	void *out;
};

/* An address of the family AF_IB. */
struct gid_address {
	uint16_t family, pkey;
	uint32_t flow;
	uint8_t gid[16];
	uint64_t service_id, service_mask, scope;
};

static int create_id(struct cm_call *call)
{
	const struct rdma_ucm_create_id *in = call->in;
	bool datagrams = in->ps == RDMA_PS_UDP || in->ps == RDMA_PS_IPOIB;

	if (!datagrams && in->ps != RDMA_PS_TCP && in->ps != RDMA_PS_IB)
		return EINVAL;
	struct cm_id *id = cm_id_new(call->file, in->ps, datagrams ? IBV_QPT_UD : in->ps == RDMA_PS_TCP ? IBV_QPT_RC : in->qp_type);
	if (!id)
		return ENOMEM;
	id->uid = in->uid;
	((struct rdma_ucm_create_id_resp *)call->out)->id = id->handle;
	return 0;
}

static int destroy_id(struct cm_call *call)
{
	((struct rdma_ucm_destroy_id_resp *)call->out)->events_reported = call->id->delivered.count;
	cm_id_destroy(call->id);
	return 0;
}

static int bind_id(struct cm_call *call)
{
	const struct rdma_ucm_bind *in = call->in;
	const struct gid_address *native = (const void *)&in->addr;

	/* librdmacm binds to AF_IB's wildcard once, and keeps to old commands if that fails. */
	if (native->family == AF_IB && !memcmp(native->gid, &in6addr_any, sizeof(native->gid)))
		return 0;
	return cm_bind(call->id, (const void *)&in->addr);
}

static int resolve_addr(struct cm_call *call)
{
	const struct rdma_ucm_resolve_addr *in = call->in;
	return cm_resolve_address(call->id, (const void *)&in->src_addr, (const void *)&in->dst_addr, in->timeout_ms);
}

static int resolve_route(struct cm_call *call)
{
	return cm_resolve_route(call->id);
}

static int listen_id(struct cm_call *call)
{
	return cm_listen(call->id, ((const struct rdma_ucm_listen *)call->in)->backlog);
}

static int connect_id(struct cm_call *call)
{
	return cm_connect(call->id, &((const struct rdma_ucm_connect *)call->in)->conn_param);
}

static int accept_id(struct cm_call *call)
{
	const struct rdma_ucm_accept *in = call->in;
	int code = cm_accept(call->id, &in->conn_param);

	if (!code && in->conn_param.valid)
		call->id->uid = in->uid;
	return code;
}

static int reject(struct cm_call *call)
{
	const struct rdma_ucm_reject *in = call->in;
	uint32_t reason = in->reason ?: REJECT_CONSUMER;

	if (reason != REJECT_CONSUMER && reason != REJECT_ECE)
		return EINVAL;
	return cm_reject(call->id, reason, in->private_data, in->private_data_len);
}

static int disconnect(struct cm_call *call)
{
	return cm_disconnect(call->id);
}

static int notify(struct cm_call *call)
{
	return ((const struct rdma_ucm_notify *)call->in)->event == IBV_EVENT_COMM_EST ? cm_establish(call->id) : EINVAL;
}

static int init_qp_attr(struct cm_call *call)
{
	return cm_qp_attributes(call->id, ((const struct rdma_ucm_init_qp_attr *)call->in)->qp_state, call->out);
}

static int query_path(const struct cm_id *id, struct rdma_ucm_query_path_resp *out)
{
	out->num_paths = id->has_path;
	out->path_data[0].flags = IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL;
	memcpy(out->path_data[0].path_rec, &id->path, sizeof(id->path));
	return 0;
}

static int query(struct cm_call *call)
{
	const struct rdma_ucm_query *in = call->in;
	struct rdma_ucm_query_addr_resp *out = call->out;
	const struct cm_id *id = call->id;

	if (in->option == RDMA_USER_CM_QUERY_PATH)
		return query_path(id, call->out);
	if (id->port) {
		out->node_guid = htobe64(id->port->guid);
		out->port_num = PORT;
		out->pkey = 0xffff;
	}
	/* Without netlink libibverbs knows no index, and librdmacm must go by the GUID. */
	out->ibdev_index = UINT32_MAX;
	if (in->option == RDMA_USER_CM_QUERY_ADDR) {
		memcpy(&out->src_addr, &id->source, out->src_size = address_size(&id->source));
		memcpy(&out->dst_addr, &id->destination, out->dst_size = address_size(&id->destination));
		return 0;
	}
	struct gid_address *source = (void *)&out->src_addr, *destination = (void *)&out->dst_addr;
	*source = *destination = (struct gid_address){ .family = AF_IB, .pkey = out->pkey };
	out->src_size = out->dst_size = sizeof(*source);
	cm_gids(id, source->gid, destination->gid);
	return in->option == RDMA_USER_CM_QUERY_GID ? 0 : ENOSYS;
}

static int set_path(struct cm_id *id, const struct ib_path_rec_data *paths, size_t size)
{
	for (size_t i = 0; size % sizeof(*paths) == 0 && i < size / sizeof(*paths); i++) {
		struct ibv_path_record path;
		memcpy(&path, paths[i].path_rec, sizeof(path));
		if (paths[i].flags == (IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL))
			return cm_set_path(id, &path);
	}
	return EINVAL;
}

static int set_option(struct cm_call *call)
{
	const struct rdma_ucm_set_option *in = call->in;
	const uint8_t *byte = pointer(in->optval);
	const int *flag = pointer(in->optval);
	struct cm_id *id = call->id;

	if (in->level == RDMA_OPTION_IB && in->optname == RDMA_OPTION_IB_PATH)
		return set_path(id, pointer(in->optval), in->optlen);
	if (in->level != RDMA_OPTION_ID)
		return ENOSYS;
	switch (in->optname) {
	case RDMA_OPTION_ID_TOS:
		if (in->optlen != sizeof(*byte))
			return EINVAL;
		id->tos = *byte;
		return 0;
	case RDMA_OPTION_ID_REUSEADDR:
		if (in->optlen != sizeof(*flag) || (*flag ? id->state == LISTENING : id->state != IDLE))
			return EINVAL;
		id->reuses_address = *flag;
		return 0;
	case RDMA_OPTION_ID_AFONLY:
		if (in->optlen != sizeof(*flag) || id->state > BOUND)
			return EINVAL;
		id->ipv6_only = *flag;
		return 0;
	case RDMA_OPTION_ID_ACK_TIMEOUT:
		if (in->optlen != sizeof(*byte) || id->qp_type != IBV_QPT_RC)
			return EINVAL;
		id->ack_timeout = *byte;
		id->has_ack_timeout = true;
		return 0;
	default:
		return ENOSYS;
	}
}

static int get_event(struct cm_call *call)
{
	struct rdma_ucm_event_resp *event = call->out;
	int code = event_take(call->file, event, sizeof(*event));

	if (!code && event->event == EVENT_CONNECT_REQUEST) {
		struct cm_id *id = cm_id_find(event->id);
		id->listener->backlog++;
		id->listener = NULL;
	}
	if (!code && event->event == EVENT_MULTICAST_JOIN)
		cm_count_join(event->id);
	return code;
}

/* This one is written to the new channel, and names the old. */
static int migrate_id(struct cm_call *call)
{
	const struct rdma_ucm_migrate_id *in = call->in;
	struct cm_id *id = cm_id_find(in->id), *other;

	if (!id || id->file != file_find(in->fd))
		return id ? EINVAL : ENOENT;
	event_move(id->file, &id->delivered, call->file);
	cm_move_memberships(id, call->file);
	LIST_FOREACH(other, &cm_ids, list)
		if (other == id || other->listener == id)
			other->file = call->file;
	((struct rdma_ucm_migrate_resp *)call->out)->events_reported = id->delivered.count;
	return 0;
}

static int join_mcast(struct cm_call *call)
{
	return cm_join(call->id, call->in, &((struct rdma_ucm_create_id_resp *)call->out)->id);
}

static int leave_mcast(struct cm_call *call)
{
	const struct rdma_ucm_destroy_id *in = call->in;
	return cm_leave(call->file, in->id, &((struct rdma_ucm_destroy_id_resp *)call->out)->events_reported);
}

#define AT(name, field) offsetof(struct rdma_ucm_##name, field)
#define NONE SIZE_MAX
#define FORMAT(number, run, id, response) [RDMA_USER_CM_CMD_##number] = { #number, run, id, response }

static const struct cm_format {
	const char *name;
	int (*run)(struct cm_call *call);
	size_t id_at, response_at;
} formats[] = {
	FORMAT(CREATE_ID, create_id, NONE, AT(create_id, response)),
	FORMAT(DESTROY_ID, destroy_id, AT(destroy_id, id), AT(destroy_id, response)),
	FORMAT(BIND, bind_id, AT(bind, id), NONE),
	FORMAT(RESOLVE_ADDR, resolve_addr, AT(resolve_addr, id), NONE),
	FORMAT(RESOLVE_ROUTE, resolve_route, AT(resolve_route, id), NONE),
	FORMAT(LISTEN, listen_id, AT(listen, id), NONE),
	FORMAT(CONNECT, connect_id, AT(connect, id), NONE),
	FORMAT(ACCEPT, accept_id, AT(accept, id), NONE),
	FORMAT(REJECT, reject, AT(reject, id), NONE),
	FORMAT(DISCONNECT, disconnect, AT(disconnect, id), NONE),
	FORMAT(NOTIFY, notify, AT(notify, id), NONE),
	FORMAT(INIT_QP_ATTR, init_qp_attr, AT(init_qp_attr, id), AT(init_qp_attr, response)),
	FORMAT(QUERY, query, AT(query, id), AT(query, response)),
	FORMAT(SET_OPTION, set_option, AT(set_option, id), NONE),
	FORMAT(GET_EVENT, get_event, NONE, AT(get_event, response)),
	FORMAT(MIGRATE_ID, migrate_id, NONE, AT(migrate_id, response)),
	FORMAT(JOIN_MCAST, join_mcast, AT(join_mcast, id), AT(join_mcast, response)),
	FORMAT(LEAVE_MCAST, leave_mcast, NONE, AT(destroy_id, response)),
};

static int invoke(const struct cm_format *format, struct cm_call *call)
{
	if (format->id_at == NONE)
		return format->run(call);
	call->id = cm_id_find(*(const uint32_t *)((const uint8_t *)call->in + format->id_at));
	if (!call->id || call->id->listener)
		return ENOENT;
	return call->id->file == call->file ? format->run(call) : EINVAL;
}

/* EAGAIN means that there is no event yet. */
int cm_command(struct file *file, const void *bytes, size_t size)
{
	uint64_t in[ROOM / 8] = { 0 }, out[ROOM / 8] = { 0 };
	struct rdma_ucm_cmd_hdr header;

	if (size < sizeof(header))
		return EINVAL;
	memcpy(&header, bytes, sizeof(header));
	if (sizeof(header) + header.in > size)
		return EINVAL;
	if (header.cmd >= COUNT(formats) || !formats[header.cmd].run)
		return ENOSYS;
	const struct cm_format *format = &formats[header.cmd];
	memcpy(in, (const uint8_t *)bytes + sizeof(header), MIN(header.in, ROOM));
	/* So that a request is not sent on the link to a process which has gone. */
	if (header.cmd == RDMA_USER_CM_CMD_CONNECT)
		links_run();
	int code = invoke(format, &(struct cm_call){ file, NULL, in, out });
	cm_deliver();
	if (getenv("QPAIR_SIM_TRACE"))
		fprintf(stderr, "qpair-sim: rdma_cm %s: %s\n", format->name, strerror(code));
	if (!code && format->response_at != NONE)
		memcpy(pointer(in[format->response_at / 8]), out, MIN(header.out, ROOM));
	return code;
}
