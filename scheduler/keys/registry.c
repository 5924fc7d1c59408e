/* The keys of the job. A key takes its value from the lowest rank that is not sitting out, which
 * depends on what the workers' programs do and never on their timing. */
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "common/wire/codec.h"
#include "common/wire/gather.h"
#include "scheduler/state.h"

/* Bounds the time that a misspelt name can cost. */
#define MAX_SUGGESTED 20000

static void deny(pskv_node *worker, uint64_t query, const pskv_error *why)
{
    pskv_node_send(worker,
                   &(pskv_control){.type = PSKV_KEY_DENIED, .query = query, .outcome = *why});
}

static void send_key(pskv_node *worker, uint64_t query, const pskv_registered_key *key)
{
    pskv_node_send(worker, &(pskv_control){.type = PSKV_KEY_FOUND,
                                           .query = query,
                                           .spec = key->spec,
                                           .optimizer = key->optimizer});
}

static void answer(pskv_scheduler *scheduler, const pskv_registered_key *key,
                   const pskv_key_waiter *waiter)
{
    pskv_node *worker = &scheduler->workers[waiter->rank];
    pskv_phrase given = {""};
    if (waiter->spec.name)
        given = pskv_key_difference(&waiter->spec, &key->spec, !key->restored);
    if (!given.text[0]) {
        send_key(worker, waiter->query, key);
        return;
    }
    pskv_error why;
    pskv_fail(&why, PSKV_ERR_MISMATCH,
              "init of key %s with %s disagrees with %s, which created it with %s",
              pskv_quote(key->name).text, given.text,
              key->restored ? "the job that saved the checkpoint"
                            : pskv_node_name(&scheduler->workers[key->creator]).text,
              pskv_key_difference(&key->spec, &waiter->spec, true).text);
    deny(worker, waiter->query, &why);
}

static void note_change(pskv_scheduler *scheduler, pskv_registered_key *key)
{
    if (key->unrecorded || !scheduler->keeps_record)
        return;
    key->unrecorded = true;
    scheduler->unrecorded_keys =
        pskv_memory_grow(scheduler->unrecorded_keys, &scheduler->unrecorded_keys_capacity,
                         scheduler->num_unrecorded_keys + 1, sizeof(pskv_registered_key *));
    scheduler->unrecorded_keys[scheduler->num_unrecorded_keys++] = key;
}

static void add_waiter(pskv_scheduler *scheduler, pskv_registered_key *key, pskv_key_waiter waiter)
{
    key->waiters =
        pskv_memory_grow(key->waiters, &key->waiters_capacity, key->num_waiters + 1, sizeof waiter);
    key->waiters[key->num_waiters++] = waiter;
    note_change(scheduler, key);
}

void pskv_registry_drop_waiters(pskv_registered_key *key)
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
    pskv_registry_drop_waiters(key);
    note_change(scheduler, key);
}

/* Takes over `spec`, which is placed, and gives the key its id. */
static void enrol(pskv_scheduler *scheduler, pskv_registered_key *key, pskv_key_spec spec,
                  uint32_t creator)
{
    pskv_placement_reserve(scheduler, &spec);
    TAILQ_REMOVE(&scheduler->awaited_keys, key, link);
    key->state = PSKV_KEY_STORING;
    scheduler->num_storing++;
    note_change(scheduler, key);
    key->creator = creator;
    key->spec = spec;
    key->optimizer = spec.optimizer;
    key->spec.id = (uint32_t)scheduler->num_keys;
    scheduler->keys = pskv_memory_grow(scheduler->keys, &scheduler->keys_capacity,
                                       scheduler->num_keys + 1, sizeof(pskv_registered_key *));
    scheduler->keys[scheduler->num_keys++] = key;
}

static void create(pskv_scheduler *scheduler, pskv_registered_key *key, size_t waiter_index)
{
    pskv_key_waiter creator = key->waiters[waiter_index];
    pskv_error why;
    if (pskv_placement_plan(scheduler, &creator.spec, &why) != PSKV_OK) {
        refuse_key(scheduler, key, &why);
        return;
    }
    key->waiters[waiter_index] = key->waiters[--key->num_waiters];
    enrol(scheduler, key, creator.spec, creator.rank);
    pskv_node_send(
        &scheduler->workers[creator.rank],
        &(pskv_control){.type = PSKV_KEY_UPLOAD, .query = creator.query, .spec = key->spec});
}

