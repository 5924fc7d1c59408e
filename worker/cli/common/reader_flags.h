/* The flags that say how files are read, shared by the commands that read datasets. */
#pragma once

#include "common/base/text.h"
#include "common/config/options.h"

typedef struct pskv_reader_flags {
    pskv_format format;
    pskv_header header;
    int decimal;
    int64_t skip_lines;
    bool no_quotes, no_comments, multiline;
    const char *delimiter, *label_column, *columns, *ignore_columns, *numeric_columns;
    /* Set by pskv_reader_flags_parse; `options` points into the lists, which the flags own. */
    pskv_reader_options options;
    char **column_list, **ignore_list, **numeric_list;
} pskv_reader_flags;

/* Parses a command's own flags, `table`, together with the reader's, and prints `usage` and all
 * flags for --help. `flags` lies within `values`; free it whether or not this succeeds. */
pskv_status pskv_reader_flags_parse(const pskv_option *table, const char *usage,
                                    pskv_arguments *arguments, void *values,
                                    pskv_reader_flags *flags, pskv_error *error);
void pskv_reader_flags_free(pskv_reader_flags *flags);

/* The words between commas, as a NULL-terminated list in one allocation that the caller frees. NULL
 * gives NULL. */
char **pskv_reader_flags_split(const char *text);

/* Opens and describes files of examples, whose numbers are measurements: they may be rounded, and
 * must be finite. Text of no known format, whatever it is called, is read as CSV. Frees any reader
 * in `*reader`; free the new one whether or not this succeeds. */
pskv_status pskv_reader_open_examples(const char *path, const pskv_reader_options *options,
                                      pskv_reader **reader, pskv_reader_info *info,
                                      pskv_error *error);
/* Fails for CSV in which no column is the label. */
pskv_status pskv_reader_require_label(const char *path, const pskv_reader_info *info,
                                      pskv_error *error);
/* Says on standard output which column of CSV is the label. */
void pskv_reader_label_print(const pskv_reader_info *info);

/* Shows a reader's notes on standard error. */
void pskv_reader_notes_print(const pskv_reader_info *info);
/* Names a CSV feature for a message: by its quoted name, or without a header by its column's
 * number. */
pskv_phrase pskv_reader_phrase_column(const pskv_reader_info *info, size_t feature);
