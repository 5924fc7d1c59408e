/* Lines of text, on which the text formats build. A line ends at LF, CR or the end of the file,
 * and belongs to the range in which it starts. */
#pragma once

#include "common/base/text.h"
#include "worker/data/format.h"

/* Borrowed, and not terminated. */
typedef struct pskv_span {
    const char *text;
    size_t size;
} pskv_span;

static inline bool pskv_is_blank(char c)
{
    return c == ' ' || c == '\t';
}

pskv_span pskv_span_trim(pskv_span span);
/* Whether it is `word`, which is in lower case, in any letter case. */
bool pskv_span_is(pskv_span span, const char *word);
/* Judges only as much as pskv_span_quote shows. */
bool pskv_span_is_utf8(pskv_span span);
/* Its beginning, for a message. */
pskv_phrase pskv_span_quote(pskv_span span);

/* Sets `*size` to where the first line end after that many bytes from `source->at` lies. */
pskv_status pskv_line_measure(pskv_source *source, size_t *size, pskv_error *error);
/* Consumes a measured line and its line end. The bytes stay where they are. */
void pskv_line_consume(pskv_source *source, size_t size);
/* Counted from 1; 0 if the file cannot be read that far. */
uint64_t pskv_line_number(const pskv_stored *stored, uint64_t offset);

/* The parts of a pskv_file_format that text formats share. Inspection passes over the byte order
 * mark and `skip_lines`; `next` gives lines that are not blank. */
pskv_status pskv_lines_inspect(pskv_dataset *dataset, pskv_file *file, pskv_source *source,
                               pskv_error *error);
pskv_status pskv_lines_start(pskv_scan *scan, pskv_error *error);
pskv_status pskv_lines_next(pskv_scan *scan, pskv_entry *entry, const char **data,
                            pskv_error *error);
