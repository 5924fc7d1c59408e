/* The commands on a table, which join no round: see common/wire/command.h. */
#pragma once

#include "server/partition/request.h"

/* Returns the flags of the answer, and sets its bytes, which the caller drops. */
uint16_t pskv_command_run(pskv_partition *partition, pskv_stored_key *key, pskv_chunk_store *store,
                          const pskv_piece *piece, pskv_slice bytes, pskv_slice *answer);
/* Runs and answers a worker's command, but writes nothing for a repeat. False if it is wrong. */
bool pskv_command_take(pskv_partition *partition, pskv_stored_key *key, pskv_chunk *chunk,
                       const pskv_arrival *arrival, bool is_repeat);
