/* The keys of the job. A key takes its value from the lowest rank that is not sitting out, which
 * depends on what the workers' programs do and never on their timing. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/error.h"
#include "common/memory.h"
#include "common/optimizer.h"
#include "scheduler/state.h"

/* Bounds the time that a misspelt name can cost. */
#define MAX_SUGGESTED 20000

static pskv_phrase describe_mode(const pskv_key_spec *spec)
{
    pskv_phrase phrase;
    if (spec->mode == PSKV_MODE_STALE)
        snprintf(phrase.text, sizeof phrase.text, "staleness %u", spec->staleness);
    else
        snprintf(phrase.text, sizeof phrase.text, "mode %s",
                 spec->mode == PSKV_MODE_SYNC ? "sync" : "async");
    return phrase;
}

static pskv_phrase describe_table(const pskv_key_spec *spec, const pskv_key_spec *other)
{
    pskv_phrase phrase = {""};
    bool same_fill =
        spec->fill == other->fill && spec->std == other->std && spec->seed == other->seed;
    if (spec->count != other->count)
        pskv_text_append(phrase.text, sizeof phrase.text, "dim %" PRIu64, spec->count);
    else if (!same_fill && spec->fill == PSKV_FILL_ZEROS)
        pskv_text_append(phrase.text, sizeof phrase.text, "new rows of zeros");
    else if (!same_fill)
        pskv_text_append(phrase.text, sizeof phrase.text,
                         "normal new rows of std %.15g and seed %" PRIu64, spec->std, spec->seed);
    else if (spec->rows != other->rows)
        pskv_text_append(phrase.text, sizeof phrase.text,
                         spec->rows ? "%" PRIu64 " rows" : "any number of rows", spec->rows);
    else if (spec->max_bytes != other->max_bytes)
        pskv_text_append(phrase.text, sizeof phrase.text,
                         spec->max_bytes ? "max_bytes %" PRIu64 : "no max_bytes", spec->max_bytes);
    return phrase;
}

/* What `spec` says on the first point where it differs from `other`; empty if they agree. */
static pskv_phrase describe_difference(const pskv_key_spec *spec, const pskv_key_spec *other)
{
    pskv_phrase phrase = {""};
    if (spec->table != other->table)
        pskv_text_append(phrase.text, sizeof phrase.text,
                         spec->table ? "rows, as a table" : "a dense value");
    else if (spec->table)
        phrase = describe_table(spec, other);
    if (phrase.text[0])
        return phrase;
    if (spec->ndim != other->ndim ||
        memcmp(spec->shape, other->shape, spec->ndim * sizeof *spec->shape) != 0)
        pskv_text_append(phrase.text, sizeof phrase.text, "shape %s",
                         pskv_phrase_shape(spec->shape, spec->ndim).text);
    else if (spec->dtype != other->dtype)
        pskv_text_append(phrase.text, sizeof phrase.text, "dtype %s", pskv_dtype_name(spec->dtype));
    else if (spec->reduce != other->reduce)
        pskv_text_append(phrase.text, sizeof phrase.text, "reduce %s",
                         spec->reduce == PSKV_MEAN ? "mean" : "sum");
    else if (spec->mode != other->mode || spec->staleness != other->staleness)
        phrase = describe_mode(spec);
    else if (!pskv_optimizer_equal(&spec->optimizer, &other->optimizer))
        pskv_text_append(phrase.text, sizeof phrase.text, "optimizer %s",
                         pskv_optimizer_describe(&spec->optimizer).text);
    return phrase;
}

static void deny(pskv_node *worker, uint64_t query, const pskv_error *why)
{
    pskv_node_send(worker,
                   &(pskv_control){.type = PSKV_KEY_DENIED, .query = query, .outcome = *why});
}

