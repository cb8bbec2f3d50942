/* rdma_cm between two processes, in what rdma-core's tools do not try. The far one listens.
 * It also runs on rxe, so that the kernel judges what is expected here. */
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>

#include "pair.h"

enum { PORT = 7471, NO_SERVICE = 8, STALE = 10, CONSUMER = 28 };

static const char *near_ip = "127.0.0.1", *far_ip = "127.0.2.1";
static struct rdma_event_channel *channel;
static struct rdma_cm_id *listener;

static struct sockaddr *address(const char *ip)
{
	static struct sockaddr_in in;

	in = (struct sockaddr_in){ AF_INET, htons(PORT), { inet_addr(ip) }, { 0 } };
	return (struct sockaddr *)&in;
}

static struct rdma_cm_id *new_id(void)
{
	struct rdma_cm_id *id;

	CHECK((channel = channel ?: rdma_create_event_channel()) && !rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	return id;
}

/* Its private data lasts until the next event. */
static struct rdma_cm_event expect(enum rdma_cm_event_type type, int status)
{
	static uint8_t private_data[UINT8_MAX];
	struct rdma_cm_event *event;

	CHECK(!rdma_get_cm_event(channel, &event));
	struct rdma_cm_event copy = *event;
	if (copy.event != type || copy.status != status)
		fprintf(stderr, "%s with %d instead of %s\n", rdma_event_str(copy.event), copy.status, rdma_event_str(type));
	CHECK(copy.event == type && copy.status == status);
	if (copy.param.conn.private_data_len)
		copy.param.conn.private_data = memcpy(private_data, copy.param.conn.private_data, copy.param.conn.private_data_len);
	CHECK(!rdma_ack_cm_event(event));
	return copy;
}

static void listen_far(void)
{
	if (is_far)
		CHECK(!rdma_bind_addr(listener = new_id(), address("0.0.0.0")) && !rdma_listen(listener, 0));
	meet();
}

static struct rdma_cm_id *routed(void)
{
	struct rdma_cm_id *id = new_id();

	CHECK(!rdma_resolve_addr(id, NULL, address(far_ip), 1000));
	expect(RDMA_CM_EVENT_ADDR_RESOLVED, 0);
	CHECK(!rdma_resolve_route(id, 1000));
	expect(RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
	return id;
}

static struct rdma_cm_id *request(void)
{
	struct rdma_cm_id *id = routed();
	struct rdma_conn_param param = { "hello", 5, .responder_resources = 1, .initiator_depth = 2, .qp_num = 1000 };

	CHECK(!rdma_connect(id, &param));
	return id;
}

static struct rdma_cm_id *establish(void)
{
	listen_far();
	if (!is_far) {
		struct rdma_cm_id *id = request();
		struct rdma_conn_param reply = expect(RDMA_CM_EVENT_CONNECT_RESPONSE, 0).param.conn;
		CHECK(reply.qp_num == 2000 && reply.private_data_len == 196 && !rdma_establish(id));
		return id;
	}
	struct rdma_cm_event event = expect(RDMA_CM_EVENT_CONNECT_REQUEST, 0);
	struct rdma_conn_param asked = event.param.conn;
	CHECK(event.listen_id == listener && asked.private_data_len == 56 && !strcmp(asked.private_data, "hello"));
	CHECK(asked.qp_num == 1000 && asked.responder_resources == 2 && asked.initiator_depth == 1);
	CHECK(((struct sockaddr_in *)rdma_get_peer_addr(event.id))->sin_addr.s_addr == inet_addr(near_ip));
	CHECK(!rdma_accept(event.id, &(struct rdma_conn_param){ .qp_num = 2000 }));
	expect(RDMA_CM_EVENT_ESTABLISHED, 0);
	return event.id;
}

static void both_sides_disconnect(void)
{
	struct rdma_cm_id *id = establish();

	CHECK(is_far || !rdma_disconnect(id));
	expect(RDMA_CM_EVENT_DISCONNECTED, 0);
	CHECK(!rdma_disconnect(id));
	expect(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0);
}

static void a_killed_peer_disconnects_and_stops_listening(void)
{
	establish();
	lose_far();
	expect(RDMA_CM_EVENT_DISCONNECTED, 0);
	request();
	expect(RDMA_CM_EVENT_REJECTED, NO_SERVICE);
}

static void a_killed_listener_rejects(void)
{
	listen_far();
	if (is_far)
		expect(RDMA_CM_EVENT_CONNECT_REQUEST, 0);
	else
		request();
	lose_far();
	expect(RDMA_CM_EVENT_REJECTED, CONSUMER);
}

static void a_rejection_outlives_its_sender(void)
{
	listen_far();
	if (is_far) {
		CHECK(!rdma_reject(expect(RDMA_CM_EVENT_CONNECT_REQUEST, 0).id, "no", 2));
		return;
	}
	CHECK(rdma_connect(routed(), &(struct rdma_conn_param){ .private_data = (char[57]){ 0 }, 57 }) && errno == EINVAL);
	request();
	CHECK(!strcmp(expect(RDMA_CM_EVENT_REJECTED, CONSUMER).param.conn.private_data, "no"));
}

static void a_number_in_use_is_stale(void)
{
	establish();
	meet();
	if (!is_far) {
		request();
		expect(RDMA_CM_EVENT_REJECTED, STALE);
		expect(RDMA_CM_EVENT_DISCONNECTED, 0);
	}
	meet();
}

static void a_port_has_one_owner(void)
{
	listen_far();
	CHECK(rdma_bind_addr(new_id(), address(near_ip)) && errno == EADDRNOTAVAIL);
	CHECK(rdma_bind_addr(new_id(), address("192.0.2.99")) && errno == EADDRNOTAVAIL);
	meet();
	CHECK(!is_far || !rdma_destroy_id(listener));
	meet();
	CHECK(is_far || !rdma_bind_addr(new_id(), address(near_ip)));
	meet();
	CHECK(rdma_bind_addr(new_id(), address(near_ip)) && errno == EADDRINUSE);
	CHECK(rdma_bind_addr(new_id(), address("0.0.0.0")) && errno == EADDRNOTAVAIL);
	meet();
}

static void a_request_comes_again_after_a_cut(void)
{
	listen_far();
	if (is_far) {
		CHECK(!rdma_reject(expect(RDMA_CM_EVENT_CONNECT_REQUEST, 0).id, NULL, 0));
		return;
	}
	struct rdma_cm_id *id = routed();
	set_cut(true);
	CHECK(!rdma_connect(id, &(struct rdma_conn_param){ .qp_num = 1000 }));
	CHECK(!rdma_resolve_addr(new_id(), NULL, address(far_ip), 10));
	expect(RDMA_CM_EVENT_ADDR_ERROR, -ETIMEDOUT);
	set_cut(false);
	expect(RDMA_CM_EVENT_REJECTED, CONSUMER);
}

int main(void)
{
	bool on_rxe = getenv("QPAIR_GUEST");

	if (on_rxe)
		near_ip = far_ip = "192.0.2.1";
	RUN_PAIR(both_sides_disconnect, "2");
	RUN_PAIR(a_killed_peer_disconnects_and_stops_listening, "2");
	RUN_PAIR(a_killed_listener_rejects, "2");
	RUN_PAIR(a_rejection_outlives_its_sender, "2");
	RUN_PAIR(a_number_in_use_is_stale, "2");
	RUN_PAIR(a_port_has_one_owner, "0");
	if (!on_rxe)
		RUN_PAIR(a_request_comes_again_after_a_cut, "2");
	return 0;
}
