/* Errands to the partitions, for the worker that saves or restores a checkpoint. A link has one on
 * its way at a time. */
#include "common/error.h"
#include "worker/lib/core/state.h"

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
    PSKV_ASSERT(!link->errand);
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
    if (data->errand.status != PSKV_OK) {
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
