/* Joining a group by its IP address. That only gives its GID: the program attaches the queue pair. */
#include "cm.h"

enum { MULTICAST_QP = 0xffffff, MULTICAST_LID = 0xc001 };

struct membership {
	uint32_t handle;
	struct cm_id *id;
	struct deliveries delivered;
	LIST_ENTRY(membership) list;
};

static struct membership *find(uint32_t handle)
{
	struct membership *membership;
	const struct cm_id *id;

	LIST_FOREACH(id, &cm_ids, list)
		LIST_FOREACH(membership, &id->memberships, list)
			if (membership->handle == handle)
				return membership;
	return NULL;
}

/* On InfiniBand it is IPoIB's GID for the address, with a mark that keeps the two apart. */
static void group_gid(const union cm_address *address, uint8_t *gid)
{
	address_to_gid(address, gid);
	if (fabric.roce || !gid_is_ipv4(gid))
		return;
	memcpy(gid, (uint8_t[12]){ 0xff, 0x12, 0x40, 0x1b, 0xff, 0xff, 0, 1 }, 12);
	gid[12] &= 0x0f;
}

int cm_join(struct cm_id *id, const struct rdma_ucm_join_mcast *request, uint32_t *handle)
{
	const union cm_address *address = (const void *)&request->addr;
	struct ibv_path_record path = {
		.dlid = fabric.roce ? 0 : htobe16(MULTICAST_LID), .flowlabel_hoplimit = htobe32(1), .tclass = id->tos,
	};
	uint8_t unused[16];

	if (!id->port || (id->state != BOUND && id->state != ADDR_RESOLVED) || id->qp_type != IBV_QPT_UD ||
	    !address_size(address) || request->join_flags >= RDMA_MC_JOIN_FLAG_RESERVED)
		return EINVAL;
	struct membership *membership = malloc(sizeof(*membership));
	if (!membership)
		return ENOMEM;
	*membership = (struct membership){ .handle = *handle = cm_new_handle(), .id = id };
	LIST_INSERT_HEAD(&id->memberships, membership, list);
	group_gid(address, path.dgid.raw);
	cm_gids(id, path.sgid.raw, unused);
	struct rdma_ucm_event_resp event = {
		.uid = request->uid, .id = membership->handle, .event = EVENT_MULTICAST_JOIN,
		.param.ud = { .qp_num = MULTICAST_QP, .qkey = UDP_QKEY, .ah_attr = path_to_ah(id, &path) },
	};
	event_push(id->file, &event, &membership->delivered);
	return 0;
}

/* The event counts for the identifier as well. */
void cm_count_join(uint32_t handle)
{
	find(handle)->id->delivered.count++;
}

static void leave(struct membership *membership)
{
	event_forget(membership->id->file, &membership->delivered);
	LIST_REMOVE(membership, list);
	free(membership);
}

int cm_leave(const struct file *file, uint32_t handle, uint32_t *events_reported)
{
	struct membership *membership = find(handle);

	if (!membership || membership->id->file != file)
		return membership ? EINVAL : ENOENT;
	*events_reported = membership->delivered.count;
	leave(membership);
	return 0;
}

void cm_leave_all(struct cm_id *id)
{
	while (!LIST_EMPTY(&id->memberships))
		leave(LIST_FIRST(&id->memberships));
}

void cm_move_memberships(struct cm_id *id, struct file *to)
{
	const struct membership *membership;

	LIST_FOREACH(membership, &id->memberships, list)
		event_move(id->file, &membership->delivered, to);
}
