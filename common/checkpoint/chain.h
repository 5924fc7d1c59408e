/* Whether a save writes all, or only its changes beside links to the files of the last one. */
#pragma once

#include "common/checkpoint/manifest_writer.h"

/* What the partitions say of an instant. The sizes are estimates. */
typedef struct pskv_save_sizes {
    uint64_t since; /* the save that they all know the changes since; or 0 */
    uint64_t all_bytes, changed_bytes;
    uint32_t num_partitions;
} pskv_save_sizes;

/* Links what it can of `directory`'s newest checkpoint into the manifest's draft, and gives the
 * manifest those files and the chain but for its id. Returns whether layer 0 is yet to be written.
 * The chain's last layer of changes, if it has any, always is: beside a full save, it spares a
 * serving job from loading all. */
bool pskv_chain_plan(const char *directory, pskv_save_sizes sizes, pskv_manifest_writer *manifest);
