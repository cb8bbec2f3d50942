/* The layer that stands in for the kernel's rdma_ucm, rdma_cm and ib_cm. */
#ifndef CM_H
#define CM_H

#include <infiniband/sa.h>
#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include "../fabric/fabric.h"

/* The kernel's numbers. librdmacm's header has them too, but cannot be included with the kernel's. */
enum cm_event {
	EVENT_ADDR_RESOLVED,
	EVENT_ADDR_ERROR,
	EVENT_ROUTE_RESOLVED,
	EVENT_ROUTE_ERROR,
	EVENT_CONNECT_REQUEST,
	EVENT_CONNECT_RESPONSE,
	EVENT_UNREACHABLE = 7,
	EVENT_REJECTED,
	EVENT_ESTABLISHED,
	EVENT_DISCONNECTED,
	EVENT_MULTICAST_JOIN = 12,
	EVENT_TIMEWAIT_EXIT = 15,
};
enum { REJECT_TIMEOUT = 4, REJECT_NO_SERVICE = 8, REJECT_STALE = 10, REJECT_CONSUMER = 28, REJECT_ECE = 35 };
enum { UDP_QKEY = 0x01234567 };

/* rdma_cm's states, and after them those of ib_cm. A lookup for UD passes through the first two of those. */
enum cm_state {
	IDLE,
	BOUND,
	LISTENING,
	RESOLVING,
	ADDR_RESOLVED,
	ROUTE_RESOLVED,
	REQ_SENT,
	REQ_RECEIVED,
	REP_SENT,
	REP_RECEIVED,
	ESTABLISHED,
	DREQ_SENT,
	DREQ_RECEIVED,
	TIMEWAIT,
	OVER,
};

union cm_address {
	struct sockaddr_in v4; /* whose family and port are those of either */
	struct sockaddr_in6 v6;
};

enum cm_message_type { REQ, REP, RTU, REJ, DREQ, DREP };
struct cm_message {
	uint32_t type, from, to; /* `to` is 0 until the other side has answered */
	int32_t from_place, to_place;
	uint32_t port_space, qp_type, psn, reason, ack_timeout;
	union cm_address source, destination;
	struct ibv_path_record path;
	struct rdma_ucm_conn_param conn;
};

struct cm_id {
	uint32_t handle;
	uint64_t uid; /* 0 until a request is accepted, and such an identifier gets no events */
	struct file *file;
	struct deliveries delivered;
	enum cm_state state;
	uint32_t port_space, qp_type;

	union cm_address source, destination;
	const struct port *port;
	int peer_place;
	unsigned slots; /* the addresses on which it holds its port */
	bool reuses_address, ipv6_only, has_path, has_ack_timeout;
	uint8_t tos, ack_timeout;
	struct ibv_path_record path;

	unsigned backlog;
	struct cm_id *listener; /* until the program has read the request */

	struct link *link; /* NULL for a peer in this process, or one that has gone */
	uint32_t peer, peer_qp, psn, peer_psn;
	uint8_t responder_depth, initiator_depth, retry_count, rnr_retry_count, path_timeout;
	struct cm_message latest; /* which is sent again until it is answered */
	unsigned retries;
	uint64_t deadline;

	LIST_HEAD(membership_list, membership) memberships;
	LIST_ENTRY(cm_id) list;
};
extern LIST_HEAD(cm_id_list, cm_id) cm_ids;

/* What the rest of the simulator calls. */
int cm_open(void);
int cm_command(struct file *file, const void *bytes, size_t size);
void cm_close(struct file *file);
void cm_run(void);
void cm_receive(struct link *link, const struct frame *frame);
void cm_lose_link(const struct link *link);
void cm_forget(void);

/* identifiers.c */
uint32_t cm_new_handle(void);
struct cm_id *cm_id_new(struct file *file, uint32_t port_space, uint32_t qp_type);
struct cm_id *cm_id_find(uint32_t handle);
void cm_id_destroy(struct cm_id *id);
void cm_report(struct cm_id *id, enum cm_event event, int status, const struct rdma_ucm_conn_param *conn);

/* addresses.c. The functions that stand for a command return 0 or an errno, here and below. */
unsigned address_size(const union cm_address *address);
void address_to_gid(const union cm_address *address, uint8_t *gid);
int cm_bind(struct cm_id *id, const union cm_address *address);
void cm_unbind(struct cm_id *id);
int cm_listen(struct cm_id *id, unsigned backlog);
struct cm_id *cm_listener_for(const struct cm_message *request);
int cm_listening_member(const struct cm_message *request);
int cm_resolve_address(struct cm_id *id, const union cm_address *source, const union cm_address *destination,
		       uint32_t timeout_ms);

/* paths.c */
void cm_gids(const struct cm_id *id, uint8_t *source, uint8_t *destination);
int cm_resolve_route(struct cm_id *id);
int cm_set_path(struct cm_id *id, const struct ibv_path_record *path);
struct ibv_path_record path_reversed(struct ibv_path_record path);
uint8_t path_ack_timeout(const struct ibv_path_record *path);
struct ib_uverbs_ah_attr path_to_ah(const struct cm_id *id, const struct ibv_path_record *path);
int cm_qp_attributes(const struct cm_id *id, uint32_t state, struct ib_uverbs_qp_attr *attr);

/* connections.c */
int cm_connect(struct cm_id *id, const struct rdma_ucm_conn_param *conn);
int cm_accept(struct cm_id *id, const struct rdma_ucm_conn_param *conn);
int cm_reject(struct cm_id *id, uint32_t reason, const void *data, size_t length);
int cm_establish(struct cm_id *id);
int cm_disconnect(struct cm_id *id);
void cm_abandon(struct cm_id *id);
void cm_deliver(void);
void cm_forget_messages(void);

/* multicast.c */
int cm_join(struct cm_id *id, const struct rdma_ucm_join_mcast *request, uint32_t *handle);
int cm_leave(const struct file *file, uint32_t handle, uint32_t *events_reported);
void cm_leave_all(struct cm_id *id);
void cm_move_memberships(struct cm_id *id, struct file *to);
void cm_count_join(uint32_t handle);

#endif
