/* Queue pairs. SRD has the states and attributes of UD, and an RNR retry count besides. */
#include "driver.h"

enum {
	COMMON_MASK = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY,
	QUERY_MASK = COMMON_MASK | IBV_QP_CAP,
	MODIFY_MASK = COMMON_MASK | IBV_QP_CUR_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY,
};

struct efa_qp_list efa_qps;

static void release(struct object *object)
{
	struct efa_qp *qp = (struct efa_qp *)object;

	mapping_withdraw(&qp->sq);
	mapping_withdraw(&qp->sq_doorbell);
	mapping_withdraw(&qp->rq);
	mapping_withdraw(&qp->rq_doorbell);
	device_of(object)->qps[qp->number % MAX_QPS] = NULL;
	unclaim(SPACE_QPS, object->context->port->place, qp->number % MAX_QPS);
	LIST_REMOVE(qp, link);
	efa_drop_requests(qp);
	free(qp->requests);
}

/* libefa starts its counts again from 0, and rings nothing to say so. */
static void reset(struct efa_qp *qp)
{
	efa_drop_requests(qp);
	memset(&qp->card, 0, sizeof(qp->card));
	qp->card.rnr_retry = qp->srd ? RNR_FOREVER : 0;
	*(uint32_t *)qp->sq_doorbell.at = *(uint32_t *)qp->rq_doorbell.at = 0;
}

static bool allocate_queues(struct efa_qp *qp, const struct efa_ibv_create_qp *in, struct efa_ibv_create_qp_resp *out)
{
	qp->rq_size = in->rq_ring_size / sizeof(struct receive_buffer);
	qp->requests = calloc(qp->cap.max_send_wr, sizeof(*qp->requests));
	out->llq_desc_mmap_key = mapping_offer(&qp->sq, in->sq_ring_size);
	out->sq_db_mmap_key = mapping_offer(&qp->sq_doorbell, sizeof(uint32_t));
	out->rq_mmap_key = mapping_offer(&qp->rq, in->rq_ring_size);
	out->rq_db_mmap_key = mapping_offer(&qp->rq_doorbell, sizeof(uint32_t));
	out->rq_mmap_size = qp->rq.size;
	return qp->requests && qp->sq.at && qp->sq_doorbell.at && qp->rq.at && qp->rq_doorbell.at;
}

/* Only the size of the ring says whether its entries are wide. */
static bool fits(const struct ib_uverbs_create_qp *in, const struct efa_ibv_create_qp *driver_in)
{
	bool wide = efa_traits.has_wide_entries && driver_in->sq_ring_size == in->max_send_wr * sizeof(struct send_entry);

	return in->max_send_wr <= (wide ? MAX_SENDS / 2 : MAX_SENDS) && in->max_recv_wr <= MAX_RECEIVES &&
	       in->max_send_sge <= SEND_BUFFERS && in->max_recv_sge <= RECEIVE_BUFFERS &&
	       in->max_inline_data <= (wide ? WIDE_INLINE_BYTES : INLINE_BYTES) &&
	       (wide || driver_in->sq_ring_size == in->max_send_wr * NARROW_ENTRY);
}

int efa_create_qp(struct call *call)
{
	const struct ib_uverbs_create_qp *in = call->in;
	const struct efa_ibv_create_qp *driver_in = call->driver_in;
	struct object *pd = object_of(call->context, KIND_PD, in->pd_handle);
	struct efa_cq *send_cq = object_of(call->context, KIND_CQ, in->send_cq_handle);
	struct efa_cq *recv_cq = object_of(call->context, KIND_CQ, in->recv_cq_handle);
	bool srd = in->qp_type == IBV_QPT_DRIVER && driver_in->driver_qp_type == EFA_QP_DRIVER_TYPE_SRD;
	uint16_t flags = ((const uint16_t *)driver_in)[QP_FLAGS_AT / 2], number = 0;

	if (!pd || !send_cq || !recv_cq || !fits(in, driver_in))
		return EINVAL;
	if (in->is_srq || (!srd && in->qp_type != IBV_QPT_UD))
		return EOPNOTSUPP;
	if (flags & ~(efa_traits.has_unsolicited_writes ? QP_WITH_UNSOLICITED_WRITE_RECV : 0))
		return EOPNOTSUPP;
	/* The lowest free number, so that 0 comes first and a stale number soon names another QP. */
	int place = call->context->port->place;
	while (number < MAX_QPS && (device_of(pd)->qps[number] || !claim(SPACE_QPS, place, number)))
		number++;
	struct efa_qp *qp = number < MAX_QPS ? object_new(call->context, KIND_QP, sizeof(*qp)) : NULL;
	if (!qp) {
		unclaim(SPACE_QPS, place, number);
		return ENOMEM;
	}
	object_hold(&qp->object, qp->pd = pd);
	object_hold(&qp->object, &(qp->send_cq = send_cq)->object);
	object_hold(&qp->object, &(qp->recv_cq = recv_cq)->object);
	qp->object.release = release;
	qp->number = number + (efa_traits.changes_numbers ? MAX_QPS * device_of(pd)->lives[number]++ : 0);
	qp->takes_unsolicited_writes = flags;
	qp->sq_stride = driver_in->sq_ring_size / (in->max_send_wr ?: 1);
	qp->srd = srd;
	qp->cap = (struct ibv_qp_cap){
		in->max_send_wr, in->max_recv_wr, in->max_send_sge, in->max_recv_sge, in->max_inline_data,
	};
	device_of(pd)->qps[number] = qp;
	LIST_INSERT_HEAD(&efa_qps, qp, link);
	if (!allocate_queues(qp, driver_in, call->driver_out)) {
		object_destroy(&qp->object);
		return ENOMEM;
	}
	reset(qp);
	*(struct ib_uverbs_create_qp_resp *)call->out = (struct ib_uverbs_create_qp_resp){
		.qp_handle = qp->object.number,
		.qpn = qp->number,
		.max_send_wr = in->max_send_wr,
		.max_recv_wr = in->max_recv_wr,
		.max_send_sge = in->max_send_sge,
		.max_recv_sge = in->max_recv_sge,
		.max_inline_data = in->max_inline_data,
	};
	return 0;
}

