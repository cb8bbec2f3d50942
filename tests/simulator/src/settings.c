/* The environment variables, and the card that they choose. */
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>

#include "fabric/fabric.h"

const struct model *model;
struct arming_traits arming_traits;
char sysfs[PATH_MAX];

unsigned setting(const char *variable, const char *const *choices)
{
	const char *value = getenv(variable) ?: choices[0];

	for (unsigned i = 0; choices[i]; i++)
		if (!strcmp(value, choices[i]))
			return i;
	fprintf(stderr, "qpair-sim: %s is \"%s\"; it must be one of:", variable, value);
	while (*choices)
		fprintf(stderr, " %s", *choices++);
	fputc('\n', stderr);
	_Exit(2);
}

unsigned reading(const char *variable, const char *const *choices)
{
	return getenv(variable) ? setting(variable, choices) : SETTING("QPAIR_SIM_READINGS", "worse", "other");
}

/* Points libibverbs at the tree that was built beside this library. */
__attribute__((constructor)) static void choose_card(void)
{
	enum { MLX5, MLX5_IB, EFA };
	static const char *const cards[] = { "mlx5", "mlx5-ib", "efa", NULL };
	unsigned card = setting("QPAIR_CARD", cards);
	Dl_info self;

	model = card == EFA ? &efa_model : &mlx5_model;
	fabric.card = cards[card];
	fabric.roce = card == MLX5;
	fabric.infiniband = card == MLX5_IB;
	fabric.port_count = 1 + SETTING("QPAIR_SIM_DEVICES", "1", "2");
	arming_traits.reports_old_entries = READING("QPAIR_SIM_ARMING", "new", "any");
	arming_traits.counts_while_unread = READING("QPAIR_SIM_EARLY_ARMING", "ignored", "counts");
	char *library = dladdr(&fabric, &self) ? realpath(self.dli_fname, NULL) : NULL;
	snprintf(sysfs, sizeof(sysfs), "%s/sysfs-%s/%u", library ? dirname(library) : ".", cards[card],
		 fabric.port_count);
	free(library);
	setenv("SYSFS_PATH", sysfs, 1);
}
