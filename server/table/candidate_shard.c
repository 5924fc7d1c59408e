/* Keeps a shard as full as it may be: it grows, shrinks and loses what has expired. */
#include "server/table/candidate_shard.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "server/table/arrays.h"

/* In thousandths. At the least, a shard's slots are 16 bytes for each id. */
#define LEAST_LOAD 752
#define REBUILT_LOAD 785
#define MOST_SWEPT_LOAD 880
#define MOST_PASSES 12 /* for each group, which has 64 signs */
#define GROUPS_AHEAD 32
/* Large shards that grow would leave a fifth of their memory in holes, so they give their pages
 * back. Small ones are rebuilt all the time, and would break up all the huge pages that rows lie
 * in. */
#define LARGE_FROM_GROUPS 256

static bool has_expired_ids(const candidate_group *group, moment time)
{
    bool any = false;
    for (uint32_t i = 0; i < GROUP_SLOTS; i++)
        any |= group->marks[i] && !count_of(time, group->marks[i]);
    return any;
}

static void drop_expired(pskv_candidates *self, pskv_candidate_shard *shard, uint64_t now)
{
    const moment time = moment_at(self, now);
    for (uint32_t at = 0; is_shard_watched(shard) && at < shard->num_groups; at++)
        if (has_expired_ids(&shard->groups[at], time))
            before_group_changes(shard, at);
    words all = {0};
    for (uint32_t at = 0, num_groups = shard->num_groups; at < num_groups; at++) {
        words *marks = (words *)shard->groups[at].marks;
        __builtin_prefetch(shard->groups[PSKV_MIN(at + GROUPS_AHEAD, num_groups - 1)].marks);
        for (uint32_t i = 0; i < GROUP_SLOTS / 4; i++) {
            words dead = are_dead(marks[i], time);
            all -= dead & (words)(marks[i] != 0);
            marks[i] &= ~dead;
        }
    }
    uint32_t count = all[0] + all[1] + all[2] + all[3];
    shard->count -= count;
    self->count -= count;
}

/* Each size of shard, and of table, has a salt of its own. A checkpoint lists ids in the order of
 * their slots, and with one salt they would all crowd into the start of a shard that is growing. */
pskv_candidate_shard pskv_candidate_shard_new(const pskv_candidates *self, uint32_t num_groups)
{
    size_t bytes = num_groups * sizeof(candidate_group);
    void *(*make)(size_t, size_t) =
        num_groups < LARGE_FROM_GROUPS ? pskv_array_new : pskv_array_new_brief;
    void *groups = num_groups < INT32_MAX / GROUP_SLOTS ? make(bytes, PSKV_CACHE_LINE) : NULL;
    uint64_t salt = pskv_mix((uint64_t)self->spec->num_chunks << 32 | num_groups);
    return (pskv_candidate_shard){groups ? memset(groups, 0, bytes) : NULL, num_groups,
                                  .salt = (uint32_t)salt | 1};
}

/* `filled` counts the ids in each group. */
static void move_group(const candidate_group *from, pskv_candidate_shard to, uint8_t *filled)
{
    /* Which slots have ids cannot be foreseen, so they are listed without a branch. */
    uint32_t taken[GROUP_SLOTS] = {0}, count = 0;
    for (uint32_t i = 0; i < GROUP_SLOTS; i++) {
        taken[count] = i;
        count += from->marks[i] != 0;
    }
    for (const uint32_t *i = taken; i < taken + count; i++) {
        uint64_t id = stored_id(from, *i);
        route way = route_of(&to, id);
        for (; filled[way.at] == GROUP_SLOTS; way.at = after(to.num_groups, way.at))
            to.groups[way.at].lows[way.sign_slot] |= way.sign;
        write_slot(&to.groups[way.at], filled[way.at]++, id, from->marks[*i]);
    }
}

/* Shards fill at the same pace, so each has a load of its own: with the same, one request would
 * make them all grow. Changes nothing if memory is refused. */
static bool rebuild(pskv_candidates *self, pskv_candidate_shard *shard)
{
    uint64_t load = REBUILT_LOAD + (uint64_t)(shard - self->shards) / 2;
    uint32_t num_groups = (uint32_t)((shard->count + UINT64_C(1)) * 1000 / load / GROUP_SLOTS + 1);
    uint8_t *filled = calloc(num_groups, 1);
    if (!filled)
        return false;
    pskv_candidate_shard rebuilt = pskv_candidate_shard_new(self, num_groups);
    rebuilt.count = shard->count;
    for (uint32_t at = 0; rebuilt.groups && at < shard->num_groups; at++)
        move_group(&shard->groups[at], rebuilt, filled);
    free(filled);
    if (!rebuilt.groups)
        return false;
    for (uint32_t at = 0; shard->pinned && at < shard->num_groups; at++)
        pskv_pinned_shards_keep(shard->pinned, at);
    pskv_array_free(shard->groups,
                    shard->num_groups >= LARGE_FROM_GROUPS || num_groups < shard->num_groups / 2);
    pskv_bits_clear(&shard->copied);
    *shard = rebuilt;
    return true;
}

bool pskv_candidate_shard_shrink(pskv_candidates *self, pskv_candidate_shard *shard)
{
    uint64_t most_groups = shard->count * UINT64_C(1000) / LEAST_LOAD / GROUP_SLOTS + 2;
    return shard->num_groups <= most_groups || rebuild(self, shard);
}

uint32_t pskv_candidate_shard_make_slot(pskv_candidates *self, pskv_candidate_shard *shard,
                                        uint64_t id, uint64_t now)
{
    if (!has_room(shard, MOST_LOAD) || shard->passes / MOST_PASSES >= shard->num_groups) {
        drop_expired(self, shard, now);
        bool stays =
            has_room(shard, MOST_SWEPT_LOAD) && shard->passes / MOST_PASSES < shard->num_groups;
        if (!(stays ? pskv_candidate_shard_shrink : rebuild)(self, shard))
            return NO_SLOT;
    }
    assert(shard->groups);
    for (route way = route_of(shard, id);; shard->passes++) {
        uint32_t dead = look_at(&shard->groups[way.at], id, moment_at(self, now)) >> GROUP_SLOTS;
        if (dead)
            return way.at * GROUP_SLOTS + (uint32_t)__builtin_ctz(dead);
        before_group_changes(shard, way.at);
        shard->groups[way.at].lows[way.sign_slot] |= way.sign;
        way.at = after(shard->num_groups, way.at);
    }
}

bool pskv_candidates_sweep(pskv_candidates *self, uint64_t now)
{
    pskv_candidate_shard *shard = &self->shards[self->next_swept];
    self->next_swept = (self->next_swept + 1) % PSKV_CANDIDATE_SHARDS;
    const pskv_candidate_shard *next = &self->shards[self->next_swept];
    for (uint32_t at = 0; at < PSKV_MIN(next->num_groups, GROUPS_AHEAD); at++)
        __builtin_prefetch(next->groups[at].marks);
    drop_expired(self, shard, now);
    return pskv_candidate_shard_shrink(self, shard);
}
