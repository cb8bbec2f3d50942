/* The layer that stands in for ib_uverbs, the kernel's part that all drivers share. */
#ifndef UVERBS_H
#define UVERBS_H

#include "../fabric/fabric.h"

#define COMMAND(name) [IB_USER_VERBS_CMD_##name]

enum { WIDTH_4X = 2, SPEED_25G = 32, LINK_POLLING = 2, LINK_UP = 5 };

/* A command. Every buffer is large enough for any structure, and is padded with zeros. */
struct call {
	struct file *file;
	struct context *context;
	const void *in, *driver_in;
	void *out, *driver_out;
	size_t out_size; /* how much of `out` the caller takes */
};

int run_command(struct file *file, const void *bytes, size_t size);

command ex_query_device, create_comp_channel, destroy_cq;
command dealloc_pd, dereg_mr, alloc_mw, dealloc_mw, destroy_ah;

/* The core's share of the commands that a driver adds to. Each leaves the new handle in `out`. */
int uverbs_get_context(struct call *call, size_t driver_size);
int uverbs_create_cq(struct call *call, size_t size);
int uverbs_create_ah(struct call *call, size_t size);
int uverbs_reg_mr(struct call *call, uint32_t supported_access);
int uverbs_alloc_pd(struct call *call);

int uverbs_check_modify(const struct ib_uverbs_modify_qp *in);
bool transition_is_legal(enum ibv_qp_type type, uint8_t from, uint8_t to, uint32_t mask);

#endif
