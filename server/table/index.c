#include "server/table/index.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "server/table/arrays.h"

/* So that a shard stays between 57% and 80% full. */
#define GROWTH 1.4
/* With this many rows, the overhead of many shards is under a byte a row. */
#define SPLIT_FROM_ROWS 4096

static size_t num_shards(const pskv_index *index)
{
    return index->shards ? PSKV_INDEX_SHARDS : 1;
}

static pskv_index_shard *shards_of(pskv_index *index)
{
    return index->shards ? index->shards : &index->only;
}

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
    while (!fits(count, (uint64_t)capacity & -PSKV_BUCKET_SLOTS) || capacity < PSKV_BUCKET_SLOTS)
        capacity *= GROWTH;
    return (uint32_t)capacity & -PSKV_BUCKET_SLOTS;
}

static bool resize(pskv_index_shard *shard, uint32_t capacity)
{
    pskv_index_shard resized = {.capacity = capacity};
    resized.slots = pskv_array_new(capacity * sizeof *resized.slots, PSKV_CACHE_LINE);
    if (!resized.slots)
        return false;
    memset(resized.slots, 0, capacity * sizeof *resized.slots);
    for (uint32_t at = 0; at < shard->capacity; at++)
        if (shard->slots[at].row)
            place(&resized, shard->slots[at]);
    pskv_array_free(shard->slots, false);
    *shard = resized;
    return true;
}

/* Spreads the only shard's rows over many shards. Changes nothing if memory is refused. */
static void split(pskv_index *index)
{
    pskv_index larger = {.shards = calloc(PSKV_INDEX_SHARDS, sizeof *larger.shards)};
    bool whole = larger.shards != NULL;
    for (uint32_t at = 0; whole && at < index->only.capacity; at++) {
        pskv_index_slot slot = index->only.slots[at];
        whole = !slot.row || pskv_index_add(&larger, slot.tag, slot.row - 1);
    }
    pskv_index_clear(whole ? index : &larger);
    if (whole)
        *index = larger;
}

bool pskv_index_add(pskv_index *index, uint64_t hash, uint32_t row)
{
    size_t number = hash & (num_shards(index) - 1);
    pskv_index_shard *shard = &shards_of(index)[number];
    uint32_t count = shard->count + 1;
    if (!fits(count, shard->capacity) && !resize(shard, capacity_for(number, count)))
        return false;
    place(shard, (pskv_index_slot){(uint32_t)hash, row + 1});
    if (index->only.count == SPLIT_FROM_ROWS)
        split(index);
    return true;
}

static uint32_t distance(const pskv_index_shard *shard, uint32_t from, uint32_t to)
{
    return to >= from ? to - from : to + shard->capacity - from;
}

void pskv_index_remove(pskv_index *index, uint64_t hash, uint32_t row)
{
    pskv_index_shard *shard = &shards_of(index)[hash & (num_shards(index) - 1)];
    uint32_t hole = pskv_index_home(shard, (uint32_t)hash);
    while (shard->slots[hole].row != row + 1)
        hole = after(shard, hole);
    /* A search stops at an empty slot, so each later slot whose search crosses the hole moves
     * into it. */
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
    for (size_t number = 0; number < num_shards(index); number++) {
        pskv_index_shard *shard = &shards_of(index)[number];
        uint32_t capacity = capacity_for(number, shard->count);
        if (capacity < shard->capacity)
            resize(shard, capacity); /* if refused, it merely stays large */
    }
}

void pskv_index_clear(pskv_index *index)
{
    for (size_t i = 0; i < num_shards(index); i++)
        pskv_array_free(shards_of(index)[i].slots, false);
    free(index->shards);
    *index = (pskv_index){0};
}
