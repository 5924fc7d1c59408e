#include "worker/cli/train/sparse/model_file.h"

#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/checkpoint/safetensors.h"
#include "common/tensor/dtype.h"
#include "worker/cli/train/model_writer.h"

/* Of the ids and rows in one request. */
#define BLOCK_BYTES (1 << 20)

typedef struct table_reader {
    pskv_store *store;
    pskv_dtype dtype;
    uint32_t dim;
    size_t row_bytes, block_rows;
    void *block;          /* room for `block_rows` rows */
    pskv_byte_vector ids; /* of all rows, rising */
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

/* Writes all but the rows. With the widest elements first, every tensor is aligned. */
static pskv_status write_start(pskv_whole_file *file, const table_reader *table,
                               const pskv_learner *learner, pskv_error *error)
{
    const pskv_features *features = &learner->input->features;
    size_t width = features->width, num_rows = count_ids(table), count = 2;
    float *mean = pskv_memory_new(2 * width + 1, sizeof *mean), *scale = mean + width;
    for (size_t i = 0; i < width; i++) {
        mean[i] = features->numeric[i] ? features->mean[i] : 0;
        scale[i] = features->numeric[i] ? features->scale[i] : 1;
    }
    pskv_model_tensor tensors[5] = {
        {PSKV_FEATURES_KEY ".ids", "U64", 1, {num_rows}, table->ids.size, table->ids.data},
        pskv_model_tensor_vector(PSKV_BIAS_KEY, &learner->bias, 1),
    };
    if (width > 0) {
        tensors[count++] = pskv_model_tensor_vector("input.mean", mean, width);
        tensors[count++] = pskv_model_tensor_vector("input.scale", scale, width);
    }
    tensors[count++] = (pskv_model_tensor){.name = PSKV_FEATURES_KEY ".rows",
                                           .dtype = pskv_safetensors_dtype(table->dtype),
                                           .ndim = 2,
                                           .shape = {num_rows, table->dim},
                                           .bytes = num_rows * table->row_bytes};
    json_t *columns = width > 0 ? describe_columns(features) : NULL;
    pskv_status status = pskv_model_writer_write(file, tensors, count, "csv", columns, error);
    free(mean);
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
        status = write_start(&file, &table, learner, error);
    if (status == PSKV_OK)
        status = write_rows(&file, &table, error);
    status = pskv_whole_file_close(&file, status, error);
    pskv_byte_vector_free(&table.ids);
    free(table.block);
    return status;
}
