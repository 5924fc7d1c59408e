/* The life of a call. It is freed once it is both finished and released: a hasty push is released
 * first, and any other call is finished first. */
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/lib/core/state.h"

pskv_call *pskv_call_new(pskv_client *client, size_t num_ops)
{
    pskv_call *call = pskv_memory_new(1, sizeof *call + num_ops * sizeof(pskv_op));
    call->num_ops = call->open_ops = call->unreceived_ops = num_ops;
    call->weight = 1;
    call->first_restore = UINT32_MAX;
    for (size_t i = 0; i < num_ops; i++)
        call->ops[i].call = call;
    client->progress++;
    return call;
}

void pskv_call_start(pskv_client *client, pskv_call *call)
{
    TAILQ_INSERT_TAIL(&client->calls, call, link);
}

void pskv_call_free(pskv_client *client, pskv_call *call)
{
    for (size_t i = 0; i < call->num_ops; i++) {
        pskv_op *op = &call->ops[i];
        if (op->row_batch)
            pskv_row_batch_free(op->row_batch);
        if (op->optimizer)
            pskv_buffer_unref(op->optimizer);
        if (op->codes)
            pskv_buffer_unref(op->codes);
        if (op->chunks != op->few_chunks)
            free(op->chunks);
    }
    client->copied_bytes -= call->charged_bytes;
    pskv_buffer_unref(call->values);
    pskv_buffer_unref(call->gathered);
    pskv_slice_drop(&call->checkpoint_bytes);
    free(call->init_list);
    free(call->failure);
    free(call);
}

void pskv_call_set_failure(pskv_call *call, const pskv_error *failure)
{
    /* A status that says that the call did complete gives way to one that says it did not. */
    bool outranks = !call->failure || (pskv_status_completed(call->failure->status) &&
                                       !pskv_status_completed(failure->status));
    if (failure->status == PSKV_OK || !outranks)
        return;
    if (!call->failure)
        call->failure = pskv_memory_new(1, sizeof *failure);
    *call->failure = *failure;
}

void pskv_call_finish(pskv_client *client, pskv_call *call)
{
    TAILQ_REMOVE(&client->calls, call, link);
    call->finished = true;
    if (call->released)
        pskv_call_free(client, call);
    else
        client->news.calls = true;
    if (client->closing && !client->failed)
        pskv_collective_try_arrive(client);
}

/* An observer has read some parts before a restore, and some after it. */
static void read_again(pskv_client *client, pskv_call *call)
{
    call->first_restore = UINT32_MAX;
    call->last_restore = 0;
    call->open_ops = call->unreceived_ops = call->num_ops;
    for (size_t i = 0; i < call->num_ops; i++)
        pskv_op_repeat(client, &call->ops[i]);
}

void pskv_call_finish_op(pskv_client *client, pskv_op *op)
{
    pskv_call *call = op->call;
    op->done = true;
    if (--call->open_ops > 0)
        return;
    if (call->first_restore < call->last_restore)
        read_again(client, call);
    else
        pskv_call_finish(client, call);
}

bool pskv_call_is_over(const pskv_call *call)
{
    return call->finished || call->copied || call->must_perform ||
           (call->returns_early && call->unreceived_ops == 0);
}

bool pskv_call_is_borrowing(const pskv_call *call)
{
    return call->values && !call->copied && pskv_buffer_is_shared(call->values);
}

pskv_status pskv_call_outcome(const pskv_call *call, pskv_error *error)
{
    if (call->failure && error)
        *error = *call->failure;
    return call->failure ? call->failure->status : PSKV_OK;
}

void pskv_client_release(pskv_client *client, pskv_call *call)
{
    PSKV_ASSERT(pskv_call_is_over(call) && call->num_waiters == 0);
    call->released = true;
    if (call->finished)
        pskv_call_free(client, call);
}

void pskv_client_await(pskv_client *client, pskv_call *call, bool waiting, uint64_t now_us)
{
    client->progress++;
    if (waiting && call->num_waiters++ == 0) {
        call->awaited_since_us = now_us;
        TAILQ_INSERT_TAIL(&client->awaited, call, awaited_link);
    } else if (!waiting && --call->num_waiters == 0) {
        TAILQ_REMOVE(&client->awaited, call, awaited_link);
    }
}
