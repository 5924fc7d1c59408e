/* A chunk's candidates as they were at one instant. */
#pragma once

#include "server/store/budget.h"
#include "server/table/candidates.h"

typedef struct pskv_pinned_candidates {
    pskv_candidates *candidates;
    pskv_pinned_shard *shards; /* NULL if the table has no min_count */
    uint32_t released;         /* the shards before this one are gone */
    uint64_t version;
} pskv_pinned_candidates;

/* Clear it before the candidates. */
void pskv_pinned_candidates_init(pskv_pinned_candidates *self, pskv_candidates *candidates,
                                 pskv_budget *budget, uint64_t version);
void pskv_pinned_candidates_clear(pskv_pinned_candidates *self);
bool pskv_pinned_candidates_are_lost(const pskv_pinned_candidates *self);

/* Adds to `*all` a shard's candidates that had not expired, and to `*recent` those of them that
 * were no older than `oldest`. Returns the bytes that it went through. */
uint64_t pskv_pinned_candidates_count(const pskv_pinned_candidates *self, uint32_t shard,
                                      uint64_t oldest, uint64_t *all, uint64_t *recent);
/* Writes the next `count` of the latter as pskv_saved_candidate, and moves on `*position`. */
void pskv_pinned_candidates_scan(const pskv_pinned_candidates *self, uint64_t oldest,
                                 uint64_t *position, size_t count, uint8_t *to);
/* Lets go of what is before the position. */
void pskv_pinned_candidates_release(pskv_pinned_candidates *self, uint64_t position);
