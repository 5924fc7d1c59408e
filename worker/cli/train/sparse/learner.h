/* The training loop of a sparse model. The servers hold the table and the bias, and run the
 * optimizer; a worker holds two batches and their rows. */
#pragma once

#include "worker/cli/train/sparse/feed.h"
#include "worker/cli/train/train_loop.h"

/* Set the first three fields, and leave the others zero. The learner owns only `gradients`. */
typedef struct pskv_learner {
    pskv_train_loop *loop;
    pskv_feed *feed;
    pskv_input *input;
    pskv_byte_vector gradients;
    float bias, next_bias, bias_gradient;
    pskv_ticket rows_ticket, bias_ticket;
    bool in_flight;
} pskv_learner;

pskv_table_options pskv_learner_table_options(const pskv_learner *learner);
/* Creates the keys. After a failure here or below, the store may still be using the learner, until
 * it is aborted or freed. */
pskv_status pskv_learner_start(pskv_learner *learner, pskv_error *error);
/* Both leave the job's latest bias in `learner->bias`. `run` runs the whole loop, which must be
 * planned; `run_epoch` only trains once on the loop's shard. */
pskv_status pskv_learner_run(pskv_learner *learner, pskv_error *error);
pskv_status pskv_learner_run_epoch(pskv_learner *learner, pskv_error *error);
void pskv_learner_free(pskv_learner *learner);
