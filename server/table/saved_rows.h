/* Putting records (record.h) into a chunk, from a checkpoint or from its primary. */
#pragma once

#include "server/table/rows.h"

/* Sets all of a row but its id. */
void pskv_saved_row_write(pskv_row_store *store, uint32_t row, const uint8_t *saved);

/* Each takes one from a checkpoint, unless it is older than the ttl. Where max_bytes has no room
 * for all rows, those with the most uses stay. */
void pskv_saved_row_restore(pskv_row_store *store, const uint8_t *saved);
void pskv_saved_candidate_restore(pskv_row_store *store, pskv_saved_candidate candidate);
/* The same for as many of the records as need no more than the next place in the last block, which
 * is most of them. Returns how many. */
size_t pskv_saved_rows_append(pskv_row_store *store, const uint8_t *saved, size_t count);

/* For a serving chunk. The first changes a row only if the record differs, and gives it a use. The
 * others take away all uses, and remove the rows that have none. */
void pskv_saved_row_update(pskv_row_store *store, const uint8_t *saved);
void pskv_saved_rows_mark_stale(pskv_row_store *store);
void pskv_saved_rows_drop_stale(pskv_row_store *store);
