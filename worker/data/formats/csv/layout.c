#include "worker/data/formats/csv/layout.h"

#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "common/base/error.h"
#include "common/base/memory.h"

enum {
    SAMPLE_BYTES = 64 << 10,
    MAX_SAMPLE_BYTES = 64 << 20, /* for rows so long that SAMPLE_BYTES holds too few */
    MIN_SAMPLE_LINES = 16,
    SMALL_DATASET_BYTES =
        4 << 20 /* a dataset up to this size is searched whole for line breaks within quotes */
};

typedef enum verdict {
    DATA,
    HEADER,
    UNCLEAR
} verdict;

/* What a row holds. A run is numbers that count up by one, as columns named 0, 1, 2 do. */
typedef struct profile {
    size_t words, numbers, misplaced_words; /* a misplaced word is one in a column of numbers */
    bool has_label_name, has_fraction, is_run, first_is_empty;
    float first_number;
} profile;

typedef struct finding {
    pskv_dataset *dataset;
    pskv_data_file *file;
    pskv_source *source;
    pskv_csv_sample sample;
} finding;

bool pskv_csv_is_label_name(pskv_text_span name)
{
    return pskv_text_span_is(name, "label") || pskv_text_span_is(name, "target") ||
           pskv_text_span_is(name, "class") || pskv_text_span_is(name, "y");
}

void pskv_csv_blame_column(const pskv_csv_layout *layout, size_t column, pskv_error *error)
{
    if (layout->names)
        pskv_error_prefix(error, "column %s", pskv_quote(layout->names[column]).text);
    else
        pskv_error_prefix(error, "column %zu (from 0)", column);
}

void pskv_csv_doubt_delimiter(const pskv_dataset *dataset, size_t width, pskv_error *error)
{
    if (error && width == 1 && !dataset->options.delimiter)
        pskv_text_append(error->message, sizeof error->message,
                         "; if there is more than one column, name the delimiter (--delimiter)");
}

static profile profile_row(const pskv_csv_sample *sample, size_t row)
{
    profile p = {.is_run = true};
    pskv_csv_fields fields = pskv_csv_split(sample->rows[row].text);
    for (size_t column = 0; column < sample->dialect.width && fields.at; column++) {
        pskv_text_span field = pskv_csv_next_field(&sample->dialect, &fields);
        float value;
        pskv_csv_value kind = pskv_csv_read_value(&sample->dialect, field, &value);
        p.first_is_empty |= column == 0 && field.size == 0;
        if (kind == PSKV_CSV_TEXT) {
            p.words++;
            p.misplaced_words += sample->numeric[column];
            p.has_label_name |= field.size > 1 && pskv_csv_is_label_name(field);
        } else if (kind != PSKV_CSV_MISSING) {
            p.first_number = p.numbers ? p.first_number : value;
            p.is_run &= value == p.first_number + (float)p.numbers++;
            p.has_fraction |= value != truncf(value);
        }
    }
    p.is_run &= p.numbers >= 3 && !p.has_fraction;
    return p;
}

static bool same_field(const pskv_csv_sample *sample, size_t column, size_t a, size_t b)
{
    pskv_text_span found[2] = {{"", 0}, {"", 0}};
    for (size_t i = 0; i < 2; i++) {
        pskv_csv_fields fields = pskv_csv_split(sample->rows[i ? b : a].text);
        for (size_t c = 0; c <= column && fields.at; c++)
            found[i] = pskv_csv_next_field(&sample->dialect, &fields);
    }
    return found[0].size && found[0].size == found[1].size &&
           memcmp(found[0].text, found[1].text, found[0].size) == 0;
}

/* With words in every column, a header is the row whose words never come again, in a table whose
 * other words do. */
static verdict judge_words(const pskv_csv_sample *sample, size_t row)
{
    if (row + 1 == sample->count)
        return HEADER;
    size_t recurring = 0, repeating = 0;
    for (size_t column = 0; column < PSKV_MIN(sample->dialect.width, 32); column++) {
        bool recurs = false, repeats = false;
        for (size_t other = row + 1; other < sample->count; other++) {
            recurs = recurs || same_field(sample, column, row, other);
            repeats = repeats || (other > row + 1 && same_field(sample, column, row + 1, other));
        }
        recurring += recurs;
        repeating += repeats;
    }
    return recurring ? DATA : repeating ? HEADER : UNCLEAR;
}

