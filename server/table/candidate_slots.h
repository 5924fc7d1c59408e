/* How candidates lie in their shards. Private to this folder. */
#pragma once

#include "server/table/candidates.h"

#define GROUP_SLOTS 15

/* A search looks at a whole group's tags at once, and goes on to the next group only if that is
 * full. The tags are a cache line, which is all that the search for a new id must wait for. */
typedef struct group_tags {
    uint32_t tags[GROUP_SLOTS];
    uint32_t used; /* the first so many slots, with those of ids that have been removed */
} group_tags;

typedef struct candidate_slot {
    uint32_t high; /* the id's high half, which with its tag gives the whole */
    /* The low `count_bits` are the count, and all is 0 in a slot with no id. The rest are the low
     * bits of the version at which it was last named, which the limit on ttl leaves enough of. */
    uint32_t mark;
} candidate_slot;

#define GROUP_BYTES (sizeof(group_tags) + GROUP_SLOTS * sizeof(candidate_slot))

struct pskv_candidate_shard {
    group_tags *groups; /* followed by all their slots */
    uint32_t num_groups;
    uint32_t count, used; /* ids; and the sum of the groups' `used` */
    uint32_t built_at;    /* a version's low bits */
    uint8_t *copied; /* during a resync: whether the backup's copy of each group is up to date */
};

static inline candidate_slot *slots_of(const pskv_candidate_shard *shard)
{
    return (candidate_slot *)(shard->groups + shard->num_groups);
}

/* Empty. NULL when memory is refused. */
group_tags *pskv_candidate_groups_new(uint32_t count);
