/* How candidates lie in their shards. Private to this folder. */
#pragma once

#include "server/table/candidates.h"

/* A shard's capacity is a multiple of this, and a backup is sent so many slots together. */
#define GROUP_SLOTS 8

typedef struct __attribute__((packed, aligned(4))) candidate_slot {
    uint64_t id;
    /* The low `count_bits` are its count, and 0 in an empty slot. The rest are the low bits of the
     * version at which it was last named, which the limit on ttl leaves enough of. */
    uint32_t mark;
} candidate_slot;

struct pskv_candidate_shard {
    candidate_slot *slots;
    uint32_t capacity, count;
    uint8_t *copied; /* during a resync: whether the backup's copy of each group is up to date */
};
