/* The rows of one chunk of a table, with their optimizer state. Rows are numbered without gaps,
 * and lie in blocks that never move, so growth copies nothing. Blocks get larger as the store
 * does, so that its memory follows its number of rows. One thread uses a store at a time. */
#pragma once

#include "common/checkpoint/saved_key.h"
#include "common/tensor/step.h"
#include "server/table/index.h"

/* A store's memory is at most this, plus pskv_row_store_bytes, plus an eighth of that. The last
 * part shrinks as the store grows: from 512 KiB on it is at most 8%. */
#define PSKV_ROW_STORE_FIXED_BYTES 2048

typedef struct pskv_row_block pskv_row_block;

typedef struct pskv_row_store {
    const pskv_key_spec *spec; /* borrowed */
    uint64_t salt;
    size_t row_bytes;
    unsigned block_shift;    /* the smallest blocks have 2^block_shift rows */
    unsigned most_doublings; /* of that size */
    pskv_row_block *blocks;
    size_t blocks_capacity;
    uint32_t count;
    pskv_index index;
    bool may_share_tags; /* otherwise the index alone says which row a small id has */

    pskv_optimizer optimizer;           /* that of the last update, or the table's first */
    uint64_t steps;                     /* updates since the optimizer's rule last changed */
    size_t slot_bytes[PSKV_STEP_SLOTS]; /* for each row; 0 if the rule has not used the slot */
    /* The bytes of each row's state that the server had no room for. While this is not 0, updates
     * are counted but change no row. The store still takes the new rule, because all chunks of a
     * table must have one rule to be saved together. */
    size_t unfunded_bytes;

    uint32_t most_rows; /* with this many, a new row evicts a cold one; 0 for no limit */
    uint32_t hand;      /* the row that eviction looks at next */
    uint64_t evictions;

    /* During a resync: a bit for each row, set if the backup's copy of the row is up to date. */
    uint64_t *copied;
    size_t copied_capacity;

    /* The caller sets these two before a task. */
    uint64_t allowance; /* how many more rows may be added */
    bool cramped;       /* there is no room for the state that the next update's rule needs */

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
/* The bytes that all rows are charged now if `optimizer` is NULL, and otherwise after an update by
 * it that creates no row. */
uint64_t pskv_row_store_bytes(const pskv_row_store *store, const pskv_optimizer *optimizer);
/* Begins an update. A change of rule drops all state, and a rule with more state may evict rows.
 * Returns whether the update may change rows. */
bool pskv_row_store_begin_update(pskv_row_store *store, const pskv_optimizer *optimizer);

/* The row with this id, or PSKV_NO_ROW. A row keeps its number until the next row is created or
 * the next update begins. */
uint32_t pskv_row_store_find(const pskv_row_store *store, uint64_t id);
/* Finds a row and counts a use of it, or creates it with its first value. Gives PSKV_NO_ROW if it
 * cannot be created. */
uint32_t pskv_row_store_use(pskv_row_store *store, uint64_t id);

/* Moves eviction on to the row that it would take next, and returns that. */
uint32_t pskv_row_store_next_cold(pskv_row_store *store);

uint8_t *pskv_row_store_value(const pskv_row_store *store, uint32_t row);
/* Points `slots` at the row's state. False when memory is refused. */
bool pskv_row_store_state(pskv_row_store *store, uint32_t row, void *slots[PSKV_STEP_SLOTS]);

/* ---- Saving and restoring ---- */

/* The bytes that each row has in an array; 0 if the store has no such array. */
size_t pskv_row_store_array_bytes(const pskv_row_store *store, pskv_array array);
/* Copies up to `size` bytes of an array of all the rows, from `offset` on. Returns how many. */
size_t pskv_row_store_export(const pskv_row_store *store, pskv_array array, uint64_t offset,
                             size_t size, uint8_t *to);
/* Gives an empty store the last optimizer, number of updates and state sizes of a saved one. */
void pskv_row_store_resume(pskv_row_store *store, const pskv_optimizer *optimizer, uint64_t steps,
                           const size_t slot_bytes[PSKV_STEP_SLOTS]);
/* A saved row is its id, its value and each slot of its state. */
size_t pskv_row_store_saved_bytes(const pskv_row_store *store);
/* Sets a row to a saved one, creating it if it can. */
void pskv_row_store_put(pskv_row_store *store, const uint8_t *saved);

/* ---- Copying to a backup, row by row, while the store is in use ---- */

/* Makes every row count as not copied, and leaves `copied` NULL. */
void pskv_row_store_forget_copy(pskv_row_store *store);
/* A row's heat is its recent uses, less the times that eviction has passed it. */
uint8_t *pskv_row_store_heat(const pskv_row_store *store, uint32_t row);
/* Sets the id of an existing row, or appends a row if `row` is the store's count. False if `row`
 * is larger than that, or memory is refused. */
bool pskv_row_store_claim(pskv_row_store *store, uint32_t row, uint64_t id);
/* Sets a row's value and state to those of a saved one. */
void pskv_row_store_write(pskv_row_store *store, uint32_t row, const uint8_t *saved);
