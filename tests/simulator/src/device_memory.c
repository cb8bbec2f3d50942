/* A stand-in for GPU memory: an address that faults, whose bytes are kept somewhere else. */
#include <qpair_sim.h>
#include <sys/mman.h>

#include "sim.h"

static LIST_HEAD(device_memory_list, device_memory) allocations;

/* The allocation that holds the whole range. */
struct device_memory *device_memory_find(const void *at, size_t length)
{
	struct device_memory *memory;

	LIST_FOREACH(memory, &allocations, link)
		if (length <= memory->length && (uintptr_t)at - (uintptr_t)memory->forbidden <= memory->length - length)
			break;
	return memory;
}

/* Where the bytes of a range are. For ordinary memory, that is `at`. */
uint8_t *device_memory_reach(const void *at, size_t length)
{
	const struct device_memory *memory = device_memory_find(at, length);
	return memory ? memory->bytes + ((const uint8_t *)at - memory->forbidden) : (uint8_t *)at;
}

static void discard(struct device_memory *memory)
{
	if (memory->forbidden)
		unmap_anonymous(memory->forbidden, memory->length);
	if (memory->bytes)
		unmap_anonymous(memory->bytes, memory->length);
	free(memory);
}

EXPORT void *qpair_sim_device_memory(size_t length)
{
	struct device_memory *memory = calloc(1, sizeof(*memory));

	if (!memory)
		return NULL;
	memory->length = length;
	memory->forbidden = map_anonymous(length, PROT_NONE);
	memory->bytes = map_anonymous(length, PROT_READ | PROT_WRITE);
	if (!memory->forbidden || !memory->bytes) {
		discard(memory);
		return NULL;
	}
	lock();
	LIST_INSERT_HEAD(&allocations, memory, link);
	unlock();
	return memory->forbidden;
}

EXPORT void qpair_sim_device_copy(void *to, const void *from, size_t length)
{
	lock();
	memmove(device_memory_reach(to, length), device_memory_reach(from, length), length);
	unlock();
}

EXPORT int qpair_sim_device_free(void *at)
{
	lock();
	struct device_memory *memory = device_memory_find(at, 1);
	int code = !memory || memory->forbidden != at ? EINVAL : memory->regions ? EBUSY : 0;
	if (!code) {
		LIST_REMOVE(memory, link);
		discard(memory);
	}
	unlock();
	return code;
}
