/* What the top of a CSV file shows: its dialect, any title and header, and what each column is
 * for. Where the evidence is even, this asks the user rather than guess. */
#pragma once

#include "worker/data/formats/csv/kinds.h"

/* A column's role: its place among the features, or one of these. */
enum {
    PSKV_CSV_UNUSED = -1,
    PSKV_CSV_LABEL = -2,
    PSKV_CSV_WEIGHT = -3,
    PSKV_CSV_FIRST_ID = -4 /* the other ids count down from it */
};

/* The layout owns all its pointers. */
typedef struct pskv_csv_layout {
    pskv_csv_dialect dialect;
    bool ends_in_words;                 /* only the last column holds words */
    char *header;                       /* NULL if there is none */
    char **names;                       /* by column; NULL without a header */
    int32_t *roles;                     /* by column */
    size_t row_fields;                  /* of a row at the top, with any empty ones at its end */
    pskv_csv_column_summary *summaries; /* by column, while the file is being inspected */
    /* In the first file only, by feature; see pskv_reader_info. Names are borrowed from `names`. */
    const char **features;
    uint32_t *column_numbers;
    uint8_t *numeric;
    bool *kind_unknown; /* see kinds.h */
} pskv_csv_layout;

/* Sets the file's layout, data_start and sequential; or its extent to 0, if it has no rows. */
pskv_status pskv_csv_find_layout(pskv_dataset *dataset, pskv_data_file *file, pskv_source *source,
                                 pskv_error *error);

/* Sets `roles`: from the options for the dataset's first file, and to match it for the others. */
pskv_status pskv_csv_assign_roles(pskv_dataset *dataset, pskv_data_file *file, pskv_error *error);

/* The error for a file with a header, whose columns must be those of `model`, which has none. The
 * caller adds the file's name. */
pskv_status pskv_csv_refuse_header(const char *model, pskv_error *error);

/* Fails unless the rows of every file have the first file's delimiter and order of columns. */
pskv_status pskv_csv_check_alike(const pskv_dataset *dataset, pskv_error *error);

/* Whether a column of this name is the label by default. */
bool pskv_csv_is_label_name(pskv_text_span name);
/* If the file seems to have one column, adds to the message that the delimiter may be wrong. */
void pskv_csv_doubt_delimiter(const pskv_dataset *dataset, size_t width, pskv_error *error);
/* Puts the column's name, or its number, before the message. */
void pskv_csv_blame_column(const pskv_csv_layout *layout, size_t column, pskv_error *error);
