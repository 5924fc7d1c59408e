#include "scheduler/keys/registry.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/stable_hash.h"
#include "common/model/optimizer.h"
#include "common/wire/codec.h"
#include "common/wire/gather.h"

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

static void note_change(pskv_registry *self, pskv_registered_key *key)
{
    if (key->unjournaled || !self->job->has_journal)
        return;
    key->unjournaled = true;
    self->unjournaled_keys =
        pskv_memory_grow(self->unjournaled_keys, &self->unjournaled_keys_capacity,
                         self->num_unjournaled_keys + 1, sizeof(pskv_registered_key *));
    self->unjournaled_keys[self->num_unjournaled_keys++] = key;
}

static uint32_t state_bytes_of(const pskv_optimizer *optimizer, const pskv_key_spec *spec)
{
    return (uint32_t)pskv_optimizer_state_bytes(optimizer, spec->dtype);
}

static void postpone(pskv_registry *self, const pskv_node *worker, pskv_control *question)
{
    pskv_message *message = pskv_control_encode(question, worker->rank);
    STAILQ_INSERT_TAIL(&self->postponed, message, link);
}

/* Meets all the needs, or none. */
static pskv_room reserve(pskv_registry *self, const pskv_state_need *needs, size_t count,
                         pskv_error *error)
{
    pskv_room room = pskv_placement_secure_growth(self, needs, count, error);
    for (size_t i = 0; i < count && room == PSKV_ROOM_KEPT; i++)
        if (pskv_placement_grow(self, self->keys[needs[i].key], needs[i].bytes))
            note_change(self, self->keys[needs[i].key]);
    return room;
}

/* A key that was saved with no rule takes that of a later init. */
static pskv_room reserve_for_init(pskv_registry *self, const pskv_registered_key *key,
                                  const pskv_key_spec *declared, pskv_error *error)
{
    if (!declared->name || key->optimizer.rule != PSKV_RULE_NONE)
        return PSKV_ROOM_KEPT;
    pskv_state_need need = {key->spec.id, state_bytes_of(&declared->optimizer, &key->spec)};
    return need.bytes > key->state_bytes ? reserve(self, &need, 1, error) : PSKV_ROOM_KEPT;
}

static void answer(pskv_registry *self, const pskv_registered_key *key,
                   const pskv_key_waiter *waiter)
{
    pskv_job *job = self->job;
    pskv_node *worker = &job->workers[waiter->rank];
    pskv_phrase given = {""};
    if (waiter->spec.name)
        given = pskv_key_difference(&waiter->spec, &key->spec, !key->restored);
    pskv_error why;
    if (!given.text[0]) {
        pskv_room room = reserve_for_init(self, key, &waiter->spec, &why);
        if (room == PSKV_ROOM_KEPT)
            send_key(worker, waiter->query, key);
        else if (room == PSKV_ROOM_ASKED_FOR)
            postpone(self, worker,
                     &(pskv_control){PSKV_KEY_INIT, .number = 1, .query = waiter->query,
                                     .spec = waiter->spec});
        else
            deny(worker, waiter->query, &why);
        return;
    }
    pskv_fail(&why, PSKV_ERR_MISMATCH,
              "init of key %s with %s disagrees with %s, which created it with %s",
              pskv_quote(key->name).text, given.text,
              key->restored ? "the job that saved the checkpoint"
                            : pskv_node_name(&job->workers[key->creator]).text,
              pskv_key_difference(&key->spec, &waiter->spec, true).text);
    pskv_key_spec as_saved = pskv_key_as_saved(waiter->spec, &key->spec);
    if (key->restored && !pskv_key_difference(&as_saved, &key->spec, false).text[0])
        pskv_text_append(why.message, sizeof why.message,
                         ". To change that, init the key before the restore");
    deny(worker, waiter->query, &why);
}

