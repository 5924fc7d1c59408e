#include "worker/data/formats/csv/sample.h"

#include <stdlib.h>

#include "common/base/memory.h"

/* Takes a row or a comment from text in memory. Quotes that never close take the rest. */
static pskv_text_span take_row(pskv_source *view, const pskv_csv_dialect *dialect,
                               bool *spans_lines)
{
    size_t size = 0;
    pskv_line_measure(view, &size, NULL);
    pskv_text_span line = {view->at, size};
    bool open =
        !pskv_csv_is_comment(dialect, line) && pskv_csv_ends_in_quotes(dialect, line, false);
    *spans_lines |= open;
    while (open && size < pskv_source_available(view)) {
        size_t from = ++size;
        pskv_line_measure(view, &size, NULL);
        open =
            pskv_csv_ends_in_quotes(dialect, (pskv_text_span){view->at + from, size - from}, true);
    }
    pskv_line_consume(view, size);
    return (pskv_text_span){line.text, size};
}

static pskv_source view_of(pskv_text_span text)
{
    return (pskv_source){.at = text.text, .end = text.text + text.size, .ended = true};
}

bool pskv_csv_spans_lines(pskv_text_span text, const pskv_csv_dialect *dialect)
{
    pskv_source view = view_of(text);
    bool spans_lines = false;
    while (view.at < view.end && !spans_lines)
        take_row(&view, dialect, &spans_lines);
    return spans_lines;
}

static void count_fields(const pskv_csv_dialect *dialect, pskv_csv_row *row)
{
    for (pskv_csv_fields fields = pskv_csv_split(row->text);
         fields.at && row->used <= PSKV_CSV_MAX_COLUMNS;) {
        row->fields++;
        if (pskv_csv_next_field(dialect, &fields).size || fields.malformed) {
            row->filled++;
            row->used = row->fields;
        }
    }
}

size_t pskv_csv_widest_row(pskv_text_span text, const pskv_csv_dialect *dialect, size_t most)
{
    pskv_source view = view_of(text);
    size_t widest = 0;
    while (view.at < view.end && widest < most) {
        pskv_csv_row row = {.text = take_row(&view, dialect, &(bool){false})};
        if (!pskv_csv_is_comment(dialect, row.text))
            count_fields(dialect, &row);
        widest = row.used > most ? widest : PSKV_MAX(widest, row.used);
    }
    return widest;
}

static void split_rows(pskv_text_span text, pskv_csv_sample *sample)
{
    const pskv_csv_dialect *dialect = &sample->dialect;
    pskv_source view = view_of(text);
    bool gap = false, spans_lines = false;
    for (sample->count = 0; view.at < view.end && sample->count < PSKV_CSV_SAMPLE_ROWS;) {
        pskv_csv_row row = {.text = take_row(&view, dialect, &spans_lines), .after_gap = gap};
        if (pskv_csv_is_comment(dialect, row.text))
            continue;
        count_fields(dialect, &row);
        gap = row.filled == 0;
        if (!gap)
            sample->rows[sample->count++] = row;
    }
}

/* Sets the width from the most common number of fields above one, and returns how many rows have
 * that number. In a tie the later row wins, as titles come first. */
static size_t vote_on_width(pskv_csv_sample *sample)
{
    size_t best_votes = 0, best_fields = 0;
    for (size_t i = 0; i < sample->count; i++) {
        size_t votes = 0, fields = sample->rows[i].fields;
        for (size_t j = 0; j < sample->count && fields > 1 && fields != best_fields; j++)
            votes += sample->rows[j].fields == fields;
        if (votes && votes >= best_votes) {
            best_votes = votes;
            best_fields = fields;
        }
    }
    sample->dialect.width = 1;
    for (size_t i = 0; i < sample->count; i++)
        if (sample->rows[i].fields == best_fields)
            sample->dialect.width = PSKV_MAX(sample->dialect.width, sample->rows[i].used);
    return best_votes;
}

static bool is_numeric(const pskv_csv_dialect *dialect, pskv_text_span field, bool *missing)
{
    float value;
    pskv_csv_value kind = pskv_csv_read_value(dialect, field, &value);
    *missing = kind == PSKV_CSV_MISSING;
    return kind != PSKV_CSV_TEXT && !*missing;
}

