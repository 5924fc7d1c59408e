#include "worker/lib/core/key_queue.h"

#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "worker/lib/core/row_batch.h"

static void count_chunks(const pskv_key_queues *queues, pskv_op *op)
{
    /* For a worker, any one chunk knows the version. An observer takes the lowest of all. */
    op->num_chunks =
        op->flags || pskv_context_is_observer(queues->context) ? op->key->spec.num_chunks : 1;
    op->unanswered = op->unreceived = op->num_chunks;
    op->chunks = op->num_chunks <= sizeof op->few_chunks ? op->few_chunks
                                                         : pskv_memory_new(op->num_chunks, 1);
    for (uint32_t chunk = 0; op->row_batch && chunk < op->num_chunks; chunk++) {
        if (op->row_batch->parts[chunk].flags == 0) {
            op->chunks[chunk] = PSKV_CHUNK_ANSWERED;
            op->unanswered--;
        }
    }
}

void pskv_key_queues_send_alone(pskv_key_queues *queues, pskv_op *op, uint32_t chunk,
                                uint64_t order)
{
    op->chunks[chunk] = PSKV_CHUNK_QUEUED;
    pskv_send_queue_push(&pskv_links_of_chunk(queues->links, &op->key->spec, chunk)->queue,
                         (pskv_queued){op, order, op->call->priority, chunk, .alone = true});
    queues->context->due.data = true;
}

/* A pull follows the push before it chunk by chunk, so that both directions of a link are busy. */
static void start_follower(pskv_key_queues *queues, const pskv_op *first)
{
    pskv_op *next = STAILQ_NEXT(first, link);
    if (!next || next->chunks || first->num_chunks < 2 || next->generation != first->generation ||
        !(first->flags & PSKV_PIECE_PUSH) || (first->flags & PSKV_PIECE_PULL) ||
        (next->flags & (PSKV_PIECE_PUSH | PSKV_PIECE_PULL)) != PSKV_PIECE_PULL)
        return;
    count_chunks(queues, next);
    for (uint32_t chunk = 0; chunk < first->num_chunks; chunk++)
        if (first->chunks[chunk] == PSKV_CHUNK_ANSWERED &&
            next->chunks[chunk] != PSKV_CHUNK_ANSWERED)
            pskv_key_queues_send_alone(queues, next, chunk, PSKV_FIRST_IN_ORDER);
}

/* The tables of a call go partition by partition, which is how their records lie. Each partition
 * then gets all its pieces together. */
static void queue_rows(pskv_key_queues *queues, pskv_op *op)
{
    const pskv_call *call = op->call;
    for (uint32_t chunk = 0; chunk < op->num_chunks; chunk++) {
        uint32_t partition =
            pskv_key_partition(&op->key->spec, chunk, queues->links->num_partitions);
        if (op->chunks[chunk] != PSKV_CHUNK_ANSWERED)
            pskv_key_queues_send_alone(queues, op, chunk,
                                       call->first_order + partition * call->num_ops +
                                           (uint64_t)(op - call->ops));
    }
}

static void queue_dense(pskv_key_queues *queues, pskv_op *op)
{
    const pskv_key_spec *spec = &op->key->spec;
    pskv_queued entry = {.op = op, .order = ++queues->next_order, .priority = op->call->priority};
    for (; entry.chunk < PSKV_MIN(op->num_chunks, spec->spread); entry.chunk++)
        pskv_send_queue_push(&pskv_links_of_chunk(queues->links, spec, entry.chunk)->queue, entry);
    queues->context->due.data = true;
}

static void take_serials(pskv_op *op)
{
    op->serial = op->key->serial + 1;
    op->key->serial += op->row_batch ? op->row_batch->num_parts : 1;
}

static bool needs_one_version(const pskv_op *op)
{
    const pskv_key_spec *spec = &op->key->spec;
    return op->flags == PSKV_PIECE_PULL && !spec->table && spec->mode == PSKV_MODE_SYNC &&
           spec->num_chunks > 1;
}

/* An observer's op can take several passes over the chunks, each with a higher serial. */
static void begin_pass(const pskv_key_queues *queues, pskv_op *op)
{
    const pskv_context *context = queues->context;
    pskv_reading *reading = &op->key->reading;
    pskv_aim aim = op->call->aim;
    if (reading->is_probing) {
        aim = pskv_reading_aim(reading, context->now_us, context->member.patience.silence_us);
        reading->is_probing = false;
        op->flags = PSKV_PIECE_PULL;
    } else if (reading->lead > 0 && needs_one_version(op)) {
        reading->is_probing = true;
        op->flags = 0;
    }
    pskv_reading_begin(reading, aim, context->now_us);
    take_serials(op);
}