uint32_t pskv_registry_leader(const pskv_scheduler *scheduler)
{
    uint32_t rank = 0;
    while (rank < scheduler->num_workers && pskv_node_sits_out(&scheduler->workers[rank]))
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
    if (key->num_waiters > 0 && key->waiters[lowest].rank <= leader && !scheduler->performer)
        create(scheduler, key, lowest);
}

static pskv_registered_key *find_key(const pskv_scheduler *scheduler, const char *name)
{
    return pskv_map_get(&scheduler->keys_by_name, name, strlen(name));
}

pskv_registered_key *pskv_registry_add(pskv_scheduler *scheduler, const char *name)
{
    pskv_registered_key *key = pskv_memory_new(1, sizeof *key);
    key->name = pskv_memory_string(name);
    pskv_map_put(&scheduler->keys_by_name, key->name, strlen(key->name), key);
    TAILQ_INSERT_TAIL(&scheduler->awaited_keys, key, link);
    return key;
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
        if (key && worker->rank <= pskv_registry_leader(scheduler))
            refuse_key(scheduler, key, &why);
        return;
    }
    if (!key)
        key = pskv_registry_add(scheduler, waiter.spec.name);
    waiter.spec = pskv_key_copy(&waiter.spec);
    add_waiter(scheduler, key, waiter);
    if (key->state == PSKV_KEY_AWAITED)
        create_if_led(scheduler, key, pskv_registry_leader(scheduler));
}

