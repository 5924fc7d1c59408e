/* Turning a push, pull or pushpull into ops: checking the call, then its values. */
#include "worker/lib/core/transfer.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/id_set.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/model/optimizer.h"
#include "worker/lib/core/feedback.h"
#include "worker/lib/core/row_batch.h"
#include "worker/lib/core/rules.h"

#define KEYS_AHEAD 4
/* Larger pushes of rows are rare, and lent they would count in the memory of the servers too. */
#define MOST_POOLED_CALL_BYTES ((uint64_t)16 << 20)
#define LOOKUP_BYTES_PER_ID 20 /* at most, until the call is released */

/* Up to this size, copying a push takes less time than waiting for its receipt. */
#define CHEAP_COPY_BYTES ((size_t)1 << 20)

static pskv_status check_item(const pskv_item *item, uint16_t verbs, const pskv_key_spec *spec,
                              pskv_error *error)
{
    bool push = verbs & PSKV_PIECE_PUSH, pull = verbs & PSKV_PIECE_PULL;
    if (spec->table)
        return pskv_fail(error, PSKV_ERR_MISMATCH, "is a table: use push_rows and pull_rows");
    if (item->dtype != spec->dtype)
        return pskv_fail(error, PSKV_ERR_MISMATCH, "has dtype %s, but the call gives %s",
                         pskv_dtype_name(spec->dtype), pskv_dtype_name(item->dtype));
    if (item->count != spec->count)
        return pskv_fail(error, PSKV_ERR_MISMATCH,
                         "has %" PRIu64 " elements, in shape %s, but the call gives %" PRIu64,
                         spec->count, pskv_phrase_shape(spec->shape, spec->ndim).text, item->count);
    if (spec->count > 0 && ((push && !item->value) || (pull && !item->out)))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "needs %s, but it is NULL",
                         push && !item->value ? "a value to push" : "memory to pull into");
    return PSKV_OK;
}

static pskv_status check_rows(const pskv_row_item *rows, uint16_t verbs, const pskv_key_spec *spec,
                              pskv_error *error)
{
    if (!spec->table)
        return pskv_fail(error, PSKV_ERR_MISMATCH, "is not a table: use push and pull");
    if ((rows->dtype != spec->dtype && rows->dtype != pskv_dtype_wide(spec->dtype)) ||
        rows->dim != spec->count)
        return pskv_fail(error, PSKV_ERR_MISMATCH,
                         "has rows of %" PRIu64 " %s, but the call gives rows of %u %s",
                         spec->count, pskv_dtype_name(spec->dtype), rows->dim,
                         pskv_dtype_name(rows->dtype));
    if (rows->count > PSKV_MAX_IDS)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "takes at most 2^30 ids in a call");
    if (rows->count > 0 && (!rows->ids || !(verbs & PSKV_PIECE_PUSH ? rows->values : rows->out)))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "needs ids and rows, but one is NULL");
    return PSKV_OK;
}

static pskv_status check_push(const pskv_client *client, const pskv_transfer *transfer,
                              const pskv_known_key *key, pskv_error *error)
{
    if (transfer->options.weighted && key->spec.reduce != PSKV_MEAN)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "key %s reduces by sum, which takes no weight: init it with reduce mean",
                         pskv_quote(key->spec.name).text);
    if (key->spec.mode != PSKV_MODE_SYNC &&
        (!key->optimizer || pskv_optimizer_in(key->optimizer)->rule == PSKV_RULE_NONE))
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "key %s applies each push on arrival, so it needs a rule: give it an "
                         "optimizer, Add or Assign",
                         pskv_quote(key->spec.name).text);
    if (key->overruled)
        return pskv_rules_refuse(key, error);
    if (client->collectives.saved_alone && key->spec.mode == PSKV_MODE_SYNC)
        return pskv_fail(error, PSKV_ERR_MISMATCH,
                         "this worker waited in save or restore while others, which did not call "
                         "it, trained on without it: every worker must call it after the same "
                         "step. Where that is meant, call barrier next");
    return PSKV_OK;
}

