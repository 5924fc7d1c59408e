/* The coordinator: the one worker that saves or restores a checkpoint while the others wait. These
 * functions run in the caller's thread without the store's lock, since they wait for files. */
#pragma once

#include "common/checkpoint/checkpoint.h"
#include "worker/lib/driver/store.h"

/* `requests` has what each rank packed (request.h), or NULL for one that did not call save. */
pskv_status pskv_coordinator_save(pskv_store *store, const pskv_bytes *requests,
                                  size_t num_requests, pskv_error *error);
/* `job_keys` holds the encoded spec of each key that the job has. `*states` is set to the saved
 * ranks' bytes, packed. */
pskv_status pskv_coordinator_restore(pskv_store *store, const char *directory,
                                     const pskv_restore_options *options,
                                     const pskv_bytes *job_keys, size_t num_job_keys,
                                     pskv_buffer **states, pskv_error *error);
/* `*result` is set to what pskv_inspect gives, packed. With no checkpoint, it stays NULL. */
pskv_status pskv_coordinator_inspect(const char *directory, bool missing_ok, pskv_buffer **result,
                                     pskv_error *error);
/* `lists` has the tensors that each rank wants (tensors.h). `*result` is set to an empty pack. */
pskv_status pskv_coordinator_read(pskv_store *store, const char *directory, const pskv_bytes *lists,
                                  size_t num_lists, pskv_buffer **result, pskv_error *error);

/* The `fetch` of a pskv_workers_share. */
pskv_status pskv_residual_fetch(void *store, const pskv_key_spec *spec, uint32_t rank,
                                pskv_file *file, pskv_error *error);
/* `placed` has the job's spec for each of the checkpoint's keys, or NULL. */
pskv_status pskv_residuals_restore(pskv_store *store, const pskv_checkpoint *checkpoint,
                                   const pskv_key_spec *const *placed, pskv_error *error);

/* For every worker that has called save: helps to keep other jobs out of the directory. */
void pskv_saver_share_claim(pskv_store *store, const char *directory);
/* Before a restore: notes what the directory holds, for a later save to it. */
void pskv_saver_look(pskv_store *store, const char *directory);

/* Borrows `payload` for the call. Every checkpoint operation that is started must be finished. */
pskv_call *pskv_coordinator_start_op(pskv_store *store, uint32_t partition,
                                     pskv_checkpoint_op checkpoint_op, pskv_slice payload);
/* Waits for it, and returns `status` or else its failure. `result` and `bytes` may be NULL; the
 * caller drops the bytes. `call` may be NULL. */
pskv_status pskv_coordinator_finish_op(pskv_store *store, pskv_call *call, pskv_status status,
                                       pskv_checkpoint_op *result, pskv_slice *bytes,
                                       pskv_error *error);
/* Lets every partition go back to work. Returns `status` or else its own failure. */
pskv_status pskv_coordinator_end(pskv_store *store, pskv_status status, pskv_error *error);
