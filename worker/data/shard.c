#include "worker/data/shard.h"

#include <inttypes.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/sized.h"

static const pskv_shard_options everything = {
    .size = sizeof everything, .num_parts = 1, .num_loaders = 1};

pskv_status pskv_shard_check(const pskv_shard_options *given, pskv_shard_options *shard,
                             pskv_error *error)
{
    pskv_shard_options s = everything;
    pskv_status status =
        given ? pskv_sized_read(given, &s, sizeof s, "pskv_shard_options", error) : PSKV_OK;
    if (status != PSKV_OK)
        return status;
    s.num_loaders = PSKV_MAX(s.num_loaders, 1);
    s.shuffle = s.shuffle != 0;
    if (s.num_parts == 0)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "num_parts must be at least 1");
    if (s.part_index >= s.num_parts)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "part_index is %u, but must be below num_parts, which is %u", s.part_index,
                         s.num_parts);
    if (s.loader_index >= s.num_loaders)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "loader_index is %u, but must be below num_loaders, which is %u",
                         s.loader_index, s.num_loaders);
    *shard = s;
    return PSKV_OK;
}

uint64_t pskv_shard_key(const pskv_shard_options *shard)
{
    uint64_t state = shard->seed;
    state = pskv_random_next(&state) ^ shard->epoch;
    return pskv_random_next(&state);
}

static pskv_range share(pskv_range of, uint32_t index, uint32_t count)
{
    __uint128_t length = of.end - of.begin;
    return (pskv_range){of.begin + (uint64_t)(length * index / count),
                        of.begin + (uint64_t)(length * ((uint64_t)index + 1) / count)};
}

pskv_range pskv_shard_range(const pskv_shard_options *shard, uint64_t total)
{
    pskv_range part = share((pskv_range){0, total}, shard->part_index, shard->num_parts);
    return share(part, shard->loader_index, shard->num_loaders);
}

uint64_t pskv_shard_dealt_count(const pskv_shard_options *shard, uint64_t n)
{
    uint64_t part = n / shard->num_parts + (shard->part_index < n % shard->num_parts);
    return part / shard->num_loaders + (shard->loader_index < part % shard->num_loaders);
}

uint64_t pskv_shard_dealt(const pskv_shard_options *shard, uint64_t n, uint64_t i)
{
    uint64_t in_part = i * shard->num_loaders + shard->loader_index;
    uint64_t index = in_part * shard->num_parts + shard->part_index;
    return shard->shuffle ? pskv_permute(index, n, pskv_shard_key(shard)) : index;
}

/* A Feistel network over the next power of four, applied until the result is below n. Narrow
 * halves mix slowly, so each has at least three bits. */
uint64_t pskv_permute(uint64_t index, uint64_t n, uint64_t key)
{
    PSKV_ASSERT(index < n);
    int half = (64 - __builtin_clzll((n - 1) | 63) + 1) / 2;
    uint64_t mask = (UINT64_C(1) << half) - 1;
    do {
        uint64_t left = index >> half, right = index & mask;
        for (uint64_t round = 1; round <= 8; round++) {
            uint64_t mixed = left ^ (pskv_mix(key ^ (round << 32 | right)) & mask);
            left = right;
            right = mixed;
        }
        index = left << half | right;
    } while (index >= n);
    return index;
}

static pskv_status check_required(const pskv_shard_options *given, pskv_shard_options *shard,
                                  pskv_error *error)
{
    if (!given)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "num_parts and part_index are required");
    return pskv_shard_check(given, shard, error);
}

pskv_status pskv_shard_count(uint64_t n, const pskv_shard_options *shard, uint64_t *count,
                             pskv_error *error)
{
    if (!count)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "count is NULL");
    pskv_shard_options checked = everything;
    pskv_status status = check_required(shard, &checked, error);
    if (status == PSKV_OK)
        *count = pskv_shard_dealt_count(&checked, n);
    return status;
}

pskv_status pskv_shard_indices(uint64_t n, const pskv_shard_options *shard, uint64_t first,
                               uint64_t count, uint64_t *indices, pskv_error *error)
{
    if (count && !indices)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "indices is NULL");
    pskv_shard_options checked = everything;
    pskv_status status = check_required(shard, &checked, error);
    if (status != PSKV_OK)
        return status;
    uint64_t total = pskv_shard_dealt_count(&checked, n);
    if (first > total || count > total - first)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "asked for %" PRIu64 " indices from number %" PRIu64
                         ", but the shard has %" PRIu64,
                         count, first, total);
    for (uint64_t i = 0; i < count; i++)
        indices[i] = pskv_shard_dealt(&checked, n, first + i);
    return PSKV_OK;
}