static verdict judge(const pskv_csv_sample *sample, size_t row)
{
    profile p = profile_row(sample, row);
    if (!sample->any_numeric)
        return p.has_label_name ? HEADER : judge_words(sample, row);
    if (p.misplaced_words)
        return p.has_label_name || p.is_run || p.misplaced_words > p.numbers ? HEADER : UNCLEAR;
    if (!p.is_run || row + 1 == sample->count)
        return DATA;
    /* Columns named by number or by year look like data. */
    profile below = profile_row(sample, row + 1);
    if (p.has_label_name || (p.first_number == 0 && p.first_is_empty))
        return HEADER;
    bool years = p.first_number >= 1900 && p.first_number <= 2100;
    return !below.is_run && (years || (p.first_number == 0 && below.has_fraction)) ? UNCLEAR : DATA;
}

/* Whether a row has words in only a few columns, like a title or "Exported,2024-01-31". */
static bool is_sparse(const pskv_csv_sample *sample, size_t row)
{
    const pskv_csv_row *r = &sample->rows[row];
    size_t width = sample->dialect.width;
    profile p = profile_row(sample, row);
    if (r->fields < width || r->used > width)
        return p.words && (r->filled <= 2 || r->filled * 2 <= width || r->used > width) &&
               row + 1 < sample->count && (r->used <= width || r[1].after_gap);
    bool lacks_only_first = p.first_is_empty && r->filled + 1 == width;
    return p.words && r->filled < width && (r->filled <= 2 || r->filled * 2 <= width) &&
           !lacks_only_first;
}

static uint64_t offset_of(const finding *f, const char *text)
{
    return pskv_source_offset(f->source) + (uint64_t)(text - f->source->at);
}

static pskv_status ask(finding *f, pskv_text_span text, const char *question, pskv_error *error)
{
    pskv_fail(error, PSKV_ERR_DATA, "cannot tell whether %s %s", pskv_text_span_quote(text).text,
              question);
    pskv_csv_doubt_delimiter(f->dataset, f->sample.dialect.width, error);
    return pskv_dataset_blame(f->dataset, f->file, offset_of(f, text.text), PSKV_ERR_DATA, error);
}

/* Counts the title rows of a file with no header, where a title is a lone field of words. */
static size_t count_bare_titles(const pskv_csv_sample *sample)
{
    size_t row = 0;
    while (row + 1 < sample->count && sample->rows[row].filled == 1 && is_sparse(sample, row) &&
           (sample->rows[row].fields == 1 || profile_row(sample, row).misplaced_words))
        row++;
    return row;
}

static bool is_named_by_options(const pskv_reader_options *options)
{
    const char *name = options->label_column;
    return name && name[strspn(name, "0123456789")];
}

/* Whether the row has the name of the first feature of the data that this file must match. */
static bool is_named_by_model(const finding *f, size_t row)
{
    const pskv_dataset *like = f->dataset->like;
    const char *name = like && like->info.columns ? like->info.columns[0] : NULL;
    for (pskv_csv_fields fields = pskv_csv_split(f->sample.rows[row].text); name && fields.at;) {
        pskv_text_span field = pskv_csv_next_field(&f->sample.dialect, &fields);
        if (field.size == strlen(name) && strncasecmp(field.text, name, field.size) == 0)
            return true;
    }
    return false;
}

