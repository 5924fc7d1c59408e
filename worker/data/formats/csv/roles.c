/* Which columns of a CSV file are the label, the weight, the ids and the features. */
#include <stdlib.h>
#include <strings.h>

#include "common/base/error.h"
#include "common/base/map.h"
#include "common/base/memory.h"
#include "worker/data/formats/csv/layout.h"
#include "worker/data/io/number.h"

enum {
    UNDECIDED = INT32_MIN
};

typedef struct table {
    pskv_csv_layout *layout;
    size_t width;
    pskv_map by_name; /* to the name's place in `layout->names`, for names that occur once */
} table;

static void index_names(table *t)
{
    char **names = t->layout->names;
    pskv_map seen = {0};
    for (size_t i = 0; names && i < t->width; i++) {
        size_t length = strlen(names[i]);
        if (pskv_map_get(&seen, names[i], length)) {
            pskv_map_remove(&t->by_name, names[i], length);
            continue;
        }
        pskv_map_put(&seen, names[i], length, &names[i]);
        pskv_map_put(&t->by_name, names[i], length, &names[i]);
    }
    pskv_map_clear(&seen);
}

static pskv_status no_such_column(const table *t, const char *name, pskv_error *error)
{
    const char *header = t->layout->header;
    if (header && pskv_text_is_utf8(name) && !pskv_text_is_utf8(header))
        return pskv_fail(error, PSKV_ERR_DATA,
                         "there is no column %s, and the header %s is not UTF-8: save the file so",
                         pskv_quote(name).text, pskv_quote(header).text);
    pskv_suggestion suggestion = {.word = name};
    for (size_t i = 0; t->layout->names && i < t->width; i++)
        pskv_suggestion_offer(&suggestion, t->layout->names[i]);
    if (suggestion.best)
        return pskv_fail(error, PSKV_ERR_DATA, "there is no column %s (did you mean %s?)",
                         pskv_quote(name).text, pskv_quote(suggestion.best).text);
    return pskv_fail(
        error, PSKV_ERR_DATA, "there is no column %s among its %zu, counted from 0; %s%s",
        pskv_quote(name).text, t->width, header ? "the header is " : "it has no header",
        header ? pskv_quote(header).text : "");
}

/* By exact name, then in any letter case, then by number if `by_number` allows. */
static pskv_status find_column(const table *t, const char *name, bool by_number, size_t *column,
                               pskv_error *error)
{
    char **names = t->layout->names, **exact = pskv_map_get(&t->by_name, name, strlen(name));
    size_t matches = exact != NULL;
    if (exact)
        *column = (size_t)(exact - names);
    for (size_t i = 0; !exact && names && i < t->width; i++)
        if (strcasecmp(names[i], name) == 0 && matches++ == 0)
            *column = i;
    if (matches > 1)
        return pskv_fail(error, PSKV_ERR_DATA, "%zu columns are named %s: give its number instead",
                         matches, pskv_quote(name).text);
    uint64_t number;
    const char *end = name + strlen(name);
    if (!matches && by_number && pskv_number_scan_whole(name, end, &number) == end &&
        number < t->width)
        *column = number;
    else if (!matches)
        return no_such_column(t, name, error);
    return PSKV_OK;
}

static bool has_column(const table *t, const char *name)
{
    for (size_t i = 0; i < t->width; i++)
        if (strcasecmp(t->layout->names[i], name) == 0)
            return true;
    return false;
}

static pskv_status give_role(table *t, const char *name, bool by_number, int32_t role,
                             pskv_error *error)
{
    size_t column = 0;
    pskv_status status = find_column(t, name, by_number, &column, error);
    if (status != PSKV_OK)
        return status;
    if (t->layout->roles[column] != UNDECIDED && t->layout->roles[column] != role)
        return pskv_fail(error, PSKV_ERR_DATA, "column %s is asked for twice",
                         pskv_quote(name).text);
    t->layout->roles[column] = role;
    return PSKV_OK;
}