static void add_waiter(pskv_registry *self, pskv_registered_key *key, pskv_key_waiter waiter)
{
    key->waiters =
        pskv_memory_grow(key->waiters, &key->waiters_capacity, key->num_waiters + 1, sizeof waiter);
    key->waiters[key->num_waiters++] = waiter;
    note_change(self, key);
}

void pskv_registry_drop_waiters(pskv_registered_key *key)
{
    for (size_t i = 0; i < key->num_waiters; i++)
        pskv_key_clear(&key->waiters[i].spec);
    free(key->waiters);
    key->waiters = NULL;
    key->num_waiters = key->waiters_capacity = 0;
}

static void refuse_key(pskv_registry *self, pskv_registered_key *key, const pskv_error *why)
{
    for (size_t i = 0; i < key->num_waiters; i++)
        deny(&self->job->workers[key->waiters[i].rank], key->waiters[i].query, why);
    pskv_registry_drop_waiters(key);
    note_change(self, key);
}

/* Takes over `spec`, which is placed, and gives the key its id. */
static void enrol(pskv_registry *self, pskv_registered_key *key, pskv_key_spec spec,
                  uint32_t creator)
{
    TAILQ_REMOVE(&self->awaited_keys, key, link);
    key->state = PSKV_KEY_STORING;
    self->num_storing++;
    note_change(self, key);
    key->creator = creator;
    key->spec = spec;
    key->optimizer = spec.optimizer;
    key->spec.id = (uint32_t)self->num_keys;
    self->keys = pskv_memory_grow(self->keys, &self->keys_capacity, self->num_keys + 1,
                                  sizeof(pskv_registered_key *));
    self->keys[self->num_keys++] = key;
    key->state_bytes = state_bytes_of(&spec.optimizer, &spec);
    pskv_placement_reserve(self, key);
}

static void create(pskv_registry *self, pskv_registered_key *key, size_t waiter_index)
{
    pskv_key_waiter creator = key->waiters[waiter_index];
    pskv_error why;
    if (pskv_placement_plan(self, &creator.spec, &why) != PSKV_OK) {
        refuse_key(self, key, &why);
        return;
    }
    if (!pskv_placement_secure(self, &creator.spec))
        return;
    key->waiters[waiter_index] = key->waiters[--key->num_waiters];
    enrol(self, key, creator.spec, creator.rank);
    pskv_node_send(
        &self->job->workers[creator.rank],
        &(pskv_control){.type = PSKV_KEY_UPLOAD, .query = creator.query, .spec = key->spec});
}

static bool sits_out(const pskv_node *worker)
{
    return worker->entered || worker->first_generation == PSKV_NO_GENERATION;
}

uint32_t pskv_registry_source_rank(const pskv_registry *self)
{
    uint32_t rank = 0;
    while (rank < self->job->num_workers && sits_out(&self->job->workers[rank]))
        rank++;
    return rank;
}

static void create_if_source_waits(pskv_registry *self, pskv_registered_key *key, uint32_t source)
{
    /* A waiter may be below the source rank, if another of its threads is in a collective. */
    size_t lowest = 0;
    for (size_t i = 1; i < key->num_waiters; i++)
        if (key->waiters[i].rank < key->waiters[lowest].rank)
            lowest = i;
    if (key->num_waiters > 0 && key->waiters[lowest].rank <= source && !self->job->coordinator)
        create(self, key, lowest);
}

static pskv_registered_key *find_key(const pskv_registry *self, const char *name)
{
    return pskv_map_get(&self->keys_by_name, name, strlen(name));
}

pskv_registered_key *pskv_registry_add(pskv_registry *self, const char *name)
{
    pskv_registered_key *key = pskv_memory_new(1, sizeof *key);
    key->name = pskv_memory_string(name);
    pskv_map_put(&self->keys_by_name, key->name, strlen(key->name), key);
    TAILQ_INSERT_TAIL(&self->awaited_keys, key, link);
    return key;
}

