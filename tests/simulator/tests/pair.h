/* Runs a case in two processes, `near` and `far`, which can pass each other values. */
#ifndef PAIR_H
#define PAIR_H

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig.h"

enum { PATIENCE_S = 120 };

static bool is_far;
static int partner;

/* Gives the other process `size` bytes, and replaces them with its own. */
static void trade(void *bytes, size_t size)
{
	CHECK(write(partner, bytes, size) == (ssize_t)size && recv(partner, bytes, size, MSG_WAITALL) == (ssize_t)size);
}

static void meet(void)
{
	trade(&(char){ 0 }, 1);
}

/* The far process is killed here, and the near one goes on. */
static void lose_far(void)
{
	meet();
	if (is_far)
		raise(SIGKILL);
	CHECK(!read(partner, &(char){ 0 }, 1));
}

/* The far process is on host 2, unless the case is for one host. */
static void set_cut(bool cut)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/cut-2", getenv("QPAIR_SIM_FABRIC"));
	CHECK(cut ? !close(creat(path, 0600)) : !unlink(path));
}

static void run_pair(const char *name, void (*run)(void), const char *far_host)
{
	pid_t children[2];
	int ends[2], status;

	CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
	for (int side = 0; side < 2; side++) {
		if ((children[side] = fork()))
			continue;
		is_far = side;
		partner = ends[side];
		close(ends[!side]);
		setenv("QPAIR_SIM_HOST", is_far ? far_host : "0", 1);
		alarm(PATIENCE_S);
		run();
		exit(0);
	}
	close(ends[0]);
	close(ends[1]);
	for (int side = 0; side < 2; side++) {
		CHECK(waitpid(children[side], &status, 0) > 0);
		if (status && !(side && status == SIGKILL)) {
			fprintf(stderr, "%s: the %s process ended with status %#x\n", name, side ? "far" : "near", status);
			exit(1);
		}
	}
}
#define RUN_PAIR(run, far_host) run_pair(#run, run, far_host)

#endif
