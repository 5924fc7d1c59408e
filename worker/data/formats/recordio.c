/* MXNet's RecordIO. A part is a magic number, a word of flag and length, and bytes padded to a
 * multiple of four. Writers cut a record wherever its bytes would show the magic number at such a
 * multiple, so a reader can find the next record from anywhere. */
#include <endian.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/data/formats/lines.h"
#include "worker/data/io/number.h"

static const char MAGIC[4] = "\x0a\x23\xd7\xce";
enum {
    WHOLE,
    FIRST,
    MIDDLE,
    LAST
};
enum {
    PART_HEADER_BYTES = 8,
    LABEL_HEADER_BYTES = 24
};

/* The layout of an indexed file is an array of these, in order of offset. */
typedef struct listed {
    uint64_t key, offset;
} listed;

static uint32_t word_at(const char *bytes)
{
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return le32toh(word);
}

bool pskv_recordio_recognise(const char *bytes, size_t size)
{
    return size >= sizeof MAGIC && memcmp(bytes, MAGIC, sizeof MAGIC) == 0;
}

bool pskv_recordio_index_path(const char *of, char *path)
{
    size_t length = strlen(of);
    if (length < 4 || strcmp(of + length - 4, ".rec") != 0)
        return false;
    return snprintf(path, PATH_MAX, "%.*s.idx", (int)(length - 4), of) < PATH_MAX;
}

static bool scan_listed(pskv_text_span line, listed *record)
{
    const char *end = line.text + line.size;
    const char *at = pskv_number_scan_whole(line.text, end, &record->key);
    if (!at || at == end || !pskv_is_blank(*at))
        return false;
    line = pskv_text_span_trim((pskv_text_span){at, (size_t)(end - at)});
    return pskv_number_scan_whole(line.text, end, &record->offset) == end;
}

static pskv_status read_index(const pskv_data_file *file, pskv_byte_vector *index,
                              pskv_error *error)
{
    pskv_scan scan = {.range = {0, UINT64_MAX}};
    pskv_status status = pskv_source_open(&scan.source, &file->companion, error);
    while (status == PSKV_OK) {
        pskv_record_entry entry;
        const char *text = NULL;
        if ((status = pskv_lines_next(&scan, &entry, &text, error)) != PSKV_OK || !text)
            break;
        pskv_text_span line = pskv_text_span_trim((pskv_text_span){text, entry.size});
        listed record;
        if (scan_listed(line, &record) && record.offset < file->stored.size &&
            record.offset % 4 == 0)
            status = pskv_byte_vector_add(index, &record, sizeof record, error);
        else
            status = pskv_fail(
                error, PSKV_ERR_DATA,
                "%s:%" PRIu64 ": expected a number and the offset of a record in %s, found %s",
                file->companion.path, pskv_line_number(&file->companion, entry.offset),
                file->stored.path, pskv_text_span_quote(line).text);
    }
    pskv_source_close(&scan.source);
    return status;
}

static int compare_offsets(const void *a, const void *b)
{
    uint64_t x = ((const listed *)a)->offset, y = ((const listed *)b)->offset;
    return (x > y) - (x < y);
}

static pskv_status stale_index(const pskv_data_file *file, uint64_t offset, pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_DATA,
                     "%s: offset %" PRIu64 ": the records do not follow one another as %s says: "
                     "write the index again, or ignore it (--ignore-index)",
                     file->stored.path, offset, file->companion.path);
}

