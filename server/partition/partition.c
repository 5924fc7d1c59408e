#include "server/partition/partition.h"

#include <stdlib.h>
#include <string.h>

#include "server/partition/parked.h"
#include "server/partition/request.h"
#include "server/partition/round.h"
#include "server/partition/served.h"

/* With many small requests, the time goes in waiting for their keys to come from memory. */
#define LOOK_AHEAD 4

pskv_partition *pskv_partition_new(pskv_partition_config *config, uint32_t index)
{
    pskv_partition *partition = pskv_memory_new(1, sizeof *partition);
    partition->config = config;
    partition->account.budget = &config->budget;
    pskv_keys_init(&partition->keys, config, &partition->account, index);
    pskv_outbox_init(&partition->outbox, config->job_id, config->num_workers);
    partition->attendance.workers = pskv_memory_new(config->num_workers, sizeof(pskv_worker_state));
    for (uint32_t rank = 0; rank < config->num_workers; rank++)
        partition->attendance.workers[rank].standing.incarnation = 1;
    partition->terms = pskv_memory_new(config->num_workers, sizeof *partition->terms);
    TAILQ_INIT(&partition->open);
    TAILQ_INIT(&partition->lingering);
    TAILQ_INIT(&partition->to_review);
    TAILQ_INIT(&partition->uninvited);
    return partition;
}

void pskv_partition_free(pskv_partition *partition)
{
    pskv_outbox_clear(&partition->outbox);
    pskv_parked_free_all(partition);
    partition->served_as = 0;
    pskv_served_keep(partition, UINT64_MAX, (pskv_slice){0});
    pskv_round_free_all(partition);
    pskv_keys_free_all(&partition->keys);
    pskv_account_close(&partition->account);
    free(partition->attendance.workers);
    free(partition->terms);
    free(partition->decisions);
    free(partition);
}

/* For a round in which somebody may no longer take part. */
static void go_on(pskv_partition *partition, pskv_round *round)
{
    round->unblocked_us = partition->now_us;
    pskv_round_advance(partition, round);
}

static void go_on_everywhere(pskv_partition *partition)
{
    for (pskv_round *round = TAILQ_FIRST(&partition->open), *next; round; round = next) {
        next = TAILQ_NEXT(round, link);
        go_on(partition, round);
    }
}

void pskv_partition_sit_out(pskv_partition *partition, uint32_t rank, const pskv_piece *piece,
                            pskv_slice keys)
{
    pskv_worker_state *worker = &partition->attendance.workers[rank];
    bool is_first = piece->detail != PSKV_SITS_OUT_KEYS;
    if (piece->round <= worker->last_sit_out)
        return;
    worker->last_sit_out = piece->round;
    if (is_first) {
        worker->sat_out = piece->generation + 1;
        worker->is_closing = piece->detail == PSKV_SITS_OUT_FOR_GOOD;
    }
    for (size_t i = 0; i < keys.size / sizeof(uint32_t); i++) {
        uint32_t id;
        memcpy(&id, keys.data + i * sizeof id, sizeof id);
        pskv_stored_key *key = pskv_keys_find(&partition->keys, id);
        if (!key)
            continue;
        if (!key->busy_in)
            key->busy_in = pskv_memory_new(partition->config->num_workers, sizeof *key->busy_in);
        key->busy_in[rank] = is_first ? worker->sat_out : 0;
        for (uint32_t chunk = 0; !is_first && chunk < key->num_chunks; chunk++)
            if (key->chunks[chunk].open)
                go_on(partition, key->chunks[chunk].open);
    }
    if (is_first)
        go_on_everywhere(partition);
}

/* Returns the answer's flags. */
static uint16_t init_chunk(pskv_partition *partition, const pskv_data *batch,
                           const pskv_arrival *arrival)
{
    const pskv_piece *piece = &arrival->piece;
    const pskv_key_spec *spec = piece->detail < batch->num_specs
                                    ? (const pskv_key_spec *)batch->specs->data + piece->detail
                                    : NULL;
    pskv_stored_key *key =
        spec && spec->id == piece->key ? pskv_keys_add(&partition->keys, spec) : NULL;
    pskv_chunk *chunk = pskv_key_chunk(key, piece->chunk);
    if (!chunk)
        return PSKV_PIECE_REFUSED;
    pskv_store_result result =
        chunk->store->kind->init(chunk->store, piece->serial, arrival->bytes);
    if (result & PSKV_STORE_NO_MEMORY)
        pskv_partition_out_of_memory(partition, key);
    if (chunk->store->contents.rows > 0)
        pskv_keys_note_change(&partition->keys, key, chunk->store);
    return result & PSKV_STORE_REFUSED ? PSKV_PIECE_REFUSED
           : result & PSKV_STORE_FULL  ? PSKV_PIECE_FULL
                                       : 0;
}

