/* An entry has the scheduler's state as bytes, including the messages that nodes have yet to
 * acknowledge. A scheduler that recovers from it thus goes on with every conversation where it was,
 * and can contradict nothing that its predecessor has said. One function describes each part in
 * both directions. Nodes are in every entry; keys, messages and gathered bytes only when new. */
#include "scheduler/journal/journal.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/wire/codec.h"
#include "common/wire/gather.h"

typedef struct entry_coder {
    pskv_codec codec;
    pskv_journal *journal;
    bool whole;
    /* The result of a collective goes to every worker, and is written once. */
    pskv_slice shared;
} entry_coder;

static void code_job(entry_coder *coder)
{
    pskv_job *job = coder->journal->job;
    pskv_codec *codec = &coder->codec;
    uint32_t coordinator = job->coordinator ? job->coordinator->rank : PSKV_NO_RANK;
    pskv_codec_u64(codec, &job->id);
    pskv_codec_enum(codec, &job->state, PSKV_JOB_ENDED);
    pskv_codec_outcome(codec, &job->outcome);
    pskv_codec_u64(codec, &job->patience.beat_us);
    pskv_codec_u64(codec, &job->slow_rate);
    pskv_codec_bool(codec, &job->has_unequal_shares);
    pskv_codec_u32(codec, &job->generation);
    pskv_codec_u32(codec, &coder->journal->collectives->num_restores);
    pskv_codec_u32(codec, &coder->journal->collectives->num_idle_restores);
    pskv_codec_u32(codec, &job->num_deaths);
    pskv_codec_u64(codec, &job->roster.number);
    pskv_codec_u32(codec, &job->roster.first_generation);
    pskv_codec_bool(codec, &job->roster_changed);
    pskv_codec_u64(codec, &coder->journal->deadlock->probe);
    pskv_codec_u32(codec, &coordinator);
    job->coordinator = coordinator < job->num_workers ? &job->workers[coordinator] : NULL;
    uint32_t saver = job->saver ? job->saver->rank : PSKV_NO_RANK;
    pskv_codec_u32(codec, &saver);
    job->saver = saver < job->num_workers ? &job->workers[saver] : NULL;
    pskv_codec_u32(codec, &job->saved_in);
    pskv_partitions_code(coder->journal->partitions, codec);
}

static void code_served(entry_coder *coder)
{
    pskv_job_serving *serving = coder->journal->serving;
    pskv_codec *codec = &coder->codec;
    pskv_codec_u32(codec, &serving->served.number);
    if (serving->served.number == 0)
        return;
    pskv_codec_text(codec, serving->served.path, sizeof serving->served.path);
    pskv_codec_u64(codec, &serving->served.age_us);
    if (codec->reading)
        serving->served_at_us = coder->journal->job->now_us;
}

static void code_payload(entry_coder *coder, pskv_slice *payload)
{
    pskv_codec *codec = &coder->codec;
    uint64_t size = payload->size;
    pskv_codec_u64(codec, &size);
    if (size == 0)
        return;
    bool is_new = !codec->reading && payload->owner != coder->shared.owner;
    pskv_codec_bool(codec, &is_new);
    if (is_new) {
        pskv_slice_drop(&coder->shared);
        if (!codec->reading)
            coder->shared = pskv_slice_of(pskv_buffer_ref(payload->owner));
        pskv_codec_slice(codec, &coder->shared);
    }
    uint64_t offset = codec->reading ? 0 : (uint64_t)(payload->data - coder->shared.data);
    pskv_codec_u64(codec, &offset);
    codec->failed |= offset > coder->shared.size || size > coder->shared.size - offset;
    if (codec->reading && !codec->failed)
        *payload =
            (pskv_slice){pskv_buffer_ref(coder->shared.owner), coder->shared.data + offset, size};
}

