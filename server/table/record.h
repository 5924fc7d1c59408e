/* A row as a checkpoint, a backup or a view has it: its id, its value, each slot of its state, its
 * uses and its age. */
#pragma once

#include "server/table/rows.h"

/* Where one of a checkpoint's arrays has its field in a record. With PSKV_ARRAY_CANDIDATES, the
 * size of a record. */
size_t pskv_record_offset(const pskv_row_store *store, pskv_array array);
size_t pskv_record_field_bytes(const pskv_row_store *store, pskv_array array);
static inline size_t pskv_record_bytes(const pskv_row_store *store)
{
    return pskv_record_offset(store, PSKV_ARRAY_CANDIDATES);
}

void pskv_record_read(const pskv_row_store *store, uint32_t row, uint8_t *to);
/* Copies one field of `count` rows of one block. Returns the end of what it wrote. */
uint8_t *pskv_record_read_field(const pskv_row_store *store, pskv_array array, uint32_t first,
                                size_t count, uint8_t *to);
/* Writes the state that rows start with, in any slot. */
void pskv_record_start_state(const pskv_row_store *store, void *state, size_t bytes);
