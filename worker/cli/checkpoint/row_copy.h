/* Copying some of the rows out of a block of a saved table, in whichever way costs least. */
#pragma once

#include "common/checkpoint/checkpoint.h"

/* The most that a block has, in which any row fits. */
#define PSKV_ROW_BLOCK_BYTES ((size_t)4 << 20)

typedef struct pskv_row_block {
    const pskv_saved_file *file;
    uint64_t offset, bytes;
} pskv_row_block;

typedef struct pskv_row_move {
    uint32_t from, to; /* the row's number in the block, and in the output */
} pskv_row_move;

pskv_status pskv_row_block_copy(const pskv_row_block *block, size_t row_bytes,
                                const pskv_row_move *moves, size_t count, uint8_t *output,
                                pskv_error *error);