static void write_channel(entry_coder *coder, pskv_node *node)
{
    pskv_channel *channel = &node->channel;
    uint64_t known = coder->whole ? 0 : node->journaled_sent, number = channel->acknowledged;
    pskv_codec_u64(&coder->codec, &known);
    pskv_codec_u64(&coder->codec, &channel->acknowledged);
    pskv_codec_u64(&coder->codec, &channel->sent);
    pskv_message *message;
    STAILQ_FOREACH (message, &channel->unacknowledged, link) {
        if (++number <= known)
            continue;
        pskv_slice payload = pskv_message_payload(message);
        pskv_codec_slice(&coder->codec, &message->header);
        code_payload(coder, &payload);
    }
}

static void read_channel(entry_coder *coder, pskv_channel *channel)
{
    uint64_t known = 0, acknowledged = 0, sent = 0;
    pskv_codec_u64(&coder->codec, &known);
    pskv_codec_u64(&coder->codec, &acknowledged);
    pskv_codec_u64(&coder->codec, &sent);
    coder->codec.failed |=
        acknowledged > sent || known > sent ||
        (known > 0 && (known != channel->sent || acknowledged < channel->acknowledged));
    if (coder->codec.failed)
        return;
    if (known == 0)
        pskv_channel_clear(channel);
    for (; channel->acknowledged < PSKV_MIN(acknowledged, known); channel->acknowledged++)
        pskv_message_free(pskv_messages_pop(&channel->unacknowledged));
    channel->acknowledged = acknowledged;
    channel->sent = sent;
    for (known = PSKV_MAX(known, acknowledged); known < sent && !coder->codec.failed; known++) {
        pskv_slice header = {0}, payload = {0};
        pskv_codec_slice(&coder->codec, &header);
        code_payload(coder, &payload);
        coder->codec.failed |=
            header.size > PSKV_MAX_HEADER_BYTES || payload.size > PSKV_MAX_PAYLOAD_BYTES;
        pskv_message *message = pskv_message_new(0, header, 1);
        pskv_message_add(message, payload);
        STAILQ_INSERT_TAIL(&channel->unacknowledged, message, link);
    }
}

static void code_call(entry_coder *coder, pskv_collective_call *call)
{
    pskv_codec *codec = &coder->codec;
    pskv_codec_u32(codec, &call->skipped_restores);
    pskv_codec_bool(codec, &call->arrived);
    pskv_codec_enum(codec, &call->kind, PSKV_CLOSE);
    pskv_codec_u64(codec, &call->rounds);
    for (size_t i = 0; i < PSKV_OPEN_RESIDUAL_BLOCKS; i++)
        pskv_codec_u64(codec, &call->relayed[i]);
    bool present = call->gathered;
    uint64_t known = coder->whole ? 0 : call->journaled_bytes;
    uint64_t total = present ? call->gathered->size : 0;
    pskv_codec_bool(codec, &present);
    pskv_codec_u64(codec, &known);
    pskv_codec_u64(codec, &total);
    pskv_codec_u64(codec, &call->gathered_bytes);
    if (codec->reading && known == 0) {
        pskv_buffer_unref(call->gathered);
        call->gathered = present ? pskv_buffer_new(total) : NULL;
    }
    codec->failed |= present && (!call->gathered || known > call->gathered_bytes ||
                                 call->gathered_bytes > call->gathered->size);
    if (present && !codec->failed)
        pskv_codec_array(codec, call->gathered->data + known, call->gathered_bytes - known);
    call->journaled_bytes = call->gathered_bytes;
}

static void code_node(entry_coder *coder, pskv_node *node)
{
    pskv_codec *codec = &coder->codec;
    bool is_new = coder->whole || node->incarnation != node->journaled_incarnation;
    pskv_codec_bool(codec, &is_new);
    if (is_new) {
        pskv_codec_join(codec, &node->join);
        pskv_codec_text(codec, node->reached_at, sizeof node->reached_at);
    }
    pskv_codec_enum(codec, &node->state, PSKV_NODE_DEAD);
    pskv_codec_u32(codec, &node->incarnation);
    pskv_codec_bool(codec, &node->is_expected);
    pskv_codec_bool(codec, &node->routed);
    pskv_codec_bool(codec, &node->ready);
    pskv_codec_u32(codec, &node->first_generation);
    pskv_codec_u64(codec, &node->known_in_roster);
    pskv_codec_bool(codec, &node->entered);
    pskv_codec_u64(codec, &node->channel.received);
    if (codec->reading)
        read_channel(coder, &node->channel);
    else
        write_channel(coder, node);
    if (node->role == PSKV_WORKER)
        code_call(coder, &coder->journal->collectives->calls[node->rank]);
    node->journaled_incarnation = node->incarnation;
    node->journaled_sent = node->channel.sent;
}

