/* What a file format provides. Errors of `check` and `parse` say only what is wrong: the caller
 * adds where. */
#pragma once

#include "worker/data/formats/dataset.h"
#include "worker/data/io/range.h"

/* A record, apart from its bytes. */
typedef struct pskv_record_entry {
    uint64_t offset, key;
    uint32_t file, size;
    float label; /* IDX */
    uint32_t label_was_rounded;
} pskv_record_entry;

/* Where a format is within one file. */
typedef struct pskv_scan {
    const pskv_dataset *dataset;
    const pskv_data_file *file;
    pskv_source source, companion;
    /* In the unit of the file's extent: `begin` advances, and a record belongs to the scan if it
     * starts before `end`. */
    pskv_range range;
    bool whole_file;         /* no other reader starts in the middle of this file */
    pskv_byte_vector joined; /* for a record that is stored in parts */
} pskv_scan;

/* The arrays of a pskv_batch, while it is built. A format leaves empty what it lacks. */
typedef struct pskv_rows {
    uint64_t count, num_labels, minus_ones;
    pskv_byte_vector labels, weights, ids, offsets, indices, values, bytes, origins;
    pskv_byte_vector scratch; /* for the format, within one row */
    /* Statistics to collect, by feature. Each array is borrowed, and may be NULL. */
    struct pskv_csv_evidence *evidence; /* for columns of unknown kind */
    struct pskv_csv_rounding *rounding; /* for numeric columns */
} pskv_rows;

typedef struct pskv_file_format {
    pskv_format id;
    const char *name;
    bool is_text;
    /* Fills in `file` from `source`, which has content and is at its start. */
    pskv_status (*inspect)(pskv_dataset *dataset, pskv_data_file *file, pskv_source *source,
                           pskv_error *error);
    /* Moves to the first record that starts in the scan's range. */
    pskv_status (*start)(pskv_scan *scan, pskv_error *error);
    /* Leaves `*data` NULL at the end of the range. The bytes last until the next call. */
    pskv_status (*next)(pskv_scan *scan, pskv_record_entry *entry, const char **data,
                        pskv_error *error);
    /* Whether a record that is handed out unparsed is well formed. May be NULL. */
    pskv_status (*check)(const pskv_dataset *dataset, const pskv_record_entry *entry,
                         const char *data, pskv_error *error);
    /* Adds a row to the vectors; the caller counts it. */
    pskv_status (*parse)(const pskv_dataset *dataset, const pskv_record_entry *entry,
                         const char *data, pskv_rows *rows, pskv_error *error);
    void (*free_layout)(void *layout);
} pskv_file_format;

extern const pskv_file_format pskv_format_lines, pskv_format_libsvm, pskv_format_csv,
    pskv_format_recordio, pskv_format_idx;

/* Each sets `path` to the companion that would belong to the data file `of`, if its name allows
 * one. `path` has PATH_MAX bytes. */
bool pskv_recordio_index_path(const char *of, char *path);
bool pskv_idx_labels_path(const char *of, char *path);

/* Each says whether a file that starts with `bytes` is in its format. */
bool pskv_recordio_recognise(const char *bytes, size_t size);
bool pskv_idx_recognise(const char *bytes, size_t size);
bool pskv_libsvm_recognise(const char *bytes, size_t size);
/* Fails if the line is libffm's `label field:index:value...`, which no format reads. */
pskv_status pskv_libffm_refuse(const char *line, size_t size, pskv_error *error);

/* The remedy for a whole number that float32 would change. */
#define PSKV_ACCEPT_ROUNDING "accept rounding (--allow-rounding)"

/* Adds the row's bytes, and the offset at which they end. */
static inline pskv_status pskv_rows_add_bytes(pskv_rows *rows, const char *bytes, size_t size,
                                              pskv_error *error)
{
    uint64_t end = rows->bytes.size + size;
    pskv_status status = pskv_byte_vector_add(&rows->bytes, bytes, size, error);
    return status == PSKV_OK ? pskv_byte_vector_add(&rows->offsets, &end, sizeof end, error)
                             : status;
}
