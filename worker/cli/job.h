/* Taking part in a job from beginning to end, so that no failure passes for a clean close. */
#pragma once

#include "pskv.h"
#include "worker/cli/score.h"

typedef pskv_status pskv_job_work(pskv_store *store, void *context, pskv_error *error);

/* Joins, runs `work` and closes. If `work` fails, the job is aborted with its message, unless it
 * was interrupted: the workers then agreed to stop, and it no longer matters if servers go first.
 */
pskv_status pskv_job_run(const pskv_options *options, pskv_job_work *work, void *context,
                         pskv_error *error);

/* A barrier that replaces each of `values` by its sum, or its maximum, over the workers. */
pskv_status pskv_job_sum(pskv_store *store, double *values, size_t count, pskv_error *error);
pskv_status pskv_job_max(pskv_store *store, double *values, size_t count, pskv_error *error);
pskv_status pskv_job_sum_score(pskv_store *store, pskv_score *score, pskv_error *error);
/* A barrier that replaces `bytes` by those of rank 0. */
pskv_status pskv_job_broadcast(pskv_store *store, void *bytes, size_t size, pskv_error *error);
