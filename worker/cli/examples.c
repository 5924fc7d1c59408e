#include "worker/cli/examples.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/error.h"
#include "common/memory.h"
#include "common/text.h"
#include "worker/cli/moments.h"
#include "worker/cli/reader_flags.h"
#include "worker/data/lines.h"
#include "worker/data/reader.h"

enum {
    BATCH_ROWS = 256,
    MAX_CLASSES = 1 << 16,
    IDX_BYTES = 0x08
};

typedef struct loading {
    const char *path;
    bool training;
    pskv_schema *schema;
    pskv_examples *examples;
    pskv_reader *reader;
    pskv_reader_info info;
} loading;

static pskv_status find_class(loading *l, const char *name, size_t length, uint32_t *number,
                              pskv_error *error)
{
    pskv_map *classes = &l->schema->classes;
    pskv_class *class = pskv_map_get(classes, name, length);
    if (class) {
        *number = class->number;
        return PSKV_OK;
    }
    if (!l->training)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "no training example has the label %s: mend it, or leave the row out",
                         pskv_span_quote((pskv_span){name, length}).text);
    if (classes->count == MAX_CLASSES)
        return pskv_fail(error, PSKV_ERR_DATA, "over %d different labels: is --label-column right?",
                         MAX_CLASSES);
    class = pskv_memory_new(1, sizeof *class + length + 1);
    memcpy(class->name, name, length);
    *number = class->number = (uint32_t)classes->count;
    pskv_map_put(classes, class->name, length, class);
    return PSKV_OK;
}

static pskv_status add_label(loading *l, const pskv_batch *batch, uint64_t row, pskv_error *error)
{
    float label = batch->labels[row];
    char digits[48];
    const char *name = digits;
    size_t length;
    if (isnan(label) && batch->bytes) {
        name = batch->bytes + batch->offsets[row];
        length = batch->offsets[row + 1] - batch->offsets[row];
    } else if (label == truncf(label) && fabsf(label) < 0x1p24f) {
        length = (size_t)snprintf(digits, sizeof digits, "%ld", (long)label);
    } else {
        return pskv_fail(error, PSKV_ERR_DATA,
                         "the label %g is not a class: expected a name or a whole number "
                         "below 2^24 (is --label-column right?)",
                         label);
    }
    uint32_t number = 0;
    pskv_status status = find_class(l, name, length, &number, error);
    if (status != PSKV_OK)
        return status;
    return pskv_pile_add(&l->examples->labels, &number, sizeof number, error);
}

static pskv_status no_labels(const loading *l, pskv_error *error)
{
    if (l->info.format == PSKV_FORMAT_IDX)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s: found no labels file: its name must be that of the images, with "
                         "\"labels\" for \"images\" and \"idx1\" for \"idx3\"",
                         l->path);
    return pskv_reader_no_label_column(l->path, error);
}

static pskv_status add_batch(loading *l, const pskv_batch *batch, pskv_error *error)
{
    if (!batch->labels)
        return no_labels(l, error);
    for (uint64_t row = 0; row < batch->count; row++) {
        pskv_status status = add_label(l, batch, row, error);
        if (status == PSKV_ERR_DATA)
            return pskv_reader_blame(l->reader, batch->origins[row], error);
        if (status != PSKV_OK)
            return status;
    }
    pskv_examples *examples = l->examples;
    size_t count = batch->count * batch->width;
    examples->count += batch->count;
    if (!examples->as_bytes) {
        for (size_t i = 0; i < count; i++)
            examples->missing_values += isnan(batch->values[i]) != 0;
        return pskv_pile_add(&examples->values, batch->values, count * sizeof(float), error);
    }
    uint8_t *bytes = pskv_pile_extend(&examples->values, count, error);
    if (!bytes)
        return PSKV_ERR_MEMORY;
    for (size_t i = 0; i < count; i++)
        bytes[i] = (uint8_t)batch->values[i];
    return PSKV_OK;
}