void pskv_registry_declare(pskv_registry *self, pskv_node *worker, pskv_control *control)
{
    pskv_error why;
    if (pskv_key_check(&control->spec, &why) != PSKV_OK) {
        deny(worker, control->query, &why);
        return;
    }
    pskv_key_waiter waiter = {worker->rank, control->query, control->spec};
    pskv_registered_key *key = find_key(self, waiter.spec.name);
    if (key && key->state == PSKV_KEY_READY) {
        answer(self, key, &waiter);
        return;
    }
    /* Each init is checked for room, so that no worker waits for a value that cannot be stored. */
    if ((!key || key->state == PSKV_KEY_AWAITED) &&
        pskv_placement_plan(self, &waiter.spec, &why) != PSKV_OK) {
        deny(worker, control->query, &why);
        if (key && worker->rank <= pskv_registry_source_rank(self))
            refuse_key(self, key, &why);
        return;
    }
    if (!key)
        key = pskv_registry_add(self, waiter.spec.name);
    waiter.spec = pskv_key_copy(&waiter.spec);
    add_waiter(self, key, waiter);
    uint32_t source = pskv_registry_source_rank(self);
    if (key->state == PSKV_KEY_AWAITED && worker->rank <= source)
        create_if_source_waits(self, key, source);
}

static uint64_t class_of(const char *name)
{
    return UINT64_C(1) << pskv_hash(name, strlen(name)) % 64;
}

/* Observers that were denied a name like this one may be waiting for it. */
static void tell_observers(const pskv_job *job, const char *name)
{
    for (uint32_t i = 0; i < job->num_observers; i++) {
        pskv_node *observer = job->observers[i];
        if (!(observer->told_of_names & class_of(name)))
            deny(observer, 0, &(pskv_error){PSKV_OK, ""});
        observer->told_of_names |= class_of(name);
    }
}

void pskv_registry_find(pskv_registry *self, pskv_node *worker, const pskv_control *control)
{
    pskv_key_waiter waiter = {.rank = worker->rank, .query = control->query};
    pskv_registered_key *key = find_key(self, control->spec.name);
    if (!*control->spec.name && control->spec.id < self->num_keys)
        key = self->keys[control->spec.id];
    if (key && key->state == PSKV_KEY_READY) {
        send_key(worker, waiter.query, key);
        return;
    }
    if (key && key->state == PSKV_KEY_STORING && worker->role == PSKV_WORKER) {
        add_waiter(self, key, waiter);
        return;
    }
    worker->told_of_names &= ~class_of(control->spec.name);
    pskv_suggestion suggestion = {.word = control->spec.name};
    /* A worker's call reports only its first failure, so one suggestion for each call is enough. */
    size_t candidates = worker->suggested_for == control->first_query ? 0 : self->num_keys;
    worker->suggested_for = control->first_query;
    for (size_t id = 0; id < PSKV_MIN(candidates, MAX_SUGGESTED); id++)
        pskv_suggestion_offer(&suggestion, self->keys[id]->name);
    pskv_error why;
    pskv_fail(&why, PSKV_ERR_NO_KEY, "key %s is %s%s", pskv_quote(suggestion.word).text,
              self->job->serves ? "in no checkpoint that has been served" : "not initialised",
              worker->role == PSKV_WORKER ? ": call init or init_table first" : "");
    if (suggestion.best)
        pskv_text_append(why.message, sizeof why.message, " (did you mean %s?)",
                         pskv_quote(suggestion.best).text);
    deny(worker, control->query, &why);
}

static void make_ready(pskv_registry *self, pskv_registered_key *key)
{
    key->state = PSKV_KEY_READY;
    self->num_storing--;
    note_change(self, key);
    for (size_t i = 0; i < key->num_waiters; i++)
        answer(self, key, &key->waiters[i]);
    pskv_registry_drop_waiters(key);
    tell_observers(self->job, key->name);
}

bool pskv_registry_stored(pskv_registry *self, pskv_node *worker, const char *name)
{
    pskv_registered_key *key = find_key(self, name);
    if (!key || key->state != PSKV_KEY_STORING || key->creator != worker->rank)
        return false;
    make_ready(self, key);
    return true;
}

