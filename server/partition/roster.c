/* Who takes part in rounds. A worker that enters a collective sits out every key but those on
 * which it still has requests, and each of those once they are answered. So whether it is in a
 * round depends only on what it pushed, never on when. */
#include <string.h>

#include "common/base/memory.h"
#include "server/partition/state.h"

bool pskv_roster_is_absent(const pskv_partition *partition, const pskv_stored_key *key,
                           uint32_t rank, uint32_t generation)
{
    const pskv_worker_state *worker = &partition->workers[rank];
    if (generation < PSKV_MAX(worker->standing.first_generation, partition->first_generation))
        return true;
    if (worker->sat_out == generation + 1)
        return !key->busy_in || key->busy_in[rank] != worker->sat_out;
    return worker->sat_out > generation || worker->closing;
}

bool pskv_roster_is_full(const pskv_partition *partition, uint32_t generation)
{
    static const pskv_stored_key any_key;
    for (uint32_t rank = 0; rank < partition->config.num_workers; rank++)
        if (pskv_roster_is_absent(partition, &any_key, rank, generation))
            return false;
    return true;
}

static pskv_stored_key *listed_key(const pskv_partition *partition, const pskv_data *data,
                                   size_t offset)
{
    uint32_t id;
    memcpy(&id, data->payload.data + offset, sizeof id);
    return pskv_partition_key(partition, id);
}

static void go_on_without(pskv_partition *partition, pskv_round *round)
{
    round->unblocked_us = partition->now_us;
    pskv_round_advance(partition, round);
}

static void go_on_everywhere(pskv_partition *partition)
{
    for (pskv_round *round = TAILQ_FIRST(&partition->open), *next; round; round = next) {
        next = TAILQ_NEXT(round, link);
        go_on_without(partition, round);
    }
}

static void sit_out_generation(pskv_partition *partition, const pskv_data *data)
{
    pskv_worker_state *worker = &partition->workers[data->ends.rank];
    worker->sat_out = data->generation + 1;
    worker->closing = data->closing;
    for (size_t offset = 0; offset < data->payload.size; offset += sizeof(uint32_t)) {
        pskv_stored_key *key = listed_key(partition, data, offset);
        if (!key)
            continue;
        if (!key->busy_in)
            key->busy_in = pskv_memory_new(partition->config.num_workers, sizeof *key->busy_in);
        key->busy_in[data->ends.rank] = worker->sat_out;
    }
    go_on_everywhere(partition);
}

static void sit_out_keys(pskv_partition *partition, const pskv_data *data)
{
    for (size_t offset = 0; offset < data->payload.size; offset += sizeof(uint32_t)) {
        pskv_stored_key *key = listed_key(partition, data, offset);
        if (!key || !key->busy_in)
            continue;
        key->busy_in[data->ends.rank] = 0;
        for (uint32_t i = 0; i < key->num_chunks; i++)
            if (key->chunks[i].open)
                go_on_without(partition, key->chunks[i].open);
    }
}

void pskv_roster_sit_out(pskv_partition *partition, const pskv_data *data)
{
    pskv_worker_state *worker = &partition->workers[data->ends.rank];
    if (data->number <= worker->last_sit_out)
        return;
    worker->last_sit_out = data->number;
    if (data->type == PSKV_SIT_OUT)
        sit_out_generation(partition, data);
    else
        sit_out_keys(partition, data);
}

/* The pushes that a dead worker has made in full stay in their rounds. */
static void forget_worker(pskv_partition *partition, uint32_t rank, uint32_t successor)
{
    pskv_worker_state *worker = &partition->workers[rank];
    pskv_builder_flush(&worker->answers);
    *worker = (pskv_worker_state){.answers = worker->answers};
    worker->answers.ends.incarnation = successor;
    for (size_t id = 0; id < partition->keys_capacity; id++) {
        pskv_stored_key *key = partition->keys[id];
        if (key && key->busy_in)
            key->busy_in[rank] = 0;
        for (uint32_t i = 0; key && key->spec.table && i < key->num_chunks; i++)
            if (key->chunks[i].table && key->chunks[i].table->staged)
                pskv_slice_drop(&key->chunks[i].table->staged[rank].bytes);
    }
}

void pskv_roster_enforce(pskv_partition *partition, pskv_roster roster, pskv_slice standings)
{
    if (roster.number <= partition->roster)
        return;
    pskv_convoy_disband(partition);
    partition->roster = roster.number;
    partition->first_generation = PSKV_MAX(partition->first_generation, roster.first_generation);
    for (uint32_t rank = 0; rank < partition->config.num_workers; rank++) {
        pskv_standing standing;
        memcpy(&standing, standings.data + rank * sizeof standing, sizeof standing);
        if (standing.incarnation != partition->workers[rank].standing.incarnation)
            forget_worker(partition, rank, standing.incarnation);
        partition->workers[rank].standing = standing;
    }
    go_on_everywhere(partition);
}

bool pskv_roster_is_settled(const pskv_partition *partition)
{
    const pskv_round *round;
    TAILQ_FOREACH (round, &partition->open, link)
        if (round->chunk->generation < partition->first_generation)
            return false;
    return !partition->checkpoint_ops.is_waiting && !partition->checkpoint_ops.writing;
}