static pskv_status open_as(loading *l, const pskv_reader_options *options, pskv_error *error)
{
    pskv_reader_free(l->reader);
    l->reader = NULL;
    return pskv_reader_open_examples(l->path, options, PSKV_FORMAT_CSV, &l->reader, &l->info,
                                     error);
}

static pskv_status open_reader(loading *l, pskv_reader_options options, pskv_error *error)
{
    options.labels = PSKV_LABELS_NAMES;
    options.refuse_infinity = 1;
    pskv_status status = open_as(l, &options, error);
    if (status != PSKV_OK)
        return status;
    if (l->info.format != PSKV_FORMAT_CSV && l->info.format != PSKV_FORMAT_IDX)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s: the dense models read only IDX and CSV files; for libsvm use --model "
                         "logistic or fm",
                         l->path);
    if (l->training || !l->schema->columns || !l->info.columns)
        return PSKV_OK;
    /* A test file may have its columns in another order. */
    options.columns = (const char *const *)l->schema->columns;
    options.label_column = l->schema->label_column;
    options.ignore_columns = NULL;
    return open_as(l, &options, error);
}

static pskv_status read_all(loading *l, pskv_error *error)
{
    if (l->info.header && !l->info.label_column)
        return no_labels(l, error);
    l->examples->as_bytes = l->info.idx_type == IDX_BYTES;
    pskv_batch batch = PSKV_BATCH_INIT;
    pskv_status status;
    while ((status = pskv_reader_next_batch(l->reader, BATCH_ROWS, &batch, error)) == PSKV_OK &&
           batch.count)
        if ((status = add_batch(l, &batch, error)) != PSKV_OK)
            break;
    if (status == PSKV_OK && !l->examples->count)
        return pskv_fail(error, PSKV_ERR_DATA, "%s: there are no examples in it", l->path);
    if (status == PSKV_OK && !l->info.width)
        return pskv_fail(error, PSKV_ERR_DATA, "%s: there are labels but no features", l->path);
    return status;
}

static int compare_classes(const void *a, const void *b)
{
    return strverscmp((*(pskv_class *const *)a)->name, (*(pskv_class *const *)b)->name);
}

/* Renumbers the classes by name, so that digit 3 is output 3 whatever the order of the file. */
static void sort_classes(pskv_schema *schema, pskv_examples *examples)
{
    size_t count = schema->classes.count, cursor = 0;
    pskv_class **sorted = schema->sorted_classes = pskv_memory_new(count, sizeof(pskv_class *));
    uint32_t *renumbered = pskv_memory_new(count, sizeof *renumbered);
    for (size_t i = 0; i < count; i++)
        sorted[i] = pskv_map_next(&schema->classes, &cursor);
    qsort(sorted, count, sizeof(pskv_class *), compare_classes);
    for (uint32_t i = 0; i < count; i++) {
        renumbered[sorted[i]->number] = i;
        sorted[i]->number = i;
    }
    uint32_t *labels = examples->labels.data;
    for (uint64_t i = 0; i < examples->count; i++)
        labels[i] = renumbered[labels[i]];
    free(renumbered);
}

/* The columns of a table each have their own unit; the pixels of an image share one. */
static void measure_scales(pskv_schema *schema, const pskv_examples *examples, bool by_column)
{
    size_t width = schema->width, groups = by_column ? width : 1;
    pskv_moments *all = pskv_memory_new(groups, sizeof *all);
    if (examples->as_bytes) {
        uint64_t times[256] = {0};
        const uint8_t *bytes = examples->values.data;
        for (size_t i = 0; i < examples->values.size; i++)
            times[bytes[i]]++;
        for (int value = 0; value < 256; value++)
            pskv_moments_add(all, value, (double)times[value]);
    } else {
        const float *values = examples->values.data;
        for (size_t i = 0; i < examples->count * width; i++)
            pskv_moments_add(&all[i % groups], values[i], 1);
    }
    schema->mean = pskv_memory_new(width, sizeof(float));
    schema->scale = pskv_memory_new(width, sizeof(float));
    for (size_t i = 0; i < width; i++) {
        const pskv_moments *m = &all[i % groups];
        schema->mean[i] = (float)m->mean;
        schema->scale[i] = pskv_moments_scale(m);
    }
    free(all);
}