/* Returns whether the op needs another. */
static bool end_pass(const pskv_context *context, const pskv_op *op)
{
    pskv_reading *reading = &op->key->reading;
    op->key->version = reading->found.lowest;
    return reading->is_probing ||
           (needs_one_version(op) && !pskv_context_is_served(context) &&
            !pskv_reading_judge(reading, context->now_us, context->member.patience.silence_us));
}

/* Starts the key's first op, if its generation has come, and a pull that can follow it. */
static void start_first(pskv_key_queues *queues, pskv_known_key *key)
{
    pskv_op *op = STAILQ_FIRST(&key->ops);
    if (!op->chunks && op->generation == queues->context->generation) {
        if (pskv_context_is_observer(queues->context))
            begin_pass(queues, op);
        count_chunks(queues, op);
        (op->row_batch ? queue_rows : queue_dense)(queues, op);
    }
    start_follower(queues, op);
}

/* Has the key's watches end at once, if they wait for more than this version. A chunk that has
 * parked the request is sent it again, with no aim. */
static void hurry(pskv_key_queues *queues, pskv_known_key *key, uint64_t version)
{
    pskv_op *op = key->awaited_version > version ? STAILQ_FIRST(&key->ops) : NULL;
    key->awaited_version = version;
    for (; op; op = STAILQ_NEXT(op, link)) {
        if (op->call->aim.version <= version)
            continue;
        op->call->aim = (pskv_aim){0};
        if (op->chunks)
            key->reading.aim = op->call->aim;
        for (uint32_t chunk = 0; op->chunks && chunk < op->num_chunks; chunk++) {
            if (op->chunks[chunk] != PSKV_CHUNK_PARKED)
                continue;
            pskv_links_of_chunk(queues->links, &key->spec, chunk)->num_parked--;
            pskv_key_queues_send_alone(queues, op, chunk, PSKV_FIRST_IN_ORDER);
        }
    }
}

void pskv_key_queues_end_watches(pskv_key_queues *queues)
{
    pskv_calls_end_key_watches(queues->calls);
    pskv_known_key *key;
    TAILQ_FOREACH (key, &queues->busy_keys, busy_link)
        hurry(queues, key, 0);
}

static void append(pskv_key_queues *queues, pskv_op *op)
{
    pskv_known_key *key = op->key;
    if (pskv_context_is_observer(queues->context))
        hurry(queues, key, op->call->aim.version);
    else
        take_serials(op);
    if (STAILQ_EMPTY(&key->ops))
        TAILQ_INSERT_TAIL(&queues->busy_keys, key, busy_link);
    STAILQ_INSERT_TAIL(&key->ops, op, link);
    start_first(queues, key);
}

void pskv_key_queues_add(pskv_key_queues *queues, pskv_op *op)
{
    pskv_known_key *key = op->key;
    pskv_context *context = queues->context;
    op->generation = context->generation;
    if (pskv_context_is_served(context) && !op->call->served)
        op->call->served = pskv_checkpoints_read_hold(
            &context->served,
            context->snapshot_of_caller ? context->snapshot_of_caller(context->driver) : 0);
    /* A first value belongs to no generation: nobody can use the key before it is stored. */
    if (!(op->flags & PSKV_PIECE_INIT)) {
        op->generation += queues->context->num_collectives;
        queues->open_ops += queues->context->num_collectives == 0;
    }
    if (key->pushes_in != op->generation)
        key->pushes = 0;
    key->pushes_in = op->generation;
    op->round = key->pushes;
    key->pushes += (op->flags & PSKV_PIECE_PUSH) != 0;
    if (key->spec.mode == PSKV_MODE_SYNC)
        queues->rounds = PSKV_MAX(queues->rounds, key->pushes);
    key->rule_is_unsent &= !(op->flags & PSKV_PIECE_PUSH);
    append(queues, op);
}

static void forget_answers(pskv_op *op)
{
    if (op->chunks != op->few_chunks)
        free(op->chunks);
    op->chunks = NULL;
    memset(op->few_chunks, 0, sizeof op->few_chunks);
    op->num_chunks = 0;
}

/* Starts a pull, or a request for the version, again after it was answered. */
static void repeat(pskv_key_queues *queues, pskv_op *op)
{
    forget_answers(op);
    op->done = false;
    if (op->row_batch)
        pskv_row_batch_rewind(op);
    if (op->row_batch && op->row_batch->lookup)
        op->row_batch->lookup->num_owed++;
    queues->open_ops++;
    append(queues, op);
}

/* For an observer's call that has read some chunks before a restore, and some after it. */
static void read_again(pskv_key_queues *queues, pskv_call *call)
{
    call->first_restore = UINT32_MAX;
    call->last_restore = 0;
    call->aim = (pskv_aim){0};
    call->open_ops = call->unreceived_ops = call->num_ops;
    for (size_t i = 0; i < call->num_ops; i++)
        repeat(queues, &call->ops[i]);
}

