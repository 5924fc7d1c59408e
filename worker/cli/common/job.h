/* Taking part in a job from beginning to end, so that no failure passes for a clean close. */
#pragma once

#include "pskv.h"

typedef pskv_status pskv_job_work(pskv_store *store, void *context, pskv_error *error);

/* Joins, runs `work` and closes. If `work` fails, the job is aborted with its message, except for
 * two statuses. PSKV_ERR_INTERRUPTED means that the workers agreed to stop. PSKV_ERR_CLOSED means
 * that this worker came too late to be needed, which is a success. */
pskv_status pskv_job_run(const pskv_options *options, pskv_job_work *work, void *context,
                         pskv_error *error);

/* Makes an int32 key that starts at 0, adds up its pushes, and is left out of checkpoints. */
pskv_status pskv_job_init_counter(pskv_store *store, const char *key, pskv_mode mode,
                                  pskv_error *error);
