/* Errands to the partitions, and through them to other workers, for the worker that saves or
 * restores a checkpoint. A link has one on its way at a time. */
#include "common/base/error.h"
#include "worker/lib/core/state.h"

static void note_workers_answer(pskv_call *call, const pskv_errand *answer)
{
    pskv_error failure;
    pskv_fail(&failure, answer->status, "worker %u %s while its tensors were on their way",
              answer->rank,
              answer->status == PSKV_ERR_NO_KEY   ? "died"
              : answer->status == PSKV_ERR_MEMORY ? "ran out of memory"
                                                  : "refused a request");
    pskv_call_set_failure(call, &failure);
}

pskv_call *pskv_client_errand(pskv_client *client, uint32_t partition, pskv_errand errand,
                              pskv_slice payload)
{
    pskv_call *call = pskv_call_new(client, 0);
    pskv_link *link = &client->links[partition];
    pskv_call_start(client, call);
    if (client->failed) {
        pskv_call_set_failure(call, &client->member.outcome);
        pskv_call_finish(client, call);
        return call;
    }
    if (pskv_errand_is_for_worker(&errand) && errand.rank == client->member.welcome.rank) {
        errand.status = pskv_spans_serve(client, &errand, payload, &call->errand_bytes);
        note_workers_answer(call, &errand);
        pskv_call_finish(client, call);
        return call;
    }
    PSKV_ASSERT(!link->errand);
    link->repeat_after_us =
        pskv_errand_is_for_worker(&errand) ? client->member.patience.silence_us / 4 : 0;
    link->errand_sent_us = client->now_us;
    pskv_data data = {PSKV_ERRAND,
                      link->requests.ends,
                      .number = ++link->errand_number,
                      .generation = client->generation,
                      .errand = errand,
                      .payload = payload};
    link->errand = pskv_data_encode(&data, partition, 0);
    link->errand_call = call;
    pskv_link_send(client, partition, pskv_message_joined(link->errand));
    return call;
}

/* This worker does not see the other's link break, or the other die. The wait doubles, so that
 * repeats do not choke a slow link. */
void pskv_errand_tick(pskv_client *client, uint32_t partition)
{
    pskv_link *link = &client->links[partition];
    if (!link->errand || !link->repeat_after_us ||
        client->now_us < link->errand_sent_us + link->repeat_after_us)
        return;
    link->errand_sent_us = client->now_us;
    link->repeat_after_us *= 2;
    pskv_link_send(client, partition, pskv_message_joined(link->errand));
}

void pskv_errand_done(pskv_client *client, pskv_link *link, const pskv_data *data)
{
    if (!link->errand || data->number != link->errand_number)
        return;
    pskv_call *call = link->errand_call;
    pskv_message_free(link->errand);
    link->errand = NULL;
    client->progress++;
    call->errand_result = data->errand;
    call->errand_bytes = pskv_slice_ref(data->payload);
    if (pskv_errand_is_for_worker(&data->errand)) {
        note_workers_answer(call, &data->errand);
    } else if (data->errand.status != PSKV_OK) {
        pskv_error failure;
        pskv_fail(&failure, data->errand.status, "server %u on %s: %.*s", link->route.server,
                  link->route.host, (int)data->payload.size,
                  data->payload.size ? (const char *)data->payload.data : "");
        pskv_call_set_failure(call, &failure);
    }
    pskv_call_finish(client, call);
}

pskv_errand pskv_call_errand_result(const pskv_call *call, pskv_slice *bytes)
{
    *bytes = pskv_slice_ref(call->errand_bytes);
    return call->errand_result;
}
