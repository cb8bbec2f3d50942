/* The half that stands in for the kernel's efa driver. */
#ifndef EFA_DRIVER_H
#define EFA_DRIVER_H

#include <rdma/efa-abi.h>

#include "../../uverbs/uverbs.h"
#include "../efa.h"

/* What Linux 6.1's header lacks. The two fields follow the ends of its structures. */
enum { CAPS_RDMA_WRITE = 1 << 5, CAPS_UNSOLICITED_WRITE_RECV = 1 << 6, QP_WITH_UNSOLICITED_WRITE_RECV = 1 << 0 };
enum { WIDE_INLINE_SIZE_AT = 20, QP_FLAGS_AT = 16 };

struct efa_context {
	int (*provider_arm)(struct ibv_cq *cq, int solicited_only);
};

command efa_create_cq, efa_create_ah, efa_create_qp, efa_query_qp, efa_modify_qp, efa_destroy_qp;

uint64_t mapping_offer(struct mapping *mapping, size_t size);
void *mapping_take(struct context *context, uint64_t key, size_t size);
bool mapping_give_back(const void *at);
void mappings_forget(void);
void mapping_withdraw(struct mapping *mapping);

#endif
