/* Declaring keys, and asking the scheduler for others. */
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/model/optimizer.h"
#include "worker/lib/core/feedback.h"
#include "worker/lib/core/modules.h"
#include "worker/lib/core/row_batch.h"
#include "worker/lib/core/rules.h"

const pskv_key_spec *pskv_client_spec(const pskv_client *client, const char *name)
{
    const pskv_known_key *key = pskv_known_keys_usable(&client->keys, name);
    return key ? &key->spec : NULL;
}

/* Gives a key with no mode the store's, and checks its declaration. */
static pskv_status complete_spec(const pskv_client *client, pskv_key_spec *spec, pskv_error *error)
{
    if (spec->mode == PSKV_MODE_DEFAULT && spec->staleness > 0) {
        spec->mode = PSKV_MODE_STALE;
    } else if (spec->mode == PSKV_MODE_DEFAULT) {
        spec->mode = client->config.mode;
        spec->staleness = client->config.staleness;
    }
    return pskv_key_check(spec, error);
}

/* `spec` borrows the tensor's name. */
static pskv_status declare(const pskv_client *client, const pskv_tensor *tensor,
                           const pskv_key_options *options, const pskv_optimizer *optimizer,
                           pskv_key_spec *spec, pskv_error *error)
{
    *spec = (pskv_key_spec){
        .name = (char *)tensor->key,
        .dtype = tensor->dtype,
        .ndim = tensor->ndim,
        .reduce = options->reduce,
        .mode = options->mode,
        .staleness = options->staleness,
        .optimizer = *optimizer,
        .coding = {options->compression, options->threshold},
        .unsaved = options->unsaved,
    };
    if (tensor->ndim > 0 && !tensor->shape)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "a tensor with dimensions needs a shape");
    for (uint32_t i = 0; i < PSKV_MIN(tensor->ndim, PSKV_MAX_DIMS); i++)
        spec->shape[i] = tensor->shape[i];
    pskv_status status = complete_spec(client, spec, error);
    if (status == PSKV_OK && spec->count > 0 && !tensor->value)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "key %s: init needs a value",
                         pskv_quote(spec->name).text);
    return status;
}

/* The rest of an init. Asking for a window of keys at a time bounds what the scheduler holds. */
struct pskv_init_list {
    const pskv_tensor *tensors;
    pskv_key_options options;
    pskv_optimizer optimizer;
    size_t num_asked;
};

static void ask_for_next(pskv_client *client, pskv_call *call)
{
    pskv_init_list *list = call->init_list;
    if (!list || list->num_asked == call->num_ops)
        return;
    pskv_control question = {.type = PSKV_KEY_INIT};
    declare(client, &list->tensors[list->num_asked], &list->options, &list->optimizer,
            &question.spec, NULL);
    pskv_calls_ask(&client->calls, &call->ops[list->num_asked++], &question);
}

pskv_status pskv_client_init(pskv_client *client, const pskv_tensor *tensors, size_t count,
                             const pskv_key_options *options, pskv_call **call, pskv_error *error)
{
    pskv_optimizer optimizer;
    pskv_key_spec spec;
    pskv_status status = pskv_client_check_worker(client, "init", error);
    if (status == PSKV_OK)
        status = pskv_optimizer_import(options->optimizer, &optimizer, error);
    for (size_t i = 0; i < count && status == PSKV_OK; i++)
        status = declare(client, &tensors[i], options, &optimizer, &spec, error);
    if (status != PSKV_OK)
        return status;
    *call = pskv_call_new(&client->calls, count);
    (*call)->values = pskv_buffer_small(0);
    pskv_call_start(&client->calls, *call);
    (*call)->init_list = pskv_memory_new(1, sizeof(pskv_init_list));
    *(*call)->init_list = (pskv_init_list){tensors, *options, optimizer, .num_asked = 0};
    for (size_t i = 0; i < count; i++) {
        (*call)->ops[i].name = tensors[i].key;
        (*call)->ops[i].value = tensors[i].value;
    }
    for (size_t i = 0; i < PSKV_MIN(count, PSKV_INIT_WINDOW); i++)
        ask_for_next(client, *call);
    if (count == 0)
        pskv_call_finish(&client->calls, *call);
    return PSKV_OK;
}

