/* When the card runs: on a thread of its own, or when the program steps it. */
#include <poll.h>
#include <qpair_sim.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/random.h>
#include <time.h>

#include "cm/cm.h"

enum { SHORTEST_NAP_NS = 10000, LONGEST_NAP_NS = 320000 };

static pthread_mutex_t mutex = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
static int holder_cancel_state;
static unsigned users;
static bool thread_runs;

/* Returns false if this thread has it already. No thread is cancelled while it holds the lock. */
bool lock(void)
{
	if (pthread_mutex_lock(&mutex))
		return false;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &holder_cancel_state);
	return true;
}

void unlock(void)
{
	int state = holder_cancel_state;

	pthread_mutex_unlock(&mutex);
	pthread_setcancelstate(state, NULL);
}

static void say(const char *format, va_list values)
{
	char text[1024];

	vsnprintf(text, sizeof(text), format, values);
	fprintf(stderr, "qpair-sim: %s\n", text);
}

void die(const char *format, ...)
{
	va_list values;

	va_start(values, format);
	say(format, values);
	va_end(values);
	abort();
}

void refuse_setting(const char *format, ...)
{
	va_list values;

	va_start(values, format);
	say(format, values);
	va_end(values);
	_Exit(2);
}

uint64_t now_ns(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000ull + now.tv_nsec;
}

uint64_t random_bits(void)
{
	uint64_t bits;

	if (getrandom(&bits, sizeof(bits), 0) != sizeof(bits))
		die("cannot get a random number: %m");
	return bits;
}

EXPORT unsigned qpair_sim_step(void)
{
	unsigned total = 0;

	lock();
	links_run();
	cm_run();
	for (unsigned finished; (finished = model->run());)
		total += finished;
	unlock();
	return total;
}

/* Naps even when busy, so that commands get the lock and tests get the processor. A frame ends the
 * nap. On a shared fabric the thread stays, as other processes wait for its answers. */
static void *run(void *unused)
{
	for (long nap = SHORTEST_NAP_NS;;) {
		lock();
		struct pollfd frames = { .fd = links_descriptor(), .events = POLLIN };
		bool wanted = thread_runs = users || frames.fd >= 0;
		unsigned done = links_run();
		cm_run();
		done += model->run();
		unlock();
		if (!wanted)
			return unused;
		nap = done ? SHORTEST_NAP_NS : nap < LONGEST_NAP_NS ? 2 * nap : nap;
		ppoll(&frames, 1, &(struct timespec){ .tv_nsec = nap }, NULL);
	}
}

void engine_attach(void)
{
	sigset_t all, before;
	pthread_t thread;

	fabric_load();
	links_start();
	users++;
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
	users--;
}

static void before_fork(void)
{
	lock();
}

/* The child starts with no card, and may open one of its own. Its copy of the parent's is left to lie. */
static void in_child(void)
{
	users = 0;
	thread_runs = false;
	model->forget();
	cm_forget();
	objects_forget();
	links_forget();
	claims_forget();
	fabric_forget();
	files_forget();
	mutex = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
	pthread_setcancelstate(holder_cancel_state, NULL);
}

__attribute__((constructor)) static void guard_forks(void)
{
	pthread_atfork(before_fork, unlock, in_child);
}

/* The lock lets the card's thread acknowledge a message that the program has already seen. */
__attribute__((destructor)) static void finish(void)
{
	if (!lock())
		return;
	links_finish();
	unlock();
}