static pskv_status inspect(pskv_dataset *dataset, pskv_data_file *file, pskv_source *source,
                           pskv_error *error)
{
    pskv_status status = pskv_source_need(source, sizeof MAGIC, error);
    if (status == PSKV_OK && !pskv_recordio_recognise(source->at, pskv_source_available(source)))
        return pskv_fail(error, PSKV_ERR_DATA, "%s does not begin with RecordIO's magic number",
                         file->stored.path);
    if (status != PSKV_OK || !dataset->counted)
        return status;
    if (file->sequential)
        return pskv_fail(error, PSKV_ERR_DATA, "%s is gzipped, so %s cannot be used: unpack it",
                         file->stored.path, file->companion.path);
    pskv_byte_vector index = {0};
    status = read_index(file, &index, error);
    listed *records = file->layout = index.data;
    file->extent = index.size / sizeof *records;
    if (status != PSKV_OK)
        return status;
    if (records)
        qsort(records, file->extent, sizeof *records, compare_offsets);
    return records && records[0].offset == 0 ? PSKV_OK : stale_index(file, 0, error);
}

static uint64_t listed_offset(const pskv_data_file *file, uint64_t number)
{
    return number < file->extent ? ((const listed *)file->layout)[number].offset
                                 : file->stored.size;
}

static bool at_record(const pskv_source *source)
{
    return pskv_source_available(source) >= PART_HEADER_BYTES &&
           pskv_recordio_recognise(source->at, sizeof MAGIC) &&
           word_at(source->at + 4) >> 29 <= FIRST;
}

static pskv_status start(pskv_scan *scan, pskv_error *error)
{
    pskv_source *source = &scan->source;
    pskv_range *range = &scan->range;
    if (scan->dataset->counted) {
        source->horizon = listed_offset(scan->file, range->end);
        return pskv_source_seek(source, listed_offset(scan->file, range->begin), error);
    }
    range->begin = (range->begin + 3) / 4 * 4;
    pskv_status status = pskv_source_seek(source, range->begin, error);
    for (; status == PSKV_OK && range->begin && range->begin < range->end; range->begin += 4) {
        status = pskv_source_need(source, PART_HEADER_BYTES, error);
        if (at_record(source))
            break;
        source->at += PSKV_MIN(pskv_source_available(source), 4);
    }
    return status;
}

static pskv_status damaged(const pskv_scan *scan, uint64_t offset, const char *cause,
                           pskv_error *error)
{
    pskv_fail(error, PSKV_ERR_DATA, "%s", cause);
    return pskv_dataset_blame(scan->dataset, scan->file, offset, PSKV_ERR_DATA, error);
}

/* Also reads the next part's header, if there is one. */
static pskv_status read_part(pskv_scan *scan, bool first, uint32_t *flag, pskv_text_span *part,
                             pskv_error *error)
{
    pskv_source *source = &scan->source;
    uint64_t offset = pskv_source_offset(source);
    if (pskv_source_available(source) < PART_HEADER_BYTES)
        return damaged(scan, offset, "the file ends within a record", error);
    if (!pskv_recordio_recognise(source->at, sizeof MAGIC))
        return damaged(scan, offset, "expected RecordIO's magic number", error);
    uint32_t word = word_at(source->at + 4), size = word & ((1u << 29) - 1);
    *flag = word >> 29;
    if (*flag > LAST || (*flag <= FIRST) != first)
        return damaged(scan, offset, "the parts of a record are out of order", error);
    size_t stored = PART_HEADER_BYTES + (size + 3) / 4 * 4;
    bool fits = pskv_source_is_encoded(source) || offset + stored <= scan->file->stored.size;
    pskv_status status =
        fits ? pskv_source_need(source, stored + PART_HEADER_BYTES, error) : PSKV_OK;
    if (status != PSKV_OK)
        return status;
    if (pskv_source_available(source) < stored)
        return damaged(scan, offset, "the record runs past the end of the file", error);
    *part = (pskv_text_span){source->at + PART_HEADER_BYTES, size};
    source->at += stored;
    /* A wrong length that happens to end on a later record would swallow those between. */
    for (const char *at = part->text; (at = memmem(at, (size_t)(source->at - at), MAGIC, 4)); at++)
        if ((at - part->text) % 4 == 0)
            return damaged(scan, offset, "the record's length runs into the next record", error);
    return PSKV_OK;
}

