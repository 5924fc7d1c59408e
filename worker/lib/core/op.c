/* Each key's queue of ops: starting the first, and what follows when it is answered. */
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "worker/lib/core/state.h"

static void append(pskv_client *client, pskv_op *op)
{
    pskv_known_key *key = op->key;
    op->serial = key->serial + 1;
    key->serial += op->row_batch ? pskv_row_batch_num_parts(op) : 1;
    if (STAILQ_EMPTY(&key->ops))
        TAILQ_INSERT_TAIL(&client->busy_keys, key, busy_link);
    STAILQ_INSERT_TAIL(&key->ops, op, link);
    pskv_op_start_first(client, key);
}

void pskv_op_enqueue(pskv_client *client, pskv_op *op)
{
    pskv_known_key *key = op->key;
    op->generation = client->generation;
    /* A first value belongs to no generation: nobody can use the key before it is stored. */
    if (!(op->flags & PSKV_PIECE_INIT)) {
        pskv_collective_seek_admission(client);
        op->generation += client->num_collectives;
        client->open_ops += client->num_collectives == 0;
    }
    if (key->pushes_in != op->generation)
        key->pushes = 0;
    key->pushes_in = op->generation;
    op->round = key->pushes;
    key->pushes += (op->flags & PSKV_PIECE_PUSH) != 0;
    if (key->spec.mode == PSKV_MODE_SYNC)
        client->rounds = PSKV_MAX(client->rounds, key->pushes);
    key->rule_is_unsent &= !(op->flags & PSKV_PIECE_PUSH);
    append(client, op);
}

void pskv_op_repeat(pskv_client *client, pskv_op *op)
{
    if (op->chunks != op->few_chunks)
        free(op->chunks);
    op->chunks = NULL;
    memset(op->few_chunks, 0, sizeof op->few_chunks);
    op->num_chunks = op->heavy_received = 0;
    op->done = false;
    if (op->row_batch)
        pskv_row_batch_rewind(op);
    client->open_ops++;
    append(client, op);
}

static void count_chunks(const pskv_client *client, pskv_op *op)
{
    /* For a worker, any one chunk knows the version. An observer's is that of the last to have it.
     */
    op->num_chunks = op->flags || pskv_client_is_observer(client) ? op->key->spec.num_chunks : 1;
    op->unanswered = op->unreceived = op->num_chunks;
    op->chunks = op->num_chunks <= sizeof op->few_chunks ? op->few_chunks
                                                         : pskv_memory_new(op->num_chunks, 1);
}

void pskv_op_send_alone(pskv_client *client, pskv_op *op, uint32_t chunk, uint64_t order)
{
    uint32_t partition = pskv_key_partition(&op->key->spec, chunk, client->num_links);
    op->chunks[chunk] = PSKV_CHUNK_QUEUED;
    pskv_send_queue_push(&client->links[partition].queue,
                         (pskv_run){op, order, op->call->priority, chunk, .alone = true});
    client->news.data = true;
}

/* A pull follows the push before it chunk by chunk, so that both directions of a link are busy. */
static void start_follower(pskv_client *client, const pskv_op *first)
{
    pskv_op *next = STAILQ_NEXT(first, link);
    if (!next || next->chunks || first->num_chunks < 2 || next->generation != first->generation ||
        !(first->flags & PSKV_PIECE_PUSH) || (first->flags & PSKV_PIECE_PULL) ||
        (next->flags & (PSKV_PIECE_PUSH | PSKV_PIECE_PULL)) != PSKV_PIECE_PULL)
        return;
    count_chunks(client, next);
    for (uint32_t chunk = 0; chunk < first->num_chunks; chunk++)
        if (first->chunks[chunk] == PSKV_CHUNK_ANSWERED)
            pskv_op_send_alone(client, next, chunk, PSKV_FIRST_IN_ORDER);
}