int efa_query_qp(struct call *call)
{
	const struct ib_uverbs_query_qp *in = call->in;
	const struct efa_qp *qp = object_of(call->context, KIND_QP, in->qp_handle);

	if (!qp)
		return EINVAL;
	if (in->attr_mask & ~QUERY_MASK)
		return EOPNOTSUPP;
	*(struct ib_uverbs_query_qp_resp *)call->out = (struct ib_uverbs_query_qp_resp){
		.qp_state = qp->card.state,
		.qkey = qp->card.qkey,
		.sq_psn = qp->card.sq_psn,
		.sq_draining = qp->card.state == IBV_QPS_SQD && qp->card.request_count,
		.port_num = PORT,
		.rnr_retry = qp->card.rnr_retry,
		.max_send_wr = qp->cap.max_send_wr,
		.max_recv_wr = qp->cap.max_recv_wr,
		.max_send_sge = qp->cap.max_send_sge,
		.max_recv_sge = qp->cap.max_recv_sge,
		.max_inline_data = qp->cap.max_inline_data,
	};
	return 0;
}

static int check_change(const struct efa_qp *qp, const struct ib_uverbs_modify_qp *in, uint8_t from, uint8_t to)
{
	uint32_t beyond_ud = qp->srd && from == IBV_QPS_RTR && to == IBV_QPS_RTS ? IBV_QP_RNR_RETRY : 0;

	if (in->attr_mask & ~MODIFY_MASK)
		return EOPNOTSUPP;
	if (!transition_is_legal(IBV_QPT_UD, from, to, in->attr_mask & ~beyond_ud))
		return EINVAL;
	if (in->attr_mask & IBV_QP_PKEY_INDEX && in->pkey_index)
		return EOPNOTSUPP;
	/* The rest is the firmware's. */
	if (in->attr_mask & IBV_QP_RNR_RETRY && in->rnr_retry > RNR_FOREVER)
		return EINVAL;
	return to == IBV_QPS_RESET || to == IBV_QPS_ERR || from == qp->card.state ? 0 : EINVAL;
}

int efa_modify_qp(struct call *call)
{
	const struct ib_uverbs_modify_qp *in = call->in;
	struct efa_qp *qp = object_of(call->context, KIND_QP, in->qp_handle);

	if (!qp)
		return EINVAL;
	uint8_t from = in->attr_mask & IBV_QP_CUR_STATE ? in->cur_qp_state : qp->driver_state;
	uint8_t to = in->attr_mask & IBV_QP_STATE ? in->qp_state : from;
	int code = uverbs_check_modify(in) ?: check_change(qp, in, from, to);
	if (code)
		return code;
	/* What was posted before the change drains in SQD, and is flushed on leaving SQE. */
	if (from == IBV_QPS_RTS && to == IBV_QPS_SQD)
		efa_fetch(qp);
	if (from == IBV_QPS_SQE && to == IBV_QPS_RTS)
		efa_flush_sends(qp);
	if (to == IBV_QPS_RESET)
		reset(qp);
	if (in->attr_mask & IBV_QP_QKEY)
		qp->card.qkey = in->qkey;
	if (in->attr_mask & IBV_QP_SQ_PSN)
		qp->card.sq_psn = in->sq_psn & 0xffffff;
	if (in->attr_mask & IBV_QP_RNR_RETRY)
		qp->card.rnr_retry = in->rnr_retry;
	qp->card.state = qp->driver_state = to;
	return 0;
}

int efa_destroy_qp(struct call *call)
{
	const struct ib_uverbs_destroy_qp *in = call->in;
	struct efa_qp *qp = object_of(call->context, KIND_QP, in->qp_handle);

	if (!qp)
		return EINVAL;
	if (efa_traits.flushes_at_destroy)
		efa_flush(qp);
	return object_destroy(&qp->object);
}
