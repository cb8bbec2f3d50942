/* Shows that the strict card notices each fault. A case lets libmlx5 make the queues, and then
 * writes an entry, its record and its doorbell by hand. Each runs in a process of its own. */
#include <infiniband/mlx5dv.h>
#include <pthread.h>
#include <qpair_sim.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig.h"

enum { WORDS = 8, HALF = 256, THREAD_DOMAINS = 8 };

static struct ibv_context *context;
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct mlx5dv_cq rings_of_cq;
static struct mlx5dv_qp rings;
static uint16_t posted;

static void set_up(void)
{
	struct ibv_pd *pd = open_domain();
	context = pd->context;
	struct ibv_td *td = ibv_alloc_td(context, &(struct ibv_td_init_attr){ 0 });
	CHECK(td && (pd = ibv_alloc_parent_domain(context, &(struct ibv_parent_domain_init_attr){ .pd = pd, .td = td })));
	CHECK((channel = ibv_create_comp_channel(context)) && (cq = ibv_create_cq(context, 3, NULL, channel, 0)));
	CHECK(qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 8, 1, 1, 1, 0 },
	}));
	make_ready(qp, qp->qp_num, 7);
	struct mlx5dv_obj both = { .qp = { qp, &rings }, .cq = { cq, &rings_of_cq } };
	CHECK(!mlx5dv_init_obj(&both, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ) && rings.bf.size == HALF);
}

/* An empty RDMA write. */
static uint64_t *write_entry(void)
{
	uint64_t *entry = (uint64_t *)rings.sq.buf + WORDS * posted;
	mlx5dv_set_ctrl_seg((void *)entry, posted++, MLX5_OPCODE_RDMA_WRITE, 0, qp->qp_num, MLX5_WQE_CTRL_CQ_UPDATE, 2, 0, 0);
	return entry;
}

static uint64_t *post(void)
{
	uint64_t *entry = write_entry();
	__atomic_store_n(&rings.dbrec[MLX5_SND_DBR], htobe32(posted), __ATOMIC_RELEASE);
	return entry;
}

static void store(unsigned offset, const uint64_t *words, unsigned count)
{
	for (unsigned i = 0; i < count; i++)
		((volatile uint64_t *)((uint8_t *)rings.bf.reg + offset))[i] = words[i];
}

static void write_arming_record(uint32_t sequence, uint32_t consumed)
{
	__atomic_store_n(&rings_of_cq.dbrec[1], htobe32(sequence << 28 | consumed), __ATOMIC_RELEASE);
}

static void ring_cq(uint32_t sequence, uint32_t consumed, uint32_t number)
{
	*(volatile uint64_t *)((uint8_t *)rings_of_cq.cq_uar + MLX5_CQ_DOORBELL) =
		htobe64((uint64_t)(sequence << 28 | consumed) << 32 | number);
}

static void arm(uint32_t sequence, uint32_t consumed)
{
	write_arming_record(sequence, consumed);
	ring_cq(sequence, consumed, rings_of_cq.cqn);
}

static void await_event(void)
{
	struct ibv_cq *which;
	void *unused;
	CHECK(!ibv_get_cq_event(channel, &which, &unused));
}

static void all_is_right(void)
{
	struct qpair_sim_doorbell log[4];

	CHECK(!qpair_sim_doorbells(log, 4));
	arm(0, 0);
	const uint64_t *first = post();
	store(0, first, 1);
	await_event();
	const uint64_t *second = post();
	store(HALF, second, WORDS);
	CHECK(qpair_sim_doorbells(log, 4) == 3);
	CHECK(log[0].page == 0 && log[0].offset == MLX5_CQ_DOORBELL && log[0].length == 8);
	CHECK(log[1].page == 8 && log[1].offset == 0x800 && log[1].length == 8 && !memcmp(log[1].bytes, first, 8));
	CHECK(log[2].offset == 0x900 && log[2].length == 64 && !memcmp(log[2].bytes, second, 64));
	for (int i = 1; i < THREAD_DOMAINS; i++)
		CHECK(ibv_alloc_td(context, &(struct ibv_td_init_attr){ 0 }));
	CHECK(!ibv_alloc_td(context, &(struct ibv_td_init_attr){ 0 }));
}

static void consumer_index_is_not_kept(void)
{
	struct ibv_async_event event;

	for (int i = 0; i < 5; i++)
		store(i % 2 * HALF, post(), 1);
	CHECK(!ibv_get_async_event(context, &event) && event.event_type == IBV_EVENT_CQ_ERR);
}

static void *ring_other_half(void *unused)
{
	store(HALF, post(), 1);
	return unused;
}

static void interrupt_copy(unsigned after)
{
	const uint64_t *entry = post();
	pthread_t other;

	store(0, entry, after);
	CHECK(!pthread_create(&other, NULL, ring_other_half, NULL) && !pthread_join(other, NULL));
	store(8 * after, entry + after, WORDS - after);
}

