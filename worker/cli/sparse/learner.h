/* The training loop of a sparse model. The servers hold the table and the bias, and run the
 * optimizer; a worker holds two batches and their rows. */
#pragma once

#include "worker/cli/course.h"
#include "worker/cli/sparse/feed.h"

/* Set the first three fields, and leave the others zero. It owns only `gradients`. */
typedef struct pskv_learner {
    pskv_course *course;
    pskv_feed *feed;
    pskv_input *input;
    pskv_pile gradients;
    float bias, next_bias, bias_gradient;
    pskv_ticket rows_ticket, bias_ticket;
    bool in_flight;
} pskv_learner;

/* Creates the keys, trains, and leaves the job's final bias in `learner->bias`. After a failure the
 * store may still be using the learner, until it is aborted. */
pskv_status pskv_learner_run(pskv_learner *learner, pskv_error *error);
void pskv_learner_free(pskv_learner *learner);