/* "label" is preferred to the other names, and "y" may as well be a coordinate. */
static pskv_status choose_default_label(table *t, bool hashed, pskv_error *error)
{
    pskv_csv_layout *layout = t->layout;
    size_t best = 0, best_rank = 0, ties = 0;
    bool has_x = false;
    for (size_t i = 0; layout->names && i < t->width; i++) {
        pskv_text_span name = {layout->names[i], strlen(layout->names[i])};
        has_x |= pskv_text_span_is(name, "x");
        if (layout->roles[i] != UNDECIDED || !pskv_csv_is_label_name(name))
            continue;
        size_t rank = pskv_text_span_is(name, "label") ? 3 : pskv_text_span_is(name, "y") ? 1 : 2;
        ties = rank > best_rank ? 0 : ties + (rank == best_rank);
        best = rank > best_rank ? i : best;
        best_rank = PSKV_MAX(best_rank, rank);
    }
    if (ties)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "more than one column could be the label: choose (--label-column)");
    if (!layout->names && !hashed && layout->ends_in_words &&
        layout->roles[t->width - 1] == UNDECIDED)
        best = t->width - 1;
    bool found =
        layout->names ? best_rank > (has_x && t->width > 2) : layout->roles[best] == UNDECIDED;
    if (found)
        layout->roles[best] = PSKV_CSV_LABEL;
    return PSKV_OK;
}

static void take_remaining(pskv_dataset *dataset, const pskv_data_file *file, table *t,
                           bool as_features)
{
    pskv_csv_layout *layout = t->layout;
    /* pandas and R write the rows' numbers or names in a first column with no name. */
    if (as_features && layout->names && !layout->names[0][0] && layout->roles[0] == UNDECIDED) {
        layout->roles[0] = PSKV_CSV_UNUSED;
        pskv_dataset_note(dataset, file, "the first column has no name, so it is not a feature");
    }
    for (size_t i = 0; i < t->width; i++)
        if (layout->roles[i] == UNDECIDED)
            layout->roles[i] = as_features ? (int32_t)dataset->info.width++ : PSKV_CSV_UNUSED;
}

/* Hashing prices as categories would pass unnoticed, and give a worse model. */
static pskv_status doubt_column(const pskv_csv_layout *layout, size_t column, pskv_error *error)
{
    pskv_text_span field = layout->summaries[column].formatted;
    pskv_fail(error, PSKV_ERR_DATA,
              "cannot tell whether %s%s is a number or a category: write numbers plainly, or list "
              "the numeric columns without this one (--numeric-columns)",
              pskv_text_span_quote(field).text,
              pskv_text_span_is_utf8(field) ? "" : ", which is not UTF-8,");
    pskv_csv_blame_column(layout, column, error);
    return PSKV_ERR_DATA;
}

/* `numeric` starts as true for every feature. */
static pskv_status choose_numeric(const pskv_reader_options *options, const table *t,
                                  pskv_error *error)
{
    pskv_csv_layout *layout = t->layout;
    bool guess = !options->numeric_columns;
    for (size_t i = 0; options->hash_columns && i < t->width; i++) {
        const pskv_csv_column_summary *top = &layout->summaries[i];
        if (layout->roles[i] < 0)
            continue;
        if (guess && !top->has_fractions && top->formatted.size)
            return doubt_column(layout, i, error);
        layout->numeric[layout->roles[i]] = guess && top->has_fractions;
        layout->kind_unknown[layout->roles[i]] = guess && !top->has_fractions && !top->has_words;
    }
    for (const char *const *name = options->numeric_columns; name && *name; name++) {
        size_t column = 0;
        pskv_status status = find_column(t, *name, true, &column, error);
        if (status != PSKV_OK)
            return status;
        if (layout->roles[column] < 0)
            return pskv_fail(error, PSKV_ERR_DATA, "the numeric column %s is not a feature",
                             pskv_quote(*name).text);
        layout->numeric[layout->roles[column]] = true;
    }
    return PSKV_OK;
}

static void publish_columns(pskv_dataset *dataset, const table *t)
{
    pskv_csv_layout *layout = t->layout;
    size_t width = dataset->info.width;
    dataset->info.numeric = layout->numeric = memset(pskv_memory_new(width + 1, 1), true, width);
    dataset->info.column_numbers = layout->column_numbers =
        pskv_memory_new(width + 1, sizeof(uint32_t));
    layout->kind_unknown = pskv_memory_new(width + 1, sizeof(bool));
    for (size_t i = 0; i < t->width; i++) {
        if (layout->roles[i] >= 0)
            layout->column_numbers[layout->roles[i]] = (uint32_t)i;
        if (layout->roles[i] == PSKV_CSV_LABEL) {
            dataset->info.has_label = true;
            dataset->info.label_number = (uint32_t)i;
        }
    }
    if (!layout->names)
        return;
    layout->features = pskv_memory_new(dataset->info.width + 1, sizeof(char *));
    for (size_t i = 0; i < t->width; i++) {
        if (layout->roles[i] >= 0)
            layout->features[layout->roles[i]] = layout->names[i];
        if (layout->roles[i] == PSKV_CSV_LABEL)
            dataset->info.label_column = layout->names[i];
    }
    dataset->info.columns = layout->features;
    dataset->info.header = layout->header;
}

