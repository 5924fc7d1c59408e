#include "server/partition/keys.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

void pskv_keys_init(pskv_keys *keys, pskv_partition_config *config, pskv_account *account,
                    uint32_t partition)
{
    *keys = (pskv_keys){config, account, partition, .by_id = NULL};
    STAILQ_INIT(&keys->changed);
}

void pskv_keys_free_all(pskv_keys *keys)
{
    for (size_t id = 0; id < keys->capacity; id++) {
        pskv_stored_key *key = keys->by_id[id];
        if (!key)
            continue;
        for (pskv_chunk *chunk = key->chunks; chunk < key->chunks + key->num_chunks; chunk++) {
            chunk->store->kind->clear(chunk->store);
            pskv_slice_drop(&chunk->optimizer);
            free(chunk->applied);
            free(chunk->latest);
        }
        pskv_key_clear(&key->spec);
        free(key->busy_in);
        free(key);
    }
    free((void *)keys->by_id);
}

/* The stores follow the chunks in the key's allocation, so that a small key lies together. */
pskv_stored_key *pskv_keys_add(pskv_keys *keys, const pskv_key_spec *given)
{
    const pskv_partition_config *config = keys->config;
    pskv_key_spec spec = *given;
    if (!pskv_key_check_placement(&spec, config->num_partitions))
        return NULL;
    uint32_t first = pskv_key_first_chunk(&spec, keys->partition, config->num_partitions);
    if (pskv_keys_find(keys, spec.id) || first == spec.num_chunks)
        return pskv_keys_find(keys, spec.id);
    const pskv_store_kind *kind = spec.table ? config->table : config->dense;
    uint32_t count = pskv_key_chunks_from(&spec, first);
    size_t bytes = sizeof(pskv_stored_key) + count * (sizeof(pskv_chunk) + kind->struct_bytes);
    pskv_stored_key *key = calloc(1, bytes);
    if (!key)
        return NULL;
    pskv_account_charge(keys->account, (int64_t)(bytes + strlen(spec.name)));
    key->spec = pskv_key_copy(&spec);
    key->first_chunk = first;
    key->num_chunks = count;
    for (uint32_t i = 0; i < count; i++) {
        void *store = (uint8_t *)(key->chunks + count) + i * kind->struct_bytes;
        key->chunks[i].store = store;
        *key->chunks[i].store = (pskv_chunk_store){kind, &key->spec, config->kernels, keys->account,
                                                   .chunk = first + i * spec.spread};
    }
    keys->by_id = (pskv_stored_key **)pskv_memory_grow((void *)keys->by_id, &keys->capacity,
                                                       spec.id + 1, sizeof(pskv_stored_key *));
    return keys->by_id[spec.id] = key;
}

/* A table has only one chunk in a partition. */
static void describe_table(pskv_stored_key *key, pskv_key_stats *news)
{
    const pskv_contents *contents = &key->chunks->store->contents;
    news->rows = contents->rows;
    news->candidates = contents->candidates;
    news->dropped = contents->dropped;
    news->dropped_in_job = pskv_dropped_rows_minus(contents->dropped, key->inherited);
    news->stored_bytes = contents->bytes;
    news->pushed_rows = key->pushed_bytes / pskv_key_record_bytes(&key->spec);
    news->pulled_rows = key->pulled_bytes / pskv_key_row_bytes(&key->spec);
    key->pushed_bytes = key->pulled_bytes = 0;
}

void pskv_keys_list_changes(pskv_keys *keys, pskv_stats *stats)
{
    size_t capacity = stats->num_key_stats;
    while (!STAILQ_EMPTY(&keys->changed) && stats->num_key_stats < PSKV_MAX_KEY_STATS) {
        pskv_stored_key *key = STAILQ_FIRST(&keys->changed);
        STAILQ_REMOVE_HEAD(&keys->changed, changed_link);
        key->has_changed = false;
        stats->key_stats = pskv_memory_grow(stats->key_stats, &capacity, stats->num_key_stats + 1,
                                            sizeof *stats->key_stats);
        pskv_key_stats *news = &stats->key_stats[stats->num_key_stats++];
        *news = (pskv_key_stats){key->spec.id, keys->partition, key->chunks->version, key->rule,
                                 .lr = key->lr};
        if (key->spec.table)
            describe_table(key, news);
    }
}

void pskv_keys_note_all(pskv_keys *keys)
{
    for (size_t id = 0; id < keys->capacity; id++)
        if (keys->by_id[id])
            pskv_keys_note_change(keys, keys->by_id[id], keys->by_id[id]->chunks->store);
}

void pskv_keys_forget_traffic(pskv_keys *keys)
{
    for (size_t id = 0; id < keys->capacity; id++)
        if (keys->by_id[id])
            keys->by_id[id]->pushed_bytes = keys->by_id[id]->pulled_bytes = 0;
}