/* Stands for a thread that is held up inside ibv_get_cq_event, before libmlx5 has counted the event. */
static void *read_uncounted(void *unused)
{
	uint64_t event;
	CHECK(read(channel->fd, &event, sizeof(event)) == sizeof(event));
	return unused;
}

static void libmlx5_arms_while_an_earlier_event_is_uncounted(void)
{
	pthread_t other;

	CHECK(!ibv_req_notify_cq(cq, 0));
	store(0, post(), 1);
	CHECK(!pthread_create(&other, NULL, read_uncounted, NULL) && !pthread_join(other, NULL));
	CHECK(!ibv_req_notify_cq(cq, 0));
	store(HALF, post(), 1);
	if (!strcmp(getenv("QPAIR_SIM_EARLY_ARMING") ?: "", "counts"))
		await_event();
	CHECK(!ibv_req_notify_cq(cq, 0));
}

static void never_rung(void) { post(); pause(); }
static void destroyed_unrung(void) { post(); ibv_destroy_qp(qp); }
static void rung_before_record(void) { store(0, write_entry(), 1); }
static void rung_with_wrong_bytes(void) { store(0, &(uint64_t){ *post() ^ htobe64(1ull << 32) }, 1); }
static void rung_with_earlier_entry(void) { const uint64_t *first = post(); post(); store(0, first, 1); }
static void rung_in_halves(void) { *(volatile uint32_t *)rings.bf.reg = *post(); }
static void rung_next_door(void) { store(2 * HALF, post(), 1); }
static void copy_differs(void) { store(0, post(), WORDS - 1); store(56, &(uint64_t){ 1 }, 1); }
static void copy_is_short(void) { store(0, post(), 4); store(HALF, post(), 1); }
static void copy_repeats_half(void) { store(0, post(), WORDS); store(0, post(), WORDS); }
static void copy_follows_unrung(void) { post(); store(0, post(), WORDS); }
static void thread_enters_at_once(void) { interrupt_copy(1); }
static void thread_enters_midway(void) { interrupt_copy(4); }
static void stale_sequence(void) { arm(0, 0); store(0, post(), 1); await_event(); arm(0, 0); }
static void wrong_consumer_index(void) { arm(0, 1); }
static void wrong_cq_number(void) { write_arming_record(0, 0); ring_cq(0, 0, rings_of_cq.cqn + 1); }
static void armed_without_record(void) { ring_cq(0, 0, rings_of_cq.cqn); }
static void armed_without_doorbell(void) { write_arming_record(0, 0); pause(); }

#define CASE(run, message) { #run, run, message }
static const struct {
	const char *name;
	void (*run)(void);
	const char *message; /* NULL if the program may go on */
} cases[] = {
	CASE(all_is_right, NULL),
	CASE(consumer_index_is_not_kept, NULL),
	CASE(libmlx5_arms_while_an_earlier_event_is_uncounted, NULL),
	CASE(never_rung, "never rung"),
	CASE(destroyed_unrung, "never rung"),
	CASE(rung_before_record, "the record says 0"),
	CASE(rung_with_wrong_bytes, "not the first of entry 0"),
	CASE(rung_with_earlier_entry, "the record says 2"),
	CASE(rung_in_halves, "a store of 4 bytes"),
	CASE(rung_next_door, "wrong register"),
	CASE(copy_differs, "differs from the entry in the ring, in the word at byte 56"),
	CASE(copy_is_short, "stopped after 32"),
	CASE(copy_repeats_half, "the half that was written last"),
	CASE(copy_follows_unrung, "follows others"),
	CASE(thread_enters_at_once, "two threads"),
	CASE(thread_enters_midway, "two threads"),
	CASE(stale_sequence, "stale sequence number"),
	CASE(wrong_consumer_index, "consumer index 1"),
	CASE(wrong_cq_number, "does not have"),
	CASE(armed_without_record, "and its record"),
	CASE(armed_without_doorbell, "without the doorbell"),
};
enum { CASES = sizeof(cases) / sizeof(cases[0]) };

int main(void)
{
	pid_t children[CASES];
	FILE *outputs[CASES];

	setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 });
	for (int i = 0; i < CASES; i++) {
		CHECK(outputs[i] = tmpfile());
		if (!(children[i] = fork())) {
			dup2(fileno(outputs[i]), STDERR_FILENO);
			alarm(120);
			set_up();
			cases[i].run();
			_exit(0);
		}
	}
	for (int i = 0; i < CASES; i++) {
		char said[512] = "";
		int status;
		CHECK(waitpid(children[i], &status, 0) > 0 && pread(fileno(outputs[i]), said, sizeof(said) - 1, 0) >= 0);
		bool aborted = WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
		if (cases[i].message ? aborted && strstr(said, cases[i].message) : !status)
			continue;
		fprintf(stderr, "%s ended with status %#x, and said: %s\n", cases[i].name, status, said);
		return 1;
	}
	printf("%d cases of the strict card\n", CASES);
	return 0;
}
