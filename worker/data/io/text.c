#include "worker/data/io/text.h"

#include <inttypes.h>

#include "common/base/error.h"
#include "common/base/memory.h"

#define QUOTED_BYTES ((size_t)60)

pskv_text_span pskv_text_span_trim(pskv_text_span span)
{
    while (span.size && pskv_is_blank(span.text[span.size - 1]))
        span.size--;
    for (; span.size && pskv_is_blank(*span.text); span.size--)
        span.text++;
    return span;
}

bool pskv_text_span_is(pskv_text_span span, const char *word)
{
    size_t i = 0;
    for (; i < span.size && word[i]; i++) {
        int c = (unsigned char)span.text[i];
        if ((c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c) != word[i])
            return false;
    }
    return i == span.size && !word[i];
}

bool pskv_text_span_is_utf8(pskv_text_span span)
{
    char text[QUOTED_BYTES + 1] = "";
    memcpy(text, span.text, PSKV_MIN(span.size, QUOTED_BYTES));
    pskv_text_copy(text, QUOTED_BYTES, text); /* so that no character is cut in half */
    return pskv_text_is_utf8(text);
}

pskv_phrase pskv_text_span_quote(pskv_text_span span)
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

/* Searches in short stretches, or a file with only one kind of line end would be searched to the
 * end of the buffer for the other kind, for every line. */
const char *pskv_line_find_end(const pskv_source *source, const char *at)
{
    const char *end = source->end;
    if (at < end && source->lacks_carriage) {
        const char *feed = memchr(at, '\n', (size_t)(end - at));
        return feed ? feed : end;
    }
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
        const char *found = pskv_line_find_end(source, source->at + *size);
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
