/* Completion queues. libefa has already rounded the size. */
#include "driver.h"

/* Arming and polling write to the same doorbell. Hardware sees each write, but here a poll would
 * often erase the arming before the card had looked. So the card looks as soon as libefa has rung. */
static int arm_and_tell_card(struct ibv_cq *verbs_cq, int solicited_only)
{
	lock();
	struct efa_cq *cq = object_find(KIND_CQ, verbs_cq->handle);
	const struct efa_context *context = cq ? cq->object.context->driver : NULL;
	unlock();
	if (!cq)
		return EBADF; /* in a forked child */

	int code = context->provider_arm(verbs_cq, solicited_only);
	if (!code) {
		lock();
		efa_arm(cq);
		unlock();
	}
	return code;
}

/* A CQ's user handle is its ibv_cq, which leads to libefa's table of functions. */
static void watch_arming(struct efa_context *context, const struct ibv_cq *verbs_cq)
{
	if (context->provider_arm)
		return;
	context->provider_arm = verbs_cq->context->ops.req_notify_cq;
	verbs_cq->context->ops.req_notify_cq = arm_and_tell_card;
}

static void release(struct object *object)
{
	struct efa_cq *cq = (struct efa_cq *)object;

	mapping_withdraw(&cq->entries);
	mapping_withdraw(&cq->doorbell);
}

int efa_create_cq(struct call *call)
{
	const struct ib_uverbs_create_cq *in = call->in;
	const struct efa_ibv_create_cq *driver_in = call->driver_in;
	struct ib_uverbs_create_cq_resp *out = call->out;
	struct efa_ibv_create_cq_resp *driver_out = call->driver_out;
	bool gives_source_gid = driver_in->flags & EFA_CREATE_CQ_WITH_SGID;

	if (!in->cqe || in->cqe > MAX_CQ || driver_in->num_sub_cqs != 1)
		return EINVAL;
	if (driver_in->cq_entry_size != sizeof(struct completion) &&
	    (gives_source_gid || driver_in->cq_entry_size != SHORT_COMPLETION))
		return EINVAL;
	int code = uverbs_create_cq(call, sizeof(struct efa_cq));
	if (code)
		return code;
	struct efa_cq *cq = object_find(KIND_CQ, out->cq_handle);
	cq->object.release = release;
	cq->size = out->cqe = in->cqe;
	cq->entry_size = driver_in->cq_entry_size;
	cq->gives_source_gid = gives_source_gid;
	driver_out->q_mmap_key = mapping_offer(&cq->entries, cq->size * cq->entry_size);
	driver_out->q_mmap_size = cq->entries.size;
	if (efa_traits.notifies) {
		driver_out->comp_mask = EFA_CREATE_CQ_RESP_DB_OFF;
		driver_out->db_mmap_key = mapping_offer(&cq->doorbell, sizeof(struct cq_doorbell));
	}
	if (!cq->entries.at || (efa_traits.notifies && !cq->doorbell.at)) {
		object_destroy(&cq->object);
		return ENOMEM;
	}
	if (cq->object.channel)
		watch_arming(call->context->driver, pointer(in->user_handle));
	return 0;
}
