/* When the card runs: on a thread of its own, or when the program steps it. */
#include <qpair_sim.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "sim.h"

enum { SHORTEST_NAP_NS = 10000, LONGEST_NAP_NS = 320000 };

static unsigned contexts;
static bool thread_runs;

bool lock_unless_held(void)
{
	return !pthread_mutex_lock(&sim_lock);
}

void die(const char *format, ...)
{
	char text[512];
	va_list values;

	va_start(values, format);
	vsnprintf(text, sizeof(text), format, values);
	va_end(values);
	fprintf(stderr, "qpair-sim: %s\n", text);
	abort();
}

uint64_t now_ns(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000ull + now.tv_nsec;
}

EXPORT unsigned qpair_sim_step(void)
{
	unsigned total = 0;

	pthread_mutex_lock(&sim_lock);
	for (unsigned finished; (finished = model->run());)
		total += finished;
	pthread_mutex_unlock(&sim_lock);
	return total;
}

/* Naps even when busy, so that commands get the lock and tests get the processor. */
static void *run(void *unused)
{
	for (long nap = SHORTEST_NAP_NS;;) {
		pthread_mutex_lock(&sim_lock);
		bool wanted = thread_runs = contexts, busy = model->run();
		pthread_mutex_unlock(&sim_lock);
		if (!wanted)
			return unused;
		nap = busy ? SHORTEST_NAP_NS : nap < LONGEST_NAP_NS ? 2 * nap : nap;
		nanosleep(&(struct timespec){ .tv_nsec = nap }, NULL);
	}
}

void engine_attach(void)
{
	sigset_t all, before;
	pthread_t thread;

	contexts++;
	if (thread_runs || SETTING("QPAIR_SIM_STEP", "0", "1"))
		return;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	int code = pthread_create(&thread, NULL, run, NULL);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	if (code)
		die("cannot start the card's thread: %s", strerror(code));
	pthread_setname_np(thread, "qpair-sim");
	pthread_detach(thread);
	thread_runs = true;
}

void engine_detach(void)
{
	contexts--;
}

static void before_fork(void)
{
	pthread_mutex_lock(&sim_lock);
}

static void in_parent(void)
{
	pthread_mutex_unlock(&sim_lock);
}

static void in_child(void)
{
	thread_runs = false;
	sim_lock = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
}

/* A child must not inherit the lock from a thread that it lacks. */
__attribute__((constructor)) static void guard_forks(void)
{
	pthread_atfork(before_fork, in_parent, in_child);
}
