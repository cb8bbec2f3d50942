/* One pass of the card over its queues. */
#include "card.h"

void qp_enter_error(struct qp *qp)
{
	qp->card.rq_at_error = doorbell_read(&qp->doorbell[MLX5_RCV_DBR]);
	if (qp->card.attr.qp_state == IBV_QPS_ERR)
		return;
	qp->card.attr.qp_state = IBV_QPS_ERR;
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
	return finished;
}
