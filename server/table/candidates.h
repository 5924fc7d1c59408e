/* The ids of a chunk that have yet to reach its table's min_count, each with its exact count and
 * its age. They lie in many hash tables, called shards, which are kept so full that an id takes at
 * most PSKV_CANDIDATE_BYTES. A shard grows and shrinks by being rebuilt. `now` is always the
 * table's version. */
#pragma once

#include "common/checkpoint/saved_key.h"

#define PSKV_CANDIDATE_SHARDS 64
/* What the shards may take beside PSKV_CANDIDATE_BYTES for each id. */
#define PSKV_CANDIDATES_FIXED_BYTES 32768

typedef struct pskv_candidate_shard pskv_candidate_shard;
typedef struct pskv_pinned_shard pskv_pinned_shard;

typedef struct pskv_candidates {
    const pskv_key_spec *spec;    /* borrowed */
    pskv_candidate_shard *shards; /* NULL if the table has no min_count */
    unsigned count_bits;
    uint64_t count;      /* with those that have expired, and are still there */
    uint64_t namings;    /* about how many times an update has named one */
    uint64_t random;     /* chooses which to evict */
    uint32_t next_swept; /* a shard */
} pskv_candidates;

/* Where an id is, or would go. It holds until the candidates change. */
typedef struct pskv_candidate_place {
    pskv_candidate_shard *shard;
    uint32_t slot;
    bool is_taken;
    uint16_t count; /* 0 if it has expired, or is not there */
} pskv_candidate_place;

void pskv_candidates_init(pskv_candidates *self, const pskv_key_spec *spec);
void pskv_candidates_clear(pskv_candidates *self);

/* These five need a table with a min_count. */
/* Counts an update for each of up to PSKV_ROWS_AT_ONCE different ids, where that is quick and it
 * stays a candidate. Adds at most `most_new`. Lists the places of the other ids, and returns how
 * many those are. */
size_t pskv_candidates_count_most(pskv_candidates *self, const uint64_t *ids, size_t count,
                                  uint64_t now, uint64_t most_new, uint16_t *left);
pskv_candidate_place pskv_candidates_find(const pskv_candidates *self, uint64_t id, uint64_t now);
/* Its count is from 1 to below min_count, and its age within any ttl. False when memory is refused.
 */
bool pskv_candidates_put(pskv_candidates *self, pskv_candidate_place place,
                         pskv_saved_candidate candidate, uint64_t now);
/* Does nothing for a place that is not taken. */
void pskv_candidates_remove(pskv_candidates *self, pskv_candidate_place place);
/* Removes the least promising of a few, and returns its id. There must be one. */
uint64_t pskv_candidates_evict(pskv_candidates *self, uint64_t now);

/* Of one shard: how many it has, and how many of those have not expired. */
uint32_t pskv_candidates_in_shard(const pskv_candidates *self, uint32_t shard);
uint32_t pskv_candidates_count_live(const pskv_candidates *self, uint32_t shard, uint64_t now);
/* Removes those that have expired from the shard `next_swept`, and moves that on. False when memory
 * is refused. */
bool pskv_candidates_sweep(pskv_candidates *self, uint64_t now);
