#include "worker/cli/checkpoint/sorted_table.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/checkpoint/merge.h"

#define MOST_ROWS_IN_BLOCK 65536
/* Beside what the rows bring, so that the window has room for any one. */
#define SPARE_BYTES (PSKV_MAX_ROW_BYTES + 4096)

static void add_block(pskv_sorted_table *self, const pskv_merge *merge)
{
    const pskv_merged *block = &merge->block;
    size_t row_bytes = pskv_key_row_bytes(&self->key->spec);
    self->blocks = pskv_memory_grow(self->blocks, &self->blocks_capacity, self->num_blocks + 1,
                                    sizeof *self->blocks);
    self->blocks[self->num_blocks++] =
        (pskv_row_block){&merge->files[block->piece->file],
                         block->piece->offsets[PSKV_ARRAY_VALUE] + block->first * row_bytes,
                         block->span * row_bytes};
}

/* Adds to `*found`, but lists no more than the table should have. */
static pskv_status list_chunk(pskv_sorted_table *self, pskv_merge *merge, uint64_t *found,
                              pskv_error *error)
{
    const pskv_merged *block = &merge->block;
    pskv_status status;
    while ((status = pskv_merge_next(merge, error)) == PSKV_OK && block->piece) {
        uint64_t first = *found;
        if (block->count == 0 || (*found += block->count) > self->count)
            continue;
        pskv_placed_id *ids = (pskv_placed_id *)self->memory + first;
        for (size_t i = 0; i < block->count; i++)
            ids[i] =
                (pskv_placed_id){block->ids[i], {(uint32_t)self->num_blocks, block->places[i]}};
        add_block(self, merge);
    }
    return status;
}

static pskv_status list_rows(pskv_sorted_table *self, const pskv_checkpoint *checkpoint, size_t key,
                             pskv_error *error)
{
    size_t at_once = PSKV_ROW_BLOCK_BYTES / pskv_key_row_bytes(&self->key->spec);
    uint64_t found = 0;
    pskv_status status = PSKV_OK;
    for (size_t i = checkpoint->first_pieces[key], end;
         i < checkpoint->first_pieces[key + 1] && status == PSKV_OK; i = end) {
        end = pskv_checkpoint_chunk_end(checkpoint, i);
        pskv_merge merge = {self->key, checkpoint->files, &checkpoint->pieces[i], end - i,
                            .most_at_once = PSKV_MIN(at_once, MOST_ROWS_IN_BLOCK)};
        status = list_chunk(self, &merge, &found, error);
        pskv_merge_clear(&merge);
    }
    if (status == PSKV_OK && found != self->count)
        return pskv_fail(error, PSKV_ERR_DATA, "the parts of %s do not hold all of table %s",
                         checkpoint->path.text, pskv_quote(self->key->spec.name).text);
    return status;
}

/* Moves the sorted places to the start of the memory, and their ids to its second half. */
static pskv_bytes split(pskv_sorted_table *self, const uint64_t *padding_id)
{
    pskv_placed_id *sorted = (pskv_placed_id *)self->memory;
    uint64_t *ids = (uint64_t *)(sorted + self->count);
    for (uint64_t i = 0, count = self->count; i < count; i++) {
        pskv_placed_id each = sorted[i];
        memcpy(self->memory + i * sizeof each.place, &each.place, sizeof each.place);
        ids[i] = each.id;
        if (padding_id && each.id == *padding_id)
            self->padding_row = i;
    }
    return (pskv_bytes){ids, self->count * sizeof *ids};
}

pskv_status pskv_sorted_table_open(pskv_sorted_table *self, const pskv_checkpoint *checkpoint,
                                   size_t key, const uint64_t *padding_id, pskv_bytes *ids,
                                   pskv_error *error)
{
    uint64_t count = pskv_checkpoint_count(checkpoint, key);
    size_t bytes = 2 * count * sizeof(pskv_placed_id) + SPARE_BYTES;
    void *memory = count > SIZE_MAX / 64 ? MAP_FAILED
                                         : mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                                                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return pskv_fail(error, PSKV_ERR_MEMORY,
                         "no memory to sort the %" PRIu64 " ids of table %s", count,
                         pskv_quote(checkpoint->keys[key].spec.name).text);
    madvise(memory, bytes, MADV_HUGEPAGE);
    *self = (pskv_sorted_table){&checkpoint->keys[key], count, .memory = memory,
                                .memory_bytes = bytes, .padding_row = UINT64_MAX};
    pskv_status status = list_rows(self, checkpoint, key, error);
    if (status != PSKV_OK)
        return status;
    pskv_id_sort(memory, (pskv_placed_id *)memory + count, count);
    *ids = split(self, padding_id);
    return PSKV_OK;
}

static pskv_status fill_window(const pskv_sorted_table *self, const pskv_row_place *places,
                               uint32_t count, pskv_row_move *moves, uint8_t *rows,
                               pskv_error *error)
{
    uint32_t *ends = pskv_memory_new(self->num_blocks + 1, sizeof *ends);
    for (uint32_t i = 0; i < count; i++)
        ends[places[i].block + 1]++;
    for (size_t block = 0; block < self->num_blocks; block++)
        ends[block + 1] += ends[block];
    for (uint32_t i = 0; i < count; i++)
        moves[ends[places[i].block]++] = (pskv_row_move){places[i].row, i};
    pskv_status status = PSKV_OK;
    for (size_t block = 0, start = 0; block < self->num_blocks && status == PSKV_OK;
         start = ends[block++])
        status = pskv_row_block_copy(&self->blocks[block], pskv_key_row_bytes(&self->key->spec),
                                     moves + start, ends[block] - start, rows, error);
    free(ends);
    return status;
}

pskv_status pskv_sorted_table_next(pskv_sorted_table *self, pskv_bytes *rows, pskv_error *error)
{
    size_t row_bytes = pskv_key_row_bytes(&self->key->spec);
    pskv_row_place *places = (pskv_row_place *)self->memory;
    size_t room = self->memory_bytes - self->count * sizeof *places - PSKV_CACHE_LINE;
    uint64_t most = PSKV_MIN(room / (sizeof(pskv_row_move) + row_bytes), UINT32_MAX);
    uint64_t first = self->num_given;
    uint32_t count = (uint32_t)PSKV_MIN(most, self->count - first);
    pskv_row_move *moves = (pskv_row_move *)(places + self->count);
    uint8_t *window = (uint8_t *)(moves + count);
    window += -(uintptr_t)window % PSKV_CACHE_LINE;
    pskv_status status = fill_window(self, places + first, count, moves, window, error);
    if (status != PSKV_OK)
        return status;
    self->num_given += count;
    if (self->padding_row >= first && self->padding_row < self->num_given)
        memset(window + (self->padding_row - first) * row_bytes, 0, row_bytes);
    *rows = (pskv_bytes){window, count * row_bytes};
    return PSKV_OK;
}

void pskv_sorted_table_clear(pskv_sorted_table *self)
{
    if (self->memory)
        munmap(self->memory, self->memory_bytes);
    free(self->blocks);
    *self = (pskv_sorted_table){0};
}
