#include "server/table/candidates.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/tensor/kernels.h"
#include "server/table/arrays.h"
#include "server/table/candidate_shard.h"

#define EVICTION_SAMPLES 4
#define IDS_AHEAD 16

void pskv_candidates_init(pskv_candidates *self, const pskv_key_spec *spec)
{
    *self = (pskv_candidates){.spec = spec};
    while (UINT32_C(1) << self->count_bits < spec->min_count)
        self->count_bits++;
    if (spec->min_count > 1)
        self->shards = pskv_memory_new(PSKV_CANDIDATE_SHARDS, sizeof *self->shards);
}

void pskv_candidates_clear(pskv_candidates *self)
{
    for (size_t i = 0; self->shards && i < PSKV_CANDIDATE_SHARDS; i++) {
        pskv_array_free(self->shards[i].groups, true);
        pskv_bits_clear(&self->shards[i].copied);
    }
    free(self->shards);
}

uint32_t pskv_candidates_in_shard(const pskv_candidates *self, uint32_t shard)
{
    return self->shards[shard].count;
}

uint32_t pskv_candidates_count_live(const pskv_candidates *self, uint32_t number, uint64_t now)
{
    const pskv_candidate_shard *shard = &self->shards[number];
    const moment time = moment_at(self, now);
    uint32_t count = 0;
    for (uint32_t slot = 0; slot < shard->num_groups * GROUP_SLOTS; slot++)
        count += count_of(time, mark_in(shard, slot)) > 0;
    return count;
}

/* A group that is not there does no harm. */
static inline void prefetch_group(const pskv_candidate_shard *shard, uint32_t at)
{
    uintptr_t group = (uintptr_t)shard->groups + at * sizeof(candidate_group);
    pskv_memory_prefetch((const void *)group, sizeof(candidate_group));
}

/* What becomes of an id cannot be foreseen, so this takes no branch on it. */
size_t pskv_candidates_count_most(pskv_candidates *self, const uint64_t *ids, size_t count,
                                  uint64_t now, uint64_t most_new, uint16_t *left)
{
    struct {
        pskv_candidate_shard *shard;
        route way;
    } homes[PSKV_ROWS_AT_ONCE];
    for (size_t i = 0; i < count; i++)
        __builtin_prefetch(homes[i].shard = shard_of(self, ids[i]));
    const moment time = moment_at(self, now);
    const uint32_t due = self->spec->min_count - 1;
    size_t num_left = 0, num_new = 0;
    candidate_group spare = {0};
    for (size_t i = 0, fetched = 0; i < count; i++) {
        for (; fetched < count && fetched < i + IDS_AHEAD; fetched++) {
            const pskv_candidate_shard *shard = homes[fetched].shard;
            homes[fetched].way = route_of(shard, ids[fetched]);
            prefetch_group(shard, homes[fetched].way.at);
        }
        pskv_candidate_shard *shard = homes[i].shard;
        left[num_left] = (uint16_t)i;
        if (!shard->groups) {
            num_left++;
            continue;
        }
        route way = homes[i].way;
        candidate_group *group = &shard->groups[way.at];
        uint32_t slots = look_at(group, ids[i], time);
        uint32_t slot = (uint32_t)__builtin_ctz(slots | 1u << 31) % GROUP_SLOTS;
        uint32_t before = count_of(time, group->marks[slot]);
        bool is_there = (uint16_t)slots;
        bool has_sign = group->lows[way.sign_slot] & way.sign;
        bool goes_on = (slots == 0) | (has_sign > is_there);
        bool is_new = !group->marks[slot], fits = has_room(shard, MOST_LOAD) & (num_new < most_new);
        bool is_done = !goes_on & (is_new <= fits) & (before < due);
        before_group_changes(shard, way.at);
        write_slot((candidate_group *[]){&spare, group}[is_done], slot, ids[i],
                   time.now | (before + 1));
        prefetch_group(shard, way.at + goes_on);
        shard->count += is_new & is_done;
        num_new += is_new & is_done;
        num_left += !is_done;
    }
    self->count += num_new;
    self->namings += count;
    return num_left;
}