static pskv_status name_key(const pskv_key_spec *spec, pskv_status status, pskv_error *error)
{
    if (status != PSKV_OK && error)
        pskv_fail(error, status, "key %s %s", pskv_quote(spec->name).text, error->message);
    return status;
}

pskv_status pskv_rows_check(const pskv_row_item *rows, uint16_t verbs, const pskv_key_spec *spec,
                            pskv_error *error)
{
    return name_key(spec, check_rows(rows, verbs, spec, error), error);
}

/* The magnitude up to which a push's elements cannot overflow on their way to the rule: in the code
 * that they travel in, in the round's sum, by rescaling, or when they are squared. */
static double push_limit(const pskv_call *call, const pskv_op *op)
{
    const pskv_key_spec *spec = &op->key->spec;
    const pskv_optimizer *optimizer = pskv_optimizer_in(op->optimizer);
    double largest = pskv_dtype_largest(pskv_dtype_wide(spec->dtype));
    double rescale = optimizer ? fabs(optimizer->rescale) : 1;
    if (rescale > largest)
        return -1;
    double terms = spec->mode == PSKV_MODE_SYNC ? call->num_workers : 1;
    if (spec->table) /* all its rows might have one id */
        terms *= (double)PSKV_MAX(1, op->row_batch->num_ids);
    double growth = terms * fmax(1, call->weight);
    double limit = largest / growth / fmax(1, rescale);
    if (growth > 1 || rescale > 1 || (spec->table && pskv_key_has_16_bits(spec)))
        limit *= PSKV_SUM_MARGIN;
    if (optimizer && pskv_step_squares(optimizer->rule)) {
        double root = sqrt(largest) * PSKV_SUM_MARGIN;
        if (optimizer->clip == 0 || optimizer->clip > root)
            limit = fmin(limit, root / terms / rescale);
    }
    return spec->coding.kind ? fmin(limit, pskv_coding_limit(spec->coding)) : limit;
}

static bool is_optimized(const pskv_known_key *key)
{
    const pskv_optimizer *optimizer = pskv_optimizer_in(key->optimizer);
    return key->optimized || (optimizer && pskv_rule_is_optimizer(optimizer->rule));
}

bool pskv_client_keeps_finite(const pskv_client *client, const char *name)
{
    return client->check_finite && is_optimized(pskv_known_keys_usable(&client->keys, name));
}

/* Add and Assign take NaN and infinity as they come, but must not make any of finite values. */
static bool could_overflow(const pskv_op *op)
{
    const pskv_optimizer *optimizer = pskv_optimizer_in(op->optimizer);
    pskv_dtype dtype = op->key->spec.dtype;
    return optimizer && optimizer->rule != PSKV_RULE_NONE && pskv_dtype_is_float(dtype) &&
           push_limit(op->call, op) < pskv_dtype_largest(dtype);
}

pskv_status pskv_transfer_prepare_push(const pskv_client *client, const pskv_transfer *transfer,
                                       pskv_op *op, pskv_error *error)
{
    pskv_status status = check_push(client, transfer, op->key, error);
    if (status != PSKV_OK)
        return status;
    op->optimizer = pskv_buffer_ref(op->key->optimizer);
    if (!client->check_finite || op->call->weight == 0) {
        op->flags |= PSKV_PIECE_CHECKED;
        return PSKV_OK;
    }
    bool optimized = is_optimized(op->key);
    op->flags |= optimized ? PSKV_PIECE_CHECKED : 0;
    op->must_check_finite = optimized || could_overflow(op);
    op->call->load_bytes += op->must_check_finite ? op->bytes : 0;
    return PSKV_OK;
}

