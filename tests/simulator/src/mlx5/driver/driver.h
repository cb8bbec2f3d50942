/* The half that stands in for mlx5_ib. */
#ifndef MLX5_DRIVER_H
#define MLX5_DRIVER_H

#include "../../uverbs/uverbs.h"
#include "../mlx5.h"

struct mlx5_context {
	struct uar *pages[(BFREGS + MAX_THREAD_DOMAINS) / REGISTERS_PER_PAGE];
};

void *map_uar(struct context *context, uint64_t offset, size_t size);
void forget_uars(struct context *context);
uint32_t bfreg_choose(const struct context *context, const struct mlx5_ib_create_qp *request);

command create_cq, resize_cq, create_srq, modify_srq, query_srq, destroy_srq;
command create_qp, query_qp, modify_qp, destroy_qp, attach_mcast, detach_mcast;

static inline uint32_t round_up_to_power(uint32_t value)
{
	return value <= 1 ? 1 : 1u << (32 - __builtin_clz(value - 1));
}

#endif
