/* A radix sort from the highest digit. Each run's digit is taken from the range of its own ids, so
 * bits that they share cost nothing. */
#include "worker/cli/checkpoint/id_sort.h"

#include <stdlib.h>

#include "common/base/memory.h"

#define MOST_TO_INSERT 24
/* A run that fits the cache is dealt to about as many buckets as it has ids. A longer one gets few
 * enough that the end of each stays in the cache. */
#define CACHED_BITS 15
#define UNCACHED_BITS 10

static unsigned bits_in(uint64_t number)
{
    return 64 - (unsigned)__builtin_clzll(number);
}

/* `to` may be `from`. */
static void insert(const pskv_placed_id *from, pskv_placed_id *to, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        pskv_placed_id next = from[i];
        size_t at = i;
        for (; at > 0 && to[at - 1].id > next.id; at--)
            to[at] = to[at - 1];
        to[at] = next;
    }
}

/* Sorts `ids` into `result`, which is either `ids` or `spare`. Each call that it makes has a range
 * of at least five bits less. */
static void sort(pskv_placed_id *ids, pskv_placed_id *spare, pskv_placed_id *result, size_t count)
{
    uint64_t lowest = UINT64_MAX, highest = 0;
    for (size_t i = 0; i < count; i++) {
        lowest = PSKV_MIN(lowest, ids[i].id);
        highest = PSKV_MAX(highest, ids[i].id);
    }
    if (count <= MOST_TO_INSERT || lowest == highest) {
        insert(ids, result, count);
        return;
    }
    unsigned bits = bits_in(count) <= CACHED_BITS ? bits_in(count) : UNCACHED_BITS;
    unsigned shift = PSKV_MAX(bits_in(highest - lowest), bits) - bits;
    size_t num_buckets = ((highest - lowest) >> shift) + 1, longest = 0;
    size_t *ends = pskv_memory_new(num_buckets + 1, sizeof *ends);
    for (size_t i = 0; i < count; i++)
        ends[((ids[i].id - lowest) >> shift) + 1]++;
    for (size_t bucket = 0; bucket < num_buckets; bucket++) {
        longest = PSKV_MAX(longest, ends[bucket + 1]);
        ends[bucket + 1] += ends[bucket];
    }
    for (size_t i = 0; i < count; i++) {
        size_t at = ends[(ids[i].id - lowest) >> shift]++;
        spare[at] = ids[i];
        pskv_memory_prefetch(spare + at, 2 * PSKV_CACHE_LINE);
    }
    if (longest <= MOST_TO_INSERT)
        insert(spare, result, count);
    else
        for (size_t bucket = 0, start = 0; bucket < num_buckets; start = ends[bucket++])
            sort(spare + start, ids + start, result + start, ends[bucket] - start);
    free(ends);
}

void pskv_id_sort(pskv_placed_id *ids, pskv_placed_id *spare, size_t count)
{
    sort(ids, spare, ids, count);
}
