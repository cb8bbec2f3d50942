/* Event channels, the identifiers on them, and their events. */
#include "cm.h"

struct cm_id_list cm_ids;
static uint32_t last_handle;

/* They start at random, so that a late message cannot name an identifier of a later process. */
uint32_t cm_new_handle(void)
{
	last_handle = last_handle ?: random_bits() >> 34;
	return ++last_handle;
}

struct cm_id *cm_id_new(struct file *file, uint32_t port_space, uint32_t qp_type)
{
	struct cm_id *id = malloc(sizeof(*id));

	if (!id)
		return NULL;
	*id = (struct cm_id){
		.handle = cm_new_handle(), .file = file, .port_space = port_space, .qp_type = qp_type,
		.peer_place = NOWHERE, .psn = random_bits() & 0xffffff,
	};
	LIST_INSERT_HEAD(&cm_ids, id, list);
	return id;
}

struct cm_id *cm_id_find(uint32_t handle)
{
	struct cm_id *id;

	LIST_FOREACH(id, &cm_ids, list)
		if (id->handle == handle)
			break;
	return id;
}

/* A listener's unread requests go with it. They are newer, and so come before it in the list. */
void cm_id_destroy(struct cm_id *id)
{
	for (struct cm_id *other = LIST_FIRST(&cm_ids), *next; id->state == LISTENING && other != id; other = next) {
		next = LIST_NEXT(other, list);
		if (other->listener == id)
			cm_id_destroy(other);
	}
	cm_abandon(id);
	cm_leave_all(id);
	cm_unbind(id);
	event_forget(id->file, &id->delivered);
	LIST_REMOVE(id, list);
	free(id);
}

void cm_report(struct cm_id *id, enum cm_event type, int status, const struct rdma_ucm_conn_param *conn)
{
	struct cm_id *receiver = type == EVENT_CONNECT_REQUEST ? id->listener : id;
	struct rdma_ucm_event_resp event = { .uid = receiver->uid, .id = id->handle, .event = type, .status = status };

	if (conn && id->qp_type == IBV_QPT_UD) {
		event.param.ud.private_data_len = conn->private_data_len;
		memcpy(event.param.ud.private_data, conn->private_data, conn->private_data_len);
	} else if (conn) {
		event.param.conn = *conn;
	}
	if (conn && id->qp_type == IBV_QPT_UD && type == EVENT_ESTABLISHED) {
		event.param.ud.qp_num = conn->qp_num;
		event.param.ud.qkey = UDP_QKEY;
		event.param.ud.ah_attr = path_to_ah(id, &id->path);
	}
	if (event.uid)
		event_push(receiver->file, &event, &receiver->delivered);
}

/* Returns a descriptor, or -1 with errno set. */
int cm_open(void)
{
	struct file *file = file_for_events(sizeof(struct rdma_ucm_event_resp));

	if (!file)
		return -1;
	file->is_cm = true;
	engine_attach();
	return file->fd;
}

void cm_close(struct file *file)
{
	for (struct cm_id *id = LIST_FIRST(&cm_ids), *next; id; id = next) {
		next = LIST_NEXT(id, list);
		if (id->file == file)
			cm_id_destroy(id);
	}
	cm_deliver();
	engine_detach();
}

void cm_forget(void)
{
	LIST_INIT(&cm_ids);
	last_handle = 0;
	cm_forget_messages();
}
