#include "worker/cli/train/sparse/model_file.h"

#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/checkpoint/export_sum.h"
#include "common/tensor/dtype.h"
#include "worker/cli/checkpoint/export_header.h"
#include "worker/cli/common/whole_file.h"

/* Of the ids and rows in one request. */
#define BLOCK_BYTES (1 << 20)

typedef struct table_reader {
    pskv_store *store;
    pskv_dtype dtype;
    uint32_t dim;
    size_t row_bytes, block_rows;
    void *block;          /* room for `block_rows` rows */
    pskv_byte_vector ids; /* of all rows, rising */
    uint64_t sum;         /* of all rows, for the checksum */
} table_reader;

static size_t count_ids(const table_reader *table)
{
    return table->ids.size / sizeof(uint64_t);
}

static int compare_ids(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* A scan's order is not the file's, and the rows may not fit in this worker. So only the ids are
 * kept, and write_rows asks for the rows again. */
static pskv_status list_ids(table_reader *table, pskv_error *error)
{
    pskv_row_scan scan = {sizeof scan, PSKV_FEATURES_KEY, table->dtype,
                          table->dim,  table->block_rows, .out = table->block};
    do {
        pskv_status status =
            pskv_byte_vector_reserve(&table->ids, scan.capacity * sizeof *scan.ids, error);
        if (status != PSKV_OK)
            return status;
        scan.ids = (uint64_t *)table->ids.data + count_ids(table);
        if ((status = pskv_scan_rows(table->store, &scan, error)) != PSKV_OK)
            return status;
        table->sum += pskv_export_sum_rows(scan.ids, table->block, scan.count, table->row_bytes);
        table->ids.size += scan.count * sizeof *scan.ids;
    } while (scan.count > 0);
    qsort(table->ids.data, count_ids(table), sizeof *scan.ids, compare_ids);
    return PSKV_OK;
}

static pskv_status write_rows(pskv_whole_file *file, const table_reader *table, pskv_error *error)
{
    pskv_call_options options = PSKV_CALL_OPTIONS_INIT;
    options.no_create = 1;
    pskv_row_item rows = {PSKV_FEATURES_KEY, table->dtype, table->dim, .out = table->block};
    pskv_status status = PSKV_OK;
    for (size_t first = 0; first < count_ids(table) && status == PSKV_OK; first += rows.count) {
        rows.ids = (const uint64_t *)table->ids.data + first;
        rows.count = PSKV_MIN(count_ids(table) - first, table->block_rows);
        status = pskv_pull_rows(table->store, &rows, 1, &options, error);
        if (status == PSKV_OK)
            status = pskv_whole_file_write(file, rows.out, rows.count * table->row_bytes, error);
    }
    return status;
}

/* Names serve if they are distinct, and JSON can hold them. */
static bool has_usable_names(const pskv_features *features)
{
    json_t *names = json_object();
    for (size_t i = 0; features->names && i < features->width; i++)
        json_object_set_new(names, features->names[i], json_null());
    bool usable = json_object_size(names) == features->width;
    json_decref(names);
    return usable;
}

static json_t *describe_columns(const pskv_features *features)
{
    bool by_name = has_usable_names(features);
    json_t *all = json_array(), *numeric = json_array();
    for (size_t i = 0; i < features->width; i++) {
        json_t *column =
            by_name ? json_string(features->names[i]) : json_integer(features->column_numbers[i]);
        if (features->numeric[i])
            json_array_append(numeric, column);
        json_array_append_new(all, column);
    }
    return json_pack("{s:o, s:o}", "columns", all, "numeric_columns", numeric);
}

enum {
    TABLE,
    BIAS,
    MEAN,
    SCALE,
    MOST_KEYS
};

/* What the file has. Only for CSV does that include the last two keys. */
typedef struct contents {
    pskv_saved_key keys[MOST_KEYS];
    const float *values[MOST_KEYS]; /* of the dense keys */
    pskv_export_tensor tensors[MOST_KEYS + 1];
    size_t num_tensors;
} contents;

static void add_table(contents *all, const table_reader *table, pskv_table_options options)
{
    pskv_saved_key *key = &all->keys[TABLE];
    key->spec = (pskv_key_spec){.name = (char *)PSKV_FEATURES_KEY,
                                .table = true,
                                .dtype = table->dtype,
                                .ndim = 1,
                                .shape = {table->dim},
                                .count = table->dim,
                                .fill = options.init,
                                .std = options.std,
                                .seed = options.seed,
                                .missing = options.missing};
    all->tensors[all->num_tensors++] =
        (pskv_export_tensor){key, PSKV_ARRAY_IDS, .count = count_ids(table)};
    all->tensors[all->num_tensors++] =
        (pskv_export_tensor){key, PSKV_ARRAY_VALUE, count_ids(table), .sum = table->sum};
}

static void add_vector(contents *all, size_t key, const char *name, const float *values,
                       uint64_t count)
{
    all->keys[key].spec = (pskv_key_spec){
        .name = (char *)name, .dtype = PSKV_FLOAT32, .ndim = 1, .shape = {count}, .count = count};
    all->values[key] = values;
    all->tensors[all->num_tensors++] =
        (pskv_export_tensor){&all->keys[key], PSKV_ARRAY_VALUE, count,
                             .sum = pskv_export_sum_dense(values, count * sizeof *values)};
}

/* `room` is for twice the features' width. */
static void add_columns(contents *all, const pskv_features *features, float *room,
                        pskv_safetensors *header)
{
    float *mean = room, *scale = room + features->width;
    for (size_t i = 0; i < features->width; i++) {
        mean[i] = features->numeric[i] ? features->mean[i] : 0;
        scale[i] = features->numeric[i] ? features->scale[i] : 1;
    }
    add_vector(all, MEAN, "input.mean", mean, features->width);
    add_vector(all, SCALE, "input.scale", scale, features->width);
    json_t *columns = describe_columns(features);
    char *text = pskv_memory_must_have(json_dumps(columns, JSON_COMPACT));
    pskv_safetensors_add_metadata(header, "csv", text);
    free(text);
    json_decref(columns);
}

static pskv_status write_tensor(pskv_whole_file *file, const table_reader *table,
                                const contents *all, const pskv_export_tensor *tensor,
                                pskv_error *error)
{
    if (tensor->key->spec.table && tensor->array == PSKV_ARRAY_VALUE)
        return write_rows(file, table, error);
    const void *bytes = tensor->key->spec.table ? (const void *)table->ids.data
                                                : all->values[tensor->key - all->keys];
    return pskv_whole_file_write(file, bytes, pskv_export_tensor_bytes(tensor), error);
}

static pskv_status write_all(pskv_whole_file *file, const table_reader *table,
                             const pskv_learner *learner, pskv_error *error)
{
    contents all = {0};
    pskv_status status =
        pskv_version(table->store, PSKV_FEATURES_KEY, &all.keys[TABLE].version, error);
    if (status == PSKV_OK)
        status = pskv_version(table->store, PSKV_BIAS_KEY, &all.keys[BIAS].version, error);
    if (status != PSKV_OK)
        return status;
    const pskv_features *features = &learner->input->features;
    float *scaling = pskv_memory_new(2 * features->width + 1, sizeof *scaling);
    pskv_safetensors header = {0};
    add_table(&all, table, pskv_learner_table_options(learner));
    add_vector(&all, BIAS, PSKV_BIAS_KEY, &learner->bias, 1);
    if (features->width > 0)
        add_columns(&all, features, scaling, &header);
    pskv_export_header_fill(&header, all.tensors, all.num_tensors);
    pskv_buffer *start = pskv_safetensors_finish(&header);
    status = pskv_whole_file_write(file, start->data, start->size, error);
    for (size_t i = 0; i < all.num_tensors && status == PSKV_OK; i++)
        status = write_tensor(file, table, &all, &all.tensors[i], error);
    pskv_buffer_unref(start);
    free(scaling);
    return status;
}

pskv_status pskv_sparse_model_file_write(const char *path, const pskv_learner *learner,
                                         pskv_error *error)
{
    table_reader table = {learner->loop->store, learner->loop->flags->dtype,
                          .dim = learner->feed->dim};
    table.row_bytes = table.dim * pskv_dtype_size(table.dtype);
    table.block_rows = BLOCK_BYTES / (sizeof(uint64_t) + table.row_bytes);
    table.block = pskv_memory_new(table.block_rows, table.row_bytes);
    pskv_whole_file file;
    pskv_status status = pskv_whole_file_open(path, &file, error);
    if (status == PSKV_OK && (status = list_ids(&table, error)) != PSKV_OK)
        pskv_error_prefix(error, "cannot list the features for %s", path);
    if (status == PSKV_OK)
        status = write_all(&file, &table, learner, error);
    status = pskv_whole_file_close(&file, status, error);
    pskv_byte_vector_free(&table.ids);
    free(table.block);
    return status;
}
