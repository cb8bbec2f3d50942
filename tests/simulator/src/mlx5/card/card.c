/* One pass of the card over its queues. */
#include "card.h"

void qp_enter_error(struct qp *qp)
{
	qp->card.rq_at_error = doorbell_read(&qp->doorbell[MLX5_RCV_DBR]);
	if (qp->card.attr.qp_state == IBV_QPS_ERR)
		return;
	qp->card.attr.qp_state = IBV_QPS_ERR;
	exchange_drop(&qp->card.exchange);
	if (qp->srq)
		object_report(&qp->object, IBV_EVENT_QP_LAST_WQE_REACHED);
}

static unsigned serve(struct qp *qp)
{
	const uint8_t *state = &qp->card.attr.qp_state;
	unsigned finished = 0;

	while (*state == IBV_QPS_RTS && send_next(qp))
		finished++;
	while (*state == IBV_QPS_ERR && !mlx5_traits.flushes_sends_first && flush_next_receive(qp))
		finished++;
	while ((*state == IBV_QPS_SQE || *state == IBV_QPS_ERR) && flush_next_send(qp))
		finished++;
	while (*state == IBV_QPS_ERR && flush_next_receive(qp))
		finished++;
	return finished;
}

void qp_flush(struct qp *qp)
{
	serve(qp);
}

static void watch_link(void)
{
	enum { LOOK_EVERY_NS = 5000000 };
	static uint64_t next_look;
	static bool was_cut;
	struct context *context;

	if (now_ns() < next_look)
		return;
	next_look = now_ns() + LOOK_EVERY_NS;
	if (was_cut == place_is_cut(fabric.ports[0].place))
		return;
	was_cut = !was_cut;
	LIST_FOREACH(context, &contexts, link)
		context_report(context, was_cut ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE);
}

void mlx5_forget(void)
{
	TAILQ_INIT(&all_qps);
	LIST_INIT(&notifying_cqs);
	LIST_INIT(&uar_pages);
}

unsigned mlx5_run(void)
{
	unsigned finished = 0;
	struct cq *cq;
	struct qp *qp;

	TAILQ_FOREACH(qp, &all_qps, link)
		finished += serve(qp);
	LIST_FOREACH(cq, &notifying_cqs, link)
		cq_look(cq);
	if (mlx5_traits.strict)
		watch_records();
	if (fabric.shared)
		watch_link();
	return finished;
}
