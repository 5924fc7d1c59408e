/* What a partition tells of itself, for monitoring and for finding deadlocks. */
#include "server/partition/round.h"

/* Bounds the time that listing takes from the work. */
#define MAX_ROUNDS_SEEN 1024

static pskv_open_round describe(const pskv_partition *partition, const pskv_round *round)
{
    const pskv_stored_key *key = round->key;
    uint32_t num_workers = partition->config->num_workers;
    pskv_open_round open = {.key = key->spec.id};
    uint64_t furthest = 0;
    for (uint32_t rank = 0; rank < num_workers; rank++) {
        const pskv_request *request = &round->requests[rank];
        if (request->state == PSKV_REQUEST_NONE)
            continue;
        pskv_ranks_add(&open.waiting, rank);
        open.age_us = PSKV_MAX(open.age_us, partition->now_us - request->arrived_us);
        furthest = PSKV_MAX(furthest, request->pushes);
    }
    for (uint32_t rank = 0; rank < num_workers; rank++) {
        bool behind =
            key->spec.mode == PSKV_MODE_SYNC
                ? round->requests[rank].state <= PSKV_REQUEST_READING
                : pskv_chunk_applied(key, round->chunk, rank) + key->spec.staleness < furthest;
        if (behind &&
            !pskv_roster_is_absent(&partition->attendance, key, rank, round->chunk->generation))
            pskv_ranks_add(&open.missing, rank);
    }
    return open;
}

/* Whether the round lacks only bytes that are, or soon will be, on their way. */
static bool is_under_way(const pskv_round *round)
{
    return round->queue || round->invited_bytes > 0 || round->count[PSKV_REQUEST_STAGING] > 0;
}

static void list_open_rounds(const pskv_partition *partition, pskv_stats *stats)
{
    if (!stats->open_rounds)
        stats->open_rounds = pskv_memory_new(PSKV_MAX_OPEN_ROUNDS, sizeof *stats->open_rounds);
    const pskv_round *round = TAILQ_FIRST(&partition->open);
    for (size_t seen = 0;
         round && seen < MAX_ROUNDS_SEEN && stats->num_open_rounds < PSKV_MAX_OPEN_ROUNDS;
         seen++, round = TAILQ_NEXT(round, link)) {
        bool skip = is_under_way(round) || round->key->spec.mode == PSKV_MODE_ASYNC;
        for (size_t i = 0; i < stats->num_open_rounds; i++)
            skip |= stats->open_rounds[i].key == round->key->spec.id;
        if (!skip)
            stats->open_rounds[stats->num_open_rounds++] = describe(partition, round);
    }
}

void pskv_partition_add_stats(pskv_partition *partition, pskv_stats *stats)
{
    const pskv_account *account = &partition->account;
    stats->pushed_bytes += partition->pushed_bytes;
    stats->pulled_bytes += partition->pulled_bytes;
    stats->updates += partition->updates;
    stats->skipped += partition->skipped;
    stats->repeats += partition->repeats;
    stats->deferrals += partition->deferrals;
    stats->held_bytes += account->held_bytes;
    stats->stored_bytes += account->contents.bytes;
    stats->table_bytes += account->table_bytes;
    stats->rows += account->contents.rows;
    stats->candidates += account->contents.candidates;
    list_open_rounds(partition, stats);
    pskv_keys_list_changes(&partition->keys, stats);
}

uint64_t pskv_partition_count_parked(const pskv_partition *partition, uint32_t rank)
{
    uint64_t parked = 0;
    const pskv_round *round;
    TAILQ_FOREACH (round, &partition->open, link)
        parked += !is_under_way(round) && round->requests[rank].state != PSKV_REQUEST_NONE;
    return parked;
}
