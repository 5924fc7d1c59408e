/* What every training run has, whatever the model: this worker's shard, the number of epochs, the
 * learning rate's schedule, the reports of progress, and when to save and to stop. */
#pragma once

#include "common/base/text.h"
#include "worker/cli/common/worker_group.h"
#include "worker/cli/train/flags.h"
#include "worker/cli/train/progress.h"
#include "worker/cli/train/stop.h"
#include "worker/data/io/byte_vector.h"

/* The loop borrows its pointers. */
typedef struct pskv_train_loop {
    pskv_worker_group *group;
    pskv_store *store; /* the group's */
    const pskv_train_flags *flags;
    pskv_shard_options shard; /* its epoch is the current one */
    uint64_t shard_rows, epochs;
    double updates_per_epoch;
    double schedule_offset; /* the schedule's count of updates, less the version */
    pskv_progress progress;

    bool midway;      /* the current epoch has begun */
    bool paused;      /* this worker has stopped before its shard's end */
    pskv_score score; /* this worker's, in the current epoch */
    uint64_t steps;   /* of all epochs; after a pause, those of the worker with the most */
    uint64_t pause_at;
    pskv_ballot ballot;
    bool is_saving; /* in the background, under the ticket */
    pskv_ticket save_ticket;
} pskv_train_loop;

pskv_train_loop pskv_train_loop_start(pskv_worker_group *group, const pskv_train_flags *flags);
/* A barrier. Works out the number of epochs and of updates. */
pskv_status pskv_train_loop_plan(pskv_train_loop *loop, uint64_t shard_rows, pskv_error *error);

/* What the loop needs of a model. */
typedef struct pskv_model_ops {
    void *context;
    const char *key;    /* a key that every step updates */
    uint64_t data_hash; /* changes with the training data; 0 if `unpack` checks that */
    /* Trains on the shard while pskv_train_loop_may_step allows, going on from its last place if
     * the loop is `midway`. Adds to the loop's `score`, and leaves no request in flight. */
    pskv_status (*train)(void *context, pskv_error *error);
    /* Gives the keys the optimizers of this run's flags. */
    pskv_status (*set_rules)(void *context, pskv_error *error);
    /* Save and load what else the model needs to go on in mid-epoch. Both may be NULL. */
    pskv_status (*pack)(void *context, pskv_byte_vector *state, pskv_error *error);
    pskv_status (*unpack)(void *context, pskv_bytes state, pskv_error *error);
    pskv_bytes features;   /* pskv_features.packed, for checkpoints */
    uint64_t records_hash; /* as data_hash, but changes with the order too */
} pskv_model_ops;

/* Runs each epoch, and a barrier after it. PSKV_ERR_INTERRUPTED means that the workers have saved
 * and stopped for a signal, and leaves the store fit to close. */
pskv_status pskv_train_loop_run(pskv_train_loop *loop, const pskv_model_ops *model,
                                pskv_error *error);
/* Call before each step. If it sets `paused`, do not take the step. */
pskv_status pskv_train_loop_may_step(pskv_train_loop *loop, pskv_error *error);
/* Such as "after step 50, in epoch 2". */
pskv_phrase pskv_train_loop_phrase_place(const pskv_train_loop *loop);

/* Call before each push. Sets the rate of all keys from the version of `key`, which waits for
 * that key's requests unless the rate is constant. */
pskv_status pskv_train_loop_follow_schedule(pskv_train_loop *loop, const char *key,
                                            pskv_error *error);
/* Call after each step. */
void pskv_train_loop_note_step(pskv_train_loop *loop);

/* Prints ", with 2 workers and 1 server" and ends the line. */
void pskv_train_loop_print_job(const pskv_store *store);