/* Successors can be fetched only one by one. Further on, the order of init is the best guess. */
static void look_ahead(const pskv_known_keys *keys, const pskv_known_key *key)
{
    pskv_known_key_prefetch(key->successor);
    size_t soon = key->spec.id + KEYS_AHEAD, later = soon + KEYS_AHEAD;
    if (later >= keys->capacity || !keys->by_id[soon])
        return;
    pskv_known_key_prefetch(keys->by_id[later]);
    pskv_memory_prefetch(keys->by_id[soon]->spec.name, 1);
}

/* Programs name their keys in the same order step after step, which spares the search. */
static pskv_known_key *find_key(const pskv_client *client, pskv_known_key *previous,
                                const char *name)
{
    pskv_known_key *key = previous ? previous->successor : NULL;
    if (!key || !name || !key->usable || strcmp(key->spec.name, name) != 0)
        key = pskv_known_keys_usable(&client->keys, name);
    if (previous)
        previous->successor = key;
    if (key)
        look_ahead(&client->keys, key);
    return key;
}

static pskv_status prepare_op(const pskv_client *client, const pskv_transfer *transfer,
                              size_t index, pskv_op *op, pskv_error *error)
{
    const pskv_row_item *rows = transfer->tables ? &transfer->tables[index] : NULL;
    op->key =
        find_key(client, index ? op[-1].key : NULL, rows ? rows->key : transfer->items[index].key);
    if (!op->key)
        return PSKV_ERR_NO_KEY;
    const pskv_key_spec *spec = &op->key->spec;
    pskv_status status =
        rows ? pskv_rows_check(rows, transfer->verbs, spec, error)
             : name_key(spec, check_item(&transfer->items[index], transfer->verbs, spec, error),
                        error);
    if (status != PSKV_OK)
        return status;
    op->flags = transfer->verbs;
    op->bytes = spec->count * pskv_dtype_size(rows ? rows->dtype : spec->dtype);
    op->value = rows ? rows->values : transfer->items[index].value;
    op->out = rows ? rows->out : transfer->items[index].out;
    if (rows) {
        op->bytes *= rows->count;
        op->flags |= transfer->options.no_create || client->is_read_only ? PSKV_PIECE_PEEK : 0;
        op->row_batch = pskv_row_batch_new(&op->key->spec);
        op->row_batch->ids = rows->ids;
        op->row_batch->num_ids = rows->count;
        op->row_batch->dtype = rows->dtype;
        op->call->load_bytes += op->bytes + rows->count * LOOKUP_BYTES_PER_ID;
        op->call->packed_bytes += op->key->spec.num_chunks * sizeof(pskv_row_part) +
                                  rows->count * LOOKUP_BYTES_PER_ID +
                                  (op->flags & PSKV_PIECE_PUSH ? op->bytes : 0);
    }
    op->is_whole = !rows && op->key->spec.num_chunks == 1 && !op->key->spec.coding.kind;
    op->call->bytes += op->bytes;
    if (!(op->flags & PSKV_PIECE_PUSH))
        return PSKV_OK;
    status = pskv_transfer_prepare_push(client, transfer, op, error);
    return status == PSKV_OK && op->key->spec.coding.kind ? pskv_feedback_prepare(op, error)
                                                          : status;
}

/* A copy lets a push return at once. That also matters for a large one that is queued behind an
 * earlier round, which may be waiting for this worker's push to another key. */
static void plan_copy(pskv_client *client, pskv_call *call)
{
    size_t bytes = call->bytes;
    bool queued = false;
    for (size_t i = 0; i < call->num_ops; i++)
        queued |= !STAILQ_EMPTY(&call->ops[i].key->ops);
    size_t charge = bytes + sizeof *call + call->num_ops * sizeof(pskv_op);
    /* Rows are copied anyway, as they are packed. */
    if ((bytes <= CHEAP_COPY_BYTES || queued || call->of_tables) &&
        client->calls.copied_bytes + charge <= client->config.copy_bytes)
        call->values = pskv_buffer_new(call->of_tables ? 0 : bytes);
    if (!call->values)
        return;
    call->copied = true;
    call->charged_bytes = charge;
    call->load_bytes += bytes;
    client->calls.copied_bytes += charge;
}

