#include "worker/data/formats/lines.h"

pskv_status pskv_lines_inspect(pskv_dataset *dataset, pskv_data_file *file, pskv_source *source,
                               pskv_error *error)
{
    pskv_status status = pskv_source_need(source, 3, error);
    if (pskv_source_available(source) >= 3 && memcmp(source->at, "\xef\xbb\xbf", 3) == 0)
        source->at += 3;
    for (uint64_t i = 0; i < dataset->options.skip_lines && status == PSKV_OK; i++) {
        size_t size = 0;
        status = pskv_line_measure(source, &size, error);
        if (status == PSKV_OK) /* with both bytes of a CRLF in view */
            status = pskv_source_need(source, size + 2, error);
        if (status != PSKV_OK || !pskv_source_available(source))
            break;
        pskv_line_consume(source, size);
    }
    file->data_start = pskv_source_offset(source);
    return status;
}

pskv_status pskv_lines_start(pskv_scan *scan, pskv_error *error)
{
    pskv_source *source = &scan->source;
    if (scan->range.begin <= scan->file->data_start) {
        scan->range.begin = scan->file->data_start;
        return pskv_source_seek(source, scan->range.begin, error);
    }
    pskv_status status = pskv_source_seek(source, scan->range.begin - 1, error);
    while (status == PSKV_OK && pskv_source_offset(source) < scan->range.end) {
        status = pskv_source_need(source, 1, error);
        source->at = pskv_line_find_end(source, source->at);
        if (source->at < source->end || source->ended) {
            pskv_line_consume(source, 0);
            break;
        }
    }
    scan->range.begin = pskv_source_offset(source);
    return status;
}

pskv_status pskv_lines_next(pskv_scan *scan, pskv_record_entry *entry, const char **data,
                            pskv_error *error)
{
    pskv_source *source = &scan->source;
    while (scan->range.begin < scan->range.end) {
        size_t size = 0;
        pskv_status status = pskv_line_measure(source, &size, error);
        if (status != PSKV_OK || !pskv_source_available(source))
            return status;
        pskv_text_span line = {source->at, size};
        entry->offset = scan->range.begin;
        pskv_line_consume(source, size);
        scan->range.begin = pskv_source_offset(source);
        if (pskv_text_span_trim(line).size) {
            entry->size = (uint32_t)size;
            *data = line.text;
            break;
        }
    }
    return PSKV_OK;
}

static pskv_status parse(const pskv_dataset *dataset, const pskv_record_entry *entry,
                         const char *data, pskv_rows *rows, pskv_error *error)
{
    (void)dataset;
    return pskv_rows_add_bytes(rows, data, entry->size, error);
}

const pskv_file_format pskv_format_lines = {
    .id = PSKV_FORMAT_LINES,
    .name = "plain text",
    .is_text = true,
    .inspect = pskv_lines_inspect,
    .start = pskv_lines_start,
    .next = pskv_lines_next,
    .parse = parse,
};
