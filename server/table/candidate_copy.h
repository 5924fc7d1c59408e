/* Copying pinned candidates to a backup, slot for slot. A step has whole shards' changes. */
#pragma once

#include "common/wire/codec.h"
#include "server/table/pinned_candidates.h"

/* Narrows candidates that have just been pinned to what has changed since the last call, and
 * returns how many slots that is. */
uint64_t pskv_candidates_begin_copy(pskv_pinned_candidates *pinned);
/* Writes shards until that is `enough_bytes`, and lets go of them. Returns whether any are left. */
bool pskv_candidates_write_copy(pskv_codec *codec, pskv_pinned_candidates *pinned,
                                size_t enough_bytes);
void pskv_candidates_read_copy(pskv_codec *codec, pskv_candidates *self);
/* Makes all count as changed in the shards from `first` on. */
void pskv_candidates_forget_copy(pskv_candidates *self, uint32_t first);
