/* IP addresses and ports: binding, listening, and finding the device for a destination. */
#include <unistd.h>

#include "cm.h"

enum { FIRST_EPHEMERAL = 32768, EPHEMERALS = 28232, FIRST_UNPRIVILEGED = 1024, MAX_BACKLOG = 1024, LOOPBACK_NET = 127 };

/* A slot is one address of this host: each device has one of IPv4 and one of IPv6. */
enum { SLOTS = 2 * MAX_DEVICES, IPV4_SLOTS = 0x5, IPV6_SLOTS = 0xa };

static bool is_ipv6(const union cm_address *address)
{
	return address->v4.sin_family == AF_INET6;
}

unsigned address_size(const union cm_address *address)
{
	return is_ipv6(address) ? sizeof(address->v6) : address->v4.sin_family == AF_INET ? sizeof(address->v4) : 0;
}

void address_to_gid(const union cm_address *address, uint8_t *gid)
{
	if (is_ipv6(address)) {
		memcpy(gid, &address->v6.sin6_addr, sizeof(struct in6_addr));
		return;
	}
	memcpy(gid, (uint8_t[12]){ [10] = 0xff, 0xff }, 12);
	memcpy(gid + 12, &address->v4.sin_addr, sizeof(struct in_addr));
}

static int place_of(const union cm_address *address)
{
	uint8_t gid[16];

	address_to_gid(address, gid);
	return is_ipv6(address) == gid_is_ipv4(gid) ? NOWHERE : place_of_address(gid);
}

static bool is_wildcard(const union cm_address *address)
{
	return is_ipv6(address) ? IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr) : !address->v4.sin_addr.s_addr;
}

static bool is_loopback(const union cm_address *address)
{
	return is_ipv6(address) ? IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr) :
				  ntohl(address->v4.sin_addr.s_addr) >> 24 == LOOPBACK_NET;
}

static bool is_link_local(const union cm_address *address)
{
	return is_ipv6(address) && IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr);
}

static unsigned slot_of(int place, const union cm_address *address)
{
	return place % MAX_DEVICES * 2 + is_ipv6(address);
}

static int place_of_slot(unsigned slot)
{
	return fabric.host * MAX_DEVICES + slot / 2;
}

static uint32_t claim_number(uint32_t port_space, uint16_t port, unsigned slot)
{
	return (port_space & 0x1f) << 17 | slot % 2 << 16 | port;
}

static void unclaim_slots(enum space space, const struct cm_id *id, unsigned slots)
{
	for (unsigned slot = 0; slot < SLOTS; slot++)
		if (slots >> slot & 1)
			unclaim(space, place_of_slot(slot), claim_number(id->port_space, id->source.v4.sin_port, slot));
}

/* All of them, or none. */
static bool claim_slots(enum space space, const struct cm_id *id, unsigned slots)
{
	for (unsigned slot = 0; slot < SLOTS; slot++) {
		uint32_t number = claim_number(id->port_space, id->source.v4.sin_port, slot);
		if (slots >> slot & 1 && !claim(space, place_of_slot(slot), number)) {
			unclaim_slots(space, id, slots & ((1u << slot) - 1));
			return false;
		}
	}
	return true;
}

/* The slots on which others in this process hold the same port, or only those who will not share it. */
static unsigned slots_of_others(const struct cm_id *id, bool only_unshared)
{
	const struct cm_id *other;
	unsigned slots = 0;

	LIST_FOREACH(other, &cm_ids, list)
		if (other != id && other->port_space == id->port_space && other->source.v4.sin_port == id->source.v4.sin_port &&
		    !(only_unshared && other->reuses_address))
			slots |= other->slots;
	return slots;
}

static bool take_port(struct cm_id *id, unsigned slots, bool may_share)
{
	if (slots & slots_of_others(id, may_share) || !claim_slots(SPACE_CM_PORTS, id, slots & ~slots_of_others(id, false)))
		return false;
	id->slots = slots;
	return true;
}

/* The kernel says that an address is in use only if neither side has the wildcard, which also holds
 * the other device's slot. */
static int conflict(const struct cm_id *id, unsigned slots)
{
	unsigned twin = __builtin_ctz(slots) ^ 2;
	int holder = claimant(SPACE_CM_PORTS, place_of_slot(twin), claim_number(id->port_space, id->source.v4.sin_port, twin));

	return (slots | slots_of_others(id, false)) >> twin & 1 || holder != NOBODY ? EADDRNOTAVAIL : EADDRINUSE;
}

static int choose_port(struct cm_id *id, unsigned slots)
{
	uint16_t wanted = ntohs(id->source.v4.sin_port);
	uint32_t start = random_bits() % EPHEMERALS;

	if (wanted && wanted < FIRST_UNPRIVILEGED && geteuid())
		return EACCES;
	if (wanted)
		return take_port(id, slots, id->reuses_address) ? 0 : conflict(id, slots);
	for (unsigned i = 0; i < EPHEMERALS; i++) {
		id->source.v4.sin_port = htons(FIRST_EPHEMERAL + (start + i) % EPHEMERALS);
		if (take_port(id, slots, false))
			return 0;
	}
	return EADDRNOTAVAIL;
}

