/* The ports, and how the cards of several processes reach each other. */
#ifndef FABRIC_H
#define FABRIC_H

#include "../sim.h"

/* ports.c: each device has one port. A place names a port of any host. */
enum { MAX_HOSTS = 256, NOWHERE = -1 };
struct gid {
	uint8_t raw[16];
	bool present, v2;
};
struct port {
	unsigned index; /* of the device */
	int place;
	uint64_t guid;
	struct gid gids[MAX_GIDS];
};
struct fabric {
	const char *card;
	bool roce, infiniband;
	uint8_t mtu; /* enum ibv_mtu */
	unsigned port_count, gid_count, pkey_count, host;
	struct port ports[MAX_DEVICES];
	bool shared;
	int directory; /* if it is shared */
};
extern struct fabric fabric;
void fabric_load(void);
void fabric_forget(void);
bool describe_address(const char *path, char *text, size_t size);
bool gid_is_ipv4(const uint8_t *gid);
bool gid_is_multicast(const uint8_t *gid);
void gid_at(int place, bool ipv4, uint8_t *gid);
uint16_t lid_at(int place);
int place_of_address(const uint8_t *gid);
int place_of_gid(const uint8_t *gid);
int place_of_path(const struct ib_uverbs_qp_dest *path);
const struct port *port_at(int place);
bool place_is_cut(int place);
bool is_cut_between(int from, int to);
bool port_is_reached(const struct port *port, const struct ib_uverbs_qp_dest *path);
int port_resolve(const struct port *port, struct ib_uverbs_qp_dest *path);

/* claims.c: which process has a number. Each process on a shared fabric is a member of it. */
enum space { SPACE_MEMBERS, SPACE_QPS, SPACE_CM_PORTS, SPACE_LISTENERS, SPACES };
enum { MAX_MEMBERS = 4095, NOBODY = -1 };
int claim_membership(void);
bool claim(enum space space, int place, uint32_t number);
void unclaim(enum space space, int place, uint32_t number);
int claimant(enum space space, int place, uint32_t number);
void for_each_other_member(void (*visit)(int member, const void *argument), const void *argument);
void claims_forget(void);

/* links.c */
enum frame_kind { FRAME_NOTICE, FRAME_QUESTION, FRAME_ANSWER, FRAME_CM };
struct frame {
	TAILQ_ENTRY(frame) queue;
	/* What travels: these, the header, and the data. */
	uint32_t kind, header_size;
	uint64_t data_size;
	uint8_t header[];
};
struct link;
/* A question, whose answer comes on a later pass. It has none if the other process has gone. */
struct exchange {
	bool over, abandoned;
	struct frame *answer;
	TAILQ_ENTRY(exchange) queue;
};
struct frame *frame_new(enum frame_kind kind, const void *header, size_t header_size, uint64_t data_size);
struct frame *frame_of(enum frame_kind kind, const void *header, size_t header_size, const struct pieces *data);
void frame_data(const struct frame *frame, struct pieces *data);
struct link *link_to(int member);
bool link_is_congested(const struct link *link);
void link_send(struct link *link, struct frame *frame);
struct exchange *link_ask(struct link *link, struct frame *question);
void exchange_drop(struct exchange **exchange);
void links_start(void);
unsigned links_run(void);
int links_descriptor(void);
void links_finish(void);
void links_forget(void);

#endif
