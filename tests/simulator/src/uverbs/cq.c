/* Completion channels, and a CQ's tie to one. */
#include "uverbs.h"

int create_comp_channel(struct call *call)
{
	struct ib_uverbs_create_comp_channel_resp *out = call->out;
	const struct file *channel = file_for_events(sizeof(struct ib_uverbs_comp_event_desc));

	if (!channel)
		return EMFILE;
	out->fd = channel->fd;
	return 0;
}

int uverbs_create_cq(struct call *call, size_t size)
{
	const struct ib_uverbs_create_cq *in = call->in;
	struct ib_uverbs_create_cq_resp *out = call->out;
	struct file *channel = file_find(in->comp_channel);

	if (in->comp_vector >= model->completion_vectors)
		return EINVAL;
	if (in->comp_channel >= 0 && (!channel || channel->event_size != sizeof(struct ib_uverbs_comp_event_desc)))
		return EBADF;
	struct object *cq = object_new(call->context, KIND_CQ, size);
	if (!cq)
		return ENOMEM;
	cq->user_handle = in->user_handle;
	cq->channel = channel;
	if (channel)
		channel->users++;
	out->cq_handle = cq->number;
	return 0;
}

int destroy_cq(struct call *call)
{
	const struct ib_uverbs_destroy_cq *in = call->in;
	struct ib_uverbs_destroy_cq_resp *out = call->out;
	struct object *cq = object_of(call->context, KIND_CQ, in->cq_handle);

	if (!cq)
		return EINVAL;
	out->comp_events_reported = cq->events_delivered.count;
	out->async_events_reported = cq->async_delivered.count;
	return object_destroy(cq);
}