static void code_waiters(entry_coder *coder, pskv_registered_key *key)
{
    pskv_codec *codec = &coder->codec;
    uint32_t count = (uint32_t)key->num_waiters;
    pskv_codec_u32(codec, &count);
    if (codec->reading)
        pskv_registry_drop_waiters(key);
    for (uint32_t i = 0; i < count && !codec->failed; i++) {
        key->waiters =
            pskv_memory_grow(key->waiters, &key->waiters_capacity, i + 1, sizeof *key->waiters);
        key->num_waiters = PSKV_MAX(key->num_waiters, i + 1);
        pskv_key_waiter *waiter = &key->waiters[i];
        bool declares = waiter->spec.name;
        pskv_codec_enum(codec, &waiter->rank, coder->journal->job->num_workers - 1);
        pskv_codec_u64(codec, &waiter->query);
        pskv_codec_bool(codec, &declares);
        if (declares)
            pskv_codec_key(codec, &waiter->spec);
        if (declares && codec->reading)
            codec->failed |= pskv_key_check(&waiter->spec, NULL) != PSKV_OK;
    }
}

static void code_key(entry_coder *coder, pskv_registered_key *key)
{
    pskv_codec *codec = &coder->codec;
    pskv_codec_enum(codec, &key->state, PSKV_KEY_READY);
    pskv_codec_enum(codec, &key->creator, coder->journal->job->num_workers - 1);
    pskv_codec_optimizer(codec, &key->optimizer);
    pskv_codec_enum(codec, &key->state_bytes, UINT8_MAX);
    pskv_codec_bool(codec, &key->rule_was_set);
    pskv_codec_bool(codec, &key->restored);
    pskv_codec_bool(codec, &key->restoring);
    if (codec->reading)
        pskv_key_clear(&key->spec);
    if (key->state != PSKV_KEY_AWAITED)
        pskv_codec_key(codec, &key->spec);
    code_waiters(coder, key);
    key->unjournaled = false;
}

static void write_key(entry_coder *coder, pskv_registered_key *key)
{
    pskv_codec_name(&coder->codec, &key->name);
    code_key(coder, key);
}

static void read_key(entry_coder *coder)
{
    pskv_registry *registry = coder->journal->registry;
    char *name = NULL;
    pskv_codec_name(&coder->codec, &name);
    pskv_registered_key *key = pskv_map_get(&registry->keys_by_name, name, strlen(name));
    key = key ? key : pskv_registry_add(registry, name);
    free(name);
    bool was_awaited = key->state == PSKV_KEY_AWAITED;
    uint32_t id = key->spec.id;
    code_key(coder, key);
    if (key->state != PSKV_KEY_AWAITED)
        coder->codec.failed |=
            !pskv_key_check_placement(&key->spec, coder->journal->partitions->num_partitions) ||
            strcmp(key->spec.name, key->name) != 0;
    if (!was_awaited)
        coder->codec.failed |= key->state == PSKV_KEY_AWAITED || key->spec.id != id;
    if (!was_awaited || key->state == PSKV_KEY_AWAITED || coder->codec.failed)
        return;
    TAILQ_REMOVE(&registry->awaited_keys, key, link);
    registry->keys = pskv_memory_grow(registry->keys, &registry->keys_capacity, key->spec.id + 1,
                                      sizeof(pskv_registered_key *));
    registry->keys[key->spec.id] = key;
    registry->num_keys++;
}

