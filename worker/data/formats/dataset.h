/* A dataset: its files, and what their first bytes say about how to read them. It is the same for
 * every shard, and reading does not change it. */
#pragma once

#include "worker/data/io/source.h"

typedef struct pskv_data_file {
    pskv_stored stored;
    pskv_stored companion; /* a RecordIO index or IDX labels; its path is NULL if there is none */
    uint64_t number;       /* for pskv_origin: the files before it, without markers */
    uint64_t data_start;   /* the offset after any header */
    /* What shards divide: records in a counted dataset, else bytes as stored. */
    uint64_t extent;
    /* Records cannot be found from the middle: gzip, UTF-16, line breaks within quotes. */
    bool sequential;
    void *layout; /* what the format found; freed by its `free_layout` */
} pskv_data_file;

/* The dataset owns all its pointers except `format`. */
typedef struct pskv_dataset {
    const struct pskv_file_format *format;
    pskv_reader_options options; /* its strings are NULL once the dataset is open */
    pskv_data_file *files;
    size_t num_files;
    const pskv_data_file *first; /* the first file with content, which the others must agree with */
    const struct pskv_dataset *like; /* the dataset whose columns this takes; NULL once open */
    bool counted;                    /* every file says how many records it has */
    uint64_t extent, file_bytes;
    size_t num_ids; /* CSV: per row */
    /* For test data; set these two once the dataset is open. An absent label is then NaN. */
    bool may_miss_labels; /* CSV: a label's field may be missing */
    bool lacks_labels;    /* libsvm: rows begin with their features */
    pskv_reader_info info;
    char notes[1024];
} pskv_dataset;

void pskv_dataset_close(pskv_dataset *dataset);

/* Adds a line about `file` for the user. Past the first few, lines are dropped. */
void pskv_dataset_note(pskv_dataset *dataset, const pskv_data_file *file, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Puts the file, and the line or the offset, before the message of a PSKV_ERR_DATA. Returns
 * `status`. Lines are counted only now, as a shard starts in the middle of a file. */
pskv_status pskv_dataset_blame(const pskv_dataset *dataset, const pskv_data_file *file,
                               uint64_t offset, pskv_status status, pskv_error *error);