static void answer(pskv_scheduler *scheduler, const pskv_registered_key *key,
                   const pskv_key_waiter *waiter)
{
    pskv_node *worker = &scheduler->workers[waiter->rank];
    pskv_phrase given = {""};
    if (waiter->spec.name)
        given = describe_difference(&waiter->spec, &key->spec);
    if (!given.text[0]) {
        pskv_node_send(
            worker,
            &(pskv_control){.type = PSKV_KEY_FOUND, .query = waiter->query, .spec = key->spec});
        return;
    }
    pskv_error why;
    pskv_fail(&why, PSKV_ERR_MISMATCH,
              "init of key %s with %s disagrees with %s, which created it with %s",
              pskv_quote(key->name).text, given.text,
              pskv_node_name(&scheduler->workers[key->creator]).text,
              describe_difference(&key->spec, &waiter->spec).text);
    deny(worker, waiter->query, &why);
}

static void add_waiter(pskv_registered_key *key, pskv_key_waiter waiter)
{
    key->waiters =
        pskv_memory_grow(key->waiters, &key->waiters_capacity, key->num_waiters + 1, sizeof waiter);
    key->waiters[key->num_waiters++] = waiter;
}

static void drop_waiters(pskv_registered_key *key)
{
    for (size_t i = 0; i < key->num_waiters; i++)
        pskv_key_clear(&key->waiters[i].spec);
    free(key->waiters);
    key->waiters = NULL;
    key->num_waiters = key->waiters_capacity = 0;
}

static void refuse_key(pskv_scheduler *scheduler, pskv_registered_key *key, const pskv_error *why)
{
    for (size_t i = 0; i < key->num_waiters; i++)
        deny(&scheduler->workers[key->waiters[i].rank], key->waiters[i].query, why);
    drop_waiters(key);
}

static void create(pskv_scheduler *scheduler, pskv_registered_key *key, size_t waiter_index)
{
    pskv_key_waiter creator = key->waiters[waiter_index];
    pskv_error why;
    if (pskv_placement_plan(scheduler, &creator.spec, &why) != PSKV_OK) {
        refuse_key(scheduler, key, &why);
        return;
    }
    pskv_placement_reserve(scheduler, &creator.spec);
    key->waiters[waiter_index] = key->waiters[--key->num_waiters];
    TAILQ_REMOVE(&scheduler->awaited_keys, key, link);
    key->state = PSKV_KEY_STORING;
    key->creator = creator.rank;
    key->spec = creator.spec;
    key->spec.id = (uint32_t)scheduler->num_keys;
    scheduler->keys = pskv_memory_grow(scheduler->keys, &scheduler->keys_capacity,
                                       scheduler->num_keys + 1, sizeof(pskv_registered_key *));
    scheduler->keys[scheduler->num_keys++] = key;
    pskv_node_send(
        &scheduler->workers[creator.rank],
        &(pskv_control){.type = PSKV_KEY_UPLOAD, .query = creator.query, .spec = key->spec});
}

/* The lowest rank that is not sitting out. */
static uint32_t leading_rank(const pskv_scheduler *scheduler)
{
    uint32_t rank = 0;
    while (rank < scheduler->num_workers && scheduler->workers[rank].entered)
        rank++;
    return rank;
}

static void create_if_led(pskv_scheduler *scheduler, pskv_registered_key *key, uint32_t leader)
{
    /* A rank below the leader has one thread in a collective and another in init. */
    size_t lowest = 0;
    for (size_t i = 1; i < key->num_waiters; i++)
        if (key->waiters[i].rank < key->waiters[lowest].rank)
            lowest = i;
    if (key->num_waiters > 0 && key->waiters[lowest].rank <= leader)
        create(scheduler, key, lowest);
}

static pskv_registered_key *find_key(const pskv_scheduler *scheduler, const char *name)
{
    return pskv_map_get(&scheduler->keys_by_name, name, strlen(name));
}

