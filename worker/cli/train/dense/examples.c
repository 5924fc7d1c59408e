#include "worker/cli/train/dense/examples.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/stable_hash.h"
#include "common/base/text.h"
#include "worker/cli/common/reader_flags.h"
#include "worker/data/formats/lines.h"
#include "worker/data/reader.h"

enum {
    BATCH_ROWS = 256,
    MAX_CLASSES = 1 << 16,
    IDX_BYTES = 0x08
};

typedef struct loading {
    const char *path;
    const char *classes_owner; /* for a message; NULL while a new label makes a new class */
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
    if (l->classes_owner)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "no %s has the label %s: mend it, or leave the row out", l->classes_owner,
                         pskv_text_span_quote((pskv_text_span){name, length}).text);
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
    return pskv_byte_vector_add(&l->examples->labels, &number, sizeof number, error);
}

static pskv_status no_labels(const loading *l, pskv_error *error)
{
    if (l->info.format == PSKV_FORMAT_IDX)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s: found no labels file: its name must be that of the images, with "
                         "\"labels\" for \"images\" and \"idx1\" for \"idx3\"",
                         l->path);
    return pskv_fail(error, PSKV_ERR_DATA, "%s has no column of labels", l->path);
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
        return pskv_byte_vector_add(&examples->values, batch->values, count * sizeof(float), error);
    }
    uint8_t *bytes = pskv_byte_vector_extend(&examples->values, count, error);
    if (!bytes)
        return PSKV_ERR_MEMORY;
    for (size_t i = 0; i < count; i++)
        bytes[i] = (uint8_t)batch->values[i];
    return PSKV_OK;
}

static pskv_status check_format(const loading *l, pskv_error *error)
{
    if (l->info.format == PSKV_FORMAT_CSV || l->info.format == PSKV_FORMAT_IDX)
        return PSKV_OK;
    return pskv_fail(error, PSKV_ERR_DATA,
                     "%s: the dense models read only IDX and CSV files; for libsvm use --model "
                     "logistic or fm",
                     l->path);
}

static pskv_status read_all(loading *l, pskv_error *error)
{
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
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s: there are labels but no features: if there is more than one column, "
                         "name the delimiter (--delimiter)",
                         l->path);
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

/* The checkpoint's classes are the model's outputs, also those that this data lacks. */
static pskv_status take_saved_classes(loading *l, pskv_error *error)
{
    const char **saved = l->schema->features.classes;
    pskv_status status = PSKV_OK;
    for (size_t i = 0; saved && saved[i] && status == PSKV_OK; i++)
        status = find_class(l, saved[i], strlen(saved[i]), &(uint32_t){0}, error);
    l->classes_owner = saved ? "class of the checkpoint's model" : NULL;
    return status;
}

static pskv_status add_classes_to_features(pskv_schema *schema, pskv_error *error)
{
    size_t count = schema->classes.count;
    const char **names = pskv_memory_new(count, sizeof *names);
    for (size_t i = 0; i < count; i++)
        names[i] = schema->sorted_classes[i]->name;
    pskv_status status = pskv_features_add_classes(&schema->features, names, count, error);
    free(names);
    return status;
}

/* The columns of a table each have their own unit; the pixels of an image share one. The caller
 * frees the result, which has an element for each input. */
static pskv_moments *find_moments(const pskv_examples *examples, size_t width, bool by_column)
{
    size_t groups = by_column ? width : 1;
    pskv_moments *all = pskv_memory_new(width, sizeof *all);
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
    for (size_t i = groups; i < width; i++)
        all[i] = all[0];
    return all;
}

/* Takes the chief's means and scales. With `own_files` it measures all workers' data instead, since
 * a column may be constant in the chief's file alone. */
