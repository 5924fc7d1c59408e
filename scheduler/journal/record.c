/* The record: the scheduler's state as bytes, including the messages that nodes have yet to
 * acknowledge. A scheduler that recovers from it thus goes on with every conversation where it was,
 * and can contradict nothing that its predecessor has said. One function describes each part in
 * both directions. Nodes are in every record; keys, messages and gathered bytes only when new. */
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/wire/codec.h"
#include "common/wire/gather.h"
#include "scheduler/state.h"

typedef struct recorder {
    pskv_codec codec;
    pskv_scheduler *scheduler;
    bool whole;
    /* The result of a collective goes to every worker, and is written once. */
    pskv_slice shared;
} recorder;

static void code_job(recorder *self)
{
    pskv_codec *codec = &self->codec;
    pskv_scheduler *scheduler = self->scheduler;
    uint32_t performer = scheduler->performer ? scheduler->performer->rank : PSKV_NO_RANK;
    pskv_codec_u64(codec, &scheduler->job_id);
    pskv_codec_enum(codec, &scheduler->state, PSKV_JOB_ENDED);
    pskv_codec_outcome(codec, &scheduler->outcome);
    pskv_codec_u64(codec, &scheduler->patience.beat_us);
    pskv_codec_u64(codec, &scheduler->slow_rate);
    pskv_codec_u32(codec, &scheduler->generation);
    pskv_codec_u32(codec, &scheduler->num_restores);
    pskv_codec_u32(codec, &scheduler->num_idle_restores);
    pskv_codec_u32(codec, &scheduler->num_deaths);
    pskv_codec_u64(codec, &scheduler->roster.number);
    pskv_codec_u32(codec, &scheduler->roster.first_generation);
    pskv_codec_bool(codec, &scheduler->roster_changed);
    pskv_codec_u64(codec, &scheduler->probe);
    pskv_codec_u32(codec, &performer);
    scheduler->performer =
        performer < scheduler->num_workers ? &scheduler->workers[performer] : NULL;
    for (uint32_t partition = 0; partition < scheduler->num_servers; partition++) {
        pskv_holding *holding = &scheduler->holdings[partition];
        pskv_codec_u32(codec, &holding->epoch);
        pskv_codec_enum(codec, &holding->primary, scheduler->num_servers - 1);
        pskv_codec_u32(codec, &holding->backup);
        pskv_codec_bool(codec, &holding->serves);
        pskv_codec_bool(codec, &holding->is_whole);
        pskv_codec_u64(codec, &holding->roster);
        codec->failed |= holding->backup == PSKV_NO_RANK
                             ? holding->is_whole
                             : holding->backup >= scheduler->num_servers;
    }
}

static void code_payload(recorder *self, pskv_slice *payload)
{
    pskv_codec *codec = &self->codec;
    uint64_t size = payload->size;
    pskv_codec_u64(codec, &size);
    if (size == 0)
        return;
    bool is_new = !codec->reading && payload->owner != self->shared.owner;
    pskv_codec_bool(codec, &is_new);
    if (is_new) {
        pskv_slice_drop(&self->shared);
        if (!codec->reading)
            self->shared = pskv_slice_of(pskv_buffer_ref(payload->owner));
        pskv_codec_slice(codec, &self->shared);
    }
    uint64_t offset = codec->reading ? 0 : (uint64_t)(payload->data - self->shared.data);
    pskv_codec_u64(codec, &offset);
    codec->failed |= offset > self->shared.size || size > self->shared.size - offset;
    if (codec->reading && !codec->failed)
        *payload =
            (pskv_slice){pskv_buffer_ref(self->shared.owner), self->shared.data + offset, size};
}

static void write_channel(recorder *self, pskv_node *node)
{
    pskv_channel *channel = &node->channel;
    uint64_t known = self->whole ? 0 : node->recorded_sent, number = channel->acknowledged;
    pskv_codec_u64(&self->codec, &known);
    pskv_codec_u64(&self->codec, &channel->acknowledged);
    pskv_codec_u64(&self->codec, &channel->sent);
    pskv_message *message;
    STAILQ_FOREACH (message, &channel->unacknowledged, link) {
        if (++number <= known)
            continue;
        pskv_slice payload = pskv_message_payload(message);
        pskv_codec_slice(&self->codec, &message->header);
        code_payload(self, &payload);
    }
}