pskv_buffer *pskv_registry_pack(const pskv_registry *self)
{
    pskv_bytes *entries = pskv_memory_new(self->num_keys, sizeof *entries);
    pskv_codec codec;
    pskv_codec_write(&codec, 0);
    for (size_t id = 0; id < self->num_keys; id++) {
        size_t start = codec.offset;
        pskv_codec_key(&codec, &self->keys[id]->spec);
        entries[id].size = codec.offset - start;
    }
    pskv_slice all = pskv_codec_output(&codec);
    for (size_t id = 0, offset = 0; id < self->num_keys; offset += entries[id++].size)
        entries[id].data = all.data + offset;
    pskv_buffer *packed = pskv_gather_pack(entries, self->num_keys);
    pskv_slice_drop(&all);
    free(entries);
    return packed;
}

/* Places a restored key for the heavier of its first optimizer and its saved one. */
static pskv_status plan_restored(pskv_registry *self, pskv_control *control, bool *has_room,
                                 pskv_error *error)
{
    pskv_key_spec *spec = &control->spec;
    pskv_optimizer first = spec->optimizer;
    if (!spec->table && state_bytes_of(&control->optimizer, spec) > state_bytes_of(&first, spec))
        spec->optimizer = control->optimizer;
    pskv_status status = pskv_placement_plan(self, spec, error);
    *has_room = status == PSKV_OK && pskv_placement_secure(self, spec);
    spec->optimizer = first;
    return status;
}

void pskv_registry_restore(pskv_registry *self, pskv_node *worker, pskv_control *control)
{
    pskv_key_spec *spec = &control->spec;
    pskv_registered_key *key = find_key(self, spec->name);
    bool is_new = !key || key->state == PSKV_KEY_AWAITED, has_room = true;
    pskv_error why = {PSKV_ERR_REFUSED, "only the worker that restores may do that"};
    if (worker != self->job->coordinator || pskv_key_check(spec, &why) != PSKV_OK ||
        pskv_optimizer_import(&control->optimizer, &control->optimizer, &why) != PSKV_OK ||
        (is_new && plan_restored(self, control, &has_room, &why) != PSKV_OK)) {
        deny(worker, control->query, &why);
        return;
    }
    if (!has_room) {
        postpone(self, worker, control);
        return;
    }
    if (!key)
        key = pskv_registry_add(self, spec->name);
    if (is_new)
        enrol(self, key, pskv_key_copy(spec), worker->rank);
    pskv_placement_grow(self, key, state_bytes_of(&control->optimizer, spec));
    key->spec.optimizer = spec->optimizer;
    key->optimizer = control->optimizer;
    key->rule_was_set = false;
    key->restored = key->restoring = true;
    note_change(self, key);
    send_key(worker, control->query, key);
}

void pskv_registry_announce_restored(pskv_registry *self)
{
    pskv_memory_allot(self->partitions); /* keys that were there may have heavier optimizers now */
    for (size_t id = 0; id < self->num_keys; id++) {
        pskv_registered_key *key = self->keys[id];
        if (!key->restoring)
            continue;
        key->restoring = false;
        note_change(self, key);
        for (uint32_t rank = 0; rank < self->job->num_workers; rank++)
            send_key(&self->job->workers[rank], 0, key);
        if (key->state == PSKV_KEY_STORING)
            make_ready(self, key);
    }
}

