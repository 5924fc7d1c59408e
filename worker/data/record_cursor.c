#include "worker/data/record_cursor.h"

#include "common/base/memory.h"
#include "common/base/random.h"

pskv_range pskv_range_within(pskv_range wanted, uint64_t start, uint64_t extent)
{
    uint64_t end = PSKV_MIN(wanted.end - PSKV_MIN(wanted.end, start), extent);
    return (pskv_range){PSKV_MIN(wanted.begin - PSKV_MIN(wanted.begin, start), end), end};
}

static pskv_status read_record(pskv_cursor *cursor, pskv_entry *entry, const char **data,
                               pskv_error *error)
{
    *entry = (pskv_entry){.file = (uint32_t)cursor->piece.file};
    *data = NULL;
    return cursor->scan.dataset->format->next(&cursor->scan, entry, data, error);
}

pskv_status pskv_cursor_start(pskv_cursor *cursor, pskv_piece piece, uint64_t place,
                              pskv_error *error)
{
    pskv_scan *scan = &cursor->scan;
    const pskv_dataset *dataset = scan->dataset;
    const pskv_file *file = scan->file = &dataset->files[piece.file];
    cursor->piece = piece;
    cursor->scattered = file->sequential && (piece.shuffled || !dataset->counted);
    cursor->number = 0;
    scan->range = cursor->scattered
                      ? (pskv_range){0, UINT64_MAX}
                      : (pskv_range){PSKV_MAX(piece.range.begin, place), piece.range.end};
    scan->whole_file = cursor->scattered || piece.range.end - piece.range.begin == file->extent;
    pskv_status status = PSKV_OK;
    if (scan->source.stored != &file->stored)
        status = pskv_source_open(&scan->source, &file->stored, error);
    scan->source.horizon = scan->range.end;
    if (status == PSKV_OK)
        status = dataset->format->start(scan, error);
    pskv_entry entry;
    const char *data = "";
    for (; cursor->scattered && cursor->number < place && data && !status; cursor->number++)
        status = read_record(cursor, &entry, &data, error);
    return status;
}

/* Multiples of the golden ratio spread evenly over any range, however few they are. */
static uint64_t scatter(const pskv_cursor *cursor, uint64_t number)
{
    uint64_t extent = cursor->scan.file->extent, key = cursor->piece.key;
    if (cursor->scan.dataset->counted)
        return pskv_permute(number, extent, key);
    uint64_t fraction =
        cursor->piece.shuffled ? pskv_mix(key + number) : number * UINT64_C(0x9e3779b97f4a7c15);
    return (uint64_t)(((__uint128_t)fraction * extent) >> 64);
}

pskv_status pskv_cursor_next(pskv_cursor *cursor, pskv_entry *entry, const char **data,
                             pskv_error *error)
{
    for (;;) {
        pskv_status status = read_record(cursor, entry, data, error);
        if (status != PSKV_OK || !*data || !cursor->scattered)
            return status;
        uint64_t spot = scatter(cursor, cursor->number++);
        if (spot >= cursor->piece.range.begin && spot < cursor->piece.range.end)
            return PSKV_OK;
    }
}

uint64_t pskv_cursor_place(const pskv_cursor *cursor)
{
    return cursor->scattered ? cursor->number : cursor->scan.range.begin;
}

void pskv_cursor_close(pskv_cursor *cursor)
{
    pskv_source_close(&cursor->scan.companion);
    pskv_source_close(&cursor->scan.source);
    pskv_pile_free(&cursor->scan.joined);
}
