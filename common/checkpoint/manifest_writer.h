/* Writing a draft's manifest, one key at a time, and the workers' file. */
#pragma once

#include "common/checkpoint/checkpoint.h"

/* What the workers have to save. */
typedef struct pskv_workers_share {
    pskv_lineage lineage;
    const pskv_bytes *states;
    uint32_t count;
    /* Appends all the elements of one residual to the file. */
    pskv_status (*fetch)(void *context, const pskv_key_spec *spec, uint32_t rank, pskv_file *file,
                         pskv_error *error);
    void *context;
} pskv_workers_share;

/* Set the first four fields and the chain's id, and leave the rest zero. */
typedef struct pskv_manifest_writer {
    const pskv_path *draft;
    pskv_workers_share workers;
    uint32_t num_servers, num_parts;
    pskv_chain chain;
    pskv_file *file;
    json_t *files;
    size_t num_keys;
    pskv_key_spec *compressed; /* the keys for which each worker has a residual */
    size_t num_compressed, compressed_capacity;
} pskv_manifest_writer;

pskv_status pskv_manifest_add_key(pskv_manifest_writer *self, const pskv_saved_key *key,
                                  pskv_error *error);
void pskv_manifest_add_file(pskv_manifest_writer *self, const char *name,
                            const pskv_digest *digest);
/* Writes the rest if `status` is PSKV_OK, and frees all. Returns `status`, or else its own failure.
 */
pskv_status pskv_manifest_finish(pskv_manifest_writer *self, pskv_status status, pskv_error *error);
