#include "server/table/index.h"

#include <stdlib.h>

static uint32_t after(const pskv_index_shard *shard, uint32_t at)
{
    return at + 1 == shard->capacity ? 0 : at + 1;
}

static void place(pskv_index_shard *shard, pskv_index_slot slot)
{
    uint32_t at = pskv_index_home(shard, slot.tag);
    while (shard->slots[at].row)
        at = after(shard, at);
    shard->slots[at] = slot;
    shard->count++;
}

/* By two fifths, so that a shard stays between 57% and 80% full. */
static bool grow(pskv_index_shard *shard)
{
    pskv_index_shard larger = {.capacity = shard->capacity + shard->capacity / 5 * 2 + 4};
    larger.slots = calloc(larger.capacity, sizeof *larger.slots);
    if (!larger.slots)
        return false;
    for (uint32_t at = 0; at < shard->capacity; at++)
        if (shard->slots[at].row)
            place(&larger, shard->slots[at]);
    free(shard->slots);
    *shard = larger;
    return true;
}

bool pskv_index_add(pskv_index *index, uint64_t hash, uint32_t row)
{
    pskv_index_shard *shard = &index->shards[pskv_index_shard_of(hash)];
    if ((uint64_t)(shard->count + 1) * 5 > (uint64_t)shard->capacity * 4 && !grow(shard))
        return false;
    place(shard, (pskv_index_slot){(uint32_t)hash, row + 1});
    return true;
}

static uint32_t distance(const pskv_index_shard *shard, uint32_t from, uint32_t to)
{
    return to >= from ? to - from : to + shard->capacity - from;
}

void pskv_index_remove(pskv_index *index, uint64_t hash, uint32_t row)
{
    pskv_index_shard *shard = &index->shards[pskv_index_shard_of(hash)];
    uint32_t hole = pskv_index_home(shard, (uint32_t)hash);
    while (shard->slots[hole].row != row + 1)
        hole = after(shard, hole);
    /* Moves later slots of the run into the hole where their search would pass it. */
    for (uint32_t at = after(shard, hole); shard->slots[at].row; at = after(shard, at)) {
        uint32_t home = pskv_index_home(shard, shard->slots[at].tag);
        if (distance(shard, home, at) >= distance(shard, hole, at)) {
            shard->slots[hole] = shard->slots[at];
            hole = at;
        }
    }
    shard->slots[hole].row = 0;
    shard->count--;
}

void pskv_index_clear(pskv_index *index)
{
    for (size_t i = 0; i < PSKV_INDEX_SHARDS; i++)
        free(index->shards[i].slots);
    *index = (pskv_index){0};
}
