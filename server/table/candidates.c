#include "server/table/candidates.h"

#include <assert.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "server/table/arrays.h"
#include "server/table/candidate_slots.h"

/* How full a shard is, in thousandths. At the least, its slots are 16 bytes for each id. */
#define LEAST_LOAD 767
#define MOST_LOAD 920
#define REBUILT_LOAD 785
#define EVICTION_SAMPLES 4
#define ALIGN_FROM_BYTES 8192
#define MOVED_SLOTS 256 /* at a time, by a rebuild */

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
    pskv_candidates_forget_copy(self);
    for (size_t i = 0; self->shards && i < PSKV_CANDIDATE_SHARDS; i++)
        pskv_array_free(self->shards[i].groups, true);
    free(self->shards);
}

/* What reading a mark takes. */
typedef struct moment {
    uint32_t count_mask, now, oldest; /* the last two are shifted, as in a mark */
} moment;

static moment moment_at(const pskv_candidates *self, uint64_t now)
{
    uint32_t ttl = (uint32_t)self->spec->ttl;
    return (moment){(UINT32_C(1) << self->count_bits) - 1,
                    ttl ? (uint32_t)now << self->count_bits : 0, ttl << self->count_bits};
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

/* An id's tag from its low half, and the other way round. */
static inline uint32_t fold(uint32_t low, uint32_t high)
{
    return low ^ high * 0x9e3779b1;
}

static inline uint64_t id_in(const pskv_candidate_shard *shard, uint32_t slot)
{
    uint32_t high = slots_of(shard)[slot].high;
    return (uint64_t)high << 32 |
           fold(shard->groups[slot / GROUP_SLOTS].tags[slot % GROUP_SLOTS], high);
}

static inline pskv_candidate_shard *shard_of(const pskv_candidates *self, uint64_t id)
{
    return &self->shards[pskv_mix(id) % PSKV_CANDIDATE_SHARDS];
}

/* Each size of shard, and of table, has a hash of its own. A checkpoint lists ids in the order of
 * their slots, and with one hash they would all crowd into the start of a shard that is growing. */
static inline uint32_t home_of(const pskv_candidates *self, uint32_t num_groups, uint64_t id)
{
    uint64_t salt =
        ((uint64_t)self->spec->num_chunks << 32 | num_groups) * UINT64_C(0x9e3779b97f4a7c15);
    return (uint32_t)((pskv_mix(id + salt) >> 32) * num_groups >> 32);
}

static inline uint32_t after(uint32_t num_groups, uint32_t at)
{
    return at + 1 == num_groups ? 0 : at + 1;
}

/* A bit for each slot with this tag. */
static inline uint32_t match(const group_tags *group, uint32_t tag)
{
    typedef int32_t words __attribute__((vector_size(16), may_alias));
    const words *tags = (const words *)group, bits = {1, 2, 4, 8};
    const int32_t own = (int32_t)tag;
    words all = ((tags[0] == own) & bits) | ((tags[1] == own) & bits << 4) |
                ((tags[2] == own) & bits << 8) | ((tags[3] == own) & bits << 12);
    return (uint32_t)(all[0] | all[1] | all[2] | all[3]) & ((1u << GROUP_SLOTS) - 1);
}

/* The id's slot; or else, in a place that is not taken, the one that it would get. */
static inline pskv_candidate_place search(const pskv_candidates *self, pskv_candidate_shard *shard,
                                          uint64_t id)
{
    const uint32_t high = (uint32_t)(id >> 32), tag = fold((uint32_t)id, high);
    for (uint32_t at = home_of(self, shard->num_groups, id);; at = after(shard->num_groups, at)) {
        const group_tags *group = &shard->groups[at];
        const candidate_slot *slots = slots_of(shard) + (size_t)at * GROUP_SLOTS;
        for (uint32_t matches = match(group, tag); matches; matches &= matches - 1) {
            uint32_t i = (uint32_t)__builtin_ctz(matches);
            if (slots[i].high == high && slots[i].mark)
                return (pskv_candidate_place){shard, at * GROUP_SLOTS + i, .is_taken = true};
        }
        if (group->used < GROUP_SLOTS)
            return (pskv_candidate_place){shard, .slot = at * GROUP_SLOTS + group->used};
    }
}

static void write_slot(pskv_candidate_shard *shard, uint32_t slot, uint64_t id, uint32_t mark)
{
    uint32_t high = (uint32_t)(id >> 32);
    shard->groups[slot / GROUP_SLOTS].tags[slot % GROUP_SLOTS] = fold((uint32_t)id, high);
    slots_of(shard)[slot] = (candidate_slot){high, mark};
    if (shard->copied)
        shard->copied[slot / GROUP_SLOTS] = false;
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
    for (size_t slot = 0; slot < (size_t)shard->num_groups * GROUP_SLOTS; slot++)
        count += count_of(time, slots_of(shard)[slot].mark) > 0;
    return count;
}

group_tags *pskv_candidate_groups_new(uint32_t count)
{
    size_t bytes = count * GROUP_BYTES;
    /* Aligning a small shard to a cache line would cost more than it gains. */
    size_t alignment = bytes < ALIGN_FROM_BYTES ? alignof(max_align_t) : sizeof(group_tags);
    group_tags *groups = count < INT32_MAX / GROUP_SLOTS ? pskv_array_new(bytes, alignment) : NULL;
    return groups ? memset(groups, 0, bytes) : NULL;
}

/* Which ids live cannot be foreseen, so they are listed without a branch. */
static void move_live(const pskv_candidates *self, const pskv_candidate_shard *given,
                      uint32_t first, const pskv_candidate_shard *to, moment time)
{
    const pskv_candidate_shard from = *given, into = *to;
    uint32_t live[MOVED_SLOTS] = {0}, homes[MOVED_SLOTS];
    uint32_t count = 0, end = PSKV_MIN(first + MOVED_SLOTS, from.num_groups * GROUP_SLOTS);
    for (uint32_t slot = first; slot < end; slot++) {
        live[count] = slot;
        count += count_of(time, slots_of(&from)[slot].mark) > 0;
    }
    for (uint32_t i = 0; i < count; i++)
        homes[i] = home_of(self, into.num_groups, id_in(&from, live[i]));
    for (uint32_t i = 0; i < count; i++) {
        uint32_t at = homes[i];
        while (into.groups[at].used == GROUP_SLOTS)
            at = after(into.num_groups, at);
        uint32_t within = into.groups[at].used++;
        into.groups[at].tags[within] =
            from.groups[live[i] / GROUP_SLOTS].tags[live[i] % GROUP_SLOTS];
        slots_of(&into)[at * GROUP_SLOTS + within] = slots_of(&from)[live[i]];
    }
}

/* Shards fill at the same pace, so each has a load of its own: with the same, one request would
 * make them all grow. Changes nothing if memory is refused. */
static bool rebuild_for(pskv_candidates *self, uint32_t number, uint32_t count, uint64_t now)
{
    pskv_candidate_shard *shard = &self->shards[number];
    uint64_t slots = (count + UINT64_C(1)) * 1000 / (REBUILT_LOAD + number / 2);
    uint32_t num_groups = (uint32_t)(slots / GROUP_SLOTS + 1);
    pskv_candidate_shard rebuilt = {pskv_candidate_groups_new(num_groups), num_groups, count, count,
                                    .built_at = (uint32_t)now};
    if (!rebuilt.groups)
        return false;
    for (uint32_t first = 0; first < shard->num_groups * GROUP_SLOTS; first += MOVED_SLOTS)
        move_live(self, shard, first, &rebuilt, moment_at(self, now));
    self->count -= shard->count - count;
    pskv_array_free(shard->groups, num_groups < shard->num_groups / 2);
    free(shard->copied);
    *shard = rebuilt;
    return true;
}

static bool rebuild(pskv_candidates *self, pskv_candidate_shard *shard, uint64_t now)
{
    uint32_t number = (uint32_t)(shard - self->shards);
    return rebuild_for(self, number, pskv_candidates_count_live(self, number, now), now);
}

void pskv_candidates_prefetch(const pskv_candidates *self, uint64_t id, uint64_t later_id)
{
    const pskv_candidate_shard *shard = shard_of(self, id);
    __builtin_prefetch(shard_of(self, later_id));
    if (!shard->groups)
        return;
    size_t home = home_of(self, shard->num_groups, id);
    pskv_memory_prefetch(&shard->groups[home], 4 * sizeof(group_tags));
    pskv_memory_prefetch(slots_of(shard) + home * GROUP_SLOTS,
                         GROUP_SLOTS * sizeof(candidate_slot) + PSKV_CACHE_LINE / 4);
}

pskv_candidate_place pskv_candidates_find(const pskv_candidates *self, uint64_t id, uint64_t now)
{
    pskv_candidate_shard *shard = shard_of(self, id);
    if (!shard->groups)
        return (pskv_candidate_place){.shard = shard};
    pskv_candidate_place place = search(self, shard, id);
    if (place.is_taken)
        place.count = (uint16_t)count_of(moment_at(self, now), slots_of(shard)[place.slot].mark);
    return place;
}

/* A bit for each of a group's slots whose count_of is not 0. */
static inline uint32_t living_in(const candidate_slot *slots, moment time)
{
    typedef uint32_t words __attribute__((vector_size(16)));
    words all = {0};
#pragma GCC unroll 4
    for (uint32_t each = 0; each < 4; each++) {
        uint32_t i = PSKV_MIN(4 * each, GROUP_SLOTS - 4);
        words marks = {slots[i].mark, slots[i + 1].mark, slots[i + 2].mark, slots[i + 3].mark};
        all |= (words)((marks != 0) & (time.now - (marks & ~time.count_mask) <= time.oldest)) &
               (words){1, 2, 4, 8} << i;
    }
    return all[0] | all[1] | all[2] | all[3];
}

/* Moves a place that is not taken to a used slot in the id's first group, if one is free again. In
 * a steady stream that spares most rebuilds. */
static bool find_used_slot(pskv_candidates *self, pskv_candidate_place *place, uint64_t id,
                           moment time)
{
    pskv_candidate_shard *shard = place->shard;
    uint32_t home = home_of(self, shard->num_groups, id);
    const candidate_slot *slots = slots_of(shard) + (size_t)home * GROUP_SLOTS;
    uint32_t first = (uint32_t)__builtin_ctz(~living_in(slots, time));
    if (first >= shard->groups[home].used)
        return false;
    place->slot = home * GROUP_SLOTS + first;
    place->is_taken = slots[first].mark;
    return true;
}

bool pskv_candidates_put(pskv_candidates *self, pskv_candidate_place place,
                         pskv_saved_candidate candidate, uint64_t now)
{
    pskv_candidate_shard *shard = place.shard;
    bool is_used = place.is_taken || (shard->groups && find_used_slot(self, &place, candidate.id,
                                                                      moment_at(self, now)));
    if (!is_used && (shard->used + UINT64_C(1)) * 1000 >
                        (uint64_t)shard->num_groups * GROUP_SLOTS * MOST_LOAD) {
        if (!rebuild(self, shard, now))
            return false;
        place = search(self, shard, candidate.id);
    }
    assert(shard->groups);
    write_slot(shard, place.slot, candidate.id,
               moment_at(self, now - candidate.age).now | candidate.count);
    shard->groups[place.slot / GROUP_SLOTS].used += !is_used;
    shard->used += !is_used;
    shard->count += !place.is_taken;
    self->count += !place.is_taken;
    return true;
}

/* Its slot stays used until the shard is rebuilt, so that searches still pass it. */
void pskv_candidates_remove(pskv_candidates *self, pskv_candidate_place place, uint64_t now)
{
    if (!place.is_taken)
        return;
    pskv_candidate_shard *shard = place.shard;
    write_slot(shard, place.slot, 0, 0);
    shard->count--;
    self->count--;
    if (shard->num_groups > shard->count * UINT64_C(1000) / LEAST_LOAD / GROUP_SLOTS + 1)
        rebuild(self, shard, now); /* if refused, it merely stays large */
}

void pskv_candidates_evict(pskv_candidates *self, uint64_t now)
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
        uint32_t mark = slots_of(shard)[slot].mark;
        uint64_t promise = (uint64_t)count_of(time, mark) << 32 | ~shifted_age(time, mark);
        if (!mark)
            continue;
        seen++;
        chosen = promise < least ? slot : chosen;
        least = PSKV_MIN(promise, least);
    }
    pskv_candidates_remove(self, (pskv_candidate_place){shard, chosen, .is_taken = true}, now);
}

