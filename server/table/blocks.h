/* Where a row lies in its store's blocks. Private to this folder. */
#pragma once

#include "common/base/memory.h"
#include "common/base/random.h"
#include "server/table/pinned_rows.h"

#define BLOCKS_PER_SIZE 16
/* Each use lets a row outlast one more pass of eviction, up to this many. */
#define MAX_EVICTING_USES 15

/* What is noted of a row as it is used. */
typedef struct __attribute__((packed)) row_mark {
    /* With max_bytes, its recent uses, less the times that eviction has passed it, and its sector.
     * Otherwise a sample of its updates, for a restore into less room. */
    uint8_t uses;
    uint32_t stamp; /* only with a ttl: the version at which it was last named, created or set */
} row_mark;

struct pskv_row_block {
    uint64_t *ids;                   /* followed by the rows' values, and then by their marks */
    uint8_t *slots[PSKV_STEP_SLOTS]; /* each allocated when an update first needs it */
};

typedef struct row_place {
    size_t block, block_rows, within;
} row_place;

/* What the index knows an id by. Ids below 2^32 all have different ones. */
static inline uint32_t tag_of(uint64_t id)
{
    uint32_t tag = (uint32_t)id ^ (id >> 32 ? (uint32_t)pskv_mix(id >> 32) : 0);
    tag = (tag ^ tag >> 16) * 0x7feb352d;
    tag = (tag ^ tag >> 15) * 0x846ca68b;
    return tag ^ tag >> 16;
}

/* Gives 0 for 0. */
static inline unsigned floor_log2(size_t number)
{
    return 63 ^ (unsigned)__builtin_clzll(number | 1);
}

/* The first 2 * BLOCKS_PER_SIZE blocks are the smallest. From there the size doubles after every
 * BLOCKS_PER_SIZE, up to the largest. So the last block is small beside those before it. */
static inline row_place place_of(const pskv_row_store *store, uint32_t row)
{
    size_t doublings = floor_log2(row / BLOCKS_PER_SIZE >> store->block_shift);
    doublings = PSKV_MIN(doublings, store->most_doublings);
    size_t shift = store->block_shift + doublings, rows = (size_t)1 << shift;
    return (row_place){(row >> shift) + doublings * BLOCKS_PER_SIZE, rows, row & (rows - 1)};
}

static inline uint64_t *id_of(const pskv_row_store *store, uint32_t row)
{
    row_place place = place_of(store, row);
    return store->blocks[place.block].ids + place.within;
}

static inline uint8_t *values_of(const pskv_row_store *store, row_place place)
{
    return (uint8_t *)(store->blocks[place.block].ids + place.block_rows);
}

/* NULL while the row's block has no state in this slot. */
static inline uint8_t *state_of(const pskv_row_store *store, row_place place, size_t slot)
{
    uint8_t *states = store->blocks[place.block].slots[slot];
    return states ? states + place.within * store->slot_bytes[slot] : NULL;
}

static inline uint8_t *value_at(const pskv_row_store *store, row_place place)
{
    return values_of(store, place) + place.within * store->row_bytes;
}

static inline bool is_watched(const pskv_row_store *store)
{
    return store->copied.words || store->changes.same.words || !LIST_EMPTY(&store->pinned);
}

/* Call it before anything of a row changes, or it goes. Accepts PSKV_NO_ROW. */
static inline void before_change(const pskv_row_store *store, uint32_t row)
{
    pskv_bits_unset(store->copied, row);
    pskv_bits_unset(store->changes.same, row);
    if (!LIST_EMPTY(&store->pinned))
        pskv_pinned_rows_keep(store, row);
}

/* Only its `uses` are there if the table has no ttl. */
static inline uint8_t *mark_at(const pskv_row_store *store, row_place place)
{
    return values_of(store, place) + place.block_rows * store->row_bytes +
           place.within * store->mark_bytes;
}

static inline uint8_t *uses_of(const pskv_row_store *store, uint32_t row)
{
    return mark_at(store, place_of(store, row));
}

static inline uint32_t age_in(const pskv_row_store *store, const uint8_t *mark)
{
    return store->spec->ttl ? (uint32_t)store->version - ((const row_mark *)mark)->stamp : 0;
}

static inline void set_age(const pskv_row_store *store, uint8_t *mark, uint32_t age)
{
    if (store->spec->ttl)
        ((row_mark *)mark)->stamp = (uint32_t)store->version - age;
}

static inline bool has_expired(const pskv_row_store *store, uint32_t row)
{
    return age_in(store, uses_of(store, row)) > store->spec->ttl;
}

static inline void count_use(const pskv_row_store *store, uint8_t *uses)
{
    int step = !store->most_rows ? 1 : *uses / PSKV_SECTORS < MAX_EVICTING_USES ? PSKV_SECTORS : 0;
    *uses = (uint8_t)PSKV_MIN(*uses + step, PSKV_MOST_USES);
}

static inline uint8_t known_uses(uint8_t uses)
{
    return uses == PSKV_UNKNOWN_USES ? 0 : uses;
}

/* Whether a new row would evict another. */
static inline bool is_at_limit(const pskv_row_store *store)
{
    return store->most_rows && store->count >= store->most_rows;
}
