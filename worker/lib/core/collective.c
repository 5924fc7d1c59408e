/* Collectives, during which the worker sits out.
 *
 * It tells each partition at once that it sits out all keys but those that still have ops, and
 * then each of those as its last op is answered. Sitting a key out any sooner would let later
 * rounds change what an answer holds; waiting for all keys would deadlock. */
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/wire/gather.h"
#include "worker/lib/core/state.h"

static bool takes_part(const pskv_client *client)
{
    return !client->returning && !pskv_client_is_observer(client);
}

/* Adds the key to the list of each link that carries it. */
static void list_key(pskv_client *client, const pskv_known_key *key)
{
    if (!takes_part(client))
        return;
    for (uint32_t chunk = 0; chunk < PSKV_MIN(key->spec.num_chunks, client->num_links); chunk++) {
        pskv_link *link = &client->links[pskv_key_partition(&key->spec, chunk, client->num_links)];
        link->listed_keys = pskv_memory_grow(link->listed_keys, &link->listed_keys_capacity,
                                             link->num_listed_keys + 1, sizeof(uint32_t));
        link->listed_keys[link->num_listed_keys++] = key->spec.id;
    }
}

/* Sends the link's list of keys, and empties it. */
static void send_list(pskv_client *client, uint32_t partition, pskv_data_type type, bool closing)
{
    pskv_link *link = &client->links[partition];
    pskv_buffer *ids = pskv_buffer_small(link->num_listed_keys * sizeof(uint32_t));
    if (ids->size > 0)
        memcpy(ids->data, link->listed_keys, ids->size);
    link->num_listed_keys = 0;
    pskv_data data = {
        .type = type,
        .ends = link->requests.ends,
        .number = ++link->sit_out_number,
        .generation = client->generation,
        .closing = closing,
        .payload = pskv_slice_of(ids),
    };
    pskv_message_free(link->sit_out);
    link->sit_out = pskv_data_encode(&data, partition, 0);
    pskv_buffer_unref(ids);
    pskv_link_send(client, partition, pskv_message_joined(link->sit_out));
}

static void enter(pskv_client *client)
{
    pskv_call *call = STAILQ_FIRST(&client->collectives);
    pskv_channel *channel = &client->member.channel;
    if (client->member.welcome.outlives && takes_part(client))
        pskv_rules_tell(client);
    pskv_channel_send(channel, &(pskv_control){.type = PSKV_ENTER,
                                               .collective = call->collective,
                                               .rounds = client->rounds});
    client->rounds = 0;
    if (call->values)
        pskv_channel_send_gather(channel, pskv_slice_of(call->values));
    pskv_buffer_unref(call->values);
    call->values = NULL;

    const pskv_known_key *key;
    TAILQ_FOREACH (key, &client->busy_keys, busy_link)
        if (key->usable && STAILQ_FIRST(&key->ops)->generation == client->generation)
            list_key(client, key);
    for (uint32_t partition = 0; partition < client->num_links && takes_part(client); partition++)
        send_list(client, partition, PSKV_SIT_OUT, call->collective == PSKV_CLOSE);
    pskv_collective_try_arrive(client);
}

static pskv_call *new_collective(pskv_client *client, pskv_collective kind)
{
    pskv_call *call = pskv_call_new(client, 0);
    call->is_collective = true;
    call->collective = kind;
    pskv_call_start(client, call);
    return call;
}

pskv_call *pskv_client_collective(pskv_client *client, pskv_collective kind, pskv_buffer *gathered)
{
    if (kind == PSKV_ALLGATHER || kind == PSKV_SAVE)
        pskv_collective_seek_admission(client);
    pskv_call *call = new_collective(client, kind);
    call->values = gathered;
    client->closing |= kind == PSKV_CLOSE;
    STAILQ_INSERT_TAIL(&client->collectives, call, collective_link);
    if (client->num_collectives++ == 0)
        enter(client);
    return call;
}

void pskv_collective_seek_admission(pskv_client *client)
{
    if (pskv_client_is_returning(client))
        pskv_client_collective(client, PSKV_BARRIER, NULL)->released = true;
}

void pskv_collective_key_done(pskv_client *client, const pskv_known_key *key)
{
    list_key(client, key);
    client->news.data = true;
}

void pskv_collective_flush(pskv_client *client, uint32_t partition)
{
    const pskv_link *link = &client->links[partition];
    if (!link->sit_out && link->num_listed_keys > 0)
        send_list(client, partition, PSKV_SIT_OUT_KEYS, false);
}

void pskv_collective_acknowledged(pskv_client *client, uint32_t partition, uint64_t number)
{
    pskv_link *link = &client->links[partition];
    if (!link->sit_out || number != link->sit_out_number)
        return;
    pskv_message_free(link->sit_out);
    link->sit_out = NULL;
    client->progress++;
    client->news.data |= link->num_listed_keys > 0;
    pskv_collective_try_arrive(client);
}

/* A worker that leaves cannot send anything again, nor store a key that it was to store. */
static bool may_leave(const pskv_client *client, const pskv_call *closing)
{
    for (uint32_t partition = 0; partition < client->num_links; partition++)
        if (client->links[partition].sit_out || client->links[partition].num_listed_keys > 0)
            return false;
    return TAILQ_FIRST(&client->calls) == closing && !TAILQ_NEXT(closing, link);
}

