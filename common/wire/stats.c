#include "common/wire/stats.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/model/role.h"
#include "common/wire/codec.h"

void pskv_stats_clear(pskv_stats *stats)
{
    free(stats->link_busy_us);
    free(stats->numbers);
    free(stats->open_rounds);
    free(stats->key_stats);
    *stats = (pskv_stats){0};
}

/* Codes an array's length, and returns the array: a new one when reading. */
static void *code_array(pskv_codec *codec, void *array, size_t *count, unsigned most, size_t size)
{
    unsigned number = (unsigned)*count;
    pskv_codec_enum(codec, &number, most);
    *count = number;
    return codec->reading && number > 0 ? pskv_memory_new(number, size) : array;
}

static void code_ranks(pskv_codec *codec, pskv_ranks *ranks)
{
    pskv_codec_u32(codec, &ranks->count);
    for (uint32_t i = 0; i < pskv_ranks_listed(ranks); i++)
        pskv_codec_u32(codec, &ranks->lowest[i]);
}

static void code_worker_lists(pskv_codec *codec, pskv_stats *stats)
{
    stats->link_busy_us = code_array(codec, stats->link_busy_us, &stats->num_links,
                                     PSKV_MAX_SERVERS, sizeof *stats->link_busy_us);
    for (size_t i = 0; i < stats->num_links; i++)
        pskv_codec_u64(codec, &stats->link_busy_us[i]);
    code_ranks(codec, &stats->awaited_links);
    stats->numbers = code_array(codec, stats->numbers, &stats->num_numbers, PSKV_MAX_NUMBERS,
                                sizeof *stats->numbers);
    for (size_t i = 0; i < stats->num_numbers; i++) {
        pskv_named_number *number = &stats->numbers[i];
        pskv_codec_text(codec, number->name, sizeof number->name);
        pskv_codec_double(codec, &number->value);
        pskv_codec_u64(codec, &number->count);
    }
}

static void code_server_lists(pskv_codec *codec, pskv_stats *stats)
{
    stats->open_rounds = code_array(codec, stats->open_rounds, &stats->num_open_rounds,
                                    PSKV_MAX_OPEN_ROUNDS, sizeof *stats->open_rounds);
    for (size_t i = 0; i < stats->num_open_rounds; i++) {
        pskv_open_round *round = &stats->open_rounds[i];
        pskv_codec_u32(codec, &round->key);
        pskv_codec_u64(codec, &round->age_us);
        code_ranks(codec, &round->waiting);
        code_ranks(codec, &round->missing);
    }
    stats->key_stats = code_array(codec, stats->key_stats, &stats->num_key_stats,
                                  PSKV_MAX_KEY_STATS, sizeof *stats->key_stats);
    for (size_t i = 0; i < stats->num_key_stats; i++) {
        pskv_key_stats *news = &stats->key_stats[i];
        pskv_codec_u32(codec, &news->key);
        pskv_codec_u32(codec, &news->partition);
        pskv_codec_u64(codec, &news->version);
        pskv_codec_enum(codec, &news->rule, PSKV_LAST_RULE);
        pskv_codec_double(codec, &news->lr);
        pskv_codec_u64(codec, &news->rows);
        pskv_codec_u64(codec, &news->candidates);
        pskv_codec_dropped_rows(codec, &news->dropped);
        pskv_codec_dropped_rows(codec, &news->dropped_in_job);
        pskv_codec_u64(codec, &news->stored_bytes);
        pskv_codec_u64(codec, &news->pushed_rows);
        pskv_codec_u64(codec, &news->pulled_rows);
    }
}

void pskv_codec_stats(pskv_codec *codec, pskv_stats *stats)
{
    uint64_t *counters[] = {
        &stats->resident_bytes,
        &stats->net.sent_bytes,
        &stats->net.received_bytes,
        &stats->net.shared_bytes,
        &stats->net.refused,
        &stats->pushed_bytes,
        &stats->pulled_bytes,
        &stats->compute_us,
        &stats->others_us,
        &stats->transfer_us,
        &stats->pushes,
        &stats->pulls,
        &stats->up_us,
        &stats->busy_us,
        &stats->stored_bytes,
        &stats->table_bytes,
        &stats->held_bytes,
        &stats->updates,
        &stats->skipped,
        &stats->repeats,
        &stats->deferrals,
        &stats->rows,
        &stats->candidates,
    };
    for (size_t i = 0; i < PSKV_COUNT(counters); i++)
        pskv_codec_u64(codec, counters[i]);
    code_worker_lists(codec, stats);
    code_server_lists(codec, stats);
}