bool pskv_candidates_sweep(pskv_candidates *self, uint64_t now, uint64_t least_age)
{
    uint32_t number = self->next_swept;
    pskv_candidate_shard *shard = &self->shards[number];
    self->next_swept = (number + 1) % PSKV_CANDIDATE_SHARDS;
    if ((uint32_t)now - shard->built_at < least_age)
        return true;
    uint32_t count = pskv_candidates_count_live(self, number, now);
    return count == shard->count || rebuild_for(self, number, count, now);
}

size_t pskv_candidates_export(const pskv_candidates *self, uint64_t now, uint64_t offset,
                              size_t size, uint8_t *to)
{
    const moment time = moment_at(self, now);
    const pskv_candidate_shard *shard = self->shards;
    uint64_t skipped = offset / sizeof(pskv_saved_candidate);
    for (; skipped >= shard->count; shard++)
        skipped -= shard->count;
    size_t done = 0, within = offset % sizeof(pskv_saved_candidate);
    for (uint32_t slot = 0; slot < shard->num_groups * GROUP_SLOTS && done < size; slot++) {
        uint32_t mark = slots_of(shard)[slot].mark;
        bool is_there = mark;
        if (!is_there || skipped > 0) {
            skipped -= is_there;
            continue;
        }
        pskv_saved_candidate saved = {id_in(shard, slot), count_of(time, mark),
                                      shifted_age(time, mark) >> self->count_bits};
        size_t bytes = PSKV_MIN(sizeof saved - within, size - done);
        memcpy(to + done, (const uint8_t *)&saved + within, bytes);
        done += bytes;
        within = 0;
    }
    return done;
}
