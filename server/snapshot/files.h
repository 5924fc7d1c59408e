/* A partition reading a checkpoint's files for itself: to verify some, or to load its chunks. */
#pragma once

#include "server/snapshot/work.h"

/* For a PSKV_OP_VERIFY or a PSKV_OP_LOAD_FILES. The result is the caller's. */
pskv_op_work *pskv_files_read(pskv_checkpoint_verb verb, pskv_slice payload,
                              uint32_t num_partitions);
