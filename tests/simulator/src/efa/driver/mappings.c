/* Rings and doorbells. A command's answer holds a key for each, which libefa gives to mmap.
 *
 * libefa 44 unmaps a ring before it destroys the queue, and 65 after. The later of the two frees it. */
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"

static LIST_HEAD(mapping_list, mapping) mappings;

/* Returns the key, or 0 if memory is short. */
uint64_t mapping_offer(struct mapping *mapping, size_t size)
{
	mapping->size = roundup(size, (size_t)getpagesize());
	mapping->at = map_anonymous(mapping->size, PROT_READ | PROT_WRITE);
	if (mapping->at)
		LIST_INSERT_HEAD(&mappings, mapping, link);
	return (uintptr_t)mapping->at;
}

static struct mapping *find(const void *at)
{
	struct mapping *mapping;

	LIST_FOREACH(mapping, &mappings, link)
		if (mapping->at == at)
			break;
	return mapping;
}

void *mapping_take(struct context *context, uint64_t key, size_t size)
{
	struct mapping *mapping = find(pointer(key));

	(void)context;
	if (!mapping || mapping->size != size)
		return NULL;
	mapping->taken = true;
	return mapping->at;
}

bool mapping_give_back(const void *at)
{
	struct mapping *mapping = find(at);

	if (mapping)
		mapping->taken = false;
	return mapping;
}

void mapping_withdraw(struct mapping *mapping)
{
	if (!mapping->at)
		return;
	LIST_REMOVE(mapping, link);
	if (!mapping->taken)
		unmap_anonymous(mapping->at, mapping->size);
}

void mappings_forget(void)
{
	LIST_INIT(&mappings);
}
