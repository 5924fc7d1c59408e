/* Which ids have rows: admission, creation, eviction and deletion. */
#pragma once

#include "common/tensor/kernels.h"
#include "server/table/rows.h"

/* Call it before up to `count` ids get rows, so that expired rows go before living ones do. */
void pskv_life_make_way(pskv_row_store *store, size_t count);

/* The id's row, whatever min_count is. Unless `*is_new` it had one that has not expired. A new one
 * has any value, and the id is no candidate any more. PSKV_NO_ROW if there is no room. */
uint32_t pskv_life_create(pskv_row_store *store, uint64_t id, bool *is_new);
/* Counts that an update names up to PSKV_ROWS_AT_ONCE different ids which have no row. Only without
 * a min_count may they have expired ones. Lists, in order, the places of those that get a row by
 * that, with its first value, and returns their number. */
size_t pskv_life_admit(pskv_row_store *store, const pskv_kernels *kernels, const uint64_t *ids,
                       size_t count, uint16_t *admitted);
/* Makes an id that has no row a candidate, if there is room. */
void pskv_life_add_candidate(pskv_row_store *store, pskv_saved_candidate candidate);
/* Gives the id this value, new state and no age. */
void pskv_life_set(pskv_row_store *store, uint64_t id, const void *value);
void pskv_life_delete(pskv_row_store *store, uint64_t id);

/* Evicts what max_bytes has no room for. */
void pskv_life_fit(pskv_row_store *store);
