/* The rows of one chunk of a table, with their optimizer state. Rows are numbered without gaps,
 * and lie in blocks that never move, so growth copies nothing. Blocks get larger as the store
 * does, so that its memory follows its number of rows. One thread uses a store at a time.
 *
 * This file keeps rows. Which ids have one is for life.h and expiry.h to decide. */
#pragma once

#include "common/tensor/step.h"
#include "server/table/candidates.h"
#include "server/table/changes.h"
#include "server/table/index.h"

/* The rows' memory is at most this, plus what they are charged, plus an eighth of that. The last
 * part shrinks as the store grows: from 512 KiB on it is at most 8%. */
#define PSKV_ROW_STORE_FIXED_BYTES 2304

typedef struct pskv_row_block pskv_row_block;
typedef struct pskv_pinned_rows pskv_pinned_rows;

/* How far the search for expired rows, or for expired candidates, is behind. */
typedef struct pskv_sweep {
    uint64_t unseen; /* at this version */
    uint64_t due;    /* to keep its pace */
} pskv_sweep;

typedef struct pskv_row_store {
    const pskv_key_spec *spec; /* borrowed */
    uint64_t salt;
    size_t row_bytes, mark_bytes;
    unsigned block_shift;    /* the smallest blocks have 2^block_shift rows */
    unsigned most_doublings; /* of that size */
    pskv_row_block *blocks;
    size_t blocks_capacity;
    uint32_t count; /* with those that have expired, and are still there */
    pskv_index index;
    bool may_share_tags; /* otherwise the index alone says which row a small id has */
    uint64_t version;    /* the chunk's updates so far, by which rows age */

    pskv_optimizer optimizer;           /* that of the last update, or the table's first */
    uint64_t steps;                     /* updates since the optimizer's rule last changed */
    size_t slot_bytes[PSKV_STEP_SLOTS]; /* for each row; 0 if the rule has not used the slot */
    /* The bytes of each row's state that the server had no room for. While this is not 0, updates
     * are counted but change no row. The store still takes the new rule, because all chunks of a
     * table must have one rule to be saved together. */
    size_t unfunded_bytes;

    pskv_candidates candidates;
    uint32_t most_rows; /* with this many, a new row evicts a cold one; 0 for no limit */
    uint32_t hand;      /* the row that eviction looks at next, if it is in `sector` */
    uint32_t sector;
    uint32_t added;      /* rows that took a new place, modulo most_rows */
    uint32_t sweep_hand; /* the row below this is the next to be checked for expiry */
    pskv_sweep row_sweep, candidate_sweep;
    uint8_t least_uses; /* during a restore: no row has fewer, nor any below `hand` so few */
    pskv_dropped_rows dropped;

    /* Those who must hear of a change, before it is made. */
    LIST_HEAD(, pskv_pinned_rows) pinned;
    pskv_changes changes;
    pskv_bits copied; /* the rows that have not changed or moved since a view for a backup */

    /* The caller sets these two before a task. */
    uint64_t allowance_bytes; /* that new rows and candidates may take */
    bool cramped;             /* there is no room for the state that the next update's rule needs */

    /* The store sets these, and the caller clears them. */
    bool full;      /* a row was not created, or an update not made, for want of room */
    bool no_memory; /* an allocation failed */

    bool overflowed; /* the last update left out an element, to keep it finite */
} pskv_row_store;

pskv_row_store *pskv_row_store_new(const pskv_key_spec *spec);
/* Accepts NULL. */
void pskv_row_store_free(pskv_row_store *store);

/* The bytes that a row is charged under `optimizer`, or under the current one if that is NULL. */
size_t pskv_row_store_cost(const pskv_row_store *store, const pskv_optimizer *optimizer);
/* The bytes that rows and candidates are charged now if `optimizer` is NULL, and otherwise after an
 * update by it that adds none. */
uint64_t pskv_row_store_bytes(const pskv_row_store *store, const pskv_optimizer *optimizer);
/* How many candidates fit in max_bytes beside the rows. */
uint64_t pskv_row_store_most_candidates(const pskv_row_store *store);
/* Begins an update. A change of rule drops all state, and a rule with more state lowers
 * `most_rows`. Returns whether the update may change rows. */
bool pskv_row_store_begin_update(pskv_row_store *store, const pskv_optimizer *optimizer);
/* Gives an empty store the last optimizer, number of updates and state sizes of a saved one. */
void pskv_row_store_resume(pskv_row_store *store, const pskv_optimizer *optimizer, uint64_t steps,
                           const size_t slot_bytes[PSKV_STEP_SLOTS]);

/* The row with this id, even if it has expired; or PSKV_NO_ROW. A row keeps its number until one
 * is removed. */
uint32_t pskv_row_store_find(const pskv_row_store *store, uint64_t id);
/* Gives an id a row: one that another id had, or with `row` the store's count, a new one. That has
 * no uses, no age and new state, and any value. False when memory is refused. */
bool pskv_row_store_claim(pskv_row_store *store, uint32_t row, uint64_t id);
/* The last row takes its number. */
void pskv_row_store_remove(pskv_row_store *store, uint32_t row);

uint8_t *pskv_row_store_value(const pskv_row_store *store, uint32_t row);
/* Points `slots` at the row's state. False when memory is refused. */
bool pskv_row_store_state(pskv_row_store *store, uint32_t row, void *slots[PSKV_STEP_SLOTS]);
void pskv_row_store_restart_state(pskv_row_store *store, uint32_t row);

/* Makes every row and candidate count as not copied to a backup, and leaves `copied` no words. */
void pskv_row_store_forget_copy(pskv_row_store *store);
