/* What a table's chunk holds, from its layers: the latest that names an id decides, and what has
 * outlived the ttl is gone. It goes through the pieces in blocks, and gives each id once. Beside
 * those it needs memory for the ids of all layers but the oldest. */
#pragma once

#include "common/base/id_set.h"
#include "common/checkpoint/checkpoint.h"

/* Some of the units of a piece's array. */
typedef struct pskv_merged {
    pskv_array array; /* PSKV_ARRAY_IDS for rows, PSKV_ARRAY_CANDIDATES or PSKV_ARRAY_REMOVED */
    const pskv_saved_piece *piece;
    uint64_t first; /* the block is `span` units from this one */
    size_t span;
    /* Those that count: for each, its place in the block, its id and its age at the last layer. */
    size_t count;
    uint32_t *places, *ages;
    uint64_t *ids;
    pskv_saved_candidate *candidates; /* by place, with their layer's ages */
} pskv_merged;

/* Set the first seven fields, which are borrowed, and leave the rest zero. */
typedef struct pskv_merge {
    const pskv_saved_key *key;
    const pskv_saved_file *files;   /* by a piece's `file` */
    const pskv_saved_piece *pieces; /* the latest layer's first; at least one */
    size_t num_pieces;
    size_t most_at_once;
    bool gives_candidates, gives_removed;
    pskv_merged block;
    pskv_id_set decided;
    uint8_t *marks; /* a bit is set for the hash of each decided id */
    uint64_t num_marks;
} pskv_merge;

/* Sets `block` to the next, which may have nothing that counts. After the last, its piece is NULL.
 */
pskv_status pskv_merge_next(pskv_merge *self, pskv_error *error);
void pskv_merge_clear(pskv_merge *self);