static pskv_status agree_on_scales(const loading *l, pskv_worker_group *group, bool own_files,
                                   pskv_error *error)
{
    pskv_features *features = &l->schema->features;
    size_t width = features->width, bytes = width * sizeof(float);
    pskv_moments *moments = find_moments(l->examples, width, l->info.format == PSKV_FORMAT_CSV);
    float *means = pskv_memory_new(2, bytes), *scales = means + width;
    for (size_t i = 0; i < width; i++) {
        means[i] = (float)moments[i].mean;
        scales[i] = pskv_moments_scale(&moments[i]);
    }
    pskv_status status = pskv_worker_group_broadcast(group, means, 2 * bytes, error);
    l->schema->means_hash = pskv_hash(means, bytes);
    if (status == PSKV_OK && own_files && features->source == PSKV_FEATURES_NEW) {
        status = pskv_features_measure(features, group, moments, error);
    } else if (features->source != PSKV_FEATURES_SAVED) {
        memcpy(features->mean, means, bytes);
        memcpy(features->scale, scales, bytes);
    }
    free(means);
    free(moments);
    return status;
}

pskv_status pskv_examples_load_training(pskv_worker_group *group, const pskv_train_flags *flags,
                                        const char *path, pskv_schema *schema,
                                        pskv_examples *examples, pskv_error *error)
{
    pskv_reader_options options = flags->reader.options;
    options.labels = PSKV_LABELS_NAMES;
    pskv_status status = pskv_features_open(group, flags, path, options, &schema->reader,
                                            &schema->info, &schema->features, error);
    loading l = {path, NULL, schema, examples, schema->reader, schema->info};
    if (status == PSKV_OK)
        status = check_format(&l, error);
    if (status == PSKV_OK && pskv_worker_group_prints(group))
        pskv_reader_notes_print(&l.info);
    if (status == PSKV_OK)
        status = take_saved_classes(&l, error);
    if (status == PSKV_OK)
        status = read_all(&l, error);
    if (status == PSKV_OK)
        status = pskv_features_check_rounding(&schema->features, group, path, l.reader, error);
    if (status != PSKV_OK)
        return status;
    if (schema->classes.count < 2)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s: all examples have the same label: is --label-column right?", path);
    schema->records_hash = l.reader->records_hash;
    sort_classes(schema, examples);
    if (!schema->features.classes && (status = add_classes_to_features(schema, error)) != PSKV_OK)
        return status;
    bool own_files = flags->num_parts == 1 && pskv_num_workers(group->store) > 1;
    return agree_on_scales(&l, group, own_files, error);
}

pskv_status pskv_examples_load_test(const char *path, const pskv_reader_options *given,
                                    pskv_schema *schema, pskv_examples *examples, pskv_error *error)
{
    loading l = {
        .path = path, .classes_owner = "training example", .schema = schema, .examples = examples};
    pskv_reader_options options = *given;
    options.labels = PSKV_LABELS_NAMES;
    options.like = schema->info.format == PSKV_FORMAT_CSV ? schema->reader : NULL;
    pskv_status status = pskv_reader_open_examples(path, &options, &l.reader, &l.info, error);
    if (status == PSKV_OK)
        status = check_format(&l, error);
    if (status == PSKV_OK)
        status = pskv_features_check_test(&schema->features, &schema->info, path, &l.info, error);
    if (status == PSKV_OK)
        pskv_reader_notes_print(&l.info);
    if (status == PSKV_OK && l.info.width && l.info.width != schema->features.width)
        status = pskv_fail(error, PSKV_ERR_DATA,
                           "%s: its examples have %zu features, but the training examples have "
                           "%zu: give --test data with the same features",
                           path, (size_t)l.info.width, schema->features.width);
    if (status == PSKV_OK)
        status = read_all(&l, error);
    pskv_reader_free(l.reader);
    return status;
}

void pskv_examples_free(pskv_examples *examples)
{
    pskv_byte_vector_free(&examples->labels);
    pskv_byte_vector_free(&examples->values);
}

void pskv_schema_free(pskv_schema *schema)
{
    size_t cursor = 0;
    for (pskv_class *class; (class = pskv_map_next(&schema->classes, &cursor));)
        free(class);
    pskv_map_clear(&schema->classes);
    free(schema->sorted_classes);
    pskv_reader_free(schema->reader);
    pskv_features_free(&schema->features);
}

void pskv_examples_feed(const pskv_examples *examples, const pskv_schema *schema,
                        const uint64_t *indices, size_t rows, pskv_network *network)
{
    size_t width = schema->features.width;
    const float *mean = schema->features.mean, *scale = schema->features.scale;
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
