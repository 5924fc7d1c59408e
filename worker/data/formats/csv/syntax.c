#include "worker/data/formats/csv/syntax.h"

#include <math.h>

#include "common/base/memory.h"
#include "worker/data/io/number.h"

static bool is_delimiter(const pskv_csv_dialect *dialect, const char *at, const char *end)
{
    if (*at != dialect->delimiter)
        return dialect->delimiter == ' ' && *at == '\t';
    size_t more = dialect->rest_size;
    return !more || ((size_t)(end - at) > more && memcmp(at + 1, dialect->rest, more) == 0);
}

static const char *skip_padding(const pskv_csv_dialect *dialect, const char *at, const char *end)
{
    while (at < end && pskv_is_blank(*at) && (*at == ' ' || dialect->delimiter != '\t'))
        at++;
    return at;
}

static inline const char *find_delimiter(const pskv_csv_dialect *dialect, const char *at,
                                         const char *end)
{
    if (dialect->delimiter != ' ' && dialect->rest_size == 0) {
        at = memchr(at, dialect->delimiter, (size_t)(end - at));
        return at ? at : end;
    }
    while (at < end && !is_delimiter(dialect, at, end))
        at++;
    return at;
}

/* `at` is within quotes. NULL if they do not close. */
static const char *find_closing_quote(const char *at, const char *end)
{
    while ((at = memchr(at, '"', (size_t)(end - at))) && at + 1 < end && at[1] == '"')
        at += 2;
    return at;
}

pskv_text_span pskv_csv_next_field(const pskv_csv_dialect *dialect, pskv_csv_fields *fields)
{
    const char *end = fields->end, *at = skip_padding(dialect, fields->at, end), *stop, *next;
    fields->quoted = dialect->quotes && at < end && *at == '"';
    if (!fields->quoted) {
        stop = next = find_delimiter(dialect, at, end);
    } else if ((stop = find_closing_quote(++at, end))) {
        next = find_delimiter(dialect, stop + 1, end);
        fields->malformed |= skip_padding(dialect, stop + 1, next) != next;
    } else {
        stop = next = end;
        fields->malformed = true;
    }
    fields->at = next < end ? next + 1 + dialect->rest_size : NULL;
    pskv_text_span field = {at, (size_t)(stop - at)};
    bool padded = field.size && (pskv_is_blank(*at) || pskv_is_blank(stop[-1]));
    return padded ? pskv_text_span_trim(field) : field;
}

size_t pskv_csv_unquote(pskv_text_span field, bool quoted, char *to)
{
    size_t size = 0;
    for (size_t i = 0; i < field.size; i += 1 + (quoted && field.text[i] == '"'))
        to[size++] = field.text[i];
    return size;
}

bool pskv_csv_ends_in_quotes(const pskv_csv_dialect *dialect, pskv_text_span line, bool in_quotes)
{
    const char *at = line.text, *end = at + line.size;
    if (!dialect->quotes || !memchr(at, '"', line.size))
        return in_quotes;
    for (;; at += 1 + dialect->rest_size, in_quotes = false) {
        if (!in_quotes) {
            at = skip_padding(dialect, at, end);
            in_quotes = at < end && *at == '"';
            at += in_quotes;
        }
        if (in_quotes && !(at = find_closing_quote(at, end)))
            return true;
        if ((at = find_delimiter(dialect, at, end)) == end)
            return false;
    }
}

bool pskv_csv_is_empty(const pskv_csv_dialect *dialect, pskv_text_span line)
{
    pskv_csv_fields fields = pskv_csv_split(line);
    while (fields.at)
        if (pskv_csv_next_field(dialect, &fields).size || fields.malformed)
            return false;
    return true;
}

bool pskv_csv_is_comment(const pskv_csv_dialect *dialect, pskv_text_span line)
{
    const char *end = line.text + line.size, *at = skip_padding(dialect, line.text, end);
    if (!dialect->comments || at == end || *at++ != '#')
        return false;
    if (at == end || *at == ' ' || *at == '#' || dialect->width == 1)
        return true;
    pskv_csv_fields fields = {.at = at, .end = end};
    float value;
    if (pskv_csv_read_value(dialect, pskv_csv_next_field(dialect, &fields), &value) ==
            PSKV_CSV_NUMBER &&
        dialect->starts_numeric)
        return true; /* a row that was commented out */
    size_t count = 1, used = 1;
    for (; fields.at; count++)
        used = pskv_csv_next_field(dialect, &fields).size ? count + 1 : used;
    return dialect->width && (count < dialect->width || used > dialect->width);
}

bool pskv_csv_could_be_thousands(pskv_text_span field)
{
    size_t sign = *field.text == '-' || *field.text == '+', size = field.size - sign;
    const char *text = field.text + sign;
    uint64_t ignored;
    return size >= 5 && size <= 7 && (text[size - 4] == ',' || text[size - 4] == '.') &&
           text[0] != '0' &&
           pskv_number_scan_whole(text + size - 3, text + size, &ignored) == text + size;
}

pskv_csv_value pskv_csv_read_word(pskv_text_span field, float *value)
{
    static const char *const missing[] = {"",     "na",   "n/a", "nan",  "-nan", "null",
                                          "none", "<na>", "?",   "#n/a", "\\n"};
    static const char *const infinite[] = {"inf", "+inf", "-inf", "infinity", "-infinity"};
    *value = pskv_text_span_is(field, "true") ? 1 : pskv_text_span_is(field, "false") ? 0 : NAN;
    if (!isnan(*value))
        return PSKV_CSV_NUMBER;
    for (size_t i = 0; i < PSKV_COUNT(missing); i++)
        if (pskv_text_span_is(field, missing[i]))
            return PSKV_CSV_MISSING;
    for (size_t i = 0; i < PSKV_COUNT(infinite); i++)
        if (pskv_text_span_is(field, infinite[i])) {
            *value = *field.text == '-' ? -INFINITY : INFINITY;
            return PSKV_CSV_INFINITE;
        }
    return PSKV_CSV_TEXT;
}

static pskv_csv_value read_plain(const pskv_csv_dialect *dialect, pskv_text_span field,
                                 float *value)
{
    const char *end = field.text + field.size;
    char mark = dialect->decimal == ',' ? ',' : '.';
    if (pskv_number_scan(field.text, end, mark, value) != end) {
        if (pskv_number_scan(field.text, end, mark == ',' ? '.' : ',', value) != end)
            return pskv_csv_read_word(field, value);
        if (dialect->decimal)
            return PSKV_CSV_OTHER_MARK;
        /* Semicolons are what spreadsheets write where the comma is the decimal mark. */
        if (dialect->delimiter != ';' && pskv_csv_could_be_thousands(field))
            return PSKV_CSV_UNCLEAR;
    }
    return isfinite(*value) ? PSKV_CSV_NUMBER : PSKV_CSV_TOO_LARGE;
}

pskv_csv_value pskv_csv_read_value(const pskv_csv_dialect *dialect, pskv_text_span field,
                                   float *value)
{
    /* The typographic minus sign, as in tables copied from a page. */
    if (field.size < 4 || memcmp(field.text, "\xe2\x88\x92", 3) != 0 || field.text[3] < '0' ||
        field.text[3] > '9')
        return read_plain(dialect, field, value);
    pskv_csv_value kind =
        read_plain(dialect, (pskv_text_span){field.text + 3, field.size - 3}, value);
    *value = -*value;
    return kind;
}
