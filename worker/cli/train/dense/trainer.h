/* The training loop of a dense model: the servers run the optimizer, and each layer's gradient
 * leaves as soon as the backward pass has it. */
#pragma once

#include "worker/cli/common/worker_group.h"
#include "worker/cli/train/dense/examples.h"
#include "worker/cli/train/flags.h"

/* Trains on this worker's shard, and leaves the job's final weights in `network`. After a failure
 * the store may still be using the network's arrays, until it is aborted. */
pskv_status pskv_trainer_run(pskv_worker_group *group, const pskv_train_flags *flags,
                             const pskv_examples *examples, const pskv_schema *schema,
                             pskv_network *network, pskv_error *error);

/* Scores the examples in this process, without the store. */
pskv_score pskv_trainer_evaluate(const pskv_examples *examples, const pskv_schema *schema,
                                 pskv_network *network);
