/* Reads a source from its files, and turns it into loads, a block at a time. It cuts the key as the
 * job does, however it was cut when it was saved. */
#pragma once

#include "common/checkpoint/merge.h"
#include "common/restore/source.h"

/* About the most that one step reads. Any row fits. */
#define PSKV_LOADER_BLOCK_BYTES ((size_t)256 << 10)

/* Set the first three fields, and leave the rest zero. It must not move once it has begun. */
typedef struct pskv_loader {
    pskv_source source;
    /* Borrows a load, which is for a chunk of the key `spec`. */
    void (*give)(void *context, const pskv_key_spec *spec, pskv_load *load);
    void *context;
    bool has_begun, is_done;
    size_t piece; /* the first that is not done */
    pskv_array array;
    uint64_t done; /* elements */
    pskv_saved_key as_saved;
    pskv_merge merge;
    uint8_t *column, *records;
} pskv_loader;

/* Call it until `is_done`, or a failure. */
pskv_status pskv_loader_step(pskv_loader *self, pskv_error *error);
/* Leaves zeroes. It does not free the source. */
void pskv_loader_clear(pskv_loader *self);
