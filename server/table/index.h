/* Finds a table's rows by the hashes of their ids, at under 16 bytes a row. A small index is one
 * hash table, called a shard. A large one is many shards, each of which grows alone, so that growth
 * never stops the server for long. It keeps no ids, so the caller compares each candidate row's id
 * with the one that it wants. A zeroed pskv_index is empty. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PSKV_INDEX_SHARDS 64
#define PSKV_BUCKET_SLOTS 8 /* a cache line */
#define PSKV_NO_ROW UINT32_MAX

typedef struct pskv_index_slot {
    uint32_t tag; /* the hash's low half */
    uint32_t row; /* plus 1; 0 in an empty slot */
} pskv_index_slot;

typedef struct pskv_index_shard {
    pskv_index_slot *slots;
    uint32_t capacity, count;
} pskv_index_shard;

typedef struct pskv_index {
    pskv_index_shard only;    /* in use while `shards` is NULL */
    pskv_index_shard *shards; /* PSKV_INDEX_SHARDS of them, chosen by a tag's low bits */
} pskv_index;

typedef struct pskv_index_cursor {
    const pskv_index_shard *shard;
    uint32_t tag, at;
} pskv_index_cursor;

/* The slot where the search for a tag starts: the first of a bucket. */
static inline uint32_t pskv_index_home(const pskv_index_shard *shard, uint32_t tag)
{
    return (uint32_t)(((uint64_t)tag * shard->capacity) >> 32) & -PSKV_BUCKET_SLOTS;
}

static inline pskv_index_cursor pskv_index_search(const pskv_index *index, uint64_t hash)
{
    const pskv_index_shard *shard =
        index->shards ? &index->shards[hash % PSKV_INDEX_SHARDS] : &index->only;
    return (pskv_index_cursor){shard, (uint32_t)hash, pskv_index_home(shard, (uint32_t)hash)};
}

/* The next row that may have the hash, or PSKV_NO_ROW. */
static inline uint32_t pskv_index_next(pskv_index_cursor *cursor)
{
    while (cursor->shard->count > 0) {
        pskv_index_slot slot = cursor->shard->slots[cursor->at];
        cursor->at = cursor->at + 1 == cursor->shard->capacity ? 0 : cursor->at + 1;
        if (slot.row == 0 || slot.tag == cursor->tag)
            return slot.row - 1;
    }
    return PSKV_NO_ROW;
}

/* The bucket where the search for a hash starts, or one that it comes to `later`. */
static inline const pskv_index_slot *pskv_index_bucket(const pskv_index *index, uint64_t hash,
                                                       uint32_t later)
{
    _Alignas(16) static const pskv_index_slot empty[PSKV_BUCKET_SLOTS];
    pskv_index_cursor cursor = pskv_index_search(index, hash);
    uint32_t at = cursor.at + later * PSKV_BUCKET_SLOTS;
    at -= at < cursor.shard->capacity ? 0 : cursor.shard->capacity;
    return at < cursor.shard->capacity ? &cursor.shard->slots[at] : empty;
}

/* A guess at the hash's row, which takes no branch. It may be any number at all. */
static inline uint32_t pskv_index_guess(const pskv_index_slot *bucket, uint64_t hash)
{
    typedef int32_t words __attribute__((vector_size(16), may_alias));
    typedef uint64_t pairs __attribute__((vector_size(16)));
    const words *slots = (const words *)bucket;
    _Static_assert(4 * sizeof *slots == PSKV_BUCKET_SLOTS * sizeof *bucket, "they are one bucket");
    /* A slot's row is the high half of the same 64 bits as its tag. */
#define ROWS_IN(two) ((pairs)((two) == (int32_t)hash) << 32 & (pairs)(two))
    pairs rows = ROWS_IN(slots[0]) | ROWS_IN(slots[1]) | ROWS_IN(slots[2]) | ROWS_IN(slots[3]);
#undef ROWS_IN
    return (uint32_t)((rows[0] | rows[1]) >> 32) - 1;
}

/* For an empty index: saves growing up to about so many rows. */
void pskv_index_expect(pskv_index *index, uint32_t count);
/* False when memory is refused. Adding a hash that was just removed needs no memory. */
bool pskv_index_add(pskv_index *index, uint64_t hash, uint32_t row);
/* Adds it only if no row may have the hash, and the index need not grow for it. */
bool pskv_index_add_first(pskv_index *index, uint64_t hash, uint32_t row);
/* The index must hold `row` under `hash`. */
void pskv_index_remove(pskv_index *index, uint64_t hash, uint32_t row);
void pskv_index_renumber(pskv_index *index, uint64_t hash, uint32_t row, uint32_t new_row);
/* Gives back the memory that removals have left unused in this hash's shard. */
void pskv_index_trim(pskv_index *index, uint64_t hash);
/* A hash has an order, below 2^32, that does not depend on the index. This visits, in any sequence,
 * the rows whose orders are from `first` to before the result. That is above `first`, and at most
 * `end`. */
uint64_t pskv_index_visit(const pskv_index *index, uint64_t first, uint64_t end,
                          void (*visit)(void *context, uint32_t order, uint32_t row),
                          void *context);
void pskv_index_clear(pskv_index *index);
