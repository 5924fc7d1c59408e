/* Which hashed columns hold numbers, and which categories. A column is numeric if it mostly holds
 * numbers and some have a fraction; whole numbers are often ids. Opening a file shows only its
 * first rows, so a column that is whole or empty there is of unknown kind: it is read as
 * categories, and a later fraction is an error, unless the caller collects evidence in order to
 * decide. */
#pragma once

#include "worker/data/formats/csv/sample.h"

/* What the first rows of a column show. */
typedef struct pskv_csv_column_summary {
    bool has_fractions, has_words;
    pskv_text_span formatted; /* a number such as $9.50, in the sampled text; usually empty */
} pskv_csv_column_summary;

/* Looks at the rows from `first_row` on. `by_column` starts from zeroes. */
void pskv_csv_summarise_columns(const pskv_csv_sample *sample, size_t first_row,
                                pskv_csv_column_summary *by_column);

/* Counts of fields, as doubles so that workers can add up theirs. */
typedef struct pskv_csv_evidence {
    double numbers, fractions, words;
} pskv_csv_evidence;

void pskv_csv_evidence_add(pskv_csv_evidence *evidence, const pskv_csv_dialect *dialect,
                           pskv_text_span field);
bool pskv_csv_evidence_is_numeric(const pskv_csv_evidence *evidence);

/* Fixes the kind of every feature, as a list of numeric columns would have. */
void pskv_csv_set_kinds(pskv_dataset *dataset, const uint8_t *numeric);