static pskv_status read_record(pskv_scan *scan, pskv_text_span *record, pskv_error *error)
{
    uint64_t offset = pskv_source_offset(&scan->source);
    uint32_t flag = WHOLE;
    pskv_status status = read_part(scan, true, &flag, record, error);
    if (status != PSKV_OK || flag == WHOLE)
        return status;
    pskv_byte_vector *joined = &scan->joined;
    joined->size = 0;
    while ((status = pskv_byte_vector_add(joined, record->text, record->size, error)) == PSKV_OK &&
           flag != LAST) {
        if (joined->size > PSKV_MAX_RECORD_BYTES)
            return damaged(scan, offset, "the record is longer than RecordIO allows", error);
        status = pskv_byte_vector_add(joined, MAGIC, sizeof MAGIC, error);
        if (status != PSKV_OK || (status = read_part(scan, false, &flag, record, error)) != PSKV_OK)
            break;
    }
    *record = (pskv_text_span){joined->data, joined->size};
    return status;
}

static pskv_status next(pskv_scan *scan, pskv_record_entry *entry, const char **data,
                        pskv_error *error)
{
    pskv_source *source = &scan->source;
    if (scan->range.begin >= scan->range.end)
        return PSKV_OK;
    pskv_status status = pskv_source_need(source, PART_HEADER_BYTES, error);
    if (status != PSKV_OK || !pskv_source_available(source))
        return status;
    entry->offset = pskv_source_offset(source);
    pskv_text_span record = {0};
    if ((status = read_record(scan, &record, error)) != PSKV_OK)
        return status;
    /* A reader that starts after this record searches for the next, and would skip damage here. */
    uint64_t after = pskv_source_offset(source);
    if (pskv_source_available(source) && !at_record(source))
        return damaged(scan, after,
                       "expected a record's magic number and length: the file is damaged here, or "
                       "in the length of the record before",
                       error);
    if (!scan->dataset->counted) {
        scan->range.begin = after;
    } else {
        entry->key = ((const listed *)scan->file->layout)[scan->range.begin++].key;
        if (after != listed_offset(scan->file, scan->range.begin))
            return stale_index(scan->file, after, error);
    }
    entry->size = (uint32_t)record.size;
    *data = record.text;
    return PSKV_OK;
}

/* MXNet's header: a count of labels that follow it, a label for when that is 0, and two ids. */
static pskv_status parse(const pskv_dataset *dataset, const pskv_record_entry *entry,
                         const char *data, pskv_rows *rows, pskv_error *error)
{
    (void)dataset;
    uint64_t extra = entry->size >= LABEL_HEADER_BYTES ? word_at(data) : 0;
    uint64_t skipped = LABEL_HEADER_BYTES + 4 * extra, num_labels = PSKV_MAX(extra, 1);
    if (skipped > entry->size)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "the record, of %u bytes, does not begin with MXNet's header of labels: "
                         "read it unparsed",
                         entry->size);
    if (rows->count && num_labels != rows->num_labels)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "the record has %" PRIu64 " labels, but the one before has %" PRIu64
                         ": read them one to a batch",
                         num_labels, rows->num_labels);
    rows->num_labels = num_labels;
    uint64_t id = word_at(data + 8) | (uint64_t)word_at(data + 12) << 32;
    pskv_status status = pskv_byte_vector_add(&rows->ids, &id, sizeof id, error);
    for (uint64_t i = 0; i < num_labels && status == PSKV_OK; i++) {
        uint32_t bits = word_at(data + (extra ? LABEL_HEADER_BYTES + 4 * i : 4));
        status = pskv_byte_vector_add(&rows->labels, &bits, sizeof bits, error);
    }
    if (status != PSKV_OK)
        return status;
    return pskv_rows_add_bytes(rows, data + skipped, entry->size - skipped, error);
}

const pskv_file_format pskv_format_recordio = {
    .id = PSKV_FORMAT_RECORDIO,
    .name = "RecordIO",
    .inspect = inspect,
    .start = start,
    .next = next,
    .parse = parse,
    .free_layout = free,
};