/* Sets `*row` to the header, or to the first row of data if there is none. */
static pskv_status find_table(finding *f, size_t *row, bool *has_header, pskv_error *error)
{
    const pskv_csv_sample *sample = &f->sample;
    pskv_header given = f->dataset->options.header;
    pskv_header choice = given == PSKV_HEADER_IGNORE ? PSKV_HEADER_AUTO : given;
    size_t i = 0;
    bool second = false; /* the row below looks like a header too */
    for (; choice != PSKV_HEADER_NO && i + 1 < sample->count; i++) {
        second = sample->any_numeric && profile_row(sample, i + 1).misplaced_words &&
                 !is_sparse(sample, i + 1) && judge(sample, i + 1) == HEADER;
        bool is_title = second && sample->rows[i + 1].after_gap && judge(sample, i) == HEADER;
        if (!is_title && !is_sparse(sample, i))
            break;
        second = false;
    }
    verdict v = choice == PSKV_HEADER_YES ? HEADER : choice ? DATA : judge(sample, i);
    if (v == UNCLEAR && (is_named_by_options(&f->dataset->options) || is_named_by_model(f, i)))
        v = HEADER;
    if (v == UNCLEAR)
        return ask(f, sample->rows[i].text, "is a header or data: say which (--header yes or no)",
                   error);
    if (v == HEADER && second && choice == PSKV_HEADER_AUTO)
        return ask(f, sample->rows[i + 1].text,
                   "or the row above is the header: leave out the lines above the header "
                   "(--skip-lines), and remove any between it and the data",
                   error);
    *has_header = v == HEADER;
    *row = *has_header ? i : count_bare_titles(sample);
    return PSKV_OK;
}

static char *copy_span(pskv_text_span span, bool quoted)
{
    char *text = pskv_memory_new(span.size + 1, 1);
    pskv_csv_unquote(span, quoted, text);
    return text;
}

static pskv_status read_names(finding *f, size_t row, pskv_csv_layout *layout, pskv_error *error)
{
    const pskv_csv_row *header = &f->sample.rows[row];
    pskv_csv_dialect *dialect = &layout->dialect;
    /* A named column may be empty in all rows, which then end in a delimiter. */
    if (header->used > dialect->width && header->used <= layout->row_fields)
        dialect->width = header->used;
    if (header->fields < dialect->width || header->used > dialect->width) {
        pskv_fail(error, PSKV_ERR_DATA, "the header has %zu fields, but the rows below have %zu",
                  header->used, dialect->width);
        return pskv_dataset_blame(f->dataset, f->file, offset_of(f, header->text.text),
                                  PSKV_ERR_DATA, error);
    }
    layout->header = copy_span(header->text, false);
    layout->names = pskv_memory_new(dialect->width + 1, sizeof(char *));
    pskv_csv_fields fields = pskv_csv_split(header->text);
    if (dialect->comments && header->text.size > 1 && *fields.at == '#' &&
        fields.at[1] != dialect->delimiter)
        fields.at++;
    for (size_t column = 0; column < dialect->width; column++) {
        pskv_text_span name =
            fields.at ? pskv_csv_next_field(dialect, &fields) : (pskv_text_span){"", 0};
        layout->names[column] = copy_span(name, fields.quoted);
    }
    return PSKV_OK;
}

/* Passes over comments, empty lines, and the line with which Excel names the delimiter. */
static pskv_status skip_preamble(pskv_source *source, pskv_csv_dialect *given, pskv_error *error)
{
    for (;;) {
        size_t size = 0;
        pskv_status status = pskv_line_measure(source, &size, error);
        if (status != PSKV_OK || !pskv_source_available(source))
            return status;
        pskv_text_span line = {source->at, size};
        if (size == 5 && pskv_text_span_is((pskv_text_span){line.text, 4}, "sep="))
            given->delimiter = (char)(given->delimiter ? given->delimiter : line.text[4]);
        else if (pskv_text_span_trim(line).size && !pskv_csv_is_comment(given, line))
            return PSKV_OK;
        pskv_line_consume(source, size);
    }
}

/* Reads whole lines: at least `bytes`, and enough lines to judge the layout by. */
static pskv_status read_top(pskv_source *source, size_t bytes, pskv_text_span *text,
                            pskv_error *error)
{
    size_t size = 0;
    source->horizon = pskv_source_offset(source) + bytes;
    for (size_t lines = 0; size < bytes || (lines < MIN_SAMPLE_LINES && size < MAX_SAMPLE_BYTES);) {
        size_t before = size;
        pskv_status status = pskv_line_measure(source, &size, error);
        if (status != PSKV_OK)
            return status;
        if (size == pskv_source_available(source))
            break;
        lines += size++ > before;
    }
    *text = (pskv_text_span){source->at, size};
    return PSKV_OK;
}

