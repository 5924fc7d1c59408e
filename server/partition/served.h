/* The checkpoints that a serving partition gives to observers. Each is a view, whose id is the
 * `restored_in` of the restore that loaded it. Later ones are loaded into the keys meanwhile.
 * Between loads the keys are the latest that has succeeded, so that is what a new backup gets. */
#pragma once

#include "server/partition/partition.h"

/* Pins the keys, unless it has. Call it between loads: before one, and when a backup is whole. */
void pskv_served_add(pskv_partition *partition);
/* See PSKV_OP_TRIM. */
uint64_t pskv_served_trim(pskv_partition *partition, uint64_t most);
/* Serves what has been loaded, or else takes it all back. */
void pskv_served_end_load(pskv_partition *partition, bool has_succeeded);
/* Lets go of those below `first` that are not among the 32-bit `ids`, but for the latest. */
void pskv_served_keep(pskv_partition *partition, uint64_t first, pskv_slice ids);
/* Answers an observer's request from the checkpoint that it names. The caller drops `bytes`. */
pskv_piece pskv_served_answer(pskv_partition *partition, const pskv_piece *piece, pskv_slice given,
                              const pskv_query *query, pskv_slice *bytes);
