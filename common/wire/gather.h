/* A list of byte strings as one run of bytes: their number, the size of each (all ones for one that
 * is absent), all as 64 bits, and then their bytes. */
#pragma once

#include "common/base/buffer.h"
#include "pskv.h"

/* NULL when memory is refused. */
pskv_buffer *pskv_gather_pack(const pskv_bytes *entries, size_t count);
/* The entries and their bytes in one allocation, to release with free. NULL if the run is
 * malformed or memory is refused. */
pskv_bytes *pskv_gather_unpack(const pskv_buffer *packed, size_t *count);
/* Adds a part to `*whole`, which starts as NULL. False when memory is refused. */
bool pskv_gather_add_part(pskv_buffer **whole, uint64_t offset, uint64_t total, pskv_slice part);
/* Whether it has no entries. False for NULL. */
bool pskv_gather_is_empty(const pskv_buffer *packed);
