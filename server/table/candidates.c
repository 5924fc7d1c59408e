#include "server/table/candidates.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "server/table/arrays.h"
#include "server/table/candidate_slots.h"

/* How full a shard is, in thousandths. At the least, its 12 bytes a slot are 16 for each id. */
#define LEAST_LOAD 750
#define MOST_LOAD 880
#define REBUILT_LOAD 770
#define EVICTION_SAMPLES 4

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
        pskv_array_free(self->shards[i].slots, true);
    free(self->shards);
}

static uint32_t age_of(const pskv_candidates *self, candidate_slot slot, uint64_t now)
{
    uint32_t ones = UINT32_MAX >> self->count_bits;
    return self->spec->ttl ? ((uint32_t)now - (slot.mark >> self->count_bits)) & ones : 0;
}

/* 0 for a slot that is empty, or has expired. */
static uint32_t count_of(const pskv_candidates *self, candidate_slot slot, uint64_t now)
{
    uint32_t count = slot.mark & ((UINT32_C(1) << self->count_bits) - 1);
    return age_of(self, slot, now) <= self->spec->ttl ? count : 0;
}

static pskv_candidate_shard *shard_of(const pskv_candidates *self, uint64_t id)
{
    return &self->shards[pskv_mix(id) % PSKV_CANDIDATE_SHARDS];
}

/* Each size of shard, and of table, has a hash of its own. A checkpoint lists ids in the order of
 * their slots, and with one hash they would all crowd into the start of a shard that is growing. */
static uint32_t home_of(const pskv_candidates *self, const pskv_candidate_shard *shard, uint64_t id)
{
    uint64_t salt = (uint64_t)self->spec->num_chunks << 32 | shard->capacity;
    return (uint32_t)((pskv_mix(id + salt * UINT64_C(0x9e3779b97f4a7c15)) >> 32) *
                          shard->capacity >>
                      32);
}

static uint32_t after(const pskv_candidate_shard *shard, uint32_t at)
{
    return at + 1 == shard->capacity ? 0 : at + 1;
}

/* The id's slot, or else the empty one that it would get. */
static uint32_t search(const pskv_candidates *self, const pskv_candidate_shard *shard, uint64_t id)
{
    uint32_t at = home_of(self, shard, id);
    while (shard->slots[at].mark && shard->slots[at].id != id)
        at = after(shard, at);
    return at;
}

static void write_slot(pskv_candidate_shard *shard, uint32_t at, candidate_slot slot)
{
    shard->slots[at] = slot;
    if (shard->copied)
        shard->copied[at / GROUP_SLOTS] = false;
}

uint32_t pskv_candidates_in_shard(const pskv_candidates *self, uint32_t shard)
{
    return self->shards[shard].count;
}

uint32_t pskv_candidates_count_live(const pskv_candidates *self, uint32_t number, uint64_t now)
{
    const pskv_candidate_shard *shard = &self->shards[number];
    uint32_t count = 0;
    for (uint32_t at = 0; at < shard->capacity; at++)
        count += count_of(self, shard->slots[at], now) > 0;
    return count;
}

/* Shards fill at the same pace, so each has a load of its own: with the same, one request would
 * make them all grow. Changes nothing if memory is refused. */
static bool rebuild(pskv_candidates *self, pskv_candidate_shard *shard, uint64_t now)
{
    uint32_t number = (uint32_t)(shard - self->shards);
    pskv_candidate_shard rebuilt = {.count = pskv_candidates_count_live(self, number, now)};
    uint64_t capacity = (rebuilt.count + UINT64_C(1)) * 1000 / (REBUILT_LOAD + number / 2);
    if (capacity > INT32_MAX)
        return false;
    rebuilt.capacity = ((uint32_t)capacity + GROUP_SLOTS) & -GROUP_SLOTS;
    rebuilt.slots = pskv_array_new(rebuilt.capacity * sizeof *rebuilt.slots, sizeof(void *));
    if (!rebuilt.slots)
        return false;
    memset(rebuilt.slots, 0, rebuilt.capacity * sizeof *rebuilt.slots);
    for (const candidate_slot *each = shard->slots;
         shard->count && each < shard->slots + shard->capacity; each++)
        if (count_of(self, *each, now) > 0)
            rebuilt.slots[search(self, &rebuilt, each->id)] = *each;
    self->count -= shard->count - rebuilt.count;
    pskv_array_free(shard->slots, rebuilt.capacity < shard->capacity / 2);
    free(shard->copied);
    *shard = rebuilt;
    return true;
}

void pskv_candidates_prefetch(const pskv_candidates *self, uint64_t id)
{
    const pskv_candidate_shard *shard = shard_of(self, id);
    if (shard->slots)
        pskv_memory_prefetch(&shard->slots[home_of(self, shard, id)], 2 * (size_t)PSKV_CACHE_LINE);
}

