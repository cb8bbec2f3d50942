/* Catching stores to a read-only page. The handler decodes the instruction and steps over it, so
 * the page is never writable and no other thread's store slips through. */
#include <signal.h>
#include <ucontext.h>

#include "sim.h"

#ifdef __x86_64__

enum { REX_W = 8, REX_R = 4, PAGE_FAULT_WRITE = 2 };

static store_handler *handler;
static struct sigaction previous;

/* The length of a memory operand: its ModRM byte, and what that calls for. */
static unsigned operand_length(const uint8_t *at)
{
	unsigned mode = at[0] >> 6;
	bool has_sib = (at[0] & 7) == 4;
	unsigned base = at[has_sib] & 7;

	return 1 + has_sib + (mode == 1 ? 1 : mode == 2 || base == 5 ? 4 : 0);
}

/* Knows the stores from integer and SSE registers. Returns the instruction's length, or 0. */
static unsigned decode(const mcontext_t *cpu, struct store *store)
{
	static const uint8_t places[] = {
		REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
		REG_R8, REG_R9, REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
	};
	const uint8_t *start = pointer(cpu->gregs[REG_RIP]), *at = start;
	uint8_t prefix = *at == 0x66 || *at == 0xf2 || *at == 0xf3 ? *at++ : 0;
	uint8_t rex = *at >> 4 == 4 ? *at++ : 0;
	uint32_t opcode = *at++;

	while (opcode == 0x0f || opcode == 0x0f38)
		opcode = opcode << 8 | *at++;
	unsigned source = (*at >> 3 & 7) | (rex & REX_R ? 8 : 0);
	uint64_t word = cpu->gregs[places[source]];
	const void *value = &word;
	int32_t immediate;

	at += operand_length(at);
	store->length = rex & REX_W ? 8 : prefix ? 2 : 4;
	switch (opcode) {
	case 0x89: /* mov */
	case 0x0fc3: /* movnti */
		break;
	case 0xc7: /* mov of a constant */
		memcpy(&immediate, at, sizeof(immediate));
		word = (int64_t)immediate;
		at += MIN(store->length, sizeof(immediate));
		break;
	case 0x0f38f1: /* movbe */
		word = __builtin_bswap64(word) >> (64 - 8 * store->length);
		break;
	case 0x0f13: /* movlps */
	case 0x0fd6: /* movq */
		value = &cpu->fpregs->_xmm[source];
		store->length = 8;
		break;
	case 0x0f11: /* movups, or by its prefix movsd or movss */
	case 0x0f29: /* movaps */
	case 0x0f2b: /* movntps */
	case 0x0f7f: /* movdqa and movdqu */
	case 0x0fe7: /* movntdq */
		value = &cpu->fpregs->_xmm[source];
		store->length = opcode != 0x0f11 || prefix < 0xf2 ? 16 : prefix == 0xf2 ? 8 : 4;
		break;
	default:
		store->length = 0;
		return 0;
	}
	memcpy(store->bytes, value, store->length);
	return at - start;
}

static void on_fault(int signal, siginfo_t *info, void *context)
{
	mcontext_t *cpu = &((ucontext_t *)context)->uc_mcontext;
	struct store store = { .at = info->si_addr };
	int saved_errno = errno;

	if (info->si_code == SEGV_ACCERR && cpu->gregs[REG_ERR] & PAGE_FAULT_WRITE) {
		unsigned length = decode(cpu, &store);
		if (handler(&store)) {
			cpu->gregs[REG_RIP] += length;
			errno = saved_errno;
			return;
		}
	}
	/* A real fault. The instruction runs again, and meets the program's own handler. */
	sigaction(signal, &previous, NULL);
}

void trap_stores(store_handler *to)
{
	struct sigaction action = { .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO };

	if (handler)
		return;
	handler = to;
	sigfillset(&action.sa_mask);
	sigaction(SIGSEGV, &action, &previous);
}

#else

void trap_stores(store_handler *to)
{
	(void)to;
	die("QPAIR_SIM_DOORBELLS=strict needs an x86-64 processor");
}

#endif
