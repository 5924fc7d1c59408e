#include "worker/lib/checkpoint/coordinator.h"

#include <stdlib.h>

#include "common/base/memory.h"

pskv_call *pskv_coordinator_start_op(pskv_store *store, uint32_t partition,
                                     pskv_checkpoint_op checkpoint_op, pskv_slice payload)
{
    pskv_store_enter(store, NULL);
    pskv_call *call = pskv_client_checkpoint_op(store->client, partition, checkpoint_op, payload);
    pskv_store_leave(store, PSKV_OK, NULL);
    return call;
}

pskv_status pskv_coordinator_finish_op(pskv_store *store, pskv_call *call, pskv_status status,
                                       pskv_checkpoint_op *result, pskv_slice *bytes,
                                       pskv_error *error)
{
    if (!call)
        return status;
    pskv_store_enter(store, NULL);
    pskv_status own = pskv_store_complete(store, call, status == PSKV_OK ? error : NULL);
    pskv_slice given;
    pskv_checkpoint_op told = pskv_call_checkpoint_result(call, &given);
    pskv_client_release(store->client, call);
    pskv_store_leave(store, PSKV_OK, NULL);
    if (result)
        *result = told;
    if (bytes)
        *bytes = given;
    else
        pskv_slice_drop(&given);
    return status != PSKV_OK ? status : own;
}

pskv_status pskv_coordinator_tell_all(pskv_store *store, pskv_checkpoint_op checkpoint_op,
                                      pskv_slice payload, pskv_status status, pskv_error *error)
{
    pskv_call **calls = pskv_memory_new(store->num_partitions, sizeof(pskv_call *));
    for (uint32_t i = 0; i < store->num_partitions; i++)
        calls[i] = pskv_coordinator_start_op(store, i, checkpoint_op, payload);
    for (uint32_t i = 0; i < store->num_partitions; i++)
        status = pskv_coordinator_finish_op(store, calls[i], status, NULL, NULL, error);
    free(calls);
    return status;
}

pskv_status pskv_coordinator_end(pskv_store *store, uint64_t id, pskv_status status,
                                 pskv_error *error)
{
    pskv_checkpoint_op end = {PSKV_OP_END, .flags = status == PSKV_OK ? PSKV_OP_SUCCEEDED : 0,
                              .id = id};
    return pskv_coordinator_tell_all(store, end, (pskv_slice){0}, status, error);
}
