/* What a partition tells the scheduler for monitoring. */
#include "common/base/memory.h"
#include "server/partition/state.h"

/* Bounds the time that a survey takes from the work. */
#define MAX_ROUNDS_SEEN 4096

void pskv_survey_note(pskv_partition *partition, pskv_stored_key *key)
{
    if (key->has_news)
        return;
    key->has_news = true;
    STAILQ_INSERT_TAIL(&partition->keys_with_news, key, news_link);
}

void pskv_survey_update(pskv_partition *partition, pskv_stored_key *key, uint32_t number,
                        uint64_t version, const pskv_optimizer *optimizer)
{
    key->news.key = key->spec.id;
    key->news.rule = optimizer->rule;
    key->news.lr = optimizer->lr;
    key->news.version = version;
    if (number == 0)
        pskv_survey_note(partition, key);
}

static pskv_open_round describe(const pskv_partition *partition, const pskv_round *round)
{
    const pskv_stored_key *key = round->key;
    uint32_t num_workers = partition->config.num_workers;
    pskv_open_round open = {.key = key->spec.id};
    uint64_t furthest = 0;
    for (uint32_t rank = 0; rank < num_workers; rank++) {
        if (round->seats[rank].state == PSKV_SEAT_EMPTY)
            continue;
        pskv_ranks_add(&open.waiting, rank);
        open.age_us = PSKV_MAX(open.age_us, partition->now_us - round->seats[rank].arrived_us);
        furthest = PSKV_MAX(furthest, round->seats[rank].pushes);
    }
    for (uint32_t rank = 0; rank < num_workers; rank++) {
        bool behind =
            key->spec.mode == PSKV_MODE_SYNC
                ? !pskv_seat_has_pushed(&round->seats[rank])
                : pskv_chunk_applied(key, round->chunk, rank) + key->spec.staleness < furthest;
        if (behind && !pskv_roster_is_absent(partition, key, rank, round->chunk->generation))
            pskv_ranks_add(&open.missing, rank);
    }
    return open;
}

static void list_open_rounds(const pskv_partition *partition, pskv_stats *stats)
{
    if (!stats->open_rounds)
        stats->open_rounds = pskv_memory_new(PSKV_MAX_OPEN_ROUNDS, sizeof *stats->open_rounds);
    const pskv_round *round = TAILQ_FIRST(&partition->open);
    for (size_t seen = 0;
         round && seen < MAX_ROUNDS_SEEN && stats->num_open_rounds < PSKV_MAX_OPEN_ROUNDS;
         seen++, round = TAILQ_NEXT(round, link)) {
        bool skip = round->busy || round->key->spec.mode == PSKV_MODE_ASYNC;
        for (size_t i = 0; i < stats->num_open_rounds; i++)
            skip |= stats->open_rounds[i].key == round->key->spec.id;
        if (!skip)
            stats->open_rounds[stats->num_open_rounds++] = describe(partition, round);
    }
}

static void list_key_stats(pskv_partition *partition, pskv_stats *stats)
{
    size_t capacity = stats->num_key_stats;
    while (!STAILQ_EMPTY(&partition->keys_with_news) && stats->num_key_stats < PSKV_MAX_KEY_STATS) {
        pskv_stored_key *key = STAILQ_FIRST(&partition->keys_with_news);
        STAILQ_REMOVE_HEAD(&partition->keys_with_news, news_link);
        key->has_news = false;
        key->news.partition = partition->config.index;
        stats->key_stats = pskv_memory_grow(stats->key_stats, &capacity, stats->num_key_stats + 1,
                                            sizeof *stats->key_stats);
        stats->key_stats[stats->num_key_stats++] = key->news;
    }
}

void pskv_partition_survey(pskv_partition *partition, uint64_t now_us, pskv_stats *stats)
{
    partition->now_us = now_us;
    const pskv_stats *own = &partition->counters;
    stats->pushed_bytes += own->pushed_bytes;
    stats->pulled_bytes += own->pulled_bytes;
    stats->stored_bytes += own->stored_bytes;
    stats->held_bytes += own->held_bytes;
    stats->updates += own->updates;
    stats->skipped += own->skipped;
    stats->repeats += own->repeats;
    stats->unordered_sums += own->unordered_sums;
    stats->rows += own->rows;
    stats->evictions += own->evictions;
    list_open_rounds(partition, stats);
    list_key_stats(partition, stats);
}
