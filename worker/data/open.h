/* Opens a dataset: lists its files, finds their format, and has that format inspect each. */
#pragma once

#include "worker/data/formats/dataset.h"

/* Close the dataset whether or not this succeeds. It must not move. `like` may be NULL. */
pskv_status pskv_dataset_open(const char *const *paths, uint64_t num_paths,
                              const pskv_reader_options *options, const pskv_dataset *like,
                              pskv_dataset *dataset, pskv_error *error);
