/* A saved table in the order of its ids, with 32 bytes of memory for each row.
 *
 * Sorting takes all of that. Afterwards the rows' places take a quarter, and the rest is a window
 * on the sorted rows. Each filling of the window goes through the files once, in order. */
#pragma once

#include "worker/cli/checkpoint/id_sort.h"
#include "worker/cli/checkpoint/live_rows.h"

/* Start from zeroes. The caller reads the first field. */
typedef struct pskv_sorted_table {
    const pskv_live_rows *rows; /* borrowed */
    uint8_t *memory;
    size_t memory_bytes;
    uint64_t padding_row; /* among the sorted; UINT64_MAX if there is none */
    uint64_t num_given;   /* rows */
} pskv_sorted_table;

/* The row of `padding_id`, which may be NULL, will be zeros. `*ids` is good until the next call.
 * Clear the table afterwards, also on failure. */
pskv_status pskv_sorted_table_open(pskv_sorted_table *self, const pskv_live_rows *rows,
                                   const uint64_t *padding_id, pskv_bytes *ids, pskv_error *error);
/* Sets `*rows` to the next ones, which are good until the next call. After the last it is empty. */
pskv_status pskv_sorted_table_next(pskv_sorted_table *self, pskv_bytes *rows, pskv_error *error);
/* Leaves zeroes. */
void pskv_sorted_table_clear(pskv_sorted_table *self);
