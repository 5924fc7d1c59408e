/* Which of the rows in a table's layers are still its rows. Merging the layers is costly, and an
 * export goes through the rows twice, so this keeps the outcome in a bit for each. */
#pragma once

#include "common/checkpoint/checkpoint.h"

/* A run of a piece's rows. It has no more than this, in which any row fits. */
#define PSKV_ROW_BLOCK_BYTES ((size_t)4 << 20)
#define PSKV_MOST_ROWS_IN_BLOCK 65536

typedef struct pskv_row_block {
    const pskv_saved_file *file;
    uint64_t ids_offset, rows_offset;
    uint32_t span; /* rows, live or not */
    uint8_t *live; /* a bit for each; NULL if all are */
} pskv_row_block;

typedef struct pskv_live_rows {
    const pskv_saved_key *key; /* borrowed */
    uint64_t count;
    pskv_row_block *blocks;
    size_t num_blocks, blocks_capacity;
} pskv_live_rows;

/* Clear `self` afterwards, also on failure. */
pskv_status pskv_live_rows_find(const pskv_checkpoint *checkpoint, size_t key, pskv_live_rows *self,
                                pskv_error *error);
void pskv_live_rows_clear(pskv_live_rows *self);

static inline bool pskv_row_block_has(const pskv_row_block *block, uint32_t row)
{
    return !block->live || block->live[row / 8] >> row % 8 & 1;
}

/* Sets `*sum` to that of the rows, as in export_sum.h. The row of `padding_id`, which may be NULL,
 * counts as zeros. */
pskv_status pskv_live_rows_sum(const pskv_live_rows *self, const uint64_t *padding_id,
                               uint64_t *sum, pskv_error *error);
