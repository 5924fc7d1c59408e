/* Reading format 1 as the present one. Its tables have no min_count, ttl or missing, and neither
 * the uses of their rows nor counts of those that were dropped. All else is the same. */
#pragma once

#include "common/checkpoint/checkpoint.h"

/* Adds to the manifest's "keys" what they lack. */
void pskv_format1_upgrade(json_t *keys);

static inline bool pskv_format1_lacks(const pskv_checkpoint *checkpoint, pskv_array array)
{
    return checkpoint->format == 1 && array > PSKV_ARRAY_IDS;
}

/* Stands in for pskv_checkpoint_read, for an array that format 1 lacks. */
void pskv_format1_make_up(const pskv_saved_piece *piece, pskv_array array, uint64_t first,
                          size_t count, void *data);
