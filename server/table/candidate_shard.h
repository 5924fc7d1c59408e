/* How candidates lie in their shards. Private to this folder. */
#pragma once

#include "common/base/random.h"
#include "server/table/candidates.h"
#include "server/table/kept.h"

#define GROUP_SLOTS 16
#define NO_SLOT UINT32_MAX
#define MOST_LOAD 920 /* in thousandths */
/* An id's shard stands for so many of its low bits. */
#define SHARD_MASK ((uint32_t)PSKV_CANDIDATE_SHARDS - 1)

/* Three cache lines, which a search looks at all at once. An id whose own group is full goes on to
 * the next, and leaves a sign that few other ids share. So most searches end in their first group,
 * however full it is. */
typedef struct candidate_group {
    /* The low `count_bits` are the count, and all is 0 in a slot with no id. The rest are the low
     * bits of the version at which it was last named, which the limit on ttl leaves enough of. */
    uint32_t marks[GROUP_SLOTS];
    /* The ids' halves. The bits of SHARD_MASK in `lows` are the group's signs. */
    uint32_t lows[GROUP_SLOTS], highs[GROUP_SLOTS];
} candidate_group;

/* A shard as it was when it was pinned. */
struct pskv_pinned_shard {
    const candidate_group *groups; /* for those that have not been kept */
    pskv_kept kept;
    uint32_t passes;
    pskv_pinned_shard *next; /* of another view */
};

struct pskv_candidate_shard {
    candidate_group *groups;
    uint32_t num_groups, count;
    uint32_t salt;    /* odd */
    uint32_t passes;  /* the signs left since it was built, which is all that removes them */
    pskv_bits copied; /* the groups that have not changed since a view for a backup */
    pskv_pinned_shard *pinned; /* the first, or NULL */
};

/* Empty. Its groups are NULL when memory is refused. */
pskv_candidate_shard pskv_candidate_shard_new(const pskv_candidates *self, uint32_t num_groups);
/* For an id that is not there. NO_SLOT when memory is refused. */
uint32_t pskv_candidate_shard_make_slot(pskv_candidates *self, pskv_candidate_shard *shard,
                                        uint64_t id, uint64_t now);
/* Gives back the room that it has no use for. False when memory is refused. */
bool pskv_candidate_shard_shrink(pskv_candidates *self, pskv_candidate_shard *shard);
/* pinned_candidates.c */
void pskv_pinned_shards_keep(pskv_pinned_shard *first, uint32_t group);

typedef uint32_t words __attribute__((vector_size(16), may_alias));

/* What reading a mark takes. */
typedef struct moment {
    uint32_t count_mask, now, oldest; /* the last two are shifted, as in a mark */
} moment;

static inline moment moment_at(const pskv_candidates *self, uint64_t now)
{
    uint32_t ttl = (uint32_t)self->spec->ttl;
    return (moment){(UINT32_C(1) << self->count_bits) - 1, (uint32_t)now << self->count_bits,
                    ttl ? ttl << self->count_bits : UINT32_MAX};
}

static inline uint32_t shifted_age(moment time, uint32_t mark)
{
    return time.now - (mark & ~time.count_mask);
}

/* 0 for a slot that is empty, or whose id has been removed or has expired. */
static inline uint32_t count_of(moment time, uint32_t mark)
{
    return mark & time.count_mask & -(uint32_t)(shifted_age(time, mark) <= time.oldest);
}

/* Of all but the bits that its shard stands for. */
static inline uint64_t hash_of(uint64_t id)
{
    return pskv_mix(id / PSKV_CANDIDATE_SHARDS);
}

/* An id's shard from its low bits, and the other way round. */
static inline uint32_t fold(uint32_t low_bits, uint64_t id)
{
    return (low_bits ^ (uint32_t)hash_of(id)) & SHARD_MASK;
}

static inline pskv_candidate_shard *shard_of(const pskv_candidates *self, uint64_t id)
{
    return &self->shards[fold((uint32_t)id, id)];
}

/* Without the bits that its shard stands for. */
static inline uint64_t stored_id(const candidate_group *group, uint32_t i)
{
    return (uint64_t)group->highs[i] << 32 | (group->lows[i] & ~SHARD_MASK);
}

static inline uint64_t whole_id(const candidate_group *group, uint32_t i, uint32_t shard)
{
    return stored_id(group, i) | fold(shard, stored_id(group, i));
}

static inline uint32_t mark_in(const pskv_candidate_shard *shard, uint32_t slot)
{
    return shard->groups[slot / GROUP_SLOTS].marks[slot % GROUP_SLOTS];
}

static inline bool is_shard_watched(const pskv_candidate_shard *shard)
{
    return shard->copied.words || shard->pinned;
}

/* Call it before anything in a group changes. */
static inline void before_group_changes(const pskv_candidate_shard *shard, uint32_t group)
{
    pskv_bits_unset(shard->copied, group);
    if (shard->pinned)
        pskv_pinned_shards_keep(shard->pinned, group);
}

/* NULL if the view does not need it. */
static inline const candidate_group *pinned_group(const pskv_pinned_shard *shard, uint32_t at)
{
    return pskv_bits_get(shard->kept.needed, at)
               ? &shard->groups[at]
               : (const candidate_group *)pskv_kept_find(&shard->kept, at);
}

/* Where the search for an id is, and which bit of which of a group's `lows` is its sign. */
typedef struct route {
    uint32_t at, sign_slot, sign;
} route;

static inline route route_of(const pskv_candidate_shard *shard, uint64_t id)
{
    uint64_t hash = hash_of(id), place = (uint32_t)((hash >> 32) * shard->salt);
    return (route){(uint32_t)(place * shard->num_groups >> 32), (hash >> 8) % GROUP_SLOTS,
                   1u << (hash >> 16) % 4};
}

static inline uint32_t after(uint32_t num_groups, uint32_t at)
{
    return at + 1 == num_groups ? 0 : at + 1;
}

static inline words are_dead(words marks, moment time)
{
    return (words)((marks == 0) | (time.now - (marks & ~time.count_mask) > time.oldest));
}

/* A bit for the slot that has this id, and above those one for each that is empty or has expired.
 */
static inline uint32_t look_at(const candidate_group *group, uint64_t id, moment time)
{
    const words *marks = (const words *)group->marks, *lows = (const words *)group->lows;
    const words *highs = (const words *)group->highs;
    const uint32_t low = (uint32_t)id | SHARD_MASK, high = (uint32_t)(id >> 32);
    words all = {0};
#pragma GCC unroll 4
    for (uint32_t i = 0; i < GROUP_SLOTS / 4; i++) {
        words bits = (words){1, 2, 4, 8} << 4 * i, empty = (words)(marks[i] == 0);
        words same = (words)((lows[i] | SHARD_MASK) == low) & (words)(highs[i] == high);
        all |= (same & bits & ~empty) | (are_dead(marks[i], time) & bits << GROUP_SLOTS);
    }
    return all[0] | all[1] | all[2] | all[3];
}

static inline void write_slot(candidate_group *group, uint32_t i, uint64_t id, uint32_t mark)
{
    group->marks[i] = mark;
    group->lows[i] = (group->lows[i] & SHARD_MASK) | ((uint32_t)id & ~SHARD_MASK);
    group->highs[i] = (uint32_t)(id >> 32);
}

static inline bool has_room(const pskv_candidate_shard *shard, uint64_t load)
{
    return (shard->count + UINT64_C(1)) * 1000 <= shard->num_groups * load * GROUP_SLOTS;
}
