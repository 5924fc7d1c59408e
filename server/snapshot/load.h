/* Restoring a partition's keys from what a worker reads out of a checkpoint. */
#pragma once

#include "server/partition/partition.h"

/* `loads` is a run of pskv_load. Adds to `*evicted` the rows that max_bytes had no room for. */
pskv_status pskv_load_all(pskv_partition *partition, pskv_slice loads, uint64_t *evicted,
                          pskv_error *error);
