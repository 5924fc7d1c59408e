/* Reading a checkpoint on disk. docs/checkpoints.md has the format. Errors name the file at fault.
 *
 * Its parts lie in layers. Layer 0 is a full save, and each later one has what a save found
 * changed.
 */
#pragma once

#include "common/base/map.h"
#include "common/checkpoint/directory.h"
#include "common/checkpoint/lineage.h"
#include "common/checkpoint/saved_file.h"
#include "common/checkpoint/saved_key.h"

#define PSKV_CHECKPOINT_FORMAT 2
#define PSKV_MAX_CHANGES 32

typedef struct pskv_file_name {
    char text[40];
} pskv_file_name;
pskv_file_name pskv_part_name(uint32_t partition, uint32_t layer);

/* The saves that a checkpoint is made of. Each has a random id, which is never 0. */
typedef struct pskv_chain {
    uint64_t id; /* of the last; 0 in format 1 */
    uint32_t num_changes;
    uint64_t since[PSKV_MAX_CHANGES]; /* layer n + 1 has what changed since that save */
} pskv_chain;

/* The arrays of a run of a dense key's elements, or of some of a table's rows. */
typedef struct pskv_saved_piece {
    uint32_t key, file, layer;
    uint32_t chunk; /* of a table */
    uint64_t first; /* element; for a table it only tells pieces apart */
    uint64_t count; /* elements or rows */
    uint64_t num_candidates, num_removed;
    uint64_t offsets[PSKV_NUM_ARRAYS]; /* in the file; 0 for an array that is not there */
    pskv_chunk_counts counts;
} pskv_saved_piece;

typedef struct pskv_saved_residual {
    uint32_t key, rank;
    uint64_t offset; /* in the workers' file */
} pskv_saved_residual;

/* The caller reads every field. */
typedef struct pskv_checkpoint {
    pskv_path path;
    bool is_export; /* then `path` is its one file, which has been verified: see export_file.h */
    pskv_file_identity manifest;
    uint32_t format;
    char created[32];
    uint32_t num_workers, num_parts;
    uint32_t num_partitions; /* the parts that servers wrote, which each layer has */
    uint32_t num_servers;    /* 0 if the manifest does not say: then each server wrote one part */
    pskv_chain chain;
    pskv_saved_key *keys;
    size_t num_keys;
    pskv_map keys_by_name;
    pskv_saved_file *files; /* the parts of layer 0, the workers' file, and the later layers */
    uint32_t num_files;
    /* Those that no later layer has replaced, by key. A dense key's are in the order of their
     * elements. A table's are by chunk, and within that the latest layer's come first. */
    pskv_saved_piece *pieces;
    size_t num_pieces;
    size_t *first_pieces; /* of each key, and then num_pieces */
    pskv_saved_residual *residuals;
    size_t num_residuals;
} pskv_checkpoint;

/* Of a part among the `files`. */
static inline uint32_t pskv_checkpoint_file(const pskv_checkpoint *checkpoint, uint32_t part,
                                            uint32_t layer)
{
    return layer ? checkpoint->num_parts + 1 + (layer - 1) * checkpoint->num_partitions + part
                 : part;
}

/* Opens the checkpoint at `path`, which pskv_directory_newest gave, and checks its structure. With
 * `verify`, it first reads every byte against its checksum. Close it even after a failure. */
pskv_status pskv_checkpoint_open(const pskv_path *path, bool verify, pskv_checkpoint *checkpoint,
                                 pskv_error *error);
void pskv_checkpoint_close(pskv_checkpoint *checkpoint);
/* Reads every byte against its checksum. Other threads may read the checkpoint meanwhile. */
pskv_status pskv_checkpoint_verify(const pskv_checkpoint *checkpoint, pskv_error *error);

/* Fails with `status`, and suggests another name. */
pskv_status pskv_checkpoint_lacks_key(const pskv_checkpoint *checkpoint, const char *name,
                                      pskv_status status, pskv_error *error);
/* Sets `*counts` to the sums over a table's chunks. */
void pskv_checkpoint_table_counts(const pskv_checkpoint *checkpoint, size_t key,
                                  pskv_chunk_counts *counts);
/* The elements of a dense key, or the rows of a table. */
uint64_t pskv_checkpoint_count(const pskv_checkpoint *checkpoint, size_t key);
/* The end of the run of pieces, from `first`, that belong to one chunk of a table. */
size_t pskv_checkpoint_chunk_end(const pskv_checkpoint *checkpoint, size_t first);
/* The key with the version, the rule, the steps and the arrays of this piece. It borrows the name.
 */
pskv_saved_key pskv_piece_key(const pskv_saved_key *key, const pskv_saved_piece *piece);
/* Reads `count` units of a piece's array, from its `first`. `key` has the piece's rule. */
pskv_status pskv_piece_read(const pskv_saved_file *file, const pskv_saved_key *key,
                            const pskv_saved_piece *piece, pskv_array array, uint64_t first,
                            size_t count, void *data, pskv_error *error);
/* Each saved rank's bytes; NULL for one that gave none. Release them with free. */
pskv_status pskv_checkpoint_states(const pskv_checkpoint *checkpoint, pskv_bytes **states,
                                   pskv_error *error);

/* The steps of opening. The first leaves the files open, and has checked their sizes. */
pskv_status pskv_manifest_read(const pskv_path *folder, pskv_checkpoint *checkpoint,
                               pskv_error *error);
pskv_status pskv_checkpoint_index(pskv_checkpoint *checkpoint, pskv_error *error);
pskv_status pskv_checkpoint_index_residuals(pskv_checkpoint *checkpoint, pskv_error *error);
