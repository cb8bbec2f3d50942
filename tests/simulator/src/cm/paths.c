/* The path between two identifiers, and the attributes that it gives their queue pairs. */
#include "cm.h"

enum { EXACTLY = 2 << 6, VALUE = 0x3f, REVERSIBLE = 0x80, PACKET_LIFETIME = 16, CA_ACK_DELAY = 16, ROCE_HOP_LIMIT = 64 };

/* On InfiniBand an IP address is that of IPoIB, and has no GID of its own. */
void cm_gids(const struct cm_id *id, uint8_t *source, uint8_t *destination)
{
	bool ipv4 = fabric.roce && id->source.v4.sin_family == AF_INET;

	if (id->port)
		gid_at(id->port->place, ipv4, source);
	if (id->peer_place != NOWHERE)
		gid_at(id->peer_place, ipv4, destination);
}

int cm_set_path(struct cm_id *id, const struct ibv_path_record *path)
{
	if (id->state != ADDR_RESOLVED)
		return EINVAL;
	id->path = *path;
	id->has_path = true;
	id->state = ROUTE_RESOLVED;
	cm_report(id, EVENT_ROUTE_RESOLVED, 0, NULL);
	return 0;
}

int cm_resolve_route(struct cm_id *id)
{
	if (id->state != ADDR_RESOLVED)
		return EINVAL;
	uint32_t flow = ntohs(id->source.v4.sin_port) * 31u + ntohs(id->destination.v4.sin_port);
	uint8_t lifetime = fabric.roce && id->has_ack_timeout ? MAX(id->ack_timeout, 1) - 1 : PACKET_LIFETIME;
	struct ibv_path_record path = {
		.service_id = htobe64((uint64_t)id->port_space << 16 | ntohs(id->destination.v4.sin_port)),
		.dlid = htobe16(lid_at(id->peer_place)),
		.slid = htobe16(lid_at(id->port->place)),
		.flowlabel_hoplimit = fabric.roce ? htobe32((flow & 0xfffff) << 8 | ROCE_HOP_LIMIT) : 0,
		.tclass = fabric.roce ? id->tos : 0,
		.reversible_numpath = REVERSIBLE | 1,
		.pkey = 0xffff,
		.mtu = EXACTLY | fabric.mtu,
		.rate = EXACTLY | IBV_RATE_100_GBPS,
		.packetlifetime = EXACTLY | (lifetime & VALUE),
	};
	cm_gids(id, path.sgid.raw, path.dgid.raw);
	return cm_set_path(id, &path);
}

struct ibv_path_record path_reversed(struct ibv_path_record path)
{
	struct ibv_path_record back = path;

	back.sgid = path.dgid;
	back.dgid = path.sgid;
	back.slid = path.dlid;
	back.dlid = path.slid;
	return back;
}

/* The round trip and the card's delay, added as logarithms. */
uint8_t path_ack_timeout(const struct ibv_path_record *path)
{
	int round_trip = (path->packetlifetime & VALUE) + 1;
	return MIN(MAX(round_trip, CA_ACK_DELAY) + (abs(round_trip - CA_ACK_DELAY) <= 1), 31);
}

struct ib_uverbs_ah_attr path_to_ah(const struct cm_id *id, const struct ibv_path_record *path)
{
	uint32_t flow_and_hops = be32toh(path->flowlabel_hoplimit);
	struct ib_uverbs_ah_attr ah = {
		.dlid = be16toh(path->dlid), .sl = be16toh(path->qosclass_sl) & 0xf, .static_rate = path->rate & VALUE,
		.is_global = fabric.roce || (uint8_t)flow_and_hops, .port_num = PORT,
	};

	if (!ah.is_global)
		return ah;
	memcpy(ah.grh.dgid, path->dgid.raw, sizeof(ah.grh.dgid));
	ah.grh.flow_label = flow_and_hops >> 8 & 0xfffff;
	ah.grh.hop_limit = flow_and_hops;
	ah.grh.traffic_class = path->tclass;
	for (unsigned i = 0; i < fabric.gid_count; i++)
		if (id->port->gids[i].v2 && !memcmp(id->port->gids[i].raw, path->sgid.raw, sizeof(path->sgid)))
			ah.grh.sgid_index = i;
	return ah;
}

static void for_rtr(const struct cm_id *id, struct ib_uverbs_qp_attr *attr)
{
	attr->qp_attr_mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	attr->ah_attr = path_to_ah(id, &id->path);
	attr->path_mtu = id->path.mtu & VALUE;
	attr->dest_qp_num = id->peer_qp;
	attr->rq_psn = id->psn;
	if (id->qp_type != IBV_QPT_RC)
		return;
	/* The RNR timer is 0, which is the longest: 655 ms. */
	attr->qp_attr_mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	attr->max_dest_rd_atomic = id->responder_depth;
}

static void for_rts(const struct cm_id *id, struct ib_uverbs_qp_attr *attr)
{
	attr->qp_attr_mask = IBV_QP_STATE | IBV_QP_SQ_PSN;
	attr->sq_psn = id->peer_psn;
	if (id->qp_type != IBV_QPT_RC)
		return;
	attr->qp_attr_mask |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	attr->timeout = id->has_ack_timeout ? id->ack_timeout : id->path_timeout;
	attr->retry_cnt = id->retry_count;
	attr->rnr_retry = id->rnr_retry_count;
	attr->max_rd_atomic = id->initiator_depth;
}

int cm_qp_attributes(const struct cm_id *id, uint32_t state, struct ib_uverbs_qp_attr *attr)
{
	enum { PLACE = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT };

	*attr = (struct ib_uverbs_qp_attr){ .qp_state = state, .port_num = PORT };
	if (!id->port || state > IBV_QPS_ERR)
		return EINVAL;
	/* Until there is a connection, every state gets the answer for INIT, with no access. */
	if (id->qp_type == IBV_QPT_UD || id->state < REQ_SENT) {
		attr->qp_attr_mask = PLACE | (id->qp_type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
		attr->qkey = id->qp_type == IBV_QPT_UD ? UDP_QKEY : 0;
		return 0;
	}
	if (id->state > ESTABLISHED || (id->state == REQ_SENT && state != IBV_QPS_INIT))
		return EINVAL;
	if (state == IBV_QPS_INIT) {
		attr->qp_attr_mask = PLACE | IBV_QP_ACCESS_FLAGS;
		attr->qp_access_flags = IBV_ACCESS_REMOTE_WRITE |
					(id->responder_depth ? IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC : 0);
	} else if (state == IBV_QPS_RTR) {
		for_rtr(id, attr);
	} else if (state == IBV_QPS_RTS) {
		for_rts(id, attr);
	}
	return attr->qp_attr_mask ? 0 : EINVAL;
}
