/* The first rows of a CSV file, and the dialect that fits them best. */
#pragma once

#include "worker/data/formats/csv/syntax.h"

#define PSKV_CSV_SAMPLE_ROWS 200
#define PSKV_CSV_MAX_COLUMNS ((size_t)1 << 22)

typedef struct pskv_csv_row {
    pskv_text_span text;
    size_t fields, filled; /* all, and those that are not empty */
    size_t used;           /* up to the last that is not empty */
    bool after_gap;        /* an empty line comes before it */
} pskv_csv_row;

/* The rows point into the sampled text. The caller frees `numeric`. */
typedef struct pskv_csv_sample {
    pskv_csv_dialect dialect;
    pskv_csv_row rows[PSKV_CSV_SAMPLE_ROWS]; /* without empty lines and comments */
    size_t count;
    bool *numeric; /* by column: whether it mostly holds numbers */
    bool any_numeric;
    pskv_text_span doubtful_number; /* a number whose mark may stand for thousands; usually empty */
} pskv_csv_sample;

/* `given` holds what the user chose, and zeroes for the rest. `text` ends with a whole line.
 * `sample` starts from zeroes. False if a row has too many columns. */
bool pskv_csv_sample_take(pskv_text_span text, const pskv_csv_dialect *given,
                          pskv_csv_sample *sample);

/* The most fields that any row of `text` fills, up to `most`. */
size_t pskv_csv_widest_row(pskv_text_span text, const pskv_csv_dialect *dialect, size_t most);

/* Whether any row of `text` has a line break within quotes. */
bool pskv_csv_spans_lines(pskv_text_span text, const pskv_csv_dialect *dialect);
