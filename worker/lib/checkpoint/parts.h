/* Getting the partitions' parts of a save into its draft. Each server that sees the draft writes
 * its own, and this worker fetches the others. */
#pragma once

#include "common/checkpoint/manifest_writer.h"
#include "worker/lib/checkpoint/coordinator.h"

/* For one layer, whose files it adds to the manifest. */
pskv_status pskv_parts_write(pskv_store *store, pskv_manifest_writer *manifest, uint32_t layer,
                             bool is_last, pskv_error *error);