static void copy_columns(pskv_schema *schema, const pskv_reader_info *info)
{
    schema->width = info->width;
    if (!info->columns)
        return;
    schema->label_column = pskv_memory_string(info->label_column);
    schema->columns = pskv_memory_new(info->width + 1, sizeof(char *));
    for (size_t i = 0; i < info->width; i++)
        schema->columns[i] = pskv_memory_string(info->columns[i]);
}

pskv_status pskv_examples_load_training(const char *path, const pskv_reader_options *options,
                                        bool speak, pskv_schema *schema, pskv_examples *examples,
                                        pskv_error *error)
{
    loading l = {.path = path, .training = true, .schema = schema, .examples = examples};
    pskv_status status = open_reader(&l, *options, error);
    if (status == PSKV_OK && speak)
        pskv_reader_notes_print(&l.info);
    if (status == PSKV_OK)
        status = read_all(&l, error);
    if (status == PSKV_OK && schema->classes.count < 2)
        status = pskv_fail(error, PSKV_ERR_DATA,
                           "%s: all examples have the same label: is --label-column right?", path);
    if (status == PSKV_OK) {
        copy_columns(schema, &l.info);
        sort_classes(schema, examples);
        measure_scales(schema, examples, l.info.format == PSKV_FORMAT_CSV);
    }
    pskv_reader_free(l.reader);
    return status;
}

pskv_status pskv_examples_load_test(const char *path, const pskv_reader_options *options,
                                    pskv_schema *schema, pskv_examples *examples, pskv_error *error)
{
    loading l = {.path = path, .schema = schema, .examples = examples};
    pskv_status status = open_reader(&l, *options, error);
    if (status == PSKV_OK)
        pskv_reader_notes_print(&l.info);
    if (status == PSKV_OK && l.info.width && l.info.width != schema->width)
        status = pskv_fail(error, PSKV_ERR_DATA,
                           "%s: its examples have %zu features, but the training examples have "
                           "%zu: give --test data with the same features",
                           path, (size_t)l.info.width, schema->width);
    if (status == PSKV_OK)
        status = read_all(&l, error);
    pskv_reader_free(l.reader);
    return status;
}

void pskv_examples_free(pskv_examples *examples)
{
    pskv_pile_free(&examples->labels);
    pskv_pile_free(&examples->values);
}

void pskv_schema_free(pskv_schema *schema)
{
    size_t cursor = 0;
    for (pskv_class *class; (class = pskv_map_next(&schema->classes, &cursor));)
        free(class);
    pskv_map_clear(&schema->classes);
    free(schema->sorted_classes);
    for (char **name = schema->columns; name && *name; name++)
        free(*name);
    free(schema->columns);
    free(schema->label_column);
    free(schema->mean);
    free(schema->scale);
}

void pskv_examples_feed(const pskv_examples *examples, const pskv_schema *schema,
                        const uint64_t *indices, size_t rows, pskv_network *network)
{
    size_t width = schema->width;
    const float *mean = schema->mean, *scale = schema->scale;
    for (size_t row = 0; row < rows; row++) {
        float *restrict input = network->input + row * width;
        network->labels[row] = ((const uint32_t *)examples->labels.data)[indices[row]];
        if (examples->as_bytes) {
            const uint8_t *bytes = (const uint8_t *)examples->values.data + indices[row] * width;
            for (size_t i = 0; i < width; i++)
                input[i] = ((float)bytes[i] - mean[i]) * scale[i];
        } else {
            const float *values = (const float *)examples->values.data + indices[row] * width;
            for (size_t i = 0; i < width; i++)
                input[i] = isnan(values[i]) ? 0 : (values[i] - mean[i]) * scale[i];
        }
    }
}