pskv_candidate_place pskv_candidates_find(const pskv_candidates *self, uint64_t id, uint64_t now)
{
    pskv_candidate_shard *shard = shard_of(self, id);
    if (!shard->slots)
        return (pskv_candidate_place){.shard = shard};
    uint32_t at = search(self, shard, id);
    candidate_slot slot = shard->slots[at];
    return (pskv_candidate_place){shard, at, slot.mark != 0, count_of(self, slot, now)};
}

bool pskv_candidates_put(pskv_candidates *self, pskv_candidate_place place,
                         pskv_saved_candidate candidate, uint64_t now)
{
    pskv_candidate_shard *shard = place.shard;
    if (!place.is_taken &&
        (shard->count + UINT64_C(1)) * 1000 > (uint64_t)shard->capacity * MOST_LOAD) {
        if (!rebuild(self, shard, now))
            return false;
        place.slot = search(self, shard, candidate.id);
    }
    uint32_t stamp = self->spec->ttl ? (uint32_t)now - candidate.age : 0;
    write_slot(shard, place.slot,
               (candidate_slot){candidate.id, stamp << self->count_bits | candidate.count});
    shard->count += !place.is_taken;
    self->count += !place.is_taken;
    return true;
}

static uint32_t distance(const pskv_candidate_shard *shard, uint32_t from, uint32_t to)
{
    return to >= from ? to - from : to + shard->capacity - from;
}

void pskv_candidates_remove(pskv_candidates *self, pskv_candidate_place place, uint64_t now)
{
    if (!place.is_taken)
        return;
    pskv_candidate_shard *shard = place.shard;
    uint32_t hole = place.slot;
    /* As in the rows' index, each later slot whose search crosses the hole moves into it. */
    for (uint32_t at = after(shard, hole); shard->slots[at].mark; at = after(shard, at)) {
        if (distance(shard, home_of(self, shard, shard->slots[at].id), at) >=
            distance(shard, hole, at)) {
            write_slot(shard, hole, shard->slots[at]);
            hole = at;
        }
    }
    write_slot(shard, hole, (candidate_slot){0});
    shard->count--;
    self->count--;
    if (shard->capacity > (uint64_t)shard->count * 1000 / LEAST_LOAD + UINT64_C(2) * GROUP_SLOTS)
        rebuild(self, shard, now); /* if refused, it merely stays large */
}

void pskv_candidates_evict(pskv_candidates *self, uint64_t now)
{
    pskv_candidate_shard *shard;
    do
        shard = &self->shards[pskv_random_below(&self->random, PSKV_CANDIDATE_SHARDS)];
    while (shard->count == 0);
    uint32_t chosen = 0;
    uint64_t least = UINT64_MAX;
    for (int seen = 0; seen < EVICTION_SAMPLES;) {
        uint32_t at = (uint32_t)pskv_random_below(&self->random, shard->capacity);
        candidate_slot slot = shard->slots[at];
        uint64_t promise = (uint64_t)count_of(self, slot, now) << 32 | ~age_of(self, slot, now);
        seen += slot.mark != 0;
        if (slot.mark && promise < least) {
            least = promise;
            chosen = at;
        }
    }
    pskv_candidates_remove(self, (pskv_candidate_place){shard, chosen, .is_taken = true}, now);
}

bool pskv_candidates_sweep(pskv_candidates *self, uint64_t now)
{
    uint32_t number = self->next_swept;
    self->next_swept = (number + 1) % PSKV_CANDIDATE_SHARDS;
    return pskv_candidates_count_live(self, number, now) == self->shards[number].count ||
           rebuild(self, &self->shards[number], now);
}

size_t pskv_candidates_export(const pskv_candidates *self, uint64_t now, uint64_t offset,
                              size_t size, uint8_t *to)
{
    const pskv_candidate_shard *shard = self->shards;
    uint64_t skipped = offset / sizeof(pskv_saved_candidate);
    for (; skipped >= shard->count; shard++)
        skipped -= shard->count;
    size_t done = 0, within = offset % sizeof(pskv_saved_candidate);
    for (uint32_t at = 0; at < shard->capacity && done < size; at++) {
        candidate_slot slot = shard->slots[at];
        if (!slot.mark || skipped > 0) {
            skipped -= slot.mark != 0;
            continue;
        }
        pskv_saved_candidate saved = {slot.id, count_of(self, slot, now), age_of(self, slot, now)};
        size_t bytes = PSKV_MIN(sizeof saved - within, size - done);
        memcpy(to + done, (const uint8_t *)&saved + within, bytes);
        done += bytes;
        within = 0;
    }
    return done;
}
