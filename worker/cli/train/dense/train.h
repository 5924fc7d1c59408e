/* pskv-worker train, for the dense models: finds and loads the data, trains, tests and reports. */
#pragma once

#include "worker/cli/train/flags.h"

pskv_status pskv_dense_train(const pskv_train_flags *flags, pskv_error *error);
