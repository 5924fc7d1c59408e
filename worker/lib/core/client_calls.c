/* What the API tells and asks the core about calls, and the calls of collectives and checkpoints.
 */
#include "common/base/error.h"
#include "worker/lib/core/modules.h"

pskv_status pskv_client_check_worker(const pskv_client *client, const char *call, pskv_error *error)
{
    return pskv_context_is_observer(&client->context) || client->is_read_only
               ? pskv_fail(error, PSKV_ERR_ARGUMENT,
                           "%s is for workers: a store that is attached to a %s can only read",
                           call, client->is_read_only ? "checkpoint" : "job")
               : PSKV_OK;
}

bool pskv_client_is_returning(const pskv_client *client)
{
    return client->context.returning && client->context.num_collectives == 0;
}

pskv_call *pskv_client_open(pskv_client *client)
{
    client->context.opening = pskv_call_new(&client->calls, 0);
    pskv_call_start(&client->calls, client->context.opening);
    return client->context.opening;
}

pskv_call *pskv_client_collective(pskv_client *client, pskv_collective kind, pskv_buffer *gathered)
{
    return pskv_collectives_add(&client->collectives, kind, gathered);
}

void pskv_client_coordinated(pskv_client *client, pskv_call *call, const pskv_error *outcome,
                             pskv_buffer *result, bool goes_on)
{
    pskv_channel *channel = &client->context.member.channel;
    call->must_coordinate = false;
    client->context.progress++;
    if (result && !client->context.failed)
        pskv_channel_send_gather(channel, pskv_slice_of(result));
    if (!client->context.failed)
        pskv_channel_send(
            channel,
            &(pskv_control){.type = PSKV_PERFORMED, .outcome = *outcome, .is_saving = goes_on});
    pskv_buffer_unref(result);
}

void pskv_client_saved(pskv_client *client, const pskv_error *outcome)
{
    if (!client->context.failed)
        pskv_context_send(&client->context, &(pskv_control){PSKV_SAVED, .outcome = *outcome});
}

void pskv_client_note_save_seen(pskv_client *client)
{
    client->collectives.unreported.status = PSKV_OK;
}

pskv_call *pskv_call_take_background(pskv_call *call)
{
    pskv_call *background = call->background;
    call->background = NULL;
    return background;
}

/* Starts a call of the coordinator. It is finished at once if the store has failed. */
static pskv_call *start_unless_failed(pskv_client *client, size_t num_ops)
{
    pskv_call *call = pskv_call_new(&client->calls, num_ops);
    pskv_call_start(&client->calls, call);
    if (client->context.failed)
        pskv_calls_abandon(&client->calls);
    return call;
}

pskv_call *pskv_client_checkpoint_op(pskv_client *client, uint32_t partition,
                                     pskv_checkpoint_op checkpoint_op, pskv_slice payload)
{
    pskv_call *call = start_unless_failed(client, 0);
    if (!call->finished)
        pskv_checkpoint_ops_send(&client->checkpoint_ops, call, partition, checkpoint_op, payload);
    return call;
}

pskv_call *pskv_client_residual(pskv_client *client, const pskv_key_spec *spec,
                                pskv_residual_block block, pskv_slice to_add)
{
    pskv_call *call = start_unless_failed(client, 1);
    call->is_relayed = true;
    pskv_control request = {to_add.owner ? PSKV_RESIDUAL_ADD : PSKV_RESIDUAL_READ, .spec = *spec,
                            .block = block, .payload = to_add};
    if (!call->finished)
        pskv_calls_ask(&client->calls, call->ops, &request);
    return call;
}

pskv_call *pskv_client_reserve(pskv_client *client, pskv_call *call)
{
    return pskv_calls_reserve(&client->calls, call);
}

void pskv_client_release(pskv_client *client, pskv_call *call)
{
    PSKV_ASSERT(pskv_call_is_over(call) && call->num_waiters == 0);
    call->released = true;
    if (call->finished)
        pskv_call_free(&client->calls, call);
}

void pskv_client_await(pskv_client *client, pskv_call *call, bool waiting, uint64_t now_us)
{
    client->context.progress++;
    if (waiting && call->num_waiters++ == 0) {
        call->awaited_since_us = now_us;
        TAILQ_INSERT_TAIL(&client->calls.awaited, call, awaited_link);
    } else if (!waiting && --call->num_waiters == 0) {
        TAILQ_REMOVE(&client->calls.awaited, call, awaited_link);
    }
}

void pskv_client_time_wait(pskv_client *client, bool waiting, uint64_t now_us)
{
    client->context.now_us = now_us;
    pskv_wait_time_thread(&client->wait_time, waiting);
}

pskv_row_context pskv_client_row_context(const pskv_client *client)
{
    return (pskv_row_context){client->context.kernels, client->config.pool,
                              client->links.num_partitions};
}

bool pskv_call_is_over(const pskv_call *call)
{
    return call->finished || call->copied || call->must_copy || call->must_coordinate ||
           (call->returns_early && call->unreceived_ops == 0);
}

bool pskv_call_is_borrowing(const pskv_call *call)
{
    const pskv_buffer *count = call->copied ? call->borrowed : call->values;
    return count && pskv_buffer_is_shared(count);
}

pskv_status pskv_call_outcome(const pskv_call *call, pskv_error *error)
{
    if (call->failure && error)
        *error = *call->failure;
    return call->failure ? call->failure->status : PSKV_OK;
}

uint64_t pskv_call_own_bytes(const pskv_call *call)
{
    return sizeof *call + call->num_ops * sizeof(pskv_op) + call->packed_bytes;
}

uint64_t pskv_call_load_bytes(const pskv_call *call)
{
    return call->load_bytes;
}

bool pskv_call_gives_first_rows(const pskv_call *call)
{
    return call->gives_first_rows;
}

void pskv_call_lend_spans(pskv_call *call, const pskv_span *spans, size_t count, pskv_buffer *owner)
{
    call->spans_owner = pskv_buffer_ref(owner);
    call->spans = spans;
    call->num_spans = count;
}

pskv_buffer *pskv_call_take_gathered(pskv_call *call)
{
    pskv_buffer *gathered = call->gathered;
    call->gathered = NULL;
    return gathered;
}

bool pskv_call_must_coordinate(const pskv_call *call)
{
    return call->must_coordinate;
}

bool pskv_call_has_result(const pskv_call *call)
{
    return call->has_result;
}

bool pskv_call_was_skipped(const pskv_call *call)
{
    return call->was_skipped;
}

pskv_checkpoint_op pskv_call_checkpoint_result(const pskv_call *call, pskv_slice *bytes)
{
    *bytes = pskv_slice_ref(call->checkpoint_bytes);
    return call->checkpoint_result;
}
