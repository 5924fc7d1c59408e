/* The coordinator: the one worker that saves or restores a checkpoint while the others wait. These
 * functions run in the caller's thread without the store's lock, since they wait for files. */
#pragma once

#include "common/checkpoint/checkpoint.h"
#include "worker/lib/driver/store.h"

struct pskv_save_run;

/* Takes over `requests`: what each rank packed (request.h), or NULL for one that did not call save.
 * If the save is to go on in the background, it only fixes the instant, and sets `*begun`. */
pskv_status pskv_coordinator_save(pskv_store *store, pskv_bytes *requests, size_t num_requests,
                                  struct pskv_save_run **begun, pskv_error *error);
/* Writes the checkpoint, and frees the run. */
pskv_status pskv_coordinator_finish_save(struct pskv_save_run *run, pskv_error *error);

/* What a restore is for, if not for training. */
typedef struct pskv_reading_only {
    bool is_served;
    uint64_t held_id; /* of the save that the servers have, or 0; a restore keeps it up to date */
} pskv_reading_only;

/* `job_keys` holds the encoded spec of each key that the job has. `*states` is set to the saved
 * ranks' bytes, packed. With `reading`, which may be NULL, it loads what an export would have. */
pskv_status pskv_coordinator_restore(pskv_store *store, const char *directory,
                                     const pskv_restore_options *options,
                                     pskv_reading_only *reading, const pskv_bytes *job_keys,
                                     size_t num_job_keys, pskv_buffer **states, pskv_error *error);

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
/* Before a restore, and after a save: notes what the directory holds, for a later save to it. */
void pskv_saver_look(pskv_store *store, const char *directory);

/* Borrows `payload` for the call. Every checkpoint operation that is started must be finished. */
pskv_call *pskv_coordinator_start_op(pskv_store *store, uint32_t partition,
                                     pskv_checkpoint_op checkpoint_op, pskv_slice payload);
/* Waits for it, and returns `status` or else its failure. `result` and `bytes` may be NULL; the
 * caller drops the bytes. `call` may be NULL. */
pskv_status pskv_coordinator_finish_op(pskv_store *store, pskv_call *call, pskv_status status,
                                       pskv_checkpoint_op *result, pskv_slice *bytes,
                                       pskv_error *error);
/* Gives every partition the same operation. Returns `status`, or else the first failure. */
pskv_status pskv_coordinator_tell_all(pskv_store *store, pskv_checkpoint_op checkpoint_op,
                                      pskv_slice payload, pskv_status status, pskv_error *error);
/* Ends the save `id`, or with 0 a restore, as `status` says that it went. Returns as above. */
pskv_status pskv_coordinator_end(pskv_store *store, uint64_t id, pskv_status status,
                                 pskv_error *error);