void pskv_op_start_first(pskv_client *client, pskv_known_key *key)
{
    pskv_op *op = STAILQ_FIRST(&key->ops);
    if (!op->chunks && op->generation == client->generation) {
        count_chunks(client, op);
        pskv_run run = {.op = op, .order = ++client->next_order, .priority = op->call->priority};
        for (; run.chunk < PSKV_MIN(op->num_chunks, client->num_links); run.chunk++) {
            uint32_t partition = pskv_key_partition(&key->spec, run.chunk, client->num_links);
            pskv_send_queue_push(&client->links[partition].queue, run);
        }
        client->news.data = true;
    }
    start_follower(client, op);
}

static void report(const pskv_client *client, const pskv_known_key *key,
                   pskv_deferred_error deferred_error, pskv_call *call)
{
    pskv_error failure;
    if (deferred_error.status == PSKV_ERR_NONFINITE && deferred_error.culprit == PSKV_NO_CULPRIT) {
        pskv_fail(&failure, deferred_error.status,
                  "an update of key %s left out elements that would not have stayed finite in %s: "
                  "lower the learning rate, or clip the gradients",
                  pskv_quote(key->spec.name).text, pskv_dtype_name(key->spec.dtype));
    } else if (deferred_error.status == PSKV_ERR_NONFINITE) {
        pskv_fail(&failure, deferred_error.status,
                  "a round of key %s was skipped: worker %u pushed NaN or infinity, or values that "
                  "would overflow",
                  pskv_quote(key->spec.name).text, deferred_error.culprit);
    } else {
        const pskv_route *route = &client->links[deferred_error.culprit].route;
        pskv_fail(&failure, deferred_error.status,
                  "server %u on %s is full, so table %s keeps the rows that it has there, but gets "
                  "no new ones, and no update by a rule that needs more state: add servers, give "
                  "the table a max_bytes, or raise PSKV_SERVER_MEMORY",
                  route->server, route->host, pskv_quote(key->spec.name).text);
    }
    pskv_call_set_failure(call, &failure);
}

void pskv_op_tell_deferred_error(pskv_client *client, pskv_known_key *key, pskv_call *call)
{
    if (key->untold.status == PSKV_OK)
        return;
    report(client, key, key->untold, call);
    key->untold.status = PSKV_OK;
    client->num_untold--;
}

static void deliver(pskv_client *client, pskv_op *op)
{
    pskv_known_key *key = op->key;
    if (op->flags & PSKV_PIECE_PULL)
        pskv_op_tell_deferred_error(client, key, op->call);
    if (op->deferred_error.status != PSKV_OK && !op->call->returns_early) {
        report(client, key, op->deferred_error, op->call);
    } else if (op->deferred_error.status != PSKV_OK && key->untold.status == PSKV_OK) {
        /* Even if the push has not returned yet: every worker then hears of it in the same call. */
        key->untold = op->deferred_error;
        client->num_untold++;
    }
    if (op->row_batch)
        pskv_row_batch_finish(op);
    if (op->flags == 0) {
        *(uint64_t *)op->out = key->version;
        key->highest_version = PSKV_MAX(key->highest_version, key->version);
    }
}

void pskv_op_complete(pskv_client *client, pskv_op *op)
{
    pskv_known_key *key = op->key;
    STAILQ_REMOVE_HEAD(&key->ops, link);
    const pskv_op *next = STAILQ_FIRST(&key->ops);
    if (next)
        pskv_op_start_first(client, key);
    else
        TAILQ_REMOVE(&client->busy_keys, key, busy_link);

    deliver(client, op);
    if (op->flags & PSKV_PIECE_INIT) {
        pskv_keys_stored(client, key);
        pskv_call_finish_op(client, op);
        return;
    }
    key->version_in = op->generation + 1;
    client->stats.pushes += (op->flags & PSKV_PIECE_PUSH) != 0;
    client->stats.pulls += (op->flags & PSKV_PIECE_PULL) != 0;
    client->open_ops--;
    if (client->num_collectives > 0 && (!next || next->generation != client->generation))
        pskv_collective_key_done(client, key);
    pskv_call_finish_op(client, op);
    if (client->open_ops == 0)
        pskv_collective_try_arrive(client);
}
