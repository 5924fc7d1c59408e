/* A partition's state as bytes, for a new backup. Each function writes its part or reads it, as the
 * codec was begun. */
#pragma once

#include "server/partition/partition.h"

/* All that belongs to no key. */
void pskv_partition_code_workers(pskv_codec *codec, pskv_partition *partition);
/* The next step of a chunk's copy; the last has its counts and its round. Reading takes NULL for
 * the key and the chunk, and finds or makes them. Returns the chunk, unless reading has failed. */
pskv_chunk *pskv_partition_code_chunk(pskv_codec *codec, pskv_partition *partition,
                                      pskv_stored_key *key, pskv_chunk *chunk, bool *has_more);