void pskv_registry_reserve(pskv_registry *self, pskv_node *worker, pskv_control *control)
{
    pskv_state_need *needs = NULL;
    size_t count = 0, capacity = 0;
    bool *is_listed =
        pskv_memory_new(self->num_keys, sizeof *is_listed); /* a key may be named twice */
    pskv_codec codec;
    pskv_codec_read(&codec, control->payload);
    while (!codec.failed && !pskv_codec_done(&codec)) {
        pskv_state_need need = {0};
        pskv_codec_state_need(&codec, &need);
        codec.failed |= need.key >= self->num_keys;
        if (codec.failed || is_listed[need.key])
            continue;
        is_listed[need.key] = true;
        needs = pskv_memory_grow(needs, &capacity, count + 1, sizeof need);
        needs[count++] = need;
    }
    pskv_control reply = {.type = PSKV_KEY_RESERVED, .query = control->query};
    if (codec.failed)
        pskv_fail(&reply.outcome, PSKV_ERR_REFUSED, "the list of keys that need room is malformed");
    if (!codec.failed && reserve(self, needs, count, &reply.outcome) == PSKV_ROOM_ASKED_FOR)
        postpone(self, worker, control);
    else
        pskv_node_send(worker, &reply);
    free(is_listed);
    free(needs);
}

void pskv_registry_take_rule(pskv_registry *self, pskv_control *control)
{
    pskv_registered_key *key = find_key(self, control->spec.name);
    if (!key || key->state != PSKV_KEY_READY ||
        pskv_optimizer_import(&control->optimizer, &control->optimizer, NULL) != PSKV_OK)
        return;
    key->optimizer = control->optimizer;
    key->rule_was_set = true;
    note_change(self, key);
}

void pskv_registry_announce_rules(pskv_registry *self, uint32_t rank)
{
    for (size_t id = 0; id < self->num_keys; id++)
        if (self->keys[id]->rule_was_set)
            send_key(&self->job->workers[rank], 0, self->keys[id]);
}

void pskv_registry_reconsider(pskv_registry *self)
{
    if (TAILQ_EMPTY(&self->awaited_keys))
        return;
    uint32_t source = pskv_registry_source_rank(self);
    for (pskv_registered_key *key = TAILQ_FIRST(&self->awaited_keys), *next; key; key = next) {
        next = TAILQ_NEXT(key, link);
        create_if_source_waits(self, key, source);
    }
}

const char *pskv_registry_stored_by(const pskv_registry *self, uint32_t rank)
{
    for (size_t id = 0; id < self->num_keys && self->num_storing > 0; id++)
        if (self->keys[id]->state == PSKV_KEY_STORING && self->keys[id]->creator == rank)
            return self->keys[id]->name;
    return NULL;
}

void pskv_registry_withdraw(pskv_registry *self, uint32_t rank)
{
    pskv_messages questions = STAILQ_HEAD_INITIALIZER(questions);
    STAILQ_CONCAT(&questions, &self->postponed);
    for (pskv_message *question; (question = pskv_messages_pop(&questions));) {
        if (question->peer == rank)
            pskv_message_free(question);
        else
            STAILQ_INSERT_TAIL(&self->postponed, question, link);
    }
    size_t cursor = 0;
    for (pskv_registered_key *key; (key = pskv_map_next(&self->keys_by_name, &cursor));) {
        for (size_t i = key->num_waiters; i-- > 0;) {
            if (key->waiters[i].rank != rank)
                continue;
            pskv_key_clear(&key->waiters[i].spec);
            key->waiters[i] = key->waiters[--key->num_waiters];
            note_change(self, key);
        }
    }
}

void pskv_registry_init(pskv_registry *self, pskv_partition_map *partitions,
                        const pskv_settings *settings)
{
    *self = (pskv_registry){partitions->job, partitions,
                            .chunk_bytes = (uint64_t)PSKV_MAX(settings->chunk_bytes, 0)};
    TAILQ_INIT(&self->awaited_keys);
    STAILQ_INIT(&self->postponed);
}

void pskv_registry_clear(pskv_registry *self)
{
    size_t cursor = 0;
    for (pskv_registered_key *key; (key = pskv_map_next(&self->keys_by_name, &cursor));) {
        pskv_registry_drop_waiters(key);
        pskv_key_clear(&key->spec);
        free(key->name);
        free(key);
    }
    pskv_map_clear(&self->keys_by_name);
    pskv_messages_clear(&self->postponed);
    free(self->keys);
    free(self->unjournaled_keys);
}
