#include "server/table/index.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "server/table/arrays.h"

/* So that a shard stays between 57% and 80% full. */
#define GROWTH 1.4
/* One that removals leave less full than this is made smaller. */
#define LEAST_PERCENT 51
/* With this many rows, the overhead of many shards is under a byte a row. */
#define SPLIT_FROM_ROWS 4096

#define ORDERS_IN_SHARD ((UINT64_C(1) << 32) / PSKV_INDEX_SHARDS)

/* By shard, and then by home. */
static uint32_t order_of(uint32_t tag)
{
    return (uint32_t)(tag % PSKV_INDEX_SHARDS * ORDERS_IN_SHARD) + tag / PSKV_INDEX_SHARDS;
}

static uint32_t tag_at(uint64_t order)
{
    return (uint32_t)(order % ORDERS_IN_SHARD * PSKV_INDEX_SHARDS + order / ORDERS_IN_SHARD);
}

static size_t num_shards(const pskv_index *index)
{
    return index->shards ? PSKV_INDEX_SHARDS : 1;
}

static pskv_index_shard *shards_of(pskv_index *index)
{
    return index->shards ? index->shards : &index->only;
}

static pskv_index_shard *shard_of(pskv_index *index, uint64_t hash)
{
    return &shards_of(index)[hash & (num_shards(index) - 1)];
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

void pskv_index_expect(pskv_index *index, uint32_t count)
{
    if (count < SPLIT_FROM_ROWS || index->shards)
        return;
    split(index);
    for (size_t i = 0; index->shards && i < PSKV_INDEX_SHARDS; i++)
        resize(&index->shards[i], capacity_for(i, count / PSKV_INDEX_SHARDS));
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

bool pskv_index_add_first(pskv_index *index, uint64_t hash, uint32_t row)
{
    pskv_index_shard *shard = shard_of(index, hash);
    if (!fits(shard->count + 1, shard->capacity) || index->only.count + 1 == SPLIT_FROM_ROWS)
        return false;
    /* A bucket fills from its start, so counting finds the gap without a branch. */
    for (uint32_t at = pskv_index_home(shard, (uint32_t)hash);;
         at = after(shard, at + PSKV_BUCKET_SLOTS - 1)) {
        pskv_index_slot *bucket = &shard->slots[at];
        uint32_t used = 0, same = 0;
        for (size_t i = 0; i < PSKV_BUCKET_SLOTS; i++) {
            used += bucket[i].row != 0;
            same |= bucket[i].tag == (uint32_t)hash;
        }
        if (same)
            return false;
        if (used < PSKV_BUCKET_SLOTS) {
            bucket[used] = (pskv_index_slot){(uint32_t)hash, row + 1};
            shard->count++;
            return true;
        }
    }
}

static uint32_t distance(const pskv_index_shard *shard, uint32_t from, uint32_t to)
{
    return to >= from ? to - from : to + shard->capacity - from;
}

static uint32_t slot_of(const pskv_index_shard *shard, uint64_t hash, uint32_t row)
{
    uint32_t at = pskv_index_home(shard, (uint32_t)hash);
    while (shard->slots[at].row != row + 1)
        at = after(shard, at);
    return at;
}

void pskv_index_renumber(pskv_index *index, uint64_t hash, uint32_t row, uint32_t new_row)
{
    pskv_index_shard *shard = shard_of(index, hash);
    shard->slots[slot_of(shard, hash, row)].row = new_row + 1;
}

void pskv_index_remove(pskv_index *index, uint64_t hash, uint32_t row)
{
    pskv_index_shard *shard = shard_of(index, hash);
    uint32_t hole = slot_of(shard, hash, row);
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

void pskv_index_trim(pskv_index *index, uint64_t hash)
{
    pskv_index_shard *shard = shard_of(index, hash);
    if ((uint64_t)shard->count * 100 >= (uint64_t)shard->capacity * LEAST_PERCENT)
        return;
    uint32_t capacity = capacity_for((size_t)(shard - shards_of(index)), shard->count + 1);
    if (capacity < shard->capacity)
        resize(shard, capacity); /* if refused, it merely stays large */
}

/* A tag lies at its home or after it, before the next empty slot. */
uint64_t pskv_index_visit(const pskv_index *index, uint64_t first, uint64_t end,
                          void (*visit)(void *context, uint32_t order, uint32_t row), void *context)
{
    const pskv_index_shard *shard = &index->only;
    uint32_t at = 0, homes = shard->capacity;
    if (index->shards) {
        shard = &index->shards[first / ORDERS_IN_SHARD];
        end = PSKV_MIN(end, (first / ORDERS_IN_SHARD + 1) * ORDERS_IN_SHARD);
        at = pskv_index_home(shard, tag_at(first));
        homes = pskv_index_home(shard, tag_at(end - 1)) - at;
    }
    for (uint32_t seen = 0; seen < shard->capacity && (seen < homes || shard->slots[at].row);
         seen++, at = after(shard, at)) {
        uint32_t order = order_of(shard->slots[at].tag);
        if (shard->slots[at].row && order >= first && order < end)
            visit(context, order, shard->slots[at].row - 1);
    }
    return end;
}

void pskv_index_clear(pskv_index *index)
{
    for (size_t i = 0; i < num_shards(index); i++)
        pskv_array_free(shards_of(index)[i].slots, false);
    free(index->shards);
    *index = (pskv_index){0};
}
