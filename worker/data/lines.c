#include "worker/data/lines.h"

#include <inttypes.h>

#include "common/base/error.h"
#include "common/base/memory.h"

#define QUOTED_BYTES ((size_t)60)

pskv_span pskv_span_trim(pskv_span span)
{
    while (span.size && pskv_is_blank(span.text[span.size - 1]))
        span.size--;
    for (; span.size && pskv_is_blank(*span.text); span.size--)
        span.text++;
    return span;
}

bool pskv_span_is(pskv_span span, const char *word)
{
    size_t i = 0;
    for (; i < span.size && word[i]; i++) {
        int c = (unsigned char)span.text[i];
        if ((c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c) != word[i])
            return false;
    }
    return i == span.size && !word[i];
}

bool pskv_span_is_utf8(pskv_span span)
{
    char text[QUOTED_BYTES + 1] = "";
    memcpy(text, span.text, PSKV_MIN(span.size, QUOTED_BYTES));
    pskv_text_copy(text, QUOTED_BYTES, text); /* so that no character is cut in half */
    return pskv_text_is_utf8(text);
}

pskv_phrase pskv_span_quote(pskv_span span)
{
    char text[80];
    size_t length = 0, i = 0;
    for (; i < span.size && length < QUOTED_BYTES; i++) {
        const char *shown = span.text[i] ? &span.text[i] : "<NUL>";
        size_t size = span.text[i] ? 1 : strlen(shown);
        memcpy(text + length, shown, size);
        length += size;
    }
    text[length] = '\0';
    pskv_text_append(text, sizeof text, "%s", i < span.size ? "..." : "");
    return pskv_quote(text);
}

/* In short stretches, or a file with only one kind of line end would be searched to the end of the
 * buffer for the other kind, for every line. */
static const char *find_line_end(const char *at, const char *end)
{
    while (at < end) {
        size_t stretch = PSKV_MIN((size_t)(end - at), 1024);
        const char *feed = memchr(at, '\n', stretch);
        const char *carriage = memchr(at, '\r', feed ? (size_t)(feed - at) : stretch);
        if (carriage || feed)
            return carriage ? carriage : feed;
        at += stretch;
    }
    return end;
}

pskv_status pskv_line_measure(pskv_source *source, size_t *size, pskv_error *error)
{
    for (;;) {
        const char *found = find_line_end(source->at + *size, source->end);
        *size = (size_t)(found - source->at);
        if (*size > PSKV_MAX_RECORD_BYTES)
            return pskv_fail(error, PSKV_ERR_DATA,
                             "%s: offset %" PRIu64 ": a record is longer than %s",
                             source->stored->path, pskv_source_offset(source),
                             pskv_phrase_bytes(PSKV_MAX_RECORD_BYTES).text);
        if (found < source->end || source->ended)
            return PSKV_OK;
        pskv_status status = pskv_source_need(source, *size + 1, error);
        if (status != PSKV_OK)
            return status;
    }
}

void pskv_line_consume(pskv_source *source, size_t size)
{
    source->at += size;
    if (source->end - source->at >= 2 && source->at[0] == '\r' && source->at[1] == '\n')
        source->at++;
    if (source->at < source->end)
        source->at++;
}

uint64_t pskv_line_number(const pskv_stored *stored, uint64_t offset)
{
    pskv_source source = {0};
    pskv_status status = pskv_source_open(&source, stored, NULL);
    uint64_t line = 1;
    for (char previous = 0; status == PSKV_OK && offset && !source.ended;) {
        status = pskv_source_need(&source, 1, NULL);
        for (; source.at < source.end && offset; offset--, previous = *source.at++)
            line += *source.at == '\r' || (*source.at == '\n' && previous != '\r');
    }
    pskv_source_close(&source);
    return offset ? 0 : line;
}

pskv_status pskv_lines_inspect(pskv_dataset *dataset, pskv_file *file, pskv_source *source,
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
        source->at = find_line_end(source->at, source->end);
        if (source->at < source->end || source->ended) {
            pskv_line_consume(source, 0);
            break;
        }
    }
    scan->range.begin = pskv_source_offset(source);
    return status;
}

pskv_status pskv_lines_next(pskv_scan *scan, pskv_entry *entry, const char **data,
                            pskv_error *error)
{
    pskv_source *source = &scan->source;
    while (scan->range.begin < scan->range.end) {
        size_t size = 0;
        pskv_status status = pskv_line_measure(source, &size, error);
        if (status != PSKV_OK || !pskv_source_available(source))
            return status;
        pskv_span line = {source->at, size};
        entry->offset = scan->range.begin;
        pskv_line_consume(source, size);
        scan->range.begin = pskv_source_offset(source);
        if (pskv_span_trim(line).size) {
            entry->size = (uint32_t)size;
            *data = line.text;
            break;
        }
    }
    return PSKV_OK;
}

static pskv_status parse(const pskv_dataset *dataset, const pskv_entry *entry, const char *data,
                         pskv_rows *rows, pskv_error *error)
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
