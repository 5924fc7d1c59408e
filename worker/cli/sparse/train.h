/* pskv-worker train, for the models whose parameters are a table: opens the data, trains, tests
 * and reports. */
#pragma once

#include "worker/cli/train_flags.h"

pskv_status pskv_sparse_train(const pskv_train_flags *flags, pskv_error *error);
