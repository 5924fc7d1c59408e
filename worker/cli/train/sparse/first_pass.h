/* The first pass over a sparse model's data. Both functions are barriers, and fill in the input's
 * statistics. */
#pragma once

#include "worker/cli/train/sparse/input.h"

/* Also decides which columns are numeric, unless the user has `listed` them, and their scales. */
pskv_status pskv_first_pass_training(pskv_input *input, pskv_worker_group *group,
                                     const pskv_shard_options *shard, bool listed,
                                     pskv_error *error);
pskv_status pskv_first_pass_test(pskv_input *input, pskv_worker_group *group,
                                 const pskv_shard_options *shard, pskv_error *error);
