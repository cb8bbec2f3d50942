/* The ports: their link layer, their addresses, and whom those reach. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fabric.h"

enum { DEFAULT_TTL = 64, FIRST_LID = 7, FIRST_MULTICAST_LID = 0xc000 };

/* The last two bytes of a GUID or an IPv4 address are the host, and the device counted from 1. */
#define GUID_PREFIX 0x020000fffe000000ull

struct fabric fabric;
static uint64_t guid_prefix;

static uint64_t guid_at(int place)
{
	return guid_prefix | place / MAX_DEVICES << 8 | (place % MAX_DEVICES + 1);
}

/* An IPv4 address is a loopback one, so that a program which dials a GID over TCP stays on this machine. */
void gid_at(int place, bool ipv4, uint8_t *gid)
{
	uint64_t guid = guid_at(place);
	uint64_t halves[] = { htobe64(ipv4 ? 0 : 0xfe80ull << 48), htobe64(ipv4 ? 0xffff7f000000 | (guid & 0xffff) : guid) };

	memcpy(gid, halves, sizeof(halves));
}

uint16_t lid_at(int place)
{
	return fabric.infiniband ? FIRST_LID + place : 0;
}

static bool read_entry(const struct port *port, const char *table, unsigned index, char *line, int size)
{
	char path[PATH_MAX + 64];
	snprintf(path, sizeof(path), "%s/class/infiniband/%s_%u/ports/1/%s/%u", sysfs, model->name, port->index,
		 table, index);
	FILE *file = fopen(path, "re");
	if (!file)
		return false;
	bool read = fgets(line, size, file);
	fclose(file);
	if (read)
		line[strcspn(line, "\n")] = 0;
	return read;
}

/* By default, what a card has on a 1500-byte Ethernet, or on InfiniBand. */
static uint8_t chosen_mtu(void)
{
	if (!getenv("QPAIR_SIM_MTU"))
		return fabric.roce ? IBV_MTU_1024 : IBV_MTU_4096;
	return IBV_MTU_256 + SETTING("QPAIR_SIM_MTU", "256", "512", "1024", "2048", "4096");
}

/* The sysfs tree gives the GID and P_Key tables their shape, with the addresses of host 0. */
static void load_tables(struct port *port)
{
	char line[64];
	unsigned count = 0;

	while (read_entry(port, "pkeys", count, line, sizeof(line)))
		count++;
	fabric.pkey_count = count;
	for (count = 0; count < MAX_GIDS && read_entry(port, "gids", count, line, sizeof(line)); count++) {
		struct gid *gid = &port->gids[count];
		gid->present = inet_pton(AF_INET6, line, gid->raw) == 1 &&
			       memcmp(gid->raw, &in6addr_any, sizeof(gid->raw));
		if (gid->present)
			gid_at(port->place, gid_is_ipv4(gid->raw), gid->raw);
		gid->v2 = gid->present && read_entry(port, "gid_attrs/types", count, line, sizeof(line)) &&
			  !strcmp(line, "RoCE v2");
	}
	fabric.gid_count = count;
}

static unsigned chosen_host(void)
{
	const char *text = getenv("QPAIR_SIM_HOST") ?: "";
	char *end;
	unsigned long host = strtoul(text, &end, 10);

	if (*end || host >= MAX_HOSTS)
		refuse_setting("QPAIR_SIM_HOST is \"%s\"; it must be a number N from 0 to %d, which gives the address 127.0.N.1",
			       text, MAX_HOSTS - 1);
	return host;
}

static void open_directory(void)
{
	const char *path = getenv("QPAIR_SIM_FABRIC") ?: "";

	fabric.shared = *path;
	if (!fabric.shared)
		return;
	if ((mkdir(path, 0700) && errno != EEXIST) ||
	    (fabric.directory = syscall(SYS_openat, AT_FDCWD, path, O_PATH | O_DIRECTORY | O_CLOEXEC)) < 0)
		refuse_setting("QPAIR_SIM_FABRIC is \"%s\", which cannot be made or opened as a directory: %m", path);
}

void fabric_load(void)
{
	if (fabric.gid_count)
		return;
	fabric.mtu = chosen_mtu();
	fabric.host = chosen_host();
	open_directory();
	/* EFA's QP numbers are the same in every process, so one that is alone needs a GID of its own. */
	guid_prefix = GUID_PREFIX ^ (model == &efa_model && !fabric.shared ? random_bits() >> 24 << 16 : 0);
	for (unsigned i = 0; i < fabric.port_count; i++) {
		struct port *port = &fabric.ports[i];
		port->index = i;
		port->place = fabric.host * MAX_DEVICES + i;
		port->guid = guid_at(port->place);
		load_tables(port);
	}
}

