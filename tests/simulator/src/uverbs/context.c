/* Contexts, and the extended query of a device. */
#include "uverbs.h"

int uverbs_get_context(struct call *call, size_t driver_size)
{
	struct ib_uverbs_get_context_resp *out = call->out;
	struct context *context = calloc(1, sizeof(*context));
	void *driver = calloc(1, driver_size);
	struct file *async = context && driver ? file_for_events(sizeof(struct ib_uverbs_async_event_desc)) : NULL;

	if (!async) {
		free(context);
		free(driver);
		return errno;
	}
	async->users++;
	*context = (struct context){ .async = async, .port = call->file->port, .driver = driver };
	call->file->context = context;
	LIST_INSERT_HEAD(&contexts, context, link);
	engine_attach();
	out->async_fd = async->fd;
	out->num_comp_vectors = model->completion_vectors;
	return 0;
}

/* The plain answer comes first. Of the capabilities after it, no card here has any. */
int ex_query_device(struct call *call)
{
	struct ib_uverbs_ex_query_device_resp *out = call->out;
	int code = model->commands[IB_USER_VERBS_CMD_QUERY_DEVICE](call);

	out->device_cap_flags_ex = out->base.device_cap_flags;
	out->response_length = MIN(sizeof(*out), call->out_size);
	return code;
}
