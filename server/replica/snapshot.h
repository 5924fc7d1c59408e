/* The state of a partition as bytes, for filling a backup. Each function writes its part or reads
 * it, as the codec was begun. No task may be out on the chunk. */
#pragma once

#include "common/wire/codec.h"
#include "server/partition/state.h"

/* All that belongs to no key. */
void pskv_snapshot_workers(pskv_codec *codec, pskv_partition *partition);
/* Comes before each of the next two. Reading gives the key, made if need be, or NULL. */
pskv_stored_key *pskv_snapshot_key(pskv_codec *codec, pskv_partition *partition,
                                   pskv_stored_key *key);
/* A chunk with its open round, but without a table's rows. */
void pskv_snapshot_chunk(pskv_codec *codec, pskv_partition *partition, pskv_stored_key *key,
                         uint32_t number);

/* Reading fails unless the key could have it. */
void pskv_snapshot_optimizer(pskv_codec *codec, const pskv_key_spec *spec,
                             pskv_optimizer *optimizer);

/* Writes about `budget_bytes` of the rows that are new or have changed since they were last
 * written, going round from `*cursor`. Returns how many, and whether any are left. */
size_t pskv_snapshot_write_rows(pskv_codec *codec, pskv_row_store *store, uint32_t *cursor,
                                size_t budget_bytes, bool *more);
void pskv_snapshot_read_rows(pskv_codec *codec, pskv_row_store *store);
