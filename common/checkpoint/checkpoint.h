/* A checkpoint on disk: writing its manifest, and reading it back. docs/checkpoints.md has the
 * format. Errors name the file at fault. */
#pragma once

#include "common/base/map.h"
#include "common/checkpoint/directory.h"
#include "common/checkpoint/lineage.h"
#include "common/checkpoint/saved_file.h"
#include "common/checkpoint/saved_key.h"

#define PSKV_CHECKPOINT_FORMAT 2

typedef struct pskv_file_name {
    char text[40];
} pskv_file_name;
pskv_file_name pskv_part_name(uint32_t partition);

/* What the workers have to save. */
typedef struct pskv_workers_share {
    pskv_lineage lineage;
    const pskv_bytes *states;
    uint32_t count;
    uint32_t num_servers;            /* of their job */
    const pskv_key_spec *compressed; /* the keys for which each worker has a residual */
    size_t num_compressed;
    /* Appends all the elements of one residual to the file. */
    pskv_status (*fetch)(void *context, const pskv_key_spec *spec, uint32_t rank, pskv_file *file,
                         pskv_error *error);
    void *context;
} pskv_workers_share;

/* Writes the workers' file and the manifest into a draft that has the parts. `keys` is an array
 * of saved keys in JSON, and stays the caller's. */
pskv_status pskv_manifest_write(const pskv_path *draft, json_t *keys, const pskv_digest *parts,
                                uint32_t num_parts, const pskv_workers_share *workers,
                                pskv_error *error);

/* The arrays of a run of a dense key's elements, or of some of a table's rows. */
typedef struct pskv_saved_piece {
    uint32_t key, file;
    uint64_t first; /* element; for a table it only tells pieces apart */
    uint64_t count; /* elements or rows */
    uint64_t num_candidates;
    uint64_t offsets[PSKV_NUM_ARRAYS]; /* in the file; 0 for an array that is not there */
} pskv_saved_piece;

typedef struct pskv_saved_residual {
    uint32_t key, rank;
    uint64_t offset; /* in the workers' file */
} pskv_saved_residual;

/* The caller reads every field. */
typedef struct pskv_checkpoint {
    pskv_path path;
    uint32_t format;
    char created[32];
    uint32_t num_workers, num_parts;
    uint32_t num_servers; /* 0 if the manifest does not say: then each server wrote one part */
    pskv_saved_key *keys;
    size_t num_keys;
    pskv_map keys_by_name;
    pskv_saved_file *files;   /* the parts, then the workers' */
    pskv_saved_piece *pieces; /* by key, then by first element */
    size_t num_pieces;
    size_t *first_pieces; /* of each key, and then num_pieces */
    pskv_saved_residual *residuals;
    size_t num_residuals;
} pskv_checkpoint;

/* Opens the checkpoint at `path`, which pskv_directory_newest gave, and checks its structure. With
 * `verify`, it first reads every byte against its checksum. Close it even after a failure. */
pskv_status pskv_checkpoint_open(const pskv_path *path, bool verify, pskv_checkpoint *checkpoint,
                                 pskv_error *error);
void pskv_checkpoint_close(pskv_checkpoint *checkpoint);
/* Reads every byte of one of the `files` against its checksum. */
pskv_status pskv_checkpoint_verify(const pskv_checkpoint *checkpoint, uint32_t number,
                                   pskv_error *error);

/* The elements of a dense key, or the rows of a table. */
uint64_t pskv_checkpoint_count(const pskv_checkpoint *checkpoint, size_t key);
/* A table's candidates, and the rows that it had lost by then. */
pskv_status pskv_checkpoint_table_counts(const pskv_checkpoint *checkpoint, size_t key,
                                         uint64_t *candidates, pskv_dropped_rows *dropped,
                                         pskv_error *error);
/* Reads `count` units of a piece's array, from its `first`. */
pskv_status pskv_checkpoint_read(const pskv_checkpoint *checkpoint, const pskv_saved_piece *piece,
                                 pskv_array array, uint64_t first, size_t count, void *data,
                                 pskv_error *error);
/* Each saved rank's bytes; NULL for one that gave none. Release them with free. */
pskv_status pskv_checkpoint_states(const pskv_checkpoint *checkpoint, pskv_bytes **states,
                                   pskv_error *error);

/* manifest.c and index.c: the steps of opening. */
pskv_status pskv_manifest_read(pskv_checkpoint *checkpoint, pskv_error *error);
pskv_status pskv_checkpoint_index(pskv_checkpoint *checkpoint, pskv_error *error);
