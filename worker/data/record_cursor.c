#include "worker/data/record_cursor.h"

#include "common/base/memory.h"
#include "common/base/random.h"

pskv_range pskv_range_within(pskv_range wanted, uint64_t start, uint64_t extent)
{
    uint64_t end = PSKV_MIN(wanted.end - PSKV_MIN(wanted.end, start), extent);
    return (pskv_range){PSKV_MIN(wanted.begin - PSKV_MIN(wanted.begin, start), end), end};
}

static pskv_status read_record(pskv_record_cursor *cursor, pskv_record_entry *entry,
                               const char **data, pskv_error *error)
{
    *entry = (pskv_record_entry){.file = (uint32_t)cursor->segment.file};
    *data = NULL;
    return cursor->scan.dataset->format->next(&cursor->scan, entry, data, error);
}

pskv_status pskv_record_cursor_start(pskv_record_cursor *cursor, pskv_file_segment segment,
                                     uint64_t place, pskv_error *error)
{
    pskv_scan *scan = &cursor->scan;
    const pskv_dataset *dataset = scan->dataset;
    const pskv_data_file *file = scan->file = &dataset->files[segment.file];
    cursor->segment = segment;
    cursor->scattered = file->sequential && (segment.shuffled || !dataset->counted);
    cursor->number = 0;
    scan->range = cursor->scattered
                      ? (pskv_range){0, UINT64_MAX}
                      : (pskv_range){PSKV_MAX(segment.range.begin, place), segment.range.end};
    scan->whole_file = cursor->scattered || segment.range.end - segment.range.begin == file->extent;
    pskv_status status = PSKV_OK;
    if (scan->source.stored != &file->stored)
        status = pskv_source_open(&scan->source, &file->stored, error);
    scan->source.horizon = scan->range.end;
    if (status == PSKV_OK)
        status = dataset->format->start(scan, error);
    pskv_record_entry entry;
    const char *data = "";
    for (; cursor->scattered && cursor->number < place && data && !status; cursor->number++)
        status = read_record(cursor, &entry, &data, error);
    return status;
}

/* Multiples of the golden ratio spread evenly over any range, however few they are. */
static uint64_t scatter(const pskv_record_cursor *cursor, uint64_t number)
{
    uint64_t extent = cursor->scan.file->extent, key = cursor->segment.key;
    if (cursor->scan.dataset->counted)
        return pskv_permute(number, extent, key);
    uint64_t fraction =
        cursor->segment.shuffled ? pskv_mix(key + number) : number * UINT64_C(0x9e3779b97f4a7c15);
    return (uint64_t)(((__uint128_t)fraction * extent) >> 64);
}

pskv_status pskv_record_cursor_next(pskv_record_cursor *cursor, pskv_record_entry *entry,
                                    const char **data, pskv_error *error)
{
    for (;;) {
        pskv_status status = read_record(cursor, entry, data, error);
        if (status != PSKV_OK || !*data || !cursor->scattered)
            return status;
        uint64_t spot = scatter(cursor, cursor->number++);
        if (spot >= cursor->segment.range.begin && spot < cursor->segment.range.end)
            return PSKV_OK;
    }
}

uint64_t pskv_record_cursor_place(const pskv_record_cursor *cursor)
{
    return cursor->scattered ? cursor->number : cursor->scan.range.begin;
}

void pskv_record_cursor_close(pskv_record_cursor *cursor)
{
    pskv_source_close(&cursor->scan.companion);
    pskv_source_close(&cursor->scan.source);
    pskv_byte_vector_free(&cursor->scan.joined);
}
