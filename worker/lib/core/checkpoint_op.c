#include "worker/lib/core/checkpoint_op.h"

#include <stdlib.h>

#include "common/base/error.h"
#include "worker/lib/core/spans.h"

static void note_workers_answer(pskv_call *call, const pskv_checkpoint_op *answer)
{
    pskv_error failure;
    pskv_fail(&failure, answer->status, "worker %u %s while its tensors were on their way",
              answer->rank,
              answer->status == PSKV_ERR_NO_KEY   ? "died"
              : answer->status == PSKV_ERR_MEMORY ? "ran out of memory"
                                                  : "refused a request");
    pskv_call_set_failure(call, &failure);
}

/* Operations belong to the save that goes on, if there is one: no other checkpoint's can. */
static uint32_t generation_of(const pskv_checkpoint_ops *self)
{
    return self->collectives->saving ? self->collectives->saved_in : self->context->generation;
}

static const pskv_call *lender_of(const pskv_checkpoint_ops *self)
{
    const pskv_collectives *all = self->collectives;
    return all->saving ? all->saving : all->arrived ? STAILQ_FIRST(&all->waiting) : NULL;
}

void pskv_checkpoint_ops_resend(pskv_checkpoint_ops *self, uint32_t partition)
{
    pskv_message *unanswered = self->partitions[partition].unanswered;
    if (!unanswered)
        return;
    unanswered->peer = self->links->of_partition[partition]->server;
    pskv_links_send(self->links, pskv_message_joined(unanswered));
}

void pskv_checkpoint_ops_send(pskv_checkpoint_ops *self, pskv_call *call, uint32_t partition,
                              pskv_checkpoint_op checkpoint_op, pskv_slice payload)
{
    pskv_sent_op *sent = &self->partitions[partition];
    if (pskv_checkpoint_op_is_for_worker(&checkpoint_op) &&
        checkpoint_op.rank == self->context->member.welcome.rank) {
        checkpoint_op.status =
            pskv_spans_serve(lender_of(self), &checkpoint_op, payload, &call->checkpoint_bytes);
        note_workers_answer(call, &checkpoint_op);
        pskv_call_finish(self->calls, call);
        return;
    }
    PSKV_ASSERT(!sent->unanswered);
    sent->repeat_after_us = pskv_checkpoint_op_is_for_worker(&checkpoint_op)
                                ? self->context->member.patience.silence_us / 4
                                : 0;
    sent->sent_us = self->context->now_us;
    pskv_data data = {PSKV_CHECKPOINT_OP, .number = ++sent->number,
                      .generation = generation_of(self), .checkpoint_op = checkpoint_op,
                      .payload = payload};
    sent->unanswered = pskv_links_encode(self->links, partition, &data);
    sent->call = call;
    self->num_unanswered++;
    pskv_checkpoint_ops_resend(self, partition);
}

/* An operation for a worker is repeated, since this one does not see that one's link break.
 * The wait doubles, so that repeats do not choke a slow link. */
void pskv_checkpoint_ops_tick(pskv_checkpoint_ops *self, uint32_t partition)
{
    pskv_sent_op *sent = &self->partitions[partition];
    if (!sent->unanswered || !sent->repeat_after_us ||
        self->context->now_us < sent->sent_us + sent->repeat_after_us)
        return;
    sent->sent_us = self->context->now_us;
    sent->repeat_after_us *= 2;
    pskv_checkpoint_ops_resend(self, partition);
}

void pskv_checkpoint_ops_take_answer(pskv_checkpoint_ops *self, uint32_t partition,
                                     const pskv_data *data)
{
    pskv_sent_op *sent = &self->partitions[partition];
    if (!sent->unanswered || data->number != sent->number)
        return;
    pskv_call *call = sent->call;
    pskv_message_free(sent->unanswered);
    sent->unanswered = NULL;
    self->num_unanswered--;
    self->context->progress++;
    call->checkpoint_result = data->checkpoint_op;
    call->checkpoint_bytes = pskv_slice_ref(data->payload);
    if (pskv_checkpoint_op_is_for_worker(&data->checkpoint_op)) {
        note_workers_answer(call, &data->checkpoint_op);
    } else if (data->checkpoint_op.status != PSKV_OK) {
        const pskv_route *route = &self->links->of_partition[partition]->route;
        pskv_error failure;
        pskv_fail(&failure, data->checkpoint_op.status, "server %u on %s: %.*s", route->server,
                  route->host, (int)data->payload.size,
                  data->payload.size ? (const char *)data->payload.data : "");
        pskv_call_set_failure(call, &failure);
    }
    pskv_call_finish(self->calls, call);
}

void pskv_checkpoint_ops_serve(pskv_checkpoint_ops *self, uint32_t partition,
                               const pskv_data *request)
{
    /* A late repeat must not touch the tensors of a later collective. */
    if (request->generation != generation_of(self) || !lender_of(self))
        return;
    pskv_data answer = {PSKV_CHECKPOINT_DONE, .number = request->number,
                        .generation = request->generation, .checkpoint_op = request->checkpoint_op};
    answer.checkpoint_op.status = pskv_spans_serve(lender_of(self), &request->checkpoint_op,
                                                   request->payload, &answer.payload);
    pskv_links_send(self->links, pskv_links_encode(self->links, partition, &answer));
    pskv_slice_drop(&answer.payload);
}

void pskv_checkpoint_ops_clear(pskv_checkpoint_ops *self)
{
    for (uint32_t partition = 0; partition < self->links->num_partitions; partition++)
        pskv_message_free(self->partitions[partition].unanswered);
    free(self->partitions);
}