void pskv_collective_try_arrive(pskv_client *client)
{
    const pskv_call *call = STAILQ_FIRST(&client->collectives);
    if (!call || client->arrived || client->open_ops > 0 ||
        (call->collective == PSKV_CLOSE && !may_leave(client, call)))
        return;
    client->arrived = true;
    if (call->collective == PSKV_CLOSE)
        pskv_wait_time_send(client);
    pskv_channel_send(&client->member.channel, &(pskv_control){.type = PSKV_ARRIVE});
}

void pskv_collective_take_gathered(pskv_client *client, const pskv_control *control)
{
    pskv_call *call = STAILQ_FIRST(&client->collectives);
    if (!call || pskv_gather_add_part(&call->gathered, control->gather.offset,
                                      control->gather.total, control->payload))
        return;
    pskv_error cause;
    pskv_fail(&cause, PSKV_ERR_MEMORY, "has no memory for the %s of its %s",
              pskv_phrase_bytes(control->gather.total).text,
              pskv_collective_name(call->collective));
    pskv_client_fail(client, &cause, client->now_us);
}

pskv_buffer *pskv_call_take_gathered(pskv_call *call)
{
    pskv_buffer *gathered = call->gathered;
    call->gathered = NULL;
    return gathered;
}

void pskv_collective_perform(pskv_client *client)
{
    pskv_call *call = STAILQ_FIRST(&client->collectives);
    if (!call || !client->arrived)
        return;
    call->must_perform = true;
    client->news.calls = true;
}

bool pskv_call_must_perform(const pskv_call *call)
{
    return call->must_perform;
}

bool pskv_call_was_skipped(const pskv_call *call)
{
    return call->was_skipped;
}

void pskv_client_performed(pskv_client *client, pskv_call *call, const pskv_error *outcome,
                           pskv_buffer *result)
{
    pskv_channel *channel = &client->member.channel;
    call->must_perform = false;
    client->progress++;
    if (result && !client->failed)
        pskv_channel_send_gather(channel, pskv_slice_of(result));
    if (!client->failed)
        pskv_channel_send(channel, &(pskv_control){.type = PSKV_PERFORMED, .outcome = *outcome});
    pskv_buffer_unref(result);
}

/* Puts off the ops that wait for the collective to end, and all later ones. */
static void postpone_ops(pskv_client *client, uint32_t generations)
{
    pskv_known_key *key;
    TAILQ_FOREACH (key, &client->busy_keys, busy_link) {
        pskv_op *op;
        STAILQ_FOREACH (op, &key->ops, link)
            op->generation += generations;
        key->pushes_in += generations;
    }
}

static void begin_generation(pskv_client *client, uint32_t generation)
{
    /* The others may have passed many collectives while a returning worker waited. */
    postpone_ops(client, generation - (client->generation + 1));
    client->generation = generation;
    client->returning = false;
    client->arrived = false;
    for (uint32_t partition = 0; partition < client->num_links; partition++)
        client->links[partition].num_listed_keys = 0;
    pskv_known_key *key;
    TAILQ_FOREACH (key, &client->busy_keys, busy_link) {
        const pskv_op *op;
        STAILQ_FOREACH (op, &key->ops, link)
            client->open_ops += key->usable && op->generation == client->generation;
        pskv_op_start_first(client, key);
    }
}

void pskv_collective_release(pskv_client *client, const pskv_control *release)
{
    pskv_call *call = STAILQ_FIRST(&client->collectives);
    if (!call || !client->arrived)
        return;
    STAILQ_REMOVE_HEAD(&client->collectives, collective_link);
    client->num_collectives--;
    pskv_call_set_failure(call, &release->outcome);
    client->saved_alone = (client->saved_alone || release->was_alone) &&
                          call->collective != PSKV_BARRIER && call->collective != PSKV_ALLGATHER;
    for (size_t id = 0; id < client->keys_capacity && client->num_untold > 0; id++)
        if (client->keys[id])
            pskv_op_tell_deferred_error(client, client->keys[id], call);
    pskv_call_finish(client, call);
    begin_generation(client, release->generation);
    if (client->num_collectives > 0)
        enter(client);
}

/* Ops that were made after the collective must still wait for its end. */
void pskv_collective_reenter(pskv_client *client, uint32_t generation)
{
    if (STAILQ_EMPTY(&client->collectives) || !client->arrived)
        return;
    postpone_ops(client, 1);
    begin_generation(client, generation);
    enter(client);
}

/* Whether another thread has made a request that is to follow the collective. */
static bool has_later_ops(const pskv_client *client)
{
    const pskv_known_key *key;
    TAILQ_FOREACH (key, &client->busy_keys, busy_link)
        if (key->usable)
            return true;
    return false;
}

void pskv_collective_skip(pskv_client *client)
{
    pskv_call *call = STAILQ_FIRST(&client->collectives);
    if (!call || !client->arrived)
        return;
    STAILQ_REMOVE_HEAD(&client->collectives, collective_link);
    client->arrived = false;
    /* Whatever waited for the restore now waits for admission, as a first request would. */
    if (client->num_collectives > 1 || has_later_ops(client)) {
        pskv_call *barrier = new_collective(client, PSKV_BARRIER);
        barrier->released = true;
        STAILQ_INSERT_HEAD(&client->collectives, barrier, collective_link);
        enter(client);
    } else {
        client->num_collectives--;
    }
    call->was_skipped = true;
    pskv_call_finish(client, call);
}
