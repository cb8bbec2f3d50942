/* Frames between two processes, over a Unix socket in the fabric's directory. Nothing here blocks,
 * so a process that is slow or stopped holds up only what was sent to it. */
#include <poll.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "../cm/cm.h"

enum { CONGESTED_BYTES = 32 << 20, FRAMES_PER_PASS = 256, FAREWELL_MS = 2000 };
enum { PREFIX_AT = offsetof(struct frame, kind), PREFIX = offsetof(struct frame, header) - PREFIX_AT };

struct link {
	int fd, member; /* NOBODY if the other side made the link */
	bool awaits_room;
	TAILQ_HEAD(frame_list, frame) outgoing;
	size_t sent, backlog;
	struct frame *incoming;
	size_t received;
	TAILQ_HEAD(exchange_list, exchange) exchanges; /* answers come in the order of the questions */
	LIST_ENTRY(link) list;
};

static LIST_HEAD(link_list, link) links;
static int self = NOBODY, listener, epoll;

/* What was promised to the other side cannot be taken back, so there is no way on. */
static void *checked(void *memory)
{
	if (!memory)
		die("the fabric is out of memory");
	return memory;
}

static size_t frame_size(const struct frame *frame)
{
	return PREFIX + frame->header_size + frame->data_size;
}

struct frame *frame_new(enum frame_kind kind, const void *header, size_t header_size, uint64_t data_size)
{
	size_t padded = roundup(header_size, sizeof(uint64_t));
	struct frame *frame = checked(malloc(sizeof(*frame) + padded + data_size));

	*frame = (struct frame){ .kind = kind, .header_size = padded, .data_size = data_size };
	memset(mempcpy(frame->header, header, header_size), 0, padded - header_size);
	return frame;
}

void frame_data(const struct frame *frame, struct pieces *data)
{
	pieces_of(data, frame->header + frame->header_size, frame->data_size);
}

struct frame *frame_of(enum frame_kind kind, const void *header, size_t header_size, const struct pieces *data)
{
	struct frame *frame = frame_new(kind, header, header_size, data ? data->length : 0);
	struct pieces room;

	frame_data(frame, &room);
	if (data)
		pieces_copy(&room, 0, data);
	return frame;
}

/* By way of the descriptor, because a socket's path may have only 107 bytes. */
static struct sockaddr_un address_of(int member)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };

	snprintf(address.sun_path, sizeof(address.sun_path), "/proc/thread-self/fd/%d/%s.%d", fabric.directory, fabric.card, member);
	return address;
}

