#include "worker/cli/checkpoint/sorted_table.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/cli/checkpoint/row_copy.h"

/* Beside what the rows bring, so that the window has room for any one. */
#define SPARE_BYTES (PSKV_MAX_ROW_BYTES + 4096)

/* It may write one place more than there are rows. */
static pskv_status list_rows(const pskv_live_rows *rows, pskv_placed_id *next, pskv_error *error)
{
    uint64_t *ids = pskv_memory_must_have(malloc(PSKV_MOST_ROWS_IN_BLOCK * sizeof *ids));
    pskv_status status = PSKV_OK;
    for (uint32_t number = 0; number < rows->num_blocks && status == PSKV_OK; number++) {
        pskv_row_block block = rows->blocks[number];
        status = pskv_saved_file_read(block.file, block.ids_offset, ids, block.span * sizeof *ids,
                                      error);
        for (uint32_t row = 0; row < block.span && status == PSKV_OK; row++) {
            *next = (pskv_placed_id){ids[row], {number, row}};
            next += pskv_row_block_has(&block, row);
        }
    }
    free(ids);
    return status;
}

/* Moves the sorted places to the start of the memory, and their ids to its second half. */
static pskv_bytes split(pskv_sorted_table *self, const uint64_t *padding_id)
{
    pskv_placed_id *sorted = (pskv_placed_id *)self->memory;
    uint64_t *ids = (uint64_t *)(sorted + self->rows->count);
    for (uint64_t i = 0, count = self->rows->count; i < count; i++) {
        pskv_placed_id each = sorted[i];
        memcpy(self->memory + i * sizeof each.place, &each.place, sizeof each.place);
        ids[i] = each.id;
        if (padding_id && each.id == *padding_id)
            self->padding_row = i;
    }
    return (pskv_bytes){ids, self->rows->count * sizeof *ids};
}

pskv_status pskv_sorted_table_open(pskv_sorted_table *self, const pskv_live_rows *rows,
                                   const uint64_t *padding_id, pskv_bytes *ids, pskv_error *error)
{
    uint64_t count = rows->count;
    size_t bytes = 2 * count * sizeof(pskv_placed_id) + SPARE_BYTES;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return pskv_fail(error, PSKV_ERR_MEMORY,
                         "no memory to sort the %" PRIu64 " ids of table %s", count,
                         pskv_quote(rows->key->spec.name).text);
    *self = (pskv_sorted_table){rows, .memory = memory, .memory_bytes = bytes,
                                .padding_row = UINT64_MAX};
    pskv_status status = list_rows(rows, memory, error);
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
    uint32_t *ends = pskv_memory_new(self->rows->num_blocks + 1, sizeof *ends);
    for (uint32_t i = 0; i < count; i++)
        ends[places[i].block + 1]++;
    for (size_t block = 0; block < self->rows->num_blocks; block++)
        ends[block + 1] += ends[block];
    for (uint32_t i = 0; i < count; i++)
        moves[ends[places[i].block]++] = (pskv_row_move){places[i].row, i};
    pskv_status status = PSKV_OK;
    for (size_t block = 0, start = 0; block < self->rows->num_blocks && status == PSKV_OK;
         start = ends[block++])
        status =
            pskv_row_copy(&self->rows->blocks[block], pskv_key_row_bytes(&self->rows->key->spec),
                          moves + start, ends[block] - start, rows, error);
    free(ends);
    return status;
}

pskv_status pskv_sorted_table_next(pskv_sorted_table *self, pskv_bytes *rows, pskv_error *error)
{
    size_t row_bytes = pskv_key_row_bytes(&self->rows->key->spec);
    pskv_row_place *places = (pskv_row_place *)self->memory;
    size_t room = self->memory_bytes - self->rows->count * sizeof *places - PSKV_CACHE_LINE;
    uint64_t most = PSKV_MIN(room / (sizeof(pskv_row_move) + row_bytes), UINT32_MAX);
    uint64_t first = self->num_given;
    uint32_t count = (uint32_t)PSKV_MIN(most, self->rows->count - first);
    pskv_row_move *moves = (pskv_row_move *)(places + self->rows->count);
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
    *self = (pskv_sorted_table){0};
}