void fabric_forget(void)
{
	if (fabric.shared)
		close_unseen(fabric.directory);
	fabric.shared = false;
	fabric.gid_count = 0;
}

/* What a file below sysfs must say in this process, if it holds an address that the tree has otherwise. */
bool describe_address(const char *path, char *text, size_t size)
{
	unsigned device, index = 0;
	int end = 0;

	sscanf(path, "/class/infiniband/%*[^_]_%u/node_guid%n", &device, &end);
	size_t first = end ? 8 : 0;
	sscanf(path, "/class/infiniband/%*[^_]_%u/ports/1/gids/%u%n", &device, &index, &end);
	if (!end || path[end] || device >= fabric.port_count || index >= MAX_GIDS)
		return false;
	fabric_load();
	const struct gid *gid = &fabric.ports[device].gids[index];
	if (!gid->present || (!fabric.host && guid_prefix == GUID_PREFIX))
		return false;
	for (size_t i = first, at = 0; i < sizeof(gid->raw); i += 2)
		at += snprintf(text + at, size - at, "%02x%02x%c", gid->raw[i], gid->raw[i + 1], i < 14 ? ':' : '\n');
	return true;
}

bool gid_is_ipv4(const uint8_t *gid)
{
	return !memcmp(gid, (uint8_t[12]){ [10] = 0xff, 0xff }, 12);
}

bool gid_is_multicast(const uint8_t *gid)
{
	return gid[0] == 0xff || (gid_is_ipv4(gid) && gid[12] >> 4 == 0xe);
}

/* NULL unless it is one of this process's. */
const struct port *port_at(int place)
{
	unsigned index = place - fabric.host * MAX_DEVICES;
	return index < fabric.port_count ? &fabric.ports[index] : NULL;
}

/* On a shared fabric every host is there, also while it runs no process. */
static int existing(int place)
{
	bool is_far = place >= 0 && place < MAX_HOSTS * MAX_DEVICES && place / MAX_DEVICES != (int)fabric.host;
	return port_at(place) || (is_far && fabric.shared) ? place : NOWHERE;
}

/* For an IP address, in the form of a GID. */
int place_of_address(const uint8_t *gid)
{
	int place = existing(gid[14] * MAX_DEVICES + gid[15] - 1);
	uint8_t expected[16];

	if (place == NOWHERE)
		return NOWHERE;
	gid_at(place, gid_is_ipv4(gid), expected);
	return memcmp(gid, expected, sizeof(expected)) ? NOWHERE : place;
}

int place_of_gid(const uint8_t *gid)
{
	return fabric.roce || !gid_is_ipv4(gid) ? place_of_address(gid) : NOWHERE;
}

/* Where a RoCE or InfiniBand packet for one port goes. */
int place_of_path(const struct ib_uverbs_qp_dest *path)
{
	int place = fabric.roce ? place_of_gid(path->dgid) : existing(path->dlid - FIRST_LID);
	return fabric.roce || !path->is_global || place_of_gid(path->dgid) == place ? place : NOWHERE;
}

bool port_is_reached(const struct port *port, const struct ib_uverbs_qp_dest *path)
{
	if (path->is_global && gid_is_multicast(path->dgid))
		return fabric.roce || path->dlid >= FIRST_MULTICAST_LID;
	return place_of_path(path) == port->place;
}

/* It looks each time, so that a cut holds from the moment when its file is made. */
bool place_is_cut(int place)
{
	char name[16];

	if (!fabric.shared || place == NOWHERE)
		return false;
	snprintf(name, sizeof(name), "cut-%d", place / MAX_DEVICES);
	return !faccessat(fabric.directory, name, F_OK, 0);
}

bool is_cut_between(int from, int to)
{
	return place_is_cut(from) || (to / MAX_DEVICES != from / MAX_DEVICES && place_is_cut(to));
}

/* The kernel's checks of an address, and on RoCE its search for the neighbour. */
int port_resolve(const struct port *port, struct ib_uverbs_qp_dest *path)
{
	if (path->port_num != PORT)
		return EINVAL;
	if (!path->is_global)
		return fabric.roce ? EINVAL : 0;
	if (path->sgid_index >= fabric.gid_count)
		return EINVAL;
	const struct gid *source = &port->gids[path->sgid_index];
	if (!source->present)
		return ENODATA;
	bool mac_is_in_gid = !source->v2 && path->dgid[0] == 0xfe && path->dgid[1] == 0x80;
	if (!fabric.roce || mac_is_in_gid || gid_is_multicast(path->dgid))
		return 0;
	if (gid_is_ipv4(source->raw) != gid_is_ipv4(path->dgid))
		return EINVAL;
	path->hop_limit = DEFAULT_TTL;
	return place_of_gid(path->dgid) != NOWHERE ? 0 : ETIMEDOUT;
}
