/* A partition's share of the keys: for each of its chunks, a store and the counts that order the
 * requests to it. */
#pragma once

#include <sys/queue.h>

#include "common/base/log.h"
#include "common/wire/stats.h"
#include "server/partition/spare_rounds.h"
#include "server/store/store.h"

/* What all partitions of a server have in common. */
typedef struct pskv_partition_config {
    uint64_t job_id;
    uint32_t num_partitions, num_workers;
    const pskv_store_kind *dense, *table;
    const pskv_kernels *kernels;
    pskv_log log;
    pskv_budget budget;
    bool serves, uses_files; /* as in pskv_server_config */
    pskv_spare_rounds *_Atomic spare;
    atomic_bool has_warned_of_optimizers;
} pskv_partition_config;

/* A worker's latest request to a table's chunk. An earlier one that comes again must not bring back
 * a row that has been deleted since, nor undo an update. */
typedef struct pskv_latest_request {
    uint32_t serial;
    uint16_t is_known;
    uint16_t flags; /* of the answer to a command that writes */
} pskv_latest_request;

/* A worker has one request open on a chunk at a time, so these counts alone tell a new push from
 * a repeat, whatever was lost. */
typedef struct pskv_chunk {
    pskv_chunk_store *store;
    struct pskv_round *open;
    uint64_t version;
    uint64_t rounds;   /* of a sync key: completed in this generation */
    uint64_t *applied; /* of any other: each rank's pushes in this generation; NULL is zeroes */
    pskv_latest_request *latest; /* of a table: each rank's in this generation; NULL is none */
    /* The pskv_optimizer of the last round that had one, for rounds in which nobody gives any. */
    pskv_slice optimizer;
    LIST_HEAD(, pskv_parked) parked; /* observers' requests */
    uint32_t generation;
    uint32_t skipped_for; /* 1 + the culprit for NaN or overflow in the last round, or 0 */
    uint32_t copied_in;   /* the epoch in which it was copied to a backup */
    bool was_full;        /* the last round could not create all its rows */
} pskv_chunk;

typedef struct pskv_stored_key {
    /* What restores have added to a table's counts here, or taken from them. */
    pskv_dropped_rows inherited;
    pskv_key_spec spec;
    /* For each rank, 1 + the generation in which it sits out other keys but not yet this one. */
    uint32_t *busy_in;
    STAILQ_ENTRY(pskv_stored_key) changed_link;
    double lr; /* this and the rule are those of the last update */
    pskv_rule rule;
    bool has_changed;                    /* since the scheduler last heard of it */
    uint64_t pushed_bytes, pulled_bytes; /* of a table, since then */
    uint32_t first_chunk, num_chunks;
    pskv_chunk chunks[];
} pskv_stored_key;

typedef struct pskv_keys {
    pskv_partition_config *config;
    pskv_account *account;
    uint32_t partition;
    pskv_stored_key **by_id; /* NULL where it has no chunk */
    size_t capacity;
    STAILQ_HEAD(, pskv_stored_key) changed;
} pskv_keys;

/* Borrows the config and the account until it is cleared. */
void pskv_keys_init(pskv_keys *keys, pskv_partition_config *config, pskv_account *account,
                    uint32_t partition);
/* No chunk may have an open round. */
void pskv_keys_free_all(pskv_keys *keys);
/* The key with the spec's id, made if need be. NULL if the spec is wrong or has no chunk here. */
pskv_stored_key *pskv_keys_add(pskv_keys *keys, const pskv_key_spec *spec);

static inline pskv_stored_key *pskv_keys_find(const pskv_keys *keys, uint32_t id)
{
    return id < keys->capacity ? keys->by_id[id] : NULL;
}

/* NULL if the key is NULL, or has no such chunk here. */
static inline pskv_chunk *pskv_key_chunk(pskv_stored_key *key, uint32_t number)
{
    if (!key || number == key->first_chunk)
        return key ? key->chunks : NULL;
    bool is_here = number < key->spec.num_chunks && number % key->spec.spread == key->first_chunk;
    return is_here ? &key->chunks[number / key->spec.spread] : NULL;
}

/* The pushes of a worker that the chunk has applied in this generation. */
static inline uint64_t pskv_chunk_applied(const pskv_stored_key *key, const pskv_chunk *chunk,
                                          uint32_t rank)
{
    if (key->spec.mode == PSKV_MODE_SYNC)
        return chunk->rounds;
    return chunk->applied ? chunk->applied[rank] : 0;
}

/* Has the scheduler hear of the key, if this chunk has anything to tell: the first one has the
 * key's version, and any may have rows. */
static inline void pskv_keys_note_change(pskv_keys *keys, pskv_stored_key *key,
                                         const pskv_chunk_store *store)
{
    if (key->has_changed || (store->chunk > 0 && !key->spec.table))
        return;
    key->has_changed = true;
    STAILQ_INSERT_TAIL(&keys->changed, key, changed_link);
}

/* Adds the keys that have changed to `stats`, as far as it has room. */
void pskv_keys_list_changes(pskv_keys *keys, pskv_stats *stats);
/* Has the scheduler hear of every key. */
void pskv_keys_note_all(pskv_keys *keys);
void pskv_keys_forget_traffic(pskv_keys *keys);
