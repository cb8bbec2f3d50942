/* What the self-tests of both cards share. `a` sends, and `b` receives. */
#ifndef SELFTEST_H
#define SELFTEST_H

#include <errno.h>
#include <poll.h>
#include <qpair_sim.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "rig.h"

enum { AREA = 8192, DEPTH = 8, SEND_ID = 1, RECV_ID = 2 };

static _Alignas(8) uint8_t source[AREA], sink[AREA];
static struct ibv_pd *pd;
static struct ibv_mr *source_mr, *sink_mr;
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct ibv_qp *a, *b;

static bool is_set(const char *variable, const char *value)
{
	return !strcmp(getenv(variable) ?: "", value);
}

/* Whether an open point is read in the other way than by default. */
static bool is_other(const char *variable, const char *value)
{
	return getenv(variable) ? is_set(variable, value) : is_set("QPAIR_SIM_READINGS", "other");
}

static bool stepped(void)
{
	return is_set("QPAIR_SIM_STEP", "1");
}

/* Needs QPAIR_SIM_DEVICES=2. */
static struct ibv_pd *open_other_domain(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	CHECK(devices && devices[0] && devices[1]);
	struct ibv_context *context = ibv_open_device(devices[devices[0] == pd->context->device]);
	CHECK(context);
	ibv_free_device_list(devices);
	return ibv_alloc_pd(context);
}

static void refill(void)
{
	for (int i = 0; i < AREA; i++)
		source[i] = rand();
	memset(sink, 0, AREA);
}

/* `length` bytes arrived at `offset`, and nothing after them changed. */
static void check_sink(size_t offset, size_t length)
{
	CHECK(!memcmp(sink + offset, source, length));
	for (size_t i = offset + length; i < AREA; i++)
		CHECK(!sink[i]);
}

static struct ibv_wc next_completion(struct ibv_cq *from)
{
	struct ibv_wc wc;
	for (time_t limit = time(NULL) + 10; ibv_poll_cq(from, 1, &wc) < 1;) {
		CHECK(time(NULL) < limit);
		if (stepped())
			qpair_sim_step();
	}
	return wc;
}

static struct ibv_wc expect(uint64_t id, enum ibv_wc_status status)
{
	struct ibv_wc wc = next_completion(cq);
	if (wc.status != status)
		fprintf(stderr, "\"%s\" instead of \"%s\"\n", ibv_wc_status_str(wc.status), ibv_wc_status_str(status));
	CHECK(wc.wr_id == id && wc.status == status);
	return wc;
}

static void settle(void)
{
	/* A step waits for the card's thread to end its pass, however busy the machine is. */
	qpair_sim_step();
}

static void expect_nothing(void)
{
	settle();
	CHECK(!ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 }));
}

static enum ibv_qp_state state_of(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;
	CHECK(!ibv_query_qp(qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }));
	return attr.qp_state;
}

/* Receives and sends are both split in two, at different places. */
static void post_recv(uint32_t length)
{
	struct ibv_sge list[] = {
		{ (uintptr_t)sink_mr->addr, 7, sink_mr->lkey }, { (uintptr_t)sink_mr->addr + 7, length - 7, sink_mr->lkey },
	};
	struct ibv_recv_wr wr = { .wr_id = RECV_ID, .sg_list = list, .num_sge = 2 }, *bad;
	CHECK(!(b->srq ? ibv_post_srq_recv(b->srq, &wr, &bad) : ibv_post_recv(b, &wr, &bad)));
}

static bool has_completion_event(void)
{
	struct ibv_cq *which;
	void *unused;
	settle();
	if (!poll(&(struct pollfd){ channel->fd, POLLIN, 0 }, 1, 0))
		return false;
	CHECK(!ibv_get_cq_event(channel, &which, &unused) && which == cq);
	ibv_ack_cq_events(cq, 1);
	return true;
}

/* `complete` must cause one completion of a send. */
static void arming(void (*complete)(void))
{
	for (int round = 0; round < 5; round++) {
		CHECK(!ibv_req_notify_cq(cq, 0) && !has_completion_event());
		complete();
		CHECK(has_completion_event());
		/* The entry has not been polled. */
		CHECK(!has_completion_event() && !has_completion_event() && !ibv_req_notify_cq(cq, 0));
		CHECK(has_completion_event() == is_other("QPAIR_SIM_ARMING", "any"));
		expect(SEND_ID, IBV_WC_SUCCESS);
	}
	/* On EFA the poll writes over the arming, which must count all the same. */
	CHECK(!ibv_req_notify_cq(cq, 0));
	complete();
	expect(SEND_ID, IBV_WC_SUCCESS);
	settle();
	CHECK(!ibv_req_notify_cq(cq, 0));
	complete();
	expect(SEND_ID, IBV_WC_SUCCESS);
	CHECK(has_completion_event() && has_completion_event() == is_other("QPAIR_SIM_EARLY_ARMING", "counts"));
}

/* Runs `action` in a child process. */
static bool faults(void (*action)(void))
{
	int status;
	pid_t child = fork();
	if (!child) {
		setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 });
		action();
		_exit(0);
	}
	CHECK(waitpid(child, &status, 0) == child);
	return WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV;
}

static void touch_sink(void)
{
	(void)*(volatile uint8_t *)sink_mr->addr;
}

/* Makes device memory the sink. `transfer` must move the first 8 bytes of the source to `offset` there. */
static void device_memory(void (*transfer)(void), size_t offset)
{
	struct ibv_mr *ordinary = sink_mr;
	void *memory = qpair_sim_device_memory(AREA);

	CHECK(memory && (sink_mr = ibv_reg_mr(pd, memory, AREA, IBV_ACCESS_LOCAL_WRITE)));
	CHECK(faults(touch_sink));
	refill();
	transfer();
	qpair_sim_device_copy(sink, memory, AREA);
	check_sink(offset, 8);
	CHECK(qpair_sim_device_free(memory) == EBUSY);
	CHECK(!ibv_dereg_mr(sink_mr) && !qpair_sim_device_free(memory));
	sink_mr = ordinary;
}

#endif
