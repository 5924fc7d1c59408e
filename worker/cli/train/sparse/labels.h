/* Test data that is only to be predicted, and so needs no labels. */
#pragma once

#include "worker/cli/train/sparse/input.h"

/* A barrier. Makes the input's reader give NaN for a label that is missing. */
pskv_status pskv_labels_allow_missing(pskv_input *input, pskv_worker_group *group,
                                      const pskv_shard_options *shard, pskv_error *error);