void pskv_registry_init(pskv_scheduler *scheduler, pskv_node *worker, pskv_control *control)
{
    pskv_error why;
    if (pskv_key_check(&control->spec, &why) != PSKV_OK) {
        deny(worker, control->query, &why);
        return;
    }
    pskv_key_waiter waiter = {worker->rank, control->query, control->spec};
    pskv_registered_key *key = find_key(scheduler, waiter.spec.name);
    if (key && key->state == PSKV_KEY_READY) {
        answer(scheduler, key, &waiter);
        return;
    }
    /* Each worker is refused on its own, so that none waits for a value that cannot come. */
    if ((!key || key->state == PSKV_KEY_AWAITED) &&
        pskv_placement_plan(scheduler, &waiter.spec, &why) != PSKV_OK) {
        deny(worker, control->query, &why);
        if (key && worker->rank <= leading_rank(scheduler))
            refuse_key(scheduler, key, &why);
        return;
    }
    if (!key) {
        key = pskv_memory_new(1, sizeof *key);
        key->name = pskv_memory_string(waiter.spec.name);
        pskv_map_put(&scheduler->keys_by_name, key->name, strlen(key->name), key);
        TAILQ_INSERT_TAIL(&scheduler->awaited_keys, key, link);
    }
    waiter.spec = pskv_key_copy(&waiter.spec);
    add_waiter(key, waiter);
    if (key->state == PSKV_KEY_AWAITED)
        create_if_led(scheduler, key, leading_rank(scheduler));
}

void pskv_registry_find(pskv_scheduler *scheduler, pskv_node *worker, const pskv_control *control)
{
    pskv_key_waiter waiter = {.rank = worker->rank, .query = control->query};
    pskv_registered_key *key = find_key(scheduler, control->spec.name);
    if (key && key->state == PSKV_KEY_READY) {
        answer(scheduler, key, &waiter);
        return;
    }
    if (key && key->state == PSKV_KEY_STORING) {
        add_waiter(key, waiter);
        return;
    }
    pskv_suggestion suggestion = {.word = control->spec.name};
    /* A call reports only its first failure. */
    size_t candidates = worker->suggested_for == control->first_query ? 0 : scheduler->num_keys;
    worker->suggested_for = control->first_query;
    for (size_t id = 0; id < PSKV_MIN(candidates, MAX_SUGGESTED); id++)
        pskv_suggestion_offer(&suggestion, scheduler->keys[id]->name);
    pskv_error why;
    pskv_fail(&why, PSKV_ERR_NO_KEY, "key %s is not initialised: call init first",
              pskv_quote(suggestion.word).text);
    if (suggestion.best)
        pskv_text_append(why.message, sizeof why.message, " (did you mean %s?)",
                         pskv_quote(suggestion.best).text);
    deny(worker, control->query, &why);
}

void pskv_registry_stored(pskv_scheduler *scheduler, pskv_node *worker, const char *name)
{
    pskv_registered_key *key = find_key(scheduler, name);
    if (!key || key->state != PSKV_KEY_STORING || key->creator != worker->rank)
        return;
    key->state = PSKV_KEY_READY;
    for (size_t i = 0; i < key->num_waiters; i++)
        answer(scheduler, key, &key->waiters[i]);
    drop_waiters(key);
}

void pskv_registry_reconsider(pskv_scheduler *scheduler)
{
    if (TAILQ_EMPTY(&scheduler->awaited_keys))
        return;
    uint32_t leader = leading_rank(scheduler);
    for (pskv_registered_key *key = TAILQ_FIRST(&scheduler->awaited_keys), *next; key; key = next) {
        next = TAILQ_NEXT(key, link);
        create_if_led(scheduler, key, leader);
    }
}

void pskv_registry_clear(pskv_scheduler *scheduler)
{
    size_t cursor = 0;
    for (pskv_registered_key *key; (key = pskv_map_next(&scheduler->keys_by_name, &cursor));) {
        drop_waiters(key);
        pskv_key_clear(&key->spec);
        free(key->name);
        free(key);
    }
    pskv_map_clear(&scheduler->keys_by_name);
    free(scheduler->keys);
}
