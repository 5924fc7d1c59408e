/* The syntax of delimited text: where rows and fields end, and what a field holds. */
#pragma once

#include "worker/data/formats/lines.h"

#define PSKV_CSV_MAX_DELIMITER_BYTES 8

typedef struct pskv_csv_dialect {
    char delimiter; /* its first byte; a space stands for any run of blanks */
    char rest[PSKV_CSV_MAX_DELIMITER_BYTES]; /* the delimiter's other bytes */
    uint8_t rest_size;
    char decimal; /* '.', ',', or 0 while nothing has shown which */
    bool quotes, comments;
    size_t width;        /* fields in a row, not counting empty ones after them */
    bool starts_numeric; /* the first column holds numbers */
} pskv_csv_dialect;

typedef struct pskv_csv_fields {
    const char *at, *end; /* `at` is NULL after the last field */
    bool quoted;          /* the last field given was in quotes, and may hold doubled ones */
    bool malformed;       /* a field had text after its closing quote, or no such quote */
} pskv_csv_fields;

static inline pskv_csv_fields pskv_csv_split(pskv_text_span row)
{
    return (pskv_csv_fields){.at = row.text, .end = row.text + row.size};
}

/* The next field, without its quotes and the blanks around it. Call only while `fields->at` is
 * set. */
pskv_text_span pskv_csv_next_field(const pskv_csv_dialect *dialect, pskv_csv_fields *fields);
/* Writes at most `field.size` bytes, with doubled quotes undone, and returns how many. */
size_t pskv_csv_unquote(pskv_text_span field, bool quoted, char *to);

/* Whether a line, which may begin within quotes, ends within them. */
bool pskv_csv_ends_in_quotes(const pskv_csv_dialect *dialect, pskv_text_span line, bool in_quotes);

/* Whether a line has nothing but blanks, delimiters and empty quotes. */
bool pskv_csv_is_empty(const pskv_csv_dialect *dialect, pskv_text_span line);
/* "# text" is always a comment. "#text" is not if it has the shape of a row, as "#N/A,1" or
 * "#ff0000,2". */
bool pskv_csv_is_comment(const pskv_csv_dialect *dialect, pskv_text_span line);

/* Whether a number is one to three digits, not 0, then a comma or a point and exactly three
 * more. */
bool pskv_csv_could_be_thousands(pskv_text_span field);

typedef enum pskv_csv_value {
    PSKV_CSV_NUMBER,
    PSKV_CSV_MISSING,  /* the value is NaN */
    PSKV_CSV_INFINITE, /* spelt as inf or infinity */
    PSKV_CSV_TEXT,
    PSKV_CSV_TOO_LARGE,
    PSKV_CSV_OTHER_MARK, /* a number, but not with the file's decimal mark */
    PSKV_CSV_UNCLEAR     /* such as 1,234, where the decimal mark is not known */
} pskv_csv_value;

/* Reads a field that is not a number in digits. The words true and false count as numbers. */
pskv_csv_value pskv_csv_read_word(pskv_text_span field, float *value);
pskv_csv_value pskv_csv_read_value(const pskv_csv_dialect *dialect, pskv_text_span field,
                                   float *value);