pskv_status pskv_transfer_begin(pskv_client *client, const pskv_transfer *transfer, size_t num_ops,
                                pskv_call **call, pskv_error *error)
{
    const pskv_call_options *options = &transfer->options;
    if ((transfer->verbs & PSKV_PIECE_PUSH) &&
        pskv_client_check_worker(client, "push", error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    if (options->weighted && !(transfer->verbs & PSKV_PIECE_PUSH))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "a pull takes no weight");
    if (options->weighted &&
        !(options->weight == 0 || (options->weight >= 1e-30 && options->weight <= 1e30)))
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "a weight must be 0, or from 1e-30 to 1e30, but is %g", options->weight);
    if (options->no_create &&
        (transfer->items || transfer->is_exchange || transfer->verbs != PSKV_PIECE_PULL))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "only a pull of rows takes no_create");
    pskv_call *made = *call = pskv_call_new(&client->calls, num_ops);
    made->returns_early = transfer->returns_early;
    made->of_tables = transfer->tables || transfer->is_exchange;
    made->rows = pskv_client_row_context(client);
    made->priority = options->priority;
    made->weight = options->weighted ? options->weight : 1;
    made->kernels = client->context.kernels;
    made->num_workers = client->context.member.join.num_workers;
    return PSKV_OK;
}

