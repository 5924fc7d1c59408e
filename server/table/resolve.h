/* Finds the rows of many ids at once, with the result of finding them one after another. */
#pragma once

#include "server/table/rows.h"

typedef enum pskv_row_purpose {
    PSKV_ROWS_TO_PEEK,  /* as by pskv_row_store_find */
    PSKV_ROWS_TO_READ,  /* as by pskv_row_store_use */
    PSKV_ROWS_TO_UPDATE /* the same, with their state */
} pskv_row_purpose;

/* Sets the weights, the new weights and, to update, the slots of `rows`. The weights are NULL for
 * an id that gets no row. Returns how many it did: at least one of
 * `count`, at most PSKV_ROWS_AT_ONCE, and none that would evict the row of an earlier one. */
size_t pskv_rows_resolve(pskv_row_store *store, const uint64_t *ids, size_t count,
                         pskv_row_purpose purpose, pskv_step_arrays *rows);
