/* Checkpoint operations to the partitions, and through them to other workers, for the worker that
 * saves or restores a checkpoint. A link has one on its way at a time. */
#include "common/base/error.h"
#include "worker/lib/core/state.h"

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

pskv_call *pskv_client_checkpoint_op(pskv_client *client, uint32_t partition,
                                     pskv_checkpoint_op checkpoint_op, pskv_slice payload)
{
    pskv_call *call = pskv_call_new(client, 0);
    pskv_link *link = &client->links[partition];
    pskv_call_start(client, call);
    if (client->failed) {
        pskv_call_set_failure(call, &client->member.outcome);
        pskv_call_finish(client, call);
        return call;
    }
    if (pskv_checkpoint_op_is_for_worker(&checkpoint_op) &&
        checkpoint_op.rank == client->member.welcome.rank) {
        checkpoint_op.status =
            pskv_spans_serve(client, &checkpoint_op, payload, &call->checkpoint_bytes);
        note_workers_answer(call, &checkpoint_op);
        pskv_call_finish(client, call);
        return call;
    }
    PSKV_ASSERT(!link->checkpoint_op);
    link->repeat_after_us = pskv_checkpoint_op_is_for_worker(&checkpoint_op)
                                ? client->member.patience.silence_us / 4
                                : 0;
    link->checkpoint_sent_us = client->now_us;
    pskv_data data = {PSKV_CHECKPOINT_OP,
                      link->requests.ends,
                      .number = ++link->checkpoint_number,
                      .generation = client->generation,
                      .checkpoint_op = checkpoint_op,
                      .payload = payload};
    link->checkpoint_op = pskv_data_encode(&data, partition, 0);
    link->checkpoint_call = call;
    pskv_link_send(client, partition, pskv_message_joined(link->checkpoint_op));
    return call;
}

/* This worker does not see the other's link break, or the other die. The wait doubles, so that
 * repeats do not choke a slow link. */
void pskv_checkpoint_op_tick(pskv_client *client, uint32_t partition)
{
    pskv_link *link = &client->links[partition];
    if (!link->checkpoint_op || !link->repeat_after_us ||
        client->now_us < link->checkpoint_sent_us + link->repeat_after_us)
        return;
    link->checkpoint_sent_us = client->now_us;
    link->repeat_after_us *= 2;
    pskv_link_send(client, partition, pskv_message_joined(link->checkpoint_op));
}

void pskv_checkpoint_op_done(pskv_client *client, pskv_link *link, const pskv_data *data)
{
    if (!link->checkpoint_op || data->number != link->checkpoint_number)
        return;
    pskv_call *call = link->checkpoint_call;
    pskv_message_free(link->checkpoint_op);
    link->checkpoint_op = NULL;
    client->progress++;
    call->checkpoint_result = data->checkpoint_op;
    call->checkpoint_bytes = pskv_slice_ref(data->payload);
    if (pskv_checkpoint_op_is_for_worker(&data->checkpoint_op)) {
        note_workers_answer(call, &data->checkpoint_op);
    } else if (data->checkpoint_op.status != PSKV_OK) {
        pskv_error failure;
        pskv_fail(&failure, data->checkpoint_op.status, "server %u on %s: %.*s", link->route.server,
                  link->route.host, (int)data->payload.size,
                  data->payload.size ? (const char *)data->payload.data : "");
        pskv_call_set_failure(call, &failure);
    }
    pskv_call_finish(client, call);
}

pskv_checkpoint_op pskv_call_checkpoint_result(const pskv_call *call, pskv_slice *bytes)
{
    *bytes = pskv_slice_ref(call->checkpoint_bytes);
    return call->checkpoint_result;
}
