/* Getting a checkpoint's contents to the partitions. A server reads large sources from the files
 * itself if it can, and this worker reads all else. After a failure, nothing more is read or sent.
 */
#pragma once

#include "common/restore/source.h"
#include "worker/lib/checkpoint/coordinator.h"

typedef struct pskv_feeder pskv_feeder;

/* It works without the store's lock, and borrows all that it is given. */
pskv_feeder *pskv_feeder_new(pskv_store *store, const pskv_checkpoint *checkpoint,
                             pskv_error *error);
/* Waits for all, and returns the first failure. */
pskv_status pskv_feeder_free(pskv_feeder *self);

/* Reads every byte of the files that are `wanted` against its checksum. It changes nothing. */
void pskv_feeder_verify(pskv_feeder *self, const bool *wanted);
/* What is added between two waits may reach a partition in any order. */
void pskv_feeder_add_load(pskv_feeder *self, const pskv_key_spec *spec, pskv_load *load);
void pskv_feeder_add_source(pskv_feeder *self, const pskv_source *source);
/* Returns how many rows have been evicted since the last wait. */
uint64_t pskv_feeder_wait(pskv_feeder *self);