void pskv_registry_find(pskv_scheduler *scheduler, pskv_node *worker, const pskv_control *control)
{
    pskv_key_waiter waiter = {.rank = worker->rank, .query = control->query};
    pskv_registered_key *key = find_key(scheduler, control->spec.name);
    if (key && key->state == PSKV_KEY_READY) {
        send_key(worker, waiter.query, key);
        return;
    }
    if (key && key->state == PSKV_KEY_STORING && worker->role == PSKV_WORKER) {
        add_waiter(scheduler, key, waiter);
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

static void make_ready(pskv_scheduler *scheduler, pskv_registered_key *key)
{
    key->state = PSKV_KEY_READY;
    scheduler->num_storing--;
    note_change(scheduler, key);
    for (size_t i = 0; i < key->num_waiters; i++)
        answer(scheduler, key, &key->waiters[i]);
    pskv_registry_drop_waiters(key);
}

void pskv_registry_stored(pskv_scheduler *scheduler, pskv_node *worker, const char *name)
{
    pskv_registered_key *key = find_key(scheduler, name);
    if (!key || key->state != PSKV_KEY_STORING || key->creator != worker->rank)
        return;
    make_ready(scheduler, key);
    pskv_collective_proceed(scheduler);
}

pskv_buffer *pskv_registry_pack(const pskv_scheduler *scheduler)
{
    pskv_bytes *entries = pskv_memory_new(scheduler->num_keys, sizeof *entries);
    pskv_codec codec;
    pskv_codec_write(&codec, 0);
    for (size_t id = 0; id < scheduler->num_keys; id++) {
        size_t start = codec.offset;
        pskv_codec_key(&codec, &scheduler->keys[id]->spec);
        entries[id].size = codec.offset - start;
    }
    pskv_slice all = pskv_codec_output(&codec);
    for (size_t id = 0, offset = 0; id < scheduler->num_keys; offset += entries[id++].size)
        entries[id].data = all.data + offset;
    pskv_buffer *packed = pskv_gather_pack(entries, scheduler->num_keys);
    pskv_slice_drop(&all);
    free(entries);
    return packed;
}

void pskv_registry_restore(pskv_scheduler *scheduler, pskv_node *worker, pskv_control *control)
{
    pskv_key_spec *spec = &control->spec;
    pskv_registered_key *key = find_key(scheduler, spec->name);
    bool is_new = !key || key->state == PSKV_KEY_AWAITED;
    pskv_error why = {PSKV_ERR_REFUSED, "only the worker that restores may do that"};
    if (worker != scheduler->performer || pskv_key_check(spec, &why) != PSKV_OK ||
        pskv_optimizer_import(&control->optimizer, &control->optimizer, &why) != PSKV_OK ||
        (is_new && pskv_placement_plan(scheduler, spec, &why) != PSKV_OK)) {
        deny(worker, control->query, &why);
        return;
    }
    if (!key)
        key = pskv_registry_add(scheduler, spec->name);
    if (is_new)
        enrol(scheduler, key, pskv_key_copy(spec), worker->rank);
    key->spec.optimizer = spec->optimizer;
    key->optimizer = control->optimizer;
    key->rule_was_set = false;
    key->restored = key->restoring = true;
    note_change(scheduler, key);
    send_key(worker, control->query, key);
}

void pskv_registry_announce_restored(pskv_scheduler *scheduler)
{
    for (size_t id = 0; id < scheduler->num_keys; id++) {
        pskv_registered_key *key = scheduler->keys[id];
        if (!key->restoring)
            continue;
        key->restoring = false;
        note_change(scheduler, key);
        for (uint32_t rank = 0; rank < scheduler->num_workers; rank++)
            send_key(&scheduler->workers[rank], 0, key);
        if (key->state == PSKV_KEY_STORING)
            make_ready(scheduler, key);
    }
}

void pskv_registry_take_rule(pskv_scheduler *scheduler, pskv_control *control)
{
    pskv_registered_key *key = find_key(scheduler, control->spec.name);
    if (!key || key->state != PSKV_KEY_READY ||
        pskv_optimizer_import(&control->optimizer, &control->optimizer, NULL) != PSKV_OK)
        return;
    key->optimizer = control->optimizer;
    key->rule_was_set = true;
    note_change(scheduler, key);
}

void pskv_registry_announce_rules(pskv_scheduler *scheduler, uint32_t rank)
{
    for (size_t id = 0; id < scheduler->num_keys; id++)
        if (scheduler->keys[id]->rule_was_set)
            send_key(&scheduler->workers[rank], 0, scheduler->keys[id]);
}

void pskv_registry_reconsider(pskv_scheduler *scheduler)
{
    if (TAILQ_EMPTY(&scheduler->awaited_keys))
        return;
    uint32_t leader = pskv_registry_leader(scheduler);
    for (pskv_registered_key *key = TAILQ_FIRST(&scheduler->awaited_keys), *next; key; key = next) {
        next = TAILQ_NEXT(key, link);
        create_if_led(scheduler, key, leader);
    }
}

const char *pskv_registry_stored_by(const pskv_scheduler *scheduler, uint32_t rank)
{
    for (size_t id = 0; id < scheduler->num_keys && scheduler->num_storing > 0; id++)
        if (scheduler->keys[id]->state == PSKV_KEY_STORING && scheduler->keys[id]->creator == rank)
            return scheduler->keys[id]->name;
    return NULL;
}

void pskv_registry_withdraw(pskv_scheduler *scheduler, uint32_t rank)
{
    size_t cursor = 0;
    for (pskv_registered_key *key; (key = pskv_map_next(&scheduler->keys_by_name, &cursor));) {
        for (size_t i = key->num_waiters; i-- > 0;) {
            if (key->waiters[i].rank != rank)
                continue;
            pskv_key_clear(&key->waiters[i].spec);
            key->waiters[i] = key->waiters[--key->num_waiters];
            note_change(scheduler, key);
        }
    }
}

void pskv_registry_clear(pskv_scheduler *scheduler)
{
    size_t cursor = 0;
    for (pskv_registered_key *key; (key = pskv_map_next(&scheduler->keys_by_name, &cursor));) {
        pskv_registry_drop_waiters(key);
        pskv_key_clear(&key->spec);
        free(key->name);
        free(key);
    }
    pskv_map_clear(&scheduler->keys_by_name);
    free(scheduler->keys);
    free(scheduler->unrecorded_keys);
}
