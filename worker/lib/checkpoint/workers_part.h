/* The part of a checkpoint that holds the tensors which workers gave. It follows the servers'. */
#pragma once

#include "common/checkpoint/checkpoint.h"
#include "common/checkpoint/manifest_writer.h"
#include "worker/lib/driver/store.h"

/* Start from zeroes. The caller reads `num_keys` and `keys_by_name`. */
typedef struct pskv_workers_part {
    pskv_saved_key **keys; /* by rank, then as they were given */
    size_t num_keys, capacity;
    pskv_map keys_by_name;
    uint64_t *bytes; /* of each rank */
} pskv_workers_part;

/* `lists` has each rank's encoded list (tensors.h), which may be empty. */
pskv_status pskv_workers_part_plan(pskv_workers_part *part, const pskv_bytes *lists,
                                   uint32_t num_workers, pskv_error *error);
/* Fetches the tensors into the draft, and adds them and their file to its manifest. */
pskv_status pskv_workers_part_write(const pskv_workers_part *part, pskv_store *store,
                                    pskv_manifest_writer *manifest, pskv_error *error);
void pskv_workers_part_clear(pskv_workers_part *part);
