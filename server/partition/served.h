/* The checkpoints that a serving partition gives to observers. Each is a view, whose id is the
 * `restored_in` of the restore that loaded it. Later ones are loaded into the keys meanwhile. */
#pragma once

#include "server/partition/partition.h"

/* Serves the keys as they are, if they are a whole checkpoint. */
void pskv_served_add(pskv_partition *partition);
/* Lets go of those below `first` that are not among the 32-bit `ids`. */
void pskv_served_keep(pskv_partition *partition, uint64_t first, pskv_slice ids);
/* Answers an observer's request from the checkpoint that it names. The caller drops `bytes`. */
pskv_piece pskv_served_answer(pskv_partition *partition, const pskv_piece *piece, pskv_slice given,
                              const pskv_query *query, pskv_slice *bytes);
