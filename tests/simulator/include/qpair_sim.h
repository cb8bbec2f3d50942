/* What a program may call when the simulator is preloaded. Find it with dlsym, or link to it. */
#ifndef QPAIR_SIM_H
#define QPAIR_SIM_H

#include <stddef.h>
#include <stdint.h>

/* Runs the card until nothing more can be done now, and returns the number of work queue entries
 * that it finished. With QPAIR_SIM_STEP=1, the card runs at no other time. */
unsigned qpair_sim_step(void);

/* Allocates zeroed memory that stands in for a GPU's, or returns NULL. It can be registered, and
 * the card reaches it, but any access by the processor is a segmentation fault. */
void *qpair_sim_device_memory(size_t length);

/* Like memmove, but either range may lie in device memory. */
void qpair_sim_device_copy(void *to, const void *from, size_t length);

/* Returns 0, EBUSY while any of it is registered, or EINVAL if `at` starts no allocation. */
int qpair_sim_device_free(void *at);

/* A doorbell, or a whole BlueFlame copy. A context's pages 0 to 7 are those that it starts with,
 * and its thread domains have the rest. */
struct qpair_sim_doorbell {
	uint32_t page, offset, length;
	uint8_t bytes[256];
};

/* Takes the oldest of the calling thread's writes to mlx5's doorbell pages out of its log, and
 * returns how many. A thread's first call starts its log, which holds 4096. Returns -1 unless a
 * device has been opened with QPAIR_SIM_DOORBELLS=strict. */
long qpair_sim_doorbells(struct qpair_sim_doorbell *into, size_t room);

#endif
