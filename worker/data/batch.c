/* Parsed batches: records in, the arrays of a pskv_batch out. */
#include <math.h>

#include "common/base/error.h"
#include "common/base/sized.h"
#include "worker/data/reader.h"

void pskv_rows_free(pskv_rows *rows)
{
    pskv_byte_vector_free(&rows->labels);
    pskv_byte_vector_free(&rows->weights);
    pskv_byte_vector_free(&rows->ids);
    pskv_byte_vector_free(&rows->offsets);
    pskv_byte_vector_free(&rows->indices);
    pskv_byte_vector_free(&rows->values);
    pskv_byte_vector_free(&rows->bytes);
    pskv_byte_vector_free(&rows->origins);
    pskv_byte_vector_free(&rows->scratch);
}

static pskv_status empty_rows(pskv_rows *rows, pskv_error *error)
{
    rows->count = rows->num_labels = rows->minus_ones = 0;
    rows->labels.size = rows->weights.size = rows->ids.size = rows->offsets.size = 0;
    rows->indices.size = rows->values.size = rows->bytes.size = rows->origins.size = 0;
    return pskv_byte_vector_add(&rows->offsets, &(uint64_t){0}, sizeof(uint64_t), error);
}

static pskv_status make_binary(pskv_rows *rows, pskv_error *error)
{
    float *labels = rows->labels.data;
    for (uint64_t i = rows->count * rows->num_labels; i < rows->labels.size / sizeof(float); i++) {
        if (isnan(labels[i])) /* missing, which the format has allowed */
            continue;
        if (labels[i] != 0 && labels[i] != 1 && labels[i] != -1)
            return pskv_fail(error, PSKV_ERR_DATA, "expected a label of 0, 1 or -1, found %g",
                             labels[i]);
        rows->minus_ones += labels[i] < 0;
        labels[i] = labels[i] > 0 ? 1 : 0;
    }
    return PSKV_OK;
}

static void fill_rows(pskv_reader *reader, uint64_t max_rows)
{
    const pskv_dataset *dataset = &reader->dataset;
    pskv_rows *rows = &reader->rows;
    pskv_error *failure = &reader->failure;
    for (pskv_status status = empty_rows(rows, failure); !status && rows->count < max_rows;) {
        pskv_record_entry entry;
        const char *data;
        pskv_reader_read(reader, &entry, &data);
        if (!data)
            return;
        status = dataset->format->parse(dataset, &entry, data, rows, failure);
        if (status == PSKV_OK && dataset->options.labels == PSKV_LABELS_BINARY)
            status = make_binary(rows, failure);
        pskv_origin origin = {dataset->files[entry.file].number, entry.offset};
        if (status == PSKV_OK)
            status = pskv_byte_vector_add(&rows->origins, &origin, sizeof origin, failure);
        if (status != PSKV_OK)
            pskv_dataset_blame(dataset, &dataset->files[entry.file], entry.offset, status, failure);
        rows->count++;
    }
}

pskv_status pskv_reader_next_batch(pskv_reader *reader, uint64_t max_rows, pskv_batch *batch,
                                   pskv_error *error)
{
    if (!reader || !max_rows)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, reader ? "max_rows is 0" : "reader is NULL");
    pskv_status status = pskv_sized_check(batch, "pskv_batch", error);
    if (status != PSKV_OK)
        return status;
    fill_rows(reader, max_rows);
    if (reader->failure.status != PSKV_OK)
        return pskv_reader_result(reader, error);
    /* A vector has memory only if the format has put something in it. */
    const pskv_rows *rows = &reader->rows;
    pskv_batch made = {
        .count = rows->count,
        .num_labels = rows->num_labels,
        .width = reader->dataset.info.width,
        .labels = rows->labels.data,
        .weights = rows->weights.data,
        .ids = rows->ids.data,
        .offsets = rows->indices.data || rows->bytes.data ? rows->offsets.data : NULL,
        .indices = rows->indices.data,
        .values = rows->values.data,
        .bytes = rows->bytes.data,
        .origins = rows->origins.data,
        .minus_ones = rows->minus_ones,
        .num_ids = rows->count ? rows->ids.size / sizeof(uint64_t) / rows->count : 0};
    pskv_sized_write(batch, &made, sizeof made);
    return PSKV_OK;
}
