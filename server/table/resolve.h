/* Finds the rows of many ids at once. It creates none, and passes over those that have expired. */
#pragma once

#include "server/table/rows.h"

typedef enum pskv_row_purpose {
    PSKV_ROWS_TO_PEEK,      /* changes nothing */
    PSKV_ROWS_TO_READ,      /* a use, for eviction */
    PSKV_ROWS_TO_NAME,      /* a use that also renews them, by an update that changes no row */
    PSKV_ROWS_TO_UPDATE,    /* the same, with their state */
    PSKV_ROWS_TO_UPDATE_NEW /* only their state, as creating them was the use */
} pskv_row_purpose;

/* Sets the weights, the new weights and, to update, the slots of `rows`. The weights are NULL for
 * an id that has no row. `count` is at most PSKV_ROWS_AT_ONCE. Returns how many ids have an expired
 * row, and lists them in `expired` unless that is NULL. */
size_t pskv_rows_resolve(pskv_row_store *store, const uint64_t *ids, size_t count,
                         pskv_row_purpose purpose, pskv_step_arrays *rows, uint64_t *expired);
/* For an id among too few to wait for memory together: fetches its bucket, then its block, and then
 * its row. */
void pskv_rows_prefetch(const pskv_row_store *store, uint64_t id, unsigned step);