static void read_channel(recorder *self, pskv_channel *channel)
{
    uint64_t known = 0, acknowledged = 0, sent = 0;
    pskv_codec_u64(&self->codec, &known);
    pskv_codec_u64(&self->codec, &acknowledged);
    pskv_codec_u64(&self->codec, &sent);
    self->codec.failed |=
        acknowledged > sent || known > sent ||
        (known > 0 && (known != channel->sent || acknowledged < channel->acknowledged));
    if (self->codec.failed)
        return;
    if (known == 0)
        pskv_channel_clear(channel);
    for (; channel->acknowledged < PSKV_MIN(acknowledged, known); channel->acknowledged++)
        pskv_message_free(pskv_messages_pop(&channel->unacknowledged));
    channel->acknowledged = acknowledged;
    channel->sent = sent;
    for (known = PSKV_MAX(known, acknowledged); known < sent && !self->codec.failed; known++) {
        pskv_slice header = {0}, payload = {0};
        pskv_codec_slice(&self->codec, &header);
        code_payload(self, &payload);
        self->codec.failed |=
            header.size > PSKV_MAX_HEADER_BYTES || payload.size > PSKV_MAX_PAYLOAD_BYTES;
        pskv_message *message = pskv_message_new(0, header, 1);
        pskv_message_add(message, payload);
        STAILQ_INSERT_TAIL(&channel->unacknowledged, message, link);
    }
}

static void code_gathered(recorder *self, pskv_node *node)
{
    pskv_codec *codec = &self->codec;
    bool present = node->gathered;
    uint64_t known = self->whole ? 0 : node->recorded_gathered_bytes;
    uint64_t total = present ? node->gathered->size : 0;
    pskv_codec_bool(codec, &present);
    pskv_codec_u64(codec, &known);
    pskv_codec_u64(codec, &total);
    pskv_codec_u64(codec, &node->gathered_bytes);
    if (codec->reading && known == 0) {
        pskv_buffer_unref(node->gathered);
        node->gathered = present ? pskv_buffer_new(total) : NULL;
    }
    codec->failed |= present && (!node->gathered || known > node->gathered_bytes ||
                                 node->gathered_bytes > node->gathered->size);
    if (present && !codec->failed)
        pskv_codec_array(codec, node->gathered->data + known, node->gathered_bytes - known);
}

static void code_node(recorder *self, pskv_node *node)
{
    pskv_codec *codec = &self->codec;
    bool is_new = self->whole || node->incarnation != node->recorded_incarnation;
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
    pskv_codec_u32(codec, &node->skipped_restores);
    pskv_codec_u64(codec, &node->known_in_roster);
    pskv_codec_bool(codec, &node->entered);
    pskv_codec_bool(codec, &node->arrived);
    pskv_codec_enum(codec, &node->collective, PSKV_CLOSE);
    pskv_codec_u64(codec, &node->rounds);
    for (size_t i = 0; i < PSKV_OPEN_RESIDUAL_BLOCKS; i++)
        pskv_codec_u64(codec, &node->relayed[i]);
    pskv_codec_u64(codec, &node->channel.received);
    if (codec->reading)
        read_channel(self, &node->channel);
    else
        write_channel(self, node);
    code_gathered(self, node);
    node->recorded_incarnation = node->incarnation;
    node->recorded_sent = node->channel.sent;
    node->recorded_gathered_bytes = node->gathered_bytes;
}

static void code_waiters(recorder *self, pskv_registered_key *key)
{
    pskv_codec *codec = &self->codec;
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
        pskv_codec_enum(codec, &waiter->rank, self->scheduler->num_workers - 1);
        pskv_codec_u64(codec, &waiter->query);
        pskv_codec_bool(codec, &declares);
        if (declares)
            pskv_codec_key(codec, &waiter->spec);
        if (declares && codec->reading)
            codec->failed |= pskv_key_check(&waiter->spec, NULL) != PSKV_OK;
    }
}

static void code_key(recorder *self, pskv_registered_key *key)
{
    pskv_codec *codec = &self->codec;
    pskv_codec_enum(codec, &key->state, PSKV_KEY_READY);
    pskv_codec_enum(codec, &key->creator, self->scheduler->num_workers - 1);
    pskv_codec_optimizer(codec, &key->optimizer);
    pskv_codec_bool(codec, &key->rule_was_set);
    pskv_codec_bool(codec, &key->restored);
    pskv_codec_bool(codec, &key->restoring);
    if (codec->reading)
        pskv_key_clear(&key->spec);
    if (key->state != PSKV_KEY_AWAITED)
        pskv_codec_key(codec, &key->spec);
    code_waiters(self, key);
    key->unrecorded = false;
}

static void write_key(recorder *self, pskv_registered_key *key)
{
    pskv_codec_name(&self->codec, &key->name);
    code_key(self, key);
}