pskv_candidate_place pskv_candidates_find(const pskv_candidates *self, uint64_t id, uint64_t now)
{
    pskv_candidate_shard *shard = shard_of(self, id);
    const moment time = moment_at(self, now);
    route way = route_of(shard, id);
    for (uint32_t passed = 0; passed < shard->num_groups; passed++) {
        const candidate_group *group = &shard->groups[way.at];
        uint32_t slots = look_at(group, id, time);
        bool is_there = (uint16_t)slots, goes_on = group->lows[way.sign_slot] & way.sign;
        if (is_there < goes_on) {
            way.at = after(shard->num_groups, way.at);
            continue;
        }
        if (!slots || (passed > 0 && !is_there))
            break;
        uint32_t i = (uint32_t)__builtin_ctz(slots) % GROUP_SLOTS;
        return (pskv_candidate_place){shard, way.at * GROUP_SLOTS + i, is_there,
                                      (uint16_t)count_of(time, group->marks[i])};
    }
    return (pskv_candidate_place){shard, .slot = NO_SLOT};
}

bool pskv_candidates_put(pskv_candidates *self, pskv_candidate_place place,
                         pskv_saved_candidate candidate, uint64_t now)
{
    pskv_candidate_shard *shard = place.shard;
    if (place.slot == NO_SLOT || (!has_room(shard, MOST_LOAD) && !place.is_taken))
        place.slot = pskv_candidate_shard_make_slot(self, shard, candidate.id, now);
    if (place.slot == NO_SLOT)
        return false;
    bool is_more = !mark_in(shard, place.slot);
    before_group_changes(shard, place.slot / GROUP_SLOTS);
    write_slot(&shard->groups[place.slot / GROUP_SLOTS], place.slot % GROUP_SLOTS, candidate.id,
               moment_at(self, now - candidate.age).now | candidate.count);
    shard->count += is_more;
    self->count += is_more;
    return true;
}

void pskv_candidates_remove(pskv_candidates *self, pskv_candidate_place place)
{
    if (!place.is_taken)
        return;
    pskv_candidate_shard *shard = place.shard;
    before_group_changes(shard, place.slot / GROUP_SLOTS);
    shard->groups[place.slot / GROUP_SLOTS].marks[place.slot % GROUP_SLOTS] = 0;
    shard->count--;
    self->count--;
    pskv_candidate_shard_shrink(self, shard); /* if refused, it merely stays large */
}

uint64_t pskv_candidates_evict(pskv_candidates *self, uint64_t now)
{
    pskv_candidate_shard *shard;
    do
        shard = &self->shards[pskv_random_below(&self->random, PSKV_CANDIDATE_SHARDS)];
    while (shard->count == 0);
    const moment time = moment_at(self, now);
    uint32_t chosen = 0;
    uint64_t least = UINT64_MAX;
    for (int seen = 0; seen < EVICTION_SAMPLES;) {
        uint32_t slot =
            (uint32_t)pskv_random_below(&self->random, (uint64_t)shard->num_groups * GROUP_SLOTS);
        uint32_t mark = mark_in(shard, slot);
        uint64_t promise = (uint64_t)count_of(time, mark) << 32 | ~shifted_age(time, mark);
        if (!mark)
            continue;
        seen++;
        chosen = promise < least ? slot : chosen;
        least = PSKV_MIN(promise, least);
    }
    uint64_t id = whole_id(&shard->groups[chosen / GROUP_SLOTS], chosen % GROUP_SLOTS,
                           (uint32_t)(shard - self->shards));
    pskv_candidates_remove(self, (pskv_candidate_place){shard, chosen, .is_taken = true});
    return id;
}
