/* A chunk's rows as a checkpoint or a backup has them. A saved row is its id, its value, each slot
 * of its state, its uses and its age. */
#pragma once

#include "server/table/rows.h"

/* Copies up to `size` bytes of one of a checkpoint's arrays, from `offset` on. Returns how many. */
size_t pskv_saved_rows_export(const pskv_row_store *store, pskv_array array, uint64_t offset,
                              size_t size, uint8_t *to);

size_t pskv_saved_row_bytes(const pskv_row_store *store);
void pskv_saved_row_read(const pskv_row_store *store, uint32_t row, uint8_t *to);
/* Sets all of a row but its id. */
void pskv_saved_row_write(pskv_row_store *store, uint32_t row, const uint8_t *saved);

/* Each takes one from a checkpoint, unless it is older than the ttl. Where max_bytes has no room
 * for all rows, those with the most uses stay. */
void pskv_saved_row_restore(pskv_row_store *store, const uint8_t *saved);
void pskv_saved_candidate_restore(pskv_row_store *store, pskv_saved_candidate candidate);