static void code_postponed(entry_coder *coder)
{
    pskv_codec *codec = &coder->codec;
    pskv_messages *questions = &coder->journal->registry->postponed;
    if (codec->reading)
        pskv_messages_clear(questions);
    for (pskv_message *next = STAILQ_FIRST(questions);;) {
        bool goes_on = next;
        pskv_codec_bool(codec, &goes_on);
        if (!goes_on || codec->failed)
            return;
        uint32_t rank = next ? (uint32_t)next->peer : 0;
        pskv_slice header = next ? next->header : (pskv_slice){0};
        pskv_slice payload = next ? pskv_message_payload(next) : (pskv_slice){0};
        pskv_codec_enum(codec, &rank, coder->journal->job->num_workers - 1);
        pskv_codec_slice(codec, &header);
        pskv_codec_slice(codec, &payload);
        if (next) {
            next = STAILQ_NEXT(next, link);
        } else {
            pskv_message *question = pskv_message_new(rank, header, 1);
            pskv_message_add(question, payload);
            STAILQ_INSERT_TAIL(questions, question, link);
        }
    }
}

/* What a scheduler must have been started with, to recover the job. */
typedef struct identity {
    uint32_t num_workers, num_servers, replicas;
    char job[PSKV_JOB_NAME_BYTES];
} identity;

static identity code_identity(entry_coder *coder, identity own)
{
    pskv_codec_u32(&coder->codec, &own.num_workers);
    pskv_codec_u32(&coder->codec, &own.num_servers);
    pskv_codec_u32(&coder->codec, &own.replicas);
    pskv_codec_text(&coder->codec, own.job, sizeof own.job);
    return own;
}

static identity identity_of(const pskv_job *job)
{
    identity own = {job->num_workers, job->num_servers, job->replicas, ""};
    pskv_text_copy(own.job, sizeof own.job, job->name);
    return own;
}

static void code_all_but_keys(entry_coder *coder)
{
    pskv_job *job = coder->journal->job;
    uint32_t num_observers = job->num_observers;
    code_job(coder);
    code_served(coder);
    pskv_codec_enum(&coder->codec, &num_observers, PSKV_MAX_OBSERVERS);
    while (job->num_observers < num_observers)
        pskv_job_add_observer(job);
    for (uint32_t i = 0; i < pskv_job_places(job); i++)
        code_node(coder, pskv_job_node(job, i));
    code_postponed(coder);
    pskv_slice_drop(&coder->shared);
}

pskv_slice pskv_journal_entry(pskv_journal *self, bool whole)
{
    entry_coder coder = {.journal = self, .whole = whole};
    pskv_codec_write(&coder.codec, 4096);
    code_identity(&coder, identity_of(self->job));
    code_all_but_keys(&coder);
    size_t cursor = 0;
    for (pskv_registered_key *key;
         whole && (key = pskv_map_next(&self->registry->keys_by_name, &cursor));)
        write_key(&coder, key);
    for (size_t i = 0; i < self->registry->num_unjournaled_keys && !whole; i++)
        write_key(&coder, self->registry->unjournaled_keys[i]);
    self->registry->num_unjournaled_keys = 0;
    self->job->unjournaled = false;
    return pskv_codec_output(&coder.codec);
}

pskv_status pskv_journal_replay(pskv_journal *self, pskv_slice entry, pskv_error *error)
{
    entry_coder coder = {.journal = self};
    pskv_codec_read(&coder.codec, entry);
    identity own = identity_of(self->job), found = code_identity(&coder, (identity){0});
    if (!coder.codec.failed && memcmp(&own, &found, sizeof own) != 0)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "it is of job %s, with %u workers, %u servers and %u replicas: start the "
                         "scheduler as before, or remove the file",
                         pskv_quote(found.job).text, found.num_workers, found.num_servers,
                         found.replicas);
    code_all_but_keys(&coder);
    while (!coder.codec.failed && !pskv_codec_done(&coder.codec))
        read_key(&coder);
    return coder.codec.failed ? pskv_fail(error, PSKV_ERR_DATA, PSKV_JOURNAL_DAMAGED) : PSKV_OK;
}
