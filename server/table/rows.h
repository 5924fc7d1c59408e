/* The rows of one chunk of a table, with their optimizer state. Rows are numbered without gaps,
 * and lie in blocks that never move, so growth copies nothing. One thread uses it at a time. */
#pragma once

#include "common/checkpoint/saved_key.h"
#include "common/tensor/step.h"
#include "server/table/index.h"

typedef struct pskv_row_block {
    uint64_t *ids; /* one allocation, with the next two */
    uint8_t *values;
    uint8_t *heat;                   /* recent uses, less the times that eviction passed it */
    uint8_t *slots[PSKV_STEP_SLOTS]; /* each allocated when an update first needs it */
} pskv_row_block;

typedef struct pskv_row_store {
    const pskv_key_spec *spec; /* borrowed */
    uint64_t salt;
    size_t row_bytes;
    unsigned block_shift;
    pskv_row_block *blocks;
    size_t blocks_capacity;
    uint32_t count;
    pskv_index index;

    pskv_optimizer optimizer;           /* of the last update; before any, the table's first */
    uint64_t steps;                     /* updates under its rule */
    size_t slot_bytes[PSKV_STEP_SLOTS]; /* for each row; 0 if the rule has not used the slot */
    /* Of each row's cost, the state that there was no room for. While there is any, updates are
     * counted but change no row: all chunks of a table must keep one rule, to be saved together. */
    size_t unfunded_bytes;

    uint32_t most_rows; /* past which the coldest are evicted */
    uint32_t hand;      /* where eviction looks next */
    uint64_t evictions;

    /* While a backup is filled: a bit for each row that it has as it is here. */
    uint64_t *copied;
    size_t copied_capacity;

    /* The caller sets how many rows may be added, and clears the flags. */
    uint64_t allowance;
    bool cramped;   /* and whether the next update lacks room for its rule's state */
    bool full;      /* a row was not created, or an update not made, for want of room */
    bool no_memory; /* the system refused it */

    bool overflowed; /* the last update left out an element, to keep it finite */
} pskv_row_store;

pskv_row_store *pskv_row_store_new(const pskv_key_spec *spec);
/* Accepts NULL. */
void pskv_row_store_free(pskv_row_store *store);

/* What a row costs now, or would under `optimizer`, with its state and its share of the index. */
size_t pskv_row_store_cost(const pskv_row_store *store, const pskv_optimizer *optimizer);
/* What all rows cost now, or would after an update by `optimizer` that made no new ones. */
uint64_t pskv_row_store_bytes(const pskv_row_store *store, const pskv_optimizer *optimizer);
/* Begins an update. Another rule drops all state; more state for each row may evict rows.
 * Returns whether the update may change rows. */
bool pskv_row_store_begin_update(pskv_row_store *store, const pskv_optimizer *optimizer);

/* Row numbers hold until the next row is created. Each of these gives PSKV_NO_ROW if it cannot. */
uint32_t pskv_row_store_find(const pskv_row_store *store, uint64_t id);
/* Counts as a use. A missing row is created, with its first value. */
uint32_t pskv_row_store_use(pskv_row_store *store, uint64_t id);

/* Hints, for ids that are about 16 and about 8 rows ahead of the work. */
void pskv_row_store_prefetch_index(const pskv_row_store *store, uint64_t id);
void pskv_row_store_prefetch_row(const pskv_row_store *store, uint64_t id, bool with_state);

uint8_t *pskv_row_store_value(const pskv_row_store *store, uint32_t row);
/* Points `slots` at the row's state. False when memory is refused. */
bool pskv_row_store_state(pskv_row_store *store, uint32_t row, void *slots[PSKV_STEP_SLOTS]);

/* ---- Saving and restoring ---- */

/* What each row has in an array; 0 if the store has no such array. */
size_t pskv_row_store_array_bytes(const pskv_row_store *store, pskv_array array);
/* Copies from `offset` bytes into an array of all the rows. Returns how many of `size` it did. */
size_t pskv_row_store_export(const pskv_row_store *store, pskv_array array, uint64_t offset,
                             size_t size, uint8_t *to);
/* Makes an empty store what it was after `steps` updates, of which `optimizer` made the last. */
void pskv_row_store_resume(pskv_row_store *store, const pskv_optimizer *optimizer, uint64_t steps,
                           const size_t slot_bytes[PSKV_STEP_SLOTS]);
/* A saved row is its id, its value and each slot of its state. */
size_t pskv_row_store_saved_bytes(const pskv_row_store *store);
/* Sets a row to a saved one, creating it if it can. */
void pskv_row_store_put(pskv_row_store *store, const uint8_t *saved);

/* ---- Copying to a backup, row by row, while the store is in use ---- */

/* Makes every row count as not copied, and leaves `copied` NULL. */
void pskv_row_store_forget_copy(pskv_row_store *store);
uint8_t *pskv_row_store_heat(const pskv_row_store *store, uint32_t row);
/* Gives an id to a row that exists, or is the next. False if it is neither, or without memory. */
bool pskv_row_store_claim(pskv_row_store *store, uint32_t row, uint64_t id);
/* Sets a row's value and state to those of a saved one. */
void pskv_row_store_write(pskv_row_store *store, uint32_t row, const uint8_t *saved);
