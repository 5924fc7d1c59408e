/* A trained sparse model as an export, which has `features.ids`, `features.rows` and `bias`. For
 * CSV it also has `input.mean` and `input.scale`, and in the metadata `csv`, a JSON object of the
 * reader's options that give the same ids again. */
#pragma once

#include "worker/cli/train/sparse/learner.h"

/* No worker may change the table meanwhile. Holds all its ids in memory, but not its rows. */
pskv_status pskv_sparse_model_file_write(const char *path, const pskv_learner *learner,
                                         pskv_error *error);