static void read_key(recorder *self)
{
    pskv_scheduler *scheduler = self->scheduler;
    char *name = NULL;
    pskv_codec_name(&self->codec, &name);
    pskv_registered_key *key = pskv_map_get(&scheduler->keys_by_name, name, strlen(name));
    key = key ? key : pskv_registry_add(scheduler, name);
    free(name);
    bool was_awaited = key->state == PSKV_KEY_AWAITED;
    uint32_t id = key->spec.id;
    code_key(self, key);
    if (key->state != PSKV_KEY_AWAITED)
        self->codec.failed |= !pskv_key_check_placement(&key->spec, scheduler->num_servers) ||
                              strcmp(key->spec.name, key->name) != 0;
    if (!was_awaited)
        self->codec.failed |= key->state == PSKV_KEY_AWAITED || key->spec.id != id;
    if (!was_awaited || key->state == PSKV_KEY_AWAITED || self->codec.failed)
        return;
    TAILQ_REMOVE(&scheduler->awaited_keys, key, link);
    scheduler->keys = pskv_memory_grow(scheduler->keys, &scheduler->keys_capacity, key->spec.id + 1,
                                       sizeof(pskv_registered_key *));
    scheduler->keys[key->spec.id] = key;
    scheduler->num_keys++;
}

/* What a scheduler must have been started with, to recover the job. */
typedef struct identity {
    uint32_t num_workers, num_servers, replicas;
    char job[PSKV_JOB_NAME_BYTES];
} identity;

static identity code_identity(recorder *self, identity own)
{
    pskv_codec_u32(&self->codec, &own.num_workers);
    pskv_codec_u32(&self->codec, &own.num_servers);
    pskv_codec_u32(&self->codec, &own.replicas);
    pskv_codec_text(&self->codec, own.job, sizeof own.job);
    return own;
}

static identity identity_of(const pskv_scheduler *scheduler)
{
    identity own = {scheduler->num_workers, scheduler->num_servers, scheduler->replicas, ""};
    pskv_text_copy(own.job, sizeof own.job, scheduler->job);
    return own;
}

static void code_all_but_keys(recorder *self)
{
    pskv_scheduler *scheduler = self->scheduler;
    uint32_t num_observers = scheduler->num_observers;
    code_job(self);
    pskv_codec_enum(&self->codec, &num_observers, PSKV_MAX_OBSERVERS);
    while (scheduler->num_observers < num_observers)
        pskv_membership_add_observer(scheduler);
    for (uint32_t i = 0; i < pskv_job_places(scheduler); i++)
        code_node(self, pskv_job_node(scheduler, i));
    pskv_slice_drop(&self->shared);
}

bool pskv_scheduler_needs_record(const pskv_scheduler *scheduler)
{
    bool changed = scheduler->unrecorded;
    for (uint32_t i = 0; i < pskv_job_places(scheduler) && !changed; i++)
        changed =
            pskv_job_node(scheduler, i)->channel.sent != pskv_job_node(scheduler, i)->recorded_sent;
    return changed;
}

pskv_slice pskv_scheduler_record(pskv_scheduler *scheduler, bool whole)
{
    recorder self = {.scheduler = scheduler, .whole = whole};
    pskv_codec_write(&self.codec, 4096);
    code_identity(&self, identity_of(scheduler));
    code_all_but_keys(&self);
    size_t cursor = 0;
    for (pskv_registered_key *key;
         whole && (key = pskv_map_next(&scheduler->keys_by_name, &cursor));)
        write_key(&self, key);
    for (size_t i = 0; i < scheduler->num_unrecorded_keys && !whole; i++)
        write_key(&self, scheduler->unrecorded_keys[i]);
    scheduler->num_unrecorded_keys = 0;
    scheduler->unrecorded = false;
    return pskv_codec_output(&self.codec);
}

pskv_status pskv_scheduler_replay(pskv_scheduler *scheduler, pskv_slice record, pskv_error *error)
{
    recorder self = {.scheduler = scheduler};
    pskv_codec_read(&self.codec, record);
    identity own = identity_of(scheduler), found = code_identity(&self, (identity){0});
    if (!self.codec.failed && memcmp(&own, &found, sizeof own) != 0)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "it is of job %s, with %u workers, %u servers and %u replicas: start the "
                         "scheduler as before, or remove the file",
                         pskv_quote(found.job).text, found.num_workers, found.num_servers,
                         found.replicas);
    code_all_but_keys(&self);
    while (!self.codec.failed && !pskv_codec_done(&self.codec))
        read_key(&self);
    return self.codec.failed ? pskv_fail(error, PSKV_ERR_DATA, PSKV_RECORD_DAMAGED) : PSKV_OK;
}