static void report(const pskv_key_queues *queues, const pskv_known_key *key,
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
        const pskv_route *route = &queues->links->all[deferred_error.culprit].route;
        pskv_fail(&failure, deferred_error.status,
                  "server %u on %s is full, so table %s keeps the rows that it has there, but gets "
                  "no new ones, and no update by a rule that needs more state: add servers, give "
                  "the table a max_bytes, or raise PSKV_SERVER_MEMORY",
                  route->server, route->host, pskv_quote(key->spec.name).text);
    }
    pskv_call_set_failure(call, &failure);
}

static void report_once(pskv_key_queues *queues, pskv_known_key *key, pskv_call *call)
{
    if (key->unreported.status == PSKV_OK)
        return;
    report(queues, key, key->unreported, call);
    key->unreported.status = PSKV_OK;
    queues->num_unreported--;
}

static void deliver(pskv_key_queues *queues, pskv_op *op)
{
    pskv_known_key *key = op->key;
    if (op->flags & PSKV_PIECE_PULL)
        report_once(queues, key, op->call);
    if (op->deferred_error.status != PSKV_OK && !op->call->returns_early) {
        report(queues, key, op->deferred_error, op->call);
    } else if (op->deferred_error.status != PSKV_OK && key->unreported.status == PSKV_OK) {
        /* Even if the push has not returned yet: every worker then hears of it in the same call. */
        key->unreported = op->deferred_error;
        queues->num_unreported++;
    }
    if (op->row_batch)
        pskv_row_batch_finish(op);
    if (op->flags == 0) {
        *(uint64_t *)op->out = key->version;
        key->highest_version = PSKV_MAX(key->highest_version, key->version);
    }
}

void pskv_key_queues_complete(pskv_key_queues *queues, pskv_op *op)
{
    pskv_known_key *key = op->key;
    if (pskv_context_is_observer(queues->context) && end_pass(queues->context, op)) {
        forget_answers(op);
        start_first(queues, key);
        return;
    }
    STAILQ_REMOVE_HEAD(&key->ops, link);
    const pskv_op *next = STAILQ_FIRST(&key->ops);
    if (next)
        start_first(queues, key);
    else
        TAILQ_REMOVE(&queues->busy_keys, key, busy_link);

    deliver(queues, op);
    if (op->flags & PSKV_PIECE_INIT) {
        key->usable = true;
        pskv_context_send(queues->context,
                          &(pskv_control){.type = PSKV_KEY_STORED, .spec.name = key->spec.name});
        pskv_call_finish_op(queues->calls, op);
        return;
    }
    if (op->has_version)
        key->version_in = op->generation + 1;
    queues->context->stats.pushes += (op->flags & PSKV_PIECE_PUSH) != 0;
    queues->context->stats.pulls += (op->flags & PSKV_PIECE_PULL) != 0;
    queues->open_ops--;
    if (queues->context->num_collectives > 0 &&
        (!next || next->generation != queues->context->generation)) {
        pskv_sit_outs_list(queues->sit_outs, key);
        queues->context->due.data = true;
    }
    pskv_call *call = op->call;
    if (call->open_ops == 1 && call->first_restore < call->last_restore)
        read_again(queues, call);
    else
        pskv_call_finish_op(queues->calls, op);
}

void pskv_key_queues_report_errors(pskv_key_queues *queues, pskv_call *call)
{
    for (size_t id = 0; id < queues->keys->capacity && queues->num_unreported > 0; id++)
        if (queues->keys->by_id[id])
            report_once(queues, queues->keys->by_id[id], call);
}

void pskv_key_queues_postpone(pskv_key_queues *queues, uint32_t generations)
{
    pskv_known_key *key;
    TAILQ_FOREACH (key, &queues->busy_keys, busy_link) {
        pskv_op *op;
        STAILQ_FOREACH (op, &key->ops, link)
            op->generation += generations;
        key->pushes_in += generations;
    }
}

void pskv_key_queues_resume(pskv_key_queues *queues)
{
    pskv_known_key *key;
    TAILQ_FOREACH (key, &queues->busy_keys, busy_link) {
        const pskv_op *op;
        STAILQ_FOREACH (op, &key->ops, link)
            queues->open_ops += key->usable && op->generation == queues->context->generation;
        start_first(queues, key);
    }
}

void pskv_key_queues_abandon(pskv_key_queues *queues)
{
    pskv_known_key *key;
    TAILQ_FOREACH (key, &queues->busy_keys, busy_link)
        STAILQ_INIT(&key->ops);
    TAILQ_INIT(&queues->busy_keys);
}
