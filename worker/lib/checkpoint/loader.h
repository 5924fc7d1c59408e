/* Sends the keys of a checkpoint to the partitions that now hold them, however it was cut when it
 * was saved. It works without the store's lock. */
#pragma once

#include "common/checkpoint/checkpoint.h"
#include "worker/lib/driver/store.h"

/* `placed` has the spec that the scheduler gave for each of the checkpoint's keys, or NULL for one
 * that is left out. */
pskv_status pskv_loader_run(pskv_store *store, const pskv_checkpoint *checkpoint,
                            const pskv_key_spec *const *placed, pskv_error *error);