static int new_socket(void)
{
	return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static int watch(int operation, int fd, struct link *link, uint32_t events)
{
	return epoll_ctl(epoll, operation, fd, &(struct epoll_event){ events, { link } });
}

static struct link *link_new(int fd, int member)
{
	struct link *link = checked(malloc(sizeof(*link)));

	*link = (struct link){ .fd = fd, .member = member };
	TAILQ_INIT(&link->outgoing);
	TAILQ_INIT(&link->exchanges);
	LIST_INSERT_HEAD(&links, link, list);
	if (watch(EPOLL_CTL_ADD, fd, link, EPOLLIN))
		die("cannot watch a socket of the fabric: %m");
	return link;
}

/* NULL if there is no such process. */
struct link *link_to(int member)
{
	struct link *link;

	if (member == NOBODY)
		return NULL;
	LIST_FOREACH(link, &links, list)
		if (link->member == member)
			return link;
	struct sockaddr_un address = address_of(member);
	int fd = new_socket();
	if (fd >= 0 && !connect(fd, (struct sockaddr *)&address, sizeof(address)))
		return link_new(fd, member);
	close_unseen(fd);
	return NULL;
}

bool link_is_congested(const struct link *link)
{
	return link->backlog > CONGESTED_BYTES;
}

static void retire_frame(struct link *link)
{
	struct frame *frame = TAILQ_FIRST(&link->outgoing);

	TAILQ_REMOVE(&link->outgoing, frame, queue);
	link->backlog -= frame_size(frame);
	link->sent = 0;
	free(frame);
}

/* If the other side has gone, the frames are lost. Reading then finds that out. */
static void flush(struct link *link)
{
	for (const struct frame *frame; (frame = TAILQ_FIRST(&link->outgoing));) {
		ssize_t sent = send(link->fd, (const uint8_t *)frame + PREFIX_AT + link->sent, frame_size(frame) - link->sent, MSG_NOSIGNAL);
		if (sent < 0 && errno != EPIPE && errno != ECONNRESET)
			break;
		if (sent < 0 || (link->sent += sent) == frame_size(frame))
			retire_frame(link);
	}
	if (link->awaits_room != !!link->backlog)
		watch(EPOLL_CTL_MOD, link->fd, link, link->backlog ? EPOLLIN | EPOLLOUT : EPOLLIN);
	link->awaits_room = link->backlog;
}

void link_send(struct link *link, struct frame *frame)
{
	TAILQ_INSERT_TAIL(&link->outgoing, frame, queue);
	link->backlog += frame_size(frame);
	if (!link->awaits_room)
		flush(link);
}

struct exchange *link_ask(struct link *link, struct frame *question)
{
	struct exchange *exchange = checked(calloc(1, sizeof(*exchange)));

	TAILQ_INSERT_TAIL(&link->exchanges, exchange, queue);
	link_send(link, question);
	return exchange;
}

void exchange_drop(struct exchange **exchange)
{
	if (*exchange && (*exchange)->over) {
		free((*exchange)->answer);
		free(*exchange);
	} else if (*exchange) {
		(*exchange)->abandoned = true;
	}
	*exchange = NULL;
}

static void end_exchange(struct link *link, struct frame *answer)
{
	struct exchange *exchange = TAILQ_FIRST(&link->exchanges);

	TAILQ_REMOVE(&link->exchanges, exchange, queue);
	exchange->answer = answer;
	exchange->over = true;
	if (exchange->abandoned)
		exchange_drop(&exchange);
}

static void link_close(struct link *link)
{
	while (!TAILQ_EMPTY(&link->exchanges))
		end_exchange(link, NULL);
	while (!TAILQ_EMPTY(&link->outgoing))
		retire_frame(link);
	cm_lose_link(link);
	/* A child that has not yet run its program may still have the socket open. */
	watch(EPOLL_CTL_DEL, link->fd, link, 0);
	close_unseen(link->fd);
	LIST_REMOVE(link, list);
	free(link->incoming);
	free(link);
}

static void dispatch(struct link *link, struct frame *frame)
{
	if (frame->kind == FRAME_ANSWER) {
		end_exchange(link, frame);
		return;
	}
	if (frame->kind == FRAME_CM) {
		cm_receive(link, frame);
	} else {
		struct frame *answer = model->receive(frame);
		if (frame->kind == FRAME_QUESTION)
			link_send(link, answer);
		else
			free(answer);
	}
	free(frame);
}

/* Returns the number of whole frames that it read. */
static unsigned receive(struct link *link)
{
	unsigned count = 0;

	while (count < FRAMES_PER_PASS) {
		link->incoming = link->incoming ?: checked(malloc(sizeof(struct frame)));
		size_t wanted = link->received < PREFIX ? PREFIX : frame_size(link->incoming);
		ssize_t got = recv(link->fd, (uint8_t *)link->incoming + PREFIX_AT + link->received, wanted - link->received, 0);
		if (got < 0 && errno == EAGAIN)
			break;
		if (got <= 0) {
			link_close(link);
			return count + 1;
		}
		if ((link->received += got) == PREFIX) {
			link->incoming = checked(realloc(link->incoming, PREFIX_AT + frame_size(link->incoming)));
		} else if (link->received == wanted) {
			dispatch(link, link->incoming);
			link->incoming = NULL;
			link->received = 0;
			count++;
		}
	}
	return count;
}

/* Returns 0 only if nothing happened. */
unsigned links_run(void)
{
	struct epoll_event events[64];
	unsigned frames = 0;
	int fd;

	for (int i = 0, count = self == NOBODY ? 0 : epoll_wait(epoll, events, COUNT(events), 0); i < count; i++) {
		struct link *link = events[i].data.ptr;
		while (!link && (fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0)
			frames += receive(link_new(fd, NOBODY));
		if (link) {
			flush(link);
			frames += receive(link);
		}
	}
	return frames;
}

/* Readable when there is something to run, or -1. */
int links_descriptor(void)
{
	return self == NOBODY ? -1 : epoll;
}

void links_start(void)
{
	if (!fabric.shared || self != NOBODY)
		return;
	self = claim_membership();
	struct sockaddr_un address = address_of(self);
	unlink(address.sun_path); /* a process that was killed leaves its socket */
	listener = new_socket();
	epoll = epoll_create1(EPOLL_CLOEXEC);
	if (listener < 0 || epoll < 0 || bind(listener, (struct sockaddr *)&address, sizeof(address)) ||
	    listen(listener, MAX_MEMBERS) || watch(EPOLL_CTL_ADD, listener, NULL, EPOLLIN))
		refuse_setting("cannot make a Unix socket in QPAIR_SIM_FABRIC: %m");
}

/* A datagram whose send has completed must arrive, also if the process ends at once. */
void links_finish(void)
{
	struct link *link;

	if (self == NOBODY)
		return;
	LIST_FOREACH(link, &links, list)
		while (link->backlog && poll(&(struct pollfd){ .fd = link->fd, .events = POLLOUT }, 1, FAREWELL_MS) > 0)
			flush(link);
	struct sockaddr_un address = address_of(self);
	unlink(address.sun_path);
}

void links_forget(void)
{
	struct link *link;

	if (self == NOBODY)
		return;
	LIST_FOREACH(link, &links, list)
		close_unseen(link->fd);
	LIST_INIT(&links);
	close_unseen(listener);
	close_unseen(epoll);
	self = NOBODY;
}
