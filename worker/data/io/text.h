/* Spans of text, and the lines of a source. A line ends at LF, CR or the end of the file. */
#pragma once

#include "common/base/text.h"
#include "worker/data/io/source.h"

/* Text that is borrowed, and not terminated. */
typedef struct pskv_text_span {
    const char *text;
    size_t size;
} pskv_text_span;

static inline bool pskv_is_blank(char c)
{
    return c == ' ' || c == '\t';
}

pskv_text_span pskv_text_span_trim(pskv_text_span span);
/* Whether the span equals the lower-case `word`, ignoring letter case. */
bool pskv_text_span_is(pskv_text_span span, const char *word);
/* Judges only as much as pskv_text_span_quote shows. */
bool pskv_text_span_is_utf8(pskv_text_span span);
/* Quotes the span's beginning, for a message. */
pskv_phrase pskv_text_span_quote(pskv_text_span span);

/* The first LF or CR from `at` on, or the source's `end` if there is none. */
const char *pskv_line_find_end(const pskv_source *source, const char *at);

/* Sets `*size` to where the first line end after that many bytes from `source->at` lies. */
pskv_status pskv_line_measure(pskv_source *source, size_t *size, pskv_error *error);
/* Consumes a measured line and its line end. The bytes stay where they are. */
void pskv_line_consume(pskv_source *source, size_t size);
/* The line that holds `offset`, counted from 1; 0 if the file cannot be read that far. */
uint64_t pskv_line_number(const pskv_stored *stored, uint64_t offset);
