/* CSV and TSV: finding rows, and checking their shape. */
#include <stdlib.h>

#include "common/base/error.h"
#include "worker/data/formats/csv/field.h"

static pskv_status inspect(pskv_dataset *dataset, pskv_data_file *file, pskv_source *source,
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
    free(layout->summaries);
    free(layout->kind_unknown);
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
    /* A reader that starts in the middle of this row would take its rest for rows of its own. */
    const char *fault = "a quote is still open at the end of the line: allow line breaks in fields "
                        "(--multiline), or treat quotes as text (--no-quotes)";
    while (scan->whole_file) {
        fault = "a quote is never closed: mend the row, or treat quotes as text (--no-quotes)";
        if (*size == pskv_source_available(source))
            break;
        size_t from = ++*size;
        pskv_status status = pskv_line_measure(source, size, error);
        if (status != PSKV_OK ||
            !pskv_csv_ends_in_quotes(dialect, (pskv_text_span){source->at + from, *size - from},
                                     true))
            return status;
    }
    pskv_fail(error, PSKV_ERR_DATA, "%s", fault);
    return pskv_dataset_blame(scan->dataset, scan->file, scan->range.begin, PSKV_ERR_DATA, error);
}

static pskv_status next(pskv_scan *scan, pskv_record_entry *entry, const char **data,
                        pskv_error *error)
{
    const pskv_csv_dialect *dialect = &((const pskv_csv_layout *)scan->file->layout)->dialect;
    pskv_source *source = &scan->source;
    while (!*data && scan->range.begin < scan->range.end) {
        size_t size = 0;
        pskv_status status = pskv_line_measure(source, &size, error);
        if (status != PSKV_OK || !pskv_source_available(source))
            return status;
        pskv_text_span line = {source->at, size};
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

static pskv_status check(const pskv_dataset *dataset, const pskv_record_entry *entry,
                         const char *data, pskv_error *error)
{
    const pskv_csv_layout *layout = dataset->files[entry->file].layout;
    pskv_text_span row = {data, entry->size};
    pskv_csv_fields fields = pskv_csv_split(row);
    size_t count = 0, used = 0, width = layout->dialect.width;
    for (; fields.at; count++)
        used = pskv_csv_next_field(&layout->dialect, &fields).size ? count + 1 : used;
    if (fields.malformed)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "text follows a closing quote in %s: double the quotes within a field, or "
                         "treat quotes as text (--no-quotes)",
                         pskv_text_span_quote(row).text);
    if (used > width && count == layout->row_fields && !layout->header)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "expected %zu field%s, found %zu in %s: without a header, last columns "
                         "that are empty at the top of the file do not count, so add one",
                         width, width == 1 ? "" : "s", count, pskv_text_span_quote(row).text);
    if (count < width || used > width)
        return pskv_fail(error, PSKV_ERR_DATA, "expected %zu field%s, found %zu in %s", width,
                         width == 1 ? "" : "s", count, pskv_text_span_quote(row).text);
    if (layout->header && data && strlen(layout->header) == row.size &&
        memcmp(layout->header, data, row.size) == 0)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "the header comes again: remove it, or give the files one by one");
    return PSKV_OK;
}

static pskv_status parse(const pskv_dataset *dataset, const pskv_record_entry *entry,
                         const char *data, pskv_rows *rows, pskv_error *error)
{
    const pskv_csv_layout *layout = dataset->files[entry->file].layout;
    if (pskv_csv_begin_row(dataset, rows, error) != PSKV_OK)
        return PSKV_ERR_MEMORY;
    pskv_csv_fields fields = pskv_csv_split((pskv_text_span){data, entry->size});
    pskv_status status = PSKV_OK;
    size_t column = 0;
    for (; column < layout->dialect.width && fields.at && status == PSKV_OK; column++)
        status = pskv_csv_parse_field(dataset, layout, column, &fields, rows, error);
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
