/* Doorbell pages, and which of their registers a queue pair gets. */
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"

enum { LOW_LATENCY_BFREGS = 4, STATIC_PAGES = BFREGS / REGISTERS_PER_PAGE };

/* The offset holds a command, and around it the two parts of an index. */
void *map_uar(struct context *context, uint64_t offset, size_t size)
{
	struct mlx5_context *driver = context->driver;
	uint64_t code = offset / getpagesize();
	uint8_t kind = code >> 8;
	bool dynamic = kind == MLX5_IB_MMAP_ALLOC_WC;
	uint64_t index = (code & 0xff) | code >> 16 << 8;

	if (!dynamic && kind != MLX5_IB_MMAP_REGULAR_PAGE && kind != MLX5_IB_MMAP_WC_PAGE && kind != MLX5_IB_MMAP_NC_PAGE)
		return NULL;
	if (index >= (dynamic ? mlx5_traits.thread_domains / REGISTERS_PER_PAGE : STATIC_PAGES))
		return NULL;
	index += dynamic ? STATIC_PAGES : 0;
	struct uar *page = driver->pages[index] ? NULL : calloc(1, sizeof(*page));
	if (!page)
		return NULL;
	/* Unless the card is strict nobody reads it: the card watches the doorbell records. */
	page->at = map_anonymous(size, mlx5_traits.strict ? PROT_READ : PROT_READ | PROT_WRITE);
	if (!page->at) {
		free(page);
		return NULL;
	}
	page->context = context;
	page->index = index;
	page->combines_writes = kind != MLX5_IB_MMAP_NC_PAGE;
	LIST_INSERT_HEAD(&uar_pages, page, link);
	driver->pages[index] = page;
	return page->at;
}

void forget_uars(struct context *context)
{
	struct mlx5_context *driver = context->driver;

	for (size_t i = 0; i < COUNT(driver->pages); i++) {
		if (driver->pages[i])
			LIST_REMOVE(driver->pages[i], link);
		free(driver->pages[i]);
	}
}

static struct bfreg *bfreg_at(const struct context *context, uint64_t index)
{
	const struct mlx5_context *driver = context->driver;
	struct uar *page = index < BFREGS + MAX_THREAD_DOMAINS ? driver->pages[index / REGISTERS_PER_PAGE] : NULL;

	return page ? &page->registers[index % REGISTERS_PER_PAGE] : NULL;
}

struct bfreg *bfreg_of(const struct qp *qp)
{
	return bfreg_at(qp->object.context, qp->bfreg);
}

/* A thread domain names its register. Of the other queue pairs the first get one each, which
 * libmlx5 rings without a lock, and later ones share. Register 0 is never given out, and so means
 * that there is none. */
uint32_t bfreg_choose(const struct context *context, const struct mlx5_ib_create_qp *request)
{
	unsigned best = 1;

	if (request->flags & MLX5_QP_FLAG_BFREG_INDEX)
		return bfreg_at(context, (uint64_t)BFREGS + request->bfreg_index) ? BFREGS + request->bfreg_index : 0;
	for (unsigned i = 2; i < BFREGS - LOW_LATENCY_BFREGS; i++)
		if (bfreg_at(context, i)->users < bfreg_at(context, best)->users)
			best = i;
	for (unsigned i = BFREGS - 1; i >= BFREGS - LOW_LATENCY_BFREGS; i--)
		if (!bfreg_at(context, i)->users)
			best = i;
	return best;
}
