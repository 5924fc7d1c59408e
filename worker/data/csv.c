/* CSV and TSV: finding rows, and turning them into numbers. */
#include <stdlib.h>

#include "common/error.h"
#include "worker/data/csv_hash.h"
#include "worker/data/csv_layout.h"

static pskv_status inspect(pskv_dataset *dataset, pskv_file *file, pskv_source *source,
                           pskv_error *error)
{
    pskv_status status = pskv_lines_inspect(dataset, file, source, error);
    if (status == PSKV_OK)
        status = pskv_csv_find_layout(dataset, file, source, error);
    return status == PSKV_OK && file->layout ? pskv_csv_assign_roles(dataset, file, error) : status;
}

static void free_layout(void *memory)
{
    pskv_csv_layout *layout = memory;
    for (char **name = layout->names; name && *name; name++)
        free(*name);
    free(layout->names);
    free(layout->header);
    free(layout->roles);
    free(layout->has_fractions);
    free(layout->formatted);
    free(layout->features);
    free(layout->column_numbers);
    free(layout->numeric);
    free(layout);
}

/* Extends a line that ends within quotes to the end of its row. */
static pskv_status measure_rest(pskv_scan *scan, const pskv_csv_dialect *dialect, size_t *size,
                                pskv_error *error)
{
    pskv_source *source = &scan->source;
    /* Whoever starts in the middle of this row takes the rest of it for rows of their own. */
    const char *fault = "a quote is still open at the end of the line: allow line breaks in fields "
                        "(--multiline), or treat quotes as text (--no-quotes)";
    while (scan->whole_file) {
        fault = "a quote is never closed: mend the row, or treat quotes as text (--no-quotes)";
        if (*size == pskv_source_available(source))
            break;
        size_t from = ++*size;
        pskv_status status = pskv_line_measure(source, size, error);
        if (status != PSKV_OK ||
            !pskv_csv_ends_in_quotes(dialect, (pskv_span){source->at + from, *size - from}, true))
            return status;
    }
    pskv_fail(error, PSKV_ERR_DATA, "%s", fault);
    return pskv_dataset_blame(scan->dataset, scan->file, scan->range.begin, PSKV_ERR_DATA, error);
}

static pskv_status next(pskv_scan *scan, pskv_entry *entry, const char **data, pskv_error *error)
{
    const pskv_csv_dialect *dialect = &((const pskv_csv_layout *)scan->file->layout)->dialect;
    pskv_source *source = &scan->source;
    while (!*data && scan->range.begin < scan->range.end) {
        size_t size = 0;
        pskv_status status = pskv_line_measure(source, &size, error);
        if (status != PSKV_OK || !pskv_source_available(source))
            return status;
        pskv_span line = {source->at, size};
        bool is_row = !pskv_csv_is_comment(dialect, line) && !pskv_csv_is_empty(dialect, line);
        if (is_row && pskv_csv_ends_in_quotes(dialect, line, false) &&
            (status = measure_rest(scan, dialect, &size, error)) != PSKV_OK)
            return status;
        *data = is_row ? source->at : NULL;
        entry->offset = scan->range.begin;
        entry->size = (uint32_t)size;
        pskv_line_consume(source, size);
        scan->range.begin = pskv_source_offset(source);
    }
    return PSKV_OK;
}

static pskv_status check(const pskv_dataset *dataset, const pskv_entry *entry, const char *data,
                         pskv_error *error)
{
    const pskv_csv_layout *layout = dataset->files[entry->file].layout;
    pskv_span row = {data, entry->size};
    pskv_csv_fields fields = pskv_csv_split(row);
    size_t count = 0, used = 0, width = layout->dialect.width;
    for (; fields.at; count++)
        used = pskv_csv_next_field(&layout->dialect, &fields).size ? count + 1 : used;
    if (fields.malformed)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "text follows a closing quote in %s: double the quotes within a field, or "
                         "treat quotes as text (--no-quotes)",
                         pskv_span_quote(row).text);
    if (count < width || used > width)
        return pskv_fail(error, PSKV_ERR_DATA, "expected %zu field%s, found %zu in %s", width,
                         width == 1 ? "" : "s", count, pskv_span_quote(row).text);
    if (layout->header && data && strlen(layout->header) == row.size &&
        memcmp(layout->header, data, row.size) == 0)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "the header comes again: remove it, or give the files one by one");
    return PSKV_OK;
}

static pskv_status bad_value(const pskv_dataset *dataset, const pskv_csv_layout *layout,
                             size_t column, pskv_span field, pskv_csv_value kind, pskv_error *error)
{
    const char *expected = "a number", *advice = "";
    if (kind == PSKV_CSV_INFINITE)
        expected = "a finite number";
    else if (kind == PSKV_CSV_TOO_LARGE)
        expected = "a number within the range of float32";
    else if (layout->roles[column] == PSKV_CSV_WEIGHT)
        expected = "a weight of 0 or more";
    else if (kind == PSKV_CSV_MISSING)
        expected = "a label";
    else if (layout->roles[column] == PSKV_CSV_LABEL &&
             dataset->options.labels == PSKV_LABELS_BINARY)
        expected = "a label of 0, 1 or -1";
    else if (kind == PSKV_CSV_TEXT && layout->roles[column] >= 0)
        advice = dataset->options.hash_columns
                     ? ": mend it, or list the numeric columns without this one (--numeric-columns)"
                     : ": mend it, or leave the column out (--ignore-columns)";
    if (kind == PSKV_CSV_OTHER_MARK)
        advice = layout->dialect.decimal == ','
                     ? ", where the decimal mark is a comma (--decimal) and digits are not grouped"
                     : ", where the decimal mark is a point (--decimal) and digits are not grouped";
    if (kind == PSKV_CSV_UNCLEAR)
        advice = ", whose comma may mark decimals or thousands: say that it is the decimal mark "
                 "(--decimal comma), or remove it";
    pskv_fail(error, PSKV_ERR_DATA, "expected %s, found %s%s", expected,
              pskv_span_quote(field).text, advice);
    pskv_csv_blame_column(layout, column, error);
    return PSKV_ERR_DATA;
}

