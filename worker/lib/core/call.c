#include "worker/lib/core/call.h"

#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/lib/core/row_batch.h"

/* What an op and its share of a call and a ticket take, here and in a language's bindings. */
#define OP_BYTES 1024

pskv_call *pskv_call_new(pskv_calls *calls, size_t num_ops)
{
    pskv_call *call = pskv_memory_new(1, sizeof *call + num_ops * sizeof(pskv_op));
    call->num_ops = call->open_ops = call->unreceived_ops = num_ops;
    call->weight = 1;
    call->first_restore = UINT32_MAX;
    for (size_t i = 0; i < num_ops; i++)
        call->ops[i].call = call;
    calls->context->progress++;
    return call;
}

void pskv_call_start(pskv_calls *calls, pskv_call *call)
{
    TAILQ_INSERT_TAIL(&calls->unfinished, call, link);
}

void pskv_call_free(pskv_calls *calls, pskv_call *call)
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
    calls->copied_bytes -= call->charged_bytes;
    pskv_buffer_unref(call->values);
    pskv_buffer_unref(call->borrowed);
    pskv_buffer_unref(call->gathered);
    pskv_buffer_unref(call->spans_owner);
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

void pskv_call_finish(pskv_calls *calls, pskv_call *call)
{
    TAILQ_REMOVE(&calls->unfinished, call, link);
    call->finished = true;
    pskv_checkpoints_read_let_go(&calls->context->served, &calls->context->member.channel,
                                 call->served);
    calls->backlog_bytes -= call->backlog_bytes;
    if (call->released)
        pskv_call_free(calls, call);
    else
        calls->context->due.calls = true;
}

static bool has_long_queue(const pskv_known_key *key)
{
    const pskv_op *op = STAILQ_FIRST(&key->ops);
    for (int count = 1; op && count < PSKV_FREE_REQUESTS; count++)
        op = STAILQ_NEXT(op, link);
    return op;
}

/* The caller's buffers count, as bindings keep them alive for a ticket that was dropped. One that
 * is given again and again takes no more memory, and shows in the first ops of the queue. */
static uint64_t count_backlog(const pskv_op *op)
{
    bool new_value = op->value && !op->row_batch && op->value != op->out, new_out = op->out;
    const pskv_op *earlier = STAILQ_FIRST(&op->key->ops);
    for (int count = 0; earlier && count < PSKV_FREE_REQUESTS; count++) {
        new_value &= op->value != earlier->value;
        new_out &= op->out != earlier->out;
        earlier = STAILQ_NEXT(earlier, link);
    }
    return OP_BYTES + (new_value + new_out) * op->bytes;
}

pskv_call *pskv_calls_reserve(pskv_calls *calls, pskv_call *call)
{
    pskv_known_key *key = NULL;
    for (size_t i = 0; i < call->num_ops && !key; i++)
        key = has_long_queue(call->ops[i].key) ? call->ops[i].key : NULL;
    if (!key)
        return NULL;
    uint64_t bytes = call->packed_bytes;
    for (size_t i = 0; i < call->num_ops; i++)
        bytes += count_backlog(&call->ops[i]);
    if (calls->backlog_bytes + bytes <= PSKV_MAX_BACKLOG_BYTES) {
        calls->backlog_bytes += call->backlog_bytes = bytes;
        return NULL;
    }
    /* Its op is in no queue. It names the key, also for the report of a deadlock. */
    pskv_call *wait = pskv_call_new(calls, 1);
    wait->ops[0].key = key;
    wait->bytes = bytes;
    pskv_call_start(calls, wait);
    LIST_INSERT_HEAD(&calls->waiting_for_room, wait, room_link);
    return wait;
}

void pskv_call_finish_op(pskv_calls *calls, pskv_op *op)
{
    op->done = true;
    if (--op->call->open_ops == 0)
        pskv_call_finish(calls, op->call);
    for (pskv_call *wait = LIST_FIRST(&calls->waiting_for_room), *next; wait; wait = next) {
        next = LIST_NEXT(wait, room_link);
        if (calls->backlog_bytes + wait->bytes <= PSKV_MAX_BACKLOG_BYTES ||
            !has_long_queue(wait->ops[0].key)) {
            LIST_REMOVE(wait, room_link);
            pskv_call_finish(calls, wait);
        }
    }
}

void pskv_calls_init(pskv_calls *calls, pskv_context *context)
{
    calls->context = context;
    TAILQ_INIT(&calls->unfinished);
    TAILQ_INIT(&calls->awaited);
}

void pskv_calls_abandon(pskv_calls *calls)
{
    pskv_map_clear(&calls->queries);
    LIST_INIT(&calls->waiting_for_room);
    for (pskv_call *call = TAILQ_FIRST(&calls->unfinished), *next; call; call = next) {
        next = TAILQ_NEXT(call, link);
        pskv_call_set_failure(call, &calls->context->member.outcome);
        pskv_call_finish(calls, call);
    }
}

void pskv_calls_end_key_watches(pskv_calls *calls)
{
    for (pskv_call *call = TAILQ_FIRST(&calls->unfinished), *next; call; call = next) {
        next = TAILQ_NEXT(call, link);
        if (call->awaits_keys)
            pskv_call_finish(calls, call);
    }
}

void pskv_calls_ask(pskv_calls *calls, pskv_op *op, pskv_control *question)
{
    op->name = question->spec.name;
    op->query = question->query = ++calls->next_query;
    question->first_query = op->call->ops[0].query;
    pskv_map_put(&calls->queries, &op->query, sizeof op->query, op);
    pskv_context_send(calls->context, question);
}

pskv_op *pskv_calls_take_answer(pskv_calls *calls, const pskv_control *answer)
{
    return pskv_map_remove(&calls->queries, &answer->query, sizeof answer->query);
}
