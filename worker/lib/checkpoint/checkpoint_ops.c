#include "worker/lib/checkpoint/coordinator.h"

pskv_call *pskv_checkpoint_op_start(pskv_store *store, uint32_t partition,
                                    pskv_checkpoint_op checkpoint_op, pskv_slice payload)
{
    pskv_store_enter(store, NULL);
    pskv_call *call = pskv_client_checkpoint_op(store->client, partition, checkpoint_op, payload);
    pskv_store_leave(store, PSKV_OK, NULL);
    return call;
}

pskv_status pskv_checkpoint_op_finish(pskv_store *store, pskv_call *call, pskv_status status,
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

pskv_status pskv_checkpoint_ops_end(pskv_store *store, pskv_status status, pskv_error *error)
{
    for (uint32_t partition = 0; partition < store->num_servers; partition++) {
        pskv_call *call = pskv_checkpoint_op_start(
            store, partition, (pskv_checkpoint_op){.verb = PSKV_OP_END}, (pskv_slice){0});
        status = pskv_checkpoint_op_finish(store, call, status, NULL, NULL, error);
    }
    return status;
}
