/* Address handles. The device looks at nothing but the destination's GID. */
#include "driver.h"

struct efa_ah {
	struct object object;
	uint16_t number;
};

uint16_t peer_find(const struct object *pd, const uint8_t *gid)
{
	const struct efa_device *device = device_of(pd);

	for (unsigned i = 0; i < device->peers_ever; i++)
		if (device->peers[i].pd == pd && !memcmp(device->peers[i].gid, gid, sizeof(device->peers[i].gid)))
			return i;
	return UNKNOWN_AH;
}

static uint16_t unused_peer(const struct efa_device *device)
{
	for (unsigned i = 0; i < MAX_AHS; i++)
		if (!device->peers[i].handles)
			return i;
	return UNKNOWN_AH;
}

/* The requests that still need a peer are flushed when its last handle goes. */
static void release(struct object *object)
{
	uint16_t number = ((struct efa_ah *)object)->number;
	struct peer *peer = &device_of(object)->peers[number];
	struct efa_qp *qp;

	if (--peer->handles)
		return;
	LIST_FOREACH(qp, &efa_qps, link) {
		if (qp->pd != peer->pd)
			continue;
		if (qp->card.state == IBV_QPS_RTS)
			efa_fetch(qp);
		for (unsigned i = 0; i < qp->card.request_count; i++)
			qp->requests[i].cancelled |= qp->requests[i].entry.ah == number;
	}
	*peer = (struct peer){ 0 };
}

int efa_create_ah(struct call *call)
{
	const struct ib_uverbs_create_ah *in = call->in;
	const struct ib_uverbs_create_ah_resp *out = call->out;
	struct efa_ibv_create_ah_resp *driver_out = call->driver_out;
	const struct object *pd = object_of(call->context, KIND_PD, in->pd_handle);

	if (!pd || !in->attr.is_global)
		return EINVAL;
	struct efa_device *device = device_of(pd);
	uint16_t number = peer_find(pd, in->attr.grh.dgid);
	if (number == UNKNOWN_AH)
		number = unused_peer(device);
	int code = number == UNKNOWN_AH ? ENOMEM : uverbs_create_ah(call, sizeof(struct efa_ah));
	if (code)
		return code;
	struct efa_ah *ah = object_find(KIND_AH, out->ah_handle);
	struct peer *peer = &device->peers[number];
	ah->object.release = release;
	ah->number = driver_out->efa_address_handle = number;
	peer->pd = pd;
	peer->handles++;
	memcpy(peer->gid, in->attr.grh.dgid, sizeof(peer->gid));
	device->peers_ever = MAX(device->peers_ever, number + 1u);
	return 0;
}
