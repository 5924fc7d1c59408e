/* Restoring a partition's keys from what a worker reads out of a checkpoint. */
#pragma once

#include "server/partition/partition.h"

/* `loads` is a run of pskv_load. */
pskv_status pskv_load_all(pskv_partition *partition, pskv_slice loads, pskv_error *error);
