#include "worker/cli/checkpoint/row_copy.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/memory.h"

#ifndef MADV_POPULATE_READ /* from Linux 5.14 */
#define MADV_POPULATE_READ 22
#endif

/* Mapping so many bytes costs about as much as one call to read a row. */
#define BYTES_FOR_A_CALL ((uint64_t)16 << 10)
#define ROWS_AHEAD 16

static void copy_rows(const uint8_t *rows, size_t row_bytes, const pskv_row_move *moves,
                      size_t count, uint8_t *output)
{
    size_t fetched = PSKV_MIN(row_bytes, 4 * PSKV_CACHE_LINE) + PSKV_CACHE_LINE - 1;
    for (size_t i = 0; i < count; i++) {
        pskv_row_move later = moves[PSKV_MIN(i + ROWS_AHEAD, count - 1)];
        pskv_memory_prefetch(rows + later.from * row_bytes, fetched);
        pskv_memory_prefetch(output + later.to * row_bytes, fetched);
        memcpy(output + moves[i].to * row_bytes, rows + moves[i].from * row_bytes, row_bytes);
    }
}

/* Returns false if the block cannot be mapped. Its pages are asked for first, so that one that
 * cannot be read is a failure here and not a SIGBUS. */
static bool copy_mapped(const pskv_row_block *block, size_t row_bytes, const pskv_row_move *moves,
                        size_t count, uint8_t *output)
{
    size_t lead = block->rows_offset % (size_t)getpagesize(), size = lead + block->span * row_bytes;
    uint8_t *pages = mmap(NULL, size, PROT_READ, MAP_SHARED, block->file->descriptor,
                          (off_t)(block->rows_offset - lead));
    if (pages == MAP_FAILED)
        return false;
    bool is_there = madvise(pages, size, MADV_POPULATE_READ) == 0;
    if (is_there)
        copy_rows(pages + lead, row_bytes, moves, count, output);
    munmap(pages, size);
    return is_there;
}

pskv_status pskv_row_copy(const pskv_row_block *block, size_t row_bytes, const pskv_row_move *moves,
                          size_t count, uint8_t *output, pskv_error *error)
{
    size_t bytes = block->span * row_bytes;
    pskv_status status = PSKV_OK;
    if (count * BYTES_FOR_A_CALL < bytes) {
        for (const pskv_row_move *move = moves; move < moves + count && status == PSKV_OK; move++)
            status = pskv_saved_file_read(block->file, block->rows_offset + move->from * row_bytes,
                                          output + move->to * row_bytes, row_bytes, error);
        return status;
    }
    if (copy_mapped(block, row_bytes, moves, count, output))
        return PSKV_OK;
    uint8_t *rows = pskv_memory_must_have(malloc(bytes));
    status = pskv_saved_file_read(block->file, block->rows_offset, rows, bytes, error);
    if (status == PSKV_OK)
        copy_rows(rows, row_bytes, moves, count, output);
    free(rows);
    return status;
}