static pskv_status follow_options(pskv_dataset *dataset, const pskv_data_file *file, table *t,
                                  pskv_error *error)
{
    const pskv_reader_options *o = &dataset->options;
    pskv_status status = PSKV_OK;
    if (o->label_column && *o->label_column)
        status = give_role(t, o->label_column, true, PSKV_CSV_LABEL, error);
    if (status == PSKV_OK && o->weight_column && *o->weight_column)
        status = give_role(t, o->weight_column, true, PSKV_CSV_WEIGHT, error);
    for (const char *const *name = o->ignore_columns; name && *name && status == PSKV_OK; name++)
        status = give_role(t, *name, true, PSKV_CSV_UNUSED, error);
    for (const char *const *name = o->id_columns; name && *name && status == PSKV_OK; name++)
        status = give_role(t, *name, true, PSKV_CSV_FIRST_ID - (int32_t)dataset->num_ids++, error);
    for (const char *const *name = o->columns; name && *name && status == PSKV_OK; name++)
        status = give_role(t, *name, true, (int32_t)dataset->info.width++, error);
    if (status == PSKV_OK && !o->label_column)
        status = choose_default_label(t, o->hash_columns, error);
    if (status != PSKV_OK)
        return status;
    take_remaining(dataset, file, t, !o->columns);
    publish_columns(dataset, t);
    return choose_numeric(o, t, error);
}

static pskv_status follow_names(const pskv_data_file *model, bool needs_label, table *t,
                                pskv_error *error)
{
    const pskv_csv_layout *first = model->layout;
    for (size_t i = 0; i < first->dialect.width; i++) {
        int32_t role = first->roles[i];
        if (role == PSKV_CSV_UNUSED ||
            (role == PSKV_CSV_LABEL && !needs_label && !has_column(t, first->names[i])))
            continue;
        pskv_status status = give_role(t, first->names[i], false, role, error);
        if (status != PSKV_OK) {
            pskv_error_prefix(error, "unlike in %s", model->stored.path);
            return status;
        }
    }
    for (size_t i = 0; i < t->width; i++)
        if (t->layout->roles[i] == UNDECIDED)
            t->layout->roles[i] = PSKV_CSV_UNUSED;
    return PSKV_OK;
}

static pskv_status other_width(const pskv_data_file *model, const table *t, pskv_error *error)
{
    const pskv_csv_layout *first = model->layout;
    return pskv_fail(error, PSKV_ERR_DATA, "it has %zu columns, but %s has %zu", t->width,
                     model->stored.path, first->dialect.width);
}

/* The file's last columns may be empty in all its first rows, and so not yet be counted. */
static pskv_status follow_places(const pskv_data_file *model, bool without_label, table *t,
                                 pskv_error *error)
{
    const pskv_csv_layout *first = model->layout;
    pskv_csv_layout *layout = t->layout;
    size_t width = first->dialect.width - without_label;
    if (t->width > width ||
        width > (layout->names ? t->width : PSKV_MAX(t->width, layout->row_fields)))
        return other_width(model, t, error);
    free(layout->roles);
    layout->roles = pskv_memory_new(width, sizeof *layout->roles);
    t->width = layout->dialect.width = width;
    for (size_t from = 0, to = 0; from < first->dialect.width; from++)
        if (!without_label || first->roles[from] != PSKV_CSV_LABEL)
            layout->roles[to++] = first->roles[from];
    return PSKV_OK;
}

/* Where both files have a header, the order of their columns may differ. */
static bool goes_by_name(const pskv_csv_layout *first, const pskv_csv_layout *layout)
{
    return first->names && layout->names && strcmp(first->header, layout->header) != 0;
}

static pskv_status follow_first_file(const pskv_dataset *dataset, table *t, pskv_error *error)
{
    const pskv_csv_layout *first = dataset->first->layout;
    if (!goes_by_name(first, t->layout))
        return follow_places(dataset->first, false, t, error);
    if (t->width != first->dialect.width && !dataset->options.columns)
        return other_width(dataset->first, t, error);
    return follow_names(dataset->first, true, t, error);
}