pskv_status pskv_client_init_table(pskv_client *client, const char *name,
                                   const pskv_table_options *options, pskv_call **call,
                                   pskv_error *error)
{
    pskv_control question = {
        .type = PSKV_KEY_INIT,
        .spec =
            {
                .name = (char *)name,
                .dtype = options->dtype,
                .ndim = 1,
                .shape = {options->dim},
                .reduce = options->reduce,
                .mode = options->mode,
                .staleness = options->staleness,
                .table = true,
                .fill = options->init,
                .std = options->std,
                .seed = options->seed,
                .rows = options->rows,
                .max_bytes = options->max_bytes,
                .ttl = options->ttl,
                .min_count = options->min_count,
                .missing = options->missing,
            },
    };
    if (pskv_client_check_worker(client, "init_table", error) != PSKV_OK ||
        pskv_optimizer_import(options->optimizer, &question.spec.optimizer, error) != PSKV_OK ||
        complete_spec(client, &question.spec, error) != PSKV_OK ||
        pskv_id_list_check(&(pskv_id_list){&question.spec, 0, options->ids, PSKV_ARRAY_OF_IDS,
                                           .count = options->num_values},
                           error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    *call = pskv_call_new(&client->calls, 1);
    pskv_call_start(&client->calls, *call);
    (*call)->init_list = pskv_memory_new(1, sizeof(pskv_init_list));
    *(*call)->init_list = (pskv_init_list){.optimizer = question.spec.optimizer, .num_asked = 1};
    pskv_calls_ask(&client->calls, (*call)->ops, &question);
    return PSKV_OK;
}

bool pskv_client_note_first_rows(pskv_client *client, const char *name, uint64_t digest)
{
    pskv_known_key *key = pskv_known_keys_usable(&client->keys, name);
    if (key->first_rows == 0)
        key->first_rows = digest;
    return key->first_rows == digest;
}

static const char *name_at(const char *const *names, size_t index, size_t stride)
{
    return *(const char *const *)((const char *)names + index * stride);
}

pskv_status pskv_client_find(pskv_client *client, const char *const *names, size_t count,
                             size_t stride, pskv_call **call, pskv_error *error)
{
    size_t unknown = 0;
    for (size_t i = 0; i < count; i++) {
        const char *name = name_at(names, i, stride);
        if (pskv_known_keys_usable(&client->keys, name))
            continue;
        if (pskv_key_check_name(name, error) != PSKV_OK)
            return PSKV_ERR_ARGUMENT;
        unknown++;
    }
    *call = NULL;
    if (unknown == 0)
        return PSKV_OK;
    *call = pskv_call_new(&client->calls, unknown);
    pskv_call_start(&client->calls, *call);
    for (size_t i = 0, asked = 0; i < count; i++) {
        const char *name = name_at(names, i, stride);
        if (!pskv_known_keys_usable(&client->keys, name))
            pskv_calls_ask(&client->calls, &(*call)->ops[asked++],
                           &(pskv_control){.type = PSKV_KEY_FIND, .spec.name = (char *)name});
    }
    return PSKV_OK;
}

const char *pskv_client_key_name(const pskv_client *client, uint32_t id)
{
    const pskv_known_key *key = id < client->keys.capacity ? client->keys.by_id[id] : NULL;
    return key && key->usable ? key->spec.name : NULL;
}

pskv_call *pskv_client_find_id(pskv_client *client, uint32_t id)
{
    pskv_call *call = pskv_call_new(&client->calls, 1);
    pskv_call_start(&client->calls, call);
    pskv_calls_ask(&client->calls, call->ops,
                   &(pskv_control){PSKV_KEY_FIND, .spec = {.name = (char *)"", .id = id}});
    return call;
}

pskv_call *pskv_client_ask_for_room(pskv_client *client, pskv_slice needs, const char *name)
{
    pskv_call *call = NULL;
    /* An observer never pushes, and so its optimizers take no room. */
    if (needs.size > 0 && !client->context.failed &&
        pskv_client_check_worker(client, "reserve", NULL) == PSKV_OK) {
        call = pskv_call_new(&client->calls, 1);
        pskv_call_start(&client->calls, call);
        pskv_calls_ask(
            &client->calls, call->ops,
            &(pskv_control){PSKV_KEY_RESERVE, .spec.name = (char *)name, .payload = needs});
    }
    pskv_slice_drop(&needs);
    return call;
}

pskv_call *pskv_client_restore_keys(pskv_client *client, pskv_saved_key *keys, size_t count)
{
    pskv_call *call = pskv_call_new(&client->calls, count);
    pskv_call_start(&client->calls, call);
    for (size_t i = 0; i < count && !client->context.failed; i++) {
        pskv_key_spec *spec = &keys[i].spec;
        const pskv_known_key *own = pskv_known_keys_usable(&client->keys, spec->name);
        /* With no rule, the job's gradients would replace the weights. */
        if (spec->optimizer.rule == PSKV_RULE_NONE && own && own->optimizer)
            spec->optimizer = *pskv_optimizer_in(own->optimizer);
        pskv_control question = {PSKV_KEY_RESTORE, .spec = *spec, .optimizer = spec->optimizer};
        if (keys[i].first.rule != PSKV_RULE_NONE)
            question.spec.optimizer = keys[i].first;
        pskv_calls_ask(&client->calls, &call->ops[i], &question);
    }
    pskv_call_set_failure(call, &client->context.member.outcome);
    if (count == 0 || client->context.failed)
        pskv_call_finish(&client->calls, call);
    return call;
}

/* With no `op`, the key has been restored, or this restarted worker is about to be admitted. */
static void take_found(pskv_client *client, pskv_op *op, const pskv_control *found)
{
    pskv_known_key *key = pskv_known_keys_learn(&client->keys, &found->spec, &found->optimizer);
    key->usable = true;
    const pskv_optimizer *own = NULL;
    if (!op)
        own = pskv_optimizer_in(key->optimizer);
    else if (op->call->init_list && !key->rule_was_chosen)
        own = &op->call->init_list->optimizer;
    /* A restarted worker goes on as the job does. */
    if (!client->context.returning)
        pskv_rules_compare(key, own, found);
    if (!op) {
        key->rule_was_chosen = false;
        pskv_rules_adopt(key, &found->optimizer);
        pskv_feedback_adopt_restored(key);
        return;
    }
    if (own && own->rule != PSKV_RULE_NONE && !key->optimizer)
        pskv_rules_assign(key, own, NULL);
    pskv_call_finish_op(&client->calls, op);
}

void pskv_client_take_key(pskv_client *client, pskv_control *control)
{
    pskv_op *op = pskv_calls_take_answer(&client->calls, control);
    bool found = control->type == PSKV_KEY_FOUND;
    if (control->type == PSKV_KEY_DENIED && control->query == 0)
        pskv_calls_end_key_watches(&client->calls);
    if (!op && (control->query != 0 || !found))
        return;
    if (op)
        ask_for_next(client, op->call);
    if (control->type == PSKV_KEY_DENIED || control->type == PSKV_KEY_RESERVED) {
        pskv_call_set_failure(op->call, &control->outcome);
        pskv_call_finish_op(&client->calls, op);
    } else if (!pskv_key_check_placement(&control->spec, client->links.num_partitions)) {
        pskv_context_fail(&client->context, &(pskv_error){PSKV_ERR_REFUSED, "got a malformed key"});
    } else if (found) {
        take_found(client, op, control);
    } else if (control->spec.table) {
        pskv_known_keys_learn(&client->keys, &control->spec, &control->spec.optimizer);
        op->call->gives_first_rows = true;
        pskv_call_finish_op(&client->calls, op);
    } else {
        op->key = pskv_known_keys_learn(&client->keys, &control->spec, &control->spec.optimizer);
        op->flags = PSKV_PIECE_INIT;
        pskv_key_queues_add(&client->queues, op);
    }
}