/* To the kernel a loopback address is like the wildcard. Here that holds for those that no card has. */
int cm_bind(struct cm_id *id, const union cm_address *address)
{
	const struct port *port = port_at(place_of(address));
	unsigned slots = !is_ipv6(address) ? IPV4_SLOTS : id->ipv6_only ? IPV6_SLOTS : IPV4_SLOTS | IPV6_SLOTS;

	if (!address_size(address))
		return EAFNOSUPPORT;
	if (id->state != IDLE || (is_link_local(address) && !address->v6.sin6_scope_id))
		return EINVAL;
	if (!port && !is_wildcard(address) && !is_loopback(address))
		return EADDRNOTAVAIL;
	memcpy(&id->source, address, address_size(address));
	int code = choose_port(id, port ? 1u << slot_of(port->place, address) : slots);
	if (code)
		return code;
	id->port = port;
	id->state = BOUND;
	return 0;
}

void cm_unbind(struct cm_id *id)
{
	if (id->state == LISTENING)
		unclaim_slots(SPACE_LISTENERS, id, id->slots);
	if (id->slots)
		unclaim_slots(SPACE_CM_PORTS, id, id->slots & ~slots_of_others(id, false));
}

int cm_listen(struct cm_id *id, unsigned backlog)
{
	int code = id->state == IDLE ? cm_bind(id, &(union cm_address){ .v4.sin_family = AF_INET }) : 0;

	if (code || id->state != BOUND)
		return code ?: EINVAL;
	if (id->slots & slots_of_others(id, false) || !claim_slots(SPACE_LISTENERS, id, id->slots))
		return conflict(id, id->slots);
	id->reuses_address = false;
	id->backlog = backlog && backlog < MAX_BACKLOG ? backlog : MAX_BACKLOG;
	id->state = LISTENING;
	return 0;
}

struct cm_id *cm_listener_for(const struct cm_message *request)
{
	struct cm_id *id;

	if (!port_at(request->to_place))
		return NULL;
	LIST_FOREACH(id, &cm_ids, list)
		if (id->state == LISTENING && id->port_space == request->port_space &&
		    id->source.v4.sin_port == request->destination.v4.sin_port &&
		    id->slots >> slot_of(request->to_place, &request->destination) & 1)
			break;
	return id;
}

int cm_listening_member(const struct cm_message *request)
{
	unsigned slot = slot_of(request->to_place, &request->destination);
	return claimant(SPACE_LISTENERS, request->to_place, claim_number(request->port_space, request->destination.v4.sin_port, slot));
}

static void set_address(union cm_address *address, int place)
{
	uint8_t gid[16];

	gid_at(place, !is_ipv6(address), gid);
	if (is_ipv6(address))
		memcpy(&address->v6.sin6_addr, gid, sizeof(gid));
	else
		memcpy(&address->v4.sin_addr, gid + 12, sizeof(struct in_addr));
}

int cm_resolve_address(struct cm_id *id, const union cm_address *source, const union cm_address *destination,
		       uint32_t timeout_ms)
{
	union cm_address any = { .v4.sin_family = destination->v4.sin_family };
	bool to_itself = is_wildcard(destination) || (is_ipv6(destination) && is_loopback(destination));
	int code = id->state == IDLE ? cm_bind(id, source->v4.sin_family ? source : &any) : 0;
	int place = place_of(destination);
	uint8_t gid[16];

	if (code || id->state != BOUND || id->source.v4.sin_family != destination->v4.sin_family)
		return code ?: EINVAL;
	memcpy(&id->destination, destination, address_size(destination));
	address_to_gid(destination, gid);
	const struct port *port = id->port ?: port_at(place) ?: &fabric.ports[0];
	if (to_itself || (id->port && gid_is_multicast(gid)))
		place = port->place;
	if (place == NOWHERE && !is_loopback(destination) && !is_link_local(destination)) {
		/* The route leads through an interface that is no card's. */
		cm_report(id, EVENT_ADDR_ERROR, -ENODEV, NULL);
	} else if (place == NOWHERE || is_cut_between(port->place, place)) {
		id->state = RESOLVING;
		id->deadline = now_ns() + timeout_ms * 1000000ull;
	} else {
		id->port = port;
		id->peer_place = place;
		set_address(&id->source, port->place);
		if (to_itself)
			set_address(&id->destination, place);
		if (is_ipv6(destination))
			id->source.v6.sin6_scope_id = destination->v6.sin6_scope_id;
		id->state = ADDR_RESOLVED;
		cm_report(id, EVENT_ADDR_RESOLVED, 0, NULL);
	}
	return 0;
}
