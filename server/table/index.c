#include "server/table/index.h"

#include <stdlib.h>

/* So that a shard stays between 57% and 80% full. */
#define GROWTH 1.4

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

static bool fits(uint64_t count, uint64_t capacity)
{
    return count * 5 <= capacity * 4;
}

/* Shards fill at the same pace, so each has sizes of its own: with the same sizes, one request
 * would make them all grow. */
static uint32_t capacity_for(size_t number, uint32_t count)
{
    double capacity = 4 * (1 + (GROWTH - 1) * (double)number / PSKV_INDEX_SHARDS);
    while (!fits(count, (uint64_t)capacity))
        capacity *= GROWTH;
    return (uint32_t)capacity;
}

static bool resize(pskv_index_shard *shard, uint32_t capacity)
{
    pskv_index_shard resized = {.capacity = capacity};
    resized.slots = calloc(capacity, sizeof *resized.slots);
    if (!resized.slots)
        return false;
    for (uint32_t at = 0; at < shard->capacity; at++)
        if (shard->slots[at].row)
            place(&resized, shard->slots[at]);
    free(shard->slots);
    *shard = resized;
    return true;
}

bool pskv_index_add(pskv_index *index, uint64_t hash, uint32_t row)
{
    size_t number = pskv_index_shard_of(hash);
    pskv_index_shard *shard = &index->shards[number];
    uint32_t count = shard->count + 1;
    if (!fits(count, shard->capacity) && !resize(shard, capacity_for(number, count)))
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

void pskv_index_trim(pskv_index *index)
{
    for (size_t number = 0; number < PSKV_INDEX_SHARDS; number++) {
        pskv_index_shard *shard = &index->shards[number];
        uint32_t capacity = capacity_for(number, shard->count);
        if (capacity < shard->capacity)
            resize(shard, capacity); /* if refused, it merely stays large */
    }
}

void pskv_index_clear(pskv_index *index)
{
    for (size_t i = 0; i < PSKV_INDEX_SHARDS; i++)
        free(index->shards[i].slots);
    *index = (pskv_index){0};
}