/* Blanks also separate words, so they delimit only a table of numbers. */
static bool ends_with_numbers(const pskv_csv_sample *sample)
{
    bool missing;
    pskv_csv_fields fields = pskv_csv_split(sample->rows[sample->count - 1].text);
    while (fields.at)
        if (!is_numeric(&sample->dialect, pskv_csv_next_field(&sample->dialect, &fields),
                        &missing) &&
            !missing)
            return false;
    return true;
}

/* The comma is tried after the others, because a decimal comma in every row looks like one. */
static char choose_delimiter(pskv_text_span text, pskv_csv_sample *sample)
{
    char best = ',';
    size_t best_votes = 0;
    for (const char *candidate = "\t;|, "; *candidate; candidate++) {
        sample->dialect.delimiter = *candidate;
        sample->dialect.width = 0;
        split_rows(text, sample);
        size_t votes = vote_on_width(sample);
        if (votes > best_votes &&
            (*candidate != ' ' || (!best_votes && ends_with_numbers(sample)))) {
            best = *candidate;
            best_votes = votes;
        }
    }
    return best;
}

/* Judges by the later half of the rows, which is clear of any title and header. */
static void find_numeric_columns(pskv_csv_sample *sample)
{
    pskv_csv_dialect *dialect = &sample->dialect;
    int *balance = pskv_memory_new(dialect->width, sizeof *balance);
    for (size_t i = sample->count / 2; i < sample->count; i++) {
        pskv_csv_fields fields = pskv_csv_split(sample->rows[i].text);
        for (size_t column = 0; column < dialect->width && fields.at; column++) {
            bool missing;
            /* A number outweighs a word, so that one name does not tie with one value. */
            if (is_numeric(dialect, pskv_csv_next_field(dialect, &fields), &missing))
                balance[column] += 2;
            else
                balance[column] -= !missing;
        }
    }
    sample->numeric = pskv_memory_new(dialect->width, sizeof(bool));
    for (size_t column = 0; column < dialect->width; column++)
        sample->any_numeric |= sample->numeric[column] = balance[column] > 0;
    dialect->starts_numeric = sample->numeric[0];
    free(balance);
}

/* Chooses the mark that more numbers have, if any has one. */
static void choose_decimal_mark(pskv_csv_sample *sample)
{
    pskv_csv_dialect *dialect = &sample->dialect;
    size_t commas = 0, points = 0, like_thousands = 0;
    bool *has_whole = pskv_memory_new(dialect->width, sizeof(bool));
    pskv_text_span *marked = pskv_memory_new(dialect->width, sizeof *marked);
    for (size_t i = 0; i < sample->count; i++) {
        pskv_csv_fields fields = pskv_csv_split(sample->rows[i].text);
        for (size_t column = 0; column < dialect->width && fields.at; column++) {
            float value;
            pskv_text_span field = pskv_csv_next_field(dialect, &fields);
            if (!sample->numeric[column] ||
                pskv_csv_read_value(dialect, field, &value) != PSKV_CSV_NUMBER)
                continue;
            bool comma = memchr(field.text, ',', field.size),
                 point = memchr(field.text, '.', field.size);
            commas += comma;
            points += point;
            like_thousands += pskv_csv_could_be_thousands(field);
            has_whole[column] |= !comma && !point;
            marked[column] = comma || point ? field : marked[column];
        }
    }
    dialect->decimal = commas > points ? ',' : points ? '.' : '\0';
    /* With semicolons, a column of 512 and 2.089 may well hold whole numbers. */
    bool doubtful = dialect->delimiter == ';' && like_thousands == commas + points;
    for (size_t column = 0; doubtful && column < dialect->width; column++)
        if (has_whole[column] && marked[column].size)
            sample->doubtful_number = marked[column];
    free(marked);
    free(has_whole);
}

bool pskv_csv_sample_take(pskv_text_span text, const pskv_csv_dialect *given,
                          pskv_csv_sample *sample)
{
    pskv_csv_dialect *dialect = &sample->dialect;
    *dialect = *given;
    if (!given->delimiter)
        dialect->delimiter = choose_delimiter(text, sample);
    dialect->width = 0;
    split_rows(text, sample);
    for (size_t i = 0; i < sample->count; i++)
        if (sample->rows[i].used > PSKV_CSV_MAX_COLUMNS)
            return false;
    /* A single column may still have a comma in its title. */
    if (vote_on_width(sample) * 4 < sample->count && sample->rows[sample->count - 1].fields == 1)
        dialect->width = 1;
    find_numeric_columns(sample);
    split_rows(text, sample); /* again, now that comments can be told from rows */
    if (!given->decimal)
        choose_decimal_mark(sample);
    return true;
}
