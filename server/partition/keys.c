/* The keys of a partition, and their first values. */
#include <stdlib.h>

#include "common/base/memory.h"
#include "server/partition/state.h"

pskv_stored_key *pskv_partition_key(const pskv_partition *partition, uint32_t id)
{
    return id < partition->keys_capacity ? partition->keys[id] : NULL;
}

void pskv_partition_prefetch(const pskv_partition *partition, uint32_t id, uint32_t fetched_id)
{
    const pskv_stored_key *key = pskv_partition_key(partition, id);
    if (key)
        pskv_memory_prefetch(&key->spec.name,
                             sizeof *key + sizeof(pskv_chunk) - offsetof(pskv_key_spec, name));
    key = pskv_partition_key(partition, fetched_id);
    if (!key || !key->chunks->open)
        return;
    pskv_memory_prefetch(key->chunks->open, sizeof(pskv_round) + 2 * sizeof(pskv_seat));
    pskv_memory_prefetch(key->chunks->value, sizeof(pskv_buffer));
}

static bool lives_here(const pskv_partition *partition, const pskv_key_spec *spec, uint32_t chunk)
{
    return chunk < spec->num_chunks &&
           pskv_key_partition(spec, chunk, partition->config.num_partitions) ==
               partition->config.index;
}

pskv_chunk *pskv_partition_chunk(const pskv_partition *partition, pskv_stored_key *key,
                                 uint32_t number)
{
    if (!key || !lives_here(partition, &key->spec, number))
        return NULL;
    return &key->chunks[number / partition->config.num_partitions];
}

void *pskv_chunk_array(const pskv_chunk *chunk, pskv_array array)
{
    if (array == PSKV_ARRAY_VALUE)
        return chunk->value->data;
    if (array == PSKV_ARRAY_MASTER)
        return chunk->state.master;
    return array == PSKV_ARRAY_IDS ? NULL : chunk->state.slots[array - PSKV_ARRAY_SLOT];
}

pskv_buffer *pskv_chunk_narrow(pskv_partition *partition, const pskv_stored_key *key,
                               const pskv_chunk *chunk, pskv_dtype half)
{
    const pskv_buffer *value = chunk->value;
    pskv_buffer *narrowed = pskv_buffer_new(value->size / 2);
    if (narrowed)
        pskv_kernels_narrow(partition->config.kernels, half, narrowed->data, value->data,
                            value->size / sizeof(float));
    else
        pskv_partition_out_of_memory(partition, key);
    return narrowed;
}

pskv_stored_key *pskv_partition_add_key(pskv_partition *partition, pskv_key_spec *spec)
{
    uint32_t stride = partition->config.num_partitions;
    if (!pskv_key_check_placement(spec, stride))
        return NULL;
    if (pskv_partition_key(partition, spec->id))
        return partition->keys[spec->id];
    uint32_t first = pskv_key_first_chunk(spec, partition->config.index, stride);
    if (first >= spec->num_chunks)
        return NULL;
    uint32_t num_chunks = (spec->num_chunks - first + stride - 1) / stride;
    pskv_stored_key *key = calloc(1, sizeof *key + num_chunks * sizeof(pskv_chunk));
    if (!key)
        return NULL;
    key->spec = pskv_key_copy(spec);
    key->num_chunks = num_chunks;
    partition->keys = pskv_memory_grow(partition->keys, &partition->keys_capacity, spec->id + 1,
                                       sizeof(pskv_stored_key *));
    partition->keys[spec->id] = key;
    return key;
}

uint16_t pskv_partition_init_chunk(pskv_partition *partition, pskv_key_spec *spec,
                                   const pskv_request *request)
{
    uint32_t number = request->piece.chunk;
    if (spec->id != request->piece.key)
        return PSKV_PIECE_REFUSED;
    pskv_stored_key *key = pskv_partition_add_key(partition, spec);
    pskv_chunk *chunk = pskv_partition_chunk(partition, key, number);
    if (chunk && key->spec.table)
        return pskv_table_init(partition, key, chunk, request);
    if (!chunk || request->bytes.size != pskv_key_chunk_bytes(&key->spec, number))
        return PSKV_PIECE_REFUSED;
    if (chunk->value)
        return 0;
    chunk->value = pskv_buffer_copy(request->bytes.data, request->bytes.size);
    if (!chunk->value)
        pskv_partition_out_of_memory(partition, key);
    partition->counters.stored_bytes += request->bytes.size;
    return 0;
}

void pskv_partition_clear_chunk(const pskv_partition *partition, pskv_chunk *chunk)
{
    pskv_buffer_unref(chunk->value);
    pskv_slice_drop(&chunk->optimizer);
    pskv_update_state_clear(&chunk->state);
    pskv_table_free(partition, chunk->table);
    free(chunk->applied);
    *chunk = (pskv_chunk){0};
}

void pskv_partition_clear_keys(pskv_partition *partition)
{
    for (size_t id = 0; id < partition->keys_capacity; id++) {
        pskv_stored_key *key = partition->keys[id];
        if (!key)
            continue;
        for (uint32_t i = 0; i < key->num_chunks; i++)
            pskv_partition_clear_chunk(partition, &key->chunks[i]);
        pskv_key_clear(&key->spec);
        free(key->busy_in);
        free(key);
    }
    free(partition->keys);
}