static pskv_status add_label_text(pskv_rows *rows, pskv_span field, bool quoted, pskv_error *error)
{
    pskv_status status = pskv_pile_reserve(&rows->bytes, field.size, error);
    if (status != PSKV_OK)
        return status;
    rows->bytes.size +=
        pskv_csv_unquote(field, quoted, (char *)rows->bytes.data + rows->bytes.size);
    uint64_t end = rows->bytes.size;
    return pskv_pile_add(&rows->offsets, &end, sizeof end, error);
}

/* What a spreadsheet writes where a formula failed: #DIV/0!, #REF!, #NAME? and the like. */
static bool is_failed_formula(pskv_span field)
{
    return field.size > 2 && field.text[0] == '#' &&
           (field.text[field.size - 1] == '!' || field.text[field.size - 1] == '?');
}

static pskv_status parse_field(const pskv_dataset *dataset, const pskv_csv_layout *layout,
                               size_t column, pskv_csv_fields *fields, float *values,
                               pskv_rows *rows, pskv_error *error)
{
    pskv_span field = pskv_csv_next_field(&layout->dialect, fields);
    int32_t role = layout->roles[column];
    if (role == PSKV_CSV_UNUSED)
        return PSKV_OK;
    if (role >= 0 && !dataset->info.numeric[role]) {
        size_t place = rows->count * dataset->info.width + (size_t)role;
        values[role] = 1;
        return pskv_csv_hash_category(&layout->dialect, field, fields->quoted, &rows->scratch,
                                      (uint64_t *)rows->indices.data + place, error);
    }
    float value;
    pskv_csv_value kind = pskv_csv_read_value(&layout->dialect, field, &value);
    bool is_value = kind == PSKV_CSV_NUMBER || kind == PSKV_CSV_MISSING ||
                    (kind == PSKV_CSV_INFINITE && !dataset->options.refuse_infinity);
    if (role >= 0 && is_value) {
        values[role] = value;
        return PSKV_OK;
    }
    if (role == PSKV_CSV_WEIGHT && kind == PSKV_CSV_NUMBER && value >= 0)
        return pskv_pile_add(&rows->weights, &value, sizeof value, error);
    bool named = dataset->options.labels == PSKV_LABELS_NAMES;
    if (role == PSKV_CSV_LABEL && is_failed_formula(field))
        kind = PSKV_CSV_MISSING;
    bool is_name = named && (kind == PSKV_CSV_TEXT || pskv_span_is(field, "none"));
    if (role != PSKV_CSV_LABEL || (kind != PSKV_CSV_NUMBER && !is_name))
        return bad_value(dataset, layout, column, field, kind, error);
    rows->num_labels = 1;
    pskv_status status = pskv_pile_add(&rows->labels, &value, sizeof value, error);
    return status == PSKV_OK && named ? add_label_text(rows, field, fields->quoted, error) : status;
}

/* Gives each feature the index of its column, which a category then changes. */
static pskv_status begin_hashed_row(size_t width, pskv_rows *rows, pskv_error *error)
{
    uint64_t *indices = pskv_pile_extend(&rows->indices, width * sizeof *indices, error);
    if (!indices)
        return PSKV_ERR_MEMORY;
    for (size_t i = 0; i < width; i++)
        indices[i] = pskv_csv_hash_column(i);
    uint64_t end = (rows->count + 1) * width;
    return pskv_pile_add(&rows->offsets, &end, sizeof end, error);
}

static pskv_status parse(const pskv_dataset *dataset, const pskv_entry *entry, const char *data,
                         pskv_rows *rows, pskv_error *error)
{
    const pskv_csv_layout *layout = dataset->files[entry->file].layout;
    float *values = pskv_pile_extend(&rows->values, dataset->info.width * sizeof(float), error);
    if (!values || (dataset->options.hash_columns &&
                    begin_hashed_row(dataset->info.width, rows, error) != PSKV_OK))
        return PSKV_ERR_MEMORY;
    pskv_csv_fields fields = pskv_csv_split((pskv_span){data, entry->size});
    pskv_status status = PSKV_OK;
    size_t column = 0;
    for (; column < layout->dialect.width && fields.at && status == PSKV_OK; column++)
        status = parse_field(dataset, layout, column, &fields, values, rows, error);
    if (status == PSKV_OK && column == layout->dialect.width && !fields.at && !fields.malformed)
        return PSKV_OK;
    /* A row of the wrong shape explains a wrong value, so it is reported first. */
    pskv_status shape = check(dataset, entry, data, error);
    return shape != PSKV_OK ? shape : status;
}

const pskv_file_format pskv_format_csv = {
    .id = PSKV_FORMAT_CSV,
    .name = "CSV",
    .is_text = true,
    .inspect = inspect,
    .start = pskv_lines_start,
    .next = next,
    .check = check,
    .parse = parse,
    .free_layout = free_layout,
};
