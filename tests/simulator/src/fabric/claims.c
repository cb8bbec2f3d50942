/* Numbers that only one process may have, such as those of queue pairs.
 *
 * A claim is a lock on a range of an empty file. The kernel drops it however the process ends, and
 * gives none to a child. The range starts at the number, and its length says which member holds it. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fabric.h"

enum { STRIDE = MAX_MEMBERS + 1 };

static int files[SPACES];
static int member = NOBODY;

static struct flock range(short type, int place, uint32_t number, off_t length)
{
	return (struct flock){ .l_type = type, .l_start = ((off_t)place << 24 | number) * STRIDE, .l_len = length };
}

bool claim(enum space space, int place, uint32_t number)
{
	struct flock wanted = range(F_WRLCK, place, number, member + 1);

	if (!fabric.shared || !fcntl(files[space], F_SETLK, &wanted))
		return true;
	if (errno != EAGAIN && errno != EACCES)
		die("cannot lock a file in QPAIR_SIM_FABRIC: %m");
	return false;
}

void unclaim(enum space space, int place, uint32_t number)
{
	struct flock held = range(F_UNLCK, place, number, STRIDE);

	if (fabric.shared)
		fcntl(files[space], F_SETLK, &held);
}

static int holder_of(enum space space, struct flock wanted)
{
	return !fabric.shared || fcntl(files[space], F_GETLK, &wanted) || wanted.l_type == F_UNLCK ? NOBODY : wanted.l_len - 1;
}

/* Never this process. */
int claimant(enum space space, int place, uint32_t number)
{
	return place == NOWHERE ? NOBODY : holder_of(space, range(F_WRLCK, place, number, 1));
}

/* Of the locks in a range, the kernel names any one. */
static void visit_members(int first, int end, void (*visit)(int, const void *), const void *argument)
{
	int found = first < end ? holder_of(SPACE_MEMBERS, range(F_WRLCK, 0, first, (end - first) * STRIDE)) : NOBODY;

	if (found == NOBODY)
		return;
	visit(found, argument);
	visit_members(first, found, visit, argument);
	visit_members(found + 1, end, visit, argument);
}

void for_each_other_member(void (*visit)(int, const void *), const void *argument)
{
	visit_members(0, MAX_MEMBERS, visit, argument);
}

int claim_membership(void)
{
	static const char *const names[SPACES] = { "members", "qps", "ports", "listeners" };
	char name[32];

	for (unsigned i = 0; i < SPACES; i++) {
		snprintf(name, sizeof(name), "%s.%s", fabric.card, names[i]);
		files[i] = syscall(SYS_openat, fabric.directory, name, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
		if (files[i] < 0)
			refuse_setting("cannot make the file %s in QPAIR_SIM_FABRIC: %m", name);
	}
	for (member = 0; member < MAX_MEMBERS; member++)
		if (claim(SPACE_MEMBERS, 0, member))
			return member;
	refuse_setting("QPAIR_SIM_FABRIC already has %d processes, which is its limit", MAX_MEMBERS);
}

void claims_forget(void)
{
	for (unsigned i = 0; member != NOBODY && i < SPACES; i++)
		close_unseen(files[i]);
	member = NOBODY;
}
