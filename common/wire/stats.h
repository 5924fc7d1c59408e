/* What a node tells the scheduler for monitoring, with each heartbeat. Nothing in the protocol
 * depends on it. Counts and times are totals since the job started. */
#pragma once

#include "common/model/key.h"
#include "common/net/net.h"

#define PSKV_MAX_OPEN_ROUNDS 16
#define PSKV_MAX_LISTED_RANKS 32
#define PSKV_MAX_KEY_STATS 8192

/* A set of ranks, of which only the lowest are kept. Start from zeroes, and add in order. */
typedef struct pskv_ranks {
    uint32_t count;
    uint32_t lowest[PSKV_MAX_LISTED_RANKS];
} pskv_ranks;

static inline uint32_t pskv_ranks_listed(const pskv_ranks *ranks)
{
    return ranks->count < PSKV_MAX_LISTED_RANKS ? ranks->count : PSKV_MAX_LISTED_RANKS;
}

static inline void pskv_ranks_add(pskv_ranks *ranks, uint32_t rank)
{
    if (ranks->count < PSKV_MAX_LISTED_RANKS)
        ranks->lowest[ranks->count] = rank;
    ranks->count++;
}

typedef struct pskv_named_number {
    char name[PSKV_MAX_NUMBER_NAME_BYTES + 1];
    double value;   /* the latest */
    uint64_t count; /* of times that it was reported */
} pskv_named_number;

/* The oldest wait on one key of a partition. */
typedef struct pskv_open_round {
    uint32_t key;
    uint64_t age_us;
    pskv_ranks waiting, missing;
} pskv_open_round;

/* A key that changed. For a dense key, only the partition of its first chunk tells. */
typedef struct pskv_key_stats {
    uint32_t key, partition;
    uint64_t version;
    pskv_rule rule;
    double lr;
    /* Of a table, on this partition. */
    uint64_t rows, candidates, stored_bytes;
    pskv_dropped_rows dropped;         /* as the table counts them: a restore sets them anew */
    pskv_dropped_rows dropped_in_job;  /* by all its primaries; a restore takes none back */
    uint64_t pushed_rows, pulled_rows; /* since the last time that it told */
} pskv_key_stats;

/* Start from zeroes. It owns its arrays. */
typedef struct pskv_stats {
    uint64_t resident_bytes;
    pskv_net_counters net; /* of the links between workers and servers */
    /* Tensor bytes of pushes and pulls, each counted once however often it was sent. */
    uint64_t pushed_bytes, pulled_bytes;

    /* Workers. Their time is spent outside the store's waits, waiting for other workers, or
     * waiting for the servers and the network. */
    uint64_t compute_us, others_us, transfer_us;
    uint64_t pushes, pulls; /* one for each key of each call */
    uint64_t *link_busy_us; /* for each server: time spent on requests to it */
    size_t num_links;
    pskv_ranks awaited_links; /* servers that have yet to confirm a request */
    pskv_named_number *numbers;
    size_t num_numbers;

    /* Servers. */
    uint64_t up_us, busy_us; /* busy: it could not have taken more work */
    uint64_t stored_bytes, held_bytes;
    uint64_t table_bytes;    /* charged for tables' rows, and for all keys' bookkeeping */
    uint64_t updates;        /* rounds and single pushes applied; each key's are counted once */
    uint64_t skipped;        /* the same, of those that NaN or infinity cancelled */
    uint64_t repeats;        /* pushes that arrived again, and were not applied again */
    uint64_t deferrals;      /* pieces that had no room to wait, and were left with their workers */
    uint64_t unordered_sums; /* always 0, and never sent */
    uint64_t rows, candidates;
    pskv_open_round *open_rounds;
    size_t num_open_rounds;
    pskv_key_stats *key_stats; /* since the last message */
    size_t num_key_stats;
} pskv_stats;

void pskv_stats_clear(pskv_stats *stats);

struct pskv_codec;
void pskv_codec_stats(struct pskv_codec *codec, pskv_stats *stats);
