/* A position has a shard in its high half, and a slot in the low. */
#include "server/table/pinned_candidates.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "server/table/candidate_shard.h"

void pskv_pinned_candidates_init(pskv_pinned_candidates *self, pskv_candidates *candidates,
                                 pskv_budget *budget, uint64_t version)
{
    *self = (pskv_pinned_candidates){candidates, .version = version};
    if (!candidates->shards)
        return;
    self->shards = pskv_memory_new(PSKV_CANDIDATE_SHARDS, sizeof *self->shards);
    for (size_t i = 0; i < PSKV_CANDIDATE_SHARDS; i++) {
        pskv_candidate_shard *shard = &candidates->shards[i];
        self->shards[i] =
            (pskv_pinned_shard){shard->groups, .passes = shard->passes, shard->pinned};
        shard->pinned = &self->shards[i];
        pskv_kept_init(&shard->pinned->kept, budget, shard->num_groups, sizeof(candidate_group));
    }
}

void pskv_pinned_shards_keep(pskv_pinned_shard *first, uint32_t group)
{
    for (pskv_pinned_shard *each = first; each; each = each->next) {
        uint8_t *record =
            pskv_bits_get(each->kept.needed, group) ? pskv_kept_add(&each->kept, group) : NULL;
        if (record)
            memcpy(record, &each->groups[group], sizeof(candidate_group));
    }
}

void pskv_pinned_candidates_release(pskv_pinned_candidates *self, uint64_t position)
{
    for (; self->shards && self->released < PSKV_MIN(position >> 32, PSKV_CANDIDATE_SHARDS);
         self->released++) {
        pskv_pinned_shard *shard = &self->shards[self->released];
        pskv_pinned_shard **link = &self->candidates->shards[self->released].pinned;
        while (*link && *link != shard)
            link = &(*link)->next;
        if (*link) /* a shard that has been rebuilt has none of its former views */
            *link = shard->next;
        pskv_kept_clear(&shard->kept);
    }
}

void pskv_pinned_candidates_clear(pskv_pinned_candidates *self)
{
    pskv_pinned_candidates_release(self, UINT64_MAX);
    free(self->shards);
}

bool pskv_pinned_candidates_are_lost(const pskv_pinned_candidates *self)
{
    bool is_lost = false;
    for (size_t i = 0; self->shards && i < PSKV_CANDIDATE_SHARDS; i++)
        is_lost |= self->shards[i].kept.is_lost;
    return is_lost;
}

/* At which only those that are no older than `oldest` have counts. */
static moment moment_of(const pskv_pinned_candidates *self, uint64_t oldest)
{
    moment time = moment_at(self->candidates, self->version);
    if (oldest < time.oldest >> self->candidates->count_bits)
        time.oldest = (uint32_t)oldest << self->candidates->count_bits;
    return time;
}

uint64_t pskv_pinned_candidates_count(const pskv_pinned_candidates *self, uint32_t number,
                                      uint64_t oldest, uint64_t *all, uint64_t *recent)
{
    const pskv_pinned_shard *shard = &self->shards[number];
    const moment any = moment_of(self, UINT64_MAX), late = moment_of(self, oldest);
    uint32_t num_any = 0, num_late = 0;
    for (uint32_t at = 0; at < shard->kept.count; at++) {
        const uint32_t *marks = pinned_group(shard, at)->marks;
        for (uint32_t i = 0; i < GROUP_SLOTS; i++) {
            num_any += count_of(any, marks[i]) > 0;
            num_late += count_of(late, marks[i]) > 0;
        }
    }
    *all += num_any;
    *recent += num_late;
    return shard->kept.count * sizeof(candidate_group);
}

void pskv_pinned_candidates_scan(const pskv_pinned_candidates *self, uint64_t oldest,
                                 uint64_t *position, size_t count, uint8_t *to)
{
    const moment time = moment_of(self, oldest);
    uint32_t number = (uint32_t)(*position >> 32), slot = (uint32_t)*position;
    while (count > 0) {
        const pskv_pinned_shard *shard = &self->shards[number];
        if (slot == shard->kept.count * GROUP_SLOTS) {
            number++;
            slot = 0;
            continue;
        }
        const candidate_group *group = pinned_group(shard, slot / GROUP_SLOTS);
        uint32_t i = slot++ % GROUP_SLOTS, mark = group->marks[i];
        if (count_of(time, mark) == 0)
            continue;
        uint32_t age = shifted_age(time, mark) >> self->candidates->count_bits;
        pskv_saved_candidate saved = {whole_id(group, i, number), count_of(time, mark),
                                      self->candidates->spec->ttl ? age : 0};
        to = mempcpy(to, &saved, sizeof saved);
        count--;
    }
    *position = (uint64_t)number << 32 | slot;
}
