#include "worker/cli/checkpoint/live_rows.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/checkpoint/export_sum.h"
#include "common/checkpoint/merge.h"

/* Rows are summed while they are still in the cache. */
#define SUMMED_BYTES ((size_t)128 << 10)

static void add_block(pskv_live_rows *self, const pskv_merge *merge)
{
    const pskv_merged *merged = &merge->block;
    const uint64_t *offsets = merged->piece->offsets;
    pskv_row_block block = {
        &merge->files[merged->piece->file],
        offsets[PSKV_ARRAY_IDS] + merged->first * sizeof(uint64_t),
        offsets[PSKV_ARRAY_VALUE] + merged->first * pskv_key_row_bytes(&self->key->spec),
        (uint32_t)merged->span,
        merged->count < merged->span ? pskv_memory_new(merged->span / 8 + 1, 1) : NULL,
    };
    for (size_t i = 0; block.live && i < merged->count; i++)
        block.live[merged->places[i] / 8] |= (uint8_t)(1 << merged->places[i] % 8);
    self->blocks =
        pskv_memory_grow(self->blocks, &self->blocks_capacity, self->num_blocks + 1, sizeof block);
    self->blocks[self->num_blocks++] = block;
    self->count += merged->count;
}

pskv_status pskv_live_rows_find(const pskv_checkpoint *checkpoint, size_t key, pskv_live_rows *self,
                                pskv_error *error)
{
    *self = (pskv_live_rows){.key = &checkpoint->keys[key]};
    size_t at_once = PSKV_ROW_BLOCK_BYTES / pskv_key_row_bytes(&self->key->spec);
    pskv_status status = PSKV_OK;
    for (size_t i = checkpoint->first_pieces[key], end;
         i < checkpoint->first_pieces[key + 1] && status == PSKV_OK; i = end) {
        end = pskv_checkpoint_chunk_end(checkpoint, i);
        pskv_merge merge = {self->key, checkpoint->files, &checkpoint->pieces[i], end - i,
                            .most_at_once = PSKV_MIN(at_once, PSKV_MOST_ROWS_IN_BLOCK)};
        while ((status = pskv_merge_next(&merge, error)) == PSKV_OK && merge.block.piece)
            if (merge.block.count > 0)
                add_block(self, &merge);
        pskv_merge_clear(&merge);
    }
    if (status == PSKV_OK && self->count != pskv_checkpoint_count(checkpoint, key))
        return pskv_fail(error, PSKV_ERR_DATA, "the parts of %s do not hold all of table %s",
                         checkpoint->path.text, pskv_quote(self->key->spec.name).text);
    return status;
}

void pskv_live_rows_clear(pskv_live_rows *self)
{
    for (size_t i = 0; i < self->num_blocks; i++)
        free(self->blocks[i].live);
    free(self->blocks);
}

typedef struct summing {
    size_t row_bytes, at_once;
    const uint64_t *padding_id;
    uint64_t *ids; /* of a block */
    uint8_t *rows; /* `at_once` of them */
    uint64_t sum;
} summing;

static pskv_status sum_block(summing *self, const pskv_row_block *block, pskv_error *error)
{
    size_t row_bytes = self->row_bytes;
    uint64_t sum = 0;
    pskv_status status = pskv_saved_file_read(block->file, block->ids_offset, self->ids,
                                              block->span * sizeof *self->ids, error);
    for (uint32_t first = 0, count; first < block->span && status == PSKV_OK; first += count) {
        count = (uint32_t)PSKV_MIN(self->at_once, block->span - first);
        status = pskv_saved_file_read(block->file, block->rows_offset + first * row_bytes,
                                      self->rows, count * row_bytes, error);
        for (uint32_t i = 0; i < count && status == PSKV_OK; i++) {
            uint8_t *row = self->rows + i * row_bytes;
            if (self->padding_id && self->ids[first + i] == *self->padding_id)
                memset(row, 0, row_bytes);
            sum += pskv_row_block_has(block, first + i) *
                   pskv_export_sum_run(self->ids[first + i], row, row_bytes);
        }
    }
    self->sum += sum;
    return status;
}

pskv_status pskv_live_rows_sum(const pskv_live_rows *self, const uint64_t *padding_id,
                               uint64_t *sum, pskv_error *error)
{
    size_t row_bytes = pskv_key_row_bytes(&self->key->spec);
    size_t at_once = PSKV_MAX(1, SUMMED_BYTES / row_bytes);
    summing work = {row_bytes, at_once, padding_id,
                    pskv_memory_must_have(malloc(PSKV_MOST_ROWS_IN_BLOCK * sizeof(uint64_t))),
                    .rows = pskv_memory_must_have(malloc(at_once * row_bytes))};
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < self->num_blocks && status == PSKV_OK; i++)
        status = sum_block(&work, &self->blocks[i], error);
    free(work.ids);
    free(work.rows);
    *sum = work.sum;
    return status;
}
