/* Testing a sparse model. Each worker predicts its shard, creating no rows, and the chief collects
 * the predictions, because an exact AUC needs them all. */
#pragma once

#include "worker/cli/common/score.h"
#include "worker/cli/common/worker_group.h"
#include "worker/cli/train/sparse/feed.h"

/* Start from zeroes; the evaluation owns its vectors. */
typedef struct pskv_evaluation {
    pskv_score score;             /* of all workers */
    pskv_byte_vector predictions; /* on the chief */
    pskv_byte_vector unsent;
} pskv_evaluation;

/* A barrier that replaces any earlier results. Without `collect` it finds only the score, in
 * bounded memory. */
pskv_status pskv_evaluation_run(pskv_evaluation *evaluation, pskv_worker_group *group,
                                pskv_feed *feed, pskv_input *input, const pskv_shard_options *shard,
                                float bias, bool collect, pskv_error *error);
void pskv_evaluation_free(pskv_evaluation *evaluation);

/* The chance that a positive example is put above a negative one, where a tie counts as half. NaN
 * unless there are both. */
double pskv_evaluation_auc(pskv_evaluation *evaluation);
/* Writes each example's probability of being positive, one to a line, in the order of the data. */
pskv_status pskv_evaluation_write(pskv_evaluation *evaluation, const char *path, pskv_error *error);
