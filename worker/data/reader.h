/* The inside of a pskv_reader: one shard of a dataset, in the files' order or shuffled. */
#pragma once

#include "common/tensor/kernels.h"
#include "worker/data/shuffle.h"

/* A place in a shard. In the files' order, it is a file's index and the cursor's place in that
 * file. Shuffled, it is pskv_shuffle's `first_block` and `taken`. */
typedef struct pskv_reader_place {
    uint64_t major, minor;
} pskv_reader_place;

struct pskv_reader {
    const pskv_kernels *kernels;
    pskv_dataset dataset;
    pskv_shard_options shard;
    pskv_record_cursor cursor;
    pskv_shuffle shuffle;
    pskv_reader_place place; /* used only in the files' order */
    uint64_t file_start;     /* the extent of the files before the place's file */
    bool in_file;            /* the cursor is at `place` */
    pskv_rows rows;
    pskv_error failure; /* its status is PSKV_OK while there is none */
    bool has_files_hash;
    uint64_t files_hash, times_hash;
    uint64_t records_hash; /* of the records given since the shard's start */
    bool lacks_history;    /* restored from a position without `records_hash` */
};

pskv_reader_place pskv_reader_tell(const pskv_reader *reader);
/* Forgets any failure and the records given so far, and goes on from `place` in `reader->shard` at
 * the next read. */
void pskv_reader_seek(pskv_reader *reader, pskv_reader_place place);

/* Sets `files_hash`, of the files' sizes and a sample of their bytes, and `times_hash`. */
pskv_status pskv_reader_hash_files(pskv_reader *reader, pskv_error *error);

/* Reports `reader->failure`, if there is one. */
pskv_status pskv_reader_result(const pskv_reader *reader, pskv_error *error);
/* Sets `*data` to NULL at the end of the shard, and after a failure, which it keeps in
 * `failure`. */
void pskv_reader_read(pskv_reader *reader, pskv_record_entry *entry, const char **data);
/* For a fault that the caller found in a record: puts its file and line before the message, and
 * returns PSKV_ERR_DATA. */
pskv_status pskv_reader_blame(const pskv_reader *reader, pskv_origin origin, pskv_error *error);

void pskv_rows_free(pskv_rows *rows);
