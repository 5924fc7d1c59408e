/* Reading format 1 as the present one. It has one layer, and no counts for each chunk. Its tables
 * have no min_count, ttl or missing, and one piece for each chunk, without the uses of its rows. */
#pragma once

#include "common/checkpoint/checkpoint.h"

/* Adds what it lacks to one of the manifest's "keys". */
void pskv_format1_upgrade(json_t *key);
void pskv_format1_make_up_uses(const pskv_saved_piece *piece, uint64_t first, size_t count,
                               uint8_t *uses);