static pskv_status follow_model(pskv_dataset *dataset, const pskv_data_file *file, table *t,
                                pskv_error *error)
{
    const pskv_data_file *model = dataset->like->first;
    const pskv_csv_layout *first = model->layout;
    if (goes_by_name(first, t->layout))
        return follow_names(model, false, t, error);
    bool without_label = dataset->like->info.has_label && t->width < first->dialect.width &&
                         t->layout->row_fields + 1 == first->row_fields;
    if (without_label)
        pskv_dataset_note(dataset, file, "it has one column fewer than %s, so it has no labels",
                          model->stored.path);
    return follow_places(model, without_label, t, error);
}

static pskv_status follow_other_dataset(pskv_dataset *dataset, const pskv_data_file *file, table *t,
                                        pskv_error *error)
{
    const pskv_dataset *like = dataset->like;
    if (like->format != dataset->format || !like->first)
        return pskv_fail(error, PSKV_ERR_DATA, "it is CSV, but the data that it must match is %s",
                         like->format == dataset->format ? "empty" : like->format->name);
    pskv_status status = follow_model(dataset, file, t, error);
    if (status != PSKV_OK)
        return status;
    if (dataset->first) {
        bool has_label = false;
        for (size_t i = 0; i < t->width; i++)
            has_label |= t->layout->roles[i] == PSKV_CSV_LABEL;
        if (has_label == (bool)dataset->info.has_label)
            return PSKV_OK;
        return pskv_fail(error, PSKV_ERR_DATA, "it has %s, unlike %s: read them apart",
                         has_label ? "labels" : "no labels", dataset->first->stored.path);
    }
    dataset->info.width = like->info.width;
    dataset->num_ids = like->num_ids;
    publish_columns(dataset, t);
    if (dataset->options.hash_columns)
        memcpy(t->layout->numeric, like->info.numeric, like->info.width);
    return PSKV_OK;
}

pskv_status pskv_csv_refuse_header(const char *model, pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_DATA,
                     "its header cannot be matched, because %s has none: give both a header, or "
                     "say that their columns are in the same order (--header ignore)",
                     model);
}

static pskv_status assign(pskv_dataset *dataset, const pskv_data_file *file, table *t,
                          pskv_error *error)
{
    const pskv_dataset *owner = dataset->like ? dataset->like : dataset;
    if (t->layout->names && owner->format == dataset->format && owner->first && !owner->info.header)
        return pskv_csv_refuse_header(owner->first->stored.path, error);
    if (dataset->like)
        return follow_other_dataset(dataset, file, t, error);
    if (dataset->first)
        return follow_first_file(dataset, t, error);
    return follow_options(dataset, file, t, error);
}

pskv_status pskv_csv_assign_roles(pskv_dataset *dataset, pskv_data_file *file, pskv_error *error)
{
    pskv_csv_layout *layout = file->layout;
    table t = {.layout = layout, .width = layout->dialect.width};
    layout->roles = pskv_memory_new(t.width, sizeof *layout->roles);
    for (size_t i = 0; i < t.width; i++)
        layout->roles[i] = UNDECIDED;
    index_names(&t);
    pskv_status status = assign(dataset, file, &t, error);
    pskv_map_clear(&t.by_name);
    if (status != PSKV_OK) {
        pskv_error_prefix(error, "%s", file->stored.path);
        pskv_csv_doubt_delimiter(dataset, t.width, error);
    }
    return status;
}

static bool is_alike(const pskv_csv_layout *a, const pskv_csv_layout *b)
{
    const pskv_csv_dialect *x = &a->dialect, *y = &b->dialect;
    return x->delimiter == y->delimiter && x->width == y->width &&
           (x->decimal == y->decimal || !x->decimal || !y->decimal) &&
           memcmp(a->roles, b->roles, x->width * sizeof *a->roles) == 0;
}

pskv_status pskv_csv_check_alike(const pskv_dataset *dataset, pskv_error *error)
{
    for (const pskv_data_file *f = dataset->files; f < dataset->files + dataset->num_files; f++)
        if (f->layout && !is_alike(f->layout, dataset->first->layout))
            return pskv_fail(error, PSKV_ERR_DATA,
                             "%s has another delimiter, decimal mark or order of columns than %s",
                             f->stored.path, dataset->first->stored.path);
    return PSKV_OK;
}
