#include "server/table/candidate_copy.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "server/table/arrays.h"
#include "server/table/candidate_shard.h"

typedef struct group_record {
    uint32_t number;
    candidate_group group;
} group_record;

void pskv_candidates_forget_copy(pskv_candidates *self, uint32_t first)
{
    for (size_t i = first; self->shards && i < PSKV_CANDIDATE_SHARDS; i++)
        pskv_bits_clear(&self->shards[i].copied);
}

uint64_t pskv_candidates_begin_copy(pskv_pinned_candidates *pinned)
{
    uint64_t count = 0;
    for (size_t i = 0; pinned->shards && i < PSKV_CANDIDATE_SHARDS; i++) {
        pskv_candidate_shard *shard = &pinned->candidates->shards[i];
        pskv_bits_keep(pinned->shards[i].kept.needed, shard->copied, false);
        pskv_bits_fill(&shard->copied, shard->num_groups);
        count += pskv_bits_count(pinned->shards[i].kept.needed);
    }
    return count * GROUP_SLOTS;
}

static candidate_group without_removed_ids(candidate_group group)
{
    for (size_t i = 0; i < GROUP_SLOTS; i++) {
        group.lows[i] &= group.marks[i] ? UINT32_MAX : SHARD_MASK;
        group.highs[i] &= group.marks[i] ? UINT32_MAX : 0;
    }
    return group;
}

static void write_shard(pskv_codec *codec, uint32_t number, pskv_pinned_shard *shard)
{
    uint32_t num_groups = shard->kept.count, count = 0;
    for (uint32_t at = 0; at < num_groups; at++)
        count += pinned_group(shard, at) != NULL;
    if (count == 0)
        return;
    pskv_codec_u32(codec, &number);
    pskv_codec_u32(codec, &num_groups);
    pskv_codec_u32(codec, &count);
    pskv_codec_u32(codec, &shard->passes);
    for (uint32_t at = 0; at < num_groups; at++) {
        const candidate_group *group = pinned_group(shard, at);
        if (group)
            pskv_codec_array(codec, &(group_record){at, without_removed_ids(*group)},
                             sizeof(group_record));
    }
}

bool pskv_candidates_write_copy(pskv_codec *codec, pskv_pinned_candidates *pinned,
                                size_t enough_bytes)
{
    uint32_t num_shards = pinned->shards ? PSKV_CANDIDATE_SHARDS : 0;
    for (size_t start = codec->offset;
         pinned->released < num_shards && codec->offset - start < enough_bytes;) {
        write_shard(codec, pinned->released, &pinned->shards[pinned->released]);
        pskv_pinned_candidates_release(pinned, (pinned->released + UINT64_C(1)) << 32);
    }
    pskv_codec_u32(codec, &(uint32_t){PSKV_CANDIDATE_SHARDS});
    return pinned->released < num_shards;
}

/* A shard whose size has changed comes whole. */
static bool resize_shard(pskv_codec *codec, const pskv_candidates *self,
                         pskv_candidate_shard *shard, uint32_t num_groups)
{
    if (num_groups == 0 || num_groups > (codec->input.size - codec->offset) / sizeof(group_record))
        return false;
    pskv_candidate_shard resized = pskv_candidate_shard_new(self, num_groups);
    if (!resized.groups)
        return false;
    pskv_array_free(shard->groups, false);
    *shard = resized;
    return true;
}

/* False unless its ids have counts. */
static bool take_group(const pskv_candidates *self, pskv_candidate_shard *shard,
                       const group_record *record)
{
    candidate_group *group = &shard->groups[record->number];
    bool is_sound = true;
    for (size_t i = 0; i < GROUP_SLOTS; i++) {
        uint32_t mark = record->group.marks[i];
        is_sound &= !mark || mark % (UINT32_C(1) << self->count_bits) > 0;
        shard->count += (mark != 0) - (group->marks[i] != 0);
    }
    *group = record->group;
    return is_sound;
}

static bool read_shard(pskv_codec *codec, const pskv_candidates *self, pskv_candidate_shard *shard)
{
    uint32_t num_groups = 0, count = 0;
    pskv_codec_u32(codec, &num_groups);
    pskv_codec_u32(codec, &count);
    if (num_groups != shard->num_groups && !resize_shard(codec, self, shard, num_groups))
        return false;
    pskv_codec_u32(codec, &shard->passes);
    for (group_record record = {0}; count > 0; count--) {
        pskv_codec_array(codec, &record, sizeof record);
        if (codec->failed || record.number >= num_groups || !take_group(self, shard, &record))
            return false;
    }
    return true;
}

void pskv_candidates_read_copy(pskv_codec *codec, pskv_candidates *self)
{
    for (uint32_t number = 0; !codec->failed;) {
        pskv_codec_enum(codec, &number, PSKV_CANDIDATE_SHARDS);
        if (number == PSKV_CANDIDATE_SHARDS)
            return;
        if ((codec->failed |= !self->shards))
            return;
        self->count -= self->shards[number].count;
        codec->failed = !read_shard(codec, self, &self->shards[number]);
        self->count += self->shards[number].count;
    }
}
