/* pskv-worker train, for the models whose parameters are a table: opens the data, trains, tests
 * and reports. */
#pragma once

#include "worker/cli/train/flags.h"

/* Sets the learning rate in `flags`, if they leave it open. */
pskv_status pskv_sparse_train(pskv_train_flags *flags, pskv_error *error);
