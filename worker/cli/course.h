/* What every training run has, whatever the model: this worker's shard, the number of epochs, the
 * learning rate's schedule, and the reports of progress. */
#pragma once

#include "worker/cli/progress.h"
#include "worker/cli/train_flags.h"

/* It borrows its pointers. */
typedef struct pskv_course {
    pskv_store *store;
    const pskv_train_flags *flags;
    pskv_shard_options shard; /* its epoch is the current one */
    uint64_t shard_rows, epochs;
    double total_updates;
    pskv_progress progress;
} pskv_course;

pskv_course pskv_course_start(pskv_store *store, const pskv_train_flags *flags);
/* A barrier. Works out the number of epochs and of updates. */
pskv_status pskv_course_plan(pskv_course *course, uint64_t shard_rows, pskv_error *error);

typedef pskv_status pskv_course_epoch(void *context, pskv_score *score, pskv_error *error);
/* Runs each epoch, and a barrier after it. `epoch` trains on the shard, adds to `score`, and
 * leaves no request in flight. */
pskv_status pskv_course_run(pskv_course *course, pskv_course_epoch *epoch, void *context,
                            pskv_error *error);

/* Call before each push. Sets the rate of all keys from the version of `key`, which waits for
 * that key's requests unless the rate is constant. */
pskv_status pskv_course_follow_schedule(pskv_course *course, const char *key, pskv_error *error);
/* Call after each step. */
void pskv_course_note_step(pskv_course *course, const pskv_score *so_far);

/* Prints ", with 2 workers and 1 server" and ends the line. */
void pskv_course_print_job(const pskv_store *store);