static void take_arrival(pskv_partition *partition, const pskv_data *batch, pskv_arrival *arrival)
{
    const pskv_piece *piece = &arrival->piece;
    if (piece->flags & PSKV_PIECE_SIT_OUT) {
        pskv_partition_sit_out(partition, arrival->rank, piece, arrival->bytes);
        arrival->piece.chunk = partition->keys.partition;
        pskv_request_acknowledge(partition, arrival, PSKV_PIECE_SIT_OUT);
        return;
    }
    pskv_stored_key *key = pskv_keys_find(&partition->keys, piece->key);
    pskv_chunk *chunk = pskv_key_chunk(key, piece->chunk);
    if (pskv_partition_lacks(partition, chunk))
        return;
    if (piece->flags & PSKV_PIECE_INIT) {
        pskv_request_acknowledge(partition, arrival, init_chunk(partition, batch, arrival));
        return;
    }
    size_t optimizer = piece->flags & PSKV_PIECE_COMMAND ? 0 : piece->detail;
    bool is_sound = chunk && chunk->store->is_ready && optimizer <= batch->num_optimizers;
    if (is_sound && optimizer > 0)
        arrival->optimizer = (pskv_slice){
            batch->optimizers,
            batch->optimizers->data + (optimizer - 1) * sizeof(pskv_optimizer),
            sizeof(pskv_optimizer),
        };
    if (!is_sound || !pskv_request_take(partition, key, chunk, arrival))
        pskv_request_acknowledge(partition, arrival, PSKV_PIECE_REFUSED);
}

static void look_ahead(const pskv_partition *partition, const pskv_data *batch, size_t index)
{
    if (index + LOOK_AHEAD >= batch->num_pieces)
        return;
    const pskv_keys *keys = &partition->keys;
    const pskv_stored_key *key =
        pskv_keys_find(keys, pskv_data_piece(batch, index + LOOK_AHEAD).key);
    if (key)
        pskv_memory_prefetch(&key->spec.name, (size_t)7 * PSKV_CACHE_LINE);
    key = pskv_keys_find(keys, pskv_data_piece(batch, index + LOOK_AHEAD / 2).key);
    const pskv_chunk *chunk = key ? key->chunks : NULL;
    if (!chunk || !chunk->open)
        return;
    pskv_memory_prefetch(chunk->open, PSKV_ROUND_PREFETCH_BYTES);
    if (chunk->store->kind->prefetch)
        chunk->store->kind->prefetch(chunk->store);
}

void pskv_partition_take_batch(pskv_partition *partition, const pskv_data *batch, bool may_reply)
{
    const pskv_buffer *owner = batch->payload.owner;
    pskv_slice payload = batch->payload, queries = batch->queries;
    for (size_t i = 0; i < batch->num_pieces && partition->failure.status == PSKV_OK; i++) {
        look_ahead(partition, batch, i);
        pskv_arrival arrival = {batch->sender.rank, .piece = pskv_data_piece(batch, i)};
        arrival.bytes = pskv_data_take(&payload, arrival.piece.bytes);
        arrival.query = pskv_data_take(&queries, arrival.piece.query_bytes);
        arrival.room = pskv_request_room(batch, &arrival.piece);
        arrival.is_room_lent = batch->room_bytes == 0;
        if (arrival.bytes.size > 0 && may_reply && owner->reply)
            arrival.reply = owner->reply + (arrival.bytes.data - owner->data);
        take_arrival(partition, batch, &arrival);
    }
}

bool pskv_partition_would_only_hold(const pskv_partition *partition, const pskv_data *batch)
{
    pskv_piece piece = batch->num_pieces > 0 ? pskv_data_piece(batch, 0) : (pskv_piece){0};
    pskv_stored_key *key = pskv_keys_find(&partition->keys, piece.key);
    const pskv_chunk *chunk = pskv_key_chunk(key, piece.chunk);
    if (!chunk || key->spec.mode != PSKV_MODE_SYNC || !(piece.flags & PSKV_PIECE_PUSH))
        return false;
    const pskv_round *round = chunk->open;
    if (round && (round->partial.owner || pskv_round_count_coming(round) > 0 ||
                  round->count[PSKV_REQUEST_HELD] + 1 >= PSKV_SUM_AHEAD_AT))
        return false;
    for (uint32_t rank = 0; rank < partition->config->num_workers; rank++)
        if (rank != batch->sender.rank &&
            !(round && pskv_request_has_pushed(&round->requests[rank])) &&
            !pskv_roster_is_absent(&partition->attendance, key, rank, piece.generation))
            return true;
    return false;
}

/* The pushes that a dead worker has made in full stay in their rounds. */
static void forget_worker(pskv_partition *partition, uint32_t rank)
{
    partition->attendance.workers[rank] = (pskv_worker_state){0};
    for (size_t id = 0; id < partition->keys.capacity; id++)
        if (partition->keys.by_id[id] && partition->keys.by_id[id]->busy_in)
            partition->keys.by_id[id]->busy_in[rank] = 0;
    pskv_round *round;
    TAILQ_FOREACH (round, &partition->open, link) {
        if (pskv_request_is_coming(&round->requests[rank]))
            pskv_round_drop_request(partition, round, &round->requests[rank]);
        round->requests[rank].is_kept = true;
    }
}

void pskv_partition_take_roster(pskv_partition *partition, pskv_roster roster, pskv_slice standings)
{
    pskv_attendance *attendance = &partition->attendance;
    if (roster.number <= attendance->roster.number)
        return;
    roster.first_generation =
        PSKV_MAX(attendance->roster.first_generation, roster.first_generation);
    attendance->roster = roster;
    for (uint32_t rank = 0; rank < partition->config->num_workers; rank++) {
        pskv_standing standing;
        memcpy(&standing, standings.data + rank * sizeof standing, sizeof standing);
        if (standing.incarnation != attendance->workers[rank].standing.incarnation)
            forget_worker(partition, rank);
        attendance->workers[rank].standing = standing;
    }
    go_on_everywhere(partition);
}

bool pskv_partition_has_caught_up(const pskv_partition *partition)
{
    const pskv_round *round;
    TAILQ_FOREACH (round, &partition->open, link)
        if (round->chunk->generation < partition->attendance.roster.first_generation)
            return false;
    return true;
}
