/* Which pieces of a checkpoint each chunk of the job is loaded from. It works without the store's
 * lock. */
#pragma once

#include "worker/lib/checkpoint/coordinator.h"

typedef struct pskv_loading {
    pskv_store *store;
    const pskv_checkpoint *checkpoint;
    const pskv_reading_only *reading; /* or NULL */
    const bool *loaded;               /* by the checkpoint's key */
    const pskv_key_spec **placed;     /* for each of those, the job's */
} pskv_loading;

/* Checks the files that will be read, or with `all` every one. It needs no `placed`. */
pskv_status pskv_loading_verify(const pskv_loading *self, bool all, pskv_error *error);
pskv_status pskv_loading_run(const pskv_loading *self, pskv_error *error);
