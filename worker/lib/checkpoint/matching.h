/* Comparing a checkpoint's keys with the job's, before a restore changes anything. */
#pragma once

#include "common/checkpoint/checkpoint.h"
#include "worker/lib/driver/store.h"

/* Gives the keys of `checkpoint` the names and options that they are to have in the job, and sets
 * `loaded` for each that is to be loaded. `job_keys` holds the encoded spec of each key that the
 * job has. */
pskv_status pskv_match_keys(const pskv_store *store, pskv_checkpoint *checkpoint,
                            const pskv_restore_options *options, const pskv_bytes *job_keys,
                            size_t num_job_keys, bool *loaded, pskv_error *error);
/* The same for a store that is only read. The keys lose all but their values, and stand-ins take
 * their places. Any that the job has must be there, as it was. */
pskv_status pskv_match_values(pskv_checkpoint *checkpoint, const pskv_bytes *job_keys,
                              size_t num_job_keys, bool *loaded, pskv_error *error);
