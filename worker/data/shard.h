/* The arithmetic of sharding: checked options, even shares, and seeded permutations. */
#pragma once

#include "pskv.h"
#include "worker/data/io/range.h"

/* Copies and checks the caller's options. NULL is everything, in order. `num_loaders` is at least
 * 1 afterwards. */
pskv_status pskv_shard_check(const pskv_shard_options *given, pskv_shard_options *shard,
                             pskv_error *error);

/* One number for the seed and the epoch. */
uint64_t pskv_shard_key(const pskv_shard_options *shard);

/* The shard's consecutive share of [0, total). */
pskv_range pskv_shard_range(const pskv_shard_options *shard, uint64_t total);

/* How many of n things are dealt to the shard, and which is its i-th. */
uint64_t pskv_shard_dealt_count(const pskv_shard_options *shard, uint64_t n);
uint64_t pskv_shard_dealt(const pskv_shard_options *shard, uint64_t n, uint64_t i);

/* Where the permutation of [0, n) that `key` selects sends `index`. */
uint64_t pskv_permute(uint64_t index, uint64_t n, uint64_t key);
