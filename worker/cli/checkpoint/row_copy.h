/* Copying some of the rows out of a block of a saved table, in whichever way costs least. */
#pragma once

#include "worker/cli/checkpoint/live_rows.h"

typedef struct pskv_row_move {
    uint32_t from, to; /* the row's number in the block, and in the output */
} pskv_row_move;

pskv_status pskv_row_copy(const pskv_row_block *block, size_t row_bytes, const pskv_row_move *moves,
                          size_t count, uint8_t *output, pskv_error *error);