static pskv_status describe_table(finding *f, pskv_text_span top, pskv_error *error)
{
    size_t row = 0;
    bool has_header = false;
    pskv_text_span line = f->sample.rows[0].text;
    if (!f->dataset->options.delimiter &&
        pskv_libffm_refuse(line.text, line.size, error) != PSKV_OK)
        return pskv_dataset_blame(f->dataset, f->file, offset_of(f, line.text), PSKV_ERR_DATA,
                                  error);
    if (f->sample.doubtful_number.size)
        return ask(f, f->sample.doubtful_number,
                   "has decimals or thousands: name the decimal mark (--decimal), or write the "
                   "numbers without grouping",
                   error);
    pskv_status status = find_table(f, &row, &has_header, error);
    if (status != PSKV_OK)
        return status;
    pskv_csv_layout *layout = f->file->layout = pskv_memory_new(1, sizeof *layout);
    layout->dialect = f->sample.dialect;
    layout->row_fields = f->sample.rows[f->sample.count - 1].fields;
    size_t last = layout->dialect.width - 1;
    layout->ends_in_words =
        memchr(f->sample.numeric, false, last + 1) == &f->sample.numeric[last] &&
        f->sample.rows[f->sample.count - 1].used > last;
    if (row)
        pskv_dataset_note(f->dataset, f->file, "left out %zu line%s above the table, from %s", row,
                          row == 1 ? "" : "s", pskv_text_span_quote(f->sample.rows[0].text).text);
    pskv_text_span first = f->sample.rows[row].text;
    const char *data = has_header ? first.text + first.size : first.text;
    f->file->data_start = offset_of(f, data);
    pskv_text_span rest = {data, (size_t)(top.text + top.size - data)};
    f->file->sequential |=
        f->dataset->options.multiline || pskv_csv_spans_lines(rest, &layout->dialect);
    if (has_header && f->dataset->options.header != PSKV_HEADER_IGNORE)
        status = read_names(f, row, layout, error);
    else if (layout->row_fields > layout->dialect.width) /* later rows may fill the last column */
        layout->dialect.width = PSKV_MAX(
            layout->dialect.width, pskv_csv_widest_row(rest, &layout->dialect, layout->row_fields));
    layout->summaries = pskv_memory_new(layout->dialect.width, sizeof *layout->summaries);
    pskv_csv_summarise_columns(&f->sample, row + has_header, layout->summaries);
    return status;
}

pskv_status pskv_csv_find_layout(pskv_dataset *dataset, pskv_data_file *file, pskv_source *source,
                                 pskv_error *error)
{
    const pskv_reader_options *options = &dataset->options;
    pskv_csv_dialect given = {.delimiter = options->delimiter,
                              .decimal = options->decimal,
                              .quotes = !options->no_quotes,
                              .comments = !options->no_comments};
    if (options->long_delimiter) {
        pskv_text_copy(given.rest, sizeof given.rest, options->long_delimiter + 1);
        given.rest_size = (uint8_t)strlen(given.rest);
    }
    bool search_all = dataset->file_bytes <= SMALL_DATASET_BYTES && !file->sequential;
    pskv_text_span top = {0};
    pskv_status status = skip_preamble(source, &given, error);
    if (status == PSKV_OK)
        status = read_top(source, search_all ? SMALL_DATASET_BYTES : SAMPLE_BYTES, &top, error);
    if (status != PSKV_OK)
        return status;
    if (memchr(top.text, 0, PSKV_MIN(top.size, 16)))
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s is binary, or UTF-16 without a byte order mark: save it as UTF-8",
                         file->stored.path);
    finding f = {.dataset = dataset, .file = file, .source = source};
    if (!pskv_csv_sample_take(top, &given, &f.sample))
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s: a row has more than %zu columns: are its line ends missing?",
                         file->stored.path, PSKV_CSV_MAX_COLUMNS);
    if (f.sample.count)
        status = describe_table(&f, top, error);
    else if (top.size == pskv_source_available(source) && source->ended)
        file->extent = 0;
    else
        status = pskv_fail(error, PSKV_ERR_DATA,
                           "%s: there is no row in its first %s: leave those out (--skip-lines)",
                           file->stored.path, pskv_phrase_bytes(top.size).text);
    free(f.sample.numeric);
    return status;
}
