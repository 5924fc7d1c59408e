/* Requests on tables. The caller's ids are made distinct, dealt to the table's chunks and packed,
 * so the caller's arrays are read only while the call starts. A chunk with many rows takes them in
 * parts, one after another; every chunk gets a piece of every push, so that its round can end. */
#pragma once

#include "worker/lib/core/call.h"

typedef struct pskv_row_part {
    uint32_t number;
    size_t first, count; /* records */
    bool is_last;
    pskv_slice bytes; /* borrowed */
} pskv_row_part;

/* Borrows `ids`, which may be NULL for 0, 1, 2 and so on, until the op is loaded. */
pskv_row_batch *pskv_row_batch_new(const pskv_op *op, const uint64_t *ids, size_t count);
void pskv_row_batch_free(pskv_row_batch *row_batch);
/* The most memory that it takes once it is loaded. */
uint64_t pskv_row_batch_bytes(const pskv_row_batch *row_batch);
pskv_status pskv_row_batch_check_ids(const pskv_key_spec *spec, const uint64_t *ids, size_t count,
                                     pskv_error *error);
pskv_status pskv_row_batch_load(pskv_op *op, pskv_error *error);
uint32_t pskv_row_batch_num_parts(const pskv_op *op);
/* The chunk's current part. */
pskv_row_part pskv_row_batch_part(const pskv_op *op, uint32_t chunk);
/* Takes a part's rows, or NULL, and moves on. Returns whether that was the chunk's last. */
bool pskv_row_batch_take_answer(pskv_op *op, uint32_t chunk, const uint8_t *rows);
void pskv_row_batch_finish(const pskv_op *op);
/* Takes every chunk back to its first part. */
void pskv_row_batch_rewind(pskv_op *op);