pskv_status pskv_client_prepare(pskv_client *client, const pskv_transfer *transfer,
                                pskv_call **call, pskv_error *error)
{
    if (transfer->is_exchange)
        return pskv_exchange_prepare(client, transfer, call, error);
    pskv_call *made;
    if (pskv_transfer_begin(client, transfer, transfer->count, &made, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    for (size_t i = 0; i < transfer->count; i++) {
        pskv_status status = prepare_op(client, transfer, i, &made->ops[i], error);
        if (status != PSKV_OK) {
            pskv_call_free(&client->calls, made);
            return status;
        }
    }
    if (made->packed_bytes > MOST_POOLED_CALL_BYTES)
        made->rows.pool = NULL;
    if (made->returns_early)
        plan_copy(client, made);
    for (size_t i = 0; made->returns_early && !made->copied && i < made->num_ops; i++)
        made->ops[i].flags |= PSKV_PIECE_PROMPT;
    if (!made->values)
        made->values = pskv_buffer_small(0);
    *call = made;
    return PSKV_OK;
}

/* Chunks are applied one by one, so the whole push is judged before any of it leaves. */
void pskv_transfer_judge(pskv_op *op, double largest)
{
    bool must_be_finite = op->flags & PSKV_PIECE_CHECKED;
    if (largest > push_limit(op->call, op) && (must_be_finite || isfinite(largest)))
        op->flags |= PSKV_PIECE_NONFINITE;
}

static void load_values(pskv_call *call)
{
    size_t offset = 0;
    for (pskv_op *op = call->ops; op < call->ops + call->num_ops && call->load_bytes > 0; op++) {
        const pskv_key_spec *spec = &op->key->spec;
        pskv_dtype dtype = op->row_batch ? op->row_batch->dtype : spec->dtype;
        if (op->must_check_finite)
            pskv_transfer_judge(op, fmax(pskv_kernels_max_abs(call->kernels, dtype, op->value,
                                                              op->bytes / pskv_dtype_size(dtype)),
                                         spec->coding.threshold));
        if (!op->row_batch && call->copied && op->bytes > 0) {
            pskv_kernels_copy(call->kernels, call->values->data + offset, op->value, op->bytes);
            op->value = call->values->data + offset;
            offset += op->bytes;
        }
    }
}

void pskv_call_load(pskv_call *call)
{
    if (!call->is_exchange)
        load_values(call);
    if (!call->of_tables)
        return;
    pskv_error refusal;
    if ((call->is_exchange ? pskv_exchange_load : pskv_row_batches_load)(call, &refusal) !=
        PSKV_OK) {
        pskv_call_set_failure(call, &refusal);
        return;
    }
    for (size_t i = 0; i < call->num_ops; i++)
        pskv_row_batch_rewind(&call->ops[i]);
}

void pskv_client_submit(pskv_client *client, pskv_call *call)
{
    pskv_error failure = {0};
    pskv_call_start(&client->calls, call);
    if (pskv_client_check(client, &failure) != PSKV_OK || call->num_ops == 0 || call->failure) {
        pskv_call_set_failure(call, &failure);
        pskv_call_finish(&client->calls, call);
        return;
    }
    if (!(call->ops[0].flags & PSKV_PIECE_INIT))
        pskv_collectives_seek_admission(&client->collectives);
    if (call->of_tables) {
        call->first_order = client->queues.next_order + 1;
        client->queues.next_order += call->num_ops * client->links.num_partitions;
    }
    for (size_t i = 0; i < call->num_ops; i++) {
        pskv_op *op = &call->ops[i];
        if (i + KEYS_AHEAD < call->num_ops)
            pskv_known_key_prefetch(op[KEYS_AHEAD].key);
        if (op->row_batch && op->row_batch->lookup) {
            op->row_batch->lookup->was_pulled = true;
            op->row_batch->lookup->num_owed++;
        }
        if ((op->flags & PSKV_PIECE_NONFINITE) && op->key->spec.mode != PSKV_MODE_SYNC) {
            pskv_fail(&failure, PSKV_ERR_NONFINITE,
                      "the push to key %s was not applied: it holds NaN or infinity, or values "
                      "that would overflow",
                      pskv_quote(op->key->spec.name).text);
            pskv_call_set_failure(call, &failure);
        }
        pskv_key_queues_add(&client->queues, op);
    }
}

uint64_t pskv_client_highest_version(const pskv_client *client, const char *name)
{
    return pskv_known_keys_usable(&client->keys, name)->highest_version;
}

pskv_call *pskv_client_version(pskv_client *client, const char *name, uint64_t *version)
{
    pskv_known_key *key = pskv_known_keys_usable(&client->keys, name);
    /* Within a generation, no sync round ends without this worker. */
    if (key->spec.mode == PSKV_MODE_SYNC && STAILQ_EMPTY(&key->ops) &&
        !pskv_context_is_observer(&client->context) &&
        key->version_in == client->context.generation + client->context.num_collectives + 1) {
        *version = key->version;
        return NULL;
    }
    pskv_call *call = pskv_call_new(&client->calls, 1);
    call->ops[0].key = key;
    call->ops[0].out = version;
    pskv_client_submit(client, call);
    return call;
}

bool pskv_call_must_copy(const pskv_call *call)
{
    return call->must_copy && !call->finished && !call->copied && call->unreceived_ops > 0;
}

pskv_buffer *pskv_call_copy_values(const pskv_call *call)
{
    pskv_buffer *copy = pskv_buffer_new(call->of_tables ? 0 : call->bytes);
    for (size_t i = 0, offset = 0; copy && offset < copy->size; offset += call->ops[i++].bytes)
        if (call->ops[i].bytes > 0)
            pskv_kernels_copy(call->kernels, copy->data + offset, call->ops[i].value,
                              call->ops[i].bytes);
    return copy;
}

void pskv_client_take_copy(pskv_client *client, pskv_call *call, pskv_buffer *copy)
{
    if (!copy) {
        pskv_error cause;
        pskv_fail(
            &cause, PSKV_ERR_MEMORY,
            "has no memory to keep a push of %s, for which the servers have no room until the "
            "other workers push too: raise PSKV_HOLD_BYTES, or add servers",
            pskv_phrase_bytes(call->bytes).text);
        pskv_client_fail(client, &cause, client->context.now_us);
        return;
    }
    for (size_t i = 0, offset = 0; offset < copy->size; offset += call->ops[i++].bytes)
        call->ops[i].value = copy->data + offset;
    call->borrowed = call->values;
    call->values = copy;
    call->copied = true;
}
